"""The assignment of a case's labels to structures, with each structure's masks and scored domain."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from segeval.masks.domain import Domain
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask, build_slice_mask, fill_slice_gaps, find_occupied_slices
from segeval.masks.segmentation import Label, Segmentation, Side, normalize_name, sort_labels
from segeval.protocol.membership import (
    map_structures_to_labels,
    resolve_labels,
)
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND, Structure
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol


@dataclass
class CaseStructures:
    """The masks of both sides of a case, grouped into the protocol's structures."""

    resolved_protocol: ResolvedProtocol
    reference: Reference
    sides: Mapping[Side, Segmentation]  # on one grid, which may be larger than the reference's
    domain: Domain

    @staticmethod
    def from_reference(
        reference: Reference,
        resolved_protocol: ResolvedProtocol,
        prediction: Segmentation | None = None,
    ) -> CaseStructures:
        """Group the masks of `reference` on its grid, for use before a prediction is decoded.

        `prediction` is not aligned: it only contributes its labels and names.
        """
        sides = {
            Side.REFERENCE: reference.segmentation,
            Side.PREDICTION: prediction or Segmentation(reference.segmentation.geometry, {}),
        }
        return CaseStructures(resolved_protocol, reference, sides, reference.domain)

    @property
    def protocol(self) -> Protocol:
        return self.resolved_protocol.protocol

    @property
    def geometry(self) -> Geometry:
        return self.sides[Side.REFERENCE].geometry

    @cached_property
    def _present_labels(self) -> dict[Side, Collection[Label]]:
        """The labels of each side's masks, without the reference's ignore label."""
        ignored = self.protocol.ignore_label
        reference_labels = {
            label: None for label in self.sides[Side.REFERENCE].masks if label != ignored
        }
        return {
            Side.REFERENCE: reference_labels,
            Side.PREDICTION: self.sides[Side.PREDICTION].masks,
        }

    @cached_property
    def labels(self) -> dict[Side, list[Label]]:
        """The mask identifiers of each side: names where available, otherwise numbers."""
        return {s: [self.sides[s].names.get(n, n) for n in self._present_labels[s]] for s in Side}

    @cached_property
    def structures(self) -> dict[str, Structure]:
        """The declared structures, or else one per label of this case, keyed by normalised name."""
        if self.protocol.declared_structures:
            return self.protocol.declared_structures
        sorted_labels = sort_labels(label for labels in self.labels.values() for label in labels)
        ignored = self.protocol.ignore_label
        return {
            normalize_name(str(label)): Structure.from_labels(label)
            for label in sorted_labels
            if label != ignored
        }

    @cached_property
    def membership(self) -> dict[Side, dict[str, list[Label]]]:
        """By side and structure, the labels of this case that belong to it."""
        return {
            s: map_structures_to_labels(
                self.structures, s, self._present_labels[s], self.sides[s].names
            )
            for s in Side
        }

    def get_structure_labels(self, side: Side, name: str) -> list[Label]:
        """List the labels of `side` in structure `name`; for the background, those in any structure."""
        if name == BACKGROUND:
            return list(dict.fromkeys(chain.from_iterable(self.membership[side].values())))
        return self.membership[side].get(name, [])

    def is_annotated(self, name: str) -> bool:
        """Return True if the reference annotates structure `name`, even as empty."""
        if self.protocol.empty.reference == "skip" and name != BACKGROUND:
            return bool(self.get_structure_mask(Side.REFERENCE, name))
        omits_unannotated = self.sides[Side.REFERENCE].omits_unannotated
        return not omits_unannotated or bool(self.get_structure_labels(Side.REFERENCE, name))

    def describe_unusable_masks(self, side: Side) -> dict[str, str]:
        """Map each structure with an unusable mask on `side` to an error message."""
        segmentation = self.sides[side]
        return {
            name: f"The {side}'s '{segmentation.get_stored_name(label)}' {segmentation.unusable[label]}"
            for name, labels in (self.membership[side].items() if segmentation.unusable else ())
            for label in labels
            if label in segmentation.unusable
        }

    def list_unused_labels(self, side: Side) -> list[Label]:
        """List the masks of `side` that belong to no structure and are not the region."""
        used = set(self.get_structure_labels(side, BACKGROUND))
        if labels := self.protocol.region_labels:
            used.update(
                resolve_labels(labels, side, self._present_labels[side], self.sides[side].names)
            )
        return [
            identifier
            for n, identifier in zip(self._present_labels[side], self.labels[side], strict=True)
            if n not in used
        ]

    def get_structure_mask(self, side: Side, name: str) -> Mask:
        """Return the mask of structure `name` on `side`, before post-processing."""
        mask = self.sides[side].merge_labels(self.get_structure_labels(side, name))
        return self.domain.scored_mask - mask if name == BACKGROUND else mask

    @cached_property
    def ignored(self) -> Mask:
        """The voxels excluded from all structures' scores.

        If a region is set, this includes the voxels beyond the reference's grid.
        """
        domain = self.domain
        if not (self.protocol.region and domain.has_outside_voxels):
            return domain.ignored
        return Mask.from_box((0, 0, 0), self.geometry.shape) - domain.scored_mask

    @property
    def _extent_axis(self) -> int:
        """The axis along which `extent` selects slices: `extent_axis`, or else the axial one."""
        axis = self.protocol.extent_axis
        return self.domain.axial_axis if axis is None else axis

    def get_scored_domain(self, name: str) -> tuple[Domain, Mask]:
        """Return the domain of `name` under its extent, and all ignored voxels, also beyond the grid."""
        domain, extent = self.domain, self.protocol.get_extent(name)
        if (
            extent == "whole"
            or name == BACKGROUND
            or not (reference_mask := self.get_structure_mask(Side.REFERENCE, name))
        ):
            return domain, self.ignored
        axis = self._extent_axis
        is_occupied = find_occupied_slices(reference_mask, axis, self.geometry.shape[axis])
        is_scored = is_occupied if extent == "drawn_slices" else fill_slice_gaps(is_occupied)
        ignored = build_slice_mask(~is_scored, axis, self.geometry.shape) | self.ignored
        ignored_in_grid = (
            ignored & Mask.from_box(domain.corner, domain.far_corner)
            if domain.has_outside_voxels
            else ignored
        )
        return replace(domain, ignored=ignored_in_grid), ignored
