"""segeval check"""

from typing import Annotated

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode
from segeval.errors import format_count


def check(
    context: typer.Context,
    predictions: options.Predictions,
    references: options.References,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    preset: options.Preset = None,
    deep: Annotated[bool, typer.Option("--deep", help="Read and check the voxels too.")] = False,
    manifest: options.Manifest = None,
    splits: options.Splits = None,
    images: options.Images = None,
    regions: options.Regions = None,
    raters: options.Raters = None,
    jobs: options.Jobs = None,
    json: options.Json = False,
) -> None:
    """List every problem with the inputs, without scoring."""
    from segeval.api.arguments import load_cohort
    from segeval.api.checks import check_cohort
    from segeval.cli import terminal
    from segeval.cli.try_lines import build_suggested_commands, show_suggested_commands
    from segeval.diagnostics.mask_names import pivot_matching_records
    from segeval.protocol.loading import load_protocol
    from segeval.report.markup import PaperTable

    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet=not deep) as progress,
    ):
        rules = load_protocol(protocol, preset=preset)
        cohort, rules = load_cohort(
            predictions,
            references,
            rules,
            manifest,
            splits,
            images,
            regions,
            options.parse_rater_arguments(raters, references),
        )
        findings, is_refused, fixes, matching = check_cohort(cohort, rules, deep, jobs, progress)
    errors, warnings = (sum(f.level == level for f in findings) for level in ("error", "warning"))
    commands = build_suggested_commands(context, fixes)
    if json:
        terminal.show_json([finding.to_dict() for finding in findings])
    else:
        if matching:
            header, rows = pivot_matching_records(matching)
            terminal.show_table(
                PaperTable("The mask selected for each structure:", header, rows, 2)
            )
        terminal.show_findings(
            findings, quiet=False, details_path=None, shown_fixes=list(commands.values())
        )
        scope = "headers and voxels" if deep else "headers; --deep reads the voxels too"
        counts = f"{format_count(errors, 'error')} and {format_count(warnings, 'warning')}"
        case_count = format_count(len(cohort.cases), "case")
        terminal.print_stdout(f"Checked {case_count}: {counts} in the {scope}.")
    show_suggested_commands(commands)
    raise typer.Exit(
        ExitCode.BAD_CALL if is_refused else ExitCode.INCOMPLETE if errors else ExitCode.OK
    )
