"""Selection of the execution backend, and retry of tasks whose worker failed."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeAlias, TypeVar

from segeval.errors import UsageError
from segeval.execution.process_setup import may_fork
from segeval.execution.scheduling import (
    WorkerFailure,
    batch_tasks,
    count_cores,
    estimate_seconds,
    get_max_workers,
)

if TYPE_CHECKING:
    from segeval.dataset.case import Case
    from segeval.execution.cluster import Cluster
    from segeval.execution.pool import Pool

_SPAWN_SECONDS, _FORK_SECONDS = 0.6, 0.1
_MAX_GROUP_SECONDS = 0.06  # about 30 of the smallest cases


class HasFiles(Protocol):
    """A task whose duration can be estimated from the sizes of its input `paths`."""

    @property
    def paths(self) -> list[Path]: ...


Task = TypeVar("Task", bound=HasFiles)
Outcome = TypeVar("Outcome")
Progress: TypeAlias = Callable[[int, int], None]  # (finished case count, total case count)


@dataclass(frozen=True)
class _IndexedTask(Generic[Task]):
    index: int
    task: Task

    @property
    def paths(self) -> list[Path]:
        return self.task.paths


def _run_indexed_task(
    function: Callable[[Task], Outcome], indexed: _IndexedTask[Task]
) -> tuple[int, Outcome]:
    return indexed.index, function(indexed.task)


@dataclass(frozen=True)
class WorkerOptions:
    """The requested workers. By default, the count follows from resource limits and workload."""

    jobs: int | None = None
    time_limit: float | None = None  # seconds per task
    cluster: Cluster | None = None

    def __post_init__(self) -> None:
        """Raise `UsageError` if `jobs` or `time_limit` is set and not positive."""
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"jobs must be at least 1, not {self.jobs}.")
        if self.time_limit is not None and not self.time_limit > 0:
            raise UsageError(f"The time limit must be above 0 seconds, not {self.time_limit:g}.")

    @contextmanager
    def start_executor(self, tasks: Sequence[HasFiles]) -> Iterator[Executor]:
        """Yield an executor sized for the estimated duration of `tasks`, and stop it on exit.

        The same executor is used to resolve the protocol and to score.

        Raises `UsageError` if `time_limit` is set and worker processes cannot start.
        """
        if self.cluster:
            yield Executor(self.cluster, is_remote=True)
            return
        startup_seconds = _FORK_SECONDS if may_fork() else _SPAWN_SECONDS
        requested_count = self.jobs or int(
            sum(estimate_seconds(t.paths) for t in tasks) / startup_seconds
        )
        worker_count = max(min(requested_count, len(tasks)), 1)
        if worker_count > 1 and not self.jobs:
            worker_count = min(worker_count, get_max_workers())
        # Cores for which there is no case serve as threads within each case.
        core_count = self.jobs or count_cores()
        thread_count = core_count // worker_count if len(tasks) < core_count else 1
        if worker_count > 1 or self.time_limit:
            from segeval.execution.pool import can_start_workers, open_pool

            if can_start_workers():
                with open_pool(worker_count, self.time_limit) as pool:
                    yield Executor(pool, False, thread_count, worker_count, bool(self.time_limit))
                return
        if self.time_limit:
            raise UsageError(
                "The time limit needs worker processes, which cannot start in a daemonic process "
                "or without semaphores. Remove the time limit."
            )
        yield Executor(thread_count=thread_count)


@dataclass(frozen=True)
class Executor:
    """Runs tasks on the pool or cluster in `backend`, or in this process if that is None."""

    backend: Pool | Cluster | None = None
    is_remote: bool = False
    thread_count: int = 1  # that each task may use
    worker_count: int = 1
    has_time_limit: bool = False

    def resolve_worker_paths(self, cases: Sequence[Case]) -> Sequence[Case]:
        """Make the paths of `cases` absolute on a cluster, whose workers have other working directories."""
        return [case.with_absolute_paths() for case in cases] if self.is_remote else cases

    def map_tasks(
        self,
        function: Callable[[Task], Outcome],
        tasks: Sequence[Task],
        on_failure: Callable[[Task, str], Outcome],
        progress: Progress | None,
    ) -> list[Outcome]:
        """Return the outcomes of `run` in the order of `tasks`, calling `progress` after each."""
        outcomes = dict(self.iter_indexed_outcomes(function, tasks, on_failure, progress))
        return [outcomes[index] for index in range(len(tasks))]

    def iter_indexed_outcomes(
        self,
        function: Callable[[Task], Outcome],
        tasks: Sequence[Task],
        on_failure: Callable[[Task, str], Outcome],
        progress: Progress | None,
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each outcome of `run` after its index in `tasks`, and then call `progress`."""
        indexed_outcomes = self.run(
            partial(_run_indexed_task, function),
            [_IndexedTask(index, task) for index, task in enumerate(tasks)],
            lambda indexed, cause: (indexed.index, on_failure(indexed.task, cause)),
        )
        for done_count, indexed_outcome in enumerate(indexed_outcomes, start=1):
            yield indexed_outcome
            if progress:
                progress(done_count, len(tasks))

    def group_tasks(self, tasks: Sequence[Task]) -> list[list[Task]]:
        """Group consecutive `tasks` that are short enough to run as one.

        Under a time limit, which holds for each task, none is grouped.
        """
        if self.has_time_limit:
            return [[task] for task in tasks]
        estimates = [estimate_seconds(task.paths) for task in tasks]
        return batch_tasks(tasks, estimates, self.worker_count, _MAX_GROUP_SECONDS)

    def run(
        self,
        function: Callable[[Task], Outcome],
        tasks: Sequence[Task],
        on_failure: Callable[[Task, str], Outcome],
    ) -> Generator[Outcome]:
        """Yield `function(task)` for each of `tasks`, in completion order.

        A backend starts the longest tasks first. If a task's worker dies or times out twice, its
        outcome is `on_failure(task, cause)`.
        """
        if not self.backend:
            yield from map(function, tasks)
            return
        estimates = [estimate_seconds(task.paths) for task in tasks]
        order = sorted(range(len(tasks)), key=estimates.__getitem__, reverse=True)
        failed_tasks = []
        for outcome in self.backend.run(
            function, [tasks[i] for i in order], [estimates[i] for i in order]
        ):
            if isinstance(outcome, WorkerFailure):
                failed_tasks.append(outcome.task)
            else:
                yield outcome
        # Retry each task alone, since other tasks may have exhausted the memory.
        for task in failed_tasks:
            (outcome,) = self.backend.run(function, [task], [estimate_seconds(task.paths)])
            yield on_failure(*outcome) if isinstance(outcome, WorkerFailure) else outcome
