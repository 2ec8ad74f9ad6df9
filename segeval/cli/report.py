"""segeval report"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options
from segeval.errors import UsageError
from segeval.files import translate_write_errors


def report(
    results: options.ResultsDirectory,
    images: options.Images = None,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LEVEL WIDTH", help="Show the scans in this grey window."),
    ] = None,
    pictures: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=500,
            help="Show full images of this many rows, up to 500, and none of the others. "
            "By default 24 rows have full images, and the other bad rows small ones.",
        ),
    ] = None,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the figures as SVG and PDF.")
    ] = None,
    maps: Annotated[
        str | None, typer.Option(metavar="CASE", help="Write this case's errors as NIfTI instead.")
    ] = None,
    structure: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --maps, write only this structure.")
    ] = None,
    workbook: options.Workbook = False,
    jobs: options.Jobs = None,
) -> None:
    """Write a report of where a model fails, and a paper's table."""
    from segeval.api import reports
    from segeval.cli import terminal
    from segeval.storage.output_files import MAPS

    if structure and not maps:
        raise UsageError("--structure goes with --maps CASE.")
    with options.open_protocol(config, settings, plugins) as protocol, terminal.show_log_messages():
        if maps:
            paths = reports.error_maps(results, maps, results / MAPS, structure=structure)
        elif workbook and not figures:
            paths = []
        else:
            paths = [
                reports.write_report(
                    results,
                    protocol,
                    images=images,
                    window=window,
                    pictures=pictures,
                    figures=figures,
                    jobs=jobs,
                )
            ]
            paths += [figures] if figures else []
    if workbook:
        paths.append(reports.write_workbook(results))
    for path in paths:
        terminal.print_stdout(f"Wrote {path}")


def require_free_report_path(directory: Path, name: str | None = None) -> None:
    """Raise if writing `name` (default: the report and its paper files) would replace a user's file."""
    from segeval.storage.output_directory import OutputDirectory
    from segeval.storage.output_files import PAPER_FILES, REPORT

    with translate_write_errors(directory):
        OutputDirectory(directory).require_replaceable([name] if name else [REPORT, *PAPER_FILES])


def write_html_report(directory: Path, images: Path | None = None, jobs: int | None = None) -> None:
    """Write report.html into a directory, and print its path."""
    from segeval.api import reports
    from segeval.cli import terminal

    terminal.print_stderr(f"Wrote {reports.write_report(directory, images=images, jobs=jobs)}")
