"""segeval diagnose"""

from pathlib import Path
from typing import Annotated

import typer

from segeval.cli import options

_MAX_TABLES = 12


def diagnose(
    results: options.ResultsDirectory,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="RESULTS", help="Say which types the change from these consists of."),
    ] = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Show which kinds of error cost the most."""
    from segeval.api.diagnoses import compute_error_summary
    from segeval.cli import terminal
    from segeval.report.error_tables import iter_change_tables, iter_cost_tables
    from segeval.storage.output_files import ERROR_SUMMARY, ERRORS

    with terminal.show_progress(quiet) as progress:
        summary = compute_error_summary(results, baseline, jobs, progress)
    if json:
        terminal.show_json(summary.to_dict())
        return
    tables = list(iter_change_tables(summary) if baseline else iter_cost_tables(summary))
    for table in tables[:_MAX_TABLES]:
        terminal.show_table(table)
    if len(tables) > _MAX_TABLES:
        terminal.print_stdout(
            f"{ERROR_SUMMARY} has the other {len(tables) - _MAX_TABLES:,} structures."
        )
    if not tables:
        terminal.print_stdout("No error type has changed." if baseline else "No voxel is false.")
    elif baseline:
        terminal.print_stdout(
            "A cost is how much more than in the baseline a type takes off the mean."
        )
    else:
        terminal.print_stdout(
            "A gain is the improvement of the mean if only that type were corrected."
        )
    if not quiet:
        terminal.print_stderr(f"The counts by case are in {results / ERRORS}.")
