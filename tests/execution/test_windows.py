"""Tests of Windows-specific behaviour, which `make test-windows` runs."""

import os
import subprocess
import sys

import pytest

import segeval
from tests.support.exports import AUTOMATIC, MANUAL, write_patient
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, read_result_files

pytestmark = pytest.mark.skipif(os.name != "nt", reason="it needs Windows")


def run_in_cmd(line):
    return subprocess.run(
        line, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )


@pytest.mark.parametrize("name", ["cases.csv", "results.xlsx", "summary.json"])
def test_locked_result_file_is_named_and_kept(study, name):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli("--workbook")
    before = read_result_files(study.out)
    with (study.out / name).open("rb"):
        result = study.add(CUBE, CUBE).run_cli()
    assert (result.code, name in result.err, "Excel" in result.err) == (2, True, True)
    assert read_result_files(study.out) == before


@pytest.mark.parametrize("quote", ["'", '"'])
def test_patterns_accept_either_quote(cohort, quote):
    sides = " ".join(f"{quote}{side}{quote}" for side in ("preds/*.nii.gz", "refs/{case}.nii.gz"))
    assert run_in_cmd(f"{sys.executable} -m segeval run {sides}").returncode == 0
    assert segeval.load_results("segeval-results").rows == cohort.run().rows


def test_try_line_runs_in_cmd():
    write_patient("my refs & co/p1", {"Parotid_L": MANUAL})
    write_patient("preds/p1", {"Lt Parotid": AUTOMATIC})
    completed = run_in_cmd(f'{sys.executable} -m segeval run preds "my refs & co"')
    assert run_in_cmd(completed.stderr.splitlines()[-1].removeprefix("Try: ")).returncode == 0
    assert [row["dice"] for row in segeval.load_results("segeval-results").rows] == [0.75]
