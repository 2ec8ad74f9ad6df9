"""Threads within one case, for runs with fewer cases than cores.

Decompression and the kernels release the GIL. Threads are joined before each function here
returns, so none is alive at a fork.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8  # a case has too few independent parts for more
_thread_count = ContextVar("thread_count", default=1)


@contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Let `map_in_threads` use up to `count` threads within the block."""
    token = _thread_count.set(max(1, min(count, MAX_THREADS)))
    try:
        yield
    finally:
        _thread_count.reset(token)


def get_thread_count() -> int:
    return _thread_count.get()


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, using the threads of `use_threads`.

    The earliest item's exception is raised. Nested calls share the threads that are left over.
    """
    worker_count = min(get_thread_count(), len(items))
    if worker_count < 2:
        return list(map(function, items))
    executor = ThreadPoolExecutor(worker_count)
    try:
        with use_threads(get_thread_count() // worker_count):
            futures = [executor.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        executor.shutdown(cancel_futures=True)
