"""The last scoring step: rows for the labels that a case lacks and other cases have.

If the protocol declares no structures, the cohort's labels are known only after every case is read.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from segeval.errors import MetricError
from segeval.findings import Code, Finding
from segeval.protocol.model import Protocol
from segeval.scoring.rows import Status
from segeval.scoring.scorer import score_absent_structures
from segeval.scoring.scores import CaseScores, Rows

_RowsByCase: TypeAlias = dict[str, list[Rows]]


class CohortRows(NamedTuple):
    """The rows of every case, as blocks that together cover all structures of the cohort."""

    main: _RowsByCase
    sweep: dict[float, _RowsByCase]  # by threshold, ascending
    raters: dict[str, _RowsByCase]  # by rater, sorted; no blocks if the rater lacks the case


def complete_cohort_rows(
    scores: dict[str, CaseScores], row_names: Iterable[str], protocol: Protocol
) -> CohortRows:
    """Return the rows in `scores`, plus a row of two empty masks for each absent structure.

    `row_names` are the cohort's structures, named as in `Rows.structures`. If a plug-in metric
    raises on an added row, that case's entry in `scores` is replaced by one with `Status.ERROR`.
    """
    required_names = set(row_names)

    def complete_case(name: str, rows: Rows | None) -> list[Rows]:
        if rows is None:
            return []
        if not (absent_names := sorted(required_names.difference(rows.structures))):
            return [rows]
        try:
            return [
                rows,
                score_absent_structures(scores[name], absent_names, protocol, name or None),
            ]
        except MetricError as error:
            findings = [*scores[name].findings, Finding("error", Code.METRIC_FAILED, str(error))]
            scores[name] = replace(scores[name], failure=Status.ERROR, findings=findings)
            return [
                rows,
                score_absent_structures(scores[name], absent_names, protocol, name or None),
            ]

    raters = sorted({rater for case in scores.values() for rater in case.raters})
    return CohortRows(
        main={name: complete_case(name, case.rows) for name, case in scores.items()},
        sweep={
            # A case without a usable prediction has no sweep: its worst values apply throughout.
            threshold: {
                name: complete_case(name, case.sweep.get(threshold, case.rows))
                for name, case in scores.items()
            }
            for threshold in sorted(set(protocol.prediction.sweep))
        },
        raters={
            rater: {
                name: complete_case(name, case.raters.get(rater)) for name, case in scores.items()
            }
            for rater in raters
        },
    )
