"""Small files are read once, equal organ files are decoded once, and both sides in parallel."""

import gzip
import time
import warnings
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import segeval
from segeval.files import FileLruCache, cache_small_files, open_binary
from segeval.io import organ_directory
from segeval.io.formats import nifti
from segeval.io.streams import open_stream
from segeval.threads import map_in_threads, use_threads
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, join_messages, save_nifti
from tests.support.strategies import seeds


def test_content_is_cached_only_within_the_block(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with cache_small_files():
        assert open_binary(path).read() == b"old"
        path.write_bytes(b"new")
        assert open_binary(path).read() == b"old"
    with open_binary(path) as stream:
        assert stream.read() == b"new"


@pytest.mark.parametrize("sizes", [[5], [5, 7], [1 << 19], [1 << 19, 3]])
def test_all_gzip_members_are_read(tmp_path, sizes):
    members = [bytes([index + 1]) * size for index, size in enumerate(sizes)]
    (path := tmp_path / "a.gz").write_bytes(b"".join(map(gzip.compress, members)))
    with cache_small_files(), open_stream(path) as stream:
        assert stream.read() == b"".join(members)


@given(seeds, st.sampled_from([nib.Nifti1Header, nib.Nifti2Header]), st.sampled_from("<>"))
def test_qform_equals_nibabel(seed, header_class, byte_order):
    rng = np.random.default_rng(seed)
    rotation = Rotation.random(random_state=seed).as_matrix() if seed % 3 else np.eye(3)
    steps = rng.uniform(0.2, 5, 3) * rng.choice([-1, 1], 3)
    header = header_class(endianness=byte_order)
    header.set_data_shape((3, 4, 5))
    header.set_qform(nib.affines.from_matvec(rotation * steps, rng.normal(0, 99, 3)), 1)
    geometry = nifti._decode_header(header.binaryblock, False).geometry
    assert geometry.shape == (3, 4, 5)
    np.testing.assert_allclose(geometry.affine, header.get_qform(), rtol=0, atol=1e-9)


def test_equal_organ_files_are_decoded_once(study):
    for directory, liver in zip(study.directories, (CUBE_SHIFTED_X, CUBE), strict=True):
        for name, array in {"liver": liver, "rib": EMPTY, "skull": EMPTY, "spleen": CUBE}.items():
            save_nifti(directory / "a" / f"{name}.nii", array)
    read_labels = organ_directory.read_labels
    with mock.patch.object(organ_directory, "read_labels", wraps=read_labels) as spy:
        dice = {row["structure"]: row["dice"] for row in study.run().rows}
    assert dice == {"liver": 0.75, "rib": None, "skull": None, "spleen": 1}
    assert spy.call_count == 3 + 2


@pytest.mark.parametrize("damaged_side", [None, 0, 1])
def test_parallel_reading_attributes_errors_to_their_side(study, monkeypatch, damaged_side):
    monkeypatch.setattr("segeval.scoring.reader._MIN_THREADED_VOXELS", 0)
    noise = np.random.default_rng(0).integers(0, 2, (40, 40, 40), np.uint8)
    study.add(noise, noise)
    if damaged_side is not None:
        path = study.directories[damaged_side] / "a.nii.gz"
        path.write_bytes(path.read_bytes()[:-6])
    results = segeval.run(*study.directories, {"structures": [1]}, jobs=4, cache=False)
    assert results.rows[0]["dice"] == {None: 1, 0: 0, 1: None}[damaged_side]
    assert damaged_side is None or str(path) in join_messages(results, "bad_input")


def test_file_lru_cache_ignores_content_that_predates_its_key(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with cache_small_files():
        open_binary(path)
        path.write_bytes(b"newer")
        assert FileLruCache(1).get([path], lambda: open_binary(path).read()) == b"newer"


def test_nifti2_qform_keeps_a_rotation_by_180_degrees():
    for axis in np.random.default_rng(0).normal(size=(200, 3)):
        rotation = Rotation.from_rotvec(np.pi * axis / np.linalg.norm(axis)).as_matrix()
        header = nib.Nifti2Header()
        header.set_data_shape((3, 4, 5))
        header.set_qform(nib.affines.from_matvec(rotation), 1)
        affine = nifti._decode_header(header.binaryblock, False).geometry.affine
        np.testing.assert_allclose(affine[:3, :3], rotation, rtol=0, atol=1e-6)


def test_parallel_dicom_reading_restores_the_warning_filters():
    pytest.importorskip("pydicom")
    from segeval.io.dicom.headers import redact_dicom_errors

    def sleep_redacted(seconds):
        with redact_dicom_errors():
            time.sleep(seconds)

    expected = list(warnings.filters)
    with use_threads(2):
        map_in_threads(sleep_redacted, [0.05, 0.1])
    assert warnings.filters == expected
