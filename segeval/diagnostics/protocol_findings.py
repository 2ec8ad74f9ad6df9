"""Findings about protocol settings that affect the interpretation of the scores."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from segeval.aggregation.formatting import describe_preset_overrides
from segeval.aggregation.misses import find_misses
from segeval.aggregation.table import ScoreTable
from segeval.errors import format_count, format_list
from segeval.findings import Code, Finding
from segeval.metrics.intermediates import DIRECTIONS
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import find_preset_overrides
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import Status


def iter_protocol_findings(
    table: ScoreTable, resolved_protocol: ResolvedProtocol
) -> Iterator[Finding]:
    """Yield warnings on preset overrides, missing orientation, subsampling, misses and the penalty."""
    protocol = resolved_protocol.protocol
    if find_preset_overrides(protocol):
        yield Finding("warning", Code.PRESET_OVERRIDDEN, describe_preset_overrides(protocol))
    if DIRECTIONS in protocol.needs and (
        unoriented_cases := _list_unoriented_cases(table, protocol)
    ):
        message = (
            f"{format_list(unoriented_cases)} have no patient orientation, so shifts are empty."
        )
        yield Finding("warning", Code.NO_ORIENTATION, message)
    if points := protocol.surface.sample_points:
        yield Finding(
            "warning",
            Code.SUBSAMPLED,
            f"Distances are estimates from {points:,} points per surface.",
        )
    yield from _report_misses(table, protocol)
    if (penalty := protocol.empty.penalty_mm) != "diagonal":
        is_ok = table.statuses == Status.OK
        distances = [table.column(m.name)[is_ok] for m in protocol.case_metrics if m.is_distance]
        if exceeding_row_count := int(np.any(np.greater(distances, penalty), axis=0).sum()):
            message = (
                f"empty.penalty_mm is {penalty:g}, less than the distances of "
                f"{format_count(exceeding_row_count, 'row')}, "
                "so a miss scores better than they do. Raise it, or leave it out."
            )
            yield Finding("warning", Code.SMALL_PENALTY, message)


def _list_unoriented_cases(table: ScoreTable, protocol: Protocol) -> list[str]:
    """List the cases in which a direction-dependent metric is NaN although both masks are
    non-empty.
    """
    name = next(m.name for m in protocol.case_metrics if DIRECTIONS in (m.needs or ()))
    is_empty = np.isnan(table.column(name)) & (table.statuses == Status.OK)
    return [table.cases[index] for index in np.flatnonzero(is_empty.any(axis=1))]


def _report_misses(table: ScoreTable, protocol: Protocol) -> Iterator[Finding]:
    """Yield one finding for the signed means that omit rows, and one for undefined cohort metrics."""
    misses = {
        metric.name: mask
        for metric in protocol.definitions.values()
        if (metric.is_signed or metric.is_cohort)
        and (mask := find_misses(table, protocol, metric)).any()
    }
    if signed := [name for name in misses if protocol.definitions[name].is_signed]:
        counts = np.any([misses[name] for name in signed], axis=0).sum(axis=0).tolist()
        rows = [
            f"{format_count(n, 'row')} of structure {s}"
            for s, n in zip(table.structures, counts, strict=True)
            if n
        ]
        message = (
            f"The signed means ({format_list(signed)}) omit {format_list(rows)}, where only one side has the "
            "structure or the case is unscored. Such a miss fails a gate and loses a rank on them."
        )
        yield Finding("warning", Code.SIGNED_PENALTY, message)
    if cohort := [name for name in misses if name not in signed]:
        cases = [table.cases[index] for index in np.flatnonzero(misses[cohort[0]].any(axis=1))]
        message = (
            f"These cohort metrics are null, and rank last, until {format_list(cases)} can be scored: "
            f"{format_list(cohort)}. Save an empty mask for a case in which the model finds nothing."
        )
        yield Finding("warning", Code.UNDEFINED_METRIC, message)
