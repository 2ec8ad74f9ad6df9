"""segeval gate"""

from __future__ import annotations

import sys
from collections.abc import Callable
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from segeval.cli import options
from segeval.cli.options import ExitCode
from segeval.errors import UsageError

if TYPE_CHECKING:
    from segeval.aggregation.summary import Verdict
    from segeval.results.results import Results


def gate(
    results: options.ResultsDirectory,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    baseline: options.Baseline = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    json: options.Json = False,
) -> None:
    """Check stored results against a protocol's gates."""
    from segeval.analysis.gates import is_complete_cohort
    from segeval.api import gates
    from segeval.api.arguments import as_results
    from segeval.cli import terminal

    prepare_files(junit, markdown, [config, *(plugins or ())], [results, baseline], json=json)
    may_lack_gates = bool(markdown and baseline) and not (junit or json)
    with options.open_protocol(config, settings, plugins) as protocol:
        loaded = gates.replace_gates(as_results(results), protocol)
        loaded_baseline = None if baseline is None else as_results(baseline)
        verdict = gates.evaluate_gates(loaded, loaded_baseline, may_lack_gates=may_lack_gates)
    write_gate_outputs(loaded, verdict, loaded_baseline, junit, markdown)
    if not verdict:
        raise typer.Exit(ExitCode.OK if is_complete_cohort(loaded) else ExitCode.INCOMPLETE)
    if json:
        terminal.show_json(verdict.to_dict())
    is_stdout_taken = json or markdown == options.STANDARD_STREAM
    show = terminal.print_stderr if is_stdout_taken else terminal.print_stdout
    raise typer.Exit(report_verdict(verdict, show))


def require_gates_for_outputs(
    has_gates: bool, junit: Path | None, markdown: Path | None, baseline: Path | None
) -> None:
    """Raise `UsageError` if `junit` or `markdown` would have nothing to report."""
    if not has_gates and (junit or (markdown and not baseline)):
        raise UsageError(
            f"{'--junit reports on gates' if junit else '--markdown needs gates or --baseline'}, and "
            "no gate would be checked. Add some under 'gates:' in the protocol, or leave the option out."
        )


def write_gate_outputs(
    results: Results,
    verdict: Verdict | None,
    baseline: Results | Path | None,
    junit: Path | None,
    markdown: Path | None,
) -> None:
    """Write `junit` and `markdown`, where given. `verdict` is None if no gate was checked."""
    if not (junit or markdown):
        return
    from segeval.api.arguments import as_results
    from segeval.cli import terminal
    from segeval.report import gate_files
    from segeval.report.gate_markdown import render_gate_markdown

    if junit and verdict:
        gate_files.append_gate_file(junit, gate_files.render_junit(verdict))
    if not markdown:
        return
    loaded_baseline = None if baseline is None else as_results(baseline)
    text = gate_files.append_checksum(render_gate_markdown(results, verdict, loaded_baseline))
    if markdown != options.STANDARD_STREAM:
        gate_files.append_gate_file(markdown, text)
        return
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows has a legacy code page
        sys.stdout.reconfigure(encoding="utf-8")
    with terminal.stdout.suppress_broken_pipe():
        print(text, end="", flush=True)


def prepare_files(
    junit: Path | None,
    markdown: Path | None,
    inputs: list[Path | None],
    directories: list[Path | None],
    *,
    json: bool = False,
) -> None:
    """Empty the `junit` and `markdown` files first, so that a crash leaves no earlier verdict in them.

    Raises `UsageError` if either is one of `inputs` or a result file in one of `directories`,
    or if `markdown` and `json` both need standard output.
    """
    if markdown == options.STANDARD_STREAM:
        if json:
            raise UsageError(
                "--json and --markdown - both need standard output. Give --markdown a file."
            )
        markdown = None
    if not (junit or markdown):
        return
    from segeval.report.gate_files import clear_gate_files
    from segeval.storage.output_files import RESULT_FILES, validate_output_paths

    results = [directory / name for directory in directories if directory for name in RESULT_FILES]
    validate_output_paths([junit, markdown], [*inputs, *results])
    clear_gate_files(junit, markdown)


def report_verdict(
    verdict: Verdict, show: Callable[[str], None], *, list_failures: bool = True
) -> ExitCode:
    """Pass the failed checks and the headline of `verdict` to `show`, and return the exit code."""
    from segeval.report import gate_files

    for check in verdict.checks:
        if list_failures and not check.passed:
            show(f"FAILED {check.message}")
    show(gate_files.format_gate_headline(verdict))
    if not verdict.complete:
        return ExitCode.INCOMPLETE
    return ExitCode.OK if verdict.passed else ExitCode.GATE_FAILED
