"""Tests of the audit's values that come from predictions, against dense arithmetic."""

import csv
from itertools import combinations, permutations

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation
from scipy.special import logit

import segeval
from tests.support.helpers import make_affine, save_nifti

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPE = (24, 20, 30)
OBLIQUE = from_matvec(
    Rotation.from_euler("xz", [12, 20], degrees=True).as_matrix() * [-1, 1.5, 3], [5, -7, 11]
)


def draw_boxes(*boxes, shape=SHAPE):
    """Return a label map of `boxes`, each a label and an index expression."""
    array = np.zeros(shape, np.uint8)
    for label, index in boxes:
        array[index] = label
    return array


def compute_dice(first, second):
    total = first.sum() + second.sum()
    return 2 * (first & second).sum() / total if total else 1


def compute_disagreement(masks):
    return 1 - np.mean([compute_dice(*pair) for pair in combinations(masks, 2)])


def save_on_grid(path, array, affine, grid):
    """Save `array` with its world positions unchanged, on a `grid` of the given kind."""
    if grid == "padded":
        array, affine = np.pad(array, 3), affine @ make_affine(origin=(-3, -3, -3))
    elif grid == "reoriented":
        affine = (affine @ make_affine((1, 1, -1), (0, 0, array.shape[2] - 1)))[:, [2, 0, 1, 3]]
        array = array[:, :, ::-1].transpose(2, 0, 1)
    elif grid == "finer":
        array, affine = array.repeat(3, 0), affine @ make_affine((1 / 3, 1, 1), (-1 / 3, 0, 0))
    save_nifti(path, array, affine)


def save_organs(directory, **masks):
    for name, mask in masks.items():
        save_nifti(directory / f"{name}.nii", np.uint8(mask))


def read_predictions(output_directory):
    """Map each (case, structure) of predictions.csv to its disagreement and Dice, or NaN."""
    with (output_directory / "predictions.csv").open(newline="") as stream:
        return {
            (row["case"], row["structure"]): (
                float(row["disagreement"]),
                float(row["dice"] or "nan"),
            )
            for row in csv.DictReader(stream)
        }


def select_rows(audit, signal):
    return [row for row in audit["rows"] if signal in row["signals"].split()]


def get_position(row):
    return [row[axis] for axis in ("x_mm", "y_mm", "z_mm")]


@pytest.mark.parametrize("shape", [(7, 6, 5), (7, 6, 1), (7, 6)])
@pytest.mark.parametrize("model_count", [2, 4])
def test_disagreement_and_dice_match_dense_arrays(tmp_path, shape, model_count):
    """Models lack cases and labels, predict other labels, and cover ignored voxels."""
    rng = np.random.default_rng(model_count)
    models = {f"m{n}": tmp_path / f"m{n}" for n in range(model_count)}
    expected = {}
    for case_index in range(4):
        name = f"c{case_index}"
        reference = rng.choice(np.uint8([0, 1, 2, 9] if case_index else [0]), shape)
        save_nifti(tmp_path / f"refs/{name}.nii", reference)
        arrays = []
        for index, directory in enumerate(models.values()):
            if index != case_index - 2:
                array = rng.choice(np.uint8([0, 1, 3] if index == 1 else [0, 1, 2]), shape)
                save_nifti(directory / f"{name}.nii", array)
                arrays.append(array * (reference != 9))
        for label in (1, 2, 3) if len(arrays) > 1 else ():
            masks = [array == label for array in arrays]
            dice = np.mean([compute_dice(mask, reference == label) for mask in masks])
            expected[name, str(label)] = pytest.approx((compute_disagreement(masks), dice))
    segeval.audit(tmp_path / "refs", models, {"ignore_label": 9}, out=tmp_path / "out")
    assert read_predictions(tmp_path / "out") == expected


def test_disagreement_includes_voxels_outside_the_first_grid(tmp_path):
    arrays = np.uint8(np.random.default_rng(0).random((3, 9, 9, 9)) < 0.5)
    for array, name, margin in zip(arrays, "abc", (3, 1, 0), strict=True):
        cropped = array[margin:, margin:, margin:].copy()
        array[:] = np.pad(cropped, (margin, 0))
        save_nifti(tmp_path / name / "x.nii", cropped, make_affine(origin=[margin + 1] * 3))
    (row,) = segeval.audit(models={name: tmp_path / name for name in "abc"})["rows"]
    assert row["score"] == pytest.approx(compute_disagreement(arrays))


@pytest.mark.parametrize("order", ["abc", "bca"])
def test_omitted_organ_file_is_an_empty_prediction_in_any_model(tmp_path, order):
    liver, spleen = draw_boxes((1, np.s_[2:8])), draw_boxes((1, np.s_[12:16]))
    save_organs(tmp_path / "a/x", liver=liver)
    for name in "bc":
        save_organs(tmp_path / name / "x", liver=liver, spleen=spleen)
    rows = segeval.audit(models={name: tmp_path / name for name in order})["rows"]
    assert {row["structure"]: row["score"] for row in rows} == pytest.approx(
        {"liver": 0, "spleen": 2 / 3}
    )


def test_unannotated_structure_is_ordered_and_has_no_dice(tmp_path):
    liver, spleen = draw_boxes((1, np.s_[2:8])), draw_boxes((1, np.s_[12:16]))
    for case in "xy":
        save_organs(tmp_path / "refs" / case, liver=liver)
        save_organs(tmp_path / "a" / case, liver=liver, spleen=spleen)
    save_organs(tmp_path / "b/x", liver=liver)
    models = {name: tmp_path / name for name in "ab"}
    audit = segeval.audit(tmp_path / "refs", models, out=tmp_path / "out")
    assert read_predictions(tmp_path / "out") == {
        ("x", "liver"): (0, 1),
        ("x", "spleen"): pytest.approx((1, np.nan), nan_ok=True),
    }
    assert audit["risk_coverage"]["rows"] == 1
    assert not select_rows(audit, "unreadable")


def test_case_without_annotation_or_prediction_is_readable(tmp_path):
    save_nifti(tmp_path / "refs/x.nii", draw_boxes((1, np.s_[2:8])))
    save_nifti(tmp_path / "model/x.nii", draw_boxes((1, np.s_[2:8])))
    save_nifti(tmp_path / "refs/y.nii", draw_boxes())
    audit = segeval.audit(tmp_path / "refs", tmp_path / "model", {"empty": {"reference": "skip"}})
    assert audit["rows"] == []


@pytest.mark.parametrize("order", list(permutations("ab")))
def test_low_dice_is_listed_although_one_model_equals_the_reference(tmp_path, order):
    array = draw_boxes((1, np.s_[2:5, 2:5, 2:5]))
    for index in range(10):
        for name in ("refs", "a", "b"):
            save_nifti(tmp_path / name / f"c{index}.nii", array * ((name, index) != ("b", 0)))
    audit = segeval.audit(tmp_path / "refs", {name: tmp_path / name for name in order})
    (row,) = select_rows(audit, "low_dice")
    assert "Dice is 0.50, and the median is 1.00. The reference has a component" in row["reason"]


def test_confusion_names_a_structure_of_its_own_direction(tmp_path):
    """Five and four planes are predicted instead of 2 and 3, and six planes are predicted as 4."""
    common = [(1, np.s_[:, :, :2]), (4, np.s_[:, :, 28:])]
    reference = draw_boxes(
        *common, (2, np.s_[:, :, 6:11]), (3, np.s_[:, :, 11:15]), (1, np.s_[:, :, 20:26])
    )
    prediction = draw_boxes(*common, (1, np.s_[:, :, 6:15]), (4, np.s_[:, :, 20:26]))
    for name, array in {"refs": reference, "a": prediction, "b": prediction}.items():
        save_nifti(tmp_path / name / "x.nii", array, make_affine((2, 2, 2)))
    audit = segeval.audit(tmp_path / "refs", {name: tmp_path / name for name in "ab"})
    (row,) = (row for row in audit["rows"] if row["structure"] == "1")
    assert "has it as 2 (confusion, 33% of the difference)" in row["reason"]
    assert row["z_mm"] == 2 * 8


@pytest.mark.parametrize("grid", ["same", "padded", "reoriented", "finer"])
@pytest.mark.parametrize("reference_grid", ["same", "reoriented"])
def test_lengths_and_positions_do_not_depend_on_the_grids(tmp_path, grid, reference_grid):
    reference = draw_boxes((1, np.s_[2:7, 3:8, 10:20]))
    save_on_grid(tmp_path / "refs/x.nii", reference, OBLIQUE, reference_grid)
    for name, stop in {"a": 25, "b": 27}.items():
        array = draw_boxes((1, np.s_[2:7, 3:8, 9:stop]), (2, np.s_[14:17, 10:13, 4:7]))
        save_on_grid(tmp_path / name / "x.nii", array, OBLIQUE, grid)
    protocol = {"geometry": {"mismatch": "resample"}} if grid == "finer" else None
    audit = segeval.audit(tmp_path / "refs", {name: tmp_path / name for name in "ab"}, protocol)
    (truncated,), (absent,) = select_rows(audit, "truncated"), select_rows(audit, "models_agree")
    assert "30 mm long, and every model continues at least 15 mm beyond" in truncated["reason"]
    assert get_position(truncated) == pytest.approx(apply_affine(OBLIQUE, (4, 5, 19)), abs=1e-3)
    assert "lacks a component (island, 100%" in absent["reason"]
    assert get_position(absent) == pytest.approx(apply_affine(OBLIQUE, (15, 11, 5)), abs=1e-3)


@pytest.mark.parametrize(("truncated_count", "expected"), [(1, ["0 of 4 other cases"]), (5, [])])
def test_truncation_is_compared_with_the_cases_that_have_the_structure(
    tmp_path, truncated_count, expected
):
    for index in range(25):
        stop = 15 if index < truncated_count else 25
        for name, index_range in {"refs": slice(5, stop), "model": slice(5, 25)}.items():
            array = draw_boxes((1, np.s_[2:5]), (2 * (index < 5), np.s_[10:15, 4:9, index_range]))
            save_nifti(tmp_path / name / f"c{index}.nii", array, make_affine((2, 2, 2)))
    rows = select_rows(segeval.audit(tmp_path / "refs", tmp_path / "model"), "truncated")
    assert len(rows) == len(expected)
    assert all(text in row["reason"] for text, row in zip(expected, rows, strict=True))


@pytest.mark.parametrize("encoding", ["softmax", "logits", "regions", "region_logits", "npz"])
def test_confident_share_matches_dense_probabilities(tmp_path, encoding):
    reference = draw_boxes((1, np.s_[1:4, 1:4, 1:4]), (2, np.s_[1:4, 14:17, 1:4]))
    foreground = np.stack([np.where(reference == label, 0.96, 0.01) for label in (1, 2)], axis=-1)
    foreground[10:15, 5:10, 10:15, 0] = 0.95
    foreground[18:22, 5:10, 20:28, 0] = 0.85
    softmax = np.concatenate([1 - foreground.sum(axis=-1, keepdims=True), foreground], axis=-1)
    values = {
        "logits": np.log(softmax) + 3,
        "regions": foreground,
        "region_logits": logit(foreground),
    }.get(encoding, softmax)
    save_nifti(tmp_path / "refs/x.nii", reference)
    if encoding == "npz":
        save_nifti(tmp_path / "model/x.nii.gz", np.uint8(softmax.argmax(axis=-1)))
        np.savez(tmp_path / "model/x.npz", probabilities=np.ascontiguousarray(values.T, np.float32))
    else:
        save_nifti(tmp_path / "model/x.nii", np.float32(values))
    rules = {
        "kind": "logits" if "logits" in encoding else "probabilities",
        "channels": "regions" if "region" in encoding else "argmax",
    }
    audit = segeval.audit(tmp_path / "refs", tmp_path / "model", {"prediction": rules})
    (row,) = audit["rows"]
    assert f"contradict {125 / (125 + 27):.0%} of it. The reference lacks a comp" in row["reason"]
    assert get_position(row) == [12, 7, 12]


def test_confident_reason_disregards_boundary_voxels(tmp_path):
    """The reference has 40 voxels, and lacks 80 adjacent ones and an island of 75."""
    reference = draw_boxes((1, np.s_[2:10, 4, 2:7]))
    prediction = draw_boxes((1, np.s_[2:10, 3:6, 2:7]), (1, np.s_[15:20, 12:15, 20:25]))
    save_nifti(tmp_path / "refs/c0.nii", reference)
    save_nifti(tmp_path / "model/c0.nii", np.float32(prediction))
    for index in range(1, 10):
        save_nifti(tmp_path / f"refs/c{index}.nii", reference)
        save_nifti(tmp_path / f"model/c{index}.nii", np.float32(reference))
    protocol = {"prediction": {"kind": "probabilities"}}
    (row,) = select_rows(
        segeval.audit(tmp_path / "refs", tmp_path / "model", protocol), "confident"
    )
    assert (
        f"{75 / 195:.0%} of it, and the median is 0%. The reference lacks a comp" in row["reason"]
    )


def test_median_confident_share_disregards_empty_rows(tmp_path):
    """Ten of 21 cases have a structure, of which a third is always contradicted."""
    reference = draw_boxes((1, np.s_[2:8, 2:5, 2:5]))
    prediction = reference + draw_boxes((1, np.s_[15:18, 12:15, 20:23]))
    for index in range(21):
        save_nifti(tmp_path / f"refs/c{index}.nii", reference * (index < 10))
        save_nifti(tmp_path / f"model/c{index}.nii", np.float32(prediction * (index < 10)))
    protocol = {"prediction": {"kind": "probabilities"}}
    audit = segeval.audit(tmp_path / "refs", tmp_path / "model", protocol)
    assert "confident" not in audit["skipped"]
    assert not select_rows(audit, "confident")


def test_nested_structures_are_not_confused_and_extent_hides_their_ends(tmp_path):
    reference = draw_boxes((1, np.s_[2:12, 2:12, 10:16]), (2, np.s_[2:4, 2:12, 10:16]))
    prediction = draw_boxes((2, np.s_[2:12, 2:12, 2:28]))
    for name, array in {"refs": reference, "a": prediction, "b": prediction}.items():
        save_nifti(tmp_path / name / "x.nii", array, make_affine((3, 3, 3)))
    protocol = {"structures": {"whole": [1, 2], "core": 2}, "extent": "reference_range"}
    (row,) = segeval.audit(tmp_path / "refs", {name: tmp_path / name for name in "ab"}, protocol)[
        "rows"
    ]
    assert (row["structure"], row["signals"]) == ("core", "models_agree")
    assert "0.33 with it. The reference lacks a region (region, 88%" in row["reason"]


@pytest.mark.parametrize("changed_model", "abc")
def test_fingerprint_changes_only_with_its_own_predictions(tmp_path, changed_model):
    array = draw_boxes((1, np.s_[2:5]), (2, np.s_[10:15]))
    models = {name: save_nifti(tmp_path / name / "x.nii", array).parent for name in "abc"}
    before = {row["fingerprint"] for row in segeval.audit(models=models)["rows"]}
    array[10, 0, 0] = 0
    save_nifti(models[changed_model] / "x.nii", array)
    rows = segeval.audit(models=models)["rows"]
    assert [row["structure"] for row in rows if row["fingerprint"] in before] == ["1"]
