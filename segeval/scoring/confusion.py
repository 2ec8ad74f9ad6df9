"""The voxel confusion matrix between reference classes and predicted classes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from segeval.masks.mask import Mask
from segeval.masks.segmentation import EVERY_LABEL, Label, Segmentation, Side
from segeval.protocol.structures import Structure
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.scores import Confusion


def has_disjoint_labels(structures: Mapping[str, Structure]) -> bool:
    """Return True if no two `structures` share a label, so that they can serve as the classes."""
    for side in Side:
        labels = [label for s in structures.values() for label in set(getattr(s, side))]
        if len(set(labels)) < len(labels) or (EVERY_LABEL in labels and len(labels) > 1):
            return False
    return True


def compute_confusion(aligned_case: AlignedCase) -> Confusion | None:
    """Return the case's confusion matrix, or None if a voxel's class can be ambiguous or unknown."""
    reference = aligned_case.sides[Side.REFERENCE]
    if (
        reference.may_overlap
        or aligned_case.protocol.prediction.channels == "regions"
        or aligned_case.protocol.has_extents
    ):
        return None
    if aligned_case.prediction_voxel_ml or any(map(aligned_case.describe_unusable_masks, Side)):
        return None
    sides = {**aligned_case.sides, Side.PREDICTION: aligned_case.processed_prediction}
    if aligned_case.protocol.region:
        sides[Side.PREDICTION] = sides[Side.PREDICTION].map_masks(
            lambda mask: mask - aligned_case.ignored
        )
    ignore_label, classes = aligned_case.protocol.ignore_label, {}
    if any(side.names or side.may_overlap for side in sides.values()):
        ignore_label = None
        for side in Side:
            masks = _merge_masks_by_class(aligned_case, side, sides[side])
            if masks is None:
                return None
            classes[side] = list(masks)
            sides[side] = Segmentation(
                aligned_case.geometry, dict(enumerate(masks.values(), start=1))
            )
    entries = _count_label_pairs(sides[Side.PREDICTION], sides[Side.REFERENCE])
    entries = [entry for entry in entries if entry[0] != ignore_label]
    voxel_count = aligned_case.domain.voxel_count
    if aligned_case.domain.has_outside_voxels:
        predicted = sides[Side.PREDICTION]
        voxel_count += aligned_case.domain.count_outside(predicted.merge_labels(predicted.masks))
    if (background_count := voxel_count - sum(entry[2] for entry in entries)) > 0:
        entries.insert(0, (0, 0, background_count))
    return Confusion(np.array(entries, np.int64).reshape(-1, 3), classes)


def _merge_masks_by_class(
    aligned_case: AlignedCase, side: Side, segmentation: Segmentation
) -> dict[str, Mask] | None:
    """Merge the masks of `segmentation` into the classes that they would have in a label map.

    Return None if the classes overlap or a named mask has no unique class.
    """
    by_structure, classes = has_disjoint_labels(aligned_case.structures), dict[Label, str]()
    for name, structure in sorted(
        aligned_case.structures.items(), key=lambda entry: len(entry[1].reference)
    ):
        numbers = [label for label in structure.reference if isinstance(label, int)]
        for label in aligned_case.membership[side][name]:
            if by_structure or len(numbers) == 1:
                classes.setdefault(label, name if by_structure else str(numbers[0]))
            elif label not in classes and not isinstance(label, int):
                return None
    masks_by_class: dict[str, list[Mask]] = {}
    for label, mask in segmentation.masks.items():
        is_class = isinstance(label, int) and not by_structure
        if class_name := classes.get(label, str(label) if is_class else None):
            masks_by_class.setdefault(class_name, []).append(mask - aligned_case.domain.ignored)
    masks = {name: Mask.union(class_masks) for name, class_masks in masks_by_class.items()}
    has_overlap = (
        sum(mask.count for mask in masks.values()) > Mask.union(list(masks.values())).count
    )
    return None if has_overlap else masks


def _count_label_pairs(
    prediction: Segmentation, reference: Segmentation
) -> list[tuple[int, int, int]]:
    """List `(reference label, predicted label, voxel count)` with a positive count, except `(0, 0)`."""
    overlaps = reference.to_labelled_runs().count_overlaps(prediction.to_labelled_runs())
    entries = list(zip(*(column.tolist() for column in overlaps), strict=True))
    missed, spurious = (
        {label: side.masks[label].count for label in sorted(side.masks)}
        for side in (reference, prediction)
    )
    for reference_label, predicted_label, voxel_count in entries:
        missed[reference_label] -= voxel_count
        spurious[predicted_label] -= voxel_count
    entries += [(label, 0, count) for label, count in missed.items() if count > 0]
    entries += [(0, label, count) for label, count in spurious.items() if count > 0]
    return entries
