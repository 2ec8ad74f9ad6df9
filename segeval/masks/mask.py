"""Binary masks, run-length encoded along the first axis (x).

A voxel's *key* is `x + (y << 20) + (z << 40)`, so key order is Fortran order. A *row* is the voxels
with one y and z, and a *run* is consecutive voxels of one row. A mask stores its *edges*: for each
run, the first key and the key just past the last, in one ascending array. A key is in the
mask if an odd number of edges are less than or equal to it.

Keys are linear in the indices, so a mask is independent of any grid: translation is an addition,
and a set operation is a merge of two sorted arrays. Both work with negative indices, but anything
that unpacks keys (bounds, transposition, flipping) requires non-negative ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from segeval.kernels import Bools, Bytes, BytesOut, Ints, IntsOut, helper, kernel

Index: TypeAlias = tuple[int, int, int]
BoundsAndCount: TypeAlias = tuple[Index, Index, int]  # lower bounds, upper bounds, voxel count

BITS = 20  # per axis of a key
INDEX_BITMASK = (1 << BITS) - 1
MAX_AXIS_LENGTH = 1 << (BITS - 1)  # the spare bit keeps a translated run out of the next row
_SENTINEL_KEY = 1 << 62  # beyond every key; the two ends of a complement


def pack_key(x: Any, y: Any, z: Any) -> Any:
    """Pack indices into keys, or an index offset into a key offset."""
    return x + (y << BITS) + (z << 2 * BITS)


def unpack_keys(keys: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the `(x, y, z)` indices of `keys`. Inverts `pack_key` for non-negative indices."""
    return keys & INDEX_BITMASK, (keys >> BITS) & INDEX_BITMASK, keys >> 2 * BITS


def get_key_stride(axis: int) -> int:
    """Return the key offset of one voxel along `axis`."""
    return 1 << BITS * axis


class Mask:
    """An immutable set of voxels, stored as the `edges` that the module docstring defines.

    `&`, `|` and `-` are set operations, and an empty mask is falsy.
    """

    def __init__(self, edges: Ints | None = None, count: int | None = None) -> None:
        """`count` is the number of voxels, if the caller has it."""
        self.edges: Ints = np.empty(0, np.int64) if edges is None else edges
        self._count = count
        self._bounds_and_count: BoundsAndCount | None = None

    @classmethod
    def from_runs(cls, starts: Ints, ends: Ints) -> Mask:
        """Return the mask of the sorted, non-touching runs from keys `starts` to `ends` (exclusive)."""
        edges = np.empty(2 * len(starts), np.int64)
        edges[0::2], edges[1::2] = starts, ends
        return cls(edges)

    @classmethod
    def from_keys(cls, keys: Ints) -> Mask:
        """Return the mask of the sorted, distinct voxel `keys`."""
        if not len(keys):
            return cls()
        breaks = np.flatnonzero(np.diff(keys) != 1)
        return cls.from_runs(keys[np.append(0, breaks + 1)], keys[np.append(breaks, -1)] + 1)

    @classmethod
    def from_box(cls, lower: Sequence[int], upper: Sequence[int]) -> Mask:
        """Return the mask of the box from `lower` (inclusive) to `upper` (exclusive)."""
        y, z = np.arange(lower[1], upper[1]), np.arange(lower[2], upper[2])
        rows = pack_key(0, y, z[:, None]).ravel()
        return cls.from_runs(rows + lower[0], rows + upper[0])

    @classmethod
    def union(cls, masks: Sequence[Mask]) -> Mask:
        """Return the union of `masks`, by pairwise merges if they are few and otherwise by sorting."""
        if len(masks) == 1:
            return masks[0]
        if len(masks) <= 4:
            return reduce(cls.__or__, masks, cls())
        starts, ends = np.sort(np.concatenate([mask.edges for mask in masks]).reshape(-1, 2).T)
        # With starts and ends sorted separately, a gap is where a start exceeds the previous end.
        gaps = np.flatnonzero(starts[1:] > ends[:-1])
        return cls.from_runs(
            np.append(starts[:1], starts[gaps + 1]), np.append(ends[gaps], ends[-1:])
        )

    def __bool__(self) -> bool:
        return len(self.edges) > 0

    def __and__(self, other: Mask) -> Mask:
        return self.intersect(other._crop_if_larger(self))

    def __or__(self, other: Mask) -> Mask:
        return ~(~self & ~other) if self and other else self or other

    def __sub__(self, other: Mask) -> Mask:
        """Return the voxels of this mask that are not in `other`."""
        if not (len(self.edges) and len(other.edges)):
            return self
        return self.intersect(~other._crop_if_larger(self))

    def _crop_if_larger(self, other: Mask) -> Mask:
        """Return this mask's runs in the key range of `other`, if that avoids a pass over many more."""
        if not 0 < 8 * len(other.edges) < len(self.edges) - 4096:
            return self
        first, stop = self.edges.searchsorted(other.edges[[0, -1]]).tolist()
        return Mask(self.edges[first - first % 2 : stop + stop % 2])

    def __invert__(self) -> Mask:
        """Return the unbounded complement, valid only as an intermediate result of set operations."""
        if self and self.edges[0] < -_SENTINEL_KEY // 2:
            return Mask(self.edges[1:-1])
        edges = np.empty(len(self.edges) + 2, np.int64)
        edges[0], edges[1:-1], edges[-1] = -_SENTINEL_KEY, self.edges, _SENTINEL_KEY
        return Mask(edges)

    def intersect(self, other: Mask, *, shift: int = 0) -> Mask:
        """Return the intersection with `other` translated by the key offset `shift`."""
        edges = np.empty(len(self.edges) + len(other.edges), np.int64)
        count = _intersect_runs(self.edges, other.edges, shift, edges)
        edges.resize(count, refcheck=False)
        return Mask(edges)

    def translate(self, offset: Sequence[int]) -> Mask:
        """Return the mask shifted by `offset`, `(x, y, z)` in voxels. Indices may become negative."""
        return Mask(self.edges + pack_key(*offset)) if any(offset) else self

    def crop_slices(self, first: int, stop: int) -> Mask:
        """Return the voxels with `first <= z < stop`."""
        start, end = np.searchsorted(self.edges, [pack_key(0, 0, first), pack_key(0, 0, stop)])
        return Mask(self.edges[start:end])

    @property
    def starts(self) -> Ints:
        return self.edges[0::2]

    @property
    def ends(self) -> Ints:
        return self.edges[1::2]

    def _cache_bounds_and_count(self) -> BoundsAndCount:
        """Compute, cache and return the bounds and the voxel count.

        The lock of a `cached_property` would cost more than measuring a small mask.
        """
        self._bounds_and_count = _measure_mask(self.edges) if self else ((0, 0, 0), (0, 0, 0), 0)
        return self._bounds_and_count

    @property
    def count(self) -> int:
        """The number of voxels."""
        return self._count or (self._bounds_and_count or self._cache_bounds_and_count())[2]

    @property
    def bounds(self) -> tuple[Index, Index]:
        """The lower (inclusive) and upper (exclusive) index on each axis; zeros if the mask is empty."""
        return (self._bounds_and_count or self._cache_bounds_and_count())[:2]

    def to_keys(self) -> Ints:
        """Return the sorted keys of all voxels."""
        keys = np.empty(self.count, np.int64)
        _expand_runs(self.edges, keys)
        return keys

    def contains(self, keys: Ints) -> Bools:
        """Return a flag for each of the sorted `keys`, True if it is in the mask."""
        flags = np.zeros(len(keys), np.uint8)
        self.flag_keys(keys, flags, 1)
        return flags.view(bool)

    def flag_keys(self, keys: Ints, flags: Bytes, bit: int, shift: int = 0) -> None:
        """Set `bit` in `flags[i]` where `keys[i] + shift` is in the mask. `keys` must be sorted."""
        _flag_keys_in_runs(self.edges, keys, shift, bit, flags)

    def extract_slice(self, z: int) -> Mask:
        """Return slice `z`, translated to z = 0."""
        return self.crop_slices(z, z + 1).translate((0, 0, -z))

    def to_flat_edges(self, shape: Sequence[int]) -> Ints:
        """Return the edges as indices into a Fortran-order array of `shape`."""
        x, y, z = unpack_keys(self.edges)
        return x + shape[0] * (y + shape[1] * z)

    def to_dense(self, lower: Sequence[int], upper: Sequence[int]) -> Bools:
        """Return the box from `lower` to `upper` (exclusive) as a boolean array."""
        shape = np.subtract(upper, lower)
        inside = (self & Mask.from_box(lower, upper)).translate([-low for low in lower])
        positions = inside.to_flat_edges(shape.tolist())
        lengths = np.diff(positions, prepend=0, append=shape.prod())
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape, order="F")

    def transpose(self, axes: Sequence[int]) -> Mask:
        """Return the mask whose axis i is this mask's axis `axes[i]`."""
        if tuple(axes) == (0, 1, 2):
            return self
        edges = self.edges
        if axes[0] != 0:
            # The new edges are the voxels that differ from their predecessor along `axes[0]`.
            shifted = Mask(edges + get_key_stride(axes[0]))
            edges = np.concatenate([(self - shifted).to_keys(), (shifted - self).to_keys()])
        index = unpack_keys(edges)
        return Mask(np.sort(pack_key(*(index[axis] for axis in axes))))

    def flip(self, axis: int, length: int) -> Mask:
        """Return the mask mirrored along `axis` of a grid with `length` voxels on that axis."""
        index = list(unpack_keys(self.edges))
        # On the first axis, edges lie between voxels.
        index[axis] = length - (axis != 0) - index[axis]
        return Mask(np.sort(pack_key(*index)))


@kernel
def _intersect_runs(a: Ints, b: Ints, shift: int, out: IntsOut) -> int:
    """Write the intersection of the edges `a` and `b + shift` to `out`; return its edge count.

    Both inputs are sorted, and `out` needs `len(a) + len(b)` entries. Each step writes the overlap
    of the two current runs, keeps it if it is non-empty, and advances the run that ends first.
    """
    i = j = count = np.uint64(0)
    one, two = np.uint64(1), np.uint64(2)
    while i < np.uint64(len(a)) and j < np.uint64(len(b)):
        a_end, b_end = a[i + one], b[j + one] + shift
        start, end = max(a[i], b[j] + shift), min(a_end, b_end)
        out[count], out[count + one] = start, end
        count += two * np.uint64(start < end)
        i += two * np.uint64(a_end <= b_end)
        j += two * np.uint64(b_end <= a_end)
    return np.int64(count)  # type: ignore[return-value]


@helper
def _measure_runs(edges: Ints) -> BoundsAndCount:
    """Return the lower bounds, exclusive upper bounds and voxel count of `edges`.

    `edges` must be sorted and non-empty, with non-negative indices. The z bounds come from the
    first and last run.
    """
    x0, y0, x1, y1, count = INDEX_BITMASK, INDEX_BITMASK, 0, 0, 0
    for run in range(len(edges) // 2):
        start, end = edges[2 * run], edges[2 * run + 1]
        y = (start >> BITS) & INDEX_BITMASK
        x0, x1 = min(x0, start & INDEX_BITMASK), max(x1, end & INDEX_BITMASK)
        y0, y1 = min(y0, y), max(y1, y + 1)
        count += end - start
    return (x0, y0, edges[0] >> 2 * BITS), (x1, y1, (edges[-2] >> 2 * BITS) + 1), count


_measure_mask = kernel(_measure_runs)


def measure_segments(edges: Ints, offsets: Ints) -> Ints:
    """Measure each of the masks `edges[offsets[i]:offsets[i + 1]]`.

    Returns one row per mask: its voxel count, its two offsets, and `y0`, `z0`, `ny` and `nz`, the
    start and size of its bounding box. The box of an empty mask is all zeros.
    """
    table = np.zeros((len(offsets) - 1, 7), np.int64)
    _measure_segments(edges, offsets, table.ravel())
    return table


@kernel
def _measure_segments(edges: Ints, offsets: Ints, table: IntsOut) -> None:
    """Fill the flattened, zeroed `table` of `measure_segments`. `offsets` are even and ascending."""
    for segment in range(len(offsets) - 1):
        row, start, stop = 7 * segment, offsets[segment], offsets[segment + 1]
        table[row + 1], table[row + 2] = start, stop
        if start < stop:
            (_, y0, z0), (_, y1, z1), table[row] = _measure_runs(edges[start:stop])
            table[row + 3], table[row + 4], table[row + 5], table[row + 6] = (
                y0,
                z0,
                y1 - y0,
                z1 - z0,
            )


@kernel
def _expand_runs(edges: Ints, keys: IntsOut) -> None:
    """Fill `keys`, whose length must be the voxel count, with the key of every voxel in `edges`."""
    # Branchless, because the runs of a surface are too short for branch prediction.
    edge, key = np.uint64(0), -_SENTINEL_KEY
    for i in range(len(keys)):
        key = max(key + 1, edges[edge])
        keys[i] = key
        edge += np.uint64(2) * np.uint64(key + 1 == edges[edge + np.uint64(1)])


@kernel
def _flag_keys_in_runs(edges: Ints, keys: Ints, shift: int, bit: int, flags: BytesOut) -> None:
    """Set `bit` in `flags[i]` where `keys[i] + shift` lies in a run of `edges`.

    `edges` and `keys` are sorted, so one forward pass counts the edges up to each key; an odd count
    means inside. `flags` has one entry per key.
    """
    edge_index = np.uint64(0)
    for i in range(len(keys)):
        while edge_index < np.uint64(len(edges)) and edges[edge_index] <= keys[i] + shift:
            edge_index += np.uint64(1)
        flags[i] |= bit * np.int64(edge_index & np.uint64(1))


def find_occupied_slices(mask: Mask, axis: int, length: int) -> Bools:
    """Return `length` flags, True for each slice along `axis` that contains a voxel of `mask`."""
    starts = unpack_keys(mask.starts)[axis]
    stops = starts + (mask.ends - mask.starts if axis == 0 else 1)
    changes = np.bincount(starts, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return changes.cumsum()[:length] > 0


def fill_slice_gaps(slices: Bools) -> Bools:
    """Return flags that are True from the first to the last True entry of `slices`."""
    return np.maximum.accumulate(slices) & np.maximum.accumulate(slices[::-1])[::-1]


def build_slice_mask(slices: Bools, axis: int, shape: Index) -> Mask:
    """Return the mask of all voxels in the flagged `slices` along `axis` of a grid of `shape`."""
    if axis == 2:  # the runs of whole slices are in order already, so they need no merging
        one_slice = Mask.from_box((0, 0, 0), (*shape[:2], 1)).edges
        return Mask(np.add.outer(pack_key(0, 0, np.flatnonzero(slices)), one_slice).ravel())
    ends = np.flatnonzero(np.diff(slices, prepend=False, append=False)).reshape(-1, 2)
    boxes = []
    for first, stop in ends.tolist():
        lower, upper = [0, 0, 0], list(shape)
        lower[axis], upper[axis] = first, stop
        boxes.append(Mask.from_box(lower, upper))
    return Mask.union(boxes)
