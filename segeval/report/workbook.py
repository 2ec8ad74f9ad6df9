"""A run's results as an Excel workbook."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, time
from typing import Any

import numpy as np
import xlsxwriter

from segeval.aggregation.formatting import format_value
from segeval.aggregation.subgroups import get_shareable_columns
from segeval.aggregation.summary import Verdict
from segeval.analysis.subgroup_results import list_stored_subgroups
from segeval.diagnostics.mask_names import pivot_matching_records
from segeval.errors import UsageError
from segeval.report.dates import get_document_date
from segeval.report.gate_files import format_gate_headline
from segeval.report.methods import describe_run_methods, describe_unscored_cases
from segeval.report.volume_differences import VolumeDifferences, compute_volume_differences
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES, Status
from segeval.storage.locations import redact_findings
from segeval.storage.output_files import MATCHING

_MAX_ROWS = 1 << 20
_MAX_CHARTS, _ROWS_PER_CHART = 200, 16
_SUMMARY_HEADER = (
    "structure", "metric", "unit", "n", "mean ± SD", "median (Q1–Q3)",
    "missed or spurious", "missing or error",
    "mean", "SD", "median", "Q1", "Q3", "min", "max", "95% CI from", "95% CI to",
)  # fmt: skip
_GATES_HEADER = ("verdict", "structure", "criterion", "value", "limit", "details")
_SUBGROUPS_HEADER = (
    "subgroup",
    "value",
    "structure",
    "metric",
    "n",
    "mean",
    "95% CI from",
    "95% CI to",
)
_ONE_SIDED = (Status.MISSED, Status.SPURIOUS)
_OPTIONS = {
    "in_memory": True,
    # Write names such as =A1 or 007 as text.
    "strings_to_formulas": False,
    "strings_to_urls": False,
}


def render_workbook(results: Results) -> bytes:
    """Return `results` as an .xlsx file. Raises UsageError if the rows exceed Excel's limit."""
    table, stream = results.table, io.BytesIO()
    date = get_document_date()
    if table.statuses.size >= _MAX_ROWS:
        raise UsageError(
            f"{table.statuses.size:,} rows are more than Excel can show. Use cases.csv."
        )
    with xlsxwriter.Workbook(stream, _OPTIONS) as book:
        # Without a time of day, the same results give the same bytes on the same date.
        book.set_properties({"created": datetime.combine(date, time())})
        _add_sheet(book, "Summary", _SUMMARY_HEADER, _build_summary_rows(results, date.isoformat()))
        if verdict := results.statistics.gates:
            _add_sheet(book, "Gates", _GATES_HEADER, _build_gate_rows(verdict))
        if subgroup_rows := list(_build_subgroup_rows(results)):
            _add_sheet(book, "Subgroups", _SUBGROUPS_HEADER, subgroup_rows)
        shareable_table = replace(
            table, case_columns=get_shareable_columns(table, results.protocol)
        )
        _add_sheet(book, "Rows", shareable_table.header, shareable_table.records())
        if matching := results.sheets.get(MATCHING):
            _add_sheet(
                book, "Matching", *pivot_matching_records(list(map(list, matching.records())))
            )
        _add_bland_altman_sheet(
            book, list(compute_volume_differences(table)), results.statistics.units["ref_volume_ml"]
        )
        methods = _add_sheet(book, "Methods", ("topic", "text"), _build_methods_rows(results))
        methods.set_column(1, 1, 120, book.add_format({"text_wrap": True, "valign": "top"}))
    return stream.getvalue()


def _add_sheet(book: Any, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Any:
    """Add and return the worksheet `name`, with a bold frozen `header` above `rows`."""
    sheet, bold = book.add_worksheet(name), book.add_format({"bold": True})
    sheet.add_write_handler(str, _write_text)
    sheet.write_row(0, 0, header, bold)
    for number, row in enumerate(rows, start=1):
        sheet.write_row(number, 0, row)
    sheet.freeze_panes(1, 1)
    sheet.autofit()
    return sheet


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> int:
    """Write `text` as a string cell. XlsxWriter otherwise treats {=A1} as a formula."""
    return sheet.write_string(row, column, text, *style)


def _build_summary_rows(results: Results, date: str) -> Iterator[list[Any]]:
    """Yield `_SUMMARY_HEADER` rows by structure and metric, then macro averages, `date` and notes."""
    summary, metrics = results.statistics, results.protocol.definitions
    for statuses, (structure, structure_summary) in zip(
        results.table.statuses.T, summary.structures.items(), strict=True
    ):
        penalised = [int(np.isin(statuses, kind).sum()) for kind in (_ONE_SIDED, FAILURE_STATUSES)]
        for name, metric in metrics.items():
            key_cells = [structure, name, summary.units[name]]
            if not (statistics := structure_summary.metrics.get(name)):
                estimate = structure_summary.get_estimate(name)
                yield [
                    *key_cells,
                    estimate.n,
                    format_value(estimate.value, metric),
                    None,
                    *penalised,
                    estimate.value,
                    *[None] * 6,
                    *estimate.ci95,
                ]
                continue
            mean, std, median, q1, q3 = (
                format_value(v, metric)
                for v in (
                    statistics.mean,
                    statistics.std,
                    statistics.median,
                    statistics.q1,
                    statistics.q3,
                )
            )
            texts = f"{mean} ± {std}", f"{median} ({q1} to {q3})"
            numbers = (
                statistics.mean,
                statistics.std,
                statistics.median,
                statistics.q1,
                statistics.q3,
                statistics.min,
                statistics.max,
                *statistics.ci95,
            )
            yield [*key_cells, statistics.n, *texts, *penalised, *numbers]
    for name, value in summary.macro.items():
        key_cells = ["macro", name, summary.units[name]]
        yield [
            *key_cells,
            summary.macro_n.get(name),
            format_value(value, metrics[name]),
            *[None] * 3,
            value,
        ]
    yield [f"Written on {date} (UTC)."]
    for name, miss_count in (summary.macro_n_missed or {}).items():
        if miss_count:
            yield [f"The macro average of {name} omits misses: {miss_count:,}."]
    if summary.unaccepted_findings:
        yield [f"SUSPECTED MISREADING: {', '.join(summary.unaccepted_findings)}. See Methods."]
    if summary.failed_metrics:
        yield [f"INCOMPLETE: {', '.join(summary.failed_metrics)} failed. See Methods."]
    if results.unscored:
        yield [f"INCOMPLETE: {describe_unscored_cases(summary)} See Methods."]
    if summary.gates:
        yield [f"{format_gate_headline(summary.gates)} See Gates."]
    elif summary.skipped_gates:
        yield ["Gates were not checked: the run had --no-gates."]
    else:
        yield ["No gates: the protocol sets no criteria to pass."]


def _build_subgroup_rows(results: Results) -> Iterator[list[Any]]:
    """Yield `_SUBGROUPS_HEADER` rows: each subgroup's structures, and then their macro average."""
    for column in list_stored_subgroups(results):
        for value, group in (results.statistics.groups or {})[column].items():
            for name in results.protocol.metrics:
                for structure, entry in group.structures.items():
                    estimate = entry.get_estimate(name)
                    yield [
                        column,
                        value,
                        structure,
                        name,
                        estimate.n,
                        estimate.value,
                        *estimate.ci95,
                    ]
                macro_cells = group.macro_n.get(name), group.macro[name]
                yield [column, value, "macro", name, *macro_cells, *group.get_macro_interval(name)]


def _build_gate_rows(verdict: Verdict) -> Iterator[list[Any]]:
    """Yield one row per check, failures first, and then the overall verdict."""
    for check in sorted(verdict.checks, key=lambda check: check.passed):
        outcome = "passed" if check.passed else "FAILED"
        yield [outcome, check.structure, check.name, check.value, check.limit, check.message]
    yield [format_gate_headline(verdict)]


def _build_methods_rows(results: Results) -> Iterator[list[str]]:
    """Yield [topic, text] rows: case counts, the methods paragraph and redacted findings."""
    cases = results.statistics.cases
    counts = (
        f"{cases.scored} of {cases.total} scored, {cases.missing} missing, {cases.error} in error"
    )
    yield [
        "cases",
        counts + (f"; a subset, with {cases.left_out} left out" if cases.left_out else ""),
    ]
    yield ["methods", describe_run_methods(results.statistics, results.table.patients is not None)]
    for finding in redact_findings(results.findings, results.locations):
        case = f"{finding.case}: " if finding.case else ""
        yield [f"{finding.level} ({finding.code})", case + finding.message]


def _add_bland_altman_sheet(book: Any, structures: list[VolumeDifferences], unit: str) -> None:
    """Add a sheet with the points of `structures`, and at most `_MAX_CHARTS` scatter charts."""
    name, first = "Bland-Altman", 1
    header = (
        "structure",
        "case",
        f"mean ({unit})",
        f"prediction − reference ({unit})",
        "lower limit",
        "bias",
        "upper limit",
    )
    rows = (
        [entry.structure, *point, *limits_and_bias]
        for entry in structures
        for limits_and_bias in [entry.limits_and_bias]
        for point in zip(entry.cases, entry.means.tolist(), entry.differences.tolist(), strict=True)
    )
    sheet = _add_sheet(book, name, header, rows)
    for number, entry in enumerate(structures[:_MAX_CHARTS]):
        chart, last = book.add_chart({"type": "scatter"}), first + len(entry.cases) - 1
        for column in range(3, len(header)):
            line = {"color": "black", "width": 1, "dash_type": "solid" if column == 5 else "dash"}
            style = (
                {"marker": {"type": "circle"}}
                if column == 3
                else {"marker": {"type": "none"}, "line": line}
            )
            cells = {
                "categories": [name, first, 2, last, 2],
                "values": [name, first, column, last, column],
            }
            chart.add_series(cells | style)
        chart.set_title({"name": [name, first, 0]})
        chart.set_x_axis({"name": header[2], "label_position": "low"})
        chart.set_y_axis({"name": header[3], "major_gridlines": {"visible": False}})
        chart.set_legend({"none": True})
        sheet.insert_chart(1 + number * _ROWS_PER_CHART, len(header) + 1, chart)
        first = last + 1
