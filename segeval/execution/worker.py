"""Initialisation and batch execution in a local worker process."""

from __future__ import annotations

import atexit
import faulthandler
import gc
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from threading import Thread
from typing import IO, Any, NamedTuple

from segeval.execution.process_setup import (
    defer_gc,
    redirect_stdout_descriptor,
    reuse_freed_memory,
)
from segeval.kernels import load_all_kernels

_log_buffer = BufferingHandler(capacity=1000)
_TASK_INDEX_WIDTH = 12


class WorkerStatus(NamedTuple):
    """A worker's current task, stored in a file so that the parent can read it after a crash."""

    task_index: int
    has_timed_out: bool

    @classmethod
    def read(cls, path: Path) -> WorkerStatus | None:
        """Parse the status file at `path`. Return None if its worker was idle.

        The file has the task index in `_TASK_INDEX_WIDTH` bytes, then a traceback if the task timed
        out.
        """
        content = path.read_bytes()
        task_index = content[:_TASK_INDEX_WIDTH].strip()
        traceback_dump = content[_TASK_INDEX_WIDTH:]
        return cls(int(task_index), bool(traceback_dump)) if task_index else None


def initialize_worker(parent_connection: Any, inherited_connection: Any = None) -> None:
    """Initialise a worker, which exits when the parent closes its end of `parent_connection`.

    `inherited_connection` is a forked worker's copy of the parent's end, which it must close.
    """

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent_connection.recv_bytes()
        os._exit(0)

    if inherited_connection:  # a forked worker also inherits the signal and log handlers
        inherited_connection.close()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        logging.getLogger("segeval").handlers.clear()
    atexit.register(gc.freeze)  # the parent would wait while numba's objects are collected
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
    faulthandler.disable()  # the parent reports a crash as a finding
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    sys.stdout = sys.stderr  # keep a plug-in's prints out of the parent's stdout
    redirect_stdout_descriptor()
    reuse_freed_memory()
    defer_gc()
    logging.getLogger("segeval").setLevel(logging.INFO)
    logging.getLogger("segeval").addHandler(_log_buffer)
    import_module("numba")  # preload while another worker probes the first files


def run_batch(
    pickled_function: bytes,
    batch: Sequence[tuple[int, Any]],
    status_directory: Path,
    time_limit: float | None,
) -> tuple[dict[int, Any], list[str]]:
    """Apply `pickled_function` to each `(task index, task)` of `batch`.

    Returns the outcomes by task index, and the messages logged meanwhile. The current index is kept
    in a file in `status_directory`. The process exits if a task exceeds `time_limit` seconds.
    """
    function = _unpickle_function(pickled_function)
    status_file = _open_status_file(status_directory)
    outcomes = {}
    if time_limit:
        load_all_kernels()  # compilation must not count towards the time limit
    try:
        for task_index, task in batch:
            _write_status(status_file, str(task_index))
            if time_limit:
                faulthandler.dump_traceback_later(time_limit, exit=True, file=status_file)
            outcomes[task_index] = function(task)
    finally:
        faulthandler.cancel_dump_traceback_later()
        _write_status(status_file, "")
    log_messages = [record.getMessage() for record in _log_buffer.buffer]
    _log_buffer.flush()
    return outcomes, log_messages


@lru_cache(maxsize=1)
def _unpickle_function(pickled_function: bytes) -> Callable[[Any], Any]:
    return pickle.loads(pickled_function)


@cache
def _open_status_file(status_directory: Path) -> IO[bytes]:
    """Return this process's unbuffered status file. The handle is cached, so do not close it."""
    return (status_directory / str(os.getpid())).open("wb", buffering=0)


def _write_status(status_file: IO[bytes], task_index: str) -> None:
    """Overwrite the task index in `status_file`. An empty `task_index` means idle."""
    status_file.seek(0)
    status_file.write(task_index.ljust(_TASK_INDEX_WIDTH).encode())
