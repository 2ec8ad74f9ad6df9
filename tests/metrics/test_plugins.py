"""Plugin metrics: loading, workers, resumed rows, gates and comparisons."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import segeval
from segeval.metrics import plugins, registry
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    join_messages,
    make_block,
    run_cli,
    run_subprocess,
)

TVERSKY_SOURCE = """
import segeval

ALPHA = 0.3

@segeval.metric(better="higher", range=(0, 1))
def tversky(pair):
    c = pair.counts
    return c.tp / (c.tp + ALPHA * c.fp + (1 - ALPHA) * c.fn)
"""
WORST_SHARE_SOURCE = """
@segeval.cohort_metric(collect=lambda pair: pair.counts.fn, better="lower", range=(0, 1))
def share_with_misses(missed_voxels):
    return (missed_voxels > 0).mean()
"""
LARGER_MASK = make_block(np.s_[2:8, 2:6, 2:6])  # contains CUBE and 32 more voxels
PLUGIN_OPTIONS = ["--plugin", "mine.py", "--set", "metrics=[dice, tversky]"]


@pytest.fixture(autouse=True)
def isolated_registry():
    Path("mine.py").write_text(TVERSKY_SOURCE)
    with plugins.load_plugins([]):
        yield


def read_column(study, name):
    return [row[name] for row in segeval.load_results(study.out).rows]


def test_empty_rows_score_worst_without_call(study):
    for case, pair in enumerate(
        [(LARGER_MASK, CUBE), (EMPTY, CUBE), (CUBE, EMPTY), (EMPTY, EMPTY), (None, CUBE)]
    ):
        study.add(*pair, f"c{case}")
    assert study.run_cli(*PLUGIN_OPTIONS).code == 3
    assert read_column(study, "tversky") == approx([64 / (64 + 0.3 * 32), 0, 0, None, 0])


def test_error_rate_scores_missing_file_as_worst(study):
    @segeval.metric(better="lower", range=(0, 1))
    def miss_rate(pair):
        return pair.counts.fn / (pair.counts.tp + pair.counts.fn)

    rows = study.add(CUBE_SHIFTED_X, CUBE).add(None, CUBE, "b").run(metrics=["miss_rate"]).rows
    assert [row["miss_rate"] for row in rows] == [0.25, 1]


def test_correlation_of_minus_one_fails_worst_gate(study):
    @segeval.metric(better="higher", range=(-1, 1))
    def correlation(pair):
        return -1

    gate = {"metric": "correlation", "statistic": "worst", "min": 0.9}
    assert (
        not study.add(CUBE, CUBE)
        .run(metrics=["correlation"], gates=[gate])
        .summary["gates"]["passed"]
    )


def test_pair_attributes():
    recorded, spacing = {}, (1, 2, 3)

    @segeval.metric(better="higher", range=(0, 1))
    def probe(pair):
        recorded.update(
            counts=tuple(pair.counts),
            lesions=tuple(pair.lesions.counts),
            spacing=pair.spacing,
            distances=pair.distances.from_prediction.values,
            arrays=pair.arrays,
        )
        return 1

    segeval.evaluate(CUBE_SHIFTED_X, CUBE, spacing, {"metrics": ["probe"]})
    borders = [oracle.find_border(mask > 0) for mask in (CUBE_SHIFTED_X, CUBE)]
    assert recorded.pop("distances") == approx(np.sort(oracle.compute_distances(*borders, spacing)))
    assert np.array_equal(
        recorded.pop("arrays"), [mask[1:8, 1:7, 1:7] for mask in (CUBE_SHIFTED_X, CUBE)]
    )
    assert recorded == {
        "counts": (48, 16, 16, 12**3 - 80),
        "lesions": (1, 0, 0),
        "spacing": spacing,
    }


def test_workers_load_plugin_helpers(cohort):
    Path("weights.py").write_text("ALPHA = 0.3")
    Path("mine.py").write_text(
        TVERSKY_SOURCE.replace("ALPHA = 0.3", "from weights import ALPHA") + WORST_SHARE_SOURCE
    )
    metrics = "metrics=[dice, tversky, share_with_misses]"
    process = run_subprocess(
        "run",
        *cohort.directories,
        "--out",
        "out",
        "--jobs",
        2,
        "--plugin",
        "mine.py",
        "--set",
        metrics,
    )
    assert process.returncode == 0, process.stderr
    assert read_column(cohort, "tversky") == approx([1, 0.75, 0.5, 0.25] * 2)
    assert segeval.load_results("out").summary["macro"]["share_with_misses"] == 0.75


def test_changed_source_is_rescored_and_incomparable(study):
    study.add(LARGER_MASK, CUBE).run_cli(*PLUGIN_OPTIONS)
    before = segeval.load_results(study.out)
    assert "Resumed" in study.run_cli(*PLUGIN_OPTIONS).err
    Path("mine.py").write_text(TVERSKY_SOURCE + "# A comment costs no baseline.")
    study.run_cli(*PLUGIN_OPTIONS)
    assert segeval.compare({"before": before, "after": study.out})["metrics"] == ["dice", "tversky"]
    Path("mine.py").write_text(TVERSKY_SOURCE.replace("0.3", "0.5"))
    assert "Resumed" not in study.run_cli(*PLUGIN_OPTIONS).err
    assert read_column(study, "tversky") == [0.8]
    with pytest.raises(segeval.UsageError, match="the code of tversky"):
        segeval.compare({"before": before, "after": study.out})


def test_results_are_usable_without_plugin(cohort):
    Path("mine.py").write_text(TVERSKY_SOURCE + WORST_SHARE_SOURCE)
    options = ["--plugin", "mine.py", "--set", "metrics=[tversky, share_with_misses]"]
    cohort.run_cli(*options)
    Path("mine.py").write_text("raise SystemExit('must not be loaded')")
    gates = "gates=[{metric: tversky, min: 0.6}, {metric: share_with_misses, max: 0.75}]"
    assert run_cli("gate", "out", "--set", gates, "--baseline", "out").code == 0
    assert run_cli("gate", "out", "--set", gates.replace("0.6", "0.7")).code == 4
    assert run_cli("compare", "a=out", "b=out", "--out", "compared", "--report").code == 0
    assert run_cli("report", "out").code == 0
    rerun = run_cli("run", *cohort.directories, "--config", "out/protocol.yaml", "--out", "again")
    assert (rerun.code, "--plugin" in rerun.err) == (2, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("return 1 / pair.counts.fp", "(mine.py, line 4: return 1 / pair.counts.fp)"),
        ("return 0.5 if pair.counts.fp else 2", "outside its range"),
        ("return 0.5 if pair.counts.fp else float('nan')", "not a number"),
    ],
)
def test_plugin_error_affects_only_its_case(study, line, cause):
    Path("mine.py").write_text(
        "import segeval\n@segeval.metric(better='higher', range=(0, 1))\n"
        f"def tversky(pair):\n    {line}"
    )
    result = study.add(CUBE, CUBE).add(CUBE_SHIFTED_X, CUBE, "b").run_cli(*PLUGIN_OPTIONS)
    assert (result.code, cause in result.err, "Traceback" in result.err) == (3, True, False)
    assert read_column(study, "status") == ["error", "ok"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("range=(0, 1)", "range=(-float('inf'), 1)", "no worst end"),
        (", range=(0, 1)", "", "range"),
        ('"higher"', '"high"', "'higher'"),
        ("def tversky", "def dice", "Rename"),
        ("def tversky", "def status", "Rename"),
        ("ALPHA = 0.3", "ALPHA = BETA", "line 4: ALPHA = BETA"),
        ("ALPHA = 0.3", "ALPHA = (", "line 4"),
        ("@segeval", "# ", "defines no metric"),
    ],
)
def test_invalid_plugin_is_refused_with_cause(study, old, new, cause):
    Path("mine.py").write_text(TVERSKY_SOURCE.replace(old, new))
    result = study.add(CUBE, CUBE).run_cli(*PLUGIN_OPTIONS)
    assert (result.code, cause in result.err, "mine.py" in result.err) == (2, True, True)


def test_declared_needs_are_compared_and_enforced(study):
    @segeval.metric(better="higher", range=(0, 1), needs=["counts"])
    def modest(pair):
        return pair.counts.tp / 64

    @segeval.metric(better="higher", range=(0, 1))
    def undeclared(pair):
        return pair.counts.tp / 64

    @segeval.metric(better="higher", range=(0, 9), needs=["counts"])
    def untruthful(pair):
        return pair.tolerance_mm

    def compare_across_tolerances(name):
        runs = {str(t): study.run(metrics=[name], surface={"tolerance_mm": t}) for t in (1, 2)}
        return segeval.compare(runs)

    study.add(CUBE_SHIFTED_X, CUBE)
    assert compare_across_tolerances("modest")["macro"]["modest"] == {"1": 0.75, "2": 0.75}
    with pytest.raises(segeval.UsageError, match="tolerance_mm"):
        compare_across_tolerances("undeclared")
    assert "not among its needs" in join_messages(
        study.run(metrics=["untruthful"]), "metric_failed"
    )


def test_entry_point_adds_metrics(study, monkeypatch):
    (info := Path("site/own_metrics-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: own-metrics\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[segeval.metrics]\nown = own_metrics\n")
    Path("site/own_metrics.py").write_text(TVERSKY_SOURCE)
    monkeypatch.syspath_prepend("site")
    registry._load_installed_metrics.cache_clear()
    try:
        assert study.add(CUBE_SHIFTED_X, CUBE).row(metrics=["tversky"])["tversky"] == 0.75
    finally:
        registry._load_installed_metrics.cache_clear()
        sys.modules.pop("own_metrics", None)


def declare_precision_of_cohort(name="pooled_precision"):
    def pooled(shares):
        return shares.mean()

    pooled.__name__ = name
    segeval.cohort_metric(
        collect=lambda pair: pair.counts.tp / pair.prediction.count, better="higher", range=(0, 1)
    )(pooled)


def test_collector_receives_only_existing_rows(study):
    declare_precision_of_cohort()
    results = study.add(CUBE_SHIFTED_X, CUBE).add(CUBE, CUBE, "b").run(metrics=["pooled_precision"])
    assert (results.complete, results.summary["macro"]) == (True, {"pooled_precision": 0.875})


@pytest.mark.parametrize("reference", [CUBE, EMPTY])
def test_failed_collector_scores_worst(study, reference):
    declare_precision_of_cohort()
    results = (
        study.add(CUBE, CUBE).add(EMPTY, reference, "b").run(metrics=["dice", "pooled_precision"])
    )
    assert [(row["status"], row["dice"]) for row in results.rows] == [("ok", 1), ("error", 0)]
    assert not results.complete and "ZeroDivisionError" in join_messages(results, "metric_failed")


def test_plugin_name_cannot_affect_built_in_metric(study):
    declare_precision_of_cohort("volumes")
    macro = study.add(LARGER_MASK, CUBE).run(metrics=["volumes", "volume_bias_ml"]).summary["macro"]
    assert macro == approx({"volumes": 2 / 3, "volume_bias_ml": 0.032})


def test_cohort_function_rejected_draws_and_range(cohort):
    declare = segeval.cohort_metric(
        collect=lambda pair: pair.counts.fn, better="lower", range=(0, 1)
    )

    @declare
    def raise_on_input(missed):
        assert missed.min() == 0
        return missed.mean() / 64

    @declare
    def too_large(missed):
        return missed.mean()

    results = cohort.run(metrics=["raise_on_input", "too_large"])
    assert results.summary["macro"] == {"raise_on_input": 24 / 64, "too_large": None}
    assert "24.0, outside its range" in join_messages(results, "metric_failed")


def test_distances_include_missed_slices(study):
    @segeval.metric(better="lower", range=(0, float("inf")), unit="mm")
    def furthest(pair):
        return pair.distances.from_reference.values[-1]

    results = study.add(CUBE_SHIFTED_X, CUBE).run(metrics=["furthest"], surface={"slice_axis": 0})
    assert "distances_by_slice" in join_messages(results, "metric_failed")


@pytest.mark.parametrize(
    ("body", "helper"),
    [
        ("return helper()\ndef helper(): return {}", None),
        ("import side; return side.V", "V = {}"),
        ("return Weights.V\nfrom side import Weights", "class Weights:\n    V = {}"),
    ],
    ids=["below", "imported late", "in a class"],
)
def test_definition_includes_helpers(study, body, helper):
    results = {}
    for value in ("0.25", "0.750"):
        Path("side.py").write_text((helper or "").format(value))
        Path("mine.py").write_text(
            TVERSKY_SOURCE.replace("c = pair.counts", body.format(value)).split("    return c.tp")[
                0
            ]
        )
        study.add(CUBE, CUBE).run_cli(*PLUGIN_OPTIONS)
        results[value] = segeval.load_results(study.out)
        assert read_column(study, "tversky") == [float(value)]
    with pytest.raises(segeval.UsageError, match="the code of tversky"):
        segeval.compare(results)


def test_changed_script_constant_is_rescored(study):
    @segeval.metric(better="higher", range=(0, 1))
    def constant(pair):
        return level

    for level in (0.3, 0.9):
        results = segeval.run(
            *study.add(CUBE, CUBE).directories, {"metrics": ["constant"]}, out=study.out
        )
        assert results.rows[0]["constant"] == level


def test_duplicate_helper_name_is_refused(study):
    for directory in map(Path, "AB"):
        directory.mkdir()
        (directory / "utils.py").touch()
        (directory / "m.py").write_text(
            "import utils" + TVERSKY_SOURCE.replace("tversky", f"in_{directory}")
        )
    result = study.add(CUBE, CUBE).run_cli("--plugin", "A/m.py", "--plugin", "B/m.py")
    assert (result.code, "a different 'utils'" in result.err) == (2, True)


@pytest.mark.parametrize("memoise", ["functools.cache", "numba.njit(cache=True)"])
def test_cached_helpers_work_on_rerun_and_in_workers(cohort, memoise):
    helper = f"import functools, numba\n@{memoise}\ndef alpha(): return 0.3\n"
    Path("mine.py").write_text(helper + TVERSKY_SOURCE.replace("+ ALPHA", "+ alpha()"))
    for run, jobs in enumerate([1, 1, 2]):
        process = run_subprocess(
            "run", *cohort.directories, *PLUGIN_OPTIONS, "--jobs", jobs, "--out", f"out{run}"
        )
        assert process.returncode == 0, process.stderr


def test_plugin_distance_is_capped_at_miss_penalty(study):
    @segeval.metric(better="lower", range=(0, float("inf")), unit="mm")
    def far(pair):
        return 500

    assert study.add(CUBE, CUBE).row(metrics=["far"])["far"] == approx(12 * 3**0.5)


@pytest.mark.parametrize("jobs", [1, 2])
def test_plugin_output_stays_out_of_json(cohort, jobs):
    Path("mine.py").write_text(TVERSKY_SOURCE.replace("    c = ", "    print('here')\n    c = "))
    process = run_subprocess("run", *cohort.directories, *PLUGIN_OPTIONS, "--json", "--jobs", jobs)
    assert "here" in process.stderr and json.loads(process.stdout)["complete"]
