"""Tests of worker processes: crashes, time limits, scheduling order and resource limits."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from math import hypot
from pathlib import Path
from typing import NamedTuple

import pytest

import segeval
from segeval.execution.dispatch import WorkerOptions
from segeval.execution.scheduling import get_max_workers, read_cgroup_memory_limits
from tests.support.helpers import join_messages, make_fault_env, run_subprocess, wait_until

TIME_LIMIT_SECONDS = 8 if os.name == "nt" else 1  # a new worker imports slowly under Wine


def run_with_fault(cohort, effect, file, *options):
    completed = run_subprocess(
        "run", *cohort.directories, "--out", cohort.out, *options, **make_fault_env(effect, file)
    )
    assert "Traceback" not in completed.stderr
    return completed.returncode, segeval.load_results(cohort.out)


@pytest.mark.parametrize(
    ("effect", "options", "expected_message"),
    [
        ("SIGKILL", ["--jobs", 2], "Killed"),
        ("SIGSEGV", ["--jobs", 2], "Segmentation fault"),
        ("hang", ["--time-limit", TIME_LIMIT_SECONDS], f"over {TIME_LIMIT_SECONDS} s"),
    ],
)
def test_lost_worker_fails_only_its_case(cohort, effect, options, expected_message):
    expected = cohort.run().rows
    code, results = run_with_fault(cohort, effect, "preds/c3.nii.gz", *options)
    rows, lost_row = results.rows[:3] + results.rows[4:], results.rows[3]
    assert (code, rows) == (3, expected[:3] + expected[4:])
    assert (lost_row["status"], lost_row["dice"], lost_row["hd"]) == ("error", 0, hypot(12, 24, 36))
    is_by_signal = os.name != "nt" or effect == "hang"
    assert (expected_message if is_by_signal else "abruptly") in join_messages(
        results, "worker_lost"
    )


def test_crash_on_reference_leaves_empty_rows(cohort):
    code, results = run_with_fault(cohort, "SIGKILL", "refs/c3.nii.gz", "--jobs", 2)
    assert (code, results.summary["cases"]["scored"], results.rows[3]["dice"]) == (3, 7, None)


def test_case_is_retried_after_one_crash(cohort):
    code, results = run_with_fault(cohort, "kill once", "preds/c3.nii.gz", "--jobs", 2)
    assert (cohort.predictions / "c3.nii.gz.killed").exists()
    assert (code, results.rows) == (0, cohort.run().rows)


def test_deep_check_names_crashing_case(cohort):
    completed = run_subprocess(
        "check",
        *cohort.directories,
        "--deep",
        "--jobs",
        2,
        **make_fault_env("SIGKILL", "c3.nii.gz"),
    )
    assert (completed.returncode, "(worker_lost): case c3" in completed.stderr) == (3, True)


class FileTask(NamedTuple):
    paths: list[Path]


def get_start_time_and_size(task):
    return time.monotonic(), task.paths[0].stat().st_size


def test_large_cases_start_first(tmp_path):
    sizes = [10, 3000, 200, 40_000]
    for size in sizes:
        (tmp_path / f"{size}.gz").write_bytes(bytes(size))
    tasks = [FileTask([tmp_path / f"{size}.gz"]) for size in sizes]
    with WorkerOptions(1, time_limit=60).start_executor(tasks) as executor:
        starts = sorted(executor.run(get_start_time_and_size, tasks, None))
    assert [size for _, size in starts] == sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 6),
        ({"SLURM_CPUS_PER_TASK": "3", "SLURM_CPUS_ON_NODE": "5"}, 3),
        ({"SLURM_CPUS_ON_NODE": "5"}, 5),
        ({"SLURM_MEM_PER_NODE": "1600"}, 2),
        ({"SLURM_CPUS_PER_TASK": "4", "SLURM_MEM_PER_CPU": "100"}, 1),
    ],
)
def test_slurm_and_memory_limit_worker_count(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20, raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    monkeypatch.setattr("segeval.execution.scheduling.read_cgroup_memory_limits", lambda _: [])
    assert get_max_workers() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
def test_affinity_limits_worker_count():
    allowed_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed_cpus)})
    try:
        assert get_max_workers() == 1
    finally:
        os.sched_setaffinity(0, allowed_cpus)


def test_cgroup_inherits_memory_limits(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n0::/job/step\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "7\n",
        "sys/fs/cgroup/job/memory.max": "9\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup_memory_limits(tmp_path) == [7, 9]


def test_workers_exit_after_run(cohort):
    for _ in range(2):
        assert segeval.run(*cohort.directories, jobs=2).complete
        wait_until(lambda: not multiprocessing.active_children(), 5)


def test_concurrent_threads_use_separate_workers(cohort):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: segeval.run(*cohort.directories, jobs=2).rows, "ab")
    assert first == second == cohort.run().rows


def test_run_works_in_daemonic_pool_process(cohort):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(segeval.run, cohort.directories, {"jobs": 2}).complete
