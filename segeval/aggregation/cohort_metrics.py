"""Cohort metrics: their per-case samples, samples.csv, point estimates and bootstrap intervals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from math import sqrt
from typing import Any

import numpy as np

from segeval.aggregation.misses import find_misses
from segeval.aggregation.summary import Estimate
from segeval.aggregation.table import Samples, ScoreTable, group_samples
from segeval.csv_files import Sheet
from segeval.errors import MetricError
from segeval.findings import Code, Finding
from segeval.kernels import Floats, Ints
from segeval.metrics.metric import CohortMetric, Metric
from segeval.protocol.model import AggregateRules, Protocol
from segeval.stats.descriptive import (
    compute_nan_percentiles,
    iter_bootstrap_weights,
    to_json_number,
)

_NORMAL_QUANTILE = 1.959963984540054  # at 0.975
_MAX_CACHED_WEIGHTS = 1 << 22
_MAX_WEIGHTS_PER_BATCH = 1 << 20

_NO_SAMPLES = Samples(np.empty(0, np.int64), np.empty((0, 0)))


def reduce_samples(metric: CohortMetric, values: Floats, weights: Floats) -> Floats:
    """Return `metric` of sample × value `values` for each row of draw × sample `weights`.

    A draw yields NaN if the result is not finite or the metric raises `MetricError`.
    """
    if not len(values):
        return np.full(len(weights), np.nan)
    try:
        with np.errstate(all="ignore"):
            scores = np.asarray(metric.reduce(values, weights), float)
    except MetricError:
        # A plug-in may raise on only some draws, such as an AUROC on a draw with a single class.
        if len(weights) == 1:
            return np.full(1, np.nan)
        return np.concatenate([reduce_samples(metric, values, draw[None]) for draw in weights])
    return np.where(np.isfinite(scores), scores, np.nan)


def get_cohort_error(metric: CohortMetric, samples: Samples) -> MetricError | None:
    """Return the error that a plug-in `metric` raises on all of `samples`, or None."""
    if metric.source and len(samples.values):
        try:
            with np.errstate(all="ignore"):
                metric.reduce(samples.values, np.ones((1, len(samples.values))))
        except MetricError as error:
            return error
    return None


def find_cohort_failures(
    table: ScoreTable, protocol: Protocol
) -> tuple[dict[str, list[str]], list[Finding]]:
    """Return the structures on which each cohort metric raises, and an error finding for each."""
    failed_metrics: dict[str, list[str]] = {}
    findings = []
    for metric in protocol.cohort_metrics:
        if not (isinstance(metric, CohortMetric) and metric.source):
            continue
        for index in np.flatnonzero(~find_misses(table, protocol, metric).any(axis=0)).tolist():
            if error := get_cohort_error(metric, get_samples(table, metric.collect.name, index)):
                structure = table.structures[index]
                failed_metrics.setdefault(metric.name, []).append(structure)
                message = (
                    f"{structure} has no value. {str(error).rstrip('.')}. Fix the plug-in, or "
                    "return NaN where the metric is undefined."
                )
                findings.append(Finding("error", Code.METRIC_FAILED, message))
    return failed_metrics, findings


def compute_value_and_draws(
    metric: CohortMetric, samples: Samples, patients: Ints, rules: AggregateRules
) -> Floats:
    """Return `metric` on the full cohort, followed by its value in each bootstrap draw.

    Whole patients are resampled. `patients` is each case's patient index.
    """
    sample_patients, patient_count = patients[samples.cases], int(patients.max()) + 1
    is_cacheable = patient_count * rules.bootstrap_draws <= _MAX_CACHED_WEIGHTS
    batches: Iterable[Floats] = (
        _get_cached_weights(patient_count, rules)
        if is_cacheable
        else iter_bootstrap_weights(patient_count, rules)
    )
    has_one_sample_per_patient = np.array_equal(sample_patients, np.arange(patient_count))
    parts = [reduce_samples(metric, samples.values, np.ones((1, len(sample_patients))))]
    parts += [
        reduce_samples(
            metric,
            samples.values,
            weights if has_one_sample_per_patient else weights[:, sample_patients],
        )
        for batch in batches
        for weights in split_draws(batch, len(sample_patients))
    ]
    return np.concatenate(parts)


def split_draws(draws: Floats, sample_count: int) -> list[Floats]:
    """Split the rows of `draws` into batches of about `_MAX_WEIGHTS_PER_BATCH` sample weights.

    This bounds memory, since `sample_count` can include thousands of lesions per case.
    """
    return np.array_split(
        draws, min(len(draws), 1 + len(draws) * sample_count // _MAX_WEIGHTS_PER_BATCH)
    )


@lru_cache(maxsize=1)
def _get_cached_weights(patient_count: int, rules: AggregateRules) -> list[Floats]:
    return list(iter_bootstrap_weights(patient_count, rules))


def compute_bootstrap_interval(values: Floats, patient_count: int) -> Floats:
    """Return the 95% interval for the estimate `values[0]` from the bootstrap draws `values[1:]`.

    Percentiles alone are too narrow for few patients, by the ratio of Student's t to the normal.
    """
    from scipy.special import stdtrit

    if patient_count < 2 or np.isnan(values[0]) or np.isnan(values[1:]).all():
        return np.full(2, np.nan)
    expansion_factor = (
        sqrt(patient_count / (patient_count - 1))
        * stdtrit(patient_count - 1, 0.975)
        / _NORMAL_QUANTILE
    )
    low, high = compute_nan_percentiles(values[None, 1:], [2.5, 97.5])[:, 0] - values[0]
    return values[0] + expansion_factor * np.array([min(low, 0), max(high, 0)])


def estimate_cohort_metric(
    metric: CohortMetric, samples: Samples, patients: Ints, rules: AggregateRules
) -> Estimate:
    """Return the value, 95% interval and case count of `metric` on one structure's `samples`."""
    values = compute_value_and_draws(metric, samples, patients, rules)
    low, high = compute_bootstrap_interval(values, len(np.unique(patients[samples.cases]))).clip(
        *metric.range
    )
    return Estimate(
        to_json_number(values[0]),
        (to_json_number(low), to_json_number(high)),
        len(np.unique(samples.cases)),
    )


def count_informative_patients(
    metric: Metric, table: ScoreTable, structures: Collection[str], patients: Ints
) -> int:
    """Return the most patients on which cohort `metric` depends in any of `structures`.

    Patients without the structure add nothing to a sensitivity or an ICC, nor those with it to a
    specificity. An AUROC needs both classes, so the smaller one counts.
    """

    def count_patients(index: int) -> int:
        volumes = table.column("ref_volume_ml")[:, index]
        classes = volumes > 0, volumes == 0
        positive_count, negative_count = (len(np.unique(patients[flags])) for flags in classes)
        if not isinstance(metric, CohortMetric):  # the plug-in is not loaded
            return positive_count
        samples = get_samples(table, metric.collect.name, index)
        positive_value, negative_value, value = (
            reduce_samples(metric, values, np.ones((1, len(values))))[0]
            for flags in (*classes, volumes >= 0)
            for values in [samples.values[flags[samples.cases]]]
        )
        if not np.isnan(positive_value):
            return positive_count
        return negative_count if negative_value == value else min(positive_count, negative_count)

    indices = [index for index, name in enumerate(table.structures) if name in structures]
    return max(map(count_patients, indices), default=0)


def get_samples(table: ScoreTable, intermediate_name: str, structure_index: int) -> Samples:
    """Return the samples that an intermediate collected for one structure, which may be empty."""
    return (
        table.samples[intermediate_name][structure_index]
        if intermediate_name in table.samples
        else _NO_SAMPLES
    )


def build_samples_sheet(table: ScoreTable) -> Sheet:
    """Return samples.csv, with one record per sample of `table`."""

    def iter_records() -> Iterator[list[Any]]:
        for name, structure_samples in table.samples.items():
            for structure, samples in zip(table.structures, structure_samples, strict=True):
                for case, values in zip(
                    samples.cases.tolist(), samples.values.tolist(), strict=True
                ):
                    yield [table.cases[case], structure, name, values]

    return Sheet(("case", "structure", "sample", "values"), iter_records)


def read_samples(sheet: Sheet, table: ScoreTable) -> dict[str, list[Samples]]:
    """Parse the output of `build_samples_sheet` into `ScoreTable.samples` for `table`."""
    case_indices = {name: index for index, name in enumerate(table.cases)}
    structure_indices = {name: index for index, name in enumerate(table.structures)}
    rows = defaultdict(list)
    for case, structure, name, values in sheet.records():
        rows[name].append([structure_indices[structure], case_indices[case], *values])
    return {
        name: group_samples(np.array(sample_rows, float), len(structure_indices))
        for name, sample_rows in rows.items()
    }
