"""Alignment and consensus of several raters' references for one case."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from pathlib import Path

from segeval.io.files import annotate_errors
from segeval.masks.alignment import align_predictions, find_placement_unless_resampled
from segeval.masks.consensus import fuse_by_majority, fuse_by_staple, fuse_labels, threshold_votes
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation, Side, normalize_name, sort_labels
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.case_structures import CaseStructures
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol


def align_raters(
    references: Mapping[str, Reference], paths: Mapping[str, Path]
) -> dict[str, Reference]:
    """Align `references` to their largest grid, and ignore in each the voxels that any ignores."""
    protocol = next(iter(references.values())).protocol
    largest = max(
        references.values(), key=lambda reference: prod(reference.segmentation.geometry.shape)
    )
    grid = largest.segmentation.geometry
    segmentations = [reference.segmentation for reference in references.values()]
    for path, rater_segmentation in zip(paths.values(), segmentations, strict=True):
        with annotate_errors(path):  # check each rater separately, so that an error names the file
            find_placement_unless_resampled(rater_segmentation.geometry, grid, protocol.geometry)
    aligned = dict(
        zip(
            references,
            align_predictions(segmentations, grid, protocol.geometry).predictions,
            strict=True,
        )
    )
    ignored = Mask.union([s.masks.get(protocol.ignore_label, Mask()) for s in aligned.values()])

    def apply_ignore_mask(segmentation: Segmentation) -> Segmentation:
        if not ignored:
            return segmentation
        masked = segmentation.map_masks(lambda mask: mask - ignored)
        return replace(masked, masks={**masked.masks, protocol.ignore_label: ignored})

    return {
        rater: Reference(apply_ignore_mask(s), largest.spacing, protocol)
        for rater, s in aligned.items()
    }


def _unify_mask_names(
    raters: list[Reference], resolved_protocol: ResolvedProtocol
) -> list[dict[Label, Label]]:
    """Return a label-to-name mapping per rater, with one name for masks of the same structures."""
    names = [
        {label: r.segmentation.names.get(label, label) for label in r.segmentation.masks}
        for r in raters
    ]
    structures_by_label = [
        _map_labels_to_structures(CaseStructures.from_reference(rater, resolved_protocol))
        for rater in raters
    ]
    for structure_set in {
        structure_set for mapping in structures_by_label for structure_set in mapping.values()
    }:
        members = [
            [label for label in mapping if mapping[label] == structure_set]
            for mapping in structures_by_label
        ]
        if max(map(len, members)) == 1:
            rater_labels = [
                (mapping, labels[0])
                for mapping, labels in zip(names, members, strict=True)
                if labels
            ]
            common_name = sort_labels(mapping[label] for mapping, label in rater_labels)[0]
            for mapping, label in rater_labels:
                mapping[label] = common_name
    return names


def _map_labels_to_structures(case: CaseStructures) -> dict[Label, frozenset[str]]:
    """Map each reference label of `case` to the names of the structures that contain it."""
    members = case.membership[Side.REFERENCE]
    labels = {label for structure_labels in members.values() for label in structure_labels}
    return {
        label: frozenset(
            name for name, structure_labels in members.items() if label in structure_labels
        )
        for label in labels
    }


def compute_consensus(
    raters: list[Reference], resolved_protocol: ResolvedProtocol, method: str
) -> dict[Label, Mask]:
    """Fuse the raters' masks by STAPLE or majority vote, keyed by mask name if any, else by label."""
    segmentations = [rater.segmentation for rater in raters]
    by_label = [
        {normalize_name(str(names[label])): (names[label], mask) for label, mask in s.masks.items()}
        for s, names in zip(
            segmentations, _unify_mask_names(raters, resolved_protocol), strict=True
        )
    ]
    labels = sort_labels(name for masks in by_label for name, _ in masks.values())
    votes = {
        label: [
            masks.get(normalize_name(str(label)), (label, Mask()))[1]
            for masks, s in zip(by_label, segmentations, strict=True)
            if normalize_name(str(label)) in masks or not s.omits_unannotated
        ]
        for label in labels
    }
    unions = []
    if not any(s.may_overlap for s in segmentations):
        declared = (raters[0].protocol.structures or {}).values()
        unions = [labels, *([n for n in labels if n in s.reference] for s in declared)]
    fuse: Callable[[Sequence[Mask]], Mask] = fuse_by_majority
    if method == "staple":
        fuse = partial(fuse_by_staple, domain=raters[0].domain)
    return fuse_labels(votes, unions, fuse)


def build_consensus_reference(
    raters: dict[str, Reference], resolved_protocol: ResolvedProtocol
) -> Reference:
    """Return the consensus of the aligned `raters`, which are kept in `Reference.raters`."""
    references, protocol = list(raters.values()), resolved_protocol.protocol
    fused = compute_consensus(
        references, resolved_protocol, protocol.reference.raters or "majority"
    )
    # Restore the number of each named mask, since an unnamed prediction is matched by number.
    numbers: dict[Label, Label] = {}
    for rater, names in zip(
        references, _unify_mask_names(references, resolved_protocol), strict=True
    ):
        for label, name in names.items():
            if normalize_name(str(name)) not in numbers and label in rater.segmentation.names:
                numbers[normalize_name(str(name))] = name if label in numbers.values() else label
    labels = {name: numbers.get(normalize_name(str(name)), name) for name in fused}
    segmentations = [rater.segmentation for rater in references]
    segmentation = Segmentation(
        segmentations[0].geometry,
        {labels[name]: mask for name, mask in fused.items()},
        tuple(dict.fromkeys(finding for side in segmentations for finding in side.findings)),
        may_overlap=protocol.reference.raters == "staple"
        or any(s.may_overlap for s in segmentations),
        names={label: name for name, label in labels.items() if isinstance(name, str)},
        omits_unannotated=all(side.omits_unannotated for side in segmentations),
        unusable={
            n: cause
            for side in segmentations
            for n, cause in side.unusable.items()
            if n in labels.values()
        },
    )
    padded_raters = {
        name: _add_missing_labels(segmentation, rater) for name, rater in raters.items()
    }
    return Reference(segmentation, references[0].spacing, protocol, raters=padded_raters)


def _add_missing_labels(fused: Segmentation, rater: Reference) -> Reference:
    """Add an empty mask to `rater`'s label map for each label only in `fused`, so that it has a row."""
    rater_segmentation = rater.segmentation
    if rater_segmentation.omits_unannotated or rater_segmentation.names:
        return rater
    masks = {**dict.fromkeys(fused.masks, Mask()), **rater_segmentation.masks}
    return replace(rater, segmentation=replace(rater_segmentation, masks=masks))


@dataclass
class ThresholdLevels:
    """The masks of a case at each threshold of `reference.dice_levels`, cached by structure."""

    aligned_case: AlignedCase
    cases_by_threshold: Mapping[float, AlignedCase]  # empty unless the prediction has probabilities
    _masks: dict[str, list[tuple[Mask, Mask]]] = field(default_factory=dict)

    def get_level_masks(self, name: str) -> list[tuple[Mask, Mask]]:
        """Return the `(prediction, raters' mean > threshold)` masks of `name` per threshold."""
        if name not in self._masks:
            self._masks[name] = self._compute_level_masks(name)
        return self._masks[name]

    def _compute_level_masks(self, name: str) -> list[tuple[Mask, Mask]]:
        """Return (prediction, reference) masks of structure `name` for each of `dice_levels`.

        The reference has the voxels marked by more than that fraction of the raters who annotated
        `name`, without ignored voxels.
        """
        aligned_case = self.aligned_case
        raters = aligned_case.reference.raters.values() or [aligned_case.reference]
        rater_cases = (
            CaseStructures.from_reference(rater, aligned_case.resolved_protocol) for rater in raters
        )
        rater_masks = [
            rater_case.get_structure_mask(Side.REFERENCE, name)
            for rater_case in rater_cases
            if rater_case.is_annotated(name)
        ]
        levels = []
        for threshold in aligned_case.protocol.reference.dice_levels:
            pair = self.cases_by_threshold.get(threshold, aligned_case).build_pair(name)
            min_votes = int(threshold * len(rater_masks) + 1e-9) + 1
            reference = threshold_votes(min_votes, rater_masks or [Mask()])
            reference = reference.translate(pair.domain.corner) - pair.domain.ignored
            levels.append((pair.prediction, reference))
        return levels
