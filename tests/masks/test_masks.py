"""Run-length masks: set operations, morphology and encoding against dense arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from segeval.masks.mask import Mask
from segeval.masks.morphology import build_neighbourhood, dilate, erode, extract_boundary
from tests.support.helpers import make_mask, make_segmentation
from tests.support.strategies import pairs, seeds


def assert_mask_equals(mask, array):
    """Equal edges also show that runs are sorted and merged."""
    assert np.array_equal(mask.to_dense((0, 0, 0), array.shape), array)
    assert np.array_equal(mask.edges, make_mask(array).edges)
    assert mask.count == array.sum()


@given(pairs(ndims=[3], shortest=1))
def test_set_operations(pair):
    a, b, _ = pair
    assert_mask_equals(make_mask(a) & make_mask(b), a & b)
    assert_mask_equals(make_mask(a) | make_mask(b), a | b)
    assert_mask_equals(make_mask(a) - make_mask(b), a & ~b)
    assert_mask_equals(Mask.from_keys(make_mask(a).to_keys()), a)
    index = np.argwhere(a)
    assert make_mask(a).bounds == (tuple(index.min(0)), tuple(index.max(0) + 1))


@given(pairs(ndims=[3], shortest=1), st.permutations([0, 1, 2]), st.integers(0, 2))
def test_transpose_and_flip(pair, axes, axis):
    a = pair[0]
    assert_mask_equals(make_mask(a).transpose(axes), a.transpose(axes))
    assert_mask_equals(make_mask(a).flip(axis, a.shape[axis]), np.flip(a, axis))


@given(pairs(ndims=[3]), st.integers(1, 3))
def test_morphology_matches_scipy(pair, rank):
    a = pair[0]
    element, dense = (
        build_neighbourhood((0, 1, 2), rank),
        ndimage.generate_binary_structure(3, rank),
    )
    assert_mask_equals(erode(make_mask(a), element), ndimage.binary_erosion(a, dense))
    assert_mask_equals(
        extract_boundary(make_mask(pair[1]), make_mask(a), element),
        pair[1] & ~ndimage.binary_erosion(a, dense),
    )
    grown = dilate(make_mask(a), element).translate((1, 1, 1))
    assert_mask_equals(grown, ndimage.binary_dilation(np.pad(a, 1), dense))


def test_boundary_with_more_runs_than_mask():
    solid, line = np.ones((200, 3, 3), bool), np.pad(np.ones((198, 1, 1), bool), 1)
    solid[::2, 0, 1] = False
    boundary = extract_boundary(
        make_mask(line), make_mask(solid), build_neighbourhood((0, 1, 2), 1)
    )
    assert_mask_equals(boundary, line & ~ndimage.binary_erosion(solid))


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", "<u2", ">i2", "<i4", ">u4", ">i8", "<f4", ">f8", "f2"]
)
@given(seeds, st.sampled_from(["C", "F", "strided"]))
def test_runs_are_independent_of_dtype_and_layout(dtype, seed, layout):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 4, rng.integers(1, 7, 3)).repeat(rng.integers(1, 40), axis=0)
    array = labels.astype(dtype, order="F" if layout == "F" else "C")
    if layout == "strided":
        array, labels = array[::-2], labels[::-2]
    masks = make_segmentation(array).masks
    assert list(masks) == [label for label in np.unique(labels) if label]
    for label, mask in masks.items():
        assert_mask_equals(mask, labels == label)


def test_runs_cross_slabs_and_batches():
    labels = np.random.default_rng(0).integers(0, 3, (131, 127, 90), np.uint8)
    labels[:, :, 20:60] = 2
    masks = make_segmentation(np.asfortranarray(labels)).masks
    for label in (1, 2):
        assert np.array_equal(masks[label].to_dense((0, 0, 0), labels.shape), labels == label)


@pytest.mark.parametrize("seed", range(5))
def test_subtract_larger_mask(seed):
    rng = np.random.default_rng(seed)
    large, small = rng.random((30, 30, 30)) < 0.5, np.zeros((30, 30, 30), bool)
    small[5:12, 9:12, 14:16] = rng.random((7, 3, 2)) < 0.7
    left = make_mask(small.view(np.uint8)) - make_mask(large.view(np.uint8))
    assert np.array_equal(left.to_dense((0, 0, 0), small.shape), small & ~large)
