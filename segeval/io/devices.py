"""GPU arrays, run-length encoded on the device through the array API standard."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.kernels import Ints
from segeval.masks.encoding import iter_array_slabs


def is_tensor(value: Any) -> bool:
    """Return True for a PyTorch tensor."""
    return hasattr(value, "detach")


def is_on_device(value: Any) -> bool:
    """Return True if `value` is stored on an accelerator."""
    return "cpu" not in str(getattr(value, "device", "cpu")).lower()


def get_array_namespace(array: Any) -> Any:
    """Return the array API module for `array`."""
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def as_array(value: Any) -> Any:
    """Return `value` detached on its device, or as a NumPy array if it is on the host."""
    if not is_on_device(value):
        return to_numpy(value)
    array = value.as_tensor() if hasattr(value, "as_tensor") else value  # without MONAI's metadata
    return array.detach() if is_tensor(array) else array


def to_numpy(value: Any) -> NDArray[Any]:
    """Return `value` as a NumPy array: a view of host data if possible, or a copy of device data."""
    if is_tensor(value):
        tensor = value.detach().cpu()
        return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()
    if is_on_device(value) and "bfloat" in str(value.dtype):  # which NumPy lacks
        value = value.astype("float32")
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    return np.from_dlpack(value, device="cpu") if is_on_device(value) else np.asarray(value)


class DeviceBatch:
    """The device `arrays` (channel, x, y[, z]) of a batch's cases, of one shape and dtype.

    Each reduction runs once for all cases, so the host waits for the device per batch, not per case.
    """

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays, self._xp = arrays, get_array_namespace(arrays[0])
        self._mapped: dict[tuple[Any, ...], DeviceBatch] = {}

    def map_arrays(self, function: Callable[..., Any], *arguments: Any) -> DeviceBatch:
        """Return the batch of `function(array, *arguments)`, computing it on first use."""
        key = (function, *arguments)
        if key not in self._mapped:
            self._mapped[key] = DeviceBatch([function(array, *arguments) for array in self.arrays])
        return self._mapped[key]

    @cached_property
    def maxima(self) -> NDArray[Any]:
        return to_numpy(
            self._xp.stack([self._xp.max(_to_comparable_dtype(a)) for a in self.arrays])
        )

    @cached_property
    def minima(self) -> NDArray[Any]:
        return to_numpy(
            self._xp.stack([self._xp.min(_to_comparable_dtype(a)) for a in self.arrays])
        )

    @cached_property
    def value_changes(self) -> list[tuple[Ints, NDArray[Any]]]:
        """For each case, the flat indices at which the value changes and the new values."""
        xp, flats = self._xp, list(map(_flatten_channels, self.arrays))
        rows = xp.stack(flats) if len(flats) > 1 else flats[0][None, :]
        del flats
        first, size = xp.ones_like(rows[:, :1], dtype=xp.bool), rows.shape[1]
        is_new = xp.concat([first, rows[:, 1:] != rows[:, :-1]], axis=1) if size > 1 else first
        (indices,) = xp.nonzero(xp.reshape(is_new, (-1,)))
        positions = to_numpy(indices).astype(np.int64, copy=False)
        values = to_numpy(xp.reshape(rows, (-1,))[indices])
        offsets = positions.searchsorted(np.arange(len(self.arrays) + 1) * size).tolist()
        return [
            (positions[start:stop] - case_index * size, values[start:stop])
            for case_index, (start, stop) in enumerate(pairwise(offsets))
        ]


@dataclass(frozen=True)
class DeviceVoxels:
    """The `Image.slabs` of the case `index` of `batch`. Calling it copies all voxels to the host."""

    batch: DeviceBatch
    index: int = 0

    @property
    def array(self) -> Any:
        return self.batch.arrays[self.index]

    def __call__(self) -> Iterator[NDArray[Any]]:
        for channel in range(self.array.shape[0]):
            yield from iter_array_slabs(
                to_numpy(_flatten_channels(self.array[channel : channel + 1, ...]))
            )

    def iter_value_changes(self) -> Iterator[tuple[Ints, NDArray[Any]]]:
        """Yield the flat indices at which the value changes and the new values, copying only those."""
        yield self.batch.value_changes[self.index]

    def is_within_range(self, low: float, high: float) -> bool:
        """Return True if all values are in [`low`, `high`]; False if one is NaN."""
        return float(self.batch.maxima[self.index]) <= high and (
            low == -np.inf or low <= float(self.batch.minima[self.index])
        )

    def argmax(self) -> DeviceVoxels:
        """Return the index of each voxel's highest channel. Ties take the first, as on the host."""
        return DeviceVoxels(self.batch.map_arrays(_find_highest_channels), self.index)

    def apply_threshold(self, channel: int, threshold: float) -> DeviceVoxels:
        """Return one boolean channel that is True where `channel` exceeds `threshold`."""
        return DeviceVoxels(self.batch.map_arrays(_apply_threshold, channel, threshold), self.index)


def _find_highest_channels(array: Any) -> Any:
    xp = get_array_namespace(array)
    channel_indices = xp.argmax(_to_comparable_dtype(array), axis=0, keepdims=True)
    return xp.astype(channel_indices, xp.uint8) if array.shape[0] <= 256 else channel_indices


def _apply_threshold(array: Any, channel: int, threshold: float) -> Any:
    xp, values = get_array_namespace(array), array[channel : channel + 1, ...]
    # Compare in at least float32, as the host does: float16 would round `threshold`.
    is_double = values.dtype == xp.float64
    return (values if is_double else xp.astype(values, xp.float32, copy=False)) > threshold


def _flatten_channels(channels: Any) -> Any:
    """Flatten with the first spatial axis fastest, as in masks. Transposing on the host is slower."""
    xp = get_array_namespace(channels)
    return xp.reshape(xp.permute_dims(channels, (0, *range(channels.ndim - 1, 0, -1))), (-1,))


def _to_comparable_dtype(array: Any) -> Any:
    """Return `array` in a dtype that supports `max`.

    Booleans become uint8. Other unsupported dtypes become float32, which rounds integers above 2^24.
    """
    xp = get_array_namespace(array)
    if xp.isdtype(array.dtype, ("real floating", "signed integer", xp.uint8)):
        return array
    return xp.astype(array, xp.uint8 if array.dtype == xp.bool else xp.float32)
