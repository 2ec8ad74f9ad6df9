"""The arguments and exit codes that commands share."""

from __future__ import annotations

import atexit
import glob
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from segeval.protocol.loading import WithSettings
    from segeval.protocol.yaml_text import Document


DEFAULT_OUT = Path("segeval-results")
STANDARD_STREAM = Path("-")  # given in place of a file or directory


class ExitCode(IntEnum):
    OK = 0
    BAD_CALL = 2
    INCOMPLETE = 3
    GATE_FAILED = 4
    INTERRUPTED = 130


Predictions = Annotated[
    Path,
    Argument(
        metavar="PREDS",
        help="Give the predictions as a directory, a file, or a pattern with {case}.",
    ),
]
Models = Annotated[
    list[str],
    Argument(
        metavar="[NAME=]PREDS...",
        help="Give each model's predictions as a directory, a file, or a pattern with {case}.",
    ),
]
References = Annotated[
    Path,
    Argument(
        metavar="REFS", help="Give the references as a directory, a file, or a pattern with {case}."
    ),
]
Config = Annotated[
    Path | None,
    Option(metavar="FILE", help="Read the protocol from this YAML file; - is standard input."),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a protocol key, such as surface.tolerance_mm=1. You can repeat it.",
    ),
]
Plugins = Annotated[
    list[Path] | None,
    Option(
        "--plugin", metavar="FILE", help="Load your metrics from a Python file. You can repeat it."
    ),
]
Preset = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Use a tool's or a challenge's rules.",
    ),
]
Jobs = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Use this many processes. By default, segeval chooses from the cores, memory and workload.",
    ),
]
CacheDir = Annotated[Path | None, Option(metavar="DIR", help="Keep the reference cache here.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress and no minor findings.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of the table.")]
Manifest = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Take cases, patients and subgroups from this CSV or .xlsx.",
    ),
]
Splits = Annotated[
    Path | None,
    Option(metavar="FILE", help="Take the folds from this splits_final.json."),
]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="Find the scans here, named as the cases are.")
]
Regions = Annotated[
    Path | None,
    Option(metavar="DIR", help="Score each case only inside its mask here."),
]
Raters = Annotated[
    list[str] | None,
    Option(
        "--rater", metavar="[NAME=]DIR", help="Add another rater's references. You can repeat it."
    ),
]
Workbook = Annotated[bool, Option("--workbook", help="Also write results.xlsx, for Excel.")]
ResultsDirectory = Annotated[
    Path, Argument(metavar="RESULTS", help="Give the --out directory of a run.")
]
Baseline = Annotated[
    Path | None,
    Option(metavar="RESULTS", help="Let the gates and --markdown compare with these results."),
]
Report = Annotated[bool, Option("--report", help="Also write report.html.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write the gates as JUnit XML.")]
Markdown = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write the verdict and the scores as Markdown; - is stdout."),
]


@contextmanager
def open_protocol(
    config: Path | None, settings: list[str] | None, plugins: list[Path] | None
) -> Iterator[WithSettings]:
    """Yield --config combined with --set, with the metrics of --plugin registered until the block ends.

    Until then stdout goes to stderr, so that a plug-in's output cannot corrupt --json.
    """
    from segeval.execution import process_setup
    from segeval.metrics.plugins import load_plugins
    from segeval.protocol.loading import WithSettings

    source = _read_protocol_from_stdin() if config == STANDARD_STREAM else config
    with (
        redirect_stdout(sys.stderr),
        process_setup.redirect_stdout_descriptor_temporarily(),
        load_plugins(plugins or ()),
    ):
        try:
            yield WithSettings(source, settings or ())
        finally:
            # Registered last, so that it runs before any exit handler of a plug-in.
            atexit.register(process_setup.redirect_stdout_descriptor)


def _read_protocol_from_stdin() -> Document:
    """Parse standard input. Raises `ProtocolError` if it is a terminal, unreadable, empty or invalid."""
    from segeval.errors import ProtocolError
    from segeval.protocol.yaml_text import MAX_BYTES, parse_yaml

    advice = "Pipe the protocol into the command, or give --config a file."
    if sys.stdin is None or sys.stdin.isatty():
        state = "closed" if sys.stdin is None else "a terminal"
        raise ProtocolError(f"--config - reads standard input, which is {state}. {advice}")
    try:
        document = parse_yaml(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input")
    except OSError as error:
        raise ProtocolError(f"standard input: cannot be read: {error.strerror}. {advice}") from None
    # If the command before the pipe failed, the defaults would pass without the protocol's gates.
    if document.data is None:
        raise ProtocolError(f"--config - reads standard input, which is empty. {advice}")
    return document


def has_name(text: str) -> bool:
    """Return True if `text` is NAME=PATH, not a path or pattern such as epoch=3/{case}.nii."""
    name, equals, path = text.partition("=")
    if not equals or re.search(r"[{*]", name):
        return False
    # A directory whose name contains "=" may be followed by a pattern.
    rest = re.split(r"[/\\]", path)[0]
    if re.search(r"[{*]", rest):
        return not any(Path(name).parent.glob(f"{glob.escape(Path(name).name)}=*"))
    return not os.path.lexists(f"{name}={rest}")


def parse_named_paths(arguments: list[str]) -> dict[str, list[Path]]:
    """Group paths by name: NAME for NAME=PATH, and the trailing components for a bare path."""
    from segeval.api.arguments import assign_short_names

    bare = [text for text in arguments if not has_name(text)]
    name_of = {str(path): name for name, path in assign_short_names(bare).items()}
    named: dict[str, list[Path]] = {}
    for text in arguments:
        name, path = (name_of[text], text) if text in name_of else text.split("=", 1)
        named.setdefault(name, []).append(Path(path).expanduser())
    return named


def parse_result_arguments(arguments: list[str]) -> dict[str, list[Path]]:
    """Group result directories by name, expanding the --out of a multi-model run to its models."""
    from segeval.analysis.checkpoints import sort_checkpoints
    from segeval.storage.result_files import list_model_directories

    def expand_argument(text: str) -> list[str]:
        subdirectories = {
            directory.name: str(directory) for directory in list_model_directories(Path(text))
        }
        return [subdirectories[name] for name in sort_checkpoints(subdirectories)] or [text]

    return parse_named_paths([argument for text in arguments for argument in expand_argument(text)])


def parse_rater_arguments(arguments: list[str] | None, *others: Path) -> dict[str, Path]:
    """Map each rater's name to its path, including `others`. Return {} if there are no `arguments`.

    Raises `UsageError` if two raters have the same name.
    """
    from segeval.errors import UsageError

    named = parse_named_paths([*map(str, others), *arguments]) if arguments else {}
    if repeated := [name for name, paths in named.items() if len(paths) > 1]:
        raise UsageError(f"Two raters are named {repeated[0]}. Give each a different NAME=.")
    return {name: path for name, (path,) in named.items()}
