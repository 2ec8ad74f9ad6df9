"""Scoring one case, and converting its exceptions to findings and worst-case rows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from segeval.dataset.case import Case
from segeval.diagnostics.case import compute_case_diagnostics
from segeval.diagnostics.self_comparison import CaseSources
from segeval.errors import InputError, MetricError, SuggestedFix, UsageError
from segeval.findings import Code, Finding
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.rater_means import average_over_raters
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.rows import Status
from segeval.scoring.scorer import (
    score_aligned_case,
    score_aligned_cases,
)
from segeval.scoring.scores import CaseScores

logger = logging.getLogger("segeval")


def score_case(
    reader: CaseReader,
    case: Case,
    fault: str | None = None,
    before_reading: Callable[[], object] = lambda: None,
    scores: CaseScores | None = None,
) -> CaseScores:
    """Score `case`, whose reference must be readable. An unusable prediction gets the worst values.

    If `fault` is set, the prediction is not read and `fault` is reported as a worker crash.
    `before_reading` is called before the prediction is read; its exceptions count as the
    prediction's. `scores` is the result of `score_aligned_case`, if the caller has it.
    """
    status, fixes = Status.ERROR, list[SuggestedFix]()
    if case.prediction is None:
        message = f"{case.reference} has no prediction, so the case has the worst scores."
        status, finding = Status.MISSING, Finding("error", Code.MISSING_PREDICTION, message)
    elif fault:
        finding = Finding("error", Code.WORKER_LOST, fault)
    else:
        try:
            before_reading()
            scores = scores or score_with_sweeps([reader])[0]
            sources = CaseSources(
                case, reader.reference_header.source, reader.prediction_header.source
            )
            scores.diagnostics = compute_case_diagnostics(
                reader.aligned_case, reader.prediction.segmentation, scores, sources
            )
            return average_over_raters(
                scores, reader, lambda rater: score_with_sweeps([reader.with_rater(rater)])[0]
            )
        except Exception as error:
            finding, fixes = convert_error_to_finding(error), list_suggested_fixes(error, reader)

    def score_worst_case(reference: Reference) -> CaseScores:
        return score_aligned_case(
            AlignedCase.without_prediction(reference, reader.resolved_protocol, case.name),
            failure=status,
        )

    scores = score_worst_case(reader.reference)
    scores.findings.append(finding)
    scores.fixes = fixes
    return average_over_raters(scores, reader, score_worst_case)


def score_with_sweeps(readers: Sequence[CaseReader]) -> list[CaseScores]:
    """Score the cases of `readers` in one batch, each also at the thresholds of `prediction.sweep`."""
    aligned_cases = [reader.aligned_case for reader in readers]
    return score_aligned_cases(aligned_cases, [reader.build_sweep_cases() for reader in readers])


def list_suggested_fixes(error: Exception, reader: CaseReader) -> list[SuggestedFix]:
    """List the fixes of `error`, each extended by any fix for a grid conflict, so one retry suffices."""
    fixes = list(error.fixes) if isinstance(error, InputError) else []
    try:
        if fixes and isinstance(reader.case, Case) and reader.case.prediction:
            reader.list_header_findings()
    except InputError as conflict:
        if conflict.fixes and conflict.fixes[0] not in fixes:
            return [fix.combine_with(conflict.fixes[0]) for fix in fixes]
    return fixes


def convert_error_to_finding(error: Exception) -> Finding:
    """Return the finding that reports `error`. A `UsageError` is re-raised."""
    if isinstance(error, UsageError):  # for example a missing extra, which would fail every case
        raise error
    if isinstance(error, InputError):
        return Finding("error", Code.BAD_INPUT, str(error))
    if isinstance(error, MetricError):
        return Finding("error", Code.METRIC_FAILED, str(error))
    logger.debug("a case failed", exc_info=error)
    message = f"segeval failed on this case with {error!r}. This is a bug; please report it."
    return Finding("error", Code.INTERNAL_ERROR, message)
