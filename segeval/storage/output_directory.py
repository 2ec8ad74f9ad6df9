"""An output directory with a manifest of the files that segeval wrote to it.

A file is replaced or deleted only if the manifest has its hash. Each manifest line is appended
before its file is renamed into place, so a killed process leaves no unlisted output.

Outputs without a manifest (format version 1, and copies that lack the state directory) are detected by
content. Detection never deletes a file: it lets a command back the file up instead of failing.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from segeval.errors import UsageError
from segeval.files import (
    replace_atomically,
    require_file_closed,
    translate_write_errors,
    write_text,
)
from segeval.io.streams import CORRUPTION_ERRORS, open_stream
from segeval.storage import output_files

logger = logging.getLogger("segeval")

_OUTPUT_MANIFEST = f"{output_files.STATE}/record"
_BACKUP_DIRECTORY = "kept"
_UNVERIFIED = "unknown"  # placeholder hash of an output that predates the manifest
_GITIGNORE = "*\n!.gitignore\n!record\n"
_BINARY_SUFFIXES = (".gz", ".pdf", ".xlsx")

WRITER_SIGNATURE = "Written by segeval"
_MAX_SEARCHED_BYTES = 1 << 24
_STUDY_PREFIX = b'{"written_by":"segeval"'
# How each command's summary file starts, with whitespace removed.
_SUMMARY_PREFIXES: dict[str, bytes | tuple[bytes, ...]] = {
    output_files.SUMMARY: b'{"format_version":',
    f"{output_files.PREVIOUS_RESULTS}/{output_files.SUMMARY}": b'{"format_version":',
    output_files.COMPARISON: _STUDY_PREFIX,
    output_files.AGREEMENT: _STUDY_PREFIX,
    output_files.TUNING: _STUDY_PREFIX,
    output_files.AUDIT: _STUDY_PREFIX,
    output_files.CHALLENGE_METRICS: (
        b'{"complete":true,"cases":{"total":',
        b'{"complete":false,"cases":{"total":',
    ),
}
_FILES_BY_SUMMARY = {
    output_files.COMPARISON: (*output_files.COMPARISON_FILES, output_files.REPORT),
    output_files.AGREEMENT: (*output_files.AGREEMENT_FILES, output_files.REPORT),
    output_files.CHALLENGE_METRICS: (output_files.CHALLENGE_METRICS,),
    output_files.TUNING: (output_files.PROTOCOL, output_files.TUNING),
    output_files.AUDIT: output_files.AUDIT_FILES,
}


@contextmanager
def open_output_directory(root: Path) -> Iterator[OutputDirectory]:
    """Yield the output directory at `root`, which is created on the first write."""
    with translate_write_errors(root):
        output_directory = OutputDirectory(root)
    yield output_directory
    with translate_write_errors(root):
        output_directory.compact_manifest()


@contextmanager
def open_study_directory(root: Path, names: Sequence[str]) -> Iterator[OutputDirectory]:
    """Yield the output directory for a study's files `names`, of which the last is its summary.

    Raises `UsageError` if they would replace a user's files or another command's results.
    """
    with open_output_directory(root) as output_directory:
        with translate_write_errors(root):
            output_files.validate_directory_owner(root, names[-1])
        output_directory.require_replaceable(names)
        yield output_directory


class OutputDirectory:
    """An output directory. Files are identified by relative paths with forward slashes."""

    def __init__(self, root: Path) -> None:
        """Read the output manifest under `root`, and mark outputs that it lacks as unverified."""
        self.root = root
        self._hashes = _read_output_manifest(root / _OUTPUT_MANIFEST)
        self._pending_unverified = [
            name
            for name in _list_unrecorded_outputs(root, self._hashes)
            if name not in self._hashes
        ]
        self._hashes |= {name: {_UNVERIFIED} for name in self._pending_unverified}
        self._written_hashes: dict[str, str] = {}
        self._backup_directory: Path | None = None

    def list_recorded_files(self, prefix: str) -> list[str]:
        """List the manifest's files under the subdirectory `prefix`."""
        return [name for name in self._hashes if name.startswith(f"{prefix}/")]

    def is_verified_output(self, name: str) -> bool:
        """Return True if `name` is a regular file whose hash is in the manifest."""
        path = self.root / name
        is_regular_file = name in self._hashes and path.is_file() and not path.is_symlink()
        return is_regular_file and _hash_output_file(path) in self._hashes[name]

    def _is_unverified(self, name: str) -> bool:
        """Return True if segeval may have written `name`, but no hash shows that it is unedited."""
        path = self.root / name
        if name in self._hashes:
            return _UNVERIFIED in self._hashes[name] and path.is_file()
        return path.is_file() and _has_writer_signature(path)

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise `UsageError` if writing one of `names` would replace a user's file."""
        for name in names:
            require_file_closed(path := self.root / name)
            with translate_write_errors(path):
                if (path.exists() or path.is_symlink()) and not (
                    self.is_verified_output(name) or self._is_unverified(name)
                ):
                    raise UsageError(
                        f"{path} was not written by segeval, or was edited, and will not be replaced. "
                        "Move it, or choose another output path."
                    )

    def write(self, name: str, write_file: Callable[[Path], object]) -> None:
        """Call `write_file` on a temporary path, then atomically rename that file to `name`."""
        path = self.root / name
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(path) as temporary:
                write_file(temporary)
                self.require_replaceable([name])
                self._back_up_if_unverified(name)
                self._record_digest(name, _hash_output_file(temporary))

    def write_text(self, name: str, text: str) -> None:
        """Write `text` to `name` atomically, as UTF-8 without newline translation."""
        self.write(
            name, lambda path: path.write_text(text, "utf-8", "backslashreplace", newline="")
        )

    def move_output(self, name: str, new_name: str) -> None:
        """Rename `name` to `new_name` if it is a verified output. An unverified one is backed up."""
        with translate_write_errors(self.root / name):
            self._back_up_if_unverified(name)
            if self.is_verified_output(name):
                self.require_replaceable([new_name])
                self._back_up_if_unverified(new_name)
                self._record_digest(new_name, _hash_output_file(self.root / name))
                (self.root / new_name).parent.mkdir(parents=True, exist_ok=True)
                (self.root / name).replace(self.root / new_name)

    def remove(self, names: Iterable[str]) -> None:
        """Delete the verified outputs among `names`, back up unverified ones, and leave other files."""
        for name in list(names):
            with translate_write_errors(path := self.root / name):
                self._back_up_if_unverified(name)
                if self.is_verified_output(name):
                    path.unlink()
            for parent in PurePosixPath(name).parents[:-1]:
                with suppress(OSError):  # an empty subdirectory would be read as a case
                    (self.root / parent).rmdir()

    def _back_up_if_unverified(self, name: str) -> None:
        """Move `name` to a new backup directory if it is an output that may have been edited."""
        if not self._is_unverified(name) or self.is_verified_output(name):
            return
        if self._backup_directory is None:
            candidates = (
                self.root / (f"{_BACKUP_DIRECTORY}-{n}" if n > 1 else _BACKUP_DIRECTORY)
                for n in count(1)
            )
            self._backup_directory = next(
                candidate for candidate in candidates if not candidate.exists()
            )
            logger.info(
                "Earlier files that may have been edited are kept in %s.", self._backup_directory
            )
        self._append_entries([])
        target = self._backup_directory / name.removeprefix(f"{output_files.STATE}/")
        target.parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).replace(target)

    def create_state_directory(self) -> Path:
        """Create and return the state directory, whose .gitignore admits only the manifest."""
        (state_directory := self.root / output_files.STATE).mkdir(parents=True, exist_ok=True)
        if not (self.root / _OUTPUT_MANIFEST).exists():
            write_text(state_directory / ".gitignore", _GITIGNORE)
        return state_directory

    def _record_digest(self, name: str, digest: str) -> None:
        """Add `digest` to the accepted hashes of `name`, on disk and in memory."""
        self._append_entries([(name, digest)])
        self._hashes[name] = self._hashes.get(name, set()) - {_UNVERIFIED} | {digest}
        self._written_hashes[name] = digest

    def _append_entries(self, entries: list[tuple[str, str]]) -> None:
        """Append the pending unverified files and the `(name, hash)` `entries` to the manifest."""
        self.create_state_directory()
        entries = [*((name, _UNVERIFIED) for name in self._pending_unverified), *entries]
        with (self.root / _OUTPUT_MANIFEST).open("a", encoding="ascii") as stream:
            # Start a new line, since a killed process may have truncated the last one.
            stream.write("\n" + _format_entries(entries))
        self._pending_unverified = []

    def compact_manifest(self) -> None:
        """Drop the manifest lines of deleted files and the superseded hashes of rewritten files."""
        if (self.root / _OUTPUT_MANIFEST).exists():
            hashes = _read_output_manifest(self.root / _OUTPUT_MANIFEST) | {
                n: {h} for n, h in self._written_hashes.items()
            }
            entries = [
                (n, h) for n, digests in hashes.items() if (self.root / n).exists() for h in digests
            ]
            write_text(self.root / _OUTPUT_MANIFEST, _format_entries(sorted(entries)))


def _format_entries(entries: Iterable[tuple[str, str]]) -> str:
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def _read_output_manifest(path: Path) -> dict[str, set[str]]:
    """Return the accepted hashes by file name from the manifest at `path`, skipping corrupt lines."""
    hashes = defaultdict[str, set[str]](set)
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, TypeError, RecursionError):
            name, digest = json.loads(line)
            # Ignore entries that point outside the output directory.
            if not (Path(name).anchor or ".." in Path(name).parts):
                hashes[name] = hashes[name] - {_UNVERIFIED} | {digest}
    return dict(hashes)


def _hash_output_file(path: Path) -> str:
    """Return the SHA-256 of `path`, with CRLF normalized to LF in text files, as Git may convert it."""
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20) + stream.readline():
            is_verbatim = path.suffix in _BINARY_SUFFIXES or b"\r" not in block
            digest.update(block if is_verbatim else block.replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _has_writer_signature(path: Path) -> bool:
    """Return True if the start of the report, figure or volume at `path` has `WRITER_SIGNATURE`."""
    with suppress(*CORRUPTION_ERRORS, OSError), open_stream(path) as stream:
        return WRITER_SIGNATURE.encode() in stream.read(
            _MAX_SEARCHED_BYTES if path.suffix == ".pdf" else 4096
        )
    return False


def _list_unrecorded_outputs(root: Path, recorded: Collection[str]) -> list[str]:
    """List the files in `root` that a command wrote without a manifest.

    They are recognised by a summary file that is not among the `recorded` names.
    """
    for summary, prefix in _SUMMARY_PREFIXES.items():
        if summary in recorded or not (root / summary).is_file():
            continue
        with (root / summary).open("rb") as stream:
            if not b"".join(stream.read(100).split()).startswith(prefix):
                continue
        previous_names = [
            f"{output_files.PREVIOUS_RESULTS}/{name}" for name in output_files.RESULT_FILES
        ]
        volumes = [
            path.relative_to(root).as_posix()
            for subdirectory in (
                output_files.MAPS,
                f"{output_files.CONSENSUS}/majority",
                f"{output_files.CONSENSUS}/staple",
            )
            for path in (root / subdirectory).rglob("*.nii.gz")
        ]
        names = _FILES_BY_SUMMARY.get(summary, (*output_files.RESULT_FILES, *previous_names))
        return [name for name in (*names, *volumes) if (root / name).is_file()]
    return []
