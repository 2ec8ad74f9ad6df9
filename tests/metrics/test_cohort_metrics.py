"""Metrics of a whole cohort, from their values to gates, comparisons and ranks."""

import numpy as np
import pytest
from pytest import approx

import segeval
from segeval.aggregation.cohort_metrics import estimate_cohort_metric
from segeval.aggregation.table import Samples
from segeval.metrics.registry import get_metric
from segeval.protocol.model import AggregateRules
from tests.support.challenge_cases import load_recorded
from tests.support.helpers import Study, run_cli, write_manifest

METRIC_NAMES = [
    "volume_icc",
    "volume_bias_ml",
    "volume_loa_low_ml",
    "volume_loa_high_ml",
    "volume_cv",
]
PROTOCOL = {"structures": {"organ": 1}, "metrics": ["dice", *METRIC_NAMES]}
MILLILITRE_SPACING = (10, 10, 10)
# Peak flow by the mini and the large Wright meter: Bland and Altman, Lancet 1986, first readings.
MINI_METER_READINGS = [
    512,
    430,
    520,
    428,
    500,
    600,
    364,
    380,
    658,
    445,
    432,
    626,
    260,
    477,
    259,
    350,
    451,
]
LARGE_METER_READINGS = [
    494,
    395,
    516,
    434,
    476,
    557,
    413,
    442,
    650,
    433,
    417,
    656,
    267,
    478,
    178,
    423,
    427,
]


def make_mask_with_volume(millilitres):
    return (np.arange(1000) < millilitres).astype(np.uint8).reshape(10, 10, 10)


def score_volumes(predicted, expected):
    evaluator = segeval.Evaluator(PROTOCOL)
    evaluator.update(
        list(map(make_mask_with_volume, predicted)),
        list(map(make_mask_with_volume, expected)),
        MILLILITRE_SPACING,
    )
    return evaluator.compute()


def get_cohort_values(means):
    return [means["structures"]["organ"]["cohort"][name]["value"] for name in METRIC_NAMES]


def compute_anova_values(predicted, expected):
    table = np.column_stack([predicted, expected]).astype(float)
    n, difference = len(table), np.subtract(predicted, expected)
    rows, columns = 2 * table.mean(axis=1).var(ddof=1), n * table.mean(axis=0).var(ddof=1)
    error = (table.var() * table.size - (n - 1) * rows - columns) / (n - 1)
    bias, reach = difference.mean(), 1.96 * difference.std(ddof=1)
    icc = (rows - error) / (rows + error + 2 * (columns - error) / n)
    return [
        icc,
        bias,
        bias - reach,
        bias + reach,
        table.var(axis=1, ddof=1).mean() ** 0.5 / table.mean(),
    ]


def test_bland_altman_published_values():
    """They give a mean difference of −2.1 and a standard deviation of 38.8."""
    _, bias, low, high, _ = get_cohort_values(
        score_volumes(LARGE_METER_READINGS, MINI_METER_READINGS).summary
    )
    assert (bias, (high - low) / 2 / 1.96) == approx((-2.1, 38.8), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_values_equal_anova(seed):
    rng = np.random.default_rng(seed)
    expected = rng.integers(0, 800, 9) * (rng.random(9) < 0.8)
    predicted = (expected + rng.integers(-60, 150, 9)).clip(min=0)
    actual = get_cohort_values(score_volumes(predicted, expected).summary)
    assert actual == approx(compute_anova_values(predicted, expected))


def test_icc_equals_pingouin():
    assert get_cohort_values(score_volumes(LARGE_METER_READINGS, MINI_METER_READINGS).summary)[
        0
    ] == approx(load_recorded("examples")["icc"], abs=1e-9)


@pytest.fixture
def volume_study(tmp_path):
    study = Study(tmp_path / "volumes")
    for case, pair in enumerate(zip(LARGE_METER_READINGS, MINI_METER_READINGS, strict=True)):
        study.add(*map(make_mask_with_volume, pair), f"c{case}", MILLILITRE_SPACING)
    return study


def test_subgroups_stored_results_and_missing_prediction(volume_study):
    (volume_study.predictions / "c0.nii.gz").unlink()
    manifest = write_manifest("m.csv", site=["north"] * 8 + ["south"] * 9)
    segeval.run(*volume_study.directories, PROTOCOL, manifest=manifest, out="out")
    results = segeval.load_results("out")
    assert get_cohort_values(results.summary) == [None] * len(METRIC_NAMES)
    assert get_cohort_values(results.summary["groups"]["site"]["north"]) == [None] * len(
        METRIC_NAMES
    )
    assert get_cohort_values(results.summary["groups"]["site"]["south"]) == approx(
        compute_anova_values(LARGE_METER_READINGS[8:], MINI_METER_READINGS[8:])
    )
    assert "volume_icc" in str(results)
    assert "Cohort metrics" in segeval.write_report("out", pictures=0).read_text("utf-8")


def test_gates_on_values_intervals_and_baselines():
    baseline, biased = (
        score_volumes(LARGE_METER_READINGS, MINI_METER_READINGS),
        score_volumes(np.add(LARGE_METER_READINGS, 100), MINI_METER_READINGS),
    )

    def passes_gate(results, **gate):
        return segeval.gate(results, {"gates": [gate]}, baseline=baseline).passed

    assert passes_gate(baseline, metric="volume_icc", min=0.9)
    assert not passes_gate(biased, metric="volume_icc", min=0.9)
    assert not passes_gate(baseline, metric="volume_icc", statistic="ci_low", min=0.9)
    assert passes_gate(biased, metric="volume_bias_ml", max_worsening=96)  # from 2.1 to 97.9
    assert not passes_gate(biased, metric="volume_bias_ml", max_worsening=95)
    anticorrelated = score_volumes(
        np.subtract(900, MINI_METER_READINGS), MINI_METER_READINGS
    )  # whose ICC is near −1
    assert not passes_gate(anticorrelated, metric="volume_icc", min=0.9)


def test_comparison_uses_paired_draws(tmp_path):
    score_volumes(LARGE_METER_READINGS[:8], MINI_METER_READINGS[:8]).save("good")
    score_volumes(np.add(LARGE_METER_READINGS[:8], 100), MINI_METER_READINGS[:8]).save("biased")
    comparison = segeval.compare(["good", "biased"], {"ranking": {"priority": "volume_icc"}})
    rows = {row["metric"]: row for row in comparison["pairs"]}
    bias = rows["volume_bias_ml"]
    assert [bias[key] for key in ("difference", "ci_low", "ci_high", "p")] == approx(
        [100, 100, 100, 2 / 2**8]
    )
    assert rows["volume_icc"]["ci_high"] < 0
    for ranking in comparison["rankings"].values():
        assert [row["model"] for row in ranking["models"]] == ["good", "biased"]
    assert run_cli("compare", "good", "biased", "--out", "out", "--report").code == 0
    assert "Volume ICC" in (tmp_path / "out/tables.tex").read_text("utf-8")


def test_rater_cohort_metrics(volume_study):
    study = segeval.agreement(list(volume_study.directories), PROTOCOL)
    (row,) = (row for row in study["ceiling"] if row["metric"] == "volume_icc")
    assert (row["mean"], row["n"]) == (
        approx(compute_anova_values(LARGE_METER_READINGS, MINI_METER_READINGS)[0]),
        17,
    )


@pytest.mark.parametrize("patients", [5, 10, 30])
@pytest.mark.parametrize(
    ("name", "true_value"), [("volume_bias_ml", 0.0), ("volume_icc", 1 / 1.09)]
)
def test_interval_coverage(patients, name, true_value):
    rng, cases = np.random.default_rng(patients), np.arange(patients)
    volumes = rng.normal(10, 1, (600, patients, 1)) + rng.normal(0, 0.3, (600, patients, 2))
    intervals = [
        estimate_cohort_metric(
            get_metric(name),
            Samples(cases, side_volumes),
            cases,
            AggregateRules(bootstrap_draws=500),
        ).ci95
        for side_volumes in volumes
    ]
    assert np.mean([low <= true_value <= high for low, high in intervals]) >= 0.92


def test_rater_bias_does_not_cancel(volume_study):
    study = segeval.agreement(list(volume_study.directories), PROTOCOL)
    (row,) = (row for row in study["ceiling"] if row["metric"] == "volume_bias_ml")
    assert row["mean"] == approx(abs(np.mean(LARGE_METER_READINGS) - np.mean(MINI_METER_READINGS)))
    assert row["ci_low"] == 0


def test_cohort_metric_as_primary_endpoint():
    readings = {"good": np.array(LARGE_METER_READINGS), "biased": np.add(LARGE_METER_READINGS, 150)}
    models = {name: score_volumes(values, MINI_METER_READINGS) for name, values in readings.items()}
    rules = {"baseline": "good", "primary": "volume_icc", "metrics": "dice"}
    (claim,) = segeval.compare(models, {"comparison": rules})["primary"]
    good, biased = (
        compute_anova_values(values, MINI_METER_READINGS)[0] for values in readings.values()
    )
    assert (claim["difference"], claim["verdict"]) == (approx(biased - good), "inferior")
