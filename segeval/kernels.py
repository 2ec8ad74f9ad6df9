"""Lazy compilation of numba kernels, with a checksum-verified disk cache.

Each kernel has one signature, derived from its annotations; its arrays are flat and contiguous.
Kernels do not allocate or check bounds: the calling Python function sizes their arrays. Many cast
indices to `np.uint64`, which removes numba's test for a negative index.
"""

import hashlib
import inspect
import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import wraps
from pathlib import Path
from threading import Lock
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from segeval.files import lock_file, write_text

# `_build_signature` reads these aliases by name. Only `...Out` arrays may be written.
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Words: TypeAlias = NDArray[np.uint64]
Bytes: TypeAlias = NDArray[np.uint8]
Bools: TypeAlias = NDArray[np.bool_]
IntsOut: TypeAlias = Ints
FloatsOut: TypeAlias = Floats
WordsOut: TypeAlias = Words
BytesOut: TypeAlias = Bytes

_ARRAY_DTYPES = {"Ints": "int64", "Floats": "float64", "Words": "uint64", "Bytes": "uint8"}
_SCALAR_DTYPES = {"int": "int64", "float": "float64", "bool": "boolean"}
_LOCK_TIMEOUT_SECONDS = 30

logger = logging.getLogger("segeval")
_kernels: dict[Callable[..., Any], Any] = {}  # function → its dispatcher, or None until loaded
_loading = Lock()
_unregistered_helpers: list[Callable[..., Any]] = []
_announced = False

Arguments = TypeVarTuple("Arguments")
R = TypeVar("R")


def kernel(function: Callable[[*Arguments], R]) -> Callable[[*Arguments], R]:
    """Decorate `function` to be compiled with numba, which is imported on the first call."""
    _kernels[function] = None

    @wraps(function)
    def call_kernel(*args: *Arguments) -> R:
        return (_kernels[function] or _get_dispatcher(function))(*args)

    return call_kernel


def load_all_kernels() -> None:
    """Load every kernel of the modules imported so far."""
    for function in list(_kernels):
        _get_dispatcher(function)


def _get_dispatcher(function: Callable[..., Any]) -> Any:
    """Return the numba dispatcher of `function`, loading it under a lock on first use."""
    with _loading:
        _kernels[function] = _kernels[function] or _load_kernel(function)
        return _kernels[function]


def helper(function: Callable[[*Arguments], R]) -> Callable[[*Arguments], R]:
    """Make `function` callable from kernels in the same file, the only file numba's cache tracks."""
    _unregistered_helpers.append(function)
    return function


def _load_kernel(function: Callable[..., Any]) -> Any:
    """Return a compiled dispatcher for `function`, from the disk cache if that is usable."""
    import numba
    from numba.extending import register_jitable

    while _unregistered_helpers:
        register_jitable(forceinline=True, **_get_jit_options())(_unregistered_helpers.pop())
    # numba's cache key omits bounds checking, so checked and unchecked code would mix.
    if not numba.config.BOUNDSCHECK:
        try:
            return _load_cached_kernel(function)
        except Exception as error:  # any cache failure falls back to compiling
            logger.debug("kernel cache unusable: %r", error)
    _announce_compilation()
    return _compile_kernel(numba.njit(**_get_jit_options())(function))


def _get_jit_options() -> dict[str, Any]:
    """Return the options for `numba.njit`, without the undocumented ones that this numba lacks."""
    import numba

    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    # Both only save time. `_nrt` enables numba's runtime (allocation and reference counting),
    # which kernels need only for the message of a failed bounds check.
    undocumented = {"no_cfunc_wrapper": True, "_nrt": bool(numba.config.BOUNDSCHECK)}
    with suppress(AttributeError):
        supported = numba.core.cpu.CPUTargetOptions
        options |= {name: value for name, value in undocumented.items() if hasattr(supported, name)}
    return options


def _load_cached_kernel(function: Callable[..., Any]) -> Any:
    """Load `function` from numba's disk cache, recompiling it if its checksum file does not match.

    numba does not validate its cache and would execute corrupt machine code.
    """
    import numba

    options = _get_jit_options()
    dispatcher = numba.njit(cache=True, **options)(function)
    directory = Path(dispatcher.stats.cache_path)
    source = Path(inspect.getfile(function))
    name = f"{source.stem}.{function.__name__}"
    checksum_path = directory / f"{name}.seal"

    def list_cached_files() -> list[Path]:
        return sorted(directory.glob(f"{name}-*.nb[ic]"))

    def compute_checksum() -> str:
        content = b"".join(
            path.read_bytes() for path in [Path(__file__), source, *list_cached_files()]
        )
        return hashlib.sha256(content).hexdigest()

    with lock_file(directory / f"{name}.lock", _LOCK_TIMEOUT_SECONDS) or nullcontext():
        if not checksum_path.exists() or checksum_path.read_bytes() != compute_checksum().encode():
            for path in list_cached_files():
                path.unlink()
            _announce_compilation()
        elif "_nrt" in options:  # otherwise the code needs the runtime, which the compiler loads
            _load_without_compiler(dispatcher)
        _compile_kernel(dispatcher)
        if dispatcher.stats.cache_misses:
            write_text(checksum_path, compute_checksum())
    return dispatcher


def _load_without_compiler(dispatcher: Any) -> None:
    """Load the cached overload without initialising numba's compiler, a quarter of a short run's time.

    This uses a private numba API. If that changes, `_compile_kernel` loads the kernel normally.
    """
    with suppress(AttributeError, TypeError):
        if overload := dispatcher._cache._load_overload(
            _build_signature(dispatcher), dispatcher.targetctx
        ):
            dispatcher.add_overload(overload)


def _compile_kernel(dispatcher: Any) -> Any:
    """Compile the one signature of `dispatcher` unless it is loaded, and forbid any other."""
    if not dispatcher.overloads:
        dispatcher.compile(_build_signature(dispatcher))
    dispatcher.disable_compile()
    return dispatcher


def _build_signature(dispatcher: Any) -> tuple[Any, ...]:
    """Return the numba argument types that the annotations of the dispatcher's function name."""
    from numba import types

    def to_numba_type(annotation: str) -> Any:
        if annotation in _SCALAR_DTYPES:
            return getattr(types, _SCALAR_DTYPES[annotation])
        element = getattr(types, _ARRAY_DTYPES[annotation.removesuffix("Out")])
        return types.Array(element, 1, "C", readonly=not annotation.endswith("Out"))

    parameters = inspect.signature(dispatcher.py_func).parameters.values()
    return tuple(to_numba_type(parameter.annotation) for parameter in parameters)


def _announce_compilation() -> None:
    """Log that kernels are being compiled, once per process."""
    global _announced
    if not _announced:
        _announced = True
        logger.info("Compiling kernels for this machine. This takes a few seconds, once.")
