"""The one procedure behind a claim: a paired difference's interval, p-value, verdict and power.

It is Student's t with a jackknife standard error over patients. On the side to which the
differences are skewed, the critical value grows by the first Cornish-Fisher term. The p-value
inverts the interval, so the two always agree.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from enum import StrEnum
from math import isnan, nan, sqrt

import numpy as np

from segeval.kernels import Floats, Ints
from segeval.stats.descriptive import compute_nan_mean, sum_by_patient

MIN_PATIENTS = 5
POWER = 0.8
DEFAULT_ALPHA = 0.05
_MAX_REQUIRED_PATIENTS = 1_000_000
_ROUNDING_TOLERANCE = 1e-14


class ClaimVerdict(StrEnum):
    """How the second of two sides compares with the first."""

    SUPERIOR = "superior"
    INFERIOR = "inferior"
    NON_INFERIOR = "non_inferior"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class DifferenceEstimate:
    """A paired difference and its sampling distribution. What cannot be estimated is NaN."""

    difference: float
    patient_count: int
    standard_error: float = nan  # NaN under `MIN_PATIENTS`
    degrees_of_freedom: float = nan
    skewness: float = 0.0  # of the estimate, and not of one patient's difference

    def _compute_critical_value(self, alpha: float, skewness: float) -> float:
        from scipy.special import stdtrit

        quantile = float(stdtrit(self.degrees_of_freedom, 1 - alpha / 2))
        return quantile + max(skewness, 0) * (2 * quantile**2 + 1) / 6

    def compute_interval(self, alpha: float = DEFAULT_ALPHA) -> tuple[float, float]:
        """Return the two-sided 1 − `alpha` interval."""
        below, above = (self._compute_critical_value(alpha, s * self.skewness) for s in (-1, 1))
        return (
            self.difference - below * self.standard_error,
            self.difference + above * self.standard_error,
        )

    @property
    def p(self) -> float:
        """The `alpha` at which the interval just excludes 0."""
        from scipy.special import stdtr

        if not self.standard_error > 0:
            return nan if isnan(self.standard_error) else float(self.difference == 0)
        skew_term = max(-self.skewness * np.sign(self.difference), 0) / 6
        excess = max(abs(self.difference) / self.standard_error - skew_term, 0)
        # The positive root of 2·skew_term·q² + q = excess, in a form that allows a skew_term of 0.
        quantile = 2 * excess / (1 + sqrt(1 + 8 * skew_term * excess))
        return float(2 * stdtr(self.degrees_of_freedom, -quantile))

    def compute_detectable_difference(self, alpha: float = DEFAULT_ALPHA) -> float:
        """Return the size of the true difference that would be significant with `POWER`."""
        from scipy.special import stdtrit

        critical_value = self._compute_critical_value(alpha, abs(self.skewness))
        # The standard error is itself uncertain, in this cohort and in the next.
        spread = sqrt(1 + critical_value**2 / self.degrees_of_freedom)
        power_quantile = float(stdtrit(self.degrees_of_freedom, POWER))
        return self.standard_error * (critical_value + power_quantile * spread)

    def count_required_patients(self, alpha: float = DEFAULT_ALPHA) -> int | None:
        """Return how many such patients would detect `difference`; None if unknown or over a million."""

        def is_detected(patient_count: int) -> bool:
            ratio = patient_count / self.patient_count
            resized = replace(
                self,
                standard_error=self.standard_error / sqrt(ratio),
                degrees_of_freedom=max((self.degrees_of_freedom + 1) * ratio - 1, 1),
                skewness=self.skewness / sqrt(ratio),
            )
            return resized.compute_detectable_difference(alpha) <= abs(self.difference)

        if isnan(self.standard_error) or not (
            self.difference and is_detected(_MAX_REQUIRED_PATIENTS)
        ):
            return None
        return bisect_left(range(_MAX_REQUIRED_PATIENTS), True, lo=MIN_PATIENTS, key=is_detected)


def estimate_mean_difference(
    differences: Floats, patients: Ints | None, min_standard_error: float = 0.0
) -> DifferenceEstimate:
    """Estimate the mean of the column means of case × structure `differences`; NaN excludes a cell.

    `patients` is each case's patient index, or None if every case is a separate patient.
    """
    differences = differences[:, ~np.isnan(differences).all(axis=0)]
    if not differences.size:
        return DifferenceEstimate(nan, 0)
    means = compute_nan_mean(differences, 0)
    residuals, counts = sum_by_patient(differences - means, patients)
    is_included = counts.any(axis=1)
    residuals, counts, patient_count = (
        residuals[is_included],
        counts[is_included],
        int(is_included.sum()),
    )
    # Differences that cancel, as 0.1 + 0.2 − 0.3, must not leave a significant rounding error.
    resolution = _ROUNDING_TOLERANCE * max(float(np.nanmax(np.abs(differences))), 1)
    difference = float(means.mean()) if abs(means.mean()) > resolution else 0.0
    if patient_count < MIN_PATIENTS:
        return DifferenceEstimate(difference, patient_count)
    # Leaving out the only patient who has a structure also leaves that structure out of the mean.
    remaining_counts = counts.sum(axis=0) - counts
    shifts = residuals / np.where(remaining_counts, remaining_counts, nan)
    jackknife_means = compute_nan_mean(means - shifts, 1)
    influences = jackknife_means.mean() - jackknife_means
    spread = float(np.linalg.norm(influences))
    if spread <= resolution:
        return DifferenceEstimate(difference, patient_count, min_standard_error, patient_count - 1)
    bias_factor = sqrt(patient_count * (patient_count - 1)) / (patient_count - 2)
    return DifferenceEstimate(
        difference,
        patient_count,
        max(spread * sqrt(1 - 1 / patient_count), min_standard_error),
        _compute_degrees_of_freedom(counts, np.nansum(shifts**2, axis=0)),
        bias_factor * float(((influences / spread) ** 3).sum()),
    )


def _compute_degrees_of_freedom(counts: Floats, variances: Floats) -> float:
    """Combine the structures' degrees of freedom by Satterthwaite's rule, up to the largest of them.

    `counts` is patient × structure cases, and `variances` has that of each structure's mean. Kish's
    effective sample size lowers a structure's where a few patients have most of its cases.
    """
    effective_sizes = counts.sum(axis=0) ** 2 / (counts**2).sum(axis=0)
    by_structure = np.minimum(np.count_nonzero(counts, axis=0) - 1, effective_sizes).clip(min=1)
    if not variances.any():
        return float(by_structure.min())
    shares = variances / variances.sum()
    return float(min(1 / (shares**2 / by_structure).sum(), by_structure.max()))


def estimate_from_draws(values: Floats, patient_count: int) -> DifferenceEstimate:
    """Estimate the difference `values[0]` from its bootstrap draws `values[1:]`, which may be NaN."""
    difference, draws = float(values[0]), values[1:][~np.isnan(values[1:])]
    if patient_count < MIN_PATIENTS or isnan(difference) or len(draws) < 2:
        return DifferenceEstimate(difference, patient_count)
    deviations = draws - draws.mean()
    spread = float(np.sqrt(np.mean(deviations**2)))
    return DifferenceEstimate(
        difference,
        patient_count,
        spread * sqrt(patient_count / (patient_count - 1)),
        patient_count - 1,
        float(np.mean((deviations / spread) ** 3)) if spread else 0.0,
    )


def is_non_inferior(
    estimate: DifferenceEstimate, sign: int, margin: float, alpha: float = DEFAULT_ALPHA
) -> bool:
    """Return True if the interval excludes a worsening of `margin` or more.

    `sign` is 1 if a positive difference is better, and otherwise -1.
    """
    low, high = estimate.compute_interval(alpha)
    return (low if sign > 0 else -high) > -margin


def decide_verdict(
    estimate: DifferenceEstimate, sign: int, margin: float | None, alpha: float = DEFAULT_ALPHA
) -> ClaimVerdict:
    """Return the first that holds of superior, non-inferior under `margin`, and inferior."""
    if is_non_inferior(estimate, sign, 0, alpha):
        return ClaimVerdict.SUPERIOR
    if margin is not None and is_non_inferior(estimate, sign, margin, alpha):
        return ClaimVerdict.NON_INFERIOR
    if is_non_inferior(estimate, -sign, 0, alpha):
        return ClaimVerdict.INFERIOR
    return ClaimVerdict.INCONCLUSIVE
