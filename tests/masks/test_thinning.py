"""Thinning gives exactly scikit-image's skeleton."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.morphology import skeletonize

from segeval.masks.labelled import mask_from_dense
from segeval.masks.thinning import thin_mask


def assert_equals_scikit_image(array, offset=(0, 0, 0)):
    (box,) = ndimage.find_objects(array.view(np.uint8))
    expected = mask_from_dense(skeletonize(array[box])).translate(offset)
    actual = thin_mask(mask_from_dense(array[box]).translate(offset))
    np.testing.assert_array_equal(actual.edges, expected.edges)


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_equal_scikit_image(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(1, 20), rng.integers(2, 20), rng.integers(2, 140)])
    noise = ndimage.gaussian_filter(rng.random(shape), rng.choice([0, 0.7, 1.5, 3]))
    array = noise >= np.quantile(noise, rng.uniform(0.05, 0.9))
    assert_equals_scikit_image(array, rng.integers(0, 3, 3).tolist())


@pytest.mark.parametrize("slice_count", [1, 2, 61, 62, 63, 64, 123, 124, 125])
def test_rows_that_end_near_a_word_boundary_equal_scikit_image(slice_count):
    rng = np.random.default_rng(slice_count)
    assert_equals_scikit_image(rng.random((5, 6, slice_count)) < 0.8)
    assert_equals_scikit_image(np.ones((3, 5, slice_count), bool))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 2, 2), (4, 4, 9), (1, 9, 8), (9, 1, 8), (9, 8, 1)]
)
def test_boxes_equal_scikit_image(shape):
    assert_equals_scikit_image(np.ones(shape, bool))
