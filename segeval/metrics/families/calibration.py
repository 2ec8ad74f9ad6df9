"""Metrics of the probabilities themselves, before any threshold or post-processing."""

from __future__ import annotations

from functools import partial
from math import nan
from statistics import fmean

from segeval.metrics.calibration_histogram import MAX_VOXEL_LOSS
from segeval.metrics.decorators import ALWAYS_COMPUTED, metric
from segeval.metrics.intermediates import CALIBRATION, CLASSES, RELIABILITY, TOP_LABEL, VOXEL_RANKS
from segeval.metrics.pair import Pair

_calibration_metric = partial(
    metric, better="lower", range=(0, 1), rewards_a_miss=True, **ALWAYS_COMPUTED
)
_ranking_metric = partial(
    metric,
    better="higher",
    range=(0, 1),
    needs=[CALIBRATION, VOXEL_RANKS],
    sides=lambda pair: (True, pair.has_voxels[1]),
    missed="computed",
    spurious="empty",
    rewards_a_miss=True,
)


@_calibration_metric(needs=[CALIBRATION, RELIABILITY])
def ece(pair: Pair) -> float:
    """Expected calibration error of the structure's probability: the bins' gaps, weighted by size."""
    return pair[CALIBRATION].one_vs_rest.ece


@_calibration_metric(needs=[CALIBRATION, RELIABILITY])
def mce(pair: Pair) -> float:
    """Maximum calibration error: the largest gap of a bin."""
    histogram = pair[CALIBRATION].one_vs_rest
    return float((histogram.gaps / histogram.counts.sum(axis=0).clip(min=1)).max())


@_calibration_metric(needs=[CALIBRATION])
def brier(pair: Pair) -> float:
    """The mean of (p − r)² over the voxels."""
    histogram = pair[CALIBRATION].one_vs_rest
    return histogram.average_per_voxel(histogram.squared_errors.sum())


@_calibration_metric(needs=[CALIBRATION], range=(0, MAX_VOXEL_LOSS))
def nll(pair: Pair) -> float:
    """The mean of −ln p in the reference and −ln(1 − p) outside it, each at most 100."""
    histogram = pair[CALIBRATION].one_vs_rest
    return min(histogram.average_per_voxel(histogram.losses.sum()), MAX_VOXEL_LOSS)


@_ranking_metric()
def voxel_auroc(pair: Pair) -> float:
    """The area under the voxels' ROC curve."""
    return pair[VOXEL_RANKS].auroc


@_ranking_metric()
def voxel_ap(pair: Pair) -> float:
    """The voxels' average precision, with no interpolation."""
    return pair[VOXEL_RANKS].average_precision


@_calibration_metric(needs=[CALIBRATION, RELIABILITY, CLASSES])
def classwise_ece(pair: Pair) -> float:
    """Of the whole case: the mean `ece` of its classes, the background included."""
    return fmean([histogram.ece for histogram in pair[CLASSES]] or [nan])


@_calibration_metric(needs=[CALIBRATION, RELIABILITY, CLASSES, TOP_LABEL])
def top_label_ece(pair: Pair) -> float:
    """Of the whole case: the `ece` of the highest probability, against its class being right."""
    return histogram.ece if (histogram := pair[TOP_LABEL]) else nan


@_calibration_metric(needs=[CALIBRATION, CLASSES], range=(0, 2))
def multiclass_brier(pair: Pair) -> float:
    """Of the whole case: the sum of its classes' `brier`."""
    scores = [h.average_per_voxel(h.squared_errors.sum()) for h in pair[CLASSES]]
    return min(sum(scores or [nan]), 2)


@_calibration_metric(needs=[CALIBRATION, CLASSES], range=(0, MAX_VOXEL_LOSS))
def multiclass_nll(pair: Pair) -> float:
    """Of the whole case: the mean of −ln of the true class's probability."""
    losses = [histogram.average_per_voxel(histogram.losses[1]) for histogram in pair[CLASSES]]
    return min(sum(losses or [nan]), MAX_VOXEL_LOSS)
