"""The reference masks that probability decoding needs, and the statistics that it retains."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from math import nan
from typing import Any

from segeval.errors import InputError
from segeval.masks.alignment import Placement, find_placement_unless_resampled
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Side
from segeval.masks.voxels import Voxels
from segeval.metrics.calibration_histogram import Calibration
from segeval.metrics.intermediates import CLASSES, TOP_LABEL, VOXEL_RANKS
from segeval.metrics.pair import SoftSums
from segeval.metrics.pair_inputs import Confidences
from segeval.probabilities.calibration import Target, Targets
from segeval.probabilities.decoding import PredictedMasks
from segeval.protocol.membership import map_structures_to_labels
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.case_structures import CaseStructures


class SumRegion(Enum):
    """The regions over which probabilities are summed, besides each structure's reference mask."""

    EVERYTHING = auto()
    REFERENCE_GRID = auto()


def plan_two_way_placement(case: CaseStructures, grid: Geometry) -> tuple[Placement, Placement]:
    """Return the placements from the prediction's `grid` to the reference's grid, and back.

    Raises `InputError` if either requires resampling.
    """
    reference_grid = case.reference.segmentation.geometry
    rules = case.protocol.geometry
    forward = find_placement_unless_resampled(grid, reference_grid, rules)
    if not (forward and (inverse := find_placement_unless_resampled(reference_grid, grid, rules))):
        raise InputError(
            "needs resampling, which soft_dice, calibration and confidences do not allow. Remove "
            "those metrics, or resample the probabilities first."
        )
    return forward, inverse


def build_summation_masks(case: CaseStructures, grid: Geometry) -> dict[Any, Mask]:
    """Return the masks over which soft Dice sums probabilities, on the prediction's `grid`.

    The keys are structure names for reference masks, `SumRegion` members, and `(name,
    SumRegion.EVERYTHING)` for the scored voxels of a structure under `extent`.
    """
    inverse = plan_two_way_placement(case, grid)[1]
    box = Mask.from_box((0, 0, 0), grid.shape)
    masks: dict[Any, Mask] = {
        name: case.get_structure_mask(Side.REFERENCE, name) for name in case.structures
    }
    if case.protocol.include_background:
        masks[BACKGROUND] = case.get_structure_mask(Side.REFERENCE, BACKGROUND)
        masks[SumRegion.REFERENCE_GRID] = case.domain.scored_mask
    masks = {name: inverse.transform_mask(mask) & box for name, mask in masks.items()}
    for name in case.structures if case.protocol.has_extents else ():
        masks[name, SumRegion.EVERYTHING] = box - inverse.transform_mask(
            case.get_scored_domain(name)[1]
        )
    return masks | {SumRegion.EVERYTHING: box - inverse.transform_mask(case.domain.ignored)}


def build_calibration_targets(
    case: CaseStructures, grid: Geometry, label_by_channel: Mapping[int, Label]
) -> Targets:
    """Pair channels with reference masks on the prediction's `grid`, for calibration.

    `case` must have an empty predicted mask for each label in `label_by_channel`.

    Raises `InputError` if `grid` does not cover the reference, or if classes or a background are
    needed for channels that may overlap.
    """
    protocol, inverse = case.protocol, plan_two_way_placement(case, grid)[1]
    if not inverse.is_within(grid.shape):
        raise InputError("covers only part of the reference, and calibration needs every voxel.")
    needs, scored_mask = protocol.needs, inverse.transform_mask(case.domain.scored_mask)
    is_exclusive = len(label_by_channel) == 1 or protocol.prediction.channels == "argmax"
    if not is_exclusive and (CLASSES in needs or protocol.include_background):
        raise InputError(
            "has regions that may overlap, so it has no background and no classes to calibrate. "
            "Remove include_background, and the calibration metrics of the whole case."
        )

    def find_channels(labels: Collection[Label]) -> tuple[int, ...]:
        return tuple(channel for channel, label in label_by_channel.items() if label in labels)

    def build_background_target(used: Collection[int], reference: Mask) -> Target:
        return Target((0, *(n for n in label_by_channel if n not in used)), reference, scored_mask)

    structures = {}
    for name in case.structures:
        domain = case.get_scored_domain(name)[0]
        structures[name] = Target(
            find_channels(case.get_structure_labels(Side.PREDICTION, name)),
            inverse.transform_mask(case.get_structure_mask(Side.REFERENCE, name)),
            scored_mask if domain is case.domain else inverse.transform_mask(domain.scored_mask),
        )
    if protocol.include_background:
        used = find_channels(case.get_structure_labels(Side.PREDICTION, BACKGROUND))
        structures[BACKGROUND] = build_background_target(
            used,
            inverse.transform_mask(case.get_structure_mask(Side.REFERENCE, BACKGROUND)),
        )
    classes = []
    for predicted_labels, reference_labels in _list_class_labels(case) if CLASSES in needs else ():
        reference = inverse.transform_mask(
            case.sides[Side.REFERENCE].merge_labels(reference_labels)
        )
        classes.append(Target(find_channels(predicted_labels), reference, scored_mask))
    if classes:
        used = tuple(n for target in classes for n in target.labels)
        classes.insert(
            0,
            build_background_target(
                used, scored_mask - Mask.union([target.reference for target in classes])
            ),
        )
    return Targets(structures, classes, TOP_LABEL in needs and bool(classes), VOXEL_RANKS in needs)


def _list_class_labels(case: CaseStructures) -> list[tuple[list[Label], list[Label]]]:
    """Return `(predicted labels, reference labels)` for each class.

    The classes are the structures, unless any share a label, followed by each remaining label.
    """
    sides = (Side.PREDICTION, Side.REFERENCE)
    classes = [
        (
            case.get_structure_labels(sides[0], n),
            case.get_structure_labels(sides[1], n),
        )
        for n in case.structures
    ]
    used = [
        [label for class_labels in classes for label in class_labels[index]] for index in (0, 1)
    ]
    if any(len(set(labels)) < len(labels) for labels in used):
        classes, used = [], [[], []]
    other_predicted, other_reference = (
        [n for n in case.sides[side].masks if n not in (*used_labels, case.protocol.ignore_label)]
        for side, used_labels in zip(sides, used, strict=True)
    )
    classes += [
        ([n] * (n in other_predicted), [n] * (n in other_reference))
        for n in dict.fromkeys([*other_predicted, *other_reference])
    ]
    return [members for members in classes if any(members)]


@dataclass(frozen=True)
class ProbabilityStatistics:
    """The statistics retained from a prediction's probabilities.

    Labels are those after relabelling, and voxels lie on the reference's grid.
    """

    sums: Mapping[Label, Mapping[Any, float]]  # by label and key of `build_summation_masks`
    voxels: Mapping[Label, Voxels] | None
    calibration: Mapping[str, Calibration]  # by structure

    @classmethod
    def from_prediction(
        cls, prediction: PredictedMasks, changes: Mapping[Label, Label], placement: Placement | None
    ) -> ProbabilityStatistics:
        """Apply the label `changes` to the statistics of `prediction`.

        `placement` maps its voxels to the reference's grid. If it is None, they are dropped.
        """
        sums = dict[Label, Any]()
        for label, label_sums in prediction.sums.items():
            if new_label := changes.get(label, label):
                sums.setdefault(new_label, Counter()).update(label_sums)
        if placement is None or prediction.voxels is None:
            return cls(sums, None, prediction.calibration)
        voxels = dict[Label, Voxels]()
        for label, native_voxels in prediction.voxels.items():
            new_label = changes.get(label, label)
            aligned = native_voxels.transform(
                placement.axes, placement.flips, placement.shape, placement.offset
            )
            voxels[new_label] = (
                Voxels.concatenate([voxels[new_label], aligned]) if new_label in voxels else aligned
            )
        return cls(sums, voxels, prediction.calibration)

    def select_confidences(self, case: CaseStructures, name: str) -> Confidences | None:
        """Return the voxel probabilities of structure `name`, or None if none were retained."""
        if self.voxels is None:
            return None
        labels = case.get_structure_labels(Side.PREDICTION, name)
        return Confidences([self.voxels[n] for n in labels if n in self.voxels], case.domain.corner)

    def compute_soft_sums(self, case: CaseStructures, name: str) -> SoftSums | None:
        """Return the probability sums of structure `name`, or None if none were retained."""

        def sum_probabilities(labels: Collection[Label], region: Any) -> float:
            return sum(self.sums[label].get(region, 0.0) for label in labels)

        if not self.sums:
            return None
        protocol, names = case.protocol, case.sides[Side.PREDICTION].names
        # A channel counts for soft Dice even where no voxel passes the threshold.
        channels = map_structures_to_labels(case.structures, Side.PREDICTION, self.sums, names)
        if name != BACKGROUND:
            region_key = (
                (name, SumRegion.EVERYTHING) if protocol.has_extents else SumRegion.EVERYTHING
            )
            structure_channels = channels.get(name, [])
            return SoftSums(
                sum_probabilities(structure_channels, name),
                sum_probabilities(structure_channels, region_key),
            )
        if protocol.prediction.channels == "regions" and len(self.sums) > 1:
            return SoftSums(nan, nan)  # undefined for the background of overlapping regions
        used = {n for labels in channels.values() for n in labels}
        labels = sorted(used if protocol.declared_structures else self.sums, key=str)
        return SoftSums(
            case.get_structure_mask(Side.REFERENCE, name).count - sum_probabilities(labels, name),
            case.domain.voxel_count - sum_probabilities(labels, SumRegion.REFERENCE_GRID),
        )
