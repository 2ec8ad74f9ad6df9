"""The exact distance from voxels (*queries*) to a *target* mask that is at most 15 voxels away in x.

A query visits the target's rows in order of distance, until no row can be nearer. The rows at the
offsets `(±dy, ±dz)` are equally far, so they are tested together, as the union of their bits.

Those bits are in a circular buffer that holds the *window* of slices within reach of the query's
slice. Word `j` of a row has the 64 voxels from `32 * j - 16`, so that adjacent words overlap and one
word contains a query's whole reach. The work follows the target's runs, and not its box.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from segeval.kernels import Bytes, Floats, FloatsOut, Ints, IntsOut, helper, kernel
from segeval.masks.geometry import Spacing
from segeval.masks.mask import BITS, INDEX_BITMASK, Index, Mask

UNRESOLVED = -1.0
_X_REACH = 15  # voxels
_MAX_ROW_OFFSETS = 96
# After this many unresolved queries in succession, the next ones are left unresolved unsearched.
_UNRESOLVED_SKIP_THRESHOLD, _SKIPPED_QUERIES = 4, 32


@cache
def _build_zero_counts() -> tuple[Bytes, Bytes]:
    """Return the number of leading and of trailing zeros of each 16-bit value."""
    leading, trailing = np.full((2, 1 << 16), 16, np.uint8)
    for bit in range(16):
        leading[1 << bit : 2 << bit] = 15 - bit
        trailing[1 << bit :: 2 << bit] = bit
    return leading, trailing


class _RowOffsets(NamedTuple):
    """Non-negative row offsets by ascending distance."""

    dy: Ints
    dz: Ints
    # In mm², with one more entry: the least squared distance of any voxel that the search omits.
    squared: Floats
    max_dy: int
    max_dz: int
    x_squared: Floats  # in mm², for 0 to `_X_REACH` voxels along x, and then infinity


@lru_cache(maxsize=64)
def _list_row_offsets(spacing: Spacing, max_dz: int) -> _RowOffsets:
    """Return those of the nearest `_MAX_ROW_OFFSETS` row offsets that have `dz <= max_dz`.

    The reach is the same for any positive `max_dz`, so the depth of a stack changes no result.
    """
    # The third spacing of a 2-D image means nothing.
    indices = np.arange(_MAX_ROW_OFFSETS + 1)
    grid = (indices[:, None] * spacing[1]) ** 2 + (
        indices[: None if max_dz else 1] * spacing[2]
    ) ** 2
    x_squared = (np.arange(_X_REACH + 2) * spacing[0]) ** 2
    limit = min(x_squared[-1], np.partition(grid, _MAX_ROW_OFFSETS, None)[_MAX_ROW_OFFSETS])
    x_squared[-1] = np.inf
    dy, dz = np.nonzero(grid[:, : max_dz + 1] < limit)
    order = np.argsort(grid[dy, dz], kind="stable")
    dy, dz = dy[order], dz[order]
    return _RowOffsets(
        dy, dz, np.append(grid[dy, dz], limit), int(dy.max()), int(dz.max()), x_squared
    )


def search_windows(
    queries: Ints,
    starts: Ints,
    stops: Ints,
    target: Mask,
    layers: Ints,
    spacing: Spacing,
    max_dz: int,
    distances: FloatsOut,
) -> Ints:
    """Write the distance in mm from each query to its layer of `target`, or `UNRESOLVED` if it is far.

    Layer `i` has the sorted keys `queries[starts[i]:stops[i]]`, and the row `layers[i]` of
    `measure_segments`. No query is more than `max_dz` slices from a voxel of its layer. Returns the
    number of unresolved queries in each layer. The queries of an empty layer are skipped.
    """
    # Rounding `max_dz` up lets images of similar depth share their offsets.
    offsets = _list_row_offsets(spacing, (1 << max_dz.bit_length()) - 1)
    (x0, _, _), (x1, _, _) = target.bounds
    row_size = (x1 - x0 + 2 * _X_REACH + 2) // 32 + 1
    # A query up to `max_dy` outside the box reads rows up to twice as far out.
    slice_size = row_size * (int(layers[:, 5].max()) + 4 * offsets.max_dy)
    words = np.zeros(1 << (slice_size * (2 * offsets.max_dz + 1)).bit_length(), np.int64)
    unresolved_counts = np.zeros(len(layers), np.int64)
    _search_layers(
        queries, starts, stops, target.edges, layers.ravel(), x0 - _X_REACH - 1, row_size,
        slice_size, offsets.dy * row_size, offsets.dz * slice_size, offsets.squared,
        offsets.max_dy, offsets.max_dz, offsets.x_squared, *_build_zero_counts(), words,
        distances, unresolved_counts,
    )  # fmt: skip
    return unresolved_counts


@helper
def _write_runs(
    edges: Ints, edge: int, stop: int, stop_key: int, layout: Index, is_set: bool, words: IntsOut
) -> int:
    """Set the bits of the runs of `edges[edge:stop]` below `stop_key`, or else zero their words.

    `layout` is the key offset of the buffer's first voxel, and the words per row and per slice.
    Returns the index of the next edge.
    """
    origin, row_size, slice_size = layout
    while edge < stop and edges[np.uint64(edge)] < stop_key:
        key = edges[np.uint64(edge)] - origin
        start = (key & INDEX_BITMASK) + 16  # in bits from the start of the row's first word
        end = start + edges[np.uint64(edge + 1)] - edges[np.uint64(edge)]
        row = (key >> 2 * BITS) * slice_size + (key >> BITS & INDEX_BITMASK) * row_size
        while start < end:
            # Each block of 32 voxels is the lower half of one word and the upper half of the previous.
            bits = ((1 << min(end - start, 32)) - 1) << (start & 31) & 0xFFFF_FFFF
            lower = np.uint64((row + (start >> 5)) & (len(words) - 1))
            upper = np.uint64((row + (start >> 5) - 1) & (len(words) - 1))
            words[lower] = words[lower] | bits if is_set else 0
            words[upper] = words[upper] | bits << 32 if is_set else 0
            start = (start | 31) + 1
        edge += 2
    return edge


@helper
def _search_rows(
    words: Ints, word: int, shift: int, y_offsets: Ints, z_offsets: Ints, squared_offsets: Floats,
    x_squared: Floats, leading_zeros: Bytes, trailing_zeros: Bytes,
) -> Any:  # fmt: skip
    """Return the least squared distance from the query at bit `shift + 15` of `words[word]`."""
    index_bitmask, min_squared = len(words) - 1, np.inf
    for k in range(len(y_offsets)):
        below, above, y_offset = word - z_offsets[k], word + z_offsets[k], y_offsets[k]
        bits = (
            words[np.uint64(below - y_offset & index_bitmask)]
            | words[np.uint64(below + y_offset & index_bitmask)]
            | words[np.uint64(above - y_offset & index_bitmask)]
            | words[np.uint64(above + y_offset & index_bitmask)]
        ) >> shift
        dx = min(
            leading_zeros[np.uint64(bits & 0xFFFF)], trailing_zeros[np.uint64(bits >> 15 & 0xFFFF)]
        )
        squared = x_squared[dx] + squared_offsets[k]
        min_squared = squared if squared < min_squared else min_squared
        if min_squared <= squared_offsets[k + 1]:
            break
    return min_squared


@kernel
def _search_layers(
    queries: Ints,
    starts: Ints,
    stops: Ints,
    edges: Ints,
    layers: Ints,
    x_origin: int,
    row_size: int,
    slice_size: int,
    y_offsets: Ints,
    z_offsets: Ints,
    squared_offsets: Floats,
    max_dy: int,
    max_dz: int,
    x_squared: Floats,
    leading_zeros: Bytes,
    trailing_zeros: Bytes,
    words: IntsOut,
    distances: FloatsOut,
    unresolved_counts: IntsOut,
) -> None:
    """Run `search_windows` on the flattened table `layers` of the target's `edges`.

    `words` is the zeroed buffer, whose length is a power of two of at least `2 * max_dz + 1` slices.
    A row has `row_size` words from the index `x_origin`, and a slice has `slice_size`. `y_offsets`
    and `z_offsets` are the `_RowOffsets` in words.
    """
    for layer in range(len(starts)):
        # The runs of `edges[first:loaded]` are in the buffer.
        first = loaded = layers[7 * layer + 1]
        stop, y0, ny = layers[7 * layer + 2], layers[7 * layer + 3], layers[7 * layer + 5]
        if first == stop:
            continue
        layout = x_origin + (y0 << BITS), row_size, slice_size
        window_z, unresolved_streak = -1, 0
        for i in range(starts[layer], stops[layer]):
            key = queries[np.uint64(i)]
            x, y = (key & INDEX_BITMASK) - x_origin, (key >> BITS & INDEX_BITMASK) - y0
            z = key >> 2 * BITS
            if z != window_z:
                window_z = z
                lower_key, upper_key = (z - max_dz) << 2 * BITS, (z + max_dz + 1) << 2 * BITS
                first = _write_runs(edges, first, loaded, lower_key, layout, False, words)
                while loaded < stop and edges[np.uint64(loaded)] < lower_key:
                    first = loaded = loaded + 2
                loaded = _write_runs(edges, loaded, stop, upper_key, layout, True, words)
            min_squared = np.inf
            if (
                unresolved_streak < _UNRESOLVED_SKIP_THRESHOLD
                and 0 <= x < 32 * row_size
                and -max_dy <= y < ny + max_dy
            ):
                min_squared = _search_rows(
                    words, z * slice_size + y * row_size + (x >> 5), (x & 31) + 1, y_offsets,
                    z_offsets, squared_offsets, x_squared, leading_zeros, trailing_zeros,
                )  # fmt: skip
            if min_squared <= squared_offsets[-1]:
                distances[np.uint64(i)], unresolved_streak = np.sqrt(min_squared), 0
            else:
                distances[np.uint64(i)] = UNRESOLVED
                unresolved_counts[layer] += 1
                unresolved_streak += 1
                if unresolved_streak == _UNRESOLVED_SKIP_THRESHOLD + _SKIPPED_QUERIES:
                    unresolved_streak = _UNRESOLVED_SKIP_THRESHOLD - 1
        _write_runs(edges, first, loaded, 1 << 62, layout, False, words)
