"""Tests that each command's `--json` output matches its published schema."""

import copy
import json
import runpy
import shutil
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from typer.main import get_command

from segeval.cli.main import app
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    ROOT,
    SAMPLES,
    run_cli,
    run_subprocess,
    write_manifest,
)

GENERATOR = runpy.run_path(ROOT / "docs/json_schemas.py")
COMMANDS = list(GENERATOR["OUTPUT_TYPES"])
COMMANDS_WITHOUT_RESULT = {"init", "report", "view"}
PLUGIN = """
import os

import segeval

print("from Python")
os.write(1, b"from a C library")


@segeval.metric(better="higher", range=(0, 1))
def half(pair):
    print("from a metric")
    return 0.5
"""


def load_validator(command):
    return Draft202012Validator(json.loads((ROOT / f"docs/schemas/{command}.json").read_bytes()))


def parse_valid_json(command, text):
    """Parse `text` as one strict JSON document, and validate it against the schema of `command`."""
    document = json.loads(text, parse_constant=pytest.fail)
    load_validator(command).validate(document)
    return document


def run_json(command, *arguments, code=0, file=None):
    """Run `command` with `--json`, and validate its output and the `file` that it writes."""
    result = run_cli(command, *arguments, "--json")
    assert result.code == code, result.err
    if file:
        parse_valid_json(command, Path(file).read_text("utf-8"))
    return parse_valid_json(command, result.out)


@pytest.fixture
def models(cohort):
    """The directories of two models and of the references."""
    shutil.copytree(cohort.predictions, "other")
    shutil.copy(cohort.predictions / "c1.nii.gz", "other/c2.nii.gz")
    return "preds", "other", "refs"


@pytest.mark.parametrize("command", COMMANDS)
def test_published_schema_is_current_and_valid(command):
    text = (ROOT / f"docs/schemas/{command}.json").read_text("utf-8")
    assert text == GENERATOR["render_schema"](command), "run: make docs"
    Draft202012Validator.check_schema(json.loads(text))


def test_every_command_with_result_has_json_option_and_schema():
    commands = get_command(app).commands
    assert set(commands) - COMMANDS_WITHOUT_RESULT == set(COMMANDS)
    assert {path.stem for path in (ROOT / "docs/schemas").iterdir()} == set(COMMANDS)
    for name in COMMANDS:
        for command in getattr(commands[name], "commands", {name: commands[name]}).values():
            assert any("--json" in parameter.opts for parameter in command.params), name


def test_schema_rejects_undeclared_missing_and_mistyped_keys(cohort):
    summary, validator = run_json("run", *cohort.directories), load_validator("run")
    for path, required_key in (
        ((), "macro"),
        (("cases",), "total"),
        (("structures", "1", "metrics", "hd95"), "mean"),
        (("protocol", "surface"), "tolerance_mm"),
        (("provenance",), "versions"),
    ):
        for change in ({"undeclared": 1}, {required_key: "text"}, {}):
            record = changed = copy.deepcopy(summary)
            for key in path:
                record = record[key]
            record.update(change) if change else record.pop(required_key)
            assert not validator.is_valid(changed), (path, change)


def test_run_with_optional_sections_matches_schema(cohort):
    cohort.add(None, CUBE, "c8", (1, 2, 3)).add(EMPTY, CUBE, "c9", (1, 2, 3))
    manifest = write_manifest("manifest.csv", site="aaaaabbbbb", patient="0123456789")
    config = cohort.write_config(
        "preset: medpy\n"
        "structures: {liver: {reference: 1, tolerance_mm: 2, lesions: {connectivity: 6}}}\n"
        "metrics: [dice, hd95, signed_rve, lesion_f1, aggregated_dice]\n"
        "surface: {connectivity: 26}\n"
        "reference: {names: {1: liver}}\n"
        "postprocess: {keep_largest: 1}\n"
        "gates: [{metric: dice, min: 0.99}, {max_missed: 0}]\n"
        "metadata: {epoch: 3}\n"
    )
    options = "--config", config, "--manifest", manifest, "--out", "out"
    summary = run_json("run", *cohort.directories, *options, code=3, file="out/summary.json")
    assert {"groups", "lesions", "raw", "gates", "preset_overrides"} <= summary.keys()


def test_run_with_probabilities_and_raters_matches_schema(study):
    study.add(CUBE_SHIFTED_X.astype("float32") * 0.9, CUBE)
    shutil.copytree("refs", "second")
    settings = "--set", "prediction={kind: probabilities, sweep: [0.3, 0.6]}"
    assert "sweep" in run_json("run", *study.directories, *settings, "--out", "-")
    rater_options = "--rater", SAMPLES / "rater_b", "--set", "reference.raters=mean"
    sides = SAMPLES / "model_a", SAMPLES / "references"
    assert "raters" in run_json("run", *sides, *rater_options, "--out", "-")


def test_run_without_scored_case_matches_schema(study):
    study.add(None, CUBE)
    (study.predictions / "a.nii.gz").write_text("damaged")
    assert run_json("run", *study.directories, code=3)["cases"]["error"] == 1


def test_plugin_output_stays_out_of_json(cohort):
    Path("plugin.py").write_text(PLUGIN)
    options = "--plugin", "plugin.py", "--set", "metrics=half", "--json"
    process = run_subprocess("run", *cohort.directories, *options)
    assert parse_valid_json("run", process.stdout)["plugins"]["half"]["range"] == [0, 1]


def test_several_models_and_their_comparison_match_schemas(models):
    options = "--manifest", write_manifest("manifest.csv", site="aaaaaabb"), "--out", "out"
    summaries = run_json("run", *models, *options, "--set", "metadata.commit=abc")
    assert list(summaries) == ["preds", "other"]
    assert run_json("compare", "out", "--out", "study", file="study/comparison.json")["pairs"]
    assert run_json("compare", "a=out/preds", "a=out/other")["runs"] == {"a": 2}
    assert "changes" not in run_json("diagnose", "out/preds", file="out/preds/errors.json")
    assert "changes" in run_json("diagnose", "out/other", "--baseline", "out/preds")


def test_gate_matches_schema(cohort):
    cohort.run_cli()
    gates = "gates=[{metric: dice, min: 0.99}, {metric: dice, max_worsening: 0.1}]"
    verdict = run_json("gate", "out", "--baseline", "out", "--set", gates, code=4)
    outcomes = {check["limit"]: check["passed"] for check in verdict["checks"]}
    assert (verdict["passed"], outcomes[0.99], outcomes[0.1]) == (False, False, True)


def test_check_matches_schema(cohort):
    cohort.add(None, CUBE, "c8")
    assert "c8" in [finding["case"] for finding in run_json("check", "preds", "refs", code=3)]


@pytest.mark.parametrize("expected", [[], ["dice=0.75"], ["dice=0.75", "iou=0.1"]])
def test_explain_matches_schema(study, expected):
    study.add(CUBE_SHIFTED_X, CUBE)
    options = [f"--expect={value}" for value in expected]
    explanation = run_json("explain", *study.directories, *options)
    assert explanation["tools"][0]["values"]["dice"] == 0.75


def test_agreement_matches_schema(models):
    manifest = write_manifest("manifest.csv", site="aaaaaabb")
    options = "--model", "other", "--manifest", manifest, "--out", "study"
    assert run_json("agreement", "preds", "refs", *options, file="study/agreement.json")["model"]


def test_tune_and_apply_match_schemas(models):
    assert run_json("tune", *models, "--out", "tuned", file="tuned/tuning.json")["cases"] == 8
    options = "--config", "tuned/protocol.yaml", "--out", "masks"
    assert len(run_json("apply", "preds", "other", *options)["written"]) == 8


@pytest.mark.parametrize("references", [[], ["refs"]])
def test_audit_matches_schema(models, references):
    options = "--model", "preds", "--model", "other", "--out", "audit"
    audit = run_json("audit", *references, *options, file="audit/audit.json")
    assert audit["risk_coverage"] if references else audit["rows"]


def test_challenge_prints_metrics_file(cohort):
    options = "--input", "preds", "--references", "refs", "--out", "out"
    settings = (
        "--set=metrics=[dice, hd95, signed_rve, aggregated_dice]",
        "--set=ranking={scheme: mean_score, weights: {dice: 1}}",
    )
    metrics = run_json("challenge", *options, *settings)
    assert metrics == json.loads(Path("out/metrics.json").read_bytes())
    assert metrics["aggregates"]["score"] == pytest.approx((1 + 0.75 + 0.5 + 0.25) / 4)


def test_cache_reports_count_and_size(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    state = run_json("cache", "info")
    assert (state["references"], state["bytes"] > 0) == (1, True)
    assert run_json("cache", "clear") == state | {"references": 0, "bytes": 0, "removed": 1}


def test_presets_list_all_files_or_named_one():
    entries = {entry["name"]: entry for entry in run_json("presets")}
    assert set(entries) == {path.stem for path in (ROOT / "segeval/protocol/presets").iterdir()}
    assert run_json("presets", "KiTS23") == entries["kits23"]


def test_usage_error_leaves_stdout_empty(study):
    result = run_cli("run", "absent", "refs", "--json")
    assert (result.code, result.out) == (2, "")
