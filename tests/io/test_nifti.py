"""Reading of NIfTI files, including scaled, invalid and corrupt ones."""

import gzip

import nibabel as nib
import numpy as np
import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, join_messages, require_dataset, save_nifti


def get_error_message(study, content=None, name="a.nii.gz"):
    study.add(None, CUBE)
    if content is not None:
        (study.predictions / name).write_bytes(content)
    results = study.run()
    assert results.rows[0]["status"] == "error"
    message = join_messages(results, "bad_input")
    assert str(study.predictions / name) in message
    return message


def make_nifti_bytes(array=CUBE, **fields):
    image = nib.Nifti1Image(array, np.eye(4), dtype=array.dtype)
    header = nib.Nifti1Header(image.to_bytes()[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + image.to_bytes()[348:]


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_every_version_type_and_byte_order(study, kind, order, code):
    header = kind.header_class(endianness=order)
    header.set_data_dtype(code)
    name = "a.nii" if order == "<" else "a.nii.gz"
    nib.save(kind(CUBE_SHIFTED_X.astype(code), np.eye(4), header), study.predictions / name)
    row = study.add(None, CUBE).row()
    assert (row["dice"], row["hd95"]) == (0.75, 1)


def test_scaled_labels_round_within_half_step(study):
    image = nib.Nifti1Image(CUBE.astype(float), np.eye(4), dtype=np.int16)
    nib.save(image, study.predictions / "a.nii.gz")
    assert nib.load(study.predictions / "a.nii.gz").get_fdata().max() != 1
    assert study.add(None, CUBE).row()["dice"] == 1


def test_intercept_without_slope_is_ignored(study):
    (study.predictions / "a.nii").write_bytes(make_nifti_bytes(scl_slope=0, scl_inter=5))
    assert study.add(None, CUBE).row()["dice"] == 1


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (CUBE * np.float32(7.5) - 4, "prediction.kind"),
        (CUBE.astype(np.int16) * 1040 - 1000, "CT"),
        (np.random.default_rng(0).integers(0, 255, CUBE.shape, np.uint8), "intensity image"),
        (np.where(CUBE, np.nan, 0), "NaN"),
        (CUBE * 1e30, "2^32"),
        (CUBE.astype(np.complex64), "complex64"),
        (np.stack([CUBE * 2, CUBE], axis=-1), "2 channels"),
    ],
)
def test_non_label_content_is_named(study, array, cause):
    save_nifti(study.predictions / "a.nii.gz", array)
    assert cause in get_error_message(study)


def test_large_labels_do_not_wrap(study):
    wide = CUBE.astype(np.uint32)
    rows = study.add(wide * 1256, wide * 1000).run().rows
    assert [(row["structure"], row["dice"]) for row in rows] == [("1000", 0), ("1256", 0)]
    assert study.add(wide * 2**31, wide * 2**31).row()["structure"] == str(2**31)


def test_masks_of_255_and_1_are_one_structure(study):
    results = (
        study.add(CUBE, 255 * CUBE).add(0 * CUBE, 255 * CUBE, "b").add(CUBE, 0 * CUBE, "c").run()
    )
    assert [(row["structure"], row["dice"]) for row in results.rows] == [
        ("255", n) for n in (1, 0, 0)
    ]
    assert join_messages(results, "binary_masks")
    assert study.add(2 * CUBE, 255 * CUBE, "d").run().statistics.unscored == ["d"]


def test_singleton_fourth_axis(study):
    assert study.add(CUBE[..., None], CUBE_SHIFTED_X).row()["dice"] == 0.75


def test_truncation_and_bit_flips_are_detected_or_harmless(study):
    original_bytes = gzip.compress(make_nifti_bytes(), mtime=0)
    path = study.add(None, CUBE).predictions / "a.nii.gz"
    protocol = segeval.load_protocol({"metrics": ["dice"]})
    for position in range(len(original_bytes)):
        path.write_bytes(original_bytes[:position])
        assert join_messages(segeval.run(*study.directories, protocol), "bad_input")
        damaged = bytearray(original_bytes)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        results = segeval.run(*study.directories, protocol)
        assert join_messages(results, "bad_input") or results.rows[0]["dice"] == 1


def test_multi_member_gzip(study):
    content = make_nifti_bytes()
    (study.predictions / "a.nii.gz").write_bytes(
        b"".join(map(gzip.compress, (content[:999], content[999:])))
    )
    assert study.add(None, CUBE).row()["dice"] == 1


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (b"", "a.nii", "no NIfTI header"),
        (make_nifti_bytes()[:-1], "a.nii", "is truncated"),
        (gzip.compress(make_nifti_bytes()[:-1]), "a.nii.gz", "is truncated"),
        (gzip.compress(make_nifti_bytes()) + b"junk", "a.nii.gz", "damaged"),
        (gzip.compress(make_nifti_bytes() + bytes(1 << 20)), "a.nii.gz", "more data than"),
        (make_nifti_bytes(), "a.nii.gz", "not compressed as its name says"),
        (gzip.compress(make_nifti_bytes()), "a.nii", "should end in .gz"),
        (make_nifti_bytes(dim=[3, 4096, 4096, 4096, 1, 1, 1, 1]), "a.nii", "limit is 2^33"),
        (make_nifti_bytes(dim=[3, 12, -12, 12, 1, 1, 1, 1]), "a.nii", "not a 2-D or 3-D image"),
        (make_nifti_bytes(vox_offset=np.nan), "a.nii", "damaged"),
        (make_nifti_bytes(datatype=77), "a.nii", "unknown data type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corruption_is_named(study, content, name, cause):
    assert cause in get_error_message(study, content, name)


def test_real_intensity_images_are_refused():
    for path in (
        require_dataset("small-ct/image/example_ct_sm.nii.gz"),
        require_dataset("formats/nibabel/anatomical.nii"),
    ):
        assert "intensity image" in join_messages(segeval.run(path, path), "bad_input")
