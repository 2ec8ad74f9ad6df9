"""Per-case evidence of incorrectly read files, which the cohort diagnosis aggregates."""

from __future__ import annotations

from math import isnan

import numpy as np

from segeval.diagnostics.mask_fit import (
    MAJORITY_FRACTION,
    POOR_DICE,
    compute_complement_dice,
    compute_label_dice,
    compute_moments,
    find_background_label,
    find_better_axes,
    get_foreground,
    is_far_better,
)
from segeval.diagnostics.raters import find_rater_faults
from segeval.diagnostics.self_comparison import CaseSources, find_self_comparison
from segeval.errors import InputError
from segeval.io.value_profile import WHITES
from segeval.masks.alignment import find_placement
from segeval.masks.geometry import GeometryRules
from segeval.masks.mask import fill_slice_gaps, find_occupied_slices
from segeval.masks.segmentation import Label, Segmentation, Side
from segeval.protocol.labels import format_label_yaml
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.label_mapping import apply_label_changes
from segeval.scoring.rows import get_count_column_slice
from segeval.scoring.scores import CaseDiagnostics, CaseScores
from segeval.surfaces.surface import find_border

# The Dice of a prediction's complement that indicates inversion, if most cases reach it.
_MIN_COMPLEMENT_DICE = 0.3
_MIN_BORDER_FRACTION = 0.95
_MAX_BILATERAL_VOLUME_RATIO = 3  # between a left and a right organ


def compute_case_diagnostics(
    aligned_case: AlignedCase,
    native: Segmentation,
    scores: CaseScores,
    sources: CaseSources | None = None,
) -> CaseDiagnostics | None:
    """Return the case's diagnostics, or None if there are none.

    Expensive checks run only if the scores are poor. `native` is the prediction before alignment.
    `sources` is None for in-memory arrays.
    """
    if aligned_case.prediction_voxel_ml:
        return None
    count_columns = scores.rows.values[:, get_count_column_slice(aligned_case.protocol)]
    counts = [row for row in count_columns.tolist() if not isnan(row[0])]
    tp, fp, fn = map(sum, zip([0, 0, 0], *counts, strict=True))
    reference = aligned_case.reference.segmentation
    ignore_label = aligned_case.protocol.ignore_label
    diagnostics = CaseDiagnostics(
        has_identity_affine=aligned_case.domain.spacing == (1, 1, 1)
        and reference.geometry.is_identity
    )
    if aligned_case.reference.raters:
        diagnostics.rater_faults = find_rater_faults(
            aligned_case.reference.raters, aligned_case.resolved_protocol
        )
    if sources:
        diagnostics.is_same_file, diagnostics.self_scored_structures = find_self_comparison(
            sources, aligned_case, is_predicted=bool(tp + fp), is_perfect=not fp + fn
        )
    if (
        scores.confusion
        and not scores.confusion.classes
        and sum(2 * row_tp < row_fn for row_tp, _, row_fn in counts) > 1
    ):
        diagnostics.left_right_swaps = _find_left_right_swaps(aligned_case, scores)
    diagnostics.has_grey_border = _has_grey_border(reference, aligned_case)
    aligned = aligned_case.sides[Side.PREDICTION]
    is_poor = 2 * tp < POOR_DICE * (2 * tp + fp + fn)
    if 2 * (tp + fn) > aligned_case.domain.voxel_count and (
        label := find_background_label(reference, ignore_label)
    ):
        diagnostics.backgrounds[Side.REFERENCE] = format_label_yaml(label)
    if 2 * (tp + fp) > aligned_case.domain.voxel_count and (
        label := find_background_label(native, ignore_label)
    ):
        dice = compute_complement_dice(
            aligned, aligned_case.sides[Side.REFERENCE], aligned_case.domain.scored_mask
        )
        diagnostics.is_complement = is_poor and dice > POOR_DICE
        if diagnostics.backgrounds or dice > _MIN_COMPLEMENT_DICE:
            diagnostics.backgrounds[Side.PREDICTION] = format_label_yaml(label)
    if (
        is_poor
        and tp + fn
        and tp + fp
        and not diagnostics.backgrounds
        and not aligned_case.protocol.has_extents
    ):
        diagnostics.has_better_placement = _has_better_placement(native, aligned_case)
        if not aligned_case.protocol.prediction.axes:
            diagnostics.axes = find_better_axes(native, aligned, reference)
        diagnostics.sparse_axis = (
            _find_sparse_axis(aligned_case) if fp > tp / 2 and tp > fn else None
        )
    return diagnostics if diagnostics != CaseDiagnostics() else None


def _has_better_placement(native: Segmentation, aligned_case: AlignedCase) -> bool:
    """Return True if the prediction fits far better with the opposite `geometry.mismatch`.

    The alternative is alignment by voxel index if its header was used, and otherwise by header.
    """
    reference, rules = aligned_case.reference.segmentation, aligned_case.protocol.geometry
    geometry, reference_geometry = native.geometry, reference.geometry
    if geometry.shape != reference_geometry.shape or np.allclose(
        geometry.affine, reference_geometry.affine
    ):
        return False
    alternative = apply_label_changes(
        native, aligned_case.protocol.prediction.relabel or {}, aligned_case.protocol
    )
    if rules.mismatch == "use_reference_header":
        try:
            placement = find_placement(
                geometry, reference_geometry, GeometryRules.model_construct()
            )
        except InputError:
            return False
        alternative = alternative.map_masks(placement.transform_mask)
    scored_dice = compute_label_dice(
        aligned_case.sides[Side.PREDICTION], aligned_case.sides[Side.REFERENCE]
    )
    return is_far_better(compute_label_dice(alternative, reference), scored_dice)


def _has_grey_border(reference: Segmentation, aligned_case: AlignedCase) -> bool | None:
    """Return whether the grey labels beside a white mask are thin borders; classes have an interior.

    Return None if `reference` is not a white mask with grey labels.
    """
    if (
        len(reference.masks) < 2
        or reference.names
        or max(reference.masks) not in WHITES
        or aligned_case.protocol.ignore_label in WHITES
    ):
        return None
    grey_masks = [
        mask
        for label, mask in reference.masks.items()
        if label not in (*WHITES, aligned_case.protocol.ignore_label)
    ]
    domain = aligned_case.reference.domain
    border_count = sum(
        find_border(mask, domain, rank=len(domain.axes)).count for mask in grey_masks
    )
    return (
        border_count > _MIN_BORDER_FRACTION * sum(mask.count for mask in grey_masks)
        if grey_masks
        else None
    )


def _find_sparse_axis(aligned_case: AlignedCase) -> int | None:
    """Find an axis along which the reference skips slices that the prediction fills.

    Returns None if there is no such axis or the case is 2-D.
    """
    reference, predicted = (get_foreground(aligned_case.sides[side]) for side in Side)
    for axis in (2, 1, 0) if len(aligned_case.domain.axes) == 3 else ():
        reference_slices, predicted_slices = (
            find_occupied_slices(m, axis, aligned_case.geometry.shape[axis])
            for m in (reference, predicted)
        )
        skipped = fill_slice_gaps(reference_slices) & ~reference_slices
        has_gap = np.diff(np.flatnonzero(reference_slices)) > 1
        if (
            len(has_gap)
            and has_gap.mean() > MAJORITY_FRACTION
            and predicted_slices[skipped].mean() > MAJORITY_FRACTION
        ):
            return axis
    return None


def _find_left_right_swaps(aligned_case: AlignedCase, scores: CaseScores) -> list[list[Label]]:
    """List the swapped pairs of labels that could be the left and the right of one organ."""
    assert scores.confusion
    entries, reference = scores.confusion.entries, aligned_case.sides[Side.REFERENCE]
    off_diagonal = entries[(entries[:, 0] != entries[:, 1]) & entries[:, :2].all(axis=1)].tolist()
    confused_pairs = {
        (a, b) for a, b, voxel_count in off_diagonal if 3 * voxel_count > reference.masks[a].count
    }
    swapped_pairs = []
    for a, b in sorted(
        pair for pair in confused_pairs if pair[0] < pair[1] and pair[::-1] in confused_pairs
    ):
        first, second = (Segmentation(reference.geometry, {1: reference.masks[n]}) for n in (a, b))
        centroid_offset = np.abs(
            reference.geometry.affine[:3, :3]
            @ (compute_moments(first)[0] - compute_moments(second)[0])
        )
        has_orientation = reference.geometry.has_directions and not reference.geometry.is_identity
        lateral_offset = centroid_offset[0] if has_orientation else centroid_offset.max()
        is_lateral = lateral_offset > MAJORITY_FRACTION * np.linalg.norm(centroid_offset)
        if (
            is_lateral
            and 1 / _MAX_BILATERAL_VOLUME_RATIO
            < reference.masks[a].count / reference.masks[b].count
            < _MAX_BILATERAL_VOLUME_RATIO
        ):
            swapped_pairs.append([a, b])
    return swapped_pairs
