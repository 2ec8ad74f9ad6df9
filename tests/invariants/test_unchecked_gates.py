"""Tests that a gate fails, or a run is rejected, when its condition could not be checked."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import segeval
from segeval.protocol.preset_files import list_preset_names
from tests.support.cohorts import METRICS, evaluate_cohort, make_random_cases
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_block,
    make_surface_example,
    run_cli,
)
from tests.support.strategies import seeds
from tests.support.writers import REFERENCE, WRITERS

TWO_STRUCTURES = CUBE + make_block(np.s_[8:10, 8:10, 8:10], label=2)


def make_lenient_gates(structure):
    """Return gates on `structure` that any value of any metric passes."""
    gates = [{"metric": name, "min": -1e9} for name in METRICS]
    gates += [{"max_missed": 99}, {"max_spurious": 99}]
    return [gate | {"structure": structure} for gate in gates]


@settings(max_examples=3)
@given(seeds)
@pytest.mark.parametrize("both_empty", ["skip", "perfect"])
@pytest.mark.parametrize("scope", ["tumour", "*", "macro"])
def test_mistyped_label_fails_covering_gates(scope, both_empty, seed):
    results = evaluate_cohort(
        *make_random_cases(np.random.default_rng(seed)),
        structures={"liver": 1, "tumour": 22},
        metrics=list(METRICS),
        empty={"both": both_empty},
        accept_findings=["inverted"],  # random masks may fill the corners
    )
    checks = segeval.gate(results, {"gates": make_lenient_gates(scope)}).checks[1:]
    covering_checks = [check for check in checks if check.structure != "liver"]
    assert len(covering_checks) == len(METRICS) + 2
    assert all(
        not check.passed and "No reference has" in check.message for check in covering_checks
    )


def test_absent_structure_fails_only_gates_naming_it():
    results = evaluate_cohort(
        [TWO_STRUCTURES], [TWO_STRUCTURES], structures={"liver": 1, "tumour": 2, "rare": 3}
    )
    verdicts = [
        segeval.gate(results, {"gates": [{"metric": "dice", "structure": scope, "min": 1}]})
        for scope in ("*", "macro", "rare")
    ]
    assert [verdict.passed for verdict in verdicts] == [True, True, False]


@pytest.mark.parametrize("option", ["--junit", "--markdown"])
def test_gate_output_requires_gates(study, option):
    study.add(CUBE, CUBE)
    assert study.run_cli("--config", study.write_config(""), option, "verdict").code == 2
    gate_config = study.write_config("gates: [{metric: dice, min: 0.5}]")
    assert study.run_cli("--config", gate_config, "--no-gates", option, "verdict").code == 2
    assert not Path("verdict").exists() or not Path("verdict").read_text()


def test_preset_overrides_starter_protocol(study):
    prediction, reference, spacing = make_surface_example()
    study.add(prediction, reference, spacing=spacing)
    assert run_cli("init", study.references, "--out", "start.yaml").code == 0
    results = segeval.run(*study.directories, "start.yaml", preset="medpy")
    pooled_hd95 = study.row(metrics=["hd95_pooled"])["hd95_pooled"]
    assert (results.rows[0]["hd95"], join_messages(results, "preset_overridden")) == (
        pooled_hd95,
        "",
    )
    assert pooled_hd95 != study.row()["hd95"]


@pytest.mark.parametrize("preset", sorted(set(list_preset_names()) - {"default"}))
def test_preset_overrides_are_reported(study, preset):
    study.add(CUBE_SHIFTED_X, CUBE)
    preset_results = study.run(preset=preset, aggregate={"seed": 3})
    assert "preset_overrides" not in preset_results.summary and not join_messages(
        preset_results, "preset_overridden"
    )
    both_empty = "skip" if preset_results.protocol.empty.both == "perfect" else "perfect"
    result = study.run_cli("--preset", preset, "--set", f"empty.both={both_empty}")
    assert segeval.load_results(study.out).summary["preset_overrides"] == {"empty.both": both_empty}
    assert "empty.both" in result.err and "empty.both" in result.out


def test_preset_label_conflict_suggests_mapping(study):
    """nnU-Net's converter gives oedema 1 and the necrotic core 2; BraTS has them the other way."""
    reference = CUBE + make_block(np.s_[3:5, 3:5, 3:5]) + make_block(np.s_[3, 3, 3])
    study.add(CUBE + 2 * make_block(np.s_[3, 3, 3]), reference)
    regions = {"whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing tumor": [3]}
    (study.root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, **regions}}))
    result = study.run_cli("--preset", "brats2023-gli")
    assert result.code == 2
    mapping = study.write_config(result.err[result.err.index("structures:") :])
    rows = segeval.run(*study.directories, mapping, preset="brats2023-gli").rows
    assert {row["structure"]: row["dice"] for row in rows} == {"WT": 1, "TC": 2 / 9, "ET": 1}


@pytest.mark.parametrize(
    ("manifest", "protocol", "options"),
    [
        ("case,dice\na,1", "", []),
        ("case,site\na,1", "aggregate: {subgroups: [centre]}", []),
        ("case\na", "gates: [{metric: apl, max: 1}]", []),
        ("case\na", "structures: {liver: 1}\ngates: [{structure: lever, max_missed: 0}]", []),
        ("case\na", "gates: [{structure: 7, max_missed: 0}]", ["--deep"]),
    ],
)
def test_check_predicts_run_errors(study, manifest, protocol, options):
    Path("m.csv").write_text(manifest)
    common_options = [
        "--manifest",
        "m.csv",
        "--config",
        study.add(CUBE, CUBE).write_config(protocol),
    ]
    run_result, check_result = (
        study.run_cli(*common_options),
        run_cli("check", *study.directories, *common_options, *options),
    )
    assert (run_result.code, check_result.code) == (2, 2)
    assert " ".join(run_result.err.rpartition("error: ")[2].split()) in " ".join(
        (check_result.out + check_result.err).split()
    )


@pytest.mark.usefixtures("blank_charts")
def test_report_shows_gates_of_run(study):
    def render_report():
        return segeval.write_report(study.out, pictures=0).read_text("utf-8")

    config = study.add(CUBE_SHIFTED_X, CUBE).write_config("gates: [{metric: dice, min: 0.5}]")
    study.run_cli("--config", config, "--no-gates")
    assert "--no-gates" in render_report() and "sets no limits" not in render_report()
    study.run_cli("--config", config)
    assert run_cli("gate", study.out, "--set", "gates.0.min=0.9").code == 4
    assert "at least 0.5" in render_report()


def test_unreadable_reference_reports_only_bad_input(study):
    (study.add(CUBE, None).references / "a.nii.gz").write_bytes(b"nothing")
    assert [finding.code for finding in study.run().findings] == ["bad_input"]


def test_explain_answers_each_expected_value(study):
    study.add(CUBE_SHIFTED_X, CUBE)
    matches = segeval.explain(*study.directories, expect=["hd95=1", "dice=0.75"])["expected"]
    assert [match["metric"] for match in matches] == ["hd95", "dice"]


@pytest.mark.parametrize("side", ["preds", "refs"])
def test_preset_is_checked_against_dataset_json_on_either_side(study, side):
    labels = {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumor": 3}
    (study.add(CUBE, CUBE).root / side / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert "TC: [2, 3]" in study.run_cli("--preset", "brats2023-gli").err


def test_label_matching_other_organ_name_warns(study):
    for directory in study.directories:
        WRITERS["seg"](directory / "a", REFERENCE)
    results = study.run(structures={"liver": 1, "spleen": 2})
    assert "'Kidney L' for spleen" in join_messages(results, "taken_by_number")
