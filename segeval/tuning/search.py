"""The two passes of `tune` after the raw predictions are scored: candidates, then held-out choices."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from segeval.errors import UsageError
from segeval.execution.dispatch import Executor, Progress
from segeval.kernels import Floats, Ints
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.tuning.protocols import with_protocol
from segeval.tuning.search_setup import SearchSetup
from segeval.tuning.selection import select_nnunet_steps, select_steps
from segeval.tuning.sources import HeldOutCase, ModelCases, score_held_out_case, score_sources
from segeval.tuning.validation import Choice, CrossValidation, assign_folds


class HeldOutScores(NamedTuple):
    """Each case's scores under the choices that were made without its fold.

    The rows are the structures of the `SearchSetup`, and then the background if it is scored.
    """

    before: Floats  # case × row × metric, of the best single model without steps
    after: Floats  # the same, of the chosen source with its steps
    removed_lesion_counts: Floats  # case × row: the true lesions that the steps remove


class SearchResult(NamedTuple):
    """The choice from all cases, with the cross-validation that estimates its gain."""

    choice: Choice
    validation: CrossValidation
    held_out: HeldOutScores
    uses_given_folds: bool


def run_search(setup: SearchSetup, executor: Executor, progress: Progress | None) -> SearchResult:
    """Score the candidates of `setup` on every case, and cross-validate the choice among them.

    Raises `UsageError` if a case crashes its worker.
    """
    table = setup.first_results.table
    patients = table.patient_indices
    folds, uses_given_folds = assign_folds(patients, table.case_columns.get("fold"))
    validation = CrossValidation(
        _score_candidates(setup, executor, progress),
        len(setup.model_names),
        patients,
        folds,
        select_nnunet_steps if setup.is_nnunet else select_steps,
        setup.metric.is_signed,
    )
    held_out = _score_held_out(setup, validation, executor, progress)
    return SearchResult(validation.choose_final(), validation, held_out, uses_given_folds)


def _score_candidates(
    setup: SearchSetup, executor: Executor, progress: Progress | None
) -> list[Floats]:
    """Return by source the utilities as case × `score_candidates`, NaN for an unusable reference."""
    space = setup.space
    case_shape = (len(setup.structures), 2, len(space.shapes), len(space.filters))
    # These tables dominate the memory of `tune`, so each outcome is stored as it arrives.
    scores = np.full((len(setup.sources), len(setup.cases), *case_shape), np.nan)
    score_case = partial(score_sources, setup.search_protocols, setup.sources, space)
    for case_index, outcome in executor.iter_indexed_outcomes(
        score_case, setup.cases, _raise_lost_worker, progress
    ):
        if outcome:
            scores[:, case_index] = outcome
    for source_scores in scores:
        source_scores[:] = -setup.metric.to_loss(source_scores)
    return list(scores)


def _score_held_out(
    setup: SearchSetup, validation: CrossValidation, executor: Executor, progress: Progress | None
) -> HeldOutScores:
    """Score all metrics of each fold under the choice that `validation` makes without it.

    A fold is read again only if its choice is an ensemble or has steps.
    """
    raw_scores = [_select_raw_scores(setup, results) for results in setup.model_results]
    before, after = np.empty((2, *raw_scores[0].shape))
    tasks: dict[int, HeldOutCase] = {}
    for fold in validation.fold_indices:
        case_indices = np.flatnonzero(validation.folds == fold)
        choice = validation.choose_without_fold(fold)
        source = setup.sources[choice.source_index]
        before[case_indices] = raw_scores[validation.choose_model_without_fold(fold)][case_indices]
        after[case_indices] = raw_scores[source.model_indices[0]][case_indices]
        if source.method or not choice.steps.is_empty:
            tasks |= _build_held_out_tasks(setup, choice, case_indices)
    removed_lesion_counts = np.zeros(after.shape[:2])
    outcomes = executor.map_tasks(
        score_held_out_case, list(tasks.values()), _raise_lost_worker, progress
    )
    for case_index, outcome in zip(tasks, outcomes, strict=True):
        after[case_index], removed_lesion_counts[case_index] = outcome
    return HeldOutScores(before, after, removed_lesion_counts)


def _select_raw_scores(setup: SearchSetup, results: Results) -> Floats:
    """Return one model's `results` as case × row × metric, with the rows of `HeldOutScores`."""
    # Models may name a label differently, so structures are matched by their row names.
    row_names = results.statistics.provenance.structure_rows
    first_row_names = setup.first_results.statistics.provenance.structure_rows
    indices_by_row_name = {
        row_names.get(name, name): index for index, name in enumerate(results.table.structures)
    }
    names = [*setup.structures, *([BACKGROUND] if results.protocol.include_background else [])]
    indices = [indices_by_row_name[first_row_names.get(name, name)] for name in names]
    return results.table.values[:, indices, : len(results.protocol.metrics)]


def _build_held_out_tasks(
    setup: SearchSetup, choice: Choice, case_indices: Ints
) -> dict[int, HeldOutCase]:
    """Return by case index the task that scores `choice`, for each case with a usable reference."""
    model_indices, method = setup.sources[choice.source_index]
    member_protocols = [
        with_protocol(setup.raw_protocols[index], setup.build_member_protocol(choice, index))
        for index in model_indices
    ]
    usable_case_names = setup.first_results.statistics.provenance.grids.keys()
    tasks = {}
    for case_index in case_indices.tolist():
        cases = [setup.cases[case_index].cases[index] for index in model_indices]
        if cases[0].name in usable_case_names:
            tasks[case_index] = HeldOutCase(cases, member_protocols, method)
    return tasks


def _raise_lost_worker(task: ModelCases, cause: str) -> NoReturn:
    raise UsageError(f"Case {task.cases[0].name} cannot be tuned. {cause}")
