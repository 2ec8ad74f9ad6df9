"""Tests of runs without a home directory, file locks or free disk space."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, run_cli

fcntl, pwd = pytest.importorskip("fcntl"), pytest.importorskip("pwd")


def test_run_without_home_directory(study, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "SEGEVAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert study.add(CUBE_SHIFTED_X, CUBE).row()["dice"] == 0.75
    assert (Path("~").exists(), run_cli("cache", "info").code) == (False, 2)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_locks(study, monkeypatch, error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    def assert_second_run_is_rejected(*_):
        assert "Another run" in study.run_cli().err

    assert study.add(CUBE_SHIFTED_X, CUBE).run_cli().code == 0
    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    assert segeval.run(
        *study.directories, out=study.out, progress=assert_second_run_is_rejected
    ).complete
    assert study.run_cli().code == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"], ["--help"]])
def test_full_stdout_device_exits_2(study, options):
    command = [
        sys.executable,
        "-m",
        "segeval",
        "run",
        *study.add(CUBE_SHIFTED_X, CUBE).directories,
        *options,
    ]
    with Path("/dev/full").open("w") as full_device:
        completed = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (completed.returncode, "Traceback" in completed.stderr) == (2, False)
    assert "Cannot write the output" in completed.stderr
