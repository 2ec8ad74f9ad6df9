"""Per-lesion confidences and cohort-level detection curves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segeval.kernels import Floats
from segeval.metrics.pair import Intermediate, Pair, map_over_pairs
from segeval.metrics.settings import ScoringSettings

UNDETECTED = -1.0  # the confidence of an undetected lesion or case, below any probability
_ABOVE_MAX_CONFIDENCE = 2.0


def _compute_confidences(pair: Pair) -> Floats:
    """Return each predicted lesion's maximum probability, or ones if there is no probability map."""
    lesions = pair.lesions.prediction
    if not pair.confidences:
        return np.ones(len(lesions.ids))
    return pair.confidences.merge_voxels().compute_max_per_label(lesions.runs, len(lesions.ids))


def _describe_confidences(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    yield "A lesion's confidence is its highest probability, and a case's that of its surest lesion."


def _collect_detections(pair: Pair) -> Floats:
    """Return a row of `(confidence, reference lesions, false positives, cases)` per confidence.

    Unmatched reference lesions and the case itself are counted at confidence `UNDETECTED`.
    """
    lesions, confidences = pair.lesions, pair[CONFIDENCES]
    match_confidences = np.full(len(lesions.is_counted), UNDETECTED)
    np.maximum.at(match_confidences, lesions.reference_index, confidences[lesions.prediction_index])
    match_confidences = match_confidences[lesions.is_counted]
    fp_confidences = confidences[lesions.is_false_positive]
    levels, level_indices = np.unique(
        np.concatenate([[UNDETECTED], match_confidences, fp_confidences]), return_inverse=True
    )
    columns = [
        np.bincount(indices, minlength=len(levels))
        for indices in np.split(level_indices, [1, 1 + len(match_confidences)])
    ]
    return np.column_stack([levels, columns[1], columns[2], columns[0]])


def _collect_diagnosis(pair: Pair) -> Floats:
    """Return one row of `(confidence, is_positive, is_negative)` for the case.

    A missing prediction gets an out-of-range confidence that ranks it as the worst error.
    """
    is_positive = bool(pair.lesions.is_counted.any())
    confidence = pair[CONFIDENCES].max(initial=UNDETECTED)
    if pair.is_withheld:
        confidence = 2 * UNDETECTED if is_positive else _ABOVE_MAX_CONFIDENCE
    return np.array([[confidence, is_positive, not is_positive]], float)


CONFIDENCES = Intermediate(
    "confidences", map_over_pairs(_compute_confidences), (), _describe_confidences
)
DETECTIONS = Intermediate("detections", map_over_pairs(_collect_detections), ())
DIAGNOSES = Intermediate("diagnoses", map_over_pairs(_collect_diagnosis), ())


class DetectionCurve(NamedTuple):
    """Cumulative true and false positives at descending thresholds, shaped (resample, threshold)."""

    thresholds: Floats  # the distinct confidences, of shape (threshold,)
    true: Floats  # at thresholds up to `UNDETECTED`, this includes the undetected positives
    false: Floats

    @classmethod
    def from_confidences(
        cls, confidences: Floats, true_counts: Floats, false_counts: Floats, weights: Floats
    ) -> DetectionCurve:
        """Accumulate per-sample counts under bootstrap `weights` of shape (resample, sample)."""
        order = np.argsort(-confidences, kind="stable")
        sorted_confidences, weights = confidences[order], weights[:, order]
        last_indices = np.flatnonzero(np.append(np.diff(sorted_confidences) != 0, True))
        return cls(
            sorted_confidences[last_indices],
            *(
                (weights * counts[order]).cumsum(1)[:, last_indices]
                for counts in (true_counts, false_counts)
            ),
        )

    @property
    def recall(self) -> Floats:
        """The recall at each threshold. Undetected lesions count only in the denominator."""
        return np.where(self.thresholds > UNDETECTED, self.true, 0) / self.true[:, -1:]
