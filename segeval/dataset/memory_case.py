"""A case whose sides are arrays or images in memory, or single files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from segeval.dataset.case import Case, OpenedSide
from segeval.dataset.layouts import resolve_input_file
from segeval.errors import InputError
from segeval.io import devices
from segeval.io.array_objects import from_array, from_image, has_geometry, is_path, is_simpleitk
from segeval.io.devices import DeviceBatch, DeviceVoxels, as_array
from segeval.io.files import annotate_errors
from segeval.io.image import Image
from segeval.io.metatensors import (
    get_ras_affine,
    has_affine,
    has_batch_axis,
    has_different_orientation,
    has_physical_spacing,
)
from segeval.kernels import Floats
from segeval.masks.geometry import Geometry
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol

_MAX_BATCH_VOXELS = 1 << 26  # bounds the temporary copies on a device


def resolve_input_path(path: Path) -> Path:
    """Return a directory unchanged, and a file through `resolve_input_file`."""
    return path if path.is_dir() else resolve_input_file(path)


@dataclass(frozen=True)
class MemoryCase:
    """A case whose sides are NumPy or device arrays, nibabel or SimpleITK images, or paths."""

    prediction: Any
    reference: Any
    spacing: Sequence[float] | None  # in mm, in the order of the array's spatial axes
    channel_axis: int | None  # of the prediction, and of a reference with as many axes
    region: Path | None = None
    name: str | None = None
    # The RAS affines of MONAI MetaTensors. A prediction without one is on the reference's grid.
    reference_affine: Floats | None = None
    prediction_affine: Floats | None = None
    is_affine_physical: bool = True  # False if `reference_affine` is in pixels of the source image
    # For a side on a device, its voxels as a part of the batch; set by `share_device_batches`.
    device_voxels: Mapping[Side, DeviceVoxels] = field(default_factory=dict)

    @classmethod
    def from_objects(
        cls, prediction: Any, reference: Any, spacing: Sequence[float] | None, axis: int | None
    ) -> MemoryCase:
        """Build a case from user input. Without `spacing`, a MetaTensor is taken as channel-first.

        Raises `InputError` if `spacing` is None and `reference` is a MetaTensor with a batch axis.
        """
        prediction_data, reference_data = (
            s if has_geometry(s) else as_array(s) for s in (prediction, reference)
        )
        if spacing is not None or not has_affine(reference):
            return cls(prediction_data, reference_data, spacing, axis)
        if has_batch_axis(reference):
            raise InputError(
                f"The reference has shape {tuple(reference_data.shape)}, which has a batch axis. "
                "Give one case, or score the batch with Evaluator."
            )
        if reference_data.shape[0] == 1 and reference_data.ndim > 2:
            if (
                axis is None
                and not has_geometry(prediction_data)
                and prediction_data.ndim == reference_data.ndim
            ):
                prediction_data = (
                    prediction_data[0, ...] if prediction_data.shape[0] == 1 else prediction_data
                )
            reference_data = reference_data[0, ...]
        affine = get_ras_affine(reference)
        # Resizing logits with PyTorch does not update their affine, so only its directions are trusted.
        has_prediction_affine = has_affine(prediction) and prediction.affine.ndim == 2
        candidate_affine = get_ras_affine(prediction) if has_prediction_affine else affine
        reoriented_affine = (
            candidate_affine if has_different_orientation(candidate_affine, affine) else None
        )
        spatial_shape = list(reference_data.shape)
        if (
            axis is not None
            and not has_geometry(prediction_data)
            and prediction_data.ndim == reference_data.ndim
        ):
            spatial_shape = [
                n for i, n in enumerate(spatial_shape) if i != axis % reference_data.ndim
            ]
        is_physical = has_physical_spacing(reference, spatial_shape[-3:])
        if not is_physical and reoriented_affine is None:
            return cls(prediction_data, reference_data, None, axis)
        return cls(
            prediction_data,
            reference_data,
            spacing=None,
            channel_axis=axis,
            reference_affine=affine,
            prediction_affine=reoriented_affine,
            is_affine_physical=is_physical,
        )

    @property
    def has_spacing(self) -> bool:
        has_affine_spacing = self.reference_affine is not None and self.is_affine_physical
        return self.spacing is not None or has_affine_spacing or has_geometry(self.reference)

    @property
    def _file_case(self) -> Case:
        """A `Case` of the sides that are paths. A side in memory gets an unused placeholder."""
        prediction, reference = (
            Path(side) if is_path(side) else None for side in (self.prediction, self.reference)
        )
        prediction = prediction and resolve_input_path(prediction)
        return Case("", prediction, resolve_input_path(reference or Path()))

    def open_reference(self, protocol: Protocol) -> OpenedSide:
        """Open the reference, which is a path, an image object or an array."""
        with annotate_errors("The reference"):
            return (
                self._open_reference_image(protocol)
                if has_geometry(self.reference)
                else self._open_reference_array(protocol)
            )

    def _open_reference_image(self, protocol: Protocol) -> OpenedSide:
        """Open a reference that is a path or an image object.

        Raises `InputError` if `spacing` contradicts its header, or if it is a SimpleITK image and
        the prediction is an array.
        """
        if is_simpleitk(self.reference) and not has_geometry(self.prediction):
            raise InputError(
                "is a SimpleITK image, whose arrays have their axes reversed. Give two images or two arrays."
            )
        if is_path(self.reference):
            opened = self._file_case.open_reference(protocol)
        else:
            opened = OpenedSide(from_image(self.reference), "The reference")
        header_spacing, spacing = opened.source.geometry.pixdim, self.spacing
        if spacing is not None and not np.allclose(
            spacing, header_spacing[: len(spacing)], rtol=1e-3
        ):
            raise InputError(
                f"has the spacing {header_spacing} in its header, but spacing={tuple(spacing)} was "
                "given. Omit the spacing argument."
            )
        return opened

    def get_channel_axis(self, side: Side) -> int | None:
        """Return the channel axis of the array of `side`. A reference with fewer axes has none."""
        has_same_ndim = side == Side.PREDICTION or (
            not has_geometry(self.prediction) and self.reference.ndim == self.prediction.ndim
        )
        return self.channel_axis if has_same_ndim else None

    def _open_reference_array(self, protocol: Protocol) -> OpenedSide:
        """Wrap a reference array.

        Raises `InputError` if a required spacing is missing or the prediction is a SimpleITK image.
        """
        if not self.has_spacing and protocol.geometry.is_from_header:
            raise InputError(
                "is an array, which has no spacing. Give spacing=(...) in millimetres, in the "
                "order of its axes."
            )
        if is_simpleitk(self.prediction):
            raise InputError(
                "is an array and the prediction a SimpleITK image. Give two images or two arrays."
            )
        axis = self.get_channel_axis(Side.REFERENCE)
        image = from_array(self.reference, axis, self.spacing, self.reference_affine)
        image = replace(image, slabs=self.device_voxels.get(Side.REFERENCE, image.slabs))
        channel_hint = ", read with channels as the prediction is (labels need no channel_axis),"
        return OpenedSide(image, f"The reference{channel_hint if image.channels > 1 else ''}")

    def open_prediction(self, reference: Geometry | None, protocol: Protocol) -> OpenedSide:
        """Open the prediction path, image or array, with `is_logits` if `channel_axis` is set."""
        if is_path(self.prediction):
            opened = self._file_case.open_prediction(reference, protocol)
        elif has_geometry(self.prediction):
            with annotate_errors("The prediction"):
                opened = OpenedSide(from_image(self.prediction), "The prediction")
        else:
            with annotate_errors("The prediction"):
                opened = OpenedSide(self._wrap_prediction_array(reference), "The prediction")
        return opened._replace(is_logits=self.channel_axis is not None)

    def _wrap_prediction_array(self, reference: Geometry | None) -> Image:
        """Return the prediction as an `Image`, on the grid `reference` if only that has a MONAI affine."""
        image = from_array(self.prediction, self.channel_axis, None, self.prediction_affine)
        image = replace(image, slabs=self.device_voxels.get(Side.PREDICTION, image.slabs))
        is_placed_by_monai = self.reference_affine is not None and self.prediction_affine is None
        if is_placed_by_monai and reference and reference.shape == image.geometry.shape:
            return replace(image, geometry=reference)
        return image


def share_device_batches(cases: list[MemoryCase]) -> list[MemoryCase]:
    """Return `cases` with one `DeviceBatch` per side, if its arrays are alike and on one device."""
    batches = {}
    for side in Side if len(cases) > 1 else ():
        arrays = [getattr(case, side) for case in cases]
        if not all(devices.is_on_device(array) for array in arrays):
            continue
        with suppress(InputError):  # opening the case raises it again, with the side's name
            images = [
                from_array(array, case.get_channel_axis(side), None, None)
                for array, case in zip(arrays, cases, strict=True)
            ]
            channels = [i.slabs.array for i in images if isinstance(i.slabs, DeviceVoxels)]
            kinds = {(array.shape, array.dtype, str(array.device)) for array in channels}
            voxel_count = sum(prod(image.geometry.shape) for image in images)
            if len(channels) == len(cases) and len(kinds) == 1 and voxel_count <= _MAX_BATCH_VOXELS:
                batches[side] = DeviceBatch(channels)
    return [
        replace(case, device_voxels={s: DeviceVoxels(batch, index) for s, batch in batches.items()})
        for index, case in enumerate(cases)
    ]
