"""What the commands print for common mistakes, and the rows and columns that they omit."""

import re

import numpy as np
import pytest

from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    join_messages,
    make_affine,
    make_block,
    run_cli,
    save_nifti,
)


def test_single_path_asks_for_both_sides(cohort):
    result = run_cli("run", cohort.predictions)
    assert result.code == 2 and "give the predictions and then the references" in result.err


@pytest.mark.parametrize(
    ("file_names", "expected"), [([], " is empty."), (["notes.log"], "only notes.log.")]
)
def test_directory_without_masks_is_described(cohort, tmp_path, file_names, expected):
    directory = tmp_path / "other"
    directory.mkdir()
    for name in file_names:
        (directory / name).touch()
    result = run_cli("run", directory, cohort.references)
    assert result.code == 2 and expected in result.err


def test_differing_messages_name_their_example(cohort):
    for path in cohort.predictions.glob("c[12].nii.gz"):
        path.write_bytes(b"damaged")
    assert "2 cases (c1, c2), for example c1: " in cohort.run_cli().err


def test_identical_messages_name_no_example(study):
    for name in "ab":
        study.add(CUBE[:-1], CUBE, name)
    assert "(cropped_grid): 2 cases (a, b): " in study.run_cli().err


@pytest.mark.parametrize("is_damaged", [False, True])
def test_unreadable_reference_rule_needs_an_error(study, is_damaged):
    study.add(CUBE, CUBE, "a").add(CUBE if is_damaged else None, CUBE, "b")
    if is_damaged:
        (study.references / "b.nii.gz").write_bytes(b"damaged")
    output = study.run_cli().out
    assert "worst values" in output and ("unreadable" in output) == is_damaged


def test_check_counts_cases(cohort):
    assert "Checked 8 cases: 0 errors" in run_cli("check", *cohort.directories).out


def test_explain_prints_no_table_without_scores(study):
    study.add(None, CUBE, "a")
    save_nifti(study.predictions / "a.nii.gz", CUBE, make_affine((3, 3, 3)))
    result = run_cli("explain", *study.directories)
    assert (result.code, result.out) == (3, "0 of 1 case scored, so there is nothing to explain.\n")
    assert result.err.count("set geometry.mismatch to resample") == 1


def test_lesion_table_omits_empty_columns(study):
    # The cube has 64 voxels of 1 mm³, and no reference is empty.
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli("--set", "metrics=[lesion_f1]").out
    assert output.count(" ml") == 1 and "0.01–0.1 ml" in output and "with none" not in output


def test_lesion_table_without_lesions_has_no_sizes(study):
    study.add(EMPTY, EMPTY)
    output = study.run_cli("--set", "metrics=[lesion_f1]", "--set", "structures={a: 1}").out
    assert " ml" not in output and "with lesions" not in output


def test_worsened_case_has_both_values(study, tmp_path):
    study.add(CUBE_SHIFTED_X, CUBE)
    run_cli("run", study.references, study.references, "--out", tmp_path / "baseline",
            "--set", "accept_findings=[same_input]")  # fmt: skip
    gates = "gates=[{metric: dice, max_worsening: 0.1}]"
    assert (
        "a (1.000 to 0.750)"
        in study.run_cli("--set", gates, "--baseline", tmp_path / "baseline").out
    )


def test_raw_columns_are_defined(study):
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli("--set", "postprocess.keep_largest=1").out
    assert "limited to the largest 1" in output and "before post-processing" in output


def run_agreement(root, model_mask, *options):
    for name, mask in {"one": CUBE, "two": CUBE_SHIFTED_X, "model": model_mask}.items():
        for case in "abcdef":
            save_nifti(root / name / f"{case}.nii.gz", mask)
    return run_cli("agreement", root / "one", root / "two", "--model", root / "model", *options).out


def test_agreement_only_names_further_worse_metrics(tmp_path):
    output = run_agreement(tmp_path, np.roll(CUBE, 2, axis=2))
    assert re.search("Dice +worse", output) and not re.search("IoU +worse", output)
    assert "also worse by iou" in output


def test_agreement_shows_the_only_worse_metric(tmp_path):
    model_mask = np.maximum(CUBE, CUBE_SHIFTED_X) + make_block(np.s_[9:10, 9:10, 9:10])
    output = run_agreement(tmp_path, model_mask, "--set", "metrics=[dice, iou, recall, hd]")
    assert re.search(r"HD \(mm\) +worse", output) and not re.search("Dice +worse", output)


def test_agreement_opens_with_the_claim(tmp_path):
    output = run_agreement(tmp_path, np.roll(CUBE, 2, axis=2))
    assert "the model against the raters' mean" in output.splitlines()[0].lower()


def test_stored_finding_states_its_remedy_once(study):
    save_nifti(study.predictions / "a.nii.gz", CUBE, make_affine((2, 2, 2)))
    message = join_messages(study.add(None, CUBE, spacing=(3, 3, 3)).run(), "bad_input")
    assert message.count("use_reference_header") == message.count("geometry.mismatch") == 1


def test_init_shows_a_union_of_labels(study, tmp_path):
    study.add(None, CUBE, "a").add(None, 2 * CUBE, "b")
    run_cli("init", study.references, "--out", tmp_path / "starter.yaml")
    assert "NAME: {reference: [1, 2], prediction: 1}" in (tmp_path / "starter.yaml").read_text()


def test_report_names_the_figure_directory(study, tmp_path):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    result = run_cli("report", study.out, "--pictures", 0, "--figures", tmp_path / "figures")
    assert f"Wrote {tmp_path / 'figures'}" in result.out
