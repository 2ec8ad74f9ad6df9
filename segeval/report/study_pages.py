"""The reports of a comparison and of an agreement study."""

from __future__ import annotations

from dataclasses import replace

from segeval.aggregation.formatting import format_value, format_with_unit, select_headline_metrics
from segeval.analysis.checkpoints import parse_checkpoint_numbers, parse_metadata_numbers
from segeval.errors import format_count
from segeval.report import claims, headlines, methods, paper_tables, study_charts
from segeval.report.agreement_claims import build_claim_tables, build_subgroup_tables
from segeval.report.dates import get_document_date
from segeval.report.distribution_charts import plot_distributions, split_structures
from segeval.report.figures import Chart, share_x_limits
from segeval.report.markup import MAX_NUMERIC_COLUMNS, PaperTable
from segeval.report.metadata_table import build_metadata_table
from segeval.report.page import Page, ReportSection
from segeval.report.paper_selection import select_paper_metrics
from segeval.results.studies import Agreement, Comparison, Study

_MAX_CHARTED_PAIRS = 3
_MAX_EXPANDED_PAGES = 2  # of the distributions
_MAX_EXPANDED_MODELS = 10  # with more, the charts that list every model are collapsed


def _build_study_page(
    study: Study, title: str, headline: list[str], methods_text: str, sections: list[ReportSection]
) -> Page:
    """Return the `study.html` page with the protocol, units and findings of `study`."""
    return Page(
        "study.html",
        title,
        study.protocol,
        study.units,
        study.findings,
        methods_text,
        sections,
        {"headline": headline, "date": get_document_date()},
    )


def _build_distribution_section(study: Comparison) -> ReportSection:
    """Return the section with the figure of the models' distributions."""
    text = "Each model's values over the cases. All structures share a metric's axis."
    if max(study.runs.values()) > 1:
        text += " A model's runs are averaged within each case."
    if (shown_count := sum(map(len, split_structures(study)))) < len(study.structures):
        text += (
            f" These are the first {shown_count:,} of {len(study.structures):,} structures; "
            "models.csv has all of them."
        )
    charts = plot_distributions(study)
    is_long = len(study.runs) > _MAX_EXPANDED_MODELS or len(charts) > _MAX_EXPANDED_PAGES
    return ReportSection("Distributions", text, charts, has_collapsed_charts=is_long)


def _build_ranking_section(study: Comparison) -> ReportSection:
    """Return the section with the leaderboard and the stability of its ranks."""
    return ReportSection(
        "Ranking",
        "The cross is the rank on these cases. A disc's area is how often a model takes that "
        "rank when the cases are resampled. Tied models share the best rank.",
        [
            study_charts.plot_rank_stability(scheme, ranking)
            for scheme, ranking in study.rankings.items()
        ],
        [paper_tables.build_ranking_table(study)],
        has_collapsed_charts=len(study.runs) > _MAX_EXPANDED_MODELS,
    )


def _build_score_section(study: Comparison) -> ReportSection:
    """Return the section with each model's means, in rows if the models outnumber the structures."""
    tables = paper_tables.build_model_tables(study, select_paper_metrics(study))
    if len(study.runs) > max(MAX_NUMERIC_COLUMNS, len(study.structures)):
        tables = [_transpose_model_table(study, table) for table in tables]
    metadata_tables = [build_metadata_table(study.metadata)] if study.metadata else []
    return ReportSection("Scores", tables=[*metadata_tables, *tables])


def _transpose_model_table(study: Comparison, table: PaperTable) -> PaperTable:
    """Return `table` from `build_model_tables` with a row per model, in the order of the ranking."""
    header, sample_sizes, *rows = zip(table.header, *table.rows, strict=True)
    rows_by_model = {row[0]: row for row in rows}
    ranked_rows = [rows_by_model[rank.model] for rank in study.leaderboard]
    return PaperTable(table.caption, ["model", *header[1:]], [sample_sizes, *ranked_rows])


def _plot_differences(study: Comparison, pairs: list[list[str]], metrics: list[str]) -> list[Chart]:
    """Return a chart for each of `pairs` and `metrics`. Those of one metric share their axis."""
    charts = [
        study_charts.plot_paired_differences(study, a, b, metric, number)
        for number, (a, b) in enumerate(pairs, start=1)
        for metric in metrics
    ]
    for index in range(len(metrics)):
        share_x_limits(charts[index :: len(metrics)])
    return charts


def _build_claim_sections(study: Comparison, charted_models: list[str]) -> list[ReportSection]:
    """Return the section with several claims and with the subgroups of `charted_models`, if any."""
    subgroups = [
        replace(group, primary=[claim for claim in group.primary if claim.b in charted_models])
        for group in study.subgroups
    ]
    subgroup_table = claims.build_subgroup_claim_table(replace(study, subgroups=subgroups))
    tables = [table for table in (claims.build_claim_table(study), subgroup_table) if table]
    is_abridged = subgroup_table and any(claim.b not in charted_models for claim in study.primary)
    text = "Subgroups are shown for the first-ranked models; subgroups.csv has all of them."
    title = "Primary endpoint" if study.primary[1:] else "Primary endpoint by subgroup"
    section = ReportSection(title, text if is_abridged else "", tables=tables)
    return [section] if tables else []


def _build_pair_sections(
    study: Comparison, reference_model: str, others: list[str], metrics: list[str]
) -> tuple[ReportSection, ReportSection]:
    """Return the differences between `reference_model` and `others`, and the most changed cases."""
    baseline = study.protocol.comparison.baseline
    directions = {frozenset((row.a, row.b)): [row.a, row.b] for row in study.pairs}
    pairs = [directions[frozenset((reference_model, other))] for other in others]
    pair_text = (
        f"The first-ranked models minus the baseline, {baseline}, with 95% intervals."
        if baseline
        else f"{reference_model} against the models that follow it in the ranking, with 95% intervals."
    )
    rows = [row for row in study.pairs if [row.a, row.b] in pairs and row.metric in metrics]
    changed_rows = [
        [
            row.structure,
            format_with_unit(row.metric, study.units),
            case,
            f"{row.a} → {row.b}",
            " → ".join(
                format_value(value, study.protocol.definitions[row.metric]) for value in values
            ),
        ]
        for row in rows
        for case, *values in row.changed_most[:1]
    ]
    return (
        ReportSection(
            "Paired differences",
            f"{pair_text} A filled point has a significant test, after Holm's correction. Whether "
            "it favours the first-named model is shown by W/T/L. "
            "comparison.csv has all tested pairs and metrics.",
            _plot_differences(study, pairs, metrics),
            [paper_tables.build_difference_table(study, rows)],
        ),
        ReportSection(
            "Cases that changed most",
            tables=[
                PaperTable("", ["structure", "metric", "case", "models", "values"], changed_rows, 4)
            ],
        ),
    )


def build_comparison_page(study: Comparison) -> Page:
    """Build the report of a comparison, or only its scores if there is one model."""
    study = paper_tables.orient_pairs(study)
    scores, distributions = _build_score_section(study), _build_distribution_section(study)
    if len(study.runs) == 1:
        ((name, runs),) = study.runs.items()
        headline = f"{format_count(runs, 'run')} of {name} on {format_count(study.cases, 'case')}."
        return _build_study_page(
            study,
            "Runs of one model",
            [headline],
            methods.describe_comparison_methods(study),
            [distributions, scores],
        )
    metrics, models = select_headline_metrics(study.tested), list(study.runs)
    ranked_models = [row.model for row in study.leaderboard]
    reference_model = study.protocol.comparison.baseline or ranked_models[0]
    others = [model for model in ranked_models if model != reference_model][:_MAX_CHARTED_PAIRS]
    differences, changed_cases = _build_pair_sections(study, reference_model, others, metrics)
    sections = [
        *_build_claim_sections(study, [reference_model, *others]),
        *([_build_ranking_section(study)] if study.has_informative_ranking else []),
        distributions,
        differences,
        scores,
        changed_cases,
    ]
    axis_label, numbers = parse_metadata_numbers(study.metadata or {})
    if numbers := numbers or parse_checkpoint_numbers(models):
        charts = [study_charts.plot_checkpoints(study, numbers, m, axis_label) for m in metrics]
        sections.insert(
            0, ReportSection("Checkpoints", "A ring marks each one that ranks first.", charts)
        )
    paragraphs = list(headlines.build_comparison_headlines(study))
    return _build_study_page(
        study, "Model comparison", paragraphs, methods.describe_comparison_methods(study), sections
    )


def build_agreement_page(study: Agreement) -> Page:
    """Build the report of an agreement study."""
    metrics = select_headline_metrics(study.metrics)
    sections = [
        ReportSection(
            "The raters' range",
            "How well each rater agrees with the others. No model can be shown to do better "
            "against these references.",
            [study_charts.plot_rater_range(study, metric) for metric in metrics],
            [paper_tables.build_ceiling_table(study, metrics)],
        )
    ]
    if study.model is not None:
        sections.append(
            ReportSection(
                "The model among the raters",
                tables=[
                    *build_claim_tables(study),
                    paper_tables.build_model_rater_table(study, metrics),
                ],
            )
        )
    if tables := build_subgroup_tables(study, metrics):
        sections.append(ReportSection("Subgroups", tables=tables))
    if study.gates:
        rows = [["passed" if c.passed else "FAILED", c.message] for c in study.gates.checks]
        sections.append(
            ReportSection("Gates", tables=[PaperTable("", ["verdict", "check"], rows, 2)])
        )
    headline = headlines.build_agreement_headline(study)
    return _build_study_page(
        study, "Rater agreement", [headline], methods.describe_agreement_methods(study), sections
    )
