"""Lesion detection over a cohort: lesions.csv, pooled counts, and recall by size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from segeval.aggregation.cohort_metrics import get_samples
from segeval.aggregation.summary import FalseLesions, LesionSummary, SizeClass
from segeval.aggregation.table import ScoreTable, convert_to_cells
from segeval.kernels import Bools, Floats
from segeval.masks.segmentation import Side
from segeval.metrics.intermediates import FALSE_LESIONS, divide_or_nan
from segeval.scoring.lesions import LESION_COLUMNS, LesionStatus
from segeval.scoring.rows import FAILURE_STATUSES, Status
from segeval.scoring.scores import CaseScores
from segeval.stats.descriptive import to_json_number

LESION_HEADER = ("case", "structure", *LESION_COLUMNS)
_STATUS_COLUMN, _VOLUME_COLUMN = LESION_COLUMNS.index("status"), LESION_COLUMNS.index("volume_ml")
_IS_INTEGER_COLUMN = [
    name in ("side", "lesion", "status", "partner", "partners") for name in LESION_COLUMNS
]
_NO_LESIONS = np.empty((0, len(LESION_COLUMNS)))


def iter_lesion_records(
    scores: Mapping[str, CaseScores], row_names: Mapping[str, str]
) -> Iterator[list[Any]]:
    """Yield the records of lesions.csv. `row_names` is `CohortLabels.row_names`."""
    sides, status_names = list(map(str, Side)), [status.name.lower() for status in LesionStatus]
    for name, case in scores.items():
        for structure, row_name in sorted(row_names.items()):
            for side, lesion, status, *rest in convert_to_cells(
                case.lesions.get(row_name, _NO_LESIONS), _IS_INTEGER_COLUMN
            ):
                yield [name, structure, sides[side], lesion, status_names[status], *rest]


def summarise_lesions(
    scores: Mapping[str, CaseScores],
    table: ScoreTable,
    row_names: Mapping[str, str],
    size_limits_ml: tuple[float, ...],
) -> dict[str, LesionSummary]:
    """Return each structure's lesion detection statistics, pooled over the cases.

    `scores` has the cases of `table`, in the same order. `size_limits_ml` are the bin edges of
    `recall_by_size`.
    """
    has_no_failure = np.array([not case.failure for case in scores.values()])
    summary = {}
    for index, (structure, row_name) in enumerate(row_names.items()):
        was_scored = has_no_failure & (table.statuses[:, index] != Status.ERROR)
        per_case = [
            case.lesions.get(row_name, _NO_LESIONS)[:, [0, _STATUS_COLUMN, _VOLUME_COLUMN]]
            for case in scores.values()
        ]
        false_counts = np.array(
            [np.sum(rows[:, 1] == LesionStatus.FALSE_POSITIVE) for rows in per_case]
        )
        sides, statuses, volumes = np.concatenate(per_case).T
        is_reference = sides == list(Side).index(Side.REFERENCE)
        detected, missed = (
            volumes[is_reference & (statuses == s)]
            for s in (LesionStatus.MATCHED, LesionStatus.MISSED)
        )
        tp, fp, fn = len(detected), int(false_counts.sum()), len(missed)
        is_empty = table.column("ref_volume_ml")[:, index] == 0
        has_lesions = table.column("ref_volume_ml")[:, index] > 0
        # An unscored case could have any number of false lesions, so precision and F1 are unknown.
        are_all_scored = was_scored.all()
        summary[structure] = LesionSummary(
            tp,
            fp,
            fn,
            precision=to_json_number(divide_or_nan(tp, tp + fp)) if are_all_scored else None,
            recall=to_json_number(divide_or_nan(tp, tp + fn)),
            f1=to_json_number(divide_or_nan(2 * tp, 2 * tp + fp + fn)) if are_all_scored else None,
            recall_by_size=_compute_recall_by_size(detected, missed, size_limits_ml),
            false_positives={
                "with_reference": _summarise_false_lesions(
                    false_counts[has_lesions], was_scored[has_lesions]
                ),
                "empty_reference": _summarise_false_lesions(
                    false_counts[is_empty], was_scored[is_empty]
                ),
            },
        )
    return summary


def _compute_recall_by_size(
    detected: Floats, missed: Floats, limits: tuple[float, ...]
) -> list[SizeClass]:
    """Bin the `detected` and `missed` lesion volumes (ml) at `limits`, and return each recall."""
    limits = tuple(sorted(set(limits)))
    hits, misses = (
        np.bincount(np.digitize(volumes, limits), minlength=len(limits) + 1).tolist()
        for volumes in (detected, missed)
    )
    return [
        SizeClass(low, high, hit + miss, hit, to_json_number(divide_or_nan(hit, hit + miss)))
        for low, high, hit, miss in zip([0.0, *limits], [*limits, None], hits, misses, strict=True)
    ]


def _summarise_false_lesions(false_positives: Floats, was_scored: Bools) -> FalseLesions:
    """Summarise per-case false lesion counts. The mean is None unless every case `was_scored`."""
    mean = (
        divide_or_nan(false_positives.sum(), len(false_positives)) if was_scored.all() else np.nan
    )
    return FalseLesions(
        len(false_positives), int(np.count_nonzero(false_positives)), to_json_number(mean)
    )


def compute_false_lesion_rates(table: ScoreTable) -> dict[str, float | None]:
    """Return false lesions per case by structure, or None for a structure with an unscored case."""
    failures = np.isin(table.statuses, FAILURE_STATUSES).sum(axis=0)
    case_counts = (table.statuses != Status.NOT_ANNOTATED).sum(axis=0)
    return {
        name: to_json_number(
            divide_or_nan(get_samples(table, FALSE_LESIONS.name, i).values.sum(), case_counts[i])
        )
        if not failures[i]
        else None
        for i, name in enumerate(table.structures)
    }
