"""Writing new voxels in the format, and with the header, of an existing file."""

from __future__ import annotations

import io
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import gzip_ng, zlib_ng

from segeval.errors import InputError
from segeval.io.files import get_extension, get_file_format, is_jpeg
from segeval.io.image import Image
from segeval.io.rasters import unpack_rgb
from segeval.io.streams import MAX_TEXT_HEADER_BYTES
from segeval.masks.segmentation import Side
from segeval.protocol.labels import is_colour

_COMPRESSION_LEVEL = 3
_METAIMAGE_TYPES = {1: "CHAR", 2: "SHORT", 4: "INT", 8: "LONG_LONG"}


def require_writable_format(path: Path) -> None:
    """Raise `InputError` if masks cannot be written in the format of the file `path`."""
    if is_jpeg(path) or get_file_format(path) not in _WRITERS:
        kind = (
            "a JPEG, which cannot hold exact labels"
            if is_jpeg(path)
            else "DICOM, which segeval does not write"
        )
        raise InputError(f"is {kind}. Convert the predictions to NIfTI, NRRD or PNG.")


def write_like(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    """Write the integer `values`, of shape (x, y, z, channel), to `target` in the format of `template`.

    `image` is the opened `template`, and `values` are on its grid. A data file or sidecar is written
    beside `target`. Raises `InputError` if the format is not writable.
    """
    require_writable_format(template)
    _WRITERS[get_file_format(template) or ""](template, image, values, target)


def _drop_unused_axes(values: NDArray[Any], image: Image) -> NDArray[Any]:
    """Return `values` without the third axis of a 2-D image, and without a single channel's axis."""
    return (
        values[..., 0].reshape(image.geometry.shape[: image.geometry.ndim], order="A")
        if values.shape[3] == 1
        else values
    )


def _write_with_nibabel(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    import nibabel as nib

    original: Any = nib.load(template)
    shape = (
        original.shape
        if np.prod(original.shape) == values.size
        else _drop_unused_axes(values, image).shape
    )
    # A header that nibabel is given without an affine keeps its qform and sform.
    written = type(original)(values.reshape(shape, order="F"), None, original.header)
    dtype = original.get_data_dtype()
    is_mgh = get_file_format(template) == "mgh"
    if not (
        dtype.kind in "iu"
        and np.iinfo(dtype).min <= values.min()
        and values.max() <= np.iinfo(dtype).max
    ):
        written.set_data_dtype(np.int32 if is_mgh else values.dtype)
    if get_extension(template) == ".nii.gz":  # several times faster than nibabel's gzip
        target.write_bytes(gzip_ng.compress(written.to_bytes(), _COMPRESSION_LEVEL, mtime=0))
    else:
        written.to_filename(target)


def _match_channels(values: NDArray[Any], image: Image) -> NDArray[Any]:
    """Return `values` with the channels of `image`, whose header is kept: a label map becomes one-hot."""
    if values.shape[3] == image.channels:
        return values
    return (values == np.arange(image.channels)).astype(np.uint8)


def _read_header_lines(template: Path, end_regex: bytes) -> list[bytes]:
    """Return the lines of a text header, up to the first match of `end_regex`."""
    with template.open("rb") as stream:
        return re.split(end_regex, stream.read(MAX_TEXT_HEADER_BYTES), maxsplit=1)[0].splitlines()


def _replace_fields(
    lines: list[bytes], dropped_regex: bytes, fields: Mapping[str, object], separator: str
) -> bytes:
    """Return a header of the `lines` whose key does not match `dropped_regex`, and then `fields`."""
    kept = [line for line in lines if not re.match(rb"(?i)(%s)\s*[:=]" % dropped_regex, line)]
    return b"\n".join(
        [*kept, *(f"{key}{separator}{value}".encode() for key, value in fields.items()), b""]
    )


def _write_nrrd(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    import nrrd

    from segeval.io.formats.nrrd import list_spatial_axes, parse_geometry

    lines = _read_header_lines(template, rb"\r?\n\r?\n")
    header = nrrd.read_header(io.BytesIO(b"\n".join(lines)))
    spatial, values = list_spatial_axes(header), _match_channels(values, image)
    if (
        crop := parse_geometry(header, spatial)
    ).shape != image.geometry.shape:  # padded to its scan
        lower = np.rint(image.geometry.map_box_corners(crop)[0]).astype(int)
        values = values[tuple(slice(a, a + n) for a, n in zip(lower, crop.shape, strict=True))]
    stored = values if spatial[0] == 0 else np.moveaxis(values, 3, 0)
    data = gzip_ng.compress(stored.tobytes("F"), _COMPRESSION_LEVEL, mtime=0)
    fields = {"type": values.dtype.name, "endian": "little", "encoding": "gzip"}
    # Slicer crops each segment to its recorded extent.
    extent = " ".join(f"0 {length - 1}" for length in crop.shape).encode()
    lines = [re.sub(rb"^(Segment\d+_Extent:=).*", rb"\g<1>" + extent, line) for line in lines]
    dropped = rb"type|endian|encoding|data ?file|byte ?skip|(old ?)?(min|max)"
    if image.data_files:
        (data_path := target.with_suffix(".raw.gz")).write_bytes(data)
        target.write_bytes(
            _replace_fields(lines, dropped, fields | {"data file": data_path.name}, ": ")
        )
    else:
        target.write_bytes(_replace_fields(lines, dropped, fields, ": ") + b"\n" + data)


def _write_metaimage(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    lines, values = (
        _read_header_lines(template, rb"ElementDataFile"),
        _match_channels(values, image),
    )
    is_interleaved = any(
        re.match(rb"ElementNumberOfChannels\s*=(?!\s*1\s*$)", line) for line in lines
    )
    data = zlib_ng.compress(
        (np.moveaxis(values, 3, 0) if is_interleaved else values).tobytes("F"), _COMPRESSION_LEVEL
    )
    data_path = target.with_suffix(".zraw")
    fields = {
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": True,
        "CompressedDataSize": len(data),
        "ElementType": f"MET_{'U' * (values.dtype.kind == 'u')}{_METAIMAGE_TYPES[values.itemsize]}",
        "ElementDataFile": data_path.name if image.data_files else "LOCAL",
    }
    dropped = "|".join([*fields, "ElementByteOrderMSB", "HeaderSize", "ElementMin", "ElementMax"])
    header = _replace_fields(lines, dropped.encode(), fields, " = ")
    if image.data_files:
        data_path.write_bytes(data)
    target.write_bytes(header if image.data_files else header + data)


def _to_pixels(values: NDArray[Any], image: Image) -> NDArray[Any]:
    """Return `values` as [channel ×] [page ×] row × column, with an RGB axis if they are packed colours."""
    pixels = np.ascontiguousarray(_drop_unused_axes(values, image).T)
    return unpack_rgb(pixels).astype(np.uint8) if is_colour(int(values.max())) else pixels


def _write_raster(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    import PIL.Image

    pixels = _to_pixels(values, image)
    with PIL.Image.open(template) as original:
        written = PIL.Image.fromarray(
            pixels > 0 if original.mode == "1" and pixels.ndim == 2 else pixels
        )
        if original.mode == "P" and written.mode == "L" and image.palette() is not None:
            written.putpalette(original.getpalette() or [])
        written.save(target, original.format, optimize=False)  # optimising renumbers a palette


def _write_tiff(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    import tifffile

    pixels, has_channels = _to_pixels(values, image), values.shape[3] > 1
    options: dict[str, Any] = {
        "photometric": "rgb" if is_colour(int(values.max())) else "minisblack"
    }
    if (
        (palette := image.palette()) is not None
        and pixels.dtype == np.uint8
        and options["photometric"] != "rgb"
    ):
        options = {
            "photometric": "palette",
            "colormap": (257 * unpack_rgb(np.resize(palette, 256)).T).astype(np.uint16),
        }
    axes = (
        "CZYX"
        if has_channels
        else "ZYX"[-image.geometry.ndim :] + "S" * (options["photometric"] == "rgb")
    )
    metadata: dict[str, Any] = {"axes": axes}
    if image.geometry.unit == "mm" and not image.data_files:  # the spacing is in the file
        for axis, size in zip("XYZ"[: image.geometry.ndim], image.geometry.pixdim, strict=False):
            metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": "mm"}
        options["ome"] = True
    with tifffile.TiffFile(template) as original:
        if original.pages.first.dtype == bool and options["photometric"] == "minisblack":
            pixels = pixels > 0
        if "ome" not in options:  # ITK reads the spacing from these tags
            page = original.pages.first
            if min(page.resolution) > 0:
                options |= {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
    tifffile.imwrite(target, pixels, compression="zlib", metadata=metadata, **options)
    for sidecar in image.data_files:
        shutil.copyfile(sidecar, target.with_suffix(sidecar.suffix))


def _write_numpy(template: Path, image: Image, values: NDArray[Any], target: Path) -> None:
    array = _drop_unused_axes(values, image)
    array = np.moveaxis(array, 3, 0) if array.ndim == 4 else array
    with target.open("wb") as stream:  # with a path, NumPy would append to an upper-case extension
        if get_extension(template) == ".npy":
            np.save(stream, array)
            return
        from segeval.io.formats.npz import select_key

        with np.load(template) as archive:  # refuses Python objects
            spacing = {"spacing": archive["spacing"]} if "spacing" in archive else {}
            key = select_key(template, archive.files, Side.PREDICTION)
        arrays: dict[str, Any] = {key: array, **spacing}
        np.savez_compressed(stream, **arrays)


_WRITERS: dict[str, Callable[[Path, Image, NDArray[Any], Path], None]] = {
    "nifti": _write_with_nibabel,
    "mgh": _write_with_nibabel,
    "nrrd": _write_nrrd,
    "metaimage": _write_metaimage,
    "raster": _write_raster,
    "tiff": _write_tiff,
    "npy": _write_numpy,
}
