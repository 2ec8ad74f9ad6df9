"""Matching of predicted lesions to reference lesions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segeval.kernels import Bools, Floats, Ints
from segeval.masks.domain import Domain
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Side
from segeval.metrics.lesions.rules import LesionRules
from segeval.metrics.lesions.splitting import Lesions, split_into_lesions


class LesionCounts(NamedTuple):
    """The numbers of matched reference lesions, false positive lesions and missed reference lesions."""

    tp: int
    fp: int
    fn: int


@dataclass(frozen=True)
class Matching:
    """The lesions of both sides of a `Pair`, and the matches between them."""

    prediction: Lesions
    reference: Lesions
    # One entry per match: the indices of its two lesions, and the voxel count of their intersection.
    reference_index: Ints
    prediction_index: Ints
    shared: Ints
    is_counted: Bools  # per reference lesion: larger than `min_volume_mm3`
    is_duplicate: Bools  # per predicted lesion: unmatched, but exempt by `duplicates: ignore`

    def _sum_per_reference(self, match_values: Ints) -> Floats:
        """Sum `match_values`, one per matched pair, by reference lesion."""
        return np.bincount(self.reference_index, match_values, len(self.is_counted))  # type: ignore[return-value]

    @cached_property
    def is_matched(self) -> Bools:
        """Per reference lesion: whether it has a match, even if it is too small to count."""
        return np.bincount(self.reference_index, minlength=len(self.is_counted)) > 0

    @cached_property
    def is_false_positive(self) -> Bools:
        """Per predicted lesion: whether it has no match and is not an ignored duplicate."""
        match_counts = np.bincount(self.prediction_index, minlength=len(self.prediction.ids))
        return (match_counts == 0) & ~self.is_duplicate

    @property
    def is_found(self) -> Bools:
        """Per reference lesion: whether it counts and has a match."""
        return self.is_counted & self.is_matched

    @property
    def is_missed(self) -> Bools:
        """Per reference lesion: whether it counts and has no match."""
        return self.is_counted & ~self.is_matched

    @cached_property
    def dice(self) -> Floats:
        """The Dice of each reference lesion with the union of its matched predicted lesions."""
        predicted_sizes = self._sum_per_reference(self.prediction.sizes[self.prediction_index])
        return 2 * self._sum_per_reference(self.shared) / (self.reference.sizes + predicted_sizes)

    @property
    def iou(self) -> Floats:
        """The IoU of each reference lesion with the union of its matched predicted lesions."""
        return self.dice / (2 - self.dice)

    @cached_property
    def counts(self) -> LesionCounts:
        outcome_masks = (self.is_found, self.is_false_positive, self.is_missed)
        return LesionCounts(*(int(outcome_mask.sum()) for outcome_mask in outcome_masks))

    def iter_matched_masks(self) -> Iterator[tuple[Mask, dict[int, Mask]]]:
        """Yield `(matched prediction mask, {reference lesion index: mask})` per distinct match.

        Reference lesions that are too small to count, or identical to their match, are skipped.
        """
        is_selected = self.is_found & (self.dice < 1)
        is_used = is_selected[self.reference_index]
        is_used_run = np.isin(self.prediction.runs.labels, self.prediction_index[is_used])
        prediction_masks = self.prediction.runs.filter_runs(is_used_run).to_masks()
        reference_masks = self.reference.runs.filter_runs(
            is_selected[self.reference.runs.labels]
        ).to_masks()
        matches_by_lesion: dict[int, list[int]] = {lesion: [] for lesion in reference_masks}
        index_pairs = np.column_stack([self.reference_index, self.prediction_index])[is_used]
        for lesion, predicted_lesion in index_pairs.tolist():
            matches_by_lesion[lesion].append(predicted_lesion)
        lesions_by_match = defaultdict[tuple[int, ...], dict[int, Mask]](dict)
        for lesion, mask in reference_masks.items():
            lesions_by_match[tuple(matches_by_lesion[lesion])][lesion] = mask
        for predicted_indices, lesions in lesions_by_match.items():
            yield Mask.union([prediction_masks[index] for index in predicted_indices]), lesions


def match_lesions(
    prediction: Mask,
    reference: Mask,
    domain: Domain,
    rules: LesionRules,
    labels: tuple[LabelledRuns, LabelledRuns] | None,
    bridges: Sequence[tuple[Lesions, Lesions]] = (),
) -> Matching:
    """Split `prediction` and `reference` into lesions and match them according to `rules`.

    `labels` holds the two label maps if labels identify instances. `bridges` holds the lesions of
    each structure in `rules.joined_by`. All tuples are ordered `(prediction, reference)`.
    """
    predicted_lesions = split_into_lesions(
        prediction, Side.PREDICTION, domain, rules, labels and labels[0]
    )
    reference_lesions = split_into_lesions(
        reference, Side.REFERENCE, domain, rules, labels and labels[1]
    )
    for prediction_bridge, reference_bridge in bridges:
        predicted_lesions = predicted_lesions.merge_by_contact(prediction_bridge, domain)
        reference_lesions = reference_lesions.merge_by_contact(reference_bridge, domain)
    ref_index, pred_index, intersections = reference_lesions.runs.count_overlaps(
        predicted_lesions.runs
    )
    is_duplicate = np.zeros(len(predicted_lesions.ids), bool)
    if rules.matching != "overlap":
        size_sums = reference_lesions.sizes[ref_index] + predicted_lesions.sizes[pred_index]
        scores = (
            intersections / (size_sums - intersections)
            if rules.matching == "iou"
            else 2 * intersections / size_sums
        )
        candidates = np.flatnonzero(scores >= rules.threshold)
        assign = assign_greedily if rules.assignment == "greedy" else assign_optimally
        scores = (1 + scores) / 2 if rules.assignment == "most" else scores
        selected = candidates[
            assign(ref_index[candidates], pred_index[candidates], scores[candidates])
        ]
        is_duplicate[pred_index[candidates]] = rules.duplicates == "ignore"
        is_duplicate[pred_index[selected]] = False
        ref_index, pred_index = ref_index[selected], pred_index[selected]
        intersections = intersections[selected]
    elif rules.dilation:
        dilated_ref_index, dilated_pred_index, _ = reference_lesions.dilated_runs.count_overlaps(
            predicted_lesions.runs
        )
        prediction_count = len(predicted_lesions.ids)
        padded_intersections = np.zeros(len(dilated_ref_index), np.int64)
        padded_intersections[
            np.searchsorted(
                dilated_ref_index * prediction_count + dilated_pred_index,
                ref_index * prediction_count + pred_index,
            )
        ] = intersections
        ref_index, pred_index = dilated_ref_index, dilated_pred_index
        intersections = padded_intersections
    is_counted = reference_lesions.sizes * domain.voxel_mm3 > rules.min_volume_mm3
    return Matching(
        predicted_lesions,
        reference_lesions,
        ref_index,
        pred_index,
        intersections,
        is_counted,
        is_duplicate,
    )


def _find_isolated_candidates(rows: Ints, columns: Ints) -> Bools:
    """Return a mask of the candidates that share neither row nor column with another."""
    return (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)


def assign_greedily(rows: Ints, columns: Ints, scores: Floats) -> Bools:
    """Return a mask of the one-to-one candidates selected in descending order of `scores`.

    Candidate `i` matches `rows[i]` with `columns[i]`. Ties go to the earlier candidate.
    """
    is_selected = _find_isolated_candidates(rows, columns)
    conflicting = np.flatnonzero(~is_selected)
    conflicting = conflicting[np.argsort(-scores[conflicting], kind="stable")]
    used_rows, used_columns = set(), set()
    for index, row, column in np.column_stack(
        [conflicting, rows[conflicting], columns[conflicting]]
    ).tolist():
        if row not in used_rows and column not in used_columns:
            used_rows.add(row)
            used_columns.add(column)
            is_selected[index] = True
    return is_selected


def assign_optimally(rows: Ints, columns: Ints, scores: Floats) -> Bools:
    """Return a mask of the one-to-one candidates that maximise the sum of `scores`, each at most 1.

    Candidate `i` matches `rows[i]` with `columns[i]`. Each connected component of the candidate
    graph is solved separately.
    """
    from scipy.sparse import coo_array, csgraph

    is_selected = _find_isolated_candidates(rows, columns)
    conflicting = np.flatnonzero(~is_selected)
    if not len(conflicting):
        return is_selected
    endpoints = rows[conflicting], columns[conflicting] + rows.max() + 1
    graph = coo_array((scores[conflicting], endpoints), shape=(endpoints[1].max() + 1,) * 2)
    component_ids = csgraph.connected_components(graph, directed=False)[1][endpoints[0]]
    order = np.argsort(component_ids, kind="stable")
    for members in np.split(conflicting[order], np.flatnonzero(np.diff(component_ids[order])) + 1):
        row, column = (
            np.unique(indices[members], return_inverse=True)[1] for indices in (rows, columns)
        )
        # Each row gets a dummy column of score 0, so that it may stay unmatched.
        dummy_columns = np.arange(row.max() + 1)
        costs = np.append(2 - scores[members], np.full(len(dummy_columns), 2.0))
        cells = np.append(row, dummy_columns), np.append(column, column.max() + 1 + dummy_columns)
        matrix = coo_array((costs, tuple(cell.astype(np.int32) for cell in cells))).tocsr()
        is_selected[members] = csgraph.min_weight_full_bipartite_matching(matrix)[1][row] == column
    return is_selected
