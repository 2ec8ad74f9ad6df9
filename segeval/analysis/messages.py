"""Message text that the analyses share: structure names, and the outcome of a gate's check."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from segeval.aggregation.claim_formatting import format_confidence_level
from segeval.aggregation.formatting import format_metric_title, format_value
from segeval.aggregation.summary import MAX_LISTED_CASES, Check
from segeval.errors import format_count, format_list
from segeval.metrics.metric import Metric
from segeval.protocol.analysis_sections import Gate

_MAX_DECIMALS = 13
_STATISTIC_TEMPLATES = {
    "mean": "{}",
    "n": "number of {} values",
    "min": "minimum {}",
    "max": "maximum {}",
    "q1": "lower quartile of {}",
    "q3": "upper quartile of {}",
    "ci_low": "lower 95% bound of {}",
    "ci_high": "upper 95% bound of {}",
}


def format_structure(name: str) -> str:
    """Return `name`, prefixed with "structure" if it is a label number."""
    return f"structure {name}" if name.isdecimal() else name


def format_structures(names: Iterable[str]) -> str:
    """Return `names` as a list for a message, each passed through `format_structure`."""
    return format_list([format_structure(name) for name in names])


def describe_count_check(check: Check, noun: str, scope: str | None = None) -> str:
    """Return the message of `check`, which counts `noun` (singular) in `scope` or the whole run."""
    prefix = f"{format_structure(scope)}{check.subgroup_text}: " if scope else ""
    allowed = f"allowed {check.limit:g}"
    if check.obstacle:
        return f"{prefix}{noun}s could not be checked ({allowed}). {check.obstacle}"
    count = format_count(int(check.value or 0), noun)
    cases = format_list((case for case, _ in check.cases), MAX_LISTED_CASES)
    return f"{prefix}{count}; {allowed}." + (f" Affected cases: {cases}." if cases else "")


def describe_limit_check(check: Check, gate: Gate, metric: Metric) -> str:
    """Return the message of `check`, which compares a statistic with `gate.min` or `gate.max`."""
    is_absolute = gate.statistic == "worst" and metric.is_signed
    quantity = "absolute " * is_absolute + format_metric_title(metric.name)
    is_minimum = check.relation == "at least"
    decimals = _choose_decimals(check, metric, check.value, 0)
    format_number = _format_decimal(0 if gate.statistic == "n" else decimals)
    verb = "required" if is_minimum else "allowed"
    format_case = _format_decimal(decimals)
    cases = [f"{case} ({format_case(value)})" for case, value in check.cases]
    return _join_message(
        check,
        _describe_statistic(gate.statistic, quantity),
        f"is {format_number(check.value)}",
        f"{verb} {check.relation} {format_number(check.limit)}",
        f"{'Lowest' if is_minimum else 'Highest'} cases",
        cases,
    )


def describe_worsening_check(check: Check, gate: Gate, metric: Metric) -> str:
    """Return the message of `check`, which compares a change with `gate.max_worsening`."""
    prefix = "absolute " if metric.better == "nearer zero" else ""
    title = format_metric_title(metric.name)
    subject = prefix + _describe_statistic(gate.statistic, title)
    if gate.statistic == "worst":
        subject = f"{prefix}{title} of the most worsened case"
        if gate.structure == "macro":
            subject = f"{prefix}{title} of each structure's most worsened case, averaged,"
    format_number = _format_decimal(_choose_decimals(check, metric, check.result, check.baseline))
    if check.result is None or check.baseline is None or check.value is None:
        outcome = "has no value to compare with the baseline"
    elif (result := format_number(check.result)) == (baseline := format_number(check.baseline)):
        outcome = f"stayed at {result}"
    else:
        outcome = (
            f"{'fell' if check.result < check.baseline else 'rose'} from {baseline} to {result}"
        )
    direction = "drop" if metric.better == "higher" else "rise"
    requirement = f"allowed {direction} {format_number(check.limit)}"
    cases = _list_case_changes(check, format_number)
    return _join_message(check, subject, outcome, requirement, "Worst cases", cases)


def describe_margin_check(check: Check, metric: Metric, comparator: str, alpha: float) -> str:
    """Return the message of `check`, which tests non-inferiority to `comparator` at level `alpha`."""
    format_number = _format_decimal(_choose_decimals(check, metric, check.value, 0))
    low, high = map(format_number, check.interval or (None, None))
    outcome = (
        f"is {'' if check.passed else 'not shown to be '}non-inferior to {comparator}: "
        f"{format_number(check.result)} against {format_number(check.baseline)}, "
        f"{format_confidence_level(alpha)} CI of the difference {low} to {high}"
    )
    requirement = f"margin {format_number(check.limit)}"
    cases = _list_case_changes(check, format_number)
    title = format_metric_title(metric.name)
    return _join_message(check, title, outcome, requirement, "Worst cases", cases)


def _describe_statistic(statistic: str, quantity: str) -> str:
    """Return a phrase such as "median Dice". The mean, which is the default, is not named."""
    return _STATISTIC_TEMPLATES.get(statistic, f"{statistic} {{}}").format(quantity)


def _join_message(
    check: Check, subject: str, outcome: str, requirement: str, heading: str, cases: list[str]
) -> str:
    """Join the parts of a metric check's message. `check.obstacle` replaces `outcome` and `cases`."""
    subject = f"{format_structure(check.structure)} {subject}{check.subgroup_text}"
    if check.obstacle:
        return f"{subject} could not be checked ({requirement}). {check.obstacle}"
    sample_size = "" if check.n is None else f" (n = {check.n:,})"
    cases_text = f" {heading}: {format_list(cases, MAX_LISTED_CASES)}." if cases else ""
    return f"{subject} {outcome}; {requirement}{sample_size}.{cases_text}"


def _list_case_changes(check: Check, format_number: Callable[[float], str]) -> list[str]:
    return [
        f"{change.case} ({format_number(change.baseline)} to {format_number(change.result)})"
        for change in check.case_changes
    ]


def _format_decimal(decimals: int) -> Callable[[float | None], str]:
    """Return a function that formats a number with `decimals` decimals, and None as "undefined"."""
    return lambda value: "undefined" if value is None else f"{value:z.{decimals}f}"


def _choose_decimals(
    check: Check, metric: Metric, value: float | None, origin: float | None
) -> int:
    """Return the decimals that show `check.limit` exactly, and why `check` passed or failed.

    The check compared its limit with the distance from `origin` to `value`.
    """

    def is_sufficient(decimals: int) -> bool:
        if round(check.limit, decimals) != check.limit:
            return False
        if check.obstacle or value is None or origin is None:
            return True
        if check.passed:  # a value below a strict limit must not be rounded to that limit
            return check.relation != "below" or round(value, decimals) < check.limit
        shown = abs(round(round(value, decimals) - round(origin, decimals), decimals))
        excess = abs(value - origin) - abs(check.limit)
        return not excess or (shown - abs(check.limit)) * excess > 0

    size_text = format_value(max(abs(value or 0), abs(origin or 0)), metric)
    # A small distance or volume needs more decimals. One with an exponent is a rounding error.
    table_decimals = 0 if "e" in size_text else len(size_text.partition(".")[2])
    candidates = range(max(2 if metric.unit else 3, table_decimals), _MAX_DECIMALS)
    return next(filter(is_sufficient, candidates), _MAX_DECIMALS)
