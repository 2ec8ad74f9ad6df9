"""A spacing, unit or axis that a file states is used or reported."""

import json
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import tifffile

import segeval
from segeval.dataset.case import compute_content_hash
from segeval.io.files import open_file
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    join_messages,
    make_affine,
    make_block,
    run_cli,
    save_nifti,
)
from tests.support.try_lines import parse_tries, run_with_fixes
from tests.support.writers import PREDICTION, REFERENCE


def write_tiffs(study, prediction, reference, sidecar=None, **options):
    for directory, array in zip(study.directories, (prediction, reference), strict=True):
        tifffile.imwrite(directory / "a.tif", array, **options)
        if sidecar is not None:
            (directory / "a.json").write_text(json.dumps(sidecar))


@pytest.mark.parametrize("seed", range(4))
def test_tiff_sidecar_spacing_is_in_array_order(study, seed):
    spacing = np.random.default_rng(seed).uniform(0.2, 5, 3).tolist()
    write_tiffs(study, PREDICTION, REFERENCE, {"spacing": spacing})
    results = study.run()
    expected = oracle.compute_metrics(PREDICTION == 1, REFERENCE == 1, spacing)
    assert results.rows[0]["assd"] == pytest.approx(expected["assd"])
    assert results.summary["units"]["assd"] == "mm"


def test_tiff_sidecar_unit_is_used(study):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, {"spacing": [3000, 1, 1], "unit": "micrometer"})
    assert study.row()["hd"] == pytest.approx(3)


def test_tiff_sidecar_is_hashed(study):
    path, hashes = study.references / "a.tif", set()
    for page_spacing in (2, 7):
        write_tiffs(study, CUBE_SHIFTED_X, CUBE, {"spacing": [page_spacing, 1, 1]})
        hashes.add(compute_content_hash(path, open_file(path)))
        assert study.row()["hd"] == page_spacing
    assert len(hashes) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"spacing": [1, 2]}',
        '{"spacing": [0, 1, 1]}',
        '{"spacing": [NaN, 1, 1]}',
        '{"spacing": [1,',
    ],
)
def test_invalid_tiff_sidecar_is_an_error(study, text):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE)
    (study.references / "a.json").write_text(text)
    assert "sidecar a.json" in join_messages(study.run(), "bad_input")


@pytest.mark.parametrize("sidecar", [{"shapes": []}, [1, 2, 3]])
def test_json_without_spacing_is_no_sidecar(study, sidecar):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, sidecar)
    assert study.run().summary["units"]["hd"] == "pixel"


def test_sidecar_that_contradicts_embedded_spacing_needs_a_choice(study):
    metadata = {"axes": "ZYX", "spacing": 2, "unit": "mm"}
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, {"spacing": [5, 1, 1]}, imagej=True, metadata=metadata)
    assert "conflicting spacings" in join_messages(study.run(), "bad_input")
    assert study.row(geometry={"spacing": "affine"})["hd"] == 2
    assert study.row(geometry={"spacing": "pixdim"})["hd"] == 5


def test_disregarded_prediction_spacing_is_reported(study):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, {"spacing": [5, 1, 1]})
    assert not join_messages(study.run(), "header_replaced")
    (study.predictions / "a.json").write_text('{"spacing": [3, 1, 1]}')
    results = study.run()
    assert results.rows[0]["hd"] == 5 and "(1, 1, 3)" in join_messages(results, "header_replaced")


@pytest.mark.parametrize("tiff_variant", ["imagej", "ome", "shaped"])
def test_tiff_channels_are_not_slices(study, tiff_variant):
    reference = np.zeros((2, 40, 32), np.uint8)
    reference[0, 2:6, 2:6] = reference[1, 27:31, 2:6] = 1
    options = {"metadata": {"axes": "CYX"}} | (
        {} if tiff_variant == "shaped" else {tiff_variant: True}
    )
    write_tiffs(study, reference[::-1], reference, **options)
    assert "2 channels" in join_messages(study.run(), "bad_input")
    rows = study.run(prediction={"channels": "regions"}).rows
    assert [(row["dice"], row["hd"]) for row in rows] == [(0, 25), (0, 25)]


def test_one_hot_tiff_channels_are_labels(study):
    prediction, reference = (
        np.stack([1 - mask[..., 3], mask[..., 3]]) for mask in (CUBE_SHIFTED_X, CUBE)
    )
    write_tiffs(study, prediction, reference, imagej=True, metadata={"axes": "CYX"})
    row = study.row()
    assert (row["dice"], row["tp"]) == (0.75, 12)


def test_tiff_channels_are_not_time_frames(study):
    write_tiffs(
        study, 2 * CUBE_SHIFTED_X, 2 * CUBE, imagej=True
    )  # tifffile labels the first axis C
    assert "axes ZYX" in join_messages(study.run(), "bad_input")


def test_tiff_with_time_and_channels_is_an_error(study):
    array = np.zeros((3, 2, 8, 8), np.uint8)
    write_tiffs(study, array, array, imagej=True, metadata={"axes": "TCYX"})
    assert "TCYX" in join_messages(study.run(), "bad_input")


UNUSED_TIFF_METADATA = {
    "z=missing": {
        "ome": True,
        "metadata": {"axes": "ZYX", "PhysicalSizeX": 2, "PhysicalSizeY": 2},
    },
    "3 furlong": {"imagej": True, "metadata": {"axes": "ZYX", "spacing": 3, "unit": "furlong"}},
    "spacing=[3, 1, 1]": {"metadata": {"spacing": [3, 1, 1]}},
    "0.5×0.25 mm": {"resolution": (20, 40), "resolutionunit": "CENTIMETER"},
    "orientation tag 3": {"extratags": [(274, "H", 1, 3, True)]},
}


@pytest.mark.parametrize("expected_text", UNUSED_TIFF_METADATA)
def test_unused_tiff_metadata_is_reported(study, expected_text):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, **UNUSED_TIFF_METADATA[expected_text])
    results = study.run()
    assert expected_text in join_messages(results, "odd_metadata")
    assert (results.rows[0]["hd"], results.summary["units"]["hd"]) == (1, "pixel")


@pytest.mark.parametrize(
    "options",
    [{}, {"resolution": (300, 300)}, {"imagej": True, "metadata": {"axes": "ZYX"}}],
)
def test_uncalibrated_tiff_has_no_finding(study, options):
    write_tiffs(study, CUBE_SHIFTED_X, CUBE, **options)
    assert not join_messages(study.run(), "odd_metadata")


def test_pixel_size_of_slice_files_is_reported(study):
    for directory in study.directories:
        (directory / "a").mkdir()
        for index, pixels in enumerate(CUBE):
            options = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "mm"}}
            tifffile.imwrite(directory / "a" / f"{index}.tif", pixels, **options)
    assert "(0.5, 0.5) mm" in join_messages(study.run(), "odd_metadata")


def test_exif_orientation_is_reported(study):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(CUBE[3]).save(study.predictions / "a.png", exif=exif)
    PIL.Image.fromarray(CUBE[3]).save(study.references / "a.png")
    assert "prediction has the orientation tag 6" in join_messages(study.run(), "odd_metadata")


def write_metaimage_in_micrometres(stem, mask):
    path, image = Path(f"{stem}.mha"), sitk.GetImageFromArray(mask.T)
    image.SetSpacing((1000, 1000, 3000))
    sitk.WriteImage(image, path)
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = um\nDimSize"))


def write_nrrd_with_axis_units(stem, mask):
    nrrd.write(f"{stem}.nrrd", mask, {"spacings": [1000, 1000, 3], "units": ["um", "um", "mm"]})


def make_analyze_in_centimetres(mask):
    image = nib.AnalyzeImage(mask, make_affine((0.1, 0.1, 0.3)))
    image.header["vox_units"] = b"cm"
    return image


def write_analyze_in_centimetres(stem, mask):
    nib.save(make_analyze_in_centimetres(mask), f"{stem}.hdr")


@pytest.mark.parametrize(
    "write",
    [write_metaimage_in_micrometres, write_nrrd_with_axis_units, write_analyze_in_centimetres],
)
def test_header_unit_is_used(study, write):
    write(study.predictions / "a", CUBE_SHIFTED_Z)
    write(study.references / "a", CUBE)
    assert study.row()["hd"] == pytest.approx(3)


def test_unit_of_analyze_image_in_memory_is_used():
    scores = segeval.evaluate(
        make_analyze_in_centimetres(CUBE_SHIFTED_Z), make_analyze_in_centimetres(CUBE)
    )
    assert scores["1"]["hd"] == pytest.approx(3)


def test_metaimage_orientation_without_matrix_is_reported(study):
    header = (
        b"NDims = 3\nDimSize = 12 12 12\nAnatomicalOrientation = LPI\nElementType = MET_UCHAR\n"
        b"ElementDataFile = LOCAL\n"
    )
    for directory in study.directories:
        (directory / "a.mha").write_bytes(header + CUBE.tobytes())
    assert "AnatomicalOrientation=LPI" in join_messages(study.run(), "odd_metadata")


def test_nrrd_space_with_time_keeps_its_directions(study):
    header = {
        "space": "right-anterior-superior-time",
        "space directions": np.eye(4),
        "space origin": [5, 6, 7, 0],
    }
    nrrd.write(str(study.predictions / "a.nrrd"), CUBE_SHIFTED_X[..., None], header)
    save_nifti(study.references / "a.nii.gz", CUBE, make_affine(origin=(5, 6, 7)))
    assert study.row()["dice"] == 0.75


@pytest.mark.parametrize("stale_spacing", [(2, 2, 2), (0.8, 0.8, 1), (3, 0.8, 0.8)])
def test_stale_spacing_suggests_the_reference_header_first(study, stale_spacing):
    save_nifti(
        study.predictions / "a.nii.gz", CUBE_SHIFTED_Z, make_affine(stale_spacing, (4, 4, 4))
    )
    save_nifti(study.references / "a.nii.gz", CUBE, make_affine((0.8, 0.8, 3), (4, 4, 4)))
    assert "geometry.mismatch=use_reference_header" in parse_tries(study.run_cli())[0]
    (row,) = run_with_fixes(steps=1).rows
    assert (row["dice"], row["hd"]) == (0.75, 3)


def test_other_shape_and_spacing_suggests_resampling_first(study):
    coarse = make_block(np.s_[1:3, 1:3, 1:3], (6, 6, 6))
    save_nifti(study.predictions / "a.nii.gz", coarse, make_affine((2, 2, 2), (4.5, 4.5, 4.5)))
    save_nifti(study.references / "a.nii.gz", CUBE, make_affine(origin=(4, 4, 4)))
    assert "geometry.mismatch=resample" in parse_tries(run_cli("run", "preds", "refs"))[0]
