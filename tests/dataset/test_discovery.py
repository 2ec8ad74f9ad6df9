"""File discovery in common directory layouts, automatic or after a suggested fix."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segeval
from segeval.cli.try_lines import apply_fix_to_arguments
from segeval.dataset.case_ids import find_filename_patterns
from segeval.errors import SuggestedFix
from segeval.shell import format_command_line
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    join_messages,
    run_cli,
    run_subprocess,
    save_nifti,
)
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

# Each case has a different Dice, so a wrong pairing is detectable.
PREDICTIONS = [CUBE_SHIFTED_X, CUBE, np.roll(CUBE, 2, axis=0)]
EXPECTED_DICE = [0.75, 1, 0.5]
SCAN = CUBE * np.int16(1000) - 500


def write_cohort(prediction, reference, *scans, numbers=(1, 2, 3), shift=0):
    for number, mask in zip(numbers, PREDICTIONS, strict=False):
        save_array(prediction.format(n=number + shift) + ".nii.gz", mask)
        save_array(reference.format(n=number) + ".nii.gz", CUBE)
        for scan in scans:
            save_array(scan.format(n=number) + ".nii.gz", SCAN)


@pytest.mark.parametrize("numbers", [(1,), (7, 8, 9), (8, 9, 10)])
@pytest.mark.parametrize(
    ("prediction", "reference"),
    [
        ("unet-segmentation-{n}", "segmentation-{n}"),
        ("img{n:04}", "label{n:04}"),
        ("case_{n}", "case_{n:03}"),
        ("Case-{n:02}", "case_{n:02}"),
        ("{n}", "{n:02}_manual1"),
        ("p{n}-seg-st-1", "p{n}-seg-1"),
        ("c{n}/c{n}_pred", "c{n}/c{n}_seg"),
        ("c{n}", "c{n}/segmentation"),
        ("c{n}/prediction", "c{n}/anat/c{n}_dseg"),
        ("s{n}/ses-1/anat/s{n}_ses-1_dseg", "s{n}/ses-1/anat/s{n}_ses-1_dseg"),
    ],
)
def test_ids_pair_with_any_affixes(prediction, reference, numbers):
    write_cohort(f"preds/{prediction}", f"refs/{reference}", numbers=numbers)
    assert sorted(row["dice"] for row in run_with_fixes().rows) == sorted(
        EXPECTED_DICE[: len(numbers)]
    )


def test_words_inside_ids():
    for (a, b), mask in zip([(1, 1), (1, 2), (2, 1)], PREDICTIONS, strict=True):
        save_array(f"preds/p{a}-seg-st-{b}.nii.gz", mask)
        save_array(f"refs/p{a}-seg-{b}.nii.gz", CUBE)
    results = run_with_fixes()
    assert approx_dice(results) == EXPECTED_DICE
    assert "p1-seg-st-1.nii.gz pairs with p1-seg-1.nii.gz" in join_messages(
        results, "loose_pairing"
    )


@given(
    st.sets(st.integers(0, 300), min_size=2, max_size=12),
    st.lists(st.sampled_from(["", "case_", "img", "Sub-"]), min_size=2, max_size=2),
    st.lists(st.sampled_from(["", "_pred", "-x", "_seg"]), min_size=2, max_size=2),
    st.lists(st.integers(1, 4), min_size=2, max_size=2),
)
def test_files_pair_by_number(numbers, prefixes, suffixes, widths):
    prediction_names, reference_names = (
        {n: f"{prefix}{n:0{width}}{suffix}" for n in numbers}
        for prefix, suffix, width in zip(prefixes, suffixes, widths, strict=True)
    )
    best_pattern = find_filename_patterns(
        [*prediction_names.values(), "notes"], reference_names.values()
    )[0]
    assert best_pattern.pairs == {reference_names[n]: prediction_names[n] for n in numbers}


@pytest.mark.parametrize(
    "layout",
    [
        ("d/{n}_pred", "d/{n}_gt", "d/{n}_img"),
        ("d/{n}_unet", "d/{n}_gt"),
        ("d/pred_{n}", "d/mask_{n}", "d/volume_{n}"),
        ("d/c{n}/pred", "d/c{n}/gt", "d/c{n}/image"),
        ("d/predictions/{n}", "d/masks/{n}", "d/images/{n}"),
    ],
)
@pytest.mark.parametrize("numbers", [("a",), ("x", "y", "z")])
def test_both_sides_in_one_directory(layout, numbers):
    for name, mask in zip(numbers, PREDICTIONS, strict=False):
        for template, array in zip(layout, (mask, CUBE, SCAN), strict=False):
            save_array(template.format(n=name) + ".nii.gz", array)
    assert approx_dice(run_with_fixes("d", "d")) == EXPECTED_DICE[: len(numbers)]


def test_one_directory_with_ambiguous_roles():
    write_cohort("d/{n}_ann", "d/{n}_bob")
    assert run_cli("run", "d", "d").code == 2
    assert approx_dice(run_with_fixes("d", "d", steps=1)) == EXPECTED_DICE


@pytest.mark.parametrize(
    "layout",
    [
        ("preds/c{n}", "refs/c{n}_mask", "refs/c{n}"),
        ("preds/c{n}", "refs/c{n}/c{n}_seg", "refs/c{n}/c{n}_t1ce", "refs/c{n}/c{n}_flair"),
        ("preds/c{n}/Contours/c{n}", "refs/c{n}/Contours/c{n}", "refs/c{n}/Images/c{n}"),
        ("preds/c{n}", "refs/c{n}/segmentation", "refs/c{n}/imaging"),
        ("preds/c{n}", "refs/c{n}/mri/aseg", "refs/c{n}/mri/T1", "refs/c{n}/mri/brainmask"),
        ("preds/c{n}", "refs/c{n}/c{n}_lesion/c{n}_lesion", "refs/c1/c1_roi/c1_R1_Label4"),
    ],
)
def test_references_among_scans(layout):
    write_cohort(*layout)
    assert approx_dice(run_with_fixes()) == EXPECTED_DICE
    assert run_cli("init", "refs").code == 0


def test_several_references_per_patient_directory():
    for name, mask in zip(["p1_frame01", "p1_frame12", "p2_frame01"], PREDICTIONS, strict=True):
        save_array(f"preds/{name}.nii.gz", mask)
        save_array(f"refs/{name[:2]}/{name}_gt.nii.gz", CUBE)
        save_array(f"refs/{name[:2]}/{name}.nii.gz", SCAN)
    assert approx_dice(run_with_fixes()) == EXPECTED_DICE


def test_nested_organ_directories():
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        for case in "ab":
            save_array(f"{side}/{case}/ct.nii.gz", SCAN)
            save_array(f"{side}/{case}/segmentations/liver.nii.gz", mask)
            save_array(f"{side}/{case}/segmentations/spleen.nii.gz", CUBE)
    assert approx_dice(run_with_fixes()) == [0.75, 1, 0.75, 1]


def test_label_map_named_like_organ():
    write_cohort("preds/c{n}", "refs/c{n}/brain")
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


def test_unrelated_file_is_reported_and_ignored():
    write_cohort("preds/c{n}_pred", "refs/c{n}")
    save_array("preds/atlas.nii.gz", CUBE_SHIFTED_Z)
    results = run_with_fixes()
    assert approx_dice(results) == EXPECTED_DICE and "atlas" in join_messages(
        results, "no_reference"
    )


def test_different_numbering_requires_suggestion():
    write_cohort("preds/{n:02}_manual2", "refs/{n:02}_manual1")
    (arguments,) = parse_tries(run_cli("run", "preds", "refs", "--jobs", "1"))
    assert [Path(argument).name for argument in arguments[1:]] == [
        "{case}_manual2.nii.gz", "{case}_manual1.nii.gz", "--jobs", "1",
    ]  # fmt: skip
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


@pytest.mark.parametrize("copy", ["gt", "label"])
def test_reference_copies_are_not_scored(copy):
    write_cohort("preds/c{n}_pred", "refs/c{n}")
    write_cohort("other/c{n}", f"preds/c{{n}}_{copy}")
    Path("preds/c3_pred.nii.gz").unlink()
    assert approx_dice(segeval.run("preds", "refs")) == [0.75, 1, 0]


def test_single_case_named_by_roles():
    write_cohort("d/prediction", "d/truth", "d/data_flair", numbers=(1,))
    assert approx_dice(run_with_fixes("d", "d")) == [0.75]


def test_one_directory_with_few_predictions():
    write_cohort("d/c{n}_pred", "d/c{n}_gt", numbers=(1, 2))
    for number in (3, 4, 5):
        save_array(f"d/c{number}_gt.nii.gz", CUBE)
    assert approx_dice(run_with_fixes("d", "d", steps=1)) == [0.75, 1]


@pytest.mark.parametrize(
    "names", [("mask", "target"), ("GTV_CT", "mask"), ("{n}_liver", "{n}_tumour")]
)
def test_organ_files_are_not_label_maps(names):
    for case in ("p1", "p2"):
        for name, mask in zip(names, PREDICTIONS, strict=False):
            save_array(f"preds/{case}/{name.format(n=case)}.nii.gz", mask)
            save_array(f"refs/{case}/{name.format(n=case)}.nii.gz", CUBE)
    results = run_with_fixes()
    assert (approx_dice(results), len(results.table.structures)) == ([0.75, 1] * 2, 2)


def test_two_models_get_one_suggestion_each():
    write_cohort("preds/{n}_a", "refs/{n}")
    for number in (1, 2, 3):
        save_array(f"preds/{number}_b.nii.gz", CUBE_SHIFTED_X)
    first, second = parse_tries(run_cli("run", "preds", "refs"))
    for arguments, expected in ((first, EXPECTED_DICE), (second, [0.75] * 3)):
        assert run_cli(*arguments, "--out", "out").code == 0
        assert approx_dice(segeval.load_results("out")) == expected


@pytest.mark.parametrize("name", ["pred_{n}", "{n}_pred", "{n}"])
def test_off_by_one_pairing_is_incomplete(name):
    write_cohort(f"preds/{name}", "refs/{n}", shift=-1)
    result = run_cli("run", "preds", "refs")
    assert result.code in (2, 3) and len(parse_tries(result)) == 1
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE


def test_loose_incomplete_pairing_is_not_automatic():
    write_cohort("preds/img{n}", "refs/label{n:03}")
    Path("preds/img3.nii.gz").unlink()
    result = run_cli("run", "preds", "refs")
    assert result.code == 2
    assert run_cli(*parse_tries(result)[1], "--out", "all").code == 3
    assert approx_dice(segeval.load_results("all")) == [0.75, 1, 0]
    assert approx_dice(run_with_fixes(steps=1)) == EXPECTED_DICE[:2]


@pytest.mark.usefixtures("blank_charts")
def test_subset_is_reported_and_passes_no_gate():
    write_cohort("preds/c{n}", "refs/c{n}")
    Path("preds/c3.nii.gz").unlink()
    assert run_cli("run", "preds", "refs").code == 3
    results = run_with_fixes("preds", "refs", "--report", steps=1)
    assert (results.summary["macro"]["dice"], results.summary["cases"]["left_out"]) == (0.875, 1)
    page = Path("segeval-results/report.html").read_text("utf-8")
    assert "SUBSET" in str(results) and "<b>Subset</b>" in page and "Only the subset" in page
    gates = ["--set", "gates={metric: dice, min: 0.1}"]
    assert run_cli("gate", "segeval-results", *gates).code == 3
    assert run_cli("run", "preds", "refs", "--set", "cases.only=predicted", *gates).code == 3
    assert "subset" in [
        f["code"] for f in segeval.compare({"a": results, "b": results})["findings"]
    ]
    with pytest.raises(segeval.UsageError, match="subset"):
        segeval.gate(results, {"gates": {"metric": "dice", "max_worsening": 0}}, baseline=results)


def test_wildcards_in_directories_and_names():
    write_cohort("preds/c{n}", "expert/Pool{n}/c{n}")
    for references in ("expert/Poo*/{case}.nii.gz", "expert/*/*.nii.gz"):
        assert approx_dice(segeval.run("preds/*.nii.gz", references)) == EXPECTED_DICE


def test_nnunet_v1_layout():
    for fold, mask in enumerate(PREDICTIONS):
        save_array(f"model/fold_{fold}/validation_raw/c{fold}.nii.gz", mask)
        save_array(f"model/fold_{fold}/validation_raw_postprocessed/c{fold}.nii.gz", CUBE)
        save_array(f"task/labelsTr/c{fold}.nii.gz", CUBE)
    Path("task/dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "1"}}))
    assert approx_dice(run_with_fixes("model", "task", steps=1)) == EXPECTED_DICE
    assert [row["fold"] for row in segeval.run("model", "task/labelsTr").rows] == ["0", "1", "2"]
    assert approx_dice(run_with_fixes("task/labelsTr", "model", steps=1)) == EXPECTED_DICE


def test_file_against_reference_directory():
    write_cohort("preds/c{n}", "refs/c{n}")
    assert approx_dice(run_with_fixes("preds/c3.nii.gz", "refs", steps=1)) == [0.5]


@pytest.mark.parametrize(("suffix", "name"), [(".h5", "HDF5"), (".mat", "MATLAB")])
def test_unsupported_format_is_named(suffix, name):
    save_array("refs/a.nii.gz", CUBE)
    Path("preds").mkdir()
    Path(f"preds/a{suffix}").touch()
    for directories in [
        ("preds", "refs"),
        (f"preds/{{case}}{suffix}", "refs"),
        (f"preds/a{suffix}", "refs/a.nii.gz"),
    ]:
        assert name in run_cli("run", *directories).err


def test_suggestion_does_not_overwrite_other_results():
    write_cohort("preds/c{n}", "refs/c{n}")
    run_with_fixes("refs", "refs", steps=1)
    assert run_cli(*parse_tries(run_cli("run", "preds", "refs"))[0]).code == 0
    assert approx_dice(segeval.load_results("segeval-results")) == [1, 1, 1]
    assert approx_dice(segeval.load_results("segeval-results-2")) == EXPECTED_DICE


def test_suggestion_keeps_argument_order():
    original_arguments = ["run", "--quiet", "p", "--config=x.yaml", "--jobs", "2", "--", "-r"]
    assert apply_fix_to_arguments(
        original_arguments, {"--quiet"}, SuggestedFix(("a=1",), ("P", "R")), Path("o")
    ) == [
        *["run", "--quiet", "P", "--config=x.yaml", "--jobs", "2"],
        *["--set", "a=1", "--out", "o", "--", "R"],
    ]
    arguments = ["segeval", r"C:\my data\{case}.png", "a=[1,2]", r"C:\plain"]
    assert (
        format_command_line(arguments, is_windows=True)
        == r'segeval "C:\my data\{case}.png" "a=[1,2]" C:\plain'
    )


def test_suggestion_runs_in_shell():
    write_cohort("my preds/it's {n}_manual2", "refs & co/it's {n}_manual1")
    line = run_subprocess("run", "my preds", "refs & co", COLUMNS="30").stderr.splitlines()[-1]
    assert (
        subprocess.run(line.removeprefix("Try: "), shell=True, capture_output=True).returncode == 0
    )
    assert approx_dice(segeval.load_results("segeval-results")) == EXPECTED_DICE


@pytest.mark.parametrize(("numbers", "steps"), [([1, 2, 13, 16, 21], 0), ([1, 2, 3, 4, 5], 1)])
def test_renamed_incomplete_predictions_keep_case_names(numbers, steps):
    for number in numbers:
        save_nifti(Path(f"refs/Patient_{number:02}.nii.gz"), CUBE)
    for number in numbers[:-1]:
        save_nifti(Path(f"preds/seg{number:02}.nii.gz"), CUBE * (number > 1))
    result = run_cli("run", "preds", "refs")
    result = run_cli(*parse_tries(result)[1]) if steps else result
    rows = segeval.load_results("segeval-results").rows
    assert result.code == 3
    assert [row["case"] for row in rows] == [f"Patient_{number:02}" for number in numbers]
    assert [row["status"] for row in rows] == ["missed", "ok", "ok", "ok", "missing"]
