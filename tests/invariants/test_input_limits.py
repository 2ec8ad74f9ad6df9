"""Tests that damaged and oversized inputs are rejected within the memory and time limits."""

import gzip
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest

from segeval.execution.scheduling import WORKER_BYTES
from segeval.masks.labelled import ChangeBuffer
from tests.support.helpers import CUBE, ROOT, join_messages

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # each thread's buffers count towards RLIMIT_AS


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on address space")
def test_fuzzed_inputs_are_rejected_or_scored_correctly():
    command = [sys.executable, "-m", "tests.fuzz"]
    completed = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | ONE_THREAD, cwd=ROOT
    )
    assert (completed.returncode, "text {" in completed.stdout) == (0, True), (
        completed.stdout + completed.stderr
    )


def test_gzip_larger_than_header_is_rejected(study):
    path = study.add(CUBE, CUBE).predictions / "a.nii.gz"
    path.write_bytes(path.read_bytes() + gzip.compress(bytes(1 << 24)) * 1000)  # 16 GB
    assert "more data than its header says" in join_messages(study.run(), "bad_input")


def test_oversized_logits_header_is_rejected(study):
    header = nib.Nifti1Image(np.zeros((2, 2, 2, 3), np.float32), np.eye(4)).header
    header.set_data_shape((1000, 1000, 1000, 3))
    (study.add(None, CUBE).predictions / "a.nii").write_bytes(header.binaryblock + bytes(100))
    results = study.run(prediction={"kind": "logits", "sweep": [0.3]})
    assert "a.nii " in join_messages(results, "bad_input")


@pytest.mark.parametrize("kind", ["labels", "probabilities"])
def test_too_many_runs_are_rejected(study, monkeypatch, kind):
    monkeypatch.setattr("segeval.masks.labelled.MAX_RUNS", 1000)
    study.add((np.indices(CUBE.shape).sum(axis=0) % 2).astype(np.uint8), CUBE)
    assert "over 1,000 rows or changes" in join_messages(
        study.run(prediction={"kind": kind}), "bad_input"
    )


@pytest.mark.parametrize("dtype", [np.int64, np.float32, bool])
def test_compressed_changes_round_trip(monkeypatch, dtype):
    monkeypatch.setattr("segeval.masks.labelled.MAX_UNCOMPRESSED_CHANGES", 150)
    rng, buffer = np.random.default_rng(0), ChangeBuffer()
    positions = np.cumsum(rng.integers(1, 10 ** np.repeat(np.arange(1, 11), 100)))
    values = rng.integers(-1, 300, 1000).astype(dtype)
    for start in range(0, 1000, 100):
        buffer.append(positions[start : start + 100], values[start : start + 100])
    for actual, expected in zip(buffer.concatenate(), (positions, values), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


# VmHWM is reset by exec, while ru_maxrss includes the parent's peak.
PEAK_MEMORY_SCRIPT = """
import pathlib, re, sys, segeval
protocol = {"structures": [1], "prediction": {"kind": sys.argv[1]}}
results = segeval.run("preds", "refs", protocol, jobs=1)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
print(results.findings)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("kind", ["labels", "probabilities"])
def test_too_many_changes_are_rejected_within_worker_memory(study, kind):
    shape = (512, 512, 520)
    header = nib.Nifti1Image(np.zeros((2, 2, 2), np.uint8), np.eye(4)).header
    header.set_data_shape(shape)
    header.set_data_offset(352)
    for directory, pattern in zip(study.directories, (b"\0\1", b"\0\0"), strict=True):
        plane = gzip.compress(pattern * (shape[0] * shape[1] // 2))
        content = gzip.compress(header.binaryblock + bytes(4)) + plane * shape[2]
        (directory / "a.nii.gz").write_bytes(content)
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, kind]
    peak_kib, findings = subprocess.check_output(command, text=True).split("\n", 1)
    assert "over 134,217,728" in findings and int(peak_kib) << 10 < WORKER_BYTES
