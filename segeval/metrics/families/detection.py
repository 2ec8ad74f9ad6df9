"""Cohort-level detection of lesions and cases, ranked by confidence.

Each metric takes the columns of `DETECTIONS` or `DIAGNOSES`, and `weights` of shape (resample,
sample). It returns a value per bootstrap resample.
"""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from segeval.kernels import Floats
from segeval.metrics import registry
from segeval.metrics.decorators import cohort_metric, set_name_and_formula
from segeval.metrics.intermediates import LESIONS
from segeval.metrics.lesions.confidences import (
    CONFIDENCES,
    DETECTIONS,
    DIAGNOSES,
    UNDETECTED,
    DetectionCurve,
)

_detection_metric = partial(
    cohort_metric, better="higher", range=(0, 1), needs=[LESIONS, CONFIDENCES], weighted=True
)
# An unscored case counts as one misclassified case, with the same weight as any other.
_patient_metric = partial(_detection_metric, collect=DIAGNOSES, missing="computed")


@_detection_metric(collect=DETECTIONS)
def lesion_ap(
    confidence: Floats, reference_counts: Floats, fp_counts: Floats, _: Floats, weights: Floats
) -> Floats:
    """Average precision: at each confidence, the recall gained times the precision, summed."""
    curve = DetectionCurve.from_confidences(confidence, reference_counts, fp_counts, weights)
    precision = curve.true / (curve.true + curve.false).clip(min=1e-300)
    return (np.diff(curve.recall, prepend=0).clip(min=0) * precision).sum(axis=1)


def _declare_recall_at_fp(match: re.Match[str]) -> None:
    """Declare the metric `lesion_recall_at_{rate}fp` that `match` names."""

    def compute_recall(
        confidence: Floats,
        reference_counts: Floats,
        fp_counts: Floats,
        case_counts: Floats,
        weights: Floats,
    ) -> Floats:
        curve = DetectionCurve.from_confidences(confidence, reference_counts, fp_counts, weights)
        is_allowed = curve.false / (weights @ case_counts)[:, None] <= float(match[1])
        return (curve.recall * is_allowed).max(axis=1)

    formula = "The FROC curve's recall with at most that many false lesions a case; any rate"
    _detection_metric(collect=DETECTIONS)(set_name_and_formula(match[0], formula, compute_recall))


registry.patterns.append(
    registry.MetricPattern(
        rf"lesion_recall_at_({registry.NUMBER_REGEX})fp",
        ("lesion_recall_at_1fp",),
        _declare_recall_at_fp,
    )
)


@_patient_metric()
def patient_auroc(
    confidence: Floats, is_positive: Floats, is_negative: Floats, weights: Floats
) -> Floats:
    """The area under the ROC curve of the cases, which are positive if they have a lesion."""
    _, true_positives, false_positives = DetectionCurve.from_confidences(
        confidence, is_positive, is_negative, weights
    )
    heights = true_positives - np.diff(true_positives, prepend=0) / 2
    return (np.diff(false_positives, prepend=0) * heights).sum(axis=1) / (
        true_positives[:, -1] * false_positives[:, -1]
    )


@_patient_metric(needs=[LESIONS])
def patient_sensitivity(
    confidence: Floats, is_positive: Floats, _: Floats, weights: Floats
) -> Floats:
    """The share of the cases with a lesion in which any is predicted."""
    return weights @ (is_positive * (confidence > UNDETECTED)) / (weights @ is_positive)


@_patient_metric(needs=[LESIONS])
def patient_specificity(
    confidence: Floats, _: Floats, is_negative: Floats, weights: Floats
) -> Floats:
    """The share of the cases with no lesion in which none is predicted."""
    return weights @ (is_negative * (confidence <= UNDETECTED)) / (weights @ is_negative)
