"""Label arrays and probabilities in .npz archives."""

import numpy as np
import PIL.Image
import pytest

import segeval
from segeval.io.formats.npz import has_both_sides
from tests.support import oracle
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, join_messages, make_block
from tests.support.writers import PREDICTION, REFERENCE


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("seed", range(3))
def test_medsam_spacing_is_reversed(study, seed, order):
    spacing_xyz = np.random.default_rng(seed).uniform(0.3, 4, 3)
    prediction, reference = (np.array(mask.T, order=order) for mask in (PREDICTION, REFERENCE))
    np.savez_compressed(study.predictions / "a.npz", segs=prediction)
    np.savez(study.references / "a.npz", imgs=reference + 99, gts=reference, spacing=spacing_xyz)
    results = study.run()
    for label, row in enumerate(results.rows, start=1):
        expected = oracle.compute_metrics(label == PREDICTION, label == REFERENCE, spacing_xyz)
        assert (row["dice"], row["assd"]) == pytest.approx((expected["dice"], expected["assd"]))
    assert (len(results.rows), results.summary["units"]["assd"]) == (2, "mm")


@pytest.mark.parametrize("spacing", [(0.7, 0.7, 5), (5, 0.7, 0.7)])
def test_medsam_slice_spacing_is_on_the_first_axis(study, spacing):
    np.savez(study.predictions / "a.npz", segs=CUBE_SHIFTED_X[:9])
    np.savez(study.references / "a.npz", gts=CUBE[:9], spacing=spacing)
    assert study.row()["hd"] == 5


@pytest.mark.parametrize("key", ["mask", "arr_0"])
def test_other_keys_have_spacing_in_array_order(study, key):
    for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        np.savez(directory / "a.npz", **{key: mask, "spacing": [2, 3, 4]})
    assert study.row()["hd"] == 2


def test_one_directory_scores_segs_against_gts(study):
    np.savez(study.references / "a.npz", gts=CUBE, segs=CUBE_SHIFTED_X, spacing=[1, 1, 3])
    (row,) = segeval.run(study.references, study.references).rows
    assert (row["dice"], row["hd"]) == (0.75, 3)


def test_has_both_sides_needs_two_label_arrays(tmp_path):
    np.savez("both.npz", gts=CUBE, segs=CUBE_SHIFTED_X)
    np.savez("one.npz", gts=CUBE, imgs=CUBE_SHIFTED_X)
    names = ("both.npz", "one.npz", "absent.npz", "a.nii")
    assert [has_both_sides(tmp_path / name) for name in names] == [True, False, False, False]


def test_prediction_archive_with_a_copy_of_the_reference(study):
    np.savez(study.predictions / "a.npz", gts=CUBE, segs=CUBE_SHIFTED_X)
    np.savez(study.references / "a.npz", gts=CUBE, spacing=[1, 1, 1])
    assert study.row(metrics=["dice", "lesion_ap"])["dice"] == 0.75


def test_2d_archive_against_a_png_is_rows_and_columns(study):
    mask = make_block(np.s_[1:3, 4:10], (12, 12))
    np.savez(study.predictions / "a.npz", segs=np.roll(mask, 1, axis=0))
    PIL.Image.fromarray(mask).save(study.references / "a.png")
    assert study.row()["dice"] == 0.5


@pytest.mark.parametrize("order", ["C", "F"])
def test_4d_archive_has_channels_first(study, order):
    np.savez(
        study.predictions / "a.npz",
        pred=np.array([1 - CUBE_SHIFTED_X, CUBE_SHIFTED_X], order=order),
    )
    np.savez(study.references / "a.npz", seg=CUBE[None], spacing=[2, 1, 1])
    row = study.row()
    assert (row["dice"], row["hd"]) == (0.75, 2)


class TouchOnUnpickle:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("arrays", "expected_text"),
    [
        ({"gts": np.array([TouchOnUnpickle()])}, "not plain numbers"),
        ({"gts": CUBE, "spacing": np.array([TouchOnUnpickle()] * 3)}, "not plain numbers"),
        ({"gts": CUBE, "spacing": [1, 0, 1]}, "positive"),
        ({"gts": CUBE, "spacing": [1, 1]}, "one number per axis"),
        ({"gts": CUBE}, "no spacing"),
        ({"first": CUBE, "second": CUBE}, "[first, second]"),
    ],
)
def test_invalid_archive_is_an_error(study, arrays, expected_text):
    np.savez(study.predictions / "a.npz", segs=CUBE)
    np.savez(study.references / "a.npz", **arrays)
    assert expected_text in join_messages(study.run(), "bad_input")
    assert not (study.root / "unpickled").exists()


def test_damaged_reference_archive_stays_in_the_cohort(study):
    for name in "ab":
        np.savez(study.predictions / f"{name}.npz", segs=CUBE)
        np.savez(study.references / f"{name}.npz", gts=CUBE, spacing=[1, 1, 1])
    (study.references / "b.npz").write_bytes(b"PK")
    assert "b.npz is damaged" in join_messages(study.run(), "bad_input")


@pytest.mark.parametrize("key", ["probabilities", "softmax"])
def test_nnunet_probabilities_are_no_second_case(study, key):
    foreground = np.where(CUBE_SHIFTED_X.T, 0.75, 0.25)
    channels = np.array([1 - foreground, foreground], np.float16, order="C")
    np.savez_compressed(study.add(CUBE_SHIFTED_X, CUBE).predictions / "a.npz", **{key: channels})
    for predictions in (study.predictions, study.predictions / "*"):
        results = segeval.run(predictions, study.references, {"metrics": ["dice", "brier"]})
        (row,) = results.rows
        expected_brier = (32 * 0.75**2 + (CUBE.size - 32) * 0.25**2) / CUBE.size
        assert (row["dice"], row["brier"]) == pytest.approx((0.75, expected_brier))
        assert not join_messages(results, "no_reference")


def test_cropped_nnunet_1_softmax_is_an_error(study):
    np.savez(
        study.add(CUBE, CUBE).predictions / "a.npz", softmax=np.zeros((2, 8, 8, 8), np.float16)
    )
    assert "nnU-Net 1 crops" in join_messages(study.run(metrics=["brier"]), "bad_input")


def test_metadata_archive_is_no_case(study):
    for directory in study.directories:
        np.savez(directory / "a.npz", mask=CUBE, spacing=[1, 1, 1])
        np.savez(directory / "statistics.npz", mean=[1.0], std=[2.0])
    assert study.row()["case"] == "a"


@pytest.mark.parametrize(
    ("reference_key", "prediction_key"),
    [("gts", "pred_mask"), ("gts", "arr_0"), ("label", "pred_mask")],
)
def test_reference_copy_in_a_prediction_archive_is_not_read(study, reference_key, prediction_key):
    np.savez(
        study.predictions / "a.npz",
        imgs=CUBE + 99,
        **{reference_key: CUBE, prediction_key: CUBE_SHIFTED_X},
    )
    np.savez(study.references / "a.npz", gts=CUBE, spacing=[1, 1, 1])
    assert study.row()["dice"] == 0.75


@pytest.mark.parametrize("keys", [("first", "second"), ("logits",)])
def test_ambiguous_prediction_archive_lists_its_keys(study, keys):
    np.savez(study.predictions / "a.npz", gts=CUBE, **dict.fromkeys(keys, CUBE_SHIFTED_X))
    np.savez(study.references / "a.npz", gts=CUBE, spacing=[1, 1, 1])
    assert f"[gts, {', '.join(keys)}]" in join_messages(study.run(), "bad_input")
