"""Confusion matrices and accuracies over several batches of cases, against voxel-by-voxel counts."""

from collections import Counter
from statistics import fmean

import numpy as np
import pytest
from pytest import approx

from segeval.aggregation import confusion, confusion_batches


def compute_accuracies(prediction, reference):
    """Return the four accuracies of two label arrays, from their definitions."""
    is_correct = prediction == reference
    ious = [
        (is_correct & (reference == n)).sum() / ((prediction == n) | (reference == n)).sum()
        for n in np.union1d(prediction, reference)
        if n
    ]
    return {
        "pixel_accuracy": is_correct.mean(),
        "class_weighted_accuracy": is_correct[reference > 0].mean(),
        "mean_class_accuracy": fmean(
            is_correct[reference == n].mean() for n in np.unique(reference) if n
        ),
        "mean_iou": fmean(ious),
    }


@pytest.mark.parametrize("labels", [(1, 2, 3, 10), (1, 7, 900, 30_000)], ids=["dense", "sparse"])
def test_batches_equal_voxel_counts(study, monkeypatch, labels):
    monkeypatch.setattr(confusion_batches, "_MAX_CASES_PER_BATCH", 2)
    monkeypatch.setattr(confusion, "_MERGE_BATCH_SIZE", 3)
    generator, cases = np.random.default_rng(0), {}
    for name in "abcdefg":
        case_labels = np.array([0, *generator.choice(labels, 3, replace=False)], np.int16)
        cases[name] = generator.choice(case_labels, (2, 6, 5, 4))
        study.add(*cases[name], name)
    results = study.run(metrics=["dice"])

    assert results.sheets["accuracy.csv"].rows() == [
        approx({"case": name, **compute_accuracies(*sides)}) for name, sides in cases.items()
    ]
    pooled_sides = np.concatenate(list(cases.values()), axis=1)
    assert results.summary["classes"]["pooled"] == approx(compute_accuracies(*pooled_sides))
    expected = Counter(
        (name, str(reference or "background"), str(predicted or "background"))
        for name, sides in cases.items()
        for predicted, reference in sides.reshape(2, -1).T
    )
    assert list(results.sheets["confusion.csv"].records()) == [
        (*key, voxel_count) for key, voxel_count in sorted(expected.items())
    ]
