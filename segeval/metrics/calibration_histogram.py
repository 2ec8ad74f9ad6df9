"""Histograms of a probability map for calibration metrics. All sums are float64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import exp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.kernels import Floats, FloatsOut, Ints, helper, kernel

MAX_VOXEL_LOSS = 100.0  # the cap on one voxel's log loss, as in PyTorch's binary cross-entropy
_MIN_PROBABILITY = exp(-MAX_VOXEL_LOSS)
_MIN_PRODUCT = 1e-250  # one more factor of `_MIN_PROBABILITY` cannot underflow
_LANE_COUNT = 128
# The offsets in the kernel's scratch array of each lane's three accumulators.
_TOTAL, _SQUARED_ERROR, _PRODUCT = range(0, 3 * _LANE_COUNT, _LANE_COUNT)


class CalibrationHistogram:
    """Binned statistics of one probability map, with `bins` bins of equal width.

    `counts` (voxels) and `totals` (probability sums) have shape (2, bins), and `squared_errors` and
    `losses` (log loss sums) have shape (2,). Row 0 holds the negative voxels and row 1 the
    positive. `add` does not compute `auroc` and `average_precision`; they are NaN until the caller
    assigns them.
    """

    def __init__(self, bins: int) -> None:
        self._sums = np.zeros((2, 2 * bins + 2))
        self.counts, self.totals = self._sums[:, :bins], self._sums[:, bins:-2]
        self.squared_errors, self.losses = self._sums[:, -2], self._sums[:, -1]
        self.auroc = self.average_precision = np.nan

    def add(self, values: NDArray[Any], start: int, edges: Sequence[Ints]) -> None:
        """Accumulate the 1-D probabilities `values`, which begin at flat voxel index `start`.

        `edges` holds two arrays of sorted run boundaries (start, stop, start, ...): those of the
        negative voxels, then those of the positive voxels. Voxels in neither are skipped.
        """
        values = values.astype(float, copy=False)
        bin_edges = _compute_bin_edges(self.counts.shape[1])
        bounds = start, start + len(values)
        for is_positive, class_edges in enumerate(edges):
            first, stop = class_edges.searchsorted(bounds, side="right").tolist()
            if first < stop or first % 2:
                runs = class_edges[first - first % 2 : stop + stop % 2]
                _accumulate_histogram(
                    values, start, runs, bin_edges, bool(is_positive), np.empty(3 * _LANE_COUNT),
                    self._sums[is_positive],
                )  # fmt: skip

    @property
    def size(self) -> float:
        """The number of accumulated voxels."""
        return float(self.counts.sum())

    def average_per_voxel(self, total: float) -> float:
        """Return `total` divided by the voxel count, or 0 if the histogram is empty."""
        return float(total) / self.size if self.size else 0.0

    @property
    def gaps(self) -> Floats:
        """The absolute difference, per bin, between the probability sum and the positive voxel count."""
        return np.abs(self.totals.sum(axis=0) - self.counts[1])

    @property
    def ece(self) -> float:
        """The expected calibration error: the sum of `gaps` divided by the voxel count."""
        return self.average_per_voxel(self.gaps.sum())


@lru_cache
def _compute_bin_edges(bins: int) -> Floats:
    """Return `bins + 1` edges rounded to float32, so that a float32 0.2 lies exactly on edge 0.2."""
    return (np.arange(bins + 1) / bins).astype(np.float32).astype(float)


@helper
def _clip_probability(p: float) -> float:
    """Return `p` clipped to [0, 1]. Unlike `min` and `max`, this form vectorises."""
    p = p if p > 0.0 else 0.0
    return p if p < 1.0 else 1.0


@helper
def _accumulate_upper_bins(values: Floats, bin_edges: Floats, sums: FloatsOut) -> None:
    """Add the `values` above the first bin to the counts and probability sums in `sums`."""
    bins = len(bin_edges) - 1
    for value in values:
        p = _clip_probability(value)
        if p > bin_edges[1]:
            bin_index = min(int(p * bins), bins - 1)
            bin_index -= p <= bin_edges[bin_index]
            sums[np.uint64(bin_index)] += 1
            sums[np.uint64(bins + bin_index)] += p


@helper
def _flush_products(lanes: FloatsOut) -> float:
    """Reset each lane's product to 1, and return the sum of their negative logarithms."""
    loss = 0.0
    for lane in range(_PRODUCT, _PRODUCT + _LANE_COUNT):
        loss -= np.log(lanes[lane])
        lanes[lane] = 1.0
    return loss


@kernel
def _accumulate_histogram(
    values: Floats,
    start: int,
    runs: Ints,
    bin_edges: Floats,
    is_positive: bool,
    lanes: FloatsOut,
    sums: FloatsOut,
) -> None:
    """Add the `values` inside `runs`, clipped to [0, 1], to `sums` in place.

    `runs` holds sorted, disjoint, half-open `(start, stop)` flat indices, which may extend beyond
    `values`. `values[0]` is at flat index `start`, and no value may be NaN. `is_positive` is the
    true class of all those voxels. `bin_edges` has `bins + 1` ascending entries from 0 to 1, and
    each bin includes its upper edge.

    `sums` must have `2 * bins + 2` entries: the bin counts, the bin probability sums, the squared
    error and the log loss, in that order. `lanes` is scratch space of `3 * _LANE_COUNT` entries.
    """
    bins = len(bin_edges) - 1
    # The first bin, which holds most voxels, and the errors are summed in independent lanes, which
    # vectorises. Probabilities are multiplied until close to underflow before a logarithm is taken.
    for lane in range(_LANE_COUNT):
        lanes[_TOTAL + lane], lanes[_SQUARED_ERROR + lane], lanes[_PRODUCT + lane] = 0.0, 0.0, 1.0
    first_bin_edge, loss = bin_edges[1], 0.0
    for run in range(len(runs) // 2):
        stop = min(runs[2 * run + 1] - start, len(values))
        for first in range(max(runs[2 * run] - start, 0), stop, _LANE_COUNT):
            block = values[first : min(first + _LANE_COUNT, stop)]
            first_bin_count = underflow_count = 0
            for lane in range(len(block)):
                p = _clip_probability(block[lane])
                first_bin_count += p <= first_bin_edge
                lanes[np.uint64(_TOTAL + lane)] += p if p <= first_bin_edge else 0.0
                p_correct, error = (p, 1 - p) if is_positive else (1 - p, p)
                lanes[np.uint64(_SQUARED_ERROR + lane)] += error * error
                product = lanes[np.uint64(_PRODUCT + lane)]
                product *= p_correct if p_correct > _MIN_PROBABILITY else _MIN_PROBABILITY
                lanes[np.uint64(_PRODUCT + lane)] = product
                underflow_count += product < _MIN_PRODUCT
            sums[0] += first_bin_count
            if first_bin_count < len(block):
                _accumulate_upper_bins(block, bin_edges, sums)
            if underflow_count:
                loss += _flush_products(lanes)
    for lane in range(_LANE_COUNT):
        sums[bins] += lanes[_TOTAL + lane]
        sums[2 * bins] += lanes[_SQUARED_ERROR + lane]
    sums[2 * bins + 1] += loss + _flush_products(lanes)


@dataclass(frozen=True)
class Calibration:
    """The histograms from which one structure's calibration metrics are computed."""

    one_vs_rest: CalibrationHistogram  # the structure against everything else
    classes: Sequence[CalibrationHistogram] = ()  # one per class of the case, background first
    top_label: CalibrationHistogram | None = None  # of each voxel's highest class probability
