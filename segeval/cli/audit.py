"""segeval audit"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options


def audit(
    context: typer.Context,
    references: Annotated[
        Path | None,
        typer.Argument(metavar="[REFS]", help="Give the references to audit, if there are any."),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", metavar="[NAME=]PREDS", help="Add held-out predictions. You can repeat it."
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Write review.csv and audit.json here.")
    ] = Path("segeval-audit"),
    reviewed: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Leave out these rows while their masks are unchanged."),
    ] = None,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    preset: options.Preset = None,
    manifest: options.Manifest = None,
    splits: options.Splits = None,
    images: options.Images = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Find the wrong labels, and the predictions to check first."""
    from segeval.api.audits import run_audit
    from segeval.cli import terminal
    from segeval.cli.models import parse_model_arguments
    from segeval.cli.try_lines import build_suggested_commands, show_suggested_commands
    from segeval.report.audit_text import iter_audit_lines
    from segeval.storage.output_files import AUDIT, REVIEW

    paths = parse_model_arguments(models) if models else None
    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet) as progress,
    ):
        result = run_audit(
            references,
            paths,
            protocol,
            out=out,
            reviewed=reviewed,
            preset=preset,
            manifest=manifest,
            splits=splits,
            images=images,
            jobs=jobs,
            progress=progress,
        )
    if json:
        terminal.show_json(result.to_dict())
    for line in () if json else iter_audit_lines(result):
        terminal.print_stdout(line)
    commands = build_suggested_commands(context, result.fixes)
    terminal.show_findings(
        result.findings, quiet, str(out / AUDIT), shown_fixes=list(commands.values())
    )
    if result.rows and not quiet:
        terminal.print_stderr(f"The rows are in {out / REVIEW}. segeval view {out} shows them.")
    show_suggested_commands(commands)
