"""Many masks stacked along z in one mask, so that each kernel runs once for all of them.

Mask `i` is translated by `i * depth` slices, and is then called *layer* `i`. `depth` leaves empty
slices between the layers, so set operations and one-voxel neighbourhoods never mix two layers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from segeval.kernels import Ints
from segeval.masks.mask import BITS, MAX_AXIS_LENGTH, Mask, measure_segments

GAP_SLICES = 2  # a layer may be padded by one slice at each end
# A stack of this many edges and its temporary arrays fit a core's cache. Larger masks go alone.
MAX_STACK_EDGES = 1 << 15
_SLICE_SHIFT = 2 * BITS


@dataclass(frozen=True, slots=True)
class MaskStack:
    """`size` masks as the layers of `mask`, at intervals of `depth` slices."""

    mask: Mask
    size: int
    depth: int

    @classmethod
    def from_masks(cls, masks: Sequence[Mask], depth: int) -> MaskStack:
        """Stack `masks`, whose z indices must be from -1 to `depth - GAP_SLICES`."""
        if len(masks) == 1:
            return cls(masks[0], 1, depth)
        edges = np.concatenate([mask.edges for mask in masks])
        edges += _list_layer_keys(len(masks), depth).repeat([len(mask.edges) for mask in masks])
        return cls(Mask(edges), len(masks), depth)

    def with_mask(self, mask: Mask) -> MaskStack:
        """Return the stack `mask`, which has the same layout, such as a result of set operations."""
        return MaskStack(mask, self.size, self.depth)

    def find_layer_offsets(self, keys: Ints) -> Ints:
        """Return `size + 1` offsets, so that layer `i` has `keys[offsets[i]:offsets[i + 1]]`.

        `keys` are sorted keys or edges of this stack, with no negative z index within a layer.
        """
        return keys.searchsorted(_list_layer_keys(self.size + 1, self.depth))

    def measure_layers(self) -> Ints:
        """Return one row per layer, with the columns of `measure_segments`."""
        return measure_segments(self.mask.edges, self.find_layer_offsets(self.mask.edges))

    def count_layers(self) -> Ints:
        """Return the voxel count of each layer."""
        return self.measure_layers()[:, 0]

    def to_masks(self) -> list[Mask]:
        """Return the layers at their original positions."""
        if self.size == 1:
            return [self.mask]
        offsets = self.find_layer_offsets(self.mask.edges)
        shifts = _list_layer_keys(self.size, self.depth).repeat(offsets[1:] - offsets[:-1])
        edges = self.mask.edges - shifts
        return [Mask(edges[start:stop]) for start, stop in pairwise(offsets.tolist())]


def compute_layer_depth(last_key: int) -> int:
    """Return the smallest `MaskStack.depth` for masks whose keys are at most `last_key`."""
    return (last_key >> _SLICE_SHIFT) + 1 + GAP_SLICES


def _list_layer_keys(count: int, depth: int) -> Ints:
    """Return the key of the origin of each of `count` layers."""
    step = depth << _SLICE_SHIFT
    return np.arange(0, count * step, step, dtype=np.int64)


def split_into_stacks(pairs: Sequence[tuple[Mask, Mask]]) -> Iterator[tuple[slice, int]]:
    """Yield `(indices, depth)` for each consecutive range of `pairs` that one pair of stacks can hold.

    A range has at most `MAX_STACK_EDGES` edges and `MAX_AXIS_LENGTH` slices, or a single pair.
    """
    start = edge_count = depth = 0
    for index, pair in enumerate(pairs):
        pair_edge_count, last_key = 0, 0
        for mask in pair:
            if len(edges := mask.edges):
                pair_edge_count += len(edges)
                last_key = max(last_key, edges.item(-1))
        pair_depth = compute_layer_depth(last_key)
        if index > start and (
            edge_count + pair_edge_count > MAX_STACK_EDGES
            or (index + 1 - start) * max(depth, pair_depth) > MAX_AXIS_LENGTH
        ):
            yield slice(start, index), depth
            start, edge_count, depth = index, 0, 0
        edge_count += pair_edge_count
        depth = max(depth, pair_depth)
    if pairs:
        yield slice(start, len(pairs)), depth
