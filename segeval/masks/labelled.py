"""Runs with integer labels: a label map, or the connected components of a mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from segeval.errors import InputError
from segeval.kernels import Bools, Ints, IntsOut, kernel
from segeval.masks.encoding import iter_array_slabs, iter_value_changes
from segeval.masks.mask import BITS, INDEX_BITMASK, Index, Mask, pack_key

MAX_RUNS = 1 << 27  # noise in every voxel of a 512³ volume
MAX_UNCOMPRESSED_CHANGES = 1 << 22  # 64 MiB; a whole-body label map has fewer
_MAX_LABEL_SLOT_BITS = 12  # about the number of lesions that one slice can cross
# The key offsets of the 26 neighbours: faces first, then edges, then corners.
_NEIGHBOUR_OFFSETS = [
    pack_key(*step) for step in sorted(product((0, -1, 1), repeat=3), key=np.count_nonzero)[1:]
]


def validate_run_count(count: int) -> None:
    """Raise `InputError` if `count` exceeds `MAX_RUNS`. A small gzip file could exhaust memory."""
    if count > MAX_RUNS:
        raise InputError(
            f"has over {MAX_RUNS:,} rows or changes of value, far more than any anatomy. Check that it "
            "is a segmentation, or crop it."
        )


@dataclass(frozen=True)
class LabelledRuns:
    """Sorted runs with one label each. Unlike in a `Mask`, runs may touch if their labels differ."""

    edges: Ints  # two per run, as in `Mask`
    labels: Ints

    @classmethod
    def from_changes(cls, positions: Ints, labels: Ints, shape: Index) -> LabelledRuns:
        """Return the nonzero runs of a label map of `shape`, given as its value changes.

        `labels[i]` starts at the ascending flat Fortran-order index `positions[i]`.
        """
        # Runs are split at row ends, so each row can add one run.
        validate_run_count(shape[1] * shape[2])
        capacity = len(positions) + shape[1] * shape[2]
        edges, run_labels = np.empty(2 * capacity, np.int64), np.empty(capacity, np.int64)
        count = _split_runs_by_row(positions, labels, *shape, edges, run_labels)
        edges.resize(2 * count, refcheck=False)
        run_labels.resize(count, refcheck=False)
        return cls(edges, run_labels)

    @classmethod
    def from_dense(cls, array: NDArray[Any]) -> LabelledRuns:
        """Return the nonzero runs of a 3-D integer or boolean `array`."""
        batches = zip(*iter_value_changes(iter_array_slabs(array)), strict=True)
        positions, labels = (np.concatenate(parts, dtype=np.int64) for parts in batches)
        return cls.from_changes(positions, labels, array.shape)

    def to_dense(self, shape: Sequence[int]) -> NDArray[Any]:
        """Return a Fortran-order label array of `shape`, which must contain every run."""
        extremes = self.labels.min(initial=0), self.labels.max(initial=0)
        values = np.zeros(len(self.edges) + 1, np.result_type(*map(np.min_scalar_type, extremes)))
        values[1::2] = self.labels
        lengths = np.diff(Mask(self.edges).to_flat_edges(shape), prepend=0, append=np.prod(shape))
        return values.repeat(lengths).reshape(shape, order="F")

    @classmethod
    def from_masks(cls, masks: Mapping[int, Mask]) -> LabelledRuns:
        """Return the runs of `masks`, which are keyed by label and must not overlap."""
        edges = np.concatenate([Mask().edges, *(mask.edges for mask in masks.values())])
        labels = np.repeat(
            np.array(list(masks), np.int64), [len(mask.edges) // 2 for mask in masks.values()]
        )
        order = np.argsort(edges[0::2], kind="stable")
        return cls(_take_runs(edges, order), labels[order])

    @property
    def lengths(self) -> Ints:
        return self.edges[1::2] - self.edges[0::2]

    def filter_runs(self, keep: Bools) -> LabelledRuns:
        """Return the runs whose entry in `keep` is True."""
        return LabelledRuns(self.edges[keep.repeat(2)], self.labels[keep])

    def clip_to_mask(self, mask: Mask) -> LabelledRuns:
        """Return the parts of the runs that lie in `mask`, with their labels."""
        edges = (Mask(self.edges) & mask).edges
        run_indices = np.searchsorted(self.edges[0::2], edges[0::2], side="right") - 1
        return LabelledRuns(edges, self.labels[run_indices])

    def merge_runs(self, other: LabelledRuns) -> LabelledRuns:
        """Merge with `other`, which must not overlap, coalescing adjacent runs of the same label."""
        edges = np.concatenate([self.edges, other.edges])
        order = np.argsort(edges[0::2], kind="stable")
        edges, labels = _take_runs(edges, order), np.append(self.labels, other.labels)[order]
        continued_runs = np.flatnonzero(
            (edges[1:-1:2] == edges[2::2]) & (labels[1:] == labels[:-1])
        )
        redundant_edges = np.append(2 * continued_runs + 1, 2 * continued_runs + 2)
        return LabelledRuns(
            np.delete(edges, redundant_edges), np.delete(labels, continued_runs + 1)
        )

    def propagate_labels(self, mask: Mask) -> LabelledRuns:
        """Label all of `mask` by breadth-first propagation from the labelled voxels within it.

        Voxels that are not connected to a labelled voxel take the first run's label, or 1.
        """
        runs = frontier = self.clip_to_mask(mask)
        unlabelled = mask - Mask(runs.edges)
        while unlabelled and len(frontier.labels):
            reached = LabelledRuns(Mask().edges, Mask().edges)
            for shift in _NEIGHBOUR_OFFSETS:
                assigned = LabelledRuns(frontier.edges + shift, frontier.labels).clip_to_mask(
                    unlabelled
                )
                if len(assigned.labels):
                    reached = reached.merge_runs(assigned)
                    unlabelled = unlabelled - Mask(assigned.edges)
            runs, frontier = runs.merge_runs(reached), reached
        if unlabelled:  # not connected to any labelled voxel
            label = int(self.labels[0]) if len(self.labels) else 1
            runs = runs.merge_runs(LabelledRuns.from_masks({label: unlabelled}))
        return runs

    def to_masks(self) -> dict[int, Mask]:
        """Return one mask per label, in ascending label order."""
        if not len(self.labels):
            return {}
        fits_uint16 = self.labels.min() >= 0 and self.labels.max() < 1 << 16
        # NumPy's stable sort is a radix sort for 16-bit integers.
        labels: NDArray[Any] = self.labels.astype(np.uint16) if fits_uint16 else self.labels
        order = np.argsort(labels, kind="stable")
        labels, edges = labels[order], _take_runs(self.edges, order)
        firsts = [0, *((labels[1:] != labels[:-1]).nonzero()[0] + 1).tolist()]
        counts = np.add.reduceat(edges[1::2] - edges[0::2], firsts).tolist()
        return {
            labels.item(first): Mask(edges[2 * first : 2 * stop], count)
            for (first, stop), count in zip(pairwise([*firsts, len(labels)]), counts, strict=True)
        }

    def sum_moments(self, label_count: int) -> Ints:
        """Return a row per label below `label_count`: its voxel count and its sums of x, y and z.

        No label may be negative or reach `label_count`, and no index may be negative.
        """
        moments = np.zeros((label_count, 4), np.int64)
        _accumulate_moments(self.edges, self.labels, moments.ravel())
        return moments

    def count_overlaps(self, other: LabelledRuns) -> tuple[Ints, Ints, Ints]:
        """Return `(labels, other_labels, voxel_counts)` for each pair of labels that share voxels."""
        capacity = len(self.labels) + len(other.labels)
        self_labels, other_labels, lengths = np.empty((3, capacity), np.int64)
        last_entries = np.zeros(1 << min(capacity.bit_length(), _MAX_LABEL_SLOT_BITS), np.int64)
        count = _intersect_labelled_runs(
            self.edges, self.labels, other.edges, other.labels, last_entries,
            self_labels, other_labels, lengths,
        )  # fmt: skip
        return sum_by_pair(self_labels[:count], other_labels[:count], lengths[:count])


def mask_from_dense(array: Bools) -> Mask:
    return Mask(LabelledRuns.from_dense(array).edges)


def sum_by_pair(first: Ints, second: Ints, amounts: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the distinct `(first, second)` pairs in sorted order, and the sum of `amounts` for each.

    All three arrays have one length, and `amounts` are positive.
    """
    if not len(first):
        return first, second, amounts
    width = int(second.max()) + 1
    if min(first.min(), second.min()) >= 0 and (int(first.max()) + 1) * width <= 4 * len(first):
        totals = np.bincount(first * width + second, amounts).astype(np.int64)
        pairs = np.flatnonzero(totals)
        return pairs // width, pairs % width, totals[pairs]
    order = np.lexsort((second, first))
    first, second = first[order], second[order]
    group_starts = np.flatnonzero(
        np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1]))
    )
    return first[group_starts], second[group_starts], np.add.reduceat(amounts[order], group_starts)


def _take_runs(edges: Ints, order: NDArray[np.intp]) -> Ints:
    """Return the edges of the runs with the indices `order`."""
    return edges.reshape(-1, 2).take(order, axis=0).ravel()


@kernel
def _split_runs_by_row(
    positions: Ints, labels: Ints, nx: int, ny: int, nz: int, edges: IntsOut, run_labels: IntsOut
) -> int:
    """Write the nonzero runs, split at row ends, to `edges` and `run_labels`; return their count.

    `labels[i]` extends from the ascending flat index `positions[i]` to the next, or to the end of
    the `(nx, ny, nz)` grid. `run_labels` needs `len(positions) + ny * nz` entries, and `edges`
    twice as many.
    """
    count = row_start = row_end = row_key = 0
    for i in range(len(positions)):
        if labels[i] == 0:
            continue
        start = positions[i]
        end = positions[i + 1] if i + 1 < len(positions) else nx * ny * nz
        while start < end:
            if start >= row_end:
                row = start // nx
                row_start, row_end = row * nx, row * nx + nx
                row_key = ((row % ny) << BITS) + ((row // ny) << 2 * BITS)
            stop = min(end, row_end)
            key = row_key + start - row_start
            # Extend the previous run if it touches: two stored values can round to one label.
            if not (count and edges[2 * count - 1] == key and run_labels[count - 1] == labels[i]):
                edges[2 * count], run_labels[count] = key, labels[i]
                count += 1
            edges[2 * count - 1] = row_key + stop - row_start
            start = stop
    return count


@kernel
def _accumulate_moments(edges: Ints, labels: Ints, moments: IntsOut) -> None:
    """Add each run to its label's row of the flattened table of `LabelledRuns.sum_moments`."""
    for run in range(len(labels)):
        start, length = edges[2 * run], edges[2 * run + 1] - edges[2 * run]
        row = 4 * labels[run]
        moments[np.uint64(row)] += length
        moments[np.uint64(row + 1)] += length * (start & INDEX_BITMASK) + length * (length - 1) // 2
        moments[np.uint64(row + 2)] += length * (start >> BITS & INDEX_BITMASK)
        moments[np.uint64(row + 3)] += length * (start >> 2 * BITS)


@kernel
def _intersect_labelled_runs(
    a: Ints,
    a_labels: Ints,
    b: Ints,
    b_labels: Ints,
    last_entries: IntsOut,
    a_labels_out: IntsOut,
    b_labels_out: IntsOut,
    sizes: IntsOut,
) -> int:
    """Write both labels and the length of each overlap of the edges `a` and `b`; return the count.

    Most overlaps of the same two labels are summed into one entry: `last_entries`, zeroed and with a
    power of two as its length, maps the low bits of a label of `a` to its latest entry.

    Both are sorted. Each step advances the run that ends first, so each output needs `len(a_labels)
    + len(b_labels)` entries.
    """
    i = j = np.uint64(0)
    one, two, count = np.uint64(1), np.uint64(2), 0
    while i < np.uint64(len(a_labels)) and j < np.uint64(len(b_labels)):
        a_end, b_end = a[two * i + one], b[two * j + one]
        size = min(a_end, b_end) - max(a[two * i], b[two * j])
        if size > 0:
            a_label, b_label = a_labels[i], b_labels[j]
            slot = np.uint64(a_label & len(last_entries) - 1)
            entry = np.uint64(last_entries[slot])
            if count and a_labels_out[entry] == a_label and b_labels_out[entry] == b_label:
                sizes[entry] += size
            else:
                a_labels_out[count], b_labels_out[count], sizes[count] = a_label, b_label, size
                last_entries[slot] = count
                count += 1
        i += np.uint64(a_end <= b_end)
        j += np.uint64(b_end <= a_end)
    return count


class _CompressedArray(NamedTuple):
    """A flat array compressed with zlib, narrowed to `stored_dtype` and restored as `dtype`."""

    content: bytes
    stored_dtype: np.dtype[Any]
    dtype: np.dtype[Any]

    @classmethod
    def compress(cls, array: NDArray[Any]) -> _CompressedArray:
        stored = array
        if array.dtype == np.int64 and array.min() >= 0:
            stored = array.astype(np.min_scalar_type(array.max()))
        return cls(zlib_ng.compress(stored.tobytes(), 2), stored.dtype, array.dtype)

    def decompress(self) -> NDArray[Any]:
        return np.frombuffer(zlib_ng.decompress(self.content), self.stored_dtype).astype(self.dtype)


class ChangeBuffer:
    """Batches of ascending positions and the values that start there.

    A small gzip file can describe gigabytes of changes. Batches after the first `1 / buffer_count`
    of MAX_UNCOMPRESSED_CHANGES are compressed, so a file over the limit is refused in little memory.
    """

    def __init__(self, buffer_count: int = 1) -> None:
        self._max_uncompressed_count = MAX_UNCOMPRESSED_CHANGES // buffer_count
        self._change_count = 0
        self._batches: list[tuple[Ints, NDArray[Any]]] = []
        self._compressed_batches: list[tuple[int, _CompressedArray, _CompressedArray]] = []

    def append(self, positions: Ints, values: NDArray[Any]) -> None:
        """Add a batch. Raises InputError if the total then exceeds MAX_RUNS."""
        self._change_count += len(positions)
        validate_run_count(self._change_count)
        if self._change_count <= self._max_uncompressed_count:
            self._batches.append((positions, values))
        else:
            deltas = _CompressedArray.compress(np.diff(positions, prepend=positions[0]))
            self._compressed_batches.append(
                (int(positions[0]), deltas, _CompressedArray.compress(values))
            )

    def concatenate(self) -> tuple[Ints, NDArray[Any]]:
        """Return all positions and all values."""
        batches = self._batches + [
            (start + np.cumsum(deltas.decompress()), values.decompress())
            for start, deltas, values in self._compressed_batches
        ]
        if len(batches) == 1:
            return batches[0]
        positions, values = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        return positions, values
