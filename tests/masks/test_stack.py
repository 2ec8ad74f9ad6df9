"""Scoring structures as stacks, and in threads, gives the brute-force values."""

from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.masks.mask import MAX_AXIS_LENGTH, Mask, pack_key
from segeval.masks.stack import MaskStack, split_into_stacks
from segeval.threads import get_thread_count, map_in_threads, use_threads
from tests.support import oracle
from tests.support.helpers import make_mask
from tests.support.strategies import seeds


@given(seeds, st.integers(1, 6))
def test_layers_keep_their_voxels(seed, size):
    rng = np.random.default_rng(seed)
    arrays = [rng.random((4, 3, 5)) < rng.choice([0, 0.3, 1]) for _ in range(size)]
    masks = [make_mask(array) for array in arrays]
    ((_, depth),) = split_into_stacks([(mask, Mask()) for mask in masks])
    stack = MaskStack.from_masks(masks, depth)
    assert stack.measure_layers()[:, 0].tolist() == [array.sum() for array in arrays]
    for layer, array in zip(stack.to_masks(), arrays, strict=True):
        assert np.array_equal(layer.to_dense((0, 0, 0), array.shape), array)


def test_stack_is_split_at_the_slice_limit():
    key = pack_key(0, 0, MAX_AXIS_LENGTH // 3)
    pairs = [(Mask(np.array([key, key + 1])), Mask())] * 5
    assert [(part.start, part.stop) for part, _ in split_into_stacks(pairs)] == [
        (0, 2),
        (2, 4),
        (4, 5),
    ]


@given(
    seeds,
    st.sampled_from([(9, 8, 7), (12, 11), (5, 150, 3)]),
    st.sampled_from([1, 300, 1 << 15]),
    st.sampled_from([1, 3]),
)
def test_stacked_structures_equal_brute_force(seed, shape, max_edges, thread_count):
    rng = np.random.default_rng(seed)
    spacing = rng.choice([0.4, 1.0, 3.0], len(shape)).tolist()
    # Labels touch the first and last slice, and the rare ones are far apart or on one side only.
    prediction, reference = rng.choice(6, (2, *shape), p=[0.3, 0.6, 0.09, 0.006, 0.002, 0.002])
    with (
        mock.patch("segeval.masks.stack.MAX_STACK_EDGES", max_edges),
        mock.patch("segeval.metrics.batch.MAX_STACK_EDGES", 4 * max_edges),
        mock.patch("segeval.api.arrays.count_cores", lambda: thread_count),
        mock.patch("segeval.surfaces.distances._MIN_THREADED_EDGES", 0),
    ):
        scores = segeval.evaluate(prediction, reference, spacing, {"structures": [1, 2, 3, 4, 5]})
    for label in range(1, 6):
        p, r, row = prediction == label, reference == label, scores[str(label)]
        assert (row["tp"], row["fp"], row["fn"]) == ((p & r).sum(), (p & ~r).sum(), (r & ~p).sum())
        if p.any() and r.any():
            borders = oracle.find_border(p), oracle.find_border(r)
            sides = [oracle.compute_distances(*pair, spacing) for pair in (borders, borders[::-1])]
            assert row["hd95"] == approx(max(np.percentile(side, 95) for side in sides))
            assert row["assd"] == approx(np.concatenate(sides).mean())


def test_threads_keep_order_and_raise_the_earliest_error():
    with use_threads(4):
        assert map_in_threads(lambda item: (item, get_thread_count()), [1, 2]) == [(1, 2), (2, 2)]
        with pytest.raises(KeyError, match="first"):
            map_in_threads({}.__getitem__, ["first", "second"])
    assert get_thread_count() == 1


def test_deep_copy_of_a_used_protocol_gives_the_same_scores():
    rng = np.random.default_rng(0)
    arrays = rng.random((8, 8, 8), np.float32), rng.integers(0, 2, (8, 8, 8))
    protocol = segeval.Protocol(
        metrics=["soft_dice"], prediction={"kind": "probabilities"}, structures={"a": 1}
    )
    expected = segeval.evaluate(*arrays, (1, 1, 1), protocol)
    assert segeval.evaluate(*arrays, (1, 1, 1), deepcopy(protocol)) == expected
