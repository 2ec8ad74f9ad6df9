"""Reading of DICOM SEG and RTSTRUCT files."""

import nrrd
import numpy as np
import pydicom
import pytest
from pytest import approx

import segeval
from tests.support.helpers import (
    join_messages,
    make_affine,
    make_block,
    require_dataset,
    save_nifti,
)
from tests.support.writers import (
    AFFINE,
    FRAME_UID,
    PREDICTION,
    REFERENCE,
    make_ct_series,
    write_dicom_seg,
    write_rtstruct,
    write_structure_set,
)


def test_seg_equals_equivalent_nrrd():
    directory = require_dataset("formats/dcmqi")
    (row,) = segeval.run(directory / "liver.dcm", directory / "liver_seg.nrrd").rows
    assert (row["dice"], row["hd"]) == (1, 0)
    for number in (1, 2, 3):
        nrrd_path = directory / f"partial_overlaps-{number}.nrrd"
        labels = np.unique(nrrd.read(str(nrrd_path))[0])[1:].tolist()
        results = segeval.run(nrrd_path, directory / "partial_overlaps.dcm", {"structures": labels})
        assert [row["dice"] for row in results.rows] == [1] * len(labels)


def test_extents_may_differ_but_frames_must_match(study):
    low, high = (
        REFERENCE * np.isin(np.arange(7), kept_labels).astype(np.uint8)
        for kept_labels in ([1, 2], [2, 3, 4])
    )
    write_dicom_seg(study.predictions / "a", low)
    write_dicom_seg(study.references / "a", high)
    row = study.row(structures=["liver"])
    assert (row["tp"], row["fp"], row["fn"]) == (38, 42, 84)
    for write in (write_dicom_seg, write_rtstruct):
        write(study.predictions / "a", low, frame=FRAME_UID + ".9")
        assert "frame of reference" in join_messages(study.run(), "bad_input")


@pytest.mark.parametrize("radius", [3, 10])
def test_circle_area_is_unbiased(study, radius):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    centres = 15 + np.random.default_rng(0).random((60, 2))
    circles = [
        np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles), np.full(200, z)])
        for z, (x, y) in enumerate(centres)
    ]
    write_structure_set(study.predictions / "a.dcm", {"tube": circles})
    save_nifti(study.references / "a.nii.gz", np.zeros((30, 30, 60), np.uint8), AFFINE)
    assert study.row()["fp"] / 60 == approx(np.pi * radius**2, rel=0.015)


def test_cropped_prediction_keeps_reference_contours(study):
    write_rtstruct(study.references / "a", REFERENCE)
    save_nifti(study.predictions / "a.nii.gz", REFERENCE[:5, :, :3], AFFINE)
    row = study.row(structures={"liver": 1})
    assert (row["tp"] + row["fn"], row["fp"]) == ((REFERENCE == 1).sum(), 0)


def test_structure_sets_use_series_from_images(study):
    write_rtstruct(study.predictions / "a", PREDICTION)
    write_rtstruct(study.references / "a", REFERENCE)
    assert "--images" in join_messages(study.run(), "no_scan")
    (series := study.root / "images" / "a").mkdir(parents=True)
    for index, image in enumerate(make_ct_series()):
        image.save_as(series / f"{index * 3 % 7}.dcm", enforce_file_format=True)
    rows = segeval.run(*study.directories, images=series.parent).rows
    assert [row["tp"] for row in rows] == [
        ((n == PREDICTION) & (n == REFERENCE)).sum() for n in (2, 1)
    ]


@pytest.mark.parametrize("slices", [np.diag([1, 1, 2, 1]), make_affine(origin=(0, 0, 0.5))])
def test_contours_between_slices_are_refused(study, slices):
    write_rtstruct(study.predictions / "a", PREDICTION)
    save_nifti(study.references / "a.nii.gz", REFERENCE, AFFINE @ slices)
    assert "one to a slice" in join_messages(study.run(structures={"liver": 1}), "bad_input")


def test_outputs_contain_no_patient_tags(study):
    for name, frame in (("a", FRAME_UID), ("b", FRAME_UID + ".9"), ("c", FRAME_UID)):
        write_dicom_seg(study.references / name, REFERENCE)
        write_rtstruct(study.predictions / name, PREDICTION, frame)
    cut = study.predictions / "c.dcm"
    cut.write_bytes(cut.read_bytes()[:-900])
    result = study.run_cli()
    assert segeval.load_results(study.out).summary["cases"]["error"] == 2
    files = [
        path
        for directory in ("out", "cache")
        for path in (study.root / directory).rglob("*")
        if path.is_file()
    ]
    for content in [(result.out + result.err).encode(), *(path.read_bytes() for path in files)]:
        assert b"Secret" not in content and FRAME_UID.encode() not in content


@pytest.mark.parametrize("slices", [[4], [1, 5]])
def test_seg_without_slice_spacing_has_true_volume(study, slices):
    labels = make_block(np.s_[2:9, 1:7, slices], REFERENCE.shape)
    for directory in study.directories:
        write_dicom_seg(directory / "a", labels)
        seg = pydicom.dcmread(directory / "a.dcm")
        del seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices
        seg.save_as(directory / "a.dcm")
    row = study.row(structures=["liver"])
    assert row["ref_volume_ml"] == approx(42 * len(slices) * 0.5 * 1.25 * 2 / 1000)


def test_contour_through_pixel_centres_includes_pixels(study):
    """An octagon, as rt-utils traces a square that lacks its corners."""
    corners = [(3, 1), (7, 1), (8, 2), (8, 5), (7, 6), (3, 6), (2, 5), (2, 2)]
    write_structure_set(study.predictions / "a.dcm", {"liver": [np.insert(corners, 2, 3, axis=1)]})
    mask = make_block(np.s_[2:9, 1:7, 3], REFERENCE.shape)
    mask[2:9:6, 1:7:5] = 0
    save_nifti(study.references / "a.nii.gz", mask, AFFINE)
    assert study.row(structures={"liver": 1})["dice"] == 1
