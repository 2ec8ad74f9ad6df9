"""Fork, allocator, garbage collector and stdout settings for segeval's processes, never for a caller's."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameter numbers of glibc's mallopt
_MMAP_THRESHOLD_BYTES = 32 << 20  # the maximum of glibc's dynamic threshold
_STDOUT, _STDERR = 1, 2

_may_fork = False


def allow_forks() -> None:
    """Allow workers to start by fork, which avoids importing modules again.

    Forking is safe on Linux, in a process that has loaded only segeval's own libraries.
    """
    global _may_fork
    _may_fork = sys.platform == "linux" and "numpy" not in sys.modules


def may_fork() -> bool:
    """Return True if `allow_forks` found forking safe, and no plug-in has been loaded."""
    from segeval.metrics.registry import has_plugins

    return _may_fork and not has_plugins()


def reuse_freed_memory() -> None:
    """Raise glibc's mmap and trim thresholds, so that new arrays reuse memory without page faults.

    Dask's nanny makes its workers release every freed block, which more than doubles the run time.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)


def defer_gc() -> None:
    """Collect garbage less often: importing numba and scoring many small cases free almost nothing."""
    gc.set_threshold(20_000, 10, 100)


def redirect_stdout_descriptor() -> None:
    """Point file descriptor 1 at stderr, which covers C libraries and child processes too."""
    _flush_stdout()
    with suppress(OSError):
        os.dup2(_STDERR, _STDOUT)


@contextmanager
def redirect_stdout_descriptor_temporarily() -> Iterator[None]:
    """Apply `redirect_stdout_descriptor` until the block ends."""
    try:
        saved_descriptor = os.dup(_STDOUT)
    except OSError:  # stdout is closed
        saved_descriptor = None
    else:
        redirect_stdout_descriptor()
    try:
        yield
    finally:
        if saved_descriptor is not None:
            _flush_stdout()
            os.dup2(saved_descriptor, _STDOUT)
            os.close(saved_descriptor)


def _flush_stdout() -> None:
    """Flush Python's and C's buffers, so that their content goes where descriptor 1 points now."""
    with suppress(OSError, ValueError):
        if sys.__stdout__:
            sys.__stdout__.flush()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
