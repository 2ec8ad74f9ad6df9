"""Which metrics, models and tests the tables, the figure and the methods of a paper show."""

from __future__ import annotations

from segeval.aggregation.formatting import select_headline_metrics
from segeval.protocol.analysis_sections import MACRO
from segeval.results.studies import Comparison, PairRow


def select_paper_metrics(study: Comparison) -> list[str]:
    """Return the metrics that `comparison.metrics` chose, or else the headline and primary ones."""
    if study.protocol.comparison.metrics and study.tested:
        return study.tested
    primary_metrics = [claim.metric for claim in study.primary if claim.metric in study.metrics]
    return list(dict.fromkeys([*select_headline_metrics(study.metrics), *primary_metrics]))


def is_macro_pair(row: PairRow) -> bool:
    """Return True if `row` tests the macro average, and not a structure named "macro"."""
    return row.structure == MACRO and row.p_holm is None


def is_significant(row: PairRow, alpha: float) -> bool:
    """Return True if `row.p_holm`, or `row.p` outside Holm's family, is at most `alpha`."""
    p = row.p if row.p_holm is None else row.p_holm
    return p is not None and p <= alpha
