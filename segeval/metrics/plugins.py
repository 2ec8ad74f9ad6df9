"""Loading of plug-in metrics, and validation of their results."""

from __future__ import annotations

import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isfinite, isnan
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from segeval.errors import MetricError, SegevalError, UsageError
from segeval.kernels import Floats
from segeval.metrics import registry
from segeval.metrics.intermediates import clip_distances
from segeval.metrics.metric import Metric
from segeval.metrics.pair import Pair
from segeval.metrics.source_hash import find_sibling_imports, get_source_filename

_RANGE_TOLERANCE = 1e-9
_MODULE_PREFIX = "segeval_plugin_"


@contextmanager
def load_plugins(paths: Iterable[Path]) -> Iterator[None]:
    """Execute the plug-in files in `paths`, and unregister their metrics and modules on exit.

    Raises `UsageError` if a plug-in cannot be loaded, or two define the same metric.
    """
    files = list(dict.fromkeys(path.resolve() for path in paths))
    helper_directories = _find_helper_modules(files)
    saved_metrics = dict(registry.user_metrics)
    saved_sys_path = list(sys.path)
    saved_module_names = set(sys.modules)
    path_by_metric: dict[str, Path] = {}
    try:
        for path in files:
            for name in _execute_plugin(path):
                if path_by_metric.setdefault(name, path) != path:
                    raise UsageError(
                        f"{path_by_metric[name]} and {path} both define '{name}'. Rename one."
                    )
        yield
    finally:
        registry.user_metrics.clear()
        registry.user_metrics.update(saved_metrics)
        sys.path[:] = saved_sys_path
        for name in sys.modules.keys() - saved_module_names:
            if name.startswith(_MODULE_PREFIX) or name.partition(".")[0] in helper_directories:
                del sys.modules[name]


def _find_helper_modules(files: list[Path]) -> dict[str, Path]:
    """Map each sibling module that `files` import to its directory.

    Raises `UsageError` if two directories supply the same module name.
    """
    directories: dict[str, Path] = {}
    for path in files:
        for helper in find_sibling_imports(path):
            name = helper.relative_to(path.parent).parts[0].removesuffix(".py")
            if directories.setdefault(name, path.parent) != path.parent:
                raise UsageError(
                    f"The plug-ins in {directories[name]} and {path.parent} each import a different "
                    f"'{name}', but Python loads only one module per name. Rename one."
                )
    return directories


def _execute_plugin(path: Path) -> list[str]:
    """Execute the plug-in at `path` and return the names of the metrics that it declares.

    Adds its directory to `sys.path` and its module to `sys.modules`. Raises `UsageError` if the
    file is missing, fails to execute or declares no metric.
    """
    if not path.is_file():
        raise UsageError(f"The plug-in {path} is not a file. Check the path.")
    previous_metrics = dict(registry.user_metrics)
    sys.path.append(str(path.parent))  # like a script, it may import its sibling modules
    # numba's cache is keyed by module name, so the name must not change between runs.
    module = ModuleType(f"{_MODULE_PREFIX}{zlib.crc32(bytes(path)):x}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        cause = _format_plugin_error(error, str(path))
        raise UsageError(f"The plug-in {path} cannot be loaded: {cause}") from None
    names = [
        name
        for name, metric in registry.user_metrics.items()
        if metric is not previous_metrics.get(name)
    ]
    if not names:
        raise UsageError(f"The plug-in {path} defines no metric. Add @segeval.metric(...) to one.")
    return names


def _format_plugin_error(error: BaseException, filename: str) -> str:
    """Format `error` with its innermost traceback line in `filename`, if there is one."""
    message = str(error) if isinstance(error, SegevalError) else f"{type(error).__name__}: {error}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename
    ]
    if not frames:
        return message
    return f"{message} ({Path(filename).name}, line {frames[-1].lineno}: {frames[-1].line})"


def _wrap_metric_errors(
    function: Callable[..., Any], call: Callable[..., Any], metric_name: str
) -> Callable[..., Any]:
    """Wrap `call` to re-raise errors as a `MetricError` that cites the line in `function`'s file."""
    filename = get_source_filename(function)

    def call_wrapped(*arguments: Any) -> Any:
        try:
            return call(*arguments)
        except (Exception, SystemExit) as error:
            raise MetricError(
                f"The metric '{metric_name}' failed: {_format_plugin_error(error, filename)}"
            ) from None

    return call_wrapped


def guard_value_function(
    function: Callable[[Pair], Any], metric: Metric
) -> Callable[[Pair], float]:
    """Wrap `function` to raise `MetricError` unless it returns a finite value within `metric.range`.

    NaN would drop out of a mean, and an out-of-range value could score worse than a miss.
    """
    low, high = metric.range

    def compute_checked_value(pair: Pair) -> float:
        if (result := function(_restrict_intermediates(pair, metric))) is None:
            raise MetricError("it returned None. Return a number.")
        number = float(result)
        if isfinite(number) and low - _RANGE_TOLERANCE <= number <= high + _RANGE_TOLERANCE:
            number = min(max(number, low), high)
            if metric.is_distance:
                return float(clip_distances(number, pair.penalty_mm, pair.protocol))
            return number
        cause = "not a number" if isnan(number) else f"outside its range of {low:g} to {high:g}"
        raise MetricError(f"it returned {number} for '{pair.structure}', which is {cause}.")

    return _wrap_metric_errors(function, compute_checked_value, metric.name)


def guard_collect_function(
    function: Callable[[Pair], Any], metric: Metric
) -> Callable[[Pair], Floats]:
    """Wrap `function` to return a finite (sample, column) array, or raise `MetricError`."""

    def collect_checked_samples(pair: Pair) -> Floats:
        rows = np.atleast_2d(np.array(function(_restrict_intermediates(pair, metric)), float))
        if rows.ndim > 2 or not np.isfinite(rows).all():
            raise MetricError("collect must return finite numbers, or rows of them.")
        return rows

    return _wrap_metric_errors(function, collect_checked_samples, metric.name)


def guard_reduce_function(
    function: Callable[..., Any], reduce: Callable[[Floats, Floats], Any], metric: Metric
) -> Callable[[Floats, Floats], Floats]:
    """Wrap `reduce` to raise `MetricError` for values outside `metric.range`. NaN means undefined.

    `function` is the user's function that `reduce` calls; errors cite a line of its file.
    """
    low, high = metric.range

    def compute_checked_values(rows: Floats, weights: Floats) -> Floats:
        results = np.asarray(reduce(rows, weights), float).reshape(len(weights))
        is_outside = (results < low - _RANGE_TOLERANCE) | (results > high + _RANGE_TOLERANCE)
        if len(out_of_range := results[is_outside]):
            raise MetricError(
                f"it returned {out_of_range[0]}, outside its range of {low:g} to {high:g}."
            )
        return results.clip(low, high)

    return _wrap_metric_errors(function, compute_checked_values, metric.name)


def _restrict_intermediates(pair: Pair, metric: Metric) -> Pair:
    """Return a copy of `pair` that allows access only to the intermediates in `metric.needs`."""
    return replace(pair, allowed=metric.needs)
