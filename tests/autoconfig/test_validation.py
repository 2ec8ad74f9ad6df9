"""Files that contradict a decision, and predictions that must not be repaired."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, join_messages, make_block, run_cli
from tests.support.scenarios import (
    BLACK_COLOURS,
    NAMES,
    SWAP,
    SWAPPED_NAMES,
    make_label_maps,
    make_nifti_writer,
    with_header_table,
    with_table,
    write_segments,
)
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

RED, GREEN, BLUE = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255]])
PREDICTION, REFERENCE = make_label_maps(np.random.default_rng(0), 2)


def make_bands(row_count, top_colour, bottom_colour):
    return np.where(
        np.arange(40)[:, None, None] < row_count, top_colour, np.tile(bottom_colour, (40, 1))
    )


def test_references_decide_the_background_colour():
    save_array("refs/a.png", make_bands(21, RED, GREEN))
    save_array("accurate/a.png", make_bands(19, RED, GREEN))
    save_array("inverted/a.png", make_bands(21, GREEN, RED))
    results = segeval.run({name: name for name in ("accurate", "inverted")}, "refs")
    assert approx_dice(results["accurate"]) == [2 * 19 / (19 + 21)]
    assert approx_dice(results["inverted"]) == [0]


@pytest.mark.parametrize(
    ("expected", "wrong_label"), [(RED, BLUE), (np.uint8([85]), np.uint8([170]))]
)
def test_wrong_class_is_not_relabelled(expected, wrong_label):
    save_array("refs/a.png", (CUBE[..., 3, None] * expected).squeeze())
    save_array("preds/a.png", (CUBE[..., 3, None] * wrong_label).squeeze())
    results = segeval.run("preds", "refs")
    assert (results.summary["macro"]["dice"], results.is_success) == (0, False)


@pytest.mark.parametrize("outlier_index", [0, 5])
def test_stray_bright_voxel_thresholds_nothing(outlier_index):
    for index in range(6):
        outlier_labels = make_block(np.s_[0, 0, 0], label=200 * (index == outlier_index))
        save_array(
            f"preds/c{index}.nii.gz",
            CUBE_SHIFTED_X + make_block(np.s_[9:11, 9:11, 9:11], label=2) + outlier_labels,
        )
        save_array(f"refs/c{index}.nii.gz", CUBE)
    results = segeval.run("preds", "refs")
    assert (results.summary["macro"]["dice"], results.complete) == (0.75, True)


@pytest.mark.parametrize("outlier_index", [0, 3])
@pytest.mark.parametrize("side", ["refs", "preds"])
@pytest.mark.parametrize("is_sidecar", [True, False])
def test_file_with_another_label_table_is_an_error(outlier_index, side, is_sidecar):
    for index in range(4):
        for directory in ("refs", "preds"):
            is_outlier = (index, directory) == (outlier_index, side)
            names, encode = (SWAPPED_NAMES, SWAP.take) if is_outlier else (NAMES, np.asarray)
            write = (
                with_table(make_nifti_writer(encode), names)
                if is_sidecar
                else with_header_table(encode, names)
            )
            write(f"{directory}/sub-{index}/anat/sub-{index}_dseg", REFERENCE)
    results = segeval.run("preds", "refs", out="out")
    assert results.statistics.unscored == [f"sub-{outlier_index}"]
    assert join_messages(results, "bad_input").startswith(side)
    assert {row["dice"] for row in results.rows if row["status"] == "ok"} == {1}
    assert segeval.run("preds", "refs", "out/protocol.yaml").rows == results.rows


def test_contradiction_is_found_again_on_resume():
    for index in range(12):
        save_array(f"preds/c{index:02}.nii.gz", CUBE_SHIFTED_X)
        save_array(f"refs/c{index:02}.nii.gz", CUBE)
    assert approx_dice(run_with_fixes()) == [0.75] * 12
    save_array("refs/c07.nii.gz", 255 * CUBE)
    for _ in range(2):
        assert approx_dice(run_with_fixes()) == [0.75] * 12


def test_slicer_names_count_under_a_plain_suffix():
    write_segments("refs/a", REFERENCE, ".nrrd")
    write_segments("preds/a", REFERENCE, ".nrrd")
    rows = segeval.run("preds", "refs").rows
    assert {row["structure"]: row["dice"] for row in rows} == {"liver": 1, "spleen": 1}


def test_channels_that_argmax_cannot_cover_are_refused():
    regions = np.stack([np.isin(PREDICTION, labels) for labels in ([1, 2], [2])])
    logits, protocol = np.where(regions, 4.0, -4.0), {"structures": {"whole": [1, 2], "core": 2}}
    with pytest.raises(segeval.InputError, match=r"prediction\.channels=regions"):
        segeval.evaluate(logits, REFERENCE, (1, 1, 1), protocol, channel_axis=0)


def test_evaluator_refuses_pairs_that_run_decodes_differently():
    evaluator = segeval.Evaluator()
    evaluator.update(CUBE_SHIFTED_X, 255 * CUBE, (1, 1, 1))
    evaluator.update(CUBE_SHIFTED_X, 255 * CUBE + make_block(np.s_[9, 9, 9]), (1, 1, 1))
    with pytest.raises(segeval.UsageError, match="Declare the structures"):
        evaluator.compute()


def test_micrometre_pixels_have_no_nsd_until_the_tolerance_is_set():
    metadata = {"axes": "ZYX"} | {f"PhysicalSize{axis}": 0.2 for axis in "XYZ"}
    for side, mask in (("refs", CUBE), ("preds", np.roll(CUBE, 5, axis=0))):
        Path(side).mkdir()
        tifffile.imwrite(f"{side}/a.ome.tif", mask, metadata=metadata)
    assert "0.0010" in run_cli("run", "preds", "refs").out  # the HD of five voxels, in mm
    assert "nsd" not in segeval.run("preds", "refs").rows[0]
    # Of a cube's 56 surface voxels, the 16 of its near face are within two voxels of the other.
    assert run_with_fixes(steps=1).rows[0]["nsd"] == pytest.approx(16 / 56)
    assert segeval.run("preds", "refs", {"surface": {"tolerance_mm": 2}}).rows[0]["nsd"] == 1
    assert run_cli("run", "preds", "refs", "--set", "metrics=[nsd]").code == 2


def test_real_1_mm_spacing_is_not_placeholder():
    for index, spacing in enumerate([(1, 1, 1), (0.7, 0.7, 3), (0.8, 0.8, 5), (0.9, 0.9, 2)]):
        affine = np.diag([*spacing, 1.0])
        affine[:3, 3] = -90, -126, -72
        save_array(f"preds/c{index}.nii.gz", CUBE_SHIFTED_X, affine=affine)
        save_array(f"refs/c{index}.nii.gz", CUBE, affine=affine)
    assert segeval.run("preds", "refs").findings == segeval.check("preds", "refs") == []


def test_challenge_publishes_misread_upload_unchanged():
    save_array("refs/a.png", BLACK_COLOURS[REFERENCE[..., 0]])
    save_array("upload/a.png", BLACK_COLOURS[SWAP[REFERENCE[..., 0]]])
    result = run_cli("challenge", "--input", "upload", "--references", "refs", "--out", "out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (result.code, parse_tries(result), metrics["aggregates"]["macro"]["dice"]) == (0, [], 0)
