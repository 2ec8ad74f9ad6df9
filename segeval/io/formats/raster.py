"""2-D masks as PNG, GIF, BMP, Netpbm or JPEG."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.files import open_binary
from segeval.findings import Code, Finding
from segeval.io.image import Image, build_headerless_geometry
from segeval.io.rasters import Pixels, build_raster_image, report_orientation

_FORMATS = ("PNG", "GIF", "BMP", "PPM", "JPEG")
_PNG_DEPTH_OFFSET = 24
_EXIF_ORIENTATION = 0x0112
# What Pillow raises for a bad file.
_PILLOW_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    struct.error,
    PIL.Image.DecompressionBombError,
)


@contextmanager
def _open_with_pillow(
    path: Path,
) -> Iterator[tuple[PIL.Image.Image, list[warnings.WarningMessage]]]:
    """Yield the Pillow image at `path` and its captured warnings, which do not name the file.

    Pillow's errors, including those in the `with` block, are raised as `InputError`.
    """
    with (
        open_binary(path) as stream,
        warnings.catch_warnings(record=True, action="always") as caught_warnings,
    ):
        try:
            yield PIL.Image.open(stream, formats=_FORMATS), caught_warnings
        except InputError:
            raise
        except _PILLOW_ERRORS as error:
            cause = "not an image" if isinstance(error, PIL.UnidentifiedImageError) else error
            raise InputError(
                f"is damaged or too large ({cause}). Export it again as PNG."
            ) from None


def open_image(path: Path) -> Image:
    """Read the header of the 2-D image at `path`; pixels are decoded on demand.

    Raises `InputError` if it is damaged, animated, in CMYK or PA mode, or a 16-bit multichannel
    PNG.
    """
    with _open_with_pillow(path) as (raster, caught_warnings):
        size, has_palette = raster.size, raster.mode == "P"
        if raster.format != "MPO" and getattr(raster, "is_animated", False):
            raise InputError("has several frames. Save a volume as TIFF, NIfTI or NRRD.")
        if len(raster.getbands()) > 1 and raster.format == "PNG" and _read_png_bit_depth(path) > 8:
            raise InputError("has several 16-bit channels. Save it in greyscale, with one channel.")
        if raster.mode in ("CMYK", "PA"):
            raise InputError(f"has the colour mode {raster.mode}. Save it in greyscale or RGB.")
        # Without the check, getexif() decodes a whole PNG to search for a trailing chunk.
        orientation = raster.getexif().get(_EXIF_ORIENTATION) if "exif" in raster.info else None
        raster.verify()  # loading alone skips PNG's checksums

    palettes: list[NDArray[Any] | None] = [] if has_palette else [None]

    def load_pixels() -> Pixels:
        with _open_with_pillow(path) as (raster, _):
            pixels = _decode_pixels(raster)
        palettes[:] = [pixels.palette]  # cached, so that reading the palette needs no decoding
        return pixels

    findings = tuple(
        Finding("warning", Code.ODD_METADATA, f"may be damaged: {str(warning.message).strip()}")
        for warning in caught_warnings
        if warning.category is UserWarning
    )
    image = build_raster_image(
        build_headerless_geometry(size, "pixel"),
        load_pixels,
        lambda: palettes[0] if palettes else load_pixels().palette,
    )
    return replace(image, findings=(*findings[:1], *report_orientation(orientation)))


def _read_png_bit_depth(path: Path) -> int:
    with open_binary(path) as stream:
        return stream.read(_PNG_DEPTH_OFFSET + 1)[-1]


def _decode_pixels(raster: PIL.Image.Image) -> Pixels:
    """Decode `raster`. A palette that only encodes grey values is resolved to those values."""
    values = np.atleast_3d(np.asarray(raster))
    if raster.mode == "1":  # Pillow stores True as 255
        values = values.view(np.uint8) > 0
    if raster.mode != "P":
        return Pixels(values, is_lossy=raster.format in ("JPEG", "MPO"))
    palette: NDArray[Any] = np.zeros((256, 3), np.uint8)
    entries = np.reshape(raster.getpalette() or [], (-1, 3))[:256]
    palette[: len(entries)] = entries
    indices = np.flatnonzero(np.bincount(values.ravel(), minlength=256))
    used_colours = palette[indices]
    if (used_colours == indices[:, None]).all():  # a ramp of greys is no palette
        return Pixels(values)
    # GIF has no grey mode, and its writers number the greys that occur from 0 up.
    if raster.format == "GIF" and (used_colours == used_colours[:, :1]).all():
        return Pixels(palette[values, 0])
    return Pixels(values, palette)
