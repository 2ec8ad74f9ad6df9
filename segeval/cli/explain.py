"""segeval explain"""

from typing import Annotated, Any

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode
from segeval.errors import format_count
from segeval.findings import Finding


def explain(
    predictions: options.Predictions,
    references: options.References,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    structure: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Show this structure, and not the mean of all."),
    ] = None,
    expect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=VALUE",
            help="Find the definitions that give this value. You can repeat it.",
        ),
    ] = None,
    manifest: options.Manifest = None,
    jobs: options.Jobs = None,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Score the same data under every tool's definitions."""
    from segeval.api import checks
    from segeval.cli import terminal

    with (
        options.open_protocol(config, settings, plugins) as protocol,
        terminal.show_progress(quiet) as progress,
    ):
        explanation = checks.explain(
            predictions,
            references,
            protocol,
            structure=structure,
            expect=expect,
            manifest=manifest,
            jobs=jobs,
            progress=progress,
        )
    if json:
        terminal.show_json(explanation)
    elif not _has_scores(explanation):
        case_count = format_count(explanation["cases"]["total"], "case")
        terminal.print_stdout(f"0 of {case_count} scored, so there is nothing to explain.")
    else:
        _show_tools(explanation)
        expected = explanation["expected"] or []
        for matches in expected if isinstance(expected, list) else [expected]:
            _show_matches(matches)
    findings = [Finding(**finding) for finding in explanation["findings"]]
    terminal.show_findings(findings, quiet, None)
    is_success = explanation["complete"] and all(finding.level != "error" for finding in findings)
    raise typer.Exit(ExitCode.OK if is_success else ExitCode.INCOMPLETE)


def _has_scores(explanation: dict[str, Any]) -> bool:
    """Return False if every case failed and no structure of a failed case has any overlap."""
    return bool(explanation["cases"]["scored"] or explanation["tools"][0]["values"]["dice"])


def _format_number(value: float | None) -> str:
    from segeval.aggregation.formatting import format_quantity

    return "–" if value is None else format_quantity(value, 4)


def _show_tools(explanation: dict[str, Any]) -> None:
    """Print the metric values under each tool's definitions, and the causes of differences."""
    from segeval.cli.terminal import print_stdout, stdout
    from segeval.results.terminal_table import Column, build_fitted_tables

    tools, unit = explanation["tools"], explanation["length_unit"]
    tolerance = f"at {explanation['tolerance_mm']:g} {unit}"
    headings = {"dice": "dice", "assd": f"mean dist.\n{unit}", "nsd": f"nsd\n{tolerance}"}
    columns = [
        [
            Column(
                headings.get(name, f"{name}\n{unit}"),
                [_format_number(t["values"][name]) for t in tools],
            )
        ]
        for name in tools[0]["values"]
    ]
    scope = (
        f"Structure {explanation['structure']}" if explanation["structure"] else "All structures"
    )
    print_stdout(f"{scope}, mean of {format_count(explanation['cases']['total'], 'case')}.\n")
    stdout.print(
        build_fitted_tables(
            Column("definitions of", [t["tool"] for t in tools]), columns, stdout.width
        )
    )
    if any(tool["causes"] for tool in tools):
        print_stdout("Definitions in which each tool differs from segeval, applied in this order:")
    for tool in tools:
        for cause in tool["causes"]:
            changes = ", ".join(
                f"{'mean dist.' if name == 'assd' else name} {_format_number(before)} → "
                f"{_format_number(after)}"
                for name, (before, after) in cause["changes"].items()
            )
            print_stdout(f"- {tool['tool']}: {cause['choice']}: {changes}")
    if explanation["misses"]:
        print_stdout(
            f"\nMissed or spurious structures: {explanation['misses']}. They count with the worst "
            "values in every row but TransUNet's. Most of the tools themselves drop them or fail."
        )


def _show_matches(expected: dict[str, Any]) -> None:
    """Print the definitions that reproduce the `expected` value, or else the nearest ones."""
    from segeval.cli.terminal import print_stdout

    target_text = f"{expected['metric']} = {expected['value']:g}"
    print_stdout(
        f"\n{target_text} comes from:"
        if expected["matched"]
        else f"\nNothing gives {target_text}. Nearest:"
    )
    for definition in expected["definitions"]:
        scope = (
            f"structure {definition['structure']}" if definition["structure"] else "all structures"
        )
        tools = f" As in: {', '.join(definition['tools'])}." if definition["tools"] else ""
        description = "; ".join(definition["words"]) or "segeval's default"
        print_stdout(f"- {_format_number(definition['value'])} for {scope}: {description}.{tools}")
