"""Seeded simulations of interval coverage and false positive rates, from five patients up."""

import numpy as np
import pytest
from pytest import approx

import segeval
from segeval.protocol.model import AggregateRules
from segeval.stats.descriptive import compute_mean_intervals, iter_bootstrap_weights
from segeval.stats.significance import compute_aligned_rank_p, compute_wilcoxon_p
from tests.support.helpers import make_results

TRUE_MEAN = 9 / 10.5


def compute_coverage(intervals, true_value):
    return np.mean((intervals[:, 0] <= true_value) & (true_value <= intervals[:, 1]))


@pytest.mark.parametrize("patient_count", [5, 6, 8, 12, 30])
@pytest.mark.parametrize("design", ["single", "repeated", "uneven", "lopsided", "sparse"])
def test_interval_coverage_on_dice_like_scores(patient_count, design):
    rng, trial_count = np.random.default_rng([patient_count, len(design)]), 3000
    scores = rng.beta(9, 1.5, (patient_count, trial_count))
    patient_ids = np.arange(patient_count)
    visits = {"repeated": 5, "uneven": 1 + patient_ids % 2, "lopsided": 1 + 9 * (patient_ids == 0)}
    patient_indices = patient_ids.repeat(visits.get(design, 1))
    if design == "sparse":  # as for a rare organ
        scores = np.vstack([scores, np.full((40, trial_count), np.nan)])
        patient_indices = np.arange(len(scores))
    intervals = compute_mean_intervals(scores[patient_indices], AggregateRules(), patient_indices)
    assert compute_coverage(intervals, TRUE_MEAN) >= 0.92


def test_interval_equals_studentised_bootstrap():
    values, rules = np.random.default_rng(0).beta(9, 1.5, 12), AggregateRules(bootstrap_draws=500)
    draws = [
        values.repeat(row.astype(int))
        for batch in iter_bootstrap_weights(12, rules)
        for row in batch
    ]
    t = [(draw.mean() - values.mean()) / draw.std() for draw in draws]
    expected = values.mean() - np.percentile(t, [97.5, 2.5]) * values.std()
    summary = make_results(values, aggregate={"bootstrap_draws": 500}).summary
    assert summary["structures"]["s0"]["metrics"]["dice"]["ci95"] == approx(expected.tolist())


def test_repeated_cases_do_not_narrow_interval():
    values = np.random.default_rng(0).beta(9, 1.5, 6)
    single, repeated = (
        make_results(values.repeat(visit_count), np.arange(6).repeat(visit_count)).summary[
            "structures"
        ]["s0"]["metrics"]
        for visit_count in (1, 9)
    )
    assert repeated["dice"]["ci95"] == approx(single["dice"]["ci95"])


@pytest.mark.parametrize("patient_count", [5, 6, 10, 25, 60])
@pytest.mark.parametrize("visit_count", [1, 5])
def test_wilcoxon_false_positive_rate(patient_count, visit_count):
    rng, patient_indices = (
        np.random.default_rng([patient_count, visit_count]),
        np.arange(patient_count).repeat(visit_count),
    )
    scores_a, scores_b = rng.beta(9, 1.5, (2, 3000, patient_count))[
        ..., patient_indices
    ] + rng.normal(0, 0.01, (2, 3000, len(patient_indices)))
    assert (
        np.mean(
            [
                compute_wilcoxon_p(row, patient_indices) < 0.05
                for row in np.round(scores_a - scores_b, 3)
            ]
        )
        <= 0.06
    )


def test_compare_clusters_cases_by_patient():
    rng, patient_indices = np.random.default_rng(0), np.arange(10).repeat(5)
    fast_protocol = {"aggregate": {"bootstrap_draws": 100}}
    models = {
        name: make_results(
            rng.beta(9, 1.5, (10, 600))[patient_indices], patient_indices, **fast_protocol
        )
        for name in "ab"
    }
    assert np.mean([row["p"] < 0.05 for row in segeval.compare(models)["pairs"]]) <= 0.06


def test_five_differences_among_twenty_are_not_significant():
    baseline = np.linspace(0.5, 0.8, 20)
    better = baseline + np.pad(np.arange(1, 6) / 100, (0, 15))
    (row,) = segeval.compare({"a": make_results(baseline), "b": make_results(better)})["pairs"]
    assert row["p"] == 2 / 2**5


@pytest.mark.parametrize("patient_count", [5, 12, 100])
@pytest.mark.parametrize("run_count", [2, 5])
def test_aligned_rank_false_positive_rate(patient_count, run_count):
    rng, shape = (
        np.random.default_rng([patient_count, run_count]),
        (2500, run_count + 1, patient_count),
    )
    trials = rng.beta(9, 1.5, shape) * (rng.random(shape) > 0.1)  # with some misses
    assert (
        np.mean([compute_aligned_rank_p(trial[1:], trial[:1]) < 0.05 for trial in trials]) <= 0.06
    )


def test_unequal_run_counts_keep_level_and_power():
    scores = np.random.default_rng(0).beta(9, 1.5, (6, 200, 300))
    scores[0, :, 0] *= 0.9
    first, *others = (
        make_results(run_scores, aggregate={"bootstrap_draws": 100}) for run_scores in scores
    )
    shifted_p, *null_p_values = (
        row["p"] for row in segeval.compare({"a": first, "b": others})["pairs"]
    )
    assert shifted_p < 1e-6 and np.mean(np.less(null_p_values, 0.05)) < 0.08


def test_identical_runs_tie_despite_rounding():
    run = make_results([0.1] * 12)  # the floating-point mean of three copies is not 0.1
    (row,) = segeval.compare({"a": [run] * 3, "b": run})["pairs"]
    assert (row["p"], row["ties"]) == (1, 12)
