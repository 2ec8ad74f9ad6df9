"""A run's verdict and scores as Markdown, sized for a comment on a pull request."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from segeval.aggregation.claim_formatting import format_confidence_level
from segeval.aggregation.formatting import (
    format_interval,
    format_metric_title,
    format_value,
    select_headline_metrics,
)
from segeval.aggregation.summary import Check, Verdict
from segeval.analysis.comparable import require_same_test
from segeval.analysis.gates import check_completeness
from segeval.analysis.messages import format_structure
from segeval.analysis.score_changes import ScoreChange, compute_score_changes
from segeval.errors import UsageError, format_count
from segeval.metrics.metric import Metric
from segeval.protocol.analysis_sections import MACRO
from segeval.report.gate_files import format_gate_headline
from segeval.report.markup import PaperTable, escape_markdown, render_markdown_table
from segeval.results.results import Results

_MAX_VISIBLE_ROWS = 20
# In UTF-8 bytes. The sum stays below the 65,536 characters of a comment on GitHub.
_MAX_VISIBLE_BYTES, _MAX_FAILURE_BYTES, _MAX_TABLE_BYTES, _MAX_PASS_BYTES = 5000, 20000, 25000, 8000
_MAX_TABLES = 6


class _Block(NamedTuple):
    """Rendered Markdown: a `head`, followed by `lines` that may be cut off."""

    head: str
    lines: Sequence[str]

    def count_fitting_lines(self, max_bytes: int) -> int:
        size = len(self.head.encode())
        for index, line in enumerate(self.lines):
            if (size := size + len(line.encode())) > max_bytes:
                return index
        return len(self.lines)

    def render(self, max_bytes: int) -> str:
        """Return as many lines as fit in `max_bytes`, and the number of omitted ones."""
        count = self.count_fitting_lines(max_bytes)
        omitted_count = len(self.lines) - count
        note = f"\n{omitted_count:,} more are not shown.\n" if omitted_count else ""
        return self.head * bool(count) + "".join(self.lines[:count]) + note


def render_gate_markdown(
    results: Results, verdict: Verdict | None, baseline: Results | None
) -> str:
    """Return the verdict and the table of the primary metric, with everything else in `<details>`.

    `verdict` is None if no gate was checked. Raises UsageError if it is, and `baseline` is not
    comparable with `results` in any metric.
    """
    checks = verdict.checks if verdict else list(check_completeness(results))
    failures = [check for check in checks if not check.passed]
    tables, notes = _build_tables(results, baseline, is_required=verdict is None)
    if verdict:
        headline = format_gate_headline(verdict)
    else:
        headline = (
            f"{'INCOMPLETE' if failures else 'Compared with the baseline'}: no gate was checked."
        )
    parts, folded_tables = [f"### {headline}\n"], {}
    for index, (title, table) in enumerate(tables.items()):
        if index:
            folded_tables[title] = table
            continue
        count = min(table.count_fitting_lines(_MAX_VISIBLE_BYTES), _MAX_VISIBLE_ROWS)
        parts.append(table.head + "".join(table.lines[:count]))
        if lines := table.lines[count:]:
            summary = f"{title}: {format_count(len(lines), 'more structure')}"
            folded_tables[summary] = table._replace(lines=lines)
    if failures:
        summary = format_count(len(failures), "failed check")
        parts.append(_fold(summary, _list_checks(failures), _MAX_FAILURE_BYTES, is_open=True))
    parts += [
        _fold(summary, table, _MAX_TABLE_BYTES // len(folded_tables))
        for summary, table in folded_tables.items()
    ]
    if verdict and (passes := [check for check in checks if check.passed]):
        summary = format_count(len(passes), "passed check")
        parts.append(_fold(summary, _list_checks(passes), _MAX_PASS_BYTES))
    return "\n".join([*parts, *(f"{escape_markdown(note)}\n" for note in notes)])


def _fold(summary: str, block: _Block, max_bytes: int, *, is_open: bool = False) -> str:
    """Return `block` in a `<details>` element under `summary`."""
    tag = "<details open>" if is_open else "<details>"
    return (
        f"{tag}<summary>{html.escape(summary)}</summary>\n\n{block.render(max_bytes)}\n</details>\n"
    )


def _list_checks(checks: Iterable[Check]) -> _Block:
    # The prefix keeps a structure such as "1." from opening a nested list.
    outcomes = {True: "passed", False: "**FAILED**"}
    return _Block("", [f"- {outcomes[c.passed]}: {escape_markdown(c.message)}\n" for c in checks])


def _build_tables(
    results: Results, baseline: Results | None, is_required: bool
) -> tuple[dict[str, _Block], list[str]]:
    """Return a table for each shown metric by its title, and a note on each that has none."""
    protocol, tables, notes, errors = results.protocol, {}, [], []
    if baseline:
        require_same_test({"the baseline": baseline.protocol, "these results": protocol})
    available = [m for m in protocol.metrics if not baseline or m in baseline.protocol.metrics]
    candidates = [
        protocol.comparison.primary.metric,
        *select_headline_metrics(available),
        *(gate.metric for gate in protocol.gates),
    ]
    for name in [n for n in dict.fromkeys(candidates) if n and n in available][:_MAX_TABLES]:
        metric = protocol.definitions[name]
        title = format_metric_title(name, results.statistics.units)
        try:
            table = (
                _build_change_table(results, baseline, metric, title)
                if baseline
                else _build_score_table(results, metric, title)
            )
        except UsageError as error:  # a baseline from an earlier version may lack one metric
            errors.append(error)
            notes.append(f"{title} cannot be compared with this baseline. Score it again.")
            continue
        *head, body = render_markdown_table(table).split("\n", 4)
        tables[title] = _Block("\n".join([*head, ""]), body.splitlines(keepends=True))
    if errors and is_required and not tables:
        raise errors[0]
    return tables, notes


def _build_change_table(
    results: Results, baseline: Results, metric: Metric, title: str
) -> PaperTable:
    def format_change(change: float | None) -> str:
        return "+" * (change is not None and change > 0) + format_value(change, metric)

    def build_row(row: ScoreChange) -> list[str]:
        change = None if row.result is None or row.baseline is None else row.result - row.baseline
        return [
            format_structure(row.structure),
            format_value(row.baseline, metric),
            format_value(row.result, metric),
            format_change(change),
            "–" if row.interval[0] is None else " to ".join(map(format_change, row.interval)),
            _format_case_count(row.n, row.miss_count),
        ]

    level = f"{format_confidence_level(results.protocol.comparison.alpha)} interval"
    return PaperTable(
        f"{title} over n paired cases, worst change first; {metric.better} is better.",
        ["structure", "baseline", "result", "change", level, "n"],
        list(map(build_row, compute_score_changes(results, baseline, metric.name))),
    )


def _build_score_table(results: Results, metric: Metric, title: str) -> PaperTable:
    summary, name = results.statistics, metric.name
    rows = [
        [
            format_structure(structure),
            format_interval(estimate.value, *estimate.ci95, metric),
            _format_case_count(estimate.n, estimate.n_missed),
        ]
        for structure, entry in summary.structures.items()
        for estimate in [entry.get_estimate(name)]
    ]
    if len(rows) > 1:
        miss_count = (summary.macro_n_missed or {}).get(name)
        case_count = _format_case_count(summary.macro_n.get(name, 0), miss_count)
        rows.insert(0, [MACRO, format_value(summary.macro[name], metric), case_count])
    return PaperTable(
        f"{title} over n cases, with 95% intervals; {metric.better} is better.",
        ["structure", "result", "n"],
        rows,
    )


def _format_case_count(case_count: int, miss_count: int | None) -> str:
    return f"{case_count:,}" + (f" ({miss_count:,} missed)" if miss_count else "")
