"""The size of each error type in stored results, and the scores with that type corrected."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from segeval.aggregation.summary import FORMAT_VERSION
from segeval.analysis.error_types import ErrorClassifier, ErrorType, TypedErrors
from segeval.analysis.stored_case import StoredCase, require_same_grid
from segeval.errors import InputError, UsageError, format_count
from segeval.execution.dispatch import Progress, WorkerOptions
from segeval.files import cache_small_files
from segeval.kernels import Floats, Ints
from segeval.masks.mask import Mask
from segeval.metrics.batch import split_into_batches
from segeval.metrics.pair import Pair
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.results.results import Results
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.rows import FAILURE_STATUSES, Status, build_row_columns, compute_rows

GAIN_METRICS = ("dice", "hd95")
_TYPE_INDICES = {error_type: index for index, error_type in enumerate(ErrorType)}


@dataclass
class ErrorCosts:
    """The errors of one case by structure or, with a leading case axis, those of a cohort."""

    counts: Ints  # structure × type × (fp, fn)
    volumes_ml: Floats  # the same
    scores: Floats  # structure × `GAIN_METRICS`; NaN where undefined
    corrected_scores: Floats  # structure × type × `GAIN_METRICS`
    # The confused volume by structure index and the other structure's name.
    confused_ml: Counter[tuple[int, str]] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Task:
    """One case of the results, with its stored row of each structure."""

    stored_case: StoredCase
    structures: list[str]
    statuses: list[int]
    counts: Floats  # structure × (fp, fn)
    scores: Floats | None  # as in `ErrorCosts`; None if they must be computed again

    @property
    def paths(self) -> list[Path]:
        return self.stored_case.paths


def measure_error_costs(
    results: Results, jobs: int | None, progress: Progress | None
) -> ErrorCosts:
    """Read the cases of `results` again, and classify their false voxels.

    Raises `UsageError` if the scores are means over raters, or a case's files have moved or changed.
    """
    table, protocol = results.table, results.protocol
    if protocol.reference.raters == "mean":
        raise UsageError(
            "These results are means over several raters, so a voxel is not simply false. Score "
            "against one rater, or with reference.raters: majority."
        )
    counts = np.stack([table.column("fp"), table.column("fn")], axis=-1)
    # A gain subtracts two scores, so both must have this release's definition.
    is_current = results.statistics.format_version == FORMAT_VERSION
    has_scores = is_current and set(GAIN_METRICS) <= table.columns.keys()
    scores = np.stack(list(map(table.column, GAIN_METRICS)), axis=-1) if has_scores else None
    tasks = [
        _Task(
            StoredCase.from_results(results, name),
            table.structures,
            table.statuses[index].tolist(),
            counts[index],
            None if scores is None else scores[index],
        )
        for index, name in enumerate(table.cases)
    ]
    measure = partial(_measure_case, with_keys(protocol, metrics=GAIN_METRICS, gates=[]))
    with WorkerOptions(jobs).start_executor(tasks) as executor:
        outcomes = executor.map_tasks(measure, tasks, lambda _, cause: cause, progress)
    causes = {n: o for n, o in zip(table.cases, outcomes, strict=True) if isinstance(o, str)}
    for name, cause in causes.items():
        others = f" So it is for {format_count(len(causes) - 1, 'more case')}." * (len(causes) > 1)
        raise UsageError(
            f"Case {name} cannot be diagnosed. {cause}{others} Restore the files, or score them again."
        )
    cases = [outcome for outcome in outcomes if isinstance(outcome, ErrorCosts)]
    confused_ml = Counter[tuple[int, str]]()
    for case in cases:
        confused_ml.update(case.confused_ml)
    return ErrorCosts(
        np.array([case.counts for case in cases]),
        np.array([case.volumes_ml for case in cases]),
        np.array([case.scores for case in cases]),
        np.array([case.corrected_scores for case in cases]),
        confused_ml,
    )


def build_error_protocol(protocol: Protocol) -> Protocol:
    """Return `protocol` with the metrics whose keys define the gains and, for NSD, the tolerance."""
    return with_keys(protocol, metrics=[*GAIN_METRICS, "nsd"], gates=[])


def _measure_case(protocol: Protocol, task: _Task) -> ErrorCosts | str:
    """Return the costs of `task`, or why they are unknown. `protocol` has only `GAIN_METRICS`."""
    try:
        with cache_small_files():
            return _compute_costs(protocol, task)
    except InputError as error:
        return str(error)


def _compute_costs(protocol: Protocol, task: _Task) -> ErrorCosts:
    """Return the costs of `task`. Raises `InputError` if its false voxels are not those stored."""
    size = len(task.structures)
    counts = np.zeros((size, len(ErrorType), 2), np.int64)
    scores = np.full((size, len(GAIN_METRICS)), np.nan) if task.scores is None else task.scores
    confused_ml, voxel_ml = Counter[tuple[int, str]](), 0.0
    corrected: dict[tuple[int, int], Pair] = {}  # by structure and type index
    display_names = {row_name: name for name, row_name in task.stored_case.row_names.items()}
    for index, (classifier, pair) in _load_pairs(task).items():
        pair, voxel_ml = replace(pair, protocol=protocol), pair.voxel_ml
        errors = classifier.classify_pair(pair)
        counts[index] = _count_errors(errors)
        if (counts[index].sum(axis=0) != task.counts[index]).any():
            raise InputError(
                f"Its false voxels of {task.structures[index]} differ from those stored."
            )
        for name, count in errors.confused_counts.items():
            confused_ml[index, display_names.get(name, name)] += count * voxel_ml  # type: ignore[assignment]
        if task.scores is None:
            is_failed = task.statuses[index] in FAILURE_STATUSES
            scores[index] = _score_pairs([pair], protocol, is_failed)[0]
        for error_type in errors.false_positives | errors.false_negatives:
            corrected[index, _TYPE_INDICES[error_type]] = _correct_errors(pair, errors, error_type)
    corrected_scores = _score_corrections(corrected, scores, protocol)
    return ErrorCosts(
        counts, counts.astype(float) * voxel_ml, scores, corrected_scores, confused_ml
    )


def _count_errors(errors: TypedErrors) -> Ints:
    """Return the voxel counts of `errors` as type × (fp, fn)."""
    counts = np.zeros((len(ErrorType), 2), np.int64)
    for side_index, masks in enumerate((errors.false_positives, errors.false_negatives)):
        for error_type, mask in masks.items():
            counts[_TYPE_INDICES[error_type], side_index] = mask.count
    return counts


def _score_corrections(
    corrected: dict[tuple[int, int], Pair], scores: Floats, protocol: Protocol
) -> Floats:
    """Return `ErrorCosts.corrected_scores`. A type that is not in `corrected` keeps its `scores`."""
    corrected_scores = scores[:, None].repeat(len(ErrorType), axis=1)
    for cell, row in zip(corrected, _score_pairs(list(corrected.values()), protocol), strict=True):
        corrected_scores[cell] = row
    return corrected_scores


def _load_pairs(task: _Task) -> dict[int, tuple[ErrorClassifier, Pair]]:
    """Return by structure index each pair that was scored, with the classifier of its case.

    A row without a usable prediction has an empty one, as in the results.
    """
    indices = [i for i, status in enumerate(task.statuses) if status != Status.NOT_ANNOTATED]
    failed = {i for i in indices if task.statuses[i] in FAILURE_STATUSES}
    if not (indices := [i for i in indices if not (i in failed and np.isnan(task.counts[i, 0]))]):
        return {}
    stored_case, has_prediction = task.stored_case, not failed.issuperset(indices)
    reader = stored_case.open_reader(with_prediction=has_prediction)[0]
    empty_case = AlignedCase.without_prediction(reader.reference, stored_case.resolved_protocol)
    aligned_case = require_same_grid(reader.aligned_case) if has_prediction else empty_case
    cases = {False: aligned_case, True: empty_case}
    classifiers = {is_failed: ErrorClassifier(case) for is_failed, case in cases.items()}
    return {
        i: (classifiers[i in failed], stored_case.get_pair(cases[i in failed], task.structures[i]))
        for i in indices
    }


def _correct_errors(pair: Pair, errors: TypedErrors, error_type: ErrorType) -> Pair:
    """Return `pair` with only the voxels of `error_type` corrected."""
    prediction = pair.prediction - errors.false_positives.get(error_type, Mask())
    prediction |= errors.false_negatives.get(error_type, Mask())
    return replace(pair, prediction=prediction, raw=None, supplied={})


def _score_pairs(
    pairs: list[Pair], protocol: Protocol, is_prediction_missing: bool = False
) -> list[Floats]:
    """Return the `GAIN_METRICS` of each of `pairs`. Their `protocol` has only those."""
    columns = build_row_columns(protocol, is_prediction_missing)[: len(GAIN_METRICS)]
    return [row for batch in split_into_batches(pairs) for row in compute_rows(batch, columns, ())]
