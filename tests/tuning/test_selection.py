"""Seeded simulations of the rule that selects post-processing steps, and of its held-out estimate."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from segeval.tuning.selection import select_nnunet_steps, select_steps
from segeval.tuning.validation import (
    CrossValidation,
    assign_folds,
    compute_gain_interval,
    compute_macro_mean,
)

TABLE_SHAPE = (3, 2, 4, 6)  # structures, with and without the foreground step, shapes, filters
# The effect of a step on one case. Each has the mean 0.
NULL_EFFECTS = {
    "normal": lambda rng, size: rng.normal(0, 0.01, size),
    "sparse": lambda rng, size: rng.normal(0, 0.05, size) * (rng.random(size) < 0.3),
    "heavy tails": lambda rng, size: 0.01 * rng.standard_t(2, size),
    "rare gains": lambda rng, size: 0.01 * (rng.exponential(size=size) - 1),
}


def simulate_scores(rng, case_count, draw_effects):
    """Return a table in which each step adds an independent effect to a case's score."""
    structures, _, shapes, filters = TABLE_SHAPE
    scores = rng.uniform(0.6, 0.9, (case_count, structures, 1, 1, 1))
    for shape in ((2, 1, 1), (1, shapes, 1), (1, 1, filters)):
        effects = draw_effects(rng, (case_count, structures, *shape))
        effects[:, :, 0, 0, 0] = 0
        scores = scores + effects
    return scores


def cross_validate(scores, patients=None):
    patients = np.arange(len(scores[0])) if patients is None else patients
    return CrossValidation(
        scores, len(scores), patients, assign_folds(patients, None)[0], select_steps
    )


@pytest.mark.parametrize("effect", NULL_EFFECTS)
@pytest.mark.parametrize("case_count", [8, 30])
def test_useless_steps_are_rarely_recommended(effect, case_count):
    rng, recommended, gains = np.random.default_rng(0), [], []
    for _ in range(100):
        scores = simulate_scores(rng, case_count, NULL_EFFECTS[effect])
        validation = cross_validate([scores])
        recommended.append(not validation.choose_final().steps.is_empty)
        gains.append(
            compute_macro_mean(validation.score_held_out(0)) - scores[:, :, 0, 0, 0].mean()
        )
    assert np.mean(recommended) <= 0.1
    assert np.mean(gains) <= 2 * stats.sem(gains)


def test_frequent_small_gains_do_not_hide_rare_losses():
    rng = np.random.default_rng(0)
    tables = (
        simulate_scores(rng, 40, lambda rng, size: np.where(rng.random(size) < 0.2, -0.04, 0.01))
        for _ in range(100)
    )
    assert sum(not cross_validate([table]).choose_final().steps.is_empty for table in tables) <= 10


def test_repeated_scans_of_a_patient_are_not_evidence():
    rng, patients = np.random.default_rng(0), np.arange(8).repeat(10)
    tables = (simulate_scores(rng, 8, NULL_EFFECTS["normal"])[patients] for _ in range(50))
    assert sum(not cross_validate([t], patients).choose_final().steps.is_empty for t in tables) <= 5


def test_only_the_helpful_step_is_selected():
    rng, choices = np.random.default_rng(0), []
    for _ in range(20):
        scores = simulate_scores(rng, 20, NULL_EFFECTS["normal"])
        scores[:, 1, :, :, 4] += 0.02
        choices.append(cross_validate([scores]).choose_final().steps)
    assert sum(steps == (False, (0, 0, 0), (0, 4, 0)) for steps in choices) >= 16


def test_choice_among_equal_models_is_not_optimistic():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(60):
        models = [rng.normal(0.8, 0.1, (6, 1, 1, 1, 1)) * np.ones((2, 1, 1)) for _ in range(4)]
        validation = cross_validate(models)
        chosen = [validation.choose_without_fold(fold).source_index for fold in range(6)]
        estimates.append(np.mean([models[m][case, 0, 0] for case, m in enumerate(chosen)]))
    assert np.mean(estimates) < 0.8 + 2 * stats.sem(estimates)


def test_given_folds_are_used_unless_they_split_a_patient():
    folds = ["0", "0", "1", "1"]
    assert assign_folds(np.array([0, 0, 1, 2]), folds)[0].tolist() == [0, 0, 1, 1]
    assert assign_folds(np.array([0, 1, 1, 2]), folds)[0].tolist() == [0, 1, 1, 2]


def test_interval_of_complete_tables_is_the_paired_t_interval():
    before, after = np.random.default_rng(0).random((2, 9, 3))
    expected = stats.ttest_rel(after.mean(axis=1), before.mean(axis=1)).confidence_interval()
    assert compute_gain_interval(before, after, np.arange(9)) == approx(tuple(expected))


def test_nnunet_rule_rejects_a_foreground_step_that_harms_one_structure():
    scores = np.full((1, 2, 2, 1, 2), 0.5)
    scores[0, :, 1] += [[[0.3]], [[0]]]
    scores[0, 1, :, 0, 1] += 0.01
    assert select_nnunet_steps(scores, np.arange(1)) == (True, (0, 0), (0, 1))
    scores[0, 1, 1] -= 0.001
    assert select_nnunet_steps(scores, np.arange(1)) == (False, (0, 0), (0, 1))


def test_tie_selects_a_filter_before_a_shape():
    scores = np.ones((8, 1, 2, 2, 2))
    scores[:, :, :, 0, 0] = 0.5
    steps = select_steps(scores, np.arange(8))
    assert (steps.shape_indices, steps.filter_indices) == ((0,), (1,))


def cross_validate_signed(*errors_by_model):
    scores = [
        -np.abs(errors).reshape(-1, 1, 1, 1, 1).repeat(2, axis=2) for errors in errors_by_model
    ]
    patients = np.arange(len(scores[0]))
    return CrossValidation(scores, len(scores), patients, patients, select_steps, is_signed=True)


def test_misses_do_not_improve_a_model_under_a_signed_metric():
    # With each miss as the worst error, 5, the sums are 15 and 12.
    validation = cross_validate_signed([np.nan, np.nan, 2.5, 2.5], [5, 1, 3, 3])
    assert validation.choose_final().source_index == 1


@pytest.mark.parametrize("held_out_error", [1, 100])
def test_held_out_error_does_not_change_the_score_of_a_miss(held_out_error):
    # Without case 0, the miss counts as 3, and the sums are 5 and 9.
    validation = cross_validate_signed([held_out_error, np.nan, 1, 1], [1, 3, 3, 3])
    assert validation.choose_model_without_fold(0) == 0
    assert validation.choose_without_fold(0).source_index == 0
