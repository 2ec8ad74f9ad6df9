"""Overlap of two segmentations: unchanged, inverted, transposed or mirrored."""

from __future__ import annotations

from functools import partial
from itertools import permutations
from math import prod

import numpy as np

from segeval.kernels import Floats
from segeval.masks.mask import Mask, pack_key, unpack_keys
from segeval.masks.segmentation import Label, Segmentation

POOR_DICE = 0.7  # above this, no alternative interpretation can be far better
FAIR_DICE = 0.5  # an alternative interpretation must exceed this
_MIN_DICE_GAIN = 0.25  # and improve on the scored Dice by more than this
MAJORITY_FRACTION = 0.75  # of corners, or of slices
_MAX_SAMPLED_RUNS = 2000


def get_foreground(segmentation: Segmentation) -> Mask:
    return segmentation.merge_labels(segmentation.masks)


def compute_dice(a: Mask, b: Mask) -> float:
    return 2 * (a & b).count / max(a.count + b.count, 1)


def compute_foreground_dice(first: Segmentation, second: Segmentation) -> float:
    return compute_dice(get_foreground(first), get_foreground(second))


def compute_label_dice(first: Segmentation, second: Segmentation) -> float:
    """Return the Dice pooled over labels, or the foreground Dice if either side has named masks."""
    if first.names or second.names:
        return compute_foreground_dice(first, second)
    intersection = sum(
        (mask & second.masks.get(n, Mask())).count for n, mask in first.masks.items()
    )
    total = sum(mask.count for side in (first, second) for mask in side.masks.values())
    return 2 * intersection / max(total, 1)


def is_far_better(dice: float, scored_dice: float) -> bool:
    """Return True if `dice` exceeds `FAIR_DICE` and `scored_dice + _MIN_DICE_GAIN`."""
    return dice > max(FAIR_DICE, scored_dice + _MIN_DICE_GAIN)


def find_background_label(segmentation: Segmentation, ignore_label: int | None) -> Label | None:
    """Return the label that covers most of the image and its corners, like a background, or None."""
    shape = segmentation.geometry.shape
    label, mask = max(
        segmentation.masks.items(), key=lambda entry: entry[1].count, default=(0, Mask())
    )
    if not prod(shape) / 2 < mask.count < prod(shape) or label == ignore_label:
        return None
    corners = np.unique(pack_key(*np.meshgrid(*([0, length - 1] for length in shape))))
    return (
        label
        if isinstance(label, int) and mask.contains(corners).mean() >= MAJORITY_FRACTION
        else None
    )


def compute_complement_dice(side: Segmentation, other: Segmentation, domain_mask: Mask) -> float:
    """Return the Dice of the complement of `side`'s largest mask with the foreground of `other`."""
    largest = max(side.masks.values(), key=lambda mask: mask.count)
    return compute_dice(domain_mask - largest, get_foreground(other))


def compute_moments(segmentation: Segmentation) -> tuple[Floats, Floats]:
    """Estimate the foreground's centroid `(3,)` and covariance `(3, 3)` in voxels from sampled
    runs.
    """
    edges = np.concatenate([mask.edges for mask in segmentation.masks.values()]).reshape(-1, 2)
    starts, ends = edges[:: len(edges) // _MAX_SAMPLED_RUNS + 1].T
    (x, y, z), lengths = unpack_keys(starts), ends - starts
    points = np.array([x + (lengths - 1) / 2, y, z])
    centroid = points @ lengths / lengths.sum()
    covariance = (
        (points - centroid[:, None]) * lengths @ (points - centroid[:, None]).T / lengths.sum()
    )
    covariance[0, 0] += (lengths**3 - lengths).sum() / 12 / lengths.sum()
    return centroid, covariance


def find_better_axes(
    native: Segmentation, aligned: Segmentation, reference: Segmentation
) -> list[int] | None:
    """Return an axis order of `native` that fits `reference` far better than `aligned` does, or None.

    `aligned` is `native` on the reference's grid. No axis is mirrored.
    """
    shape, expected_shape = native.geometry.shape, reference.geometry.shape
    is_flat = shape[2] == expected_shape[2] == 1
    orders = [
        list(order)
        for order in permutations(range(3))
        if tuple(shape[axis] for axis in order) == expected_shape
        and order != (0, 1, 2)
        and (order[2] == 2 or not is_flat)
    ]
    if not orders:
        return None
    (centre, covariance), (expected_centre, expected_covariance) = map(
        compute_moments, (native, reference)
    )

    def compute_moment_error(order: list[int]) -> float:
        covariance_error = np.abs(covariance[np.ix_(order, order)] - expected_covariance).sum()
        return float(((centre[order] - expected_centre) ** 2).sum() + covariance_error)

    # Transposing is slow, so only the order with the closest moments is tried.
    best_order = min(orders, key=compute_moment_error)
    if (
        shape == expected_shape
        and compute_moment_error(best_order)
        > MAJORITY_FRACTION * compute_moment_error([0, 1, 2]) + 1
    ):
        return None
    transposed = native.map_masks(lambda mask: mask.transpose(best_order))
    return (
        best_order[: 2 if is_flat else 3]
        if _fits_far_better(transposed, aligned, reference)
        else None
    )


def is_mirrored(side: Segmentation, reference: Segmentation) -> bool:
    """Return True if `side` fits far better with the axes flipped that bring the two centres closer."""
    shape = reference.geometry.shape
    centre, expected_centre = compute_moments(side)[0], compute_moments(reference)[0]
    flipped_centre, flipped = np.subtract(shape, 1) - centre, side
    is_closer = abs(flipped_centre - expected_centre) + 1 < abs(centre - expected_centre)
    for axis in np.flatnonzero(is_closer).tolist():
        flipped = flipped.map_masks(partial(Mask.flip, axis=axis, length=shape[axis]))
    # Near the image centre a translation resembles a flip, so require a high Dice too.
    is_good = flipped is not side and compute_foreground_dice(flipped, reference) > POOR_DICE
    return is_good and _fits_far_better(flipped, side, reference)


def _fits_far_better(
    transformed: Segmentation, original: Segmentation, reference: Segmentation
) -> bool:
    """Return True if `transformed` has a far better foreground or label Dice than `original`."""
    return any(
        is_far_better(compute(transformed, reference), compute(original, reference))
        for compute in (compute_foreground_dice, compute_label_dice)
    )
