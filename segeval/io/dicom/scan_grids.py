"""Placing DICOM contours and SEG frames on the grid of their scan, or on a fallback grid."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segeval.errors import InputError
from segeval.findings import Code, Finding
from segeval.io.dicom.contours import SYNTHETIC_PIXEL_MM
from segeval.io.dicom.detection import MAX_LEVELS, is_dicom, is_dicom_directory
from segeval.io.files import open_file
from segeval.io.image import Image, MaskSet, Source, UnplacedSource, with_finding
from segeval.io.labels import read_labels
from segeval.masks.geometry import LPS, Geometry
from segeval.masks.segmentation import Segmentation

MAX_FALLBACK_PIXEL_MM = 1.5
_NO_SCAN = (
    "has no scan to give it a grid. {} Its extent is the bounding box of its structures, and a "
    "missed structure gets a fixed distance. Give the scan with --images."
)


class ScanlessContours(NamedTuple):
    """Contours for which no scan was found; `place_without_scan` gives them a grid."""

    contours: UnplacedSource
    scan_error: str  # why the images in their directory are unusable; "" if there are none


def place_on_scan(
    opened: UnplacedSource, path: Path, image: Path | None
) -> Source | ScanlessContours:
    """Return `opened` on the grid of the scan in `image`, or of the series in or next to `path`.

    Without a scan, a SEG keeps its stored grid, and contours are returned as `ScanlessContours`.
    """
    scan, scan_error = _read_scan_grid(image, opened) if image else None, ""
    if scan is None:
        try:
            scan = _find_adjacent_series_grid(path, opened)
        except InputError as error:
            reason = error.cause.partition(". ")[0].rstrip(".")  # `_NO_SCAN` states the fix
            scan_error = f"The images in its directory cannot be used, since it {reason}. "
    if scan and opened.is_contours:
        rasterized = opened.on_grid(replace(scan, covers_scan=not scan.is_partial))
        return (
            _add_no_scan_warning(rasterized, "Its series has only one slice.")
            if scan.is_partial
            else rasterized
        )
    if scan and not scan.is_partial:
        return _pad_to_scan(opened.on_grid(scan), scan)
    if not opened.is_contours:
        return _add_no_scan_warning(opened.on_grid(None), f"{scan_error}It is scored as 3-D.")
    return ScanlessContours(opened, scan_error)


def place_without_scan(scanless: ScanlessContours, prediction_grid: Geometry | None) -> Source:
    """Rasterize the contours on `prediction_grid` if it fits them, or else on a synthetic grid.

    A grid fits if it has one slice per contour plane and pixels of at most `MAX_FALLBACK_PIXEL_MM`.
    """
    opened, scan_error = scanless
    if prediction_grid:
        # A prediction that the contours do not fit must not make the reference unreadable.
        with suppress(InputError):
            grid = replace(prediction_grid.reorient(LPS), covers_scan=False, is_blank=False)
            source = opened.on_grid(grid)
            assert isinstance(source, MaskSet)
            if source.has_one_plane_per_slice and source.pixel_mm <= MAX_FALLBACK_PIXEL_MM * (
                1 + 1e-6
            ):
                return _add_no_scan_warning(
                    source, f"{scan_error}It was rasterized on the prediction's grid."
                )
    return _add_no_scan_warning(
        opened.on_grid(None),
        f"{scan_error}It was rasterized on {SYNTHETIC_PIXEL_MM:g} mm pixels in its contours' planes.",
    )


def find_first_series(paths: Iterable[Path]) -> Path | None:
    """Return the first DICOM export in `paths` with image slices; all raters use its grid.

    Returns None if there is none.
    """
    return next(filter(_contains_series, paths), None)


def _contains_series(path: Path) -> bool:
    """Return True if `path` is a DICOM directory with image slices."""
    if not (path.is_dir() and is_dicom_directory(path)):
        return False
    from segeval.io.dicom.headers import read_export

    return bool(read_export(path).slices)


def has_scan(opened: UnplacedSource, path: Path) -> bool:
    """Return True if a usable image series for `opened` is in or next to `path`."""
    with suppress(InputError):
        return _find_adjacent_series_grid(path, opened) is not None
    return False


def _add_no_scan_warning(source: Source, detail: str) -> Source:
    return with_finding(source, Finding("warning", Code.NO_SCAN, _NO_SCAN.format(detail)))


def _pad_to_scan(seg: Source, scan: Geometry) -> MaskSet:
    """Pad `seg` with its omitted empty frames to the extent of `scan`, keeping its lattice.

    Raises `InputError` if `scan` has no axis directions.
    """
    assert isinstance(seg, Image)
    if not scan.has_directions:
        raise InputError("has a scan with no position in space. Give its series with --images.")
    seg_geometry = seg.geometry
    grid = replace(seg_geometry.cover_indices(seg_geometry.map_box_corners(scan)), covers_scan=True)
    offset = np.rint(grid.map_box_corners(seg_geometry)[0]).astype(int).tolist()

    def read_segmentation() -> Segmentation:
        return replace(read_labels(seg).translate(offset), geometry=grid)

    return MaskSet(grid, read_segmentation, seg.findings, names=seg.names)


def _read_scan_grid(image: Path, opened: UnplacedSource) -> Geometry | None:
    """Return the grid of `image`, a scan file or the DICOM series of `opened`, or None."""
    is_series = image.is_dir() or is_dicom(image)
    scan = _find_series_in_directory(image, MAX_LEVELS, opened) if is_series else open_file(image)
    return scan.geometry if isinstance(scan, Image) else None


def _find_adjacent_series_grid(path: Path, opened: UnplacedSource) -> Geometry | None:
    """Return the grid of the series for `opened` under the directory `path`, or next to the file.

    For a file, subdirectories are not searched, since they may hold other cases.

    Returns None if no series is found.
    """
    directory, levels = (path, MAX_LEVELS) if path.is_dir() else (path.parent, 1)
    series = _find_series_in_directory(directory, levels, opened)
    return series.geometry if series else None


def _find_series_in_directory(directory: Path, levels: int, opened: UnplacedSource) -> Image | None:
    """Open the series for `opened` within `levels` levels of `directory`, or return None."""
    from segeval.io.dicom.headers import read_export
    from segeval.io.dicom.series import open_series

    points = np.empty((0, 3)) if opened.points is None else opened.points
    return open_series(read_export(directory, levels).slices, opened.frame, opened.series, points)
