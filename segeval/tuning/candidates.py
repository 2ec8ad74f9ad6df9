"""The post-processing steps that `tune` tries, and their scores on one case."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from segeval.kernels import Floats
from segeval.masks.label_edits import list_member_labels
from segeval.masks.mask import Mask
from segeval.masks.postprocessing import Components, PostprocessRules, postprocess
from segeval.masks.segmentation import Side
from segeval.metrics.batch import split_into_batches
from segeval.metrics.pair import Pair
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.rows import build_row_columns, compute_rows

THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9)
_CLOSING_RADII_VOXELS = (2, 5)
_SMOOTHING_SIGMAS_VOXELS = (1, 2)
_MAX_RADIUS_MM = 100  # the largest that `PostprocessRules` accepts
_TOP_COUNTS = (3, 2, 1)
_NO_STEP = PostprocessRules()
_KEEP_LARGEST = PostprocessRules(keep_largest=1)


class Steps(NamedTuple):
    """One choice from a `SearchSpace`. Index 0 is no step."""

    keeps_largest_foreground: bool
    shape_indices: tuple[int, ...]  # by structure
    filter_indices: tuple[int, ...]

    @classmethod
    def without_steps(cls, structure_count: int) -> Steps:
        return cls(False, (0,) * structure_count, (0,) * structure_count)

    @property
    def is_empty(self) -> bool:
        return self == Steps.without_steps(len(self.shape_indices))

    def get_scores(self, scores: Floats) -> Floats:
        """Reduce `scores` of case × `score_candidates` to this choice, as case × structure."""
        structures = np.arange(len(self.shape_indices))
        variant = scores[:, :, int(self.keeps_largest_foreground)]
        return variant[:, structures, list(self.shape_indices), list(self.filter_indices)]


@dataclass(frozen=True)
class SearchSpace:
    """Each structure may have one step that changes its shape, and then one that removes components.

    Both lists start with no step, and go from mild to strong.
    """

    shapes: Sequence[PostprocessRules]
    filters: Sequence[PostprocessRules]

    @classmethod
    def for_nnunet(cls) -> SearchSpace:
        return cls([_NO_STEP], [_NO_STEP, _KEEP_LARGEST])

    @classmethod
    def for_cohort(
        cls, spacing_mm: float, voxel_mm3: float, max_volume_mm3: float, has_probabilities: bool
    ) -> SearchSpace:
        """Scale the steps to a cohort's finest spacing, voxel volume and largest predicted volume."""
        unit_mm = float(f"{spacing_mm:.1g}")

        def scale_length(voxels: int) -> float:
            return min(float(f"{voxels * unit_mm:.2g}"), _MAX_RADIUS_MM)

        shapes = [
            *(PostprocessRules(threshold=t) for t in (THRESHOLDS if has_probabilities else ())),
            PostprocessRules(fill_holes=True),
            *(PostprocessRules(close_mm=scale_length(n)) for n in _CLOSING_RADII_VOXELS),
            *(PostprocessRules(smooth_mm=scale_length(n)) for n in _SMOOTHING_SIGMAS_VOXELS),
        ]
        volumes_mm3 = [
            float(f"{digit}e{exponent}") for exponent in range(-27, 28) for digit in (1, 3)
        ]
        filters = [
            *(
                PostprocessRules(min_volume_mm3=v)
                for v in volumes_mm3
                if voxel_mm3 < v <= max_volume_mm3
            ),
            *(PostprocessRules(keep_largest=count) for count in _TOP_COUNTS),
        ]
        return cls([_NO_STEP, *shapes], [_NO_STEP, *filters])

    def get_keys(self, steps: Steps, index: int) -> dict[str, Any]:
        """Return the `postprocess` keys that `steps` give structure `index`."""
        shape, size = (
            self.shapes[steps.shape_indices[index]],
            self.filters[steps.filter_indices[index]],
        )
        return shape.model_dump(exclude_defaults=True) | size.model_dump(exclude_defaults=True)


def score_candidates(case: AlignedCase, space: SearchSpace) -> Floats:
    """Return the protocol's first metric as structure × `keep_largest_foreground` × shape × filter.

    Each structure is processed as if no other had a step.
    """
    scores = np.full((len(case.structures), 2, len(space.shapes), len(space.filters)), np.nan)
    columns = build_row_columns(case.protocol, is_prediction_missing=case.is_withheld)[:1]
    generator = _CandidateGenerator(case, space)
    for index, name in enumerate(case.structures):
        if not case.is_annotated(name):
            continue
        raw_pair, pairs = case.build_pair(name), list[Pair]()
        pair_indices: dict[bytes, int] = {}  # most steps give one of a few masks
        cells = []
        for mask in generator.iter_masks(name):
            cells.append(pair_indices.setdefault(mask.edges.tobytes(), len(pairs)))
            if cells[-1] == len(pairs):
                pairs.append(case.replace_prediction(raw_pair, mask))
        values = np.concatenate([compute_rows(b, columns, ()) for b in split_into_batches(pairs)])
        scores[index] = values[cells].reshape(scores.shape[1:])
    return scores


class _CandidateGenerator:
    """Generates the masks that the steps of `space` give each structure of `case`."""

    def __init__(self, case: AlignedCase, space: SearchSpace) -> None:
        self._case, self._space = case, space
        self._prediction, self._members = case.sides[Side.PREDICTION], case.predicted_members
        self._foreground = self._prediction.merge_labels(list_member_labels(self._members))
        self._largest_foreground = postprocess(self._foreground, case.domain, _KEEP_LARGEST)

    def iter_masks(self, name: str) -> Iterator[Mask]:
        """Yield the masks of structure `name` in the order of `score_candidates`."""
        raw_mask, blocked = (
            self._prediction.merge_labels(self._members[name]),
            self._find_blocked(name),
        )
        cache: dict[tuple[int, bytes], list[Mask]] = {}
        for keeps_largest_foreground in (False, True):
            for shape_index, shape in enumerate(self._space.shapes):
                mask, kept = raw_mask, self._largest_foreground
                if thresholded := self._case.thresholded.get(shape.threshold or 0):
                    mask = thresholded.merge_labels(self._members[name]) - blocked
                    if keeps_largest_foreground:
                        foreground = (self._foreground - raw_mask) | mask
                        kept = postprocess(foreground, self._case.domain, _KEEP_LARGEST)
                mask = mask & kept if keeps_largest_foreground else mask
                if (key := (shape_index, mask.edges.tobytes())) not in cache:
                    shaped = postprocess(mask, self._case.domain, shape)
                    cache[key] = self._filter_mask(
                        shaped, blocked if shape.may_add_voxels else Mask()
                    )
                yield from cache[key]

    def _find_blocked(self, name: str) -> Mask:
        """Return the voxels that structure `name` cannot gain, as a disjoint structure has them."""
        if self._prediction.may_overlap:
            return Mask()
        labels = set(self._members[name])
        related = {n: other for n, other in self._members.items() if not labels.isdisjoint(other)}
        return self._foreground - self._prediction.merge_labels(list_member_labels(related))

    def _filter_mask(self, mask: Mask, blocked: Mask) -> list[Mask]:
        """Return `mask` under each filter and without `blocked`, building equal results once."""
        if not mask:
            return [mask] * len(self._space.filters)
        components = Components(mask, self._case.domain, _NO_STEP.connectivity)
        by_selection: dict[bytes, Mask] = {}
        masks = []
        for rules in self._space.filters:
            if (key := components.select_components(rules).tobytes()) not in by_selection:
                by_selection[key] = components.filter_components(rules) - blocked
            masks.append(by_selection[key])
        return masks
