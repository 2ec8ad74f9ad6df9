"""Tests of `audit` on a generated cohort with seeded faults."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import segeval
from tests.support.helpers import make_affine, run_cli, save_nifti

SHAPE, SPACING = (64, 40, 48), (2, 2, 2)
# The lower corner and size of each label. In RAS, 1 is on the left and 2 is its mirror image.
BOXES = {
    1: ((6, 14, 12), (8, 8, 20)),
    2: ((48, 14, 12), (8, 8, 20)),
    3: ((26, 4, 4), (12, 8, 6)),
    4: ((28, 28, 10), (6, 6, 24)),
    5: ((27, 14, 38), (10, 6, 4)),
}


def make_case(index):
    """Return the boxes, which move together, with a notch that makes each case's masks unique."""
    array = np.zeros(SHAPE, np.uint8)
    for label, (corner, size) in BOXES.items():
        corner = np.add(corner, index % 3 - 1)
        box = array[tuple(slice(c, c + n) for c, n in zip(corner, size, strict=True))]
        box[:] = label
        box[index % 6, index // 6, 0] = 0
    return array


def write_cohort(directory, indices=range(24), **altered):
    """Write cases c0, c1 and so on, of which those in `altered` are replaced."""
    for index in indices:
        array = altered.get(f"c{index}", make_case(index))
        save_nifti(directory / f"c{index}.nii", array, make_affine(SPACING))
    return directory


def index_rows(audit):
    return {(row["case"], row["structure"]): row for row in audit["rows"]}


def get_signals(audit):
    return {key: set(row["signals"].split()) for key, row in index_rows(audit).items()}


def move_label(array, label, offset):
    mask = array == label
    return np.where(np.roll(mask, offset, (0, 1, 2)), label, array * ~mask).astype(np.uint8)


def erase_label(array, label, slices=slice(None)):
    array[:, :, slices][array[:, :, slices] == label] = 0
    return array


@pytest.fixture
def faulty(tmp_path):
    island = make_case(1)
    island[28, 28, 44] = 4  # 11 slices above the last one of label 4
    cases = {
        "c1": island,
        "c4": erase_label(make_case(4), 4, slice(20, 22)),
        "c5": erase_label(make_case(5), 3),
        "c7": np.uint8([0, 2, 1, 3, 4, 5])[make_case(7)],
        "c10": move_label(make_case(10), 3, (0, 0, 25)),
        "c13": erase_label(make_case(13), 1, slice(22, None)),
        "c16": make_case(19),
    }
    return write_cohort(tmp_path / "refs", **cases)


def test_unaltered_cohort_has_no_rows(tmp_path):
    audit = segeval.audit(write_cohort(tmp_path))
    assert (audit["rows"], audit["findings"], audit["complete"]) == ([], [], True)
    assert set(audit["skipped"]) == {"models_agree", "low_dice", "truncated", "confident"}


def test_each_fault_is_listed_with_its_values_and_nothing_else(faulty):
    audit = segeval.audit(faulty)
    rows = index_rows(audit)
    expected = {
        ("c1", "4"): "1 island, of 1 voxel and 22 mm away; 23 of 23 other cases have none",
        ("c4", "4"): "1 gap, of 2 axial slices; 22 of 23",  # the island leaves one too
        ("c5", "3"): "absent, and 23 of 23 other cases have it",
        ("c7", "1"): "84 mm to the right of 2, and in 23 of 23 other cases to the left",
        ("c7", "2"): "84 mm to the left of 1",
        ("c10", "3"): "50 mm from its median position",
        ("c13", "1"): "20 mm head to foot, and the median is 40 mm",
        **{("c16", str(n)): "identical to that of c19" for n in BOXES},
        **{("c19", str(n)): "identical to that of c16" for n in BOXES},
    }
    assert rows.keys() == expected.keys()
    for key, text in expected.items():
        assert text in rows[key]["reason"]
    assert "mostly up" in rows["c10", "3"]["reason"]
    assert [rows["c1", "4"][axis] for axis in ("x_mm", "y_mm", "z_mm")] == [56, 56, 88]
    scores = [row["score"] for row in audit["rows"]]
    assert scores == sorted(scores, reverse=True)


def test_storage_order_of_a_case_is_no_fault(tmp_path):
    write_cohort(tmp_path)
    affine = make_affine((-2, 2, 2))[:, [2, 0, 1, 3]]
    save_nifti(tmp_path / "c3.nii", make_case(3)[::-1].transpose(2, 0, 1), affine)
    assert segeval.audit(tmp_path)["rows"] == []


def test_odd_spacing_and_unreadable_file_are_rows_of_their_case(tmp_path):
    references = write_cohort(tmp_path / "refs", range(12))
    save_nifti(references / "c2.nii", make_case(2), make_affine((2, 2, 6)))
    (references / "c3.nii").write_bytes(b"damaged")
    result = run_cli("audit", references, "--out", tmp_path / "out", "--json")
    audit = json.loads(result.out)
    assert (result.code, audit["complete"]) == (0, False)
    assert get_signals(audit) == {("c2", ""): {"spacing"}, ("c3", ""): {"unreadable"}}
    assert "2 × 2 × 6 mm, and the median is 2 × 2 × 2" in index_rows(audit)["c2", ""]["reason"]
    assert audit["skipped"]["extent"] == audit["skipped"]["position"] == "needs 20 cases"
    for name in ("audit.json", "review.csv"):
        assert str(tmp_path) not in (tmp_path / "out" / name).read_text()


def test_copied_organ_file_is_a_duplicate(tmp_path):
    for name in ("left", "right"):
        save_nifti(tmp_path / f"a/{name}.nii", np.uint8(make_case(0) == 1))
        save_nifti(tmp_path / f"b/{name}.nii", np.uint8(make_case(1) == 1 + (name == "right")))
    assert get_signals(segeval.audit(tmp_path)) == {
        ("a", n): {"duplicate"} for n in ("left", "right")
    }


def test_agreeing_models_find_a_fault_of_every_reference(tmp_path):
    moved = {f"c{n}": move_label(make_case(n), 3, (0, 0, 10)) for n in range(3)}
    models = {name: write_cohort(tmp_path / name, range(3)) for name in "ab"}
    audit = segeval.audit(write_cohort(tmp_path / "refs", range(3), **moved), models)
    assert get_signals(audit) == {(case, "3"): {"models_agree"} for case in moved}
    assert "1.00 with each other and 0.00 with it" in audit["rows"][0]["reason"]


def test_one_model_in_folds_finds_a_truncated_end_and_a_confusion(tmp_path):
    altered = {
        "c1": erase_label(make_case(1), 4, slice(28, None)),  # 6 of 24 slices
        "c4": np.uint8([0, 1, 2, 5, 4, 3])[make_case(4)],
    }
    folds = {f"fold{n}": write_cohort(tmp_path / f"f{n}", range(n, 12, 2)) for n in range(2)}
    audit = segeval.audit(write_cohort(tmp_path / "refs", range(12), **altered), folds)
    assert get_signals(audit) == {
        ("c1", "4"): {"truncated"},
        ("c4", "3"): {"low_dice"},
        ("c4", "5"): {"low_dice"},
    }
    assert "36 mm long, and the model continues 12 mm" in index_rows(audit)["c1", "4"]["reason"]
    assert (
        "has it as 5 (confusion, 71%" in index_rows(audit)["c4", "3"]["reason"]
    )  # 575 of 814 voxels
    assert audit["complete"]
    assert audit["skipped"]["models_agree"] == "needs 2 models of one case"


@pytest.mark.parametrize(("probability", "is_listed"), [(0.95, True), (0.8, False)])
def test_only_confident_probabilities_contradict_the_reference(tmp_path, probability, is_listed):
    reference = np.uint8(make_case(0) == 5)
    save_nifti(tmp_path / "refs/a.nii", reference)
    save_nifti(tmp_path / "model/a.nii", np.float32(reference + probability * (make_case(0) == 3)))
    audit = segeval.audit(
        tmp_path / "refs", tmp_path / "model", {"prediction": {"kind": "probabilities"}}
    )
    expected = f"contradict {575 / (575 + 239):.0%} of it. The reference lacks a component"
    assert [expected in row["reason"] for row in audit["rows"]] == [True] * is_listed


@pytest.fixture
def ensemble(tmp_path):
    """Three models, of which the last lacks 2 n of the 20 slices of label 1 in case n."""
    shorter = {
        f"c{n}": erase_label(make_case(n), 1, slice(31 + n % 3 - 2 * n, None)) for n in range(4)
    }
    return {
        name: write_cohort(tmp_path / name, range(4), **(shorter if name == "c" else {}))
        for name in "abc"
    }


def compute_shortened_dice(index):
    full, short = 8 * 8 * 20 - 1, 8 * 8 * (20 - 2 * index) - 1
    return 2 * short / (full + short)


@pytest.mark.parametrize("order", ["abc", "cab"])
def test_without_references_every_row_is_ordered_by_disagreement(ensemble, order):
    rows = segeval.audit(models={name: ensemble[name] for name in order})["rows"]
    assert len(rows) == 4 * len(BOXES)
    assert [(row["case"], row["structure"]) for row in rows[:3]] == [
        (f"c{n}", "1") for n in (3, 2, 1)
    ]
    expected = [2 / 3 * (1 - compute_shortened_dice(n)) for n in (3, 2, 1)] + [0] * 17
    assert [row["score"] for row in rows] == pytest.approx(expected)


def test_without_references_structures_have_the_predicted_labels(ensemble):
    protocol = {"structures": {"organ": {"reference": 4, "prediction": 1}}}
    row = segeval.audit(None, ensemble, protocol)["rows"][0]
    assert row["score"] == pytest.approx(2 / 3 * (1 - compute_shortened_dice(3)))


def read_rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_some_references_give_a_curve_and_the_order_of_all_predictions(ensemble, tmp_path):
    out = tmp_path / "out"
    audit = segeval.audit(write_cohort(tmp_path / "refs", range(3)), ensemble, out=out)
    predictions = read_rows(out / "predictions.csv")
    assert len(predictions) == 4 * len(BOXES)
    assert [(row["case"], bool(row["dice"])) for row in predictions[:2]] == [
        ("c3", False),
        ("c2", True),
    ]
    risks = [(1 - compute_shortened_dice(n)) / 3 for n in (1, 2)]
    expected = [0] * 13 + [risks[0] / 14, sum(risks) / 15]
    assert [float(row["risk"]) for row in read_rows(out / "risk_coverage.csv")] == pytest.approx(
        expected
    )
    assert audit["risk_coverage"]["area"] == pytest.approx(np.mean(expected))
    segeval.audit(tmp_path / "refs", out=out)
    assert sorted(path.name for path in out.glob("[a-z]*")) == ["audit.json", "review.csv"]


@pytest.mark.parametrize(
    "rewrite",
    [
        str,
        lambda text: "\ufeffChecked in March\r\n\r\n" + text.upper().replace("\n", "\r\n"),
        lambda text: text.partition("\n")[2],
        lambda text: text + text,
    ],
)
def test_reviewed_rows_are_left_out_until_their_mask_changes(faulty, tmp_path, rewrite):
    count = len(segeval.audit(faulty, out=tmp_path / "out")["rows"])
    (reviewed := tmp_path / "reviewed.csv").write_text(
        rewrite((tmp_path / "out/review.csv").read_text()), "utf-8", newline=""
    )
    write_cohort(faulty, [4], c4=erase_label(make_case(4), 4, slice(20, 21)))
    audit = segeval.audit(faulty, reviewed=reviewed)
    assert (get_signals(audit), audit["reviewed"]) == ({("c4", "4"): {"gap"}}, count - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs references, or two models"),
        (["--model", "refs"], "needs references, or two models"),
        (["refs", "--reviewed", "typed.csv"], "typed.csv, line 1: has no fingerprint"),
        (["refs", "--reviewed", "absent.csv"], "absent.csv cannot be read"),
        (["refs", "--reviewed", "segeval-audit/review.csv"], "is an input"),
        (["typed.csv"], "typed.csv"),
    ],
)
def test_bad_call_is_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert run_cli("audit", write_cohort(Path("refs"), range(2))).code == 0
    Path("typed.csv").write_text("case,structure\nc1,4\n")
    result = run_cli("audit", *arguments)
    assert result.code == 2
    assert message in result.err
