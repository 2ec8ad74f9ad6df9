"""Gates that hold in each subgroup, and gates that require non-inferiority to a baseline."""

import numpy as np
import pytest
from hypothesis import given, settings
from pytest import approx
from scipy import stats

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, make_results, run_cli
from tests.support.strategies import seeds

STEPS = np.array([-2, -1, 0, 1, 2]) / 100  # symmetric, so that the interval is Student's


def list_checks(results, baseline=None, **gate):
    return segeval.gate(results, {"gates": [gate]}, baseline=baseline).checks[1:]


def write_sites(study, sites):
    path = study.root / "sites.csv"
    path.write_text("case,hospital\n" + "".join(f"{c},{s}\n" for c, s in sites.items()))
    return path


@settings(max_examples=5)
@given(seeds)
@pytest.mark.parametrize("structure", ["s1", "*", "macro"])
@pytest.mark.parametrize(
    "limit",
    [
        {"min": 0.7},
        {"max": 0.8, "statistic": "ci_high"},
        {"max_worsening": 0.01, "statistic": "median"},
        {"margin": 0.2},
    ],
)
def test_subgroup_check_equals_check_of_its_cases_alone(structure, limit, seed):
    rng = np.random.default_rng(seed)
    dice, sites = rng.uniform(0.5, 0.9, (2, 12, 2)), rng.permutation(list("AAAAAAABBBBB"))
    gate = {"metric": "dice", "structure": structure, **limit}
    results = make_results(dice[0], sites=sites.tolist())
    checks = list_checks(results, make_results(dice[1]), subgroup="site", **gate)
    expected = [
        (site, check)
        for site in "AB"
        for check in list_checks(*map(make_results, dice[:, sites == site]), **gate)
    ]
    assert [(c.subgroup_value, c.structure, c.n, c.passed, c.value) for c in checks] == [
        (site, c.structure, c.n, c.passed, approx(c.value)) for site, c in expected
    ]


def test_weak_site_fails_although_cohort_passes():
    results = make_results([0.9, 0.9, 0.9, 0.9, 0.8, 0.7], sites=["A"] * 4 + ["B", ""])
    assert list_checks(results, metric="dice", min=0.85)[0].passed
    assert [c.message for c in list_checks(results, metric="dice", min=0.85, subgroup="Site")] == [
        "s0 Dice in site (none) is 0.700; required at least 0.850 (n = 1). Lowest cases: c0005 (0.700).",
        "s0 Dice in site A is 0.900; required at least 0.850 (n = 4).",
        "s0 Dice in site B is 0.800; required at least 0.850 (n = 1). Lowest cases: c0004 (0.800).",
    ]


def test_counts_and_pooled_values_hold_in_each_stored_subgroup(study):
    for name in "abc":
        study.add(CUBE, CUBE, name)
    run_cli("run", *study.directories, "--out", "base")
    study.add(EMPTY, CUBE, "c").add(CUBE_SHIFTED_X, CUBE, "b")
    config = study.write_config(
        "gates: [{subgroup: hospital, max_missed: 0, max_newly_missed: 0, max_spurious: 0},\n"
        "  {subgroup: hospital, metric: dice, statistic: pooled, min: 0.8}]"
    )
    manifest = write_sites(study, {"a": "x", "b": "x", "c": "y"})
    assert study.run_cli("--config", config, "--manifest", manifest, "--baseline", "base").code == 4
    verdict = segeval.gate(study.out, baseline="base")
    assert [(c.subgroup_value, c.value) for c in verdict.checks[1:]] == [
        *[("x", 0)] * 3,
        *[("y", 1), ("y", 1), ("y", 0)],
        *[("x", (1 + 0.75) / 2), ("y", 0)],
    ]
    assert verdict == segeval.load_results(study.out).statistics.gates
    assert len({check.name for check in verdict.checks}) == len(verdict.checks)


def test_unknown_subgroup_is_refused(study):
    config = study.add(CUBE, CUBE).write_config("gates: [{subgroup: hospitl, max_missed: 0}]")
    assert "--manifest" in study.run_cli("--config", config).err
    result = study.run_cli("--config", config, "--manifest", write_sites(study, {"a": "x"}))
    assert (result.code, "'hospital'" in result.err, study.out.exists()) == (2, True, False)
    assert run_cli("check", *study.directories, "--config", config).code == 2
    assert study.run_cli("--config", config, "--no-gates").code == 0
    with pytest.raises(segeval.ProtocolError, match=r"aggregate\.subgroups"):
        list_checks(make_results([1, 1], patients="pq"), subgroup="patient", max_missed=0)


@pytest.mark.parametrize(("metric", "sign"), [("dice", -1), ("hd95", 1)])
def test_margin_is_compared_with_student_bound(metric, sign):
    changes = sign * 0.01 + STEPS
    results, baseline = (make_results(0.8 + c, metrics=[metric]) for c in (changes, 0 * STEPS))
    interval = stats.ttest_1samp(changes, 0).confidence_interval()
    bound = max(sign * np.array(interval))
    (passed,) = list_checks(results, baseline, metric=metric, margin=bound + 1e-6)
    (failed,) = list_checks(results, baseline, metric=metric, margin=bound - 1e-6)
    assert (passed.passed, failed.passed, failed.n) == (True, False, 5)
    assert (failed.value, failed.interval) == (approx(bound), approx(tuple(interval)))
    assert failed.case_changes[0].result == approx(0.8 + sign * 0.03)


def test_nothing_is_non_inferior_under_five_patients():
    results, baseline = (make_results([d] * 8, patients="ppqqrrss") for d in (0.9, 0.5))
    (check,) = list_checks(results, baseline, metric="dice", margin=0.5)
    assert not check.passed and "at least 5 patients, and it has 4" in check.message


def test_cohort_metric_has_margin_and_subgroups(study):
    def run_model(**options):
        protocol = {"metrics": ["dice", "volume_icc"], "aggregate": {"subgroups": "hospital"}}
        return segeval.run(
            *study.directories, protocol if options else {"metrics": ["volume_icc"]}, **options
        )

    for size in range(1, 11):
        mask = np.zeros((12, 12, 12), np.uint8)
        mask[1 : 1 + size, 1:4, 1:4] = 1
        study.add(mask, mask, f"c{size}")
    results = run_model(manifest=write_sites(study, {f"c{n}": "xy"[n % 2] for n in range(1, 11)}))
    gate = {"metric": "volume_icc", "subgroup": "hospital", "margin": 0.1, "max_worsening": 0}
    checks = list_checks(results, results, **gate)
    assert [(c.passed, c.n, c.result) for c in checks] == [(True, 5, approx(1))] * 4
    with pytest.raises(segeval.UsageError, match="same subgroups"):
        list_checks(results, run_model(), **gate)


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ({"metric": "dice", "margin": 2}, "from 0 to 1"),
        ({"metric": "signed_rve", "margin": 0.1}, "is signed"),
        ({"metric": "dice", "margin": 0.1, "statistic": "median"}, "tests the mean"),
        ({"margin": 0.1}, "need a metric"),
        ({"metric": "dice", "margin": 0.1}, "--baseline"),
    ],
)
def test_unusable_margin_is_refused(gate, cause):
    with pytest.raises(segeval.ProtocolError, match=cause):
        list_checks(make_results([0.9]), **gate)


def test_run_shows_subgroups_with_n_and_interval():
    dice = np.column_stack([0.9 + STEPS, 0.7 + 3 * STEPS])
    results = make_results(np.vstack([dice, dice[:2]]), sites=[*"AAAAABB"])
    low, high = stats.ttest_1samp(dice.mean(axis=1), 0).confidence_interval()
    groups = results.summary["groups"]["site"]
    assert groups["A"]["macro_ci95"]["dice"] == approx([low, high])
    assert groups["B"]["macro_ci95"]["dice"] == [None, None]
    assert f"A 5 5 0.800 {low:.3f} to {high:.3f}" in " ".join(str(results).split())


@pytest.mark.parametrize("prediction", [EMPTY, CUBE])
def test_spurious_prediction_cannot_stand_in_for_an_absent_structure(study, prediction):
    study.add(CUBE, CUBE, "a").add(prediction, EMPTY, "b")
    manifest = write_sites(study, {"a": "x", "b": "y"})
    results = segeval.run(
        *study.directories, {"aggregate": {"subgroups": "hospital"}}, manifest=manifest
    )
    checks = list_checks(results, metric="hd95", structure="1", subgroup="hospital", max=1000)
    assert [check.passed for check in checks] == [True, False]
    assert "No reference of this subgroup has '1'" in checks[1].message
