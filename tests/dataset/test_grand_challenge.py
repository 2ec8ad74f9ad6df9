"""Evaluation of job lists in the Grand Challenge platform's layout."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import SimpleITK as sitk

from tests.support.helpers import CUBE, CUBE_SHIFTED_X, posix_only, run_cli, save_nifti


def make_socket_value(slug, name):
    socket = {"slug": slug, "relative_path": f"images/{slug}"}
    return {
        "socket": socket,
        "interface": socket,
        "image": {"name": name},
        "file": None,
        "value": None,
    }


@pytest.fixture
def platform(study):
    """Three references, of which the platform lists the jobs of two, in another order."""
    jobs = []
    for case, prediction in (("case_10", CUBE), ("case_1", CUBE_SHIFTED_X), ("case_2", None)):
        study.add(prediction, CUBE, case)
        if prediction is not None:
            directory = study.root / f"input/job-{len(jobs)}/output/images/tumour"
            directory.mkdir(parents=True)
            image = sitk.ReadImage(study.predictions / f"{case}.nii.gz")
            for key in image.GetMetaDataKeys():  # ITK's warnings about them crash under Wine
                image.EraseMetaData(key)
            sitk.WriteImage(image, directory / "f3a9.mha")
            inputs = [
                make_socket_value("t2", f"{case}_t2w.mha"),
                make_socket_value("adc", f"{case}_adc.mha"),
            ]
            jobs.append(
                {
                    "pk": f"job-{len(jobs)}",
                    "inputs": inputs,
                    "outputs": [make_socket_value("tumour", "output.mha")],
                }
            )
    study.jobs, study.list = jobs, study.root / "input/predictions.json"
    study.list.write_text(json.dumps(jobs))
    study.call = [
        "challenge",
        "--input",
        study.root / "input",
        "--references",
        study.references,
        "--out",
        study.out,
    ]
    return study


def assert_scored(platform):
    metrics = json.loads((platform.out / "metrics.json").read_bytes())
    assert {case: (rows["1"]["status"], rows["1"]["dice"]) for case, rows in metrics["case"].items()} == {
        "case_1": ("ok", 0.75), "case_10": ("ok", 1), "case_2": ("missing", 0)
    }  # fmt: skip
    assert metrics["aggregates"]["macro"]["dice"] == pytest.approx(1.75 / 3)
    assert (metrics["complete"], metrics["cases"]["missing"]) == (False, 1)
    return metrics


def test_unlisted_job_is_missing(platform):
    assert (
        run_cli(
            *platform.call, "--set", "metrics=[dice, nsd_0.5mm]", "--set", "cases.only=predicted"
        ).code
        == 0
    )
    metrics = assert_scored(platform)
    assert "nsd_0_5mm" in metrics["aggregates"]["structures"]["1"]
    assert "refs" not in json.dumps(metrics)


def test_nested_upload_cannot_rename_columns(platform):
    upload = platform.root / "upload"
    upload.mkdir()
    inner = platform.predictions.rename(upload / "team")
    (inner / "dataset.json").write_text('{"labels": {"background": 0, "mine": 1}}')
    assert run_cli(*platform.call, "--input", upload).code == 0
    assert_scored(platform)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda jobs: {"jobs": jobs}, "it is no list"),
        (lambda jobs: [{"pk": 1}], "a job has no 'inputs'"),
        (lambda jobs: [*jobs, jobs[0]], "one to one with case_10"),
        (
            lambda jobs: [jobs[0] | {"inputs": [make_socket_value("t2", "other.mha")]}],
            "No image in",
        ),
        (
            lambda jobs: [jobs[0] | {"outputs": [make_socket_value(s, "x.mha") for s in "ab"]}],
            "--socket",
        ),
        (lambda jobs: [jobs[0] | {"pk": "../refs"}], "resolves outside"),
    ],
)
def test_invalid_job_list_writes_no_score(platform, change, expected_message):
    platform.list.write_text(json.dumps(change(platform.jobs)))
    result = run_cli(*platform.call)
    assert (result.code, expected_message in result.err, platform.out.exists()) == (2, True, False)


def test_corrupt_reference_does_not_penalize_team(platform):
    save_nifti(platform.references / "case_1.nii.gz", CUBE).write_bytes(b"damaged")
    assert (run_cli(*platform.call).code, platform.out.exists()) == (2, False)


@posix_only
def test_runs_without_root_home_or_writable_install(platform):
    """Root drops to a user that has no account, and keeps only the right to read this checkout."""
    user = ["--reuid=54321", "--regid=54321", "--clear-groups"]
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    prefix = ["/usr/bin/setpriv", *user, *reading] if os.geteuid() == 0 else []
    if prefix and subprocess.run([*prefix, "/bin/true"], capture_output=True).returncode:
        pytest.skip("this machine cannot change its user")
    with tempfile.TemporaryDirectory() as temp_directory:  # only the owner can read tmp_path
        root = shutil.copytree(platform.root, temp_directory, dirs_exist_ok=True)
        Path(root).chmod(0o755)
        platform.out = Path(root, "out")
        platform.out.mkdir()
        platform.out.chmod(0o777)
        call = [str(argument).replace(str(platform.root), root) for argument in platform.call]
        command = [*prefix, sys.executable, "-m", "segeval", *call]
        result = subprocess.run(command, env={}, cwd="/", capture_output=True, text=True)
        assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
        assert_scored(platform)
