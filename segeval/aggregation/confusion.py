"""Confusion matrices, the accuracies computed from them, and detection of swapped labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from segeval.aggregation.confusion_batches import ConfusionBatch, iter_confusion_batches, sum_by_key
from segeval.aggregation.summary import ClassSummary
from segeval.csv_files import Block, CategoricalColumn
from segeval.findings import Code, Finding
from segeval.kernels import Bools, Floats, Ints
from segeval.masks.segmentation import EVERY_LABEL, Label, Side
from segeval.protocol.structures import BACKGROUND, Structure
from segeval.scoring.confusion import has_disjoint_labels
from segeval.scoring.scores import CaseScores
from segeval.stats.descriptive import compute_mean

ACCURACIES = ("pixel_accuracy", "class_weighted_accuracy", "mean_class_accuracy", "mean_iou")
_MERGE_BATCH_SIZE = 16  # pooled matrices held before they are merged, to bound memory


class ConfusionMatrices(NamedTuple):
    """A sparse stack of `matrix_count` confusion matrices, with entries sorted by their three indices."""

    names: list[str]  # the classes, sorted
    matrix_count: int
    matrix: Ints
    reference: Ints  # indices into `names`
    predicted: Ints
    voxels: Ints

    @classmethod
    def from_entries(
        cls, names: list[str], matrix_count: int, indices: Sequence[Ints], voxels: Ints
    ) -> ConfusionMatrices:
        """Sort the entries, and sum those with equal `indices`: (matrix, reference, predicted)."""
        matrix, reference, predicted = indices
        class_count = len(names)
        keys, totals = sum_by_key(
            (matrix * class_count + reference) * class_count + predicted,
            voxels,
        )
        rows = keys // class_count
        matrix = rows // class_count
        reference, predicted = rows - matrix * class_count, keys - rows * class_count
        return cls(names, matrix_count, matrix, reference, predicted, totals)

    @classmethod
    def merge_stacks(cls, stacks: Sequence[ConfusionMatrices]) -> ConfusionMatrices:
        """Return the sum of `stacks`, which have one `matrix_count`, over the union of their classes."""
        if len(stacks) == 1:
            return stacks[0]
        names, class_indices = _index_classes([stack.names for stack in stacks])
        *indices, voxels = np.hstack(
            [
                [stack.matrix, index[stack.reference], index[stack.predicted], stack.voxels]
                for stack, index in zip(stacks, class_indices, strict=True)
            ]
        )
        return cls.from_entries(names, stacks[0].matrix_count, indices, voxels)

    def pool_matrices(self, targets: Ints, target_count: int) -> ConfusionMatrices:
        """Return a stack of `target_count` matrices, in which matrix `i` is added to `targets[i]`."""
        indices = targets[self.matrix], self.reference, self.predicted
        return self.from_entries(self.names, target_count, indices, self.voxels)

    def sum_voxels(self, class_indices: Ints, where: Bools | bool = True) -> Floats:
        """Return matrix × class: the voxels of the entries `where`, grouped by `class_indices`."""
        shape = self.matrix_count, len(self.names)
        cells = self.matrix * shape[1] + class_indices
        sums = np.bincount(cells, self.voxels * where, shape[0] * shape[1])
        return sums.reshape(shape).astype(float, copy=False)


def _index_classes(name_lists: Sequence[Sequence[str]]) -> tuple[list[str], list[Ints]]:
    """Return the sorted union of `name_lists`, and each list as indices into that union."""
    names = sorted(set().union(*name_lists))
    get_index = dict(zip(names, range(len(names)), strict=True)).__getitem__
    return names, [np.fromiter(map(get_index, part), np.int64, len(part)) for part in name_lists]


@dataclass(frozen=True)
class ClassMapping:
    """Label-to-class mapping: the structures if no two share a label, else the reference labels."""

    class_by_label: Mapping[Side, Mapping[Label, str]]
    class_by_row_name: Mapping[str, str]  # structure names, by their name in `Rows.structures`
    are_structures: bool  # False if the classes are reference labels
    include_background: bool  # in the averages over classes

    @classmethod
    def from_structures(
        cls,
        structures: Mapping[str, Structure],
        row_names: Mapping[str, str],
        include_background: bool,
    ) -> ClassMapping:
        """Build the mapping for `structures`. `row_names` is `CohortLabels.row_names`."""
        if are_structures := has_disjoint_labels(structures):
            class_by_label = {
                side: {label: name for name, s in structures.items() for label in getattr(s, side)}
                for side in Side
            }
        else:
            single_label_structures = [
                s for s in structures.values() if len(s.reference) == len(s.prediction) == 1
            ]
            renumbered = {s.prediction[0]: str(s.reference[0]) for s in single_label_structures}
            class_by_label = {Side.REFERENCE: {}, Side.PREDICTION: renumbered}
        return cls(
            class_by_label,
            {row: name for name, row in row_names.items()},
            are_structures,
            include_background,
        )

    def _build_matrices(self, batch: ConfusionBatch) -> ConfusionMatrices:
        """Convert the counts by label in `batch` to one matrix by class for each of its cases."""
        names, (reference, predicted) = _index_classes(
            [self._get_class_names(side, batch) for side in Side]
        )
        indices = batch.case_indices, reference[batch.reference], predicted[batch.predicted]
        return ConfusionMatrices.from_entries(names, len(batch.case_names), indices, batch.voxels)

    def _get_class_names(self, side: Side, batch: ConfusionBatch) -> list[str]:
        """Return the class of each label that `batch` has on `side`."""
        labels = batch.labels[side]
        if batch.is_named:
            return [self.class_by_row_name.get(str(n), str(n)) if n else BACKGROUND for n in labels]
        name_by_label = self.class_by_label[side]
        default_name = name_by_label.get(EVERY_LABEL, BACKGROUND) if self.are_structures else None
        return [
            (name_by_label.get(label) or default_name or str(label)) if label else BACKGROUND
            for label in labels
        ]

    def _compute_accuracies(
        self, matrices: ConfusionMatrices, is_scored: Bools
    ) -> dict[str, list[float | None]]:
        """Return, for each of `ACCURACIES`, its value on each of `matrices`.

        `is_scored` has one flag per entry. Every voxel of an unscored entry counts as wrong for
        every class.
        """
        names, _, _, reference, predicted, _ = matrices
        true_positives = matrices.sum_voxels(reference, is_scored & (reference == predicted))
        reference_voxels, predicted_voxels = map(matrices.sum_voxels, (reference, predicted))
        unscored_reference = matrices.sum_voxels(reference, ~is_scored)
        unscored_voxels = unscored_reference.sum(axis=1, keepdims=True)
        unions = reference_voxels - unscored_reference + matrices.sum_voxels(predicted, is_scored)
        unions = unions + unscored_voxels - true_positives
        is_averaged = reference_voxels + predicted_voxels > 0
        if not self.include_background and BACKGROUND in names:
            is_averaged[:, names.index(BACKGROUND)] = False
        is_present = is_averaged & (reference_voxels > 0)

        def compute_ratios(where: Bools | bool) -> list[float | None]:
            sums = (a.sum(axis=1, where=where).tolist() for a in (true_positives, reference_voxels))
            return [
                correct / total if total else None for correct, total in zip(*sums, strict=True)
            ]

        def compute_class_means(totals: Floats, where: Bools) -> list[float | None]:
            ratios = (true_positives[where] / totals[where]).tolist()
            stops = where.sum(axis=1).cumsum().tolist()
            return [compute_mean(ratios[start:stop]) for start, stop in pairwise([0, *stops])]

        mean_ious = zip(
            compute_class_means(unions, is_averaged), unscored_voxels.ravel().tolist(), strict=True
        )
        values = (
            compute_ratios(True),
            compute_ratios(is_present),
            compute_class_means(reference_voxels, is_present),
            [0.0 if iou is None and unscored_count else iou for iou, unscored_count in mean_ious],
        )
        return dict(zip(ACCURACIES, values, strict=True))

    def iter_confusion_blocks(self, scores: Mapping[str, CaseScores]) -> Iterator[Block]:
        """Yield the columns of confusion.csv: `(case, reference, prediction, voxels)`."""
        for batch in iter_confusion_batches(scores):
            if len(batch.voxels):
                matrices = self._build_matrices(batch)
                yield [
                    CategoricalColumn(batch.case_names, matrices.matrix),
                    CategoricalColumn(matrices.names, matrices.reference),
                    CategoricalColumn(matrices.names, matrices.predicted),
                    matrices.voxels.tolist(),
                ]

    def summarise_cases(
        self, scores: Mapping[str, CaseScores]
    ) -> tuple[ClassSummary, list[tuple[Any, ...]], list[Finding]]:
        """Return the cohort statistics, the per-case accuracy records and the label-swap findings.

        `scores` must not be empty.
        """
        columns: dict[str, list[float | None]] = {name: [] for name in ACCURACIES}
        findings = list[Finding]()
        stacks = []  # each has the sum of the unscored cases, then that of the scored ones
        for batch in iter_confusion_batches(scores):
            matrices = self._build_matrices(batch)
            is_scored = np.array([not scores[name].failure for name in batch.case_names])
            for name, values in self._compute_accuracies(
                matrices, is_scored[matrices.matrix]
            ).items():
                columns[name] += values
            findings += _find_label_swaps(matrices, batch.case_names)
            stacks.append(matrices.pool_matrices(is_scored.astype(np.int64), 2))
            if len(stacks) == _MERGE_BATCH_SIZE:
                stacks = [ConfusionMatrices.merge_stacks(stacks)]
        merged = ConfusionMatrices.merge_stacks(stacks)
        pooled = self._compute_accuracies(
            merged._replace(matrix_count=1, matrix=np.zeros_like(merged.matrix)), merged.matrix == 1
        )
        names, _, _, *entries = merged.pool_matrices(np.zeros(2, np.int64), 1)
        voxel_counts: dict[str, dict[str, int]] = {}
        for reference, predicted, voxels in zip(*(e.tolist() for e in entries), strict=True):
            voxel_counts.setdefault(names[reference], {})[names[predicted]] = voxels
        statistics = ClassSummary(
            {name: compute_mean(cells) for name, cells in columns.items()},
            {name: value for name, (value,) in pooled.items()},
            voxel_counts,
            {name: len(cells) - cells.count(None) for name, cells in columns.items()},
        )
        return statistics, list(zip(scores, *columns.values(), strict=True)), findings


def _find_label_swaps(matrices: ConfusionMatrices, case_names: Sequence[str]) -> Iterator[Finding]:
    """Yield a finding for each pair of classes that are predominantly predicted as each other.

    Each must receive over a third of the other's reference voxels, and more than any other
    foreground class does. `case_names` has the case of each matrix.
    """
    names, _, matrix, reference, predicted, voxels = matrices
    rows = matrix * len(names) + reference
    is_frequent = voxels > matrices.sum_voxels(reference).ravel()[rows] / 3
    # A row's modal foreground class is among its frequent ones, if it has any.
    modal_entries: dict[tuple[int, int], tuple[int, int]] = {}
    is_confused_row = np.zeros(matrices.matrix_count * len(names), bool)
    if BACKGROUND in names:
        is_frequent &= predicted != names.index(BACKGROUND)
    is_confused_row[rows[is_frequent & (reference != predicted)]] = True
    candidates = np.flatnonzero(is_frequent & is_confused_row[rows])
    for case, first, second, count in zip(
        *(a[candidates].tolist() for a in matrices[2:]), strict=True
    ):
        if count > modal_entries.get((case, first), (0, 0))[1]:
            modal_entries[case, first] = second, count
    for (case, first), (second, _) in modal_entries.items():
        if first < second and modal_entries.get((case, second), (None,))[0] == first:
            message = (
                f"'{names[first]}' and '{names[second]}' are swapped in the prediction. If they are "
                "left and right, check the orientation and any mirroring in training."
            )
            yield Finding("warning", Code.LABEL_SWAP, message, case_names[case])
