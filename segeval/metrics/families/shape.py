"""Metrics of boundaries, contours and centrelines."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from weakref import WeakKeyDictionary

import numpy as np

from segeval.masks.labelled import mask_from_dense
from segeval.masks.mask import Mask
from segeval.masks.morphology import build_ball_element, dilate
from segeval.masks.thinning import thin_mask
from segeval.metrics.decorators import ALWAYS_COMPUTED, metric
from segeval.metrics.intermediates import COUNTS, TOLERANCE
from segeval.metrics.pair import (
    NEIGHBOUR_KEYS,
    Intermediate,
    Pair,
    map_over_pairs,
    transpose_to_slices,
)
from segeval.metrics.settings import ScoringSettings
from segeval.surfaces.cells import find_cells
from segeval.surfaces.distances import compute_areas_by_code
from segeval.surfaces.surface import find_border

_EDGE_KEYS = (*NEIGHBOUR_KEYS, "surface.image_edge", "surface.tolerance_slack")


def _compute_boundary_bands(pair: Pair) -> tuple[Mask, Mask]:
    """Return each mask's voxels that are closer than `surface.boundary_width` to its own border.

    The result is (prediction band, reference band).
    """
    domain, rules = pair.domain, pair.protocol.surface
    spacing = domain.spacing if rules.boundary_width_unit == "mm" else (1.0, 1.0, 1.0)
    # Strictly less than the width, also where a float32 spacing is a little short.
    width = min(rules.boundary_width, float(np.linalg.norm(np.multiply(domain.shape, spacing))))
    radius = width * (1 - max(rules.tolerance_slack, 1e-12))
    is_mm = rules.boundary_width_unit == "mm"
    element = (
        domain.build_ball(radius) if is_mm else build_ball_element(domain.axes, spacing, radius)
    )
    prediction, reference = (
        mask & dilate(find_border(mask, domain, is_open=rules.image_edge == "open"), element)
        for mask in (pair.prediction, pair.reference)
    )
    return prediction, reference


BOUNDARIES = Intermediate(
    "boundaries", map_over_pairs(_compute_boundary_bands), (*_EDGE_KEYS, "surface.boundary_width*")
)


@metric(better="higher", range=(0, 1), needs=[BOUNDARIES])
def boundary_iou(pair: Pair) -> float:
    """IoU of each mask's voxels that lie less than `surface.boundary_width` from its own border."""
    prediction, reference = pair[BOUNDARIES]
    if not (prediction or reference):  # both masks border only on ignored voxels
        return 1.0
    return (prediction & reference).count / (prediction | reference).count


# Keyed by mask, so that all models and thresholds of a case reuse the reference's skeleton.
_skeleton_cache: WeakKeyDictionary[Mask, Mask] = WeakKeyDictionary()


def _get_skeleton(mask: Mask, axes: tuple[int, ...]) -> Mask:
    """Return the cached skeleton of `mask`, or `mask` itself if the skeleton is empty."""
    if mask not in _skeleton_cache:
        _skeleton_cache[mask] = _skeletonize_mask(mask, axes)
    # Thinning erases some small, even-sided shapes completely.
    return _skeleton_cache[mask] or mask


def _skeletonize_mask(mask: Mask, axes: tuple[int, ...]) -> Mask:
    """Return the skeleton of the non-empty `mask`, which may be empty. `axes` are the image's axes."""
    lower, upper = mask.bounds
    # A prediction can extend beyond a 2-D reference's plane.
    shape = [n for axis, n in enumerate(np.subtract(upper, lower)) if axis in axes or n > 1]
    if len(shape) == 3:
        return thin_mask(mask)
    from skimage.morphology import skeletonize

    dense = mask.to_dense(lower, upper)
    return mask_from_dense(skeletonize(dense.reshape(shape)).reshape(dense.shape)).translate(lower)


def _compute_skeletons(pair: Pair) -> list[Mask]:
    """Return the prediction's and reference's skeletons, or an empty list if they do not overlap."""
    masks = (pair.prediction, pair.reference) if pair.counts.tp else ()
    return [_get_skeleton(mask, pair.domain.axes) for mask in masks]


SKELETONS = Intermediate("skeletons", map_over_pairs(_compute_skeletons), NEIGHBOUR_KEYS)


@metric(better="higher", range=(0, 1), needs=[COUNTS, SKELETONS])
def cldice(pair: Pair) -> float:
    """Harmonic mean of the share of each mask's skeleton that lies in the other mask."""
    if not pair.counts.tp:
        return 0.0
    precision, recall = (
        (skeleton & other).count / skeleton.count
        for skeleton, other in zip(pair[SKELETONS], (pair.reference, pair.prediction), strict=True)
    )
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _compute_added_path_length(pair: Pair) -> float:
    """Return the length in mm of reference contour beyond the tolerance of the predicted contour."""
    rules, stack = pair.protocol.surface, pair
    if not pair.reference:
        return 0.0
    if len(pair.domain.axes) == 3:
        stack = transpose_to_slices(
            pair, pair.domain.axial_axis if rules.contour_axis is None else rules.contour_axis
        )
    domain, is_open = stack.domain, rules.image_edge == "open"
    (predicted_cells, _), (reference_cells, codes) = (
        find_cells(mask, domain.find_unknown_voxels(mask, 1, outside=is_open), domain.axes)
        for mask in (stack.prediction, stack.reference)
    )
    tolerance = min(pair.tolerance_mm * (1 + rules.tolerance_slack), domain.diagonal_mm)
    tolerance_band = dilate(predicted_cells, domain.build_ball(tolerance))
    is_outside_band = ~tolerance_band.contains(reference_cells.to_keys())
    return float(compute_areas_by_code(domain)[codes[is_outside_band]].sum())


def _describe_contours(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    axis = protocol.surface.contour_axis
    plane = "axial slices" if axis is None else f"the slices along axis {axis}"
    yield f"Added path length is measured on {plane}."


ADDED_PATH = Intermediate(
    "added path",
    map_over_pairs(_compute_added_path_length),
    (*_EDGE_KEYS, "surface.apl_axis", "surface.slice_axis"),
    _describe_contours,
)


@metric(
    better="lower",
    range=(0, inf),
    unit="mm",
    needs=[TOLERANCE, ADDED_PATH],
    worst=lambda pair: pair[ADDED_PATH],  # the whole contour, since the prediction is empty
    **ALWAYS_COMPUTED,
)
def apl(pair: Pair) -> float:
    """Added path length: the reference's contour that is beyond the tolerance of the prediction's."""
    return pair[ADDED_PATH]
