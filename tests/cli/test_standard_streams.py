"""Tests of `--config -` and `--out -`."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from segeval.cli.main import app
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, posix_only, run_cli
from tests.support.try_lines import parse_tries

PROTOCOL = "structures: {Ösophagus: 1}\nmetrics: [dice]\n"
ARGUMENTS_BY_COMMAND = {
    "run": "preds refs",
    "check": "preds refs",
    "explain": "preds refs",
    "tune": "preds refs",
    "apply": "preds --out masks",
    "audit": "refs",
    "agreement": "preds refs",
    "challenge": "--input preds --references refs --out metrics",
    "gate": "out",
    "report": "out",
    "compare": "a=out b=out",
}


@pytest.fixture
def set_stdin(monkeypatch):
    def replace_stdin(content):
        encoded = content.encode() if isinstance(content, str) else content
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encoded), "ascii"))

    return replace_stdin


@pytest.fixture
def pair(study):
    return study.add(CUBE_SHIFTED_X, CUBE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_is_decoded_independently_of_locale(pair, set_stdin, encoding):
    set_stdin(PROTOCOL.replace("\n", "\r\n").encode(encoding))
    summary = json.loads(pair.run_cli("--config", "-", "--json").out)
    assert summary["structures"]["Ösophagus"]["metrics"]["dice"]["mean"] == 0.75


def test_every_command_with_config_reads_stdin(pair, set_stdin):
    pair.run_cli()
    for name, command in get_command(app).commands.items():
        if any("--config" in parameter.opts for parameter in command.params):
            set_stdin("metrics: [dice]\nmetrics: [iou]\n")
            result = run_cli(name, *ARGUMENTS_BY_COMMAND[name].split(), "--config", "-")
            assert result.code == 2
            assert "standard input, line 2: duplicate key 'metrics'" in result.err, name


def test_gates_from_stdin_survive_repeated_loading(pair, set_stdin):
    set_stdin('{"gates": [{"metric": "dice", "min": 0.5}]}')
    result = pair.run_cli("--config=-", "--junit", "gates.xml", "--set", "gates.0.min=0.8")
    assert result.code == 4, result.err
    set_stdin("gates: [{metric: dice, min: 0.7}]")
    assert run_cli("gate", "out", "--config", "-").code == 0


def test_relative_path_starts_at_working_directory(pair, set_stdin):
    Path("names.csv").write_text("index,name\n1,liver\n")
    set_stdin("reference: {names: names.csv}")
    assert list(json.loads(pair.run_cli("--config", "-", "--json").out)["structures"]) == ["liver"]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "standard input, which is empty"),
        (b"\n# only a comment\n", "standard input, which is empty"),
        (b"#" * (512 * 1024 + 1), "standard input: is over 512 KiB"),
        (b"structures: {\xd6: 1}", "standard input: is not YAML text in UTF-8"),
        (b"protocol.yaml\n", "standard input: should hold 'key: value' lines"),
        (b"\nmetric: [dice]", "standard input, line 2: unknown key 'metric'"),
    ],
    ids=["empty", "comment", "oversized", "latin-1", "scalar", "unknown-key"],
)
def test_invalid_stdin_is_usage_error(pair, set_stdin, content, expected_message):
    set_stdin(content)
    result = pair.run_cli("--config", "-")
    assert (result.code, pair.out.exists()) == (2, False)
    assert expected_message in result.err


def test_closed_stdin_is_usage_error(pair, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input, which is closed" in pair.run_cli("--config", "-").err


@posix_only
def test_terminal_on_stdin_is_usage_error(pair, monkeypatch):
    controller, terminal = os.openpty()
    with os.fdopen(controller), os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "standard input, which is a terminal" in pair.run_cli("--config", "-").err


def test_try_line_keeps_both_dashes_and_works(pair, set_stdin):
    pair.add(None, CUBE, "b")
    set_stdin(PROTOCOL)
    result = run_cli("run", "preds", "refs", "--config", "-", "--out", "-")
    assert "pipe the protocol in again" in result.err
    set_stdin(PROTOCOL)
    retry = run_cli(*parse_tries(result)[0])
    assert (retry.code, "Ösophagus" in retry.out) == (0, True)
    assert {path.name for path in Path().iterdir()} == {"preds", "refs", "cache"}


def test_real_pipe_reaches_workers(cohort):
    arguments = ["run", "preds", "refs", "--config", "-", "--out", "-", "--json", "--jobs", "2"]
    process = subprocess.run(
        [sys.executable, "-m", "segeval", *arguments], input=PROTOCOL.encode(), capture_output=True
    )
    assert json.loads(process.stdout)["macro"] == {"dice": (1 + 0.75 + 0.5 + 0.25) / 4}


@pytest.mark.parametrize("models", [["preds"], ["a=preds", "b=preds"]])
def test_out_dash_prints_same_scores_and_writes_nothing(pair, models):
    result = run_cli("run", *models, "refs", "--out", "-", "--no-cache")
    assert (result.code, "0.750" in result.out, "Results are in" in result.err) == (0, True, False)
    assert {path.name for path in Path().iterdir()} == {"preds", "refs"}
    assert result.out == run_cli("run", *models, "refs").out


def test_out_dash_checks_gates_against_baseline(pair):
    pair.run_cli()
    pair.add(CUBE_SHIFTED_X * CUBE_SHIFTED_X[:, :, ::-1], CUBE)
    gates = "gates=[{metric: dice, max_worsening: 0.01}]"
    assert run_cli("run", "preds", "refs", "--out=-", "--baseline=out", "--set", gates).code == 4


@pytest.mark.parametrize("option", ["--report", "--workbook", "--nnunet-summary"])
def test_out_dash_rejects_options_that_write_files(pair, option):
    result = run_cli("run", "preds", "refs", "--out", "-", option)
    assert (result.code, f"{option} writes into --out" in result.err) == (2, True)


@pytest.mark.parametrize("command", ["init refs", "audit refs", "tune preds refs"])
def test_other_commands_reject_out_dash(pair, command):
    result = run_cli(*command.split(), "--out", "-")
    assert (result.code, Path("-").exists()) == (2, False)
    assert "Only segeval run takes --out -" in result.err
