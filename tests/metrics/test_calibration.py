"""Calibration metrics against recorded values and a brute-force oracle."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import mannwhitneyu

import segeval
from tests.support.challenge_cases import load_recorded, make_softmax_example
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, join_messages, save_nifti
from tests.support.strategies import seeds

STRUCTURE_METRICS = ["ece", "mce", "brier", "nll", "voxel_auroc", "voxel_ap"]
CASE_METRICS = ["classwise_ece", "top_label_ece", "multiclass_brier", "multiclass_nll"]
PROBABILITY_PROTOCOL = {
    "metrics": [*STRUCTURE_METRICS, *CASE_METRICS],
    "prediction": {"kind": "probabilities"},
}


def compute_expected_calibration(probabilities, reference, bins=15):
    probabilities, reference = probabilities.ravel().astype(float), reference.ravel()
    bin_indices = np.digitize(
        probabilities, (np.arange(1, bins) / bins).astype(np.float32), right=True
    )
    gaps = {
        n: abs(probabilities[bin_indices == n].mean() - reference[bin_indices == n].mean())
        for n in set(bin_indices)
    }
    return {
        "ece": sum(gap * np.mean(bin_indices == n) for n, gap in gaps.items()),
        "mce": max(gaps.values()),
        "brier": np.mean((probabilities - reference) ** 2),
        "nll": -np.log(
            np.where(reference, probabilities, 1 - probabilities).clip(min=np.exp(-100))
        ).mean(),
        "voxel_auroc": mannwhitneyu(probabilities[reference], probabilities[~reference])[0]
        / reference.sum()
        / (~reference).sum(),
        "voxel_ap": np.mean(
            [reference[probabilities >= level].mean() for level in probabilities[reference]]
        ),
    }


def select_metrics(row, names):
    return {name: row[name] for name in names}


@pytest.mark.parametrize("kind", ["probabilities", "logits"])
def test_values_equal_monai_exacta_and_scikit_learn(kind):
    probabilities, labels = make_softmax_example()
    stored = probabilities if kind == "probabilities" else np.log(probabilities) + 3
    protocol = PROBABILITY_PROTOCOL | {"prediction": {"kind": kind}}
    rows = segeval.evaluate(stored, labels, (1, 1, 1), protocol, channel_axis=0)
    expected = load_recorded("examples")["calibration"]
    for name in "123":
        assert select_metrics(rows[name], PROBABILITY_PROTOCOL["metrics"]) == approx(
            expected[name] | expected["case"], abs=2e-6
        )


def test_single_channel_worked_example():
    probabilities = np.array([[0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 8]] * 2) / 8
    reference = np.array([[0, 0, 0, 1, 0, 0, 1, 0, 1, 1, 1, 1]] * 2, np.uint8)
    protocol = PROBABILITY_PROTOCOL | {
        "prediction": {"kind": "probabilities", "calibration_bins": 4}
    }
    (row,) = segeval.evaluate(probabilities, reference, (1, 1), protocol).values()
    assert select_metrics(row, STRUCTURE_METRICS) == approx(
        compute_expected_calibration(probabilities, reference > 0, bins=4)
    )
    assert (row["ece"], row["brier"], row["multiclass_brier"]) == approx((1 / 12, 1 / 8, 1 / 4))
    top = compute_expected_calibration(
        np.maximum(probabilities, 1 - probabilities), (probabilities > 0.5) == reference, bins=4
    )["ece"]
    assert (row["top_label_ece"], row["multiclass_nll"]) == approx((top, row["nll"]))


@settings(max_examples=15)
@given(seeds, st.permutations(range(3)))
def test_unions_ignored_and_reoriented_equal_brute_force(tmp_path_factory, seed, axes):
    directory, (probabilities, labels) = (
        tmp_path_factory.mktemp("study"),
        make_softmax_example(seed, shape=(7, 6, 5)),
    )
    probabilities = (probabilities * 16).round() / 16  # so that there are ties
    labels[0] = 9
    image = nib.Nifti1Image(np.moveaxis(probabilities, 0, -1), np.eye(4))
    nib.save(image.as_reoriented(np.column_stack([axes, [1, -1, 1]])), directory / "p.nii")
    structures = {"both": [1, 3], "second": 2}
    protocol = PROBABILITY_PROTOCOL | {
        "structures": structures,
        "ignore_label": 9,
        "include_background": True,
    }
    rows = segeval.evaluate(
        directory / "p.nii", save_nifti(directory / "r.nii", labels), protocol=protocol
    )
    for name, structure_labels in {"both": [1, 3], "second": [2], "background": [0]}.items():
        probability_map = probabilities[structure_labels].sum(axis=0).clip(max=1)
        assert select_metrics(rows[name], STRUCTURE_METRICS) == approx(
            compute_expected_calibration(probability_map[1:], np.isin(labels, structure_labels)[1:])
        )


def test_small_error_is_accurate_for_millions_of_voxels():
    probabilities = np.full((200, 200, 100), 0.99, np.float32)
    protocol = PROBABILITY_PROTOCOL | {"metrics": ["ece", "top_label_ece", "nll"]}
    (row,) = segeval.evaluate(
        probabilities, np.ones(probabilities.shape, np.uint8), (1, 1, 1), protocol
    ).values()
    confidence = float(np.float32(0.99))
    assert select_metrics(row, protocol["metrics"]) == approx(
        {"ece": 1 - confidence, "top_label_ece": 1 - confidence, "nll": -np.log(confidence)},
        rel=1e-9,
    )


def test_unpredicted_channel_and_missing_case_have_rows(study):
    soft = np.stack([0.8 - 0.7 * CUBE, 0.1 + 0.7 * CUBE, 0.1 + 0.0 * CUBE], axis=-1).astype(
        np.float32
    )
    study.add(soft, CUBE, "a").add(None, CUBE, "b")
    assert study.run_cli("--config", study.write_config(str(PROBABILITY_PROTOCOL))).code == 3
    results = segeval.load_results(study.out)
    assert [(row["status"], row["ece"]) for row in results.rows[1:]] == [
        ("absent", approx(0.1)), ("missing", 1), ("missing", 1)
    ]  # fmt: skip
    bins = [row for row in results.sheets["reliability.csv"].rows() if row["structure"] == "1"]
    assert [(row["voxels"], row["mean_probability"], row["share_true"]) for row in bins] == [
        (12**3 - 64, approx(0.1), 0), (64, approx(0.8), 1)
    ]  # fmt: skip


def test_missing_case_has_worst_calibration_for_the_background(study):
    probabilities = np.stack([0.9 - 0.8 * CUBE, 0.1 + 0.8 * CUBE], axis=-1).astype(np.float32)
    study.add(probabilities, CUBE, "a").add(None, CUBE, "b")
    rows = study.run(**PROBABILITY_PROTOCOL, include_background=True).rows
    assert [(row["status"], row["ece"]) for row in rows[2:]] == [("missing", 1)] * 2


def test_label_maps_require_nnunet_probabilities(study):
    with pytest.raises(segeval.UsageError, match="needs probabilities"):
        study.add(CUBE_SHIFTED_X, CUBE).run(metrics=["ece"])
    with pytest.raises(segeval.InputError, match="needs probabilities"):
        segeval.evaluate(CUBE_SHIFTED_X, CUBE, (1, 1, 1), {"metrics": ["brier"]})
    probabilities = (0.2 + 0.7 * CUBE_SHIFTED_X).astype(np.float32)
    np.savez(
        study.predictions / "a.npz",
        probabilities=np.stack([1 - probabilities.T, probabilities.T]).copy(),
    )
    results = study.run(metrics=["brier"])
    assert results.rows[0]["brier"] == approx(np.mean((probabilities - CUBE) ** 2))
    assert ".npz" in join_messages(results, "probabilities")


def test_classes_come_from_references():
    def compute_case_metrics(channels, labels, **keys):
        rows = segeval.evaluate(
            channels.astype(np.float32),
            labels,
            (1, 1, 1),
            PROBABILITY_PROTOCOL | keys,
            channel_axis=-1,
        )
        return select_metrics(
            next(iter(rows.values())), ["multiclass_nll", "multiclass_brier", "top_label_ece"]
        )

    two_labels = CUBE + 2 * np.roll(CUBE, 5, axis=0)
    assert list(compute_case_metrics(np.eye(2)[CUBE], two_labels).values()) == approx(
        np.array([100, 2, 1]) * 64 / 12**3
    )
    joined = {"x": {"reference": 1, "prediction": [1, 2]}}
    assert list(
        compute_case_metrics(
            np.eye(3)[two_labels], two_labels.clip(max=1), structures=joined
        ).values()
    ) == [0, 0, 0]


def test_partial_probabilities_are_refused(study):
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_X, CUBE, "b")
    np.savez(
        study.predictions / "a.npz",
        probabilities=np.stack([1 - CUBE_SHIFTED_X.T, CUBE_SHIFTED_X.T]).copy(),
    )
    with pytest.raises(segeval.UsageError, match=r"b\.nii\.gz have no"):
        study.run(metrics=["ece"])
