"""Overlap and distance metrics against brute-force oracles."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from segeval.surfaces import nearest
from segeval.surfaces.nearest import compute_nearest_distances
from tests.support import oracle
from tests.support.helpers import make_mask, score_pair
from tests.support.strategies import make_blobs, pairs, seeds, voxel_sizes

METRICS = ["dice", "iou", "precision", "recall", "rve", "nsd"]
METRICS += ["hd", "hd95", "hd50", "hd99.5", "assd", "masd", "rmsd"]


def assert_close(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9, rel=0)


@given(pairs(), st.booleans())
def test_metrics_equal_brute_force(pair, pooled):
    prediction, reference, spacing = pair
    rule = {"percentile_rule": "pooled" if pooled else "max"}
    actual = score_pair(prediction, reference, spacing, metrics=METRICS, surface=rule)
    assert_close(actual, oracle.compute_metrics(prediction, reference, spacing, pooled=pooled))


@given(pairs())
def test_specificity_and_accuracy(pair):
    prediction, reference, spacing = pair
    assume(not reference.all())
    expected = {
        "specificity": (~prediction)[~reference].mean(),
        "accuracy": (prediction == reference).mean(),
    }
    assert_close(score_pair(prediction, reference, spacing, metrics=list(expected)), expected)


@given(seeds, st.tuples(voxel_sizes, voxel_sizes, voxel_sizes), st.sampled_from([1, 3, 60]))
def test_near_and_far_queries_are_exact(seed, spacing, depth):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 90), rng.integers(1, 200), depth)
    queries = rng.random(shape) < rng.choice([3, 100, 3000]) / np.prod(shape)
    queries[0, 0, 0] = True
    target = np.zeros(shape, bool)
    for _ in range(rng.integers(1, 4)):
        part = target[tuple(slice(s := rng.integers(n), s + rng.integers(1, 45)) for n in shape)]
        part[...] = make_blobs(rng, part.shape)
    actual = compute_nearest_distances(make_mask(queries).to_keys(), make_mask(target), spacing)
    expected = oracle.compute_distances(queries.T, target.T, spacing[::-1])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@given(pairs(ndims=[3]), st.permutations([0, 1, 2]), st.sets(st.integers(0, 2)), st.integers(0, 9))
def test_invariant_under_permuting_flipping_and_padding(pair, axes, flips, margin):
    prediction, reference, spacing = pair
    changed = [
        np.pad(np.flip(a.transpose(axes), tuple(flips)), (margin, 2))
        for a in (prediction, reference)
    ]
    actual = score_pair(*changed, [spacing[axis] for axis in axes], metrics=METRICS)
    original = score_pair(prediction, reference, spacing, metrics=METRICS)
    assert_close(actual, {name: original[name] for name in METRICS})


@given(pairs(ndims=[2]), st.integers(0, 2))
def test_single_slice_on_any_axis_is_2d(pair, axis):
    prediction, reference, spacing = pair
    slabs = [np.expand_dims(array, axis) for array in (prediction, reference)]
    actual = score_pair(*slabs, np.insert(spacing, axis, 7.0).tolist(), metrics=METRICS)
    assert_close(actual, oracle.compute_metrics(prediction, reference, spacing))


@given(pairs(), seeds)
def test_ignored_voxels_create_no_surface(pair, seed):
    prediction, reference, spacing = pair
    ignored = make_blobs(np.random.default_rng(seed), prediction.shape)
    valid_masks = [mask & ~ignored for mask in (prediction, reference)]
    borders = [oracle.find_border(mask, ignored) for mask in valid_masks]
    assume(all(border.any() for border in borders))
    actual = score_pair(
        prediction, np.where(ignored, 9, reference), spacing, metrics=METRICS, ignore_label=9
    )
    assert_close(
        actual,
        oracle.compute_overlap_metrics(*valid_masks)
        | oracle.compute_surface_metrics(*borders, spacing),
    )
    accuracy = score_pair(
        prediction, np.where(ignored, 9, reference), spacing, metrics=["accuracy"], ignore_label=9
    )
    assert accuracy["accuracy"] == pytest.approx((prediction == reference)[~ignored].mean())


def test_distances_are_lazy_and_cached(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "segeval.surfaces.distances.compute_layer_distances",
        lambda *arguments: calls.append(1) or nearest.compute_layer_distances(*arguments),
    )
    prediction, reference = np.eye(9, dtype=bool), np.eye(9, k=2, dtype=bool)
    score_pair(prediction, reference, metrics=["dice", "rve"])
    assert not calls
    score_pair(prediction, reference, metrics=METRICS)
    assert len(calls) == 2  # one for each direction


@given(seeds, st.sampled_from([0.02, 0.4]))
def test_many_runs_and_distant_faces_are_exact(seed, density):
    rng, spacing = np.random.default_rng(seed), (0.7, 1.1, 2.0)
    target, queries = np.zeros((2, 120, 50, 4), bool)
    target[:70, :3] = rng.random((70, 3, 4)) < density
    target[0, 0, 0], queries[rng.integers(60) :: rng.integers(1, 9), :, 1] = True, True
    actual = compute_nearest_distances(make_mask(queries).to_keys(), make_mask(target), spacing)
    expected = oracle.compute_distances(queries.T, target.T, spacing[::-1])
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


@given(seeds, st.sampled_from([(2.5, 0.8, 0.9), (6.0, 1.0, 0.5)]))
def test_thick_slices_on_the_first_axis_are_exact(seed, spacing):
    rng = np.random.default_rng(seed)
    queries, target = (rng.random((12, 30, 40)) < density for density in (0.1, 0.05))
    target[:, rng.integers(3, 30) :] = False
    keys = make_mask(queries).to_keys()
    expected = oracle.compute_distances(queries.T, target.T, spacing[::-1])
    actual = compute_nearest_distances(keys, make_mask(target), spacing)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
