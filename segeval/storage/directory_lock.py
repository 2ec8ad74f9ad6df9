"""Locking of a run's output directories, and archiving of their previous results."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from segeval.errors import SuggestedFix, UsageError
from segeval.files import lock_file, translate_write_errors, write_text
from segeval.storage import output_files
from segeval.storage.output_directory import OutputDirectory

_SOURCES_FILE = "sources.json"
_OWNER_FILE = "owner.json"


@contextmanager
def lock_output_directories(
    output_root: Path,
    targets: Sequence[OutputDirectory],
    sources: Sequence[Mapping[str, str]],
    replace_other_inputs: bool,
) -> Iterator[list[Path]]:
    """Lock each model's directory, move its earlier results aside, and yield the state directories.

    Nothing is moved until every directory has been checked and locked.

    Args:
        output_root: The run's --out, which is the only target or the parent of all.
        targets: The output directory of each model.
        sources: The input paths of each target's model.
        replace_other_inputs: If False, raise `UsageError` if a target has results of other inputs.
    """
    if not replace_other_inputs:
        for target, model_sources in zip(targets, sources, strict=True):
            _require_same_sources(target.root, model_sources, output_root)
    with _lock_all(targets), ExitStack() as stack:
        state_directories = [target.root / output_files.STATE for target in targets]
        for target, state_directory, model_sources in zip(
            targets, state_directories, sources, strict=True
        ):
            with translate_write_errors(target.root):
                write_text(state_directory / _SOURCES_FILE, json.dumps(model_sources))
            _archive_previous_results(target)
            stack.callback(_discard_replaced_results, target)
        yield state_directories


@contextmanager
def _lock_all(targets: Sequence[OutputDirectory]) -> Iterator[None]:
    """Lock any number of directories with one open file.

    Only the first directory's lock stays open. With several, each gets an owner file that names
    the first directory and this run, and counts as locked while that run holds that lock.
    """
    first_root = targets[0].root
    owner = json.dumps([str(first_root.resolve()), secrets.token_hex(8)])
    with ExitStack() as stack:
        for target in targets:
            with translate_write_errors(target.root), ExitStack() as temporary_stack:
                owner_path = target.create_state_directory() / _OWNER_FILE
                lock = _acquire_lock(target.root, target.root)
                (stack if target is targets[0] else temporary_stack).enter_context(lock)
                _require_no_live_owner(target.root)
                owner_path.unlink(missing_ok=True)
                if len(targets) > 1:
                    write_text(owner_path, owner)
                    stack.callback(_remove_owner_file, owner_path)
        yield


def _acquire_lock(directory: Path, requested_directory: Path) -> Any:
    """Return the acquired lock of `directory`, or raise UsageError about `requested_directory`."""
    from filelock import SoftFileLock, Timeout

    state_directory = directory / output_files.STATE
    try:
        return lock_file(state_directory / "lock", 0) or SoftFileLock(
            state_directory / "marker"
        ).acquire(0)
    except Timeout as error:
        # The marker file of a soft lock remains if its run was killed on another machine.
        is_marker = error.lock_file.endswith("marker")
        stale_marker_advice = (
            f" If no run is active, remove {error.lock_file}." if is_marker else ""
        )
        raise UsageError(
            f"Another run is writing to {requested_directory}. Wait for it, or choose another "
            f"directory with --out.{stale_marker_advice}"
        ) from None


def _require_no_live_owner(directory: Path) -> None:
    """Raise UsageError if the run that the owner file of `directory` names still holds its lock."""
    try:
        owner = (directory / output_files.STATE / _OWNER_FILE).read_bytes()
        first_root = Path(json.loads(owner)[0])
        is_current = (first_root / output_files.STATE / _OWNER_FILE).read_bytes() == owner
    except (OSError, ValueError, LookupError, TypeError):
        return
    if is_current and not first_root.samefile(directory):
        with _acquire_lock(first_root, directory):
            pass


def _remove_owner_file(path: Path) -> None:
    with suppress(OSError):  # a stale one is harmless once the lock is released
        path.unlink()


def _discard_replaced_results(output_directory: OutputDirectory) -> None:
    """Delete the archived previous results if the run has written a new summary.json."""
    if (output_directory.root / output_files.SUMMARY).exists():
        output_directory.remove(output_directory.list_recorded_files(output_files.PREVIOUS_RESULTS))
        output_directory.compact_manifest()


def _archive_previous_results(output_directory: OutputDirectory) -> None:
    """Move the result files to `PREVIOUS_RESULTS`, summary first.

    protocol.yaml is not moved, since it may be an input of this run.
    """
    if (output_directory.root / output_files.SUMMARY).exists():
        output_directory.remove(output_directory.list_recorded_files(output_files.PREVIOUS_RESULTS))
        for name in output_files.RESULT_FILES:
            if name != output_files.PROTOCOL:
                output_directory.move_output(name, f"{output_files.PREVIOUS_RESULTS}/{name}")


def _require_same_sources(root: Path, sources: Mapping[str, str], output_root: Path) -> None:
    """Raise `UsageError` if `root` has results of inputs other than `sources`.

    The error suggests an unused directory beside `output_root`, the run's --out.
    """
    stored_sources, current_sources = sources, sources
    try:
        stored_sources = json.loads((root / output_files.STATE / _SOURCES_FILE).read_bytes())
    except (OSError, ValueError):
        # A copy or a Git checkout lacks that file, so compare the input names in summary.json.
        with suppress(OSError, ValueError, LookupError, TypeError):
            provenance = json.loads((root / output_files.SUMMARY).read_bytes())["provenance"]
            stored_sources = {side: Path(provenance.get(side, "")).name for side in sources}
            current_sources = {side: Path(path).name for side, path in sources.items()}
    if stored_sources != current_sources:
        candidates = (output_root.with_name(f"{output_root.name}-{number}") for number in count(2))
        raise UsageError(
            f"{root} holds the results of {stored_sources.get('predictions') or 'other predictions'} against "
            f"{stored_sources.get('references') or 'other references'}. "
            f"They are replaced only if you pass --out {output_root}.",
            SuggestedFix(
                out=str(next(candidate for candidate in candidates if not candidate.exists()))
            ),
        )
