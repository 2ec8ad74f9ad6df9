"""segeval compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode
from segeval.cli.report import require_free_report_path, write_html_report

if TYPE_CHECKING:
    from segeval.results.studies import Comparison

_MAX_ROWS = 24
_MAX_MODELS = 6  # with more, claims are a table and the scores by structure are not printed


def compare(
    results: Annotated[
        list[str],
        typer.Argument(
            metavar="RESULTS...",
            help="Give result directories, or NAME=DIR. A repeated NAME groups runs of one model.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the tables here.")] = Path(
        "segeval-comparison"
    ),
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Test only this metric. You can repeat it."),
    ] = None,
    report: options.Report = False,
    json: options.Json = False,
) -> None:
    """Compare and rank models, or summarise the runs of one."""
    from segeval.api.comparisons import run_comparison
    from segeval.cli import terminal
    from segeval.storage.codec import encode_document

    if report:
        require_free_report_path(out)
    with options.open_protocol(config, settings, plugins) as protocol, terminal.show_log_messages():
        study = run_comparison(options.parse_result_arguments(results), protocol, metric or (), out)
    if json:
        terminal.show_json(encode_document(study))
    else:
        _show_comparison(study)
    terminal.show_findings(study.findings, quiet=False, details_path=str(out / "comparison.json"))
    if report:
        write_html_report(out)
    terminal.print_stderr(f"Tables are in {out}.")
    is_incomplete = (
        any(study.unscored.values()) or study.failed_metrics or study.unaccepted_findings
    )
    raise typer.Exit(ExitCode.INCOMPLETE if is_incomplete else ExitCode.OK)


def _show_comparison(study: "Comparison") -> None:
    """Print the claims, the headline metrics' tables, the ranking and the paired differences.

    Above `_MAX_ROWS` differences, only the first `_MAX_ROWS` significant ones are printed.
    """
    from segeval.aggregation.formatting import select_headline_metrics
    from segeval.cli import terminal
    from segeval.report import claims, methods, paper_tables
    from segeval.report.metadata_table import build_metadata_table

    study, has_many_models = paper_tables.orient_pairs(study), len(study.runs) > _MAX_MODELS
    if has_many_models and (table := claims.build_claim_table(study)):
        terminal.show_table(table)
    else:
        for paragraph in claims.iter_claim_paragraphs(study):
            terminal.print_stdout(paragraph)
    if study.primary:
        terminal.print_stdout(methods.describe_unscored_counts(study.unscored).strip())
    if (table := claims.build_subgroup_claim_table(study)) and len(table.rows) <= _MAX_ROWS:
        terminal.show_table(table)
    elif table:
        terminal.print_stdout("subgroups.csv has the differences in each subgroup.")
    if study.metadata:
        terminal.show_table(build_metadata_table(study.metadata))
    shown_metrics = [] if has_many_models else select_headline_metrics(study.metrics)
    for table in paper_tables.build_model_tables(study, shown_metrics):
        terminal.show_table(table)
    if has_many_models:
        terminal.print_stdout("models.csv has each model's scores by structure.")
    elif others := [name for name in study.metrics if name not in shown_metrics]:
        terminal.print_stdout(f"models.csv also has {', '.join(others)}.")
    if not study.rankings:
        return
    if study.has_informative_ranking:
        terminal.show_table(paper_tables.build_ranking_table(study))
    significant, tested = (
        paper_tables.list_significant_pairs(study),
        select_headline_metrics(study.tested),
    )
    rows = [row for row in study.pairs if row.metric in tested]
    if rows := rows if len(rows) <= _MAX_ROWS else significant[:_MAX_ROWS]:
        terminal.show_table(paper_tables.build_difference_table(study, rows))
    terminal.print_stdout(
        f"Significant by structure: {len(significant):,} of {methods.describe_test_family(study)}."
    )
