"""Exact point-to-mesh distances, using a bounding volume hierarchy over the mesh's cells.

Kernels take flat arrays: 3 values per point, 9 per triangle or basis, and 6 per box (the lower
corner, then the upper).
"""

from __future__ import annotations

import numpy as np

from segeval.kernels import Bytes, Floats, FloatsOut, Ints, IntsOut, helper, kernel
from segeval.masks.mask import BITS, INDEX_BITMASK
from segeval.surfaces.cells import FRAME_SIZE, CellShapes

_LEAF = -1
# A packet is `_GROUP_COUNT` groups of queries, and a group fills one 256-bit vector.
_GROUP_COUNT, _GROUP_SHIFT = 8, 2
_PACKET_SIZE, _ALL_GROUPS = _GROUP_COUNT << _GROUP_SHIFT, (1 << _GROUP_COUNT) - 1
# For each set of groups, as a bit mask: the range of queries from its first group to its last.
_GROUP_STOPS = np.array([groups.bit_length() << _GROUP_SHIFT for groups in range(_ALL_GROUPS + 1)])
_GROUP_STARTS = _GROUP_STOPS[[max((groups & -groups) - 1, 0) for groups in range(_ALL_GROUPS + 1)]]
# The offsets in a packet of its queries' coordinates and of their least squared distances so far.
_X, _Y, _Z, _SQUARED = range(0, 4 * _PACKET_SIZE, _PACKET_SIZE)


def measure_distances_to_mesh(
    query_cells: Ints,
    query_triangles: Ints,
    cells: Ints,
    codes: Bytes,
    shapes: CellShapes,
    basis: Floats,
) -> Floats:
    """Return the distance in mm from the centre of each query triangle to a mesh.

    Query i is triangle `query_triangles[i]` of `shapes`, in the cell with key `query_cells[i]`. The
    mesh is the distinct, non-empty cell keys `cells` with their `codes`. Row i of `basis` is the
    step vector of axis i in mm.
    """
    steps = np.asarray(basis, np.float64).ravel()
    morton_codes = compute_morton_codes(cells)
    order = np.argsort(morton_codes)
    cells, codes = cells[order], codes[order]
    node_count = 2 * len(cells) - 1
    firsts, stops, children = np.empty((3, node_count), np.int64)
    boxes = np.empty(6 * node_count)
    _build_tree(
        morton_codes[order],
        cells,
        codes,
        shapes.boxes.ravel(),
        steps,
        firsts,
        stops,
        children,
        boxes,
    )
    distances = np.empty(len(query_cells))
    _search_tree(
        np.argsort(compute_morton_codes(query_cells)), query_cells, query_triangles,
        shapes.centres.ravel(), cells, codes, shapes.starts, shapes.frames.ravel(), steps,
        firsts, children, boxes, np.empty(3 * BITS + 2, np.int64), np.empty(4 * _PACKET_SIZE),
        distances,
    )  # fmt: skip
    return distances


def compute_morton_codes(keys: Ints) -> Ints:
    """Return the Morton code of each key, so that codes with a common prefix lie in one octree cube."""
    codes = np.empty(len(keys), np.int64)
    _interleave_keys(keys, codes)
    return codes


@kernel
def _interleave_keys(keys: Ints, codes: IntsOut) -> None:
    """Fill `codes` so that bit `3 * b + axis` is bit `b` of the key's index on `axis`."""
    for i in range(len(keys)):
        code = 0
        for axis in range(3):
            bits = keys[i] >> axis * BITS & INDEX_BITMASK
            bits = (bits | bits << 32) & 0x001F_0000_0000_FFFF
            bits = (bits | bits << 16) & 0x001F_0000_FF00_00FF
            bits = (bits | bits << 8) & 0x100F_00F0_0F00_F00F
            bits = (bits | bits << 4) & 0x10C3_0C30_C30C_30C3
            code |= ((bits | bits << 2) & 0x1249_2492_4924_9249) << axis
        codes[i] = code


@kernel
def _build_tree(
    morton_codes: Ints,
    cells: Ints,
    codes: Bytes,
    code_boxes: Floats,
    basis: Floats,
    firsts: IntsOut,
    stops: IntsOut,
    children: IntsOut,
    boxes: FloatsOut,
) -> None:
    """Build a binary tree of bounding boxes over `cells`, sorted by their distinct `morton_codes`.

    Node n covers `cells[firsts[n]:stops[n]]`, and splits them at the highest bit in which their
    Morton codes differ. Its children are the nodes `children[n]` and `children[n] + 1`; a leaf has
    `_LEAF` there, and one cell. Node 0 is the root. The outputs need exactly `2 * len(cells) - 1`
    nodes, with 6 values each in `boxes`. `code_boxes` is `CellShapes.boxes`.
    """
    firsts[0], stops[0], node_count = 0, len(cells), 1
    for node in range(len(children)):
        low, high = firsts[node], stops[node] - 1
        children[node] = _LEAF
        if low < high:
            # Bisect for the first code that has the highest differing bit set.
            while high - low > 1:
                middle = (low + high) // 2
                if (
                    morton_codes[middle] ^ morton_codes[firsts[node]]
                    < morton_codes[middle] ^ morton_codes[stops[node] - 1]
                ):
                    low = middle
                else:
                    high = middle
            children[node] = node_count
            firsts[node_count], stops[node_count] = firsts[node], high
            firsts[node_count + 1], stops[node_count + 1] = high, stops[node]
            node_count += 2
    # Children have higher indices than their parent, so reverse order is bottom-up.
    for node in range(len(children) - 1, -1, -1):
        child, cell = children[node], firsts[node]
        position = _key_to_point(cells[cell], basis)
        for k in range(6):
            if child == _LEAF:
                boxes[6 * node + k] = position[k % 3] + code_boxes[6 * int(codes[cell]) + k]
            else:
                a, b = boxes[6 * child + k], boxes[6 * child + 6 + k]
                boxes[6 * node + k] = min(a, b) if k < 3 else max(a, b)


Point = tuple[float, float, float]


@helper
def _key_to_point(key: int, basis: Floats) -> Point:
    """Return the position in mm of the voxel `key`."""
    x, y, z = key & INDEX_BITMASK, (key >> BITS) & INDEX_BITMASK, key >> 2 * BITS
    return (
        x * basis[0] + y * basis[3] + z * basis[6],
        x * basis[1] + y * basis[4] + z * basis[7],
        x * basis[2] + y * basis[5] + z * basis[8],
    )


@helper
def _get_point(values: Floats, index: int) -> Point:
    """Return point `index` of `values`, a flat array with three coordinates per point."""
    return (
        values[np.uint64(3 * index)],
        values[np.uint64(3 * index + 1)],
        values[np.uint64(3 * index + 2)],
    )


@helper
def _subtract_points(a: Point, b: Point) -> Point:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@helper
def _dot_product(a: Point, b: Point) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@helper
def _select_min(a: float, b: float) -> float:
    """Return the lesser value. Unlike `min`, which handles NaN, this is one vector instruction."""
    return a if a < b else b


@helper
def _measure_excess(value: float, lower: float, upper: float) -> float:
    """Return the signed distance of `value` from the interval from `lower` to `upper`."""
    return value - _select_min(value if value > lower else lower, upper)


@helper
def _measure_to_box(p: Point, lower: Point, upper: Point) -> float:
    """Return the squared distance from `p` to the box with the corners `lower` and `upper`."""
    gap = (
        _measure_excess(p[0], lower[0], upper[0]),
        _measure_excess(p[1], lower[1], upper[1]),
        _measure_excess(p[2], lower[2], upper[2]),
    )
    return _dot_product(gap, gap)


@helper
def _measure_to_node(p: Point, boxes: Floats, node: int) -> float:
    """Return the squared distance from `p` to the bounding box of `node`."""
    return _measure_to_box(p, _get_point(boxes, 2 * node), _get_point(boxes, 2 * node + 1))


@helper
def _get_query(packet: Floats, i: int) -> Point:
    return packet[np.uint64(_X + i)], packet[np.uint64(_Y + i)], packet[np.uint64(_Z + i)]


@helper
def _get_query_range(groups: int) -> tuple[int, int]:
    """Return the start and stop of the queries that span the bit mask `groups`."""
    return _GROUP_STARTS[np.uint64(groups)], _GROUP_STOPS[np.uint64(groups)]


@helper
def _filter_groups(packet: Floats, groups: int, boxes: Floats, node: int) -> int:
    """Return the groups with a query that is nearer to the box of `node` than to any triangle so far."""
    lower, upper, kept = _get_point(boxes, 2 * node), _get_point(boxes, 2 * node + 1), 0
    start, stop = _get_query_range(groups)
    for i in range(start, stop):
        squared = _measure_to_box(_get_query(packet, i), lower, upper)
        kept |= int(squared < packet[np.uint64(_SQUARED + i)]) << (i >> _GROUP_SHIFT)
    return kept


@helper
def _update_packet(packet: FloatsOut, groups: int, cell: Point, frame: Floats) -> None:
    """Lower the squared distances of `groups` to that of the triangle `frame` in the cell at `cell`.

    That is the distance to the triangle's plane if the query projects inside it, and otherwise to
    its nearest edge. A 2-D segment has no inside.
    """
    a = cell[0] + frame[0], cell[1] + frame[1], cell[2] + frame[2]
    u_axis, v_axis, normal = _get_point(frame, 1), _get_point(frame, 2), _get_point(frame, 3)
    ab_length, bc_u, bc_v, bc_length = frame[12], frame[13], frame[14], frame[15]
    ca_u, ca_v, ca_length = frame[16], frame[17], frame[18]
    start, stop = _get_query_range(groups)
    for i in range(start, stop):
        p = _subtract_points(_get_query(packet, i), a)
        u, v, height = _dot_product(p, u_axis), _dot_product(p, v_axis), _dot_product(p, normal)
        # For each edge: the distance along it past its ends, and across it towards the inside.
        ab_along = _measure_excess(u, 0.0, ab_length)
        bc_along = _measure_excess((u - ab_length) * bc_u + v * bc_v, 0.0, bc_length)
        ca_along = _measure_excess(u * ca_u + v * ca_v, -ca_length, 0.0)
        bc_across, ca_across = v * bc_u - (u - ab_length) * bc_v, v * ca_u - u * ca_v
        in_plane = _select_min(
            _select_min(ab_along * ab_along + v * v, bc_along * bc_along + bc_across * bc_across),
            ca_along * ca_along + ca_across * ca_across,
        )
        is_inside = _select_min(v, _select_min(bc_across, ca_across)) > 0
        squared = height * height + (0.0 if is_inside else in_plane)
        packet[np.uint64(_SQUARED + i)] = _select_min(squared, packet[np.uint64(_SQUARED + i)])


@kernel
def _search_tree(
    order: Ints,
    query_cells: Ints,
    query_triangles: Ints,
    centres: Floats,
    cells: Ints,
    codes: Bytes,
    starts: Ints,
    frames: Floats,
    basis: Floats,
    firsts: Ints,
    children: Ints,
    boxes: Floats,
    stack: IntsOut,
    packet: FloatsOut,
    distances: FloatsOut,
) -> None:
    """Write the distance in mm from each query triangle's centre to the mesh, by branch and bound.

    Queries that are consecutive in `order` traverse the tree together as a *packet*, so that the
    tests of boxes and triangles vectorise. A stack entry is a node and the bit mask of the groups
    that its parent's box could improve. The child nearer to their middle query is visited first.

    `centres`, `starts` and `frames` are those of `CellShapes`; `firsts`, `children` and `boxes`
    come from `_build_tree`. Each level consumes a bit of the Morton code, so `stack` needs
    `3 * BITS + 2` entries. `packet` needs `4 * _PACKET_SIZE`, and `distances` one per query.
    """
    for first in range(0, len(order), _PACKET_SIZE):
        size = min(_PACKET_SIZE, len(order) - first)
        for i in range(_PACKET_SIZE):
            query = order[first + min(i, size - 1)]  # the last query pads the last packet
            cell = _key_to_point(query_cells[query], basis)
            centre = _get_point(centres, query_triangles[query])
            packet[_X + i], packet[_Y + i] = cell[0] + centre[0], cell[1] + centre[1]
            packet[_Z + i], packet[_SQUARED + i] = cell[2] + centre[2], np.inf
        stack[0], depth = _ALL_GROUPS, 1
        while depth:
            depth -= 1
            node = stack[np.uint64(depth)] >> _GROUP_COUNT
            groups = _filter_groups(packet, stack[np.uint64(depth)] & _ALL_GROUPS, boxes, node)
            if not groups:
                continue
            left = children[np.uint64(node)]
            if left == _LEAF:
                index = firsts[node]
                cell = _key_to_point(cells[index], basis)
                for triangle in range(starts[codes[index]], starts[int(codes[index]) + 1]):
                    _update_packet(packet, groups, cell, frames[FRAME_SIZE * triangle :])
                continue
            start, stop = _get_query_range(groups)
            middle = _get_query(packet, (start + stop) >> 1)
            left_bound = _measure_to_node(middle, boxes, left)
            is_right_nearer = _measure_to_node(middle, boxes, left + 1) < left_bound
            stack[np.uint64(depth)] = (left + 1 - is_right_nearer) << _GROUP_COUNT | groups
            stack[np.uint64(depth + 1)] = (left + is_right_nearer) << _GROUP_COUNT | groups
            depth += 2
        for i in range(size):
            distances[order[first + i]] = np.sqrt(packet[_SQUARED + i])
