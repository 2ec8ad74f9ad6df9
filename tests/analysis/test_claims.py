"""Tests of a comparison's claims, macro rows and subgroups."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import segeval
from segeval.analysis.comparison_statistics import CaseMetricComparison, ComparedModels
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, make_results, run_cli, write_manifest

BASELINE = np.linspace(0.6, 0.8, 7)
NOISE = np.array([-3, -1, -0.5, 0, 0.5, 1, 3]) / 100  # symmetric, so the claim is a t-test's


def compare_gains(rules=None, **gains):
    models = {"base": make_results(BASELINE)}
    models |= {name: make_results(BASELINE + gain + NOISE) for name, gain in gains.items()}
    return segeval.compare(models, {"comparison": rules or {}})


def read_rows(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(
    ("gain", "margin", "verdict"),
    [  # the interval's half-width is 0.0171
        (0.02, None, "superior"),
        (0.01, None, "inconclusive"),
        (-0.02, None, "inferior"),
        (0.02, 0.02, "superior"),
        (0.0, 0.02, "non_inferior"),
        (-0.01, 0.02, "inconclusive"),
        (-0.02, 0.02, "inferior"),
        (-0.02, 0.04, "non_inferior"),
    ],
)
def test_claim_against_baseline(gain, margin, verdict):
    (claim,) = compare_gains({"baseline": "base", "margin": margin}, new=gain)["primary"]
    expected = stats.ttest_1samp(gain + NOISE, 0)
    assert (claim["a"], claim["b"], claim["verdict"]) == ("base", "new", verdict)
    assert [claim["difference"], claim["p"], *claim["ci95"]] == approx(
        [gain, expected.pvalue, *expected.confidence_interval()]
    )


def test_alpha_sets_the_interval_of_the_verdict():
    (claim,) = compare_gains({"alpha": 0.01}, new=0.02)["primary"]
    assert claim["interval"] == approx(
        list(stats.ttest_1samp(0.02 + NOISE, 0).confidence_interval(0.99))
    )
    assert claim["verdict"] == "inconclusive"


def test_baseline_limits_the_pairs_and_winner_faces_runner_up():
    gains = {"worst": -0.05, "best": 0.08, "second": 0.04}
    assert [(c["a"], c["b"]) for c in compare_gains(**gains)["primary"]] == [("second", "best")]
    study = compare_gains({"baseline": "best"}, **gains)
    for key in ("primary", "pairs", "macro_pairs"):
        assert [(row["a"], row["b"]) for row in study[key]] == [
            ("best", n) for n in ("base", "worst", "second")
        ]


def test_under_five_patients_is_inconclusive():
    patients = [0, 0, 1, 1, 2, 2, 3]
    models = {"a": make_results(BASELINE, patients), "b": make_results(BASELINE + 0.1, patients)}
    (claim,) = segeval.compare(models, {"comparison": {"margin": 0.5}})["primary"]
    assert (claim["verdict"], claim["p"], claim["ci95"]) == ("inconclusive", None, [None, None])


def test_macro_rows_come_last_outside_the_holm_family(tmp_path):
    first = np.column_stack([BASELINE, BASELINE])
    second = first + np.column_stack([0.1 + NOISE, 0.02 + NOISE])
    models = {"a": make_results(first), "b": make_results(second)}
    study = segeval.compare(models, {"comparison": {"primary": {"structure": "s1"}}}, out=tmp_path)
    s0, _, macro = read_rows(tmp_path / "comparison.csv")
    assert float(s0["p_holm"]) == approx(2 * 2 / 2**7)
    assert (macro["structure"], macro["p_holm"]) == ("macro", "")
    assert float(macro["p"]) == approx(stats.ttest_1samp(0.06 + NOISE, 0).pvalue)
    assert study["primary"][0]["difference"] == approx(0.02)


def test_subgroup_rows_are_those_of_its_cases_alone(tmp_path):
    def make_sited_results(scores):
        results = make_results(scores)
        return replace(
            results, table=replace(results.table, case_columns={"site": ["x"] * 7 + ["y"] * 7})
        )

    scores = np.tile(BASELINE, 2)
    gains = np.concatenate([0.05 + NOISE, NOISE - 0.03])
    models = {"a": make_sited_results(scores), "b": make_sited_results(scores + gains)}
    study = segeval.compare(models, {"comparison": {"baseline": "a"}}, out=tmp_path)
    rows = read_rows(tmp_path / "subgroups.csv")
    assert list(rows[0]) == [*read_rows(tmp_path / "comparison.csv")[0], "subgroup", "value"]
    assert [(r["value"], r["structure"], r["n"]) for r in rows] == [
        (v, s, "7") for v in "xy" for s in ("s0", "macro")
    ]
    assert [float(row["difference"]) for row in rows] == approx([0.05, 0.05, -0.03, -0.03])
    assert [group["primary"][0]["verdict"] for group in study["subgroups"]] == [
        "superior",
        "inferior",
    ]


def test_unequal_run_counts_keep_the_level_despite_rare_misses():
    rng, patient_count = np.random.default_rng(0), 10
    shape = (6, patient_count, 1200)  # each structure is one simulated cohort
    trials = rng.beta(9, 1.5, shape) * (rng.random(shape) > 0.1)
    first, *others = (make_results(scores, aggregate={"bootstrap_draws": 100}) for scores in trials)
    table, protocol = first.table, first.protocol
    compared = ComparedModels(
        {"a": [first], "b": others}, table.structures, [], table, protocol.aggregate
    )
    evaluator = CaseMetricComparison(protocol.definitions["dice"], compared)
    assert (
        np.mean([evaluator.compare_means("a", "b", [i]).estimate.p < 0.05 for i in range(shape[2])])
        <= 0.06
    )


def test_terminal_opens_with_the_claim_and_hides_the_ranking_of_two(tmp_path):
    make_results(BASELINE).save(tmp_path / "old")
    make_results(BASELINE + NOISE - 0.02).save(tmp_path / "new")
    settings = ["--set", "comparison.baseline=old", "--set", "comparison.margin=0.04"]
    result = run_cli(
        "compare", tmp_path / "old", tmp_path / "new", "--out", tmp_path / "out", *settings
    )
    assert " ".join(result.out.split()).startswith(
        "new against old: Dice is 0.680 against 0.700, a difference of −0.020 (95% CI −0.037 to −0.003, "
        "p = 0.029); new is worse, but non-inferior within 0.04. With 80% power, these 7 cases detect"
    )
    assert "Kendall" not in result.out


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"baseline": "bse"}, "comparison.baseline is 'bse', but the models are base, new"),
        ({"primary": {"structure": "liver"}}, "no structure 'liver'"),
        ({"primary": "hd95"}, "Not every result has hd95"),
        ({"primary": "signed_rve"}, "is signed"),
        ({"margin": 2}, "Write 0.02"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(segeval.SegevalError, match=message):
        compare_gains(rules, new=0.01)


def test_subgroup_without_any_structure_is_inconclusive(study):
    for index in range(6):
        study.add(*[CUBE if index else EMPTY] * 2, f"c{index}")
    manifest = write_manifest(study.root / "m.csv", site="xyyyyy")
    results = segeval.run(*study.directories, manifest=manifest)
    comparison = segeval.compare(
        {"a": results, "b": results}, {"comparison": {"margin": 0.1}}, out=study.out
    )
    claims = [group["primary"][0] for group in comparison["subgroups"]]
    assert [(c["patients"], c["verdict"], c["required_patients"]) for c in claims] == [
        (0, "inconclusive", None),
        (5, "non_inferior", None),
    ]


def test_margin_without_dice_needs_a_stated_metric():
    results = make_results(BASELINE, metrics=["hd95"])
    with pytest.raises(segeval.ProtocolError, match=r"comparison\.primary\.metric"):
        segeval.compare({"a": results, "b": results}, {"comparison": {"margin": 0.02}})


@pytest.mark.parametrize(("prediction", "has_remark"), [(CUBE, True), (EMPTY, False)])
def test_claim_says_when_a_correct_absence_raises_a_mean(study, prediction, has_remark):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(EMPTY, EMPTY, "b").run().save("old")
    study.add(prediction, EMPTY, "b").run().save("new")
    text = " ".join(run_cli("compare", "old", "new").out.split())
    assert ("0.875 against 0.375" in text) == ("differ from each model's own" in text) == has_remark
