"""segeval agreement"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segeval.cli import options
from segeval.cli.gate import report_verdict
from segeval.cli.options import ExitCode
from segeval.cli.report import require_free_report_path, write_html_report

if TYPE_CHECKING:
    from segeval.results.studies import Agreement


def agreement(
    context: typer.Context,
    raters: Annotated[
        list[str],
        typer.Argument(metavar="RATER...", help="Give each rater's directory, or NAME=DIR."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Write the tables and masks here.")
    ] = Path("segeval-agreement"),
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    model: Annotated[
        Path | None, typer.Option(metavar="PREDS", help="Compare this model with the raters.")
    ] = None,
    no_consensus: Annotated[
        bool, typer.Option("--no-consensus", help="Write no consensus masks.")
    ] = False,
    manifest: options.Manifest = None,
    images: options.Images = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    report: options.Report = False,
    json: options.Json = False,
) -> None:
    """Measure how well raters agree, and compare a model with them."""
    from segeval.aggregation.formatting import select_headline_metrics
    from segeval.api.agreements import run_agreement_study
    from segeval.cli import terminal
    from segeval.cli.try_lines import build_suggested_commands, show_suggested_commands
    from segeval.diagnostics.suggested_fixes import build_acceptance
    from segeval.report import agreement_claims, paper_tables
    from segeval.storage.codec import encode_document

    if report:
        require_free_report_path(out)
    directories = options.parse_rater_arguments(raters)
    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet) as progress,
    ):
        findings, fixes, study = run_agreement_study(
            directories, protocol, model, out, not no_consensus, manifest, images, jobs, progress
        )
    if json:
        terminal.show_json(encode_document(study))
    else:
        metrics = select_headline_metrics(study.metrics)
        if study.primary:
            claim = agreement_claims.describe_rater_claim(study, study.primary)
            terminal.print_stdout(f"{claim}\n")
        terminal.show_table(paper_tables.build_ceiling_table(study, metrics))
        for table in agreement_claims.build_subgroup_tables(study, metrics[:1]):
            terminal.show_table(table)
        if model:
            _show_model_comparison(study, metrics)
        for table in agreement_claims.build_claim_tables(study) if study.subgroups else ():
            terminal.show_table(table)
    exit_code = ExitCode.OK
    if study.gates:
        exit_code = report_verdict(
            study.gates, terminal.print_stderr if json else terminal.print_stdout
        )
    terminal.show_findings(findings, quiet, str(out / "agreement.json"))
    if not quiet:
        terminal.print_stderr(f"Tables and tolerances are in {out}.")
    if report:
        write_html_report(out)
    if codes := study.unaccepted_findings:
        acceptance = build_acceptance([*study.protocol.accept_findings, *codes])
        show_suggested_commands(build_suggested_commands(context, [*fixes, acceptance]))
    raise typer.Exit(exit_code if study.complete and not codes else ExitCode.INCOMPLETE)


def _show_model_comparison(study: "Agreement", headline_metrics: list[str]) -> None:
    """Print the model against the raters by `headline_metrics`, and name the other worse metrics.

    Another metric gets rows only if it is worse for a structure that no headline metric flags.
    """
    from segeval.cli import terminal
    from segeval.report.paper_tables import build_model_rater_table

    worse_rows = [row for row in study.model or () if row.verdict == "worse"]
    flagged_structures = {row.structure for row in worse_rows if row.metric in headline_metrics}
    shown_metrics = [
        *headline_metrics,
        *(row.metric for row in worse_rows if row.structure not in flagged_structures),
    ]
    terminal.show_table(build_model_rater_table(study, shown_metrics))
    if omitted := dict.fromkeys(r.metric for r in worse_rows if r.metric not in shown_metrics):
        terminal.print_stdout(
            f"For some structures, the model is also worse by {', '.join(omitted)}: see tables.md."
        )
