"""The files that a paper includes: tables, the methods paragraph and its bibliography."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from segeval.aggregation.formatting import select_headline_metrics
from segeval.errors import format_list
from segeval.report import citations, claims, methods, paper_tables
from segeval.report.latex import escape_latex, render_latex_document
from segeval.report.markup import (
    MARKDOWN_HEADER,
    MAX_PAGE_ROWS,
    PaperTable,
    escape_markdown,
    render_markdown_table,
)
from segeval.report.paper_selection import select_paper_metrics
from segeval.report.score_tables import build_comparison_score_tables, build_run_score_table
from segeval.results.results import Results
from segeval.results.studies import Comparison
from segeval.storage.output_directory import OutputDirectory

logger = logging.getLogger("segeval")


def render_paper_files(
    tables: Sequence[PaperTable], sentences: Sequence[citations.Sentence]
) -> dict[str, str]:
    """Return the text of each of `PAPER_FILES`, for `tables` and the methods `sentences`."""
    return {
        "tables.md": "\n".join([MARKDOWN_HEADER, *map(render_markdown_table, tables)]),
        "tables.tex": render_latex_document(tables),
        "methods.md": citations.render_methods_markdown(sentences),
        "methods.tex": citations.render_methods_latex(sentences),
        "references.bib": citations.render_bibtex(sentences),
    }


def render_comparison_paper(study: Comparison) -> dict[str, str]:
    """Return the paper files of a comparison: its scores, claims, differences and ranking.

    The subgroups and the structures' differences are left to the CSV files if they exceed one page.
    """
    tables, metrics = build_comparison_score_tables(study), select_paper_metrics(study)
    if table := claims.build_claim_table(study):
        tables.append(table)
    subgroups = [group for group in study.subgroups if group.subgroup != "fold"]
    table = claims.build_subgroup_claim_table(replace(study, subgroups=subgroups))
    if table and len(table.rows) <= MAX_PAGE_ROWS:
        tables.append(table)
    pairs = [
        row for row in paper_tables.orient_pairs(study).pairs if row.n and row.metric in metrics
    ]
    if 0 < len(pairs) <= MAX_PAGE_ROWS:
        tables.append(paper_tables.build_difference_table(study, pairs))
    if study.has_informative_ranking:
        tables.append(paper_tables.build_ranking_table(study))
    paragraphs = [claims.describe_claim(study, claim) for claim in study.primary]
    if unscored_text := methods.describe_unscored_counts(study.unscored).strip():
        paragraphs.append(unscored_text)
    return render_paper_files(tables, methods.list_comparison_sentences(study)) | {
        "claim.md": MARKDOWN_HEADER + "".join(f"\n{escape_markdown(p)}\n" for p in paragraphs),
        "claim.tex": "% Written by segeval.\n"
        + "".join(f"{escape_latex(p)}\n" for p in paragraphs),
    }


def write_run_paper(results: Results, requested: Sequence[str], out: OutputDirectory) -> None:
    """Write the paper files of one run to `out`, for the `requested` or the headline metrics.

    They accompany the report, so a metric that was not scored is skipped with a warning.
    """
    summary = results.statistics
    scored = summary.protocol.metrics
    if unscored := [name for name in requested if name not in scored]:
        logger.warning(
            "comparison.metrics has %s, which the results lack and the table omits. They have: %s.",
            format_list(unscored),
            format_list(scored, 40),
        )
    metrics = [name for name in dict.fromkeys(requested) if name in scored]
    metrics = metrics or select_headline_metrics(scored)
    files = render_paper_files(
        [build_run_score_table(summary, metrics)],
        methods.list_run_sentences(summary, results.table.patients is not None, metrics),
    )
    for name, text in files.items():
        out.write_text(name, text)
