"""A case's scan as a dense array, for thumbnails and the viewer. Scoring does not read it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.io.dicom.detection import is_dicom
from segeval.io.files import annotate_errors, open_file
from segeval.io.image import Image, Scaling
from segeval.io.rasters import ColourImageError
from segeval.masks.geometry import Geometry

_AIR_THRESHOLD_HU = -500


@dataclass(frozen=True)
class Scan:
    """An intensity image. `stored` has the axes of `geometry`, and `scaling` is not yet applied."""

    stored: NDArray[Any]
    geometry: Geometry
    scaling: Scaling

    @cached_property
    def is_ct(self) -> bool:
        """True if a subsample has values below -500, as air has in Hounsfield units."""
        return bool(self.scaling.scale_values(self.stored[::4, ::4]).min() < _AIR_THRESHOLD_HU)


def read_scan(path: Path | None, masks: Geometry) -> Scan:
    """Read the first channel of `path`, or of its DICOM series that the grid `masks` refers to.

    Raises `InputError` if `path` is None, holds no scan, or cannot be aligned with `masks`.
    """
    if path is None:
        raise InputError("No scan is named after this case.")
    with annotate_errors(path):
        if path.is_dir() or is_dicom(path):
            from segeval.io.dicom.headers import read_export
            from segeval.io.dicom.series import open_series

            image = open_series(read_export(path).slices, masks.frame, masks.series)
        else:
            image = opened if isinstance(opened := open_file(path), Image) else None
        if image is None:
            raise InputError("holds no scan.")
        if not (image.geometry.is_invertible and masks.is_invertible):
            raise InputError("cannot be aligned with the masks: one of their affines is singular.")
        if (
            not (image.geometry.has_header and masks.has_header)
            and image.geometry.shape != masks.shape
        ):
            raise InputError(
                f"is {image.geometry.size} and the masks are {masks.size}, and one of them has no "
                "header to align them by."
            )
        size, filled = prod(image.geometry.shape), 0
        flat: NDArray[Any] = np.empty(0)
        for slab in (
            map(_compute_brightness, image.colours())
            if image.colours and _is_coloured(image)
            else image.slabs()
        ):
            if not filled:
                is_small = slab.dtype.kind in "iu" and slab.itemsize <= 2
                flat = np.empty(size, slab.dtype.newbyteorder("=") if is_small else np.float32)
            flat[filled : filled + len(slab)] = slab[: size - filled]
            filled += len(slab)
            if filled >= size and image.channels > 1:
                break
    stored = flat.reshape(image.stored_shape, order="F").transpose(np.argsort(image.stored_axes))
    return Scan(stored, image.geometry, image.scaling or Scaling())


def _is_coloured(raster: Image) -> bool:
    """Return True if decoding the first slab of `raster` raises `ColourImageError`."""
    try:
        next(raster.slabs())
    except ColourImageError:
        return True
    return False


def _compute_brightness(colours: NDArray[Any]) -> NDArray[Any]:
    """Convert packed `colours` to 8-bit grey, so that coloured contours are visible on them."""
    return (((colours >> 16 & 255) + 2 * (colours >> 8 & 255) + (colours & 255)) // 4).astype(
        np.uint8
    )
