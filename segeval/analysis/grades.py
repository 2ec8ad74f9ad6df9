"""Row grades and severities, relative to the limits of each structure's size class.

Severity is the only ordering used to select the worst rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.errors import ProtocolError, format_suggestion
from segeval.kernels import Bools, Floats, Ints
from segeval.metrics.methods_text import PERCENTILE_RULES
from segeval.protocol.analysis_sections import ReportRules
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES
from segeval.stats.descriptive import compute_nan_mean, describe_columns
from segeval.storage import output_files

_MIN_LARGE_ML, _MIN_MEDIUM_ML = 100, 5
UNGRADED = -1
# `min_dice` applies to every overlap metric, and `max_hd95_mm` to the first distance metric present.
_OVERLAP_METRICS = ("dice", "lesion_dice", "cldice")
_NAMED_RULES = {f"hd95_{rule}": rule for rule in PERCENTILE_RULES}
_DISTANCE_METRICS = ("hd95", *_NAMED_RULES, "hd", "lesion_hd95")


class Grade(NamedTuple):
    """A class of rows by Dice and HD95, with its description in the report."""

    name: str
    meaning: str


# The first four are the quadrants of the Dice-HD95 plane.
GRADES = (
    Grade("Good", "Dice and HD95 are both within the limits."),
    Grade("Islands or poor boundary", "The bulk is right, but part of the surface is far off."),
    Grade("Low overlap", "Nothing is far off, yet Dice is low, as is common in small structures."),
    Grade("Beyond both limits", "The masks overlap, but Dice and HD95 both miss the limits."),
    Grade("Failed", "Dice is 0: missed, invented, in the wrong place, or not scored."),
)
_FAILED = len(GRADES) - 1


class Criterion(Enum):
    """The property of a row that a limit applies to."""

    OVERLAP = "the overlap"
    DISTANCE = "the surface distance"
    LESIONS = "the missed or false lesions"


class WorstScore(NamedTuple):
    """The criterion that determines a row's severity."""

    criterion: Criterion
    distance: float  # the row's distance score, in the length unit
    percentile_rule: str  # how that score combines the two directions


@dataclass(frozen=True)
class Grades:
    """The grade and severity of every row of one run."""

    kinds: list[str]  # by structure: large, medium, small or thin
    cells: Ints  # case × structure, an index into GRADES, or UNGRADED
    # Severities are case × structure, in multiples of the limit, so that over 1 exceeds it.
    overlap_severity: Floats
    distance_severity: Floats
    lesion_severity: Floats
    dice_scores: Floats  # case × structure
    distance_limits: Floats  # by structure
    percentile_rule: str  # of the distance metric
    is_unscored: Bools  # case × structure
    # Those measured by a mean over lesions, in which an unmatched lesion has the worst value.
    lesion_wise_criteria: list[Criterion]

    @cached_property
    def severity(self) -> Floats:
        """The severity of each row, as case × structure; infinite for unscored rows."""
        worst = np.maximum.reduce(
            [self.overlap_severity, self.distance_severity, self.lesion_severity]
        )
        return np.where(self.is_unscored, np.inf, worst)

    @cached_property
    def exceeds_limit(self) -> Bools:
        """Whether each row is scored and has a severity over 1, as case × structure."""
        return (self.severity > 1) & ~self.is_unscored

    @cached_property
    def structure_severity(self) -> Floats:
        """The mean severity of each structure's scored rows."""
        has_voxels = ~np.isnan(self.dice_scores) & ~self.is_unscored
        return np.nan_to_num(compute_nan_mean(np.where(has_voxels, self.severity, np.nan), 0))

    @property
    def worst_structures(self) -> list[int]:
        """Structure indices by descending mean severity."""
        return np.argsort(-self.structure_severity, kind="stable").tolist()

    def find_worst_score(self, case: int, structure: int) -> WorstScore:
        """Return the criterion with the highest severity in the row at these indices."""
        cell = case, structure
        severities = {
            Criterion.OVERLAP: self.overlap_severity[cell],
            Criterion.DISTANCE: self.distance_severity[cell],
            Criterion.LESIONS: self.lesion_severity[cell],
        }
        criterion = max(severities, key=severities.__getitem__)
        if self.lesion_severity[cell] and criterion in self.lesion_wise_criteria:
            criterion = Criterion.LESIONS
        distance = self.distance_severity[cell] * self.distance_limits[structure]
        return WorstScore(criterion, distance, self.percentile_rule)

    @classmethod
    def from_results(cls, results: Results, rules: ReportRules) -> Grades:
        """Grade `results` by the limits in `rules`.

        Raises ProtocolError if `rules.kinds` names an unknown structure.
        """
        table, kinds = results.table, _assign_kinds(results, rules)
        min_dice = np.array([getattr(rules.min_dice, kind) for kind in kinds])
        max_distances = np.array([getattr(rules.max_hd95_mm, kind) for kind in kinds])
        cells = np.full(table.statuses.shape, UNGRADED)
        dice_scores = _compute_dice_from_counts(table)
        if {"dice", "hd95"} <= set(table.columns):
            dice = table.column("dice")
            quadrants = 2 * (dice < min_dice) + (table.column("hd95") > max_distances)
            cells = np.select([np.isnan(dice), dice == 0], [UNGRADED, _FAILED], quadrants)
        overlap_columns = [table.column(name) for name in _OVERLAP_METRICS if name in table.columns]
        if not (overlap_columns or results.statistics.lesions):
            overlap_columns = [dice_scores]
        distance_metric = next((name for name in _DISTANCE_METRICS if name in table.columns), "")
        rule_by_metric = {"hd": "max", **_NAMED_RULES}
        is_lesion_wise = {
            Criterion.OVERLAP: "lesion_dice" in table.columns,
            Criterion.DISTANCE: distance_metric == "lesion_hd95",
        }
        zeros = np.zeros(cells.shape)
        distances = table.column(distance_metric) if distance_metric else zeros
        return cls(
            kinds,
            cells,
            overlap_severity=np.fmax.reduce(
                [
                    zeros,
                    *((1 - values) / (1 - min_dice).clip(min=1e-3) for values in overlap_columns),
                ]
            ),
            distance_severity=np.fmax(zeros, distances / max_distances),
            lesion_severity=_compute_lesion_severity(results),
            dice_scores=dice_scores,
            distance_limits=max_distances,
            percentile_rule=rule_by_metric.get(
                distance_metric, results.protocol.surface.percentile_rule
            ),
            is_unscored=np.isin(table.statuses, FAILURE_STATUSES),
            lesion_wise_criteria=[criterion for criterion, flag in is_lesion_wise.items() if flag],
        )

    def count_grades(self, structure: int | slice = slice(None)) -> list[int]:
        """Return the row count of each of `GRADES`, for one `structure` index or for all."""
        cells = self.cells[:, structure]
        return np.bincount(cells[cells != UNGRADED], minlength=len(GRADES)).tolist()


def _assign_kinds(results: Results, rules: ReportRules) -> list[str]:
    """Return each structure's size class, from `rules.kinds` or its median reference volume."""
    table, has_millimetres = results.table, results.statistics.length_unit == "mm"
    for name in rules.kinds:
        if name not in table.structures:
            raise ProtocolError(
                f"report.kinds: there is no structure '{name}'. "
                f"{format_suggestion(name, table.structures)}"
            )
    volumes = table.column("ref_volume_ml")
    medians = describe_columns(np.where(volumes > 0, volumes, np.nan), 100)["median"]
    size_classes = np.select(
        [medians >= _MIN_LARGE_ML, medians >= _MIN_MEDIUM_ML], ["large", "medium"], "small"
    )
    return [
        rules.kinds.get(name, str(size) if has_millimetres else "medium")
        for name, size in zip(table.structures, size_classes, strict=True)
    ]


def _compute_lesion_severity(results: Results) -> Floats:
    """Return case × structure: 0 without missed or false lesions, and otherwise a value in (1, 3].

    The value grows with the ratio of those errors to matched reference lesions.
    """
    table, sheet = results.table, results.sheets.get(output_files.LESIONS)
    error_counts, match_counts = np.zeros((2, *table.statuses.shape))
    case_indices, structure_indices = (
        {n: i for i, n in enumerate(names)} for names in (table.cases, table.structures)
    )
    for case, structure, side, _, status, *_ in sheet.records() if sheet else ():
        cell = case_indices[case], structure_indices[structure]
        error_counts[cell] += status in ("missed", "false_positive")
        match_counts[cell] += (side, status) == ("reference", "matched")
    return np.where(
        error_counts > 0, 1 + 2 * error_counts / (error_counts + match_counts).clip(min=1), 0
    )


def _compute_dice_from_counts(table: ScoreTable) -> Floats:
    """Compute Dice from the tp, fp and fn columns, which every run stores regardless of its metrics."""
    tp, fp, fn = (table.column(name) for name in ("tp", "fp", "fn"))
    with np.errstate(invalid="ignore"):
        return 2 * tp / (2 * tp + fp + fn)
