"""Metrics of the four voxel counts."""

from __future__ import annotations

import re
from collections.abc import Callable
from math import inf
from statistics import fmean
from typing import Any

import numpy as np

from segeval.kernels import Floats
from segeval.metrics import registry
from segeval.metrics.batch import ArrayFormula, PairBatch
from segeval.metrics.decorators import ALWAYS_COMPUTED, cohort_metric, metric, set_name_and_formula
from segeval.metrics.intermediates import COUNTS, LEVELS, SOFT_SUMS, divide_or_nan
from segeval.metrics.pair import CountColumns, Intermediate, Pair, map_over_pairs


def _declare_count_metric(
    name: str, formula: str, function: Callable[[Any], Any], **options: Any
) -> None:
    """Declare the metric `name` as a `function` of `CountColumns`. `options` are passed to `metric`."""
    options = {"better": "higher", "range": (0, 1), **options}
    declare = metric(**options, needs=[COUNTS], from_counts=function)
    declare(ArrayFormula(set_name_and_formula(name, formula, lambda batch: function(batch.counts))))


def _compute_worst_volume_error(pair: Pair) -> int:
    """Return the signed voxel error of an empty or a full prediction, whichever is larger in size."""
    reference_count = pair.reference.count
    return max(-reference_count, pair.domain.voxel_count - reference_count, key=abs)


_declare_count_metric(
    "dice", "2·TP / (2·TP + FP + FN)", lambda c: divide_or_nan(2 * c.tp, 2 * c.tp + c.fp + c.fn)
)


@metric(better="higher", range=(0, 1), needs=[SOFT_SUMS], missed="computed")
def soft_dice(pair: Pair) -> float:
    """(2·Σ p·r + ε) / (Σ p + Σ r + ε), of probabilities p before any threshold or post-processing."""
    (sum_in_reference, total_sum), smoothing = pair[SOFT_SUMS]
    # With no overlap, ε alone would favour an empty prediction.
    return (
        (2 * sum_in_reference + smoothing) / (total_sum + pair.reference.count + smoothing)
        if sum_in_reference
        else 0.0
    )


def _has_any_level(pair: Pair) -> tuple[bool, bool]:
    """Return whether the prediction and the reference are each non-empty at any threshold."""
    predictions, references = zip(*pair[LEVELS], strict=True)
    return any(predictions), any(references)


@metric(better="higher", range=(0, 1), needs=[LEVELS], sides=_has_any_level, missed="computed")
def threshold_dice(pair: Pair) -> float:
    """The mean Dice of p > t against the raters' mean > t, over `reference.levels`; 1 if both are empty."""
    return fmean(
        2 * (prediction & reference).count / (prediction.count + reference.count)
        if prediction or reference
        else 1.0
        for prediction, reference in pair[LEVELS]
    )


def _collect_overlap_ml(pair: Pair) -> Floats:
    """Return one row of `(TP, FP + FN)` in ml."""
    tp, fp, fn, _ = pair.counts
    return np.array([[tp, fp + fn]]) * pair.voxel_ml


@cohort_metric(
    collect=Intermediate("overlap", map_over_pairs(_collect_overlap_ml), ()),
    better="higher",
    range=(0, 1),
    needs=[],
    weighted=True,
)
def aggregated_dice(tp_ml: Floats, error_ml: Floats, weights: Floats) -> Floats:
    """The Dice of all cases' volumes added up, in ml."""
    return 2 * (weights @ tp_ml) / (weights @ (2 * tp_ml + error_ml))


_declare_count_metric(
    "iou", "TP / (TP + FP + FN)", lambda c: divide_or_nan(c.tp, c.tp + c.fp + c.fn)
)
_declare_count_metric(
    "precision",
    "TP / (TP + FP)",
    lambda c: np.where((c.tp == 0) & (c.fn > 0), 0.0, divide_or_nan(c.tp, c.tp + c.fp)),
)
_declare_count_metric(
    "recall", "TP / (TP + FN)", lambda c: divide_or_nan(c.tp, c.tp + c.fn), spurious="empty"
)
_declare_count_metric(
    "specificity",
    "TN / (TN + FP)",
    lambda c: divide_or_nan(c.tn, c.tn + c.fp),
    rewards_a_miss=True,
    **ALWAYS_COMPUTED,
)
_declare_count_metric(
    "accuracy",
    "(TP + TN) / (TP + FP + FN + TN)",
    lambda c: divide_or_nan(c.tp + c.tn, c.tp + c.fp + c.fn + c.tn),
    rewards_a_miss=True,
    **ALWAYS_COMPUTED,
)
_declare_count_metric(
    "npv",
    "TN / (TN + FN)",
    lambda c: np.where(c.fn, divide_or_nan(c.tn, c.tn + c.fn), 1.0),
    rewards_a_miss=True,
    **ALWAYS_COMPUTED,
)
_declare_count_metric(
    "balanced_accuracy",
    "(recall + specificity) / 2",
    lambda c: (
        (divide_or_nan(c.tp, c.tp + c.fn) + np.where(c.fp, divide_or_nan(c.tn, c.tn + c.fp), 1.0))
        / 2
    ),
    missed="computed",
    spurious="empty",
    rewards_a_miss=True,
)


def _correct_for_chance(counts: CountColumns, denominators: Floats) -> Floats:
    """Return `(TP·TN − FP·FN) / denominators`.

    Where a denominator is 0, as when a mask fills the image, return 1 for identical masks and else 0.
    """
    tp, fp, fn, tn = counts
    return np.where(denominators, divide_or_nan(tp * tn - fp * fn, denominators), fp + fn == 0)


def _compute_mcc(counts: CountColumns) -> Floats:
    tp, fp, fn, tn = counts
    # The two factors are equal for identical or complementary masks, so rounding preserves ±1.
    factors = (tp + fp) * (tn + fn), (tp + fn) * (tn + fp)
    return _correct_for_chance(counts, np.sqrt(factors[0] * factors[1]))


_declare_count_metric("mcc", "Matthews' correlation coefficient", _compute_mcc, range=(-1, 1))
_declare_count_metric(
    "kappa",
    "Cohen's kappa",
    lambda c: _correct_for_chance(
        c, ((c.tp + c.fp) * (c.tn + c.fp) + (c.tp + c.fn) * (c.tn + c.fn)) / 2
    ),
    range=(-1, 1),
)


def _declare_f_beta(match: re.Match[str]) -> None:
    """Declare the metric `f{beta}` that `match` names."""
    beta_squared = float(match[1]) ** 2
    _declare_count_metric(
        match[0],
        "(1 + β²)·TP / ((1 + β²)·TP + β²·FN + FP), with the β in its name, as in `f0.5`",
        lambda c: divide_or_nan(
            (1 + beta_squared) * c.tp, (1 + beta_squared) * c.tp + beta_squared * c.fn + c.fp
        ),
    )


registry.patterns.append(
    registry.MetricPattern(rf"f(?![01]$)({registry.NUMBER_REGEX})", ("f2",), _declare_f_beta)
)
_declare_count_metric(
    "rve",
    "abs(predicted volume − reference volume) / reference volume",
    lambda c: divide_or_nan(abs(c.fp - c.fn), c.tp + c.fn),
    better="lower",
    range=(0, inf),
    missed="computed",
    spurious="empty",
    worst=lambda pair: abs(_compute_worst_volume_error(pair)) / pair.reference.count,
    rewards_a_miss=True,
    by_volume=True,
)
_declare_count_metric(
    "signed_rve",
    "(predicted volume − reference volume) / reference volume",
    lambda c: divide_or_nan(c.fp - c.fn, c.tp + c.fn),
    better="nearer zero",
    range=(-1, inf),
    missed="computed",
    spurious="empty",
    rewards_a_miss=True,
    by_volume=True,
)


@metric(
    better="nearer zero",
    range=(-inf, inf),
    unit="ml",
    needs=[COUNTS],
    rewards_a_miss=True,
    by_volume=True,
    **ALWAYS_COMPUTED,
)
@ArrayFormula
def volume_difference_ml(batch: PairBatch) -> Floats:
    """Predicted volume − reference volume."""
    return (batch.counts.fp - batch.counts.fn) * batch.voxel_ml


@metric(
    better="lower",
    range=(0, inf),
    unit="ml",
    needs=[COUNTS],
    worst=lambda pair: abs(_compute_worst_volume_error(pair)) * pair.voxel_ml,
    rewards_a_miss=True,
    by_volume=True,
    **ALWAYS_COMPUTED,
)
@ArrayFormula
def abs_volume_difference_ml(batch: PairBatch) -> Floats:
    """abs(predicted volume − reference volume)."""
    return abs(volume_difference_ml.compute_batch(batch))


_declare_count_metric(
    "volume_similarity",
    "1 − abs(FP − FN) / (2·TP + FP + FN)",
    lambda c: 1 - divide_or_nan(abs(c.fp - c.fn), 2 * c.tp + c.fp + c.fn),
    by_volume=True,
)
