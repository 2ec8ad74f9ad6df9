"""Tests that signed means and cohort metrics exclude penalties, without rewarding a miss."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.metrics import plugins
from tests.support.cohorts import FAST_BOOTSTRAP, METRICS, evaluate_cohort
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_Z,
    EMPTY,
    Study,
    join_messages,
    make_block,
    run_cli,
    save_nifti,
    write_manifest,
)
from tests.support.strategies import seeds

SIGNED_METRICS = [name for name, metric in METRICS.items() if metric.is_signed]
SIGNED_LENGTHS = [name for name in SIGNED_METRICS if METRICS[name].unit == "mm"]
COHORT_METRICS = [name for name, metric in METRICS.items() if metric.is_cohort]
SCHEMES = ["aggregate_then_rank", "rank_then_aggregate", "rank_each_mean", "mean_score"]
SHIFT = "shift_superior"
SECOND_STRUCTURE = make_block(np.s_[8:10, 8:10, 8:10], label=2)
FAILING_PLUGIN = """
import segeval

@segeval.cohort_metric(collect=lambda pair: pair.counts.fn, better="lower", range=(0, 100))
def fragile(false_negatives):
    return 1 / int(false_negatives.sum())
"""


@pytest.fixture(autouse=True)
def isolate_registry():
    with plugins.load_plugins([]):
        yield


def make_study(directory, shifts):
    """Write a case per entry of `shifts`: voxels towards superior, or the status to provoke."""
    study = Study(Path(directory))
    pairs = {
        "missed": (EMPTY, CUBE),
        "spurious": (CUBE, EMPTY),
        "missing": (None, CUBE),
        "absent": (EMPTY, EMPTY),
    }
    for index, shift in enumerate(shifts):
        study.add(*(pairs.get(shift) or (np.roll(CUBE, shift, axis=2), CUBE)), f"c{index}")
    return study


def get_ranks(comparison, scheme):
    return {row["model"]: row["rank"] for row in comparison["rankings"][scheme]["models"]}


@settings(max_examples=8)
@given(
    st.lists(st.integers(-2, 4), min_size=1, max_size=3),
    st.lists(st.sampled_from(["missed", "spurious", "missing"]), min_size=1, max_size=3),
)
def test_signed_means_omit_and_count_misses(tmp_path_factory, shifts, misses):
    study = make_study(tmp_path_factory.mktemp("study"), [*shifts, *misses, "absent"])
    manifest = write_manifest(study.root / "m.csv", site="x" * (len(shifts) + len(misses) + 1))
    protocol = {
        "metrics": SIGNED_LENGTHS,
        "aggregate": FAST_BOOTSTRAP,
        "postprocess": {"fill_holes": True},
    }
    segeval.run(*study.directories, protocol, manifest=manifest, out=study.out)
    results = segeval.load_results(study.out)
    summary = results.summary
    for means in (summary, summary["groups"]["site"]["x"], summary["raw"]):
        for name in SIGNED_LENGTHS:
            statistics = means["structures"]["1"]["metrics"][name]
            assert (statistics["n"], statistics["n_missed"]) == (len(shifts), len(misses))
            assert means["macro_n_missed"][name] == len(misses)
        assert means["macro"][SHIFT] == approx(np.mean(shifts))
        assert means["macro"]["shift_left"] == 0
    assert results.statistics.structures["1"].get_estimate(SHIFT).n_missed == len(misses)


@pytest.mark.usefixtures("blank_charts")
def test_outputs_show_miss_count(tmp_path):
    study = make_study(tmp_path, [2, 4, "missed"])
    result = study.run_cli("--set", f"metrics=[{SHIFT}]")
    (line,) = (line for line in result.out.splitlines() if line.startswith("macro"))
    assert (result.code, line.split()) == (0, ["macro", "2", "3.00", "1"])
    assert "misses" in result.out
    assert "omit 1 row of structure 1" in segeval.write_report(study.out, pictures=0).read_text(
        "utf-8"
    )
    assert run_cli("compare", f"a={study.out}", f"b={study.out}", "--out", "compared").code == 0
    assert "3.00 ± 1.41 (1 missed)" in Path("compared/tables.md").read_text("utf-8")


def test_macro_is_null_if_structure_is_always_missed(study):
    results = study.add(CUBE, CUBE + SECOND_STRUCTURE).run(metrics=[SHIFT])
    assert results.summary["structures"]["1"]["metrics"][SHIFT]["mean"] == 0
    assert results.summary["macro"] == {SHIFT: None}
    assert segeval.compare({"a": results, "b": results})["macro"][SHIFT] == {"a": None, "b": None}


def test_sweep_counts_misses_per_threshold(study):
    study.add(np.float32(0.9) * CUBE_SHIFTED_Z, CUBE).add(
        np.float32(0.4) * np.roll(CUBE, 3, axis=2), CUBE, "b"
    )
    prediction = {"kind": "probabilities", "sweep": [0.3, 0.5]}
    steps = study.run(metrics=[SHIFT], prediction=prediction).summary["sweep"]
    assert [(step["macro"][SHIFT], step["n_missed"]["1"][SHIFT]) for step in steps] == [
        (2, 0),
        (1, 1),
    ]


@pytest.mark.parametrize("both", ["skip", "perfect"])
def test_rater_mean_keeps_miss(tmp_path, both):
    study = make_study(tmp_path, [2, "missed", 4])
    for index, mask in enumerate([CUBE_SHIFTED_Z, EMPTY, EMPTY]):
        save_nifti(tmp_path / f"second/c{index}.nii.gz", mask)
    protocol = {"metrics": [SHIFT], "empty": {"both": both}}
    results = segeval.run(*study.directories, protocol, raters=["second"])
    assert [row[SHIFT] for row in results.rows] == [(2 + 1) / 2, None, 4]
    assert results.summary["macro_n_missed"] == {SHIFT: 1}


def test_evaluator_counts_misses_of_signed_plugin():
    @segeval.metric(better="nearer zero", range=(-np.inf, np.inf), needs=["counts"])
    def voxel_excess(pair):
        return pair.counts.fp - pair.counts.fn

    larger = make_block(np.s_[2:7, 2:6, 2:6])
    summary = evaluate_cohort([larger, EMPTY], [CUBE, CUBE], metrics=["voxel_excess"]).summary
    assert (summary["macro"], summary["macro_n_missed"]) == (
        {"voxel_excess": 16},
        {"voxel_excess": 1},
    )


def test_signed_volumes_keep_measured_miss_and_omit_missing_case(tmp_path):
    metrics = ["signed_rve", "volume_difference_ml"]
    summary = (
        make_study(tmp_path, [1, "missed", "missing", "spurious"]).run(metrics=metrics).summary
    )
    assert summary["macro"] == approx({"signed_rve": -1 / 2, "volume_difference_ml": 0})
    assert summary["macro_n_missed"] == dict.fromkeys(metrics, 1)
    assert summary["micro"] == {"signed_rve": None}


def test_skipped_metric_has_no_miss_without_reference(tmp_path):
    results = make_study(tmp_path, [1, "spurious"]).run(
        metrics=[SHIFT], empty={"skip_metrics": [SHIFT]}
    )
    assert results.summary["macro_n_missed"] == {SHIFT: 0}


@pytest.mark.parametrize("miss", ["missed", "spurious"])
@pytest.mark.parametrize("structure", ["1", "*", "macro"])
def test_miss_fails_signed_gates(tmp_path, miss, structure):
    baseline_study = make_study(tmp_path / "found", [1, 1, 1 if miss == "missed" else "absent"])
    baseline = baseline_study.run(metrics=SIGNED_LENGTHS)
    results = make_study(tmp_path / "miss", [1, 1, miss]).run(metrics=SIGNED_LENGTHS)

    def run_gates(current, reference, **limit):
        gates = [
            {"metric": name, "structure": structure, "statistic": statistic, **limit}
            for name in SIGNED_LENGTHS
            for statistic in ("mean", "median", "worst")
        ]
        return segeval.gate(current, {"gates": gates}, baseline=reference).checks[1:]

    for limit in ({"min": -1e6}, {"max": 1e6}, {"max_worsening": 1e6}):
        assert all(check.passed for check in run_gates(baseline, baseline, **limit))
        assert all(
            not check.passed and "c2" in check.message
            for check in run_gates(results, baseline, **limit)
        )
    for current in (baseline, results):  # a miss that the baseline has too is no worsening
        assert all(check.passed for check in run_gates(current, results, max_worsening=0))


@settings(max_examples=6)
@given(seeds, st.sampled_from(["missed", "missing"]), st.sampled_from(SCHEMES))
def test_miss_loses_rank(tmp_path_factory, seed, miss, scheme):
    """Each model drops the largest remaining shift, which improves the mean of the others."""
    shifts = sorted(np.random.default_rng(seed).integers(1, 6, 5).tolist())
    root = tmp_path_factory.mktemp("study")
    models = {
        str(count): make_study(
            root / str(count), [*shifts[: 5 - count], *[miss] * count, "absent"]
        ).run(metrics=[SHIFT], aggregate=FAST_BOOTSTRAP)
        for count in (2, 5, 0, 1)
    }
    comparison = segeval.compare(models, {"ranking": {"scheme": scheme, "weights": {SHIFT: 1}}})
    for name in comparison["rankings"]:
        assert get_ranks(comparison, name) == {"0": 1, "1": 2, "2": 3, "5": 4}
    ranked = comparison["ranked_means"][SHIFT]
    assert ranked["n_missed"] == {name: int(name) for name in models}
    assert (ranked["means"]["1"], ranked["means"]["5"]) == (approx(np.mean(shifts[:4])), None)
    scores = [row.get("score") for row in comparison["rankings"][scheme]["models"]]
    assert scores == [approx(np.mean(shifts)) if scheme == "mean_score" else None, None, None, None]
    (pair,) = (row for row in comparison["pairs"] if (row["a"], row["b"]) == ("0", "1"))
    assert [pair[key] for key in ("n", "difference", "wins_b", "ties", "losses_b")] == [
        4,
        0,
        0,
        4,
        1,
    ]


def test_equal_miss_counts_rank_by_shift(tmp_path):
    shifts = {"far": [3, 3, "missed"], "near": ["missed", 1, -1], "twin": ["missed", -1, 1]}
    models = {
        name: make_study(tmp_path / name, model_shifts).run(metrics=[SHIFT])
        for name, model_shifts in shifts.items()
    }
    assert get_ranks(segeval.compare(models), SCHEMES[0]) == {"near": 1, "twin": 1, "far": 3}


def test_miss_in_one_run_counts_for_model(tmp_path):
    exact, missing, far = (
        make_study(tmp_path / str(index), shifts).run(metrics=[SHIFT])
        for index, shifts in enumerate([[0, 0], [0, "missed"], [4, 4]])
    )
    comparison = segeval.compare({"seeds": [exact, missing], "far": far})
    assert get_ranks(comparison, SCHEMES[0]) == {"far": 1, "seeds": 2}


@pytest.mark.parametrize("name", COHORT_METRICS)
def test_missing_case_never_improves_cohort_metric(tmp_path, name):
    """The missing prediction is the worst of the cohort: it fills most of the image."""
    models = {}
    for model, last_prediction in (("withheld", None), ("whole", make_block(np.s_[:11]))):
        study = (
            Study(tmp_path / model)
            .add(CUBE, CUBE)
            .add(EMPTY, EMPTY, "b")
            .add(SECOND_STRUCTURE // 2, SECOND_STRUCTURE // 2, "c")
        )
        models[model] = study.add(last_prediction, CUBE, "d").run(
            metrics=[name], aggregate=FAST_BOOTSTRAP
        )
    incomplete_value, complete_value = (
        results.summary["macro"][name] for results in models.values()
    )
    comparison = segeval.compare(models)
    if name.startswith("patient_"):  # one wrong answer among three cases with a lesion
        assert incomplete_value == approx(1 if name == "patient_specificity" else 2 / 3)
        assert incomplete_value <= complete_value
        return
    assert (incomplete_value, comparison["macro"][name]) == (
        None,
        {"withheld": None, "whole": complete_value},
    )
    assert "until d can be scored" in join_messages(models["withheld"], "undefined_metric")
    for scheme in comparison["rankings"]:
        assert get_ranks(comparison, scheme) == {"whole": 1, "withheld": 2}
    gates = {"gates": [{"metric": name, "min": -1e9}]}
    assert not segeval.gate(models["withheld"], gates).checks[1].passed


def test_missing_case_leaves_no_froc_curve(tmp_path):
    study = make_study(tmp_path, [0, "missing"])
    assert study.run_cli("--set", "metrics=[lesion_ap]", "--report").code == 3
    assert segeval.load_results(study.out).sheets["froc.csv"].rows() == []


def test_unreadable_reference_keeps_cohort_metric(tmp_path):
    study = make_study(tmp_path, [0, 0, 0])
    (study.references / "c2.nii.gz").write_bytes(b"damaged")
    assert study.run(metrics=["lesion_ap"]).summary["macro"] == {"lesion_ap": 1}


@pytest.mark.parametrize(("missing", "expected"), [("undefined", None), ("computed", 0.5)])
def test_cohort_plugin_declares_rule_for_missing_case(tmp_path, missing, expected):
    @segeval.cohort_metric(
        collect=lambda pair: pair.counts.tp > 0, better="higher", range=(0, 1), missing=missing
    )
    def hit_rate(hits):
        return hits.mean()

    results = make_study(tmp_path, [0, "missing"]).run(metrics=["hit_rate"])
    assert results.summary["macro"] == {"hit_rate": expected}


@pytest.mark.parametrize(("metric", "macro"), [(SHIFT, 2), ("lesion_ap", None)])
def test_challenge_publishes_no_score_with_miss(tmp_path, metric, macro):
    study = make_study(tmp_path, [1, 3, "missing"])
    settings = ["--set", f"metrics=[{metric}]", "--set", "ranking.scheme=mean_score"]
    sides = ["--input", study.predictions, "--references", study.references]
    assert run_cli("challenge", *sides, "--out", "output", *settings).code == 0
    aggregates = json.loads(Path("output/metrics.json").read_bytes())["aggregates"]
    assert (aggregates["macro"], aggregates["score"]) == ({metric: macro}, None)
    assert aggregates.get("macro_n_missed") == ({SHIFT: 1} if metric == SHIFT else None)


def test_failing_cohort_metric_exits_3_and_fails_gates(tmp_path):
    """The plug-in divides by zero on structure 2 of `exact`, and works elsewhere."""
    Path("plugin.py").write_text(FAILING_PLUGIN)
    options = ["--plugin", "plugin.py", "--set", "metrics=[dice, fragile]"]
    options += ["--set", "gates=[{metric: dice, min: 0}]"]
    exact = Study(tmp_path / "exact").add(
        CUBE_SHIFTED_Z + SECOND_STRUCTURE, CUBE + SECOND_STRUCTURE
    )
    shifted = Study(tmp_path / "shifted").add(
        CUBE_SHIFTED_Z + np.roll(SECOND_STRUCTURE, 1, axis=2), CUBE + SECOND_STRUCTURE
    )
    result = exact.run_cli(*options)
    assert (result.code, shifted.run_cli(*options).code) == (3, 0)
    assert "ZeroDivisionError" in result.err and "Traceback" not in result.err
    summary = segeval.load_results(exact.out).summary
    assert (summary["complete"], summary["failed_metrics"]) == (False, {"fragile": ["2"]})
    assert (summary["macro"]["fragile"], summary["gates"]["passed"]) == (None, False)
    assert summary["structures"]["1"]["cohort"]["fragile"]["value"] == 1 / 16
    assert run_cli("gate", exact.out).code == 3
    assert "fragile failed" in run_cli("gate", shifted.out, "--baseline", exact.out).err
    models = {"exact": exact.out, "shifted": shifted.out}
    comparison = segeval.compare(models, {"ranking": {"priority": "fragile"}})
    assert get_ranks(comparison, SCHEMES[0]) == {"shifted": 1, "exact": 2}
    assert comparison["macro"]["fragile"] == {"exact": None, "shifted": (1 / 16 + 1 / 4) / 2}
    assert comparison["failed_metrics"] == {"exact": ["fragile"]}


def test_failure_in_subgroup_only_warns(tmp_path):
    Path("plugin.py").write_text(FAILING_PLUGIN)
    study = make_study(tmp_path, [0, 0, 1, 1])
    write_manifest("m.csv", site="aabb")
    result = study.run_cli(
        "--plugin", "plugin.py", "--set", "metrics=[fragile]", "--manifest", "m.csv"
    )
    assert (result.code, "subgroup of c0, c1" in " ".join(result.err.split())) == (0, True)
