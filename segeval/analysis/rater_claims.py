"""The claim that a model is as good as the raters, and the gates that require it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from segeval.aggregation.summary import Check, Verdict
from segeval.analysis.agreement_statistics import RaterPanel
from segeval.analysis.claims import choose_primary_metric, make_claim, resolve_endpoint_columns
from segeval.analysis.gate_checks import find_blocking_reason, find_reference_structures
from segeval.analysis.gates import build_failed_check, find_gate_errors, require_subgroup
from segeval.analysis.margins import check_margin, resolve_scopes
from segeval.analysis.messages import describe_margin_check
from segeval.analysis.paired import list_macro_columns
from segeval.dataset.cohort import Cohort
from segeval.errors import ProtocolError
from segeval.protocol.analysis_sections import EVERY_STRUCTURE, Gate
from segeval.protocol.model import Protocol
from segeval.results.studies import Claim


def validate_primary_metric(protocol: Protocol) -> None:
    """Raise ProtocolError if `comparison.primary` or `comparison.margin` needs an unscored metric."""
    rules = protocol.comparison
    name = rules.primary.metric or "dice"
    if (rules.primary.metric or rules.margin) and name not in protocol.definitions:
        raise ProtocolError(
            f"The primary endpoint is {name}, which is not among the metrics. Add it, or set "
            "comparison.primary.metric."
        )


def make_rater_claim(panel: RaterPanel) -> Claim | None:
    """Compare the model with the raters' mean in the primary endpoint; None if either is missing."""
    protocol, rules = panel.protocol, panel.protocol.comparison
    name = choose_primary_metric(protocol, protocol.metrics)
    if not (name and panel.model_results):
        return None
    macro_columns = list_macro_columns(panel.model_results.values(), panel.structures)
    columns = resolve_endpoint_columns(rules, panel.structures, macro_columns)
    means = panel.pair_model_with_raters(protocol.definitions[name]).compare_means(columns)
    return make_claim(means, rules, "raters", "model")


def validate_rater_gates(
    protocol: Protocol, structures: list[str] | None, cohort: Cohort | None = None
) -> None:
    """Raise ProtocolError if a gate has a margin, and the gates do not match these arguments."""
    errors = find_gate_errors(protocol.gates, protocol, structures, cohort)
    if any(gate.margin for gate in protocol.gates) and (message := next(errors, None)):
        raise ProtocolError(message)


def apply_rater_gates(
    panel: RaterPanel,
    subgroup_panels: Mapping[tuple[str, str], RaterPanel],
    incomplete_counts: Mapping[str, int],
) -> Verdict | None:
    """Check the `margin` of each gate against the raters. Return None if no gate has one.

    `subgroup_panels` are keyed by (column, value). `incomplete_counts` has, by noun, what makes the
    study incomplete; any nonzero count fails.
    """
    protocol, results = panel.protocol, next(iter(panel.model_results.values()))
    if not any(gate.margin for gate in protocol.gates):
        return None
    validate_rater_gates(protocol, panel.structures)
    check_gate = partial(_check_gate, _find_rater_structures(panel))
    checks = [build_failed_check(noun, count) for noun, count in incomplete_counts.items() if count]
    is_complete = not checks
    for number, gate in enumerate(protocol.gates, start=1):
        if not gate.margin:
            continue
        if column := gate.subgroup:
            gate_checks = [
                check
                for value in require_subgroup(results, column, number)
                for check in check_gate(subgroup_panels[column, value], gate, value)
            ]
        else:
            gate_checks = list(check_gate(panel, gate, None))
        if not gate_checks and is_complete:
            raise ProtocolError(f"Gate {number} matches nothing: no structure has a value for it.")
        checks += gate_checks
    return Verdict.from_checks(checks, is_complete)


def _find_rater_structures(panel: RaterPanel) -> set[str]:
    """Return the structures that any rater drew in any case of `panel`."""
    return set().union(*map(find_reference_structures, panel.model_results.values()))


def _check_gate(
    cohort_structures: set[str], panel: RaterPanel, gate: Gate, subgroup_value: str | None
) -> Iterator[Check]:
    """Yield a check of `gate.margin` for each scope of `gate`."""
    assert gate.metric and gate.margin
    metric, alpha = panel.protocol.definitions[gate.metric], panel.protocol.comparison.alpha
    scores = panel.pair_model_with_raters(metric)
    results = next(iter(panel.model_results.values()))
    subgroup_structures = _find_rater_structures(panel)
    macro_columns = list_macro_columns(panel.model_results.values(), panel.structures)
    scopes = resolve_scopes(gate.structure, panel.structures, macro_columns)
    for scope, columns in scopes.items():
        check = check_margin(scores, scope, columns, gate.margin, alpha)
        names = [panel.structures[column] for column in columns]
        blocking_reason = find_blocking_reason(
            gate, names, results, cohort_structures, subgroup_structures
        )
        if blocking_reason:
            check = replace(check, passed=False, obstacle=blocking_reason)
        elif gate.structure == EVERY_STRUCTURE and not check.n:
            continue
        check = replace(check, subgroup=gate.subgroup, subgroup_value=subgroup_value)
        yield replace(check, message=describe_margin_check(check, metric, "the raters", alpha))
