"""How the models' predictions of one structure differ from each other and from the reference."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from segeval.analysis.error_components import find_central_voxel
from segeval.analysis.error_types import ErrorClassifier, ErrorType
from segeval.masks.mask import Mask, find_occupied_slices
from segeval.masks.segmentation import Side
from segeval.metrics.pair import Pair
from segeval.scoring.aligned_case import AlignedCase

CONFIDENT_PROBABILITIES = (0.1, 0.9)  # of the absence and of the presence of a structure
MIN_END_LENGTH, MIN_END_FRACTION = 10.0, 0.15  # in the length unit; of the reference's length


class Difference(NamedTuple):
    """The largest part of the difference between a prediction and the reference."""

    error_type: ErrorType
    is_predicted: bool  # the prediction has these voxels, and the reference lacks them
    fraction: float  # of all differing voxels
    other_structure: str | None  # of a confusion
    voxel: Sequence[int]  # a central one, on the reference's grid


class ErrorPart(NamedTuple):
    """The voxels of one error type that only `side` has."""

    mask: Mask
    error_type: ErrorType
    side: Side
    confused_names: Collection[str]  # the structures of all confusions, of either side


class ConfidentErrors(NamedTuple):
    """The voxels at which the probabilities confidently contradict the reference."""

    fraction: float  # of the union of these voxels, the `boundary` ones and the reference
    parts: list[ErrorPart]  # without `boundary`


class Prediction:
    """One model's prediction of one structure, with the classifier of its case."""

    def __init__(self, case: AlignedCase, classifier: ErrorClassifier, name: str) -> None:
        self._case, self._classifier, self.pair = case, classifier, case.build_pair(name)

    @property
    def mask(self) -> Mask:
        """The predicted voxels in the indices of the reference's grid, which may be negative."""
        return self.pair.prediction.translate([-first for first in self.pair.domain.corner])

    @property
    def has_probabilities(self) -> bool:
        return bool(self._case.thresholded)

    def list_errors(self) -> list[ErrorPart]:
        """List the differences from the reference by side and error type."""
        return self._classify_errors(self.pair)

    def _classify_errors(self, pair: Pair) -> list[ErrorPart]:
        false_positives, false_negatives, confused_counts = self._classifier.classify_pair(pair)
        masks_by_side = {Side.PREDICTION: false_positives, Side.REFERENCE: false_negatives}
        return [
            ErrorPart(mask, error_type, side, confused_counts.keys())
            for side, masks in masks_by_side.items()
            for error_type, mask in masks.items()
        ]

    def describe_largest_part(self, parts: Sequence[ErrorPart]) -> Difference:
        """Describe the largest of the non-empty `parts`; of a confusion, its largest structure."""
        mask, error_type, side, confused_names = max(parts, key=lambda part: part.mask.count)
        other_name, domain = None, self.pair.domain
        if error_type == ErrorType.CONFUSION:
            overlaps = {
                name: mask & self._case.get_structure_mask(side.other, name)
                for name in confused_names
            }
            other_name, mask = max(overlaps.items(), key=lambda item: item[1].count)
        return Difference(
            error_type,
            side == Side.PREDICTION,
            mask.count / sum(part.mask.count for part in parts),
            other_name,
            np.subtract(find_central_voxel(mask, domain.spacing), domain.corner).tolist(),
        )

    def find_confident_errors(self) -> ConfidentErrors:
        """Compare the reference with the probabilities. Requires `has_probabilities`."""
        name, reference = self.pair.structure, self.pair.reference
        labels = self._case.predicted_members.get(name, [])
        _, ignored = self._case.get_scored_domain(name)
        possible, certain = (
            self._case.thresholded[threshold].merge_labels(labels) - ignored
            for threshold in CONFIDENT_PROBABILITIES
        )
        corrected = reference & possible | certain
        parts = self._classify_errors(replace(self.pair, prediction=corrected, supplied={}))
        parts = [part for part in parts if part.error_type != ErrorType.BOUNDARY]
        count = sum(part.mask.count for part in parts)
        return ConfidentErrors(count and count / (reference | corrected).count, parts)

    def count_slices_beyond_bounds(self) -> tuple[int, int]:
        """Return upper bounds of `count_end_slices`, which include islands and confusions."""
        axis = self.pair.domain.axial_axis
        lower, upper = self.pair.reference.bounds
        predicted_lower, predicted_upper = self.pair.prediction.bounds
        return lower[axis] - predicted_lower[axis], predicted_upper[axis] - upper[axis]

    def count_end_slices(self) -> tuple[int, int]:
        """Return how many axial slices have `end` errors below and above the reference."""
        pair, axis = self.pair, self.pair.domain.axial_axis
        first, stop = (bound[axis] for bound in pair.reference.bounds)
        ends = self._classifier.classify_pair(pair).false_positives.get(ErrorType.END, Mask())
        is_occupied = find_occupied_slices(ends, axis, pair.prediction.bounds[1][axis])
        return int(is_occupied[:first].sum()), int(is_occupied[stop:].sum())


class Truncation(NamedTuple):
    """An end of the reference beyond which every model continues."""

    length: float  # the shortest continuation, in the length unit
    reference_length: float
    limit: float  # the shortest `length` that counts
    voxel: Sequence[int]  # in the reference's last slice at that end


def compute_pairwise_dice(masks: Sequence[Mask]) -> list[float]:
    """Return each mask's mean Dice with the others, or NaN if it is alone. Two empty masks give 1."""
    if len(masks) < 2:
        return [np.nan] * len(masks)
    sums = [0.0] * len(masks)
    for (i, first), (j, second) in combinations(enumerate(masks), 2):
        total = first.count + second.count
        dice = 2 * (first & second).count / total if total else 1
        sums[i] += dice
        sums[j] += dice
    return [value / (len(masks) - 1) for value in sums]


def find_truncation(predictions: Sequence[Prediction], reference: Mask) -> Truncation | None:
    """Return the end of the 3-D `reference` that all `predictions` exceed the most, if far enough."""
    domain = predictions[0].pair.domain
    if len(domain.axes) < 3 or not (reference and all(p.pair.prediction for p in predictions)):
        return None
    axis, (lower, upper) = domain.axial_axis, map(list, reference.bounds)
    thickness = domain.spacing[axis]
    reference_length = (upper[axis] - lower[axis]) * thickness
    limit = max(MIN_END_LENGTH, MIN_END_FRACTION * reference_length, 2 * thickness)
    # The bounding boxes exclude most rows before any error is classified.
    for count_slices in (Prediction.count_slices_beyond_bounds, Prediction.count_end_slices):
        below, above = map(min, zip(*map(count_slices, predictions), strict=True))
        if (length := max(below, above) * thickness) < limit:
            return None
    lower[axis] = upper[axis] - 1 if above > below else lower[axis]
    upper[axis] = lower[axis] + 1
    voxel = find_central_voxel(reference & Mask.from_box(lower, upper), domain.spacing)
    return Truncation(length, reference_length, limit, voxel)
