"""`PairBatch`, the input of the metrics that are array expressions over many pairs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np

from segeval.kernels import Floats
from segeval.masks.stack import MAX_STACK_EDGES
from segeval.metrics.pair import (
    COUNTS,
    DISTANCES,
    CountColumns,
    Intermediate,
    Pair,
    PairDistances,
    count_voxels,
    measure_pairs,
)
from segeval.threads import get_thread_count


class PairBatch:
    """One or more `pairs` under one protocol, from any cases. Each array has one entry per pair."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs, self.protocol = pairs, pairs[0].protocol

    def get_column(self, get_value: Callable[[Pair], float]) -> Floats:
        """Return `get_value` of each pair."""
        return np.fromiter(map(get_value, self.pairs), float, len(self.pairs))

    @cached_property
    def incomplete_indices(self) -> list[int]:
        """The indices of the pairs with an empty mask on either side."""
        return [index for index, pair in enumerate(self.pairs) if not all(pair.has_voxels)]

    @cached_property
    def voxel_ml(self) -> Floats:
        return self.get_column(lambda pair: pair.domain.voxel_ml)

    @cached_property
    def penalty_mm(self) -> Floats:
        return self.get_column(lambda pair: pair.penalty_mm)

    @cached_property
    def counts(self) -> CountColumns:
        return count_voxels(self.pairs)

    @cached_property
    def distances(self) -> PairDistances:
        return measure_pairs(self.pairs, self.protocol.surface)

    @cached_property
    def nsd_distances(self) -> PairDistances:
        """`distances`, unless `surface.nsd_method` overrides the method."""
        rules = self.protocol.surface
        return measure_pairs(self.pairs, rules.for_nsd) if rules.nsd_method else self.distances

    def iter_pairs(self, needs: Collection[Intermediate[Any]]) -> Iterator[Pair]:
        """Yield each pair with its row of the counts and, if in `needs`, of the distances.

        A pair's cached intermediates are released before the next pair, which bounds memory use.
        """
        rows: dict[Intermediate[Any], Iterator[Any]] = {COUNTS: self.counts.iter_rows()}
        if DISTANCES in needs:
            rows[DISTANCES] = self.distances.iter_rows()
        for pair in self.pairs:
            pair.supplied |= {intermediate: next(row) for intermediate, row in rows.items()}
            yield pair
            pair.supplied.clear()


class ArrayFormula:
    """A function of a `PairBatch` that can also be called on one `Pair`, as a batch of one."""

    __name__: str

    def __init__(self, compute_batch: Callable[[PairBatch], Floats]) -> None:
        self.compute_batch = compute_batch
        update_wrapper(self, compute_batch)

    def __call__(self, pair: Pair) -> float:
        return float(self.compute_batch(PairBatch([pair]))[0])


def split_into_batches(pairs: Sequence[Pair]) -> Iterator[PairBatch]:
    """Split `pairs` in order into batches whose distances fit in memory together.

    A batch holds about one stack of masks, or with threads several each, to even out their durations.
    """
    thread_count = get_thread_count()
    max_edge_count = MAX_STACK_EDGES * (1 if thread_count == 1 else 4 * thread_count)
    start = edge_count = 0
    for index, pair in enumerate(pairs):
        pair_edge_count = len(pair.prediction.edges) + len(pair.reference.edges)
        if edge_count + pair_edge_count > max_edge_count and index - start >= thread_count:
            yield PairBatch(pairs[start:index])
            start, edge_count = index, 0
        edge_count += pair_edge_count
    if pairs:
        yield PairBatch(pairs[start:])
