"""Cohort-level agreement between predicted and reference volumes.

Each metric takes `weights` of shape (resample, case) and returns a value per bootstrap resample.
"""

from __future__ import annotations

from functools import partial
from math import inf

import numpy as np

from segeval.kernels import Floats
from segeval.metrics.decorators import cohort_metric
from segeval.metrics.intermediates import AGREEMENT_LIMIT
from segeval.metrics.pair import Intermediate, Pair, map_over_pairs

_RELATIVE_TOLERANCE = 1e-12


def _collect_volumes(pair: Pair) -> Floats:
    """Return one row of `(predicted volume, reference volume)` in ml."""
    return np.array([[pair.predicted_ml, pair.reference.count * pair.voxel_ml]])


VOLUMES = Intermediate("volumes", map_over_pairs(_collect_volumes), ())
_volume_metric = partial(cohort_metric, collect=VOLUMES, needs=[], weighted=True, by_volume=True)
_signed_volume_metric = partial(_volume_metric, better="nearer zero", range=(-inf, inf), unit="ml")


def _compute_moments(values: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the size, mean and sample variance of `values` under each row of `weights`."""
    centred = values - values.mean()  # avoids cancellation in the variance
    sample_count, centred_sum, centred_square_sum = (
        weights @ np.column_stack([np.ones(len(values)), centred, centred**2])
    ).T
    squared_deviations = centred_square_sum - centred_sum**2 / sample_count
    variance = np.where(
        squared_deviations > _RELATIVE_TOLERANCE * centred_square_sum, squared_deviations, 0
    ) / (sample_count - 1)
    mean = values.mean() + centred_sum / sample_count
    # A resample of only zeros must have a mean of exactly 0, so that its ICC is undefined.
    is_nonzero = abs(mean) > _RELATIVE_TOLERANCE * abs(values.mean())
    return sample_count, np.where(is_nonzero, mean, 0), variance


@_volume_metric(better="higher", range=(-inf, 1))
def volume_icc(prediction: Floats, reference: Floats, weights: Floats) -> Floats:
    """ICC(2,1): two-way random effects, absolute agreement, single measures (Shrout and Fleiss)."""
    case_count, bias, variance = _compute_moments(prediction - reference, weights)
    case_mean_square = _compute_moments(prediction + reference, weights)[2] / 2
    rater_mean_square, error_mean_square = case_count * bias**2 / 2, variance / 2
    return (case_mean_square - error_mean_square) / (
        case_mean_square
        + error_mean_square
        + 2 * (rater_mean_square - error_mean_square) / case_count
    )


@_signed_volume_metric()
def volume_bias_ml(prediction: Floats, reference: Floats, weights: Floats) -> Floats:
    """The mean of predicted volume − reference volume."""
    return weights @ (prediction - reference) / weights.sum(axis=1)


@_signed_volume_metric()
def volume_loa_low_ml(prediction: Floats, reference: Floats, weights: Floats) -> Floats:
    """The lower limit of agreement: the bias − 1.96 standard deviations of the differences."""
    _, bias, variance = _compute_moments(prediction - reference, weights)
    return bias - AGREEMENT_LIMIT * np.sqrt(variance)


@_signed_volume_metric()
def volume_loa_high_ml(prediction: Floats, reference: Floats, weights: Floats) -> Floats:
    """The upper limit of agreement: the bias + 1.96 standard deviations of the differences."""
    _, bias, variance = _compute_moments(prediction - reference, weights)
    return bias + AGREEMENT_LIMIT * np.sqrt(variance)


@_volume_metric(better="lower", range=(0, inf))
def volume_cv(prediction: Floats, reference: Floats, weights: Floats) -> Floats:
    """The within-case coefficient of variation: √(mean(difference²) / 2) over the mean volume."""
    case_count = weights.sum(axis=1)
    within_case_sd = np.sqrt(weights @ (prediction - reference) ** 2 / case_count / 2)
    return within_case_sd / (weights @ (prediction + reference) / case_count / 2)
