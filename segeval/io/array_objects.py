"""Arrays, tensors and other libraries' images as segeval's images. None of those libraries is imported."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from segeval.errors import InputError
from segeval.io.devices import (
    DeviceBatch,
    DeviceVoxels,
    get_array_namespace,
    is_on_device,
    to_numpy,
)
from segeval.io.image import Image, build_array_image, build_headerless_geometry
from segeval.kernels import Floats
from segeval.masks.geometry import LPS, Geometry


def is_simpleitk(value: Any) -> bool:
    return hasattr(value, "GetSpacing")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def has_geometry(value: Any) -> bool:
    """Return True for a SimpleITK image, a nibabel image or a path, and False for a plain array."""
    return is_simpleitk(value) or hasattr(value, "dataobj") or is_path(value)


def from_array(
    array: Any, channel_axis: int | None, spacing: Sequence[float] | None, affine: Floats | None
) -> Image:
    """Wrap a host or device `array` as an `Image`.

    `spacing` is in mm, in the order of the spatial axes, and `affine` maps indices to RAS mm.
    Without either, the image later takes the geometry of the other side.

    Raises `InputError` if the axes do not fit `channel_axis`, `spacing` or `affine`, or a spacing
    is not positive and finite.
    """
    if channel_axis is None and array.ndim > 3:
        raise InputError(
            f"has shape {array.shape}. If one axis holds channels, give channel_axis; score a batch "
            "with Evaluator."
        )
    channels = (
        array[None, ...]
        if channel_axis is None
        else get_array_namespace(array).moveaxis(array, channel_axis, 0)
    )
    geometry = build_headerless_geometry(tuple(channels.shape[1:]), unit=None)
    if affine is not None:
        if len(affine) <= geometry.ndim:
            raise InputError(f"has {geometry.ndim} spatial axes, but a 2-D affine. Give spacing.")
        steps = affine[:-1, : geometry.ndim].T
        geometry = Geometry.from_steps(channels.shape[1:], steps, affine[:-1, -1])
    if spacing is not None:
        if len(spacing) != geometry.ndim:
            raise InputError(
                f"has {geometry.ndim} spatial axes, but spacing has {len(spacing)} numbers. Give "
                "one for each."
            )
        if not all(0 < size < np.inf for size in spacing):
            raise InputError(f"has the spacing {tuple(spacing)}. Give positive values in mm.")
        x, y, z = (*spacing, 1.0)[:3]
        geometry = replace(geometry, affine=np.diag([x, y, z, 1.0]), pixdim=(x, y, z), unit="mm")
    # Complex values are copied to the host, where `build_array_image` rejects them.
    if is_on_device(channels) and "complex" not in str(channels.dtype):
        return Image(geometry, DeviceVoxels(DeviceBatch([channels])), channels.shape[0])
    return build_array_image(to_numpy(channels), geometry)


def copy_to_host(image: Image) -> Image:
    """Copy an image from its device, so that its values are summed in the host's order."""
    if not isinstance(image.slabs, DeviceVoxels):
        return image
    return build_array_image(to_numpy(image.slabs.array), image.geometry)


def from_image(value: Any) -> Image:
    """Wrap a nibabel or SimpleITK image as an `Image`."""
    return _from_simpleitk(value) if is_simpleitk(value) else _from_nibabel(value)


def _from_simpleitk(image: Any) -> Image:
    """Wrap a view of a SimpleITK `image`, with vector components as channels.

    Raises `InputError` if it has more than 3 axes.
    """
    import SimpleITK as sitk

    ndim, spacing = image.GetDimension(), image.GetSpacing()
    if ndim > 3:
        raise InputError(f"has {ndim} axes. Give a 2-D or 3-D image.")
    steps = (np.reshape(image.GetDirection(), (ndim, ndim)) * spacing).T
    geometry = Geometry.from_steps(image.GetSize(), steps, np.array(image.GetOrigin()), LPS)
    array = sitk.GetArrayViewFromImage(image).T  # a vector image's components come first
    x, y, z = (*spacing, 1.0)[:3]
    return build_array_image(
        array if array.ndim > ndim else array[None], replace(geometry, pixdim=(x, y, z))
    )


def _from_nibabel(image: Any) -> Image:
    """Wrap a nibabel `image` with its geometry in mm; axes after the third become channels.

    Raises `InputError` if it has no affine or fewer than 2 axes.
    """
    from segeval.io.formats.nifti import get_nifti_unit_scale, parse_analyze_unit

    array = np.asanyarray(image.dataobj)
    if image.affine is None or array.ndim < 2:
        raise InputError("has no affine, or fewer than 2 axes. Give its array and a spacing.")
    nx, ny, nz = (*array.shape, 1)[:3]
    shape, header = (nx, ny, nz), image.header
    mm = get_nifti_unit_scale(header) if "xyzt_units" in header else 1.0
    if "vox_units" in header:
        mm = parse_analyze_unit(header["vox_units"].item())
    x, y, z = (mm * float(size) for size in (*header.get_zooms(), 1)[:3])
    is_oriented = "sform_code" not in header or bool(header["sform_code"] or header["qform_code"])
    affine = np.diag([mm, mm, mm, 1]) @ image.affine
    geometry = Geometry(shape, affine, (x, y, z), min(array.ndim, 3), is_oriented=is_oriented)
    return build_array_image(np.moveaxis(array.reshape((*shape, -1), order="A"), 3, 0), geometry)
