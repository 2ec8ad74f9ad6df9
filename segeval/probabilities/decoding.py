"""Decoding of probabilities or logits to masks, one slab at a time.

Channels are never in memory together: argmax keeps only the maximum so far and its channel.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from segeval.errors import InputError
from segeval.findings import Code, Finding
from segeval.io.devices import DeviceVoxels
from segeval.io.image import Image
from segeval.io.labels import read_labels
from segeval.io.value_profile import PROBABILITY_TOLERANCE
from segeval.kernels import Floats
from segeval.masks.alignment import find_placement
from segeval.masks.geometry import GeometryRules
from segeval.masks.labelled import ChangeBuffer, LabelledRuns
from segeval.masks.mask import Index, Mask
from segeval.masks.segmentation import Label, Segmentation
from segeval.masks.voxels import Voxels
from segeval.metrics.calibration_histogram import Calibration
from segeval.probabilities.calibration import Calibrator, Targets
from segeval.probabilities.candidates import CandidateCollector
from segeval.probabilities.chunks import Argmax, ChannelChunk, ProbabilityScale, iter_channel_chunks
from segeval.protocol.input_sections import PredictionRules

_OTSU_BINS = 256
# Values closer to the tolerance are validated on the host.
_DEVICE_ROUNDING_TOLERANCE = 0.99 * PROBABILITY_TOLERANCE

_MIN_AGREEMENT_FRACTION = 0.9


@dataclass(frozen=True)
class PredictedMasks:
    """A prediction's masks on its native grid, with the statistics kept from its probabilities."""

    segmentation: Segmentation
    sweep: dict[float, Segmentation] = field(default_factory=dict)  # by threshold
    # By label and key of `masks_to_sum`: the sum of the probabilities inside that mask.
    sums: dict[Label, dict[Any, float]] = field(default_factory=dict)
    voxels: dict[Label, Voxels] | None = None  # the probabilities of possible foreground voxels
    calibration: dict[str, Calibration] = field(default_factory=dict)  # by structure
    image: Image | None = None  # the decoded probabilities, in the orientation that was taken


@dataclass(frozen=True)
class ProbabilityReadOptions:
    """What the metrics need besides masks. All masks are on the grid of the decoded image."""

    masks_to_sum: Mapping[Any, Mask] = field(default_factory=dict)
    targets: Targets | None = None
    keeps_voxels: bool = False  # whether to fill `PredictedMasks.voxels`
    keeps_channels: bool = False  # whether a channel without foreground gets an empty mask
    thresholds: tuple[float, ...] = ()  # the keys of `PredictedMasks.sweep`


class LabelFit(NamedTuple):
    """The agreement of decoded masks with a saved label map. A greater tuple is a better fit."""

    is_acceptable: bool
    agreement: int  # minus the number of voxels that disagree


_PERFECT_FIT = LabelFit(True, 0)


def list_channel_labels(image: Image, rules: PredictionRules) -> list[int]:
    """List the foreground labels of the channels. Under argmax, channel 0 is the background."""
    return list(range(1, image.channels + (not _is_decoded_by_argmax(image, rules))))


def _is_decoded_by_argmax(image: Image, rules: PredictionRules) -> bool:
    return image.channels > 1 and rules.channels == "argmax" and not image.segments


def select_best_orientation(decodings: Iterator[tuple[PredictedMasks, LabelFit]]) -> PredictedMasks:
    """Return the masks with the best fit among `decodings`, which is not advanced past a perfect one.

    Raises `InputError` if that fit is unacceptable.
    """
    best, fit = next(decodings)
    if fit < _PERFECT_FIT:
        best, fit = max([(best, fit), *decodings], key=lambda decoding: decoding[1])
    if not fit.is_acceptable:
        raise InputError(
            "does not agree with the label map beside it. Either it is in another orientation, or "
            "prediction.channels is wrong. Score the label maps instead, or set "
            "prediction.channels: regions for a model trained on regions."
        )
    return best


def threshold_on_device(image: Image, rules: PredictionRules) -> Segmentation | None:
    """Return masks computed on the device, or None if the host must read or validate the values."""
    voxels, by_argmax = image.slabs, image.channels > 1 and rules.channels == "argmax"
    if not isinstance(voxels, DeviceVoxels) or rules.candidates or rules.threshold == "otsu":
        return None
    value_range = (
        (-_DEVICE_ROUNDING_TOLERANCE, 1 + _DEVICE_ROUNDING_TOLERANCE)
        if rules.kind == "probabilities"
        else (-np.inf, np.inf)
    )
    if (by_argmax and rules.threshold != 0.5) or not voxels.is_within_range(*value_range):
        return None
    if by_argmax:
        return read_labels(replace(image, slabs=voxels.argmax(), channels=1), range(image.channels))
    threshold = ProbabilityScale(image, rules, is_softmax=False).convert_threshold(rules.threshold)
    masks: dict[Label, Mask] = {
        channel + 1: mask
        for channel in range(image.channels)
        for binary_image in [
            replace(image, slabs=voxels.apply_threshold(channel, threshold), channels=1)
        ]
        for mask in read_labels(binary_image).masks.values()
    }
    return Segmentation(image.geometry, masks, may_overlap=image.channels > 1)


def decode_probabilities(
    image: Image, rules: PredictionRules, options: ProbabilityReadOptions
) -> tuple[PredictedMasks, LabelFit]:
    """Convert `image` to masks by threshold or argmax, collecting the statistics in `options`.

    Also return their fit to `image.sibling_label_map`, which is perfect if there is no such label map.

    Raises `InputError` if `rules.threshold` is not 0.5 for an image that is decoded by argmax.
    """
    shape, grid = image.stored_shape, image.geometry
    masks = {name: mask.transpose(image.stored_axes) for name, mask in options.masks_to_sum.items()}
    by_argmax = _is_decoded_by_argmax(image, rules)
    if by_argmax and rules.threshold != 0.5:
        raise InputError(
            f"has {image.channels} channels, decoded by argmax, so prediction.threshold does "
            "not apply. Unset that key, use prediction.sweep, or set prediction.channels: regions."
        )
    keeps_voxels = options.keeps_voxels or bool(rules.candidates)
    needs_values = bool(options.thresholds or masks or options.targets or keeps_voxels)
    scale = ProbabilityScale(image, rules, is_softmax=by_argmax and needs_values)
    main_thresholds = (
        _compute_otsu_thresholds(image, rules, scale)
        if rules.threshold == "otsu"
        else [rules.threshold] * image.channels
    )
    argmax = Argmax(shape, image.channels) if by_argmax else None
    targets = options.targets
    calibrator = Calibrator(targets, image, rules.calibration_bins, argmax) if targets else None
    extra_thresholds = {
        *options.thresholds,
        *([0.5] if image.sibling_label_map and not by_argmax else []),
    }
    label_masks: dict[Label, Mask] = {}
    sweep_masks: dict[float, dict[Label, Mask]] = {
        threshold: {} for threshold in sorted(extra_thresholds)
    }
    sums: dict[Label, dict[Any, float]] = {}
    voxels: dict[Label, Voxels] = {}
    for channel, chunks in groupby(
        iter_channel_chunks(image, rules), key=lambda chunk: chunk.channel
    ):
        label = channel if by_argmax else channel + 1
        is_thresholded = not (by_argmax or rules.candidates)
        channel_thresholds = (
            {*extra_thresholds, main_thresholds[channel]} if is_thresholded else extra_thresholds
        )
        thresholders = {
            threshold: _Thresholder(scale.convert_threshold(threshold), len(channel_thresholds))
            for threshold in channel_thresholds
            if label
        }
        sum_accumulator = _MaskSumAccumulator(masks, shape) if masks and label else None
        # The maximum of a softmax is at least 1 / channels.
        min_probability = min([*channel_thresholds, 1 / image.channels])
        candidates = CandidateCollector(rules, min_probability) if keeps_voxels and label else None
        for chunk in chunks:
            if argmax:
                argmax.add(chunk)
            if not (thresholders or sum_accumulator or candidates or calibrator):
                continue
            chunk = scale.to_comparable(chunk)
            for thresholder in thresholders.values():
                thresholder.add(chunk)
            if sum_accumulator or candidates or calibrator:
                chunk = scale.to_probability_chunk(chunk, label)
            for collector in (sum_accumulator, candidates, calibrator):
                if collector:
                    collector.add(chunk)
        for threshold, thresholder in thresholders.items():
            if mask := thresholder.build_mask(shape):
                sweep_masks.get(threshold, {})[label] = mask
                if is_thresholded and threshold == main_thresholds[channel]:
                    label_masks[label] = mask
        if sum_accumulator:
            sums[label] = sum_accumulator.get_sums()
        if candidates:
            candidate_voxels = candidates.get_voxels(shape)
            if rules.candidates and (mask := candidates.build_lesion_mask(candidate_voxels)):
                label_masks[label] = mask
            voxels[label] = candidate_voxels.transform(np.argsort(image.stored_axes).tolist())
    findings = image.findings
    if rules.threshold == "otsu":
        message = (
            f"was thresholded by Otsu's method at {', '.join(f'{t:.3f}' for t in main_thresholds)}."
        )
        findings += (Finding("info", Code.OTSU_THRESHOLD, message),)

    def build_segmentation(masks_by_label: dict[Label, Mask]) -> Segmentation:
        names: dict[Label, str] = {segment.channel + 1: segment.name for segment in image.segments}
        masks_by_label = dict.fromkeys(names, Mask()) | masks_by_label
        return image.to_geometry_order(
            Segmentation(image.geometry, masks_by_label, findings, None, image.channels > 1, names)
        )

    result = default_segmentation = build_segmentation(label_masks)
    if argmax:
        default_segmentation = read_labels(
            Image(grid, argmax.slabs, findings=findings, stored_axes=image.stored_axes),
            range(image.channels),
        )
        result = result if rules.candidates else default_segmentation
    if options.keeps_channels:  # so that a channel without foreground has a result row
        labels = list_channel_labels(image, rules)
        result = replace(result, masks={**dict.fromkeys(labels, Mask()), **result.masks})
    fit = _PERFECT_FIT
    if image.sibling_label_map:
        default_segmentation = (
            default_segmentation if by_argmax else build_segmentation(sweep_masks[0.5])
        )
        fit = _compute_label_fit(default_segmentation, image.sibling_label_map, by_argmax)
    sweep = {
        threshold: build_segmentation(sweep_masks[threshold])
        for threshold in sorted(set(options.thresholds))
    }
    calibration = calibrator.get_calibrations(scale) if calibrator else {}
    kept_voxels = voxels if keeps_voxels else None
    return PredictedMasks(result, sweep, sums, kept_voxels, calibration, image), fit


class _Thresholder:
    """Run-length encodes the streamed values above `threshold`.

    `threshold_count` is the number of thresholders that share the limit on runs.
    """

    def __init__(self, threshold: float, threshold_count: int) -> None:
        self.threshold, self.changes = threshold, ChangeBuffer(threshold_count)
        self.is_above = False  # of the last value so far
        self.changes.append(np.zeros(1, np.int64), np.zeros(1, bool))

    def add(self, chunk: ChannelChunk) -> None:
        """Append the positions at which `chunk` crosses the threshold. Chunks must be in order."""
        if not (self.is_above or chunk.upper_bound > self.threshold):
            return
        flags = np.empty(len(chunk.values) + 1, bool)
        flags[0] = self.is_above
        np.greater(chunk.values, self.threshold, out=flags[1:])
        self.is_above = flags[-1]
        if len(positions := (flags[1:] != flags[:-1]).nonzero()[0]):
            self.changes.append(positions + chunk.span.start, flags[1:][positions])

    def build_mask(self, shape: Index) -> Mask:
        positions, values = self.changes.concatenate()
        return Mask(LabelledRuns.from_changes(positions, values.astype(np.int64), shape).edges)


class _MaskSumAccumulator:
    """Sums values over masks, from the cumulative sum at the edges of their runs."""

    def __init__(self, masks: Mapping[Any, Mask], shape: Index) -> None:
        self.edges = {name: mask.to_flat_edges(shape) for name, mask in masks.items()}
        self.positions = np.unique(np.concatenate(list(self.edges.values())))
        self.totals: Floats = np.zeros(len(self.positions))
        self.total = 0.0

    def add(self, chunk: ChannelChunk) -> None:
        """Record the cumulative sum at each of `positions` in `chunk`. Chunks must be in order."""
        span, values = chunk.span, chunk.values
        cumulative_sums = self.total + np.cumsum(values, dtype=float)
        first, stop = np.searchsorted(self.positions, [span.start, span.stop], side="right")
        self.totals[first:stop] = cumulative_sums[self.positions[first:stop] - span.start - 1]
        self.total = cumulative_sums[-1]

    def get_sums(self) -> dict[Any, float]:
        """Return the sum of the added values inside each mask."""
        return {
            name: float(np.diff(self.totals[np.searchsorted(self.positions, edges)])[::2].sum())
            for name, edges in self.edges.items()
        }


def _compute_otsu_thresholds(
    image: Image, rules: PredictionRules, scale: ProbabilityScale
) -> list[float]:
    """Return the Otsu threshold of each channel, as a probability. It reads `image` once more."""
    from skimage.filters import threshold_otsu

    counts = np.zeros((image.channels, _OTSU_BINS))
    for channel, _, values, _ in iter_channel_chunks(image, rules):
        counts[channel] += np.histogram(
            scale.to_probabilities(values).clip(0, 1), _OTSU_BINS, (0, 1)
        )[0]
    upper_edges = np.arange(1, _OTSU_BINS + 1) / _OTSU_BINS
    # Otsu's method needs at least two non-empty bins.
    return [
        float(threshold_otsu(hist=(c, upper_edges))) if np.count_nonzero(c) > 1 else 0.5
        for c in counts
    ]


def _compute_label_fit(thresholded: Segmentation, label_image: Image, by_argmax: bool) -> LabelFit:
    """Return the agreement of `thresholded` with the saved `label_image`.

    Each label is checked separately, since a mirrored tumour is a small part of a symmetric organ.
    """
    placement = find_placement(
        label_image.geometry, thresholded.geometry, GeometryRules.model_construct()
    )
    saved_labels = read_labels(label_image, expected=range(1 << 16)).map_masks(
        placement.transform_mask
    )
    foreground, patterns = thresholded.merge_labels(thresholded.masks), set()
    is_acceptable = True
    mismatch_count = (foreground - saved_labels.merge_labels(saved_labels.masks)).count
    for label, mask in saved_labels.masks.items():
        if by_argmax:
            agreeing = mask & thresholded.masks.get(label, Mask())
        else:
            # Each label must correspond to a distinct combination of regions.
            inside = {
                n: 2 * (mask & region).count > mask.count for n, region in thresholded.masks.items()
            }
            agreeing = mask & foreground
            for n, region in thresholded.masks.items():
                agreeing = agreeing & region if inside[n] else agreeing - region
            is_acceptable &= (pattern := tuple(inside.values())) not in patterns
            patterns.add(pattern)
        is_acceptable &= agreeing.count >= _MIN_AGREEMENT_FRACTION * mask.count
        mismatch_count += mask.count - agreeing.count
    return LabelFit(is_acceptable, -mismatch_count)
