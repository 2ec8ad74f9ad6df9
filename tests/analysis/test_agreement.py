"""Inter-rater agreement, derived tolerances and consensus files."""

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.masks.consensus import fuse_by_majority, fuse_labels
from segeval.masks.mask import Mask
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    EMPTY,
    SAMPLES,
    make_block,
    make_mask,
    run_cli,
    save_nifti,
)
from tests.support.strategies import make_blobs, seeds

RATER_MASKS = {"one": CUBE, "two": CUBE_SHIFTED_X, "three": CUBE_SHIFTED_Z}


def write_raters(root, masks, cases="abc"):
    for rater, mask in masks.items():
        for case in cases:
            save_nifti(root / rater / f"{case}.nii.gz", mask)
    return [root / rater for rater in masks]


@given(seeds, st.integers(2, 5))
def test_majority_equals_vote_count(seed, raters):
    rng = np.random.default_rng(seed)
    masks = [make_blobs(rng, (7, 6, 5)) for _ in range(raters)]
    expected = make_mask(np.sum(masks, axis=0) > raters / 2)
    assert np.array_equal(
        fuse_by_majority([make_mask(mask) for mask in masks]).edges, expected.edges
    )


def test_ceiling_tolerance_and_consensus(tmp_path):
    directories = write_raters(tmp_path, {**RATER_MASKS, "three": np.roll(CUBE, 3, axis=2)})
    masks = [np.asarray(nib.load(directory / "a.nii.gz").dataobj) for directory in directories]
    summary = segeval.agreement(directories, out="out")
    dice = {
        (row["reference"], row["rater"]): row["mean"]
        for row in summary["pairs"]
        if row["metric"] == "dice"
    }
    assert dice == {("one", "two"): 0.75, ("one", "three"): 0.25, ("two", "three"): 3 / 16}
    assert summary["ceiling"][0]["mean"] == approx(np.mean(list(dice.values())))
    borders = [oracle.find_border(mask > 0) for mask in masks]
    distances = np.concatenate(
        [oracle.compute_distances(a, b, (1, 1, 1)) for a in borders for b in borders if a is not b]
    )
    tolerance = segeval.load_protocol("out/tolerances.yaml").get_tolerance_mm("1")
    assert tolerance == approx(np.percentile(distances, 95), abs=1e-3)
    staple = (
        sitk.GetArrayFromImage(sitk.STAPLE([sitk.GetImageFromArray(mask) for mask in masks])) > 0.5
    )
    for method, expected in (("majority", sum(masks) >= 2), ("staple", staple)):
        assert np.array_equal(nib.load(f"out/consensus/{method}/a.nii.gz").dataobj, expected)
    assert segeval.agreement(directories, out="out") == summary


def test_model_is_compared_with_raters_not_consensus(tmp_path):
    directories = write_raters(tmp_path, RATER_MASKS)

    def get_dice_row(model):
        (directory,) = write_raters(tmp_path, {"model": model})
        return segeval.agreement(directories, {"metrics": ["dice"]}, model=directory)["model"][0]

    # Rater two scores 0.75 and 0.5625 against the others; a copy of rater one scores 1 and 0.75.
    row = get_dice_row(CUBE)
    assert (row["rater"], row["model"], row["verdict"]) == (0.65625, 0.875, "within")
    row = get_dice_row(EMPTY)
    assert (row["advantage"], row["ci_high"], row["verdict"]) == (-0.65625, -0.65625, "worse")


def test_case_missing_from_rater_is_reported(tmp_path):
    directories = write_raters(tmp_path, RATER_MASKS)
    (directories[1] / "b.nii.gz").unlink()
    save_nifti(directories[2] / "d.nii.gz", CUBE)
    result = run_cli("agreement", *directories, "--out", "out", "--no-consensus")
    assert result.code == 3
    assert (
        "case b: Left out, since it has no annotation from two" in result.err
        and "case d: Left out, since it has no annotation from one, two" in result.err
    )


def test_ignored_and_unannotated_voxels_are_no_disagreement(tmp_path):
    directories = write_raters(
        tmp_path, {"one": CUBE, "two": np.where(CUBE & ~CUBE_SHIFTED_X, 9, CUBE).astype(np.uint8)}
    )
    assert segeval.agreement(directories, {"ignore_label": 9})["ceiling"][0]["mean"] == 1
    directories = [tmp_path / "x", tmp_path / "y"]
    for path in ("x/a/lung", "y/a/lung", "x/a/heart"):
        save_nifti(tmp_path / f"{path}.nii.gz", CUBE)
    rows = segeval.agreement(directories, {"metrics": ["dice"]}, out="out")["ceiling"]
    assert {row["structure"]: row["mean"] for row in rows} == {"heart": None, "lung": 1}
    assert np.array_equal(nib.load("out/consensus/majority/a/heart.nii.gz").dataobj, CUBE)


def test_sample_data():
    raters = SAMPLES / "references", SAMPLES / "rater_b"
    result = run_cli(
        "agreement", *raters, "--model", SAMPLES / "model_b", "--config", SAMPLES / "protocol.yaml"
    )
    assert (result.code, "worse" in result.out) == (0, True)


def test_rerun_removes_stale_files(tmp_path):
    directories = write_raters(tmp_path, RATER_MASKS)
    run_cli("agreement", *directories, "--out", "out", "--report")
    foreign = save_nifti(tmp_path / "out/consensus/majority/mine.nii.gz", CUBE)
    (directories[1] / "b.nii.gz").unlink()
    assert run_cli("agreement", *directories, "--out", "out").code == 3
    assert sorted(path.name[:-7] for path in foreign.parent.iterdir()) == ["a", "c", "mine"]
    assert not (tmp_path / "out/report.html").exists()
    for name in ("tables.md", "tables.tex", "methods.md"):
        assert "every rater: 1 case." in (tmp_path / "out" / name).read_text("utf-8")
    result = run_cli("agreement", directories[0], foreign.parent, "--out", "out")
    assert (result.code, "is an input" in result.err) == (2, True)


def test_case_missing_from_model_is_reported_once(tmp_path):
    (model,) = write_raters(tmp_path, {"model": CUBE}, cases="ab")
    summary = segeval.agreement(write_raters(tmp_path, RATER_MASKS), model=model, out="out")
    assert [finding["case"] for finding in summary["findings"]] == ["c"]
    assert "1 case of the model" in (tmp_path / "out/tables.md").read_text("utf-8")


def test_raters_with_foreground_1_and_255(tmp_path):
    directories = write_raters(
        tmp_path, {"one": CUBE, "two": 255 * CUBE, "three": 255 * CUBE_SHIFTED_X}
    )
    segeval.agreement(directories, out="out")
    summary = segeval.agreement(directories, out="out")  # a rerun keeps what it writes again
    assert summary["structures"] == ["1"]
    assert summary["ceiling"][0]["mean"] == approx((1 + 0.75 + 0.75) / 3)
    assert np.array_equal(nib.load("out/consensus/majority/a.nii.gz").dataobj, CUBE)
    assert segeval.run(*directories[:2], "out/tolerances.yaml").summary["macro"]["dice"] == 1


def test_consensus_files_pair_for_any_case_name(tmp_path):
    directories = write_raters(
        tmp_path, RATER_MASKS, ["pt#1", "a&b", "O'Neil", "Jose\u0301", "a[1]", "5%"]
    )
    segeval.agreement(directories, out="out")
    assert segeval.run(directories[0], "out/consensus/majority").summary["cases"]["scored"] == 6


def test_suffix_on_first_rater_files(tmp_path):
    (first,) = write_raters(tmp_path, {"one": CUBE}, ["a_seg", "b_seg"])
    second, model = write_raters(tmp_path, {"two": CUBE_SHIFTED_X, "model": CUBE}, "ab")
    summary = segeval.agreement([first, second], model=model)
    assert (summary["cases"], summary["model"][0]["n"], summary["complete"]) == (2, 2, True)


def test_file_manifest_cannot_replace_raters(tmp_path):
    (tmp_path / "m.csv").write_text("case,prediction\na,two/a.nii.gz\n")
    result = run_cli("agreement", *write_raters(tmp_path, RATER_MASKS), "--manifest", "m.csv")
    assert (result.code, "lists files" in result.err) == (2, True)


def test_input_or_edited_tolerances_are_kept(tmp_path):
    command, path = (
        ["agreement", *write_raters(tmp_path, RATER_MASKS), "--out", "out"],
        tmp_path / "out/tolerances.yaml",
    )
    assert [
        run_cli(*command).code,
        run_cli(*command).code,
        run_cli(*command, "--config", path).code,
    ] == [
        0,
        0,
        2,
    ]
    path.write_text(path.read_text() + "# mine\n")
    assert (run_cli(*command).code, path.read_text().endswith("# mine\n")) == (2, True)
    assert "another command's" in run_cli("run", "one", "two", "--out", "out").err


@given(seeds, st.integers(2, 4))
def test_label_disagreement_leaves_no_consensus_holes(seed, raters):
    rater_maps = np.random.default_rng(seed).integers(0, 4, (raters, 5, 4, 3))
    votes = {
        label: [make_mask(rater_map == label) for rater_map in rater_maps] for label in (1, 2, 3)
    }
    fused = fuse_labels(votes, [[1, 2, 3], [2, 3]], fuse_by_majority)
    for labels in ([1, 2, 3], [2, 3]):
        expected_majority = make_mask(np.isin(rater_maps, labels).sum(axis=0) > raters / 2)
        assert not expected_majority - Mask.union([fused[label] for label in labels])
    assert (
        sum(mask.count for mask in fused.values())
        == ((rater_maps > 0).sum(axis=0) > raters / 2).sum()
    )


def test_written_union_consensus_is_complete(tmp_path):
    segeval.agreement(
        write_raters(
            tmp_path, {"one": CUBE + (CUBE & CUBE_SHIFTED_X), "two": CUBE + (CUBE & CUBE_SHIFTED_Z)}
        ),
        out="out",
    )
    for method in ("majority", "staple"):
        assert np.array_equal(nib.load(f"out/consensus/{method}/a.nii.gz").get_fdata() > 0, CUBE)


def test_model_scores_exclude_voxels_any_rater_ignores(tmp_path):
    wide = CUBE + make_block(np.s_[6:9, 2:6, 2:6])
    for rater, mask in {"a": wide, "b": CUBE, "c": CUBE + 9 * (wide - CUBE), "model": wide}.items():
        for case in "xy":
            save_nifti(tmp_path / rater / f"{case}.nii.gz", mask)
    study = segeval.agreement(list("abc"), {"ignore_label": 9, "metrics": ["dice"]}, model="model")
    assert [(row["model"], row["verdict"]) for row in study["model"]] == [(1, "within")]
