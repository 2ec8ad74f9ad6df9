"""Automatic decoding of voxel values: probabilities, grey levels, colours and logits."""

from pathlib import Path

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_affine,
    make_block,
    run_cli,
)
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes, save_array

IMAGE_SHAPE = (48, 64)
SQUARE = make_block(np.s_[8:32, 8:40], IMAGE_SHAPE)
SHIFTED_SQUARE = np.roll(SQUARE, 8, axis=1)  # Dice 0.75
TWO_CLASSES = SQUARE + make_block(np.s_[36:46, 40:60], IMAGE_SHAPE, 2)
TWO_CLASSES_SHIFTED = SHIFTED_SQUARE + make_block(
    np.s_[36:46, 30:50], IMAGE_SHAPE, 2
)  # Dice 0.75 and 0.5
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [255, 0, 0]], np.uint8)


def blur_mask(mask, maximum=255):
    return gaussian_filter(mask * float(maximum), 1.5).round().astype(np.uint8)


def compute_dice(prediction, reference):
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


def write_pair(prediction, reference, kinds=("png", "png"), name="a"):
    save_array(f"preds/{name}.{kinds[0]}", prediction)
    save_array(f"refs/{name}.{kinds[1]}", reference)


def add_grey_edge(mask):
    return np.where(mask, 255, 128 * (gaussian_filter(mask * 1.0, 0.5) > 0.05)).astype(np.uint8)


GREYS = {
    "blurred": blur_mask(SHIFTED_SQUARE),
    "rim": add_grey_edge(SHIFTED_SQUARE),
    "stray": 255 * SHIFTED_SQUARE + make_block(np.s_[0, 0], IMAGE_SHAPE, 3),
    "never sure": 40 + blur_mask(SHIFTED_SQUARE, 160),
}


@pytest.mark.parametrize("foreground_value", [1, 255])
@pytest.mark.parametrize("kind", ["png", "tif", "nii.gz"])
@pytest.mark.parametrize("name", GREYS)
def test_8_bit_predictions_are_thresholded_at_half_range(name, kind, foreground_value):
    write_pair(GREYS[name], foreground_value * SQUARE, (kind, kind))
    write_pair(255 * SQUARE, foreground_value * SQUARE, (kind, kind), "b")
    results = run_with_fixes()
    assert approx_dice(results) == [compute_dice(GREYS[name] > 127.5, SQUARE > 0), 1]
    assert "127.5" in join_messages(results, "cut_in_half")
    assert segeval.run("preds", "refs", "segeval-results/protocol.yaml").rows == results.rows
    (row,) = segeval.evaluate(f"preds/a.{kind}", f"refs/a.{kind}").values()
    assert row["dice"] == results.rows[0]["dice"]


def test_jpeg_masks():
    write_pair(
        np.dstack([255 * SHIFTED_SQUARE] * 3), 255 * np.roll(SQUARE, 3, axis=0), ("jpg", "jpg")
    )
    read = [
        np.asarray(PIL.Image.open(f"{side}/a.jpg").convert("L")) > 127 for side in ("preds", "refs")
    ]
    assert approx_dice(run_with_fixes(steps=1)) == [compute_dice(*read)]


@pytest.mark.parametrize(
    ("prediction_value", "reference_value"), [(1, 255), (63, 1), (255, 128), (200, 255), (100, 1)]
)
def test_two_values_are_binary(prediction_value, reference_value):
    write_pair(prediction_value * SHIFTED_SQUARE, reference_value * SQUARE)
    assert approx_dice(run_with_fixes()) == [0.75]


def test_one_side_may_mix_1_and_255():
    write_pair(SHIFTED_SQUARE, 255 * SQUARE)
    write_pair(255 * SHIFTED_SQUARE, 255 * SQUARE, name="b")
    assert approx_dice(run_with_fixes()) == [0.75, 0.75]


def test_grey_classes_are_not_thresholded():
    write_pair(TWO_CLASSES_SHIFTED * 127, TWO_CLASSES * 127)
    assert approx_dice(run_with_fixes()) == [0.75, 0.5]
    write_pair(TWO_CLASSES_SHIFTED * 127, SQUARE * 127)
    assert segeval.run("preds", "refs", {"structures": [127]}).rows[0]["dice"] == 0.75


def test_floats_are_thresholded_and_swept():
    write_pair(CUBE_SHIFTED_X * np.float32(0.6) + np.float32(0.2), CUBE, ("nii.gz",) * 2)
    assert approx_dice(run_with_fixes()) == [0.75]
    assert approx_dice(run_with_fixes("preds", "refs", "--set", "structures={a: 1}", steps=1)) == [
        0.75
    ]


@pytest.mark.parametrize("name", ["blurred", "rim", "stray"])
def test_grey_references_require_suggestion(name):
    write_pair(255 * SQUARE, GREYS[name])
    assert approx_dice(run_with_fixes(steps=1)) == [compute_dice(GREYS[name] > 127.5, SQUARE > 0)]


@pytest.mark.parametrize("unsampled", [GREYS["rim"], GREYS["blurred"], SHIFTED_SQUARE])
def test_unsampled_file_is_decoded_like_sampled_files(unsampled):
    for number in range(20):
        write_pair(
            unsampled if number == 1 else 255 * SHIFTED_SQUARE, 255 * SQUARE, name=f"c{number:02}"
        )
    expected = compute_dice(unsampled > unsampled.max() / 2, SQUARE > 0)
    assert approx_dice(run_with_fixes()) == [0.75, expected, *[0.75] * 18]


def test_faint_mask_is_not_emptied_silently():
    write_pair(GREYS["blurred"], SQUARE)
    write_pair(SHIFTED_SQUARE, SQUARE, name="b")
    assert "reaches only 1" in join_messages(segeval.run("preds", "refs"), "bad_input")
    assert parse_tries(run_cli("run", "preds", "refs")) == []


def test_unit_range_map_among_8_bit_maps_is_error():
    for name, prediction in zip(
        "abc", (GREYS["blurred"], SHIFTED_SQUARE * 0.9, GREYS["blurred"]), strict=True
    ):
        write_pair(prediction, SQUARE, ("nii.gz",) * 2, name)
    assert segeval.run("preds", "refs").statistics.unscored == ["b"]


@pytest.mark.parametrize(("maximum", "steps"), [(65535, 0), (100, 1)])
def test_probabilities_on_other_scales(maximum, steps):
    values = gaussian_filter(SHIFTED_SQUARE * float(maximum), 1.5).round().astype(np.uint16)
    write_pair(values, SQUARE)
    assert approx_dice(run_with_fixes(steps=steps)) == [
        compute_dice(values > maximum / 2, SQUARE > 0)
    ]


def test_wrong_class_in_single_image_pair_scores_zero():
    write_pair(SHIFTED_SQUARE, 2 * SQUARE)
    write_pair(SHIFTED_SQUARE * 127, 254 * SQUARE, name="b")
    assert segeval.evaluate("preds/a.png", "refs/a.png")["2"]["dice"] == 0
    evaluator = segeval.Evaluator()
    evaluator.update(["preds/a.png", "preds/b.png"], ["refs/a.png", "refs/b.png"])
    assert evaluator.compute().rows == [
        row | {"case": f"#00000{'ab'.index(row['case'])}"}
        for row in segeval.run("preds", "refs").rows
    ]


@pytest.mark.parametrize("options", [[], ["--set", "structures={x: 255}"]])
def test_antialiased_edge_on_both_sides(options):
    write_pair(add_grey_edge(SHIFTED_SQUARE), add_grey_edge(SQUARE))
    expected = compute_dice(add_grey_edge(SHIFTED_SQUARE) > 0, add_grey_edge(SQUARE) > 0)
    assert approx_dice(run_with_fixes("preds", "refs", *options, steps=1 + bool(options))) == [
        expected
    ]


def test_missed_grey_class_is_not_antialiasing():
    write_pair(255 * SHIFTED_SQUARE, np.uint8([0, 255, 128])[TWO_CLASSES])
    assert approx_dice(run_with_fixes()) == [0, 0.75]


def test_colours_against_plain_indices():
    write_pair(COLOURS[TWO_CLASSES_SHIFTED], TWO_CLASSES)
    assert approx_dice(run_with_fixes(steps=1)) == [0.75, 0.5]


def test_later_palette_in_different_order():
    for number in range(20):
        write_colour_image(
            f"preds/{number:02}.png",
            TWO_CLASSES_SHIFTED,
            "other order" if number == 1 else "palette",
        )
        write_colour_image(f"refs/{number:02}.png", TWO_CLASSES, "palette")
    assert approx_dice(run_with_fixes()) == [0.75, 0.5] * 20


def test_rater_palettes_in_different_order():
    write_colour_image("x/a.png", TWO_CLASSES, "palette")
    write_colour_image("y/a.png", TWO_CLASSES_SHIFTED, "other order")
    study = segeval.agreement(["x", "y"], {"metrics": "dice"})
    assert [row["mean"] for row in study["ceiling"]][:2] == [0.75, 0.5]


def test_scans_named_like_references_are_not_thresholded():
    for name in "12":
        write_pair(GREYS["never sure"], SQUARE, name=name)
        save_array(f"preds/{name}_predict.png", SHIFTED_SQUARE)
    result = run_cli("run", "preds", "refs")
    assert run_cli(*parse_tries(result)[1], "--out", "cut").code == 0
    assert (
        approx_dice(segeval.load_results("cut"))
        == [compute_dice(GREYS["never sure"] > 127, SQUARE > 0)] * 2
    )
    assert approx_dice(run_with_fixes(steps=1)) == [0.75, 0.75]


NOISE = np.random.default_rng(0).uniform(0, 0.2, CUBE.shape).astype(np.float32)
ONE_HOT = np.eye(3, dtype=np.float32)


@pytest.mark.parametrize(
    ("prediction", "reference", "key"),
    [
        (CUBE_SHIFTED_X * 9 - 4.5 + NOISE, CUBE, "prediction.kind=logits"),
        (CUBE_SHIFTED_X * np.int8(2) - 1, CUBE, "prediction.kind=logits"),
        (CUBE_SHIFTED_X * np.float32(8) - 4, CUBE, "prediction.kind=logits"),
        (ONE_HOT[2 * CUBE_SHIFTED_X] * 7.5 - 2, 2 * CUBE, "prediction.kind=logits"),
        (ONE_HOT[2 * CUBE_SHIFTED_X] * 0.7 + 0.1, 2 * CUBE, "prediction.kind=probabilities"),
        (np.where(CUBE_SHIFTED_X, 1, np.nan), CUBE, "prediction.nan=background"),
        (np.where(CUBE_SHIFTED_X, 0.8, np.nan), CUBE, "prediction.nan=background"),
        (CUBE_SHIFTED_X * (3 - NOISE), 3 * CUBE, "prediction.round=true"),
        (CUBE_SHIFTED_X, CUBE * 0.7 + NOISE, "reference.threshold=0.5"),
        (CUBE_SHIFTED_X, CUBE * 1.1 - NOISE / 2, "reference.threshold=0.5"),
        (CUBE_SHIFTED_X, np.where(CUBE, 1, np.nan), "reference.nan=background"),
        (3 * CUBE_SHIFTED_X, CUBE * (3 - NOISE), "reference.round=true"),
    ],
)
def test_suggestion_names_correct_side_and_works(prediction, reference, key):
    write_pair(prediction, reference, ("nii.gz",) * 2)
    assert key in join_messages(segeval.run("preds", "refs"), "bad_input")
    assert approx_dice(run_with_fixes(steps=1)) == [0.75]


@pytest.mark.parametrize("side", ["preds", "refs"])
def test_later_colour_image_among_grey_images(side):
    for number in range(20):
        write_pair(255 * SHIFTED_SQUARE, 255 * SQUARE, name=f"{number:02}")
    save_array(f"{side}/01.png", COLOURS[2 * (SHIFTED_SQUARE if side == "preds" else SQUARE)])
    if side == "preds":
        assert approx_dice(run_with_fixes(steps=1)) == [0.75] * 20
    else:
        assert run_with_fixes().table.structures == ["#ff0000", "#ffffff"]


@pytest.mark.parametrize(("scale", "offset", "choice"), [(0.8, 0.1, 0), (9, -4.5, 1)])
def test_soft_channel_per_structure(scale, offset, choice):
    write_pair(np.stack([CUBE_SHIFTED_X, CUBE], axis=-1) * scale + offset, CUBE, ("nii.gz",) * 2)
    keys = "--set", "structures={a: 1, b: 1}"
    assert approx_dice(run_with_fixes("preds", "refs", *keys, steps=1, choice=choice)) == [0.75, 1]


def test_interpolated_time_series():
    write_pair(
        np.stack([3 * CUBE_SHIFTED_X] * 3, -1),
        np.stack([CUBE * (3 - NOISE)] * 3, -1),
        ("nii.gz",) * 2,
    )
    assert approx_dice(run_with_fixes(steps=1)) == [0.75] * 3


def test_logits_with_nan_background():
    write_pair(
        np.where(CUBE_SHIFTED_X, 2.5 + NOISE, np.where(CUBE, -3.5, np.nan)), CUBE, ("nii.gz",) * 2
    )
    assert approx_dice(run_with_fixes(steps=1)) == [0.75]


def test_sheared_grid():
    sheared = make_affine((2, 2, 2))
    sheared[0, 2] = 0.5
    save_array("preds/a.nii.gz", CUBE_SHIFTED_X, affine=sheared)
    save_array("refs/a.nii.gz", CUBE, affine=sheared)
    assert run_with_fixes(steps=1).rows[0]["hd95"] == 2


def test_init_protocol_scores_probabilities():
    write_pair(GREYS["blurred"], add_grey_edge(SQUARE) // 2 + blur_mask(SQUARE) // 2)
    assert run_cli(*parse_tries(run_cli("init", "refs"))[0]).code == 0
    assert (
        run_with_fixes("preds", "refs", "--config", "protocol.yaml", steps=1).rows[0]["dice"] > 0.7
    )
    write_pair(GREYS["blurred"], 255 * SQUARE)
    assert run_cli("init", "refs", "--out", "p.yaml").code == 0
    expected = compute_dice(GREYS["blurred"] > 127, SQUARE > 0)
    assert approx_dice(run_with_fixes("preds", "refs", "--config", "p.yaml", steps=1)) == [expected]


def test_grey_ramp_palette():
    save_array("preds/a.bmp", GREYS["blurred"], np.arange(256).repeat(3))
    save_array("refs/a.png", SQUARE)
    assert approx_dice(run_with_fixes()) == [compute_dice(GREYS["blurred"] > 127, SQUARE > 0)]


def test_scan_gets_no_suggestion():
    write_pair(CUBE * np.int16(1040) - 1000, CUBE, ("nii.gz",) * 2)
    assert parse_tries(run_cli("run", "preds", "refs")) == []


def test_channel_per_structure():
    write_pair(
        np.stack([CUBE_SHIFTED_X, CUBE], axis=-1), np.stack([CUBE, CUBE], axis=-1), ("nii.gz",) * 2
    )
    for choice, key in enumerate(("case", "structure")):
        results = run_with_fixes(steps=1, choice=choice)
        assert approx_dice(results) == [0.75, 1] and len({row[key] for row in results.rows}) == 2


def test_soft_reference_keeps_ignored_voxels():
    write_pair(
        CUBE_SHIFTED_X, CUBE * np.float32(0.9) + 2 * (CUBE_SHIFTED_X & ~CUBE), ("nii.gz",) * 2
    )
    keys = {"reference": {"threshold": 0.5}, "ignore_label": 2}
    assert approx_dice(segeval.run("preds", "refs", keys)) == [96 / 112]


def write_colour_image(path, labels, encoding):
    if encoding == "rgb":
        return save_array(path, COLOURS[labels])
    order = np.array(
        {"palette": [0, 1, 2], "other order": [0, 2, 1], "black last": [2, 0, 1]}[encoding]
    )
    return save_array(path, order[labels].astype(np.uint8), COLOURS[np.argsort(order)])


@pytest.mark.parametrize("prediction_encoding", ["rgb", "palette", "other order", "black last"])
@pytest.mark.parametrize("reference_encoding", ["rgb", "palette", "black last"])
def test_classes_match_by_colour(prediction_encoding, reference_encoding, monkeypatch):
    # Charts are slow to render and do not depend on the file encoding, so render them once.
    if (prediction_encoding, reference_encoding) != ("rgb", "rgb"):
        monkeypatch.setattr("segeval.report.figures.Chart.render_bytes", lambda *_: b"")
    write_colour_image("preds/a.png", TWO_CLASSES_SHIFTED, prediction_encoding)
    write_colour_image("refs/a.png", TWO_CLASSES, reference_encoding)
    results = run_with_fixes("preds", "refs", "--report")
    assert approx_dice(results) == [0.75, 0.5]
    assert results.table.structures == (
        ["1", "2"] if reference_encoding == "palette" else ["#00c800", "#ff0000"]
    )
    assert "No thumbnail" not in Path("segeval-results/report.html").read_text("utf-8")
    assert approx_dice(segeval.run("preds", "refs", {"structures": {"cup": "#FF0000"}})) == [0.5]


def test_colour_only_in_later_case_is_class():
    for number in range(20):
        write_colour_image(
            f"preds/{number:02}.png", TWO_CLASSES_SHIFTED if number == 1 else SHIFTED_SQUARE, "rgb"
        )
        write_colour_image(f"refs/{number:02}.png", TWO_CLASSES if number == 1 else SQUARE, "rgb")
    assert run_with_fixes().summary["structures"]["#ff0000"]["metrics"]["dice"]["mean"] == 0.5


def test_two_value_colour_map():
    write_pair(np.array([[68, 1, 84], [253, 231, 36]], np.uint8)[SHIFTED_SQUARE], 255 * SQUARE)
    assert approx_dice(run_with_fixes(steps=1)) == [0.75]


@pytest.mark.parametrize("reference_encoding", ["rgb", "palette"])
@pytest.mark.parametrize("is_blurred", [True, False])
def test_inexact_colours_map_to_nearest_class(reference_encoding, is_blurred):
    colours = COLOURS[TWO_CLASSES_SHIFTED]
    colours[10:20, 20:30] = 9, 190, 4
    if is_blurred:
        colours = gaussian_filter(colours, (1, 1, 0))
    save_array("preds/a.png", colours)
    write_colour_image("refs/a.png", TWO_CLASSES, reference_encoding)
    nearest = ((colours[..., None, :] - COLOURS.astype(int)) ** 2).sum(axis=-1).argmin(axis=-1)
    assert approx_dice(run_with_fixes(steps=1)) == [
        compute_dice(nearest == n, n == TWO_CLASSES) for n in (1, 2)
    ]


def test_colour_jpegs_on_both_sides():
    for side, labels in (("preds", TWO_CLASSES_SHIFTED), ("refs", TWO_CLASSES)):
        save_array(
            f"{side}/a.jpg", COLOURS[labels.repeat(3, 0).repeat(3, 1)], quality=95, subsampling=0
        )
    assert [row["dice"] for row in run_with_fixes(steps=2).rows] == pytest.approx(
        [0.75, 0.5], abs=0.01
    )


def test_colour_list_does_not_merge_other_class():
    write_pair(COLOURS[TWO_CLASSES_SHIFTED], COLOURS[TWO_CLASSES])
    colours_setting = "prediction.colours=['#000000', '#00c800']"
    assert approx_dice(run_with_fixes("preds", "refs", "--set", colours_setting, steps=1)) == [
        0.75,
        0.5,
    ]


def test_network_size_image_is_resized_after_suggestion():
    write_pair(blur_mask(SHIFTED_SQUARE)[1::2, 1::2], add_grey_edge(SQUARE))
    expected = (blur_mask(SHIFTED_SQUARE)[1::2, 1::2] > 127).repeat(2, 0).repeat(2, 1)
    assert approx_dice(run_with_fixes(steps=2)) == [
        compute_dice(expected, add_grey_edge(SQUARE) > 127)
    ]


@settings(max_examples=25)
@given(st.lists(st.integers(2, 17), min_size=4, max_size=4), st.integers(0, 99))
def test_resizing_samples_pixel_centres(sizes, seed):
    rng = np.random.default_rng(seed)
    prediction, reference = rng.random(sizes[:2]) > 0.5, np.ones(sizes[2:], bool)
    rows, columns = (
        [int((2 * i + 1) * old_size / (2 * new_size)) for i in range(new_size)]
        for old_size, new_size in zip(sizes[:2], sizes[2:], strict=True)
    )
    expected = prediction[np.ix_(rows, columns)]
    keys = {"geometry": {"mismatch": "resample"}, "structures": [1], "metrics": ["dice"]}
    row = segeval.evaluate(prediction, reference, (1, 1), keys)["1"]
    assert segeval.evaluate(prediction, expected, (1, 1), keys)["1"]["fp"] == 0
    assert row["tp"] == expected.sum()


@pytest.mark.parametrize("width", [48, 64])
def test_array_against_image_is_row_major(width):
    write_pair(SHIFTED_SQUARE[:, :width], SQUARE[:, :width], ("npy", "png"))
    assert approx_dice(run_with_fixes()) == [0.75]


def test_arrays_without_spacing_or_with_reversed_axes():
    write_pair(CUBE_SHIFTED_X[:9, :10].T, CUBE[:9, :10], ("npy", "npy"))
    results = run_with_fixes(steps=1)
    assert approx_dice(results) == [0.75] and results.statistics.length_unit == "voxel"


@pytest.mark.parametrize("lost_header", [np.eye(4), make_affine((2, 2, 2), (0.9, 0, 0))])
def test_headerless_prediction(lost_header):
    save_array("preds/a.nii.gz", CUBE_SHIFTED_X, affine=lost_header)
    save_array("refs/a.nii.gz", CUBE, affine=make_affine((2, 2, 2)))
    assert approx_dice(run_with_fixes(steps=1)) == [0.75]


def test_rotated_grid_reports_angle():
    rotated_affine = np.eye(4)
    angle = np.radians(4)
    rotated_affine[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    save_array("preds/a.nii.gz", CUBE, affine=rotated_affine @ make_affine((2, 2, 2)))
    save_array("refs/a.nii.gz", CUBE, affine=make_affine((2, 2, 2)))
    assert "by 4°" in join_messages(segeval.run("preds", "refs"), "bad_input")
    assert approx_dice(run_with_fixes(steps=1)) == [1]


@pytest.mark.parametrize("placeholder", ["affine", "pixdim"])
def test_placeholder_spacing_is_not_suggested(placeholder):
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        image = nib.Nifti1Image(
            mask, np.eye(4) if placeholder == "affine" else make_affine((3, 3, 3))
        )
        image.header.set_zooms((3, 3, 3) if placeholder == "affine" else (1, 1, 1))
        Path(side).mkdir()
        nib.save(image, f"{side}/a.nii.gz")
    assert len(parse_tries(run_cli("run", "preds", "refs"))) == 1
    assert run_with_fixes(steps=1).rows[0]["hd95"] == 3
