"""MetaImage: .mha, and .mhd with its data file.

SimpleITK returns wrong voxels without an error when the compressed data is damaged, so the few
header lines are parsed here, and the checksum of compressed voxels is always verified.
"""

from __future__ import annotations

from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from segeval.errors import InputError
from segeval.findings import Code, Finding
from segeval.io.formats.units import parse_length_unit
from segeval.io.image import Image, Slabs
from segeval.io.streams import (
    MAX_TEXT_HEADER_BYTES,
    ZlibStream,
    deinterleave_channels,
    resolve_data_file,
    skip_header,
    stream_slabs,
)
from segeval.masks.geometry import LPS, Geometry

_DIRECTION_FIELDS = ("TransformMatrix", "Rotation", "Orientation")
_INTEGER_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_ELEMENT_DTYPES = {
    **{f"MET_{name}": f"i{size}" for name, size in _INTEGER_BYTES.items()},
    **{f"MET_U{name}": f"u{size}" for name, size in _INTEGER_BYTES.items()},
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}


def open_image(path: Path) -> Image:
    """Parse the MetaImage header at `path`; voxels are read on demand.

    Raises `InputError` if the header is malformed or unsupported.
    """
    header: dict[str, str] = {}
    with path.open("rb") as stream:
        while "ElementDataFile" not in header and stream.tell() < MAX_TEXT_HEADER_BYTES:
            if not (line := stream.readline(1 << 16)):
                break
            key, _, value = line.decode("utf-8-sig", errors="replace").partition("=")
            header[key.strip()] = value.strip()
        offset = stream.tell()
    try:
        return _build_image(path, header, offset)
    except InputError:
        raise
    except (ValueError, LookupError) as error:
        cause = f"{error} is absent or unknown" if isinstance(error, KeyError) else error
        raise InputError(
            f"has no usable MetaImage header: {cause!s:.120}. Export it again."
        ) from None


def _build_image(path: Path, header: dict[str, str], offset: int) -> Image:
    """Return the image described by `header`, whose text ends at byte `offset` of `path`.

    Raises `InputError` if the dimensions, encoding or length unit are unsupported.
    """

    def get_field(*names: str, default: str = "") -> str:
        return next((header[name] for name in names if name in header), default)

    def is_true(*names: str, default: str = "") -> bool:
        return get_field(*names, default=default).lower() in ("true", "t", "1")

    def parse_numbers(*names: str) -> list[float]:
        return [float(number) for number in get_field(*names).split()]

    shape = [int(length) for length in header["DimSize"].split()]
    ndim = len(shape)
    components, frames = int(get_field("ElementNumberOfChannels", default="1")), prod(shape[3:])
    if ndim not in (2, 3, 4) or min(components, frames) != 1:
        raise InputError(
            f"is not a 2-D or 3-D image or a series of them: DimSize is {shape[:8]} and "
            f"ElementNumberOfChannels is {components}. Export a label map."
        )
    skip_bytes = int(get_field("HeaderSize", default="0"))
    if not is_true("BinaryData", default="true") or (skip_bytes and is_true("CompressedData")):
        raise InputError(
            "has BinaryData=False, or HeaderSize with CompressedData. Save it as a binary .mha file."
        )
    order = ">" if is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    dtype = np.dtype(order + _ELEMENT_DTYPES[header["ElementType"]])
    directions = np.reshape(parse_numbers(*_DIRECTION_FIELDS) or np.eye(ndim), (ndim, ndim))
    spacing = np.reshape(parse_numbers("ElementSpacing", "ElementSize") or np.ones(ndim), (ndim, 1))
    origin = np.reshape(parse_numbers("Offset", "Origin", "Position") or np.zeros(ndim), ndim)
    unit = get_field("DistanceUnits", default="?")  # MetaIO writes "?" for an unknown unit
    if not (mm_per_unit := parse_length_unit("mm" if unit in ("?", "") else unit)):
        raise InputError(f"has DistanceUnits={unit!r:.40}. Export it in um, mm or cm.")
    spacing, origin = spacing * mm_per_unit, origin * mm_per_unit
    findings: tuple[Finding, ...] = ()
    orientation = get_field("AnatomicalOrientation").upper()
    if orientation.strip("?") not in ("", "RA", "RAI") and not parse_numbers(*_DIRECTION_FIELDS):
        message = (
            f"has AnatomicalOrientation={orientation:.8} and no TransformMatrix. As in ITK, its axes "
            "are taken as RAI."
        )
        findings = (Finding("warning", Code.ODD_METADATA, message),)
    is_local = header["ElementDataFile"].upper() == "LOCAL"
    data_path = path if is_local else resolve_data_file(path, header["ElementDataFile"])

    count = prod(shape) * components

    def read_stored_slabs() -> Slabs:
        with data_path.open("rb") as stream:
            stream.seek(offset if is_local else 0)
            skip_header(stream, skip_bytes, count * dtype.itemsize)
            yield from stream_slabs(
                ZlibStream(stream) if is_true("CompressedData") else stream, dtype, count
            )

    geometry = Geometry.from_steps(shape[:3], (directions * spacing)[:3, :3], origin[:3], LPS)
    slabs = (
        read_stored_slabs
        if components == 1
        else partial(deinterleave_channels, read_stored_slabs, components)
    )
    return Image(
        geometry,
        slabs,
        components * frames,
        findings=findings,
        data_files=() if is_local else (data_path,),
    )
