"""Robust statistics over the cases of a cohort, which are the first axis of each array."""

from __future__ import annotations

import numpy as np

from segeval.kernels import Floats
from segeval.stats.descriptive import compute_nan_percentiles

_MAD_TO_SD = 1.4826  # for a normal distribution


def compute_median(values: Floats) -> Floats:
    """Return the median along the first axis without NaN; NaN where there is no value."""
    rows = values.reshape(len(values), -1).T
    return compute_nan_percentiles(rows, [50])[0].reshape(values.shape[1:])


def estimate_distribution(
    values: Floats, floor: Floats | float, min_count: int
) -> tuple[Floats, Floats]:
    """Return the median, and the standard deviation from the MAD but at least `floor`.

    Both are NaN where fewer than `min_count` cases have a value.
    """
    has_enough = np.count_nonzero(~np.isnan(values), axis=0) >= min_count
    median = np.where(has_enough, compute_median(values), np.nan)
    return median, np.maximum(_MAD_TO_SD * compute_median(np.abs(values - median)), floor)


def sample_cases(values: Floats, max_count: int) -> Floats:
    """Return at most `max_count` evenly spaced cases, to bound the cost of comparing all with all."""
    return values[:: -(-len(values) // max_count)]
