"""A probability map as a stream of chunks, each within one channel."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, log, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.io.image import Image
from segeval.io.labels import NotLabelMapError
from segeval.io.value_profile import PROBABILITY_TOLERANCE
from segeval.masks.encoding import iter_array_slabs
from segeval.masks.mask import Index
from segeval.protocol.input_sections import PredictionRules


class ChannelChunk(NamedTuple):
    """The values of consecutive voxels of one channel."""

    channel: int
    span: slice  # voxel indices in the flattened volume
    values: NDArray[Any]
    upper_bound: float = inf  # no value is greater


def iter_channel_chunks(image: Image, rules: PredictionRules) -> Iterator[ChannelChunk]:
    """Yield the values of `image` as floats, in storage order, one channel after another.

    Raises `NotLabelMapError` on NaN, or on values outside [0, 1] if `rules.kind` is probabilities.
    """
    size, position = prod(image.geometry.shape), 0
    for slab in image.slabs():
        values = image.scaling.scale_values(slab) if image.scaling else slab
        values = values.astype(np.result_type(values.dtype, np.float32), copy=False)
        low, high = values.min(), values.max()
        if np.isnan(high):
            raise NotLabelMapError("holds NaN voxels. Check the model's output.")
        if (
            rules.kind == "probabilities"
            and not -PROBABILITY_TOLERANCE <= low <= high <= 1 + PROBABILITY_TOLERANCE
        ):
            raise NotLabelMapError(
                f"holds values from {low:.6g} to {high:.6g}, which are not probabilities. Scale them "
                "to 0–1, or set prediction.kind to logits or labels."
            )
        while len(values):
            channel, start = divmod(position, size)
            part, values = values[: size - start], values[size - start :]
            position += len(part)
            yield ChannelChunk(channel, slice(start, start + len(part)), part, high)


class ProbabilityScale:
    """The conversion between stored values and probabilities.

    Sigmoid logits are compared without converting them.
    """

    def __init__(self, image: Image, rules: PredictionRules, is_softmax: bool) -> None:
        """For softmax logits, read all of `image` to compute each voxel's log-sum-exp."""
        self.is_sigmoid = rules.kind == "logits" and not is_softmax
        self.log_total = None  # per voxel, the log of the softmax denominator
        if rules.kind == "logits" and is_softmax:
            # Pages are touched only as voxels arrive, so a corrupt shape commits no memory.
            self.log_total = np.empty(prod(image.geometry.shape))
            for channel, span, values, _ in iter_channel_chunks(image, rules):
                total = self.log_total[span]
                np.logaddexp(total if channel else -np.inf, values, out=total, dtype=float)

    def convert_threshold(self, probability: float) -> float:
        """Return `probability` in the units of `to_comparable`: its logit for sigmoid logits."""
        return log(probability / (1 - probability)) if self.is_sigmoid else probability

    def to_comparable(self, chunk: ChannelChunk) -> ChannelChunk:
        """Return `chunk` with softmax applied if needed. Sigmoid logits and probabilities are unchanged."""
        if self.log_total is None:
            return chunk
        values = np.exp(chunk.values - self.log_total[chunk.span])
        return ChannelChunk(chunk.channel, chunk.span, values)

    def to_probabilities(self, comparable: NDArray[Any]) -> NDArray[Any]:
        """Convert values returned by `to_comparable` to probabilities."""
        return 0.5 + 0.5 * np.tanh(comparable / 2, dtype=float) if self.is_sigmoid else comparable

    def to_probability_chunk(self, comparable: ChannelChunk, label: int) -> ChannelChunk:
        """Convert a chunk returned by `to_comparable` to the probabilities of `label`."""
        upper_bound = 1.0 if self.is_sigmoid else comparable.upper_bound
        values = self.to_probabilities(comparable.values)
        return ChannelChunk(label, comparable.span, values, upper_bound)


class Argmax:
    """A streaming argmax: the maximum so far and its channel, per voxel of the flattened volume."""

    def __init__(self, shape: Index, channels: int) -> None:
        self.channel_indices = np.zeros(prod(shape), np.min_scalar_type(channels))
        self.max_values: NDArray[Any] = np.empty(0)

    def add(self, chunk: ChannelChunk) -> None:
        """Update the maximum with `chunk`. Channel 0 must come first; a tie keeps the earlier
        channel.
        """
        if chunk.channel == chunk.span.start == 0:
            self.max_values = np.empty(len(self.channel_indices), chunk.values.dtype)
        max_values = self.max_values[chunk.span]
        if chunk.channel == 0:
            max_values[:] = chunk.values
        elif (is_greater := chunk.values > max_values).any():
            np.maximum(max_values, chunk.values, out=max_values)
            self.channel_indices[chunk.span][is_greater] = chunk.channel

    def slabs(self) -> Iterator[NDArray[Any]]:
        """Yield the channel index of each voxel, in the form of `Image.slabs`."""
        return iter_array_slabs(self.channel_indices)
