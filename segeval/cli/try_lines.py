"""`Try:` lines: the user's command line with a `SuggestedFix` applied."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable
from itertools import chain, count
from pathlib import Path

import typer

from segeval.cli.options import DEFAULT_OUT
from segeval.cli.terminal import print_stderr
from segeval.diagnostics.suggested_fixes import build_acceptance
from segeval.errors import SuggestedFix
from segeval.shell import format_command_line

_MAX_LINES = 3
_COMMANDS_WITH_PREDICTIONS = ("run", "check", "explain")


def show_suggested_commands(commands: Iterable[str]) -> None:
    """Print a `Try:` line per command, after a reminder if they read standard input."""
    commands = list(commands)
    if any(re.search(r" --config[ =]-( |$)", command) for command in commands):
        print_stderr("--config - reads standard input, so pipe the protocol in again.")
    for command in commands:
        print_stderr(f"Try: {command}")


def build_suggested_commands(
    context: typer.Context, fixes: Iterable[SuggestedFix], output_directory: Path | None = None
) -> dict[str, SuggestedFix]:
    """Map up to three command lines to the fixes that they apply. One that accepts findings is last.

    Args:
        context: The running command, whose arguments are in `sys.argv`.
        fixes: The candidates, most likely first.
        output_directory: Where the running command wrote its results, if it did.
    """
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in (
        *_COMMANDS_WITH_PREDICTIONS,
        "init",
        "agreement",
        "tune",
        "apply",
        "audit",
    ):
        return {}
    parameters = context.command.params
    flags = {name for p in parameters if getattr(p, "is_flag", False) for name in p.opts}
    if arguments[0] not in _COMMANDS_WITH_PREDICTIONS:
        fixes = (fix for fix in fixes if not fix.sides or len(fix.sides) == 1)
    fixes = list(fixes)
    # Once one line has run, the default directory would refuse the results of another's inputs.
    needs_out = arguments[0] == "run" and len({fix.sides for fix in fixes}) > 1
    if needs_out and not output_directory:
        output_directory = _find_unused_directory()

    def format_commands(selected: Iterable[SuggestedFix]) -> dict[str, SuggestedFix]:
        commands: dict[str, SuggestedFix] = {}
        for fix in selected:
            changed = apply_fix_to_arguments(arguments, flags, fix, output_directory, needs_out)
            line = format_command_line([*_get_program_command(), *changed])
            if changed != arguments and line.isprintable():
                commands.setdefault(line, fix)
        return commands

    codes = [code for fix in fixes for code in fix.accepted_codes]
    acceptance = format_commands([build_acceptance(codes)] if codes else [])
    others = format_commands(fix for fix in fixes if not fix.accepted_codes)
    return dict(list(others.items())[: _MAX_LINES - len(acceptance)]) | acceptance


def _find_unused_directory() -> Path:
    names = (f"{DEFAULT_OUT}-{number}" for number in count(2))
    return next(path for path in chain([DEFAULT_OUT], map(Path, names)) if not path.exists())


def apply_fix_to_arguments(
    original_arguments: list[str],
    flags: Collection[str],
    fix: SuggestedFix,
    output_directory: Path | None,
    needs_out: bool = False,
) -> list[str]:
    """Return the command line with `fix` applied, or `original_arguments` if it does not apply.

    `flags` are the options that take no value. `--out output_directory` is added if `fix` changes
    the inputs or `needs_out` is set.
    """
    arguments = list(original_arguments)
    positional_indices: list[int] = []
    options: list[tuple[str, str]] = []
    end = original_arguments.index("--") if "--" in original_arguments else len(original_arguments)
    tokens = iter(list(enumerate(original_arguments))[1:])
    for position, token in tokens:
        if position > end or not token.startswith("-"):
            positional_indices.append(position)
        elif position < end and token not in flags:
            name, equals, value = token.partition("=")
            options.append((name, value if equals else next(tokens, (0, ""))[1]))
    if fix.model:
        single_model_arguments = [
            token
            for index, token in enumerate(original_arguments)
            if index not in positional_indices[1:-1]
        ]
        single_model_arguments[positional_indices[0]] = fix.model
        return apply_fix_to_arguments(
            single_model_arguments, flags, fix._replace(model=None), output_directory, needs_out
        )
    added = [("--set", setting) for setting in fix.settings]
    if fix.sides and len(positional_indices) > 2:  # several models: the fix names none of them
        return original_arguments
    sides = [f".{os.sep}{side}" if side.startswith("-") else side for side in fix.sides or ()]
    if sides[2:] and original_arguments[0] != "run":
        return original_arguments
    # The default directory would refuse the results of other inputs.
    if fix.out or (output_directory and (sides or needs_out) and "--out" not in dict(options)):
        added.append(("--out", fix.out or str(output_directory)))
    arguments[end:end] = [token for option in added if option not in options for token in option]
    if sides:
        shift = len(arguments) - len(original_arguments)
        *firsts, last = (position + shift * (position > end) for position in positional_indices)
        arguments[last] = sides[-1]
        for first in firsts:  # `audit` has only REFS
            arguments[first : first + 1] = sides[:-1]
    return arguments


def _get_program_command() -> list[str]:
    """Return `["segeval"]` if PATH resolves it to this installation, else the invoked command."""
    invoked_path, executable = Path(sys.argv[0]), shutil.which("segeval")
    install_directories = {Path(sys.executable).parent.resolve(), invoked_path.resolve().parent}
    if executable and Path(executable).resolve().parent in install_directories:
        return ["segeval"]
    return (
        [sys.orig_argv[0], "-m", "segeval"] if invoked_path.name == "__main__.py" else [sys.argv[0]]
    )
