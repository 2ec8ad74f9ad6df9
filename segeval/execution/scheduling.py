"""Task batching, duration estimates, and the CPU and memory limits on the worker count."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple

WORKER_BYTES = 500 << 20  # the memory budget of one worker

# Approximate single-core costs, used only to order and batch tasks and to choose the worker count.
_SECONDS_PER_CASE = 0.002
_SECONDS_PER_COMPRESSED_BYTE = 1e-7
_SECONDS_PER_UNCOMPRESSED_BYTE = 1e-9
_UNCOMPRESSED_SUFFIXES = (".nii", ".npy", ".dcm", ".bmp", ".mgh")


class WorkerFailure(NamedTuple):
    """A task whose worker died or timed out."""

    task: Any
    cause: str


def batch_tasks(
    tasks: Sequence[Any],
    estimated_seconds: Sequence[float],
    worker_count: int,
    max_batch_seconds: float,
) -> list[list[Any]]:
    """Group consecutive `tasks` into batches, to amortise the cost of messaging.

    A batch is closed once its `estimated_seconds` reach `max_batch_seconds`, or earlier so that
    each of `worker_count` workers gets about eight batches.
    """
    target_seconds = min(max_batch_seconds, sum(estimated_seconds) / (8 * max(worker_count, 1)))
    batches: list[list[Any]] = []
    batch_seconds = target_seconds
    for task, estimate in zip(tasks, estimated_seconds, strict=True):
        if batch_seconds >= target_seconds:
            batches.append([])
            batch_seconds = 0
        batches[-1].append(task)
        batch_seconds += estimate
    return batches


def estimate_seconds(paths: list[Path]) -> float:
    """Estimate the time to score a case from the sizes of its files and directories, `paths`."""

    def estimate_read_seconds(path: Path) -> float:
        with suppress(OSError):
            status = path.stat()
            if S_ISDIR(status.st_mode):
                return sum(map(estimate_read_seconds, path.iterdir()))
            is_uncompressed = str(path).lower().endswith(_UNCOMPRESSED_SUFFIXES)
            rate = (
                _SECONDS_PER_UNCOMPRESSED_BYTE if is_uncompressed else _SECONDS_PER_COMPRESSED_BYTE
            )
            return status.st_size * rate
        return 0.0

    return _SECONDS_PER_CASE + sum(map(estimate_read_seconds, paths))


def count_cores() -> int:
    """Return the cores that the CPU affinity and SLURM's allocation allow, disregarding quotas."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, [available, _read_slurm_cpu_count()]), default=1)


def _read_slurm_cpu_count() -> int:
    return _read_slurm_integer("CPUS_PER_TASK") or _read_slurm_integer("CPUS_ON_NODE")


def get_max_workers() -> int:
    """Return the worker count allowed by the CPU and memory limits of the host, cgroups and SLURM."""
    from joblib import cpu_count  # respects CPU affinity and cgroup quotas, but not SLURM

    memory_limits = [
        *read_cgroup_memory_limits(Path("/")),
        _read_slurm_integer("MEM_PER_NODE") << 20,
        _read_slurm_integer("MEM_PER_CPU") * _read_slurm_cpu_count() << 20,
    ]
    if hasattr(os, "sysconf"):
        memory_limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    # Reserve one worker's budget for the parent process.
    worker_limits = [max(limit // WORKER_BYTES - 1, 1) for limit in memory_limits if limit]
    return min(filter(None, [cpu_count(), _read_slurm_cpu_count(), *worker_limits]))


def _read_slurm_integer(name: str) -> int:
    """Return the integer in the environment variable `SLURM_<name>`, or 0 if there is none."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def read_cgroup_memory_limits(root: Path) -> list[int]:
    """Return the memory limits in bytes of this process's cgroups and their ancestors.

    Supports cgroup v1 and v2. `root` is the directory that contains proc/ and sys/.
    """
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            group_path = Path(group.lstrip("/"))
            for level in (group_path, *group_path.parents):
                with suppress(OSError, ValueError):  # "max" means no limit
                    limits.append(
                        int((root / "sys/fs/cgroup" / controllers / level / name).read_text())
                    )
    return limits
