"""The result of an audit, and its directory."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from segeval.auditing.ordering import RankedPrediction, RiskCoverage
from segeval.auditing.review import ReviewRow
from segeval.csv_files import Sheet, read_csv, write_csv
from segeval.errors import SuggestedFix, UsageError
from segeval.files import translate_write_errors
from segeval.findings import EncodedFinding, Finding
from segeval.results.results import Results, load_results
from segeval.storage import output_files
from segeval.storage.json_text import format_json
from segeval.storage.locations import redact_findings
from segeval.storage.output_directory import OutputDirectory

_SCORES = f"{output_files.STATE}/scores"  # one results directory per model, for the viewer
_CHECKED_FRACTION = 0.1


class RiskSummary(TypedDict):
    """The areas under a risk-coverage curve, and the risk before and after checking a tenth."""

    rows: int
    area: float
    best_area: float
    risk: float
    risk_after_a_tenth: float
    best_risk_after_a_tenth: float


class AuditSummary(TypedDict):
    """The content of audit.json."""

    written_by: str
    complete: bool
    has_references: bool
    models: list[str]
    cases: int
    structures: int
    listed: int  # rows of review.csv
    reviewed: int  # rows that were left out
    signals: dict[str, int]  # rows, by signal
    skipped: dict[str, str]  # by signal, what it needs
    risk_coverage: RiskSummary | None
    findings: list[EncodedFinding]


@dataclass(frozen=True)
class Audit:
    """The rows to review, with how they were found."""

    rows: Sequence[ReviewRow]  # the most suspect first
    case_count: int
    structure_count: int
    scores: Mapping[str, Results]  # by model
    findings: Sequence[Finding]
    fixes: Sequence[SuggestedFix]
    has_references: bool
    skipped: Mapping[str, str] = field(default_factory=dict)  # by signal, what it needs
    predictions: Sequence[RankedPrediction] = ()  # with references and several models; in order
    curve: RiskCoverage | None = None
    reviewed_count: int = 0  # of the rows that were left out

    def summarise_curve(self) -> RiskSummary | None:
        """Return the areas under `curve`, and the risk that is left after checking a tenth."""
        if not (curve := self.curve):
            return None
        index = max(round((1 - _CHECKED_FRACTION) * len(curve.risk)), 1) - 1
        return {
            "rows": len(curve.risk),
            "area": float(curve.risk.mean()),
            "best_area": float(curve.best_risk.mean()),
            "risk": float(curve.risk[-1]),
            "risk_after_a_tenth": float(curve.risk[index]),
            "best_risk_after_a_tenth": float(curve.best_risk[index]),
        }

    def summarise(self, findings: Sequence[Finding]) -> AuditSummary:
        """Return the content of audit.json, with `findings`."""
        return {
            "written_by": "segeval",
            "complete": not any(finding.level == "error" for finding in findings),
            "has_references": self.has_references,
            "models": list(self.scores),
            "cases": self.case_count,
            "structures": self.structure_count,
            "listed": len(self.rows),
            "reviewed": self.reviewed_count,
            "signals": dict(Counter(name for row in self.rows for name in row.signals.split())),
            "skipped": dict(self.skipped),
            "risk_coverage": self.summarise_curve(),
            "findings": [finding.to_dict() for finding in findings],
        }

    def to_dict(self) -> dict[str, Any]:
        rows = _build_ranked_sheet(ReviewRow, self.rows).rows()
        return {**self.summarise(self.findings), "rows": rows}


def _build_ranked_sheet(row_type: Any, rows: Sequence[Sequence[Any]]) -> Sheet:
    return Sheet(("rank", *row_type._fields), lambda: ((n, *row) for n, row in enumerate(rows, 1)))


def save_audit(audit: Audit, directory: OutputDirectory) -> None:
    """Write the files of `audit`, replacing those of an earlier one."""
    sheets = {output_files.REVIEW: _build_ranked_sheet(ReviewRow, audit.rows)}
    if audit.predictions:
        sheets[output_files.PREDICTIONS] = _build_ranked_sheet(RankedPrediction, audit.predictions)
    if curve := audit.curve:
        sheets[output_files.RISK_COVERAGE] = Sheet.from_blocks(curve._fields, lambda: iter([curve]))
    directory.remove(name for name in output_files.AUDIT_FILES if name not in sheets)
    with translate_write_errors(scores_directory := directory.root / _SCORES):
        directory.create_state_directory()
        if scores_directory.exists():
            shutil.rmtree(scores_directory)
    findings = list(audit.findings)
    for index, results in enumerate(audit.scores.values()):
        results.save(scores_directory / str(index))
        findings = redact_findings(findings, results.locations)
    for name, sheet in sheets.items():
        directory.write(name, partial(write_csv, sheet=sheet))
    directory.write_text(output_files.AUDIT, format_json(audit.summarise(findings)))


class StoredAudit(NamedTuple):
    """What the viewer needs of an audit's directory."""

    rows: list[ReviewRow]
    scores: dict[str, Results]


def load_audit(directory: Path) -> StoredAudit:
    """Load the audit in `directory`. Raises `UsageError` if a file is missing or damaged."""
    try:
        models = json.loads((directory / output_files.AUDIT).read_bytes())["models"]
        header, *records = read_csv(directory / output_files.REVIEW)
        indices = [header.index(name) for name in ReviewRow._fields]
        rows = []
        for record in filter(any, records):
            case, structure, reason, score, signals, *position, fingerprint = (
                record[i] for i in indices
            )
            x, y, z = (float(text) if text else None for text in position)
            rows.append(
                ReviewRow(case, structure, reason, float(score), signals, x, y, z, fingerprint)
            )
        scores = {name: load_results(directory / _SCORES / str(i)) for i, name in enumerate(models)}
    except (OSError, ValueError, LookupError, TypeError, UsageError):
        raise UsageError(
            f"The audit in {directory} is incomplete or was edited. Run segeval audit again."
        ) from None
    return StoredAudit(rows, scores)
