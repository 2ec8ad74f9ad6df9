"""A DICOM image series as a regular grid, including series with uneven or missing slices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import numpy as np
import pydicom

from segeval.errors import InputError
from segeval.io.dicom.contours import ROUNDING_MM
from segeval.io.dicom.headers import Slice, get_frame_items, redact_dicom_errors
from segeval.io.image import Image, Slabs
from segeval.kernels import Floats, Ints
from segeval.masks.geometry import LPS, Geometry

_SAME_PLANE_MM = 0.02
_LATTICE_TOLERANCE = 0.05  # of a step
_PLANE_TOLERANCE = 0.2
_NO_POINTS = np.empty((0, 3))


def open_series(
    slices: Sequence[Slice], frame: str | None, series: str | None, points: Floats = _NO_POINTS
) -> Image | None:
    """Open the series `series`, or else the only one in `frame`. Return None if `slices` is empty.

    If the slices are unevenly spaced, those around `points` (RAS) determine the grid's step.
    """
    if not slices:
        return None
    series_slices = _select_series(slices, frame, series)
    *orientation, row_spacing, column_spacing, rows, columns = series_slices[0].grid
    row_direction, column_direction = np.reshape(orientation, (2, 3))
    normal = np.cross(row_direction, column_direction)
    by_height = {
        round(float(normal @ image_slice.position), 3): image_slice for image_slice in series_slices
    }
    heights = np.array(sorted(by_height))
    positions = np.array([by_height[height].position for height in heights])
    contour_heights = np.unique(((points * LPS) @ normal).round(2))
    step, anchor = _fit_slice_lattice(
        heights if len(heights) > 1 else np.union1d(heights, contour_heights), contour_heights
    )
    first, last = (round((end - anchor) / step) for end in heights[[0, -1]])
    # With a gantry tilt, the slices are stacked obliquely to their normal.
    stack_direction = (
        (positions[-1] - positions[0]) / np.ptp(heights) if len(heights) > 1 else normal
    )
    origin = positions[0] + stack_direction * (anchor + first * step - heights[0])
    steps = np.array(
        [row_direction * column_spacing, column_direction * row_spacing, stack_direction * step]
    )
    planes = anchor + step * np.arange(first, last + 1)
    nearest = np.abs(planes[:, None] - heights).argmin(axis=1)
    offsets = np.abs(heights[nearest] - planes) / step
    is_step = np.abs(np.diff(heights) / step - 1) < 2 * _LATTICE_TOLERANCE
    has_step = np.append(is_step, False) | np.append(False, is_step) | (len(heights) == 1)
    is_even = (offsets < _PLANE_TOLERANCE) & has_step[nearest]
    is_missing = offsets > 0.5

    def read_slabs() -> Slabs:
        for values in _read_pixels([by_height[height] for height in heights[nearest]]):
            yield values.astype(np.float32).ravel()

    geometry = Geometry.from_steps((int(columns), int(rows), len(planes)), steps, origin, LPS)
    geometry = replace(
        geometry,
        frame=frame,
        series=series_slices[0].series,
        missing_slices=tuple(np.flatnonzero(is_missing).tolist()),
        uneven_slices=tuple(np.flatnonzero(~is_even & ~is_missing).tolist()),
        is_partial=len(heights) == 1,
    )
    return Image(geometry, read_slabs)


def _read_pixels(slices: Sequence[Slice]) -> Slabs:
    """Yield the rescaled pixels of each of `slices`, reading a multi-frame file once."""
    for path, group in groupby(slices, key=attrgetter("path")):
        with redact_dicom_errors():
            dataset = pydicom.dcmread(path, force=True)
            rescalings = get_frame_items(dataset, "PixelValueTransformationSequence")
        for index in (image_slice.frame_index for image_slice in group):
            with redact_dicom_errors():
                stored = pydicom.pixels.pixel_array(dataset, index=index)
                values = pydicom.pixels.apply_modality_lut(
                    stored, rescalings[index or 0] or dataset
                )
            yield values


def _select_series(slices: Sequence[Slice], frame: str | None, series: str | None) -> list[Slice]:
    """Return the `slices` in `frame` and, if present, `series` that have the most frequent grid.

    Raises `InputError` if `frame` has no slices, or has several series on different planes. If each
    slice has a different series ID on one grid, all are returned.
    """
    candidates = [image_slice for image_slice in slices if frame in (None, image_slice.frame)]
    if not candidates:
        raise InputError(
            "is in another frame of reference than its image series. Give the matching series."
        )
    candidates = [
        image_slice for image_slice in candidates if series and image_slice.series == series
    ] or candidates
    grids = [(image_slice.series, *np.round(image_slice.grid, 3)) for image_slice in candidates]
    (majority_grid, count), *other_grids = Counter(grids).most_common()
    # A localiser has a slice or two. Some anonymisers give each slice a different series UID.
    if count == 1 and len({grid[1:] for grid in grids}) == 1:
        return candidates
    planes_by_grid = defaultdict(set)
    for image_slice, grid in zip(candidates, grids, strict=True):
        planes_by_grid[grid].add((*grid[1:], *np.round(image_slice.position, 1)))
    # The phases of a 4-D scan have the same slices, so any of them gives the grid.
    if any(
        n > 2
        and grid[0] != majority_grid[0]
        and planes_by_grid[grid] != planes_by_grid[majority_grid]
        for grid, n in other_grids
    ):
        raise InputError(
            "references none of the several series in its directory. Give its series with --images."
        )
    return [
        image_slice
        for image_slice, grid in zip(candidates, grids, strict=True)
        if grid == majority_grid
    ]


def _fit_slice_lattice(heights: Floats, target_heights: Floats) -> tuple[float, float]:
    """Return the step and one height of the evenly spaced slices that match most `target_heights`."""
    heights = heights[np.diff(heights, prepend=-np.inf) > _SAME_PLANE_MM]
    if len(heights) < 2:
        return 1.0, float(heights[0])
    gaps = np.diff(heights)
    if np.ptp(gaps) < max(_LATTICE_TOLERANCE * gaps.mean(), min(ROUNDING_MM, gaps.mean() / 8)):
        return float(gaps.mean()), float(heights[0])
    target_heights = target_heights if len(target_heights) else heights
    gap_groups = np.split(
        np.arange(len(gaps)), np.flatnonzero(np.abs(np.diff(gaps)) > _SAME_PLANE_MM) + 1
    )

    def score_gap_group(gap_group: Ints) -> tuple[int, int]:
        low, high = heights[gap_group[0]], heights[gap_group[-1] + 1]
        fractional_indices = (target_heights - low) / gaps[gap_group].mean()
        is_inside = (target_heights > low - _SAME_PLANE_MM) & (
            target_heights < high + _SAME_PLANE_MM
        )
        match_count = np.count_nonzero(
            np.abs(fractional_indices - np.rint(fractional_indices)) < _LATTICE_TOLERANCE
        )
        return int(match_count * is_inside.any()), len(gap_group)

    best = max(gap_groups, key=score_gap_group)
    return float(gaps[best].mean()), float(heights[best[0]])
