"""A case's two sides on the reference's grid, divided into structures and post-processed."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from segeval.errors import InputError, format_count, format_list
from segeval.findings import Code, Finding, prefix_findings
from segeval.masks.alignment import align_predictions
from segeval.masks.geometry import choose_spacing, compute_volume_factor
from segeval.masks.label_edits import list_member_labels
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask
from segeval.masks.postprocessing import postprocess_labels
from segeval.masks.segmentation import Label, Segmentation, Side, normalize_name
from segeval.metrics.lesions.splitting import Lesions, split_into_lesions
from segeval.metrics.pair import Pair
from segeval.metrics.pair_inputs import CachedSurface, LevelSource
from segeval.protocol.membership import (
    are_names_unrelated,
)
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.case_structures import CaseStructures
from segeval.scoring.probability_statistics import ProbabilityStatistics
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol


@dataclass
class AlignedCase(CaseStructures):
    """A prediction and its reference on a common grid, from which each structure's `Pair` is built."""

    penalty_mm: float  # the distance assigned if one side of a structure is empty
    alignment_findings: list[Finding] = field(default_factory=list)
    is_resampled: bool = False
    probability_statistics: ProbabilityStatistics | None = None
    levels: LevelSource | None = None  # set only if a metric needs `reference.levels`
    is_withheld: bool = False  # there is no usable prediction, so the predicted side is empty
    prediction_voxel_ml: float | None = None  # set only if the prediction is on a separate grid
    # The prediction at each threshold that post-processing may take, on the common grid.
    thresholded: Mapping[float, Segmentation] = field(default_factory=dict)
    case_name: str | None = None

    @classmethod
    def from_prediction(
        cls,
        prediction: Segmentation,
        reference: Reference,
        resolved_protocol: ResolvedProtocol,
        thresholded: Mapping[float, Segmentation] | None = None,
    ) -> AlignedCase:
        """Align `prediction` and its `thresholded` forms to `reference`.

        Raises `InputError` if the grids conflict.
        """
        reference_masks, domain = reference.segmentation, reference.domain
        thresholded = thresholded or {}
        try:
            (aligned, *others), geometry, corner, findings, is_resampled = align_predictions(
                [prediction, *thresholded.values()],
                reference_masks.geometry,
                resolved_protocol.protocol.geometry,
            )
        except InputError:
            prediction_grid, rules = prediction.geometry, resolved_protocol.protocol.geometry
            if (
                not (
                    resolved_protocol.protocol.is_by_volume
                    and prediction_grid.unit == "mm"
                    and rules.is_from_header
                )
                or prediction_grid.is_identity
            ):
                raise
            return cls._from_separate_grids(prediction, reference, resolved_protocol)
        if geometry is not reference_masks.geometry:
            reference_masks = replace(reference_masks.translate(corner), geometry=geometry)
            domain = replace(
                domain,
                ignored=domain.ignored.translate(corner),
                corner=corner,
                has_outside_voxels=True,
            )
        sides = {Side.REFERENCE: reference_masks, Side.PREDICTION: aligned}
        return cls(
            resolved_protocol,
            reference,
            sides,
            domain,
            reference.penalty_mm,
            findings,
            is_resampled,
            thresholded=dict(zip(thresholded, others, strict=True)),
        )

    @classmethod
    def _from_separate_grids(
        cls, prediction: Segmentation, reference: Reference, resolved_protocol: ResolvedProtocol
    ) -> AlignedCase:
        """Build a case for volume-only metrics, leaving each side on its native grid."""
        sides = {Side.REFERENCE: reference.segmentation, Side.PREDICTION: prediction}
        grid, rules = prediction.geometry, resolved_protocol.protocol.geometry
        spacing = choose_spacing(grid, rules)
        voxel_ml = prod(spacing) * compute_volume_factor(grid, spacing, rules) / 1000
        finding = Finding(
            "info",
            Code.TWO_GRIDS,
            "The grids differ, so each side's volume uses the voxel size of its grid.",
        )
        return cls(
            resolved_protocol,
            reference,
            sides,
            reference.domain,
            reference.penalty_mm,
            [finding],
            prediction_voxel_ml=voxel_ml,
        )

    @classmethod
    def without_prediction(
        cls, reference: Reference, resolved_protocol: ResolvedProtocol, case_name: str | None = None
    ) -> AlignedCase:
        """Build a case with an empty prediction and a penalty no smaller than the default."""
        reference_masks = reference.segmentation
        sides = {
            Side.REFERENCE: reference_masks,
            Side.PREDICTION: Segmentation(reference_masks.geometry, {}),
        }
        # With a small fixed penalty, a missing prediction would score better than a distant one.
        penalty_mm = max(reference.penalty_mm, reference.default_penalty_mm)
        return cls(
            resolved_protocol,
            reference,
            sides,
            reference.domain,
            penalty_mm,
            is_withheld=True,
            case_name=case_name,
        )

    @cached_property
    def predicted_members(self) -> dict[str, list[Label]]:
        """By structure, its predicted labels: those present, then the other numbers that it lists."""
        members = self.membership[Side.PREDICTION]
        if self.sides[Side.PREDICTION].names:
            return members
        relabel = self.protocol.prediction.relabel or {}
        unreachable = relabel.keys() - set(relabel.values())  # no stored label maps to these
        declared = {
            name: [n for n in s.prediction if isinstance(n, int) and n not in unreachable]
            for name, s in self.structures.items()
        }
        return {name: list(dict.fromkeys([*members[name], *declared[name]])) for name in declared}

    @cached_property
    def _names_by_labels(self) -> dict[frozenset[Label], str]:
        """The first structure of each distinct set of predicted labels."""
        names: dict[frozenset[Label], str] = {}
        for name, labels in self.predicted_members.items():
            names.setdefault(frozenset(labels), name)
        return names

    @cached_property
    def processed_prediction(self) -> Segmentation:
        """The predicted labels after post-processing."""
        if not self.protocol.has_postprocessing:
            return self.sides[Side.PREDICTION]
        return self._postprocess_structures(self._names_by_labels.values())

    def _postprocess_structures(self, names: Collection[str]) -> Segmentation:
        """Return the predicted labels after the steps of the structures `names`."""
        members = {name: self.predicted_members[name] for name in names}
        rules = {name: self.protocol.get_postprocess_rules(name) for name in names}
        prediction, general_rules = self.sides[Side.PREDICTION], self.protocol.postprocess
        return postprocess_labels(
            prediction, members, self.domain, rules, general_rules, self.thresholded
        )

    def _apply_postprocessing(self, pair: Pair) -> Pair:
        """Return the raw `pair` after post-processing, or itself if that changes nothing."""
        name = pair.structure
        members = self.predicted_members if self.protocol.has_postprocessing else {}
        if not (labels := list_member_labels(members) if name == BACKGROUND else members.get(name)):
            return pair
        processed = self.processed_prediction
        if name != BACKGROUND and self._names_by_labels[frozenset(labels)] != name:
            # The same labels may be declared twice, to score them under two kinds of post-processing.
            names = self._names_by_labels | {frozenset(labels): name}
            processed = self._postprocess_structures(names.values())
        mask = processed.merge_labels(labels)
        mask = self.domain.scored_mask - mask if name == BACKGROUND else mask
        if pair.instances:
            # A nested structure's steps can change the labels within an unchanged mask.
            return self.replace_prediction(pair, mask, processed.to_labelled_runs())
        raw_mask = self.get_structure_mask(Side.PREDICTION, name)
        is_unchanged = np.array_equal(mask.edges, raw_mask.edges)
        return pair if is_unchanged else self.replace_prediction(pair, mask)

    @cached_property
    def _instances(self) -> tuple[LabelledRuns, LabelledRuns] | None:
        """The `(prediction, reference)` labelled runs if labels identify lesions, otherwise None."""
        if not self.protocol.lesions.are_labelled:
            return None
        prediction, reference = self.sides[Side.PREDICTION], self.sides[Side.REFERENCE]
        return prediction.to_labelled_runs(), reference.to_labelled_runs()

    def _build_raw_pair(self, name: str) -> Pair:
        """Build the pair of structure `name` before post-processing."""
        reference_mask = self.get_structure_mask(Side.REFERENCE, name)
        key = (name == BACKGROUND, *self.get_structure_labels(Side.REFERENCE, name))
        domain, ignored = self.get_scored_domain(name)
        predicted = self.get_structure_mask(Side.PREDICTION, name)
        can_cache_surface = domain is self.domain and not any(domain.corner)
        reference, probabilities = self.reference, self.probability_statistics
        return Pair(
            structure=name,
            case=self.case_name,
            grid_affine=self.geometry.affine,
            prediction=(scored_prediction := predicted - ignored),
            reference=reference_mask,
            domain=domain,
            protocol=self.protocol,
            penalty_mm=self.penalty_mm,
            cached_surface=CachedSurface(reference.surfaces, key) if can_cache_surface else None,
            instances=self._instances,
            bridges=self if self.protocol.get_lesion_rules(name).joined_by else None,
            soft_sums=probabilities.compute_soft_sums(self, name) if probabilities else None,
            confidences=probabilities.select_confidences(self, name) if probabilities else None,
            calibration=probabilities.calibration.get(name) if probabilities else None,
            levels=self.levels,
            is_withheld=self.is_withheld,
            annotated_axis=self._get_sparse_slice_axis(name) if reference_mask else None,
            prediction_voxel_ml=self.prediction_voxel_ml,
            ignored_voxels=predicted.count - scored_prediction.count
            if self.protocol.has_extents
            else 0,
        )

    def _get_sparse_slice_axis(self, name: str) -> int | None:
        """Return the slice axis if structure `name` has the extent drawn_slices, and otherwise None."""
        is_sparse = name != BACKGROUND and self.protocol.get_extent(name) == "drawn_slices"
        return self._extent_axis if is_sparse else None

    def build_pair(self, name: str) -> Pair:
        """Build the pair of structure `name` after post-processing and removal of small lesions."""
        pair = _erase_small_lesions(self._build_raw_pair(name))
        if name == BACKGROUND and any(
            self.protocol.get_lesion_rules(n).erase_voxels for n in self.structures
        ):
            foreground = Mask.union(
                [self.build_pair(structure).prediction for structure in self.structures]
            )
            background = self.domain.scored_mask - foreground
            return replace(
                pair, prediction=background, instances=self._apply_postprocessing(pair).instances
            )
        return self._apply_postprocessing(pair)

    def replace_prediction(
        self, pair: Pair, mask: Mask, instances: LabelledRuns | None = None
    ) -> Pair:
        """Return `pair` with the post-processed `mask` as its prediction, and itself as `raw`.

        `instances` has the labels of `mask`. If it is None, the raw labels are propagated.
        """
        name = pair.structure
        # Ignored voxels are removed last, so that post-processing is independent of the reference.
        scored_mask = mask - self.get_scored_domain(name)[1]
        pair = replace(pair, prediction=scored_mask, raw=pair, supplied={})
        pair.ignored_voxels = mask.count - scored_mask.count
        if pair.instances:
            if instances is None:
                raw_mask = self.get_structure_mask(Side.PREDICTION, name)
                instances = pair.instances[0].clip_to_mask(raw_mask).propagate_labels(mask)
            pair.instances = instances, pair.instances[1]
        return _erase_small_lesions(pair)

    def split_bridge_lesions(self, name: str) -> list[tuple[Lesions, Lesions]]:
        """Return the `(prediction, reference)` lesions of each entry in `joined_by` of structure `name`."""
        bridges = []
        for bridge_name in self.protocol.get_lesion_rules(name).joined_by:
            if bridge_name in self.structures:
                pair = self.build_pair(bridge_name)
            else:
                prediction, reference = (
                    side.masks.get(int(bridge_name), Mask())
                    for side in (self.processed_prediction, self.sides[Side.REFERENCE])
                )
                pair = self._build_raw_pair(name).with_masks(prediction - self.ignored, reference)
                pair = _erase_small_lesions(replace(pair, structure=bridge_name))
            rules = self.protocol.get_lesion_rules(bridge_name)
            bridges.append(
                (
                    split_into_lesions(pair.prediction, Side.PREDICTION, pair.domain, rules),
                    split_into_lesions(pair.reference, Side.REFERENCE, pair.domain, rules),
                )
            )
        return bridges

    def collect_findings(self) -> list[Finding]:
        """List the findings about the prediction, its alignment and the selection of masks."""
        prediction = self.sides[Side.PREDICTION]
        findings = [
            *prefix_findings(Side.PREDICTION, prediction.findings),
            *self.alignment_findings,
        ]
        if self.domain.has_outside_voxels and self.geometry.has_extent and not self.protocol.region:
            outside_count = self.domain.count_outside(prediction.merge_labels(prediction.masks))
            message = (
                f"The prediction has {format_count(outside_count, 'foreground voxel')} "
                "outside the reference's "
                "grid, counted as false positives."
            )
            findings.append(Finding("warning", Code.CROPPED_GRID, message))
        findings += [f for side in Side for f in self._report_masks_selected_by_number(side)]
        findings += self._report_disregarded_shear()
        if prediction.omits_unannotated:
            missing_names = [
                self._get_display_name(name, reference_labels[0])
                for name, reference_labels in self.membership[Side.REFERENCE].items()
                if not self.membership[Side.PREDICTION][name]
                and self.get_structure_mask(Side.REFERENCE, name)
            ]
            if missing_names:
                message = (
                    "The prediction has no file or ROI for "
                    f"{format_list(missing_names)}, counted as missed."
                )
                findings.append(Finding("warning", Code.ABSENT_STRUCTURE, message))
        return findings

    def _report_disregarded_shear(self) -> list[Finding]:
        """Return a warning if `geometry.spacing` overrides the affine of a sheared reference."""
        grid, spacing = self.reference.segmentation.geometry, self.protocol.geometry.spacing
        if self.domain.basis or spacing == "voxel" or not (grid.has_header and grid.is_sheared):
            return []
        message = (
            f"The reference has a sheared grid, which changes distances by up to {grid.shear:.1%}. "
            "geometry.spacing replaces its affine, so the axes were taken as perpendicular. To "
            "measure with the shear, set geometry.spacing: affine."
        )
        return [Finding("warning", Code.ODD_METADATA, message)]

    def _get_display_name(self, name: str, label: Label) -> str:
        """Return the name for messages of structure `name`, whose reference label is `label`."""
        if self.protocol.declared_structures:
            return name
        mask_name = self.sides[Side.REFERENCE].names.get(label)
        return mask_name or (self.protocol.get_label_name(int(name)) if name.isdecimal() else name)

    def _report_masks_selected_by_number(self, side: Side) -> list[Finding]:
        """Report the masks of `side` that were selected by number although their names differ.

        A generic or similar name is accepted, unless another mask matches its structure by name.
        """
        names, has_exact_name = self.sides[side].names, False
        conflicts: dict[str, bool] = {}  # by description: whether the names are unrelated
        is_declared = bool(names and self.protocol.structures)
        for structure, labels in self.membership[side].items() if is_declared else ():
            listed_labels = getattr(self.structures[structure], side)
            if len(labels) != 1 or labels[0] not in listed_labels:
                has_exact_name |= len(labels) == 1
                continue
            name = names.get(labels[0], structure)
            known_names = [text for text in (structure, *listed_labels) if isinstance(text, str)]
            if normalize_name(name) in map(normalize_name, known_names):
                has_exact_name = True
            else:
                conflicts[f"'{name}' for {structure}"] = all(
                    are_names_unrelated(name, k) for k in known_names
                )
        reported = [
            text for text, is_unrelated in conflicts.items() if is_unrelated or has_exact_name
        ]
        message = (
            f"The {side} has no mask with the structure's name, so its label number selected "
            f"{format_list(reported)}."
        )
        return [Finding("warning", Code.TAKEN_BY_NUMBER, message)] if reported else []


def _erase_small_lesions(pair: Pair) -> Pair:
    """Return `pair` without predicted lesions of at most `lesions.erase_voxels` voxels."""
    rules = pair.protocol.get_lesion_rules(pair.structure)
    if not (rules.erase_voxels and pair.prediction) or pair.structure == BACKGROUND:
        return pair
    labels = pair.instances and pair.instances[0]
    lesions = split_into_lesions(pair.prediction, Side.PREDICTION, pair.domain, rules, labels)
    return replace(
        pair, prediction=pair.prediction - lesions.select_small_lesions(rules.erase_voxels)
    )
