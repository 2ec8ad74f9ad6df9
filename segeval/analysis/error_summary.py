"""The result of `diagnose`: what each error type costs each structure, and its files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from pydantic import TypeAdapter

from segeval.analysis.error_costs import ErrorCosts
from segeval.analysis.error_types import ErrorType
from segeval.csv_files import Sheet, write_csv
from segeval.kernels import Floats, Ints
from segeval.results.results import Results
from segeval.stats.descriptive import compute_nan_mean, to_json_number
from segeval.stats.significance import compute_wilcoxon_p
from segeval.storage import output_files
from segeval.storage.json_text import format_json
from segeval.storage.output_directory import open_output_directory

_LISTED_CASE_COUNT = 3
_BIAS_LEVEL = 0.05
_MIN_TESTED_PATIENTS = 6  # with fewer, a signed-rank test cannot reach `_BIAS_LEVEL`
_MIN_UNTESTED_BIAS = 2 / 3  # the fraction in one direction that counts as a bias without a test
_GAIN_SIGNS = np.array([1, -1])  # of an improvement in each of `GAIN_METRICS`
_BOUNDARY_INDEX = list(ErrorType).index(ErrorType.BOUNDARY)

Bias: TypeAlias = Literal["outward", "inward"]


@dataclass(frozen=True)
class TypeCost:
    """One error type of one structure. A gain is None if the mean is undefined before or after."""

    volume_ml: float  # summed over the cases
    dice_gain: float | None  # the improvement of the mean if only this type were corrected
    hd95_gain: float | None


@dataclass(frozen=True)
class StructureDetails:
    """The means of one structure, and where its errors lie."""

    dice: float | None
    hd95: float | None
    worst_cases: dict[str, list[str]]  # by error type, those that contribute most
    confused_with: dict[str, float]  # ml by structure, largest first
    boundary_bias: Bias | None
    outward_fraction: float | None  # the false positives' fraction of the boundary errors


@dataclass(frozen=True)
class StructureChange:
    """The result minus the baseline, for one structure."""

    dice: float | None
    hd95: float | None
    error_types: dict[str, TypeCost]  # a positive change of a gain is a cost that has grown


@dataclass(frozen=True)
class ErrorSummary:
    """The content of errors.json."""

    written_by: str
    scores_digest: str  # of the results that were diagnosed
    length_unit: str
    structures: dict[str, dict[str, TypeCost]]  # by structure, then by error type
    details: dict[str, StructureDetails]
    changes: dict[str, StructureChange] | None = None  # against a baseline

    def to_dict(self) -> dict[str, Any]:
        return TypeAdapter(ErrorSummary).dump_python(self, exclude_defaults=True)


def _compute_digest(results: Results) -> str:
    return results.table.compute_digest(results.protocol.case_metrics)


def summarise_errors(results: Results, costs: ErrorCosts) -> ErrorSummary:
    """Aggregate the `costs` of all cases of `results`."""
    table, patients = results.table, results.table.patient_indices
    means = compute_nan_mean(costs.scores, axis=0)
    corrected_means = compute_nan_mean(costs.corrected_scores, axis=0)
    gains = _GAIN_SIGNS * (corrected_means - means[:, None]) + 0.0  # + 0.0 normalises -0.0
    volumes_ml = costs.volumes_ml.sum(axis=(0, 3))
    confused_ml: list[dict[str, float]] = [{} for _ in table.structures]
    for (index, other_name), volume_ml in costs.confused_ml.most_common():
        confused_ml[index][other_name] = volume_ml
    structures, details = {}, {}
    for index, name in enumerate(table.structures):
        structures[name] = {
            str(error_type): TypeCost(float(volume_ml), *map(to_json_number, type_gains.tolist()))
            for error_type, volume_ml, type_gains in zip(
                ErrorType, volumes_ml[index], gains[index], strict=True
            )
        }
        dice, hd95 = map(to_json_number, means[index].tolist())
        bias, outward_fraction = _detect_bias(costs.volumes_ml[:, index, _BOUNDARY_INDEX], patients)
        worst_cases = _find_worst_cases(table.cases, costs, index, means[index])
        details[name] = StructureDetails(
            dice, hd95, worst_cases, confused_ml[index], bias, outward_fraction
        )
    unit = results.statistics.length_unit
    return ErrorSummary("segeval", _compute_digest(results), unit, structures, details)


def _find_worst_cases(
    case_names: Sequence[str], costs: ErrorCosts, structure_index: int, means: Floats
) -> dict[str, list[str]]:
    """Return by error type the cases in which correcting it gains most for one structure.

    A case's gain in each of `GAIN_METRICS` is divided by the distance of the structure's `means`
    from a perfect score. Ties go to the larger volume.
    """
    # An undefined score is replaced by the mean, which it then does not move.
    before, after = (
        np.where(np.isnan(scores[:, structure_index]), means, scores[:, structure_index])
        for scores in (costs.scores, costs.corrected_scores)
    )
    mean_dice, mean_hd95 = means
    deficits = np.maximum([1 - mean_dice, mean_hd95], np.finfo(float).eps)
    gains = np.nan_to_num(_GAIN_SIGNS * (after - before[:, None]) / deficits).sum(axis=-1)
    volumes_ml = costs.volumes_ml[:, structure_index].sum(axis=-1)
    worst_cases = {}
    for error_type, type_gains, type_ml in zip(ErrorType, gains.T, volumes_ml.T, strict=True):
        order = np.lexsort((-type_ml, -type_gains))
        case_indices = order[type_ml[order] > 0][:_LISTED_CASE_COUNT]
        if len(case_indices):
            worst_cases[str(error_type)] = [case_names[index] for index in case_indices]
    return worst_cases


def _detect_bias(boundary_ml: Floats, patients: Ints) -> tuple[Bias | None, float | None]:
    """Return the direction of a consistent bias, and the false positives' fraction of `boundary_ml`.

    `boundary_ml` is case × (fp, fn), and `patients` has each case's patient index.
    """
    has_errors = boundary_ml.any(axis=1)
    if not has_errors.any():
        return None, None
    (fp, fn), patients = boundary_ml[has_errors].T, patients[has_errors]
    outward_fraction = float(fp.sum() / boundary_ml.sum())
    if len(np.unique(patients)) < _MIN_TESTED_PATIENTS:
        is_biased = max(outward_fraction, 1 - outward_fraction) >= _MIN_UNTESTED_BIAS
    else:
        balances = (fp - fn) / (fp + fn)
        has_same_sign = np.median(balances) * (outward_fraction - 0.5) > 0
        is_biased = bool(has_same_sign and compute_wilcoxon_p(balances, patients) < _BIAS_LEVEL)
    direction: Bias = "outward" if outward_fraction > 0.5 else "inward"
    return direction if is_biased else None, outward_fraction


def add_changes(
    summary: ErrorSummary, baseline: ErrorSummary, baseline_names: dict[str, str]
) -> ErrorSummary:
    """Return `summary` with its changes from `baseline`.

    `baseline_names` maps each structure that both have to its name in `baseline`.
    """
    changes = {}
    for name, baseline_name in baseline_names.items():
        details, baseline_details = summary.details[name], baseline.details[baseline_name]
        changes[name] = StructureChange(
            dice=_subtract_defined(details.dice, baseline_details.dice),
            hd95=_subtract_defined(details.hd95, baseline_details.hd95),
            error_types={
                error_type: _subtract_costs(cost, baseline.structures[baseline_name][error_type])
                for error_type, cost in summary.structures[name].items()
            },
        )
    return replace(summary, changes=changes)


def _subtract_costs(cost: TypeCost, baseline: TypeCost) -> TypeCost:
    return TypeCost(
        cost.volume_ml - baseline.volume_ml,
        _subtract_defined(cost.dice_gain, baseline.dice_gain),
        _subtract_defined(cost.hd95_gain, baseline.hd95_gain),
    )


def _subtract_defined(value: float | None, baseline: float | None) -> float | None:
    return None if value is None or baseline is None else value - baseline


def save_errors(results: Results, costs: ErrorCosts, summary: ErrorSummary) -> None:
    """Write errors.csv and errors.json into the directory that `results` were loaded from."""
    assert results.directory
    table, error_types = results.table, list(map(str, ErrorType))
    cells = np.argwhere(costs.counts.any(axis=-1)).tolist()
    records = (
        [table.cases[i], table.structures[j], error_types[k], *costs.counts[i, j, k].tolist()]
        for i, j, k in cells
    )
    header = ["case", "structure", "error_type", "fp", "fn"]
    with open_output_directory(results.directory) as directory:
        directory.require_replaceable([output_files.ERRORS, output_files.ERROR_SUMMARY])
        directory.write(
            output_files.ERRORS, lambda path: write_csv(path, Sheet(header, lambda: records))
        )
        directory.write_text(output_files.ERROR_SUMMARY, format_json(summary.to_dict()))


def load_error_summary(results: Results) -> ErrorSummary | None:
    """Return the errors.json of `results`, or None if there is none that belongs to these scores."""
    if not results.directory:
        return None
    try:
        content = json.loads((results.directory / output_files.ERROR_SUMMARY).read_bytes())
        summary = TypeAdapter(ErrorSummary).validate_python(content)
    except (OSError, ValueError, RecursionError):
        return None
    has_same_structures = list(summary.details) == results.table.structures
    has_same_scores = summary.scores_digest == _compute_digest(results)
    return summary if has_same_structures and has_same_scores else None
