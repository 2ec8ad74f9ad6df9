"""The connected components of each error type of one structure, for display."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.aggregation.formatting import format_length, format_magnitude
from segeval.analysis.error_types import ErrorClassifier, ErrorType
from segeval.analysis.grades import Criterion, WorstScore
from segeval.kernels import Floats, Ints
from segeval.masks.components import label_components
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, pack_key, unpack_keys
from segeval.metrics.pair import Pair
from segeval.surfaces.distances import measure_nearest
from segeval.surfaces.surface import find_border

_AXIS_OFFSETS = pack_key(1, 0, 0), pack_key(0, 1, 0), pack_key(0, 0, 1)
_FOCUS_FRACTION = 0.75  # the radius in which a view is centred, as a fraction of the distance
_DISTANCE_TOLERANCE = 0.999  # relative; a stored score is rounded
_MAX_CANDIDATES = 8  # the components with the most distant voxels, whose gain is estimated
_TIE_BREAK_GAIN = 1e-9  # relative, per distant voxel
_UNMATCHED_TYPES = (ErrorType.ISLAND, ErrorType.MISSED_COMPONENT)
_NOUNS = {
    ErrorType.CONFUSION: "part (wrong label)",
    ErrorType.ISLAND: "island",
    ErrorType.MISSED_COMPONENT: "component",
    ErrorType.HOLE: "cavity",
    ErrorType.END: "end",
    ErrorType.BOUNDARY: "boundary layer",
    ErrorType.REGION: "region",
}


class ErrorComponent(NamedTuple):
    """A connected component of false positives, or of false negatives, of one type."""

    mask: Mask
    is_false_positive: bool
    error_type: ErrorType
    volume_ml: float
    distance: float | None  # to the other border: the minimum for an island, else the maximum
    voxel: list[int]  # the index on which to centre a view

    @property
    def is_island(self) -> bool:
        return self.error_type in _UNMATCHED_TYPES

    def format_description(self, unit: str) -> str:
        """Return a caption such as "a false island of 2 ml, 4 mm away". `unit` is the length unit."""
        kind = ("false " if self.is_false_positive else "missed ") + _NOUNS[self.error_type]
        size = f"{self.mask.count:,} {unit}" + "s" * (self.mask.count > 1)
        if unit == "mm":
            size = f"{format_magnitude(self.volume_ml)} ml"
        if not self.distance:
            return f"a {kind} of {size}"
        distance_text = format_length(self.distance, unit)
        if self.is_island:
            return f"a {kind} of {size}, {distance_text} away"
        return f"a {kind} of {size}, up to {distance_text} off"


class _ComponentTable(NamedTuple):
    """The error components of one pair, indexed by descending size."""

    runs: LabelledRuns  # labelled by component index
    sizes: Ints  # in voxels
    mask_indices: Ints  # into `ErrorAnalysis.masks`


class _BorderVoxels(NamedTuple):
    """The border voxels that lie in, or share a face with, an error component."""

    component_indices: Ints
    keys: Ints
    distances: Floats  # to the other border; all positive


@dataclass(frozen=True)
class ErrorAnalysis:
    """The error components of one pair of masks, indexed by descending size.

    Distances are between border voxels, regardless of the protocol's surface method.
    """

    pair: Pair
    classifier: ErrorClassifier  # of the pair's case
    only_type: ErrorType | None = None  # restricts the components and `masks`

    @cached_property
    def masks(self) -> dict[tuple[ErrorType, bool], Mask]:
        """The false voxels by type and by whether they are false positives."""
        errors = self.classifier.classify_pair(self.pair)
        masks_by_side = {True: errors.false_positives, False: errors.false_negatives}
        return {
            (error_type, is_false_positive): mask
            for is_false_positive, masks in masks_by_side.items()
            for error_type, mask in masks.items()
            if self.only_type in (None, error_type)
        }

    @cached_property
    def _borders(self) -> list[Mask]:
        """The border voxels of the prediction and of the reference."""
        pair = self.pair
        return [find_border(mask, pair.domain) for mask in (pair.prediction, pair.reference)]

    @cached_property
    def distances(self) -> tuple[Ints, Floats]:
        """The sorted keys of both borders' voxels, and each voxel's distance to the other border."""
        if not all(borders := self._borders):
            return np.empty(0, np.int64), np.empty(0)
        keys = (borders[0] | borders[1]).to_keys()
        values = np.zeros(len(keys))
        for target in borders:
            is_off_target = ~target.contains(keys)
            values[is_off_target] = measure_nearest(keys[is_off_target], target, self.pair.domain)
        return keys, values

    @property
    def max_distance(self) -> float:
        """The largest distance from a border voxel to the other border, or 0 if there is none."""
        return float(self.distances[1].max(initial=0))

    @cached_property
    def _components(self) -> _ComponentTable:
        typed_runs = LabelledRuns.from_masks(dict(enumerate(self.masks.values())))
        labels = label_components(typed_runs, self.pair.domain.axes, 3).labels - 1
        sizes = np.bincount(labels, typed_runs.lengths).astype(np.int64)
        mask_indices = np.empty_like(sizes)
        mask_indices[labels] = typed_runs.labels
        order = np.argsort(-sizes, kind="stable")
        runs = LabelledRuns(typed_runs.edges, np.argsort(order)[labels])
        return _ComponentTable(runs, sizes[order], mask_indices[order])

    def __len__(self) -> int:
        return len(self._components.sizes)

    @cached_property
    def _border_voxels(self) -> _BorderVoxels:
        (keys, distances), runs = self.distances, self._components.runs
        keys, distances = keys[distances > 0], distances[distances > 0]
        component_indices = np.full(len(keys), -1)
        # Check the 6 neighbours too: the border of a missed cavity is a true positive, and its
        # distance is caused by the adjacent error component.
        for step in (0, *_AXIS_OFFSETS, *(-offset for offset in _AXIS_OFFSETS)):
            pending = np.flatnonzero(component_indices < 0)
            edge_indices = np.searchsorted(runs.edges, keys[pending] + step, side="right")
            is_inside = (edge_indices & 1).astype(bool)
            component_indices[pending[is_inside]] = runs.labels[edge_indices[is_inside] >> 1]
        is_kept = component_indices >= 0
        return _BorderVoxels(component_indices[is_kept], keys[is_kept], distances[is_kept])

    def get_component(self, index: int) -> ErrorComponent:
        """Return the component at `index`, where 0 is the largest."""
        runs, sizes, mask_indices = self._components
        error_type, is_false_positive = list(self.masks)[mask_indices[index]]
        mask, spacing = Mask(runs.filter_runs(runs.labels == index).edges), self.pair.domain.spacing
        border = self._border_voxels
        is_in_component = border.component_indices == index
        keys, distances = border.keys[is_in_component], border.distances[is_in_component]
        if not len(distances):
            distance, focus_mask = None, mask
        elif error_type in _UNMATCHED_TYPES:
            distance, focus_mask = float(distances.min()), mask
        else:
            # A thin rim can join many errors into one component, so focus near its furthest voxel.
            distance = float(distances.max())
            furthest_voxel = np.concatenate(unpack_keys(keys[[distances.argmax()]]))
            radius = np.ceil(_FOCUS_FRACTION * distance / np.array(spacing)).astype(int)
            focus_mask = mask & Mask.from_box(
                (furthest_voxel - radius).tolist(), (furthest_voxel + radius + 1).tolist()
            )
        volume_ml = float(sizes[index] * self.pair.voxel_ml)
        voxel = find_central_voxel(focus_mask, spacing)
        return ErrorComponent(mask, is_false_positive, error_type, volume_ml, distance, voxel)

    def find_dominant_component(self, score: WorstScore) -> int | None:
        """Return the index of the component that best explains `score`, or None if there is none.

        The gain in Dice is the fallback if no component bears on `score.criterion`.
        """
        if not len(self):
            return None
        weights: NDArray[Any] = np.zeros(0)
        if score.criterion == Criterion.LESIONS:
            weights = self._count_unmatched_voxels()
        elif score.criterion == Criterion.DISTANCE and len(self._border_voxels.keys):
            weights = self._estimate_distance_gains(score)
        return int((weights if weights.any() else self._compute_corrected_dice()).argmax())

    def _compute_corrected_dice(self) -> Floats:
        """Return, for each component, the Dice of the pair with only that component corrected."""
        _, sizes, mask_indices = self._components
        is_false_positive = np.array([flag for _, flag in self.masks])[mask_indices]
        tp, fp, fn, _ = self.pair.counts
        corrected_tp = tp + np.where(is_false_positive, 0, sizes)
        return 2 * corrected_tp / (2 * corrected_tp + fp + fn - sizes).clip(min=1)

    def _count_unmatched_voxels(self) -> NDArray[Any]:
        """Return, by component index, the number of voxels in missed or false lesions."""
        matching = self.pair.lesions
        sides = (
            (matching.reference.runs, matching.is_missed),
            (matching.prediction.runs, matching.is_false_positive),
        )
        unmatched = Mask.union(
            [Mask(runs.filter_runs(flags[runs.labels]).edges) for runs, flags in sides]
        )
        runs = self._components.runs.clip_to_mask(unmatched)
        return np.bincount(runs.labels, runs.lengths)

    def _estimate_distance_gains(self, score: WorstScore) -> Floats:
        """Return, by component index, the fall in `score.distance` if its distances were all 0.

        Only the border that determines the score counts. Unless `score.percentile_rule` names one
        or pools both, that is the border with the larger fraction of voxels at that distance.
        """
        component_indices, keys, distances = self._border_voxels
        threshold = _DISTANCE_TOLERANCE * min(score.distance, distances.max())
        if score.percentile_rule != "pooled":
            by_rule = dict(zip(("pred_to_ref", "ref_to_pred"), self._borders, strict=True))
            scored_border = by_rule.get(score.percentile_rule) or max(
                self._borders,
                key=lambda b: b.contains(keys[distances >= threshold]).sum() / b.count,
            )
            is_scored = scored_border.contains(keys)
            component_indices, distances = component_indices[is_scored], distances[is_scored]
        counts = np.bincount(component_indices[distances >= threshold])
        rank, gains = counts.sum(), counts * _TIE_BREAK_GAIN * threshold
        for index in np.argsort(-counts)[: min(np.count_nonzero(counts), _MAX_CANDIDATES)]:
            corrected = np.partition(np.where(component_indices == index, 0, distances), -rank)
            gains[index] += threshold - corrected[-rank]
        return gains


def find_central_voxel(mask: Mask, spacing: tuple[float, ...]) -> list[int]:
    """Return the index of the voxel of `mask` that is nearest to its centroid."""
    starts, lengths = np.column_stack(unpack_keys(mask.starts)), mask.ends - mask.starts
    centre = np.average(starts + np.outer((lengths - 1) / 2, [1, 0, 0]), axis=0, weights=lengths)
    starts[:, 0] = np.clip(round(centre[0]), starts[:, 0], starts[:, 0] + lengths - 1)
    return starts[np.linalg.norm((starts - centre) * spacing, axis=1).argmin()].tolist()
