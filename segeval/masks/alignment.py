"""Alignment of a prediction's grid to the reference's, losslessly where possible."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from segeval.errors import InputError, SuggestedFix
from segeval.findings import Code, Finding
from segeval.kernels import Floats
from segeval.masks.geometry import Geometry, GeometryRules
from segeval.masks.mask import Index, Mask
from segeval.masks.resampling import resample_prediction
from segeval.masks.segmentation import Segmentation

_MAX_GRID_DRIFT_VOXELS = 0.4
_MIN_REPORTED_DRIFT_VOXELS = 0.1
_MAX_LATTICE_DRIFT_VOXELS = 0.01
_MIN_ROTATION_DEGREES = 0.05
_RESAMPLE = SuggestedFix.from_settings("geometry.mismatch=resample")
_CORNERS = np.array(list(product((0, 1), repeat=3)))


class GridConflict(InputError):
    """Two grids that only resampling could match."""


@dataclass(frozen=True)
class Placement:
    """The axis permutation, flips and offset from prediction to reference indices, by reference axis."""

    shape: Index  # of the prediction, after the permutation
    axes: Index = (0, 1, 2)  # the prediction's axis for each reference axis
    flips: tuple[int, ...] = ()  # the axes to mirror, after the permutation
    offset: Index = (0, 0, 0)  # the reference's index at the prediction's lowest corner
    findings: tuple[Finding, ...] = ()

    @property
    def moves_voxels(self) -> bool:
        return self.axes != (0, 1, 2) or bool(self.flips) or any(self.offset)

    def is_within(self, reference_shape: Index) -> bool:
        """Return True if the placed prediction's grid lies inside a grid of `reference_shape`."""
        extents = zip(self.offset, self.shape, reference_shape, strict=True)
        return all(
            offset >= 0 and offset + length <= reference_length
            for offset, length, reference_length in extents
        )

    def reorient_mask(self, mask: Mask) -> Mask:
        """Transpose and flip a prediction `mask` to the reference's axes."""
        mask = mask.transpose(self.axes)
        for axis in self.flips:
            mask = mask.flip(axis, self.shape[axis])
        return mask

    def transform_mask(self, mask: Mask) -> Mask:
        """Map a prediction `mask` to the reference's indices, which may be negative."""
        return self.reorient_mask(mask).translate(self.offset)


def find_placement(prediction: Geometry, reference: Geometry, rules: GeometryRules) -> Placement:
    """Return the lossless `Placement` of the `prediction` grid on the `reference` grid.

    Raises `InputError` if there is none, or its subclass `GridConflict` if resampling is possible.
    """
    same_shape = prediction.shape == reference.shape
    if len({prediction.frame, reference.frame} - {None}) > 1:
        raise InputError(
            "is in another DICOM frame of reference than the reference, so their positions cannot be "
            "compared. Check that they belong to one scan, or register them first."
        )
    if prediction.is_blank:
        return Placement(reference.shape)
    if not (prediction.has_header and reference.has_header):
        return _find_headerless_placement(prediction, reference)
    if same_shape and (
        prediction.affine.tobytes() == reference.affine.tobytes()  # a shortcut for the usual case
        or np.array_equal(prediction.affine, reference.affine, equal_nan=True)
    ):
        return Placement(reference.shape)
    placement = _find_lossless_placement(prediction, reference)
    disregards_header = rules.mismatch == "use_reference_header" and same_shape
    if placement and not (disregards_header and placement.moves_voxels):
        return placement
    cause = (
        "it would mirror, transpose or move the array"
        if placement
        else _describe_grid_conflict(prediction, reference)
    )
    if disregards_header:
        message = f"The prediction's header was disregarded: {cause}."
        return Placement(
            reference.shape, findings=(Finding("info", Code.HEADER_REPLACED, message),)
        )
    can_resample = prediction.is_invertible and reference.is_invertible
    fixes = _suggest_axis_orders(prediction, reference) if prediction.is_identity else []
    # Resampling trusts both headers, so it is not suggested if one seems to be lost.
    if same_shape:
        fixes.append(SuggestedFix.from_settings("geometry.mismatch=use_reference_header"))
    is_pure_rotation = (
        can_resample
        and _has_same_steps(prediction, reference)
        and not prediction.is_identity
        and _compute_rotation_angle(prediction, reference)
    )
    if can_resample and (prediction.is_identity == reference.is_identity or is_pure_rotation):
        has_same_steps = _has_same_steps(prediction, reference)
        is_rotated = bool(_compute_rotation_angle(prediction, reference))
        # Resampling to another spacing changes the shape, so with equal shapes the spacing is stale.
        is_resampled = is_rotated if has_same_steps else not same_shape
        fixes.insert(0 if is_resampled else len(fixes), _RESAMPLE)
    raise (GridConflict if can_resample else InputError)(
        f"is not on the reference's grid: {cause}. Prediction: {prediction}. Reference: {reference}. "
        "Export it on the reference's grid, or set geometry.mismatch to resample (if both headers "
        "are correct) or use_reference_header (if the arrays align voxel by voxel).",
        *fixes,
    )


def _suggest_axis_orders(prediction: Geometry, reference: Geometry) -> list[SuggestedFix]:
    """Return a fix for each axis order that yields the reference's shape, the reversed order first."""
    is_2d = prediction.shape[2] == reference.shape[2] == 1
    orders = [(1, 0)] if is_2d else sorted(permutations(range(3)), reverse=True)
    return [
        SuggestedFix.from_settings(f"prediction.axes={list(order)}")
        for order in orders
        if prediction.shape != reference.shape
        and tuple(prediction.shape[axis] for axis in order) == reference.shape[: len(order)]
    ]


def _find_headerless_placement(prediction: Geometry, reference: Geometry) -> Placement:
    """Return the placement by array index, for grids of which at least one has no header.

    Raises `InputError` if the shapes are incompatible (`GridConflict` if resizing could fix it).
    """
    if (
        prediction.may_be_cropped
        and not prediction.has_header
        and prediction.shape[:2] == reference.shape[:2]
    ):
        # A stack of slices, whose affine holds the index of the first.
        return Placement(prediction.shape, offset=(0, 0, int(prediction.affine[2, 3])))
    if prediction.shape != reference.shape:
        axis_order_fixes = _suggest_axis_orders(prediction, reference)
        # A volume of another shape could be a crop, so only raster images are resized.
        is_raster_image = prediction.shape[2] == 1 or prediction.unit == reference.unit == "pixel"
        can_resize = is_raster_image and (prediction.shape[2] == 1) == (reference.shape[2] == 1)
        raise (GridConflict if can_resize else InputError)(
            f"is {prediction.size} and the reference {reference.size}, and one has no header to align "
            f"them by. {'Its axes seem reversed.' if axis_order_fixes else 'Both need one shape.'}",
            *(axis_order_fixes or ([_RESAMPLE] if can_resize else [])),
        )
    message = "Only one side's header is in use, so the arrays were compared voxel by voxel."
    is_mixed = prediction.has_header or reference.has_header
    findings = [Finding("info", Code.NO_HEADER, message)] if is_mixed else []
    return Placement(reference.shape, findings=(*findings, *_report_spacing(prediction, reference)))


def _report_spacing(prediction: Geometry, reference: Geometry) -> list[Finding]:
    """Report a spacing that the prediction states and the voxel-by-voxel comparison disregards."""
    # prediction.axes resets the affine, and writers that know no spacing store 1.
    if prediction.unit != "mm" or prediction.is_identity:
        return []
    sizes, reference_sizes = (grid.steps[reference.long_axes] for grid in (prediction, reference))
    if np.allclose(sizes, reference_sizes, rtol=1e-3, atol=0):
        return []
    spacing_text, reference_spacing_text = (
        ", ".join(f"{size:.6g}" for size in steps) for steps in (sizes, reference_sizes)
    )
    has_spacing = reference.unit == "mm"
    message = (
        f"The prediction's spacing ({spacing_text}) mm was disregarded. The reference states "
        + (f"({reference_spacing_text}) mm." if has_spacing else "none.")
    )
    return [Finding("warning" if has_spacing else "info", Code.HEADER_REPLACED, message)]


def _find_lossless_placement(prediction: Geometry, reference: Geometry) -> Placement | None:
    """Return the permutation, flips and whole-voxel offset that match the grids, or None.

    `drift` is the largest error of that placement at the prediction's corners, in reference voxels.
    """
    to_reference = _compute_index_map(prediction, reference)
    if to_reference is None:
        return None
    axis_map = {int(np.abs(to_reference[:3, axis]).argmax()): axis for axis in prediction.long_axes}
    if len(axis_map) < len(prediction.long_axes):
        return None
    unused_axes = (axis for axis in range(3) if axis not in axis_map.values())
    axes = np.array(
        [axis_map[axis] if axis in axis_map else next(unused_axes) for axis in range(3)]
    )
    shape = np.take(prediction.shape, axes)
    flipped = (to_reference[range(3), axes] < 0) & (shape > 1)

    corners = _CORNERS * (np.array(prediction.shape) - 1)
    actual = corners @ to_reference[:3, :3].T + to_reference[:3, 3]
    reoriented_corners = np.where(flipped, shape - 1 - corners[:, axes], corners[:, axes])
    offset = np.rint((actual - reoriented_corners).mean(axis=0))
    drift = np.abs(actual - reoriented_corners - offset).max()
    margins = np.array([offset, reference.shape - shape - offset])
    is_smaller, is_larger = (margins >= 0).all(), (margins <= 0).all()
    is_partial = prediction.is_partial or reference.is_partial
    # DICOM extents may differ freely, but without two frames to compare they must at least overlap.
    disjoint_axis_count = np.count_nonzero((offset >= reference.shape) | (offset + shape <= 0))
    allows_any_extent = is_partial and (
        bool(prediction.frame and reference.frame) or not disjoint_axis_count
    )
    allows_any_extent |= (
        prediction.may_be_cropped and reference.may_be_cropped and drift < _MAX_LATTICE_DRIFT_VOXELS
    )
    # Half of all unrelated grids agree within 0.4 voxel, so two that only overlap must agree closely.
    is_partial_overlap = (
        not disjoint_axis_count
        and drift < _MAX_LATTICE_DRIFT_VOXELS
        and tuple(shape) != reference.shape
    )
    if drift > _MAX_GRID_DRIFT_VOXELS or not (
        is_smaller or is_larger or allows_any_extent or is_partial_overlap
    ):
        return None
    if not (is_smaller or is_larger or allows_any_extent) and (
        prediction.is_identity or reference.is_identity
    ):
        return None
    # A crop that lost its header can lie inside the other grid by chance, at a wrong offset.
    smaller, larger = (prediction, reference) if is_smaller else (reference, prediction)
    has_lost_header = smaller.is_identity and not (larger.is_identity or smaller.may_be_cropped)
    if margins.any() and has_lost_header:
        return None

    findings = []
    if drift > _MIN_REPORTED_DRIFT_VOXELS:
        message = f"The grids differ by up to {drift:.2f} voxel and were scored as one."
        findings.append(Finding("info", Code.GRID_OFFSET, message))
    if flipped.any() or axes.tolist() != [0, 1, 2]:
        message = "The prediction's axes were flipped or reordered to match the reference's."
        findings.append(Finding("info", Code.REORIENTED, message))
    if margins.any() and not is_partial:
        message = "The two grids differ in extent, so the reference's grid was scored."
        findings.append(Finding("info", Code.CROPPED_GRID, message))
    return Placement(
        tuple(shape.tolist()),
        tuple(axes.tolist()),
        tuple(np.flatnonzero(flipped).tolist()),
        tuple(map(int, offset)),  # type: ignore[arg-type]
        tuple(findings),
    )


def _compute_index_map(prediction: Geometry, reference: Geometry) -> Floats | None:
    """Return the affine from prediction to reference indices, or None if either is degenerate."""
    if not (prediction.is_invertible and reference.is_invertible):
        return None
    return np.linalg.solve(reference.affine, prediction.affine).astype(float)


def _has_same_steps(prediction: Geometry, reference: Geometry) -> bool:
    """Return True if both affines have the same spacings in any order, within 0.1%."""
    return bool(np.allclose(np.sort(prediction.steps), np.sort(reference.steps), rtol=1e-3))


def _compute_rotation_angle(prediction: Geometry, reference: Geometry) -> float:
    """Return the rotation between the grids in degrees, ignoring flips and axis order; 0 if tiny."""
    prediction_directions, reference_directions = (
        grid.affine[:3, :3] / grid.steps for grid in (prediction, reference)
    )
    cosines = np.abs(reference_directions.T @ prediction_directions).max(axis=0)
    angle = float(np.degrees(np.arccos(np.clip((cosines.sum() - 1) / 2, -1, 1))))
    return angle if angle > _MIN_ROTATION_DEGREES else 0.0


def _describe_grid_conflict(prediction: Geometry, reference: Geometry) -> str:
    """Return a clause that names the likeliest reason why the grids do not match."""
    to_reference = _compute_index_map(prediction, reference)
    if to_reference is None:
        return "one of the affines is singular or not finite"
    angle = _compute_rotation_angle(prediction, reference)
    has_same_steps = _has_same_steps(prediction, reference)
    if angle and has_same_steps:
        return f"one grid is rotated against the other by {angle:.3g}°"
    if prediction.is_identity != reference.is_identity:
        side = "prediction" if prediction.is_identity else "reference"
        return f"the {side} has an identity affine, so it was probably saved without its header"
    if not has_same_steps and prediction.shape == reference.shape:
        return "the spacings differ although the shapes are equal, so one header is probably stale"
    if not has_same_steps:
        return "the spacings differ, so one of them was probably resampled"
    linear = to_reference[:3, :3]
    if not np.allclose(linear, np.eye(3), atol=1e-3):
        return "the axes point different ways but cover different regions, as when RAS and LPS mix"
    if prediction.shape != reference.shape:
        return "neither grid is a whole-voxel crop of the other"
    return "the origins differ, so the files may belong to different scans"


class AlignedPredictions(NamedTuple):
    """Predictions on the reference's lattice, in the smallest box containing its grid and their voxels.

    The box depends only on the foreground, so the extent of a prediction's file affects no score.
    """

    predictions: list[Segmentation]
    geometry: Geometry
    corner: Index  # the index of the reference's first voxel in `geometry`
    findings: list[Finding]
    is_resampled: bool


def align_predictions(
    predictions: Sequence[Segmentation], reference: Geometry, rules: GeometryRules
) -> AlignedPredictions:
    """Transform `predictions` to the lattice of `reference`.

    Raises `InputError` if the grids conflict and `rules` do not allow resampling.
    """
    reoriented, findings, is_resampled = [], [], False
    lower, upper = [0, 0, 0], list(reference.shape)
    for prediction in predictions:
        placement = find_placement_unless_resampled(prediction.geometry, reference, rules)
        if placement is None:
            prediction, finding = resample_prediction(prediction, reference)
            placement, is_resampled = find_placement(prediction.geometry, reference, rules), True
            findings.append(finding)
        if placement.axes != (0, 1, 2) or placement.flips:
            prediction = prediction.map_masks(placement.reorient_mask)
        reoriented.append((prediction, placement.offset))
        findings += placement.findings
        for mask in (
            () if placement.is_within(reference.shape) else filter(None, prediction.masks.values())
        ):
            low, high = np.add(mask.bounds, placement.offset)
            lower, upper = np.minimum(lower, low).tolist(), np.maximum(upper, high).tolist()
    corner, geometry = (-lower[0], -lower[1], -lower[2]), reference
    if any(corner) or upper != list(reference.shape):
        geometry = reference.cover_indices(np.array([lower, np.subtract(upper, 1)]))
    aligned_predictions = [
        replace(
            side.translate([a + b for a, b in zip(offset, corner, strict=True)]), geometry=geometry
        )
        for side, offset in reoriented
    ]
    return AlignedPredictions(
        aligned_predictions, geometry, corner, list(dict.fromkeys(findings)), is_resampled
    )


def find_placement_unless_resampled(
    prediction: Geometry, reference: Geometry, rules: GeometryRules
) -> Placement | None:
    """Return the lossless placement or, if there is none and `rules` allow resampling, None."""
    try:
        return find_placement(prediction, reference, rules)
    except GridConflict:
        if rules.mismatch == "resample":
            return None
        raise
