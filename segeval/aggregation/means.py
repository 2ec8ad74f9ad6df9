"""Aggregation of score rows into means, for the cohort, a subgroup or a threshold."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from segeval.aggregation.cohort_metrics import estimate_cohort_metric, get_cohort_error, get_samples
from segeval.aggregation.misses import (
    compute_macro,
    count_macro_misses,
    count_signed_misses,
    find_misses,
    find_unscored_rows,
)
from segeval.aggregation.summary import (
    DistanceStatistics,
    Estimate,
    Interval,
    Means,
    OptionalFloat,
    SignedStatistics,
    Statistics,
    StructureSummary,
    VariantMeans,
)
from segeval.aggregation.table import ScoreTable
from segeval.kernels import Bools, Floats
from segeval.metrics.intermediates import Counts
from segeval.metrics.metric import CaseMetric, CohortMetric, Metric
from segeval.metrics.pair import CountColumns
from segeval.protocol.model import AggregateRules, Protocol
from segeval.scoring.rows import FAILURE_STATUSES, VOLUME_COLUMNS, Status
from segeval.stats.claims import estimate_mean_difference
from segeval.stats.descriptive import (
    compute_mean,
    compute_mean_intervals,
    describe_columns,
    to_json_number,
)

_STATISTICS = ("n", "mean", "std", "median", "q1", "q3", "min", "max", "ci95")
_DISTANCE_STATISTICS = (*_STATISTICS, "trimmed_mean", "n_trimmed")


def summarise_table(
    table: ScoreTable, protocol: Protocol, excluded_from_macro: Collection[str]
) -> Means:
    """Return the statistics of each structure of `table`, and the macro and micro averages.

    `excluded_from_macro` names the structures that the macro average omits.
    """
    by_metric = compute_metric_statistics(table, protocol)
    estimates = _estimate_cohort_metrics(table, protocol)
    status_names = [status.display_name for status in Status]
    status_counts = np.array(
        [(table.statuses == status).sum(axis=0) for status in Status]
    ).T.tolist()
    counts, in_macro = _pool_counts(table), _find_macro_structures(table, excluded_from_macro)
    is_unscored = np.asarray(find_unscored_rows(table).any(axis=0))
    # A label that no reference has adds its false positives to `micro`, but no true negatives.
    micro_counts = counts.copy()
    micro_counts[~in_macro, Counts._fields.index("tn")] = 0
    *pooled, micro = _compute_pooled_metrics(
        np.vstack([counts, micro_counts.sum(axis=0)]),
        protocol,
        np.append(is_unscored, is_unscored.any()),
    )
    structure_count, macro_flags = len(table.structures), in_macro.tolist()
    summaries = map(
        StructureSummary,
        [dict(zip(status_names, row, strict=True)) for row in status_counts],
        _transpose_to_dicts(by_metric, structure_count),
        pooled,
        map(protocol.get_tolerance_mm, table.structures),
        macro_flags,
        [row or None for row in _transpose_to_dicts(estimates, structure_count)],
    )
    structures = dict(zip(table.structures, summaries, strict=True))
    macro_structures = list(compress(structures.values(), macro_flags))
    macro_indices = np.flatnonzero(in_macro).tolist()

    def compute_metric_macro(name: str) -> OptionalFloat:
        if name in estimates:
            entries = compress(estimates[name], macro_flags)
            return compute_macro(map(attrgetter("value", "n_missed"), entries))
        statistics = list(compress(by_metric[name], macro_flags))
        if protocol.definitions[name].is_signed:
            return compute_macro(map(attrgetter("mean", "n_missed"), statistics))
        return compute_mean([entry.mean for entry in statistics])

    macro = {name: compute_metric_macro(name) for name in protocol.metrics}
    for metric in protocol.cohort_metrics:
        # Omitting a structure on which a plug-in raised could improve the average.
        if isinstance(metric, CohortMetric) and any(
            get_cohort_error(metric, get_samples(table, metric.collect.name, index))
            for index in macro_indices
            if estimates[metric.name][index].value is None
        ):
            macro[metric.name] = None
    case_counts = count_macro_cases(table, protocol, in_macro)
    case_counts |= {
        m: max((structure.get_estimate(m).n for structure in macro_structures), default=0)
        for m in estimates
    }
    return Means(
        structures=structures,
        macro=macro,
        macro_n=case_counts,
        macro_n_missed=count_macro_misses(table, protocol, in_macro),
        micro=micro,
    )


def compute_macro_intervals(
    table: ScoreTable, protocol: Protocol, means: Means
) -> dict[str, Interval]:
    """Return, by metric, the 95% interval of the macro average in `means`, the summary of `table`.

    The average of one structure has that structure's interval. That of several has none under five
    patients, or for a cohort metric.
    """
    structures, intervals = list(means.structures.values()), dict[str, Interval]()
    for name, metric in protocol.definitions.items():
        columns = [i for i, s in enumerate(structures) if s.in_macro and s.get_estimate(name).n]
        if means.macro[name] is None or (metric.is_cohort and len(columns) != 1):
            intervals[name] = None, None
        elif len(columns) == 1:
            intervals[name] = structures[columns[0]].get_estimate(name).ci95
        else:
            estimate = estimate_mean_difference(table.column(name)[:, columns], table.patients)
            low, high = np.clip(estimate.compute_interval(), *table.get_metric_range(metric))
            intervals[name] = to_json_number(low), to_json_number(high)
    return intervals


def _find_macro_structures(table: ScoreTable, excluded_from_macro: Collection[str]) -> Bools:
    """Return one flag per structure of `table`: False if it is in `excluded_from_macro`."""
    excluded = set(excluded_from_macro)
    return np.array([name not in excluded for name in table.structures], bool)


def _transpose_to_dicts(
    columns: Mapping[str, Sequence[Any]], row_count: int
) -> list[dict[str, Any]]:
    """Return `row_count` dictionaries, each with one value of every entry of `columns`."""
    rows: list[dict[str, Any]] = [{} for _ in range(row_count)]
    for name, column in columns.items():
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return rows


def count_macro_cases(
    table: ScoreTable, protocol: Protocol, in_macro: Bools, prefix: str = ""
) -> dict[str, int]:
    """Count, for each metric, the cases that have a value in its macro average.

    `in_macro` has one flag per structure. The column `prefix + metric.name` is read.
    """
    return {
        metric.name: int(
            (~np.isnan(table.column(prefix + metric.name)))[:, in_macro].any(axis=1).sum()
        )
        for metric in protocol.case_metrics
    }


def compute_variant_means(
    table: ScoreTable, protocol: Protocol, excluded_from_macro: Collection[str]
) -> VariantMeans:
    """Return only the means and counts of `table`, for one sweep threshold or rater.

    `excluded_from_macro` names the structures that the macro average omits.
    """
    statistics = {
        m.name: describe_columns(table.column(m.name), 100) for m in protocol.case_metrics
    }
    indexed_structures = list(enumerate(table.structures))
    means = {
        name: {m: to_json_number(f["mean"][i]) for m, f in statistics.items()}
        for i, name in indexed_structures
    }
    miss_counts = count_signed_misses(table, protocol)
    misses = {
        name: {m: counts[i] for m, counts in miss_counts.items()} for i, name in indexed_structures
    }
    macro_structures = [name for name in means if name not in excluded_from_macro]
    in_macro = _find_macro_structures(table, excluded_from_macro)
    return VariantMeans(
        means,
        {
            m: compute_macro((means[s][m], misses[s].get(m)) for s in macro_structures)
            for m in statistics
        },
        {
            name: {m: int(f["n"][i]) for m, f in statistics.items()}
            for i, name in indexed_structures
        },
        count_macro_cases(table, protocol, in_macro),
        misses if miss_counts else None,
        count_macro_misses(table, protocol, in_macro),
    )


def compute_metric_statistics(
    table: ScoreTable, protocol: Protocol, prefix: str = ""
) -> dict[str, list[Statistics]]:
    """Return, by case metric, the statistics of each structure of `table`.

    The column `prefix + metric.name` is read. All intervals use the same bootstrap draws.
    """
    metrics, rules, names = protocol.case_metrics, protocol.aggregate, list(table.columns)
    cells = table.values.reshape(len(table.cases), -1)  # a view; selecting columns would copy
    column_offsets = np.array([names.index(prefix + metric.name) for metric in metrics], int)
    column_indices = np.add.outer(column_offsets, len(names) * np.arange(len(table.structures)))
    statistics = describe_columns(cells, rules.trim_percentile, column_indices.ravel())
    statistics["ci95"] = compute_mean_intervals(
        cells, rules, table.patients, column_indices.ravel()
    )
    structure_count = len(table.structures)
    miss_counts = count_signed_misses(table, protocol, prefix)
    return {
        metric.name: _build_statistics(
            {
                name: values[index * structure_count : (index + 1) * structure_count]
                for name, values in statistics.items()
            },
            metric,
            table,
            miss_counts.get(metric.name),
        )
        for index, metric in enumerate(metrics)
    }


def compute_column_statistics(
    values: Floats, metric: Metric, table: ScoreTable, rules: AggregateRules
) -> list[Statistics]:
    """Return the statistics of each column of `values`, a case × column array of `metric`.

    `table` supplies the patients of those cases and the range to which intervals are clipped.
    """
    statistics = describe_columns(values, rules.trim_percentile)
    statistics["ci95"] = compute_mean_intervals(values, rules, table.patients)
    return _build_statistics(statistics, metric, table)


def _build_statistics(
    statistics: dict[str, Floats],
    metric: Metric,
    table: ScoreTable,
    miss_counts: list[int] | None = None,
) -> list[Statistics]:
    """Convert `statistics`, one array per statistic, to one `Statistics` per column.

    They are `SignedStatistics` with `miss_counts`, and `DistanceStatistics` for a distance. NaN
    becomes None. `statistics["ci95"]` is replaced by its values clipped to the range of `metric`.
    """
    statistics["ci95"] = statistics["ci95"].clip(*table.get_metric_range(metric))
    statistics_type, names = (
        (DistanceStatistics, _DISTANCE_STATISTICS)
        if metric.is_distance
        else (Statistics, _STATISTICS)
    )

    def list_values(name: str) -> Iterable[Any]:
        values = statistics[name]
        if name == "ci95":
            return zip(*map(_list_json_numbers, values.T), strict=True)
        return (
            values.astype(int).tolist()
            if name in ("n", "n_trimmed")
            else _list_json_numbers(values)
        )

    columns = list(map(list_values, names))
    if miss_counts is not None:
        return list(map(SignedStatistics, *columns, miss_counts))
    return list(map(statistics_type, *columns))


def _list_json_numbers(values: Floats) -> list[OptionalFloat]:
    """Return `values` as Python floats, with None for NaN."""
    return [None if value != value else value for value in values.tolist()]


def _estimate_cohort_metrics(table: ScoreTable, protocol: Protocol) -> dict[str, list[Estimate]]:
    """Return, by cohort metric, the estimate of each structure. One with misses has no value."""
    patients = table.patient_indices

    def estimate_structure(metric: CohortMetric, index: int, miss_count: int) -> Estimate:
        if miss_count:
            case_count = np.count_nonzero(~np.isnan(table.column("ref_volume_ml")[:, index]))
            return Estimate(None, (None, None), int(case_count), miss_count)
        samples = get_samples(table, metric.collect.name, index)
        return estimate_cohort_metric(metric, samples, patients, protocol.aggregate)

    return {
        metric.name: [
            estimate_structure(metric, index, miss_count)
            for index, miss_count in enumerate(
                find_misses(table, protocol, metric).sum(axis=0).tolist()
            )
        ]
        for metric in protocol.cohort_metrics
        if isinstance(metric, CohortMetric)
    }


def _pool_counts(table: ScoreTable) -> Floats:
    """Return structure × `(tp, fp, fn, tn)`, summed over the cases of `table`.

    Every voxel of an unscored case counts as wrong. Counts are weighted by `table.voxel_sizes`, if
    set.
    """
    voxel_weights = 1.0 if table.voxel_sizes is None else table.voxel_sizes[:, None]
    tp, fp, fn, tn = (
        np.nansum(table.column(name) * voxel_weights, axis=0) for name in Counts._fields
    )
    # A row scored on two grids has no counts. A sum of only the other rows would be biased.
    lacks_counts = np.isnan(table.column("tp")) & ~np.isnan(table.column("ref_volume_ml"))
    tp[lacks_counts.any(axis=0)] = np.nan
    unscored_negatives = np.nansum(
        table.column("tn") * voxel_weights, axis=0, where=np.isin(table.statuses, FAILURE_STATUSES)
    )
    return np.column_stack([tp, fp + unscored_negatives, fn, tn - unscored_negatives])


def _compute_pooled_metrics(
    counts: Floats, protocol: Protocol, has_unscored: Bools
) -> list[dict[str, OptionalFloat]]:
    """Compute the metrics that are a function of each row of `counts`, the summed `(tp, fp, fn, tn)`.

    In a row that `has_unscored`, volume-based and signed metrics are None: the false positives that
    penalise an unscored case would cancel false negatives.
    """
    totals, columns = CountColumns(*counts.T), {}
    for metric in protocol.case_metrics:
        if isinstance(metric, CaseMetric) and metric.from_counts:
            values = metric.compute_pooled(totals)
            values[has_unscored & bool(metric.by_volume or metric.is_signed)] = np.nan
            columns[metric.name] = _list_json_numbers(values)
    return _transpose_to_dicts(columns, len(counts))


def get_column_units(protocol: Protocol, length_unit: str) -> dict[str, str]:
    """Return each column's unit. Without a physical spacing, volumes are in thousands of voxels."""
    unit_replacements = (
        {} if length_unit == "mm" else {"mm": length_unit, "ml": f"1000 {length_unit}s"}
    )
    units: dict[str, str] = {name: metric.unit for name, metric in protocol.definitions.items()}
    units |= dict.fromkeys(VOLUME_COLUMNS, "ml") | {"length": "mm"}
    return {name: unit_replacements.get(unit, unit) for name, unit in units.items()}
