"""Hashing of user code, to detect changes to a metric's definition."""

from __future__ import annotations

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
)


def is_user_file(filename: str | None) -> bool:
    """Return True if `filename` is set and is outside Python, installed packages and segeval."""
    if not filename:
        return False
    return "-packages" not in filename and not filename.startswith(_LIBRARY_DIRECTORIES)


def get_source_filename(function: Callable[..., Any]) -> str:
    """Return the source file of the unwrapped `function`, or "" if it has no code object."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")


def hash_source_files(function: Callable[..., Any]) -> str:
    """Hash `function`'s file and its sibling imports, so that any edit invalidates resumed rows."""
    digest, source_path = hashlib.sha256(), Path(get_source_filename(function))
    with suppress(OSError):
        for path in [source_path, *find_sibling_imports(source_path)]:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def find_sibling_imports(source_path: Path) -> list[Path]:
    """List the files under `source_path`'s directory that it imports, directly or transitively."""
    paths = [source_path]
    for path in paths:  # the loop appends to `paths`
        with suppress(OSError, SyntaxError, ValueError):
            for name in _iter_imported_names(ast.parse(path.read_bytes())):
                candidates = [
                    source_path.with_name(f"{name}.py"),
                    *sorted(source_path.with_name(name).glob("*.py")),
                ]
                paths += [file for file in candidates if file.is_file() and file not in paths]
    return paths[1:]


def _iter_imported_names(tree: ast.AST) -> Iterator[str]:
    """Yield the top-level module name of every import in `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def hash_definition(function: Callable[..., Any], *extra_parts: Any) -> str:
    """Hash `function` and `extra_parts`, including the helpers and constants that they use.

    Comments, formatting and other metrics in the file are excluded, so editing those does not
    invalidate a baseline.
    """
    parts = _iter_hash_inputs([function, *extra_parts], get_source_filename(function), set())
    return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:16]


def _iter_hash_inputs(value: Any, source_filename: str, visited_ids: set[int]) -> Iterator[str]:
    """Yield the strings that represent `value` in a hash, recursing into its dependencies.

    Functions in `source_filename` count as user code even if installed. `visited_ids` holds the ids
    of the objects already seen, and is updated in place.
    """
    if isinstance(value, int | float | complex | str | bytes | np.generic | None):
        yield repr(value)
    elif id(value) in visited_ids:
        return
    elif isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, ModuleType):
        if is_user_file(getattr(value, "__file__", None)):
            yield _get_normalized_source(value)
    else:
        visited_ids.add(id(value))
        for part in _list_dependencies(value, source_filename):
            yield from _iter_hash_inputs(part, source_filename, visited_ids)


def _list_dependencies(value: Any, source_filename: str) -> list[Any]:
    """List the values that define `value`. Library functions and classes contribute only their name."""
    value = getattr(value, "py_func", None) or (inspect.unwrap(value) if callable(value) else value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        if not (
            get_source_filename(value) == source_filename
            or is_user_file(get_source_filename(value))
        ):
            return [value.__name__]
        names = _list_referenced_names(value.__code__)
        used_globals = [value.__globals__[name] for name in names if name in value.__globals__]
        closure = inspect.getclosurevars(value).nonlocals.values()
        code = [_get_normalized_source(value.__code__), *_read_local_imports(value.__code__)]
        return [*code, *closure, *used_globals, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        if not is_user_file(getattr(sys.modules.get(value.__module__), "__file__", "typed")):
            return [value.__name__]
        # Skip dunder data attributes, such as the line number of the class.
        attributes = [
            attribute
            for key, attribute in vars(value).items()
            if not key.startswith("__") or callable(attribute)
        ]
        return [value.__name__, *value.__bases__, *attributes]
    return [type(value), getattr(value, "__dict__", None)]


def _read_local_imports(code: CodeType) -> list[bytes]:
    """Return the contents of all sibling imports of `code`'s file if `code` itself imports one."""
    source_path = Path(code.co_filename)
    names = {
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "IMPORT_NAME"
    }
    files = find_sibling_imports(source_path) if names else []
    imports_sibling = any(
        name.partition(".")[0] in (f.stem, f.parent.name) for f in files for name in names
    )
    return [file.read_bytes().replace(b"\r\n", b"\n") for file in files if imports_sibling]


def _list_referenced_names(code: CodeType) -> list[str]:
    """Return the sorted `co_names` of `code` and its nested code objects."""
    nested_names = [
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _list_referenced_names(constant)
    ]
    return sorted({*code.co_names, *nested_names})


@lru_cache(maxsize=256)  # also preserves the loaded source if the file is edited later
def _get_normalized_source(value: CodeType | ModuleType) -> str:
    """Return the source of `value` without comments, or functions' decorators and docstrings.

    Falls back to the bytecode, or a module's name, if the source is unavailable.
    """
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
    except (OSError, SyntaxError):  # defined interactively, or a lambda inside a longer statement
        return _format_bytecode(value) if isinstance(value, CodeType) else value.__name__
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = []
            node.body = node.body[1:] if ast.get_docstring(node) and node.body[1:] else node.body
    return ast.unparse(tree)


def _format_bytecode(code: CodeType) -> str:
    """Return a string of the bytecode, constants and names of `code` and its nested code objects."""
    constants = [
        _format_bytecode(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    ]
    return repr((code.co_code, constants, code.co_names))
