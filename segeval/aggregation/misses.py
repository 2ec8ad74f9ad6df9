"""Misses: rows for which a metric has no penalty value, and which are counted separately.

A penalty has no direction, so it would bias a signed mean or cancel it. In most cohort metrics, one
unscored case could outweigh all the others.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.kernels import Bools
from segeval.metrics.intermediates import DIRECTIONS
from segeval.metrics.metric import CohortMetric, Metric
from segeval.protocol.model import Protocol
from segeval.scoring.rows import FAILURE_STATUSES, Status
from segeval.stats.descriptive import compute_mean


def find_unscored_rows(table: ScoreTable) -> Bools:
    """Return case × structure: True where the reference is usable and the prediction is not."""
    return np.isin(table.statuses, FAILURE_STATUSES) & ~np.isnan(table.column("ref_volume_ml"))


def find_misses(table: ScoreTable, protocol: Protocol, metric: Metric, prefix: str = "") -> Bools:
    """Return case × structure: True where `metric` has no value because of the prediction.

    For a signed metric, these are the missed, spurious and unscored rows whose cell in the column
    `prefix + metric.name` is empty. For a cohort metric, they are the unscored rows that leave it
    undefined. Any other metric scores such rows, and has no misses.
    """
    if metric.is_cohort and not (isinstance(metric, CohortMetric) and metric.missing == "computed"):
        return find_unscored_rows(table)
    if not metric.is_signed:
        return np.zeros(table.statuses.shape, bool)
    volumes = table.column("ref_volume_ml")
    requires_reference = metric.requires_reference or metric.name in protocol.empty.skip_metrics
    expects_value = (volumes > 0 if requires_reference else volumes >= 0) & (
        table.statuses != Status.ABSENT
    )
    if DIRECTIONS in (metric.needs or ()):  # an `ok` row is empty only for lack of an orientation
        expects_value &= table.statuses != Status.OK
    return expects_value & np.isnan(table.column(prefix + metric.name))


def count_signed_misses(
    table: ScoreTable, protocol: Protocol, prefix: str = ""
) -> dict[str, list[int]]:
    """Return the number of misses in each structure, for each signed metric of `protocol`."""
    return {
        metric.name: find_misses(table, protocol, metric, prefix).sum(axis=0).tolist()
        for metric in protocol.case_metrics
        if metric.is_signed
    }


def count_macro_misses(
    table: ScoreTable, protocol: Protocol, in_macro: Bools, prefix: str = ""
) -> dict[str, int] | None:
    """Total each signed metric's misses over the structures `in_macro`; None without such metrics."""
    counts = count_signed_misses(table, protocol, prefix)
    return {name: int(np.dot(values, in_macro)) for name, values in counts.items()} or None


def compute_macro(entries: Iterable[tuple[float | None, int | None]]) -> float | None:
    """Average the structures' `(value, miss_count)` entries.

    Return None if misses left a structure without a value, since omitting it could improve the mean.
    """
    entries = list(entries)
    if any(value is None and miss_count for value, miss_count in entries):
        return None
    return compute_mean([value for value, _ in entries])
