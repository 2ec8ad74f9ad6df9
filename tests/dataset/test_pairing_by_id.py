"""Pairing by case ID: only the references define the cohort and its case names."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segeval
from segeval.io.file_roles import QUALIFIERS
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, join_messages, run_cli
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

PREDICTIONS = [CUBE_SHIFTED_X, CUBE, np.roll(CUBE, 2, axis=0), np.roll(CUBE, 3, axis=0)]
EXPECTED_DICE = [0.75, 1, 0.5, 0.25]


def write_cases(prediction_names, reference_names, root="."):
    for name, prediction in zip(prediction_names, PREDICTIONS, strict=False):
        save_array(f"{root}/preds/{name}.nii.gz", prediction)
    for name in reference_names:
        save_array(f"{root}/refs/{name}.nii.gz", CUBE)


def format_names(template):
    return [template.format(index) for index in range(1, 5)]


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        ("train_{:03}", "test_{:03}"),
        ("testA_{}", "testB_{}"),
        ("benign ({})", "malignant ({})_mask"),
        ("p{}_left", "p{}_right"),
        ("p{}_pre", "p{}_post"),
        ("test-segmentation-{}", "segmentation-{}"),
        ("sub-{}_ses-02_run-01_dseg", "sub-{}_ses-01_dseg"),
        ("sub-{}_ses-2_run-1", "sub-{}_ses-1_run-2"),
        ("p{}_run2_fold1", "p{}_run1"),
        ("Tr_{:03}", "Ts_{:03}"),
        ("trainset_{}", "{}"),
        ("p{}_pretx", "p{}"),
        ("p{}_leftlung", "p{}_rightlung"),
        ("p{}_LCC", "p{}_RCC"),
        ("p{}_diastolic", "p{}_systolic"),
        ("p{}_week6", "p{}"),
        ("tumor_{}", "cyst_{}"),
        ("p{}_liver_pred", "p{}_spleen_gt"),
    ],
)
def test_qualifiers_need_patterns(prediction, reference):
    write_cases(format_names(prediction), format_names(reference))
    assert run_cli("run", "preds", "refs").code == 2
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


@settings(max_examples=15)
@given(
    st.sampled_from(sorted(QUALIFIERS)),
    st.sampled_from(["{word}_{id}", "{id}-{word}", "s{id}_{word}_1", "Case {id} ({word})"]),
    st.booleans(),
)
def test_qualifier_is_never_dropped(tmp_path_factory, qualifier, template, is_on_prediction):
    root = tmp_path_factory.mktemp("cases")
    name_lists = [format_names(template.format(word=text, id="{}")) for text in (qualifier, "xyz")]
    write_cases(*name_lists[:: 1 if is_on_prediction else -1], root)
    with pytest.raises(segeval.UsageError, match=rf"time point or class: {qualifier}\."):
        segeval.run(root / "preds", root / "refs")


def test_directories_named_by_case_get_working_patterns():
    write_cases(format_names("train_{}/pred"), format_names("test_{}/seg"))
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


def test_mixed_prediction_names_pair_by_unique_ids():
    ids = ["00132-000", "00217-000", "01325-000", "01444-000"]
    templates = ["{}", "SEG-{}", "STUDY_{}", "STUDY-{}-seg"]
    write_cases(map(str.format, templates, ids), [f"STUDY-{case}-seg" for case in ids])
    assert approx_dice(run_with_fixes()) == EXPECTED_DICE


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", [str, lambda value: value.hex, lambda value: value.hex[:8]])
def test_hashed_names_are_refused_with_a_manifest_hint(seed, form):
    rng = np.random.default_rng(seed)
    write_cases([form(uuid.UUID(bytes=rng.bytes(16))) for _ in range(4)], format_names("case{}"))
    result = run_cli("run", "preds", "refs")
    assert (result.code, parse_tries(result), "--manifest" in result.err) == (2, [], True)


def test_submission_that_omits_a_kind_of_case_is_incomplete():
    write_cases(format_names("hn{}"), [*format_names("hn{}"), *format_names("hn{}_mr")])
    expected = {"total": 8, "scored": 4, "missing": 4, "error": 0}
    assert segeval.run("preds", "refs").summary["cases"] == expected
    run_cli("challenge", "--input", "preds", "--references", "refs", "--out", "out")
    assert json.loads(Path("out/metrics.json").read_text())["cases"] == expected


@pytest.mark.parametrize("first_labelled", range(3))
def test_empty_references_are_not_taken_for_scans(first_labelled):
    for index in range(16):
        save_array(f"refs/hn{index:02}.nii.gz", CUBE)
        save_array(f"refs/hn{index:02}_mr.nii.gz", CUBE * (index % 3 == first_labelled))
        save_array(f"preds/hn{index:02}.nii.gz", CUBE_SHIFTED_X)
    assert segeval.run("preds", "refs").summary["cases"]["total"] == 32


def test_label_map_beside_named_reference_is_not_dropped():
    write_cases(format_names("c{}"), [*format_names("c{}_gt"), *format_names("c{}_other")])
    assert run_cli("run", "preds", "refs").code == 3
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


@pytest.mark.parametrize("prediction", ["c{}", "c{}_seg", "c{}_pred", "model-{:03}"])
@pytest.mark.parametrize(("reference", "case"), [("c{}_seg", "c{}"), ("c{}_lesion", "c{}_lesion")])
def test_case_names_come_from_the_references(prediction, reference, case):
    write_cases(format_names(prediction), format_names(reference))
    assert run_with_fixes().table.cases == format_names(case)
    for spelling in ("c{}", reference):
        Path("cases.csv").write_text("\n".join(["case", *format_names(spelling)[:2]]))
        assert approx_dice(segeval.run("preds", "refs", manifest="cases.csv")) == EXPECTED_DICE[:2]


def test_one_directory_with_two_unrelated_files_is_refused():
    save_array("both/test.nii.gz", CUBE_SHIFTED_X)
    save_array("both/gt.nii.gz", CUBE)
    result = run_cli("run", "both", "both")
    assert (result.code, "two files" in result.err) == (2, True)
    assert approx_dice(run_with_fixes("both", "both", steps=1)) == [0.75]


@pytest.mark.parametrize("name", ["c1.nii(1).gz", "c1.nii (1).gz", "c1.nii.gz.1"])
def test_file_with_altered_extension_is_named(name):
    write_cases(format_names("c{}"), format_names("c{}"))
    shutil.copy("preds/c1.nii.gz", f"preds/{name}")
    assert name in join_messages(run_with_fixes(), "passed_over")
    Path("refs/c1.nii.gz").rename(f"refs/{name}")
    assert run_cli("run", "preds", "refs").code == 3


def write_trainer(name, folds):
    for fold, indices in enumerate(folds):
        for index in indices:
            save_array(
                f"results/{name}/fold_{fold}/validation/c{index + 1}.nii.gz", PREDICTIONS[index]
            )


def test_two_trainers_are_offered_as_two_models():
    write_cases([], format_names("c{}"))
    write_trainer("unet__plans__2d", [[0, 1], [2, 3]])
    assert [row["fold"] for row in run_with_fixes("results", "refs").rows] == ["0", "0", "1", "1"]
    write_trainer("unet__plans__3d", [[0, 2], [1, 3]])
    shutil.rmtree("segeval-results")
    assert run_cli(*parse_tries(run_cli("run", "results", "refs"))[0]).code == 0
    for name in ("unet__plans__2d", "unet__plans__3d"):
        assert approx_dice(segeval.load_results(f"segeval-results/{name}")) == EXPECTED_DICE


def test_folds_that_share_cases_are_offered_one_by_one():
    write_cases([], format_names("c{}"))
    write_trainer("unet", [range(4), range(4)])
    result = run_cli("run", "results/unet", "refs")
    assert (result.code, result.err.count("both claim")) == (2, 1)
    assert approx_dice(run_with_fixes("results/unet", "refs", steps=1)) == EXPECTED_DICE


def test_each_suggestion_runs_after_the_others():
    for model in "abc":
        write_cases(format_names(f"{{}}_{model}"), format_names("{}"))
    lines = parse_tries(run_cli("run", "preds", "refs"))
    assert [run_cli(*line).code for line in (*lines, lines[0])] == [0] * 4


SCAN = np.random.default_rng(0).normal(size=CUBE.shape).astype(np.float32)


def test_unpaired_empty_references_stay_in_cohort():
    for name in ("ct_01", "ct_02", "ct_03", "us_04", "us_05"):
        save_array(f"refs/{name}.nii.gz", CUBE * (name not in ("ct_02", "ct_03")))
        save_array(f"preds/{name}.nii.gz", CUBE_SHIFTED_X)
    assert approx_dice(run_with_fixes()) == [0.75, 0, 0, 0.75, 0.75]


def test_empty_label_map_beside_a_named_reference_exits_3():
    write_cases(format_names("c{}"), format_names("c{}_gt"))
    for name in format_names("c{}_other"):
        save_array(f"refs/{name}.nii.gz", 0 * CUBE)
    assert run_cli("run", "preds", "refs").code == 3


@pytest.mark.parametrize("name", ["p4_auto_seg_corrected", "p4_auto_seg_v2"])
def test_reference_with_a_prediction_word_stays_in_the_cohort(name):
    names = ["p1_seg", "p2_seg", "p3_seg", name]
    write_cases(names, names)
    assert approx_dice(run_with_fixes()) == EXPECTED_DICE


def test_label_map_named_like_the_scans_stays_in_the_cohort():
    for index in range(10):
        save_array(f"refs/c{index}_seg.nii.gz", CUBE)
        save_array(f"refs/c{index}.nii.gz", SCAN)
        save_array(f"preds/c{index}_seg.nii.gz", CUBE_SHIFTED_X)
    save_array("refs/c98.nii.gz", SCAN)
    save_array("refs/c99.nii.gz", CUBE)
    assert segeval.run("preds", "refs").summary["cases"]["total"] == 11


@pytest.mark.parametrize(
    ("prediction", "reference", "copy_count", "step_count"),
    [
        ("c{}_pred", "c{}_gt", 4, 0),
        ("c{}_pred", "c{}_gt", 2, 0),
        ("c{}_unet", "c{}_gt", 4, 1),
        ("c{}_pred", "c{}_seg", 4, 1),
    ],
)
def test_reference_copies_are_not_scored(prediction, reference, copy_count, step_count):
    write_cases(format_names(prediction), format_names(reference))
    for name in format_names(reference)[:copy_count]:
        save_array(f"preds/{name}.nii.gz", CUBE.astype(np.float32))
    assert run_cli("run", "preds", "refs", "--out", "first").code == 2 * step_count
    assert (
        approx_dice(run_first_suggestion("preds", "refs") if step_count else run_with_fixes())
        == EXPECTED_DICE
    )


def run_first_suggestion(*directories):
    assert run_cli(*parse_tries(run_cli("run", *directories, "--out", "out"))[0]).code == 0
    return segeval.load_results("out")


@pytest.mark.parametrize("first_healthy", [0, 4])
def test_layout_is_independent_of_case_order(first_healthy):
    for index in range(12):
        for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
            save_array(f"{side}/p{index:02}/mask.nii.gz", CUBE)
            if index not in range(first_healthy, first_healthy + 8):
                save_array(f"{side}/p{index:02}/tumor.nii.gz", mask)
    assert sorted(approx_dice(segeval.run("preds", "refs")).expected) == [0.75] * 4 + [1] * 12


def test_model_directory_with_a_scan_word_is_offered():
    write_cases([], format_names("c{}"))
    for name, prediction in zip(format_names("c{}"), PREDICTIONS, strict=True):
        for directory, array in (("isen-20", CUBE), ("scan-20", prediction), ("images", SCAN)):
            save_array(f"models/{directory}/{name}.nii.gz", array)
    command = parse_tries(run_cli("run", "models", "refs", "--out", "out"))[0]
    assert [Path(argument).name for argument in command[1:4]] == ["isen-20", "scan-20", "refs"]
    assert run_cli(*command).code == 0
    assert approx_dice(segeval.load_results("out/scan-20")) == EXPECTED_DICE


def test_label_maps_are_suggested_before_scans():
    for name, prediction in zip(format_names("case{:04}"), PREDICTIONS, strict=True):
        for suffix, array in (("", SCAN), ("_unet", prediction), ("_manual", CUBE)):
            save_array(f"both/{name}{suffix}.nii.gz", array)
    assert approx_dice(run_first_suggestion("both", "both")) == EXPECTED_DICE


def test_bids_root_suggests_its_derivatives():
    reference = "derivatives/labels/sub-{0:03}/anat/sub-{0:03}_T2w_seg-manual"
    write_cases(format_names("sub-{:03}_T2w_pred"), format_names(reference))
    for name in format_names("sub-{0:03}/anat/sub-{0:03}_T2w"):
        save_array(f"refs/{name}.nii.gz", SCAN)
    assert approx_dice(run_first_suggestion("preds", "refs")) == EXPECTED_DICE


def test_two_raters_in_one_directory_get_reference_patterns():
    write_cases(format_names("c{}"), [*format_names("c{}_rater1"), *format_names("c{}_rater2")])
    assert approx_dice(run_first_suggestion("preds", "refs")) == EXPECTED_DICE


@pytest.mark.parametrize("suffix", ["frame01", "ses-01"])
def test_suffix_in_both_file_names_is_not_reported_as_dropped(suffix):
    write_cases(format_names(f"p{{}}_{suffix}"), format_names(f"p{{0}}/p{{0}}_{suffix}_gt"))
    results = run_with_fixes()
    assert approx_dice(results) == EXPECTED_DICE
    assert "dropped" not in join_messages(results, "suffix_dropped")


@pytest.mark.parametrize("prediction", ["pred_{}", "brats{}", "patient_{}", "nnUNet_epoch200_{}"])
def test_dataset_name_is_no_qualifier(prediction):
    write_cases(format_names(prediction), format_names("BraTS_{:03}"))
    assert approx_dice(run_with_fixes()) == EXPECTED_DICE
