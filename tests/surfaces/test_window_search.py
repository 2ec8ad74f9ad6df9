"""Nearest distances at the limits of the window search, against SciPy's distance transform."""

import numpy as np
import pytest
from scipy import ndimage

from segeval.masks.labelled import mask_from_dense
from segeval.masks.stack import MaskStack, compute_layer_depth
from segeval.surfaces.nearest import compute_layer_distances, compute_nearest_distances

SPACINGS = [(1, 1, 1), (0.3, 2.0, 3.0), (5.0, 0.4, 0.7), (0.9, 1.1, 0.01), (0.8, 0.02, 4.0)]


def make_target(rng, shape):
    """Return a few random voxels and one run that spans several words, inside a random box."""
    target = np.zeros(shape, bool)
    box = target[tuple(slice(rng.integers(n), None) for n in shape)]
    box[...] = rng.random(box.shape) < rng.choice([0, 0.001, 0.05])
    box[: rng.integers(1, 100), rng.integers(box.shape[1]), rng.integers(box.shape[2])] = True
    return target


@pytest.mark.parametrize("spacing", SPACINGS)
@pytest.mark.parametrize("shape", [(140, 50, 1), (100, 30, 3), (70, 24, 60)])
@pytest.mark.parametrize("query_density", [0.002, 1])
def test_distances_equal_the_distance_transform(spacing, shape, query_density):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        target, queries = make_target(rng, shape), rng.random(shape) < query_density
        actual = compute_nearest_distances(
            mask_from_dense(queries).to_keys(), mask_from_dense(target), tuple(map(float, spacing))
        )
        expected = ndimage.distance_transform_edt(~target, spacing).T[queries.T]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_layers_of_a_stack_do_not_affect_each_other(seed):
    rng, shape, spacing = np.random.default_rng(seed), (50, 20, 4), (0.7, 1.1, 0.5)
    targets = [make_target(rng, shape) for _ in range(6)]
    all_voxels = mask_from_dense(np.ones(shape, bool))
    depth = compute_layer_depth(int(all_voxels.edges[-1]))
    stack = MaskStack.from_masks(list(map(mask_from_dense, targets)), depth)
    keys = MaskStack.from_masks([all_voxels] * len(targets), depth).mask.to_keys()
    actual = compute_layer_distances(
        keys, stack.find_layer_offsets(keys), stack.mask, stack.measure_layers(), spacing, depth
    )
    expected = [ndimage.distance_transform_edt(~target, spacing).T for target in targets]
    np.testing.assert_allclose(actual, np.ravel(expected), rtol=0, atol=1e-9)
