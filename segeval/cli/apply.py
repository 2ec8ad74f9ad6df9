"""segeval apply"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode


def apply(
    predictions: options.Models,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the masks here.")],
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Write post-processed or ensembled masks."""
    from segeval.api.tuning import run_application
    from segeval.cli import terminal
    from segeval.cli.models import parse_model_arguments
    from segeval.errors import UsageError, format_count

    if not (config or settings):
        raise UsageError(
            "There is nothing to apply. Give the protocol of segeval tune with --config."
        )
    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet) as progress,
    ):
        applied = run_application(parse_model_arguments(predictions), protocol, out, jobs, progress)
    if json:
        terminal.show_json(applied.to_dict())
    else:
        changed = (
            f" Changed by post-processing: {len(applied.changed):,}." if applied.written else ""
        )
        resumed = f" Up to date: {len(applied.resumed):,}." if applied.resumed else ""
        failed = f" Failed: {len(applied.findings):,}." if applied.findings else ""
        terminal.print_stdout(
            f"Wrote {format_count(len(applied.written), 'case')} to {out}.{changed}{resumed}{failed}"
        )
    terminal.show_findings(applied.findings, quiet, None)
    raise typer.Exit(ExitCode.INCOMPLETE if applied.findings else ExitCode.OK)
