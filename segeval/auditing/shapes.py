"""The features of one case's reference masks that are compared across a cohort."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.kernels import Floats, Ints
from segeval.masks.components import label_components
from segeval.masks.domain import Domain
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, fill_slice_gaps, find_occupied_slices, unpack_keys
from segeval.surfaces.distances import measure_nearest
from segeval.surfaces.surface import find_border

ISLAND_DISTANCE = 10.0  # from the largest component, in the length unit

# One record per structure. Vectors are along the left, posterior and superior axes, in the length
# unit, and NaN on an axis where the image's edge cuts the mask. A `voxel` is an index.
SHAPE_DTYPE = np.dtype(
    [
        ("hash", np.uint64),
        ("count", np.int64),
        ("volume", np.float64),  # in cubed length units
        ("centroid", np.float64, 3),
        ("extent", np.float64, 3),
        ("faces", np.float64, (2, 3)),  # the least and greatest coordinate; NaN only where cut
        ("gaps", np.int32),  # ranges of empty axial slices inside the extent
        ("gap_slices", np.int32),  # the length of the first
        ("gap_voxel", np.int32, 3),  # in its first slice, next to the mask
        ("islands", np.int32),  # components beyond `ISLAND_DISTANCE`
        ("island_distance", np.float64),  # of the furthest
        ("island_count", np.int64),  # its voxels
        ("island_voxel", np.int32, 3),
    ]
)
Shapes = NDArray[Any]  # of `SHAPE_DTYPE`


def get_anatomical_axes(domain: Domain) -> Ints:
    """Return the array axis that is nearest to each of the left, posterior and superior axes."""
    if domain.directions is None:
        return np.arange(3)
    others = [axis for axis in range(3) if axis != domain.axial_axis]
    others.sort(key=lambda axis: -abs(domain.directions[axis, 0]))  # type: ignore[index]
    return np.array([*others, domain.axial_axis])


def hash_mask(mask: Mask) -> int:
    """Return a 64-bit hash of the voxel indices of `mask`."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(mask.edges).data).digest()[:8])


def measure_shapes(masks: Sequence[Mask], domain: Domain) -> Shapes:
    """Return one record per mask. That of an empty mask has a count of 0 and NaN vectors."""
    shapes, moments = np.zeros(len(masks), SHAPE_DTYPE), np.zeros((len(masks), 4))
    shapes["hash"] = list(map(hash_mask, masks))
    for index, mask in enumerate(masks):
        if mask:
            components = label_components(mask, domain.axes, 3)
            component_moments = components.sum_moments(int(components.labels.max()) + 1)
            moments[index] = component_moments.sum(axis=0)
            if len(component_moments) > 2:
                _measure_islands(components, component_moments[:, 0], domain, shapes[index])
                _measure_gaps(mask, domain, shapes[index])
    shapes["count"], shapes["volume"] = moments[:, 0], moments[:, 0] * domain.voxel_mm3
    bounds = np.array([mask.bounds for mask in masks]).reshape(-1, 2, 3)
    _measure_positions(moments[:, 1:] / np.maximum(moments[:, :1], 1), bounds, domain, shapes)
    return shapes


def _measure_positions(centroids: Floats, bounds: Ints, domain: Domain, shapes: Shapes) -> None:
    """Fill the vectors of `shapes` from mask × axis `centroids` and mask × 2 × axis `bounds`, in voxels."""
    directions = np.eye(3) if domain.directions is None else domain.directions
    axes, world_centroids = get_anatomical_axes(domain), centroids * domain.spacing @ directions
    is_cut = (bounds == 0) | (bounds == domain.shape)
    offsets = np.where(is_cut, np.nan, (bounds - 0.5 - centroids[:, None]) * domain.spacing)[
        ..., axes
    ]
    offsets = np.where(directions[axes, range(3)] < 0, -offsets[:, ::-1], offsets)
    shapes["faces"], shapes["extent"] = (
        world_centroids[:, None] + offsets,
        offsets[:, 1] - offsets[:, 0],
    )
    shapes["centroid"] = np.where(np.isnan(shapes["extent"]), np.nan, world_centroids)


def _measure_islands(components: LabelledRuns, counts: Ints, domain: Domain, shape: Any) -> None:
    """Fill the island fields of `shape`. `counts` has the voxel count of each component label."""
    is_largest = components.labels == counts.argmax()
    largest, others = (
        Mask(components.filter_runs(is_largest).edges),
        components.filter_runs(~is_largest),
    )
    keys = find_border(
        Mask(others.edges), Domain(domain.shape, domain.spacing, domain.axes)
    ).to_keys()
    labels = others.labels[others.edges.searchsorted(keys, side="right") // 2]
    distances = np.full(len(counts), np.inf)
    np.minimum.at(distances, labels, measure_nearest(keys, largest, domain))
    distances[np.isinf(distances)] = 0
    furthest = distances.argmax()
    shape["islands"] = np.count_nonzero(distances > ISLAND_DISTANCE)
    shape["island_distance"], shape["island_count"] = distances[furthest], counts[furthest]
    island_keys = keys[labels == furthest]
    shape["island_voxel"] = unpack_keys(island_keys[len(island_keys) // 2])


def _measure_gaps(mask: Mask, domain: Domain, shape: Any) -> None:
    """Fill the gap fields of `shape`. A 2-D mask has no gaps."""
    if len(domain.axes) < 3:
        return
    axis = domain.axial_axis
    is_occupied = find_occupied_slices(mask, axis, domain.shape[axis])
    is_gap = fill_slice_gaps(is_occupied) & ~is_occupied
    if len(changes := np.flatnonzero(np.diff(is_gap)) + 1):
        shape["gaps"], shape["gap_slices"] = len(changes) // 2, changes[1] - changes[0]
        lower, upper = [0, 0, 0], list(domain.shape)
        lower[axis], upper[axis] = changes[0] - 1, changes[0]
        adjacent_keys = (mask & Mask.from_box(lower, upper)).to_keys()
        shape["gap_voxel"] = np.mean(unpack_keys(adjacent_keys), axis=1).round()
        shape["gap_voxel"][axis] = changes[0]
