"""Cross-validation by patient of the choice of a model or ensemble, and of its steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segeval.kernels import Bools, Floats, Ints
from segeval.stats.descriptive import compute_nan_mean
from segeval.tuning.candidates import Steps
from segeval.tuning.selection import fill_undefined

_MAX_FOLDS = 10
_MAX_PATIENTS_LEFT_OUT_SINGLY = 15


def assign_folds(patients: Ints, given_folds: Sequence[str] | None) -> tuple[Ints, bool]:
    """Return each case's fold index, and whether these are `given_folds`.

    They are, if there are several, and each case has one, and no patient has two. Otherwise patients
    are dealt in turn to `_MAX_FOLDS` folds, or each of a few patients is a fold.
    """
    patient_count = int(patients.max()) + 1
    if given_folds and all(given_folds) and len(set(given_folds)) > 1:
        folds = np.unique(given_folds, return_inverse=True)[1]
        if len(set(zip(patients.tolist(), folds.tolist(), strict=True))) == patient_count:
            return folds, True
    is_small = patient_count <= _MAX_PATIENTS_LEFT_OUT_SINGLY
    return patients % (patient_count if is_small else _MAX_FOLDS), False


class Choice(NamedTuple):
    """A model or ensemble, by its index among the sources, with its post-processing."""

    source_index: int
    steps: Steps


def compute_macro_mean(scores: Floats) -> float:
    """Return the mean over structures of the means over cases, or NaN if nothing is defined."""
    return float(compute_nan_mean(compute_nan_mean(scores, axis=0), axis=0))


@dataclass
class CrossValidation:
    """Makes choices without the cases of some folds. The first `model_count` sources are single models."""

    scores: Sequence[Floats]  # by source, as `select_steps` takes them
    model_count: int
    patients: Ints
    folds: Ints
    select: Callable[[Floats, Ints, Bools | None], Steps]
    is_signed: bool = False  # a miss has no score, and must not rank above a case that has one
    _steps: dict[tuple[int, frozenset[int]], Steps] = field(default_factory=dict)

    @property
    def fold_indices(self) -> list[int]:
        return sorted(set(self.folds.tolist()))

    @cached_property
    def _worst_scores(self) -> Floats:
        """The lowest score of any source and candidate, as case × structure × 1 × 1 × 1."""
        return np.fmin.reduce(
            [np.fmin.reduce(scores, axis=(2, 3, 4), keepdims=True) for scores in self.scores]
        )

    def get_scores(self, source_index: int, excluded_folds: frozenset[int] = frozenset()) -> Floats:
        """Return the scores of a source, with a substitute for each miss if `is_signed`.

        The substitute is the structure's worst score outside `excluded_folds`, or in the same case.
        """
        scores = self.scores[source_index]
        if not self.is_signed:
            return scores
        is_used = ~np.isin(self.folds, list(excluded_folds))
        worst = np.fmin.reduce(self._worst_scores[is_used], initial=np.inf)
        return np.where(np.isnan(scores), np.minimum(self._worst_scores, worst), scores)

    def _select_steps(self, source_index: int, excluded_folds: frozenset[int]) -> Steps:
        if (key := (source_index, excluded_folds)) not in self._steps:
            scores = self.get_scores(source_index, excluded_folds)
            is_used = ~np.isin(self.folds, list(excluded_folds))
            self._steps[key] = (
                self.select(scores[is_used], self.patients[is_used], None)
                if is_used.any()
                else Steps.without_steps(scores.shape[1])
            )
        return self._steps[key]

    def score_held_out(
        self, source_index: int, excluded_folds: frozenset[int] = frozenset()
    ) -> Floats:
        """Return case × structure scores under steps that were selected without the case's fold.

        The cases of `excluded_folds` take no part, and are NaN.
        """
        scores = self.get_scores(source_index, excluded_folds)
        held_out = np.full(scores.shape[:2], np.nan)
        for fold in set(self.fold_indices) - excluded_folds:
            steps = self._select_steps(source_index, excluded_folds | {fold})
            held_out[self.folds == fold] = steps.get_scores(scores[self.folds == fold])
        return held_out

    def _select_source(self, excluded_folds: frozenset[int]) -> int:
        """Return the source with the best held-out mean outside `excluded_folds`, the first on a tie."""
        if len(self.scores) == 1:
            return 0
        return _find_best([self.score_held_out(i, excluded_folds) for i in range(len(self.scores))])

    def choose_without_fold(self, fold: int) -> Choice:
        source_index = self._select_source(frozenset([fold]))
        return Choice(source_index, self._select_steps(source_index, frozenset([fold])))

    def choose_model_without_fold(self, fold: int) -> int:
        """Return the single model with the best mean outside `fold`, without post-processing."""
        models = [self.get_scores(index, frozenset([fold])) for index in range(self.model_count)]
        return _find_best([scores[self.folds != fold, :, 0, 0, 0] for scores in models])

    def choose_final(self) -> Choice:
        """Choose from all cases. A structure gets steps only if its held-out mean has gained."""
        source_index = self._select_source(frozenset())
        scores = self.get_scores(source_index)
        baseline = scores[:, :, 0, 0, 0]
        after, before = (
            fill_undefined(s, baseline) for s in (self.score_held_out(source_index), baseline)
        )
        return Choice(
            source_index, self.select(scores, self.patients, (after - before).sum(axis=0) > 0)
        )


def _find_best(scores_by_source: Sequence[Floats]) -> int:
    means = np.array(list(map(compute_macro_mean, scores_by_source)))
    return int(np.where(np.isnan(means), -np.inf, means).argmax())


def compute_gain_interval(before: Floats, after: Floats, patients: Ints) -> tuple[float, float]:
    """Return the 95% t interval of the change in the macro mean of two case × structure tables.

    Patients are the independent units. With only one, the bounds are NaN.
    """
    from scipy.special import stdtrit

    def compute_influences(scores: Floats) -> Floats:
        counts = np.isfinite(scores).sum(axis=0)
        residuals = np.nan_to_num(scores - compute_nan_mean(scores, axis=0)) / np.maximum(counts, 1)
        return np.bincount(patients, residuals.sum(axis=1)) / max(int(np.count_nonzero(counts)), 1)

    influences = compute_influences(after) - compute_influences(before)
    if (count := len(influences)) < 2:
        return np.nan, np.nan
    margin = stdtrit(count - 1, 0.975) * np.sqrt(count / (count - 1) * (influences**2).sum())
    change = compute_macro_mean(after) - compute_macro_mean(before)
    return change - margin, change + margin
