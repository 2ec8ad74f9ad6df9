"""Multi-frame scans, gantry tilt, functional groups, radiographs and screenshots."""

import copy
from itertools import product
from pathlib import Path

import highdicom as hd
import numpy as np
import PIL.Image
import pydicom
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes
from pytest import approx

import segeval
from segeval.io.dicom.headers import read_export
from segeval.io.dicom.series import open_series
from segeval.io.scans import read_scan
from tests.support.exports import AUTOMATIC, MANUAL, VOXEL_ML, get_counts, write_patient
from tests.support.helpers import join_messages, make_block, run_cli
from tests.support.try_lines import run_with_fixes
from tests.support.writers import FRAME_UID, SHAPE, make_ct_series, make_dataset

FUNCTIONAL_GROUPS = ("PlaneOrientationSequence", "PixelMeasuresSequence")
SHIFTED_COUNTS = [(48, 16, 16)]


def make_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def save_dataset(instance, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    instance.save_as(path, enforce_file_format=True)


def make_seg(images, mask, kind="BINARY"):
    """Return a SEG of `mask`, whose axes are slice, row and column."""
    description = hd.seg.SegmentDescription(1, "cord", codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
    return hd.seg.Segmentation(
        images, mask, kind, [description], uid.generate_uid(), 1, uid.generate_uid(), 1, *"xx11"
    )


def move_to_frames(instance, keywords):
    shared = instance.SharedFunctionalGroupsSequence[0]
    for keyword in keywords:
        for group in instance.PerFrameFunctionalGroupsSequence:
            group.add(copy.deepcopy(shared[keyword]))
        del shared[keyword]


def make_tilted_series(degrees):
    images, angle = make_ct_series(planes=range(10)), np.radians(degrees)
    for image in images:
        image.ImageOrientationPatient = np.round(
            [1, 0, 0, 0, np.cos(angle), np.sin(angle)], 8
        ).tolist()
    return images


def save_series(images, directory):
    for index, image in enumerate(images):
        save_dataset(image, f"{directory}/CT{index}")


def make_box(slices):
    return make_block(np.s_[slices, 2:6, 2:7], (10, SHAPE[1], SHAPE[0]))


@pytest.mark.parametrize(
    "keywords", [(), FUNCTIONAL_GROUPS[:1], FUNCTIONAL_GROUPS[1:], FUNCTIONAL_GROUPS]
)
@pytest.mark.parametrize(("slices", "has_scan"), list(product([[4], [1, 5], [0, 3, 9]], [0, 1])))
def test_seg_volume_is_independent_of_group_location(keywords, slices, has_scan):
    images = make_tilted_series(0)
    seg = make_seg(images, make_box(slices))
    pixel_measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    pixel_measures.pop("SpacingBetweenSlices", None)
    if has_scan:
        pixel_measures.SliceThickness = 1  # which the scan's spacing overrides
        save_series(images, "refs/p1")
    move_to_frames(seg, keywords)
    for directory in ("preds", "refs"):
        save_dataset(seg, f"{directory}/p1/seg")
    (row,) = segeval.run("preds", "refs").rows
    assert (row["dice"], row["ref_volume_ml"]) == approx((1, 20 * len(slices) * VOXEL_ML))


def test_seg_with_differing_frames_names_both_values():
    seg = make_seg(make_tilted_series(0), make_box([1, 2]))
    move_to_frames(seg, FUNCTIONAL_GROUPS)
    seg.PerFrameFunctionalGroupsSequence[1].PixelMeasuresSequence[0].PixelSpacing = [2, 2]
    save_dataset(seg, "a.dcm")
    message = join_messages(segeval.run("a.dcm", "a.dcm"), "bad_input")
    assert "PixelSpacing is [1.25, 0.5] in one and [2.0, 2.0]" in message


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_seg_frames_that_start_within_a_byte(kind):
    images = make_ct_series(planes=range(5))
    for image in images:
        image.Rows, image.Columns = 5, 7
    mask = (np.random.default_rng(0).random((5, 5, 7)) < 0.4).astype(np.uint8)
    save_dataset(make_seg(images, mask.copy(), kind), "refs/a.dcm")
    save_dataset(make_seg(images, mask * (np.arange(7) < 3).astype(np.uint8)), "preds/a.dcm")
    assert get_counts(segeval.run("preds", "refs")) == [
        (mask[..., :3].sum(), 0, mask[..., 3:].sum())
    ]


@pytest.mark.parametrize("degrees", [1, 2, -20])
@pytest.mark.parametrize(
    ("slices", "has_scan"), [([4], True), ([1, 2, 8], True), ([1, 2, 8], False)]
)
@pytest.mark.parametrize("stated", [None, "increment", "distance"])
def test_tilted_seg_has_its_true_volume(degrees, slices, has_scan, stated):
    images, cosine = make_tilted_series(degrees), np.cos(np.radians(degrees))
    for directory, slice_indices in (("refs", slices), ("preds", slices[-1:])):
        seg = make_seg(images, make_box(slice_indices))
        pixel_measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        pixel_measures.pop("SpacingBetweenSlices", None)
        if stated:
            pixel_measures.SpacingBetweenSlices = (
                2 if stated == "increment" else round(2 * cosine, 6)
            )
        save_dataset(seg, f"{directory}/p1/seg")
    if has_scan:
        save_series(images, "refs/p1")
    results = segeval.run("preds", "refs", {"geometry": {"spacing": "affine"}})
    assert get_counts(results) == [(20, 0, 20 * len(slices) - 20)]
    assert results.rows[0]["ref_volume_ml"] == approx(
        20 * len(slices) * VOXEL_ML * cosine, rel=1e-5
    )


@pytest.mark.parametrize("has_scan", [True, False])
def test_tilted_structure_set_has_its_true_volume(has_scan):
    images = make_tilted_series(30)
    corners = np.array([(1.25, 3.125), (4.25, 3.125), (4.25, 8.125), (1.25, 8.125)])  # 3 × 5 mm
    for directory in ("preds/p1", "refs/p1"):
        path = write_patient(directory, {"cord": MANUAL}, planes=()) / "1.2.840.0"
        instance = pydicom.dcmread(path)
        for contour, image in zip(
            instance.ROIContourSequence[0].ContourSequence, images, strict=False
        ):
            points = (corners + 0.1) @ np.reshape(image.ImageOrientationPatient, (2, 3))
            contour.ContourData = (points + image.ImagePositionPatient).round(5).ravel().tolist()
        instance.save_as(path)
    if has_scan:
        save_series(images, "refs/p1")
    (row,) = run_with_fixes(steps=int(has_scan)).rows
    assert row["ref_volume_ml"] == approx(4 * 15 * 2 * np.cos(np.radians(30)) / 1000, rel=1e-3)


def make_enhanced_image(order):
    """Return the test series as one file. Frame i is slice `order[i]` and holds 10 × that - 5."""
    images = make_ct_series(planes=order)
    instance = make_dataset(uid.EnhancedCTImageStorage, "CT")
    pixels = np.broadcast_to(np.reshape(order, (-1, 1, 1)), (len(order), SHAPE[1], SHAPE[0]))
    instance.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 16)
    instance.SharedFunctionalGroupsSequence = [
        make_item(
            PlaneOrientationSequence=[make_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
            PixelMeasuresSequence=[make_item(PixelSpacing=[1.25, 0.5])],
            PixelValueTransformationSequence=[make_item(RescaleSlope=10, RescaleIntercept=-5)],
        )
    ]
    instance.PerFrameFunctionalGroupsSequence = [
        make_item(
            PlanePositionSequence=[
                make_item(ImagePositionPatient=source_image.ImagePositionPatient)
            ]
        )
        for source_image in images
    ]
    return instance


@pytest.mark.parametrize("keywords", [(), FUNCTIONAL_GROUPS])
@pytest.mark.parametrize("path", ["refs/p1/scan", "images/p1/scan", "images/p1.dcm"])
def test_enhanced_image_is_the_scan(keywords, path):
    instance = make_enhanced_image(np.random.default_rng(0).permutation(12).tolist())
    move_to_frames(instance, keywords)
    save_dataset(instance, path)
    write_patient("refs/p1", {"cord": MANUAL, "eye": MANUAL}, planes=())
    write_patient("preds/p1", {"cord": AUTOMATIC}, planes=())
    images = "images" if path.startswith("images") else None
    results = segeval.run("preds", "refs", {"metrics": ["hd"]}, images=images)
    assert get_counts(results) == SHIFTED_COUNTS and not join_messages(results, "no_scan")
    assert results.rows[1]["hd"] == approx(np.linalg.norm([14 * 0.5, 12 * 1.25, 12 * 2]))
    grid = open_series(read_export(Path(path)).slices, None, None).geometry
    assert read_scan(Path(path), grid).stored[3, 4].tolist() == [10 * z - 5 for z in range(12)]


POSITION = {"ImagePositionPatient": [0, 0, 0], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}


@pytest.mark.parametrize(
    ("sop_class", "modality", "attributes"),
    [
        (uid.SecondaryCaptureImageStorage, None, {}),
        (uid.SecondaryCaptureImageStorage, "", {}),
        (uid.SecondaryCaptureImageStorage, "CT", POSITION),
        (uid.SecondaryCaptureImageStorage, "CT", POSITION | {"PixelSpacing": None}),
        (uid.SecondaryCaptureImageStorage, "CT", {"ImagePositionPatient": None}),
        (uid.SecondaryCaptureImageStorage, "RTSTRUCT", {}),
        (uid.MultiFrameTrueColorSecondaryCaptureImageStorage, "SEG", {"NumberOfFrames": 3}),
        (uid.EncapsulatedPDFStorage, None, {}),
    ],
)
def test_screenshots_and_documents_are_skipped(sop_class, modality, attributes):
    write_patient("preds/p1", {"cord": AUTOMATIC})
    write_patient("refs/p1", {"cord": MANUAL})
    instance = make_dataset(sop_class, modality)
    instance.update({"Rows": 4, "Columns": 4} | attributes)
    if modality is None:
        del instance.Modality
    save_dataset(instance, "refs/p1/capture")
    assert get_counts(run_with_fixes()) == SHIFTED_COUNTS


def test_truncated_structure_set_is_refused():
    write_patient("preds/p1", {"cord": AUTOMATIC})
    path = write_patient("refs/p1", {"cord": MANUAL}, {"cord": AUTOMATIC}) / "1.2.840.0"
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"\x08\x00\x60\x00")])  # up to Modality
    message = join_messages(segeval.run("preds", "refs"), "bad_input")
    assert "1.2.840.0" in message and "remove" not in message.lower()


def make_radiograph(study=FRAME_UID, **attributes):
    image = make_dataset(uid.DigitalXRayImageStorageForPresentation, "DX")
    del image.FrameOfReferenceUID
    image.update({"PatientOrientation": ["L", "F"], "StudyInstanceUID": study} | attributes)
    image.set_pixel_data(np.zeros((9, 13), np.uint16), "MONOCHROME2", 16)
    return image


def make_square(x):
    return make_block(np.s_[0, 2:6, x : x + 4], (1, 9, 13))


@pytest.mark.parametrize(
    ("attributes", "distance", "unit"),
    [({"PixelSpacing": [0.7, 0.2]}, 0.4, "mm"), ({}, 2, "pixel")],
)
@pytest.mark.parametrize("is_png", [False, True])
def test_seg_of_a_radiograph_is_2d(attributes, distance, unit, is_png):
    image = make_radiograph(**attributes)
    save_dataset(image, "refs/p1/image")
    save_dataset(make_seg([image], make_square(3)), "refs/p1/seg")
    if is_png:
        Path("preds").mkdir()
        PIL.Image.fromarray(make_square(5)[0]).save("preds/p1.png")
    else:
        save_dataset(make_seg([image], make_square(5)), "preds/p1/seg")
    results = segeval.run("preds", "refs", {"structures": {"cord": 1}, "metrics": ["hd"]})
    assert get_counts(results) == [(8, 8, 8)] and not join_messages(results, "no_scan")
    assert (results.rows[0]["hd"], results.summary["units"]["hd"]) == (approx(distance), unit)


@pytest.mark.usefixtures("blank_charts")
def test_radiographs_in_one_directory_are_separate_cases():
    for name, x in (("a", 3), ("b", 5)):
        image = make_radiograph(f"{FRAME_UID}.{x}", PixelSpacing=[1, 1])
        save_dataset(image, f"refs/{name}_image.dcm")
        save_dataset(make_seg([image], make_square(3)), f"refs/{name}.dcm")
        save_dataset(make_seg([image], make_square(x)), f"preds/{name}.dcm")
    assert get_counts(run_with_fixes()) == [(16, 0, 0), (8, 8, 8)]
    assert run_cli("run", "preds", "refs", "--images", "refs", "--out", "out", "--report").code == 0
