"""Scoring one submission to a challenge on grand-challenge.org."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from segeval.analysis.ranking import require_rankable, resolve_ranking
from segeval.api.arguments import load_cohort
from segeval.autoconfig.cohorts import resolve_cohort
from segeval.autoconfig.preconditions import require_scorable
from segeval.dataset.grand_challenge import JOBS_FILE, add_jobs, require_within_directory
from segeval.errors import UsageError
from segeval.execution.dispatch import WorkerOptions
from segeval.execution.runner import score_cohort
from segeval.findings import Code
from segeval.io.files import get_extension, list_visible_entries
from segeval.protocol.loading import with_values
from segeval.protocol.model import Protocol
from segeval.results.exports import METRICS_FILE, build_challenge_metrics
from segeval.results.results import Results
from segeval.storage.json_text import format_json
from segeval.storage.output_directory import open_output_directory
from segeval.storage.output_files import validate_output_paths


def score_submission(
    submission: Path,
    references: Path,
    protocol: Protocol,
    out: Path,
    socket: str | None,
    manifest: Path | None,
    workers: WorkerOptions,
) -> Results:
    """Score the directory `submission`, write metrics.json to `out`, and return the results.

    `socket` selects the algorithm output to score if the submission has a jobs file. Raises
    `UsageError` if any reference is unreadable, since the score would not be comparable.
    """
    if not submission.is_dir():
        raise UsageError(f"{submission} is not a directory. Pass the submission with --input.")
    validate_output_paths([out / METRICS_FILE], [manifest])
    with open_output_directory(out) as output_directory:
        output_directory.require_replaceable([METRICS_FILE])
    if references.resolve().is_relative_to(submission.resolve()):
        raise UsageError(f"{references} lies within the submission {submission}. Move it outside.")
    require_within_directory(submission, list(submission.rglob("*")))
    protocol = with_values(protocol, "cases", only=None)  # a team must not choose its cases
    if (submission / JOBS_FILE).exists():
        cohort, protocol = load_cohort(None, references, protocol, manifest)
        add_jobs(cohort.raise_validation_errors(), submission, socket)
    else:
        cohort, protocol = load_cohort(
            _skip_wrapper_directories(submission), references, protocol, manifest
        )
    require_scorable(cohort, protocol)
    with workers.start_executor(cohort.cases) as executor:
        cohort, resolved = resolve_cohort(cohort, protocol, executor)
        # Leaderboard columns are keyed by structure name, which a submission must not change.
        results = score_cohort(replace(cohort, predicted_names={}), resolved, executor)
    if unreadable_cases := [
        name for name in results.table.cases if name not in results.statistics.provenance.grids
    ]:
        causes = [
            f.message
            for f in results.findings
            if f.case == unreadable_cases[0] and f.level == "error"
        ]
        raise UsageError(f"A reference cannot be used, so no score is given. {causes[0]}")
    ranked_protocol = results.protocol
    ranked_protocol, ranking_findings = resolve_ranking(
        ranked_protocol, list(ranked_protocol.metrics), results.table.structures
    )
    if ranked_protocol.ranking.scheme == "mean_score":
        require_rankable(ranked_protocol, results.table.structures)
    # An organiser must not be advised to leave out the cases on which a team failed.
    findings = [finding for finding in results.findings if finding.code != Code.SUBSET]
    results, ranking = (
        results.replace_statistics(findings=[*findings, *ranking_findings]),
        ranked_protocol.ranking,
    )
    with open_output_directory(out) as output_directory:
        output_directory.write_text(
            METRICS_FILE, format_json(build_challenge_metrics(results, ranking))
        )
    return results


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend while `directory` holds only one subdirectory, as an extracted archive often does."""
    entries = list_visible_entries(directory)
    is_wrapper = len(entries) == 1 and entries[0].is_dir() and not get_extension(entries[0])
    return _skip_wrapper_directories(entries[0]) if is_wrapper else directory
