"""Terminal output: tables and JSON on stdout; progress and findings on stderr."""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import permutations
from typing import Any

from rich.console import Console
from rich.text import Text

from segeval.aggregation.formatting import escape_control_characters
from segeval.aggregation.summary import Summary
from segeval.errors import SuggestedFix, format_count, format_list, format_with_fixes
from segeval.findings import Finding, sort_by_level
from segeval.report.markup import PaperTable


class _Console(Console):
    """A console that ignores a closed pipe."""

    def print(self, *objects: Any, **options: Any) -> None:
        with self.suppress_broken_pipe():
            super().print(*objects, **options)

    @contextmanager
    def suppress_broken_pipe(self) -> Iterator[None]:
        """Call `on_broken_pipe` instead of propagating an `OSError` with EPIPE or EINVAL."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises EINVAL
                raise
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        """Discard further output, as after `| head`, so that the command keeps its exit code."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


stdout = _Console(highlight=False)
if not stdout.is_terminal and "COLUMNS" not in os.environ:
    stdout.width = 100  # rich's default of 80 would split the default table in a log
stderr = _Console(stderr=True, highlight=False, soft_wrap=True)

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}
_MAX_MESSAGES_PER_CODE = 5
_MAX_LISTED_CASES = 3
_PATH = re.compile(r"\S*(?:[/\\]|\w\.[A-Za-z])\S*")
_NUMBER = re.compile(r"-?\d[\d.,]*(?:e[-+]?\d+)?")
_SECONDS_BETWEEN_LINES = 5


def show_summary(summary: Summary, *, verbose: bool = False) -> None:
    """Print the closing tables and status line of a run on stdout."""
    from segeval.results.terminal_table import build_summary_table

    stdout.print(build_summary_table(summary, stdout.width, verbose=verbose))


def print_stderr(message: str) -> None:
    stderr.print(Text(escape_control_characters(message)))


def print_stdout(line: str) -> None:
    stdout.print(Text(escape_control_characters(line)), soft_wrap=not stdout.is_terminal)


def show_json(content: Any) -> None:
    with stdout.suppress_broken_pipe():
        print(json.dumps(content, indent=1), flush=True)


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


@contextmanager
def show_log_messages() -> Iterator[None]:
    """Show what the library logs, such as that kernels are being compiled."""
    logger, handler = logging.getLogger("segeval"), _StderrLogHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def show_progress(quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Show a bar on a terminal, and in a log a plain line every few seconds."""
    if quiet:
        yield None
        return
    with show_log_messages(), ExitStack() as stack:
        yield _create_progress_bar(stack) if stderr.is_terminal else _create_progress_logger()


def _create_progress_bar(stack: ExitStack) -> Callable[[int, int], None]:
    """Show a progress bar on stderr until `stack` closes; return `update(completed, total)`."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Scoring", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = stack.enter_context(Progress(*columns, console=stderr, transient=True))
    task = bar.add_task("", total=None)
    return lambda completed, total: bar.update(task, completed=completed, total=total)


def _create_progress_logger() -> Callable[[int, int], None]:
    """Return a progress callback that prints a line every few seconds, and on first completion."""
    last_print_time, has_finished = time.monotonic(), False

    def report_progress(completed: int, total: int) -> None:
        nonlocal last_print_time, has_finished
        is_first_finish = completed == total and not has_finished  # `explain` makes several passes
        if is_first_finish or time.monotonic() - last_print_time > _SECONDS_BETWEEN_LINES:
            last_print_time = time.monotonic()
            has_finished |= is_first_finish
            print_stderr(f"Finished {completed:,} of {format_count(total, 'case')}.")

    return report_progress


def group_by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the findings of different cases whose messages differ only in file names and numbers."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    occurrences: Counter[object] = Counter()
    for finding in findings:
        cause = finding.level, finding.code, _remove_case_details(finding)
        # Similar findings of one case, such as one per structure, stay separate messages.
        occurrences[cause, finding.case] += 1
        groups[cause, occurrences[cause, finding.case]].append(finding)
    return list(groups.values())


def _remove_case_details(finding: Finding) -> str:
    """Return the message without file names and numbers. Directories stay: they identify the side."""
    if not (case := finding.case):
        return finding.message

    def keep_directories(path: re.Match[str]) -> str:
        return "/".join(part for part in re.split(r"[/\\]", path[0])[:-1] if part != case)

    return _NUMBER.sub("", _PATH.sub(keep_directories, finding.message))


def remove_fix_advice(message: str, fixes: Sequence[SuggestedFix]) -> str:
    """Remove the last sentence of `message` if it only repeats `fixes`, which `Try:` lines show."""
    for count in range(1, len(fixes) + 1):
        for selection in permutations(fixes, count):
            message = message.removesuffix(format_with_fixes("", selection))
    return message


def show_findings(
    findings: Iterable[Finding],
    quiet: bool,
    details_path: str | None,
    *,
    shown_fixes: Sequence[SuggestedFix] = (),
    max_messages: int | None = None,
    verbose: bool = False,
) -> None:
    """Print one message per cause on stderr, with the count and the names of its cases.

    Args:
        findings: The findings to print.
        quiet: Omit the level `info`.
        details_path: The file that holds all findings. If None, no message or case name is omitted.
        shown_fixes: The fixes that follow as `Try:` lines, and are not repeated in a message.
        max_messages: Print only this many messages, the most severe first.
        verbose: Print each finding as a message of its own.
    """
    selected = [finding for finding in findings if not (quiet and finding.level == "info")]
    if max_messages:
        selected = sort_by_level(selected)
    groups = [[finding] for finding in selected] if verbose else group_by_cause(selected)
    is_abridged = details_path is not None and not verbose
    counts_by_code: Counter[str] = Counter()
    printed_count = omitted_count = 0
    for group in groups:
        first = group[0]
        counts_by_code[first.code] += 1
        if is_abridged and (
            counts_by_code[first.code] > _MAX_MESSAGES_PER_CODE or printed_count == max_messages
        ):
            omitted_count += len(group)
            continue
        printed_count += 1
        subject = _format_cases(group, _MAX_LISTED_CASES if is_abridged else len(group))
        message = escape_control_characters(subject + remove_fix_advice(first.message, shown_fixes))
        label = f"{first.level} ({first.code}): ", _STYLES[first.level]
        stderr.print(Text.assemble(label, message))
    if omitted_count:
        print_stderr(f"See {details_path} for {format_count(omitted_count, 'more finding')}.")


def _format_cases(group: Sequence[Finding], max_names: int) -> str:
    """Return the prefix that names the cases of `group` and, if their messages differ, the first."""
    first_case = group[0].case
    if len(group) == 1:
        return f"case {first_case}: " if first_case else ""
    names = format_list((finding.case for finding in group), max_names)
    is_uniform = len({finding.message for finding in group}) == 1
    example = "" if is_uniform else f", for example {first_case}"
    return f"{len(group):,} cases ({names}){example}: "


def show_table(table: PaperTable) -> None:
    """Print the caption and the cells of `table` on stdout, split to fit the terminal."""
    from segeval.results.terminal_table import Column, build_fitted_tables

    print_stdout(table.caption)
    columns = [
        Column(escape_control_characters(heading), [row[i] for row in table.rows])
        for i, heading in enumerate(table.header)
    ]
    names, *labels = columns[: table.text_columns]
    groups = [[column] for column in columns[table.text_columns :]]
    stdout.print(
        build_fitted_tables(names, groups, stdout.width, name_width_fraction=0.55, labels=labels)
    )
