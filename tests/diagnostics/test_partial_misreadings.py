"""Misreadings that concern only some cases, some labels, or one of several models."""

from pathlib import Path

import numpy as np
import pytest

import segeval
from tests.support.helpers import make_affine, make_block, run_cli
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

SHAPE, CASE_NAMES = (20, 20, 6), ["case1", "case2", "case3", "case4"]
REFERENCE = make_block(np.s_[2:6, 8:16, 1:5], SHAPE)
PREDICTION = np.roll(REFERENCE, 1, axis=0)  # Dice 0.75


def write_cases(**arrays):
    for directory, array in arrays.items():
        for name in CASE_NAMES:
            save_array(f"{directory}/{name}.nii.gz", array)


def test_one_inverted_prediction_fails():
    write_cases(preds=PREDICTION, refs=REFERENCE)
    save_array("preds/case3.nii.gz", 1 - PREDICTION)
    result = run_cli("run", "preds", "refs")
    assert result.code == 3 and "In case3, the prediction is the complement" in result.err


def test_chance_overlap_of_one_complement_succeeds():
    """Both masks are large, so the prediction's complement has a Dice of 2·4/(8+10) by chance."""
    write_cases(preds=PREDICTION, refs=REFERENCE)
    save_array("refs/case3.nii.gz", make_block(np.s_[:10], SHAPE))
    save_array("preds/case3.nii.gz", 1 - make_block(np.s_[6:14], SHAPE))
    assert approx_dice(run_with_fixes()) == [0.75, 0.75, 2 * 6 / (10 + 12), 0.75]


def test_empty_predictions_do_not_skew_inversion_majority():
    write_cases(preds=0 * PREDICTION, refs=REFERENCE)
    save_array("refs/case3.nii.gz", 1 - REFERENCE)
    assert approx_dice(run_with_fixes()) == [0] * 4


def test_setting_that_inverts_valid_model_fails():
    write_cases(preds=PREDICTION, refs=REFERENCE)
    result = run_cli("run", "preds", "refs", "--set", "prediction.background=1")
    assert result.code == 3 and "without prediction.background" in result.err


@pytest.mark.parametrize(("mask", "code"), [(REFERENCE, 3), (0 * REFERENCE, 0)])
def test_one_prediction_linked_to_its_reference_fails_unless_empty(mask, code):
    write_cases(preds=PREDICTION, refs=REFERENCE)
    save_array("refs/case2.nii.gz", mask)
    Path("preds/case2.nii.gz").unlink()
    Path("preds/case2.nii.gz").hardlink_to("refs/case2.nii.gz")
    assert run_cli("run", "preds", "refs").code == code


@pytest.mark.parametrize("models", [("good", "bad"), ("x=bad", "good")])
def test_suggestion_for_one_model_keeps_other_unchanged(models):
    write_cases(good=PREDICTION, bad=1 - PREDICTION, refs=REFERENCE)
    result = run_cli("run", "--quiet", *models, "refs", "--jobs", "1")
    assert result.code == 3 and "good" not in parse_tries(result)[0]
    assert run_cli(*parse_tries(result)[0]).code == 0
    for name in (model.partition("=")[0] for model in models):
        assert approx_dice(segeval.load_results(f"segeval-results/{name}")) == [0.75] * 4


def test_transposed_labels_in_a_symmetric_foreground_are_found():
    reference = make_block(np.s_[4:16, 4:16], SHAPE) + make_block(np.s_[4:16, 4:10], SHAPE)
    write_cases(preds=reference.transpose(1, 0, 2), refs=reference)
    assert approx_dice(run_with_fixes(steps=1)) == [1] * 8


def test_wrong_header_is_found_under_a_merging_relabel():
    write_cases(refs=REFERENCE)
    for name in CASE_NAMES:
        labels = PREDICTION + make_block(np.s_[3, 8, 1], SHAPE)
        save_array(f"preds/{name}.nii.gz", labels, affine=make_affine((-1, 1, 1), (19, 0, 0)))
    assert (
        approx_dice(run_with_fixes("preds", "refs", "--set", "prediction.relabel={2: 1}", steps=1))
        == [0.75] * 4
    )


def make_stripes(labels):
    return sum(make_block(np.s_[3 * i : 3 * i + 2, 2:9], SHAPE, n) for i, n in enumerate(labels))


def test_confused_class_gets_no_relabelling():
    write_cases(preds=make_stripes([1, 2, 3, 5, 0]), refs=make_stripes([1, 2, 3, 4, 5]))
    assert approx_dice(run_with_fixes()) == [1, 1, 1, 0, 0] * 4


@pytest.mark.parametrize(
    "setting", ["reference.names={1: a, 2: b, 3: c, 4: d}", "structures={a: 1, b: 2, c: 3, d: 4}"]
)
def test_named_class_that_no_reference_has_gets_no_relabelling(setting):
    write_cases(preds=make_stripes([1, 2, 4]), refs=make_stripes([1, 2, 3]))
    assert approx_dice(run_with_fixes("preds", "refs", "--set", setting)) == [1, 1, 0, 0] * 4


def test_unused_label_in_place_of_a_declared_one_fails():
    write_cases(preds=make_stripes([1, 2, 4]), refs=make_stripes([1, 2, 3]))
    arguments = "preds", "refs", "--set", "structures={a: 1, b: 2, c: 3}"
    assert run_cli("run", *arguments).code == 3
    assert approx_dice(run_with_fixes(*arguments, steps=1)) == [1] * 12


def test_prediction_does_not_select_reference_grey_levels():
    reference = make_stripes([255, 227, 199, 142, 85])
    write_cases(preds=make_stripes([1, 1, 1, 0, 0]), refs=reference)
    assert approx_dice(run_with_fixes(steps=1)) == [2 * 3 / (3 + 4)] * 4


def test_gate_on_structure_1_gets_a_fix_for_references_of_255():
    write_cases(preds=PREDICTION, refs=REFERENCE * 255)
    gate = "gates=[{metric: dice, structure: 1, min: 0.7}]"
    assert approx_dice(run_with_fixes("preds", "refs", "--set", gate, steps=1)) == [0.75] * 4


def test_subset_does_not_hide_an_offset():
    for index in range(1, 5):
        save_array(f"refs/case{index}.nii.gz", np.roll(REFERENCE, 2 * index, axis=0))
        save_array(f"preds/case{index - 1}.nii.gz", np.roll(PREDICTION, 2 * index, axis=0))
    assert (
        approx_dice(run_with_fixes("preds", "refs", "--set", "cases.only=predicted", steps=1))
        == [0.75] * 4
    )


def test_binary_prediction_of_graded_lesions_selects_all_grades():
    """Grade 3 has 96% of the volume, so the union's Dice is only 0.02 above that of grade 3."""
    lesions = {3: np.s_[2:14, 2:14, 1:5], 2: np.s_[2:5, 2:4, 1:3], 4: np.s_[8:11, 2:4, 1:3]}
    for grade, block in lesions.items():
        save_array(f"refs/case{grade}.nii.gz", make_block(block, SHAPE, grade))
        save_array(f"preds/case{grade}.nii.gz", make_block(block, SHAPE))
    assert approx_dice(run_with_fixes(steps=1)) == [1, 1, 1]
    result = run_cli("run", "preds", "refs", "--set", "structures=[2, 3, 4]", "--out", "declared")
    assert result.code == 3 and "lies on the references' 2, 3, 4" in " ".join(result.err.split())
