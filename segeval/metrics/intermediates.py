"""All intermediates that metric families or other packages share, and helpers that reduce them.

`ARRAYS`, `COUNTS`, `DISTANCES`, `LESIONS` and `TOLERANCE` are defined in `pair.py`, beside the
properties that return them, and are exported here with the others.
"""

from __future__ import annotations

from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from segeval.errors import InputError, format_list
from segeval.kernels import Floats
from segeval.metrics import methods_text
from segeval.metrics.batch import PairBatch
from segeval.metrics.calibration_histogram import Calibration, CalibrationHistogram
from segeval.metrics.pair import (
    ARRAYS,
    COUNTS,
    DISTANCES,
    LESIONS,
    NEIGHBOUR_KEYS,
    SURFACE_KEYS,
    TOLERANCE,
    Counts,
    Intermediate,
    Pair,
    map_over_pairs,
    transpose_to_slices,
)
from segeval.metrics.settings import ScoringSettings
from segeval.surfaces.distances import measure_signed_mean
from segeval.surfaces.drawn_slices import measure_signed_annotated_slices
from segeval.surfaces.rules import SurfaceRules
from segeval.surfaces.samples import DistanceTable

__all__ = [
    "ARRAYS",
    "BY_NAME",
    "CALIBRATION",
    "CLASSES",
    "COUNTS",
    "DIRECTIONS",
    "DISTANCES",
    "FALSE_LESIONS",
    "LESIONS",
    "LEVELS",
    "NSD_DISTANCES",
    "PENALTY",
    "PERCENTILE_RULE",
    "RELIABILITY",
    "SOFT_SUMS",
    "SURFACE_KEYS",
    "TOLERANCE",
    "TOP_LABEL",
    "VOXEL_RANKS",
    "Counts",
    "clip_distances",
    "combine_nsd_weights",
    "compute_signed_distance",
    "compute_surface_dice",
    "divide_or_nan",
    "reduce_distances",
]

AGREEMENT_LIMIT = 1.96  # the Bland–Altman limits of agreement, in standard deviations


def divide_or_nan(numerator: Floats | float, denominator: Floats | float) -> Any:
    """Divide numbers or arrays, with NaN where `denominator` is 0."""
    return numerator / np.where(denominator, denominator, np.nan)


def compute_signed_distance(pair: Pair) -> float:
    """Return the signed mean distance in mm between two non-empty masks, or NaN if undefined."""
    is_open = pair.protocol.surface.image_edge == "open"
    if pair.annotated_axis is None or len(pair.domain.axes) == 2:
        value = measure_signed_mean(pair.prediction, pair.reference, pair.domain, is_open=is_open)
        return np.nan if value is None else value
    stack = transpose_to_slices(pair, pair.annotated_axis)
    values = measure_signed_annotated_slices(
        stack.prediction, stack.reference, stack.domain, is_open=is_open
    )
    return fmean([value for value in values if value is not None] or [np.nan])


def compute_surface_dice(batch: PairBatch, tolerances_mm: Floats | float) -> Floats:
    """Return each pair's NSD at its tolerance, averaged over slices. No distances score 0."""
    rules, distances = batch.protocol.surface, batch.nsd_distances
    limits_mm = np.full(len(batch.pairs), tolerances_mm) * (1 + rules.tolerance_slack)
    surface_weights = [
        (side.sum_weights_within(limits_mm[distances.pair_indices]), side.weights)
        for side in (distances.table.from_prediction, distances.table.from_reference)
    ]
    return distances.average_entries(combine_nsd_weights(surface_weights, rules), 0.0)


def combine_nsd_weights(
    surface_weights: list[tuple[Floats, Floats]], rules: SurfaceRules
) -> Floats:
    """Combine two surfaces' `(weight within tolerance, total weight)` by `rules.nsd_rule`."""
    (within, total), (other_within, other_total) = surface_weights
    if rules.nsd_rule == "mean":
        return (within / total + other_within / other_total) / 2
    return (within + other_within) / (total + other_total)


def reduce_distances(batch: PairBatch, reduce: Callable[[DistanceTable], Floats]) -> Floats:
    """Return each pair's `reduce` in mm, averaged over slices. No distances score the penalty."""
    distances = batch.distances
    penalties_mm = batch.penalty_mm[distances.pair_indices]
    values = clip_distances(reduce(distances.table), penalties_mm, batch.protocol)
    return distances.average_entries(values, batch.penalty_mm)


def clip_distances(values_mm: Any, penalty_mm: Any, protocol: ScoringSettings) -> Any:
    """Limit `values_mm`, a number or an array, to `penalty_mm` if that is the image diagonal."""
    is_diagonal = protocol.empty.penalty_mm == "diagonal"
    return np.minimum(values_mm, penalty_mm) if is_diagonal else values_mm


def _get_calibration(pair: Pair) -> Calibration:
    """Return `pair.calibration`. Raises `InputError` if a non-empty pair has no probabilities."""
    if pair.calibration:
        return pair.calibration
    if any(pair.has_voxels):
        raise InputError(
            "Calibration needs probabilities. Pass probability maps and set prediction.kind."
        )
    return Calibration(CalibrationHistogram(1))  # the label occurs only in other cases


def _collect_reliability(pair: Pair) -> Floats:
    """Return a row of `(bin, voxel count, probability sum, positive count)` per non-empty bin."""
    if not pair.calibration:
        return np.empty((0, 4))
    histogram = pair.calibration.one_vs_rest
    counts = histogram.counts.sum(axis=0)
    rows = np.column_stack(
        [np.arange(len(counts)), counts, histogram.totals.sum(axis=0), histogram.counts[1]]
    )
    return rows[counts > 0]


NSD_DISTANCES = Intermediate(
    "nsd distances",
    lambda pairs: PairBatch(pairs).nsd_distances.iter_rows(),
    (*DISTANCES.keys, "surface.nsd_*"),
    methods_text.describe_nsd,
)
PENALTY = Intermediate(
    "penalty",
    map_over_pairs(lambda pair: pair.penalty_mm),
    (*NEIGHBOUR_KEYS, "empty.penalty_mm"),
    methods_text.describe_penalty,
)
PERCENTILE_RULE = Intermediate(
    "percentile rule",
    map_over_pairs(
        lambda pair: (pair.protocol.surface.percentile_rule, pair.protocol.surface.percentile_rank)
    ),
    ("surface.percentile_*",),
    methods_text.describe_percentiles,
)
# One sample row that holds the number of false positive lesions.
FALSE_LESIONS = Intermediate(
    "false lesions", map_over_pairs(lambda pair: np.array([[pair.lesions.counts.fp]], float)), ()
)
# `((probability sum in the reference, total probability sum), smoothing)`.
SOFT_SUMS = Intermediate(
    "soft sums",
    map_over_pairs(
        lambda pair: (
            pair.soft_sums or (pair.counts.tp, pair.prediction.count),
            pair.protocol.prediction.soft_dice_smoothing,
        )
    ),
    ("prediction.soft_dice_smoothing",),
)

# The `(prediction, reference)` masks at each threshold of `reference.levels`.
LEVELS = Intermediate(
    "levels",
    map_over_pairs(
        lambda pair: (
            pair.levels.get_level_masks(pair.structure)
            if pair.levels
            else [(pair.prediction, pair.reference)]
        )
    ),
    ("reference.levels",),
    lambda protocol, unit: [
        f"threshold_dice is over {format_list(protocol.reference.dice_levels, 20)}."
    ],
)


# Whether the grid has an anatomical orientation.
DIRECTIONS = Intermediate(
    "directions",
    map_over_pairs(lambda pair: pair.domain.directions is not None),
    (),
    methods_text.describe_shifts,
)
CALIBRATION = Intermediate("calibration", map_over_pairs(_get_calibration), ())
RELIABILITY = Intermediate(
    "reliability",
    map_over_pairs(_collect_reliability),
    ("prediction.calibration_bins",),
    methods_text.describe_calibration,
)
# Declaring one of these makes the probability reader compute the corresponding statistics.
CLASSES = Intermediate("classes", map_over_pairs(lambda pair: pair[CALIBRATION].classes), ())
TOP_LABEL = Intermediate("top label", map_over_pairs(lambda pair: pair[CALIBRATION].top_label), ())
VOXEL_RANKS = Intermediate(
    "voxel ranks", map_over_pairs(lambda pair: pair[CALIBRATION].one_vs_rest), ()
)

# The intermediates that a plug-in can name in `needs`.
BY_NAME: dict[str, Intermediate[Any]] = {
    intermediate.name: intermediate
    for intermediate in (COUNTS, DISTANCES, PENALTY, TOLERANCE, LESIONS, ARRAYS)
}
