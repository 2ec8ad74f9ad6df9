"""The signals that compare a reference mask with held-out predictions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from segeval.aggregation.formatting import format_length
from segeval.analysis.error_types import ErrorType
from segeval.auditing.disagreement import Difference
from segeval.auditing.features import (
    MIN_AGREEMENT_GAP,
    MIN_CONFIDENT_FRACTION,
    MIN_DICE_CASES,
    MIN_DICE_Z,
    CohortFeatures,
)
from segeval.auditing.flags import MAX_PREVALENCE, MIN_CASES, Flag, Signal
from segeval.auditing.outliers import estimate_distribution

# A fraction above the first counts if it is unusual, and one above the second in any cohort.
_CONFIDENT_FRACTIONS, _FRACTION_SD_FLOOR = (MIN_CONFIDENT_FRACTION, 0.5), 0.03
# By error type: the fault of the reference if only the prediction has the voxels, and if only it has.
_FAULTS = {
    ErrorType.CONFUSION: ("has it as {}", "has it where {} is predicted"),
    ErrorType.ISLAND: ("lacks a component", ""),
    ErrorType.MISSED_COMPONENT: ("", "has a component that is not predicted"),
    ErrorType.HOLE: ("has a cavity", "fills a predicted cavity"),
    ErrorType.END: ("ends earlier", "continues further"),
    ErrorType.BOUNDARY: ("is thinner", "is thicker"),
    ErrorType.REGION: ("lacks a region", "has a region that is not predicted"),
}


def flag_predictions(features: CohortFeatures) -> Iterator[Flag]:
    """Yield the flags of these signals."""
    yield from _flag_dice(features)
    yield from _flag_truncations(features)
    yield from _flag_confident_regions(features)


def _describe_difference(difference: Difference, features: CohortFeatures) -> str:
    fault = _FAULTS[difference.error_type][not difference.is_predicted]
    return (
        f"The reference {fault.format(features.structures.get(difference.other_structure or ''))} "
        f"({difference.error_type.display_name}, {difference.fraction:.0%} of the difference)."
    )


def _flag_dice(features: CohortFeatures) -> Iterator[Flag]:
    for row, case in enumerate(features.cases):
        for column, difference in case.differences.items():
            dice, pairwise = features.dice[row, column], case.pairwise_dice[column]
            if pairwise - dice >= MIN_AGREEMENT_GAP:
                signal, strength = Signal.MODELS_AGREE, (pairwise - dice) / MIN_AGREEMENT_GAP
                reason = (
                    f"The models' Dice is {pairwise:.2f} with each other and {dice:.2f} with it."
                )
            else:
                usual = features.usual_dice[column]
                signal, strength = (
                    Signal.LOW_DICE,
                    (usual - dice) / (usual - features.dice_limits[column]),
                )
                reason = f"Its Dice is {dice:.2f}, and the median is {usual:.2f}."
            reason += f" {_describe_difference(difference, features)}"
            yield Flag(row, column, signal, strength, reason, difference.voxel)


def _flag_truncations(features: CohortFeatures) -> Iterator[Flag]:
    """Flag each truncation that several models agree on, or that is rare for one model."""
    counts = Counter(column for case in features.cases for column in case.truncations)
    is_present = np.stack([case.shapes["count"] > 0 for case in features.cases])
    other_counts = np.count_nonzero(is_present & (features.model_counts > 0), axis=0) - 1
    for row, case in enumerate(features.cases):
        for column, (length, reference_length, limit, voxel) in case.truncations.items():
            similar_count, other_count = counts[column] - 1, other_counts[column]
            has_several = features.model_counts[row, column] > 1
            if has_several or (
                other_count + 1 >= MIN_CASES[Signal.MISSING]
                and similar_count <= MAX_PREVALENCE * other_count
            ):
                reason = (
                    f"It is {format_length(reference_length, features.unit)} long, and "
                    f"{'every model continues at least' if has_several else 'the model continues'} "
                    f"{format_length(length, features.unit)} beyond one end; {similar_count:,} of "
                    f"{other_count:,} other cases end so early."
                )
                yield Flag(row, column, Signal.TRUNCATED, length / limit, reason, voxel)


def _flag_confident_regions(features: CohortFeatures) -> Iterator[Flag]:
    fractions = features.stack("confident_fraction")
    median, deviation = estimate_distribution(fractions, _FRACTION_SD_FLOOR, MIN_DICE_CASES)
    limits = np.nan_to_num(median + MIN_DICE_Z * deviation, nan=1).clip(*_CONFIDENT_FRACTIONS)
    for row, column in np.argwhere(fractions >= limits).tolist():
        difference = features.cases[row].confident_differences[column]
        usual = "" if np.isnan(median[column]) else f", and the median is {median[column]:.0%}"
        reason = (
            f"The probabilities confidently contradict {fractions[row, column]:.0%} of it{usual}. "
            f"{_describe_difference(difference, features)}"
        )
        strength = fractions[row, column] / limits[column]
        yield Flag(row, column, Signal.CONFIDENT, strength, reason, difference.voxel)
