"""segeval challenge"""

from json import loads
from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options


def challenge(
    submission: Annotated[
        Path,
        typer.Option(
            "--input",
            metavar="DIR",
            help="Read predictions.json, or an unpacked upload, from here.",
        ),
    ] = Path("/input"),
    references: Annotated[
        Path,
        typer.Option(metavar="DIR", help="Find the references here, named as the images are."),
    ] = Path("/opt/ml/input/data/ground_truth"),
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write metrics.json here.")] = Path(
        "/output"
    ),
    socket: Annotated[
        str | None, typer.Option(metavar="SLUG", help="Score this output, if jobs give several.")
    ] = None,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    preset: options.Preset = None,
    manifest: options.Manifest = None,
    jobs: options.Jobs = None,
    json: options.Json = False,
) -> None:
    """Score a submission in a grand-challenge.org container."""
    from segeval.api.challenges import score_submission
    from segeval.cli import terminal
    from segeval.execution.dispatch import WorkerOptions
    from segeval.protocol.loading import load_protocol
    from segeval.results.exports import METRICS_FILE

    with options.open_protocol(config, settings, plugins) as protocol, terminal.show_log_messages():
        rules = load_protocol(protocol, preset=preset)
        results = score_submission(
            submission, references, rules, out, socket, manifest, WorkerOptions(jobs)
        )
    if json:
        terminal.show_json(loads((out / METRICS_FILE).read_bytes()))
    else:
        terminal.show_summary(results.statistics)
    terminal.show_findings(results.findings, quiet=False, details_path=None)
    # The platform discards the scores unless the exit code is 0, and missing cases are in them.
    terminal.print_stderr(f"Wrote {out / METRICS_FILE}")
