"""NRRD, with 3D Slicer's layers and segment names.

pynrrd parses the header. The voxels are streamed here, so that the checksum is always verified.
"""

from __future__ import annotations

import bz2
import io
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from nrrd.reader import _determine_datatype
from zlib_ng import gzip_ng

from segeval.errors import InputError
from segeval.io.formats.units import parse_length_unit
from segeval.io.image import Image, Segment, Slabs, build_headerless_geometry
from segeval.io.streams import (
    MAX_TEXT_HEADER_BYTES,
    deinterleave_channels,
    resolve_data_file,
    skip_header,
    stream_slabs,
)
from segeval.masks.geometry import LPS, Geometry

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "raw": lambda stream: stream,
    **dict.fromkeys(("gzip", "gz"), gzip_ng.open),
    **dict.fromkeys(("bzip2", "bz2"), bz2.open),
}
_WORLD_AXES_BY_SPACE = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
}

_LATTICE_TOLERANCE_VOXELS = 0.01


def open_image(path: Path) -> Image:
    """Parse the NRRD header at `path`; voxels are read on demand.

    Raises `InputError` if the header is malformed or unsupported.
    """
    with path.open("rb") as stream:
        head = io.BytesIO(stream.read(1 << 16))
        if b"\n\n" not in head.getvalue().replace(b"\r", b""):
            head = io.BytesIO(head.getvalue() + stream.read(MAX_TEXT_HEADER_BYTES))
    try:
        header = nrrd.read_header(head)
        text = head.getvalue()[: head.tell()]
        return _build_image(path, header | _parse_units(text), len(text), text)
    except InputError:
        raise
    except (nrrd.NRRDError, ValueError, LookupError, StopIteration) as error:
        raise InputError(f"has no usable NRRD header ({error!r:.120}). Export it again.") from None


def _parse_units(text: bytes) -> dict[str, list[str]]:
    """Parse the unit fields from the raw header `text`, since pynrrd drops the µ of µm."""
    decoded = re.sub(rb"\xc2?\xb5|\xce\xbc", b"u", text).decode(errors="replace")
    lines = re.findall(r"^((?:space )?units): (.*)$", decoded, re.M)
    return {key: shlex.split(value) for key, value in lines}


def _build_image(path: Path, header: dict[str, Any], offset: int, text: bytes) -> Image:
    """Return the image described by `header`, whose raw `text` ends at byte `offset` of `path`.

    Raises `InputError` if the encoding, skip fields or sizes are unsupported.
    """
    sizes, dtype = header["sizes"].tolist(), _determine_datatype(header)
    encoding = header["encoding"].lower()
    if encoding not in _DECODERS or dtype.kind not in "iuf":
        raise InputError(
            f"is encoded as {header['encoding']}. Save it as raw, gzip or bzip2 numbers."
        )
    skip_bytes = int(header.get("byte skip", header.get("byteskip", 0)))
    if header.get("line skip") or header.get("lineskip") or (skip_bytes and encoding != "raw"):
        raise InputError(
            "has an unsupported 'line skip' or 'byte skip'. Save it as a single .nrrd file."
        )
    spatial = list_spatial_axes(header)
    if (
        len(spatial) not in (2, 3)
        or len(sizes) - len(spatial) > 1
        or np.ptp(spatial) >= len(spatial)
    ):
        raise InputError(f"is not a 2-D or 3-D image: its sizes are {sizes}. Export a label map.")
    geometry = parse_geometry(header, spatial)
    channels = prod(sizes) // prod(geometry.shape)
    if channels < 1:
        raise InputError(f"has the impossible sizes {sizes}. Export it again.")
    detached = header.get("data file") or header.get("datafile")
    data_path = resolve_data_file(path, detached) if detached else path

    def read_stored_slabs() -> Slabs:
        with data_path.open("rb") as stream:
            stream.seek(0 if detached else offset)
            skip_header(stream, skip_bytes, prod(sizes) * dtype.itemsize)
            yield from stream_slabs(_DECODERS[encoding](stream), dtype, prod(sizes))

    slabs = (
        read_stored_slabs
        if spatial[0] == 0
        else partial(deinterleave_channels, read_stored_slabs, channels)
    )
    # Slicer saves an empty segmentation as one voxel, at a position unrelated to its scan.
    if prod(geometry.shape) == 1:
        geometry = replace(geometry, is_blank=not any(slab.any() for slab in read_stored_slabs()))
    image = Image(geometry, slabs, channels, data_files=(data_path,) if detached else ())
    return _add_segments(image, text)


def list_spatial_axes(header: dict[str, Any]) -> list[int]:
    """Return at most three spatial axes. ITK declares time as a fourth."""
    kinds = header.get("kinds", ["domain"] * header["dimension"])
    axes = [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space", "???", "none")]
    if "space directions" in header:
        steps = header["space directions"]
        axes = [axis for axis, step in enumerate(steps) if not np.isnan(step).all()]
    return axes[:3]


def parse_geometry(header: dict[str, Any], spatial: list[int]) -> Geometry:
    """Return the geometry in mm of the `spatial` axes in `header`.

    Without directions or spacings, it is headerless. Raises `InputError` if the units are unknown
    or mixed.
    """
    shape = header["sizes"][spatial].tolist()
    # `space units` are per world axis and `units` per array axis. With `spacings`, the two coincide.
    units = header.get("space units") or [header.get("units", [""] * 4)[axis] for axis in spatial]
    scales = [parse_length_unit(unit or units[0] or "mm") for unit in units[:3]]
    is_per_array_axis = "space directions" in header and not header.get("space units")
    if None in scales or (is_per_array_axis and len(set(scales)) > 1):
        raise InputError(f"has unknown or mixed units, {units}. Export it in millimetres.")
    if "space directions" in header:
        steps = header["space directions"][spatial, :3]
    elif "spacings" in header:
        steps = np.diag(header["spacings"][spatial])
    else:
        return build_headerless_geometry(tuple(shape), unit=None)
    origin = header.get("space origin", np.zeros(steps.shape[1]))[:3]
    axis_mins = header.get("axis mins", header.get("axismins"))
    if axis_mins is not None and "space directions" not in header:
        # A minimum is the first voxel's edge, unless the axis says that its samples are nodes.
        centres = header.get("centerings", header.get("centers", ["cell"] * header["dimension"]))
        is_cell = [centres[axis] != "node" for axis in spatial]
        origin = np.nan_to_num(axis_mins[spatial] + np.diag(steps) * is_cell / 2)
    world = _WORLD_AXES_BY_SPACE.get(header.get("space", "").lower().removesuffix("-time"), LPS)
    mm_per_unit = np.resize(np.array(scales, float), steps.shape[1])
    geometry = Geometry.from_steps(shape, steps * mm_per_unit, origin * mm_per_unit, world)
    return replace(geometry, is_oriented="space directions" in header)


def _add_segments(image: Image, text: bytes) -> Image:
    """Return `image` with the segments and uncropped geometry given by the header bytes `text`."""
    image = replace(image, segments=_parse_segments(text, image.channels))
    if not image.segments:
        return image
    geometry = replace(image.geometry, may_be_cropped=True)
    if extent_match := re.search(
        rb"^Segmentation_Extent:=(-?\d+) \S+ (-?\d+) \S+ (-?\d+) ", text, re.M
    ):
        # Early Slicer versions stored the whole scan's origin, in RAS, and the crop's start indices.
        geometry = replace(geometry, affine=np.diag([*LPS, 1]) @ geometry.affine, is_partial=True)
        geometry = geometry.with_extent(
            [-int(index) for index in extent_match.groups()], geometry.shape
        )
    image = replace(image, geometry=geometry)
    scan = _parse_scan_grid(text)
    return (
        _pad_to_scan(image, scan)
        if scan and geometry.is_invertible and not geometry.is_blank
        else image
    )


def _parse_scan_grid(text: bytes) -> Geometry | None:
    """Return the scan's grid from Slicer's "Reference image geometry" in the header `text`, or None."""
    match = re.search(rb"Reference image geometry\|((?:[-+.\de]+;){22})", text)
    if not match:
        return None
    numbers = np.array(match[1].split(b";")[:-1], float)
    affine, (lower, upper) = numbers[:16].reshape(4, 4), numbers[16:].reshape(3, 2).T
    x, y, z = (int(length) for length in (upper - lower + 1).clip(1, 1e9))
    return Geometry((x, y, z), affine, (1.0, 1.0, 1.0)).with_extent((-lower).tolist(), (x, y, z))


def _pad_to_scan(image: Image, scan: Geometry) -> Image:
    """Pad `image` to the extent of `scan`, whose diagonal is the distance penalty for a miss."""
    crop_grid = image.geometry
    corners = crop_grid.map_box_corners(scan)
    if not np.abs(corners - np.rint(corners)).max() < _LATTICE_TOLERANCE_VOXELS:
        return image
    padded_grid = crop_grid.cover_indices(corners)
    if padded_grid.shape == crop_grid.shape:
        return image
    x, y, z = np.rint(padded_grid.map_box_corners(crop_grid)[0]).astype(int).tolist()
    (width, height, depth), area = crop_grid.shape, crop_grid.shape[0] * crop_grid.shape[1]

    def read_slabs() -> Slabs:
        stored = image.slabs()
        buffer = next(stored)
        for index in list(range(padded_grid.shape[2])) * image.channels:
            plane = np.zeros(padded_grid.shape[1::-1], buffer.dtype)
            if z <= index < z + depth:
                while len(buffer) < area:
                    buffer = np.concatenate([buffer, next(stored)], dtype=buffer.dtype)
                plane[y : y + height, x : x + width] = buffer[:area].reshape(height, width)
                buffer = buffer[area:]
            yield plane.ravel()
        next(stored, None)  # exhausting the iterator verifies the checksum

    return replace(image, geometry=replace(padded_grid, is_partial=False), slabs=read_slabs)


def _parse_segments(text: bytes, layer_count: int) -> tuple[Segment, ...]:
    """Read the segments from the header's bytes, since pynrrd drops letters that are not ASCII.

    Raises `ValueError` if a segment's layer is not in `range(layer_count)`.
    """
    fields: dict[int, dict[str, str]] = {}
    for index, key, value in re.findall(
        r"^Segment(\d+)_(\w+):=(.*?)\r?$", text.decode(errors="replace"), re.M
    ):
        fields.setdefault(int(index), {})[key] = value
    segments = []
    for index, entry in fields.items():
        # Before Slicer 4.11, each segment had a separate layer and the value 1.
        layer, value = int(entry.get("Layer", index)), int(entry.get("LabelValue", 1))
        if not 0 <= layer < layer_count:
            raise ValueError(f"segment {index} is on layer {layer} of {layer_count}")
        number = value if "LabelValue" in entry else index + 1
        segments.append(Segment(entry.get("Name", ""), number, layer, value))
    return tuple(segments)
