"""The Dice scores of several models, joined on their cases and structures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segeval.kernels import Bools, Floats
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES, Status


class DiceTable(NamedTuple):
    """The cases and structures that any model has."""

    structures: dict[str, str]  # the name in an `AlignedCase` → the name in the results
    case_names: list[str]
    # Case × model × structure. Two empty masks give 1; NaN without a prediction or an annotation.
    dice: Floats
    is_predicted: Bools  # as `dice`; the prediction is usable, with or without an annotation
    has_voxels: Bools  # case × structure; in the reference or a prediction


def _map_structure_names(results: Results) -> dict[str, str]:
    """Map each structure's name in an `AlignedCase` to its name in `results`, in column order."""
    row_names = results.statistics.provenance.structure_rows
    return {row_names.get(name, name): name for name in results.table.structures}


def collect_dice(models: Sequence[Results]) -> DiceTable:
    """Join the tables of `models`. A structure that a table lacks is empty on both of its sides."""
    names_by_model = list(map(_map_structure_names, models))
    structures: dict[str, str] = {}
    for names in names_by_model:
        structures |= {key: name for key, name in names.items() if key not in structures}
    case_names = sorted({name for results in models for name in results.table.cases})
    case_indices = {name: index for index, name in enumerate(case_names)}
    key_indices = {key: index for index, key in enumerate(structures)}
    shape = len(case_names), len(models), len(structures)
    dice, is_predicted = np.ones(shape), np.zeros(shape, bool)
    has_voxels, is_unannotated = np.zeros((2, len(case_names), len(structures)), bool)
    for index, (results, names) in enumerate(zip(models, names_by_model, strict=True)):
        table = results.table
        rows = np.array([case_indices[name] for name in table.cases], int)[:, None]
        columns = np.array([key_indices[key] for key in names], int)
        is_failed = np.isin(table.statuses, FAILURE_STATUSES)
        is_scored = ~is_failed & (table.statuses != Status.NOT_ANNOTATED)
        # A row that is not annotated has that status whether or not the prediction could be read.
        is_predicted[rows[is_scored.any(axis=1), 0], index] = True
        is_predicted[rows, index, columns] &= ~is_failed
        is_unannotated[rows, columns] |= table.statuses == Status.NOT_ANNOTATED
        tp, fp, fn = map(table.column, ("tp", "fp", "fn"))
        total = np.where(is_scored, 2 * tp + fp + fn, 0)
        dice[rows, index, columns] = np.divide(2 * tp, total, out=np.ones_like(tp), where=total > 0)
        has_voxels[rows, columns] |= total > 0
    dice[~is_predicted | is_unannotated[:, None]] = np.nan
    return DiceTable(structures, case_names, dice, is_predicted, has_voxels)
