"""The sections of a run's report that only some results have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from segeval.aggregation.formatting import (
    format_interval,
    format_value,
    format_with_count,
    format_with_unit,
)
from segeval.aggregation.subgroups import list_subgroup_columns
from segeval.aggregation.summary import Group, Means, RawSummary, Summary, VariantMeans
from segeval.analysis.grades import Grades
from segeval.errors import format_list
from segeval.report import feature_charts
from segeval.report.markup import PaperTable
from segeval.report.page import ReportSection
from segeval.results.results import Results
from segeval.stats.descriptive import compute_nan_mean
from segeval.storage import output_files

_MAX_LESION_CHARTS = 6
_MAX_GROUP_COLUMNS = 6
_PENALTY_TEXT = (
    "{} counts a missing or unreadable prediction at the worst possible value, which can be huge: "
    "for a number of false lesions, it is the number of voxels in the image."
)


def build_scored_cases_section(results: Results, grades: Grades) -> Iterator[ReportSection]:
    """Yield the means without the unscored rows, if there are both scored and unscored rows."""
    metrics, table = results.protocol.case_metrics, results.table
    if not (metrics and grades.is_unscored.any()) or grades.is_unscored.all():
        return
    columns = []
    for metric in metrics:
        values = np.where(grades.is_unscored, np.nan, table.column(metric.name))
        means, counts = compute_nan_mean(values, 0).tolist(), (~np.isnan(values)).sum(0).tolist()
        columns.append(
            [format_with_count(mean, n, metric) for mean, n in zip(means, counts, strict=True)]
        )
    header = ["structure", *(format_with_unit(m.name, results.statistics.units) for m in metrics)]
    yield ReportSection(
        "Scored cases only",
        "Plain means over the n cases that could be scored. They flatter a model that fails on hard "
        f"cases, so do not publish them alone. {_PENALTY_TEXT.format('Every other mean')}",
        tables=[PaperTable("", header, list(zip(table.structures, *columns, strict=True)))],
    )


def build_feature_sections(results: Results, metrics: list[str]) -> Iterator[ReportSection]:
    """Yield a section for each optional feature that `results` have, such as lesions or raters."""
    yield from _build_metric_sections(results, metrics)
    yield from _build_lesion_section(results.statistics)
    yield from _build_curve_sections(results)
    yield from _build_variant_sections(results.statistics, metrics)
    yield from _build_subgroup_section(results, metrics)
    yield from _build_confusion_section(results)


def _build_metric_sections(results: Results, metrics: list[str]) -> Iterator[ReportSection]:
    """Yield the tables of the case metrics that are not in `metrics`, and of the cohort metrics."""
    summary = results.statistics
    if other_metrics := [
        metric for metric in results.protocol.case_metrics if metric.name not in metrics
    ]:
        rows = [
            [
                name,
                *(
                    format_with_count(e.value, e.n, m, e.n_missed)
                    for m in other_metrics
                    for e in [entry.get_estimate(m.name)]
                ),
            ]
            for name, entry in summary.structures.items()
        ]
        header = [
            "structure",
            *(format_with_unit(metric.name, summary.units) for metric in other_metrics),
        ]
        penalty_text = f" {_PENALTY_TEXT.format('Each')}" if results.unscored else ""
        yield ReportSection(
            "Further metrics",
            f"Means over n cases.{penalty_text}",
            tables=[PaperTable("", header, rows)],
        )
    if cohort_metrics := results.protocol.cohort_metrics:
        rows = [
            [
                name,
                format_with_unit(metric.name, summary.units),
                str(entry.n),
                format_interval(entry.value, *entry.ci95, metric),
            ]
            for name, structure_summary in summary.structures.items()
            for metric in cohort_metrics
            for entry in [structure_summary.get_estimate(metric.name)]
        ]
        table = PaperTable("", ["structure", "metric", "n", "value"], rows, 2)
        yield ReportSection(
            "Cohort metrics",
            "Each has one value over n cases, with its 95% interval.",
            tables=[table],
        )


def _build_lesion_section(summary: Summary) -> Iterator[ReportSection]:
    """Yield the lesion counts and their charts, if lesions were scored."""
    if lesions := summary.lesions:
        rows = [
            [
                name,
                *map(str, (entry.tp, entry.fn, entry.fp)),
                *(
                    f"{format_value(side.per_case)} (n={side.cases})"
                    for side in entry.false_positives.values()
                ),
            ]
            for name, entry in lesions.items()
        ]
        header = [
            "structure",
            "found",
            "missed",
            "false",
            "false per case with lesions",
            "false per case without",
        ]
        charted = enumerate(list(lesions.items())[:_MAX_LESION_CHARTS], start=1)
        yield ReportSection(
            "Lesions",
            f"The first {_MAX_LESION_CHARTS} structures have charts."
            * (len(rows) > _MAX_LESION_CHARTS),
            [feature_charts.plot_lesions_by_size(n, i, e) for i, (n, e) in charted],
            [PaperTable("", header, rows)],
        )


def _build_curve_sections(results: Results) -> Iterator[ReportSection]:
    """Yield the FROC and reliability curves that `results` have."""
    if sheet := results.sheets.get(output_files.FROC):
        text = "Each step lowers the confidence that a lesion needs."
        yield ReportSection("Detection", text, list(feature_charts.plot_froc(sheet.rows())))
    if sheet := results.sheets.get(output_files.RELIABILITY):
        text = "A point below the diagonal is overconfident. Its area grows with its bin's voxels."
        yield ReportSection(
            "Calibration", text, list(feature_charts.plot_reliability(sheet.rows()))
        )


def _build_variant_sections(summary: Summary, metrics: list[str]) -> Iterator[ReportSection]:
    """Yield `metrics` by rater, by threshold and before post-processing, where `summary` has them."""
    if summary.raters:
        text = (
            "The report's scores are the mean of these. Its thumbnails show the raters' majority."
        )
        yield ReportSection(
            "Raters", text, tables=[_build_macro_table(summary, "rater", summary.raters, metrics)]
        )
    if summary.sweep:
        text = "A threshold chosen on these cases will look better here than on new ones."
        steps = {f"{step.threshold:g}": step for step in summary.sweep}
        charts = [
            feature_charts.plot_threshold_sweep(summary, summary.sweep, metric)
            for metric in metrics
        ]
        if summary.sweep[0].false_lesions:
            charts.append(feature_charts.plot_false_lesion_sweep(summary, summary.sweep))
        yield ReportSection(
            "Thresholds", text, charts, [_build_macro_table(summary, "threshold", steps, metrics)]
        )
    if summary.raw:
        charts = [
            feature_charts.plot_raw_against_processed(summary, summary.raw, metric)
            for metric in metrics
        ]
        table = _build_macro_table(
            summary, "", {"raw": summary.raw, "post-processed": summary}, metrics
        )
        yield ReportSection(
            "Post-processing",
            "Everything else in this report is after post-processing.",
            charts,
            [table],
        )


def _build_subgroup_section(results: Results, metrics: list[str]) -> Iterator[ReportSection]:
    """Yield `metrics` and the cohort metrics by subgroup, if there are subgroups."""
    summary = results.statistics
    # Older results may have groups for columns that are now treated as identifying.
    shareable = list_subgroup_columns(results.table, summary.protocol)
    by_column = {name: entry for name, entry in (summary.groups or {}).items() if name in shareable}
    if columns := list(by_column.items())[:_MAX_GROUP_COLUMNS]:
        shown_metrics = [*metrics, *(metric.name for metric in results.protocol.cohort_metrics)]
        charts = [
            feature_charts.plot_subgroups(summary, column, groups, number, metric)
            for number, (column, groups) in enumerate(columns, start=1)
            for metric in metrics
        ]
        tables = [
            _build_subgroup_table(summary, column, groups, shown_metrics)
            for column, groups in columns
        ]
        omitted_columns = list(by_column)[_MAX_GROUP_COLUMNS:]
        text = f" Only summary.json has {format_list(omitted_columns)}." if omitted_columns else ""
        yield ReportSection(
            "Subgroups",
            f"Macro averages over n cases, with 95% intervals. The dashed line is the whole cohort.{text}",
            charts,
            tables,
        )


def _build_confusion_section(results: Results) -> Iterator[ReportSection]:
    """Yield the confusion matrix and its measures, if they were computed."""
    if classes := results.statistics.classes:
        rows = [
            [
                name.replace("_", " "),
                str(classes.n.get(name, "")),
                format_value(mean),
                format_value(classes.pooled[name]),
            ]
            for name, mean in classes.mean.items()
        ]
        chart = feature_charts.plot_confusion_matrix(
            _rename_confusion_classes(classes.confusion, results), results.table.structures
        )
        table = PaperTable("", ["measure", "n", "mean of cases", "pooled"], rows)
        yield ReportSection(
            "Confusion", "Which label the voxels of each structure were given.", [chart], [table]
        )


def _build_subgroup_table(
    summary: Summary, column: str, groups: Mapping[str, Group], metrics: list[str]
) -> PaperTable:
    """Return `_build_macro_table` of `groups`, with the interval after each value that has one."""
    table = _build_macro_table(summary, column, groups, metrics)

    def append_interval(cell: str, group: Group, name: str) -> str:
        metric, (low, high) = summary.protocol.definitions[name], group.get_macro_interval(name)
        bounds = f", {format_value(low, metric)} to {format_value(high, metric)}"
        return cell if low is None else cell + bounds

    rows = [
        [name, *(append_interval(cell, group, m) for cell, m in zip(cells, metrics, strict=True))]
        for (name, *cells), group in zip(table.rows, groups.values(), strict=True)
    ]
    return table._replace(rows=rows)


def _build_macro_table(
    summary: Summary,
    heading: str,
    means_by_name: Mapping[str, Means | RawSummary | VariantMeans],
    metrics: list[str],
) -> PaperTable:
    """Return a table of macro `metrics` with a row per `means_by_name` entry, under `heading`."""
    definitions = summary.protocol.definitions
    rows = [
        [
            name or "(none)",
            *(
                format_with_count(
                    part.macro[m],
                    part.macro_n.get(m),
                    definitions[m],
                    (part.macro_n_missed or {}).get(m),
                )
                for m in metrics
            ),
        ]
        for name, part in means_by_name.items()
    ]
    return PaperTable(
        "", [heading, *(f"macro {format_with_unit(m, summary.units)}" for m in metrics)], rows
    )


def _rename_confusion_classes(
    confusion: dict[str, dict[str, int]], results: Results
) -> dict[str, dict[str, int]]:
    """Return `confusion` with label numbers replaced by structure names, or else by "label N"."""
    structures = results.protocol.structures or {}
    names = {
        str(s.reference[0]): n
        for n, s in structures.items()
        if len(s.reference) == 1 and s.reference == s.prediction
    }

    def get_class_name(label: str) -> str:
        return (
            label
            if label in results.table.structures or not label.isdecimal()
            else names.get(label, f"label {label}")
        )

    return {
        get_class_name(a): {get_class_name(b): voxels for b, voxels in row.items()}
        for a, row in confusion.items()
    }
