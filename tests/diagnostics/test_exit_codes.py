"""Strong evidence of a misreading fails a run until it is fixed or accepted. A poor model does not."""

import ast
import json
import re
import shutil
from pathlib import Path
from typing import get_args

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from scipy import ndimage

import segeval
from segeval.diagnostics.suggested_fixes import finalize_fixes
from segeval.findings import MisreadingCode
from tests.support.exports import AUTOMATIC, MANUAL, write_patient
from tests.support.helpers import (
    ROOT,
    join_messages,
    make_affine,
    make_block,
    require_dataset,
    run_cli,
)
from tests.support.scenarios import write_segments
from tests.support.strategies import seeds
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array
from tests.support.writers import FRAME_UID

SHAPE = (20, 20, 20)
BOXES = [np.s_[2:6, 2:6, 2:6], np.s_[2:6, 8:13, 8:11], np.s_[10:14, 14:19, 12:19]]
REFERENCE = sum(make_block(box, SHAPE, label) for label, box in enumerate(BOXES, start=1))
PREDICTION = np.roll(REFERENCE, 1, axis=0)  # Dice 0.75 for each label
AFFINE = make_affine((2, 2, 2))
WHOLE_GATE = "gates=[{metric: dice, structure: WT, min: 0}]"
GATE = ("--set", "gates=[{metric: dice, min: 0}]")


def write_cases(prediction, reference, prediction_affine=AFFINE):
    for name in "ab":
        save_array(f"preds/{name}.nii.gz", prediction, affine=prediction_affine)
        save_array(f"refs/{name}.nii.gz", reference, affine=AFFINE)
    return ["preds", "refs"]


def write_mirrored_header():
    return write_cases(PREDICTION, REFERENCE, make_affine((-2, 2, 2), (38, 0, 0)))


def write_inverted():
    return write_cases(np.uint8(PREDICTION != 1), np.uint8(REFERENCE == 1))


def write_shifted_labels():
    return write_cases(np.uint8([0, 2, 3, 4])[PREDICTION], REFERENCE)


def write_roi_on_both_sides():
    structures = "structures={cord: {reference: cord, prediction: [cord, cord_AI]}}"
    return [*write_export({"cord": MANUAL, "cord_AI": AUTOMATIC}), "--set", structures]


def write_one_organ():
    single_voxel = make_block(np.s_[2, 2, 2], SHAPE)
    return write_cases(np.uint8(PREDICTION == 3) + single_voxel, REFERENCE)


def write_instances():
    rng = np.random.default_rng(0)
    for name in "abc":
        for side, shift in (("preds", 1), ("refs", 0)):
            cells = np.kron(rng.permutation(36).reshape(6, 6) + 1, np.pad(np.ones((4, 4), int), 1))
            save_array(f"{side}/{name}.png", np.roll(cells, shift, axis=0).astype(np.uint16))
    return ["preds", "refs"]


def write_older_brats():
    labels = np.uint8([0, 1, 2, 4])
    directories = write_cases(labels[PREDICTION], labels[REFERENCE])
    return [
        *directories,
        "--preset",
        "brats2023-gli",
        "--set",
        "metrics=[dice]",
        "--set",
        WHOLE_GATE,
    ]


def write_export(*rois):
    for index, masks in enumerate(rois):
        write_patient(f"export/p{index}", masks, frame=f"{FRAME_UID}.{index + 10}")
    return ["export", "export"]


def write_links():
    write_cases(PREDICTION, REFERENCE)
    for path in Path("preds").iterdir():
        path.unlink()
        path.hardlink_to(Path("refs", path.name))
    return ["preds", "refs"]


def write_other_segment():
    write_segments("refs/a", np.uint8(REFERENCE == 1))
    write_segments("preds/a", np.uint8(PREDICTION == 1))
    return ["preds", "refs", "--set", "structures={kidney: 1}"]


def write_skipped_reference():
    save_array("refs/c.npy", REFERENCE)
    return write_cases(PREDICTION, REFERENCE)


def write_renumbered_rater():
    for name in "ab":
        save_array(f"rater/{name}.nii.gz", np.uint8([0, 2, 3, 1])[REFERENCE], affine=AFFINE)
    return [*write_cases(PREDICTION, REFERENCE), "--rater", "rater"]


# By name: the finding's code, the writer, and every Dice after the first suggestion, if there is one.
MISREADINGS = {
    "inverted": ("inverted", write_inverted, 0.75),
    "transposed": ("transposed", lambda: write_cases(PREDICTION.T, REFERENCE), 0.75),
    "mirrored_header": ("transposed", write_mirrored_header, 0.75),
    "shifted_labels": ("label_mismatch", write_shifted_labels, 0.75),
    "one_organ": ("label_mismatch", write_one_organ, 2 * 105 / (140 + 141)),
    "instances": ("label_mismatch", write_instances, 0.75),
    "preset": ("label_mismatch", write_older_brats, 0.75),
    "rater": ("label_mismatch", write_renumbered_rater, None),
    "one_directory": ("same_input", lambda: [write_cases(PREDICTION, REFERENCE)[1]] * 2, None),
    "links": ("same_input", write_links, None),
    "export": ("same_input", lambda: write_export({"cord": MANUAL}), None),
    "roi": ("same_input", write_roi_on_both_sides, None),
    "other_segment": ("taken_by_number", write_other_segment, None),
    "skipped_reference": ("passed_over", write_skipped_reference, 0.75),
}


def test_every_code_has_a_misreading():
    assert {code for code, _, _ in MISREADINGS.values()} == set(get_args(MisreadingCode))


@pytest.mark.parametrize("name", MISREADINGS)
def test_misreading_fails_until_accepted(name):
    code, write, _ = MISREADINGS[name]
    result = run_cli("run", *GATE, *write())
    results = segeval.load_results("segeval-results")
    assert (result.code, results.complete, results.is_success) == (3, True, False), result.err
    assert results.summary["suspected_misreadings"] == [code] and "MISREADING" in result.out
    assert [check.passed for check in results.statistics.gates.checks[1:]].count(True) == 0
    assert run_cli("gate", "segeval-results").code == 3
    assert run_cli("gate", "segeval-results", "--set", f"accept_findings={code}").code == 0
    assert run_cli("compare", "a=segeval-results", "b=segeval-results").code == 3
    with pytest.raises(segeval.UsageError, match="baseline has a suspected misreading"):
        segeval.gate(results, {"gates": {"metric": "dice", "max_worsening": 0}}, baseline=results)
    acceptance = parse_tries(result)[-1]
    assert f"accept_findings=[{code}]" in acceptance
    accepted = run_cli(*acceptance)
    assert (accepted.code, parse_tries(accepted)) == (0, []), accepted.err
    assert segeval.load_results("segeval-results").rows == results.rows


@pytest.mark.parametrize("name", [name for name, entry in MISREADINGS.items() if entry[2]])
def test_first_suggestion_fixes_the_misreading(name):
    _, write, expected = MISREADINGS[name]
    results = run_with_fixes(*write(), steps=1)
    assert approx_dice(results) == [expected] * len(results.rows)
    assert "suspected_misreadings" not in results.summary


def test_disregarding_a_correct_header_is_a_misreading():
    directories = write_cases(PREDICTION[::-1], REFERENCE, make_affine((-2, 2, 2), (38, 0, 0)))
    assert approx_dice(run_with_fixes()) == [0.75] * 6
    assert run_cli("run", *directories, "--set", "geometry.mismatch=use_reference_header").code == 3


def test_first_patient_without_model_masks_is_missed():
    rois = {"cord": MANUAL}, {"cord": MANUAL, "cord_AI": AUTOMATIC}
    assert approx_dice(run_with_fixes(*write_export(*rois))) == [0, 0.75]


@pytest.mark.parametrize("case_count", [1, 2])
def test_copied_references_only_warn(case_count):
    for index in range(case_count):
        save_array(f"refs/c{index}.nii.gz", REFERENCE)
    shutil.copytree("refs", "preds")
    results = run_with_fixes()
    assert results.summary["macro"]["dice"] == 1 and "same bytes" in join_messages(
        results, "same_input"
    )


@pytest.mark.parametrize("is_declared", [True, False])
def test_no_suggestion_merges_a_missed_class_into_a_passed_gate(is_declared):
    liver = make_block(np.s_[2:18, 2:18, 2:18], SHAPE)
    directories = write_cases(liver, liver + make_block(np.s_[4:15, 4:15, 4:15], SHAPE))
    if is_declared:
        Path("dataset.json").write_text(json.dumps({"labels": {"liver": 1, "tumour": 2}}))
    result = run_cli("run", *directories, "--set", "gates=[{metric: dice, min: 0.9}]")
    assert (result.code, parse_tries(result)) == (4, [])


def test_setting_from_the_protocol_is_not_suggested_again():
    directories = write_cases(np.float32(PREDICTION) * 9 - 4.5, np.uint8(REFERENCE > 0))
    Path("p.yaml").write_text("prediction: {kind: logits}")
    protocol = segeval.load_protocol("p.yaml")
    (fix,) = segeval.run(*directories).fixes
    assert finalize_fixes([fix], [], segeval.load_protocol()) == [fix]
    assert finalize_fixes([fix], [], protocol) == []


def test_warning_does_not_hide_a_misreading():
    mask = make_block(np.s_[4:40, 6:16], (48, 48))
    grey_bordered_mask = np.uint8(np.where(mask, 255, 128 * ndimage.binary_dilation(mask)))
    save_array("refs/a.png", grey_bordered_mask)
    save_array("preds/a.png", 255 * mask.T)
    assert segeval.run("preds", "refs").summary["suspected_misreadings"] == ["transposed"]


def test_no_message_advises_deleting_a_file():
    advice = re.compile(r"\b(remove|delete) (it|one|them|the (file|folder))\b", re.I)
    packages = [ROOT / "segeval" / name for name in ("inputs", "autoconfig", "scoring", "api")]
    unexpected_findings = [
        (path.name, node.value)
        for package in packages
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and advice.search(str(node.value))
    ]
    assert unexpected_findings == []


def degrade_labels(labels, rng):
    """Return what poor models might predict for `labels`, by name."""
    present = np.unique(labels)[1:]
    rare_labels = rng.permutation(present)[: (len(present) + 1) // 2]
    noise = rng.choice(present, labels.shape).astype(labels.dtype)
    shift = [length // 8 for length in labels.shape]
    return {
        "eroded": labels * ndimage.binary_erosion(labels > 0, iterations=2),
        "dilated": ndimage.maximum_filter(labels, 5),
        "shifted": ndimage.shift(labels, shift, order=0),
        "speckled": np.where(rng.random(labels.shape) < 0.05, noise, labels),
        "random_classes": noise * (labels > 0),
        "half_the_classes": labels * ~np.isin(labels, rare_labels),
        "one_class": (labels > 0).astype(labels.dtype)
        * np.bincount(labels[labels > 0]).argmax().astype(labels.dtype),
        "all_foreground": np.full_like(labels, present[0]),
        "empty": 0 * labels,
    }


@settings(max_examples=3)
@given(seeds)
def test_poor_models_succeed(tmp_path_factory, seed):
    root, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(seed)
    for case in "abc":
        reference = np.roll(REFERENCE, rng.integers(0, 2, 3), axis=(0, 1, 2))
        save_array(root / f"refs/{case}.nii.gz", reference)
        for name, prediction in degrade_labels(reference, rng).items():
            save_array(root / f"models/{name}/{case}.nii.gz", prediction)
    models = {path.name: path for path in (root / "models").iterdir()}
    results = segeval.run(models, root / "refs", {"metrics": "dice"}, jobs=1)
    assert [name for name, model in results.items() if not model.is_success] == []


@pytest.mark.parametrize("name", ["small-ct", "prostate-zones"])
def test_poor_models_succeed_on_public_data(name):
    rng, directory = np.random.default_rng(0), require_dataset(name)
    for path in sorted((directory / "prediction").iterdir())[:3]:
        image = nib.load(path)
        labels = np.asarray(image.dataobj).astype(np.uint8)
        for model, prediction in (degrade_labels(labels, rng) | {"mirrored": labels[::-1]}).items():
            save_array(f"models/{model}/{path.name}", prediction, affine=image.affine)
    protocol = {"metrics": "dice", "cases": {"only": "predicted"}}
    models = {path.name: path for path in Path("models").iterdir()}
    results = segeval.run(models, directory / "reference", protocol, jobs=1)
    assert [name for name, model in results.items() if not model.is_success] == []
