"""Tests of runs on a Dask scheduler and worker processes, all on the loopback interface."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

import segeval
from segeval.metrics import plugins
from tests.support.helpers import (
    ROOT,
    join_messages,
    kill_process_tree,
    make_fault_env,
    read_result_files,
    run_cli,
    wait_until,
)

distributed = pytest.importorskip("distributed")


@pytest.fixture
def client():
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs={"allowed_failures": 0, "dashboard_address": "127.0.0.1:0"},
        ) as scheduler,
        distributed.Client(scheduler) as client,
    ):  # fmt: skip
        yield client


@contextlib.contextmanager
def start_workers(client, count, *options, **environment):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address]
    command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    command += ["--nthreads", "1", *options]
    processes = [
        subprocess.Popen(
            command, env=os.environ | environment, cwd=sys.prefix, stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        for _ in range(count)
    ]  # fmt: skip
    try:
        wait_until(lambda: len(client.nthreads()) == count)
        yield processes
    finally:
        for worker in processes:
            kill_process_tree(worker.pid)
            worker.wait()


def test_worker_death_does_not_change_results(client, cohort):
    run_cli("run", "preds", "refs", "--out", "local")
    arguments = ("run", "preds", "refs", "--out", "remote", "--scheduler", client.scheduler.address)
    with start_workers(
        client, 2, "--no-nanny", **make_fault_env("kill once", "preds/c3.nii.gz")
    ) as processes:
        first, second = run_cli(*arguments), run_cli(*arguments)
        assert sum(worker.poll() is not None for worker in processes) == 1
    assert (first.code, "8 of 8" in first.err, "Resumed: 8" in second.err) == (0, True, True)
    assert read_result_files("remote") == read_result_files("local")


def test_workers_receive_plugin_source(client, cohort):
    (plugin := cohort.root / "mine.py").write_text(
        "import segeval\n@segeval.metric(better='higher', range=(0, 64))\n"
        "def found(pair):\n    return pair.counts.tp\n"
    )
    with plugins.load_plugins([plugin]), start_workers(client, 1):
        plugin.unlink()
        results = segeval.run(*cohort.directories, {"metrics": ["found"]}, client=client)
    assert [row["found"] for row in results.rows] == [64, 48, 32, 16] * 2


def test_case_killing_every_worker_is_error(client, cohort):
    with start_workers(client, 1, **make_fault_env("SIGKILL", "preds/c3.nii.gz")):
        results = segeval.run(*cohort.directories, client=client)
    assert [row["status"] for row in results.rows] == ["ok"] * 3 + ["error"] + ["ok"] * 4
    assert (results.rows[3]["dice"], "died" in join_messages(results, "worker_lost")) == (0, True)


def test_worker_version_mismatch_is_rejected(client, cohort):
    modified_package = shutil.copytree(ROOT / "segeval", cohort.root / "other" / "segeval")
    (modified_package / "patch.py").write_text("changed = True")
    with start_workers(client, 1, "--no-nanny", PYTHONPATH=str(modified_package.parent)):
        result = cohort.run_cli("--scheduler", client.scheduler.address)
    assert (result.code, "Install the same build" in result.err, cohort.out.exists()) == (
        2,
        True,
        False,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_unreadable_inputs_on_worker_are_reported(client, cohort):
    with (
        start_workers(client, 1, "--no-nanny"),
        pytest.raises(segeval.UsageError, match="cannot see"),
    ):
        segeval.run("/proc/self/cwd/preds", "/proc/self/cwd/refs", client=client)


def test_invalid_scheduler_address_is_rejected(cohort, monkeypatch):
    monkeypatch.setattr("segeval.execution.cluster._CONNECT_SECONDS", 0.2)
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as stopped_cluster:
        address = stopped_cluster.scheduler_address
    for invalid_address in (address, "nonsense://127.0.0.1"):
        result = cohort.run_cli("--scheduler", invalid_address)
        assert (result.code, "No Dask scheduler" in result.err) == (2, True)
