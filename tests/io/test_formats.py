"""The contract of all readers: equal masks give equal rows in every format, on either side."""

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from pytest import approx

import segeval
from tests.support import oracle
from tests.support.helpers import CUBE, join_messages, make_affine, require_dataset, save_nifti
from tests.support.writers import AFFINE, PREDICTION, REFERENCE, STACK_WRITERS, WRITERS

STRUCTURES = {"liver": 1, "kidney_l": 2}
SPACING = (0.5, 1.25, 2)


def write_pair(study, predicted, expected):
    WRITERS[predicted](study.predictions / "a", PREDICTION)
    WRITERS[expected](study.references / "a", REFERENCE)
    return study


def assert_expected_rows(results, prediction=PREDICTION, reference=REFERENCE, spacing=SPACING):
    assert results.complete, results.findings
    for label, name in enumerate(results.table.structures, start=1):
        (row,) = (row for row in results.rows if row["structure"] == name)
        expected = oracle.compute_metrics(prediction == label, reference == label, spacing)
        assert [row[m] for m in results.protocol.metrics] == approx(
            [expected[m] for m in results.protocol.metrics]
        )
        assert row["ref_volume_ml"] == approx((reference == label).sum() * np.prod(spacing) / 1000)
    assert len(results.rows) == 2


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("side", ["prediction", "reference", "both"])
def test_formats_give_equal_rows(study, name, side):
    other_format = "nifti" if side != "both" else name if name != "rtstruct" else "seg"
    write_pair(study, *((other_format, name) if side == "reference" else (name, other_format)))
    for _ in ("read", "cached"):
        assert_expected_rows(study.run(structures=STRUCTURES))


@pytest.mark.parametrize("name", STACK_WRITERS)
@pytest.mark.parametrize("side", ["prediction", "reference", "both"])
def test_stacks_give_equal_rows(study, name, side):
    (WRITERS["nifti"] if side == "reference" else STACK_WRITERS[name])(
        study.predictions / "a", PREDICTION
    )
    (WRITERS["nifti"] if side == "prediction" else STACK_WRITERS[name])(
        study.references / "a", REFERENCE
    )
    has_spacing = side == "prediction" or name == "imagej"
    for _ in ("read", "cached"):
        assert_expected_rows(
            study.run(structures=STRUCTURES, geometry={} if has_spacing else {"spacing": SPACING})
        )


@pytest.mark.parametrize(
    ("predicted", "expected", "names"),
    [
        ("seg", "nifti", ["1", "2"]),
        ("folder", "seg.nrrd", ["Kidney L", "liver"]),
        ("rtstruct", "seg", ["Kidney L", "liver"]),
    ],
)
def test_undeclared_structures_match_by_name(study, predicted, expected, names):
    results = write_pair(study, predicted, expected).run()
    assert results.table.structures == names
    assert [row["status"] for row in results.rows] == ["ok", "ok"]


@pytest.mark.parametrize("name", ["nrrd", "mha", "mgz", "seg.nrrd"])
def test_checksums_detect_corruption(study, name):
    (path,) = write_pair(study, name, "nifti").predictions.iterdir()
    original_bytes, protocol = path.read_bytes(), segeval.load_protocol({"structures": STRUCTURES})
    for position in range(len(original_bytes) - 45, len(original_bytes)):
        path.write_bytes(original_bytes[:position])
        assert join_messages(segeval.run(*study.directories, protocol), "bad_input")
        path.write_bytes(
            original_bytes[:position]
            + bytes([original_bytes[position] ^ 4])
            + original_bytes[position + 1 :]
        )
        results = segeval.run(*study.directories, protocol)
        if not join_messages(results, "bad_input"):
            assert_expected_rows(results)


def test_changed_data_file_invalidates_cache(study):
    write_pair(study, "nifti", "mhd").run()
    WRITERS["mhd"](study.references / "a", PREDICTION)
    assert study.run().summary["macro"]["dice"] == 1


def test_header_cannot_link_to_reference(study):
    header = write_pair(study, "mhd", "mhd").predictions / "a.mhd"
    header.write_text(header.read_text().replace("a.raw", "../refs/a.raw"))
    assert "only one file in the header's directory" in join_messages(study.run(), "bad_input")


def test_nrrd_spaces_and_units(study):
    header = {"space": "right-anterior-superior", "space units": ["cm"] * 3, "encoding": "bzip2"}
    header |= {"space directions": AFFINE[:3, :3].T / 10, "space origin": AFFINE[:3, 3] / 10}
    nrrd.write(str(study.references / "a.nrrd"), REFERENCE.astype(">i2"), header)
    WRITERS["nifti"](study.predictions / "a", PREDICTION)
    assert_expected_rows(study.run())


def test_analyze_format(study):
    for directory, labels in zip(study.directories, (PREDICTION, REFERENCE), strict=True):
        nib.save(nib.AnalyzeImage(labels, AFFINE), directory / "a.img")
    assert_expected_rows(segeval.run(*(directory / "a.img" for directory in study.directories)))


@pytest.mark.parametrize("extension", ["png", "tif", "gif", "bmp"])
@pytest.mark.parametrize("mode", ["P", "L", "RGB", "I;16"])
def test_2d_images(study, extension, mode):
    if extension == "gif" or (extension, mode) == ("bmp", "I;16"):
        mode = "P"
    mask_pair = PREDICTION[:, :, 3], REFERENCE[:, :, 3]
    for directory, labels in zip(study.directories, mask_pair, strict=True):
        image = PIL.Image.fromarray(labels.T.copy())
        if mode == "P":
            image.putpalette([0, 0, 0, 250, 10, 10, 10, 10, 250])
        image.convert(mode).save(directory / f"a.{extension}")
    results = study.run()
    assert_expected_rows(results, *mask_pair, (1, 1))
    assert results.summary["units"]["hd95"] == "pixel" and "pixel" in str(results)
    results = study.run(geometry={"spacing": [0.5, 3]})
    assert_expected_rows(results, *mask_pair, (0.5, 3))
    assert results.summary["units"]["hd95"] == "mm"


def test_invalid_2d_images(study):
    path = study.predictions / "a.png"
    PIL.Image.fromarray(CUBE[3] > 0).save(study.references / "a.png")
    PIL.Image.fromarray(CUBE[3] * 255).save(path)
    assert study.row()["dice"] == 1
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-14] + bytes([original_bytes[-14] ^ 1]) + original_bytes[-13:])
    assert "damaged" in join_messages(study.run(), "bad_input")
    PIL.Image.fromarray(np.stack([CUBE[3], 0 * CUBE[3], 0 * CUBE[3]], axis=-1)).save(path)
    assert study.row()["dice"] == 1
    path.write_text("not an image")
    assert "not an image" in join_messages(study.run(), "bad_input")


@pytest.mark.parametrize("order", "CF")
def test_npy_requires_spacing(study, order):
    for directory, labels in zip(study.directories, (PREDICTION, REFERENCE), strict=True):
        np.save(directory / "a.npy", labels.copy(order))
    assert "geometry.spacing" in join_messages(study.run(), "bad_input")
    assert_expected_rows(study.run(geometry={"spacing": SPACING}))
    np.save(study.predictions / "a.npy", PREDICTION.T)
    assert "reversed" in join_messages(study.run(geometry={"spacing": SPACING}), "bad_input")
    np.save(study.predictions / "a.npy", np.array([[print]], object))
    assert "not a numeric array" in join_messages(
        study.run(geometry={"spacing": SPACING}), "bad_input"
    )


def test_resampling_equals_simpleitk_and_is_reported(study):
    paths = [directory / "a.nii.gz" for directory in study.directories]
    save_nifti(
        paths[0], PREDICTION[::2, :, ::2], AFFINE @ make_affine((2.1, 1, 1.9), (0.3, 0, 0.2))
    )
    save_nifti(paths[1], REFERENCE, AFFINE)
    assert "set geometry.mismatch to resample" in join_messages(study.run(), "bad_input")
    images = [sitk.ReadImage(path) for path in paths]
    moved = sitk.GetArrayFromImage(
        sitk.Resample(*images, sitk.Transform(), sitk.sitkNearestNeighbor)
    ).T
    assert_expected_rows(study.run(geometry={"mismatch": "resample"}), moved)
    rows = study.add(CUBE, CUBE, "b").run(geometry={"mismatch": "resample"}).rows
    assert [row["resampled"] for row in rows] == ["true", "true", "false", "false"]


REFUSAL_REASONS = {
    "dcmqi/ct-3slice": "DICOM image",
    "rt-utils/ct_": "DICOM image",
    "true_fractional": "fractions",
    "anatomical": "intensity image",
    "example_nifti2": "intensity image",
    "functional": "fractions",
    "reoriented": "fractions",
    "test.mgz": "fractions",
    "5D_small": "probability map",
    "big.nii": "fractions",
    "little.nii": "fractions",
    "f32.nii": "probability map",
    "rgb_3D": "RGB",
}


def test_public_files_are_read_or_refused_with_reason():
    paths = [
        candidate
        for candidate in require_dataset("formats").rglob("*.*")
        if candidate.suffix != ".txt"
    ]
    for path in paths:
        results = segeval.run(path, path, {"metrics": ["dice"]}, cache=False)
        reason = next(
            (message for part, message in REFUSAL_REASONS.items() if part in path.as_posix()), None
        )
        assert results.complete == (reason is None), (path, results.findings)
        assert (reason or "") in join_messages(results, "bad_input") + join_messages(
            results, "no_scan"
        ), path
        if not reason and path.suffix != ".dcm":
            array = (
                nrrd.read(str(path))[0]
                if path.suffix == ".nrrd"
                else np.asarray(nib.load(path).dataobj)
            )
            assert sum(row["tp"] for row in results.rows) == np.count_nonzero(array), path
    assert len(paths) > 40
