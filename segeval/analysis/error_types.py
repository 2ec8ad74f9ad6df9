"""The classification of a structure's false voxels into seven error types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segeval.kernels import Ints
from segeval.masks.components import select_disjoint_components
from segeval.masks.mask import Mask, build_slice_mask
from segeval.masks.morphology import build_neighbourhood, extract_boundary
from segeval.masks.postprocessing import find_cavities
from segeval.masks.segmentation import Side
from segeval.metrics.pair import Pair
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.aligned_case import AlignedCase


class ErrorType(StrEnum):
    """A false voxel has the first type that fits.

    The *other mask* is the reference for a false positive, and the prediction for a false negative.
    *Near* is within the structure's tolerance of the other mask, or a face neighbour of it.
    """

    CONFUSION = "confusion"  # not near, and the other side has it in a disjoint structure
    ISLAND = "island"  # in a predicted component that has no true positive
    MISSED_COMPONENT = "missed_component"  # in such a component of the reference
    HOLE = "hole"  # in a cavity of the other mask
    END = "end"  # beyond the first or last axial slice of the other mask
    BOUNDARY = "boundary"  # near
    REGION = "region"  # any other

    @property
    def display_name(self) -> str:
        return self.replace("_", " ")


class TypedErrors(NamedTuple):
    """The false voxels of one structure. The dictionaries omit empty entries."""

    false_positives: dict[ErrorType, Mask]
    false_negatives: dict[ErrorType, Mask]
    confused_counts: dict[str, int]  # the voxels of `ErrorType.CONFUSION`, by the other structure


@dataclass
class _SideStructures:
    """The masks of all structures on one side, with their bounding boxes."""

    masks: Mapping[str, Mask]  # not empty
    may_overlap: bool

    @cached_property
    def foreground(self) -> Mask:
        return Mask.union(list(self.masks.values()))

    @cached_property
    def _bounds(self) -> Ints:
        return np.array([mask.bounds for mask in self.masks.values()]).reshape(-1, 2, 3)

    def list_nearby_names(self, mask: Mask) -> list[str]:
        """List the structures whose bounding box meets that of `mask`."""
        lower, upper = mask.bounds
        is_nearby = ((self._bounds[:, 0] < upper) & (self._bounds[:, 1] > lower)).all(axis=1)
        names = list(self.masks)
        return [names[index] for index in np.flatnonzero(is_nearby)]


class ErrorClassifier:
    """Classifies the false voxels of any structure of `aligned_case`, as they were scored."""

    def __init__(self, aligned_case: AlignedCase) -> None:
        self._case = aligned_case

    @cached_property
    def _sides(self) -> dict[Side, _SideStructures]:
        case = self._case
        segmentations = {**case.sides, Side.PREDICTION: case.processed_prediction}
        return {
            side: _SideStructures(
                {
                    name: mask
                    for name, labels in self._get_members(side).items()
                    if (mask := segmentation.merge_labels(labels))
                },
                segmentation.may_overlap,
            )
            for side, segmentation in segmentations.items()
        }

    def _get_members(self, side: Side) -> Mapping[str, list[int | str]]:
        case = self._case
        return case.predicted_members if side == Side.PREDICTION else case.membership[side]

    def classify_pair(self, pair: Pair) -> TypedErrors:
        """Return the false voxels of `pair`, a structure of this case, by type."""
        confused_counts: dict[str, int] = {}
        false_positives = self._classify_side(pair, Side.PREDICTION, confused_counts)
        false_negatives = self._classify_side(pair, Side.REFERENCE, confused_counts)
        return TypedErrors(false_positives, false_negatives, confused_counts)

    def _classify_side(
        self, pair: Pair, side: Side, confused_counts: dict[str, int]
    ) -> dict[ErrorType, Mask]:
        """Classify the voxels that only `side` of `pair` has, and add to `confused_counts`."""
        mask, other_mask = getattr(pair, side), getattr(pair, side.other)
        if not (remaining := mask - other_mask):
            return {}
        near = _find_near_voxels(remaining, other_mask, pair)
        confused = self._find_confused_voxels(remaining - near, pair.structure, side.other)
        for name, part in confused.items():
            confused_counts[name] = confused_counts.get(name, 0) + part.count
        unmatched_type = ErrorType.ISLAND if side == Side.PREDICTION else ErrorType.MISSED_COMPONENT
        candidates = {
            ErrorType.CONFUSION: Mask.union(list(confused.values())),
            unmatched_type: select_disjoint_components(mask, other_mask, pair.domain.axes, 3),
            ErrorType.HOLE: find_cavities(other_mask, pair.domain.axes),
            ErrorType.END: other_mask and _find_voxels_beyond_ends(remaining, other_mask, pair),
            ErrorType.BOUNDARY: near,
        }
        masks = {}
        for error_type, candidate in candidates.items():
            if typed := candidate and remaining & candidate:
                masks[error_type], remaining = typed, remaining - typed
        return masks | ({ErrorType.REGION: remaining} if remaining else {})

    def _find_confused_voxels(self, voxels: Mask, name: str, side: Side) -> dict[str, Mask]:
        """Return the parts of `voxels` that `side` has in each structure disjoint from `name`.

        Structures are disjoint if they share no label and, where masks may overlap, no voxel.
        """
        structures, confused = self._sides[side], {}
        if not (voxels := voxels and voxels & structures.foreground):
            return {}
        for other_name in structures.list_nearby_names(voxels):
            other_mask = structures.masks[other_name]
            if (
                not self._have_common_label(name, other_name)
                and (part := voxels & other_mask)
                and not (structures.may_overlap and other_mask & structures.masks.get(name, Mask()))
            ):
                confused[other_name] = part
        return confused

    def _have_common_label(self, name: str, other_name: str) -> bool:
        if name == BACKGROUND:
            return False
        declared = [set(self._case.structures[n].reference) for n in (name, other_name)]
        return bool(declared[0] & declared[1]) or any(
            not set(members[name]).isdisjoint(members[other_name])
            for members in map(self._get_members, Side)
        )


def _find_near_voxels(voxels: Mask, other_mask: Mask, pair: Pair) -> Mask:
    """Return the `voxels` within the tolerance of `other_mask`, or that share a face with it."""
    domain = pair.domain
    radius_mm = pair.tolerance_mm * (1 + pair.protocol.surface.tolerance_slack)
    if not other_mask or radius_mm >= domain.diagonal_mm:
        return other_mask and voxels
    element = np.concatenate([domain.build_ball(radius_mm), build_neighbourhood(domain.axes, 1)])
    return extract_boundary(voxels, ~other_mask, element)


def _find_voxels_beyond_ends(voxels: Mask, other_mask: Mask, pair: Pair) -> Mask:
    """Return the `voxels` outside the axial range of a non-empty `other_mask`; none in 2-D."""
    axis, (lower, upper) = pair.domain.axial_axis, other_mask.bounds
    if len(pair.domain.axes) < 3:
        return Mask()
    if axis == 2:
        return voxels - voxels.crop_slices(lower[2], upper[2])
    slices, shape = np.arange(voxels.bounds[1][axis]), voxels.bounds[1]
    return voxels & build_slice_mask((slices < lower[axis]) | (slices >= upper[axis]), axis, shape)
