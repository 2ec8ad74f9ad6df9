"""Directional error metrics, and volumes on two different grids."""

import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import segeval
from tests.support.exports import MANUAL, VOXEL_ML, make_box, write_patient
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    Study,
    join_messages,
    make_affine,
    make_block,
    save_nifti,
    score_pair,
)
from tests.support.writers import FRAME_UID, PREDICTION, REFERENCE, WRITERS

SHIFT_METRICS = ["shift_left", "shift_posterior", "shift_superior"]
FACE_METRICS = [
    f"face_{direction}"
    for direction in ("left", "posterior", "superior", "right", "anterior", "inferior")
]
POSITION_METRICS = [*SHIFT_METRICS, *FACE_METRICS, "centroid_distance"]


def compute_expected_positions(prediction, reference, affine):
    prediction_points, reference_points = (
        nib.affines.apply_affine(affine, np.argwhere(mask)) * (-1, -1, 1)
        for mask in (prediction, reference)
    )
    shift, high, low = (
        end(prediction_points, axis=0) - end(reference_points, axis=0)
        for end in (np.mean, np.max, np.min)
    )
    return approx([*shift, *high, *low, np.linalg.norm(shift)], abs=1e-4)


@settings(max_examples=48)
@given(
    st.integers(0, 1 << 30),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
    st.booleans(),
)
def test_shifts_are_in_patient_directions(tmp_path_factory, seed, order, signs, is_oblique):
    rng, study = np.random.default_rng(seed), Study(tmp_path_factory.mktemp("study"))
    masks = (rng.random((2, 7, 8, 9)) < 0.03).astype(np.uint8)
    masks[:, 3, 3, 3] = 1
    rotation = Rotation.random(random_state=seed).as_matrix() if is_oblique else np.eye(3)
    affine = nib.affines.from_matvec(rotation[:, order] * signs * (0.7, 1, 2.5), rng.normal(size=3))
    for directory, mask in zip(study.directories, masks, strict=True):
        save_nifti(directory / "a.nii.gz", mask, affine)
    row = study.row(metrics=POSITION_METRICS)
    assert [row[name] for name in POSITION_METRICS] == compute_expected_positions(*masks, affine)


@pytest.mark.parametrize("name", WRITERS)
def test_shifts_in_every_format(study, name):
    WRITERS[name](study.references / "a", REFERENCE)
    WRITERS["nifti"](study.predictions / "a", PREDICTION)
    row = study.row(metrics=POSITION_METRICS, structures={"liver": 1})
    # The prediction is rolled by (-1, 1, 1) voxels along left, posterior and superior.
    assert [row[name] for name in (*SHIFT_METRICS, *FACE_METRICS)] == approx([-0.5, 1.25, 2] * 3)


def test_unknown_orientation_gives_only_distance(study):
    for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        np.save(directory / "a.npy", mask)
    results = study.run(metrics=POSITION_METRICS, geometry={"spacing": [2, 1, 1]})
    assert [results.rows[0][name] for name in POSITION_METRICS] == [None] * 9 + [2]
    assert "no patient orientation" in join_messages(results, "no_orientation")


@given(st.integers(0, 1 << 30))
def test_signed_distance_equals_brute_force(seed):
    masks, spacing = np.random.default_rng(seed).random((2, 6, 6, 6)) < 0.75, (1, 2, 0.5)
    prediction_border, reference_border = (mask & ~ndimage.binary_erosion(mask) for mask in masks)
    distances = cdist(
        np.argwhere(prediction_border) * spacing, np.argwhere(reference_border) * spacing
    )
    signed = [
        *(distances.min(axis=1) * np.where(masks[1][prediction_border], -1, 1)),
        *(distances.min(axis=0) * np.where(masks[0][reference_border], 1, -1)),
    ]
    row = score_pair(*masks.astype(np.uint8), spacing, metrics=["signed_assd"])
    assert row["signed_assd"] == approx(np.mean(signed))


def test_signed_distance_of_nested_masks_equals_unsigned():
    for masks, sign in zip(
        itertools.permutations([make_block(np.s_[1:8, 1:8, 1:7]), CUBE]), (1, -1), strict=True
    ):
        row = score_pair(*masks, metrics=["signed_assd", "assd"])
        assert row["signed_assd"] == approx(sign * row["assd"])


def test_volumes_need_no_shared_grid(study):
    reoriented_affine = nib.affines.from_matvec(
        Rotation.from_euler("z", 3, degrees=True).as_matrix() * (1, 1, 1.5)
    )
    for case, depth in (("a", 4), ("b", 5), ("c", 6)):
        save_nifti(
            study.predictions / f"{case}.nii.gz",
            make_block(np.s_[:4, :4, :depth], (9, 9, 9)),
            reoriented_affine,
        )
        save_nifti(study.references / f"{case}.nii.gz", CUBE, make_affine())
    results = study.run(metrics=["rve", "volume_difference_ml", "volume_bias_ml"])
    assert [row["volume_difference_ml"] for row in results.rows] == approx([0.032, 0.056, 0.080])
    assert (results.rows[0]["rve"], results.rows[0]["tp"]) == (approx(0.5), None)
    assert results.complete and not study.run(metrics=["rve", "dice"]).complete


@pytest.mark.parametrize("frame", [FRAME_UID, FRAME_UID + ".8"])
def test_volumes_of_exports_with_separate_scans(frame):
    write_patient(
        "preds/p1", {"cord": make_box([1, 2.5, 4])}, planes=np.arange(-2, 12, 1.5), frame=frame
    )
    write_patient("refs/p1", {"cord": MANUAL})
    (row,) = segeval.run("preds", "refs", {"metrics": ["volume_difference_ml"]}).rows
    assert row["volume_difference_ml"] == approx((48 * 1.5 - 64) * VOXEL_ML)


@pytest.mark.parametrize("sign", [-1, 1])
def test_miss_does_not_cancel_shift(study, sign):
    for number in range(10):
        study.add(np.roll(CUBE, 2 * sign, axis=2) * (number > 0), CUBE, f"c{number}")
    gates = [{"metric": "shift_superior", "structure": "*", "min": -1, "max": 1}]
    results = study.run(metrics=["shift_superior"], gates=gates)
    assert results.summary["macro"]["shift_superior"] == approx(2 * sign)
    assert not results.summary["gates"]["passed"]
    assert "omit 1 row of structure 1" in join_messages(results, "signed_penalty")
