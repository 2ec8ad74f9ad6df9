"""Closed planar contours to masks: a voxel is inside if its centre is, and a nested contour is a hole.

A contour has shape (points, 3), in voxel indices with the slice index last. Filling uses the
even-odd rule.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import compress
from typing import NamedTuple

import numpy as np

from segeval.kernels import Bools, Floats
from segeval.masks.labelled import validate_run_count
from segeval.masks.mask import Mask, pack_key, unpack_keys

_ON_CENTRE_VOXELS = 0.01

_MAX_PROTRUSION_PIXELS = 0.25  # of a hole beyond its outer contour, from rounding or smoothing
_SIMILAR_SIZE_RATIO = 0.9
_EPSILON = 1e-6


class _Polygon(NamedTuple):
    points: Floats  # point × (x, y)
    signed_area: float
    mask: Mask  # at z = 0


def _get_edge_endpoints(contours: list[Floats]) -> tuple[Floats, Floats]:
    """Return the start and end points of all edges of the closed `contours`, each of shape (n, 3)."""
    return np.concatenate(contours), np.concatenate([np.roll(c, -1, axis=0) for c in contours])


def is_pixel_traced(contours: list[Floats]) -> bool:
    """Return True if all points are pixel centres and all edges follow rows, columns or diagonals."""
    if not contours or any(
        np.abs(c - np.rint(c))[:, :2].max() > _ON_CENTRE_VOXELS for c in contours
    ):
        return False
    dx, dy, _ = np.abs(np.subtract(*np.rint(_get_edge_endpoints(contours)))).T
    return bool(((dx == 0) | (dy == 0) | (dx == dy)).all())


def draw_outlines(contours: list[Floats]) -> Mask:
    """Return the pixels on the edges of `contours`, whose points are integer indices."""
    a, b = (ends.astype(np.int64) for ends in _get_edge_endpoints(contours))
    counts = np.abs(b - a).max(axis=1) + 1
    validate_run_count(int(counts.sum()))
    step_indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    keys = pack_key(*a.T).repeat(counts) + step_indices * pack_key(*np.sign(b - a).T).repeat(counts)
    return Mask.from_keys(np.unique(keys))


def fill_polygons(contours: list[Floats]) -> Mask:
    """Return the voxels whose centres are inside an odd number of the `contours` on their slice.

    Each crossing of a pixel row toggles the mask from the next pixel centre on.
    """
    if not contours:
        return Mask()
    a, b = _get_edge_endpoints(contours)
    z = np.repeat([round(c[:, 2].mean()) for c in contours], [len(c) for c in contours])
    first, stop = np.ceil(np.sort([a[:, 1], b[:, 1]], axis=0)).astype(np.int64)
    counts = stop - first
    validate_run_count(int(counts.sum()))
    edge = np.repeat(np.arange(len(a)), counts)
    y = np.arange(len(edge)) + (stop - np.cumsum(counts))[edge]
    a, b = a[edge], b[edge]
    x = a[:, 0] + (y - a[:, 1]) / (b[:, 1] - a[:, 1]) * (b[:, 0] - a[:, 0])
    keys, crossing_counts = np.unique(
        pack_key(np.ceil(x.round(6)).astype(np.int64), y, z[edge]), return_counts=True
    )
    return Mask(keys[crossing_counts % 2 == 1])


def fill_nested(contours: list[Floats], *, is_traced: bool = False) -> Mask:
    """Return the voxels inside `contours`. `is_traced` means that they run through pixel centres."""
    by_slice = defaultdict(list)
    for contour in contours:
        by_slice[round(contour[:, 2].mean())].append(contour)
    isolated, masks = list[Floats](), []
    for z, group in by_slice.items():
        has_neighbour = np.ravel(_find_box_overlaps(group).any(axis=1) if group[1:] else False)
        isolated += compress(group, (not flag for flag in has_neighbour))
        if any(has_neighbour):
            mask = _fill_slice(list(compress(group, has_neighbour)), is_traced)
            masks.append(mask.translate((0, 0, z)))
    return Mask.union([fill_polygons(isolated), *masks])


def _find_box_overlaps(contours: list[Floats]) -> Bools:
    """Return contour × contour flags: whether two different contours' bounding boxes intersect."""
    points = np.concatenate(contours)[:, :2]
    starts = np.cumsum([0, *map(len, contours[:-1])])
    lower, upper = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    is_below = (lower[:, None] <= upper).all(axis=2)
    return np.asarray(is_below & is_below.T & ~np.eye(len(contours), dtype=bool))


def _fill_slice(contours: list[Floats], is_traced: bool) -> Mask:
    """Return, at z = 0, the union of one slice's `contours`, with nested contours as holes."""
    # One call fills all contours, each on a separate slice.
    stack = fill_polygons(
        [contour * (1, 1, 0) + (0, 0, index) for index, contour in enumerate(contours)]
    )
    polygons = [
        _Polygon(contour[:, :2], _compute_signed_area(contour), stack.extract_slice(index))
        for index, contour in enumerate(contours)
    ]
    overlaps = _find_box_overlaps(contours)
    order = np.argsort([abs(polygon.signed_area) for polygon in polygons], kind="stable")
    regions: dict[int, Mask] = {}  # each polygon without its holes
    descendants: dict[int, set[int]] = {}
    for rank, index in enumerate(order.tolist()):
        smaller = order[:rank][overlaps[index, order[:rank]]].tolist()
        nested = {i for i in smaller if _is_nested(polygons[i], polygons[index], is_traced)}
        indirect = set[int]().union(*(descendants[i] for i in nested))
        descendants[index] = nested | indirect
        regions[index] = polygons[index].mask - Mask.union([regions[i] for i in nested - indirect])
    return Mask.union([regions[i] for i in regions.keys() - set().union(*descendants.values())])


def _compute_signed_area(contour: Floats) -> float:
    """Return the area of `contour` in pixels (shoelace formula), positive if counter-clockwise."""
    x, y = (contour[:, :2] - contour[0, :2]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _is_nested(inner: _Polygon, outer: _Polygon, is_traced: bool) -> bool:
    """Return True if `inner`, whose area is not larger, lies within `outer` and is no copy of it."""
    outside = inner.mask - outer.mask
    if outside.count == inner.mask.count:
        return False
    if not outside and inner.mask.count < _SIMILAR_SIZE_RATIO * outer.mask.count:
        return True
    wall_area = abs(outer.signed_area) - abs(inner.signed_area)
    # Tracing a ring that is one pixel thick can give the same contour twice, in opposite directions.
    is_thin_ring = is_traced and inner.signed_area * outer.signed_area < 0
    if wall_area <= _EPSILON * abs(outer.signed_area) and not is_thin_ring:
        return False
    # A slightly shifted copy protrudes by more than the mean wall thickness.
    perimeter = np.linalg.norm(outer.points - np.roll(outer.points, 1, axis=0), axis=1).sum()
    tolerance = min(_MAX_PROTRUSION_PIXELS, wall_area / perimeter / 2) + _EPSILON
    if outside.count > perimeter + len(outer.points):  # more than a band along its edges can hold
        return False
    points = np.vstack([inner.points, np.column_stack(unpack_keys(outside.to_keys())[:2])])
    chunks = np.array_split(points, 1 + len(points) * len(outer.points) // 2**20)
    return all(_are_inside(chunk, outer.points, tolerance) for chunk in chunks)


def _are_inside(points: Floats, polygon: Floats, tolerance: float) -> bool:
    """Return True if all `points` lie in `polygon` or within `tolerance` of one of its edges."""
    ends = np.roll(polygon, -1, axis=0)
    edges, offsets = ends - polygon, points[:, None] - polygon
    spans_row = (polygon[:, 1] <= points[:, 1:]) != (ends[:, 1] <= points[:, 1:])
    cross = edges[:, 0] * offsets[..., 1] - edges[:, 1] * offsets[..., 0]
    crossing_counts = (spans_row & ((cross > 0) == (edges[:, 1] > 0))).sum(axis=1)
    offsets = offsets[crossing_counts % 2 == 0]
    fractions = (offsets * edges).sum(axis=2) / np.maximum((edges**2).sum(axis=1), _EPSILON**2)
    gaps = offsets - fractions.clip(0, 1)[..., None] * edges
    return bool((np.linalg.norm(gaps, axis=2).min(axis=1) <= tolerance).all())
