"""Claims and margins on cohort metrics, rare structures and values near a threshold."""

import re

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import segeval
from segeval.aggregation.claim_formatting import format_difference, format_p_relation
from segeval.metrics.registry import get_metric
from tests.support.helpers import make_block, make_results, run_cli, save_nifti

STEPS = np.array([-2, -1, 0, 1, 2]) / 100  # symmetric, so that the interval is Student's
LENGTHS = list(range(8, 20))


def write_bars(directory, *lengths_by_label):
    """Write one mask per case, with a bar of the given length for each label."""
    for index, lengths in enumerate(zip(*lengths_by_label, strict=True)):
        mask = sum(
            make_block(np.s_[:length, 2 * label, 1], (32, 6, 3), label)
            for label, length in enumerate(lengths, start=1)
        )
        save_nifti(directory / f"c{index:02}.nii.gz", mask)
    return directory


def evaluate_gate(results, baseline, **gate):
    return segeval.gate(results, {"gates": [gate]}, baseline=baseline).checks[1]


def get_claim(results, baseline, **primary):
    rules = {"comparison": {"baseline": "a", "primary": primary}}
    return segeval.compare({"a": baseline, "b": results}, rules)["primary"][0]


@pytest.mark.parametrize("metric", ["volume_bias_ml", "volume_loa_low_ml"])
def test_signed_cohort_metric_is_no_endpoint(metric, tmp_path):
    with pytest.raises(segeval.ProtocolError, match="is signed"):
        segeval.load_protocol({"comparison": {"primary": metric}})
    references = write_bars(tmp_path / "refs", LENGTHS)
    results = segeval.run(write_bars(tmp_path / "a", [9] * 12), references, {"metrics": [metric]})
    assert segeval.compare({"a": results, "b": results})["primary"] == []


@pytest.mark.parametrize(
    ("metric", "positive_count", "expected_count"),
    [
        ("patient_sensitivity", 2, 2),
        ("aggregated_dice", 2, 2),
        ("volume_icc", 1, 1),
        ("volume_icc", 7, 7),
        ("patient_specificity", 2, 10),
        ("patient_specificity", 10, 2),
    ],
)
def test_only_informative_patients_count(metric, positive_count, expected_count, tmp_path):
    lengths = np.where(np.arange(12) < positive_count, LENGTHS, 0)
    references = write_bars(tmp_path / "refs", lengths)
    protocol = {"metrics": ["dice", metric], "structures": [1]}
    results, baseline = (
        segeval.run(write_bars(tmp_path / name, predicted), references, protocol)
        for name, predicted in (("b", lengths + (lengths > 0)), ("a", 5 * (lengths == 0)))
    )
    claim = get_claim(results, baseline, metric=metric)
    assert claim["patients"] == expected_count
    assert claim["verdict"] == ("superior" if expected_count >= 5 else "inconclusive")
    assert evaluate_gate(results, baseline, metric=metric, margin=0.1).passed == (
        expected_count >= 5
    )


def test_gate_has_interval_of_compare_on_rare_and_spurious_structure(tmp_path):
    rare = np.where(np.arange(12) < 2, LENGTHS, 0)
    references = write_bars(tmp_path / "refs", LENGTHS, rare)
    results, baseline = (
        segeval.run(
            write_bars(tmp_path / name, np.add(LENGTHS, 1), lengths),
            references,
            {"metrics": ["dice", "aggregated_dice"]},
        )
        for name, lengths in (("b", rare + (np.arange(12) > 9)), ("a", rare))
    )
    endpoint = {"metric": "aggregated_dice", "structure": "macro"}
    check = evaluate_gate(results, baseline, **endpoint, margin=0.1)
    assert list(check.interval) == approx(get_claim(results, baseline, **endpoint)["ci95"])


def test_icc_of_only_empty_cases_is_undefined():
    rng = np.random.default_rng(0)
    for _ in range(20):
        volumes = np.vstack([rng.uniform(1, 9, (2, 2)), np.zeros((10, 2))])
        weights = np.array([[0, 0, 2, 2, *[1] * 8]], float)
        with np.errstate(invalid="ignore"):
            assert np.isnan(get_metric("volume_icc").reduce(volumes, weights)).all()


def test_margin_uses_patients_of_baseline():
    baseline = make_results([0.5] * 8, patients="ppqqrrss")
    check = evaluate_gate(make_results([0.9] * 8), baseline, metric="dice", margin=0.1)
    assert not check.passed and "it has 4" in check.message


@pytest.mark.parametrize("excess", [-1e-6, 1e-6])
def test_printed_bound_is_on_its_side_of_margin(excess):
    changes = STEPS - stats.ttest_1samp(STEPS, 0).confidence_interval().low - 0.02 - excess
    check = evaluate_gate(
        make_results(0.8 + changes), make_results([0.8] * 5), metric="dice", margin=0.02
    )
    bound = float(re.search(r"difference (\S+) to", check.message)[1])
    assert check.passed == (excess < 0) == (bound > -0.02)


def test_rounding_keeps_side_of_thresholds():
    rng = np.random.default_rng(0)
    for threshold in (0.0204, 0.0206, 0.02, 0.05):
        for value in threshold + rng.normal(size=50) * 10.0 ** -rng.integers(3, 9, 50):
            texts = (
                format_difference(-value, get_metric("dice"), threshold),
                format_p_relation(value, threshold),
            )
            for text in texts:
                assert np.sign(float(text[1:]) - threshold) == np.sign(value - threshold)


def test_sentences_state_alpha_and_possible_differences(tmp_path):
    references = write_bars(tmp_path / "refs", [10] * 5)
    for name, lengths in {"a": [9] * 5, "b": [0, 9, 9, 9, 8], "c": [8] * 5}.items():
        run_cli("run", write_bars(tmp_path / name, lengths), references, "--out", f"out/{name}")
    settings = "--set=comparison={baseline: a, alpha: 0.001}"
    text = " ".join(run_cli("compare", "out/a", "out/b", "out/c", settings).out.split())
    assert "own 0.1% risk" in text and "no difference within the metric's range" in text


def test_rater_claim_has_95_interval_at_any_alpha(tmp_path):
    raters = [write_bars(tmp_path / f"r{length}", [length] * 5) for length in (19, 21)]
    model = write_bars(tmp_path / "model", [14, 15, 16, 17, 18])
    protocol = {"metrics": ["rve"], "comparison": {"primary": "rve", "alpha": 0.01}}
    claim = segeval.agreement(raters, protocol, model=model)["primary"]
    errors = np.mean([(n - np.arange(14, 19) - 2) / n for n in (19, 21)], axis=0)
    expected = stats.ttest_1samp(errors, 0)
    assert claim["ci95"] == approx(list(expected.confidence_interval()))
    assert claim["interval"] == approx(list(expected.confidence_interval(0.99)))


def test_undefined_cohort_metric_fails_margin_against_raters(tmp_path):
    @segeval.cohort_metric(
        collect=lambda pair: pair.predicted_ml, better="higher", range=(0, np.inf)
    )
    def inverse_volume(values):
        return 1 / values.sum()

    raters = [write_bars(tmp_path / f"r{n}", LENGTHS, [n] * 12) for n in (9, 10)]
    model = write_bars(tmp_path / "model", LENGTHS, [0] * 12)
    gate = {"metric": "inverse_volume", "structure": "macro", "margin": 0.1}
    protocol = {"metrics": ["dice", "inverse_volume"], "gates": [gate]}
    (check,) = segeval.agreement(raters, protocol, model=model)["gates"]["checks"]
    assert not check["passed"] and "undefined" in check["message"]


def test_default_endpoint_is_average_despite_structure_named_macro(tmp_path):
    protocol = {"structures": {"macro": 1, "other": 2}, "metrics": ["dice"]}
    references, rater, model = (
        write_bars(tmp_path / name, [first] * 5, [second] * 5)
        for name, first, second in (("refs", 11, 11), ("rater", 9, 9), ("model", 11, 0))
    )
    claim = get_claim(*(segeval.run(side, references, protocol) for side in (model, rater)))
    assert (claim["difference"], claim["verdict"]) == (approx(0.5 - 0.9), "inferior")
    claim = segeval.agreement([references, rater], protocol, model=model)["primary"]
    assert claim["difference"] == approx((1 + 0.9) / 4 - 0.9)


def test_small_change_is_not_called_unchanged():
    results, baseline = (make_results([value], metrics=["assd"]) for value in (0.0027, 0.004))
    check = evaluate_gate(results, baseline, metric="assd", max_worsening=0)
    assert "fell from 0.0040 to 0.0027" in check.message
