"""Rules that choose post-processing steps from a table of scores.

`scores` is case × structure × `keep_largest_foreground` × shape × filter, as in `score_candidates`,
with higher better and NaN where the metric is undefined.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product

import numpy as np

from segeval.kernels import Bools, Floats, Ints
from segeval.stats.descriptive import compute_nan_mean
from segeval.tuning.candidates import Steps

# The chance that any step passes the test if none helps. It is under 10% to allow for skewed gains.
_FAMILY_LEVEL = 0.07
_SIGN_DRAWS = 1024
_HARMFUL_STATISTIC = -1.5  # a step below this is no longer a hypothesis of the test
_RELATIVE_TOLERANCE = 1e-9  # smaller differences are rounding errors


def select_steps(scores: Floats, patients: Ints, is_allowed: Bools | None = None) -> Steps:
    """Add, round by round, each structure's best step among those that help beyond chance.

    `patients` has each case's patient. A structure that `is_allowed` excludes gets no step.
    """
    totals = _sum_by_patient(scores, patients)
    structure_count, _, shape_count, _ = scores.shape[1:]
    structures = np.arange(structure_count)
    is_allowed = np.ones(structure_count, bool) if is_allowed is None else is_allowed
    foreground, (shapes, filters) = 0, np.zeros((2, structure_count), np.int64)
    while True:
        current = totals[:, structures, foreground, shapes, filters]
        by_shape = totals[:, :, foreground].swapaxes(2, 3)[:, structures, filters]
        by_filter = totals[:, :, foreground][:, structures, shapes]
        gains = _subtract(np.concatenate([by_shape, by_filter], axis=2), current[..., None])
        gains[:, (shapes > 0) | ~is_allowed, :shape_count] = 0
        gains[:, (filters > 0) | ~is_allowed, shape_count:] = 0
        foreground_gains = _subtract(totals[:, structures, 1, shapes, filters], current)
        if (foreground_gains.sum(axis=0) < 0).any() or not foreground_gains[:, is_allowed].any():
            foreground_gains[:] = 0  # it must harm no structure
        hypotheses = np.column_stack([gains.reshape(len(gains), -1), foreground_gains.sum(axis=1)])
        proven_gains = hypotheses.sum(axis=0) * find_significant_gains(hypotheses)
        step_gains = proven_gains[:-1].reshape(gains.shape[1:])
        best_gains = step_gains.max(axis=1)
        if not proven_gains.any():
            return Steps(bool(foreground), tuple(shapes.tolist()), tuple(filters.tolist()))
        if proven_gains[-1] > best_gains.sum() * (1 + _RELATIVE_TOLERANCE):
            foreground = 1
            continue
        for index in np.flatnonzero(best_gains):
            # On a tie, take the first filter, since it leaves the retained components unchanged.
            is_best = step_gains[index] >= best_gains[index] * (1 - _RELATIVE_TOLERANCE)
            if is_best[shape_count:].any():
                filters[index] = is_best[shape_count:].argmax()
            else:
                shapes[index] = is_best.argmax()


def _subtract(totals: Floats, current: Floats) -> Floats:
    differences = totals - current
    return differences * (abs(differences) > _RELATIVE_TOLERANCE * abs(current))


def fill_undefined(scores: Floats, baseline: Floats) -> Floats:
    """Replace NaN in `scores`, case × structure × ..., by the structure's mean in `baseline`.

    A sum of differences from the filled `baseline` then has the sign of the change in the mean.
    """
    means = np.nan_to_num(compute_nan_mean(baseline, axis=0))
    return np.where(np.isnan(scores), means.reshape(-1, *[1] * (scores.ndim - 2)), scores)


def _sum_by_patient(scores: Floats, patients: Ints) -> Floats:
    """Return each patient's contribution to each structure's mean, with patients for cases."""
    baseline = scores[:, :, 0, 0, 0]
    case_counts = np.maximum(np.isfinite(baseline).sum(axis=0), 1)
    order = np.argsort(patients, kind="stable")
    starts = np.unique(patients[order], return_index=True)[1]
    totals = np.add.reduceat(fill_undefined(scores[order], baseline), starts)
    return totals / case_counts[:, None, None, None]


def find_significant_gains(gains: Floats) -> Bools:
    """Return for each column of `gains`, patient × hypothesis, whether its mean is above 0.

    This is a sign-flip test of the studentised sums, with their maximum as the null distribution.
    The chance of any false discovery is therefore about `_FAMILY_LEVEL`, however many columns
    there are and however they depend on each other. Each column's largest loss counts twice.
    """
    norms = np.linalg.norm(gains, axis=0)
    standardised = gains / np.where(norms, norms, 1)
    statistics = standardised.sum(axis=0)
    if not (is_tested := (norms > 0) & (statistics > _HARMFUL_STATISTIC)).any():
        return is_tested
    null_maxima = np.sort((_draw_signs(len(gains)) @ standardised[:, is_tested]).max(axis=1))
    # The test assumes symmetry, but steps tend to gain a little often and to lose much rarely.
    worst_losses = standardised.min(axis=0).clip(max=0)
    statistics = (statistics + worst_losses) / np.sqrt(1 + worst_losses**2)
    p_values = 1 - null_maxima.searchsorted(statistics - _RELATIVE_TOLERANCE) / len(null_maxima)
    return is_tested & (statistics > 0) & (p_values <= _FAMILY_LEVEL)


@lru_cache(maxsize=8)
def _draw_signs(patient_count: int) -> Floats:
    """Return draw × patient signs: all combinations if they are few, else all +1 and random ones."""
    if 2**patient_count <= _SIGN_DRAWS:
        return np.array(list(product((1.0, -1.0), repeat=patient_count)))
    signs = np.random.default_rng(0).choice((1.0, -1.0), (_SIGN_DRAWS, patient_count))
    signs[0] = 1
    return signs


def select_nnunet_steps(scores: Floats, patients: Ints, is_allowed: Bools | None = None) -> Steps:
    """Choose from `SearchSpace.for_nnunet` as nnU-Net does, by the means on these same cases.

    The foreground step must raise the macro mean and lower no structure's. A structure's own step
    must raise its mean, and is not tried if there is only one structure.
    """
    means = compute_nan_mean(scores[:, :, :, 0], axis=0)
    before, after = means[:, 0, 0], means[:, 1, 0]
    foreground = bool(after.mean() > before.mean() and not (after < before).any())
    is_better = (means[:, int(foreground), 1] > means[:, int(foreground), 0]) & (len(means) > 1)
    return Steps(foreground, (0,) * len(means), tuple(is_better.astype(int).tolist()))
