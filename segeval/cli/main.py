"""The `segeval` command. Commands import what they need late, to keep --help quick."""

from __future__ import annotations

import atexit
import errno
import gc
import io
import os
import signal
import socket
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from segeval.cli import (
    agreement,
    apply,
    audit,
    cache,
    challenge,
    check,
    compare,
    diagnose,
    explain,
    gate,
    init,
    presets,
    report,
    run,
    tune,
    view,
)
from segeval.cli.options import STANDARD_STREAM, ExitCode
from segeval.errors import SegevalError
from segeval.execution.process_setup import allow_forks, defer_gc, reuse_freed_memory
from segeval.shell import strip_single_quotes
from segeval.version import __version__

_GROUPS = {
    "What to score": "--config --set --plugin --preset",
    "Further inputs": "--manifest --splits --images --regions --rater --model --reviewed "
    "--input --references --socket",
    "Gates": "--baseline --no-gates --junit --markdown",
    "Output": "--out --report --workbook --nnunet-summary --figures --no-consensus --json --quiet "
    "--verbose",
    "Speed": "--jobs --time-limit --scheduler --cache-dir --no-cache",
}

COMMANDS_BY_PURPOSE = {
    "Score": ["run", "check", "init", "challenge", "presets", "cache"],
    "Inspect": ["view", "report", "explain"],
    "Improve": ["diagnose", "tune", "apply", "audit"],
    "Decide": ["gate", "compare", "agreement"],
}


class CommandGroup(TyperGroup):
    """The top-level command, whose --help lists the subcommands by purpose."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for purpose, names in COMMANDS_BY_PURPOSE.items():
            with formatter.section(purpose):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].help) for name in names]
                )


app = typer.Typer(
    cls=CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 1.2


def group_parameters(command: Any) -> dict[str, list[tuple[str, str]]]:
    """Return `(usage, help text)` for each parameter of `command`, by help heading."""
    groups: dict[str, list[tuple[str, str]]] = {
        key: [] for key in ("Arguments", "Options", *_GROUPS)
    }
    for parameter in command.params:
        name, text = parameter.opts[0], parameter.help
        if not name.startswith("-"):
            groups["Arguments"].append((parameter.metavar, text))
            continue
        if default := parameter.default:
            default_text = default.as_posix() if isinstance(default, Path) else default
            text += f" The default is {default_text}."
        heading = next((key for key, names in _GROUPS.items() if name in names.split()), "Options")
        groups[heading].append((f"{name} {parameter.metavar or ''}".strip(), text))
    return {heading: rows for heading, rows in groups.items() if rows}


class Command(TyperCommand):
    """A subcommand with grouped options in --help, and `Try:` lines after an error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, with a specific usage error if the variadic `predictions` is missing."""
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            # The parser assigns a single path to REFS, and would report PREDS... as missing.
            if (
                error.param
                and error.param.name == "predictions"
                and error.param.nargs == -1
                and self.name != "apply"
            ):
                ctx.fail("Missing argument: give the predictions and then the references.")
            raise

    def invoke(self, ctx: Any) -> Any:
        """Run the command. On a `SegevalError`, print it with suggested commands and exit."""
        if self.name != "run" and Path(ctx.params.get("out") or "") == STANDARD_STREAM:
            _exit_with_error(f"Only segeval run takes --out -. Give segeval {self.name} a path.")
        try:
            return super().invoke(ctx)
        except SegevalError as error:
            from segeval.cli.terminal import remove_fix_advice
            from segeval.cli.try_lines import build_suggested_commands

            commands = build_suggested_commands(ctx, error.fixes)
            _exit_with_error(remove_fix_advice(str(error), list(commands.values())), commands)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(name for name, _ in group_parameters(self).get("Arguments", ())), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in group_parameters(self).items():
            with formatter.section(heading):
                formatter.write_dl(rows)


for command in (
    run.run,
    check.check,
    init.init,
    view.view,
    report.report,
    diagnose.diagnose,
    tune.tune,
    apply.apply,
    audit.audit,
    gate.gate,
    compare.compare,
    agreement.agreement,
    explain.explain,
    challenge.challenge,
    presets.presets,
):
    app.command(cls=Command)(command)
app.add_typer(cache.app, name="cache")


def _show_version(is_requested: bool) -> None:
    """If `is_requested`, print the version and raise `typer.Exit`."""
    if is_requested:
        typer.echo(f"segeval {__version__}")
        raise typer.Exit


@app.callback()
def _segeval(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Exact, fast scores for medical image segmentations."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name must not crash a non-UTF-8 console
    if os.name == "nt":
        sys.argv[1:] = map(strip_single_quotes, sys.argv[1:])
    # The other commands load fork-unsafe libraries before they start workers.
    if sys.argv[1:2] in (["run"], ["diagnose"], ["tune"], ["apply"], ["audit"]):
        allow_forks()
    reuse_freed_memory()
    defer_gc()
    atexit.register(gc.freeze)  # collecting numba's objects at exit takes a quarter of a short run
    try:
        with handle_interrupts():
            # Windows shells expand no wildcards. Only `compare` needs that; the others take patterns.
            app(prog_name="segeval", windows_expand_args=sys.argv[1:2] == ["compare"])
    except SegevalError as error:  # from `segeval cache`, which has no `Try:` lines
        _exit_with_error(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Errors of files are translated where they occur, so this is stdout, which Python would
        # flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit_with_error(
            f"Cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
        )


def _exit_with_error(message: str, suggested_commands: Iterable[str] = ()) -> None:
    """Print `message` and a `Try:` line per suggested command, and exit with code 2."""
    from segeval.cli.terminal import print_stderr
    from segeval.cli.try_lines import show_suggested_commands

    try:
        print_stderr(f"error: {message}")
        show_suggested_commands(suggested_commands)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sys.exit(ExitCode.BAD_CALL)


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Make both SIGINT and SIGTERM raise KeyboardInterrupt.

    Python cannot raise it inside a kernel, so a thread ends the process if that takes too long.
    This is as safe as a kill: files are replaced atomically, and workers exit with their parent.
    """
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    ended = Event()

    def exit_after_grace_period() -> None:
        with wakeup_reader:
            while signal_number := wakeup_reader.recv(1):
                if signal_number[0] in _SIGNALS and not ended.wait(_GRACE_SECONDS):
                    os._exit(ExitCode.INTERRUPTED)

    Thread(target=exit_after_grace_period, daemon=True).start()
    handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler)
        for signal_number in _SIGNALS
    }
    previous_wakeup_fd = signal.set_wakeup_fd(wakeup_writer.fileno())
    try:
        yield
    finally:
        ended.set()
        signal.set_wakeup_fd(previous_wakeup_fd)
        wakeup_writer.close()
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
