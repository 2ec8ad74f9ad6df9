"""Atomic file replacement, locking, cached reading, hashing and change detection."""

import errno
import hashlib
import io
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from segeval.errors import UsageError

Value = TypeVar("Value")

_MAX_CACHED_FILE_BYTES = 1 << 20
_MAX_CACHED_FILE_COUNT = 64  # both sides of a batch of the smallest cases
# The contents of the files read last within `cache_small_files`; None for a larger file.
_file_contents: ContextVar[dict[str, bytes | None]] = ContextVar("file_contents")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    temporary = path.with_name(f".{secrets.token_hex(4)}.partial.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically replace `path` with `text` in UTF-8, without translating newlines."""
    with replace_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


@contextmanager
def translate_write_errors(path: Path, note: str = "") -> Iterator[None]:
    """Convert an `OSError` in the block to a `UsageError` that names `path` and ends with `note`."""
    try:
        yield
    except OSError as error:
        is_locked = os.name == "nt" and isinstance(error, PermissionError) and path.is_file()
        fix = "Close it if Excel or another program has it open" if is_locked else "Fix that"
        cause = f"Cannot write to {path}: {str(error.strerror).rstrip('.')}."
        raise UsageError(f"{cause} {fix}, or choose another path. {note}".strip()) from None


def require_file_closed(path: Path) -> None:
    """Raise `UsageError` on Windows if another process has `path` open, which blocks replacing it."""
    if os.name == "nt" and path.is_file():
        with translate_write_errors(path):
            path.replace(path)


def lock_file(path: Path, timeout_seconds: float) -> Any:
    """Acquire a lock on `path`, and return a context manager that releases it.

    Return None if the file system (Lustre, NFS) has no locking. Raises `filelock.Timeout` after
    `timeout_seconds`.
    """
    from filelock import FileLock

    try:
        return FileLock(path, timeout=timeout_seconds, fallback_to_soft=False).acquire()
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return None
        raise


@contextmanager
def cache_small_files() -> Iterator[None]:
    """Within the block, read each small file from disk once, for its hash, header and voxels."""
    token = _file_contents.set({})
    try:
        yield
    finally:
        _file_contents.reset(token)


def read_small_file(path: Path) -> bytes | None:
    """Return the content of `path`, or None outside `cache_small_files` or if it exceeds 1 MiB."""
    if (contents := _file_contents.get(None)) is None:
        return None
    if (key := str(path)) not in contents:
        if len(contents) >= _MAX_CACHED_FILE_COUNT:
            contents.clear()
        with open(key, "rb", buffering=0) as stream:  # noqa: PTH123, Path.open is slower
            is_small = os.fstat(stream.fileno()).st_size <= _MAX_CACHED_FILE_BYTES
            contents[key] = stream.readall() if is_small else None
    return contents.get(key)


def open_binary(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, from memory if `read_small_file` has it."""
    content = read_small_file(path)
    return path.open("rb") if content is None else io.BytesIO(content)


def compute_file_sha256(path: Path) -> str:
    if (content := read_small_file(path)) is not None:
        return hashlib.sha256(content).hexdigest()
    with path.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def get_stat_signature(path: Path) -> tuple[int, ...] | None:
    """Return `(size, mtime_ns, ctime_ns)` of `path`, or None on `OSError`."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class FileLruCache(Generic[Value]):
    """An LRU cache of values computed from files, keyed by their paths and stat signatures."""

    def __init__(self, size: int) -> None:
        self._size, self._values = size, dict[tuple[Any, ...], Value]()

    def get(self, files: Iterable[Path], compute: Callable[[], Value]) -> Value:
        """Return the cached value for `files`, calling `compute` if there is none or a file has changed."""
        key = tuple((file.absolute(), get_stat_signature(file)) for file in files)
        value = self._values.pop(key, None)
        if value is None:
            with cache_small_files():  # the outer cache may hold content that predates `key`
                value = compute()
        self._values[key] = value
        for oldest in list(self._values)[: -self._size]:
            self._values.pop(oldest, None)
        return value
