"""Pairing of prediction and reference files by name, and missing or corrupt files."""

from math import sqrt

import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, join_messages, save_nifti


@pytest.mark.parametrize("ending", ["_0000.nii.gz", "_pred.nii.gz", "-seg.nii", ".nii", ".NII.GZ"])
def test_names_pair_with_shared_suffix(study, ending):
    for name, array in (("a", CUBE), ("b", CUBE_SHIFTED_X)):
        study.add(None, array, name)
        plain_path = save_nifti(
            study.root / f"x{'.nii.gz' if 'gz' in ending.lower() else '.nii'}", array
        )
        plain_path.rename(study.predictions / (name + ending))
    results = study.run()
    assert [(row["case"], row["dice"]) for row in results.rows] == [("a", 1), ("b", 1)]
    assert bool(join_messages(results, "suffix_dropped")) == (ending[0] != ".")


def test_suffix_may_differ_per_side(study):
    for name in "ab":
        study.add(CUBE, None, f"{name}_pred").add(None, CUBE, f"{name}_gt")
    assert study.run().table.cases == ["a", "b"]


@pytest.mark.parametrize(
    ("prediction_name", "reference_name"), [("case10", "case1"), ("case_1", "case_2"), ("x", "y")]
)
def test_different_names_never_pair(study, prediction_name, reference_name):
    result = study.add(CUBE, None, prediction_name).add(None, CUBE, reference_name).run_cli()
    assert result.code == 2
    assert prediction_name in result.err and reference_name in result.err


def test_suffix_is_kept_when_some_names_match(study):
    results = study.add(CUBE, CUBE).add(CUBE, None, "b_pred").add(None, CUBE, "b").run()
    assert results.rows[1]["status"] == "missing"
    assert "b_pred" in join_messages(results, "no_reference")


def test_duplicate_files_for_one_case(study):
    save_nifti(study.add(CUBE, CUBE).predictions / "a.nii", CUBE)
    with pytest.raises(segeval.UsageError, match=r"a\.nii and .*a\.nii\.gz"):
        study.run()


def test_sidecars_are_ignored(study):
    clean = study.add(CUBE_SHIFTED_X, CUBE).run()
    for directory in study.directories:
        for name in ("._a.nii.gz", ".DS_Store", "a.npz", "a.pkl", "plans.json"):
            (directory / name).write_bytes(b"sidecar")
    assert (study.run().rows, study.run().findings) == (clean.rows, [])


def test_missing_prediction_scores_worst(study):
    study.add(None, CUBE).add(CUBE, CUBE, "b").add(CUBE, CUBE, "c")
    assert study.run_cli().code == 3
    results = segeval.load_results(study.out)
    assert results.summary["macro"]["dice"] == pytest.approx(2 / 3)
    assert results.summary["cases"] == {"total": 3, "scored": 2, "missing": 1, "error": 0}
    row = results.rows[0]
    assert [row[key] for key in ("status", "tp", "fn", "precision", "nsd")] == [
        "missing",
        0,
        64,
        0,
        0,
    ]
    assert (row["hd95"], row["rve"]) == pytest.approx((12 * sqrt(3), (12**3 - 64) / 64))


@pytest.mark.parametrize("both", ["skip", "perfect"])
def test_deleting_poor_prediction_does_not_improve_scores(study, both):
    study.add(CUBE, CUBE).add(CUBE, EMPTY, "b")
    before = study.run(empty={"both": both}).summary["macro"]
    (study.predictions / "b.nii.gz").unlink()
    after = study.run(empty={"both": both}).summary["macro"]
    assert (after["dice"], after["hd95"]) == (before["dice"], before["hd95"])


def test_corrupt_file_affects_only_its_case(study):
    study.add(CUBE, CUBE).add(CUBE, CUBE, "b").add(CUBE, CUBE, "c").add(CUBE, CUBE, "d")
    for path in (study.predictions / "a.nii.gz", study.references / "b.nii.gz"):
        path.write_bytes(path.read_bytes()[:-5])
    assert study.run_cli().code == 3
    rows = segeval.load_results(study.out).rows
    assert [(row["status"], row["dice"]) for row in rows] == [
        ("error", 0), ("error", None), ("ok", 1), ("ok", 1)
    ]  # fmt: skip


def test_two_files_are_one_case(study):
    study.add(CUBE_SHIFTED_X, None, "mine").add(None, CUBE, "truth")
    (row,) = segeval.run(study.predictions / "mine.nii.gz", study.references / "truth.nii.gz").rows
    assert (row["case"], row["dice"]) == ("truth", 0.75)
