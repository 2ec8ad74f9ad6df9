"""TIFF images and stacks, with axes and spacing from ImageJ, OME or nnU-Net's CASE.json sidecar."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.findings import Code, Finding
from segeval.io.formats.units import parse_length_unit
from segeval.io.image import Image, build_headerless_geometry
from segeval.io.rasters import MAX_PIXELS, Pixels, build_raster_image, report_orientation
from segeval.io.streams import MAX_TEXT_HEADER_BYTES
from segeval.masks.geometry import Geometry

_JPEG = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
_NONSPATIAL_AXES = "CTEH"  # tifffile's codes for channel, time, wavelength and lifetime

_PRINT_RESOLUTIONS_DPI = (1, 72, 96, 100, 150, 200, 300, 600)
_PIXEL_UNITS = ("", "pixel", "pixels", "px")
_ADVICE = "If it is the reference and distances should be in mm, set geometry.spacing."


class _CorruptionFilter(logging.Filter):
    """A logging filter that raises on corruption, which tifffile would only log.

    Without it, tifffile returns fewer pages or zeros.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Raise `ValueError` for a `record` that is an error or mentions a series; drop others."""
        if record.levelno >= logging.ERROR or "series" in record.getMessage():
            raise ValueError(re.sub(r"<[^>]*> ", "", record.getMessage()))
        return False


class _TiffSpacing(NamedTuple):
    """The spacing stored in a TIFF file, or findings on why it is not used."""

    sizes_mm: tuple[float, ...] = ()  # x first, one per axis; empty if there is no usable spacing
    findings: tuple[Finding, ...] = ()


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    """Yield the `TiffFile` at `path`, raising tifffile's errors and logged corruption as `InputError`."""
    logger, corruption_filter = logging.getLogger("tifffile"), _CorruptionFilter()
    with path.open("rb") as stream:
        logger.addFilter(corruption_filter)
        try:
            with tifffile.TiffFile(stream, _multifile=False) as tiff:
                yield tiff
        except (InputError, MemoryError):
            raise
        except Exception as error:  # tifffile and its codecs raise many kinds
            raise InputError(
                f"is damaged or is not a TIFF ({error!s:.120}). Export it again."
            ) from None
        finally:
            logger.removeFilter(corruption_filter)


def open_image(path: Path) -> Image:
    """Read the layout and spacing of the TIFF at `path`; pixels are decoded on demand.

    Raises `InputError` if its axes, dtype, channels or size are unsupported.
    """
    with _open_tiff(path) as tiff:
        shape, axes = _parse_layout(tiff)
        page, dtype = tiff.pages.first, tiff.series[0].dtype
        if dtype.kind not in "biuf" or (shape[-1] > 1 and (dtype != np.uint8 or shape[-1] > 4)):
            raise InputError(
                f"has {shape[-1]} {8 * dtype.itemsize}-bit channels. Save it in greyscale, with one."
            )
        channels, depth, rows, columns, _ = shape
        geometry = build_headerless_geometry((columns, rows, depth)[: 2 + (depth > 1)], "pixel")
        embedded = _read_embedded_spacing(tiff, geometry.ndim)
        orientation_findings = report_orientation(page.tags.valueof("Orientation"))
        if not 0 < prod(shape) <= MAX_PIXELS:
            raise InputError(
                f"declares {prod(shape):,} values, but 1 to {MAX_PIXELS:,} are supported. Save it as NIfTI."
            )
        palette, is_lossy = _read_palette(page), page.compression in _JPEG

    sidecar_path = path.with_suffix(".json")
    sidecar_mm = _read_sidecar_spacing(sidecar_path, geometry.ndim)
    geometry = _apply_spacing(geometry, embedded.sizes_mm, sidecar_mm)

    def load_pixels() -> Pixels:
        with _open_tiff(path) as tiff:
            parts = [series.asarray(maxworkers=1) for series in tiff.series]
            values = np.stack(parts) if len(parts) > 1 else parts[0]
            if "S" in axes:
                values = np.moveaxis(values, axes.index("S"), -1)
            if _is_depth_first(axes):  # ImageJ's order is ZCYX
                values = values.swapaxes(0, 1)
            return Pixels(values.reshape(shape), palette, is_lossy)

    return replace(
        build_raster_image(geometry, load_pixels, lambda: palette, channels),
        findings=(*(() if sidecar_mm else embedded.findings), *orientation_findings),
        data_files=(sidecar_path,) if sidecar_mm else (),
        has_channel_axis="C" in axes and channels > 1,
    )


def _parse_layout(tiff: Any) -> tuple[tuple[int, ...], str]:
    """Return the shape `(channels, slices, rows, columns, samples)` and the stored axis codes.

    Raises `InputError` if the file holds separate images or has unsupported axes.
    """
    first = tiff.series[0]
    shape, axes = first.shape, first.axes
    if len(tiff.series) > 1:  # slices that were appended one by one
        if {(s.shape, s.dtype) for s in tiff.series} != {(shape, first.dtype)} or axes[0] != "Y":
            raise InputError("holds several separate images. Save its slices as one stack.")
        shape, axes = (len(tiff.series), *shape), f"Z{axes}"
    if tiff.is_shaped and axes == "SYX":  # tifffile saves three or four slices as colour planes
        axes = "ZYX"
    lengths = dict(enumerate(shape))
    samples = lengths.pop(axes.find("S"), 1)
    *outer, rows, columns = lengths.values()
    outer_axes = axes.replace("S", "")[:-2]
    if not axes.replace("S", "").endswith("YX"):
        raise InputError(f"has the axes {axes}. Save it with rows and columns last.")
    nonspatial_count = sum(letter in _NONSPATIAL_AXES for letter in outer_axes)
    if len(outer) > 2 or nonspatial_count > 1:
        raise InputError(f"has the axes {axes}. Save one channel, or one time point.")
    if len(outer) == 2:
        channels, depth = outer[::-1] if _is_depth_first(axes) else outer
    else:
        channels, depth = (prod(outer), 1) if nonspatial_count else (1, prod(outer))
    return (channels, depth, rows, columns, samples), axes


def _is_depth_first(axes: str) -> bool:
    """Return True if `axes` has a slice axis before a channel or time axis."""
    outer_axes = axes.replace("S", "")[:-2]
    return len(outer_axes) == 2 and (outer_axes[0] == "Z" or outer_axes[1] in _NONSPATIAL_AXES)


def _read_palette(page: Any) -> NDArray[Any] | None:
    """Return the 8-bit RGB palette of `page` with shape (256, 3), or None if it has none."""
    if page.photometric != tifffile.PHOTOMETRIC.PALETTE or page.bitspersample > 8:
        return None
    palette = np.zeros((256, 3), np.uint8)
    entries = page.colormap.T
    palette[: len(entries)] = entries >> 8 if entries.max() > 255 else entries
    return palette


def _read_embedded_spacing(tiff: Any, ndim: int) -> _TiffSpacing:
    """Read the spacing of the first `ndim` axes, or report a stated spacing that is unusable."""
    if tiff.is_ome:
        fields = dict(re.findall(r'PhysicalSize(\w+)="([^"]*)"', tiff.ome_metadata))
        stated = [(fields.get(axis), fields.get(f"{axis}Unit", "µm")) for axis in "XYZ"]
    elif tiff.is_imagej:
        fields, (x, y) = tiff.imagej_metadata, tiff.pages.first.resolution
        units = [str(fields.get(f"{axis}unit", fields.get("unit", ""))) for axis in ("", "y", "z")]
        # ImageJ omits a slice spacing of 1.
        stated = list(zip((1 / x, 1 / y, fields.get("spacing", 1)), units, strict=True))
    else:
        return _TiffSpacing(findings=_report_nonstandard_spacing(tiff))
    stated = stated[:ndim]
    sizes_mm = tuple(float(size or 0) * (parse_length_unit(unit) or 0) for size, unit in stated)
    if all(sizes_mm):
        return _TiffSpacing(sizes_mm)
    if all(
        size is None or (unit.lower() in _PIXEL_UNITS and float(size) == 1) for size, unit in stated
    ):
        return _TiffSpacing()
    description = ", ".join(
        f"{axis}={'missing' if size is None else f'{float(size):g} {unit:.20}'.strip()}"
        for axis, (size, unit) in zip("xyz", stated, strict=False)
    )
    message = (
        f"states the spacing ({description}), which is not used because it lacks a size or a known "
        f"unit. {_ADVICE}"
    )
    return _TiffSpacing(findings=(Finding("warning", Code.ODD_METADATA, message),))


def _report_nonstandard_spacing(tiff: Any) -> tuple[Finding, ...]:
    """Report a spacing whose meaning is undefined in a TIFF that is neither ImageJ's nor OME's."""
    page = tiff.pages.first
    if "spacing" in (metadata := (tiff.shaped_metadata or [{}])[0]):
        message = (
            f"has spacing={metadata['spacing']!s:.60} in its description, which is not used because "
            f"its axis order and unit are undefined. {_ADVICE}"
        )
        return (Finding("warning", Code.ODD_METADATA, message),)
    unit = page.resolutionunit
    if unit not in (tifffile.RESUNIT.INCH, tifffile.RESUNIT.CENTIMETER):
        return ()
    mm_per_unit = 25.4 if unit == tifffile.RESUNIT.INCH else 10.0
    x, y = page.resolution
    if not (x > 0 and y > 0) or (
        x == y and round(x * 25.4 / mm_per_unit) in _PRINT_RESOLUTIONS_DPI
    ):
        return ()
    message = (
        f"has resolution tags for {mm_per_unit / x:.6g}×{mm_per_unit / y:.6g} mm pixels, which are "
        f"not used because they may be a print size. {_ADVICE}"
    )
    return (Finding("info", Code.ODD_METADATA, message),)


def _read_sidecar_spacing(sidecar_path: Path, ndim: int) -> tuple[float, ...]:
    """Return the sidecar's spacing in mm, x first, or () if there is no sidecar with a spacing.

    The sidecar lists the spacing in array order: page, row, column.

    Raises `InputError` if the sidecar is not valid JSON, or its spacing or unit is invalid.
    """
    # A larger JSON file holds annotations or an embedded image.
    if not sidecar_path.is_file() or sidecar_path.stat().st_size > MAX_TEXT_HEADER_BYTES:
        return ()
    try:
        content = json.loads(sidecar_path.read_bytes(), parse_int=float)
    except (ValueError, RecursionError, OSError) as error:
        raise InputError(
            f"has the sidecar {sidecar_path.name}, which cannot be read as JSON ({error!s:.80}). "
            'Save it as {"spacing": [z, y, x]}.'
        ) from None
    fields = {key.lower(): value for key, value in content.items()} if type(content) is dict else {}
    if "spacing" not in fields:
        return ()
    spacing, unit = fields["spacing"], fields.get("unit", fields.get("units", "mm"))
    mm_per_unit = parse_length_unit(str(unit))
    if not (
        mm_per_unit
        and isinstance(spacing, list)
        and len(spacing) in (ndim, 3)
        and all(isinstance(size, float) and 0 < size < inf for size in spacing)
    ):
        raise InputError(
            f"has the sidecar {sidecar_path.name} with spacing={spacing!r:.80} and unit={unit!r:.20}. "
            f"Give {ndim} positive numbers in array order, in m, cm, mm, um or nm."
        )
    return tuple(size * mm_per_unit for size in reversed(spacing))[:ndim]


def _apply_spacing(
    geometry: Geometry, embedded_mm: tuple[float, ...], sidecar_mm: tuple[float, ...]
) -> Geometry:
    """Return `geometry` with the embedded spacing as its affine and the sidecar's as its pixdim.

    Either one replaces the other if that is empty. `choose_spacing` refuses a reference in which
    the two differ, until geometry.spacing selects one.
    """
    if not (embedded_mm or sidecar_mm):
        return geometry
    steps = (*(embedded_mm or sidecar_mm), 1.0)[:3]
    x, y, z = (*(sidecar_mm or embedded_mm), 1.0)[:3]
    return replace(geometry, affine=np.diag([*steps, 1.0]), pixdim=(x, y, z), unit="mm")
