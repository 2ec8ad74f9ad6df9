"""Directed distances from the elements of one surface to another surface."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, compress, pairwise
from math import prod

import numpy as np

from segeval.kernels import Bools, Bytes, Floats, Ints
from segeval.masks.domain import Domain
from segeval.masks.geometry import Basis, Spacing
from segeval.masks.mask import Mask, unpack_keys
from segeval.masks.stack import MaskStack
from segeval.surfaces.cells import build_cell_shapes, compute_corner_areas, compute_surfel_areas
from segeval.surfaces.nearest import compute_layer_distances, compute_nearest_distances
from segeval.surfaces.rules import SurfaceRules
from segeval.surfaces.samples import Distances, DistanceTable, Sample, SampleTable
from segeval.surfaces.surface import Surface, find_border
from segeval.surfaces.triangles import measure_distances_to_mesh
from segeval.threads import map_in_threads

_MIN_THREADED_EDGES = 1 << 13
_COINCIDENCE_TOLERANCE_VOXELS = 1e-9


def measure_surface_distances(
    prediction: Surface, reference: Surface, domain: Domain, rules: SurfaceRules
) -> Distances | None:
    """Return the distances in both directions, or None if exactly one surface is empty.

    A mask bounded only by ignored voxels has no surface; two such masks have distance 0.
    """
    if not (prediction.points and reference.points):
        is_weighted = rules.method in _CELL_DISTANCE_FUNCTIONS or rules.sample_points
        zero = Sample(np.zeros(1), np.ones(1) if is_weighted else None)
        return None if prediction.points or reference.points else Distances(zero, zero)
    return Distances(
        measure_directed(prediction, reference, domain, rules),
        measure_directed(reference, prediction, domain, rules),
    )


def measure_border_stacks(
    predictions: MaskStack, references: MaskStack, spacing: Spacing
) -> tuple[DistanceTable, Bools]:
    """Return `measure_surface_distances` for the layers of two stacks of surface voxels.

    The axes must be perpendicular. The flags say which layers have a row in the table.
    """
    stacks = predictions, references
    layers = [stack.measure_layers() for stack in stacks]
    has_distances = (layers[0][:, 0] > 0) == (layers[1][:, 0] > 0)

    def measure_from(side: int) -> SampleTable:
        source, target = stacks[side], stacks[1 - side]
        queries = (source.mask - target.mask).to_keys()
        offsets = source.find_layer_offsets(queries)
        distances = compute_layer_distances(
            queries, offsets, target.mask, layers[1 - side], spacing, source.depth
        )
        sizes = np.maximum(layers[side][:, 0], 1)  # no surface on either side is one distance of 0
        bounds = compress(pairwise(offsets.tolist()), has_distances)
        parts = [distances[start:stop] for start, stop in bounds]
        return _sort_with_shared_voxels(parts, sizes[has_distances].tolist())

    is_large = len(predictions.mask.edges) >= _MIN_THREADED_EDGES
    directions = (map_in_threads if is_large else map)(measure_from, (0, 1))
    return DistanceTable(*directions), has_distances


def _sort_with_shared_voxels(unshared_parts: list[Floats], sizes: list[int]) -> SampleTable:
    """Return samples of `sizes[i]` distances: zeros, and then `unshared_parts[i]`, sorted.

    The zeros are of the voxels that both surfaces share, which are not queried.
    """
    offsets = list(accumulate(sizes, initial=0))
    values = np.zeros(offsets[-1])
    for unshared, end in zip(unshared_parts, offsets[1:], strict=True):
        tail = values[end - len(unshared) : end]
        tail[:] = unshared
        tail.sort()
    return SampleTable(values, np.array(offsets))


def measure_directed(
    source: Surface, target: Surface, domain: Domain, rules: SurfaceRules
) -> Sample:
    """Return the distances in mm from the elements of `source` to `target`. Neither may be empty."""
    sample = _CELL_DISTANCE_FUNCTIONS.get(rules.method, _measure_voxel_distances)(
        _subsample_surface(source, rules), target, domain
    )
    if not rules.sample_points:
        return sample
    # Pooled metrics must still weight each side by its whole surface.
    areas = np.ones(len(sample.values)) if sample.areas is None else sample.areas
    return replace(
        sample,
        areas=areas * max(1, source.points.count / rules.sample_points),
        is_ranked_by_count=False,
    )


def measure_nearest(queries: Ints, target: Mask, domain: Domain) -> Floats:
    """Return the distance in mm from each sorted voxel key in `queries` to a non-empty `target`."""
    if domain.basis is None:
        return compute_nearest_distances(queries, target, domain.spacing)
    return _measure_sheared_distances(queries, target, domain.basis)


def _subsample_surface(surface: Surface, rules: SurfaceRules) -> Surface:
    """Return `surface` with at most `rules.sample_points` elements, chosen at random with a fixed seed."""
    if not rules.sample_points or surface.points.count <= rules.sample_points:
        return surface
    generator = np.random.default_rng(rules.sample_seed)
    indices = np.sort(generator.choice(surface.points.count, rules.sample_points, replace=False))
    codes = surface.codes[indices] if len(surface.codes) else surface.codes
    return Surface(Mask.from_keys(surface.points.to_keys()[indices]), codes)


def _measure_voxel_distances(source: Surface, target: Surface, domain: Domain) -> Sample:
    """Return one unweighted distance per voxel of `source`, to the nearest voxel of `target`."""
    unshared = source.points - target.points
    distances = (
        measure_nearest(unshared.to_keys(), target.points, domain) if unshared else np.empty(0)
    )
    return Sample(_sort_with_shared_voxels([distances], [source.points.count]).values)


def compute_areas_by_code(domain: Domain) -> Floats:
    """Return the surfel area in mm² (in 2-D, the length in mm) of each cell code on `domain`."""
    areas = compute_surfel_areas(tuple(domain.spacing[axis] for axis in domain.axes))
    if domain.basis is None:
        return areas
    return areas * _compute_surfel_scales(domain.axes, domain.spacing, domain.basis)


def _measure_surfel_distances(source: Surface, target: Surface, domain: Domain) -> Sample:
    """Return the distance from each cell of `source` to the nearest of `target`, weighted by surfel area."""
    keys, areas = source.points.to_keys(), compute_areas_by_code(domain)
    is_shared = target.points.contains(keys)
    unshared_indices = np.flatnonzero(~is_shared)
    distances = measure_nearest(keys[unshared_indices], target.points, domain)
    shared_area = areas.take(source.codes[is_shared]).sum()
    return _build_weighted_sample(
        distances, areas.take(source.codes[unshared_indices]), shared_area
    )


def _measure_corner_distances(source: Surface, target: Surface, domain: Domain) -> Sample:
    """Return cell-to-cell distances weighted by exposed voxel faces, with unweighted percentiles."""
    keys = source.points.to_keys()
    values, is_unshared = np.zeros(len(keys)), ~target.points.contains(keys)
    values[is_unshared] = measure_nearest(keys[is_unshared], target.points, domain)
    scales = domain.basis and _compute_face_scales(domain.axes, domain.spacing, domain.basis)
    areas = compute_corner_areas(
        tuple(domain.spacing[axis] for axis in domain.axes), scales or (1, 1, 1)
    )
    return Sample.from_unsorted(values, areas.take(source.codes), is_ranked_by_count=True)


def _measure_mesh_distances(source: Surface, target: Surface, domain: Domain) -> Sample:
    """Return the distance from each triangle centre of `source` to the `target` mesh, weighted by area."""
    shapes = build_cell_shapes(domain.axes, domain.spacing, domain.basis)
    keys, target_keys = source.points.to_keys(), target.points.to_keys()
    target_indices = np.searchsorted(target_keys, keys).clip(max=len(target_keys) - 1)
    is_shared = (target_keys[target_indices] == keys) & (
        target.codes[target_indices] == source.codes
    )
    cells, triangles = _list_mesh_triangles(source.codes, shapes.starts)
    shared_area = shapes.areas[triangles[is_shared[cells]]].sum()
    is_unshared = ~is_shared[cells]
    cells, triangles = keys[cells[is_unshared]], triangles[is_unshared]
    basis = np.diag(domain.spacing) if domain.basis is None else np.array(domain.basis)
    distances = measure_distances_to_mesh(
        cells, triangles, target_keys, target.codes, shapes, basis
    )
    # Coincident triangles differ by a rounding error, which would exceed a tolerance of 0.
    distances[distances < _COINCIDENCE_TOLERANCE_VOXELS * min(domain.spacing)] = 0
    return _build_weighted_sample(distances, shapes.areas[triangles], shared_area)


def _list_mesh_triangles(codes: Bytes, starts: Ints) -> tuple[Ints, Ints]:
    """Return, for each triangle of the mesh, its index into `codes` and its index in `CellShapes`."""
    counts = np.diff(starts)[codes]
    cells = np.repeat(np.arange(len(codes)), counts)
    return cells, np.arange(len(cells)) + (starts[codes] + counts - np.cumsum(counts))[cells]


def _build_weighted_sample(values: Floats, areas: Floats, shared_area: float) -> Sample:
    """Return a sample of `values` weighted by `areas`.

    `shared_area`, common to both surfaces, becomes one element at distance 0 to avoid sorting it.
    """
    if shared_area:
        values, areas = np.append(0.0, values), np.append(shared_area, areas)
    return Sample.from_unsorted(values, areas)


_CELL_DISTANCE_FUNCTIONS = {
    "surfel": _measure_surfel_distances,
    "corner": _measure_corner_distances,
    "mesh": _measure_mesh_distances,
}


def _measure_sheared_distances(queries: Ints, target: Mask, basis: Basis) -> Floats:
    """Return the distance in mm from each voxel key in `queries` to the nearest voxel of `target`."""
    from scipy.spatial import cKDTree

    query_points, target_points = (
        np.column_stack(unpack_keys(keys)) @ np.array(basis) for keys in (queries, target.to_keys())
    )
    return np.asarray(cKDTree(target_points).query(query_points)[0])


@lru_cache(maxsize=16)
def _compute_surfel_scales(axes: tuple[int, ...], spacing: Spacing, basis: Basis) -> Floats:
    """Return for each cell code the factor by which the shear scales the area of its surfel."""
    code_count = 1 << (1 << len(axes))
    perpendicular, sheared = (
        np.bincount(np.repeat(np.arange(code_count), np.diff(shapes.starts)), shapes.areas)
        for shapes in (build_cell_shapes(axes, spacing), build_cell_shapes(axes, spacing, basis))
    )
    # The empty and the full cell have no triangles.
    return np.concatenate([[1.0], sheared[1:] / perpendicular[1:], [1.0]])


def _compute_face_scales(
    axes: tuple[int, ...], spacing: Spacing, basis: Basis
) -> tuple[float, ...]:
    """Return for each of `axes` the factor by which the shear scales the voxel face across it."""
    scales = []
    for axis in axes:
        face_axes = [other for other in axes if other != axis]
        edges = np.array(basis)[face_axes]
        area = float(np.sqrt(np.linalg.det(edges @ edges.T)))
        scales.append(area / prod(spacing[other] for other in face_axes))
    return tuple(scales)


def measure_signed_mean(
    prediction: Mask, reference: Mask, domain: Domain, *, is_open: bool
) -> float | None:
    """Return the mean distance in mm over both borders, negative where `prediction` is inside.

    Return None if only one mask has a border. `is_open` means that the image edge is no border.
    """
    prediction_border, reference_border = (
        find_border(mask, domain, is_open=is_open) for mask in (prediction, reference)
    )
    if not (prediction_border and reference_border):
        return None if prediction_border or reference_border else 0.0

    def sum_distances(source: Mask, target: Mask) -> float:
        return float(measure_nearest(source.to_keys(), target, domain).sum()) if source else 0.0

    positive = sum_distances(prediction_border - reference, reference_border)
    positive += sum_distances(
        (reference_border & prediction) - prediction_border, prediction_border
    )
    negative = sum_distances((prediction_border & reference) - reference_border, reference_border)
    negative += sum_distances(reference_border - prediction, prediction_border)
    return (positive - negative) / (prediction_border.count + reference_border.count)
