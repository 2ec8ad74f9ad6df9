"""Calibration histograms accumulated from streamed probabilities and the reference."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.io.image import Image
from segeval.kernels import Bools
from segeval.masks.encoding import SLAB_BYTES, iter_value_changes
from segeval.masks.mask import Mask
from segeval.metrics.calibration_histogram import Calibration, CalibrationHistogram
from segeval.probabilities.chunks import Argmax, ChannelChunk, ProbabilityScale


class Target(NamedTuple):
    """The channels whose sum is calibrated against `reference`. Label 0 is the background."""

    labels: tuple[int, ...]
    reference: Mask
    scored: Mask  # the voxels that are not ignored


@dataclass(frozen=True)
class Targets:
    """The calibration targets of one case, on the prediction's grid."""

    structures: dict[str, Target]
    classes: list[Target]  # of the whole case, background first; empty unless a metric needs them
    has_top_label: bool  # whether to compute the histogram of each voxel's maximum probability
    has_ranks: bool  # whether to compute AUROC and average precision


class _TargetAccumulator:
    """Accumulates one target's histogram. Its masks are flattened, so a run may span many rows."""

    def __init__(self, target: Target, image: Image, bins: int) -> None:
        """Convert the masks of `target` to flat runs in the storage order of `image`."""
        self.labels, self.size = target.labels, prod(image.stored_shape)
        self.reference, self.scored = (
            _merge_adjacent_runs(
                mask.transpose(image.stored_axes).to_flat_edges(image.stored_shape)
            )
            for mask in (target.reference, target.scored)
        )
        # Index 0 holds the negative voxels and index 1 the positive ones.
        self.masks_by_outcome = [self.scored - self.reference, self.scored & self.reference]
        self.edges = [mask.edges for mask in self.masks_by_outcome]
        self.histogram, self.has_ranks = CalibrationHistogram(bins), False
        self.buffer: NDArray[Any] | None = None

    def add(self, chunk: ChannelChunk) -> None:
        """Add `chunk` to the channel sum, and update the histogram at the target's last channel."""
        values = chunk.values
        if self.has_ranks or len(self.labels) > 1:
            if self.buffer is None:
                self.buffer = np.zeros(self.size, values.dtype)
            self.buffer[chunk.span] += values
            values = self.buffer[chunk.span]
        if chunk.channel == max(self.labels, default=0):
            self.histogram.add(values, chunk.span.start, self.edges)
            if chunk.span.stop == self.size:
                self._compute_rank_metrics()

    def _compute_rank_metrics(self) -> None:
        """Release the buffered probabilities, first computing AUROC and average precision if requested."""
        probabilities, self.buffer = self.buffer, None
        if not (self.has_ranks and self.masks_by_outcome[1]):
            return
        assert probabilities is not None
        levels, counts = np.unique(
            probabilities[self._to_dense_flags(self.masks_by_outcome[1])], return_counts=True
        )
        # Negatives below the lowest positive are never misranked, so they need no sorting.
        negatives = probabilities[
            self._to_dense_flags(self.masks_by_outcome[0]) & (probabilities >= levels[0])
        ]
        negatives.sort()
        negatives_at_least = len(negatives) - negatives.searchsorted(levels)
        negatives_above = len(negatives) - negatives.searchsorted(levels, side="right")
        fractions, true_positives = counts / counts.sum(), counts[::-1].cumsum()[::-1]
        misranked_fraction = (
            float(fractions @ (negatives_at_least + negatives_above))
            / 2
            / max(self.histogram.counts[0].sum(), 1)
        )
        self.histogram.auroc = max(1 - misranked_fraction, 0.0)
        self.histogram.average_precision = min(
            float(fractions @ (true_positives / (true_positives + negatives_at_least))), 1.0
        )

    def _to_dense_flags(self, flat_mask: Mask) -> Bools:
        """Expand `flat_mask` to one Boolean per voxel of the flattened volume."""
        lengths = np.diff(flat_mask.edges, prepend=0, append=self.size)
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def _merge_adjacent_runs(edges: NDArray[np.int64]) -> Mask:
    """Return the mask of the flat `edges`, joining each run that ends where the next starts."""
    duplicates = np.flatnonzero(edges[1:] == edges[:-1])
    return Mask(np.delete(edges, np.append(duplicates, duplicates + 1)))


class Calibrator:
    """Collects calibration histograms from chunks of probabilities whose `channel` is their label.

    `argmax` is the decoder's accumulator, if it has one.
    """

    def __init__(self, targets: Targets, image: Image, bins: int, argmax: Argmax | None) -> None:
        """Create one accumulator per distinct target, shared between structures and classes.

        If the top label is needed and `argmax` is None, a two-class argmax is computed here.
        """
        self.targets, self.bins = targets, bins
        accumulators: dict[Any, _TargetAccumulator] = {}

        def get_accumulator(target: Target) -> _TargetAccumulator:
            key = (target.labels, target.reference.edges.tobytes(), id(target.scored))
            if key not in accumulators:
                accumulators[key] = _TargetAccumulator(target, image, bins)
            return accumulators[key]

        self.structures = {
            name: get_accumulator(structure_target)
            for name, structure_target in targets.structures.items()
        }
        self.classes = list(map(get_accumulator, targets.classes))
        for accumulator in self.structures.values():
            accumulator.has_ranks = targets.has_ranks
        self.accumulators = list(accumulators.values())
        # With a single channel p, the background's probability is 1 - p.
        self.adds_background = image.channels == 1 and any(0 in c.labels for c in self.accumulators)
        self._fallback_argmax = None
        if targets.has_top_label and not argmax:
            self._fallback_argmax = Argmax(image.stored_shape, 2)
        self.argmax = argmax or self._fallback_argmax

    def add(self, chunk: ChannelChunk) -> None:
        """Pass the probabilities in `chunk` to each accumulator whose target has that channel.

        For a single-channel image, the background is 1 - p. A target without channels gets zeros.
        """
        chunks = [chunk]
        if self.adds_background:
            chunks.insert(0, ChannelChunk(0, chunk.span, 1 - chunk.values.astype(float)))
        for channel_chunk in chunks:
            if self._fallback_argmax:
                self._fallback_argmax.add(channel_chunk)
            for accumulator in self.accumulators:
                if channel_chunk.channel in accumulator.labels:
                    accumulator.add(channel_chunk)
        for accumulator in self.accumulators if chunk.channel == 1 else ():
            if not accumulator.labels:  # no channel predicts this target, so its probability is 0
                accumulator.add(ChannelChunk(0, chunk.span, np.zeros_like(chunk.values)))

    def get_calibrations(self, scale: ProbabilityScale) -> dict[str, Calibration]:
        """Return the histograms by structure, after all chunks have been added."""
        classes = [accumulator.histogram for accumulator in self.classes]
        top_label = self._compute_top_label_histogram(scale) if self.targets.has_top_label else None
        return {
            name: Calibration(accumulator.histogram, classes, top_label)
            for name, accumulator in self.structures.items()
        }

    def _compute_top_label_histogram(self, scale: ProbabilityScale) -> CalibrationHistogram:
        """Return the histogram of each voxel's maximum probability, by whether its class is
        correct.
        """
        assert self.argmax
        max_values, histogram = self.argmax.max_values, CalibrationHistogram(self.bins)
        starts, argmax_labels = map(
            np.concatenate, zip(*iter_value_changes(self.argmax.slabs()), strict=True)
        )
        ends, correct = np.append(starts[1:], len(max_values)), Mask()
        for accumulator in self.classes:
            is_predicted = np.isin(argmax_labels, accumulator.labels)
            correct |= (
                Mask.from_runs(starts[is_predicted], ends[is_predicted])
                & accumulator.masks_by_outcome[1]
            )
        edges = [(self.classes[0].scored - correct).edges, correct.edges]
        for start in range(0, len(max_values), step := SLAB_BYTES // 4):
            chunk = ChannelChunk(0, slice(start, start + step), max_values[start : start + step])
            histogram.add(scale.to_comparable(chunk).values, start, edges)
        return histogram
