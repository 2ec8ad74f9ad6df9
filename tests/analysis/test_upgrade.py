"""Results of format version 2 are migrated from their rows, or refused with the renewing command.

Release 0.2.0 wrote the directories under stored/version-2, from the inputs that the tests rebuild.
"""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from pytest import approx

import segeval
from segeval.analysis import outdated
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, CUBE_SHIFTED_Z, EMPTY, ROOT, run_cli

STORED_DIRECTORY = ROOT / "tests" / "stored" / "version-2"


def copy_results(name):
    return Path(shutil.copytree(STORED_DIRECTORY / name, "old"))


def edit_summary(directory, old, new):
    text = (directory / "summary.json").read_text("utf-8")
    assert old in text
    (directory / "summary.json").write_text(text.replace(old, new), "utf-8")


def add_cases(study, pairs):
    for index, pair in enumerate(pairs):
        study.add(*pair, f"c{index}")
    return study.directories


@pytest.mark.parametrize(
    "name", sorted(path.name for path in STORED_DIRECTORY.iterdir() if path.is_dir())
)
def test_results_open_as_stored(name):
    directory = copy_results(name)
    assert segeval.load_results(directory).summary == json.loads(
        (directory / "summary.json").read_bytes()
    )
    assert "macro" in str(segeval.load_results(directory))


@pytest.mark.parametrize("metric", ["shift_superior", "signed_assd"])
def test_signed_penalties_are_migrated(study, metric):
    old_directory = copy_results("signed")
    directories = add_cases(
        study, [(CUBE_SHIFTED_Z, CUBE), (CUBE_SHIFTED_Z, CUBE), (EMPTY, CUBE), (CUBE, EMPTY)]
    )
    new_results = segeval.run(*directories, old_directory / "protocol.yaml")
    gates = {
        "gates": [{"metric": metric, "statistic": s, "max_worsening": 0} for s in ("mean", "worst")]
    }
    assert segeval.gate(new_results, gates, baseline=old_directory).passed
    assert segeval.gate(old_directory, gates, baseline=new_results).passed
    assert not segeval.gate(old_directory, {"gates": [{"metric": metric, "max": 1e6}]}).passed
    comparison = segeval.compare({"old": old_directory, "new": new_results}, metrics=[metric])
    rows = [row for row in comparison["models"] if row["metric"] == metric]
    expected = (approx(1 if metric == "shift_superior" else 0), 2, 2)
    assert [(row["mean"], row["n"], row["n_missed"]) for row in rows] == [expected] * 2


def test_missing_case_is_migrated(study):
    old_directory = copy_results("missing-case")
    new_results = segeval.run(
        *add_cases(study, [(CUBE_SHIFTED_Z, CUBE), (CUBE_SHIFTED_Z, CUBE), (None, CUBE)]),
        old_directory / "protocol.yaml",
    )
    macro = segeval.compare({"old": old_directory, "new": new_results})["macro"]
    expected = {"volume_difference_ml": 0, "lesion_ap": None, "volume_bias_ml": None}
    assert macro == {name: {"old": value, "new": value} for name, value in expected.items()}


def test_failed_cohort_metric_passes_no_gate():
    assert (
        run_cli(
            "gate", copy_results("failed-metric"), "--set", "gates=[{metric: dice, min: 0}]"
        ).code
        == 3
    )


@pytest.mark.parametrize(
    ("name", "metric", "reason"),
    [
        ("drawn-slices", "hd95", "within the drawn slices"),
        ("filled-prediction", "dice", "no longer filled"),
        ("same-input", "dice", "against themselves"),
    ],
)
def test_changed_values_are_refused(name, metric, reason):
    old_directory = copy_results(name)
    for result in (
        run_cli("gate", old_directory, "--set", f"gates=[{{metric: {metric}, min: 0}}]"),
        run_cli("compare", f"a={old_directory}", f"b={old_directory}", "--out", "compared"),
    ):
        message = " ".join(result.err.split())
        assert (result.code, reason in message, "segeval run" in message) == (2, True, True)


def test_unchanged_metric_is_baseline_and_command_renews_others(study):
    copy_results("drawn-slices")
    study.add(CUBE_SHIFTED_X, CUBE)

    def run_gate(metric):
        gates = f"gates=[{{metric: {metric}, max_worsening: 0}}]"
        return study.run_cli("--config", "old/protocol.yaml", "--set", gates, "--baseline", "old")

    assert run_gate("dice").code == 0
    rejected_gate = run_gate("hd95")
    assert rejected_gate.code == 2
    assert (
        run_cli(
            *shlex.split(rejected_gate.err.rpartition("segeval ")[2], posix=os.name != "nt")
        ).code
        == 0
    )
    assert run_gate("hd95").code == 0


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("filled-prediction", "The prediction skips", "The reference skips"),
        (
            "same-input",
            "refs was scored against itself.",
            "Every prediction has the same bytes as its",
        ),
        ("same-input", '"format_version": 2', '"format_version": 3'),
    ],
)
def test_rules_accept_unchanged_results(name, old, new):
    edit_summary(directory := copy_results(name), old, new)
    outdated.require_current(segeval.load_results(directory), ["dice"])


def test_signed_mean_over_raters_is_refused():
    results = segeval.load_results(copy_results("signed"))
    keys = results.protocol.to_dict()
    keys["reference"]["raters"] = "mean"
    results = results.replace_statistics(protocol=segeval.load_protocol(keys))
    outdated.require_current(results, ["dice"])
    with pytest.raises(segeval.UsageError, match="no longer take a penalty"):
        outdated.require_current(results, ["shift_superior"])


def test_private_subgroup_opens_and_stays_out_of_report(monkeypatch):
    monkeypatch.setattr(
        "segeval.storage.migrations.list_subgroup_columns", lambda table, protocol: []
    )
    results = segeval.load_results(copy_results("signed"))
    assert list(results.summary["groups"]["surgeon"]) == ["Dr Kildare", "Dr Zhivago"]
    assert "Kildare" not in str(results)


@pytest.mark.parametrize("code", ["inverted", "transposed", "label_mismatch"])
def test_misreading_warning_is_refused(code):
    old_directory = copy_results("signed")
    summary = json.loads((old_directory / "summary.json").read_bytes())
    summary["findings"].append({"level": "warning", "code": code, "message": "Misread."})
    (old_directory / "summary.json").write_text(json.dumps(summary))
    for command in (
        ["gate", old_directory, "--set", "gates=[{metric: signed_assd, max: 1}]"],
        ["compare", f"a={old_directory}", f"b={old_directory}"],
    ):
        result = run_cli(*command)
        assert result.code == 2 and "numbered differently" in result.err
