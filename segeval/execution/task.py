"""The tasks that a worker runs: batching cases, and reusing stored scores and references."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from math import prod
from pathlib import Path

from segeval.dataset.case import Case
from segeval.execution.cache import ReferenceCache
from segeval.execution.case_scoring import (
    convert_error_to_finding,
    list_suggested_fixes,
    score_case,
    score_with_sweeps,
)
from segeval.execution.input_hashes import InputHashes
from segeval.files import cache_small_files, compute_file_sha256
from segeval.findings import Code, Finding
from segeval.io.files import get_extension
from segeval.io.image import Image, Source
from segeval.masks.segmentation import Side
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.scorer import (
    MAX_BATCHED_VOXELS,
    score_unreadable_case,
)
from segeval.scoring.scores import CaseScores
from segeval.threads import get_thread_count, use_threads

MIN_CACHED_VOXELS = 1 << 18  # a smaller reference is read as quickly as its cache entry


@dataclass(frozen=True)
class Task:
    """One model's prediction for one case, to be scored."""

    case: Case
    recorded_key: str | None = None  # the `Outcome.key` stored by an earlier run
    # The cause of an earlier worker crash; the prediction is not read again.
    fault: str | None = None

    @property
    def paths(self) -> list[Path]:
        return self.case.paths


@dataclass
class Outcome:
    """The result of a `Task`, which the worker returns to the main process."""

    name: str
    scores: CaseScores | None  # None if the stored scores are still valid
    # Content hash by side or rater, for readable files.
    hashes: dict[str, str] = field(default_factory=dict)
    key: str | None = None  # hash of all inputs of the scores; None if they must not be reused


@dataclass(frozen=True)
class SharedCaseData:
    """The references and file hashes that the models of one case share."""

    references: dict[str, Reference] = field(default_factory=dict)  # by their cache key
    hashes: dict[object, str] = field(default_factory=dict)  # by paths and stat signatures


@dataclass(frozen=True)
class TaskBatch:
    """The tasks that one call of a worker scores: all models of one case, or of several small ones."""

    tasks: list[tuple[int, Task]]  # with their model's index; those of one case are consecutive

    @property
    def paths(self) -> list[Path]:
        return [path for _, task in self.tasks for path in task.paths]


def score_batch(scorers: Sequence[Scorer], batch: TaskBatch) -> list[tuple[int, Outcome]]:
    """Score each task with `scorers[model_index]`, and return `(model_index, outcome)` for each.

    Small cases wait for each other, and go through each step together. Others are scored at once,
    so that only one is in memory.
    """
    outcomes, small_jobs = [], defaultdict[int, list[_Job]](list)
    with cache_small_files(), use_threads(scorers[0].thread_count):
        for _, case_tasks in groupby(batch.tasks, lambda entry: entry[1].case.name):
            shared = SharedCaseData()
            for model_index, task in case_tasks:
                job = _Job(task, scorers[model_index], shared)
                if len(batch.tasks) > 1 and job.is_small():
                    small_jobs[model_index].append(job)
                else:
                    outcomes.append((model_index, job.finish()))
        for model_index, jobs in small_jobs.items():
            _score_together(jobs)
            outcomes += [(model_index, job.finish()) for job in jobs]
    return outcomes


def _score_together(jobs: list[_Job]) -> None:
    """Read and score `jobs` of one model step by step, ahead of `_Job.finish`.

    A job that fails drops out. `finish` then repeats that step alone, and reports the error.
    """
    for step in (_Job.needs_scoring, _Job.load_reference, _Job.read_prediction):
        jobs, previous_jobs = [], jobs
        for job in previous_jobs:
            with suppress(Exception):
                if step(job):
                    jobs.append(job)
    if not jobs:
        return
    with suppress(Exception):
        for job, scores in zip(jobs, score_with_sweeps([job.reader for job in jobs]), strict=True):
            job.scores = scores


def _is_smaller_image(source: Source, voxel_count: int) -> bool:
    return isinstance(source, Image) and prod(source.geometry.shape) * source.channels < voxel_count


@dataclass(frozen=True)
class Scorer:
    """The resolved protocol of one model, with the resources that all its cases use."""

    resolved_protocol: ResolvedProtocol
    cache: ReferenceCache | None = None
    thread_count: int = 1  # within one case

    def build_error_scores(self, finding: Finding) -> CaseScores:
        return replace(score_unreadable_case(self.resolved_protocol.protocol), findings=[finding])

    def build_error_outcome(self, task: Task, cause: str) -> Outcome:
        """Return the error outcome of a case whose reference crashes its worker."""
        return Outcome(
            task.case.name, self.build_error_scores(Finding("error", Code.WORKER_LOST, cause))
        )


class _Job:
    """A task in progress: its reader, its cache keys, and the steps that lead to its `Outcome`."""

    def __init__(self, task: Task, scorer: Scorer, shared: SharedCaseData) -> None:
        """Create the reader of `task`, and record the stat signature of each of its files."""
        self._task, self._scorer, self._shared = task, scorer, shared
        self.case = task.case
        self.reader = CaseReader(self.case, scorer.resolved_protocol)
        self._hashes = InputHashes(self.case, shared.hashes)
        self.scores: CaseScores | None = None  # if it was scored together with other cases
        self._reference: Reference | None = None
        self._initial_surface_count = 0

    def is_small(self) -> bool:
        """Return True if both sides are images of fewer than `MAX_BATCHED_VOXELS` voxels."""
        if self._task.fault or not self.case.prediction:
            return False
        with suppress(Exception):  # `finish` raises it again
            return all(
                _is_smaller_image(self.reader.get_header(side).source, MAX_BATCHED_VOXELS)
                for side in Side
            )
        return False

    def needs_scoring(self) -> bool:
        """Return False if the scores that an earlier run stored are still valid."""
        return not self._task.recorded_key or self.key != self._task.recorded_key

    def finish(self) -> Outcome:
        """Do the remaining steps. An exception becomes the case's `error` rows."""
        name, fault, hashes = self.case.name, self._task.fault, self._hashes.by_role
        if not self.needs_scoring():
            return Outcome(name, None, hashes, self.key)
        try:
            reference = self.load_reference()
            hash_prediction = partial(self.hash_side, Side.PREDICTION)
            scores = score_case(self.reader, self.case, fault, hash_prediction, self.scores)
        except Exception as error:
            scores = self._scorer.build_error_scores(convert_error_to_finding(error))
            scores.fixes = list_suggested_fixes(error, self.reader)
            return Outcome(name, scores, hashes)
        # A file that changed after it was hashed must not be stored under that hash.
        if not self._hashes.are_files_unchanged():
            return Outcome(name, scores, hashes)
        is_stored = reference.is_cached and len(reference.surfaces) == self._initial_surface_count
        if self._cache and not is_stored:
            self._cache.store(self.reference_key, reference)
        if self._is_reference_reusable:
            self._shared.references[self.reference_key], reference.is_cached = reference, True
        return Outcome(name, scores, hashes, None if scores.failure else self.key)

    @property
    def _is_reference_reusable(self) -> bool:
        """True unless there is a region or further raters, which `reference_key` does not describe."""
        protocol = self._scorer.resolved_protocol.protocol
        return not (protocol.region or protocol.reference.raters)

    @property
    def _cache(self) -> ReferenceCache | None:
        """The reference cache, or None if this case's reference does not belong in it."""
        is_small = _is_smaller_image(self.reader.reference_header.source, MIN_CACHED_VOXELS)
        return self._scorer.cache if self._is_reference_reusable and not is_small else None

    def load_reference(self) -> Reference:
        """Take the reference from another model of this case, from the cache, or from its file."""
        if self._reference:
            return self._reference
        key, protocol = self.reference_key, self._scorer.resolved_protocol.protocol
        if shared_reference := self._shared.references.get(key):
            self.reader = self.reader.with_reference(replace(shared_reference, protocol=protocol))
        elif cached := self._cache and self._cache.load(key, protocol):
            self.reader = self.reader.with_reference(cached)
        elif get_thread_count() > 1 and self.case.prediction and not self._task.fault:
            with suppress(Exception):  # scoring raises it again, for the side that caused it
                self.hash_side(Side.PREDICTION)
                self.reader.read_both_sides()
        self._reference = self.reader.reference
        self._initial_surface_count = len(self._reference.surfaces)
        return self._reference

    def read_prediction(self) -> AlignedCase:
        """Hash the prediction's files, and then read and align its voxels."""
        self.hash_side(Side.PREDICTION)
        return self.reader.aligned_case

    def hash_side(self, side: Side) -> str:
        """Open `side`, and return the content hash of its files."""
        return self._hashes.hash_side(side, self.reader.get_header(side).source)

    @cached_property
    def reference_key(self) -> str:
        """The cache key of the reference, which covers its content, the raters' files and the
        protocol.
        """
        geometry = self.reader.reference_header.source.geometry
        content = f"{self.hash_side(Side.REFERENCE)} {self.case.frame}"
        for name in self.case.raters:
            reader = CaseReader(
                self.case.with_rater_reference(name),
                self._scorer.resolved_protocol.get_rater_protocol(name),
            )
            content += f" {name} {self._hashes.hash_rater(name, reader.reference_header.source)}"
        return ReferenceCache.compute_key(content, geometry, self._scorer.resolved_protocol)

    @cached_property
    def key(self) -> str | None:
        """The SHA-256 of all inputs that determine the scores, or None if a side cannot be opened."""
        try:
            key_parts = (
                self.reference_key,  # includes the engine version
                self.case.prediction and self.hash_side(Side.PREDICTION),
                self.case.region and compute_file_sha256(self.case.region),
                [get_extension(path) for path in self.case.paths],
                self._scorer.resolved_protocol.rules_hash,
                self._scorer.resolved_protocol.reference_names,
            )
        except Exception:  # scoring raises and reports the same error
            return None
        return hashlib.sha256(repr(key_parts).encode()).hexdigest()
