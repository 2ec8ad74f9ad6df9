"""Distances for a sparsely annotated reference, which has no surface between its slices.

Masks and domain are stacks of 2-D slices along z. A slice that both masks occupy is measured
in-plane. A slice that one mask occupies is measured to the other mask's contours on other slices,
because the miss penalty would score a prediction that ends one slice early like a distant one.
"""

from __future__ import annotations

import numpy as np

from segeval.masks.domain import Domain
from segeval.masks.mask import Mask, unpack_keys
from segeval.surfaces.distances import (
    measure_directed,
    measure_nearest,
    measure_signed_mean,
    measure_surface_distances,
)
from segeval.surfaces.rules import SurfaceRules
from segeval.surfaces.samples import Distances
from segeval.surfaces.surface import Surface, find_border, find_surface


def measure_annotated_slices(
    prediction: Mask, reference: Mask, domain: Domain, rules: SurfaceRules
) -> list[Distances | None]:
    """Return the distances of each occupied slice, or None where a required surface is empty."""
    surfaces = [find_surface(mask, domain, rules) for mask in (prediction, reference)]
    distances = []
    for z in _list_slice_indices(prediction, reference):
        predicted_slice, reference_slice = (_select_slice(surface, z) for surface in surfaces)
        is_predicted = bool(prediction.crop_slices(z, z + 1))
        if is_predicted and reference.crop_slices(z, z + 1):
            distances.append(
                measure_surface_distances(predicted_slice, reference_slice, domain, rules)
            )
            continue
        source, target = (
            (reference_slice, surfaces[0]) if not is_predicted else (predicted_slice, surfaces[1])
        )
        if source.points and target.points:
            sample = measure_directed(source, target, domain, rules)
            distances.append(Distances(sample, sample))
        else:
            distances.append(None)
    return distances


def measure_signed_annotated_slices(
    prediction: Mask, reference: Mask, domain: Domain, *, is_open: bool
) -> list[float | None]:
    """Return the signed mean distance in mm of each occupied slice, or None if a border is empty."""
    borders = [find_border(mask, domain, is_open=is_open) for mask in (prediction, reference)]
    values = []
    for z in _list_slice_indices(prediction, reference):
        predicted_slice, reference_slice = (
            prediction.crop_slices(z, z + 1),
            reference.crop_slices(z, z + 1),
        )
        if predicted_slice and reference_slice:
            values.append(
                measure_signed_mean(predicted_slice, reference_slice, domain, is_open=is_open)
            )
            continue
        source, target = borders if predicted_slice else borders[::-1]
        if (contour := source.crop_slices(z, z + 1)) and target:
            mean = float(measure_nearest(contour.to_keys(), target, domain).mean())
            values.append(mean if predicted_slice else -mean)
        else:
            values.append(None)
    return values


def _list_slice_indices(prediction: Mask, reference: Mask) -> list[int]:
    """Return the ascending z indices of the slices that either mask occupies."""
    return list(np.unique(unpack_keys((prediction | reference).starts)[2]).tolist())


def _select_slice(surface: Surface, z: int) -> Surface:
    """Return the elements of `surface` on slice `z`, without translating them."""
    points, offset = surface.points.crop_slices(z, z + 1), surface.points.crop_slices(0, z).count
    return Surface(points, surface.codes[offset : offset + points.count])
