"""Validation and evaluation of the protocol's gates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from segeval.aggregation.summary import Check, Verdict
from segeval.analysis.comparable import make_comparable, revert_predicted_names
from segeval.analysis.gate_checks import GateEvaluator
from segeval.analysis.messages import (
    describe_count_check,
)
from segeval.analysis.outdated import require_current
from segeval.analysis.subgroup_results import (
    index_subgroups,
    list_stored_subgroups,
    select_subgroup,
)
from segeval.dataset.cohort import Cohort
from segeval.errors import (
    ProtocolError,
    SuggestedFix,
    UsageError,
    format_count,
    format_list,
    format_suggestion,
)
from segeval.io.image import FRAME
from segeval.protocol.analysis_sections import EVERY_STRUCTURE, MACRO, Gate
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.scoring.resolved_protocol import BINARY_NAME


def find_gate_errors(
    gates: Sequence[Gate],
    protocol: Protocol,
    structures: Sequence[str] | None,
    cohort: Cohort | None = None,
) -> Iterator[str]:
    """Yield a message per unknown metric, structure or column of `cohort` in `gates`.

    `structures` is None if they are unknown.
    """
    columns = cohort.cases[0].columns if cohort and cohort.cases else None
    if structures is None and protocol.declared_structures:
        structures = [
            *protocol.declared_structures,
            *([BACKGROUND] if protocol.include_background else []),
        ]
    for number, gate in enumerate(gates, start=1):
        if gate.metric and gate.metric not in protocol.metrics:
            yield _format_missing_metric(number, gate.metric, "the protocol")
        if columns is not None and gate.subgroup not in (None, FRAME, *columns):
            hint = (
                format_suggestion(str(gate.subgroup), columns)
                if columns
                else "Give it with --manifest."
            )
            yield f"Gate {number} needs the subgroup column '{gate.subgroup}'. {hint}"
        if structures is not None and gate.structure not in (*structures, EVERY_STRUCTURE, MACRO):
            hint = format_suggestion(gate.structure, structures)
            if not protocol.declared_structures:
                hint += (
                    " A name counts only if the references or the protocol's structures give it."
                )
            yield f"Gate {number} matches no structure '{gate.structure}'. {hint}"


def _format_missing_metric(gate_number: int, metric: str | None, source: str) -> str:
    return f"Gate {gate_number} needs {metric}, which is not among the metrics of {source}. Add it."


def _suggest_binary_structure(
    gates: Sequence[Gate], protocol: Protocol, structures: Sequence[str]
) -> list[SuggestedFix]:
    """Return the fix for a gate on structure 1 where the references' only foreground value is 255."""
    is_gated = any(gate.structure == BINARY_NAME for gate in gates)
    if protocol.declared_structures or not is_gated or list(structures) != ["255"]:
        return []
    return [SuggestedFix.from_settings("structures={1: [1, 255]}")]


def validate_gates(
    gates: Sequence[Gate],
    protocol: Protocol,
    structures: Sequence[str] | None,
    baseline: Results | None,
    cohort: Cohort | None = None,
) -> None:
    """Raise if `gates` do not match `protocol`, `structures` and `cohort`, or if `baseline` is unusable."""
    if message := next(find_gate_errors(gates, protocol, structures, cohort), None):
        raise ProtocolError(message, *_suggest_binary_structure(gates, protocol, structures or ()))
    for number, gate in enumerate(gates, start=1):
        if gate.needs_baseline and baseline is None:
            raise ProtocolError(
                f"Gate {number} compares with a baseline. Give one with --baseline, or make the "
                "first with segeval run --no-gates."
            )
        if (
            gate.needs_baseline
            and baseline
            and gate.metric not in (None, *baseline.protocol.metrics)
        ):
            raise ProtocolError(_format_missing_metric(number, gate.metric, "the baseline"))
    if baseline and baseline.statistics.cases.left_out:
        raise UsageError(
            "The baseline was scored on a subset of the cases. Score all of them first."
        )
    if baseline and baseline.statistics.failed_metrics:
        raise UsageError(
            f"The baseline is incomplete: {format_list(baseline.statistics.failed_metrics)} failed in its "
            "run. Fix the plug-in and score the baseline again."
        )
    if baseline and (codes := baseline.statistics.unaccepted_findings):
        raise UsageError(
            f"The baseline has a suspected misreading ({format_list(codes)}), so it is unreliable. "
            "Score it again with the suggested setting, or with accept_findings."
        )
    if baseline and not baseline.complete:
        raise UsageError(
            f"The baseline is incomplete: it has {format_count(baseline.unscored, 'unscored case')}, "
            "whose worst values would hide a regression. Score all of its cases first."
        )
    if baseline:
        require_current(baseline, _list_metrics([g for g in gates if g.needs_baseline], protocol))


def _list_metrics(gates: Sequence[Gate], protocol: Protocol) -> set[str]:
    """Return the metrics that `gates` read. A count gate uses the first metric of `protocol`."""
    return {gate.metric or protocol.metrics[0] for gate in gates}


def apply_gates(gates: Sequence[Gate], results: Results, baseline: Results | None) -> Verdict:
    """Evaluate `gates` on `results`, after checking that the run is complete.

    Raises ProtocolError for a gate that matches nothing, and UsageError if `baseline` is unusable
    or not comparable.
    """
    validate_gates(
        gates, results.protocol, revert_predicted_names(results).table.structures, baseline
    )
    results_by_name = (
        {"the baseline": baseline, "these results": results}
        if baseline
        else {"these results": results}
    )
    require_current(results, _list_metrics(gates, results.protocol))
    baseline_metrics = _list_metrics(
        [gate for gate in gates if gate.needs_baseline], results.protocol
    )
    comparable = make_comparable(results_by_name, baseline_metrics)
    misreading_reason = None
    if codes := results.statistics.unaccepted_findings:
        misreading_reason = (
            f"The inputs seem to be misread ({format_list(codes)}); see the findings."
        )
    evaluator = GateEvaluator(
        comparable["these results"], comparable.get("the baseline"), misreading_reason
    )
    checks = list(check_completeness(results))
    for number, gate in enumerate(gates, start=1):
        gate_checks = [
            check
            for subgroup_evaluator in _split_evaluator(evaluator, gate, number)
            for check in subgroup_evaluator.evaluate_gate(gate)
        ]
        if not gate_checks and results.complete:
            raise ProtocolError(f"Gate {number} matches nothing: no structure has a value for it.")
        checks += gate_checks
    return Verdict.from_checks(checks, is_complete_cohort(results))


def is_complete_cohort(results: Results) -> bool:
    """Return True if `results.is_success` holds and no case was left out, as a gate requires."""
    return results.is_success and not results.statistics.cases.left_out


def require_subgroup(results: Results, column: str, gate_number: int) -> dict[str, list[int]]:
    """Return the case indices of each value of `column`. Raises ProtocolError if it is no subgroup."""
    if subgroups := index_subgroups(results, column):
        return subgroups
    raise ProtocolError(
        f"Gate {gate_number} needs the subgroup column '{column}', but these results have "
        f"{format_list(list_stored_subgroups(results)) or 'none'}. Score them with that column in "
        "--manifest and under aggregate.subgroups."
    )


def _split_evaluator(evaluator: GateEvaluator, gate: Gate, number: int) -> Iterator[GateEvaluator]:
    """Yield an evaluator for each value of `gate.subgroup`, or else `evaluator` itself."""
    if not (column := gate.subgroup):
        yield evaluator
        return
    results, baseline = evaluator.results, evaluator.baseline
    subgroups = require_subgroup(results, column, number)
    # A case metric is paired row by row, but a cohort metric is read from the stored subgroup.
    is_cohort = gate.metric and results.protocol.definitions[gate.metric].is_cohort
    needs_stored = is_cohort and gate.needs_baseline
    if baseline and needs_stored and index_subgroups(baseline, column) != subgroups:
        raise UsageError(
            f"Gate {number} compares {gate.metric} in each {column}, but the baseline does not have "
            "the same subgroups. Score it with the same --manifest and aggregate section."
        )
    for value, cases in subgroups.items():
        yield GateEvaluator(
            select_subgroup(results, column, value, cases),
            baseline and select_subgroup(baseline, column, value, cases),
            evaluator.misreading_reason,
            subgroup=(column, value),
            cohort_structures=evaluator.cohort_structures,
        )


def check_completeness(results: Results) -> Iterator[Check]:
    """Yield the check for unscored cases, and a failed check for failed metrics or misreadings."""
    summary = results.statistics
    count = results.unscored + (summary.cases.left_out or 0)
    cases: list[tuple[str, float | None]] = [(case, None) for case in summary.unscored]
    check = Check("all", "the number of unscored cases", count, "at most", 0, not count, cases)
    yield replace(check, message=describe_count_check(check, "unscored case"))
    for noun, names in (
        ("failed cohort metric", summary.failed_metrics),
        ("suspected misreading", summary.unaccepted_findings),
    ):
        if names:
            yield build_failed_check(noun, len(names), f" ({format_list(names)})")


def build_failed_check(noun: str, count: int, details: str = "") -> Check:
    """Return the failed check that the whole run has no `noun` (singular), where it has `count`."""
    measure, message = f"the number of {noun}s{details}", f"{format_count(count, noun)}{details}"
    return Check("all", measure, count, "at most", 0, False, [], message=f"{message}; allowed 0.")
