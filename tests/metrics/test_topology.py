"""Betti numbers and their error metrics."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import euler_number

from segeval.masks.components import compute_betti_numbers
from tests.support.helpers import CUBE, EMPTY, make_mask, score_pair
from tests.support.strategies import seeds

BETTI_METRICS = ["betti0_error", "betti1_error", "betti2_error"]


@given(seeds, st.sampled_from([(7, 6, 5), (9, 8, 1), (1, 7, 9)]), st.floats(0.1, 0.9))
def test_betti_numbers_equal_dense_oracle(seed, shape, density):
    mask = np.random.default_rng(seed).random(shape) < density
    padded = np.pad(mask, 1)
    pieces, cavities = ndimage.label(padded, np.ones((3, 3, 3)))[1], ndimage.label(~padded)[1] - 1
    expected = pieces, pieces + cavities - euler_number(padded, 3), cavities
    assert compute_betti_numbers(make_mask(mask.view(np.uint8))) == expected


def test_each_topological_defect_is_one_error():
    reference = np.zeros((13, 13, 13), np.uint8)
    reference[1:4, 1:10, 1:10] = reference[6:11, 1:6, 1:6] = 1
    reference[1:4, 4:7, 4:7] = reference[8, 3, 3] = 0
    prediction = reference.copy()
    prediction[1:4, 5, 1:4], prediction[8, 3, 3], prediction[11, 11, 11] = 0, 1, 1
    assert [
        score_pair(prediction, reference, metrics=BETTI_METRICS)[name] for name in BETTI_METRICS
    ] == [1, 1, 1]
    assert [score_pair(EMPTY, CUBE, metrics=BETTI_METRICS)[name] for name in BETTI_METRICS] == [
        1,
        0,
        0,
    ]


def test_hole_in_2d_image_is_tunnel():
    disc = np.ones((5, 5), np.uint8)
    ring = disc.copy()
    ring[2, 2] = 0
    assert [score_pair(ring, disc, metrics=BETTI_METRICS)[name] for name in BETTI_METRICS] == [
        0,
        1,
        0,
    ]
