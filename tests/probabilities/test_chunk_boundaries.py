"""Probability maps that span several slabs, against dense NumPy expressions."""

import numpy as np
import pytest

import segeval
from segeval.masks.encoding import SLAB_BYTES
from segeval.metrics.calibration_histogram import MAX_VOXEL_LOSS, CalibrationHistogram

SLAB_VOXELS = SLAB_BYTES // 4


@pytest.mark.parametrize(
    ("start", "stop"),
    [(0, 5), (9, SLAB_VOXELS), (SLAB_VOXELS, SLAB_VOXELS + 1), (SLAB_VOXELS - 3, 4 * SLAB_VOXELS)],
)
def test_foreground_that_ends_at_a_slab_boundary_is_thresholded_exactly(start, stop):
    shape = (SLAB_VOXELS // 256, 256, 4)
    flat = np.full(4 * SLAB_VOXELS, 0.5, np.float32)  # equal to the threshold, so background
    flat[start:stop] = 0.75
    probabilities = flat.reshape(shape, order="F")
    protocol = {"prediction": {"kind": "probabilities"}, "metrics": ["dice"]}
    reference = (probabilities > 0.5).astype(np.uint8)
    assert segeval.evaluate(probabilities, reference, (1, 1, 1), protocol)["1"]["dice"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_histogram_equals_dense_sums_where_products_underflow(seed):
    rng, bin_count, size = np.random.default_rng(seed), 8, 20_000
    values = rng.choice([0, 1e-4, 0.125, 0.3, 1], size, p=[0.3, 0.3, 0.1, 0.1, 0.2])
    boundaries = np.sort(rng.choice(np.arange(1, size), 6, replace=False))
    histogram = CalibrationHistogram(bin_count)
    histogram.add(values, 0, [np.concatenate([[0], boundaries, [size]]), boundaries])
    is_positive = boundaries.searchsorted(np.arange(size), side="right") % 2
    for outcome in (0, 1):
        p = values[is_positive == outcome]
        bins = np.maximum(np.ceil(p * bin_count) - 1, 0).astype(int)
        losses = -np.log(np.maximum(p if outcome else 1 - p, np.exp(-MAX_VOXEL_LOSS)))
        assert histogram.counts[outcome].tolist() == np.bincount(bins, None, bin_count).tolist()
        assert histogram.totals[outcome] == pytest.approx(np.bincount(bins, p, bin_count))
        assert histogram.squared_errors[outcome] == pytest.approx(((p - outcome) ** 2).sum())
        assert histogram.losses[outcome] == pytest.approx(losses.sum())
