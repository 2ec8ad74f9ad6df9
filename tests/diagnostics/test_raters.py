"""Discovery, decoding and validation of additional raters' files."""

import re
from pathlib import Path

import numpy as np
import pytest

import segeval
from tests.support.helpers import make_affine, make_block, run_cli
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

SHAPE, CASE_NAMES = (30, 30, 8), ["case1", "case2", "case3"]
REFERENCE = make_block(np.s_[2:8, 14:26, 1:5], SHAPE)
PREDICTION = np.roll(REFERENCE, 3, axis=0)  # Dice 0.5
AFFINE = make_affine((2, 2, 2))
RUN_ARGUMENTS = ("preds", "refs", "--rater", "rater")


def write_cases(directory, array, template="{}.nii.gz", affine=AFFINE):
    for name in CASE_NAMES:
        options = {"affine": affine} if ".nii" in template else {}
        save_array(Path(directory, template.format(name)), array, **options)


@pytest.fixture
def saved_cohort():
    write_cases("preds", PREDICTION)
    write_cases("refs", REFERENCE)


@pytest.mark.parametrize(
    ("code", "array", "affine"),
    [
        ("inverted", 1 - REFERENCE, AFFINE),
        ("transposed", REFERENCE.transpose(1, 0, 2), AFFINE),
        ("transposed", REFERENCE, make_affine((-2, 2, 2), (58, 0, 0))),
        ("transposed", REFERENCE[::-1, ::-1], AFFINE),
        ("label_mismatch", REFERENCE * 2, AFFINE),
    ],
)
def test_misread_rater_fails_run_and_agreement(saved_cohort, code, array, affine):
    write_cases("rater", array, affine=affine)
    for command in (["run", *RUN_ARGUMENTS], ["agreement", "refs", "rater"]):
        result = run_cli(*command)
        assert result.code == 3 and f"error ({code})" in result.err
        assert "prediction." not in result.err and "masks of rater" in result.err
        assert run_cli(*parse_tries(result)[-1]).code == 0


def test_disagreeing_rater_succeeds(saved_cohort):
    write_cases("rater", np.roll(REFERENCE, 5, axis=0))
    assert approx_dice(run_with_fixes(*RUN_ARGUMENTS)) == [(0.5 + 4 / 6) / 2] * 3


@pytest.mark.parametrize("array", [REFERENCE * 255, 1 - REFERENCE])
def test_one_misread_file_of_a_rater_fails(saved_cohort, array):
    write_cases("rater", REFERENCE)
    save_array("rater/case2.nii.gz", array, affine=AFFINE)
    result = run_cli("run", *RUN_ARGUMENTS, "--set", "structures={liver: 1}")
    assert result.code == 3 and "In case2, the masks of rater" in result.err


def test_rater_is_compared_by_structure(saved_cohort):
    save_array("refs/case1.nii.gz", REFERENCE * 255, affine=AFFINE)
    write_cases("rater", REFERENCE * 255)
    assert approx_dice(run_with_fixes(*RUN_ARGUMENTS)) == [0.5] * 3


@pytest.mark.parametrize(
    "templates", [("{}_manual.nii.gz", "{}_pred.nii.gz"), ("{}/gt.nii.gz", "{}/pred.nii.gz")]
)
def test_predictions_beside_a_raters_files_are_not_the_rater(saved_cohort, templates):
    write_cases("rater", REFERENCE, templates[0])
    write_cases("rater", PREDICTION, templates[1])
    assert approx_dice(run_with_fixes(*RUN_ARGUMENTS)) == [0.5] * 3
    study = segeval.agreement(["refs", "rater"], {"metrics": ["dice"]}, jobs=1)
    assert {row["mean"] for row in study["ceiling"]} == {1}


def test_model_as_a_rater_is_same_input(saved_cohort):
    for command in (
        ["run", "preds", "refs", "--rater", "preds"],
        ["agreement", "refs", "preds", "--model", "preds"],
    ):
        result = run_cli(*command)
        assert result.code == 3 and "error (same_input)" in result.err


def test_agreement_suggests_the_setting_for_a_misread_model(saved_cohort):
    write_cases("rater", REFERENCE)
    write_cases("preds", 1 - PREDICTION)
    suggestion = parse_tries(run_cli("agreement", "refs", "rater", "--model", "preds"))[0]
    assert "prediction.background=1" in suggestion and run_cli(*suggestion).code == 0


def test_refusal_of_a_raters_names_gives_the_patterns():
    write_cases("preds", PREDICTION)
    write_cases("refs", REFERENCE, "{}_ann.nii.gz")
    write_cases("rater", REFERENCE, "{}_bob.nii.gz")
    rater, references = re.findall('"([^"]+)"', run_cli("run", *RUN_ARGUMENTS).err)
    assert approx_dice(run_with_fixes("preds", references, "--rater", rater)) == [0.5] * 3


def test_rater_numbered_from_zero_is_refused(saved_cohort):
    for index in range(3):
        save_array(f"rater/case{index}.nii.gz", REFERENCE, affine=AFFINE)
    result = run_cli("run", *RUN_ARGUMENTS)
    assert result.code == 2 and "seems to be offset from" in result.err


def test_rater_on_black_matches_references_on_white():
    def paint(mask, background):
        return np.where(mask[:, :, 1:2] > 0, np.uint8([255, 0, 0]), np.uint8(background))

    write_cases("preds", paint(PREDICTION, 255), "{}.png")
    write_cases("refs", paint(REFERENCE, 255), "{}.png")
    write_cases("rater", paint(REFERENCE, 0), "{}.png")
    assert approx_dice(run_with_fixes(*RUN_ARGUMENTS)) == [0.5] * 3


def test_unknown_name_in_a_raters_table_is_refused():
    labels = sum(make_block(np.s_[4 * n : 4 * n + 3, :9], SHAPE, n) for n in (1, 2, 3))
    tables = {"a/refs": "liver spleen kidney", "b/rater": "spleen liver kidneys"}
    for directory in ("preds", *tables):
        write_cases(directory, labels)
    for directory, names in tables.items():
        rows = (f"{label}\t{name}\n" for label, name in enumerate(names.split(), start=1))
        Path(directory, "dseg.tsv").write_text("index\tname\n" + "".join(rows))
    result = run_cli("run", "preds", "a/refs", "--rater", "b/rater")
    assert result.code == 2 and "no kidneys" in result.err
