"""Alignment of prediction and reference grids from their NIfTI headers."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial.transform import Rotation

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_Z,
    EMPTY,
    join_messages,
    make_affine,
    make_block,
    save_nifti,
)
from tests.support.strategies import make_blobs, seeds


def write_case(study, prediction, prediction_affine, reference=CUBE, reference_affine=None):
    save_nifti(study.predictions / "a.nii.gz", prediction, prediction_affine)
    save_nifti(study.references / "a.nii.gz", reference, reference_affine)
    return study


def edit_headers(study, **fields):
    """Writes the fields as they are; nibabel would repair them."""
    for directory, array in zip(study.directories, (CUBE_SHIFTED_Z, CUBE), strict=True):
        header = nib.Nifti1Image(array, np.eye(4)).header
        for name, value in {"vox_offset": 352, **fields}.items():
            header[name] = value
        (directory / "a.nii").write_bytes(header.binaryblock + bytes(4) + array.tobytes("F"))
    return study


def get_input_error(study, **protocol):
    results = study.run(**protocol)
    assert results.summary["cases"]["error"] == 1
    return join_messages(results, "bad_input")


def test_flipped_copy_is_aligned(study):
    assert write_case(study, CUBE[::-1], make_affine((-1, 1, 1), (11, 0, 0))).row()["dice"] == 1


@given(seeds, st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3), st.booleans())
def test_oblique_grid_aligns_any_orientation_and_crop(tmp_path, seed, axes, signs, swap):
    rng = np.random.default_rng(seed)
    labels = np.pad(make_blobs(rng, (5, 6, 7)), 3).astype(np.uint8)
    linear = Rotation.random(rng=rng).as_matrix() * rng.uniform(0.5, 3, 3)
    image = nib.Nifti1Image(labels, nib.affines.from_matvec(linear, rng.normal(0, 50, 3)))
    cropped = image.slicer[tuple(slice(rng.integers(4), -rng.integers(1, 4)) for _ in range(3))]
    nib.save(image, tmp_path / "a.nii")
    nib.save(cropped.as_reoriented(np.column_stack([axes, signs])), tmp_path / "b.nii")
    files = [tmp_path / "a.nii", tmp_path / "b.nii"]
    (row,) = segeval.run(*(files[::-1] if swap else files)).rows
    assert (row["tp"], row["fp"], row["fn"], row["hd"]) == (labels.sum(), 0, 0, 0)


def test_shear_tolerance(study):
    affine = np.eye(4)
    affine[0, 1] = 0.001
    assert write_case(study, CUBE, affine, CUBE, affine).row()["dice"] == 1
    affine[0, 1] = 0.1
    assert "shear" in get_input_error(write_case(study, CUBE, affine, CUBE, affine))
    assert study.row(geometry={"spacing": "pixdim"})["dice"] == 1


@pytest.mark.parametrize(("shift", "is_reported"), [(0.0001, False), (0.25, True)])
def test_small_offset_is_same_grid(study, shift, is_reported):
    results = write_case(study, CUBE, make_affine(origin=(shift, 0, 0))).run()
    assert results.rows[0]["dice"] == 1
    assert bool(join_messages(results, "grid_offset")) == is_reported


@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (make_affine((2, 2, 2), (10.9, 10, 10)), "origins differ"),
        (make_affine((2, 2, 2), (12, 10, 10)), "origins differ"),
        (make_affine((2, 2, 3), (10, 10, 10)), "spacings differ"),
        (make_affine((-2, -2, 2), (-10, -10, 10)), "RAS and LPS"),
    ],
)
def test_grid_conflict_reports_grids_and_cause(study, affine, cause):
    message = get_input_error(
        write_case(study, CUBE, affine, CUBE, make_affine((2, 2, 2), (10, 10, 10)))
    )
    assert cause in message
    assert "Prediction: 12×12×12" in message and "origin (10, 10, 10)" in message


def test_headerless_prediction(study):
    write_case(study, CUBE_SHIFTED_Z, np.eye(4), CUBE, make_affine((1, 1, 5)))
    assert "identity affine" in get_input_error(study)
    assert study.row(geometry={"mismatch": "use_reference_header"})["hd95"] == 5


def test_headerless_crop_is_not_aligned(study):
    write_case(study, CUBE[:6, :6, :6], np.eye(4), CUBE, make_affine(origin=(-3, -3, -3)))
    assert "identity affine" in get_input_error(study)


def test_cropped_prediction(study):
    assert write_case(study, CUBE[:, :, 2:6], make_affine(origin=(0, 0, 2))).row()["dice"] == 1


def test_foreground_outside_cropped_reference_counts(study):
    prediction = CUBE | make_block(np.s_[0, 0, 11])
    results = write_case(
        study, prediction, np.eye(4), CUBE[:, :, 2:6], make_affine(origin=(0, 0, 2))
    ).run()
    assert (results.rows[0]["tp"], results.rows[0]["fp"]) == (64, 1)
    assert "1 foreground voxel outside" in join_messages(results, "cropped_grid")
    write_case(study, EMPTY, np.eye(4), CUBE[:, :, 2:6], make_affine(origin=(0, 0, 2)))
    assert study.row()["hd"] == approx(np.linalg.norm([12, 12, 4]))


@pytest.mark.parametrize(("code", "mm"), [(0, 1), (1, 1000), (2, 1), (3, 0.001), (10, 1)])
def test_units_convert_to_millimetres(study, code, mm):
    assert edit_headers(study, xyzt_units=code).row()["hd"] == approx(mm)


def test_pixdim_conflicts_with_affine(study):
    edit_headers(study, pixdim=[1, 1, 1, 5, 1, 1, 1, 1])
    message = get_input_error(study)
    assert "(1, 1, 5)" in message and "(1, 1, 1)" in message and "geometry.spacing" in message
    for spacing, distance in [("affine", 1), ("pixdim", 5), ("voxel", 1), ([1, 1, 3], 3)]:
        assert study.row(geometry={"spacing": spacing})["hd"] == distance
    assert study.run(geometry={"spacing": "voxel"}).summary["units"]["hd"] == "voxel"


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_unusable_pixdim(study, value):
    assert "geometry.spacing" in get_input_error(
        edit_headers(study, pixdim=[1, 1, value, 1, 1, 1, 1, 1])
    )


def test_sform_takes_precedence_with_finding(study):
    results = edit_headers(study, qform_code=1, qoffset_x=40).run()
    assert results.rows[0]["dice"] == 0.75
    assert "sform" in join_messages(results, "qform_sform_conflict")
