"""Rasterization of a structure set. An ROI that does not fit the grid invalidates only itself."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise

import numpy as np

from segeval.errors import InputError, format_list
from segeval.findings import Code, Finding
from segeval.io.dicom.polygons import draw_outlines, fill_nested, fill_polygons, is_pixel_traced
from segeval.io.image import MaskSet
from segeval.io.mask_choice import EVERY_MASK, MaskChoice
from segeval.kernels import Bools, Floats, Ints
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Segmentation, Side

SYNTHETIC_PIXEL_MM = 0.5
ROUNDING_MM = 0.11  # some systems write heights with one decimal
_OFF_PLANE_VOXELS = 0.2
_MIN_STEP_MM = 0.1
_OFF_SLICE = (
    "has contours that do not lie one to a slice on the grid it is compared on. Give the series "
    "that they were drawn on with --images, or check that series for uneven slices there."
)
_ON_OTHER_STEP = (
    "lies on slices whose spacing differs from that under most contours. Score it in a separate "
    "run, with only this ROI under structures."
)
_ON_SEVERAL_STEPS = (
    "spans slices of different spacings, which no regular grid can represent. Export it on a series "
    "with even slices, or leave it out of structures."
)

_MAX_GAP_MM = 25.5  # every fifth of the thickest slices in use


@dataclass
class Contours:
    """The ROIs of one structure set, before rasterization."""

    outlines: dict[str, list[Floats]] = field(default_factory=dict)  # by name, point × RAS mm
    unusable: dict[str, str] = field(default_factory=dict)  # the error message, by name
    frame: str | None = None  # the hashed frame of reference UID
    findings: tuple[Finding, ...] = ()
    choice: MaskChoice = EVERY_MASK
    xor_names: set[str] = field(default_factory=set)  # the ROIs with CLOSEDPLANAR_XOR contours

    @property
    def points(self) -> Floats:
        """The first point of each contour, with shape (n, 3), in RAS mm."""
        return np.reshape(
            [contour[0] for roi_contours in self.outlines.values() for contour in roi_contours],
            (-1, 3),
        )

    def on_grid(self, grid: Geometry | None) -> MaskSet:
        """Rasterize on `grid` (synthetic if None), extended by whole voxels to cover all contours.

        Raises `InputError` if the grid has no header or a singular affine.
        """
        lattice = grid or _build_synthetic_grid(
            [c for roi_contours in self.outlines.values() for c in roi_contours]
        )
        if not lattice.has_header or not lattice.is_invertible:
            raise InputError(
                "needs a grid with a position in space. Give its image series with --images."
            )
        regions, order, unusable = self._to_index_coordinates(
            lattice, allow_subsampling=bool(grid and grid.is_synthetic)
        )
        all_points = np.concatenate(
            [np.empty((0, 3)), *(c for roi_contours in regions.values() for c in roi_contours)]
        )
        geometry = lattice if lattice.covers_scan else replace(lattice, shape=(1, 1, 1))
        if len(all_points):
            # A scan's extent is kept. Of any other grid, only the spacing and alignment are used.
            geometry = lattice.cover_indices(
                all_points[:, np.argsort(order)], include_grid=lattice.covers_scan
            )
        offset = np.rint(geometry.map_box_corners(lattice)[0])[order]
        missing_slices = {index + int(offset[2]) for index in lattice.missing_slices}
        regions = {
            name: [contour + offset for contour in roi_contours]
            for name, roi_contours in regions.items()
        }
        geometry = replace(
            geometry,
            frame=self.frame,
            is_partial=True,
            ndim=3,
            missing_slices=tuple(sorted(missing_slices)),
            uneven_slices=tuple(index + int(offset[2]) for index in lattice.uneven_slices),
        )
        step_mm = float(geometry.steps[order[2]])
        skipped = {
            name: _find_skipped_slices(roi_contours, step_mm)
            for name, roi_contours in regions.items()
        }
        gaps = {
            name: _list_fillable_gaps(
                roi_contours,
                skipped[name] if self.choice.should_fill_gaps(name) else [],
                missing_slices,
            )
            for name, roi_contours in regions.items()
        }
        traced = [
            n
            for n, roi_contours in regions.items()
            if not lattice.is_synthetic and is_pixel_traced(roi_contours)
        ]
        findings = (
            *self.findings,
            *_report_traced(traced),
            *self._report_gaps(regions, skipped, gaps),
        )

        def read_segmentation() -> Segmentation:
            masks = {
                name: _fill_slice_gaps(
                    _rasterize_contours(roi_contours, name in traced, name in self.xor_names),
                    gaps[name],
                )
                for name, roi_contours in regions.items()
            }
            return Segmentation(
                geometry,
                {name: mask.transpose(np.argsort(order).tolist()) for name, mask in masks.items()},
                findings,
                may_overlap=True,
                names={name: name for name in masks},
                omits_unannotated=True,
                unusable=unusable,
            )

        misfit_count = len(unusable) - len(self.unusable)
        misfit_count += sum(map(bool, skipped.values()))
        return MaskSet(
            geometry,
            read_segmentation,
            findings,
            pixel_mm=float(geometry.steps[order[:2]].max()),
            names=tuple(regions),
            unusable=unusable,
            has_one_plane_per_slice=2 * misfit_count
            < max(sum(map(bool, self.outlines.values())), 1),
        )

    def _report_gaps(
        self,
        regions: dict[str, list[Floats]],
        skipped: dict[str, list[tuple[int, int]]],
        filled: dict[str, list[tuple[int, int]]],
    ) -> list[Finding]:
        """Return findings on the slices without a contour within each ROI of `regions`."""
        interpolated, missing, empty = [], [], []
        for name, contours in regions.items():
            has_full_extent = not self.choice.has_drawn_extent(name)
            is_sparse = has_full_extent and bool(skipped[name])
            if is_sparse and self.choice.should_fill_gaps(name):
                interpolated.append(name)
            elif filled[name]:
                missing.append(name)
            is_unfilled = is_sparse and not set(skipped[name]) <= set(filled[name])
            if is_unfilled or (has_full_extent and _has_single_slice_gap(contours, filled[name])):
                empty.append(name)
        advice = (
            "If it was overlooked, draw it, or"
            if self.choice.side == Side.REFERENCE
            else "If the reference skips the same slices,"
        )
        messages = [
            f"skips slices in {format_list(interpolated)}. Each took the nearest contour. To score "
            "only the reference's contoured slices, set extent: drawn_slices.",
            f"skips slices in {format_list(missing)}. Each that the series lacks, or that bounds the "
            "region, took the nearest contour.",
            f"has no contour on a slice within {format_list(empty)}, which is scored as empty there. "
            f"{advice} set extent: drawn_slices.",
        ]
        return [
            Finding("warning", Code.SKIPPED_SLICES, message)
            for names, message in zip((interpolated, missing, empty), messages, strict=True)
            if names
        ]

    def _to_index_coordinates(
        self, grid: Geometry, allow_subsampling: bool
    ) -> tuple[dict[str, list[Floats]], list[int], dict[str, str]]:
        """Return each ROI's contours in indices (slice last), that axis order and the unusable ROIs."""
        to_index = np.linalg.inv(grid.affine)
        # Rounded, so that a contour through voxel centres does not depend on float error.
        regions = {
            name: [
                (contour @ to_index[:3, :3].T + to_index[:3, 3]).round(6)
                for contour in roi_contours
            ]
            for name, roi_contours in self.outlines.items()
        }
        extents = sum(
            (np.ptp(c, axis=0) for roi_contours in regions.values() for c in roi_contours),
            np.zeros(3),
        )
        axis = 2 - int(extents[::-1].argmin())
        order = [*(other for other in range(3) if other != axis), axis]
        unusable = dict(self.unusable)
        for name, roi_contours in regions.items():
            aligned = [
                contour[:, order]
                for contour in roi_contours
                if _is_on_slice(contour[:, axis], grid)
            ]
            slice_positions = np.array([contour[:, axis].mean() for contour in roi_contours])
            # A synthetic grid has only the reference's planes, so contours between them are dropped.
            is_complete = len(aligned) == len(roi_contours) or (
                allow_subsampling and _covers_slice_positions(aligned, slice_positions)
            )
            if np.isin(np.rint(slice_positions), grid.uneven_slices).any():
                steps = np.diff(np.unique(slice_positions.round(2)))
                is_even = len(steps) < 2 or np.ptp(steps) < _OFF_PLANE_VOXELS
                aligned, unusable[name] = [], _ON_OTHER_STEP if is_even else _ON_SEVERAL_STEPS
            elif not is_complete or _has_slice_collisions(aligned):
                aligned, unusable[name] = [], _OFF_SLICE
            regions[name] = aligned
        return regions, order, unusable


def _is_on_slice(slice_positions: Floats, grid: Geometry) -> bool:
    """Return True if `slice_positions`, one contour's fractional slice indices, lie on one slice."""
    tolerance = _OFF_PLANE_VOXELS / 2 if grid.is_synthetic else 2 * _OFF_PLANE_VOXELS
    mean_position = slice_positions.mean()
    return bool(
        max(np.ptp(slice_positions), abs(mean_position - round(mean_position))) <= tolerance
    )


def _covers_slice_positions(contours: list[Floats], slice_positions: Floats) -> bool:
    """Return True if each of `slice_positions` is less than one slice from one of `contours`."""
    planes = np.array([contour[:, 2].mean() for contour in contours])
    return bool(contours) and bool(
        (np.abs(slice_positions[:, None] - planes).min(axis=1) < 1).all()
    )


def _has_slice_collisions(contours: list[Floats]) -> bool:
    """Return True if distinct planes of `contours` round to one slice and so would be merged."""
    planes = np.unique([contour[:, 2].mean().round(1) for contour in contours])
    return bool((np.diff(planes)[np.diff(np.rint(planes)) == 0] > _OFF_PLANE_VOXELS).any())


def _rasterize_contours(contours: list[Floats], is_traced: bool, is_xor: bool) -> Mask:
    """Return the voxels inside `contours`, and those on them if `is_traced`."""
    contours = [np.rint(contour) for contour in contours] if is_traced else contours
    mask = fill_polygons(contours) if is_xor else fill_nested(contours, is_traced=is_traced)
    return mask | draw_outlines(contours) if is_traced else mask


def _report_traced(names: list[str]) -> list[Finding]:
    """Return a finding that the ROIs in `names` are pixel-traced, or [] if there are none."""
    message = (
        "has contours that run through pixel centres, as those traced from a mask do, so the "
        f"pixels on them count as inside: {format_list(names)}."
    )
    return [Finding("info", Code.CONTOURS_ON_CENTRES, message)] if names else []


def _fit_slice_spacing(positions: Floats) -> tuple[float, float]:
    """Return the modal spacing of the sorted `positions` and one position on that lattice, in mm."""
    gaps = np.diff(positions)
    if not (valid_gaps := gaps[gaps >= _MIN_STEP_MM]).size:
        return 1.0, float(positions[0])
    modal_gap = Counter(valid_gaps.round(1).tolist()).most_common(1)[0][0]
    is_modal = np.abs(gaps - modal_gap) < min(ROUNDING_MM, modal_gap / 2)
    step, anchor = gaps[is_modal].mean(), positions[is_modal.argmax()]
    # A step estimated from a few rounded positions accumulates error, so refit it to all inliers.
    indices = (positions - anchor) / step
    is_inlier = np.abs(indices - np.rint(indices)) < _OFF_PLANE_VOXELS
    step, anchor = np.polyfit(np.rint(indices[is_inlier]), positions[is_inlier], 1).round(9)
    return float(step), float(anchor)


def _build_synthetic_grid(contours: list[Floats]) -> Geometry:
    """Return a grid with 0.5 mm pixels on the planes of `contours`, at their modal slice spacing."""
    axes, positions = np.eye(3), np.zeros(1)
    if contours:
        largest = max(contours, key=lambda contour: np.ptp(contour, axis=0).sum())
        centred = largest - largest.mean(axis=0)
        normal = np.linalg.svd(centred, full_matrices=len(largest) < 3)[2][-1]
        normal_axis = int(np.abs(normal).argmax())
        axes = axes[[*(other for other in range(3) if other != normal_axis), normal_axis]]
        if np.ptp(largest @ axes[2]) > _MIN_STEP_MM / 2:  # its planes are oblique
            axes = np.linalg.qr(np.column_stack([normal, *axes[:2]]))[0].T[[1, 2, 0]]
        positions = np.unique([(contour @ axes[2]).mean().round(3) for contour in contours])
    step, anchor = _fit_slice_spacing(positions)
    # Centres at odd quarters of a millimetre lie on no contour that follows a scan's pixels.
    origin = np.array([SYNTHETIC_PIXEL_MM / 2, SYNTHETIC_PIXEL_MM / 2, anchor]) @ axes
    steps = axes * [[SYNTHETIC_PIXEL_MM], [SYNTHETIC_PIXEL_MM], [step]]
    return replace(Geometry.from_steps((1, 1, 1), steps, origin), is_synthetic=True)


def _list_slice_indices(contours: list[Floats]) -> Ints:
    """Return the sorted indices of the slices that have one of `contours`."""
    return np.unique([round(contour[:, 2].mean()) for contour in contours]).astype(np.int64)


def _find_slice_overlaps(contours: list[Floats], planes: Ints) -> Bools:
    """Return, per consecutive pair of `planes`, whether their contours' bounding boxes overlap."""
    by_plane = defaultdict(list)
    for contour in contours:
        by_plane[round(contour[:, 2].mean())].append(contour[:, :2])
    plane_points = [np.concatenate(by_plane[plane]) for plane in planes]
    low, high = (
        np.array([reduction(points, axis=0) for points in plane_points])
        for reduction in (np.min, np.max)
    )
    return (np.maximum(low[1:], low[:-1]) < np.minimum(high[1:], high[:-1])).all(axis=1)


def _has_single_slice_gap(contours: list[Floats], filled: list[tuple[int, int]]) -> bool:
    """Return True if a one-slice gap that is not in `filled` separates overlapping contours."""
    planes = _list_slice_indices(contours)
    is_single_gap = (np.diff(planes) == 2) & ~np.isin(planes[:-1], [low for low, _ in filled])
    return bool(is_single_gap.any() and _find_slice_overlaps(contours, planes)[is_single_gap].any())


def _find_skipped_slices(contours: list[Floats], step_mm: float) -> list[tuple[int, int]]:
    """Return the `(low, high)` gaps of an ROI contoured on every nth slice.

    Gaps between separate parts of a structure are excluded.
    """
    planes = _list_slice_indices(contours)
    if len(planes) < 3 or 2 * np.count_nonzero(np.diff(planes) > 1) < len(planes):
        return []
    steps = np.diff(planes)
    is_skip = (
        _find_slice_overlaps(contours, planes)
        & (steps > 1)
        & (steps <= min(2 * np.median(steps), _MAX_GAP_MM / step_mm))
    )
    pairs = list(compress(pairwise(planes.tolist()), is_skip))
    return pairs if 2 * len(pairs) >= len(planes) else []


def _list_fillable_gaps(
    contours: list[Floats], skipped: list[tuple[int, int]], missing_slices: set[int]
) -> list[tuple[int, int]]:
    """Return the `(low, high)` contoured slices around each gap in `skipped` or `missing_slices`."""
    return [
        (low, high)
        for low, high in pairwise(_list_slice_indices(contours).tolist())
        if (low, high) in skipped
        or (high - low > 1 and missing_slices.issuperset(range(low + 1, high)))
    ]


def _fill_slice_gaps(mask: Mask, gaps: list[tuple[int, int]]) -> Mask:
    """Fill `gaps` from the nearest contoured slice of `mask`. Ties alternate to avoid a bias."""
    copies = [
        mask.extract_slice(low if 2 * z - low - high < gap_index % 2 else high).translate((0, 0, z))
        for gap_index, (low, high) in enumerate(gaps)
        for z in range(low + 1, high)
    ]
    return Mask.union([mask, *copies])
