"""Reading of a case into an `AlignedCase`, shared by all commands and API functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from segeval.dataset.case import Case, OpenedSide, Sides
from segeval.dataset.probes import FileProbe, add_profile, probe_header
from segeval.errors import InputError, SuggestedFix
from segeval.findings import Code, Finding, prefix_findings
from segeval.io.array_objects import copy_to_host
from segeval.io.files import annotate_errors
from segeval.io.image import Image, MaskSet, Source
from segeval.io.labels import NegativeLabelsError, NotLabelMapError, read_labels
from segeval.io.mask_choice import MaskChoice
from segeval.io.rasters import ColourImageError
from segeval.io.value_profile import (
    ValueProfile,
    record_profile,
    suggest_negative_label_fixes,
    suggest_value_fixes,
)
from segeval.io.values import apply_value_rules
from segeval.masks.alignment import find_placement_unless_resampled
from segeval.masks.geometry import Geometry, Spacing, choose_spacing
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation, Side
from segeval.metrics.intermediates import CALIBRATION, LESIONS, LEVELS, SOFT_SUMS
from segeval.metrics.lesions.confidences import CONFIDENCES
from segeval.probabilities.calibration import Targets
from segeval.probabilities.decoding import (
    PredictedMasks,
    ProbabilityReadOptions,
    decode_probabilities,
    list_channel_labels,
    select_best_orientation,
    threshold_on_device,
)
from segeval.protocol.input_sections import PredictionRules
from segeval.protocol.model import Protocol
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.case_structures import CaseStructures
from segeval.scoring.label_mapping import (
    apply_label_changes,
    compute_label_changes,
    conform_labels,
    select_side_masks,
)
from segeval.scoring.probability_statistics import (
    ProbabilityStatistics,
    build_calibration_targets,
    build_summation_masks,
    plan_two_way_placement,
)
from segeval.scoring.raters import ThresholdLevels, align_raters, build_consensus_reference
from segeval.scoring.reference import Reference
from segeval.scoring.regions import read_region_mask, report_excluded_labels, select_region_mask
from segeval.scoring.resolved_protocol import (
    ResolvedProtocol,
    validate_channel_count,
    validate_prediction_source,
    validate_probability_scale,
    validate_reference_grid,
    validate_sharp_edges,
)
from segeval.threads import map_in_threads

_MIN_THREADED_VOXELS = 1 << 22


@dataclass
class _DecodedSide:
    """The results of reading one side that depend only on the `_get_decoding_keys` settings."""

    opened: OpenedSide | None = None
    header_probe: FileProbe | None = None
    masks: Segmentation | None = None  # before relabelling; set by `probe_masks`


@dataclass
class CaseReader:
    """A lazy reader of one case, which caches the result of each step.

    A failing step raises an `InputError` that names its file.
    """

    case: Sides
    resolved_protocol: ResolvedProtocol
    _given_reference: Reference | None = None  # set by `with_reference` and `with_rater`
    _given_prediction: PredictedMasks | None = None  # set by `with_prediction`
    _consensus_reader: CaseReader | None = None  # set by `with_rater`
    _decoded: dict[Side, _DecodedSide] = field(default_factory=lambda: defaultdict(_DecodedSide))
    _validated_headers: dict[Side, OpenedSide] = field(default_factory=dict)

    def with_protocol(self, resolved_protocol: ResolvedProtocol) -> CaseReader:
        """Return a reader under `resolved_protocol` that reuses each side whose decoding is unchanged."""
        reader, current = CaseReader(self.case, resolved_protocol), self.resolved_protocol.protocol
        for side, decoded in self._decoded.items():
            if resolved_protocol.protocol is current or (
                _get_decoding_keys(resolved_protocol.protocol, side)
                == _get_decoding_keys(current, side)
            ):
                reader._decoded[side] = copy(decoded)
        return reader

    def with_reference(self, reference: Reference, header: OpenedSide | None = None) -> CaseReader:
        """Return a reader that uses `reference`, such as a cached one, instead of reading the file.

        It shares the sides that are already open, unless `header` replaces the reference's header.
        """
        if header is None:
            return replace(self, _given_reference=reference)
        return CaseReader(
            self.case,
            self.resolved_protocol,
            reference,
            _validated_headers={Side.REFERENCE: header},
        )

    def with_prediction(self, prediction: PredictedMasks) -> CaseReader:
        """Return a reader that uses `prediction`, such as an ensemble, instead of decoding the file."""
        return replace(self, _given_reference=self.reference, _given_prediction=prediction)

    def with_rater(self, rater: Reference) -> CaseReader:
        """Return a reader of the same prediction with `rater` instead of the raters' consensus."""
        return CaseReader(self.case, self.resolved_protocol, rater, _consensus_reader=self)

    def open_side(self, side: Side) -> OpenedSide:
        """Open `side` without validating its header."""
        decoded, protocol = self._decoded[side], self.resolved_protocol.protocol
        if decoded.opened is None:
            if side == Side.REFERENCE:
                decoded.opened = self.case.open_reference(protocol)
            else:
                grid = self.open_side(Side.REFERENCE).source.geometry
                decoded.opened = self.case.open_prediction(grid, protocol)
        return decoded.opened

    def probe_masks(self, side: Side) -> FileProbe:
        """Read the label map of `side`, keep its masks for scoring, and return its probe."""
        opened = self.open_side(side)
        with annotate_errors(opened.error_prefix):
            is_prediction = side == Side.PREDICTION
            masks = (
                self._read_prediction(opened).segmentation
                if is_prediction
                else self._read_masks(opened.source, side)
            )
            self._decoded[side].masks = masks
            return self._probe_values(side, ValueProfile.from_segmentation(masks))

    def _probe_header(self, side: Side) -> FileProbe:
        """Return the header probe of `side`, computing it on first use."""
        decoded = self._decoded[side]
        if decoded.header_probe is None:
            name = self.case.name if isinstance(self.case, Case) else ""
            decoded.header_probe = probe_header(self.open_side(side), side, name)
        return decoded.header_probe

    def _probe_values(self, side: Side, profile: ValueProfile) -> FileProbe:
        """Return the header probe of `side` with `profile` added, without the ignore label."""
        image = self.open_side(side).source
        assert isinstance(image, Image)
        profile.counts.pop(self.resolved_protocol.protocol.ignore_label or -1, None)
        return add_profile(self._probe_header(side), image, profile)

    def _validate_header(self, side: Side) -> None:
        """Raise `InputError` if the header of `side` contradicts a detected setting."""
        if not (self.resolved_protocol.validators or self.resolved_protocol.sampled_headers):
            return
        probe = self._probe_header(side)
        if self.resolved_protocol.sampled_headers.get(side) not in (None, probe.header_signature):
            raise InputError("has another kind of header than the sampled files.")
        for validate in self.resolved_protocol.validators:
            validate(probe)

    def _validate_values(self, side: Side, profile: ValueProfile) -> None:
        """Raise `InputError` if the value `profile` of `side` contradicts a detected setting."""
        probe = self._probe_values(side, profile)
        for validate in self.resolved_protocol.validators:
            validate(probe)

    def get_header(self, side: Side) -> OpenedSide:
        """Open `side` and validate its header. An error in the reference's header is raised first."""
        if side not in self._validated_headers:
            if side == Side.PREDICTION:
                self._decoded[Side.REFERENCE].opened = self.reference_header
            opened = self.open_side(side)
            with annotate_errors(opened.error_prefix):
                if side == Side.REFERENCE:
                    validate_reference_grid(opened.source.geometry, self.resolved_protocol)
                else:
                    validate_prediction_source(opened.source, self.resolved_protocol.protocol)
                self._validate_header(side)
            self._validated_headers[side] = opened
        return self._validated_headers[side]

    @property
    def reference_header(self) -> OpenedSide:
        return self.get_header(Side.REFERENCE)

    @property
    def prediction_header(self) -> OpenedSide:
        return self.get_header(Side.PREDICTION)

    @cached_property
    def spacing(self) -> Spacing:
        """The voxel size used for scoring, from the reference's header or `geometry.spacing`."""
        with annotate_errors(self.reference_header.error_prefix):
            return choose_spacing(
                self.reference_header.source.geometry, self.resolved_protocol.protocol.geometry
            )

    def _read_single_reference(self) -> tuple[Segmentation, Reference]:
        """Read `case.reference` alone. Return its relabelled masks before and after
        `conform_labels`.
        """
        side = Side.REFERENCE
        with annotate_errors(self.reference_header.error_prefix):
            masks = self._relabel_masks(self._read_masks(self.reference_header.source, side), side)
            conformed = conform_labels(masks, side, self.resolved_protocol)
            return masks, Reference(conformed, self.spacing, self.resolved_protocol.protocol)

    @cached_property
    def reference(self) -> Reference:
        """The reference: the raters' consensus if there are any, restricted to the region.

        Raises `InputError` if a file is unreadable, or the protocol needs a region file and the
        case has none.
        """
        if self._given_reference is not None:
            return self._given_reference
        protocol = self.resolved_protocol.protocol
        with annotate_errors(self.reference_header.error_prefix):
            masks, reference = self._read_single_reference()
            if isinstance(case := self.case, Case) and case.raters:
                rater_references = {
                    name: CaseReader(
                        case.with_rater_reference(name),
                        self.resolved_protocol.get_rater_protocol(name),
                    )._read_single_reference()[1]
                    if path != case.reference
                    else reference
                    for name, path in case.raters.items()
                }
                reference = build_consensus_reference(
                    align_raters(rater_references, case.raters), self.resolved_protocol
                )
                masks = reference.segmentation
            if protocol.region_labels:
                reference.segmentation = report_excluded_labels(reference.segmentation, protocol)
                return reference.restrict_to_region(select_region_mask(masks, protocol))
            if protocol.region and not self.case.region:
                raise InputError("has no file for its region. Give the masks with --regions.")
        return (
            reference.restrict_to_region(read_region_mask(self.case.region, masks.geometry))
            if self.case.region
            else reference
        )

    def read_both_sides(self) -> None:
        """Decode two large label maps in parallel threads, ahead of their use.

        Errors are suppressed, since `reference` and `prediction` raise them again in that order.
        """

        def read_side(side: Side) -> None:
            with suppress(Exception):
                _ = self.reference if side == Side.REFERENCE else self.prediction

        sources = [self.get_header(side).source for side in Side]
        # Probabilities are decoded against the reference, and Pillow's warnings are not thread-safe.
        if (
            not (
                self.resolved_protocol.protocol.prediction.is_soft
                or self.prediction_header.is_logits
            )
            and all(isinstance(source, Image) and source.colours is None for source in sources)
            and prod(sources[0].geometry.shape) >= _MIN_THREADED_VOXELS
        ):
            map_in_threads(read_side, list(Side))

    def build_header_only_case(self) -> AlignedCase | None:
        """Return a case of empty masks for matching by name, or None without names. Reads no voxels."""
        sides, protocol = dict[Side, Segmentation](), self.resolved_protocol.protocol
        for side in Side:
            source = self.get_header(side).source
            names: dict[Label, str]
            unusable: dict[Label, str]
            if isinstance(source, Image):
                names, unusable = {segment.number: segment.name for segment in source.segments}, {}
            else:
                names = {name: name for name in source.names}
                unusable = dict(source.unusable.items())
            empty_masks = dict.fromkeys(names or protocol.get_declared_labels(side), Mask())
            masks = Segmentation(source.geometry, empty_masks, names=names, unusable=unusable)
            sides[side] = self._relabel_masks(masks, side)
        if not any(side.names for side in sides.values()):
            return None
        reference = Reference(sides[Side.REFERENCE], self.spacing, protocol)
        return AlignedCase(
            self.resolved_protocol, reference, sides, reference.domain, reference.penalty_mm
        )

    def list_header_findings(self) -> list[Finding]:
        """List the prediction's header and alignment findings without reading voxels.

        Raises `InputError` if the two grids conflict.
        """
        stored, error_source, _ = self.prediction_header
        source = self._interpret_source(stored, Side.PREDICTION)
        grid = self.reference_header.source.geometry
        if self.resolved_protocol.protocol.is_by_volume:
            return prefix_findings(Side.PREDICTION, source.findings)
        with annotate_errors(error_source):
            placement = find_placement_unless_resampled(
                source.geometry, grid, self.resolved_protocol.protocol.geometry
            )
        resampled = Finding("info", Code.RESAMPLED, "The prediction will be resampled.")
        return [
            *prefix_findings(Side.PREDICTION, source.findings),
            *(placement.findings if placement else [resampled]),
        ]

    @cached_property
    def prediction(self) -> PredictedMasks:
        """The decoded prediction on its native grid, before relabelling."""
        if self._given_prediction:
            return self._given_prediction
        needs = self.resolved_protocol.protocol.needs
        # Soft sums and calibration depend on the reference, so they are decoded again per rater.
        if self._consensus_reader and not (SOFT_SUMS in needs or CALIBRATION in needs):
            return self._consensus_reader.prediction
        opened = self.prediction_header
        with annotate_errors(opened.error_prefix):
            return self._read_prediction(opened)

    @cached_property
    def aligned_case(self) -> AlignedCase:
        """Both sides on the reference's grid. The first access reads their voxels."""
        return self.align_prediction(self.resolved_protocol.protocol.postprocess_thresholds)

    def align_prediction(self, thresholds: Sequence[float]) -> AlignedCase:
        """Return `aligned_case`, with those of `thresholds` that were decoded as its `thresholded`."""
        sweep = self.prediction.sweep
        thresholded = {
            threshold: sweep[threshold] for threshold in thresholds if threshold in sweep
        }
        aligned_case = self._build_aligned_case(self.prediction.segmentation, thresholded)
        aligned_case.levels = self._levels
        return aligned_case

    def build_sweep_cases(self) -> dict[float, AlignedCase]:
        """Return the aligned case at each threshold of `prediction.sweep`."""
        return {
            threshold: replace(
                self._build_aligned_case(self.prediction.sweep[threshold]), levels=self._levels
            )
            for threshold in sorted(set(self.resolved_protocol.protocol.prediction.sweep))
            if self.prediction.sweep
        }

    @cached_property
    def _levels(self) -> ThresholdLevels | None:
        """The masks per `reference.dice_levels` threshold, or None if no metric needs them."""
        if LEVELS not in self.resolved_protocol.protocol.needs:
            return None
        if self._consensus_reader:
            return self._consensus_reader._levels
        cases_by_threshold = {
            threshold: self._build_aligned_case(segmentation)
            for threshold, segmentation in self.prediction.sweep.items()
        }
        return ThresholdLevels(
            self._build_aligned_case(self.prediction.segmentation), cases_by_threshold
        )

    def map_predicted_labels(self, masks: Segmentation) -> Segmentation:
        """Return `masks`, labelled as in the prediction's file, with the labels that are scored."""
        side = Side.PREDICTION
        masks = self._relabel_masks(masks, side)
        return conform_labels(masks, side, self.resolved_protocol, self.reference.segmentation)

    def _build_aligned_case(
        self, masks: Segmentation, thresholded: Mapping[float, Segmentation] | None = None
    ) -> AlignedCase:
        """Relabel the predicted `masks` and their `thresholded` forms, and align them to the reference."""
        reference = self.reference
        with annotate_errors(self.prediction_header.error_prefix):
            aligned_case = AlignedCase.from_prediction(
                self.map_predicted_labels(masks),
                reference,
                self.resolved_protocol,
                {t: self.map_predicted_labels(other) for t, other in (thresholded or {}).items()},
            )
            aligned_case.case_name = self.case.name
            aligned_case.probability_statistics = self._build_probability_statistics(aligned_case)
            return aligned_case

    def _build_probability_statistics(
        self, aligned_case: AlignedCase
    ) -> ProbabilityStatistics | None:
        """Return the retained probability data, relabelled and on the reference's grid, or None."""
        prediction = self.prediction
        if not (prediction.sums or prediction.voxels is not None or prediction.calibration):
            return None
        changes = self._get_label_changes(
            dict.fromkeys([*prediction.sums, *(prediction.voxels or ())]), Side.PREDICTION
        )
        placement = None
        if prediction.voxels is not None and (
            CONFIDENCES in self.resolved_protocol.protocol.needs
            or not (aligned_case.is_resampled or aligned_case.prediction_voxel_ml)
        ):
            placement = plan_two_way_placement(aligned_case, prediction.segmentation.geometry)[0]
        return ProbabilityStatistics.from_prediction(prediction, changes, placement)

    def _get_label_changes(
        self, labels: Mapping[Label, str | None], side: Side
    ) -> dict[Label, Label]:
        return compute_label_changes(
            labels, side, self.resolved_protocol.protocol, self.reference_header.source
        )

    def _relabel_masks(self, masks: Segmentation, side: Side) -> Segmentation:
        """Select the masks of `side` and apply the protocol's relabelling."""
        protocol = self.resolved_protocol.protocol
        if protocol.prediction.masks or protocol.reference.masks:
            masks = select_side_masks(masks, MaskChoice.from_protocol(protocol, side))
        changes = self._get_label_changes(
            {label: masks.names.get(label) for label in masks.masks}, side
        )
        return apply_label_changes(masks, changes, self.resolved_protocol.protocol)

    def _interpret_source(self, source: Source, side: Side) -> Source:
        """Return `source` with the value rules of `side` applied, if it is an image."""
        return (
            apply_value_rules(source, side, self.resolved_protocol.protocol)
            if isinstance(source, Image)
            else source
        )

    @contextmanager
    def _interpret_with_fixes(
        self, stored: Image, side: Side, is_soft: bool = False
    ) -> Iterator[Image]:
        """Yield `stored` as the protocol interprets it, adding suggested fixes to value errors.

        A `ColourImageError` or `NotLabelMapError` in the block is re-raised as `InputError`.
        """
        protocol = self.resolved_protocol.protocol
        try:
            yield apply_value_rules(stored, side, protocol)
        except ColourImageError as error:
            raise InputError(
                error.cause, SuggestedFix.from_settings(f"{side}.colours=exact")
            ) from None
        except NotLabelMapError as error:
            # Only the reference can define a case as a time series.
            label_fixes = error.fixes if side == Side.REFERENCE else ()
            if isinstance(error, NegativeLabelsError):
                label_fixes = suggest_negative_label_fixes(stored, side, protocol)
            fixes = [*label_fixes, *suggest_value_fixes(stored, side, protocol, is_soft)]
            if stored.has_channel_axis:
                fixes = [r for r in fixes if "cases.frames=all" not in r.settings]
            raise InputError(error.cause, *fixes) from None

    def _read_masks(self, source: Source, side: Side) -> Segmentation:
        """Return the masks of `source`, reusing those that `probe_masks` has read for `side`.

        The resolved protocol's validators run on a label map, but not on named masks or segments.
        """
        if isinstance(source, MaskSet):
            return source.read()
        protocol = self.resolved_protocol.protocol
        as_regions = protocol.prediction.channels == "regions"
        if (masks := self._decoded[side].masks) is None:
            renamed = {n for n in protocol.get_side_rules(side).relabel or () if isinstance(n, int)}
            expected = protocol.get_declared_labels(side) | renamed
            with self._interpret_with_fixes(source, side) as image:
                masks = read_labels(image, expected, as_regions=as_regions)
            if image.colours:
                validate_sharp_edges(masks, side, protocol)
        if self.resolved_protocol.validators and not source.segments:
            self._validate_values(side, ValueProfile.from_segmentation(masks))
        return masks

    def _read_prediction(self, opened: OpenedSide) -> PredictedMasks:
        """Read the prediction as masks, by threshold or argmax if it holds probabilities or logits.

        Raises `InputError` if a soft metric needs channels whose `prediction.kind` is not set.
        """
        source, protocol = opened.source, self.resolved_protocol.protocol
        rules, needs = protocol.prediction, protocol.needs
        if not isinstance(source, Image):
            return PredictedMasks(source.read())
        if opened.is_logits or rules.is_soft:
            validate_channel_count(source, protocol)
        # Argmax is the same for logits, probabilities and one-hot masks, so it needs no kind.
        if (
            opened.is_logits
            and source.channels > 1
            and (rules.kind, rules.channels) == ("labels", "argmax")
        ):
            if soft_metrics := protocol.soft_metrics:
                raise InputError(
                    f"has channels, and {soft_metrics[0]} depends on their kind. Set prediction.kind "
                    "to probabilities or logits."
                )
            if masks := self._decoded[Side.PREDICTION].masks:
                return PredictedMasks(masks)
            rules = rules.model_copy(update={"kind": "logits"})
        if not rules.is_soft:
            return PredictedMasks(self._read_masks(source, Side.PREDICTION))
        levels = protocol.reference.dice_levels if LEVELS in needs else ()
        read_options = ProbabilityReadOptions(
            keeps_voxels=LESIONS in needs and protocol.prediction.is_soft,
            keeps_channels=bool(CALIBRATION in needs or levels or protocol.postprocess_thresholds),
            thresholds=(*rules.sweep, *levels, *protocol.postprocess_thresholds),
        )
        needs_host = SOFT_SUMS in needs or read_options != ProbabilityReadOptions()
        source = copy_to_host(source) if needs_host else source
        # A 0/1 mask among maps scaled to 255 would threshold to empty; its profile detects that.
        profile = (
            ValueProfile() if (rules.scale or 1) > 1 and self.resolved_protocol.validators else None
        )
        stored = record_profile(source, profile) if profile else source
        with self._interpret_with_fixes(stored, Side.PREDICTION, is_soft=True) as image:
            if not needs_host and (masks := threshold_on_device(image, rules)):
                predicted_masks = PredictedMasks(masks)
            else:
                predicted_masks = select_best_orientation(
                    decode_probabilities(
                        oriented, rules, self._add_reference_masks(read_options, oriented, rules)
                    )
                    for oriented in (image, image.alternative)
                    if oriented
                )
        if profile:
            self._validate_values(Side.PREDICTION, profile)
        if not any(predicted_masks.segmentation.masks.values()):
            validate_probability_scale(source, protocol)
        return predicted_masks

    def _add_reference_masks(
        self, options: ProbabilityReadOptions, image: Image, rules: PredictionRules
    ) -> ProbabilityReadOptions:
        """Return `options` with the masks for soft Dice and calibration, on the grid of `image`."""
        needs, grid = self.resolved_protocol.protocol.needs, image.geometry
        if SOFT_SUMS in needs:
            structures = CaseStructures.from_reference(self.reference, self.resolved_protocol)
            options = replace(options, masks_to_sum=build_summation_masks(structures, grid))
        if CALIBRATION in needs:
            targets = self._build_calibration_targets(grid, list_channel_labels(image, rules))
            options = replace(options, targets=targets)
        return options

    def _build_calibration_targets(self, grid: Geometry, labels: list[int]) -> Targets:
        """Pair the channels' `labels`, after relabelling, with reference masks on `grid`."""
        side, source = Side.PREDICTION, self.prediction_header.source
        assert isinstance(source, Image)
        names: dict[Label, str] = {segment.channel + 1: segment.name for segment in source.segments}
        changes = self._get_label_changes({label: names.get(label) for label in labels}, side)
        channels = self.map_predicted_labels(
            Segmentation(grid, dict.fromkeys(labels, Mask()), names=names)
        )
        structures = CaseStructures.from_reference(self.reference, self.resolved_protocol, channels)
        return build_calibration_targets(
            structures, grid, {label: changes.get(label, label) for label in labels}
        )


def _get_decoding_keys(protocol: Protocol, side: Side) -> tuple[object, ...]:
    """Return the settings that decide how `side` is opened and decoded, before any relabelling."""
    keys = vars(protocol.get_side_rules(side)) | {"relabel": None, "names": None}
    return keys, protocol.cases, MaskChoice.from_protocol(protocol, side)
