"""segeval tune"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode


def tune(
    context: typer.Context,
    predictions: options.Models,
    references: options.References,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Write protocol.yaml and tuning.json here.")
    ] = Path("segeval-tuning"),
    metric: Annotated[
        str, typer.Option("--metric", metavar="METRIC", help="Improve this metric.")
    ] = "dice",
    nnunet: Annotated[
        bool, typer.Option("--nnunet", help="Use only nnU-Net's candidates and its rule.")
    ] = False,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    preset: options.Preset = None,
    manifest: options.Manifest = None,
    splits: options.Splits = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Find the post-processing and the ensemble that help."""
    from segeval.api.tuning import run_tuning
    from segeval.cli import terminal
    from segeval.cli.models import parse_model_arguments
    from segeval.cli.try_lines import build_suggested_commands, show_suggested_commands
    from segeval.report.tuning_tables import iter_tuning_output
    from segeval.storage.output_files import PROTOCOL, TUNING

    models = parse_model_arguments(predictions, references)
    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet) as progress,
    ):
        tuning = run_tuning(
            models,
            references,
            protocol,
            out=out,
            metric=metric,
            nnunet=nnunet,
            preset=preset,
            manifest=manifest,
            splits=splits,
            jobs=jobs,
            progress=progress,
        )
    if json:
        terminal.show_json(tuning.to_dict())
    for part in () if json else iter_tuning_output(tuning.summary, nnunet):
        terminal.print_stdout(part) if isinstance(part, str) else terminal.show_table(part)
    commands = build_suggested_commands(context, tuning.fixes)
    terminal.show_findings(
        tuning.findings, quiet, str(out / TUNING), shown_fixes=list(commands.values())
    )
    if not quiet:
        terminal.print_stderr(f"The protocol for segeval apply is {out / PROTOCOL}.")
        if tuning.protocol.get("prediction", {}).get("kind") == "probabilities":
            terminal.print_stderr(
                "It reads probabilities, so save them for new cases too "
                "(nnU-Net: --save_probabilities)."
            )
    show_suggested_commands(commands)
    raise typer.Exit(ExitCode.OK if tuning.summary.complete else ExitCode.INCOMPLETE)
