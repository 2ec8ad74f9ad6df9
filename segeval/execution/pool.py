"""Running tasks through `joblib.Parallel`, in worker processes on this machine."""

from __future__ import annotations

import logging
import pickle
import re
import signal
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import Pipe, current_process, get_context, resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from joblib import Parallel, ParallelBackendBase, delayed
from joblib.externals.loky import ProcessPoolExecutor

from segeval.errors import UsageError
from segeval.execution import worker
from segeval.execution.process_setup import may_fork
from segeval.execution.scheduling import WorkerFailure, batch_tasks

logger = logging.getLogger("segeval")

_BATCH_SECONDS = 0.05
_MAX_FAILED_STARTS = 3
_SINGLE_THREAD_ENV = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}


def can_start_workers() -> bool:
    """Return False in a daemonic process or without semaphores, where workers cannot start."""
    try:
        get_context("fork" if may_fork() else "spawn").Lock()
    except (OSError, ImportError):
        return False
    return not current_process().daemon


@contextmanager
def open_pool(worker_count: int, time_limit: float | None) -> Iterator[Pool]:
    """Yield a pool of `worker_count` workers, stopped on exit. `time_limit` is seconds per task."""
    worker_connection, parent_connection = Pipe(duplex=False)
    with (
        TemporaryDirectory(prefix="segeval-", ignore_cleanup_errors=True) as status_directory,
        worker_connection,
        parent_connection,
    ):
        pool = Pool(
            worker_count, time_limit, Path(status_directory), (worker_connection, parent_connection)
        )
        try:
            yield pool
        finally:
            pool.stop()


class _ExecutorBackend(ParallelBackendBase):  # type: ignore[misc]
    """A joblib backend that submits to `executor`.

    joblib's own process backend can neither fork nor tell which task a dead worker had.
    """

    supports_retrieve_callback = True

    def __init__(self, executor: Any, worker_count: int) -> None:
        super().__init__(nesting_level=0)
        self._executor, self._worker_count = executor, worker_count

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return max(self._worker_count, 2)  # with 1, joblib would run tasks in this process

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        future = self._executor.submit(func)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()


@dataclass
class Pool:
    """An execution backend of local worker processes, which are restarted after a crash."""

    worker_count: int
    time_limit: float | None  # seconds per task
    status_directory: Path  # holds one `WorkerStatus` file per worker
    exit_pipe: tuple[Any, Any]  # (workers' end, parent's end); workers exit when it closes
    _logged_messages: set[str] = field(default_factory=set)  # so that each is logged once
    _executor: Any = None

    def run(
        self,
        function: Callable[[Any], Any],
        tasks: Sequence[Any],
        estimated_seconds: Sequence[float],
    ) -> Iterator[Any]:
        """Yield `function(task)` for each of `tasks`, in completion order.

        A task that was running when any worker died yields a `WorkerFailure`. `estimated_seconds`
        has each task's duration, by which they are batched.

        Raises `UsageError` if the workers repeatedly die before starting a task.
        """
        pending, failed_starts = dict(enumerate(tasks)), 0
        while pending:
            estimates = [estimated_seconds[task_index] for task_index in pending]
            batches = batch_tasks(
                list(pending.items()), estimates, self.worker_count, _BATCH_SECONDS
            )
            try:
                for task_index, outcome in self._run_batches(function, batches):
                    del pending[task_index]
                    yield outcome
            except BrokenExecutor as error:
                statuses = [
                    status for status in self._consume_statuses() if status.task_index in pending
                ]
                failed_starts = 0 if statuses else failed_starts + 1
                if failed_starts > _MAX_FAILED_STARTS:
                    raise UsageError(
                        f"Worker processes die while they start ({_describe_termination(error)}). Free some "
                        "memory, or pass --jobs 1 to score without them."
                    ) from None
                for status in statuses:
                    yield WorkerFailure(
                        pending.pop(status.task_index), self._describe_failure(status, error)
                    )

    def stop(self, *, kill_workers: bool = False) -> None:
        """Shut the workers down, after their current tasks unless `kill_workers` is set."""
        if self._executor:
            with warnings.catch_warnings(action="ignore"):  # loky warns if psutil is missing
                self._executor.shutdown(kill_workers=kill_workers)
        self._executor = None

    def _run_batches(self, function: Any, batches: list[list[Any]]) -> Iterator[tuple[int, Any]]:
        """Run `batches` of `(task index, task)`, and yield `(task index, outcome)`.

        Starts the workers if necessary, and kills them on any exception.
        """
        pickled_function, is_forked = pickle.dumps(function), may_fork()
        completed: Generator[Any] | None = None
        try:
            with _block_sigint(is_forked):
                self._executor = self._executor or ProcessPoolExecutor(
                    self.worker_count,
                    context=get_context("fork") if is_forked else None,
                    initializer=worker.initialize_worker,
                    initargs=self.exit_pipe if is_forked else self.exit_pipe[:1],
                    env=_SINGLE_THREAD_ENV,
                )
                parallel = Parallel(
                    backend=_ExecutorBackend(self._executor, self.worker_count),
                    return_as="generator_unordered",
                    pre_dispatch="all",
                    batch_size=1,
                    verbose=0,  # overrides the caller's `joblib.parallel_config`
                )
                run_batch = partial(delayed(worker.run_batch), pickled_function)
                completed = parallel(
                    run_batch(batch, self.status_directory, self.time_limit) for batch in batches
                )
            for outcomes, log_messages in completed or ():
                for message in sorted(set(log_messages) - self._logged_messages):
                    self._logged_messages.add(message)
                    logger.info(message)
                yield from outcomes.items()
        except BaseException:
            self.stop(kill_workers=True)
            if completed:
                with warnings.catch_warnings(action="ignore"):  # joblib warns of cancelled batches
                    completed.close()
            raise

    def _consume_statuses(self) -> list[worker.WorkerStatus]:
        """Read and delete the workers' status files. Return the statuses of those that had a task."""
        statuses = []
        for path in sorted(self.status_directory.iterdir()):
            statuses.append(worker.WorkerStatus.read(path))
            path.unlink()
        return [status for status in statuses if status]

    def _describe_failure(self, status: worker.WorkerStatus, error: Exception) -> str:
        """Return the message for the task in `status`, which was running when `error` broke the pool."""
        if status.has_timed_out:
            return (
                f"The case took over {self.time_limit:g} s, also when it was retried alone. "
                "Raise --time-limit, or check its files."
            )
        return (
            f"The case's worker died ({_describe_termination(error)}), also when it was retried "
            "alone. If it was killed, it probably needs more memory; otherwise check its files."
        )


def _describe_termination(error: Exception) -> str:
    """Describe the signal that killed a worker. loky reports it only in `error`, as in SIGKILL(-9)."""
    match = re.search(r"SIG\w+\(-(\d+)\)", str(error))
    return (match and signal.strsignal(int(match[1]))) or "it ended abruptly"


@contextmanager
def _block_sigint(is_forked: bool) -> Iterator[None]:
    """Block SIGINT. A child inherits the signal mask, so it prints no traceback during start-up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if not is_forked:
        resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
