"""The voxels of one channel that may be lesions, with their probabilities."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError, SuggestedFix
from segeval.kernels import Ints
from segeval.masks.components import label_components
from segeval.masks.labelled import validate_run_count
from segeval.masks.mask import Index, Mask, pack_key
from segeval.masks.voxels import Voxels
from segeval.probabilities.chunks import ChannelChunk
from segeval.protocol.input_sections import PredictionRules

# The defaults of PI-CAI's baseline.
_PEAK_TO_THRESHOLD_RATIO, _MAX_DISCARDED_VOXELS = 2.5, 10
_ROUNDING_TOLERANCE = 1e-3


def _convert_to_keys(indices: Ints, shape: Index) -> Ints:
    """Return the keys of the flat Fortran-order `indices` of an array of `shape`."""
    rows = indices // shape[0]
    slices = rows // shape[1]
    return np.asarray(pack_key(indices - rows * shape[0], rows - slices * shape[1], slices))


class CandidateCollector:
    """Collects the voxels of one channel that may be foreground, from streamed probabilities.

    It keeps those that `rules.candidates` selects or, if that is unset, those of at least
    `min_probability`.
    """

    def __init__(self, rules: PredictionRules, min_probability: float) -> None:
        self.rule = rules.candidates
        self.threshold: Any = 0.0 if self.rule else min_probability * (1 - _ROUNDING_TOLERANCE)
        self.parts: list[tuple[Ints, NDArray[Any]]] = []  # flat indices and probabilities
        self.count, self.prune_count = 0, 1 << 20

    def add(self, chunk: ChannelChunk) -> None:
        """Keep the positive voxels of `chunk` that reach the threshold.

        Under the `peaks` rule the threshold rises with the maximum, and kept voxels are pruned
        periodically. The voxel count is checked by `validate_run_count`.
        """
        if chunk.upper_bound <= 0 or chunk.upper_bound < self.threshold:
            return
        if self.rule == "peaks":
            self.threshold = max(self.threshold, chunk.values.max() / _PEAK_TO_THRESHOLD_RATIO)
            if self.count > self.prune_count:  # low values collected before the first peak
                self.parts = self._filter_by_threshold()
                self.count = sum(len(indices) for indices, _ in self.parts)
                self.prune_count = max(self.prune_count, 2 * self.count)
        indices = np.flatnonzero(
            chunk.values >= self.threshold if self.threshold else chunk.values > 0
        )
        if not len(indices):
            return
        self.count += len(indices)
        validate_run_count(self.count)
        self.parts.append((indices + chunk.span.start, chunk.values[indices]))

    def _filter_by_threshold(self) -> list[tuple[Ints, NDArray[Any]]]:
        return [
            (indices[values >= self.threshold], values[values >= self.threshold])
            for indices, values in self.parts
        ]

    def get_voxels(self, shape: Index) -> Voxels:
        """Return the packed keys and the values of the voxels that reach the final threshold.

        `shape` is the image's stored shape, by which flat Fortran-order indices become keys.
        """
        parts = [
            Voxels(_convert_to_keys(indices, shape), values)
            for indices, values in self._filter_by_threshold()
        ]
        return Voxels(*map(np.concatenate, zip((Mask().edges, np.empty(0)), *parts, strict=True)))

    def build_lesion_mask(self, voxels: Voxels) -> Mask:
        """Return the mask of `voxels`, without small components under the rule `peaks`.

        Under the other rule, raises `InputError` if there are more distinct values than components.
        """
        parts = label_components(Mask.from_keys(voxels.keys), (0, 1, 2), 3)
        if self.rule == "peaks":
            sizes = np.bincount(parts.labels, parts.lengths)
            return Mask(parts.filter_runs(sizes[parts.labels] > _MAX_DISCARDED_VOXELS).edges)
        if len(np.unique(voxels.values)) > parts.labels.max(initial=0):
            raise InputError(
                "has more values than lesions, so it is a softmax map and no detection map.",
                SuggestedFix.from_settings("prediction.candidates=peaks"),
            )
        return Mask(parts.edges)
