"""Decorators that declare built-in and user-defined metrics."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import isfinite
from typing import Any, TypeVar, get_args

import numpy as np

from segeval.errors import UsageError, format_suggestion
from segeval.kernels import Floats
from segeval.metrics import intermediates, plugins, registry, source_hash
from segeval.metrics.intermediates import Counts
from segeval.metrics.metric import (
    CaseMetric,
    CohortMetric,
    Direction,
    IfAbsent,
    IfMissed,
    IfMissing,
    IfSpurious,
    Metric,
    Unit,
    has_voxels,
)
from segeval.metrics.pair import Intermediate, Pair, map_over_pairs

Function = TypeVar("Function", bound=Callable[..., Any])

# Arguments of `metric` for a function that is also defined when either mask is empty.
ALWAYS_COMPUTED: dict[str, Any] = dict.fromkeys(("missed", "spurious", "absent"), "computed")


def set_name_and_formula(name: str, formula: str, function: Function) -> Function:
    """Set the `__name__` and `__doc__` of `function`, which become the metric's name and formula."""
    function.__name__, function.__doc__ = name, formula
    return function


def metric(
    *,
    better: Direction,
    range: tuple[float, float],
    unit: Unit = "",
    needs: Iterable[str | Intermediate[Any]] | None = None,
    missed: IfMissed = "worst",
    spurious: IfSpurious = "worst",
    absent: IfAbsent = "by protocol",
    worst: Callable[[Pair], float] | None = None,
    sides: Callable[[Pair], tuple[bool, bool]] = has_voxels,
    from_counts: Callable[[Counts], float] | None = None,
    rewards_a_miss: bool = False,
    by_volume: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function of a `Pair` as a per-case metric.

    The metric takes the function's name in lower case. The first paragraph of the function's
    docstring is its formula in the methods text.

    Args:
        better: "higher", "lower" or "nearer zero". The last declares a signed metric: instead of a
            worst value, the row has no value and counts as a miss.
        range: The lowest and highest possible values. Use `math.inf` for an open end.
        unit: "mm", "ml", "count", or "" for none.
        needs: The intermediates that the function reads: "counts", "distances", "lesions",
            "arrays", "tolerance" or "penalty". None allows all, and results are then comparable
            only if all their definitions agree.
        missed: The value if only the reference has the structure: "worst", or "computed" to call
            the function.
        spurious: The value if only the prediction has the structure: "worst", "computed", or
            "empty" for no value.
        absent: The value if neither has the structure: "by protocol" to follow `empty.both`, or
            "computed".
        worst: A function that returns the worst value for a pair. None uses the worst end of
            `range` or, for a distance in mm with no upper end, the penalty.
        sides: A function that returns whether the prediction and the reference each contain
            anything that the metric counts. By default, whether each has any voxel.
        from_counts: A function that computes the metric from voxel counts, which allows pooling
            over cases.
        rewards_a_miss: True if an empty prediction can score better than a poor one.
        by_volume: True if the metric depends only on the two volumes, so that the grids may differ.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        UsageError: From the decorator, if an argument is invalid, the function does not take one
            argument, or there is no worst value.
    """

    def declare_metric(function: Function) -> Function:
        with _wrap_declaration_errors(function):
            common_fields = _build_common_fields(
                function,
                better,
                range,
                unit,
                needs,
                [worst, sides, from_counts, missed, spurious, absent],
            )
            if not _takes_one_argument(function):
                raise ValueError("it must take one argument, the pair; pair.arrays has both masks")
            _validate_choice("missed", missed, get_args(IfMissed))
            _validate_choice("spurious", spurious, get_args(IfSpurious))
            _validate_choice("absent", absent, get_args(IfAbsent))
            worst_bound = Metric(**common_fields).worst_bound
            is_distance = not (worst or isfinite(worst_bound)) and (unit, better) == ("mm", "lower")
            is_signed = better == "nearer zero"
            if not (worst or isfinite(worst_bound) or is_distance or is_signed):
                raise ValueError(
                    "range has no worst end, so a miss could not be scored. Give a finite range, "
                    "or worst=, a function of the pair"
                )
            common_fields["is_distance"] = is_distance
            common_fields["requires_reference"] = spurious == "empty"
            if is_distance and common_fields["needs"] is not None:
                common_fields["needs"] += (intermediates.PENALTY,)

            def guard_if_plugin(call: Callable[[Pair], float]) -> Callable[[Pair], float]:
                """Return `call`, wrapped to validate its result if the metric is user-defined."""
                return (
                    plugins.guard_value_function(call, Metric(**common_fields))
                    if common_fields["source"]
                    else call
                )

            def get_default_worst(pair: Pair) -> float:
                return pair.penalty_mm if is_distance else worst_bound

            registry.register_metric(
                CaseMetric(
                    **common_fields,
                    compute=guard_if_plugin(function),
                    missed="empty" if is_signed and missed == "worst" else missed,
                    spurious="empty" if is_signed and spurious == "worst" else spurious,
                    absent=absent,
                    worst=guard_if_plugin(worst) if worst else get_default_worst,
                    sides=sides,
                    from_counts=from_counts,
                    rewards_a_miss=rewards_a_miss,
                    by_volume=by_volume,
                )
            )
        return function

    return declare_metric


def cohort_metric(
    *,
    collect: Callable[[Pair], Any] | Intermediate[Floats],
    better: Direction,
    range: tuple[float, float],
    unit: Unit = "",
    needs: Iterable[str | Intermediate[Any]] | None = None,
    weighted: bool = False,
    missing: IfMissing = "undefined",
    by_volume: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that registers a metric of a whole cohort.

    The decorated function receives one array per column that `collect` returns, with the rows of
    all cases, and returns a number. It is called again for each bootstrap draw.

    Args:
        collect: A function that returns one row of numbers for a `Pair`, or any number of rows. It
            is called for every annotated structure, even an empty one, and with an empty prediction
            if that is missing.
        better: "higher", "lower" or "nearer zero".
        range: The lowest and highest possible values.
        unit: "mm", "ml", "count", or "" for none.
        needs: The intermediates that `collect` reads, as for `metric`.
        weighted: If True, the function also takes `weights`, of shape (draws, rows), with the count
            of each row in each bootstrap draw, and returns one value per draw. This is much faster.
        missing: The value if a case has no usable prediction: "undefined" or "computed". Use
            "computed" only if `collect` returns the worst possible rows when `pair.is_withheld` is
            True.
        by_volume: True if the metric depends only on volumes, so that the grids may differ.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        UsageError: From the decorator, if an argument is invalid.
    """

    def declare_metric(function: Function) -> Function:
        with _wrap_declaration_errors(function):
            _validate_choice("missing", missing, get_args(IfMissing))
            # The default of `missing` is omitted, so that digests in stored results still match.
            digest_parts = [collect] if missing == "undefined" else [collect, missing]
            common_fields = _build_common_fields(function, better, range, unit, needs, digest_parts)
            collector = collect
            if not isinstance(collector, Intermediate):
                guarded_collect = plugins.guard_collect_function(collector, Metric(**common_fields))
                collector = Intermediate(
                    f"plug-in {common_fields['name']}", map_over_pairs(guarded_collect), ()
                )

            def reduce_samples(rows: Floats, weights: Floats) -> Floats:
                """Score `rows` (sample, column) under each row of `weights` (resample, sample)."""
                if weighted:
                    return function(*rows.T, weights=weights)
                resamples = (
                    np.repeat(rows, repeat_counts.astype(int), axis=0) for repeat_counts in weights
                )
                return np.array(
                    [function(*resample.T) if len(resample) else np.nan for resample in resamples],
                    float,
                )

            registry.register_metric(
                CohortMetric(
                    by_volume=by_volume,
                    **common_fields,
                    collect=collector,
                    missing=missing,
                    reduce=plugins.guard_reduce_function(
                        function, reduce_samples, Metric(**common_fields)
                    )
                    if common_fields["source"]
                    else reduce_samples,
                )
            )
        return function

    return declare_metric


@contextmanager
def _wrap_declaration_errors(function: Callable[..., Any]) -> Iterator[None]:
    """Re-raise `ValueError` and `TypeError` as a `UsageError` that names `function`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise UsageError(f"The metric '{function.__name__}' cannot be declared: {error}.") from None


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    """Return True if `function` can be called with exactly one positional argument."""
    try:
        inspect.signature(function).bind("pair")
    except TypeError:
        return False
    return True


def _validate_choice(key: str, value: Any, choices: Sequence[str]) -> None:
    """Raise `ValueError`, naming the argument `key`, unless `value` is among `choices`."""
    if value not in choices:
        raise ValueError(
            f"{key} cannot be {value!r}. {format_suggestion(str(value), choices).rstrip('.')}"
        )


def _build_common_fields(
    function: Callable[..., Any],
    better: Direction,
    bounds: tuple[float, float],
    unit: Unit,
    needs: Iterable[str | Intermediate[Any]] | None,
    extra_digest_parts: list[Any],
) -> dict[str, Any]:
    """Validate the arguments that case and cohort metrics share, and return them as `Metric` fields.

    `bounds` is the decorator's `range`. `extra_digest_parts` holds its other arguments that belong
    in the digest of a plug-in's definition.

    Raises `ValueError` if `better`, `unit`, `bounds` or an entry of `needs` is invalid.
    """
    _validate_choice("better", better, get_args(Direction))
    _validate_choice("unit", unit, get_args(Unit))
    if None in bounds:
        raise ValueError("range takes numbers. Write math.inf for an open end")
    low, high = map(float, bounds)
    if not low < high:
        raise ValueError(f"range should be (lowest, highest), not {bounds}")
    resolved = []
    for entry in [needs] if isinstance(needs, str) else needs or ():
        if isinstance(entry, str):
            _validate_choice("an entry of needs", entry, list(intermediates.BY_NAME))
        resolved.append(intermediates.BY_NAME[entry] if isinstance(entry, str) else entry)
    source_fields: dict[str, Any] = {"source": None}
    if not function.__module__.startswith(f"{registry.FAMILIES_PACKAGE}."):
        source_fields = {
            "source": "to be digested when it is used",  # replaced by `registry.find_metric`
            "definition": (function, better, low, high, unit, *extra_digest_parts),
            "source_path": source_hash.get_source_filename(function),
            "source_files_digest": source_hash.hash_source_files(function),
        }
    return source_fields | {
        "name": function.__name__.lower(),
        "formula": " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split()).rstrip("."),
        "better": better,
        "range": (low, high),
        "unit": unit,
        "needs": None if needs is None else tuple(resolved),
    }
