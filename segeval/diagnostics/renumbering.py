"""Detection of label numbers or names that differ between prediction and reference."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from segeval.aggregation.confusion_batches import (
    ConfusionBatch,
    index_values,
    iter_confusion_batches,
)
from segeval.diagnostics.mask_names import SIDE_WORDS
from segeval.errors import SuggestedFix, format_list
from segeval.findings import Code, InputWarning
from segeval.io.file_roles import WORD
from segeval.io.rasters import DISTINCT_CLASS_DISTANCE, compute_colour_distance
from segeval.io.value_profile import HALF_THRESHOLD_FIXES, WHITES
from segeval.masks.segmentation import Label, Side, sort_labels
from segeval.protocol.labels import (
    BLACK,
    format_label,
    format_label_yaml,
    format_relabel_setting,
    is_colour,
)
from segeval.protocol.model import Protocol
from segeval.protocol.structures import Structure
from segeval.scoring.scores import CaseScores

_MIN_MATCH_DICE = 0.4
RARE_LABEL_FRACTION = 0.02
_MAX_GREY_CLASSES, _PERCENT = 20, 100
_UNION_GAIN = 0.1  # the Dice gain of several labels over the best single one
_MIN_INSTANCE_COUNT, _MIN_DISTINCT_INSTANCES = 4, 10


class LabelOverlaps:
    """The cohort's voxel counts by (reference label, predicted label), with 0 as background."""

    def __init__(
        self,
        scores: Mapping[str, CaseScores],
        protocol: Protocol,
        structures: Mapping[str, Structure],
        backgrounds: Mapping[Side, Label],
    ) -> None:
        """Count the overlaps, swapping each side's label in `backgrounds` with 0."""
        self.cases, self.protocol, self.structures = scores.values(), protocol, structures
        self.scored = {n: case for n, case in scores.items() if case.confusion and not case.failure}
        self.overlap_counts = _count_overlaps(self.scored)
        if backgrounds:
            reference_swaps, prediction_swaps = (
                {n: 0, 0: BLACK if is_colour(n) else n} if (n := backgrounds.get(side)) else {}
                for side in Side
            )
            self.overlap_counts = Counter(
                {
                    (reference_swaps.get(a, a), prediction_swaps.get(b, b)): n
                    for (a, b), n in self.overlap_counts.items()
                }
            )
        self.reference_counts, self.predicted_counts = Counter[Label](), Counter[Label]()
        for (a, b), voxels in self.overlap_counts.items():
            self.reference_counts[a] += voxels
            self.predicted_counts[b] += voxels
        del self.reference_counts[0], self.predicted_counts[0]
        self.is_named = any(case.confusion and case.confusion.classes for case in self.cases)

    def find_input_warnings(self) -> Iterator[InputWarning]:
        """Yield warnings about grey values, instance ids, binary sides and renumbered labels."""
        if self.is_named and self.protocol.declared_structures:
            return
        if len(self.protocol.declared_structures or ()) < 2 and not self.is_named:
            yield from self._find_grey_values()
        if not self.protocol.lesions.are_labelled:
            yield from self._find_instance_ids()
            yield from self._find_binary_prediction()
            yield from self._find_binary_reference()
            yield from self.find_renumbered_labels()

    def _compute_dice(
        self, reference_labels: Collection[Label], predicted_labels: Collection[Label]
    ) -> float:
        """Return the cohort's pooled Dice between the unions of the two label collections."""
        intersection = sum(
            self.overlap_counts[a, b] for a in reference_labels for b in predicted_labels
        )
        sizes = sum(self.reference_counts[a] for a in reference_labels) + sum(
            self.predicted_counts[b] for b in predicted_labels
        )
        return 2 * intersection / max(sizes, 1)

    def _find_grey_values(self) -> Iterator[InputWarning]:
        """Report extra predicted values that look like blurred edges, probabilities or unlisted colours."""
        voxel_counts, rules = self.predicted_counts, self.protocol.prediction
        rare_count = RARE_LABEL_FRACTION * voxel_counts.total()
        outliers = [
            n
            for n in voxel_counts
            if n not in self.reference_counts or voxel_counts[n] < rare_count
        ]
        if len(voxel_counts) < 2 or not outliers or isinstance(rules.colours, tuple):
            return
        max_label = max(map(int, voxel_counts))
        if len(self.reference_counts) == 1 and max_label in WHITES:
            fix = HALF_THRESHOLD_FIXES[Side.PREDICTION]
        elif (
            len(self.reference_counts) == 1
            and len(voxel_counts) > _MAX_GREY_CLASSES
            and _PERCENT / 2 < max_label <= _PERCENT
        ):
            fix = SuggestedFix.from_settings(
                "prediction.kind=probabilities", f"prediction.scale={_PERCENT}"
            )
        elif set(voxel_counts) > set(self.reference_counts) and any(
            map(self._is_near_class_colour, voxel_counts.keys() - self.reference_counts.keys())
        ):
            fix = SuggestedFix.from_settings("prediction.colours=nearest")
        else:
            return
        outlier_list = format_list(map(format_label, sort_labels(outliers)))
        cause = f"Some of the predictions' values look like blurred edges or probabilities: {outlier_list}."
        yield InputWarning(Code.GREY_VALUES, cause, [fix])

    def _is_near_class_colour(self, label: Label) -> bool:
        """Return True if `label` is a colour close to black or to one of the references' colours."""
        if not is_colour(label):
            return False
        classes = [BLACK, *(int(n) for n in self.reference_counts if is_colour(n))]
        return (
            len(classes) > 1
            and compute_colour_distance(int(label), classes) <= DISTINCT_CLASS_DISTANCE
        )

    def _map_expected_labels(self) -> dict[Label, Label]:
        """Map each of the references' labels to the one that the protocol expects of a prediction."""
        expected = {label: label for label in self.reference_counts}
        for structure in self.structures.values():
            if len(structure.reference) == len(structure.prediction) == 1:
                expected[structure.reference[0]] = structure.prediction[0]
        return expected

    def _match_labels(self) -> dict[Label, Label]:
        """Map reference labels one to one to predicted ones whose Dice exceeds `_MIN_MATCH_DICE`.

        A predicted label that covers most of several reference labels is left out.
        """
        covering_labels, candidates = [], []
        for (a, b), overlap in self.overlap_counts.items():
            if a != 0 and b != 0:
                if 2 * overlap > self.reference_counts[a]:
                    covering_labels.append(b)
                dice = 2 * overlap / (self.reference_counts[a] + self.predicted_counts[b])
                if dice > _MIN_MATCH_DICE:
                    candidates.append((-dice, str((a, b)), a, b))
        matches: dict[Label, Label] = {}
        used_labels = {label for label, count in Counter(covering_labels).items() if count > 1}
        for _, _, a, b in sorted(candidates):
            if a not in matches and b not in used_labels:
                matches[a] = b
                used_labels.add(b)
        return matches

    def find_renumbered_labels(self) -> Iterator[InputWarning]:
        """Report predicted labels that overlap a different reference label.

        It is a misreading if most labels do, except for one exchanged pair among matching labels.
        It is also one if an undeclared label replaces a declared label that no prediction has.
        """
        expected = self._map_expected_labels()
        mismatches = {
            a: b
            for a, b in self._match_labels().items()
            if b != expected[a]
            and self._compute_dice([a], [b])
            > _MIN_MATCH_DICE + self._compute_dice([a], [expected[a]])
            and (self.is_named or any(a in s.reference for s in self.structures.values()))
            and not self._are_one_structure(a, b)
        }
        mismatches = {
            a: b
            for a, b in mismatches.items()
            if not self._is_left_right_swap(a, mismatches, expected)
        }
        if not mismatches:
            return
        label_count = min(len(self.reference_counts), len(self.predicted_counts))
        is_exchange = len(mismatches) == 2 and {expected[a] for a in mismatches} == set(
            mismatches.values()
        )
        is_misreading = 2 * len(mismatches) > label_count and not (is_exchange and label_count > 2)
        declared = self.protocol.declared_structures or {}
        classes = {*self.reference_counts, *(self.protocol.reference.names or ())}
        classes.update(b for structure in declared.values() for b in structure.prediction)
        is_misreading |= bool(declared) and any(
            b not in classes and expected[a] not in self.predicted_counts
            for a, b in mismatches.items()
        )
        changes = {b: expected[a] for a, b in mismatches.items()}
        # A few confused classes, such as miscounted vertebrae, are a model error.
        is_model_error = not (is_misreading or is_exchange) and changes.keys() <= classes
        # An unmatched label whose number is reassigned moves to a vacated number, so that two
        # labels do not merge. A label that already lies mostly on its structure keeps its number.
        correct = {
            b
            for s in self.structures.values()
            for b in s.prediction
            if 2 * sum(self.overlap_counts[a, b] for a in s.reference) > self.predicted_counts[b]
        }
        leftover = self.predicted_counts.keys() - changes.keys() - correct
        displaced = [n for n in changes.values() if n in leftover]
        vacated = [n for n in changes if n not in changes.values()]
        changes |= zip(displaced, vacated, strict=False)
        pairs = [
            f"{format_label(mismatches[a])} lies on {format_label(a)}"
            for a in sort_labels(mismatches)
        ]
        cause = (
            "The two sides seem to number their labels differently, which scores as misses: the "
            f"predictions' {format_list(pairs, 4)}."
        )
        fixes = [] if is_model_error else [self._build_relabel_fix(Side.PREDICTION, changes)]
        yield InputWarning(Code.LABEL_MISMATCH, cause, fixes, is_misreading=is_misreading)

    def _are_one_structure(self, a: Label, b: Label) -> bool:
        """Return True if reference label `a` and predicted label `b` belong to the same structures."""
        structures = [s for s in self.structures.values() if a in s.reference or "*" in s.reference]
        if not self.protocol.declared_structures:
            return a == b
        return bool(structures) and all(
            b in s.prediction or "*" in s.prediction for s in structures
        )

    def _is_left_right_swap(
        self, a: Label, mismatches: dict[Label, Label], expected: dict[Label, Label]
    ) -> bool:
        """Return True if label `a` is in a left/right swap, a model error and not a numbering mismatch."""
        swapped_labels = [
            n for n in mismatches if mismatches[n] == expected[a] and mismatches[a] == expected[n]
        ]
        mirror_pairs = {
            frozenset(pair)
            for case in self.cases
            if case.diagnostics
            for pair in case.diagnostics.left_right_swaps
        }
        return any(
            {a, n} in mirror_pairs or (self._has_laterality(a) and self._has_laterality(n))
            for n in swapped_labels
        )

    def _has_laterality(self, label: Label) -> bool:
        """Return True if `label` or the name of its structure contains a word for left or right."""
        names = [name for name, s in self.structures.items() if s.reference == (label,)]
        words = {word.casefold() for name in (*names, str(label)) for word in WORD.findall(name)}
        return bool(words & SIDE_WORDS.keys() or re.search("left|right", str(label)))

    def _find_instance_ids(self) -> Iterator[InputWarning]:
        """Report objects that match in shape, under labels that pair differently in each case."""
        if self.is_named or self.protocol.declared_structures or self.protocol.reference.names:
            return
        batches = iter_confusion_batches(self.scored)
        mappings = [mapping for batch in batches for mapping in _match_renumbered_instances(batch)]
        partners = defaultdict(list)
        for mapping in mappings:
            for reference_label, predicted_label in mapping.items():
                partners[reference_label].append(predicted_label)
        is_varying = [len(set(labels)) > 1 for labels in partners.values() if labels[1:]]
        if 2 * len(mappings) <= len(self.scored) or 2 * sum(is_varying) <= len(is_varying):
            return
        # A model that miscounts vertebrae shifts all labels of a case by one amount.
        is_permuted = all(2 * len({b - a for a, b in m.items()}) > len(m) for m in mappings)
        if is_permuted or len(partners) >= _MIN_DISTINCT_INSTANCES:
            cause = (
                "The two sides have the same objects under labels that pair differently in each case, "
                "as instance ids do. By label, they score as misses."
            )
            fix = SuggestedFix.from_settings("lesions.instances=labels")
            yield InputWarning(Code.LABEL_MISMATCH, cause, [fix], is_misreading=is_permuted)

    def _find_binary_prediction(self) -> Iterator[InputWarning]:
        """Report predictions whose only label overlaps a different reference label, or several."""
        if len(self.predicted_counts) != 1 or len(self.reference_counts) < 2:
            return
        (predicted_label,), protocol = self.predicted_counts, self.protocol

        def get_dice(labels: Collection[Label]) -> float:
            return self._compute_dice(labels, [predicted_label])

        covered = [
            a
            for a in self.reference_counts
            if 2 * self.overlap_counts[a, predicted_label] > self.reference_counts[a]
        ]
        best = max(([label] for label in sort_labels(self.reference_counts)), key=get_dice)
        union = max(sort_labels(self.reference_counts), sort_labels(covered), key=get_dice)
        labels = union if get_dice(union) > get_dice(best) + _UNION_GAIN else best
        intended = [
            label
            for label in self.reference_counts
            if self._are_one_structure(label, predicted_label)
        ]
        # A prediction of graded lesions may have most of its volume on one grade.
        if not intended and get_dice(self.reference_counts) > get_dice(labels):
            labels = sort_labels(self.reference_counts)
        gain = _UNION_GAIN if labels[1:] else _MIN_MATCH_DICE
        if get_dice(labels) <= max(_MIN_MATCH_DICE, get_dice(intended) + gain):
            return
        if protocol.declared_structures and not labels[1:]:
            return  # relabelling the predictions suffices
        cause = (
            f"The two sides seem to number their labels differently: the predictions' only label, "
            f"{format_label(predicted_label)}, lies on the references' "
            f"{format_list(map(format_label, labels))}."
        )
        # Merging classes is a model error, so no fix may change a fixed test in its favour.
        is_misreading = not set(intended) & set(labels)
        is_test_fixed = protocol.reference.names or protocol.gates
        fixes = []
        if protocol.declared_structures or (is_test_fixed and not is_misreading):
            pass
        elif labels[2:] and sort_labels(self.reference_counts)[-1] in WHITES:
            # The labels are grey levels, and the prediction must not decide which are foreground.
            fixes = [HALF_THRESHOLD_FIXES[Side.REFERENCE]]
        elif len(labels) == len(self.reference_counts):
            changes = {label: predicted_label for label in labels if label != predicted_label}
            fixes = [self._build_relabel_fix(Side.REFERENCE, changes)]
        else:
            reference = (
                f"[{', '.join(map(format_label_yaml, labels))}]"
                if labels[1:]
                else format_label_yaml(labels[0])
            )
            structure = (
                f"{{reference: {reference}, prediction: {format_label_yaml(predicted_label)}}}"
            )
            fixes = [SuggestedFix.from_settings(f"structures={{organ: {structure}}}")]
        yield InputWarning(Code.LABEL_MISMATCH, cause, fixes, is_misreading=is_misreading)

    def _find_binary_reference(self) -> Iterator[InputWarning]:
        """Report predictions whose labels together match the references' only label."""
        if len(self.reference_counts) != 1 or len(self.predicted_counts) < 2:
            return
        (reference_label,) = self.reference_counts
        intended = [
            label
            for label in self.predicted_counts
            if self._are_one_structure(reference_label, label)
        ]
        parts = [intended, *([label] for label in self.predicted_counts)]
        best_dice = max(self._compute_dice([reference_label], labels) for labels in parts)
        if self._compute_dice([reference_label], self.predicted_counts) > max(
            _MIN_MATCH_DICE, best_dice + _UNION_GAIN
        ):
            cause = (
                "The two sides seem to number their labels differently: the predictions' "
                f"{format_list(map(format_label, sort_labels(self.predicted_counts)))} together lie "
                "on the references' "
                f"only label, {format_label(reference_label)}."
            )
            target = self._map_expected_labels()[reference_label]
            changes = {label: target for label in self.predicted_counts if label not in intended}
            fix = self._build_relabel_fix(Side.PREDICTION, changes)
            yield InputWarning(Code.LABEL_MISMATCH, cause, [fix], is_misreading=not intended)

    def _build_relabel_fix(self, side: Side, changes: dict[Label, Label]) -> SuggestedFix:
        """Return a fix that composes `changes` with the existing `relabel` mapping of `side`."""
        existing = self.protocol.get_side_rules(side).relabel or {}
        combined = changes | {old: changes.get(new, new) for old, new in existing.items()}
        return SuggestedFix.from_settings(
            format_relabel_setting(side, {old: combined[old] for old in sort_labels(combined)})
        )


def _count_overlaps(scores: Mapping[str, CaseScores]) -> Counter[tuple[Label, Label]]:
    """Sum the voxels of `scores` by (reference label, predicted label), in order of first occurrence."""
    counts: Counter[tuple[Label, Label]] = Counter()
    # Each batch loops over its distinct pairs in Python, so large batches are faster.
    for batch in iter_confusion_batches(scores, max_entries=1 << 18):
        reference_labels, predicted_labels = (np.array(batch.labels[s], object) for s in Side)
        keys, indices = index_values(batch.reference * len(predicted_labels) + batch.predicted)
        totals, first_entries = np.zeros(len(keys), np.int64), np.full(len(keys), len(indices))
        np.add.at(totals, indices, batch.voxels)
        np.minimum.at(first_entries, indices, np.arange(len(indices)))
        first_entries.sort()
        pairs = zip(
            reference_labels[batch.reference[first_entries]].tolist(),
            predicted_labels[batch.predicted[first_entries]].tolist(),
            strict=True,
        )
        counts.update(dict(zip(pairs, totals[indices[first_entries]].tolist(), strict=True)))
    return counts


def _match_renumbered_instances(batch: ConfusionBatch) -> Iterator[dict[int, int]]:
    """Yield, for each case of `batch`, its reference labels mapped to other predicted ones by Dice.

    A match needs a Dice over 0.5. A case is skipped unless several of its reference labels match,
    and most of them. The labels of `batch` must be integers.
    """
    case_count, sides = len(batch.case_names), (batch.reference, batch.predicted)
    labels = [np.array(batch.labels[side], np.int64) for side in Side]
    reference, predicted = (side_labels[i] for side_labels, i in zip(labels, sides, strict=True))
    pair_sizes, label_sizes = np.zeros(len(batch.voxels)), []
    for side_labels, indices in zip(labels, sides, strict=True):
        cells = batch.case_indices * len(side_labels) + indices
        label_sizes.append(np.bincount(cells, batch.voxels, case_count * len(side_labels)))
        pair_sizes += label_sizes[-1][cells]
    is_match = (reference != predicted) & (reference != 0) & (predicted != 0)
    is_match &= 4.0 * batch.voxels > pair_sizes
    label_counts = np.count_nonzero(
        label_sizes[0].reshape(case_count, -1)[:, labels[0] != 0], axis=1
    )
    match_counts = np.bincount(batch.case_indices[is_match], minlength=case_count)
    for index in np.flatnonzero(match_counts >= _MIN_INSTANCE_COUNT).tolist():
        is_selected = is_match & (batch.case_indices == index)
        matches = dict(
            zip(reference[is_selected].tolist(), predicted[is_selected].tolist(), strict=True)
        )
        if len(matches) >= _MIN_INSTANCE_COUNT and 2 * len(matches) > label_counts[index]:
            yield matches
