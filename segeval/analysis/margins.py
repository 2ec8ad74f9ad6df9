"""The check of a gate's `margin`: non-inferiority to a baseline or to the raters."""

from __future__ import annotations

from collections.abc import Sequence

from segeval.aggregation.claim_formatting import format_confidence_level
from segeval.aggregation.summary import Check
from segeval.analysis.paired_scores import PairedScores
from segeval.protocol.analysis_sections import EVERY_STRUCTURE, MACRO
from segeval.stats.claims import MIN_PATIENTS, is_non_inferior
from segeval.stats.descriptive import to_json_number


def resolve_scopes(
    structure: str, structures: Sequence[str], macro_columns: list[int]
) -> dict[str, list[int]]:
    """Map each scope that `structure` selects (a name or `MACRO`) to its indices in `structures`."""
    if structure == EVERY_STRUCTURE:
        return {name: [index] for index, name in enumerate(structures)}
    if structure in structures:
        return {structure: [structures.index(structure)]}
    return {MACRO: macro_columns}


def check_margin(
    scores: PairedScores, scope: str, columns: list[int], margin: float, alpha: float
) -> Check:
    """Return a check, without a message, that the interval excludes a worsening of `margin`.

    Its value is the largest worsening within the 1 − `alpha` interval of the mean over `columns`.
    """
    means = scores.compare_means(columns)
    estimate = means.estimate
    low, high = estimate.compute_interval(alpha)
    worsening = to_json_number((-low if means.sign > 0 else high) + 0.0)
    passed = is_non_inferior(estimate, means.sign, margin, alpha)
    obstacle = None
    if estimate.patient_count < MIN_PATIENTS:
        obstacle = (
            f"Non-inferiority needs at least {MIN_PATIENTS} patients, and it has "
            f"{estimate.patient_count}."
        )
    elif worsening is None:
        obstacle = "It has no interval: a value is undefined, or its plug-in is not loaded."
    cases = [] if passed or obstacle else scores.list_worsened_cases(columns)
    return Check(
        scope,
        f"the upper {format_confidence_level(alpha)} bound of the worsening of {scores.metric.name}",
        worsening,
        "below",
        margin,
        passed,
        cases,
        means.case_count,
        obstacle,
        baseline=means.comparator,
        result=means.result,
        interval=means.compute_interval(alpha),
        case_changes=scores.get_case_changes(columns, [case for case, _ in cases]),
    )
