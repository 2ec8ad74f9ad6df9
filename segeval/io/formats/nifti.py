"""NIfTI-1 and NIfTI-2, as one file or as .hdr and .img; and Analyze.

The header is viewed as a NumPy record. nibabel's loader repairs headers silently and stops before
a gzip stream's checksum, and importing it would take a sixth of a short command.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from math import hypot, isfinite, prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.findings import Code, Finding
from segeval.io.formats.units import parse_length_unit
from segeval.io.image import Image, Scaling
from segeval.io.streams import (
    MAX_TEXT_HEADER_BYTES,
    open_stream,
    resolve_data_file,
    stream_slabs,
)
from segeval.kernels import Floats
from segeval.masks.geometry import Geometry
from segeval.protocol.label_tables import parse_caret_table

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and micrometres; unknown means mm
_ANALYZE_UNIT_BYTES = slice(56, 60)  # vox_units
_MAX_HEADER_BYTES = 1 << 28
_QFORM_TOLERANCE_VOXELS = 0.1
_QUATERNION_TOLERANCE = 3 * 2.0**-23  # float32 rounding, by which its squared length may exceed 1
_NIFTI1_HEADER_BYTES, _NIFTI2_HEADER_BYTES = 348, 540
_EXTENSION_FLAG_BYTES = 4  # between the header and its extensions or voxels
_DTYPES = {
    2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8",
    1280: "u8",
}  # fmt: skip
_UNSUPPORTED_DTYPES = {
    1: "binary", 32: "complex64", 128: "RGB", 1536: "float128", 1792: "complex128",
    2048: "complex256", 2304: "RGBA",
}  # fmt: skip
# The format and byte offset of each field that is read, in NIfTI-1 and in NIfTI-2.
_FIELDS = {
    "dim": (("8i2", 40), ("8i8", 16)),
    "datatype": (("i2", 70), ("i2", 12)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl_slope": (("f4", 112), ("f8", 176)),
    "scl_inter": (("f4", 116), ("f8", 184)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "quatern": (("3f4", 256), ("3f8", 352)),
    "qoffset": (("3f4", 268), ("3f8", 376)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
    "magic": (("S4", 344), ("S4", 4)),
}


class _Layout(NamedTuple):
    """The header of one NIfTI version in one byte order."""

    record: Any  # a structured dtype of `_FIELDS`, as long as the header
    byte_order: Any  # "<" or ">"
    signature: bytes  # the first four bytes, which hold the header's size
    single_magic: bytes  # of a .nii file
    pair_magic: bytes  # of a .hdr file


def _build_layout(version: int, size: int, byte_order: str) -> _Layout:
    """Return the header layout of NIfTI `version` 1 or 2, whose header has `size` bytes."""
    fields = {name: entries[version - 1] for name, entries in _FIELDS.items()}
    formats, offsets = zip(*fields.values(), strict=True)
    record = np.dtype(
        {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": size}
    )
    signature = np.array(size, f"{byte_order}i4").tobytes()
    magics = b"n+%d" % version, b"ni%d" % version
    return _Layout(record.newbyteorder(byte_order), byte_order, signature, *magics)  # type: ignore[arg-type]


_LAYOUTS = [
    _build_layout(version, size, byte_order)
    for version, size in ((1, _NIFTI1_HEADER_BYTES), (2, _NIFTI2_HEADER_BYTES))
    for byte_order in "<>"
]


class _Header(NamedTuple):
    geometry: Geometry
    channels: int
    dtype: np.dtype[Any]
    offset: int
    scaling: Scaling | None
    findings: tuple[Finding, ...]


def open_image(path: Path) -> Image:
    """Parse the NIfTI or Analyze header at `path`; voxels are read on demand."""
    is_pair = ".hdr" in path.name.lower()[-7:]
    with open_stream(path) as stream:
        header = _decode_header(stream.read(_NIFTI2_HEADER_BYTES), is_pair)
    data_path = _find_image_file(path) if is_pair else path

    def read_slabs() -> Iterator[NDArray[Any]]:
        with open_stream(data_path) as stream:
            stream.seek(header.offset)
            yield from stream_slabs(
                stream, header.dtype, prod(header.geometry.shape) * header.channels
            )

    return Image(
        header.geometry,
        read_slabs,
        header.channels,
        header.scaling,
        header.findings,
        data_files=(data_path,) if is_pair else (),
        label_names=dict if is_pair else partial(_read_label_names, path, header.offset),
    )


def _read_label_names(path: Path, header_bytes: int) -> dict[int, str]:
    """Return the label names in a Caret XML extension within the first `header_bytes` of `path`."""
    if not _NIFTI2_HEADER_BYTES + _EXTENSION_FLAG_BYTES < header_bytes <= MAX_TEXT_HEADER_BYTES:
        return {}
    with open_stream(path) as stream:
        return dict(_parse_extensions(stream.read(header_bytes)[_NIFTI1_HEADER_BYTES:]))


@lru_cache(maxsize=1)  # a tool writes the same table into every file
def _parse_extensions(extensions: bytes) -> dict[int, str]:
    return parse_caret_table(extensions.decode(errors="replace"))


@lru_cache(maxsize=1)  # a prediction often begins with the same bytes as its reference
def _decode_header(block: bytes, is_pair: bool) -> _Header:
    """Validate and decode `block`, the first bytes of a file. `is_pair` is True for .hdr and .img.

    Raises `InputError` if the header is damaged or has fewer than 2 or more than 7 axes.
    """
    header, layout = _parse_header(block, is_pair)
    ndim, *lengths = header["dim"].tolist()
    if not 2 <= ndim <= 7 or min(lengths[:ndim]) < 1:
        raise InputError(
            f"is not a 2-D or 3-D image: its header gives {ndim} axes of lengths "
            f"{lengths[: max(ndim, 0)]}. Export it again."
        )
    shape: Any = (*lengths[:ndim], 1)
    is_nifti = header["magic"] in (layout.single_magic, layout.pair_magic)
    mm_per_unit = (
        get_nifti_unit_scale(header) if is_nifti else parse_analyze_unit(block[_ANALYZE_UNIT_BYTES])
    )
    affine, findings = _choose_affine(header, shape[:3])
    if mm_per_unit != 1:
        affine[:3] *= mm_per_unit
    x, y, z = (mm_per_unit * size for size in header["pixdim"][1:4].tolist())
    is_oriented = bool(header["sform_code"] > 0 or header["qform_code"] > 0)
    geometry = Geometry(
        shape[:3],
        affine,
        (x, y, z if ndim > 2 else mm_per_unit),
        min(ndim, 3),
        is_oriented=is_oriented,
    )
    dtype = _get_stored_dtype(header).newbyteorder(layout.byte_order)
    offset = _get_data_offset(
        header, 0 if is_pair else layout.record.itemsize + _EXTENSION_FLAG_BYTES
    )
    return _Header(geometry, prod(shape[3:]), dtype, offset, _get_scaling(header), findings)


def get_nifti_unit_scale(header: Any) -> float:
    """Return the millimetres per spatial unit in `xyzt_units`, or 1 if the unit is unknown."""
    return _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)


def parse_analyze_unit(vox_units: bytes) -> float:
    """Return the millimetres per unit of an Analyze header. Most writers leave `vox_units` empty."""
    return parse_length_unit(vox_units.split(b"\0")[0].decode("latin-1").rstrip(". ")) or 1.0


def _find_image_file(header_path: Path) -> Path:
    """Return the .img or .img.gz file next to `header_path`."""
    stem = header_path.name[: header_path.name.lower().rindex(".hdr")]
    names = [stem + extension for extension in (".img", ".IMG", ".img.gz")]
    return resolve_data_file(
        header_path,
        next((name for name in names if header_path.with_name(name).exists()), names[0]),
    )


def _parse_header(block: bytes, is_pair: bool) -> tuple[dict[str, Any], _Layout]:
    """Return the unvalidated `_FIELDS` of `block`, and its layout.

    `is_pair` is True for a .hdr file, which may be Analyze. Raises `InputError` if `block` is no
    such header.
    """
    for layout in _LAYOUTS:
        if len(block) >= layout.record.itemsize and block.startswith(layout.signature):
            header = dict(zip(_FIELDS, np.frombuffer(block, layout.record, 1).item(), strict=True))
            is_nifti = header["magic"] in (layout.single_magic, layout.pair_magic)
            if is_pair and not is_nifti:  # Analyze uses these bytes for other things
                header["qform_code"] = header["sform_code"] = header["xyzt_units"] = 0
            if is_pair or header["magic"] == layout.single_magic:
                return header, layout
    if block.startswith(b"\x1f\x8b"):
        raise InputError(
            "holds gzip data where its header should be. Its name should end in .gz, once."
        )
    raise InputError(
        "has no NIfTI header: it is empty, damaged or in another format. Export it again."
    )


def _choose_affine(header: Any, shape: tuple[int, ...]) -> tuple[Floats, tuple[Finding, ...]]:
    """Return the sform, else the qform, else a diagonal affine from pixdim, with any findings."""
    qform = _get_qform(header) if header["qform_code"] > 0 else None
    if header["sform_code"] > 0:
        affine = np.array([*header["srow"].tolist(), (0, 0, 0, 1)])
        if header["dim"][0] == 2 and not affine[:3, 2].any():
            affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
        if qform is None:
            return affine, ()
        last_index = (shape[0] - 1, shape[1] - 1, shape[2] - 1, 1)
        limit = _QFORM_TOLERANCE_VOXELS * min(map(hypot, *affine[:3, :2].tolist()))
        if not (np.abs(qform - affine) @ last_index).max() <= limit:
            message = (
                "has a qform and an sform that disagree. segeval uses the sform; some tools do not."
            )
            return affine, (Finding("warning", Code.QFORM_SFORM_CONFLICT, message),)
        return affine, ()
    if qform is not None:
        return qform, ()
    message = "has neither a usable qform nor an sform, so its position in space is unknown."
    finding = Finding("info", Code.NO_ORIENTATION, message)
    return np.diag([*_sanitize_pixdim(header), 1.0]), (finding,)


def _sanitize_pixdim(header: Any) -> list[float]:
    """Return `abs(pixdim)` with 1 for zero or non-finite values. `choose_spacing` rejects those."""
    return [
        abs(size) if size and isfinite(size) else 1.0 for size in header["pixdim"][1:4].tolist()
    ]


def _get_qform(header: Any) -> Floats | None:
    """Return the qform computed with a sanitized pixdim, or None if its quaternion is too long."""
    b, c, d = header["quatern"].tolist()
    a_squared = 1 - (b * b + c * c + d * d)
    if a_squared <= -_QUATERNION_TOLERANCE:
        return None
    # For a rotation by 180°, this is 0 but for the rounding of the stored parts.
    if a_squared < 3 * np.finfo(header["quatern"].dtype).eps:
        a_squared = 0
    a, scale = sqrt(a_squared), 2 / (a_squared + b * b + c * c + d * d)
    x, y, z = _sanitize_pixdim(header)
    qform = np.eye(4)
    qform[:3, :3] += scale * np.array([
        [-c * c - d * d, b * c - a * d, b * d + a * c],
        [b * c + a * d, -b * b - d * d, c * d - a * b],
        [b * d - a * c, c * d + a * b, -b * b - c * c],
    ])  # fmt: skip
    qform[:3, :3] *= x, y, -z if header["pixdim"][0] < 0 else z
    qform[:3, 3] = header["qoffset"]
    return qform


def _get_stored_dtype(header: Any) -> np.dtype[Any]:
    """Return the voxels' dtype in native byte order. Raises `InputError` unless it is a real number."""
    if (code := header["datatype"]) in _DTYPES:
        return np.dtype(_DTYPES[code])
    if name := _UNSUPPORTED_DTYPES.get(code):
        raise InputError(f"holds {name} values, not labels. Export the labels as integers.")
    raise InputError(f"has the unknown data type {code}. Export it again.")


def _get_data_offset(header: Any, default_offset: int) -> int:
    """Return the byte offset of the voxels, which is `default_offset` if the header has 0.

    Raises `InputError` if the offset is fractional or out of range.
    """
    offset = float(header["vox_offset"]) or default_offset
    if not max(default_offset - 4, 0) <= offset <= _MAX_HEADER_BYTES or offset % 1:
        raise InputError(
            f"is damaged: its header puts the voxels at byte {offset:g}. Export it again."
        )
    return int(offset)


def _get_scaling(header: Any) -> Scaling | None:
    """Return `scl_slope` and `scl_inter`, or None if they are unset or the identity."""
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    if slope == 0 or not isfinite(slope):
        return None
    scaling = Scaling(slope, intercept if isfinite(intercept) else 0.0)
    return None if scaling == Scaling() else scaling
