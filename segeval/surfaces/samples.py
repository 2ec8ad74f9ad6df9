"""Sorted distance samples, and the reductions from which every distance metric is computed.

The reductions work on a *table*, which holds many samples end to end in one array.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from segeval.kernels import Floats, Ints, IntsOut, kernel


@dataclass(frozen=True)
class Sample:
    """Distances in ascending order, with each element's area unless all have equal weight."""

    values: Floats
    areas: Floats | None = None
    is_ranked_by_count: bool = False  # percentiles disregard the areas

    @classmethod
    def from_unsorted(
        cls, values: Floats, areas: Floats | None = None, is_ranked_by_count: bool = False
    ) -> Sample:
        if areas is None:
            return cls(np.sort(values))
        order = np.argsort(values)
        return cls(values[order], areas[order], is_ranked_by_count)

    @classmethod
    def concatenate(cls, samples: Sequence[Sample]) -> Sample:
        """Merge `samples` into one sorted sample. Either all or none of them must have areas."""
        table = SampleTable.from_samples(samples)
        return cls.from_unsorted(table.values, table.areas, table.is_ranked_by_count)

    def merge_duplicates(self) -> Sample:
        """Return the unique distances, rounded to five decimals, each with its summed weight."""
        values, inverse = np.unique(self.values.round(5), return_inverse=True)
        return Sample(values, np.bincount(inverse, self.areas).astype(float))

    @property
    def weight(self) -> float:
        """The total area, or the number of distances if they are unweighted."""
        return float(self.to_table().weights[0])

    def compute_percentile(
        self, percent: float, rank: str = "linear", below: float = 0, above: float = 0
    ) -> float:
        """Return `SampleTable.compute_percentiles` of this sample alone."""
        return float(self.to_table().compute_percentiles(percent, rank, below, above)[0])

    def to_table(self) -> SampleTable:
        """Return a table that holds only this sample, which must not be empty."""
        offsets = np.array([0, len(self.values)])
        return SampleTable(self.values, offsets, self.areas, self.is_ranked_by_count)


@dataclass(frozen=True)
class SampleTable:
    """Non-empty samples of one kind. Sample `i` is `values[offsets[i]:offsets[i + 1]]`.

    Each reduction returns one value per sample.
    """

    values: Floats
    offsets: Ints
    areas: Floats | None = None  # one per value
    is_ranked_by_count: bool = False

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> SampleTable:
        return cls._join_parts(samples, [[len(sample.values) for sample in samples]])

    @classmethod
    def concatenate(cls, tables: Sequence[SampleTable]) -> SampleTable:
        if len(tables) == 1:
            return tables[0]
        return cls._join_parts(tables, [table.sizes for table in tables])

    @classmethod
    def _join_parts(cls, parts: Sequence[Sample | SampleTable], sizes: list[Any]) -> SampleTable:
        """Join `parts`, whose samples have the concatenated `sizes`.

        Of the non-empty parts, either all or none must have areas.
        """
        offsets = np.concatenate([[0], *sizes]).astype(np.int64).cumsum()
        if len(parts) == 1:
            return cls(parts[0].values, offsets, parts[0].areas, parts[0].is_ranked_by_count)
        values = np.concatenate([np.empty(0), *(part.values for part in parts)])
        if not (areas := [part.areas for part in parts if part.areas is not None]):
            return cls(values, offsets)
        is_ranked_by_count = any(part.is_ranked_by_count for part in parts)
        return cls(values, offsets, np.concatenate(areas), is_ranked_by_count)

    def __iter__(self) -> Iterator[Sample]:
        for start, stop in pairwise(self.offsets.tolist()):
            areas = None if self.areas is None else self.areas[start:stop]
            yield Sample(self.values[start:stop], areas, self.is_ranked_by_count)

    @property
    def sizes(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    @cached_property
    def _cumulative_areas(self) -> Floats:
        """The running sum of `areas`. It restarts with each sample, so that none affects another."""
        assert self.areas is not None
        sums = np.empty(len(self.areas))
        for start, stop in pairwise(self.offsets.tolist()):
            self.areas[start:stop].cumsum(out=sums[start:stop])
        return sums

    @property
    def weights(self) -> Any:
        """The total area, or the number of distances if they are unweighted."""
        return self.sizes if self.areas is None else self._cumulative_areas[self.offsets[1:] - 1]

    @property
    def maxima(self) -> Floats:
        return self.values[self.offsets[1:] - 1]

    @property
    def means(self) -> Floats:
        return self.sum_powers(1) / self.weights

    def sum_powers(self, exponent: int) -> Floats:
        """Return the weighted sum of the distances raised to `exponent`."""
        terms = self.values if exponent == 1 else self.values**exponent
        weighted_terms = terms if self.areas is None else terms * self.areas
        return np.add.reduceat(weighted_terms, self.offsets[:-1])

    def sum_weights_within(self, limits: Floats) -> Any:
        """Return the weight of the distances that are at most their sample's entry of `limits`."""
        stops = self._search(self.values, np.nextafter(limits, np.inf))
        counts = stops - self.offsets[:-1]
        return counts if self.areas is None else self._cumulative_areas[stops - 1] * (counts > 0)

    def compute_percentiles(
        self, percent: float, rank: str = "linear", below: Any = 0, above: Any = 0
    ) -> Floats:
        """Return the percentile `percent`, from 0 to 100.

        `rank` is "linear" or "rounded", and applies only to unweighted distances. `below` and
        `above` are the weights of values that were omitted because they lie on that side of the
        result.
        """
        if self.is_ranked_by_count:
            return SampleTable(self.values, self.offsets).compute_percentiles(percent, rank)
        starts, lasts = self.offsets[:-1], self.offsets[1:] - 1
        totals = below + self.weights + above
        if self.areas is not None:
            # The first element at which that fraction of the area is reached.
            indices = self._search(self._cumulative_areas, percent / 100 * totals - below)
            return self.values[np.minimum(indices, lasts)]
        if rank == "rounded":
            ranks = np.floor(percent / 100 * totals + 0.5) - 1 - below
            return self.values[starts + np.maximum(ranks, 0).astype(np.int64)]
        positions = percent / 100 * (totals - 1) - below
        whole_positions = positions.astype(np.int64)
        indices = starts + whole_positions
        low, high = self.values[indices], self.values[np.minimum(indices + 1, lasts)]
        return low + (high - low) * (positions - whole_positions)

    def _search(self, ascending: Floats, targets: Floats) -> Ints:
        """Return the index into `ascending` of each sample's first entry of at least its target."""
        indices = np.empty(len(targets), np.int64)
        _search_segments(ascending, self.offsets, targets, indices)
        return indices


@kernel
def _search_segments(values: Floats, offsets: Ints, targets: Floats, indices: IntsOut) -> None:
    """Bisect each ascending `values[offsets[i]:offsets[i + 1]]` for `targets[i]`, from the left.

    `indices` has one entry per target, and receives indices into `values`.
    """
    for segment in range(len(targets)):
        low, high = offsets[segment], offsets[segment + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if values[middle] < targets[segment] else (low, middle)
        indices[segment] = low


@dataclass(frozen=True)
class Distances:
    """The distances from each of two surfaces to the other."""

    from_prediction: Sample
    from_reference: Sample

    def __iter__(self) -> Iterator[Sample]:
        return iter((self.from_prediction, self.from_reference))

    @property
    def pooled(self) -> Sample:
        return Sample.concatenate(list(self))


@dataclass(frozen=True)
class DistanceTable:
    """Many `Distances`, as one table per direction. Each reduction returns one value for each."""

    from_prediction: SampleTable
    from_reference: SampleTable

    @classmethod
    def from_distances(cls, entries: Sequence[Distances]) -> DistanceTable:
        return cls(
            SampleTable.from_samples([entry.from_prediction for entry in entries]),
            SampleTable.from_samples([entry.from_reference for entry in entries]),
        )

    @classmethod
    def concatenate(cls, tables: Sequence[DistanceTable]) -> DistanceTable:
        return cls(
            SampleTable.concatenate([table.from_prediction for table in tables]),
            SampleTable.concatenate([table.from_reference for table in tables]),
        )

    def __iter__(self) -> Iterator[Distances]:
        return map(Distances, self.from_prediction, self.from_reference)

    @cached_property
    def _pooled(self) -> SampleTable:
        return SampleTable.from_samples([distances.pooled for distances in self])

    def average_powers(self, exponent: int) -> Floats:
        """Return the weighted mean over both surfaces of the distances raised to `exponent`."""
        forward, backward = self.from_prediction, self.from_reference
        totals = forward.sum_powers(exponent) + backward.sum_powers(exponent)
        return totals / (forward.weights + backward.weights)

    def compute_percentiles(self, percent: float, rule: str, rank: str) -> Floats:
        """Return the percentile of both directions: "pooled", or by a `rule` of `combine_directions`."""
        if rule == "pooled":
            return self._pooled.compute_percentiles(percent, rank)
        forward = self.from_prediction.compute_percentiles(percent, rank)
        backward = self.from_reference.compute_percentiles(percent, rank)
        return combine_directions(forward, backward, rule)


def combine_directions(forward: Any, backward: Any, rule: str) -> Any:
    """Combine directed numbers or arrays by `rule`: "pred_to_ref", "ref_to_pred", "mean" or "max"."""
    if rule == "max":
        return np.maximum(forward, backward)
    choices = {"pred_to_ref": forward, "ref_to_pred": backward, "mean": (forward + backward) / 2}
    return choices[rule]
