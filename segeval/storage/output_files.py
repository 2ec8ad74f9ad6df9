"""Output file names, and validation of output paths."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from segeval.errors import UsageError

SUMMARY, CASES, PROTOCOL = "summary.json", "cases.csv", "protocol.yaml"
ACCURACY, CONFUSION = "accuracy.csv", "confusion.csv"
LESIONS, SWEEP, SAMPLES = "lesions.csv", "sweep.csv", "samples.csv"
NNUNET, REPORT = "nnunet_summary.json", "report.html"
MATCHING, WORKBOOK = "matching.csv", "results.xlsx"
FROC, RELIABILITY, RATERS = "froc.csv", "reliability.csv", "raters.csv"
MAPS, CONSENSUS = "maps", "consensus"
COMPARISON, AGREEMENT, TOLERANCES = "comparison.json", "agreement.json", "tolerances.yaml"
CHALLENGE_METRICS, TUNING = "metrics.json", "tuning.json"
ERRORS, ERROR_SUMMARY = "errors.csv", "errors.json"
REVIEW, PREDICTIONS, RISK_COVERAGE = "review.csv", "predictions.csv", "risk_coverage.csv"
AUDIT = "audit.json"

SHEETS = (ACCURACY, CONFUSION, LESIONS, SWEEP, SAMPLES, MATCHING, FROC, RELIABILITY, RATERS)
PAPER_FILES = ("tables.md", "tables.tex", "methods.md", "methods.tex", "references.bib")
RESULT_FILES = (
    SUMMARY,
    CASES,
    *SHEETS,
    NNUNET,
    REPORT,
    *PAPER_FILES,
    WORKBOOK,
    ERRORS,
    ERROR_SUMMARY,
    PROTOCOL,
)
# `open_study_directory` requires the summary to be last in these three.
COMPARISON_FILES = (
    *("comparison.csv", "wins.csv", "changed_most.csv", "ranking.csv", "models.csv"),
    "leaderboard.csv",
    "subgroups.csv",
    *("claim.md", "claim.tex"),
    *PAPER_FILES,
    COMPARISON,
)
AGREEMENT_FILES = (
    "pairwise.csv",
    "ceiling.csv",
    "model.csv",
    "subgroups.csv",
    "model_subgroups.csv",
    TOLERANCES,
    *PAPER_FILES,
    AGREEMENT,
)
AUDIT_FILES = (REVIEW, PREDICTIONS, RISK_COVERAGE, AUDIT)

STATE = ".segeval"  # the subdirectory for the journal, the lock and the output manifest
PREVIOUS_RESULTS = f"{STATE}/earlier"  # holds old results until a new run finishes
LOCATIONS = f"{STATE}/locations.json"


def validate_output_paths(targets: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise `UsageError` if one of `targets` is, or contains, one of `inputs`."""
    resolved_targets = {target.resolve() for target in targets if target}
    for path in filter(None, inputs if resolved_targets else ()):
        if any(map(path.resolve().is_relative_to, resolved_targets)):
            raise UsageError(
                f"{path} is an input or a result, and would be replaced. Choose another output path."
            )


def validate_directory_owner(directory: Path, summary_name: str) -> None:
    """Raise `UsageError` if `directory` has a summary other than `summary_name`.

    Different commands write files with the same names.
    """
    for name in {SUMMARY, COMPARISON, AGREEMENT, TUNING, AUDIT} - {summary_name}:
        if (directory / name).exists():
            raise UsageError(
                f"{directory} holds another command's {name}. Choose another directory with --out."
            )
