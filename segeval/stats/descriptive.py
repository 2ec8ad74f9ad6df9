"""Descriptive statistics and bootstrap intervals of the columns of a case × column array.

NaN marks a case that is excluded from a column. `patients` is each case's patient index, or None if
every case is a separate patient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import isnan
from statistics import fmean

import numpy as np

from segeval.kernels import Floats, Ints
from segeval.protocol.model import AggregateRules

_CELLS_PER_BATCH = 1 << 20
_WEIGHTS_PER_BATCH = 1 << 19
_MAX_CACHED_WEIGHTS = 1 << 26  # of one byte each
# Lower bound on a draw's standard error, as a fraction of the cohort's. A draw with no variance
# would otherwise have an infinite t statistic.
_MIN_STANDARD_ERROR_RATIO = 0.15
_ROUNDING_TOLERANCE = 1e-14


def to_json_number(value: float) -> float | None:
    """Return `value` as a Python float, or None if it is NaN."""
    return None if isnan(value) else float(value)


def compute_mean(values: list[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def compute_nan_mean(values: Floats, axis: int) -> Floats:
    """Return `np.nanmean(values, axis)` without its warning for all-NaN slices."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.count_nonzero(~np.isnan(values), axis)


def describe_columns(
    values: Floats, trim_percentile: float, column_indices: Ints | None = None
) -> dict[str, Floats]:
    """Return one array per statistic, with a value for each column of case × column `values`.

    The keys are n, mean, std, median, q1, q3, min, max, trimmed_mean and n_trimmed; an undefined
    value is NaN. `trimmed_mean` omits the `n_trimmed` values above `trim_percentile` (0 to 100).
    `column_indices` selects columns (default: all).
    """
    column_indices = np.arange(values.shape[1]) if column_indices is None else column_indices
    names = ("mean", "std", "median", "q1", "q3", "min", "max", "trimmed_mean", "n_trimmed")
    result = {name: np.full(len(column_indices), np.nan) for name in names}
    sizes = np.count_nonzero(~np.isnan(values), axis=0)[column_indices]
    result["n_trimmed"][:] = 0
    for size, columns in _batch_columns_by_size(
        sizes, max(1, _CELLS_PER_BATCH // max(len(values), 1))
    ):
        sample = np.ascontiguousarray(np.sort(values[:, column_indices[columns]].T)[:, :size])
        *quantiles, trim_threshold = _interpolate_percentiles(
            sample, size - 1, [50, 25, 75, 0, 100, trim_percentile]
        )
        is_included = sample <= trim_threshold[:, None]
        statistics = (
            sample.mean(axis=1),
            # Force std to 0 for equal values, whose rounded mean may differ from them.
            sample.std(axis=1, ddof=1) * (sample[:, 0] != sample[:, -1]) if size > 1 else np.nan,
            *quantiles,
            sample.mean(axis=1, where=is_included),
            size - is_included.sum(axis=1),
        )
        for name, statistic in zip(names, statistics, strict=True):
            result[name][columns] = statistic
    return {"n": sizes.astype(float), **result}


def _batch_columns_by_size(sizes: Ints, batch_size: int) -> Iterator[tuple[int, Ints]]:
    """Yield `(size, column indices)` for batches of columns with the same nonzero value count."""
    for size in set(sizes.tolist()) - {0}:
        columns = np.flatnonzero(sizes == size)
        for first in range(0, len(columns), batch_size):
            yield size, columns[first : first + batch_size]


def iter_bootstrap_weights(patient_count: int, rules: AggregateRules) -> Iterator[Floats]:
    """Yield batches of draw × patient weights: the multiplicity of each patient in each draw.

    Draws depend only on the seed and `patient_count`, so all columns and models share them.
    """
    return (weights.astype(float) for weights in _iter_multiplicities(patient_count, rules))


def _iter_multiplicities(patient_count: int, rules: AggregateRules) -> Iterator[Ints]:
    """Yield the batches of `iter_bootstrap_weights` as integers."""
    generator = np.random.default_rng(rules.seed)
    batch_size = max(1, _WEIGHTS_PER_BATCH // patient_count)
    for first in range(0, rules.bootstrap_draws, batch_size):
        rows = min(batch_size, rules.bootstrap_draws - first)
        indices = generator.integers(patient_count, size=(rows, patient_count))
        indices += patient_count * np.arange(rows)[:, None]
        yield np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)


def sum_by_patient(values: Floats, patients: Ints | None) -> tuple[Floats, Floats]:
    """Return patient × column arrays of the sums and the counts of non-NaN `values`."""
    is_defined = ~np.isnan(values)
    if patients is None:
        return np.where(is_defined, values, 0), is_defined * 1.0
    sums, counts = np.zeros((2, patients.max() + 1, values.shape[1]))
    np.add.at(sums, patients, np.where(is_defined, values, 0))
    np.add.at(counts, patients, is_defined)
    return sums, counts


def _compute_draw_totals(terms: list[Floats], weight_batches: Iterable[np.ndarray]) -> list[Floats]:
    """Return the column × draw weighted sums of each patient × column array in `terms`."""
    joined = np.hstack(terms).T
    totals = np.hstack([joined @ weights.astype(float, copy=False).T for weights in weight_batches])
    return np.split(totals, len(terms))


def bootstrap_means(values: Floats, rules: AggregateRules, patients: Ints | None) -> Floats:
    """Return the draw × column means of `values`; NaN if a draw has none of a column's cases."""
    terms = list(sum_by_patient(values, patients))
    sums, counts = _compute_draw_totals(terms, iter_bootstrap_weights(len(terms[0]), rules))
    with np.errstate(invalid="ignore"):
        return (sums / counts).T


def compute_mean_intervals(
    values: Floats,
    rules: AggregateRules,
    patients: Ints | None = None,
    column_indices: Ints | None = None,
) -> Floats:
    """Return column × (low, high): the studentised bootstrap's 95% interval of each mean.

    `values` is case × column, and `column_indices` selects columns (default: all). Whole patients
    are resampled; with a single one, the bounds are NaN. The caller clips the bounds to the
    metric's range.
    """
    column_indices = np.arange(values.shape[1]) if column_indices is None else column_indices
    intervals = np.full((len(column_indices), 2), np.nan)
    batch_size = max(1, _CELLS_PER_BATCH // max(rules.bootstrap_draws, len(values)))

    @cache  # drawing takes as long as applying the weights to a batch of columns
    def list_weight_batches(patient_count: int) -> list[np.ndarray]:
        batches = _iter_multiplicities(patient_count, rules)
        return [weights.astype(np.min_scalar_type(weights.max())) for weights in batches]

    def get_weight_batches(patient_count: int) -> Iterable[np.ndarray]:
        is_reused = len(column_indices) > batch_size
        if is_reused and patient_count * rules.bootstrap_draws <= _MAX_CACHED_WEIGHTS:
            return list_weight_batches(patient_count)
        return _iter_multiplicities(patient_count, rules)

    for first in range(0, len(column_indices) if len(values) > 1 else 0, batch_size):
        columns = values[:, column_indices[first : first + batch_size]]
        intervals[first : first + batch_size] = _compute_studentised_intervals(
            columns, get_weight_batches, patients
        )
    return intervals


def _compute_studentised_intervals(
    values: Floats, get_weight_batches: Callable[[int], Iterable[np.ndarray]], patients: Ints | None
) -> Floats:
    """Compute `compute_mean_intervals` for one batch of columns.

    `get_weight_batches` takes the number of patients.
    """
    mean = compute_nan_mean(values, 0)
    sums, counts = sum_by_patient(values - mean, patients)
    bounds = np.where(np.count_nonzero(counts, axis=0) > 1, [mean, mean], np.nan).T
    standard_error = np.sqrt((sums**2).sum(axis=0)) / counts.sum(axis=0).clip(min=1)
    has_variance = (standard_error > _ROUNDING_TOLERANCE * np.abs(mean)) & ~np.isnan(bounds[:, 0])
    if not has_variance.any():
        return bounds
    sums = sums[:, has_variance]
    counts = counts[:, has_variance]
    standard_error = standard_error[has_variance, None]
    weight_batches = get_weight_batches(len(sums))
    size: Floats | int
    with np.errstate(invalid="ignore", divide="ignore"):
        if (counts == 1).all():  # one case per patient: two of the five totals suffice
            total, squares = _compute_draw_totals([sums, sums**2], weight_batches)
            size = len(sums)
            squares -= total**2 / size
        else:
            total, squares, size, cross_products, sizes = _compute_draw_totals(
                [sums, sums**2, counts, sums * counts, counts**2], weight_batches
            )
            squares += total / size * (total / size * sizes - 2 * cross_products)
        t = total / np.sqrt(
            np.maximum(squares, (_MIN_STANDARD_ERROR_RATIO * standard_error * size) ** 2)
        )
    high, low = compute_nan_percentiles(t, [97.5, 2.5])
    margins = np.column_stack([high.clip(min=0), -low.clip(max=0)]) * standard_error
    if (is_uneven := ((counts > 0) & (counts < counts.max(axis=0))).any(axis=0)).any():
        min_margins = _compute_jackknife_margin(sums[:, is_uneven], counts[:, is_uneven])
        margins[is_uneven] = np.maximum(margins[is_uneven], min_margins[:, None])
    bounds[has_variance] += margins * [-1, 1]
    return bounds


def _compute_jackknife_margin(residuals: Floats, counts: Floats) -> Floats:
    """Return each column's half-width of the leave-one-patient-out 95% t interval.

    `residuals` (summed deviations from the mean) and `counts` (cases) are patient × column. A
    patient with many cases dominates the mean, so the bootstrap underestimates that patient's
    residual.
    """
    from scipy.special import stdtrit

    patient_counts = np.count_nonzero(counts, axis=0)
    mean_shifts = residuals / (counts.sum(axis=0) - counts)
    # The second bound is Kish's effective sample size, which falls as one patient dominates.
    degrees_of_freedom = np.minimum(
        patient_counts - 1, counts.sum(axis=0) ** 2 / (counts**2).sum(axis=0)
    )
    return stdtrit(degrees_of_freedom, 0.975) * np.sqrt(
        (mean_shifts**2).sum(axis=0) * (1 - 1 / patient_counts)
    )


def compute_nan_percentiles(draws: Floats, percents: list[float]) -> Floats:
    """Return the percent × row percentiles of the rows of `draws`, ignoring NaN.

    This vectorises `np.nanpercentile`, which processes one row at a time.
    """
    ordered = np.sort(draws)
    return _interpolate_percentiles(
        ordered, np.count_nonzero(~np.isnan(ordered), axis=1) - 1, percents
    )


def _interpolate_percentiles(
    sorted_rows: Floats, last_index: Ints | int, percents: list[float]
) -> Floats:
    """Return the percent × row percentiles of `sorted_rows`, each valid up to `last_index`.

    The result is bit-identical to `np.percentile`, in a fifth of its time.
    """
    positions, rows = np.outer(np.divide(percents, 100), last_index), np.arange(len(sorted_rows))
    low, high = (
        sorted_rows[rows, rounding(positions).astype(int)] for rounding in (np.floor, np.ceil)
    )
    fraction = positions % 1
    return np.where(
        fraction < 0.5, low + (high - low) * fraction, high - (high - low) * (1 - fraction)
    )
