"""Tests of the claim's procedure: against SciPy, for consistency, and in seeded simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx
from scipy import stats

from segeval.stats.claims import decide_verdict, estimate_mean_difference

TRUE_MEAN = 9 / 10.5
TRIAL_COUNT = 1500


def estimate(values, patients=None):
    return estimate_mean_difference(np.reshape(values, (len(values), -1)) * 1.0, patients)


def test_symmetric_differences_give_the_t_test():
    values = 0.02 + np.array([-3, -1, -0.5, 0, 0.5, 1, 3]) / 100
    expected, actual = stats.ttest_1samp(values, 0), estimate(values)
    assert actual.p == approx(expected.pvalue)
    assert actual.compute_interval() == approx(tuple(expected.confidence_interval()))


def test_skewness_widens_only_its_side():
    values = np.array([0.01, 0.02, 0.02, 0.03, 0.01, -0.4])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    term = stats.skew(values, bias=False) * (2 * stats.t.ppf(0.975, 5) ** 2 + 1) / (6 * 6**0.5)
    assert estimate(values).compute_interval() == approx((low + term * stats.sem(values), high))


@given(st.integers(0, 1000))
def test_standard_error_is_the_jackknife_over_patients(seed):
    rng = np.random.default_rng(seed)
    patients, values = np.append(np.arange(6), rng.integers(6, size=5)), rng.normal(size=(11, 3))
    values[:, 1:][rng.random((11, 2)) < 0.7] = np.nan

    def compute_macro(rows):
        return np.mean([np.nanmean(column) for column in rows.T if not np.isnan(column).all()])

    left_out = [compute_macro(values[patients != patient]) for patient in range(6)]
    actual = estimate(values, patients)
    assert actual.difference == approx(compute_macro(values))
    assert actual.standard_error == approx(np.std(left_out) * 5**0.5)


@given(
    arrays(
        float,
        st.tuples(st.integers(1, 9), st.integers(1, 2)),
        elements=st.sampled_from([-0.3, 0, 0.1, 0.2, 0.7, np.nan]),
    ),
    st.sampled_from([0.01, 0.05, 0.2]),
)
def test_interval_p_and_verdict_agree(values, alpha):
    result = estimate(values)
    low, high = result.compute_interval(alpha)
    verdict = decide_verdict(result, 1, None, alpha)
    assert (result.p < alpha) == (low > 0 or high < 0) == (verdict != "inconclusive")
    assert (
        (verdict == "superior")
        == (low > 0)
        == (decide_verdict(result, -1, None, alpha) == "inferior")
    )
    assert (decide_verdict(result, 1, 0.25, alpha) in ("superior", "non_inferior")) == (low > -0.25)
    assert np.isnan(result.p) == (np.count_nonzero(~np.isnan(values).all(axis=1)) < 5)


def draw_differences(rng, design, patient_count):
    """Return one cohort's case × structure differences, whose true mean is 0, and its patients."""
    ids = np.arange(patient_count)
    visits = {"repeated": 5, "uneven": 1 + ids % 2, "lopsided": 1 + 9 * (ids == 0)}.get(design, 1)
    scores = rng.beta(9, 1.5, (2, patient_count, 3 if design == "rare structure" else 1))
    if design == "misses":
        scores *= rng.random(scores.shape) > 0.1
    differences = scores[1] - (TRUE_MEAN if design == "skewed" else scores[0])
    if design == "rare structure":
        differences[3:, 0] = np.nan
    return differences[ids.repeat(visits)], ids.repeat(visits)


@pytest.mark.parametrize("patient_count", [5, 8, 30])
@pytest.mark.parametrize(
    "design", ["single", "repeated", "uneven", "lopsided", "misses", "rare structure", "skewed"]
)
def test_level_and_coverage(patient_count, design):
    """The procedure is shift-invariant, so one rate is both the level and 1 − coverage."""
    rng = np.random.default_rng([patient_count, len(design)])
    p_values = [
        estimate(*draw_differences(rng, design, patient_count)).p for _ in range(TRIAL_COUNT)
    ]
    # Against a constant, the models are not exchangeable, and only the coverage is claimed.
    assert np.mean(np.less(p_values, 0.05)) <= (0.08 if design == "skewed" else 0.06)


@pytest.mark.parametrize("patient_count", [5, 12, 40])
def test_stated_difference_is_detected_in_new_cohorts(patient_count):
    rng, verdicts = np.random.default_rng(patient_count), []
    for _ in range(TRIAL_COUNT):
        first, second = (draw_differences(rng, "single", patient_count)[0] for _ in range(2))
        shifted = second + estimate(first).compute_detectable_difference()
        verdicts.append(decide_verdict(estimate(shifted), 1, None))
    assert verdicts.count("superior") / TRIAL_COUNT == approx(0.8, abs=0.06)


def test_required_patients_detect_the_observed_difference():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(500):
        pilot = draw_differences(rng, "single", 30)[0]
        count = estimate(pilot - pilot.mean() + 0.05).count_required_patients()
        verdicts.append(
            decide_verdict(estimate(draw_differences(rng, "single", count)[0] + 0.05), 1, None)
        )
    assert verdicts.count("superior") / 500 == approx(0.8, abs=0.06)
