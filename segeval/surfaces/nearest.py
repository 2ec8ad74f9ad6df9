"""The exact distance from each of many voxels (*queries*) to the nearest voxel of a *target* mask.

Near queries, which are most, are resolved by `window_search.py`. For the others, the *row search*
visits the target's rows in order of distance from a query; it suits few queries, but is quadratic in
the distance. The *sweep* is a separable distance transform (Felzenszwalb and Huttenlocher's lower
envelope of parabolas) that is evaluated only at the remaining queries.

Keys, rows, runs and edges are defined in `masks/mask.py`. `sx`, `sy` and `sz` are the spacings in
mm. `y0`, `z0`, `ny` and `nz` are the start and size of the target's bounding box, in which row `(y,
z)` has the index `(z - z0) * ny + (y - y0)`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from segeval.kernels import Floats, FloatsOut, Ints, IntsOut, helper, kernel
from segeval.masks.geometry import Spacing
from segeval.masks.mask import BITS, INDEX_BITMASK, Mask, pack_key, unpack_keys
from segeval.masks.stack import compute_layer_depth
from segeval.surfaces.window_search import UNRESOLVED, search_windows

_MIN_SEARCH_ROWS, _MAX_SEARCH_ROWS = 512, 4096


def compute_nearest_distances(queries: Ints, target: Mask, spacing: Spacing) -> Floats:
    """Return the distance in mm from each of the sorted voxel keys `queries` to a non-empty `target`."""
    if not len(queries):
        return np.empty(0)
    depth = compute_layer_depth(int(max(queries[-1], target.edges[-1])))
    return compute_layer_distances(
        queries, np.array([0, len(queries)]), target, _measure_target(target), spacing, depth
    )


def _measure_target(target: Mask) -> Ints:
    """Return `target` as a table of one layer, with the columns of `measure_segments`."""
    (_, y0, z0), (_, y1, z1) = target.bounds
    return np.array([[target.count, 0, len(target.edges), y0, z0, y1 - y0, z1 - z0]])


def compute_layer_distances(
    queries: Ints, query_offsets: Ints, target: Mask, layers: Ints, spacing: Spacing, depth: int
) -> Floats:
    """Return the distance in mm from each query to the nearest voxel in its layer of a stack.

    Args:
        queries: Sorted voxel keys. Layer `i` has `queries[query_offsets[i]:query_offsets[i + 1]]`.
        query_offsets: One offset per layer, and then `len(queries)`.
        target: The stacked target masks. The distances to an empty layer are arbitrary.
        layers: The table of `MaskStack.measure_layers` for `target`.
        spacing: The voxel size in mm, which all layers share.
        depth: The `MaskStack.depth` of `queries` and `target`.
    """
    starts, stops = query_offsets[:-1], query_offsets[1:]
    distances = np.empty(len(queries))
    is_flat = depth == compute_layer_depth(0)
    unresolved_counts = search_windows(
        queries, starts, stops, target, layers, spacing, 0 if is_flat else depth, distances
    )
    for index in unresolved_counts.nonzero()[0].tolist():
        start, stop = starts[index], stops[index]
        unresolved = start + np.flatnonzero(distances[start:stop] == UNRESOLVED)
        layer = Mask(target.edges[layers[index, 1] : layers[index, 2]])
        distances[unresolved] = _measure_far_queries(
            queries[unresolved], layer, layers[index, 3:].tolist(), spacing, is_flat=is_flat
        )
    return distances


def _measure_far_queries(
    queries: Ints, target: Mask, box: list[int], spacing: Spacing, *, is_flat: bool
) -> Floats:
    """Return the distances in mm to `target` of `queries` that the window search left unresolved.

    `box` is the target's `[y0, z0, ny, nz]`. With `is_flat`, all voxels are in one slice.
    """
    y0, z0, ny, nz = box
    row_starts = np.empty(ny * nz + 1, np.int64)
    occupied_row_count = _index_rows(target.edges, y0, z0, ny, nz, row_starts)
    # A sweep visits each occupied row once per x plane. Give the row search the same budget,
    # so that trying it first at most doubles the time.
    x = queries & INDEX_BITMASK
    plane_count = min(len(queries), int(x.max() - x.min()) + 1)
    row_budget = plane_count * occupied_row_count // len(queries)
    if row_budget <= _MIN_SEARCH_ROWS:
        return _measure_by_sweep(queries, target, row_starts, box, spacing)
    dy, dz, squared_offsets = _list_rows_by_distance(spacing[1], spacing[2], is_flat)
    distances = np.empty(len(queries))
    if _search_rows(
        queries, target.edges, row_starts, y0, z0, ny, nz, dy, dz, squared_offsets[:row_budget],
        spacing[0], distances,
    ):  # fmt: skip
        unresolved = np.flatnonzero(distances == UNRESOLVED)
        distances[unresolved] = _measure_by_sweep(
            queries[unresolved], target, row_starts, box, spacing
        )
    return distances


def _swap_key_axes(queries: Ints) -> tuple[Ints, Ints]:
    """Swap x and z in `queries`. Return the sorted keys and the index of each in `queries`."""
    x, y, z = unpack_keys(queries)
    keys = pack_key(z, y, x)
    order = np.argsort(keys)
    return keys[order], order


@lru_cache(maxsize=16)
def _list_rows_by_distance(sy: float, sz: float, one_slice: bool) -> tuple[Ints, Ints, Floats]:
    """Return `dy`, `dz` and the squared distance in mm² of the nearest row offsets, ascending.

    Every offset within a radius is included, so an omitted row is further than all listed ones.
    With `one_slice`, `dz` is 0.
    """
    # The radius that contains about _MAX_SEARCH_ROWS rows: in an ellipse or, if that is thin, a line.
    radius = min(np.sqrt(_MAX_SEARCH_ROWS * sy * sz / np.pi), _MAX_SEARCH_ROWS / 2 * min(sy, sz))
    max_dy, max_dz = int(radius / sy), 0 if one_slice else int(radius / sz)
    dy, dz = np.mgrid[-max_dy : max_dy + 1, -max_dz : max_dz + 1].reshape(2, -1)
    squared = (dy * sy) ** 2 + (dz * sz) ** 2
    order = np.argsort(squared, kind="stable")[: np.count_nonzero(squared <= radius**2)]
    return dy[order], dz[order], squared[order]


def _measure_by_sweep(
    queries: Ints, target: Mask, row_starts: Ints, box: list[int], spacing: Spacing
) -> Floats:
    """Return the distance in mm from each key in `queries` to `target`, by lower envelopes.

    `box` is `(y0, z0, ny, nz)`, and `row_starts` comes from `_index_rows`.
    """
    keys, order = _swap_key_axes(queries)
    rows = np.flatnonzero(np.diff(row_starts))
    slice_starts = np.searchsorted(rows, np.arange(box[3] + 1) * box[2])
    sorted_distances = np.empty(len(queries))
    _sweep_envelopes(
        keys, target.edges & INDEX_BITMASK, row_starts[rows], row_starts[rows + 1],
        rows % box[2] + box[0], slice_starts, box[1], *spacing,
        np.empty(3 * (len(rows) + box[3])), np.full(2 * box[3], -1, np.int64), sorted_distances,
    )  # fmt: skip
    distances = np.empty(len(queries))
    distances[order] = sorted_distances
    return distances


@kernel
def _index_rows(edges: Ints, y0: int, z0: int, ny: int, nz: int, row_starts: IntsOut) -> int:
    """Fill `row_starts` so that row r owns `edges[row_starts[r]:row_starts[r + 1]]`.

    The box must contain all of the sorted `edges`, and `row_starts` needs `ny * nz + 1` entries.
    Returns the number of non-empty rows.
    """
    for row in range(len(row_starts)):
        row_starts[row] = 0
    for run in range(len(edges) // 2):
        key = edges[2 * run]
        row = ((key >> 2 * BITS) - z0) * ny + ((key >> BITS) & INDEX_BITMASK) - y0
        row_starts[np.uint64(row + 1)] = 2 * run + 2
    # An empty row ends where the previous one does.
    occupied_count = last = 0
    for row in range(ny * nz + 1):
        occupied_count += row_starts[row] > 0
        last = max(last, row_starts[row])
        row_starts[row] = last
    return occupied_count


@helper
def _bisect_row(edges: Ints, edge: Any, stop: Any, x: int) -> Any:
    """Return the edge index of a run at most 8 runs before `x`, to start `_find_nearest_run` from.

    `edges[edge:stop]` is one non-empty row, and `x` is a key in that row.
    """
    while stop - edge > np.uint64(16):
        middle = (edge + stop) // np.uint64(4) * np.uint64(2)
        edge, stop = (edge, middle) if edges[middle] > x else (middle, stop)
    return edge


@helper
def _find_nearest_run(edges: Ints, edge: Any, stop: Any, x: int) -> Any:
    """Return the edge index of the run nearest to `x` in the non-empty row `edges[edge:stop]`.

    The search only moves forward, so `edge` must not be past the nearest run. It stops at the first
    run whose successor is further from `x`.
    """
    one, two = np.uint64(1), np.uint64(2)
    while edge + two < stop and edges[edge + two] - x <= x + 1 - edges[edge + one]:
        edge += two
    return edge


@kernel
def _search_rows(
    queries: Ints,
    edges: Ints,
    row_starts: Ints,
    y0: int,
    z0: int,
    ny: int,
    nz: int,
    dy: Ints,
    dz: Ints,
    squared_offsets: Floats,
    sx: float,
    distances: FloatsOut,
) -> int:
    """Write each sorted query's distance in mm, or `UNRESOLVED`, and return the unresolved count.

    `squared_offsets` holds the ascending squared distances of the row offsets `dy`, `dz`. It is a
    lower bound for that row and all later ones, so a query is resolved once its best squared
    distance is at most the current entry. One that still exceeds the last entry is unresolved.

    The queries of one row, `queries[low:high]`, are processed together, since they visit the same
    target rows. `distances` has one entry per query, and holds squares until that row is finished.
    """
    one = np.uint64(1)
    unresolved_count = high = 0
    while high < len(queries):
        low, query_row = high, queries[high] >> BITS
        y, z = (query_row & INDEX_BITMASK) - y0, (query_row >> BITS) - z0
        while high < len(queries) and queries[high] >> BITS == query_row:
            distances[high] = np.inf
            high += 1
        left, right = np.uint64(low), np.uint64(high)  # queries outside this range are resolved
        for k in range(len(squared_offsets)):
            squared_offset = squared_offsets[k]
            while left < right and distances[left] <= squared_offset:
                left += one
            while left < right and distances[right - one] <= squared_offset:
                right -= one
            if left == right:
                break
            row_y, row_z = y + dy[k], z + dz[k]
            if np.uint64(row_y) < np.uint64(ny) and np.uint64(row_z) < np.uint64(nz):
                row = np.uint64(row_z * ny + row_y)
                edge, stop = np.uint64(row_starts[row]), np.uint64(row_starts[row + one])
                if edge < stop:
                    # The key offset that moves the queries into the target's row.
                    shift = (edges[edge] & ~INDEX_BITMASK) - (query_row << BITS)
                    edge = _bisect_row(edges, edge, stop, queries[left] + shift)
                    for i in range(left, right):
                        x = queries[i] + shift
                        edge = _find_nearest_run(edges, edge, stop, x)
                        x_distance = max(edges[edge] - x, x + 1 - edges[edge + one], 0) * sx
                        distances[i] = min(distances[i], x_distance * x_distance + squared_offset)
        for i in range(low, high):
            is_resolved = distances[i] <= squared_offsets[-1]
            distances[i] = np.sqrt(distances[i]) if is_resolved else UNRESOLVED
            unresolved_count += not is_resolved
    return unresolved_count


@helper
def _build_envelope(
    x: int,
    first_row: int,
    stop_row: int,
    edges: Ints,
    cursors: IntsOut,
    row_stops: Ints,
    row_y: Ints,
    sx: float,
    sy: float,
    parabolas: FloatsOut,
    base: int,
) -> None:
    """Build the lower envelope along y of the squared distances from plane `x` to one slice's rows.

    The slice has the non-empty rows `first_row` to `stop_row` (exclusive), in ascending y. Each
    gives the parabola `height + ((y - row_y) * sy)²`, where `height` is the squared distance along
    x to its nearest run. The envelope is a stack in `parabolas`, from index `base`, of triples
    `(row_y, height, the y past which the next parabola is lower)`. The last triple's limit is
    infinite, and an empty slice gets one parabola of infinite height.
    """
    top = base - 3
    scale = 1 / (sy * sy)
    for row in range(first_row, stop_row):
        r = np.uint64(row)
        # `x` never decreases between calls, so each row's nearest run only moves forward.
        edge = cursors[r] = _find_nearest_run(
            edges, np.uint64(cursors[r]), np.uint64(row_stops[r]), x
        )
        x_distance = max(edges[edge] - x, x + 1 - edges[edge + np.uint64(1)], 0) * sx
        y, height = float(row_y[r]), x_distance * x_distance
        # Pop each parabola that the new one undercuts over its whole interval.
        while top >= base:
            other_y, other_height = parabolas[np.uint64(top)], parabolas[np.uint64(top + 1)]
            crossing = 0.5 * ((height - other_height) * scale / (y - other_y) + y + other_y)
            if top == base or crossing > parabolas[np.uint64(top - 1)]:
                parabolas[np.uint64(top + 2)] = crossing
                break
            top -= 3
        top += 3
        parabolas[np.uint64(top)], parabolas[np.uint64(top + 1)] = y, height
    if top < base:
        top = base
        parabolas[top], parabolas[top + 1] = 0.0, np.inf
    parabolas[top + 2] = np.inf


@kernel
def _sweep_envelopes(
    queries: Ints,
    edges: Ints,
    cursors: IntsOut,
    row_stops: Ints,
    row_y: Ints,
    slice_starts: Ints,
    z0: int,
    sx: float,
    sy: float,
    sz: float,
    parabolas: FloatsOut,
    slice_state: IntsOut,
    distances: FloatsOut,
) -> None:
    """Write each query's nearest distance in mm, from the lower envelope of each slice.

    Slices are visited outwards along z, until that distance alone reaches the best so far, first on
    the side of the previous query's nearest slice. Queries ascend in x and then y, so a slice's
    envelope is rebuilt only when x changes, and all cursors only move forward.

    Args:
        queries: Sorted keys with x and z swapped. `distances` has one entry for each.
        edges: The target's edges, reduced to their x indices.
        cursors: For each non-empty row, the index of its current run in `edges`; initially the
            first.
        row_stops: For each non-empty row, the index in `edges` just past its last run.
        row_y: The y index of each non-empty row.
        slice_starts: For each slice from `z0`, the index of its first non-empty row; then the row
            count.
        parabolas: Scratch space of 3 values per non-empty row plus 3 per slice.
        slice_state: For each slice, the x of its current envelope (initially -1) and a cursor into
            `parabolas`.
    """
    nz, first_step = len(slice_starts) - 1, 1
    for i in range(len(queries)):
        key = queries[i]
        x, y, z = key >> 2 * BITS, float((key >> BITS) & INDEX_BITMASK), (key & INDEX_BITMASK) - z0
        k = first = nearest_slice = min(max(z, 0), nz - 1)
        step, min_squared = first_step, np.inf
        while True:
            z_distance = (k - z) * sz
            if np.uint64(k) >= np.uint64(nz) or z_distance * z_distance >= min_squared:
                if step != first_step:
                    break
                k, step = first - step, -step
                continue
            state = np.uint64(2 * k)
            if slice_state[state] != x:
                base = 3 * (slice_starts[k] + k)
                _build_envelope(
                    x, slice_starts[k], slice_starts[k + 1], edges, cursors, row_stops, row_y,
                    sx, sy, parabolas, base,
                )  # fmt: skip
                slice_state[state], slice_state[state + np.uint64(1)] = x, base
            cursor = slice_state[state + np.uint64(1)]
            while parabolas[np.uint64(cursor + 2)] < y:
                cursor += 3
            slice_state[state + np.uint64(1)] = cursor
            y_distance = (y - parabolas[np.uint64(cursor)]) * sy
            squared = parabolas[np.uint64(cursor + 1)] + (
                y_distance * y_distance + z_distance * z_distance
            )
            if squared < min_squared:
                min_squared, nearest_slice = squared, k
            k += step
        first_step = 1 if nearest_slice >= first else -1
        distances[i] = np.sqrt(min_squared)
