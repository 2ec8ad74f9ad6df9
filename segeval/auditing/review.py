"""The rows of review.csv, and the user's file of those that have been reviewed."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segeval.auditing.features import CaseFeatures, CohortFeatures
from segeval.auditing.flags import MAX_STRENGTH, Flag, Signal
from segeval.auditing.outliers import compute_median
from segeval.dataset.manifest import normalize_heading, read_table_rows
from segeval.errors import UsageError

_FINGERPRINT_HEADING = "fingerprint"
# The letter keeps a spreadsheet from taking it for a number.
_FINGERPRINT = re.compile(r"m[0-9a-f]{16}")


class ReviewRow(NamedTuple):
    """One row of review.csv, without its rank."""

    case: str
    structure: str  # empty if the row concerns the whole case
    reason: str
    score: float
    signals: str  # separated by spaces, the strongest first
    x_mm: float | None  # the world position to look at, if there is one
    y_mm: float | None
    z_mm: float | None
    fingerprint: str  # of the names and masks


def _compute_fingerprint(
    features: CohortFeatures, row: int, column: int | None, keys: list[str], has_references: bool
) -> str:
    """Hash the row's names, spacing and reference mask or, without references, all predictions."""
    case = features.cases[row]
    if column is None:
        masks: object = sorted(case.shapes["hash"][case.shapes["count"] > 0].tolist()), case.error
    else:
        mask_hash = case.shapes["hash"].item(column)
        masks = keys[column], mask_hash, has_references or case.prediction_hashes.item(column)
    parts = features.case_names[row], masks, [f"{size:.5g}" for size in case.spacing.tolist()]
    return "m" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _locate_flags(flags: list[Flag], case: CaseFeatures) -> list[float | None]:
    """Return the world position of the first of `flags` that has a voxel."""
    voxel = next((flag.voxel for flag in flags if flag.voxel is not None), None)
    return [None] * 3 if voxel is None else (case.affine @ [*voxel, 1])[:3].round(4).tolist()


def merge_flags(flags: Iterable[Flag], features: CohortFeatures) -> list[ReviewRow]:
    """Return one row per flagged case and structure. Its score sums the strengths, each from 1 to 5."""
    flags_by_row = defaultdict[tuple[int, int | None], list[Flag]](list)
    for flag in sorted(flags, key=lambda flag: -flag.strength):
        flags_by_row[flag.case_index, flag.structure_index].append(flag)
    keys, names = list(features.structures), features.structure_names
    rows = []
    for (row, column), row_flags in flags_by_row.items():
        x, y, z = _locate_flags(row_flags, features.cases[row])
        rows.append(
            ReviewRow(
                features.case_names[row],
                "" if column is None else names[column],
                " ".join(flag.reason for flag in row_flags),
                round(sum(min(max(float(f.strength), 1), MAX_STRENGTH) for f in row_flags), 4),
                " ".join(dict.fromkeys(flag.signal for flag in row_flags)),
                x,
                y,
                z,
                _compute_fingerprint(features, row, column, keys, True),
            )
        )
    return rows


def list_disagreements(features: CohortFeatures) -> list[ReviewRow]:
    """Return a row for every case and structure. One that fewer than two models have scores 1."""
    agreement = features.stack("pairwise_dice")
    usual = compute_median(agreement)
    keys, names, rows = list(features.structures), features.structure_names, []
    for (row, column), dice in np.ndenumerate(agreement):
        reason, score = features.cases[row].error or "Only one model has a usable prediction.", 1.0
        if not np.isnan(dice):
            reason = f"The models' mean Dice is {dice:.2f}, and the median is {usual[column]:.2f}."
            score = 1 - float(dice)
        fingerprint = _compute_fingerprint(features, row, column, keys, False)
        case = features.case_names[row]
        rows.append(
            ReviewRow(
                case,
                names[column],
                reason,
                score,
                Signal.DISAGREEMENT,
                None,
                None,
                None,
                fingerprint,
            )
        )
    return rows


def read_reviewed(path: Path) -> set[str]:
    """Return the fingerprints in the CSV file or workbook at `path`, which holds rows of review.csv.

    A row may come from any audit, and need no header. Raises `UsageError` if one below the header,
    or every one, has no fingerprint.
    """
    fingerprints, has_header = set(), False
    lines_without: list[int] = []
    for line, cells in read_table_rows(path):
        if found := {cell for cell in map(str.lower, cells) if _FINGERPRINT.fullmatch(cell)}:
            fingerprints |= found
        elif _FINGERPRINT_HEADING in map(normalize_heading, cells):
            lines_without, has_header = lines_without if has_header else [], True
        else:
            lines_without.append(line)
    if lines_without:
        raise UsageError(
            f"{path}, line {lines_without[0]}: has no fingerprint. Copy whole rows from review.csv."
        )
    return fingerprints
