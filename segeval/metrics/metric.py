"""Metric definitions: the metadata, and the classes for per-case and cohort metrics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite, nan
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import numpy as np

from segeval.kernels import Floats
from segeval.metrics.batch import ArrayFormula, PairBatch
from segeval.metrics.pair import CountColumns, Counts, Intermediate, Pair

Direction: TypeAlias = Literal["higher", "lower", "nearer zero"]
Unit: TypeAlias = Literal["", "mm", "ml", "count"]
IfMissed: TypeAlias = Literal["worst", "computed"]
IfSpurious: TypeAlias = Literal["worst", "computed", "empty"]
IfAbsent: TypeAlias = Literal["by protocol", "computed"]
IfMissing: TypeAlias = Literal["undefined", "computed"]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """The metadata of a metric, available even if its plug-in is not loaded.

    The fields that are also arguments of the `metric` decorator are documented there. `registry.py`
    defines how metrics are pickled.
    """

    name: str
    formula: str
    better: Direction
    range: tuple[float, float]
    unit: Unit
    needs: tuple[Intermediate[Any], ...] | None = field(compare=False)  # None: it may read any
    is_distance: bool = False  # its worst value is the penalty
    is_cohort: bool = False
    by_volume: bool = False  # it depends on the two volumes alone
    requires_reference: bool = False  # undefined for any prediction if the reference is empty
    source: str | None = None  # a digest of a plug-in's definition; None for a built-in metric
    source_path: str = field(default="", compare=False)  # the plug-in's file
    # A digest of that whole file and of the sibling modules that it imports.
    source_files_digest: str = field(default="", compare=False)
    # The inputs of the `source` digest: the plug-in's function, then the decorator's arguments.
    definition: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    @property
    def best(self) -> float:
        """The best possible value, which may be infinite."""
        return {"higher": self.range[1], "lower": self.range[0], "nearer zero": 0.0}[self.better]

    @property
    def worst_bound(self) -> float:
        """The worst bound of `range`, which may be infinite."""
        low, high = self.range
        return {"higher": low, "lower": high, "nearer zero": max(high, low, key=abs)}[self.better]

    @property
    def is_fraction(self) -> bool:
        """True if the metric is a fraction, with the range 0 to 1."""
        return self.range == (0, 1)

    @property
    def is_signed(self) -> bool:
        """True for a per-case metric for which nearer zero is better. It takes no penalty."""
        return self.better == "nearer zero" and not self.is_cohort

    def to_loss(self, values: Floats) -> Floats:
        """Transform `values` so that lower is better."""
        if self.better == "nearer zero":
            return abs(values)
        return -values if self.better == "higher" else values


has_voxels: Callable[[Pair], tuple[bool, bool]] = attrgetter("has_voxels")


@dataclass(frozen=True, kw_only=True, eq=False)
class CaseMetric(Metric):
    """A metric with a value for each structure of each case."""

    compute: Callable[[Pair], float]
    missed: IfMissed | Literal["empty"]
    spurious: IfSpurious
    absent: IfAbsent
    worst: Callable[[Pair], float]
    sides: Callable[[Pair], tuple[bool, bool]] = has_voxels  # whether each side is non-empty
    from_counts: Callable[[Counts], float] | None = None  # allows pooling over cases
    rewards_a_miss: bool = False  # an empty prediction can score better than a poor one

    def __post_init__(self) -> None:
        """Raise `ValueError` if `spurious`, `absent` and `range` are inconsistent."""
        if (self.spurious == "computed") != (self.absent == "computed"):
            raise ValueError(
                "spurious and absent must both be 'computed', or neither. Otherwise a false "
                "structure could improve the mean by adding a row"
            )
        if self.absent == "by protocol" and not isfinite(self.best):
            raise ValueError("the best end of range must be finite, unless absent is 'computed'")

    def _get_fixed_value(self, pair: Pair) -> float | None:
        """Return the value that the rules for an empty side give `pair`, or None to compute it."""
        if self._is_skipped(pair):
            return nan
        is_predicted, is_expected = self.sides(pair)
        rule = self.missed if is_expected else self.spurious if is_predicted else self.absent
        if (is_predicted and is_expected) or rule == "computed":
            return None
        if rule == "worst":
            return self.worst(pair)
        is_perfect = rule == "by protocol" and pair.protocol.empty.both == "perfect"
        return self.best if is_perfect else nan

    def _is_skipped(self, pair: Pair) -> bool:
        return not pair.has_voxels[1] and self.name in pair.protocol.empty.skip_metrics

    @cached_property
    def row_function(self) -> Callable[[Pair], float]:
        """`compute` with the `missed`, `spurious` and `absent` rules; an `ArrayFormula` if that is one."""
        compute = self.compute

        def compute_value(pair: Pair) -> float:
            return compute(pair) if (value := self._get_fixed_value(pair)) is None else value

        if not isinstance(compute, ArrayFormula):
            return compute_value

        def compute_values(batch: PairBatch) -> Floats:
            values = compute.compute_batch(batch)
            for index in batch.incomplete_indices:
                if (value := self._get_fixed_value(batch.pairs[index])) is not None:
                    values[index] = value
            return values

        return ArrayFormula(compute_values)

    def compute_pooled(self, counts: CountColumns) -> Floats:
        """Return `from_counts` of each row of `counts`. A built-in one takes whole columns."""
        assert self.from_counts
        if self.source is None:
            return np.asarray(self.from_counts(counts))  # type: ignore[arg-type]
        return np.array([self.from_counts(row) for row in counts.iter_rows()], float)

    def score_missing_prediction(self, pair: Pair) -> float:
        """Return the worst value, or NaN if undefined, for a case with no usable prediction.

        `pair.prediction` must be empty.
        """
        if self.is_signed or self._is_skipped(pair):
            return nan
        if self.requires_reference and not self.sides(pair)[1]:
            return nan
        return self.worst(pair)


@dataclass(frozen=True, kw_only=True, eq=False)
class CohortMetric(Metric):
    """A metric with one value for each structure of a whole cohort."""

    collect: Intermediate[Floats]  # one pair's samples, of shape (sample, column)
    # Maps all cases' samples and weights of shape (resample, sample) to one value per resample.
    reduce: Callable[[Floats, Floats], Floats]
    missing: IfMissing = "undefined"  # the value if any case of the structure is unscored
    is_cohort: bool = True
