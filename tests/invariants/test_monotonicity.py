"""Tests that degrading a prediction never improves a mean, a rank or a gate verdict."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from tests.support.cohorts import (
    CASE_METRICS,
    FAST_BOOTSTRAP,
    METRICS,
    SPACING,
    evaluate_cohort,
    make_random_cases,
)
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    join_messages,
    make_block,
    make_results,
    save_nifti,
)
from tests.support.strategies import seeds

SINGLE_VOXEL = make_block(np.s_[10, 10, 10])
# Pooled volumes are left out: like a bias, they let false and missed voxels cancel.
POOLED_METRICS = ["dice", "iou", "precision", "recall", "specificity", "accuracy"]


def delete_prediction(study, predictions, references, rng):
    (study.predictions / f"c{rng.integers(4)}.nii.gz").unlink()


def truncate_prediction(study, predictions, references, rng):
    path = study.predictions / f"c{rng.integers(4)}.nii.gz"
    path.write_bytes(path.read_bytes()[:-12])


def erase_structure(study, predictions, references, rng):
    case = rng.integers(4)
    is_in_reference = np.isin(predictions[case], references[case])
    study.add(predictions[case] * ~is_in_reference, None, f"c{case}", SPACING)


def add_spurious_structure(study, predictions, references, rng):
    for case, (prediction, reference) in enumerate(zip(predictions, references, strict=True)):
        for label in {1, 2} - set(reference.ravel().tolist()):
            if not (prediction == label).any():
                prediction[(prediction == 0) & (rng.random(prediction.shape) < 0.01)] = label
        study.add(prediction, None, f"c{case}", SPACING)


def list_monotonic_metrics(degrade):
    """Return the unsigned metrics, without those that reward a miss if `degrade` causes one."""
    metrics = [METRICS[name] for name in CASE_METRICS if METRICS[name].better != "nearer zero"]
    return [
        metric for metric in metrics if not (degrade is erase_structure and metric.rewards_a_miss)
    ]


def get_means(results, name):
    summary = results.summary
    means = {
        structure: entry["metrics"][name]["mean"]
        for structure, entry in summary["structures"].items()
    }
    return means | {"macro": summary["macro"][name]}


@pytest.mark.parametrize(
    "degrade", [delete_prediction, truncate_prediction, erase_structure, add_spurious_structure]
)
@settings(max_examples=12)
@given(
    seeds, st.booleans(), st.sampled_from(["skip", "perfect"]), st.sampled_from(["diagonal", 99])
)
def test_degradation_never_improves_mean_rank_or_gate(
    tmp_path_factory, degrade, seed, is_declared, both_empty, penalty
):
    rng, study = np.random.default_rng(seed), Study(tmp_path_factory.mktemp("study"))
    predictions, references = make_random_cases(rng)
    for index, pair in enumerate(zip(predictions, references, strict=True)):
        study.add(*pair, f"c{index}", SPACING)
    protocol = {
        "structures": [1, 2] if is_declared else None,
        "metrics": CASE_METRICS,
        "empty": {"both": both_empty, "penalty_mm": penalty},
        "aggregate": FAST_BOOTSTRAP,
    }
    before = study.run(**protocol)
    degrade(study, predictions, references, rng)
    after, metrics = study.run(**protocol), list_monotonic_metrics(degrade)

    gates = []
    for metric in metrics:
        sign = 1 if metric.better == "lower" else -1
        means_before, means_after = get_means(before, metric.name), get_means(after, metric.name)
        for scope in means_before:
            if means_before[scope] is None:
                continue
            assert sign * (means_after[scope] - means_before[scope]) >= -1e-12, (metric.name, scope)
        if degrade is not erase_structure and metric.name in POOLED_METRICS:
            change = after.summary["micro"][metric.name] - before.summary["micro"][metric.name]
            assert sign * change >= -1e-12, metric.name
        if metric.range[0] < (limit := means_before["macro"] - sign * 1e-6) < metric.range[1]:
            bound_key = "max" if sign > 0 else "min"
            gates.append({"metric": metric.name, "structure": "macro", bound_key: limit})
    for results in (before, after):
        assert not any(check.passed for check in segeval.gate(results, {"gates": gates}).checks[1:])

    ranking = {"ranking": {"weights": {metric.name: 1 for metric in metrics}}}
    comparison = segeval.compare({"before": before, "after": after}, ranking, metrics=["dice"])
    for ranking in comparison["rankings"].values():
        assert {row["model"]: row["rank"] for row in ranking["models"]}["before"] == 1


@settings(max_examples=15)
@given(seeds)
def test_spurious_row_has_worst_value(seed):
    predictions, references = make_random_cases(np.random.default_rng(seed))
    empty_rows, rows = (
        evaluate_cohort(side, references, structures=[1, 2], metrics=CASE_METRICS).rows
        for side in ([prediction * 0 for prediction in predictions], predictions)
    )
    diagonal = np.linalg.norm(np.multiply(references[0].shape, SPACING))
    for empty_row, row in zip(empty_rows, rows, strict=True):
        for name in CASE_METRICS:
            if empty_row[name] is not None:
                assert row[name] is not None
            elif METRICS[name].is_signed and empty_row["status"] == "missed":
                continue  # a miss has no value; test_misses.py covers its gates and ranks
            elif row[name] is not None:
                metric = METRICS[name]
                worst = diagonal if metric.unit == "mm" else metric.worst_bound
                assert abs(row[name]) == approx(abs(worst))


def test_correct_absence_has_zero_false_positives():
    metrics = ["lesion_fp", "lesion_fp_volume_ml", "apl", "volume_difference_ml", "recall", "rve"]
    references = [CUBE, EMPTY, EMPTY, EMPTY]
    clean, spurious = (
        evaluate_cohort(
            [CUBE | SINGLE_VOXEL, *[prediction] * 3], references, (1, 1, 1), metrics=metrics
        )
        for prediction in (EMPTY, SINGLE_VOXEL)
    )
    assert [clean.rows[1][name] for name in metrics] == [0, 0, 0, 0, None, None]
    assert [spurious.rows[1][name] for name in metrics] == [1, 0.001, 0, 0.001, None, None]
    assert [results.summary["macro"]["lesion_fp"] for results in (clean, spurious)] == [0.25, 1]


def test_sweep_thresholds_share_denominator():
    probabilities = [
        0.9 * CUBE + 0.4 * SINGLE_VOXEL,
        0.4 * SINGLE_VOXEL,
        0.1 * SINGLE_VOXEL,
        0.0 * SINGLE_VOXEL,
    ]
    prediction = {"kind": "probabilities", "sweep": [0.05, 0.3, 0.8]}
    metrics = ["lesion_fp", "lesion_tp"]
    steps = evaluate_cohort(
        probabilities, [CUBE, *[EMPTY] * 3], prediction=prediction, metrics=metrics
    ).summary["sweep"]
    assert [step["macro"]["lesion_fp"] for step in steps] == [3 / 4, 2 / 4, 0]
    assert [step["macro"]["lesion_tp"] for step in steps] == [1 / 4] * 3
    assert [step["macro_n"]["lesion_fp"] for step in steps] == [4] * 3


def test_missing_organ_file_scores_zero_precision(study):
    for directory in study.directories:
        save_nifti(directory / "a/liver.nii.gz", CUBE)
    save_nifti(study.references / "a/spleen.nii.gz", CUBE_SHIFTED_X)
    results = study.run()
    assert results.summary["macro"]["precision"] == 0.5
    assert "spleen" in join_messages(results, "absent_structure")


def test_lesion_below_min_volume_is_not_a_miss():
    protocol = {"metrics": ["lesion_dice"], "lesions": {"min_volume_mm3": 5}}
    empty_results, single_voxel_results = (
        evaluate_cohort([CUBE, prediction], [CUBE, SINGLE_VOXEL], **protocol)
        for prediction in (EMPTY, SINGLE_VOXEL)
    )
    comparison = segeval.compare({"a": empty_results, "b": single_voxel_results})
    assert (empty_results.summary["macro"], comparison["macro"]) == (
        {"lesion_dice": 1},
        {"lesion_dice": {"a": 1, "b": 1}},
    )
    assert [(row["mean_a"], row["mean_b"]) for row in comparison["pairs"]] == [(1, 1)]


def test_small_fixed_penalty_warns_and_does_not_reward_missing_case(study):
    results = study.add(SINGLE_VOXEL, CUBE).add(None, CUBE, "b").run(empty={"penalty_mm": 1})
    assert [row["hd"] for row in results.rows] == approx([8 * 3**0.5, 12 * 3**0.5])
    assert "1 row" in join_messages(results, "small_penalty")


def test_spurious_rows_in_one_run_lower_model_mean():
    clean, spurious = make_results([0.5, np.nan, np.nan]), make_results([0.5, 0, 0])
    assert segeval.compare({"m": [clean, clean, spurious]})["macro"]["dice"]["m"] == approx(7 / 18)
