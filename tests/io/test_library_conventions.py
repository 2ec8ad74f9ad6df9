"""Files that image libraries convert for display, which would corrupt a label map."""

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import tifffile
from pytest import approx

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_affine,
    make_block,
    posix_only,
    save_nifti,
    score_pair,
)

LABELS = make_block(np.s_[10:20, 12:30], (40, 50), 2) + make_block(np.s_[25:30, 5:15], (40, 50), 3)


def score_against_png(study, labels):
    PIL.Image.fromarray(labels).save(study.references / "a.png")
    return study.run()


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_tiff_gives_stored_values(study, dtype, photometric):
    tifffile.imwrite(study.predictions / "a.tif", LABELS.astype(dtype), photometric=photometric)
    rows = score_against_png(study, LABELS.astype(dtype).astype(np.uint8)).rows
    assert {row["dice"] for row in rows} == {1}


def test_grey_gif_keeps_values(study):
    PIL.Image.fromarray(LABELS).save(study.predictions / "a.gif")
    rows = score_against_png(study, LABELS).rows
    assert [(row["structure"], row["dice"]) for row in rows] == [("2", 1), ("3", 1)]


@pytest.mark.parametrize("extension", ["tif", "png"])
def test_16_bit_colour_is_refused(study, extension):
    image = sitk.GetImageFromArray(np.dstack([LABELS] * 3).astype(np.uint16), isVector=True)
    sitk.WriteImage(image, study.predictions / f"a.{extension}")
    assert "16-bit channels" in join_messages(score_against_png(study, LABELS), "bad_input")


@pytest.mark.parametrize("imagej", [True, False])
def test_single_directory_stack_reads_all_slices(study, imagej):
    stack = np.stack([LABELS, *[0 * LABELS] * 4])
    options = {"imagej": imagej, "truncate": True, "metadata": {"axes": "ZYX"}}
    tifffile.imwrite(study.predictions / "a.tif", stack, **options)
    assert "is 50×40×5" in join_messages(score_against_png(study, LABELS), "bad_input")


@pytest.mark.parametrize("unit", [b"\xc2\xb5m", b"\xb5m", b"\xce\xbcm", b"\xc3\x85"])
def test_nrrd_units_outside_ascii(study, unit):
    header = {"space dimension": 3, "space directions": np.eye(3), "space units": ["um"] * 3}
    for directory, labels in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        nrrd.write(str(path := directory / "a.nrrd"), labels, dict(header))
        path.write_bytes(path.read_bytes().replace(b'"um"', b'"' + unit + b'"'))
    if unit.endswith(b"m"):
        assert study.row()["hd"] == approx(0.001)
    else:
        assert "Å" in join_messages(study.run(), "bad_input")


@pytest.mark.parametrize("centring", [{}, {"centerings": ["node", "cell", "???"]}])
def test_nrrd_axis_mins_match_itk(study, centring):
    path = study.predictions / "a.nrrd"
    nrrd.write(str(path), CUBE, {"spacings": [1, 3, 2], "axis mins": [4, 1, 2], **centring})
    sitk.WriteImage(sitk.ReadImage(path)[1:, 1:, 1:], study.references / "a.nii.gz")
    assert study.row()["dice"] == 1


@pytest.mark.parametrize("channels", ["argmax", "regions"])
@pytest.mark.parametrize("axes", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
def test_ras_probabilities_are_reoriented(study, channels, axes):
    labels = make_block(np.s_[2:22, 2:22, 2:14], (24, 24, 16)) + make_block(
        np.s_[4:7, 9:12, 5:8], (24, 24, 16)
    )
    image = nib.Nifti1Image(labels, make_affine((-1, 1, 1))[:, [*axes, 3]])
    for directory in study.directories:
        nib.save(image, directory / "a.nii.gz")
    ras = np.asarray(nib.as_closest_canonical(image).dataobj).T
    stack = [ras == n for n in range(3)] if channels == "argmax" else [ras > 0, ras == 2]
    keys = {
        "structures": {"organ": [1, 2], "tumour": 2},
        "prediction": {"kind": "probabilities", "channels": channels},
        "metrics": ["dice", "soft_dice"],
    }
    probabilities = np.ascontiguousarray(stack, np.float32)
    np.savez(study.predictions / "a.npz", probabilities=probabilities)
    assert [(row["dice"], row["soft_dice"]) for row in study.run(**keys).rows] == [(1, 1)] * 2
    np.savez(study.predictions / "a.npz", probabilities=probabilities[:, ::-1, ::-1].copy())
    assert "does not agree" in join_messages(study.run(**keys), "bad_input")


def test_mesh_nsd_at_zero_tolerance_ignores_rounding():
    reference = make_block(np.s_[4:12, 4:12, 4:12], (16, 16, 16))
    prediction = reference | make_block(np.s_[4:8, 4:8, 12], reference.shape)
    keys = {"surface": {"method": "mesh"}, "metrics": ["nsd_0mm", "nsd_0.001mm"]}
    for size in (1, 0.7, 0.3):
        scores = score_pair(prediction, reference, (size,) * 3, **keys)
        assert scores["nsd_0mm"] == approx(scores["nsd_0.001mm"])


@posix_only
@pytest.mark.parametrize("pattern", ["", "{case}", "{case}/liver.nii.gz"])
def test_broken_link_stays_in_cohort(study, pattern):
    for directory in study.directories:
        save_nifti(directory / "a" / "liver.nii.gz", CUBE)
    (study.references / "b").symlink_to("gone")
    try:
        results = segeval.run(*(directory / pattern for directory in study.directories))
        message = join_messages(results, "bad_input")
    except segeval.UsageError as error:
        message = str(error)
    assert f"{study.references / 'b'} is a broken link" in message
