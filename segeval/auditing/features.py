"""Reading each case of a scored cohort once, for the features that the signals need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import isnan
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.analysis.error_types import ErrorClassifier
from segeval.auditing.dice_table import collect_dice
from segeval.auditing.disagreement import (
    CONFIDENT_PROBABILITIES,
    Difference,
    Prediction,
    Truncation,
    compute_pairwise_dice,
    find_truncation,
)
from segeval.auditing.outliers import estimate_distribution
from segeval.auditing.shapes import (
    SHAPE_DTYPE,
    Shapes,
    get_anatomical_axes,
    hash_mask,
    measure_shapes,
)
from segeval.dataset.case import Case
from segeval.errors import InputError
from segeval.execution.dispatch import Executor, Progress
from segeval.execution.runner import ScoredModel
from segeval.files import cache_small_files
from segeval.kernels import Bools, Floats
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Side
from segeval.protocol.loading import with_values
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reader import CaseReader
from segeval.scoring.resolved_protocol import ResolvedProtocol

MIN_AGREEMENT_GAP = 0.25  # between the models' Dice with each other and with the reference
MIN_DICE_DROP, MIN_DICE_Z, MIN_DICE_CASES = 0.15, 4, 10
MIN_CONFIDENT_FRACTION = 0.2
_DICE_SD_FLOOR = 0.03


@dataclass
class CaseFeatures:
    """The features of one case. Arrays and keys are by structure index."""

    shapes: Shapes  # of the reference
    is_usable: Bools  # the reference's mask could be read
    pairwise_dice: Floats  # the mean over pairs of models; NaN with fewer than two
    # the least over the models with probabilities; NaN if all masks are empty
    confident_fraction: Floats
    prediction_hashes: NDArray[np.uint64]  # only without references
    spacing: Floats = field(
        default_factory=lambda: np.full(3, np.nan)
    )  # as the vectors of `shapes`
    affine: Floats = field(default_factory=lambda: np.eye(4))
    has_directions: bool = False
    error: str | None = None  # why the reference is unreadable
    differences: dict[int, Difference] = field(default_factory=dict)  # only of suspect rows
    confident_differences: dict[int, Difference] = field(default_factory=dict)
    truncations: dict[int, Truncation] = field(default_factory=dict)
    copies: dict[int, int] = field(default_factory=dict)  # another structure with the same mask

    @classmethod
    def create(cls, size: int, error: str | None = None) -> CaseFeatures:
        """Return the features of `size` structures of which nothing is known."""
        shapes = np.zeros(size, SHAPE_DTYPE)
        shapes["centroid"] = shapes["extent"] = shapes["faces"] = np.nan
        dice, fractions = np.full((2, size), np.nan)
        return cls(
            shapes, np.zeros(size, bool), dice, fractions, np.zeros(size, np.uint64), error=error
        )


@dataclass(frozen=True)
class CohortFeatures:
    """The features of all cases. Arrays are case × structure."""

    case_names: list[str]
    structures: dict[str, str]  # the name in an `AlignedCase` → the name in the results
    unit: str  # of length
    cases: list[CaseFeatures]
    model_counts: NDArray[np.int64]  # of predictions that have a Dice
    dice: Floats  # their mean with the reference, where two empty masks give 1; NaN without any
    usual_dice: Floats  # by structure, the median; NaN in too small a cohort
    dice_limits: Floats  # by structure, the highest Dice that is unusually low

    @property
    def structure_names(self) -> list[str]:
        return list(self.structures.values())

    def stack(self, attribute: str) -> NDArray[Any]:
        """Return an array `attribute` of `CaseFeatures` with a leading case axis."""
        return np.stack([getattr(case, attribute) for case in self.cases])


@dataclass(frozen=True)
class _Task:
    """One case, as each model has it."""

    cases: Mapping[int, Case]  # by model index
    is_predicted: Bools  # model × structure; the prediction is usable
    dice: Floats  # model × structure
    mean_dice: Floats  # by structure
    dice_limits: Floats  # as in `CohortFeatures`

    @property
    def paths(self) -> list[Path]:
        return [path for case in self.cases.values() for path in case.paths]


def measure_cohort(
    models: Sequence[ScoredModel],
    executor: Executor,
    progress: Progress | None,
    *,
    has_references: bool = True,
) -> CohortFeatures:
    """Read the cases of `models` again, and return their features.

    Unless `has_references`, the reference is one more model, and only agreement is measured.
    """
    structures, case_names, dice, is_predicted, has_voxels = collect_dice(
        [model.results for model in models]
    )
    model_counts = np.count_nonzero(~np.isnan(dice), axis=1)
    mean_dice = np.nansum(dice, axis=1) / np.where(model_counts, model_counts, np.nan)
    usual_dice, deviation = estimate_distribution(
        np.where(has_voxels, mean_dice, np.nan), _DICE_SD_FLOOR, MIN_DICE_CASES
    )
    limits = usual_dice - np.maximum(MIN_DICE_DROP, MIN_DICE_Z * deviation)
    cases_by_model = [{case.name: case for case in model.cohort.cases} for model in models]
    tasks = [
        _Task(
            {index: cases[name] for index, cases in enumerate(cases_by_model) if name in cases},
            is_predicted[row],
            dice[row],
            mean_dice[row],
            limits,
        )
        for row, name in enumerate(case_names)
    ]
    protocols = [_add_confident_thresholds(model.resolved_protocol) for model in models]
    cases = executor.map_tasks(
        partial(_measure_case, protocols, list(structures), has_references),
        tasks,
        lambda _, cause: CaseFeatures.create(len(structures), cause),
        progress,
    )
    if locations := models[0].results.locations:
        for name, case in zip(case_names, cases, strict=True):
            case.error = case.error and locations.redact_paths(case.error, name)
    unit = models[0].resolved_protocol.length_unit
    return CohortFeatures(
        case_names, structures, unit, cases, model_counts, mean_dice, usual_dice, limits
    )


def _add_confident_thresholds(resolved: ResolvedProtocol) -> ResolvedProtocol:
    """Return `resolved`, set to decode any probabilities also at `CONFIDENT_PROBABILITIES`."""
    rules = resolved.protocol.prediction
    if not rules.is_soft or rules.candidates:
        return resolved
    protocol = with_values(resolved.protocol, "prediction", sweep=CONFIDENT_PROBABILITIES)
    return replace(resolved, protocol=protocol)


def _measure_case(
    protocols: Sequence[ResolvedProtocol], keys: Sequence[str], has_references: bool, task: _Task
) -> CaseFeatures:
    """Return the features of the structures `keys` in one case. `protocols` is by model index."""
    readers = {index: CaseReader(case, protocols[index]) for index, case in task.cases.items()}
    first_reader = next(iter(readers.values()))
    try:
        with cache_small_files():
            reference = first_reader.reference
            aligned_cases = {
                index: reader.with_reference(
                    replace(reference, protocol=protocols[index].protocol)
                ).align_prediction(CONFIDENT_PROBABILITIES)
                for index, reader in readers.items()
                if task.is_predicted[index].any()
            }
    except InputError as error:
        return CaseFeatures.create(len(keys), str(error))
    case = AlignedCase.without_prediction(reference, first_reader.resolved_protocol)
    features = _describe_reference(case, keys)
    masks = [case.get_structure_mask(Side.REFERENCE, key) for key in keys]
    rows = _iter_predictions(aligned_cases, keys, task.is_predicted)
    if has_references:
        features.shapes = measure_shapes(masks, case.domain)
        features.copies = _find_copies(case, keys, features.shapes)
        for column, predictions in rows:
            _compare_with_reference(features, column, predictions, masks[column], task)
    else:
        features.shapes["hash"] = list(map(hash_mask, masks))
        for column, predictions in rows:
            others = [prediction.mask for prediction in predictions.values()]
            features.prediction_hashes[column] = sum(map(hash_mask, others)) % (1 << 64)
            features.pairwise_dice[column] = fmean(compute_pairwise_dice([masks[column], *others]))
    return features


def _describe_reference(case: AlignedCase, keys: Sequence[str]) -> CaseFeatures:
    """Return features that have only the grid and the unusable masks of the reference."""
    unusable = case.describe_unusable_masks(Side.REFERENCE)
    features = CaseFeatures.create(len(keys), " ".join(unusable.values()) or None)
    features.is_usable = np.array([key not in unusable for key in keys], bool)
    features.spacing = np.take(case.domain.spacing, get_anatomical_axes(case.domain))
    features.affine, features.has_directions = case.geometry.affine, case.geometry.has_directions
    return features


def _iter_predictions(
    cases: Mapping[int, AlignedCase], keys: Sequence[str], is_predicted: Bools
) -> Iterator[tuple[int, dict[int, Prediction]]]:
    """Yield the index of each structure that has usable predictions, and those by model index."""
    classifiers = {index: ErrorClassifier(case) for index, case in cases.items()}
    for column in np.flatnonzero(is_predicted.any(axis=0)).tolist():
        predictions = {
            index: Prediction(case, classifiers[index], keys[column])
            for index, case in cases.items()
            if is_predicted[index, column]
        }
        yield column, predictions


def _compare_with_reference(
    features: CaseFeatures,
    column: int,
    predictions: Mapping[int, Prediction],
    reference: Mask,
    task: _Task,
) -> None:
    """Fill the fields of `features` that compare structure `column` with its `predictions`."""
    agreements = compute_pairwise_dice([prediction.mask for prediction in predictions.values()])
    features.pairwise_dice[column] = pairwise_dice = fmean(agreements)
    if isnan(mean_dice := task.mean_dice.item(column)):  # the reference does not annotate it
        return
    if pairwise_dice - mean_dice >= MIN_AGREEMENT_GAP or mean_dice <= task.dice_limits[column]:
        # Describe the most typical model that has errors; among equals, that of the lowest Dice.
        indices = list(predictions)
        for position in np.lexsort([task.dice[indices, column], np.negative(agreements)]):
            prediction = predictions[indices[position]]
            if parts := prediction.list_errors():
                features.differences[column] = prediction.describe_largest_part(parts)
                break
    if truncation := find_truncation(list(predictions.values()), reference):
        features.truncations[column] = truncation
    soft = [prediction for prediction in predictions.values() if prediction.has_probabilities]
    if soft and (reference or any(prediction.pair.prediction for prediction in soft)):
        errors, prediction = min(
            ((prediction.find_confident_errors(), prediction) for prediction in soft),
            key=lambda item: item[0].fraction,
        )
        features.confident_fraction[column] = errors.fraction
        if errors.fraction >= MIN_CONFIDENT_FRACTION:
            features.confident_differences[column] = prediction.describe_largest_part(errors.parts)


def _find_copies(case: AlignedCase, keys: Sequence[str], shapes: Shapes) -> dict[int, int]:
    """Map each structure whose mask equals that of one with other labels to that structure."""
    copies, first_by_hash = {}, dict[int, int]()
    for index in np.flatnonzero(shapes["count"]).tolist():
        first = first_by_hash.setdefault(shapes["hash"].item(index), index)
        if first != index and set(
            case.get_structure_labels(Side.REFERENCE, keys[first])
        ).isdisjoint(case.get_structure_labels(Side.REFERENCE, keys[index])):
            copies[index], copies[first] = first, index
    return copies
