"""Scoring of one or several models' cohorts, and assembly of their results."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from segeval.dataset.cohort import Cohort
from segeval.errors import format_count
from segeval.execution.cache import ReferenceCache
from segeval.execution.dispatch import Executor, Progress
from segeval.execution.journal import Journal
from segeval.execution.task import Outcome, Scorer, Task, TaskBatch, score_batch
from segeval.findings import Code
from segeval.results.assembly import CohortContext, assemble_results
from segeval.results.results import Results
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.storage.locations import Locations

logger = logging.getLogger("segeval")

_PRUNE_INTERVAL_SECONDS = 10


class Model(NamedTuple):
    """One model's cases and protocol, and the journal from which its run resumes."""

    cohort: Cohort
    resolved_protocol: ResolvedProtocol
    journal: Journal | None = None


class ScoredModel(NamedTuple):
    """One model's cases and protocol, with their results."""

    cohort: Cohort
    resolved_protocol: ResolvedProtocol
    results: Results


def score_cohort(
    cohort: Cohort,
    resolved_protocol: ResolvedProtocol,
    executor: Executor,
    progress: Progress | None = None,
) -> Results:
    """Score one cohort without a journal or a reference cache."""
    return score_models([Model(cohort, resolved_protocol)], executor, None, progress)[0].results


def score_models(
    models: Sequence[Model],
    executor: Executor,
    cache: ReferenceCache | None,
    progress: Progress | None,
    resolve_again: Callable[[Sequence[int]], Sequence[tuple[Cohort, ResolvedProtocol]]]
    | None = None,
) -> list[ScoredModel]:
    """Score each of `models`, and return it with its final cohort and protocol, and its results.

    Each case is scored for all models in one task, so that its reference is read once.

    Args:
        models: The cohort, protocol and journal of each model.
        executor: Runs the tasks.
        cache: The reference cache, or None to use none.
        progress: Called after each case of each model.
        resolve_again: Called with the indices of the models whose protocol was resolved from a
            sample of the files and then rejected a file. Returns their final cohorts and
            protocols, with which the affected cases are scored again.
    """
    outcomes: list[dict[str, Outcome]] = [{} for _ in models]
    _score_remaining_cases(models, outcomes, executor, cache, progress)
    indices = [
        index
        for index, model in enumerate(models)
        if model.resolved_protocol.sampled_headers
        and any(map(_is_rejected, outcomes[index].values()))
    ]
    if resolve_again and indices:
        models = list(models)
        for index, (cohort, resolved_protocol) in zip(indices, resolve_again(indices), strict=True):
            is_valid = models[index].resolved_protocol.implies(resolved_protocol)
            models[index] = models[index]._replace(
                cohort=cohort, resolved_protocol=resolved_protocol
            )
            outcomes[index] = {
                name: outcome
                for name, outcome in outcomes[index].items()
                if is_valid and not _is_rejected(outcome)
            }
        _score_remaining_cases(models, outcomes, executor, cache, progress)
    return [
        ScoredModel(
            model.cohort, model.resolved_protocol, _assemble_results(model, outcomes.pop(0))
        )
        for model in models
    ]


def _is_rejected(outcome: Outcome) -> bool:
    """Return True if the case of `outcome` failed with a `bad_input` finding."""
    scores = outcome.scores
    return bool(
        scores and scores.failure and any(f.code == Code.BAD_INPUT for f in scores.findings)
    )


def _score_remaining_cases(
    models: Sequence[Model],
    outcomes: list[dict[str, Outcome]],
    executor: Executor,
    cache: ReferenceCache | None,
    progress: Progress | None,
) -> None:
    """Score or resume the cases that `outcomes` lacks, and add them to it and to the journals.

    `outcomes` has one dictionary per model, keyed by case name.
    """
    remaining = [
        model._replace(
            cohort=replace(
                model.cohort, cases=[c for c in model.cohort.cases if c.name not in model_outcomes]
            )
        )
        for model, model_outcomes in zip(models, outcomes, strict=True)
    ]
    total = sum(len(model.cohort.cases) for model in models)
    intern_table: dict[Any, Any] = {}
    with closing(_generate_outcomes(remaining, executor, cache)) as completed:
        for done_count, (model_index, outcome) in enumerate(
            completed, start=sum(map(len, outcomes)) + 1
        ):
            if outcome.scores:
                if outcome.key and (journal := models[model_index].journal):
                    journal.append_record(outcome.name, outcome.key, outcome.scores)
                outcome.scores.compact_fields(intern_table)
            outcomes[model_index][outcome.name] = outcome
            if progress:
                progress(done_count, total)
    resumed_count = 0
    for model, model_outcomes in zip(models, outcomes, strict=True):
        if names := [name for name, outcome in model_outcomes.items() if not outcome.scores]:
            assert model.journal
            resumed_count += len(names)
            for name, scores in model.journal.iter_scores(names):
                scores.compact_fields(intern_table)
                model_outcomes[name].scores = scores
    if resumed_count:
        logger.info(
            "Resumed: %s had been scored already.", format_count(resumed_count, "unchanged case")
        )


def _assemble_results(model: Model, outcomes: dict[str, Outcome]) -> Results:
    """Compact the journal of `model`, and build its results from `outcomes`, keyed by case name."""
    cohort, resolved_protocol, journal = model
    scores = {name: outcome.scores for name, outcome in outcomes.items() if outcome.scores}
    if journal:
        journal.compact_records(scores)
    context = CohortContext(
        findings=cohort.findings,
        input_warnings=cohort.input_warnings,
        columns={case.name: case.columns for case in cohort.cases},
        label_names=cohort.predicted_names,
        locations=Locations.from_cohort(cohort),
        hashes={name: outcome.hashes for name, outcome in outcomes.items()},
        missing_prediction_count=sum(case.prediction is None for case in cohort.cases),
        may_be_shifted=cohort.may_be_shifted,
        left_out=cohort.left_out,
        fixes=cohort.fixes,
        fallback_fixes=cohort.fallbacks,
    )
    return assemble_results(scores, resolved_protocol, context)


def _generate_outcomes(
    models: Sequence[Model], executor: Executor, cache: ReferenceCache | None
) -> Generator[tuple[int, Outcome]]:
    """Yield `(model index, outcome)` as cases finish, and prune `cache` periodically."""
    scorers = [Scorer(model.resolved_protocol, cache, executor.thread_count) for model in models]
    score_tasks = partial(score_batch, scorers)
    tasks_by_case = defaultdict[str, list[tuple[int, Task]]](list)
    for model_index, (cohort, _, journal) in enumerate(models):
        for case in executor.resolve_worker_paths(cohort.cases):
            key = journal.get_key(case.name) if journal else None
            tasks_by_case[case.name].append((model_index, Task(case, key)))
    batches = [
        TaskBatch([entry for case_batch in group for entry in case_batch.tasks])
        for group in executor.group_tasks(list(map(TaskBatch, tasks_by_case.values())))
    ]

    def isolate_failure(failed_batch: TaskBatch, cause: str) -> list[tuple[int, Outcome]]:
        """Retry each task alone, then without its prediction, to find the file that failed."""
        (model_index, task), *other_tasks = failed_batch.tasks
        if task.fault:
            return [(model_index, scorers[model_index].build_error_outcome(task, cause))]
        tasks = failed_batch.tasks if other_tasks else [(model_index, Task(task.case, fault=cause))]
        retried = executor.run(
            score_tasks, [TaskBatch([entry]) for entry in tasks], isolate_failure
        )
        return [entry for outcomes in retried for entry in outcomes]

    pruned_at = time.monotonic()
    with closing(executor.run(score_tasks, batches, isolate_failure)) as completed:
        for done_count, outcomes in enumerate(completed, start=1):
            yield from outcomes
            should_prune = (
                done_count == len(batches) or time.monotonic() - pruned_at > _PRUNE_INTERVAL_SECONDS
            )
            if cache and should_prune:
                cache.prune()
                pruned_at = time.monotonic()
