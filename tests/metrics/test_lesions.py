"""Connected components, lesion matching and lesion-wise metrics."""

from itertools import permutations

import numpy as np
import pytest
import surface_distance as deepmind
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import segeval
from segeval.masks.components import label_components
from segeval.metrics.lesions.matching import assign_greedily, assign_optimally
from tests.support import oracle
from tests.support.challenge_cases import load_recorded, make_lesion_example
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    make_affine,
    make_block,
    make_mask,
    save_nifti,
    score_pair,
)
from tests.support.strategies import pairs, seeds

COUNT_METRICS = ["lesion_tp", "lesion_fp", "lesion_fn"]


def make_lesion_row(*spans, length=40):
    """Lesions along one row of a 3-D image."""
    return sum(
        make_block(np.s_[a:b, 1, 1], (length, 3, 3), label)
        for a, b, label in ((*s, 1)[:3] for s in spans)
    )


def count_lesions(prediction, reference, **lesions):
    scores = score_pair(
        prediction, reference, metrics=COUNT_METRICS, lesions=lesions, structures={"a": "*"}
    )
    return [scores[name] for name in COUNT_METRICS]


@given(pairs(ndims=[3], shortest=1), st.integers(1, 3))
def test_components_equal_scipy(pair, rank):
    expected, count = ndimage.label(pair[0].T, ndimage.generate_binary_structure(3, rank))
    masks = label_components(make_mask(pair[0]), (0, 1, 2), rank).to_masks()
    assert list(masks) == list(range(1, count + 1))
    for label, mask in masks.items():
        assert np.array_equal(mask.to_dense((0, 0, 0), pair[0].shape), label == expected.T)


@given(seeds)
def test_optimal_assignment_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.random((5, 5)) * (rng.random((5, 5)) < 0.35)
    rows, columns = np.nonzero(matrix)
    best_total = max(matrix[range(5), order].sum() for order in permutations(range(5)))
    for assign in (assign_greedily, assign_optimally):
        chosen = assign(rows, columns, matrix[rows, columns])
        assert len(set(rows[chosen])) == len(set(columns[chosen])) == chosen.sum()
        total = matrix[rows, columns][chosen].sum()
        assert (
            total == approx(best_total)
            if assign is assign_optimally
            else best_total / 2 <= total <= best_total + 1e-9
        )


def test_matching_rules():
    one_lesion, two_lesions = make_lesion_row((0, 21)), make_lesion_row((0, 10), (11, 21))
    assert count_lesions(one_lesion, two_lesions, matching="overlap") == [2, 0, 0]
    assert count_lesions(one_lesion, two_lesions) == [1, 0, 1]
    assert count_lesions(two_lesions, one_lesion) == [1, 1, 0]
    assert count_lesions(one_lesion, two_lesions, threshold=0.5) == [0, 1, 2]
    assert count_lesions(one_lesion, two_lesions, threshold=0.5, matching="dice") == [1, 0, 1]
    assert count_lesions(make_lesion_row((0, 5)), make_lesion_row((0, 10)), threshold=0.5) == [
        1,
        0,
        0,
    ]
    assert count_lesions(one_lesion, two_lesions, dilation=1) == [1, 0, 0]
    assert count_lesions(
        make_lesion_row((0, 2), (9, 11)), make_lesion_row((0, 2), (20, 22)), min_volume_mm3=2
    ) == [0, 1, 0]


def test_greedy_and_optimal_differ():
    prediction, reference = (
        make_lesion_row((0, 4, 1), (4, 15, 2)),
        make_lesion_row((0, 10, 1), (10, 15, 2)),
    )
    rules = {"instances": "labels", "threshold": 0.1}
    assert count_lesions(prediction, reference, **rules, assignment="optimal") == [2, 0, 0]
    prediction, reference = (
        make_lesion_row((0, 3, 1), (3, 13, 2)),
        make_lesion_row((0, 10, 1), (10, 13, 2)),
    )  # IoU 0.3, 0.54 and 0.3
    assert count_lesions(prediction, reference, **rules) == [1, 1, 1]
    assert count_lesions(prediction, reference, **rules, assignment="optimal") == [2, 0, 0]


def test_lesion_metrics_worked_example():
    prediction, reference = (
        make_lesion_row((0, 8), (20, 24), (35, 38)),
        make_lesion_row((0, 10), (20, 24), (28, 30)),
    )
    expected = {
        "lesion_precision": 2 / 3,
        "lesion_recall": 2 / 3,
        "lesion_f1": 2 / 3,
        "sq": 0.9,
        "rq": 2 / 3,
        "pq": 0.6,
        "lesion_dice": (16 / 18 + 1) / 4,
        "lesion_hd95": (np.percentile([0] * 8 + [1, 2], 95) + 2 * 50) / 4,
        "lesion_fp_volume_ml": 0.003,
        "lesion_fn_volume_ml": 0.002,
    }
    scores = score_pair(prediction, reference, metrics=list(expected), empty={"penalty_mm": 50})
    assert {name: scores[name] for name in expected} == approx(expected)


@pytest.mark.parametrize(
    "preset", ["brats2023-gli", "brats2023-met", "brats2024-gli", "brats2024-met"]
)
def test_recorded_brats_values(study, preset):
    expected, rows = (
        load_recorded("examples")[preset],
        study.add(*make_lesion_example()).run(preset=preset).rows,
    )
    (row,) = (row for row in rows if row["structure"] == "ET")
    assert {name: row[name] for name in expected} == approx(expected, abs=1e-6)


def compute_brats_scores(prediction, reference, spacing, steps, smallest):
    full = np.ones((3, 3, 3))
    grown = ndimage.binary_dilation(reference, ndimage.generate_binary_structure(3, 2), steps)
    (extents, count), (parts, part_count) = (
        ndimage.label(grown, full),
        ndimage.label(prediction, full),
    )
    matched_labels, dice, hd95 = set(), [], []
    for extent in (extents == n for n in range(1, count + 1)):
        partners = set(parts[extent].tolist()) - {0}
        matched_labels |= partners
        lesion, match = reference & extent, np.isin(parts, list(partners))
        if lesion.sum() * np.prod(spacing) > smallest:
            dice.append(oracle.compute_overlap_metrics(match, lesion)["dice"] if partners else 0)
            distances = partners and deepmind.compute_surface_distances(lesion, match, spacing)
            hd95.append(deepmind.compute_robust_hausdorff(distances, 95) if partners else 374)
    false_positive_count = part_count - len(matched_labels)
    total = len(dice) + false_positive_count
    return (
        [false_positive_count, sum(dice) / total, (sum(hd95) + 374 * false_positive_count) / total]
        if total
        else [0, 1, 0]
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@settings(max_examples=15)
@given(seeds, st.sampled_from([("gli", 3, 50), ("men", 1, 50), ("met", 1, 2)]))
def test_brats_presets_equal_dense_oracle(seed, track):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 30, 28, 26)), (0, 2, 2, 2)
    )
    prediction, reference = (
        field > np.quantile(field, 0.98) for field in (fields[0] + fields[1] / 2, fields[0])
    )
    scores = score_pair(prediction, reference, (1, 1.1, 1.3), preset=f"brats2023-{track[0]}")
    actual = [scores[name] for name in ("lesion_fp", "lesion_dice", "lesion_hd95")]
    assert actual == approx(
        compute_brats_scores(prediction, reference, (1, 1.1, 1.3), *track[1:]), abs=1e-9
    )


def test_lesion_table_and_summary(study):
    affine, speck = make_affine((-2, 2, 2), (100, 0, 0)), make_block(np.s_[10, 10, 10])
    for name, masks in {
        "a": (CUBE_SHIFTED_X + speck, CUBE + speck[::-1]),
        "b": (speck, EMPTY),
        "c": (EMPTY, EMPTY),
    }.items():
        for directory, array in zip(study.directories, masks, strict=True):
            save_nifti(directory / f"{name}.nii.gz", array, affine)
    result = study.run_cli("--config", study.write_config("metrics: [lesion_hd95, lesion_fp]"))
    results = segeval.load_results(study.out)
    rows = results.sheets["lesions.csv"].rows()
    assert [(row["side"][0], row["status"], row["partner"]) for row in rows if row["case"] == "a"] == [
        ("r", "matched", 1), ("r", "missed", None), ("p", "matched", 1), ("p", "false_positive", None)
    ]  # fmt: skip
    names = ["volume_ml", "x_mm", "y_mm", "z_mm", "dice", "iou", "hd95"]
    assert [float(rows[0][name]) for name in names] == approx([0.512, 93, 7, 7, 0.75, 0.6, 2])
    summary = results.summary["lesions"]["1"]
    assert [size["recall"] for size in summary["recall_by_size"]] == [0, None, 1, None, None]
    assert summary["false_positives"] == {
        "with_reference": {"cases": 1, "cases_with_any": 1, "per_case": 1},
        "empty_reference": {"cases": 2, "cases_with_any": 1, "per_case": 0.5},
    }
    assert "FP per case" in result.out
    study.run_cli()
    assert not (study.out / "lesions.csv").exists()


def test_instance_ids_come_from_files(study):
    study.add(make_lesion_row((0, 5, 70), (5, 9, 80)), make_lesion_row((0, 5, 2), (5, 9, 1)))
    results = study.run(metrics=["pq"], lesions={"instances": "labels"})
    assert [(row["structure"], row["pq"]) for row in results.rows] == [("lesions", 1)]
    assert [
        (row["lesion"], row["partner"]) for row in results.sheets["lesions.csv"].rows()[:2]
    ] == [(1, 80), (2, 70)]


@settings(max_examples=12)
@given(seeds, st.sampled_from(["max", "pooled", "mean"]), st.sampled_from(["voxel", "surfel"]))
def test_merged_prediction_has_hd95_per_lesion(seed, rule, method):
    rng, spacing = np.random.default_rng(seed), (0.7, 1, 2.5)
    reference = np.zeros((30, 30, 14), np.uint8)
    for x, y in np.ndindex(5, 5):
        reference[6 * x :, 6 * y :, rng.integers(3, 9) :][
            tuple(map(slice, rng.integers(1, 5, 3)))
        ] = 1
    blob = reference | make_block(np.s_[:28, :29, 3:10], reference.shape)
    surface = {"percentile_rule": rule, "method": method}
    lesions, count = ndimage.label(reference)
    single_lesion_scores = [
        score_pair(blob, lesions == n + 1, spacing, surface=surface)["hd95"] for n in range(count)
    ]
    rules = {"metrics": ["lesion_hd95"], "lesions": {"matching": "overlap"}, "surface": surface}
    assert score_pair(blob, reference, spacing, **rules)["lesion_hd95"] == approx(
        np.mean(single_lesion_scores)
    )


def test_panoptica_connectivity_in_single_slice_volume():
    diagonal = np.eye(2, dtype=np.uint8)
    counts = [
        score_pair(mask, mask, preset="panoptica")["lesion_tp"]
        for mask in (diagonal, diagonal[..., None])
    ]
    assert counts == [2, 1]
