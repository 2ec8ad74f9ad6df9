"""segeval init"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options
from segeval.errors import UsageError


def init(
    references: options.References,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Write the protocol here.")] = Path(
        "protocol.yaml"
    ),
    settings: options.Settings = None,
    jobs: options.Jobs = None,
) -> None:
    """Write a commented protocol for this data set."""
    from segeval.api import checks
    from segeval.cli import terminal
    from segeval.files import translate_write_errors
    from segeval.protocol.loading import WithSettings

    if out.exists():
        raise UsageError(f"{out} exists and will not be replaced. Choose another name with --out.")
    with terminal.show_progress(quiet=False) as progress:
        text, findings = checks.generate_starter_protocol(
            references, WithSettings(None, settings or ()), jobs=jobs, progress=progress
        )
    with translate_write_errors(out), out.open("x", encoding="utf-8") as stream:
        stream.write(text)
    terminal.show_findings(findings, quiet=False, details_path=None)
    terminal.print_stdout(f"Wrote {out}. Edit it, then pass it to segeval run with --config.")
