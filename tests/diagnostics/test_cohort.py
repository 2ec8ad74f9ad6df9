"""Misreadings detected from cohort scores, with their findings and suggested fixes."""

from pathlib import Path

import nrrd
import numpy as np
import pytest

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_affine,
    make_block,
    require_dataset,
    run_cli,
)
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

SHAPE = (20, 20, 20)
BOXES = [np.s_[2:6, 2:6, 2:6], np.s_[2:6, 8:13, 8:11], np.s_[10:14, 14:19, 12:19]]
THREE_LABELS = sum(make_block(part, SHAPE, n) for n, part in enumerate(BOXES, start=1))
THREE_LABELS_SHIFTED = np.roll(THREE_LABELS, 1, axis=0)  # Dice 0.75 for each
DIAGNOSIS_CODES = {
    "label_mismatch", "inverted", "transposed", "placeholder_spacing", "sparse_reference", "grey_values",
}  # fmt: skip


def write_pair(prediction, reference, kind="nii.gz", **options):
    for name in "ab":
        save_array(f"preds/{name}.{kind}", prediction, **options)
        save_array(f"refs/{name}.{kind}", reference, **options)


def assert_finding_and_apply_fix(code, *options, level="warning"):
    result = run_cli("run", "preds", "refs", *options)
    exit_code = {"warning": 0, "error": 3}[level]
    assert result.code == exit_code and f"{level} ({code})" in result.err, result.err
    return run_with_fixes("preds", "refs", *options, steps=1)


@pytest.mark.parametrize(
    ("numbers", "level"),
    [
        ([0, 2, 3, 4], "error"),
        ([0, 2, 3, 1], "error"),
        ([0, 1, 2, 4], "warning"),
        ([0, 3, 2, 1], "warning"),
        ([1, 2, 3, 4], "error"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--set", "structures={a: 1, b: 2, c: 3}"]])
def test_shifted_and_permuted_labels(numbers, level, options):
    write_pair(np.uint8(numbers)[THREE_LABELS_SHIFTED], THREE_LABELS)
    code = "inverted" if numbers[0] else "label_mismatch"
    level = "error" if options and 4 in numbers else level  # no declared structure uses 4
    assert approx_dice(assert_finding_and_apply_fix(code, *options, level=level)) == [0.75] * 6


def test_one_label_for_several():
    write_pair(THREE_LABELS_SHIFTED.clip(max=1), THREE_LABELS + (THREE_LABELS > 0))
    assert approx_dice(assert_finding_and_apply_fix("label_mismatch", level="error")) == [0.75] * 2
    (acceptance,) = parse_tries(run_cli("run", "preds", "refs", "--set", "structures=[2, 3, 4]"))
    assert acceptance[-1] == "accept_findings=[label_mismatch]"
    write_pair(THREE_LABELS_SHIFTED, THREE_LABELS.clip(max=1))
    assert approx_dice(assert_finding_and_apply_fix("label_mismatch")) == [0.75] * 2


@pytest.mark.parametrize("options", [[], ["--set", "structures={kidney_l: 1, kidney_r: 2}"]])
def test_left_right_swap_is_never_suggested(options):
    adjacent_box = np.s_[12:16, 2:6, 2:6] if not options else BOXES[2]
    left, right = make_block(BOXES[0], SHAPE), make_block(adjacent_box, SHAPE)
    write_pair(2 * left + right, left + 2 * right, affine=make_affine((2, 2, 2)))
    results = run_with_fixes("preds", "refs", *options)
    assert approx_dice(results) == [0] * 4 and join_messages(results, "label_swap")


def test_mirrored_prediction_gets_no_suggestion():
    write_pair(THREE_LABELS[::-1].clip(max=1), THREE_LABELS.clip(max=1))
    run_with_fixes()


def write_slicer_file(path, labels, names):
    header = {"space": "left-posterior-superior", "space directions": np.eye(3)}
    for index, name in enumerate(names):
        fields = {"Name": name, "LabelValue": index + 1, "Layer": 0}
        header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
    Path(path).parent.mkdir(exist_ok=True)
    nrrd.write(path, labels * (labels <= len(names)), header)


def test_slicer_default_names_shifted_by_one():
    write_slicer_file("preds/a.seg.nrrd", THREE_LABELS_SHIFTED, ["Segment", "Segment_1"])
    write_slicer_file("refs/a.seg.nrrd", THREE_LABELS, ["Segment_1", "Segment_2"])
    assert approx_dice(assert_finding_and_apply_fix("label_mismatch", level="error")) == [0.75] * 2


@pytest.mark.parametrize("is_named", [True, False])
def test_label_named_differently_in_references(is_named):
    for case, name in zip("abc", ["Segment_1", "tumour", "Tumor"], strict=True):
        if is_named:
            write_slicer_file(f"preds/{case}.seg.nrrd", THREE_LABELS_SHIFTED, ["Segment_1"])
        else:
            save_array(
                f"preds/{case}.nii.gz",
                THREE_LABELS_SHIFTED * (THREE_LABELS_SHIFTED == 1),
                affine=np.diag([-1, -1, 1, 1]),
            )
        write_slicer_file(f"refs/{case}.seg.nrrd", THREE_LABELS, [name])
    assert approx_dice(assert_finding_and_apply_fix("label_mismatch")) == [0.75] * 3


@pytest.mark.parametrize("maximum", [1, 255])
@pytest.mark.parametrize("inverted_sides", ["p", "r", "pr"])
@pytest.mark.parametrize("kind", ["png", "nii.gz"])
def test_inverted_masks(inverted_sides, maximum, kind):
    masks = [
        maximum * (1 - m if side in inverted_sides else m)
        for side, m in zip("pr", (CUBE_SHIFTED_X, CUBE), strict=True)
    ]
    write_pair(*(mask[..., 3] if kind == "png" else mask for mask in masks), kind)
    assert approx_dice(assert_finding_and_apply_fix("inverted", level="error")) == [0.75] * 2


def test_inverted_probabilities():
    write_pair(np.uint8(250 - 240 * CUBE_SHIFTED_X - np.eye(12) * 4)[..., 3], CUBE[..., 3], "png")
    assert approx_dice(assert_finding_and_apply_fix("inverted", level="error")) == [0.75] * 2


def test_inverted_logits_beside_inverted_references():
    write_pair(np.float32(0.5) - CUBE_SHIFTED_X, 1 - CUBE)
    assert (
        approx_dice(
            assert_finding_and_apply_fix(
                "inverted", "--set", "prediction.kind=logits", level="error"
            )
        )
        == [0.75] * 2
    )


def test_all_foreground_prediction_is_not_inverted():
    write_pair(1 - make_block(np.s_[8:10, 8:10, 8:10]), CUBE)
    run_with_fixes()


@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("depth", [20, 19])
def test_transposed_arrays(axes, depth):
    write_pair(
        THREE_LABELS_SHIFTED[..., :depth].transpose(axes),
        THREE_LABELS[..., :depth],
        affine=make_affine((2, 2, 2)),
    )
    assert approx_dice(assert_finding_and_apply_fix("transposed", level="error")) == [0.75] * 6


def test_transposed_image():
    write_pair(THREE_LABELS_SHIFTED[..., 14].T, THREE_LABELS[..., 14], "png")
    assert approx_dice(assert_finding_and_apply_fix("transposed", level="error")) == [0.75] * 2


def test_placeholder_spacings():
    write_pair(
        *(np.pad(mask[..., :10], [(0, 204), (0, 244), (0, 0)]) for mask in (CUBE_SHIFTED_X, CUBE))
    )
    assert assert_finding_and_apply_fix("placeholder_spacing").statistics.length_unit == "voxel"
    assert "placeholder_spacing" in [finding.code for finding in segeval.check("preds", "refs")]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_reference_drawn_on_every_fifth_slice(axis):
    large_mask = make_block(np.s_[2:18, 2:18, 2:18], SHAPE)
    write_pair(large_mask, large_mask * (np.indices(SHAPE)[axis] % 5 == 2))
    rows = assert_finding_and_apply_fix("sparse_reference").rows
    assert [(row["dice"], row["hd95"]) for row in rows] == [(1, 0)] * 2
    assert rows[0]["ignored_volume_ml"] == pytest.approx(12 * 16 * 16 / 1000)


def test_resumed_run_repeats_diagnosis():
    write_pair(1 - CUBE_SHIFTED_X, CUBE)
    assert (
        parse_tries(run_cli("run", "preds", "refs"))
        == parse_tries(run_cli("run", "preds", "refs"))
        != []
    )


@pytest.mark.parametrize(
    "name",
    [
        "head-neck",
        "speckle",
        "brain-tissue",
        "small-ct",
        "prostate-zones",
        "prostate-cropped",
        "spheres",
    ],
)
def test_no_diagnosis_on_valid_public_data(name):
    results = segeval.run(
        require_dataset(name) / "prediction",
        require_dataset(name) / "reference",
        {"metrics": "dice"},
    )
    assert not DIAGNOSIS_CODES & {finding.code for finding in results.findings}
    assert not results.fixes
