"""Structuring elements, and erosion and dilation of run-length encoded masks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from math import sqrt
from typing import Literal, TypeAlias

import numpy as np

from segeval.kernels import Ints, IntsOut, kernel
from segeval.masks.mask import Mask, pack_key

# A symmetric structuring element of shape (rows, 2): the key offset of each row's centre, and the
# row's half-width in voxels.
Element: TypeAlias = Ints
_BUFFER_FULL = -1

# SciPy's rank of each neighbourhood, by its neighbour count in 3-D or 2-D.
RANKS = {6: 1, 18: 2, 26: 3, 4: 1, 8: 3}
Connectivity = Literal[6, 18, 26, 4, 8]


@lru_cache
def build_neighbourhood(axes: tuple[int, ...], rank: int) -> Element:
    """Return the element of a voxel and its face (`rank` 1), edge (2) or corner (3) neighbours."""
    return _build_element(
        (pack_key(0, dy, dz), int(0 in axes and abs(dy) + abs(dz) < rank))
        for dy, dz in _list_row_offsets(axes, (1, 1, 1))
        if abs(dy) + abs(dz) <= rank
    )


@lru_cache(maxsize=64)
def build_ball_element(axes: tuple[int, ...], spacing: tuple[float, ...], radius: float) -> Element:
    """Return the element of the voxels along `axes` whose centres are within `radius` of the origin."""
    rows = []
    for dy, dz in _list_row_offsets(axes, [int(radius / size) for size in spacing]):
        squared_half_width = radius**2 - (dy * spacing[1]) ** 2 - (dz * spacing[2]) ** 2
        if squared_half_width >= 0:
            half_width = int(sqrt(squared_half_width) / spacing[0]) if 0 in axes else 0
            rows.append((pack_key(0, dy, dz), half_width))
    return _build_element(rows)


def _build_element(rows: Iterable[tuple[int, int]]) -> Element:
    """Return `rows` as an element, widest first, since the widest row rejects the most voxels."""
    return np.array(sorted(rows, key=lambda row: -row[1]))


def _list_row_offsets(axes: Sequence[int], radii: Sequence[int]) -> list[tuple[int, int]]:
    """Return every `(dy, dz)` within `radii` voxels, with 0 on an axis that is not in `axes`."""
    y, z = (range(-radii[axis], radii[axis] + 1) if axis in axes else [0] for axis in (1, 2))
    return list(product(y, z))


def erode(mask: Mask, element: Element) -> Mask:
    """Return the voxels of `mask` at which `element` is entirely contained in `mask`."""
    return _filter_by_element(mask, mask, element, keep_interior=True)


def extract_boundary(mask: Mask, solid: Mask, element: Element) -> Mask:
    """Return the voxels of `mask` at which `element` is not entirely contained in `solid`."""
    return _filter_by_element(mask, solid, element, keep_interior=False)


def _filter_by_element(mask: Mask, solid: Mask, element: Element, *, keep_interior: bool) -> Mask:
    """Return the voxels of `mask` at which `element` fits in `solid` if `keep_interior`, else the rest."""
    capacity = 2 * len(mask.edges) + 2
    while True:
        edges, cursors = np.empty(capacity, np.int64), np.zeros(len(element), np.int64)
        count = _filter_runs_by_element(
            mask.edges, solid.edges, element.ravel(), keep_interior, cursors, edges
        )
        if count != _BUFFER_FULL:
            edges.resize(count, refcheck=False)
            return Mask(edges)
        capacity *= 4


def dilate(mask: Mask, element: Element) -> Mask:
    """Dilate `mask` by `element`. The result may extend past the grid; see `Domain.clip`."""
    return ~erode(~mask, element) if mask else mask


@kernel
def _filter_runs_by_element(
    edges: Ints, solid: Ints, element: Ints, keep_interior: bool, cursors: IntsOut, out: IntsOut
) -> int:
    """Write to `out` the parts of `edges` where `element` fits in `solid`, or else the other parts.

    `keep_interior` selects which. An element row `(shift, half_width)` fits at a key if the key
    lies in a run of `solid` that is translated by `-shift` and shortened by `half_width` at both
    ends. The element fits in the intersection of those intervals over its rows.

    `edges` and `solid` are sorted, and `element` is flattened. `cursors` holds one index into
    `solid` per element row; each starts at zero and only moves forward. Returns the edge count, or
    `_BUFFER_FULL` if `out` is too small.
    """
    count = 0
    for run in range(len(edges) // 2):
        boundary_start = position = edges[2 * run]
        run_end = edges[2 * run + 1]
        while position < run_end:
            # Narrow [start, end) by each row. If it becomes empty, nothing before `start` fits.
            start, end = position, run_end
            for row in range(len(cursors)):
                shift, half_width = element[2 * row], element[2 * row + 1]
                cursor = np.uint64(cursors[row])
                limit = start + shift + half_width
                while cursor < np.uint64(len(solid)) and solid[cursor + np.uint64(1)] <= limit:
                    cursor += np.uint64(2)
                cursors[row] = cursor
                if cursor == np.uint64(len(solid)):
                    start = run_end
                    break
                start = max(start, solid[cursor] - shift + half_width)
                end = min(end, solid[cursor + np.uint64(1)] - shift - half_width)
                if start >= end:
                    break
            if count + 4 > len(out):  # this run and a final boundary run
                return _BUFFER_FULL
            if start < end:
                first, stop = (start, end) if keep_interior else (boundary_start, start)
                out[np.uint64(count)], out[np.uint64(count + 1)] = first, stop
                count += 2 * (first < stop)
                boundary_start = end
            position = max(start, end)
        if boundary_start < run_end and not keep_interior:
            out[np.uint64(count)], out[np.uint64(count + 1)] = boundary_start, run_end
            count += 2
    return count
