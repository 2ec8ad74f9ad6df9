"""Metrics of matched lesions."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Any

from segeval.kernels import Floats
from segeval.metrics import registry
from segeval.metrics.decorators import ALWAYS_COMPUTED, metric, set_name_and_formula
from segeval.metrics.intermediates import LESIONS, PERCENTILE_RULE, TOLERANCE
from segeval.metrics.lesions.distances import (
    LESION_HD95,
    LESION_NSD_RULES,
    LESION_SURFACES,
    compute_lesion_assds,
    compute_lesion_nsds,
)
from segeval.metrics.pair import Intermediate, Pair


def _has_lesions(pair: Pair) -> tuple[bool, bool]:
    """Return whether the prediction and the reference each have a lesion that counts as TP, FP or FN."""
    tp, fp, fn = pair.lesions.counts
    return bool(tp + fp), bool(tp + fn)


_total_metric = partial(metric, range=(0, inf), needs=[LESIONS], **ALWAYS_COMPUTED)
_fraction_metric = partial(
    metric, better="higher", range=(0, 1), needs=[LESIONS], sides=_has_lesions
)
_distance_metric = partial(metric, better="lower", range=(0, inf), unit="mm", sides=_has_lesions)
_NSD_INTERMEDIATES: list[Intermediate[Any]] = [LESIONS, LESION_SURFACES, LESION_NSD_RULES]


def _average_over_lesions(pair: Pair, values: Floats, false_positive_value: float = 0.0) -> float:
    """Average `values` over counted reference lesions, with `false_positive_value` for each FP."""
    lesions = pair.lesions
    total = float(values[lesions.is_counted].sum()) + lesions.counts.fp * false_positive_value
    return total / sum(lesions.counts)


def _average_over_matches(pair: Pair, values: Floats, default: float = 0.0) -> float:
    """Average `values` over counted, matched reference lesions, or return `default` if there are none."""
    return float(values[pair.lesions.is_found].mean()) if pair.lesions.counts.tp else default


@_total_metric(better="higher", unit="count")
def lesion_tp(pair: Pair) -> float:
    """Reference lesions with a match."""
    return pair.lesions.counts.tp


@_total_metric(
    better="lower", unit="count", worst=lambda p: p.domain.voxel_count, rewards_a_miss=True
)
def lesion_fp(pair: Pair) -> float:
    """Predicted lesions with no match."""
    return pair.lesions.counts.fp


@_total_metric(better="lower", unit="count", worst=lambda pair: pair.lesions.counts.fn)
def lesion_fn(pair: Pair) -> float:
    """Reference lesions with no match."""
    return pair.lesions.counts.fn


@_total_metric(
    better="lower", unit="count", worst=lambda p: p.domain.voxel_count, rewards_a_miss=True
)
def lesion_count_difference(pair: Pair) -> float:
    """abs(predicted lesions − reference lesions)."""
    lesions = pair.lesions
    matched_indices = lesions.prediction_index[lesions.is_counted[lesions.reference_index]]
    predicted_count = (
        len(set(matched_indices.tolist())) + lesions.counts.fp + int(lesions.is_duplicate.sum())
    )
    return abs(predicted_count - int(lesions.is_counted.sum()))


@_total_metric(
    better="lower",
    unit="ml",
    worst=lambda p: p.domain.voxel_count * p.voxel_ml,
    rewards_a_miss=True,
)
def lesion_fp_volume_ml(pair: Pair) -> float:
    """The volume of the predicted lesions with no match."""
    return pair.lesions.prediction.sizes[pair.lesions.is_false_positive].sum() * pair.voxel_ml


def _compute_missed_volume_ml(pair: Pair) -> float:
    return pair.lesions.reference.sizes[pair.lesions.is_missed].sum() * pair.voxel_ml


@_total_metric(better="lower", unit="ml", worst=_compute_missed_volume_ml)
def lesion_fn_volume_ml(pair: Pair) -> float:
    """The volume of the reference lesions with no match."""
    return _compute_missed_volume_ml(pair)


@_fraction_metric()
def lesion_precision(pair: Pair) -> float:
    """lesion_tp / (lesion_tp + lesion_fp)."""
    tp, fp, _ = pair.lesions.counts
    return tp / (tp + fp)


@_fraction_metric(spurious="empty")
def lesion_recall(pair: Pair) -> float:
    """lesion_tp / (lesion_tp + lesion_fn)."""
    tp, _, fn = pair.lesions.counts
    return tp / (tp + fn)


@_fraction_metric()
def lesion_f1(pair: Pair) -> float:
    """2·lesion_tp / (2·lesion_tp + lesion_fp + lesion_fn)."""
    tp, fp, fn = pair.lesions.counts
    return 2 * tp / (2 * tp + fp + fn)


@_fraction_metric()
def lesion_jaccard(pair: Pair) -> float:
    """lesion_tp / (lesion_tp + lesion_fp + lesion_fn), which Cellpose calls average precision."""
    return pair.lesions.counts.tp / sum(pair.lesions.counts)


@_fraction_metric()
def lesion_dice(pair: Pair) -> float:
    """Mean Dice over reference lesions and false positives, 0 if unmatched."""
    return _average_over_lesions(pair, pair.lesions.dice)


@_distance_metric(needs=[LESIONS, PERCENTILE_RULE, LESION_HD95])
def lesion_hd95(pair: Pair) -> float:
    """Mean HD95 over reference lesions and false positives, the penalty if unmatched."""
    return _average_over_lesions(pair, pair[LESION_HD95], pair.penalty_mm)


@_fraction_metric(needs=[*_NSD_INTERMEDIATES, TOLERANCE])
def lesion_nsd(pair: Pair) -> float:
    """Mean NSD over reference lesions and false positives, 0 if unmatched."""
    return _average_over_lesions(pair, compute_lesion_nsds(pair, pair.tolerance_mm))


registry.patterns.append(
    registry.MetricPattern(
        rf"lesion_nsd_({registry.NUMBER_REGEX})mm",
        ("lesion_nsd_1mm",),
        lambda match: _fraction_metric(needs=_NSD_INTERMEDIATES)(
            set_name_and_formula(
                match[0],
                "`lesion_nsd` at the tolerance in its name",
                lambda pair: _average_over_lesions(
                    pair, compute_lesion_nsds(pair, float(match[1]))
                ),
            )
        ),
    )
)


@_fraction_metric()
def matched_dice(pair: Pair) -> float:
    """The mean Dice of the matches alone."""
    return _average_over_matches(pair, pair.lesions.dice)


@_distance_metric(needs=[LESIONS, PERCENTILE_RULE, LESION_HD95])
def matched_hd95(pair: Pair) -> float:
    """The mean HD95 of the matches alone."""
    return _average_over_matches(pair, pair[LESION_HD95], pair.penalty_mm)


@_distance_metric(needs=[LESIONS, LESION_SURFACES])
def matched_assd(pair: Pair) -> float:
    """The mean ASSD of the matches alone."""
    return _average_over_matches(pair, compute_lesion_assds(pair), pair.penalty_mm)


@_fraction_metric(needs=[*_NSD_INTERMEDIATES, TOLERANCE])
def matched_nsd(pair: Pair) -> float:
    """The mean NSD of the matches alone."""
    return _average_over_matches(pair, compute_lesion_nsds(pair, pair.tolerance_mm))


@_fraction_metric()
def sq(pair: Pair) -> float:
    """Segmentation quality: the mean IoU of the matches."""
    return _average_over_matches(pair, pair.lesions.iou)


@_fraction_metric()
def rq(pair: Pair) -> float:
    """Recognition quality: the same as lesion_f1."""
    return lesion_f1(pair)


@_fraction_metric()
def pq(pair: Pair) -> float:
    """Panoptic quality: sq × rq."""
    return sq(pair) * rq(pair)
