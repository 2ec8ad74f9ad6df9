"""Boundary cells, the 2×2×2 voxel blocks (2×2 in 2-D) that a surface crosses, with their triangles and areas.

The cell at index i lies between voxels i − 1 and i. Bit b of its code is set when the block's voxel
b is foreground, where bit k of b says that the voxel is the upper one along the k-th axis.

A marching-cubes mesh is the union of its cells' triangles, so no dense volume is needed. In 2-D a
contour's segment is kept as a triangle whose last two corners coincide.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from math import hypot, prod

import numpy as np

from segeval.kernels import Bools, Bytes, Floats, Ints
from segeval.masks.geometry import Basis, Spacing
from segeval.masks.mask import Mask, get_key_stride

FRAME_SIZE = 19


def find_cells(mask: Mask, unknown: Mask, axes: Sequence[int]) -> tuple[Mask, Bytes]:
    """Return the cells along `axes` that contain both foreground and background, and their codes.

    The codes are in key order. A voxel in `unknown` takes the value of a known neighbour in the
    cell, so no surface is created along it.
    """
    any_foreground = all_foreground = mask
    for axis in axes:
        any_foreground |= Mask(any_foreground.edges + get_key_stride(axis))
        all_foreground = all_foreground.intersect(all_foreground, shift=get_key_stride(axis))
    cells = any_foreground - all_foreground
    keys = cells.to_keys()
    codes = _compute_cell_codes(mask, keys, axes)
    if not unknown:
        return cells, codes
    unknown_bits = _compute_cell_codes(unknown, keys, axes)
    for k in range(len(axes)):
        codes |= _flip_codes(codes, k) & unknown_bits
        unknown_bits &= _flip_codes(unknown_bits, k)
    mixed = (codes != 0) & (codes != (1 << (1 << len(axes))) - 1)
    return Mask.from_keys(keys[mixed]), codes[mixed]


def _flip_codes(codes: Bytes, k: int) -> Bytes:
    """Return the codes of the same blocks, flipped along the `k`-th axis."""
    lower_bits, shift = (0x55, 0x33, 0x0F)[k], 1 << k
    return ((codes & lower_bits) << shift | (codes >> shift) & lower_bits).astype(np.uint8)


def _compute_cell_codes(mask: Mask, keys: Ints, axes: Sequence[int]) -> Bytes:
    """Return the code in `mask` of the cell at each of the sorted `keys`."""
    codes = np.zeros(len(keys), np.uint8)
    for voxel in range(1 << len(axes)):
        shift = sum(((voxel >> k & 1) - 1) * get_key_stride(axis) for k, axis in enumerate(axes))
        mask.flag_keys(keys, codes, 1 << voxel, shift)
    return codes


def _decode_cell(code: int, ndim: int) -> Bools:
    """Return the boolean block of shape `(2,) * ndim` that `code` encodes."""
    return (code >> np.arange(1 << ndim) & 1 == 1).reshape((2,) * ndim, order="F")


@dataclass(frozen=True)
class CellShapes:
    """The triangles of each cell code, in mm from the centre of the cell's lowest voxel.

    The triangles of code c have the indices `starts[c]` to `starts[c + 1]` (exclusive).
    """

    starts: Ints
    frames: Floats  # by triangle: a row of `_compute_triangle_frames`
    centres: Floats  # triangle × axis
    areas: Floats  # by triangle; lengths in 2-D
    boxes: Floats  # code × (lower, upper) × axis


@lru_cache(maxsize=16)
def build_cell_shapes(
    axes: tuple[int, ...], spacing: Spacing, basis: Basis | None = None
) -> CellShapes:
    """Return the marching-cubes triangles of all codes, scaled by `spacing` or a sheared `basis`."""
    shapes = _build_unit_shapes(len(axes))
    starts = np.cumsum([0, *map(len, shapes)])
    corners = np.zeros((starts[-1], 3, 3))
    corners[:, :, axes] = np.concatenate(shapes)
    corners = corners * spacing if basis is None else corners @ np.array(basis)
    a, b, c = corners.transpose(1, 0, 2)
    if len(axes) == 2:
        centres, areas = (a + b) / 2, np.linalg.norm(b - a, axis=1)
    else:
        centres, areas = (a + b + c) / 3, np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
    boxes = np.zeros((len(shapes), 2, 3))
    boxes[1:-1, 0] = np.minimum.reduceat(corners.min(axis=1), starts[1:-2])
    boxes[1:-1, 1] = np.maximum.reduceat(corners.max(axis=1), starts[1:-2])
    return CellShapes(starts, _compute_triangle_frames(corners), centres, areas, boxes)


def _compute_triangle_frames(corners: Floats) -> Floats:
    """Return a row of `FRAME_SIZE` values for each triangle `(a, b, c)` of `corners`.

    A row has a and three orthonormal axes: u along ab, v towards c, and the normal. Then come the
    length of ab, and for each of bc and ca its unit direction in `(u, v)` and its length.
    """
    a, b, c = corners.transpose(1, 0, 2)
    ab_lengths = np.linalg.norm(b - a, axis=1)
    u = (b - a) / ab_lengths[:, None]
    is_segment = (b == c).all(axis=1)
    # Any plane that contains a segment will do.
    normal = np.cross(u, np.where(is_segment[:, None], np.eye(3)[abs(u).argmin(axis=1)], c - a))
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    v = np.cross(normal, u)
    # With exact coordinates, no point is on the inner side of both ab and ca of a segment.
    c_u = np.where(is_segment, ab_lengths, ((c - a) * u).sum(axis=1))
    c_v = np.where(is_segment, 0, ((c - a) * v).sum(axis=1))
    columns = [a, u, v, normal, ab_lengths]
    for edge_u, edge_v in ((c_u - ab_lengths, c_v), (-c_u, -c_v)):
        lengths = np.hypot(edge_u, edge_v)
        divisors = np.where(lengths, lengths, 1)
        columns += [np.where(lengths, edge_u / divisors, 1), edge_v / divisors, lengths]
    return np.column_stack(columns)


@cache
def _build_unit_shapes(ndim: int) -> list[Floats]:
    """Return the triangles of each cell code at unit spacing, each of shape (count, 3, `ndim`)."""
    from skimage import measure

    def triangulate_cell(code: int) -> Floats:
        block = _decode_cell(code, ndim)
        if block.all() or not block.any():
            return np.empty((0, 3, ndim))
        if ndim == 2:
            return np.array([line[[0, 1, 1]] for line in measure.find_contours(block, 0.5)])
        vertices, faces, *_ = measure.marching_cubes(block, 0.5, method="lorensen")
        return vertices[faces].astype(np.float64)

    return [triangulate_cell(code) for code in range(1 << (1 << ndim))]


@lru_cache(maxsize=64)
def compute_surfel_areas(spacing: tuple[float, ...]) -> Floats:
    """Return each cell code's area or, if `spacing` has two values, its contour length."""
    if len(spacing) == 2:
        half = hypot(*spacing) / 2
        lengths = np.full(16, half)  # one pixel differs from the other three
        lengths[[0b0000, 0b1111]] = 0
        lengths[[0b0011, 0b1100]], lengths[[0b0101, 0b1010]] = spacing
        lengths[[0b0110, 0b1001]] = 2 * half
        return lengths
    x, y, z = spacing
    faces = (y * z, x * z, x * y)
    edges = (hypot(faces[1], faces[2]), hypot(faces[0], faces[2]), hypot(faces[0], faces[1]))
    return (_build_area_coefficients() * [*faces, *edges, hypot(*faces)]).sum(axis=1)


@lru_cache(maxsize=64)
def compute_corner_areas(
    spacing: tuple[float, ...], scales: tuple[float, ...] = (1, 1, 1)
) -> Floats:
    """Return each cell code's area, dividing each exposed voxel face equally among its corners.

    `scales[axis]` multiplies the area of the faces across that axis.
    """
    ndim = len(spacing)
    codes, areas = np.arange(1 << (1 << ndim)), np.zeros(1 << (1 << ndim))
    for axis, voxel in product(range(ndim), range(1 << ndim)):
        is_exposed = (codes >> voxel) & ~(codes >> (voxel ^ 1 << axis)) & 1
        areas += is_exposed * scales[axis] * prod(spacing) / spacing[axis] / (1 << (ndim - 1))
    return areas


@cache
def _build_area_coefficients() -> Floats:
    """Return the (256, 7) coefficients that give each cell code's area as a linear combination.

    The columns multiply the 3 voxel face areas, the 3 areas of the sections through opposite voxel
    edges, and the Euclidean norm of the face areas. Each face-connected group of the code's
    minority voxels contributes independently.
    """
    table = np.zeros((256, 7))
    for code, row in enumerate(table):
        minority = code if code.bit_count() <= 4 else ~code
        for group in _group_face_connected({voxel for voxel in range(8) if minority >> voxel & 1}):
            _add_group_coefficients(group, faces=row[:3], edges=row[3:6], diagonal=row[6:])
    return table


def _find_face_neighbours(voxel: int, candidates: set[int]) -> set[int]:
    """Return the `candidates` that share a face with `voxel`, all numbered 0 to 7 within a cell."""
    return {voxel ^ 1, voxel ^ 2, voxel ^ 4} & candidates


def _group_face_connected(voxels: set[int]) -> list[set[int]]:
    """Split a cell's `voxels` into face-connected components."""
    groups: list[set[int]] = []
    for voxel in sorted(voxels):
        adjacent_groups = [group for group in groups if _find_face_neighbours(voxel, group)]
        groups = [group for group in groups if group not in adjacent_groups] + [
            {voxel}.union(*adjacent_groups)
        ]
    return groups


def _add_group_coefficients(
    group: set[int], faces: Floats, edges: Floats, diagonal: Floats
) -> None:
    """Add the area coefficients of a face-connected `group` of 1 to 4 voxels to the three arrays."""
    spans = np.array([len({voxel >> axis & 1 for voxel in group}) == 2 for axis in range(3)])
    middle = [voxel for voxel in group if len(_find_face_neighbours(voxel, group)) == 2]
    if len(group) == 1:
        diagonal += 1 / 8
    elif len(group) == 2:
        edges[spans] += 1 / 2
    elif len(group) == 3:
        faces[~spans] += 1 / 2
        diagonal += 3 / 8
    elif not spans.all():  # a whole face
        faces[~spans] += 1
    elif not middle:  # a voxel with its three neighbours
        diagonal += 3 / 4
    else:  # a path of four voxels along all three axes
        diagonal += 1 / 2
        edges[[middle[0] ^ middle[1] != 1 << axis for axis in range(3)]] += 1 / 4
