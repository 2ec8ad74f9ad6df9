"""The tables and sentences that `tune` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from segeval.aggregation.formatting import (
    format_quantity,
    format_value,
    format_with_unit,
    select_headline_metrics,
)
from segeval.errors import format_count
from segeval.report.markup import PaperTable
from segeval.tuning.outcome import Change, SourceScore, TuningSummary

_MAX_REJECTED_STEPS = 5
_MIN_PATIENTS = 5  # with fewer, the sign-flip test passes no step


def _format_mean(value: float | None, unit: str) -> str:
    if unit and value is not None:
        return format_quantity(value)
    return format_value(value).replace("-0.000", "0.000")


def _format_steps(keys: Mapping[str, Any]) -> str:
    return (
        ", ".join(key if value is True else f"{key} {value:g}" for key, value in keys.items())
        or "none"
    )


def _format_source(source: SourceScore) -> str:
    return f"{source.method} of {' + '.join(source.models)}" if source.method else source.models[0]


def iter_tuning_output(summary: TuningSummary, is_nnunet: bool) -> Iterator[PaperTable | str]:
    """Yield the models' table if there are several, the structures' table, and the conclusions."""
    metric, unit = summary.metric, summary.units[summary.metric]
    if len(summary.sources) > 1:
        rows = [
            [_format_source(s), _format_mean(s.held_out, unit), "chosen" * (s == summary.selected)]
            for s in summary.sources
        ]
        header = ["model or ensemble", format_with_unit(metric, summary.units), ""]
        yield PaperTable("The held-out mean of each, with its own post-processing.", header, rows)
    yield _build_structure_table(summary)
    before, after = (_format_mean(value, unit) for value in vars(summary.held_out).values())
    low, high = (_format_mean(bound, unit) for bound in summary.change_ci95)
    interval = f"; the 95% interval of the change is {low} to {high}"
    yield f"Held out, {metric} goes from {before} to {after}{interval * (None not in summary.change_ci95)}."
    patients = format_count(summary.patients, "patient")
    folds = format_count(summary.folds, "given fold" if summary.uses_given_folds else "fold")
    yield f"That is over {patients} in {folds}."
    if not (
        summary.keep_largest_foreground or any(s.postprocess for s in summary.structures.values())
    ):
        yield (
            f"A post-processing step needs at least {_MIN_PATIENTS} patients, so the protocol has none."
            if summary.patients < _MIN_PATIENTS and not is_nnunet
            else "No post-processing step helps beyond chance, so the protocol has none."
        )
    rejected = [(name, s.rejected) for name, s in summary.structures.items() if s.rejected]
    for name, step in sorted(rejected, key=lambda item: -item[1].gain)[:_MAX_REJECTED_STEPS]:
        yield (
            f"Not proven for {name}: {_format_steps(step.postprocess)} gains {_format_mean(step.gain, unit)} "
            f"on these cases, with {step.improved_cases} better and {step.worsened_cases} worse."
        )


def _build_structure_table(summary: TuningSummary) -> PaperTable:
    """Return the held-out means before and after, of the macro row and each structure that changes."""
    metrics = list(
        dict.fromkeys([summary.metric, *select_headline_metrics(list(summary.metrics))])
    )[:3]

    def format_row(
        name: str, steps: str, changes: Mapping[str, Change], removed_count: int
    ) -> list[str]:
        cells = [
            " → ".join(
                _format_mean(value, summary.units[metric])
                for value in vars(changes[metric]).values()
            )
            for metric in metrics
        ]
        return [f"{name}: {steps}" if steps else name, *cells, f"{removed_count:,}"]

    rows = [
        format_row(
            name, _format_steps(entry.postprocess), entry.metrics, entry.removed_true_lesions
        )
        for name, entry in summary.structures.items()
        if entry.postprocess
        or any(change.before != change.after for change in entry.metrics.values())
    ]
    foreground = "keep_largest_foreground 1" * summary.keep_largest_foreground
    omitted_count = len(summary.structures) - len(rows)
    rows.append(format_row("macro", foreground, summary.metrics, summary.removed_true_lesions))
    header = [
        "structure: steps",
        *(format_with_unit(m, summary.units) for m in metrics),
        "true lesions\nremoved",
    ]
    start = "the best single model" if len(summary.sources) > 1 else "the raw predictions"
    omitted = f" Unchanged and not listed: {format_count(omitted_count, 'structure')}."
    return PaperTable(
        f"From {start} to the tuned masks, each case under settings chosen without it."
        + omitted * bool(omitted_count),
        header,
        rows,
    )
