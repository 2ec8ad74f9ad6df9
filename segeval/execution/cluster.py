"""Running tasks on a dask.distributed cluster that shares this machine's files."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segeval.errors import UsageError, build_missing_extra_error
from segeval.execution.scheduling import WorkerFailure, batch_tasks
from segeval.version import get_engine_version

try:
    import distributed
except ImportError:
    raise build_missing_extra_error("Scoring on a cluster", "cluster") from None

logger = logging.getLogger("segeval")

_CONNECT_SECONDS = 10
_BATCH_SECONDS = 0.2  # per future, each of which costs the scheduler a few milliseconds
_MAX_PROBED_DIRECTORIES = 100


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Yield a Dask client for the scheduler at `address`, or raise UsageError."""
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"No Dask scheduler answers at {address} ({error}). Start one, or check the address."
        ) from None
    with client:
        yield client


@dataclass(frozen=True)
class Cluster:
    """An execution backend that submits tasks through a `distributed.Client`."""

    client: Any

    def validate_workers(self, paths: Iterable[Path]) -> None:
        """Raise UsageError if a worker has another engine version or sees other files at `paths`.

        One file per directory is probed, by its size.
        """
        if not self.client.nthreads():
            logger.info("Waiting for the cluster's first worker.")
            self.client.wait_for_workers(1)
        probed_paths = list({path.parent: path for path in paths}.values())[
            :_MAX_PROBED_DIRECTORIES
        ]
        reports = self.client.run(
            _make_remote_function(), get_engine_version(), list(map(str, probed_paths)), None, None
        )
        for address, (version, sizes, _) in sorted(reports.items()):
            _validate_worker_report(f"The worker at {address}", version, sizes)

    def run(
        self,
        function: Callable[[Any], Any],
        tasks: Sequence[Any],
        estimated_seconds: Sequence[float],
    ) -> Iterator[Any]:
        """Yield `function(task)` or a `WorkerFailure` for each of `tasks`, in completion order.

        `estimated_seconds` has each task's duration, by which they are batched.
        """
        batches = batch_tasks(
            tasks, estimated_seconds, sum(self.client.nthreads().values()), _BATCH_SECONDS
        )
        futures = self.client.map(
            _make_remote_function(),
            [get_engine_version()] * len(batches),
            [[str(path) for task in batch for path in task.paths] for batch in batches],
            # As bytes, so that the scheduler needs no segeval.
            [pickle.dumps(function)] * len(batches),
            [pickle.dumps(batch) for batch in batches],
            key="segeval",
            pure=False,
        )
        pending_batches = dict(zip(futures, batches, strict=True))
        del futures  # the cluster frees a result once its future is unreferenced
        try:
            for future in distributed.as_completed(pending_batches, loop=self.client.loop):
                yield from _get_batch_outcomes(future, pending_batches.pop(future))
        finally:
            for future in pending_batches:
                future.release()


def _get_batch_outcomes(future: Any, batch: list[Any]) -> list[Any]:
    """Return the outcomes of the finished `future`, which ran the tasks in `batch`.

    If its workers died, each outcome is a `WorkerFailure`. Raises UsageError if the cluster is
    lost.
    """
    try:
        version, sizes, outcomes = future.result()
    except distributed.KilledWorker:
        cause = (
            "Every worker that ran this case died, also when it was retried alone. "
            "It may need more memory."
        )
        return [WorkerFailure(task, cause) for task in batch]
    except (distributed.CancelledError, OSError) as error:
        raise UsageError(
            f"The cluster stopped answering ({error}). Start it again and repeat the command."
        ) from None
    _validate_worker_report("A worker", version, sizes)  # it may have joined after the first check
    return outcomes


def _validate_worker_report(worker: str, version: str | None, sizes: dict[str, int | None]) -> None:
    """Raise UsageError if the `version` or file `sizes` that `worker` reports differ from local ones."""
    if version != get_engine_version():
        raise UsageError(
            f"{worker} has {f'segeval {version}' if version else 'no segeval'}, and this is "
            f"{get_engine_version()}. Install the same build on every worker, and restart them."
        )
    for name, size in sizes.items():
        with suppress(OSError):  # a file that is also missing locally fails only its case
            if (path := Path(name)).stat().st_size != size and (size is None or path.is_file()):
                raise UsageError(
                    f"{worker} {'cannot see' if size is None else 'sees another file at'} {path}. Put "
                    "the inputs on a file system that every worker has at the same path."
                )


def _make_remote_function() -> Callable[..., Any]:
    """Return the function that probes a worker and runs a pickled batch on it.

    That function returns `(engine version, file sizes by path, outcomes)`. `outcomes` is None if
    there is no batch, or the version is not the expected one.

    A nested function is pickled by value, so it also runs on a worker without segeval.
    """

    def probe_and_run(
        expected_version: str, paths: list[str], function: bytes | None, tasks: bytes | None
    ) -> Any:
        try:
            from segeval.version import get_engine_version
        except ImportError:
            return None, {}, None
        sizes: dict[str, int | None] = dict.fromkeys(paths)
        for name in paths:
            with suppress(OSError):
                sizes[name] = Path(name).stat().st_size
        if not (function and tasks and get_engine_version() == expected_version):
            return get_engine_version(), sizes, None
        from segeval.execution.process_setup import reuse_freed_memory

        reuse_freed_memory()
        return expected_version, sizes, list(map(pickle.loads(function), pickle.loads(tasks)))

    return probe_and_run
