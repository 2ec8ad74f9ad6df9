"""NumPy .npz archives: label arrays selected by key, and nnU-Net's probabilities. Nothing is unpickled."""

from __future__ import annotations

import re
import zipfile
from dataclasses import replace
from functools import partial
from math import inf, prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from zlib_ng import zlib_ng

from segeval.errors import InputError, format_list
from segeval.findings import Code, Finding
from segeval.io.file_roles import Role, infer_role
from segeval.io.formats.npy import NPY_HEADER_ERRORS
from segeval.io.image import Image, Slabs, build_headerless_geometry
from segeval.io.streams import CORRUPTION_ERRORS, deinterleave_channels, stream_slabs
from segeval.masks.geometry import RAS
from segeval.masks.segmentation import Side

_READ_ERRORS: tuple[type[Exception], ...] = (InputError, OSError, *CORRUPTION_ERRORS)
_SIDE_KEYS = {
    Side.REFERENCE: ("gts", "gt", "reference"),
    Side.PREDICTION: ("segs", "pred", "preds", "prediction"),
}
# Each of these may be on either side.
_NEUTRAL_KEYS = ("label", "labels", "mask", "masks", "seg", "segmentation")
_LABEL_KEYS = (*_SIDE_KEYS[Side.REFERENCE], *_SIDE_KEYS[Side.PREDICTION], *_NEUTRAL_KEYS)
_SIDE_ROLES = {Side.REFERENCE: Role.REFERENCE, Side.PREDICTION: Role.PREDICTION}
_SCORE_KEY = re.compile("prob|logit|softmax|score", re.I)
_MEDSAM_KEYS = ("gts", "segs")
_SCAN_KEYS = ("img", "imgs", "image", "images")
_UNUSED_GEOMETRY_KEYS = ("affine", "direction", "pixdim", "spacings", "voxel_size", "unit", "units")

_PROBABILITY_KEYS = ("probabilities", "softmax")  # of nnU-Net 2 and nnU-Net 1


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype[Any]


def open_image(path: Path, side: Side | None = None) -> Image:
    """Open the label array of `side`. Its axes are in array order, as in a .npy file.

    Raises `InputError` if the array has no channels, or its shape, dtype or spacing is invalid.
    """
    keys = _list_keys(path)
    key = select_key(path, keys, side)
    shape, is_fortran_order, _ = _read_header(path, key)
    channel_count, shape = (shape[0], shape[1:]) if len(shape) == 4 else (1, shape)
    if channel_count < 1:
        raise InputError(f"has no channels in '{key}'. Save a label array.")
    geometry = build_headerless_geometry(shape, unit="pixel" if len(shape) == 2 else None)
    findings = []
    if side and key in _SIDE_KEYS[side.other]:
        message = (
            f"was read from '{key}', the key of a {side.other}, since it has no other label array."
        )
        findings.append(Finding("warning", Code.ODD_METADATA, message))
    if unused_keys := [name for name in keys if name in _UNUSED_GEOMETRY_KEYS]:
        message = (
            f"has the arrays {format_list(unused_keys)}, which are not used. Only 'spacing' is."
        )
        findings.append(Finding("warning", Code.ODD_METADATA, message))
    if "spacing" in keys:
        spacing = _read_spacing(path, shape, is_medsam=any(k in _MEDSAM_KEYS for k in keys))
        x, y, z = (*spacing, 1.0)[:3]
        geometry = replace(geometry, affine=np.diag([x, y, z, 1.0]), pixdim=(x, y, z), unit="mm")
        if len(set(spacing)) > 1:
            sizes = ", ".join(f"{size:.6g}" for size in spacing)
            message = f"was read with the spacing ({sizes}) along the axes {shape} of '{key}'."
            findings.append(Finding("info", Code.NO_ORIENTATION, message))

    image = Image(
        geometry, partial(_read_slabs, path, key), channel_count, findings=tuple(findings)
    )
    if not is_fortran_order:
        return replace(image, stored_axes=(2, 1, 0) if len(shape) == 3 else (1, 0, 2))
    if channel_count > 1:
        return replace(image, slabs=partial(deinterleave_channels, image.slabs, channel_count))
    return image


def may_hold_labels(path: Path, has_sibling_image: bool) -> bool:
    """Return False for an archive of probabilities, a scan or metadata, which is not a case.

    An unreadable archive counts as a case, so that its error is reported, unless another image file
    has the same stem (`has_sibling_image`).
    """
    try:
        keys = _list_keys(path)
        if any(key in _LABEL_KEYS for key in keys):
            return True
        if has_sibling_image or any(key in _PROBABILITY_KEYS for key in keys):
            return False
        return any(len(_read_header(path, key).shape) > 1 for key in keys)
    except _READ_ERRORS:
        return not has_sibling_image


def has_both_sides(path: Path) -> bool:
    """Return True if `path` is an archive from which the two sides read different arrays."""
    try:
        keys = _list_keys(path) if path.suffix.lower() == ".npz" else []
        return len({select_key(path, keys, side) for side in Side}) > 1
    except _READ_ERRORS:
        return False


def _list_side_candidates(path: Path, keys: list[str], side: Side) -> list[str]:
    """List the best-named `keys` for `side`. The other side's key is one only if no other remains."""
    if exact_keys := [key for key in keys if key in _SIDE_KEYS[side]]:
        return exact_keys
    other_side_keys = [key for key in keys if key in _SIDE_KEYS[side.other]]
    excluded = (*other_side_keys, *_SCAN_KEYS, *_UNUSED_GEOMETRY_KEYS, "spacing")
    arrays = [k for k in keys if k not in excluded and len(_read_header(path, k).shape) > 1]
    masks = [key for key in arrays if not _SCORE_KEY.search(key)]
    return (
        [key for key in masks if infer_role(key) == _SIDE_ROLES[side]]
        or [key for key in masks if key in _NEUTRAL_KEYS]
        or (masks if other_side_keys else [])
        or (other_side_keys and other_side_keys + arrays)
    )


def select_key(path: Path, keys: list[str], side: Side | None) -> str:
    """Return the key of the array for `side` (None if unknown); `InputError` unless it is unique."""
    label_keys = [key for key in keys if key in _LABEL_KEYS]
    if not (candidates := _list_side_candidates(path, keys, side) if side else label_keys):
        other_keys = [key for key in keys if key not in ("spacing", *_UNUSED_GEOMETRY_KEYS)]
        # A scan is opened without a side.
        scan_keys = [key for key in keys if key in _SCAN_KEYS and not side]
        candidates = scan_keys or [key for key in other_keys if key not in _PROBABILITY_KEYS]
    if len(candidates) != 1:
        raise InputError(
            f"has the arrays [{format_list(keys)}], and no single one is named as the {side or 'mask'}. "
            "Save a reference under the key 'gts' and a prediction under 'segs'."
        )
    return candidates[0]


def _read_spacing(path: Path, shape: tuple[int, ...], is_medsam: bool) -> list[float]:
    """Return the archive's spacing in the axis order of an array of `shape`.

    Raises `InputError` if it has the wrong length or a value that is not positive and finite.
    """
    spacing_shape = _read_header(path, "spacing").shape
    # MedSAM keeps a volume's three values with each of its slices.
    if spacing_shape != (len(shape),) and not (is_medsam and spacing_shape == (3,)):
        raise InputError(
            f"has a 'spacing' of shape {spacing_shape} for an array of shape {shape}. Save one "
            "number per axis."
        )
    spacing = (
        np.concatenate(list(_read_slabs(path, "spacing"))).astype(float).tolist()[: len(shape)]
    )
    if not all(0 < size < inf for size in spacing):
        raise InputError(f"has spacing={spacing}. Save positive values in mm.")
    # MedSAM saves SimpleITK's (x, y, z) spacing with a (z, y, x) array. If the last two values are
    # equal and so are the last two lengths, they describe the square slices and are in array order.
    is_array_order = len(shape) == 3 and spacing[1] == spacing[2] and shape[1] == shape[2]
    return spacing[::-1] if is_medsam and not is_array_order else spacing


def _list_keys(path: Path) -> list[str]:
    """Return the array names in the archive at `path`. Raises `BadZipFile` if it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (RuntimeError, ValueError) as error:  # an unknown version, or undecodable names
        raise zipfile.BadZipFile(error) from None
    return [name.removesuffix(".npy") for name in names if name.endswith(".npy")]


def _read_header(path: Path, key: str) -> _ArrayHeader:
    """Read the header of array `key`. Raises InputError unless its dtype is numeric."""
    with _open_member(path, key) as stream:
        return _parse_header(stream, key)


def _read_slabs(path: Path, key: str) -> Slabs:
    """Yield the values of array `key` in storage order, and verify its checksum."""
    with _open_member(path, key) as stream:
        header = _parse_header(stream, key)
        yield from stream_slabs(stream, header.dtype, prod(header.shape))


def _open_member(path: Path, key: str) -> IO[bytes]:
    """Open the .npy member `key` of the archive at `path` as a decompressed stream.

    Raises `zipfile.BadZipFile` if the member is missing or cannot be opened.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo(f"{key}.npy")
            stream = archive.open(member)  # stays open after the archive is closed
            if member.compress_type == zipfile.ZIP_DEFLATED:
                # zipfile has no option for the faster zlib-ng, and decompression dominates reading.
                vars(stream)["_decompressor"] = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
            return stream
    except (RuntimeError, ValueError, KeyError) as error:  # encrypted, or an unknown compression
        raise zipfile.BadZipFile(error) from None


def _parse_header(stream: IO[bytes], key: str) -> _ArrayHeader:
    """Read the .npy header of the array `key` from `stream`.

    Raises `InputError` if it is unreadable, or the dtype is not a real number of at most 8 bytes.
    """
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        header = _ArrayHeader(*read(stream))
    except NPY_HEADER_ERRORS as error:
        raise InputError(
            f"has no readable NumPy header for '{key}' ({error}). Save it again."
        ) from None
    if header.dtype.kind not in "biuf" or header.dtype.itemsize > 8:
        raise InputError(
            f"holds values of type {header.dtype} in '{key}', not plain numbers. Save a numeric array."
        )
    return header


def open_probabilities(path: Path, labels: Image) -> Image:
    """Open `path` on the grid of `labels`, its sibling label map.

    nnU-Net's WithReorient readers restore the label map's orientation but leave the probabilities in
    RAS, so the RAS grid is the image's `alternative` when the two orientations differ.

    Raises `InputError` if there is no `probabilities` or `softmax` array that fits that grid.
    """
    keys = _list_keys(path)
    key = next((key for key in _PROBABILITY_KEYS if key in keys), None)
    if key is None:
        raise InputError(
            f"has the arrays [{format_list(keys)}], and none is named 'probabilities' or 'softmax'. Save "
            "the probabilities under one of these keys, as nnU-Net does."
        )
    shape, is_fortran, _ = _read_header(path, key)
    slabs = partial(_read_slabs, path, key)

    image, label_grid = None, labels.geometry
    ras_grid = label_grid.reorient(RAS)
    for grid in [label_grid] if ras_grid is label_grid else [ras_grid, label_grid]:
        if not is_fortran and shape[:0:-1] == grid.shape:
            image = Image(
                grid,
                slabs,
                shape[0],
                findings=labels.findings,
                sibling_label_map=labels,
                alternative=image,
            )
    if image is None:
        advice = (
            "nnU-Net 1 crops its softmax to a box that only its pickle records, and segeval opens no "
            "pickle. Pad the array to the label map's shape, or score the label maps."
            if key == "softmax"
            else "Save it as nnU-Net does."
        )
        raise InputError(
            f"has shape {shape}, which is not (channels, z, y, x) in C order for the "
            f"{label_grid.size} label map beside it. {advice}"
        )
    return image
