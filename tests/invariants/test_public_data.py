"""Tests that metrics on public data sets equal SciPy's on dense arrays."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from zlib_ng import zlib_ng

import segeval
from tests.support import oracle
from tests.support.helpers import require_dataset

LESION_PROTOCOL = {"structures": {"1": {"reference": [2, 3, 4, 5], "prediction": 1}}}


def load_nifti(path):
    """Load a .nii.gz file with nibabel, but decompress it with zlib-ng, which is faster."""
    return nib.Nifti1Image.from_bytes(zlib_ng.decompress(path.read_bytes(), wbits=31))


def crop_to_foreground(prediction, reference):
    """Crop two arrays of one shape to the bounding box of their nonzero voxels."""
    for axis in range(prediction.ndim):
        other_axes = tuple(other for other in range(prediction.ndim) if other != axis)
        indices = np.flatnonzero(np.maximum(prediction.max(other_axes), reference.max(other_axes)))
        if indices.size:
            box = (slice(None),) * axis + (slice(indices[0], indices[-1] + 1),)
            prediction, reference = prediction[box], reference[box]
    return prediction, reference


def load_dense_pair(prediction_path, reference_path):
    """Return `(prediction, reference, spacing)` on one grid, with the axes in z, y, x order."""
    prediction, reference = load_nifti(prediction_path), load_nifti(reference_path)
    reference_labels = np.asarray(reference.dataobj)
    if reference.shape != prediction.shape:
        corner = np.rint(np.linalg.solve(prediction.affine, reference.affine)[:3, 3]).astype(int)
        padding = np.transpose([corner, np.subtract(prediction.shape, reference.shape) - corner])
        reference_labels = np.pad(reference_labels, padding)
    else:
        assert np.allclose(prediction.affine, reference.affine, atol=1e-3)
    spacing = np.array(reference.header.get_zooms()[::-1], float)
    arrays = crop_to_foreground(np.asarray(prediction.dataobj).T, reference_labels.T)
    return *(array.astype(np.int16) for array in arrays), spacing


@pytest.mark.parametrize(
    ("dataset", "prediction_directory"),
    [
        ("head-neck", "prediction"),
        ("brain-tumour", "isen-20"),
        ("whole-body", "prediction"),
        ("prostate-lesions", "prediction"),
        ("prostate-cropped", "prediction"),
    ],
)
def test_values_equal_scipy(dataset, prediction_directory):
    directories = (
        require_dataset(dataset) / prediction_directory,
        require_dataset(dataset) / "reference",
    )
    results = segeval.run(
        *directories, LESION_PROTOCOL if dataset == "prostate-lesions" else None, jobs=1
    )
    assert results.complete
    expected = {}
    for case in results.table.cases:
        prediction, reference, spacing = load_dense_pair(
            *(directory / f"{case}.nii.gz" for directory in directories)
        )
        reference = np.minimum(reference, 1) if dataset == "prostate-lesions" else reference
        boxes = zip(ndimage.find_objects(prediction), ndimage.find_objects(reference), strict=False)
        for label, (prediction_box, reference_box) in enumerate(boxes, start=1):
            if prediction_box and reference_box:
                box = tuple(
                    slice(min(i.start, j.start), max(i.stop, j.stop))
                    for i, j in zip(prediction_box, reference_box, strict=True)
                )
                expected[case, str(label)] = oracle.compute_metrics(
                    prediction[box] == label, reference[box] == label, spacing
                )
    actual = {(row["case"], row["structure"]): row for row in results.rows if row["status"] == "ok"}
    assert actual.keys() == expected.keys()
    for key, row in actual.items():
        for metric in results.protocol.metrics:
            assert row[metric] == pytest.approx(expected[key][metric], abs=1e-9), (key, metric)
