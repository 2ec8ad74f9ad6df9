"""The report of one run."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from segeval.aggregation.formatting import (
    format_value,
    format_with_unit,
    select_headline_metrics,
)
from segeval.analysis.error_costs import measure_error_costs
from segeval.analysis.error_summary import load_error_summary, summarise_errors
from segeval.analysis.grades import GRADES, UNGRADED, Grades
from segeval.errors import UsageError
from segeval.io.file_roles import list_non_role_words
from segeval.protocol.analysis_sections import ReportRules
from segeval.report import feature_charts, headlines, run_charts
from segeval.report.dates import get_document_date
from segeval.report.feature_sections import build_feature_sections, build_scored_cases_section
from segeval.report.markup import PaperTable
from segeval.report.methods import describe_run_methods
from segeval.report.page import Page, ReportSection
from segeval.report.planes import Window
from segeval.report.row_data import build_row_columns, encode_columns
from segeval.report.worst_cases import WorstCase, render_worst_cases, select_worst_cases
from segeval.results.results import Results
from segeval.scoring.rows import Status
from segeval.storage.locations import redact_findings

_MAX_VOLUME_CHARTS, _MAX_EXPANDED_CHARTS = 30, 6
_MAX_DIAGNOSED_CASES = 100  # a report of more shows error types only after `diagnose`


def build_run_page(
    results: Results,
    rules: ReportRules,
    *,
    pictures: int | None,
    images: Path | None,
    window: Window | None,
    jobs: int | None,
) -> Page:
    """Build the report of `results`, with thumbnails of at most `pictures` rows, if given.

    `images` locates the scans, `window` overrides their default (level, width), and `jobs` is the
    number of workers that render thumbnails.
    """
    summary, table, protocol = results.statistics, results.table, results.protocol
    grades = Grades.from_results(results, rules)
    metrics = select_headline_metrics([metric.name for metric in protocol.case_metrics])
    worst = render_worst_cases(
        results, select_worst_cases(results, grades, pictures), images, window, jobs
    )
    structure_order = grades.worst_structures
    worst.sort(
        key=lambda w: (
            not grades.exceeds_limit[w.case, w.structure],
            structure_order.index(w.structure),
        )
    )
    findings = redact_findings(summary.findings, results.locations)
    extras = {
        "summary": summary,
        "date": get_document_date(),
        "metrics": {
            protocol.definitions[name]: format_with_unit(name, summary.units)
            for name in select_headline_metrics(protocol.metrics)
        },
        "grades": GRADES,
        "headline": list(headlines.build_run_headlines(results, grades, findings)),
        "structure_order": [(index, table.structures[index]) for index in structure_order],
        "severities": grades.structure_severity.tolist(),
        "has_unscored_rows": grades.is_unscored.any(axis=0).tolist(),
        "omitted_row_count": int(grades.exceeds_limit.sum())
        - sum(grades.exceeds_limit[w.case, w.structure] for w in worst),
        "grade_counts": [grades.count_grades(index) for index in range(len(table.structures))],
        "grade_totals": grades.count_grades(),
        "kinds": grades.kinds,
        "unit": summary.length_unit,
        "worst": [_build_case_card(results, grades, w, metrics) for w in worst if not w.is_compact],
        "compact": [_build_case_card(results, grades, w, metrics) for w in worst if w.is_compact],
        "rows": encode_columns(build_row_columns(results, grades)),
    }
    sections = (
        [
            *build_scored_cases_section(results, grades),
            *_build_error_type_section(results, jobs, may_read_inputs=pictures != 0),
            *_build_score_sections(results, grades, rules, metrics),
            *_build_volume_sections(results, rules),
            *build_feature_sections(results, metrics),
        ]
        if table.structures
        else []
    )
    methods = describe_run_methods(summary, by_patient=table.patients is not None)
    return Page(
        "run.html",
        _build_title(results),
        protocol,
        summary.units,
        findings,
        methods,
        sections,
        extras,
    )


def _build_title(results: Results) -> str:
    """Return the title, with the predictions' or results' directory name unless it is generic."""
    names = [
        Path(results.statistics.provenance.predictions or "").name,
        results.directory and results.directory.resolve().name,
    ]
    descriptive_names = [
        n for n in names if n and (set(list_non_role_words(n)) - {"segeval"} or re.search(r"\d", n))
    ]
    return (
        f"Segmentation report: {descriptive_names[0]}"
        if descriptive_names
        else "Segmentation report"
    )


def _build_error_type_section(
    results: Results, jobs: int | None, may_read_inputs: bool
) -> Iterator[ReportSection]:
    """Yield the section on error types, from errors.json or else, for a small cohort, from the inputs."""
    summary = load_error_summary(results)
    if summary is None and may_read_inputs and len(results.table.cases) <= _MAX_DIAGNOSED_CASES:
        try:
            summary = summarise_errors(results, measure_error_costs(results, jobs, None))
        except UsageError:  # the inputs are gone, or the scores are means over raters
            return
    if summary is None:
        yield ReportSection(
            "Error types", "Run segeval diagnose first, and this report shows them."
        )
    elif charts := list(feature_charts.plot_error_costs(summary)):
        text = (
            "Each false voxel has one type. A bar is what the structure's mean would gain if only that "
            "type were corrected, so the bars need not add up to a perfect score."
        )
        yield ReportSection("Error types", text, charts)


def _build_score_sections(
    results: Results, grades: Grades, rules: ReportRules, metrics: list[str]
) -> Iterator[ReportSection]:
    """Yield the sections on distributions and grades for the headline `metrics`."""
    if metrics:
        yield ReportSection(
            "Distributions",
            "Each point is a case and the bar is the median. A cross is a structure that was missed or "
            "invented, or a case that could not be scored.",
            [
                chart
                for metric in metrics
                for chart in run_charts.plot_distributions(results, grades, metric)
            ],
        )
    if any(grades.count_grades()):
        rows = [
            [r.name, r.meaning, f"{count:,}"]
            for r, count in zip(GRADES, grades.count_grades(), strict=True)
        ]
        yield ReportSection(
            "Overlap and boundary",
            "Dice measures the shared volume, and HD95 how far the worst twentieth of the surface strays. "
            "The limits come from the protocol and are no clinical standard.",
            list(run_charts.plot_dice_against_hd95(results, grades, rules)),
            [PaperTable("", ["reading", "meaning", "rows"], rows, 2)],
        )


def _build_volume_sections(results: Results, rules: ReportRules) -> Iterator[ReportSection]:
    """Yield the sections on the volumes of all structures together, and of each."""
    biases = [
        [name, str(bias.n), f"{bias.bias:+.1f}%", f"±{bias.half_width:.1f}%" if bias.n > 1 else "–"]
        for name, bias in zip(
            results.table.structures, run_charts.compute_volume_biases(results), strict=True
        )
        if bias.n
    ]
    yield ReportSection(
        "Volume",
        "Low precision means that too much was segmented, and low recall too little. "
        "Each point is one structure in one case. The plots and the table leave out the cases in "
        "which either side lacks the structure. A bias is in per cent of the mean of both volumes.",
        [
            run_charts.plot_precision_recall(results),
            run_charts.plot_volume_agreement(results, rules),
        ],
        [PaperTable("", ["structure", "n", "bias", "limits of agreement"], biases)],
    )
    if charts := list(run_charts.plot_bland_altman(results, _MAX_VOLUME_CHARTS)):
        yield ReportSection(
            "Volume by structure",
            "Each point is a case in which both sides have the structure. The dashed limits are "
            "1.96 standard deviations from the bias."
            + f" The workbook has any past the first {_MAX_VOLUME_CHARTS}."
            * (len(charts) == _MAX_VOLUME_CHARTS),
            charts,
            has_collapsed_charts=len(charts) > _MAX_EXPANDED_CHARTS,
        )


def _build_case_card(
    results: Results, grades: Grades, worst: WorstCase, metrics: list[str]
) -> dict[str, Any]:
    """Return the template variables for one worst-case card in run.html.

    The keys are `case`, `structure`, `status`, `grade` (None if ungraded), `values` (formatted, by
    heading), `row` (flat table index), `has_lesion_errors`, `criterion`, `thumbnail`, `layers` and
    `notes`.
    """
    table, cell = results.table, (worst.case, worst.structure)
    grade_index = int(grades.cells[cell])
    return {
        "case": table.cases[worst.case],
        "structure": table.structures[worst.structure],
        "status": Status(table.statuses[cell]).display_name,
        "grade": None if grade_index == UNGRADED else grade_index,
        "values": {
            format_with_unit(m, results.statistics.units): format_value(
                table.column(m)[cell], results.protocol.definitions[m]
            )
            for m in metrics
        }
        | ({} if "dice" in metrics else {"dice": format_value(grades.dice_scores[cell])}),
        "row": worst.case * len(table.structures) + worst.structure,
        "has_lesion_errors": bool(grades.lesion_severity[cell]),
        "criterion": worst.score.criterion.value,
        "thumbnail": worst.thumbnail,
        "layers": worst.layers,
        "notes": worst.notes,
    }
