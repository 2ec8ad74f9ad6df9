"""Tests that results of earlier releases load completely. The files in stored/ are never regenerated.

In each `results`, a 4×4×4 cube is predicted one 2 mm slice off in case a, which also misses a small
structure, exactly in case b, and not at all in case c.
"""

import json
import os
import shlex
import shutil

import numpy as np
import pytest

import segeval
from segeval.aggregation.summary import FORMAT_VERSION
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, ROOT, read_result_files, run_cli

STORED = ROOT / "tests" / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored_directory(request, tmp_path):
    return shutil.copytree(STORED / f"version-{request.param}", tmp_path / "stored")


def test_stored_results_load_rows(stored_directory):
    results = segeval.load_results(stored_directory / "results")
    assert [(row["status"], row["dice"], row["hd95"], row["site"]) for row in results.rows] == [
        ("ok", 0.75, 2, "north"),
        ("missed", 0, 100, "north"),
        ("ok", 1, 0, "north"),
        ("absent", None, None, "north"),
        ("missing", 0, 100, "south"),
        ("missing", 0, 100, "south"),
    ]


def test_resaving_preserves_files(stored_directory):
    segeval.load_results(stored_directory / "results").save("again")
    before, after = read_result_files(stored_directory / "results"), read_result_files("again")
    assert before.keys() == after.keys()
    for name in before.keys() - {"protocol.yaml"}:  # which gains any new keys
        assert before[name].splitlines() == after[name].splitlines(), name


@pytest.mark.parametrize("name", ["protocol.yaml", "results/protocol.yaml"])
def test_stored_protocols_keep_values(stored_directory, name):
    def contains_values(actual, expected):
        if isinstance(expected, dict):
            return all(contains_values(actual[key], value) for key, value in expected.items())
        return actual == expected

    expected = json.loads((stored_directory / "results/summary.json").read_bytes())["protocol"]
    assert contains_values(segeval.load_protocol(stored_directory / name).to_dict(), expected)


@pytest.mark.usefixtures("blank_charts")
def test_commands_accept_stored_results(stored_directory):
    results = stored_directory / "results"
    assert run_cli("gate", results).code == 3
    assert run_cli("compare", f"x={results}", f"y={results}", "--out", "comparison").code == 3
    assert run_cli("report", results).code == 0


def test_plugin_results_load_without_plugin():
    results = segeval.load_results(STORED / "version-2/plugin")
    assert [row["found_share"] for row in results.rows if row["structure"] == "1"] == [0.75, 1, 0]


def write_baseline_inputs(study):
    """Write the cases of version-1/empty-rows: each status, and foreground outside the reference."""
    padded_prediction = np.pad(CUBE, [(0, 90), (0, 0), (0, 0)])
    padded_prediction[-2:, :2, :2] = 1
    pairs = [
        (CUBE_SHIFTED_X, CUBE),
        (EMPTY, CUBE),
        (CUBE, EMPTY),
        (EMPTY, EMPTY),
        (padded_prediction, CUBE),
    ]
    for case, pair in enumerate(pairs):
        study.add(*pair, f"c{case}")
    return study


def write_inverted_inputs(study):
    """Write the case of version-1/inverted, whose values that release read inverted."""
    for directory in study.directories:
        shutil.copy(STORED / "version-1" / f"inverted-{directory.name}.tif", directory / "a.tif")
    return study


@pytest.mark.parametrize(
    "metric", ["dice", "precision", "hd", "lesion_fp", "lesion_precision", "apl"]
)
def test_version_1_baseline_shows_no_false_worsening(study, metric):
    old = shutil.copytree(STORED / "version-1/empty-rows", "old")
    new = segeval.run(*write_baseline_inputs(study).directories, f"{old}/protocol.yaml")
    gates = {
        "gates": [
            {"metric": metric, "statistic": statistic, "max_worsening": 0}
            for statistic in ("mean", "worst")
        ]
    }
    assert segeval.gate(new, gates, baseline=old).passed
    assert segeval.gate(old, gates, baseline=new).passed
    comparison = segeval.compare({"old": old, "new": new}, metrics=[metric])
    assert comparison["macro"][metric]["old"] == comparison["macro"][metric]["new"]
    assert [row["difference"] for row in comparison["pairs"]] == [0]


def test_version_1_baseline_is_rejected_if_inputs_read_differently(study):
    shutil.copytree(STORED / "version-1/inverted", "old")
    gate_options = [
        "--config",
        "old/protocol.yaml",
        "--set",
        "gates=[{metric: dice, max_worsening: 0}]",
    ]
    result = write_inverted_inputs(study).run_cli(*gate_options, "--baseline", "old")
    assert (result.code, "was 0.9688, and is 0.75" in " ".join(result.err.split())) == (2, True)
    assert (
        run_cli(*shlex.split(result.err.rpartition("segeval ")[2], posix=os.name != "nt")).code == 0
    )
    assert study.run_cli(*gate_options, "--baseline", "old").code == 0
