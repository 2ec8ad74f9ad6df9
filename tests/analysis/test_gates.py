"""Quality gates: limits, baselines, error messages and output files."""

from xml.etree import ElementTree

import numpy as np
import pytest

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    make_block,
    make_results,
    run_cli,
)

SMALL_ORGAN = make_block(np.s_[9:11, 9:11, 9:11], label=2)


def evaluate_gate(results, baseline=None, **gate):
    return segeval.gate(results, {"gates": [gate]}, baseline=baseline)


@pytest.mark.parametrize(
    ("statistic", "value"),
    [
        ("mean", 0.6),
        ("median", 0.7),
        ("worst", 0.2),
        ("max", 0.9),
        ("q1", 0.45),
        ("n", 3),
        ("ci_low", 0),  # with three cases, the interval spans the whole range
    ],
)
def test_minimum_and_maximum_on_any_statistic(statistic, value):
    results, gate = make_results([0.9, 0.2, 0.7]), {"metric": "dice", "statistic": statistic}
    assert evaluate_gate(results, **gate, min=value, max=value).passed
    assert not evaluate_gate(results, **gate, min=value + 1e-6).passed
    assert not evaluate_gate(results, **gate, max=value - 1e-6).passed


def test_failure_names_structure_value_limit_and_cases():
    failed = evaluate_gate(make_results([0.9, 0.2, 0.7]), metric="dice", min=0.8).checks[1]
    assert failed.message == (
        "s0 Dice is 0.600; required at least 0.800 (n = 3). "
        "Lowest cases: c0001 (0.200), c0002 (0.700)."
    )


def test_undefined_value_fails():
    results = make_results([[0.9, np.nan]])
    assert not evaluate_gate(results, metric="dice", structure="s1", min=0).passed
    assert not evaluate_gate(
        results, metric="dice", structure="s0", statistic="ci_low", min=0
    ).passed
    assert evaluate_gate(results, metric="dice", structure="*", min=0.5).passed


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ("{metric: dice, structure: livr, min: 0.5}", "Did you mean 'liver'"),
        ("{metric: rmsd, max: 5}", "not among the metrics"),
        ("{metric: dice, max_worsening: 0.1}", "--baseline"),
        ("{max_newly_missed: 0}", "--baseline"),
        ("{metric: hd95, statistic: trimmed_mean, max: 5}", "can hide a miss"),
        ("{metric: dice}", "needs a limit"),
        ("{metric: dice, minimum: 1}", "Did you mean 'min'"),
    ],
)
def test_vacuous_gate_is_refused_before_scoring(study, gate, cause):
    result = study.add(CUBE, CUBE).run_cli(
        "--config", study.write_config(f"structures: {{liver: 1}}\ngates: [{gate}]")
    )
    assert (result.code, cause in result.err, study.out.exists()) == (2, True, False)


def test_gate_matches_no_discovered_structure(study):
    config = study.write_config("gates: [{metric: dice, structure: 7, min: 0.5}]")
    assert study.add(CUBE, CUBE).run_cli("--config", config).code == 2
    assert segeval.load_results(study.out).complete
    with pytest.raises(segeval.ProtocolError, match="matches nothing"):
        evaluate_gate(make_results([np.nan]), metric="dice", min=0)


def test_dropped_organ_fails_despite_higher_mean(study):
    new_study = Study(study.root / "new")
    for name in "abcdefgh":
        study.add(CUBE_SHIFTED_X + SMALL_ORGAN, CUBE + SMALL_ORGAN, name)
        new_study.add(CUBE + SMALL_ORGAN * (name != "c"), CUBE + SMALL_ORGAN, name)
    study.run_cli()
    config = new_study.write_config(
        "gates:\n- {max_newly_missed: 0}\n- {metric: dice, structure: macro, max_worsening: 0}"
    )
    result = new_study.run_cli(
        "--config", config, "--baseline", study.out, "--junit", "j.xml", "--markdown", "g.md"
    )
    assert result.code == 4
    (failure,) = ElementTree.parse("j.xml").iter("failure")
    assert (
        failure.get("message") == "structure 2: 1 newly missed case; allowed 0. Affected cases: c."
    )
    assert failure.text in result.out and failure.text in (study.root / "g.md").read_text()
    assert run_cli("gate", new_study.out, "--config", config, "--baseline", study.out).code == 4
    assert run_cli("gate", new_study.out, "--config", config, "--baseline", new_study.out).code == 0
    assert new_study.run_cli("--config", config, "--baseline", new_study.out).code == 2


def test_worsening_follows_direction_and_counts_false_positives(study):
    baseline = study.add(CUBE, CUBE).add(EMPTY, EMPTY, "b").run()
    moved, false_positive = (
        study.add(CUBE_SHIFTED_X, CUBE).run(),
        study.add(CUBE, CUBE).add(CUBE, EMPTY, "b").run(),
    )
    for results, metric, worsening in [
        (moved, "dice", 0.25),
        (moved, "hd95", 1),
        (false_positive, "dice", 0.5),
    ]:
        assert evaluate_gate(results, baseline, metric=metric, max_worsening=worsening).passed
        assert not evaluate_gate(
            results, baseline, metric=metric, max_worsening=worsening - 1e-6
        ).passed
        assert evaluate_gate(baseline, results, metric=metric, max_worsening=0).passed
    assert not evaluate_gate(
        false_positive, baseline, metric="dice", statistic="worst", max_worsening=0.9
    ).passed


def test_incomplete_results_fail_and_are_no_baseline(study):
    config = study.write_config("gates: [{metric: dice, min: 0}]\nsurface: {not even read: 1}")
    study.add(CUBE, CUBE).add(None, CUBE, "b").run_cli()
    result = run_cli("gate", study.out, "--config", config)
    assert (result.code, "Affected cases: b" in result.out) == (3, True)
    with pytest.raises(segeval.UsageError, match="baseline is incomplete"):
        evaluate_gate(study.add(CUBE, CUBE, "b").run(), study.out, metric="dice", max_worsening=0)


def test_baseline_compatibility_ignores_unused_keys(study):
    baseline, gate = (
        study.add(CUBE_SHIFTED_X, CUBE).add(CUBE, CUBE, "b").run(),
        {"metric": "dice", "max_worsening": 0},
    )
    unused_keys = {
        "metrics": ["dice"],
        "surface": {"tolerance_mm": 9},
        "aggregate": {"seed": 1},
        "gates": [{"max_missed": 0}],
    }
    assert evaluate_gate(study.run(**unused_keys), baseline, **gate).passed
    with pytest.raises(
        segeval.UsageError, match=r"surface\.percentile_rule \(max against pooled\)"
    ):
        evaluate_gate(study.run(surface={"percentile_rule": "pooled"}), baseline, **gate)
    with pytest.raises(segeval.UsageError, match=r"only one: b\."):
        evaluate_gate(study.add(None, CUBE_SHIFTED_X, "b").run(), baseline, **gate)


def test_names_are_escaped_and_inputs_are_kept(study):
    config = study.write_config("structures: {'<b>x|*': 1}\ngates: [{max_missed: 0}]")
    assert (
        study.add(EMPTY, CUBE)
        .run_cli("--config", config, "--junit", "j.xml", "--markdown", "g.md")
        .code
        == 4
    )
    assert ElementTree.parse("j.xml").find(".//failure/..").get("classname") == "<b>x|*"
    assert r"\<b\>x\|\*" in (study.root / "g.md").read_text()
    assert run_cli("gate", study.out, "--markdown", study.out / "cases.csv").code == 2


def test_one_protocol_creates_and_enforces_baseline(study):
    config = study.add(CUBE, CUBE).write_config("gates: [{metric: dice, max_worsening: 0.01}]")
    refused = study.run_cli("--config", config)
    assert (refused.code, "--no-gates" in refused.err) == (2, True)
    assert (
        run_cli("run", *study.directories, "--config", config, "--no-gates", "--out", "base").code
        == 0
    )
    assert (
        study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", config, "--baseline", "base").code == 4
    )


def test_baseline_allows_new_line_endings_not_new_scores(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    path = study.out / "cases.csv"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert segeval.load_results(study.out).rows[0]["dice"] == 0.75
    path.write_bytes(path.read_bytes().replace(b"ok,0.75", b"ok,0.25"))
    with pytest.raises(segeval.UsageError, match="its scores"):
        segeval.load_results(study.out)


@pytest.mark.parametrize("limit", ["min", "max", "max_worsening"])
def test_percent_limit_is_refused(limit):
    with pytest.raises(segeval.ProtocolError, match="from 0 to 1"):
        segeval.load_protocol({"gates": [{"metric": "dice", limit: 90}]})


def test_worst_of_signed_metric_is_magnitude(study):
    study.add(make_block(np.s_[2:3, 2:6, 2:6]), CUBE, "a").add(
        make_block(np.s_[2:8, 2:6, 2:6]), CUBE, "b"
    )
    check = evaluate_gate(
        study.run(metrics=["signed_rve"]), metric="signed_rve", statistic="worst", max=0.6
    ).checks[1]
    assert (check.passed, check.value, check.cases) == (False, 0.75, [("a", 0.75)])


def test_structure_readable_only_in_baseline(study):
    baseline = study.add(CUBE, CUBE, "a").add(SMALL_ORGAN, SMALL_ORGAN, "b").run()
    (study.references / "b.nii.gz").write_bytes(b"damaged")
    assert not evaluate_gate(
        study.run(), baseline, metric="dice", structure="macro", min=0.5
    ).passed


def test_baseline_without_foreground(study):
    study.add(EMPTY, EMPTY, "a").add(EMPTY, EMPTY, "b").run_cli()
    check = evaluate_gate(
        study.add(CUBE, EMPTY, "a").run(), study.out, metric="dice", max_worsening=0
    ).checks[1]
    assert (check.passed, check.value) == (False, 1)


def test_gate_outputs_do_not_overwrite_user_files(study):
    (manifest := study.root / "m.csv").write_text("case\na\n")
    assert study.add(CUBE, CUBE).run_cli("--manifest", manifest, "--markdown", manifest).code == 2
    study.out.mkdir()
    (study.out / "report.html").write_text("mine")
    assert study.run_cli("--report").code == 2
    assert (manifest.read_text(), (study.out / "summary.json").exists()) == ("case\na\n", False)


def test_gate_files_keep_other_text_and_drop_stale_verdict(study):
    notes, junit = study.root / "notes.md", study.root / "gates.xml"
    for path in (notes, junit):
        path.write_text("mine\n")
    gated = [
        "--config",
        study.add(CUBE, CUBE).write_config("gates: [{metric: dice, min: 1}]"),
        "--junit",
        junit,
    ]
    assert (study.run_cli(*gated).code, junit.read_text()) == (2, "mine\n")
    junit.unlink()
    assert [study.run_cli(*gated, "--markdown", notes).code for _ in range(2)] == [0, 0]
    assert notes.read_text("utf-8").startswith("mine\n") and "Gates passed" in notes.read_text(
        "utf-8"
    )
    assert ElementTree.parse(junit).find(".//testcase") is not None
    assert (run_cli("run", "nowhere", "refs", "--junit", junit).code, junit.read_text()) == (2, "")
