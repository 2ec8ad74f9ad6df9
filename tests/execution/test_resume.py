"""Tests of interrupting a run and resuming it from the journal."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import zlib

import numpy as np
import psutil
import pytest

import segeval
from segeval.execution import case_scoring
from segeval.scoring.reader import CaseReader
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    kill_process_tree,
    make_fault_env,
    posix_only,
    read_result_files,
    run_cli,
    save_nifti,
    wait_until,
)


def build_command(study, *options):
    return [
        sys.executable,
        "-m",
        "segeval",
        "run",
        *study.directories,
        "--out",
        study.out,
        *options,
    ]


@contextlib.contextmanager
def start_hanging_run(study, jobs):
    """Yield a `segeval run` process that hangs on opening the prediction of case c5."""
    environment = os.environ | make_fault_env("hang", "preds/c5.nii.gz")
    process = psutil.Popen(
        build_command(study, "--jobs", jobs),
        env=environment,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        wait_until((study.predictions / "c5.nii.gz.killed").exists)
        wait_until(lambda: (study.out / ".segeval" / "journal").stat().st_size)
        yield process
    finally:
        kill_process_tree(process.pid)


@pytest.fixture
def score_calls(monkeypatch):
    """A list that gains one entry per case that this process scores."""
    calls, score = [], case_scoring.score_aligned_cases
    monkeypatch.setattr(
        case_scoring,
        "score_aligned_cases",
        lambda cases, *args: calls.extend([1] * len(cases)) or score(cases, *args),
    )
    return calls


def has_exited(child):
    with contextlib.suppress(psutil.NoSuchProcess):
        return child.status() == psutil.STATUS_ZOMBIE
    return True


@posix_only
@pytest.mark.parametrize(
    ("signal_name", "jobs"), [("SIGINT", "2"), ("SIGTERM", "2"), ("SIGKILL", "2"), ("SIGINT", "1")]
)
def test_interrupted_run_resumes(cohort, score_calls, signal_name, jobs):
    cohort.run_cli("--preset", "medpy")
    with start_hanging_run(cohort, jobs) as process:
        children, start = process.children(), time.monotonic()
        (os.killpg if signal_name == "SIGINT" else os.kill)(
            process.pid, signal.Signals[signal_name]
        )
        stderr = process.communicate()[1]
        wait_until(lambda: all(map(has_exited, children)), 2)
        assert time.monotonic() - start < 2
    assert (process.returncode, b"Traceback" in stderr) == (
        -9 if signal_name == "SIGKILL" else 130,
        False,
    )
    assert list(read_result_files(cohort.out)) == ["protocol.yaml"]
    assert (cohort.out / ".segeval" / "earlier" / "summary.json").exists()
    score_calls.clear()
    assert cohort.run_cli().code == 0
    assert len(score_calls) == 3 if jobs == "1" else 1 <= len(score_calls) <= 8
    run_cli("run", *cohort.directories, "--out", "unbroken")
    assert read_result_files(cohort.out) == read_result_files("unbroken")
    assert not (cohort.out / ".segeval" / "earlier").exists()


def test_concurrent_run_is_rejected(cohort):
    with start_hanging_run(cohort, "1"):
        second = cohort.run_cli()
    assert (second.code, "Another run" in second.err) == (2, True)


def test_default_directory_keeps_unfinished_run(cohort):
    cohort.out = cohort.root / "segeval-results"
    with start_hanging_run(cohort, "1") as process:
        process.kill()
        process.wait()
    assert "holds the results of" in run_cli("run", *cohort.directories[::-1]).err


@pytest.mark.parametrize("side", ["preds", "refs"])
def test_changed_file_with_same_size_and_mtime_is_rescored(study, score_calls, side):
    for directory in study.directories:
        save_nifti(directory / "a.nii", CUBE)
        save_nifti(directory / "b.nii", CUBE)
    study.run_cli()
    original_stat = (path := study.root / side / "a.nii").stat()
    os.utime(
        save_nifti(path, CUBE_SHIFTED_X), ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns)
    )
    assert "Resumed: 1 unchanged case " in study.run_cli("--no-cache").err
    assert ([row["dice"] for row in segeval.load_results(study.out).rows], len(score_calls)) == (
        [0.75, 1],
        3,
    )


def test_protocol_or_engine_change_rescores(cohort, score_calls, monkeypatch):
    def count_scored_cases(**protocol):
        score_calls.clear()
        segeval.run(*cohort.directories, protocol, out=cohort.out)
        return len(score_calls)

    assert [
        count_scored_cases(),
        count_scored_cases(),
        count_scored_cases(aggregate={"seed": 5}),
    ] == [8, 0, 0]
    journal_size = (journal := cohort.out / ".segeval" / "journal").stat().st_size
    assert count_scored_cases(surface={"tolerance_mm": 1}) == 8
    monkeypatch.setattr("segeval.execution.cache.get_engine_version", lambda: "0.2")
    assert count_scored_cases(surface={"tolerance_mm": 1}) == 8
    assert journal.stat().st_size < 1.5 * journal_size


def test_file_changed_during_scoring_is_not_journaled(study, monkeypatch):
    read = CaseReader._read_prediction

    def swap_then_read(*arguments):
        time.sleep(0.02)  # past the file system's clock tick
        study.add(CUBE_SHIFTED_Z | CUBE_SHIFTED_X, None)
        return read(*arguments)

    study.add(CUBE_SHIFTED_X, CUBE)
    with monkeypatch.context() as patch:
        patch.setattr(CaseReader, "_read_prediction", swap_then_read)
        study.run_cli()
    assert (
        segeval.run(*study.add(CUBE_SHIFTED_X, None).directories, out=study.out).rows[0]["dice"]
        == 0.75
    )


def test_journal_restores_all_outputs(study, score_calls):
    study.add(CUBE_SHIFTED_X * np.float32(0.8), CUBE | np.roll(CUBE, 5, axis=2), "é=1")
    protocol = {
        "metrics": ["dice", "soft_dice", "lesion_f1", "lesion_hd95"],
        "prediction": {"kind": "probabilities", "threshold": "otsu", "sweep": [0.1, 0.9]},
    }
    segeval.run(*study.directories, protocol, out=study.out)
    expected = read_result_files(study.out)
    segeval.run(*study.directories, protocol, out=study.out)
    assert (read_result_files(study.out), len(score_calls)) == (expected, 1)


def test_damaged_journal_does_not_change_results(cohort):
    cohort.run_cli()
    expected, journal_bytes = (
        read_result_files(cohort.out),
        (path := cohort.out / ".segeval" / "journal").read_bytes(),
    )
    for offset in range(0, len(journal_bytes), len(journal_bytes) // 12):
        for content in (
            journal_bytes[:offset],
            journal_bytes[:offset]
            + bytes([journal_bytes[offset] ^ 16])
            + journal_bytes[offset + 1 :],
        ):
            path.write_bytes(content)
            assert (cohort.run_cli().code, read_result_files(cohort.out)) == (0, expected)


def test_journal_of_an_older_format_is_discarded(study):
    expected = segeval.run(*study.add(CUBE_SHIFTED_X, CUBE).directories, out=study.out).rows
    record = zlib.compress(b'["a", "key"]\n{}')
    (study.out / ".segeval" / "journal").write_bytes(len(record).to_bytes(4) + record)
    assert segeval.run(*study.directories, out=study.out).rows == expected


def test_full_disk_keeps_finished_cases(cohort, score_calls):
    resource = pytest.importorskip("resource")
    cohort.run()  # fills the kernel cache before the file size is limited
    completed = subprocess.run(
        build_command(cohort),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)),
    )
    assert (completed.returncode, "Finished cases are kept" in completed.stderr) == (2, True)
    assert "Traceback" not in completed.stderr
    score_calls.clear()
    assert cohort.run_cli().code == 0
    assert 0 < len(score_calls) < 8


def test_unwritable_directory_is_rejected_before_scoring(cohort, score_calls):
    cohort.out.touch()
    result = cohort.run_cli()
    assert (result.code, "Cannot write to" in result.err, score_calls) == (2, True, [])


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_closed_pipe_keeps_exit_code(cohort, options):
    cohort.add(None, CUBE, "withheld")
    reader, writer = os.pipe()
    os.close(reader)
    completed = subprocess.run(
        build_command(cohort, *options), stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (completed.returncode, b"Error" in completed.stderr) == (3, False)


@posix_only
def test_sigterm_interrupts_native_call():
    script = (
        "import hashlib; from segeval.cli.main import handle_interrupts\n"
        "with handle_interrupts(): print(flush=True); hashlib.pbkdf2_hmac('sha1', b'', b'', 1 << 28)"
    )
    process = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    process.stdout.readline()
    time.sleep(0.1)
    process.terminate()
    assert process.wait(2) == 130
