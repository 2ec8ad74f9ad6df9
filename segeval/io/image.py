"""The `Image` that every reader returns: a parsed header with lazily read voxels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.files import FileLruCache
from segeval.findings import Finding
from segeval.kernels import Floats, Ints
from segeval.masks.encoding import SLAB_BYTES, iter_array_slabs, iter_value_changes
from segeval.masks.geometry import Geometry
from segeval.masks.labelled import ChangeBuffer
from segeval.masks.mask import Index
from segeval.masks.segmentation import Segmentation

Slabs: TypeAlias = Iterator[NDArray[Any]]

_MAX_CACHE_RESIDENT_VOXELS = 1 << 16

FRAME = "frame"  # the name of the frame index column in cases.csv
_Changes: TypeAlias = tuple[Ints, NDArray[Any]]

# A time series is decompressed once for all of its frames, which are scored consecutively.
_series_cache = FileLruCache[_Changes](size=2)


@dataclass(frozen=True)
class Scaling:
    """The linear map from stored to real values: `stored * slope + intercept`."""

    slope: float = 1.0
    intercept: float = 0.0

    def scale_values(self, stored: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # callers reject non-finite values
            return stored.astype(float) * self.slope + self.intercept


class Segment(NamedTuple):
    """A named structure: the voxels of one channel that hold one value."""

    name: str
    number: int
    channel: int
    value: int


@dataclass(frozen=True)
class Image:
    """A parsed header, with functions that read the voxels on demand."""

    geometry: Geometry
    # Yields the stored values as 1-D chunks, channel by channel. The file's checksum, if it has
    # one, is verified before the iterator ends.
    slabs: Callable[[], Slabs]
    channels: int = 1
    scaling: Scaling | None = None
    findings: tuple[Finding, ...] = ()
    stored_axes: Index = (0, 1, 2)  # the geometry's axes in storage order, fastest first
    segments: tuple[Segment, ...] = ()
    data_files: tuple[Path, ...] = ()  # the files that are read besides the one that was opened
    sibling_label_map: Image | None = None  # the label map that was made from these probabilities
    alternative: Image | None = None  # the same voxels in another orientation that they may have
    colours: Callable[[], Slabs] | None = None  # rasters only: yields each pixel's packed colour
    palette: Callable[[], Ints | None] = lambda: None  # the colour of each stored value
    has_channel_axis: bool = False  # the header states that `channels` are not time points
    label_names: Callable[[], dict[int, str]] = dict  # from a table inside the file

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(segment.name for segment in self.segments)

    @property
    def stored_shape(self) -> Index:
        x, y, z = (self.geometry.shape[axis] for axis in self.stored_axes)
        return x, y, z

    def to_geometry_order(self, stored: Segmentation) -> Segmentation:
        """Transpose the masks of `stored` from `stored_axes` order to the geometry's axis order."""
        if self.stored_axes == (0, 1, 2):
            return stored
        axes = [self.stored_axes.index(axis) for axis in range(3)]
        return stored.map_masks(lambda mask: mask.transpose(axes))


@dataclass(frozen=True)
class MaskSet:
    """Named masks that are not stored as one array: a directory of organs, or DICOM contours."""

    geometry: Geometry
    read: Callable[[], Segmentation]
    findings: tuple[Finding, ...] = ()
    data_files: tuple[Path, ...] = ()
    pixel_mm: float = 0.0  # contours only: the larger in-plane spacing
    names: tuple[str, ...] = ()  # of its masks
    # The error message of each unreadable mask, by name.
    unusable: Mapping[str, str] = field(default_factory=dict)
    has_one_plane_per_slice: bool = True  # contours only: most ROIs fit the grid and skip no slice


@dataclass(frozen=True)
class UnplacedSource:
    """DICOM contours or SEG frames that need their scan's grid to become a `Source`."""

    frame: str | None  # the hashed frame of reference UID
    series: str | None  # the hashed UID of the referenced series
    points: Floats | None  # (n, 3) in RAS mm, one per scored contour; None for a SEG
    on_grid: Callable[[Geometry | None], Source]  # takes the grid, or None without a scan

    @property
    def is_contours(self) -> bool:
        return self.points is not None


Source: TypeAlias = Image | MaskSet


def with_finding(source: Source, finding: Finding) -> Source:
    """Return `source` with `finding` appended, also in the segmentation that it reads."""
    findings = (*source.findings, finding)
    if isinstance(source, Image):
        return replace(source, findings=findings)
    return replace(
        source, findings=findings, read=lambda: replace(source.read(), findings=findings)
    )


def build_array_image(channels: NDArray[Any], geometry: Geometry) -> Image:
    """Wrap `channels`, of shape (channel, x, y[, z]), as an `Image` without copying it.

    Raises `InputError` if the dtype is not a bool, integer or float of at most 8 bytes.
    """
    if channels.dtype.kind not in "biuf" or channels.itemsize > 8:
        raise InputError(
            f"holds values of type {channels.dtype}, not plain numbers. Give a numeric array."
        )
    channels = channels if channels.ndim == 4 else channels[..., None]
    # An axis of length 1 has no meaningful stride and goes last.
    stride_keys = [
        (n == 1, abs(stride))
        for n, stride in zip(channels.shape[1:], channels.strides[1:], strict=True)
    ]
    x, y, z = sorted(range(3), key=stride_keys.__getitem__)
    # For a small array, strided reads are cheaper than transposing the masks afterwards.
    if channels[0].size <= _MAX_CACHE_RESIDENT_VOXELS:
        x, y, z = 0, 1, 2

    def iter_slabs() -> Slabs:
        for channel in channels:
            yield from iter_array_slabs(channel.transpose(x, y, z))

    return Image(geometry, iter_slabs, len(channels), stored_axes=(x, y, z))


def build_headerless_geometry(shape: tuple[int, ...], unit: str | None) -> Geometry:
    """Return an identity geometry for `shape`. With a `unit`, its spacing of 1 is usable.

    Raises `InputError` if `shape` does not have 2 or 3 axes.
    """
    if len(shape) not in (2, 3):
        raise InputError(f"has shape {shape}, not that of a 2-D or 3-D image.")
    x, y, z = (*shape, 1)[:3]
    return Geometry((x, y, z), np.eye(4), (1.0, 1.0, 1.0), len(shape), unit=unit, has_header=False)


def count_frames(source: Source) -> int:
    """Return the number of channels of `source` as time points; 1 if it has named masks."""
    return source.channels if isinstance(source, Image) and not source.segments else 1


def extract_frame(series: Source, path: Path, frame: int) -> Source:
    """Return time point `frame` (from 0) of `series`. `path` is the decoded values' cache key.

    Raises `InputError` if `series` has no such frame.
    """
    if frame >= (frame_count := count_frames(series)):
        raise InputError(
            f"has no frame {frame}: its frames are 0 to {frame_count - 1}. Check cases.frames."
        )
    if frame_count == 1 or not isinstance(series, Image):
        return series
    size = prod(series.geometry.shape)

    def iter_slabs() -> Slabs:
        positions, values = _series_cache.get(
            [path, *series.data_files], lambda: _read_value_changes(series)
        )
        for start in range(frame * size, (frame + 1) * size, SLAB_BYTES):
            stop = min(start + SLAB_BYTES, (frame + 1) * size)
            first, last = np.searchsorted(positions, [start, stop - 1], side="right")
            lengths = np.diff(positions[first:last], prepend=start, append=stop)
            yield values[first - 1 : last].repeat(lengths)

    return replace(series, slabs=iter_slabs, channels=1, colours=None, sibling_label_map=None)


def _read_value_changes(series: Image) -> _Changes:
    """Return the flat indices at which the value of `series` changes, and the new values."""
    changes = ChangeBuffer()
    for positions, values in iter_value_changes(series.slabs()):
        changes.append(positions, values)
    return changes.concatenate()
