"""Surface metrics between each reference lesion and its matched prediction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from segeval.kernels import Floats
from segeval.masks.mask import Mask
from segeval.metrics.batch import PairBatch, split_into_batches
from segeval.metrics.intermediates import (
    DISTANCES,
    NSD_DISTANCES,
    PERCENTILE_RULE,
    clip_distances,
    combine_nsd_weights,
    compute_surface_dice,
    reduce_distances,
)
from segeval.metrics.pair import Intermediate, Pair, map_over_pairs
from segeval.surfaces.one_to_many import iter_percentile_distances
from segeval.surfaces.surface import find_surface

# If this many reference lesions share one match, they are measured together to avoid quadratic cost.
_MIN_LESIONS_TO_SHARE = 16


class _LesionGroup(NamedTuple):
    """Counted reference lesions that differ from their matches, each as a `Pair` with its match."""

    indices: list[int]  # of the reference lesions
    pairs: list[Pair]
    batches: list[PairBatch]  # of `pairs`; each caches its distances for later metrics
    has_shared_match: bool


def _group_lesion_pairs(pair: Pair) -> list[_LesionGroup]:
    """Return a group for each match that many reference lesions share, and one for all others."""
    rules = pair.protocol.surface
    can_share = rules.slice_axis is None and pair.annotated_axis is None and not rules.sample_points

    def build_group(by_index: dict[int, Pair], has_shared_match: bool) -> _LesionGroup:
        pairs = list(by_index.values())
        return _LesionGroup(
            list(by_index), pairs, list(split_into_batches(pairs)), has_shared_match
        )

    separate: dict[int, Pair] = {}
    groups = []
    for match, lesions in pair.lesions.iter_matched_masks():
        by_index = {index: pair.with_masks(match, lesion) for index, lesion in lesions.items()}
        if can_share and len(by_index) >= _MIN_LESIONS_TO_SHARE:
            groups.append(build_group(by_index, has_shared_match=True))
        else:
            separate |= by_index
    return [*groups, build_group(separate, has_shared_match=False)] if separate else groups


def _score_each_lesion(
    pair: Pair,
    identical_value: float,
    missed_value: float,
    score_batch: Callable[[PairBatch], Floats],
    score_shared_group: Callable[[list[Pair]], Floats | None] = lambda pairs: None,
) -> Floats:
    """Return one value per reference lesion, from `score_batch` where its match differs from it.

    Unmatched lesions get `missed_value`. Matched lesions that are identical to their match, or too
    small to count, get `identical_value`. `score_shared_group` gives the values of `score_batch`
    for lesions that share a match, without the quadratic cost, or None where it does not apply.
    """
    values = np.where(pair.lesions.is_matched, identical_value, missed_value)
    for group in pair[_LESION_GROUPS]:
        scores = score_shared_group(group.pairs) if group.has_shared_match else None
        if scores is None:
            scores = np.concatenate([score_batch(batch) for batch in group.batches])
        values[group.indices] = scores
    return values


def _compute_shared_hd95(pairs: list[Pair]) -> Floats | None:
    """Return the HD95 in mm of each of `pairs`, which share one prediction mask, or None."""
    first_pair = pairs[0]
    domain, rules = first_pair.domain, first_pair.protocol.surface
    if rules.method in ("mesh", "corner") or domain.basis:
        return None
    masks = (first_pair.prediction, *(pair.reference for pair in pairs))
    source, *targets = (find_surface(mask, domain, rules) for mask in masks)
    if not all(surface.points for surface in (source, *targets)):
        return None
    values = iter_percentile_distances(source, targets, domain, 95, *first_pair[PERCENTILE_RULE])
    return np.asarray(
        clip_distances(np.array(list(values)), first_pair.penalty_mm, first_pair.protocol)
    )


def _compute_shared_nsd(pairs: list[Pair], tolerance_mm: float) -> Floats | None:
    """Return the NSD of each of `pairs`, which share one prediction mask, or None.

    The prediction is cropped around each lesion.
    """
    first_pair = pairs[0]
    if first_pair.domain.ignored or first_pair.domain.has_outside_voxels:
        return None
    rules, match, values = first_pair.protocol.surface, first_pair.prediction, []
    (self_distances,) = first_pair.with_masks(match, match)[NSD_DISTANCES]
    limit_mm = tolerance_mm * (1 + rules.tolerance_slack)
    # Only the part of the match near a lesion can be within the tolerance. The margin keeps the
    # faces that cropping creates outside the tolerance.
    margin = first_pair.domain.compute_voxel_span(limit_mm + rules.band_depth_mm) + 3
    for pair in pairs:
        lower, upper = pair.domain.get_padded_bounds(pair.reference, margin)
        cropped_match = match.crop_slices(lower[2], upper[2]) & Mask.from_box(lower, upper)
        (distances,) = pair.with_masks(cropped_match, pair.reference)[NSD_DISTANCES]
        if not (distances and self_distances):
            values.append(compute_surface_dice(PairBatch([pair]), tolerance_mm)[0])
            continue
        total_weights = (
            self_distances.from_prediction.to_table().weights,
            distances.from_reference.to_table().weights,
        )
        surface_weights = [
            (sample.to_table().sum_weights_within(np.array([limit_mm])), total_weight)
            for sample, total_weight in zip(distances, total_weights, strict=True)
        ]
        values.append(combine_nsd_weights(surface_weights, rules)[0])
    return np.array(values)


def compute_lesion_nsds(pair: Pair, tolerance_mm: float) -> Floats:
    """Return the NSD of each reference lesion with its match, or 0 if unmatched."""
    return _score_each_lesion(
        pair,
        1.0,
        0.0,
        lambda batch: compute_surface_dice(batch, tolerance_mm),
        lambda pairs: _compute_shared_nsd(pairs, tolerance_mm),
    )


def compute_lesion_assds(pair: Pair) -> Floats:
    """Return the ASSD in mm of each reference lesion with its match, or the penalty if unmatched."""
    return _score_each_lesion(
        pair,
        0.0,
        pair.penalty_mm,
        lambda batch: reduce_distances(batch, lambda table: table.average_powers(1)),
    )


def _compute_lesion_hd95s(pair: Pair) -> Floats:
    """Return the HD95 in mm of each reference lesion with its match, or the penalty if unmatched."""
    rules = pair[PERCENTILE_RULE]
    return _score_each_lesion(
        pair,
        0.0,
        pair.penalty_mm,
        lambda batch: reduce_distances(batch, lambda table: table.compute_percentiles(95, *rules)),
        _compute_shared_hd95,
    )


def _skip_computation(pair: Pair) -> Any:
    """Return None, because lesion metrics do not use whole-structure distances.

    The intermediate exists so that those metrics depend on the distances' protocol keys.
    """


_LESION_GROUPS = Intermediate("lesion groups", map_over_pairs(_group_lesion_pairs), ())
LESION_SURFACES = replace(
    DISTANCES, name="lesion surfaces", compute=map_over_pairs(_skip_computation)
)
LESION_NSD_RULES = replace(
    NSD_DISTANCES, name="lesion nsd rules", compute=map_over_pairs(_skip_computation)
)
LESION_HD95 = Intermediate(
    "lesion hd95",
    map_over_pairs(_compute_lesion_hd95s),
    DISTANCES.keys,
    DISTANCES.describe,
)
