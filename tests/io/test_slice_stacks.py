"""Volumes stored as 2-D image stacks, time series, and uncommon format variants."""

from pathlib import Path

import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile

import segeval
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    EMPTY,
    join_messages,
    make_affine,
)
from tests.support.try_lines import approx_dice, run_with_fixes, save_array
from tests.support.writers import PREDICTION, REFERENCE, WRITERS


def write_slices(directory, volume, name="slice_{}.png", first=0, step=1):
    for z in range(volume.shape[2]):
        save_array(Path(directory, name.format(first + z * step)), 255 * volume[..., z].T)


def get_dice_and_hd95(results):
    (row,) = results.rows
    return row["dice"], row["hd95"]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("inner", ["", "masks"])
def test_slice_directory_is_volume(first, inner, monkeypatch):
    # Charts are slow to render and do not depend on the file encoding, so render them once.
    if (first, inner) != (0, ""):
        monkeypatch.setattr("segeval.report.figures.Chart.render_bytes", lambda *_: b"")
    write_slices("preds/a", CUBE_SHIFTED_Z, "{}.png", first)
    write_slices(f"refs/a/{inner}", CUBE, "a_{:03}.png")
    results = run_with_fixes("preds", "refs", "--report")
    assert get_dice_and_hd95(results) == (0.75, 1) and results.statistics.length_unit == "pixel"
    assert "No thumbnail" not in Path("segeval-results/report.html").read_text("utf-8")
    assert segeval.evaluate("preds/a", f"refs/a/{inner}")["255"]["dice"] == 0.75


def test_slices_against_volume_with_header():
    write_slices("preds/a", CUBE_SHIFTED_Z)
    save_array("refs/a.nii.gz", CUBE, affine=make_affine((1, 1, 3)))
    assert get_dice_and_hd95(run_with_fixes()) == (0.75, 3)


def test_zero_based_against_one_based_stack():
    write_slices("preds", CUBE_SHIFTED_Z, first=1)
    write_slices("refs", CUBE)
    assert get_dice_and_hd95(run_with_fixes(steps=1)) == (0.75, 1)
    assert approx_dice(run_with_fixes(steps=1, choice=1)) == [0, 1, 1, 1, 0]


def test_missing_slice_is_blank():
    write_slices("preds/a", CUBE)
    write_slices("refs/a", CUBE)
    Path("preds/a/slice_3.png").unlink()
    results = run_with_fixes()
    assert approx_dice(results) == [96 / 112] and join_messages(results, "blank_slices")


def test_stack_without_empty_slices():
    write_slices("preds/a", CUBE_SHIFTED_Z[..., 3:7], first=3)
    write_slices("refs/a", CUBE[..., 2:6], first=2)
    assert get_dice_and_hd95(run_with_fixes()) == (0.75, 1)


@pytest.mark.parametrize("kind", ["png", "gif"])
def test_colour_slices(kind):
    colours = np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        for z, labels in enumerate((mask + 2 * np.roll(mask, 5, axis=2)).T):
            save_array(f"{side}/a/{z}.{kind}", colours[labels])
    assert approx_dice(run_with_fixes()) == [0.75, 0.75]


def test_few_numbered_images_may_be_structures():
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        write_slices(f"{side}/a", mask[..., 2:4], "class{}.png")
    assert approx_dice(run_with_fixes(steps=1)) == [0.75]
    assert approx_dice(run_with_fixes(steps=1, choice=1)) == [0.75, 0.75]


def test_directories_of_unrelated_images():
    for side, mask in (("preds", CUBE_SHIFTED_X), ("refs", CUBE)):
        for number in range(5):
            save_array(f"{side}/clinic/{number}.png", mask[: 8 + number, :, 3])
    assert approx_dice(run_with_fixes(steps=1)) == [0.75] * 5


TIFF_VARIANTS = {
    "imagej": {
        "imagej": True,
        "resolution": (1 / 500, 1 / 1250),
        "metadata": {"spacing": 2000, "unit": "um", "axes": "ZYX"},
    },
    "one directory": {
        "imagej": True,
        "truncate": True,
        "resolution": (2, 0.8),
        "metadata": {"spacing": 2, "unit": "mm", "axes": "ZYX"},
    },
    "ome": {
        "ome": True,
        "metadata": {
            "axes": "ZYX",
            "PhysicalSizeX": 500,
            "PhysicalSizeY": 1250,
            "PhysicalSizeZ": 2000,
        },
    },
    "lzw": {"compression": "lzw", "resolution": (300, 300)},
    "plain": {"metadata": None},
}


@pytest.mark.parametrize("name", TIFF_VARIANTS)
def test_tiff_stack_spacing(study, name):
    for directory, labels in zip(study.directories, (PREDICTION, REFERENCE), strict=True):
        tifffile.imwrite(directory / "a.tif", labels.T, **TIFF_VARIANTS[name])
    results, is_calibrated = study.run(), name not in ("lzw", "plain")
    expected = oracle.compute_metrics(
        PREDICTION == 1, REFERENCE == 1, (0.5, 1.25, 2) if is_calibrated else (1, 1, 1)
    )
    assert results.rows[0]["assd"] == pytest.approx(expected["assd"])
    assert results.statistics.length_unit == ("mm" if is_calibrated else "pixel")


@pytest.mark.parametrize("variant", ["appended", "three slices", "int64", "float64"])
def test_tifffile_variants(study, variant):
    depth = 3 if variant == "three slices" else 12
    for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        pages = mask[..., 1 : 1 + depth].T
        for part in (
            pages if variant == "appended" else [pages.astype(variant if "64" in variant else "u1")]
        ):
            tifffile.imwrite(
                directory / "a.tif",
                part,
                append=True,
                photometric="rgb" if depth == 3 else None,
                planarconfig="separate" if depth == 3 else None,
            )
    results = study.run()
    assert (approx_dice(results), results.rows[0]["tp"]) == ([0.75], 24 if depth == 3 else 48)


def test_reference_without_spacing_of_first_case(study):
    for name, options in (("a", TIFF_VARIANTS["imagej"]), ("b", {})):
        for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
            tifffile.imwrite(directory / f"{name}.tif", mask.T, **options)
    assert [row["hd95"] for row in run_with_fixes(steps=1).rows] == [1, 1]


def make_series(*frames):
    return np.stack(frames, axis=-1)


def write_series(path, array):
    Path(path).parent.mkdir(exist_ok=True)
    if path.endswith(".tif"):
        tifffile.imwrite(path, array.T, imagej=True, metadata={"axes": "TZYX"})
    else:
        frames = [sitk.GetImageFromArray(frame) for frame in array.T]
        sitk.WriteImage(sitk.JoinSeries(frames), path, useCompression=True)


@pytest.mark.parametrize("kind", ["nii.gz", "mha", "nrrd", "tif"])
@pytest.mark.parametrize("label", [1, 2])
def test_time_series_has_rows_per_frame(kind, label, monkeypatch):
    # Charts are slow to render and do not depend on the file encoding, so render them once.
    if (kind, label) != ("nii.gz", 1):
        monkeypatch.setattr("segeval.report.figures.Chart.render_bytes", lambda *_: b"")
    for case, extra_frames in (("a", []), ("b", [CUBE])):
        write_series(
            f"preds/{case}.{kind}", label * make_series(CUBE_SHIFTED_X, CUBE, EMPTY, *extra_frames)
        )
        write_series(
            f"refs/{case}.{kind}", label * make_series(CUBE, CUBE, CUBE_SHIFTED_Z, *extra_frames)
        )
    results = run_with_fixes("preds", "refs", "--report")
    assert approx_dice(results) == [0.75, 1, 0, 0.75, 1, 0, 1]
    assert [(row["patient"], row["frame"]) for row in results.rows[2:4]] == [("a", "2"), ("b", "0")]
    assert "No thumbnail" not in Path("segeval-results/report.html").read_text("utf-8")
    assert (
        approx_dice(run_with_fixes("preds", "refs", "--set", "cases.frames=[0, 2]"))
        == [0.75, 0] * 2
    )


def test_frames_are_resampled_by_patient():
    for number, mask in enumerate((CUBE, CUBE_SHIFTED_X, EMPTY, CUBE_SHIFTED_X)):
        write_series(f"preds/{number}.nii.gz", 2 * make_series(*[mask] * 6))
        write_series(f"refs/{number}.nii.gz", 2 * make_series(*[CUBE] * 6))
        save_array(f"p/{number}.nii.gz", 2 * mask)
        save_array(f"r/{number}.nii.gz", 2 * CUBE)
    series_results, single = (
        segeval.run(*directories).statistics.structures["2"].metrics["dice"]
        for directories in (("preds", "refs"), "pr")
    )
    assert series_results.n == 24 and series_results.ci95 == pytest.approx(single.ci95)


def test_blank_frames_can_be_skipped():
    write_series("preds/a.nii.gz", 2 * make_series(CUBE_SHIFTED_X, CUBE, CUBE, CUBE))
    write_series("refs/a.nii.gz", 2 * make_series(CUBE, EMPTY, EMPTY, CUBE))
    assert approx_dice(segeval.run("preds", "refs")) == [0.75, 0, 0, 1]
    assert [(row["frame"], row["dice"]) for row in run_with_fixes(steps=1).rows] == [
        ("0", 0.75),
        ("3", 1),
    ]


def test_series_length_mismatch_is_error():
    write_series("preds/a.nii.gz", 2 * make_series(CUBE, CUBE, CUBE))
    write_series("refs/a.nii.gz", 2 * make_series(CUBE, CUBE))
    assert "3 frames and the reference 2" in join_messages(
        segeval.run("preds", "refs"), "bad_input"
    )


def test_changed_series_is_reread():
    write_series("refs/a.nii.gz", 2 * make_series(CUBE, CUBE))
    for mask, expected in ((CUBE, 1), (CUBE_SHIFTED_X, 0.75)):
        write_series("preds/a.nii.gz", 2 * make_series(CUBE, mask))
        assert approx_dice(run_with_fixes()) == [1, expected]


@pytest.mark.parametrize("kind", ["mha", "nrrd"])
@pytest.mark.parametrize("variant", ["one frame", "one-hot"])
def test_fourth_axis_from_itk(study, kind, variant):
    image = sitk.GetImageFromArray(CUBE_SHIFTED_X.T)
    image = (
        sitk.JoinSeries([image])
        if variant == "one frame"
        else sitk.Compose([image == 0, image == 1])
    )
    sitk.WriteImage(image, study.predictions / f"a.{kind}")
    sitk.WriteImage(sitk.GetImageFromArray(CUBE.T), study.references / "a.nii.gz")
    assert study.row()["dice"] == 0.75


@pytest.mark.parametrize(
    ("kind", "old", "new", "padding"),
    [
        ("nhdr", "file: a", "file: ./a", 0),
        ("nhdr", "data file", "byte skip: -1\ndata file", 7),
        ("nhdr", "data file", "byte skip: 7\ndata file", 7),
        ("nhdr", ": raw", ": RAW", 0),
        ("mhd", "= a.raw", "= ./a.raw", 0),
        ("mhd", "ElementType", "HeaderSize = -1\nElementType", 7),
    ],
)
def test_detached_headers(study, kind, old, new, padding):
    for directory, mask in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        sitk.WriteImage(sitk.GetImageFromArray(mask.T), directory / f"a.{kind}")
    header, data = study.predictions / f"a.{kind}", study.predictions / "a.raw"
    header.write_text(header.read_text().replace(old, new))
    data.write_bytes(b"\7" * padding + data.read_bytes())
    assert study.row()["dice"] == 0.75


def test_cropped_and_empty_slicer_files(study):
    def write(path, mask, lower, upper):
        header = {"space": "left-posterior-superior", "space directions": np.eye(3) * 2}
        header |= {"space origin": np.multiply(lower, 2.0), "Segment0_Name": "a"}
        header |= {"Segment0_LabelValue": 1, "Segment0_Layer": 0}
        nrrd.write(str(path / "a.seg.nrrd"), mask[tuple(map(slice, lower, upper))], header)

    write(study.predictions, CUBE_SHIFTED_X, (3, 2, 2), (7, 6, 6))
    write(study.references, CUBE, (2, 2, 2), (6, 6, 6))
    assert get_dice_and_hd95(study.run()) == (0.75, 2)
    write(study.predictions, CUBE_SHIFTED_X, (0, 0, 0), (1, 1, 1))
    assert study.row()["status"] == "missed"
    write(study.predictions, CUBE_SHIFTED_X, (3, 2, 2), (7, 6, 6))
    write(study.references, CUBE, (0, 0, 0), (1, 1, 1))
    assert (study.row()["status"], study.row()["pred_volume_ml"]) == ("spurious", 0.512)


@pytest.mark.parametrize("is_old", [False, True])
def test_cropped_slicer_reference_has_scan_extent(study, is_old):
    header = {"space": "left-posterior-superior", "space directions": np.diag([-2.0, -2, 2])}
    header |= {"space origin": [-4, -4, 4], "Segment0_Name": "a", "Segment0_LabelValue": 1}
    if is_old:
        header |= {"space directions": np.eye(3) * 2, "space origin": [0, 0, 0]}
        header |= {"Segmentation_Extent": "2 5 2 5 2 5"}
    matrix = ";".join(map(str, make_affine((2, 2, 2)).ravel()))
    header["Segmentation_ConversionParameters"] = (
        f"Reference image geometry|{matrix};0;11;0;11;0;11;|"
    )
    nrrd.write(str(study.references / "a.seg.nrrd"), CUBE[2:6, 2:6, 2:6], header)
    assert get_dice_and_hd95(study.add(CUBE_SHIFTED_X, None, spacing=(2, 2, 2)).run()) == (0.75, 2)
    assert study.add(EMPTY, None, spacing=(2, 2, 2)).row()["hd95"] == pytest.approx(24 * 3**0.5)


@pytest.mark.parametrize("is_undefined", [False, True])
def test_structure_set_without_observations(study, is_undefined):
    WRITERS["nifti"](study.references / "a", REFERENCE)
    WRITERS["rtstruct"](study.predictions / "a", REFERENCE)
    path, keys = study.predictions / "a.dcm", {"liver": 1, "kidney_l": 2}
    dataset = pydicom.dcmread(path)
    del dataset.RTROIObservationsSequence
    dataset["ROIContourSequence"].is_undefined_length = is_undefined
    dataset.save_as(path)
    assert approx_dice(study.run(structures=keys)) == [1, 1]
    original_bytes = path.read_bytes()
    for length in range(len(original_bytes) - 2000, len(original_bytes), 97):
        path.write_bytes(original_bytes[:length])
        assert not study.run(structures=keys).complete
