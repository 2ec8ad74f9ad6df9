"""Averaging of a case's per-rater scores into one row per structure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from segeval.metrics.metric import CaseMetric
from segeval.protocol.model import Protocol
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.rows import FAILURE_STATUSES, RAW_PREFIX, Status, build_row_columns
from segeval.scoring.scores import CaseScores, Rows


def average_over_raters(
    scores: CaseScores, reader: CaseReader, score_rater: Callable[[Reference], CaseScores]
) -> CaseScores:
    """Replace the consensus rows with the mean of the per-rater rows if `reference.raters` is "mean"."""
    if (protocol := reader.resolved_protocol.protocol).reference.raters != "mean":
        return scores
    raters = {name: score_rater(rater) for name, rater in reader.reference.raters.items()}
    rater_scores = list(raters.values())
    return replace(
        scores,
        rows=_average_rows(scores.rows, [rater.rows for rater in rater_scores], protocol),
        sweep={
            threshold: _average_rows(
                rows, [rater.sweep[threshold] for rater in rater_scores], protocol
            )
            for threshold, rows in scores.sweep.items()
        },
        raters={name: replace(rater.rows, samples={}) for name, rater in raters.items()},
    )


def _average_rows(consensus: Rows, raters: Sequence[Rows], protocol: Protocol) -> Rows:
    """Return `consensus` with the mean values and the combined statuses of `raters`."""
    index_by_name = {name: position for position, name in enumerate(consensus.structures)}
    statuses = np.full((len(raters), len(index_by_name)), Status.NOT_ANNOTATED, np.uint8)
    values = np.full((*statuses.shape, consensus.values.shape[1]), np.nan)
    for index, rows in enumerate(raters):
        source_rows = [row for row, name in enumerate(rows.structures) if name in index_by_name]
        target_rows = [index_by_name[rows.structures[row]] for row in source_rows]
        statuses[index, target_rows] = rows.statuses[source_rows]
        values[index, target_rows] = rows.values[source_rows]

    def has_any_status(*requested_statuses: Status) -> np.ndarray:
        return np.asarray(np.isin(statuses, requested_statuses).any(axis=0))

    is_in_reference = has_any_status(Status.OK, Status.MISSED)
    is_predicted = has_any_status(Status.OK, Status.SPURIOUS)
    for position, column in enumerate(build_row_columns(protocol)):
        metric = protocol.definitions.get(column.name.removeprefix(RAW_PREFIX))
        if (
            isinstance(metric, CaseMetric)
            and metric.spurious == "worst"
            and metric.name not in protocol.empty.skip_metrics
        ):
            # An empty prediction scores the best value against a rater's empty mask, since a
            # non-empty one would score the worst.
            cells = values[:, :, position]
            cells[np.isnan(cells) & (statuses == Status.ABSENT) & is_in_reference] = metric.best
    status_conditions = {
        **{failure: has_any_status(failure) for failure in FAILURE_STATUSES},
        Status.OK: is_in_reference & is_predicted,
        Status.MISSED: is_in_reference,
        Status.SPURIOUS: is_predicted,
        Status.ABSENT: has_any_status(Status.ABSENT),
    }
    with np.errstate(invalid="ignore"):
        means = np.nansum(values, axis=0) / np.count_nonzero(~np.isnan(values), axis=0)
    has_reference = np.isin(statuses, (Status.OK, Status.MISSED))
    for index, column in enumerate(build_row_columns(protocol)):
        metric = protocol.definitions.get(column.name.removeprefix(RAW_PREFIX))
        if metric and metric.is_signed:
            # A miss against any rater makes a signed mean NaN, even if other raters give a value.
            means[(np.isnan(values[:, :, index]) & has_reference).any(axis=0), index] = np.nan
    status = np.select(
        list(status_conditions.values()), list(status_conditions), Status.NOT_ANNOTATED
    )
    return replace(consensus, statuses=status.astype(np.uint8), values=means)
