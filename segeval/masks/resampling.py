"""Nearest-neighbour resampling of a prediction to the reference's grid."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.findings import Code, Finding, Level
from segeval.masks.geometry import Geometry
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Segmentation

# An extended grid is refused if its voxel count exceeds both of these limits.
_MAX_GROWTH = 8  # times the reference's
_ALWAYS_ALLOWED_VOXELS = 1 << 28


def resample_prediction(prediction: Segmentation, grid: Geometry) -> tuple[Segmentation, Finding]:
    """Return `prediction` resampled to the lattice of `grid`, and a finding that reports it.

    With both headers, `grid` is extended to contain the foreground. Otherwise the array is resized
    to the shape of `grid`.
    """
    source, labels = prediction.geometry, list(prediction.masks)
    has_headers = source.has_header and grid.has_header
    masks = dict.fromkeys(labels, Mask())
    resample_array = _resample_nearest if has_headers else _resize_array
    grid = _extend_to_foreground(prediction, grid) if has_headers else grid
    for group in [[label] for label in labels] if prediction.may_overlap else [labels]:
        runs = LabelledRuns.from_masks(
            {n: prediction.masks[label] for n, label in enumerate(group, start=1)}
        )
        group_masks = LabelledRuns.from_dense(
            resample_array(runs.to_dense(source.shape), source, grid)
        ).to_masks()
        masks |= {group[n - 1]: mask for n, mask in group_masks.items()}
    resampled = replace(prediction, geometry=grid, masks=masks, runs=None)
    if not has_headers:
        message = f"The prediction was resized from {source.size} to {grid.size}."
        return resampled, Finding("info", Code.RESAMPLED, message)
    source_ml, grid_ml = (abs(np.linalg.det(g.affine[:3, :3])) / 1000 for g in (source, grid))
    volume_before_ml = sum(mask.count for mask in prediction.masks.values()) * source_ml
    volume_after_ml = sum(mask.count for mask in masks.values()) * grid_ml
    message = (
        f"The prediction was resampled from {source.size} to {grid.size} voxels, which took its "
        f"foreground from {volume_before_ml:.4g} to {volume_after_ml:.4g} ml."
    )
    level: Level = "info" if np.isclose(volume_before_ml, volume_after_ml, rtol=0.05) else "warning"
    return resampled, Finding(level, Code.RESAMPLED, message)


def _resize_array(array: NDArray[Any], source: Geometry, target: Geometry) -> NDArray[Any]:
    """Resize `array` to `target.shape` by nearest neighbour, with both grids spanning the same area."""
    indices = [
        (2 * np.arange(target_length) + 1) * source_length // (2 * target_length)
        for source_length, target_length in zip(source.shape, target.shape, strict=True)
    ]
    for axis, axis_indices in enumerate(indices):
        array = array.T.take(axis_indices, axis=2 - axis).T
    return array


def _extend_to_foreground(prediction: Segmentation, grid: Geometry) -> Geometry:
    """Extend `grid` to contain the prediction's foreground; voxels outside are false positives.

    Raises `InputError` if the prediction lies wholly outside `grid`, or the grid would grow too
    large.
    """
    source = prediction.geometry
    half_voxel = np.isin(range(3), source.long_axes) / 2
    corner_indices = grid.map_box_corners(
        source, np.array([(-0.5,) * 3, np.subtract(source.shape, 0.5)])
    )
    if (
        (corner_indices.max(axis=0) < 0) | (corner_indices.min(axis=0) > np.subtract(grid.shape, 1))
    ).any():
        raise InputError(
            f"lies wholly outside the reference, so it cannot be resampled. Prediction: {source}. "
            f"Reference: {grid}. Check that it kept its header."
        )
    if not (foreground := prediction.merge_labels(prediction.masks)):
        return grid
    centres = np.subtract(foreground.bounds, [[0], [1]])
    if grid.cover_indices(grid.map_box_corners(source, centres)).shape == grid.shape:
        return grid
    extended_grid = grid.cover_indices(
        grid.map_box_corners(source, centres + np.outer([-1, 1], half_voxel))
    )
    if prod(extended_grid.shape) > max(_MAX_GROWTH * prod(grid.shape), _ALWAYS_ALLOWED_VOXELS):
        raise InputError(
            f"has foreground so far outside the reference that it would take {extended_grid.size} voxels to "
            "resample. Crop it, or check its header."
        )
    return extended_grid


def _resample_nearest(array: NDArray[Any], source: Geometry, target: Geometry) -> NDArray[Any]:
    """Resample `array` from the grid `source` to `target` by nearest neighbour in world space."""
    import SimpleITK as sitk

    def to_sitk_geometry(geometry: Geometry) -> tuple[list[float], ...]:
        directions = geometry.affine[:3, :3] / geometry.steps
        return geometry.affine[:3, 3].tolist(), geometry.steps.tolist(), directions.ravel().tolist()

    image = sitk.GetImageFromArray(array.T)
    for setter, value in zip(
        (image.SetOrigin, image.SetSpacing, image.SetDirection),
        to_sitk_geometry(source),
        strict=True,
    ):
        setter(value)
    resampled = sitk.Resample(
        image, target.shape, sitk.Transform(), sitk.sitkNearestNeighbor, *to_sitk_geometry(target)
    )
    return sitk.GetArrayFromImage(resampled).T
