"""Tests of the metrics per reference component, of `lesion_jaccard`, and of a pair's position."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import segeval
from segeval.metrics import plugins
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    make_affine,
    make_block,
    save_nifti,
    score_pair,
)

shapes = st.sampled_from([(9, 8, 7), (16, 15)])


def make_masks(seed, shape):
    rng = np.random.default_rng(seed)
    prediction, reference = rng.random((2, *shape)) < np.reshape(
        [0.3, 0.03], (2, *[1] * len(shape))
    )
    prediction.flat[0] = reference.flat[1] = True
    return prediction, reference


@given(st.integers(0, 9999), shapes)
def test_component_dice_equals_monai(seed, shape):
    torch, metrics = pytest.importorskip("torch"), pytest.importorskip("monai.metrics")
    masks = make_masks(seed, shape)
    one_hot = (torch.tensor(np.stack([~mask, mask])[None], dtype=torch.float32) for mask in masks)
    monai = metrics.DiceMetric(include_background=False, per_component=True)(*one_hot)
    actual = score_pair(*masks, (0.5, 1, 3), metrics=["component_dice"])["component_dice"]
    assert actual == approx(float(monai.ravel()[-1]), abs=1e-6)


@given(st.integers(0, 9999), shapes)
def test_component_hd95_equals_brute_force(seed, shape):
    (prediction, reference), spacing = make_masks(seed, shape), (0.5, 1, 3)[: len(shape)]
    components, count = ndimage.label(reference, np.ones((3,) * len(shape)))
    cells = components[tuple(ndimage.distance_transform_edt(~reference, return_indices=True)[1])]
    expected = [
        oracle.compute_metrics(part, components == n, spacing)["hd95"]
        if (part := prediction & (cells == n)).any()
        else np.linalg.norm(np.multiply(shape, spacing))
        for n in range(1, count + 1)
    ]
    scores = score_pair(prediction, reference, spacing, metrics=["component_hd95"])
    assert scores["component_hd95"] == approx(np.mean(expected))


def test_lesion_jaccard_counts_instances():
    missed, false = make_block(np.s_[9:11, 9:11, 9:11]), make_block(np.s_[9:11, 1:3, 1:3])
    assert (
        score_pair(CUBE | false, CUBE | missed, metrics=["lesion_jaccard"])["lesion_jaccard"]
        == 1 / 3
    )


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:, 3:4], np.s_[:, :, 3]])
@plugins.load_plugins([])
def test_plugin_looks_up_another_image(study, index):
    affine, dose = (
        make_affine((-2, 1, 3), (5, 6, 7)),
        np.random.default_rng(0).random(CUBE.shape)[index],
    )
    prediction = CUBE_SHIFTED_X[index]
    for directory, array in zip(
        [*study.directories, study.root], [prediction, CUBE[index], dose], strict=True
    ):
        save_nifti(directory / "p7.nii.gz", array, affine)

    @segeval.metric(better="lower", range=(0, 1))
    def mean_dose(pair):
        image = nib.load(study.root / f"{pair.case}.nii.gz")
        indices = np.argwhere(pair.arrays[0])
        indices = np.pad(indices, [(0, 0), (0, 3 - indices.shape[1])])
        voxels = nib.affines.apply_affine(np.linalg.inv(image.affine) @ pair.affine, indices)
        return np.atleast_3d(image.get_fdata())[tuple(np.rint(voxels).astype(int).T)].mean()

    assert study.row(metrics=["mean_dose"])["mean_dose"] == approx(dose[prediction > 0].mean())
