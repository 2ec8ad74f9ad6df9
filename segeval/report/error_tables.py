"""The tables of `diagnose`, for the terminal and the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from segeval.aggregation.formatting import format_quantity, format_value
from segeval.analysis.error_summary import ErrorSummary, StructureDetails, TypeCost
from segeval.analysis.error_types import ErrorType
from segeval.report.markup import PaperTable

_MIN_DICE_GAIN = 0.0005  # a smaller gain prints as 0.000
_MIN_HD95_GAIN = 0.005


def _format_dice_change(value: float | None) -> str:
    return "–" if value is None else f"{value:+.3f}".replace("-0.000", "+0.000")


def _format_length_change(value: float | None) -> str:
    return "–" if value is None else "+" * (value >= 0) + format_quantity(value)


def sort_error_types(costs: Mapping[str, TypeCost], details: StructureDetails) -> list[str]:
    """List the types that have a volume, by the larger share of Dice's or HD95's deficit they explain."""

    def get_share(error_type: str) -> tuple[float, float]:
        cost = costs[error_type]
        dice_share = (cost.dice_gain or 0) / ((1 - (details.dice or 0)) or 1)
        return max(dice_share, (cost.hd95_gain or 0) / (details.hd95 or 1)), cost.volume_ml

    return sorted(
        (name for name, cost in costs.items() if cost.volume_ml), key=get_share, reverse=True
    )


def _get_headings(summary: ErrorSummary) -> list[str]:
    unit = summary.length_unit
    return ["Dice", f"HD95 ({unit})", "ml" if unit == "mm" else f"1000 {unit}s"]


def _format_cost(cost: TypeCost, is_change: bool = False) -> list[str]:
    volume = (_format_length_change if is_change else format_quantity)(cost.volume_ml)
    return [_format_dice_change(cost.dice_gain), _format_length_change(cost.hd95_gain), volume]


def _is_notable(cost: TypeCost) -> bool:
    return (
        cost.dice_gain is None
        or abs(cost.dice_gain) >= _MIN_DICE_GAIN
        or abs(cost.hd95_gain or 0) >= _MIN_HD95_GAIN
    )


def _describe_type(error_type: str, details: StructureDetails) -> str:
    """Name `error_type`, with the main other structure of a confusion or the bias of a boundary."""
    name = ErrorType(error_type).display_name
    if error_type == ErrorType.CONFUSION:
        return f"{name} with {next(iter(details.confused_with))}"
    if error_type == ErrorType.BOUNDARY and (fraction := details.outward_fraction) is not None:
        if not details.boundary_bias:
            return f"{name}, no clear bias"
        return f"{name}, {max(fraction, 1 - fraction):.0%} {details.boundary_bias}"
    return name


def iter_cost_tables(summary: ErrorSummary) -> Iterator[PaperTable]:
    """Yield one table per structure that has errors, the lowest Dice first."""
    dice, hd95, volume = _get_headings(summary)
    for name, details in sorted(summary.details.items(), key=lambda item: item[1].dice or 0):
        costs = summary.structures[name]
        error_types = sort_error_types(costs, details)
        rows = [
            [_describe_type(t, details), *_format_cost(costs[t]), ", ".join(details.worst_cases[t])]
            for t in [t for t in error_types if _is_notable(costs[t])] or error_types[:1]
        ]
        if rows:
            distance = "–" if details.hd95 is None else format_quantity(details.hd95)
            caption = (
                f"{name}: Dice {format_value(details.dice)}, HD95 {distance} {summary.length_unit}"
            )
            header = ["error type", f"{dice} gain", f"{hd95} gain", volume, "most in"]
            yield PaperTable(caption, header, rows)


def iter_change_tables(summary: ErrorSummary) -> Iterator[PaperTable]:
    """Yield one table per structure whose errors differ from the baseline's, the largest drop first."""
    dice, hd95, volume = _get_headings(summary)
    for name, change in sorted((summary.changes or {}).items(), key=lambda item: item[1].dice or 0):
        by_growth = sorted(change.error_types.items(), key=lambda item: -(item[1].dice_gain or 0))
        rows = [
            [ErrorType(error_type).display_name, *_format_cost(cost, is_change=True)]
            for error_type, cost in by_growth
            if _is_notable(cost) and (cost.volume_ml or cost.dice_gain or cost.hd95_gain)
        ]
        if rows:
            caption = (
                f"{name} against the baseline: Dice {_format_dice_change(change.dice)}, HD95 "
                f"{_format_length_change(change.hd95)} {summary.length_unit}"
            )
            yield PaperTable(caption, ["error type", f"{dice} cost", f"{hd95} cost", volume], rows)
