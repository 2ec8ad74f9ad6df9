"""Cell-wise pairing of results on the same cases, with bootstrap draws and a permutation test.

A cell is included if any of the results has a value in it. A correct absence then takes the
metric's best value and any other missing value its worst, so that omitting a structure or a file
cannot improve a score. A signed metric has no worst value: its misses are listed separately.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import isfinite

import numpy as np

from segeval.aggregation.cohort_metrics import (
    compute_value_and_draws,
    get_samples,
    reduce_samples,
    split_draws,
)
from segeval.aggregation.misses import find_misses
from segeval.aggregation.table import Samples
from segeval.kernels import Bytes, Floats, Ints
from segeval.metrics.metric import CohortMetric
from segeval.protocol.model import AggregateRules
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES, Status

_MAX_ENUMERATED_PATIENTS = 11
_MAX_SWAP_BATCH_ELEMENTS = 1 << 19
_ROUNDING_TOLERANCE = 1e-10


@dataclass(frozen=True)
class MetricMatrix:
    """One metric of one model, as case × structure."""

    values: Floats
    fill_values: Floats  # replace NaN values in the cells where another model has a value
    misses: Floats | None = None  # of a signed metric: the fraction of runs that miss each cell

    @classmethod
    def from_results(cls, results: Results, name: str, structures: Sequence[str]) -> MetricMatrix:
        """Return case metric `name` of `results`, with one column for each of `structures`."""
        metric, statuses = results.protocol.definitions[name], get_statuses(results, structures)
        values = _reindex_columns(results, results.table.column(name), structures, np.nan)
        best = metric.best if isfinite(metric.best) else 0.0  # infinite for a count such as tp
        worst = (
            metric.worst_bound
            if isfinite(metric.worst_bound)
            else np.nanmax(np.abs(values), initial=1.0)
        )
        is_spurious_or_failed = np.isin(statuses, [Status.SPURIOUS, *FAILURE_STATUSES])
        fill_values = np.where(is_spurious_or_failed, np.nan if metric.is_signed else worst, best)
        fill_values[
            (statuses == Status.NOT_ANNOTATED) | _find_unreadable_cases(results)[:, None]
        ] = np.nan
        if not metric.is_signed:
            return cls(values, fill_values)
        is_missed = find_misses(results.table, results.protocol, metric)
        is_missed = _reindex_columns(results, is_missed, structures, False)
        fill_values[np.isin(statuses, [Status.OK, Status.MISSED])] = np.nan
        return cls(values, fill_values, is_missed.astype(float))

    def fill_misses(self) -> MetricMatrix:
        """Return a copy with 0 in each miss, so that `stack_paired` keeps the other models' values."""
        if self.misses is None:
            return self
        return replace(self, values=np.where(self.misses > 0, 0.0, self.values))

    def get_filled_column(self, column: int) -> Floats:
        """Return the values of `column`, with NaN replaced from `fill_values`."""
        values = self.values[:, column]
        return np.where(np.isnan(values), self.fill_values[:, column], values)

    @classmethod
    def average_runs(cls, runs: Sequence[MetricMatrix]) -> MetricMatrix:
        """Average the runs of one model in each cell."""
        if len(runs) == 1:
            return runs[0]
        misses = [run.misses for run in runs if run.misses is not None]
        return cls(
            _compute_stable_mean(stack_paired(runs)),
            _compute_stable_mean(np.array([run.fill_values for run in runs])),
            np.mean(misses, axis=0) if misses else None,
        )


def _compute_stable_mean(runs: Floats) -> Floats:
    """Average over axis 0, exactly for equal `runs`, so that rounding cannot break ties in a test."""
    return runs[0] + (runs - runs[0]).mean(axis=0)


def stack_paired(models: Sequence[MetricMatrix]) -> Floats:
    """Return model × case × structure values, filled from `fill_values`.

    A cell is NaN for all `models` if none has a value, or if one has no value and no fill value.
    """
    values = np.array([model.values for model in models])
    is_empty = np.isnan(values)
    filled = np.where(is_empty, [model.fill_values for model in models], values)
    filled[:, is_empty.all(axis=0) | np.isnan(filled).any(axis=0)] = np.nan
    return filled


def list_all_structures(all_results: Iterable[Results]) -> list[str]:
    """Return the union of the structure names of `all_results`, in order of first appearance."""
    return list(dict.fromkeys(name for results in all_results for name in results.table.structures))


def get_macro_flags(all_results: Iterable[Results], structures: Sequence[str]) -> list[bool]:
    """Return, for each of `structures`, whether any of `all_results` has it in the macro average."""
    macro_names = {
        n
        for results in all_results
        for n, summary in results.statistics.structures.items()
        if summary.in_macro
    }
    return [name in macro_names for name in structures]


def list_macro_columns(all_results: Iterable[Results], structures: Sequence[str]) -> list[int]:
    """Return the indices in `structures` at which `get_macro_flags` is True."""
    return np.flatnonzero(get_macro_flags(all_results, structures)).tolist()


def get_statuses(results: Results, structures: Sequence[str]) -> Bytes:
    """Return case × structure statuses. A structure not in `results` is ABSENT, or ERROR if unscored."""
    is_unscored = np.isin(results.table.cases, results.statistics.unscored)[:, None]
    return _reindex_columns(
        results,
        results.table.statuses,
        structures,
        np.where(is_unscored, Status.ERROR, Status.ABSENT),
    )


def _find_unreadable_cases(results: Results) -> np.ndarray:
    """Return a boolean mask of the cases whose reference could not be read."""
    is_empty = np.isnan(results.table.column("ref_volume_ml"))
    return np.asarray(is_empty.all(axis=1) & is_empty.any(axis=1))  # there may be no structure


def _reindex_columns(
    results: Results, array: np.ndarray, structures: Sequence[str], fill_value: float | np.ndarray
) -> np.ndarray:
    """Reindex the columns of `array` from the structures of `results` to `structures`."""
    column_indices = {name: index for index, name in enumerate(structures)}
    reindexed = np.empty((len(array), len(structures)), array.dtype)
    reindexed[:] = fill_value
    reindexed[:, [column_indices[name] for name in results.table.structures]] = array
    return reindexed


def _get_metric_samples(results: Results, metric: CohortMetric, structure: str) -> Samples:
    return get_samples(
        results.table, metric.collect.name, results.table.structures.index(structure)
    )


def _is_invalid(results: Results, name: str, structure: str) -> bool:
    """Return True if an unscored case or an error leaves cohort metric `name` null in `structure`."""
    has_failed = structure in (results.statistics.failed_metrics or {}).get(name, ())
    return has_failed or bool(results.statistics.structures[structure].get_estimate(name).n_missed)


def find_invalid_estimates(results: Results, name: str, structures: Sequence[str]) -> list[bool]:
    """Return, for each of `structures`, whether an unscored case or error nullifies metric `name`."""
    summaries = results.statistics.structures
    return [
        structure in summaries and _is_invalid(results, name, structure) for structure in structures
    ]


def compute_metric_draws(
    results: Results, name: str, structures: Sequence[str], patients: Ints, rules: AggregateRules
) -> Floats:
    """Return (1 + draws) × structure: metric `name` on the data, then on each patient resample.

    If the metric's plug-in is not loaded, row 0 holds the stored value and the draws are NaN.
    """
    metric = results.protocol.definitions[name]
    values = np.full((1 + rules.bootstrap_draws, len(structures)), np.nan)
    for index, structure in enumerate(structures):
        summary = results.statistics.structures.get(structure)
        if summary and not _is_invalid(results, name, structure):
            if isinstance(metric, CohortMetric):
                values[:, index] = compute_value_and_draws(
                    metric, _get_metric_samples(results, metric, structure), patients, rules
                )
            elif (value := summary.get_estimate(name).value) is not None:
                values[0, index] = value
    return values


def compute_permutation_p(
    a: Sequence[Results],
    b: Sequence[Results],
    name: str,
    structure: str,
    patients: Ints,
    rules: AggregateRules,
) -> float | None:
    """Return the two-sided p-value for runs `a` and `b` from swapping the models within patients.

    Returns None if the plug-in of metric `name` is not loaded or the difference is undefined.
    """
    metric = a[0].protocol.definitions[name]
    if not isinstance(metric, CohortMetric):
        return None
    pairs = [
        [_get_metric_samples(run, metric, structure) for run in runs] for runs in product(a, b)
    ]
    differences = np.concatenate(
        [
            np.mean(
                [
                    _compute_swapped_differences(metric, first, second, patients, swaps)
                    for first, second in pairs
                ],
                axis=0,
            )
            for batch in _generate_swaps(int(patients.max()) + 1, rules)
            for swaps in split_draws(batch, 2 * len(pairs[0][0].cases))
        ]
    )
    magnitudes = np.abs(differences)
    return (
        None
        if np.isnan(magnitudes[0])
        else float(np.mean(~(magnitudes < magnitudes[0] * (1 - _ROUNDING_TOLERANCE))))
    )


def _generate_swaps(patient_count: int, rules: AggregateRules) -> Iterator[Floats]:
    """Yield draw × patient batches, with 1 where the models are swapped. The first row is all 0."""
    if patient_count <= _MAX_ENUMERATED_PATIENTS:
        yield np.array(list(product((0.0, 1.0), repeat=patient_count)))
        return
    yield np.zeros((1, patient_count))
    generator = np.random.default_rng(rules.seed)
    batch_size = max(1, _MAX_SWAP_BATCH_ELEMENTS // patient_count)
    for start in range(0, rules.bootstrap_draws, batch_size):
        row_count = min(batch_size, rules.bootstrap_draws - start)
        yield generator.integers(2, size=(row_count, patient_count)).astype(float)


def _compute_swapped_differences(
    metric: CohortMetric, first: Samples, second: Samples, patients: Ints, swaps: Floats
) -> Floats:
    """Return `metric` of `second` minus that of `first`, for each row of `swaps`."""
    values = np.vstack(
        [samples.values for samples in (first, second) if len(samples.values)] or [first.values]
    )
    second_weights = np.hstack(
        [swaps[:, patients[first.cases]], 1 - swaps[:, patients[second.cases]]]
    )
    return reduce_samples(metric, values, second_weights) - reduce_samples(
        metric, values, 1 - second_weights
    )
