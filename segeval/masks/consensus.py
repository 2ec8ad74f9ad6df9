"""Fusion of several raters' masks into a consensus mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from segeval.masks.domain import Domain
from segeval.masks.labelled import mask_from_dense
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label

STAPLE_MARGIN = 10  # voxels of background around a structure; a wide one inflates specificities


def threshold_votes(min_votes: int, masks: Sequence[Mask]) -> Mask:
    """Return the voxels contained in at least `min_votes` of `masks`."""
    edges, edge_indices = np.unique(
        np.concatenate([mask.edges for mask in masks]), return_inverse=True
    )
    counts = np.bincount(
        edge_indices, np.tile([1, -1], len(edge_indices) // 2), len(edges)
    ).cumsum()
    return Mask(edges[np.diff(counts >= min_votes, prepend=False)])


def fuse_by_majority(masks: Sequence[Mask]) -> Mask:
    """Return the voxels contained in more than half of `masks`."""
    return threshold_votes(len(masks) // 2 + 1, masks)


def fuse_labels(
    votes: Mapping[Label, Sequence[Mask]],
    unions: Iterable[Sequence[Label]],
    fuse: Callable[[Sequence[Mask]], Mask],
) -> dict[Label, Mask]:
    """Return each label's consensus mask: `fuse` applied to its raters' masks in `votes`.

    Each entry of `unions` lists the labels of one structure. Raters can agree that a voxel is in
    that structure but disagree on its label. To avoid a hole, such a voxel takes the label with the
    most votes, the first on a tie.
    """
    fused = {label: fuse(masks) for label, masks in votes.items()}
    distinct_unions = dict.fromkeys(tuple(labels) for labels in unions if len(labels) > 1)
    for labels in sorted(distinct_unions, key=len):
        rater_unions = [
            Mask.union(rater_masks) for rater_masks in zip(*(votes[n] for n in labels), strict=True)
        ]
        holes = fuse(rater_unions) - Mask.union(list(fused.values()))
        for count, label in product(range(len(rater_unions), 0, -1), labels):
            if holes:
                assigned = threshold_votes(count, [mask & holes for mask in votes[label]])
                fused[label], holes = fused[label] | assigned, holes - assigned
    return fused


def fuse_by_staple(masks: Sequence[Mask], domain: Domain) -> Mask:
    """Return the voxels whose probability under SimpleITK's STAPLE exceeds 0.5.

    STAPLE runs on the bounding box of all `masks`, padded by `STAPLE_MARGIN` voxels within `domain`.
    Equal `masks` are their own consensus.
    """
    import SimpleITK as sitk

    union = Mask.union(masks)
    if all(mask.count == union.count for mask in masks):  # STAPLE divides by the disagreement
        return union
    lower, upper = domain.get_padded_bounds(union, STAPLE_MARGIN)
    images = [
        sitk.GetImageFromArray(mask.to_dense(lower, upper).T.view(np.uint8)) for mask in masks
    ]
    probabilities = sitk.GetArrayFromImage(sitk.STAPLE(images, 1.0, 1.0, 1000))
    return mask_from_dense(probabilities.T > 0.5).translate(lower)
