"""Paired significance tests and multiple-testing correction."""

from __future__ import annotations

from functools import lru_cache
from math import comb, erfc, sqrt

import numpy as np

from segeval.kernels import Floats, Ints

_MAX_EXACT_DIFFERENCES = 50


def compute_patient_means(values: Floats, patients: Ints | None) -> Floats:
    """Average per-case `values` by the indices in `patients`. If that is None, return `values`."""
    if patients is None:
        return values
    _, patient_indices, case_counts = np.unique(patients, return_inverse=True, return_counts=True)
    return np.bincount(patient_indices, values) / case_counts


def compute_wilcoxon_p(differences: Floats, patients: Ints | None = None) -> float:
    """Return the two-sided Wilcoxon signed-rank p-value of the per-case `differences`.

    They are averaged per patient, and zeros are dropped. The p-value is exact for up to
    `_MAX_EXACT_DIFFERENCES` differences, and a normal approximation above that.
    """
    differences = compute_patient_means(differences, patients)
    differences = differences[differences != 0]
    if not len(differences):
        return 1.0
    _, unique_indices, tie_counts = np.unique(
        np.abs(differences), return_inverse=True, return_counts=True
    )
    # Ranks are doubled, so that the mid-rank of a tie is an integer.
    ranks = (2 * tie_counts.cumsum() - tie_counts + 1)[unique_indices]
    min_rank_sum = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    if len(ranks) <= _MAX_EXACT_DIFFERENCES:
        return min(
            1.0, 2 * float(_compute_signed_rank_cdf(tuple(sorted(ranks.tolist())))[min_rank_sum])
        )
    std = sqrt(np.square(ranks, dtype=float).sum()) / 2
    return erfc((ranks.sum() / 2 - min_rank_sum) / std / sqrt(2))


@lru_cache(maxsize=256)
def _compute_signed_rank_cdf(ranks: tuple[int, ...]) -> Floats:
    """Return the null CDF of the rank sum, where each of `ranks` is included with probability 1/2."""
    subset_counts = np.zeros(sum(ranks) + 1)
    subset_counts[0] = 1
    for rank in ranks:
        subset_counts[rank:] = subset_counts[rank:] + subset_counts[:-rank]
    return subset_counts.cumsum() / 2.0 ** len(ranks)


def adjust_holm(p_values: Floats) -> Floats:
    """Return the Holm-Bonferroni adjusted `p_values`."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def compute_aligned_rank_p(a: Floats, b: Floats) -> float:
    """Return the Hodges-Lehmann aligned-rank p-value for run × patient scores `a` and `b`.

    The run counts may differ. Scores are centred per patient and ranked jointly. Under the null
    hypothesis, a patient's ranks are exchangeable between the models.
    """
    from scipy.stats import rankdata

    scores = np.vstack([a, b])
    scores = scores[:, np.ptp(scores, axis=0) > 0]
    if not scores.size:
        return 1.0
    ranks = rankdata(scores - scores.mean(axis=0)).reshape(scores.shape)
    excess = ranks[: len(a)].sum() - len(a) * ranks.mean(axis=0).sum()
    variance = len(a) * len(b) / len(scores) * ranks.var(axis=0, ddof=1).sum()
    # The normal approximation must not fall below the probability of a single permutation.
    min_p = float(comb(len(scores), len(a))) ** -scores.shape[1]
    return max(erfc(abs(excess) / sqrt(2 * variance)), min_p)
