"""The text that `segeval audit` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from segeval.auditing.outcome import Audit
from segeval.errors import format_count, format_list

_MAX_ROWS = 10


def iter_audit_lines(audit: Audit) -> Iterator[str]:
    """Yield the count of rows, the first rows, the skipped signals, and how well the order works."""
    size = f"{format_count(audit.case_count, 'case')} of {format_count(audit.structure_count, 'structure')}"
    reviewed = f", without {audit.reviewed_count:,} reviewed" * bool(audit.reviewed_count)
    purpose = "to review" if audit.has_references else "by disagreement"
    yield f"{size}: {format_count(len(audit.rows), 'row')} {purpose}{reviewed}."
    for rank, row in enumerate(audit.rows[:_MAX_ROWS], start=1):
        structure = "label " * row.structure.isdecimal() + row.structure
        yield f"{rank:>3}. {', '.join(filter(None, (row.case, structure)))}: {row.reason}"
    signals_by_cause = defaultdict[str, list[str]](list)
    for signal, cause in audit.skipped.items():
        signals_by_cause[cause].append(signal)
    for cause, signals in signals_by_cause.items():
        yield f"Skipped {format_list(signals)}: {cause}."
    if curve := audit.summarise_curve():
        yield (
            "Checking the tenth of the predictions with the most disagreement raises the mean Dice of "
            f"the rest from {1 - curve['risk']:.3f} to {1 - curve['risk_after_a_tenth']:.3f}; the best "
            f"possible order gives {1 - curve['best_risk_after_a_tenth']:.3f}."
        )
