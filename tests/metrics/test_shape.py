"""Volume, boundary, centreline and confusion-matrix metrics."""

import numpy as np
from hypothesis import given
from pytest import approx
from scipy import ndimage

from tests.support import oracle
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, join_messages, make_block, score_pair
from tests.support.strategies import pairs


def test_volume_metrics():
    names = ["signed_rve", "volume_difference_ml", "volume_similarity"]
    scores = score_pair(CUBE & CUBE_SHIFTED_X, CUBE, (1, 2, 5), metrics=names)
    assert [scores[name] for name in names] == approx([-0.25, -0.16, 1 - 16 / 112])


@given(pairs())
def test_boundary_iou_in_millimetres(pair):
    prediction, reference = (
        mask & (ndimage.distance_transform_edt(~oracle.find_border(mask), pair[2]) < 2 * (1 - 1e-6))
        for mask in pair[:2]
    )
    assert score_pair(*pair, metrics=["boundary_iou"])["boundary_iou"] == approx(
        (prediction & reference).sum() / (prediction | reference).sum()
    )


def test_cldice_detects_gap_and_ignores_thickness():
    line = make_block(np.s_[5, 5, 1:21], (11, 11, 22))
    broken = line & ~make_block(np.s_[:, :, 8:13], line.shape)
    assert score_pair(broken, line, metrics=["cldice"])["cldice"] == approx(2 * 0.75 / 1.75)
    assert (
        score_pair(make_block(np.s_[4:7, 4:7, 1:21], line.shape), line, metrics=["cldice"])[
            "cldice"
        ]
        == 1
    )
    assert score_pair(CUBE, CUBE, metrics=["cldice"])["cldice"] == 1


def test_added_path_length_is_per_slice():
    def compute_apl(prediction, reference, spacing=(1, 1, 3), tolerance=1):
        return score_pair(
            prediction, reference, spacing, metrics=["apl"], surface={"tolerance_mm": tolerance}
        )["apl"]

    contour = 4 * 3 + 4 * 0.5**0.5  # a 4×4 square with its corners cut
    short = make_block(np.s_[2:6, 2:6, 2:5])
    assert [compute_apl(CUBE_SHIFTED_X, CUBE), compute_apl(CUBE, EMPTY)] == [0, 0]
    assert compute_apl(EMPTY, CUBE) == approx(4 * contour)
    assert (
        compute_apl(short, CUBE, tolerance=9)
        == compute_apl(short.T, CUBE.T, (3, 1, 1))
        == approx(contour)
    )


def make_two_class_pair():
    reference = np.array([[0, 0, 0, 0, 1, 1, 1, 1, 2, 2]] * 2, np.uint8)
    return np.array([[0, 0, 0, 1, 1, 1, 1, 2, 2, 0]] * 2, np.uint8), reference


def test_accuracies_and_the_confusion_matrix(study):
    results = study.add(*make_two_class_pair()).run()
    classes = results.summary["classes"]
    assert classes["confusion"] == {
        "background": {"background": 6, "1": 2},
        "1": {"1": 6, "2": 2},
        "2": {"2": 2, "background": 2},
    }
    expected = {
        "pixel_accuracy": 0.7,
        "class_weighted_accuracy": 4 / 6,
        "mean_class_accuracy": (3 / 4 + 1 / 2) / 2,
        "mean_iou": (3 / 5 + 1 / 3) / 2,
    }
    assert classes["mean"] == classes["pooled"] == approx(expected)
    assert results.sheets["accuracy.csv"].rows() == [{"case": "a", **classes["mean"]}]
    assert sum(row["voxels"] for row in results.sheets["confusion.csv"].rows()) == 20


def test_averages_can_include_background(study):
    summary = study.add(*make_two_class_pair()).run(include_background=True).summary
    expected = (3 / 5 + 3 / 5 + 1 / 3) / 3
    assert (summary["macro"]["iou"], summary["classes"]["mean"]["mean_iou"]) == approx(
        (expected,) * 2
    )


def test_left_right_swap_is_reported_per_case(study):
    right = CUBE[::-1]
    study.add(CUBE + 2 * right, CUBE + 2 * right).add(2 * CUBE + right, CUBE + 2 * right, "b")
    results = study.run(structures={"left": 1, "right": 2})
    assert [finding.case for finding in results.findings] == ["b"]
    assert "'left' and 'right'" in join_messages(results, "label_swap")
