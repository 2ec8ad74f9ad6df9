"""A thread pool that stays usable in both processes after a fork."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from importlib import import_module
from typing import TypeVar
from weakref import WeakKeyDictionary

Result = TypeVar("Result")

_THREAD_NAME_PREFIX = "segeval-scoring"
_executors: WeakKeyDictionary[ForkSafeThreadPool, ThreadPoolExecutor] = WeakKeyDictionary()
_executors_lock = threading.RLock()


class ForkSafeThreadPool:
    """Finishes its tasks and joins its threads before a fork, and starts new threads on demand.

    A child inherits no threads, so it would wait forever for their tasks and for their locks.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        _register_fork_handlers()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Schedule `task`, starting the threads if necessary, and return its future."""
        with _executors_lock:
            if self not in _executors:
                _executors[self] = ThreadPoolExecutor(self._thread_count, _THREAD_NAME_PREFIX)
            return _executors[self].submit(task)


@cache
def _register_fork_handlers() -> None:
    if hasattr(os, "register_at_fork"):
        # Handlers run in reverse order, and filelock's would block a task that is loading a kernel.
        import_module("filelock")
        os.register_at_fork(before=_join_threads, after_in_child=_reset_in_child)


def _join_threads() -> None:
    """Finish the tasks of all pools and stop their threads. Runs before a fork."""
    if threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return  # a task that forks would wait for itself
    with _executors_lock:
        while _executors:
            _executors.popitem()[1].shutdown()


def _reset_in_child() -> None:
    """Discard the lock and the executors that a forked child inherited."""
    global _executors_lock
    _executors_lock = threading.RLock()
    _executors.clear()
