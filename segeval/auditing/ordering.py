"""The order of an ensemble's predictions by disagreement, and its risk–coverage curve."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from segeval.auditing.features import CohortFeatures
from segeval.kernels import Floats


class RankedPrediction(NamedTuple):
    """One row of predictions.csv, without its rank."""

    case: str
    structure: str
    disagreement: float  # 1 − the mean Dice of all pairs of models
    dice: float | None  # the models' mean with the reference, if there is one


class RiskCoverage(NamedTuple):
    """The columns of risk_coverage.csv. Risk is the mean of 1 − Dice over the unchecked rows."""

    coverage: Floats  # the fraction of rows that is left unchecked, ascending to 1
    risk: Floats  # if those with the most disagreement are checked
    best_risk: Floats  # if those with the lowest Dice were checked


def list_predictions(features: CohortFeatures, *, has_references: bool) -> list[RankedPrediction]:
    """List each row of `features` that at least two models have."""
    agreement = features.stack("pairwise_dice")
    names, has_dice = features.structure_names, has_references & ~np.isnan(features.dice)
    return [
        RankedPrediction(
            features.case_names[row],
            names[column],
            1 - agreement.item(row, column),
            features.dice.item(row, column) if has_dice[row, column] else None,
        )
        for row, column in np.argwhere(~np.isnan(agreement)).tolist()
    ]


def compute_risk_coverage(predictions: Iterable[RankedPrediction]) -> RiskCoverage | None:
    """Return the curve of the `predictions` that have a Dice, or None if none has.

    Rows of equal disagreement each get their mean risk, so their order has no effect.
    """
    known = [(p.disagreement, 1 - p.dice) for p in predictions if p.dice is not None]
    if not known:
        return None
    disagreements, risks = np.array(known).T
    _, groups, sizes = np.unique(disagreements, return_inverse=True, return_counts=True)
    ordered_risks = np.repeat(np.bincount(groups, risks) / sizes, sizes)
    counts = np.arange(1, len(risks) + 1)
    return RiskCoverage(
        counts / len(risks), ordered_risks.cumsum() / counts, np.sort(risks).cumsum() / counts
    )
