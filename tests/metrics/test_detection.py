"""Lesion detection metrics, confidences and per-lesion scores."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import segeval
from tests.support.challenge_cases import write_cohort
from tests.support.cohorts import FAST_BOOTSTRAP, evaluate_cohort
from tests.support.helpers import CUBE, EMPTY, join_messages, make_affine, make_block, score_pair
from tests.support.strategies import pairs, seeds

DISTANT_LESION = make_block(np.s_[8:11, 8:11, 8:11])
METRICS = [
    "lesion_ap",
    "lesion_recall_at_0.25fp",
    "patient_auroc",
    "patient_sensitivity",
    "patient_specificity",
]


def get_cohort_values(results):
    (structure_summary,) = results.summary["structures"].values()
    return [structure_summary["cohort"][name]["value"] for name in METRICS]


@pytest.fixture
def four_cases(study):
    """By confidence: a hit, a false lesion, a hit, and a false one. A third lesion is missed."""
    maps = [0.9 * CUBE + 0.3 * DISTANT_LESION, 0.8 * DISTANT_LESION, 0.6 * CUBE, 0.0 * CUBE]
    for index, (detection_map, reference) in enumerate(
        zip(maps, [CUBE, EMPTY, CUBE | DISTANT_LESION, EMPTY], strict=True)
    ):
        study.add(detection_map.astype(np.float32), reference, f"c{index}")
    return study


def test_worked_example_and_stored_results(four_cases):
    assert four_cases.run_cli("--preset", "picai", "--set", f"metrics={METRICS}").code == 0
    results = segeval.load_results(four_cases.out)
    assert get_cohort_values(results) == approx([(1 + 2 / 3) / 3, 2 / 3, 3 / 4, 1, 1 / 2])
    curve = [(row["false_per_case"], row["recall"]) for row in results.sheets["froc.csv"].rows()]
    assert np.array(curve) == approx(np.array([(0, 1), (0.25, 1), (0.25, 2), (0.5, 2)]) / [1, 3])
    predicted = [row for row in results.sheets["lesions.csv"].rows() if row["side"] == "prediction"]
    assert [row["confidence"] for row in predicted] == approx([0.9, 0.3, 0.8, 0.6])


@pytest.mark.parametrize("case", range(4))
def test_missing_case_improves_no_metric(four_cases, case):
    before = get_cohort_values(four_cases.run(preset="picai", metrics=METRICS))
    (four_cases.predictions / f"c{case}.nii.gz").unlink()
    after = get_cohort_values(four_cases.run(preset="picai", metrics=METRICS))
    assert after[:2] == [None, None]
    assert all(np.less_equal(after[2:], before[2:]))


@settings(max_examples=15)
@given(seeds, st.permutations(range(3)), st.booleans())
def test_confidence_is_maximum_lesion_probability(tmp_path_factory, seed, axes, is_argmax):
    directory, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(seed)
    prediction = (rng.random((9, 8, 7)) ** 9).astype(np.float32)
    affine = nib.affines.from_matvec(np.eye(3), (3, 0, 0))
    image = nib.Nifti1Image(
        np.stack([1 - prediction, prediction], -1) if is_argmax else prediction, affine
    )
    nib.save(image.as_reoriented(np.column_stack([axes, [-1, 1, -1]])), directory / "p.nii")
    nib.save(
        nib.Nifti1Image(np.ones((6, 8, 7), np.uint8), make_affine(origin=(5, 0, 0))),
        directory / "r.nii",
    )
    protocol = {"metrics": ["lesion_f1"], "prediction": {"kind": "probabilities"}}
    rows = (
        segeval.run(directory / "p.nii", directory / "r.nii", protocol).sheets["lesions.csv"].rows()
    )
    parts, count = ndimage.label(prediction > 0.5, np.ones((3, 3, 3)))
    expected = sorted(ndimage.maximum(prediction, parts, range(1, count + 1)))
    assert sorted(row["confidence"] for row in rows[1:]) == approx(expected)


def test_softmax_is_not_detection_map(tmp_path):
    results = segeval.run(
        *write_cohort("picai-softmax", tmp_path), {"aggregate": FAST_BOOTSTRAP}, preset="picai"
    )
    assert (results.complete, results.fixes[0].settings) == (
        False,
        ("prediction.candidates=peaks",),
    )


def test_label_maps_report_constant_confidence(study):
    results = study.add(CUBE | DISTANT_LESION, CUBE).run(metrics=METRICS)
    assert (
        get_cohort_values(results)[0],
        "confidence 1" in join_messages(results, "probabilities"),
    ) == (
        0.5,
        True,
    )


def test_duplicate_match_is_false_positive_or_ignored():
    halves = CUBE * (np.arange(12) != 4)[:, None, None].astype(np.uint8)
    for rule, false in (("count", 1), ("ignore", 0)):
        scores = score_pair(
            halves,
            CUBE,
            metrics=["lesion_fp", "lesion_count_difference"],
            lesions={"duplicates": rule},
        )
        assert (scores["lesion_fp"], scores["lesion_count_difference"]) == (false, 1)


def test_touching_and_split_labels_are_separate_lesions():
    labels = CUBE + 2 * make_block(np.s_[6:8, 2:6, 2:6]) + DISTANT_LESION
    for instances, count in {"components": 2, "labels": 2, "label_components": 3}.items():
        keys = {"structures": {"all": "*"}, "lesions": {"instances": instances}}
        assert score_pair(labels, labels, metrics=["lesion_tp"], **keys)["lesion_tp"] == count


def test_structure_lesion_rules_extend_defaults():
    structures = {"a": 1, "b": {"reference": 1, "lesions": {"min_volume_mm3": 30}}}
    keys = {"structures": structures, "metrics": ["lesion_fn"], "lesions": {"connectivity": 6}}
    results = evaluate_cohort(
        [EMPTY], [CUBE | DISTANT_LESION | make_block(np.s_[6, 6, 6])], (1, 1, 1), **keys
    )
    assert [row["lesion_fn"] for row in results.rows] == [3, 1]
    assert segeval.load_protocol(results.protocol.to_dict()).get_lesion_rules("b").connectivity == 6
    with pytest.raises(segeval.ProtocolError, match="'c' is not a structure"):
        segeval.load_protocol(keys | {"lesions": {"joined_by": "c"}})


@given(pairs())
def test_single_match_equals_structure_scores(pair):
    names = ["dice", "hd95", "assd", "nsd"]
    metrics = [*names, *(f"matched_{name}" for name in names), "lesion_nsd"]
    scores = score_pair(*pair, metrics=metrics, lesions={"instances": "labels", "threshold": 1e-9})
    if scores["tp"]:
        assert [scores[name] for name in metrics[4:]] == approx(
            [scores[n] for n in (*names, "nsd")]
        )
    else:
        assert (scores["matched_dice"], scores["lesion_nsd"]) == (0, 0)


@pytest.mark.parametrize("method", ["voxel", "surfel", "corner", "mesh", "band"])
def test_merged_prediction_has_nsd_per_lesion(method):
    prediction, reference = np.zeros((2, 90, 8, 8), np.uint8)
    prediction[1:88, 2:6, 2:5], reference[2:86:4, 3:7, 3] = 1, 1
    keys = {"surface": {"method": method, "tolerance_mm": 1.5}, "lesions": {"matching": "overlap"}}
    single_lesions = [
        reference * (np.arange(90) == x)[:, None, None].astype(np.uint8) for x in range(2, 86, 4)
    ]
    expected = np.mean(
        [
            score_pair(prediction, lesion, metrics=["nsd"], **keys)["nsd"]
            for lesion in single_lesions
        ]
    )
    assert score_pair(prediction, reference, metrics=["lesion_nsd"], **keys)[
        "lesion_nsd"
    ] == approx(expected)


def test_volume_pooling_weights_cases_by_voxels(study):
    study.add(CUBE, CUBE, "a", (1, 1, 3)).add(DISTANT_LESION, CUBE, "b")
    keys = {"metrics": ["dice", "aggregated_dice"], "aggregate": {"pooling": "volume"}}
    summary = study.run(**keys).summary
    expected = 2 * 64 * 3 / (2 * 64 * 3 + 64 + 27)
    assert (summary["micro"]["dice"], summary["macro"]["aggregated_dice"]) == approx(
        (expected,) * 2
    )
    assert study.run().summary["micro"]["dice"] == approx(128 / (128 + 91))


def test_removed_small_component_is_background():
    keys = {"metrics": ["dice"], "include_background": True, "lesions": {"erase_voxels": 27}}
    assert [
        row["dice"]
        for row in segeval.evaluate(CUBE | DISTANT_LESION, CUBE, (1, 1, 1), keys).values()
    ] == [1, 1]
