"""The confusion entries of many cases as flat arrays, so that no step loops over the cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from segeval.kernels import Ints
from segeval.masks.segmentation import Label, Side
from segeval.scoring.scores import CaseScores, Confusion

_MAX_CASES_PER_BATCH = 128  # bounds the size of case × label arrays
_MAX_TABLE_RATIO = 8  # a lookup table up to this many times the input's length beats sorting
_NO_CONFUSION = Confusion(np.empty((0, 3), np.int64))


class ConfusionBatch(NamedTuple):
    """The concatenated `Confusion.entries` of consecutive cases."""

    case_names: list[str]
    labels: dict[Side, list[Label]]  # the distinct labels of each side; 0 is the background
    is_named: bool  # the other labels are names from `Confusion.classes`
    case_indices: Ints  # each entry's index into `case_names`
    reference: Ints  # each entry's index into `labels[Side.REFERENCE]`
    predicted: Ints
    voxels: Ints


def iter_confusion_batches(
    scores: Mapping[str, CaseScores], max_entries: int = 1 << 14
) -> Iterator[ConfusionBatch]:
    """Yield batches that cover `scores` in order, each of one case or at most `max_entries` entries.

    A case without a confusion matrix has no entries.
    """
    confusions = {name: case.confusion or _NO_CONFUSION for name, case in scores.items()}
    max_entry_count = max([1, *(len(confusion.entries) for confusion in confusions.values())])
    batch_size = min(max(max_entries // max_entry_count, 1), _MAX_CASES_PER_BATCH)
    for classes, names in groupby(confusions, lambda name: confusions[name].classes):
        while case_names := list(islice(names, batch_size)):
            parts = [confusions[name].entries for name in case_names]
            *columns, voxels = np.ascontiguousarray(np.concatenate(parts).T, np.int64)
            labels: dict[Side, list[Label]] = {}
            label_indices = []
            for side, column in zip(Side, columns, strict=True):
                values, indices = index_values(column)
                labels[side] = [
                    classes[side][n - 1] if classes and n else n for n in values.tolist()
                ]
                label_indices.append(indices)
            case_indices = np.arange(len(parts)).repeat(list(map(len, parts)))
            reference, predicted = label_indices
            yield ConfusionBatch(
                case_names, labels, bool(classes), case_indices, reference, predicted, voxels
            )


def index_values(values: Ints) -> tuple[Ints, Ints]:
    """Return the sorted distinct `values`, and the index of each value among them."""
    if not len(values) or values.min() < 0 or values.max() > _MAX_TABLE_RATIO * len(values):
        return np.unique(values, return_inverse=True)
    is_present = np.bincount(values) > 0
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[values]


def sum_by_key(keys: Ints, amounts: Ints) -> tuple[Ints, Ints]:
    """Return the sorted distinct `keys`, and the sum of `amounts` for each."""
    distinct_keys, indices = index_values(keys)
    totals = np.zeros(len(distinct_keys), np.int64)
    np.add.at(totals, indices, amounts)
    return distinct_keys, totals
