"""segeval run"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from segeval.cli import options
from segeval.cli.gate import (
    prepare_files,
    report_verdict,
    require_gates_for_outputs,
    write_gate_outputs,
)
from segeval.cli.options import DEFAULT_OUT, ExitCode
from segeval.cli.report import require_free_report_path, write_html_report
from segeval.errors import SuggestedFix, UsageError

if TYPE_CHECKING:
    from segeval.findings import Finding
    from segeval.results.results import Results

_MAX_MESSAGES_WITHOUT_SCORES = 3


def run(
    context: typer.Context,
    predictions: options.Models,
    references: options.References,
    config: options.Config = None,
    settings: options.Settings = None,
    plugins: options.Plugins = None,
    preset: options.Preset = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help=f"Write here, not to {DEFAULT_OUT}; - only prints the scores."
        ),
    ] = None,
    baseline: options.Baseline = None,
    no_gates: Annotated[
        bool, typer.Option("--no-gates", help="Leave the gates out, to make a first baseline.")
    ] = False,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    manifest: options.Manifest = None,
    splits: options.Splits = None,
    images: options.Images = None,
    regions: options.Regions = None,
    raters: options.Raters = None,
    nnunet_summary: Annotated[
        bool, typer.Option("--nnunet-summary", help="Also write nnunet_summary.json.")
    ] = False,
    jobs: options.Jobs = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Abort a case after this many seconds.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Score on this Dask cluster.")
    ] = None,
    cache_dir: options.CacheDir = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Turn the reference cache off.")
    ] = False,
    quiet: options.Quiet = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show every metric, definition and finding.")
    ] = False,
    report: options.Report = False,
    workbook: options.Workbook = False,
    json: options.Json = False,
) -> None:
    """Score predictions against references."""
    with _exempt_from_gc():
        from segeval.api import runs
        from segeval.cli import terminal
        from segeval.cli.try_lines import build_suggested_commands, show_suggested_commands
        from segeval.protocol.loading import load_protocol
        from segeval.results.terminal_table import has_scores
        from segeval.storage.output_files import WORKBOOK

    directory = out or DEFAULT_OUT
    is_saved = directory != options.STANDARD_STREAM
    if not is_saved and (report or workbook or nnunet_summary):
        option = "--report" if report else "--workbook" if workbook else "--nnunet-summary"
        raise UsageError(f"{option} writes into --out, which is -. Give --out a directory.")
    sources: Any = Path(predictions[0])
    directories = {"": directory}
    if predictions[1:] or options.has_name(predictions[0]):
        from segeval.cli.models import parse_model_arguments

        sources = parse_model_arguments(predictions, references)
        directories = {name: directory / name for name in sources}
        if predictions[1:] and (junit or markdown):
            raise UsageError(
                "--junit and --markdown hold one model's gates. Leave them out, and run segeval "
                f"gate on each directory in {directory}."
            )
    prepare_files(
        junit,
        markdown,
        [config, manifest, splits, *(plugins or ())],
        [directory, baseline],
        json=json,
    )
    for model_directory in directories.values():
        if report:
            require_free_report_path(model_directory)
        if workbook:
            require_free_report_path(model_directory, WORKBOOK)
    with (
        options.open_protocol(config, settings, plugins) as protocol,
        _show_resume_hint_on_interrupt() if is_saved else nullcontext(),
        terminal.show_progress(quiet) as progress,
    ):
        if junit or markdown:
            no_gates = no_gates or not load_protocol(protocol, preset=preset).gates
            require_gates_for_outputs(not no_gates, junit, markdown, baseline)
        results = runs.run(
            sources,
            references,
            protocol,
            preset=preset,
            out=directory if is_saved else None,
            replace_other_results=out is not None,
            nnunet_summary=nnunet_summary,
            gates=not no_gates,
            baseline=baseline,
            manifest=manifest,
            splits=splits,
            images=images,
            regions=regions,
            raters=options.parse_rater_arguments(raters, references),
            jobs=jobs,
            time_limit=time_limit,
            client=scheduler,
            cache=not no_cache,
            cache_dir=cache_dir,
            progress=progress,
        )
    models = results if isinstance(results, dict) else {"": results}
    is_any_scored = any(has_scores(model.statistics) for model in models.values())
    commands = build_suggested_commands(context, _collect_fixes(models, sources), directory)
    if json:
        summaries = {name: model.summary for name, model in models.items()}
        terminal.show_json(summaries.get("", summaries))
    elif markdown != options.STANDARD_STREAM:
        _show_scores(models, references, is_any_scored, verbose)
    shared_findings = _list_shared_info(models)
    terminal.show_findings(shared_findings, quiet or not (is_any_scored or verbose), None)
    exit_codes = set()
    for name, model in models.items():
        verdict = model.statistics.gates
        findings = [finding for finding in model.findings if finding not in shared_findings]
        if name and (verdict or any(f.level != "info" or not quiet for f in findings)):
            terminal.print_stderr(f"{name}:")
        is_scored = has_scores(model.statistics)
        terminal.show_findings(
            findings,
            quiet or not (is_scored or verbose),
            str(directories[name] / "summary.json") if is_saved else None,
            shown_fixes=[fix._replace(model=None) for fix in commands.values()],
            max_messages=None if is_scored else _MAX_MESSAGES_WITHOUT_SCORES,
            verbose=verbose,
        )
        exit_codes.add(ExitCode.OK if model.is_success else ExitCode.INCOMPLETE)
        write_gate_outputs(model, verdict, baseline, junit, markdown)
        if verdict:
            is_stdout_taken = json or name or markdown == options.STANDARD_STREAM
            show = terminal.print_stderr if is_stdout_taken else terminal.print_stdout
            exit_codes.add(report_verdict(verdict, show, list_failures=is_scored))
        if workbook:
            from segeval.api.reports import write_workbook

            terminal.print_stderr(f"Wrote {write_workbook(directories[name])}")
        if report:
            write_html_report(directories[name], images, jobs)
    if is_saved and is_any_scored and not quiet:
        terminal.print_stderr(f"Results are in {directory}.")
    show_suggested_commands(commands)
    raise typer.Exit(min(exit_codes - {ExitCode.OK}, default=ExitCode.OK))


def _list_shared_info(models: "dict[str, Results]") -> "list[Finding]":
    """List the cohort-wide findings of level `info` that each of several `models` has."""
    first, *others = models.values()
    return [
        finding
        for finding in (first.findings if others else ())
        if finding.level == "info"
        and not finding.case
        and all(finding in other.findings for other in others)
    ]


def _collect_fixes(models: "dict[str, Results]", sources: Any) -> list[SuggestedFix]:
    """List all models' fixes. One that only some models need is restricted to its model."""
    return [
        fix
        if fix.accepted_codes or all(fix in other.fixes for other in models.values())
        else fix._replace(model=f"{name}={sources[name]}")
        for name, results in models.items()
        for fix in results.fixes
    ]


def _show_scores(
    models: "dict[str, Results]", references: Path, is_any_scored: bool, verbose: bool
) -> None:
    """Print the table of one model, or the ranking of several. `verbose` prints both."""
    from segeval.cli import terminal

    if len(models) == 1:
        terminal.show_summary(next(iter(models.values())).statistics, verbose=verbose)
        return
    if not is_any_scored:
        terminal.print_stdout(f"No case of any of the {len(models)} models could be scored.")
        return
    from segeval.cli.models import show_models

    for name, model in models.items() if verbose else ():
        terminal.print_stdout(f"{name}:")
        terminal.show_summary(model.statistics, verbose=True)
    show_models(models, references)


@contextmanager
def _exempt_from_gc() -> Iterator[None]:
    """Keep the objects that the block creates, such as modules, out of every garbage collection."""
    if not gc.isenabled() or gc.get_freeze_count():  # a further freeze would retain garbage
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _show_resume_hint_on_interrupt() -> Iterator[None]:
    """On `KeyboardInterrupt`, print to stderr that the run can be resumed, and re-raise."""
    try:
        yield
    except KeyboardInterrupt:
        from segeval.cli.terminal import print_stderr

        print_stderr("Interrupted. The same command scores only what is left.")
        raise
