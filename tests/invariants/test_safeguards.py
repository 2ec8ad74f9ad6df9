"""Tests of worker crashes, foreign files, directory locks, stdout and forks across all commands."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from segeval.errors import UsageError
from segeval.storage.directory_lock import lock_output_directories
from segeval.storage.output_directory import OutputDirectory
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    ROOT,
    make_fault_env,
    posix_only,
    read_result_files,
    run_cli,
    run_subprocess,
    save_nifti,
)

DICE_ONLY = ("--set", "metrics=[dice]")


def write_cases(directory, mask, case_count=4):
    for index in range(case_count):
        save_nifti(Path(directory, f"c{index}.nii.gz"), mask)


@pytest.mark.parametrize(
    ("crashing_directory", "case_count", "unscored_count", "model_dice"),
    [("model", 4, 1, 3 * 0.75 / 4), ("second", 3, 0, 0.75)],
)
def test_agreement_attributes_worker_crash_to_its_file(
    crashing_directory, case_count, unscored_count, model_dice
):
    # Each of the three masks overlaps each other one in 48 of 64 voxels, or equals it.
    for directory, mask in (("first", CUBE), ("second", CUBE_SHIFTED_X), ("model", CUBE_SHIFTED_X)):
        write_cases(directory, mask)
    environment = make_fault_env("SIGKILL", f"{crashing_directory}/c3.nii.gz")
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    completed = run_subprocess(
        *("agreement", "first", "second", "--model", "model", "--jobs", 2, "--json", *DICE_ONLY),
        **environment,
    )
    assert completed.returncode == 3, completed.stderr
    agreement = json.loads(completed.stdout)
    assert agreement["cases"] == case_count
    assert agreement["unscored"] == {"the model": unscored_count}
    assert agreement["ceiling"][0]["mean"] == 0.75
    means = {
        row["reference"]: row["mean"] for row in agreement["pairs"] if row["rater"] == "(model)"
    }
    assert means["first"] == model_dice
    assert [
        finding["case"] for finding in agreement["findings"] if finding["code"] == "worker_lost"
    ] == ["c3"]


def run_challenge(study):
    inputs = ("--input", study.predictions, "--references", study.references)
    return run_cli("challenge", *inputs, "--out", study.out, *DICE_ONLY)


def test_challenge_does_not_overwrite_foreign_metrics_file(study):
    path = study.add(CUBE_SHIFTED_X, CUBE).out / "metrics.json"
    assert run_challenge(study).code == 0
    assert run_challenge(study.add(CUBE, CUBE)).code == 0
    assert json.loads(path.read_bytes())["aggregates"]["macro"] == {"dice": 1}
    for has_manifest in (True, False):
        if not has_manifest:
            shutil.rmtree(study.out / ".segeval")
        path.write_text('{"epoch": 7}')
        result = run_challenge(study)
        assert (result.code, path.read_text()) == (2, '{"epoch": 7}')
        assert str(path) in result.err


def test_challenge_backs_up_unrecorded_metrics_file(study):
    run_challenge(study.add(CUBE_SHIFTED_X, CUBE))
    previous_content = (study.out / "metrics.json").read_bytes()
    shutil.rmtree(study.out / ".segeval")
    assert run_challenge(study.add(CUBE, CUBE)).code == 0
    assert (study.out / "kept/metrics.json").read_bytes() == previous_content


def lock_models(*names):
    targets = [OutputDirectory(Path("segeval-results", name)) for name in names]
    return lock_output_directories(Path("segeval-results"), targets, [{}] * len(names), True)


def test_rejected_run_keeps_results():
    for directory, mask in (
        ("references", CUBE),
        ("x", CUBE_SHIFTED_X),
        ("y", CUBE_SHIFTED_Z),
        ("z", CUBE),
    ):
        write_cases(directory, mask)
    assert run_cli("run", "a=x", "b=y", "references", *DICE_ONLY).code == 0
    expected = {name: read_result_files(f"segeval-results/{name}") for name in "ab"}
    result = run_cli("run", "a=x", "b=z", "references", *DICE_ONLY)
    assert result.code == 2 and "--out segeval-results-2" in result.err
    assert {name: read_result_files(f"segeval-results/{name}") for name in "ab"} == expected
    with lock_models("b"):
        result = run_cli("run", "a=x", "b=y", "references", "--out", "segeval-results", *DICE_ONLY)
    assert result.code == 2 and "Another run" in result.err
    assert read_result_files("segeval-results/a") == expected["a"]


def test_model_directories_stay_locked_during_run():
    with lock_models("a", "b", "c"):
        for names in ("a", "b", "c", "dc"):
            with pytest.raises(UsageError, match="Another run"), lock_models(*names):
                pass
        with lock_models("d", "e"):
            pass
        owner_files = {path: path.read_bytes() for path in Path().rglob("owner.json")}
    for names in ("abc", "cba", "b"):
        for path, content in owner_files.items():  # as a killed run leaves them
            path.write_bytes(content)
        with lock_models(*names):
            pass
    with lock_models("a"), lock_models("c"):
        pass


@posix_only
def test_model_count_may_exceed_open_file_limit():
    write_cases("references", CUBE, 1)
    write_cases("predictions", CUBE_SHIFTED_X, 1)
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48));"
        "from segeval.cli.main import main; main()"
    )
    models = [f"m{index}=predictions" for index in range(60)]
    command = [sys.executable, "-c", script, "run", *models, "references", "--json", *DICE_ONLY]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert [summary["macro"]["dice"] for summary in json.loads(completed.stdout).values()] == [
        0.75
    ] * 60


PRINTING_PLUGIN = """
import atexit, ctypes, os, sys
import segeval

def write_everywhere():
    print("from print")
    print("from the original stream", file=sys.__stdout__)
    os.write(1, b"from the descriptor")
    if os.name == "posix":
        ctypes.CDLL(None).puts(b"from C")

write_everywhere()
atexit.register(print, "at exit")

@segeval.metric(better="higher", range=(0, 1), needs=["counts"])
def verbose(pair):
    write_everywhere()
    return 0.25
"""


@pytest.mark.parametrize(
    "arguments",
    [
        "run preds refs --set metrics=[verbose] --jobs 2",
        "agreement preds refs --set metrics=[verbose] --jobs 1",
        "check preds refs",
        "explain preds refs",
        "compare a=out b=out",
    ],
)
def test_plugin_output_goes_to_stderr(study, arguments):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(CUBE, CUBE, "b").run_cli(*DICE_ONLY)
    Path("verbose.py").write_text(PRINTING_PLUGIN)
    completed = run_subprocess(*arguments.split(), "--plugin", "verbose.py", "--json")
    assert completed.returncode == 0, completed.stderr
    json.loads(completed.stdout)
    for text in ("from print", "from the original stream", "from the descriptor", "at exit"):
        assert text in completed.stderr


FORK_SCRIPT = """
import os, signal, sys, time
import numpy as np
import segeval

@segeval.metric(better="higher", range=(0, 1), needs=["counts"])
def slow(pair):
    time.sleep(0.05)
    return 1.0

reference = np.zeros((2, 6, 6, 6), np.uint8)
reference[:, 1:5] = 1
evaluator = segeval.Evaluator({"metrics": ["dice", "slow"]})
evaluator.update(np.roll(reference, 1, 1), reference, (1, 1, 1))
if sys.argv[1] == "idle":
    evaluator.compute()
    time.sleep(0.1)
signal.alarm(100)
child = os.fork()
signal.alarm(100)
evaluator.update(reference, reference, (1, 1, 1))
print(evaluator.compute().flat()["dice"], flush=True)
os.waitpid(child, 0) if child else os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("state", ["idle", "scoring"])
def test_evaluator_works_in_both_processes_after_fork(state):
    Path("train.py").write_text(FORK_SCRIPT)
    completed = subprocess.run([sys.executable, "train.py", state], capture_output=True, text=True)
    assert completed.stdout.count(str((0.75 + 1) / 2)) == 2, completed.stderr
