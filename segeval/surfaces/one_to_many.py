"""Exact percentile distances between one large surface and each of many small ones.

Measuring the whole large surface to every small one takes quadratic time. A percentile depends only
on the points near its rank, so an octree prunes the nodes that are provably nearer or further.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from segeval.kernels import Floats, Ints
from segeval.masks.domain import Domain
from segeval.masks.mask import unpack_keys
from segeval.surfaces.distances import compute_areas_by_code
from segeval.surfaces.nearest import compute_nearest_distances
from segeval.surfaces.samples import Sample, combine_directions
from segeval.surfaces.surface import Surface
from segeval.surfaces.triangles import compute_morton_codes

_MAX_ROOT_CUBES = 300
_MAX_BRUTE_FORCE_PAIRS = 1 << 18
_RADIUS_TOLERANCE = 1e-9


class _OctreeLevel(NamedTuple):
    """The bounding spheres, in mm, and the total point weights of the cubes of one octree level."""

    centres: Floats
    radii: Floats
    weights: Floats
    children: Ints  # cube i holds the next level's entries from children[i] to children[i + 1]


def iter_percentile_distances(
    source: Surface,
    targets: Sequence[Surface],
    domain: Domain,
    percent: float,
    rule: str,
    rank: str,
) -> Iterator[float]:
    """Yield the percentile distance between `source` and each of `targets`, as `Distances` defines it.

    `percent`, `rule` and `rank` are as for `DistanceTable.compute_percentiles`. Every surface must be
    non-empty, and `domain` must not be sheared.
    """

    def get_areas(surface: Surface) -> Floats | None:
        return compute_areas_by_code(domain).take(surface.codes) if len(surface.codes) else None

    keys, source_areas = source.points.to_keys(), get_areas(source)
    order = np.argsort(morton_codes := compute_morton_codes(keys))
    points = _keys_to_points(keys[order], domain)
    weights = np.ones(len(keys)) if source_areas is None else source_areas[order]
    levels = _build_octree(morton_codes[order], points, weights)
    total, margin = weights.sum(), 2 * weights.max()

    target_keys = [target.points.to_keys() for target in targets]
    unique_keys = np.unique(np.concatenate(target_keys))
    to_source = compute_nearest_distances(unique_keys, source.points, domain.spacing)
    for target, query_keys in zip(targets, target_keys, strict=True):
        backward = Sample.from_unsorted(
            to_source[unique_keys.searchsorted(query_keys)], get_areas(target)
        )
        pooled_weight = backward.weight if rule == "pooled" else 0
        target_weight = percent / 100 * (total + pooled_weight)
        # The backward distances can shift the pooled rank by up to their total weight.
        window = target_weight - pooled_weight - margin, target_weight + margin
        positions = _keys_to_points(query_keys, domain)
        candidates, weight_below = _select_rank_candidates(levels, positions, *window)
        forward = Sample.from_unsorted(
            _measure_point_distances(points[candidates], positions),
            None if source_areas is None else weights[candidates],
        )
        weight_above = max(total - weight_below - forward.weight, 0)
        if rule == "pooled":
            yield Sample.concatenate([forward, backward]).compute_percentile(
                percent, rank, weight_below, weight_above
            )
        else:
            yield combine_directions(
                forward.compute_percentile(percent, rank, weight_below, weight_above),
                backward.compute_percentile(percent, rank),
                rule,
            )


def _keys_to_points(keys: Ints, domain: Domain) -> Floats:
    """Return the positions of `keys` in mm, of shape (points, 3)."""
    return np.column_stack(unpack_keys(keys)).astype(np.float64) * domain.spacing


def _measure_point_distances(queries: Floats, targets: Floats) -> Any:
    """Return the distance from each of `queries` to the nearest of `targets`, both of shape (n, 3)."""
    from scipy.spatial import cKDTree, distance

    if len(queries) * len(targets) > _MAX_BRUTE_FORCE_PAIRS:
        return cKDTree(targets).query(queries)[0]
    return np.sqrt(distance.cdist(targets, queries, "sqeuclidean").min(axis=0))


def _build_octree(morton_codes: Ints, points: Floats, weights: Floats) -> list[_OctreeLevel]:
    """Return the levels from the coarsest to cubes of 2×2×2 voxels, whose children are the points.

    `points` and `weights` are in the order of the sorted `morton_codes`.
    """
    levels: list[_OctreeLevel] = []
    child_starts = np.arange(len(morton_codes))
    while len(child_starts) > _MAX_ROOT_CUBES or not levels:
        morton_codes = morton_codes >> 3
        starts = np.flatnonzero(np.diff(morton_codes, prepend=-1))
        low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
        radii = np.linalg.norm(high - low, axis=1) / 2 + _RADIUS_TOLERANCE
        children = np.append(child_starts.searchsorted(starts), len(child_starts))
        levels.insert(
            0, _OctreeLevel((low + high) / 2, radii, np.add.reduceat(weights, starts), children)
        )
        child_starts = starts
    return levels


def _select_rank_candidates(
    levels: list[_OctreeLevel], targets: Floats, first: float, last: float
) -> tuple[Ints, float]:
    """Return the indices of points whose rank may be in `[first, last]`, and the weight pruned below.

    A rank is a cumulative weight in order of distance to `targets`. Each point's distance is within
    its cube's radius of the centre's distance. Ranking those lower and upper limits bounds the
    distances at ranks `first` and `last`, and a cube wholly outside the bounds is pruned.
    """
    candidates, weight_below = np.arange(len(levels[0].radii)), 0.0
    for level in levels:
        centre_distances = _measure_point_distances(level.centres[candidates], targets)
        radii = level.radii[candidates]
        weights = level.weights[candidates]
        lower_bound = _find_value_at_weight(centre_distances - radii, weights, first - weight_below)
        upper_bound = _find_value_at_weight(centre_distances + radii, weights, last - weight_below)
        is_below = centre_distances + radii < lower_bound
        weight_below += weights[is_below].sum()
        candidates = candidates[~is_below & (centre_distances - radii <= upper_bound)]
        starts = level.children[candidates]
        counts = level.children[candidates + 1] - level.children[candidates]
        candidates = np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)
    return candidates, weight_below


def _find_value_at_weight(values: Floats, weights: Floats, cumulative_weight: float) -> float:
    """Return the smallest of `values` at which `weights` reach `cumulative_weight`, or the largest."""
    order = values.argsort()
    position = int(weights[order].cumsum().searchsorted(cumulative_weight))
    return float(values[order[min(position, len(order) - 1)]])
