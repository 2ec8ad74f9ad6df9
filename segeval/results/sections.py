"""The optional sections of a summary, with their CSV sheets and findings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from segeval.aggregation.cohort_metrics import build_samples_sheet, find_cohort_failures
from segeval.aggregation.confusion import ACCURACIES, ClassMapping
from segeval.aggregation.labels import CohortLabels
from segeval.aggregation.lesions import (
    LESION_HEADER,
    compute_false_lesion_rates,
    iter_lesion_records,
    summarise_lesions,
)
from segeval.aggregation.means import (
    compute_macro_intervals,
    compute_variant_means,
    summarise_table,
)
from segeval.aggregation.subgroups import (
    RESERVED_COLUMNS,
    group_case_indices,
    list_subgroup_columns,
)
from segeval.aggregation.summary import (
    ClassSummary,
    Group,
    LesionSummary,
    SweepStep,
    VariantMeans,
)
from segeval.aggregation.table import ScoreTable
from segeval.csv_files import Block, Sheet
from segeval.errors import format_list
from segeval.findings import Code, Finding
from segeval.io.image import FRAME
from segeval.metrics.intermediates import LESIONS
from segeval.results.curves import build_curve_sheets
from segeval.scoring.rows import build_row_columns
from segeval.scoring.scores import CaseScores, Rows
from segeval.storage import output_files

Key = TypeVar("Key")


class SectionBuilder:
    """Builder of summary sections from a finished table.

    Each `add_*` method returns its section, and adds to `sheets` and `findings`.
    """

    def __init__(
        self,
        scores: Mapping[str, CaseScores],
        table: ScoreTable,
        labels: CohortLabels,
        excluded_from_macro: Sequence[str],
    ) -> None:
        """Store the inputs, and start with empty `sheets` and `findings`."""
        self.scores = scores
        self.table = table
        self.protocol = labels.protocol
        self.structures = labels.structures
        self.row_names = labels.row_names
        self.excluded_from_macro = excluded_from_macro  # structures that the macro average excludes
        self.sheets: dict[str, Sheet] = {}  # by file name
        self.findings: list[Finding] = []

    def add_cohort_metrics(self) -> dict[str, list[str]]:
        """Add samples.csv and the curves. Return the structures on which each metric raised."""
        failed_metrics, findings = find_cohort_failures(self.table, self.protocol)
        if self.protocol.has_samples:
            self.sheets[output_files.SAMPLES] = build_samples_sheet(self.table)
            self.sheets |= build_curve_sheets(self.table, self.protocol)
            self.findings += findings
        return failed_metrics

    def add_subgroups(self) -> dict[str, dict[str, Group]] | None:
        """Return the statistics by subgroup column and value, or None if there are no subgroups."""
        columns = list_subgroup_columns(self.table, self.protocol)
        excluded_columns = [
            c for c in self.table.case_columns if c not in (*columns, *RESERVED_COLUMNS, FRAME)
        ]
        if excluded_columns and not self.protocol.aggregate.subgroups:
            message = (
                f"These columns could identify a patient, so they are only in cases.csv: "
                f"{format_list(excluded_columns)}. To make one a subgroup, name it under aggregate.subgroups."
            )
            self.findings.append(Finding("info", Code.TOO_MANY_SUBGROUPS, message))
        return {
            column: {
                value: self._summarise_subgroup(cases)
                for value, cases in group_case_indices(self.table, column, self.protocol).items()
            }
            for column in columns
        } or None

    def _summarise_subgroup(self, cases: list[int]) -> Group:
        """Return the statistics of the cases at the sorted indices `cases`."""
        table, lesions = self.table.select_cases(cases), None
        if LESIONS in self.protocol.needs:
            scores = {name: self.scores[name] for name in table.cases}
            size_limits_ml = self.protocol.aggregate.lesion_sizes_ml
            lesions = summarise_lesions(scores, table, self.row_names, size_limits_ml)
        # Only a warning: like a bootstrap draw, a small subgroup may lack a class that a plug-in needs.
        for finding in find_cohort_failures(table, self.protocol)[1]:
            message = f"In the subgroup of {format_list(table.cases, 3)}: {finding.message}"
            self.findings.append(Finding("warning", Code.METRIC_FAILED, message))
        means = summarise_table(table, self.protocol, self.excluded_from_macro)
        intervals = compute_macro_intervals(table, self.protocol, means)
        return Group(cases=len(cases), macro_ci95=intervals, lesions=lesions, **vars(means))

    def add_classes(self) -> ClassSummary | None:
        """Add accuracy.csv and confusion.csv, and return their summary.

        Returns None unless every case with a readable reference has a confusion matrix.
        """
        cases_without_confusion = [
            name for name, case in self.scores.items() if case.grid and not case.confusion
        ]
        if len(cases_without_confusion) == sum(bool(case.grid) for case in self.scores.values()):
            return None
        if cases_without_confusion:
            # A mean over only the other cases would depend on the file format of these.
            message = (
                f"The masks of {format_list(cases_without_confusion)} overlap or do not form a "
                "label map, so there is no confusion matrix and no accuracy over all classes."
            )
            self.findings.append(Finding("info", Code.NO_CLASSES, message))
            return None
        classes = ClassMapping.from_structures(
            self.structures, self.row_names, self.protocol.include_background
        )
        statistics, accuracy_records, swap_findings = classes.summarise_cases(self.scores)
        self.findings += swap_findings
        self.sheets[output_files.ACCURACY] = Sheet(("case", *ACCURACIES), accuracy_records.__iter__)
        header = ("case", "reference", "prediction", "voxels")
        self.sheets[output_files.CONFUSION] = Sheet.from_blocks(
            header, partial(classes.iter_confusion_blocks, self.scores)
        )
        return statistics

    def add_lesions(self) -> dict[str, LesionSummary]:
        """Add lesions.csv, and return the detection statistics by structure."""
        self.sheets[output_files.LESIONS] = Sheet(
            LESION_HEADER, partial(iter_lesion_records, self.scores, self.row_names)
        )
        return summarise_lesions(
            self.scores, self.table, self.row_names, self.protocol.aggregate.lesion_sizes_ml
        )

    def add_sweep(self, rows: Mapping[float, Mapping[str, Sequence[Rows]]]) -> list[SweepStep]:
        """Add sweep.csv from `CohortRows.sweep`, and return the means at each threshold."""
        tables = self._add_variant_sheet(output_files.SWEEP, "threshold", rows)
        return [
            SweepStep(
                **vars(compute_variant_means(table, self.protocol, self.excluded_from_macro)),
                threshold=threshold,
                false_lesions=compute_false_lesion_rates(table)
                if LESIONS in self.protocol.needs
                else None,
            )
            for threshold, table in tables.items()
        ]

    def add_raters(
        self, rows: Mapping[str, Mapping[str, Sequence[Rows]]]
    ) -> dict[str, VariantMeans]:
        """Add raters.csv from `CohortRows.raters`, and return the means by rater."""
        tables = self._add_variant_sheet(output_files.RATERS, "rater", rows)
        return {
            n: compute_variant_means(table, self.protocol, self.excluded_from_macro)
            for n, table in tables.items()
        }

    def _add_variant_sheet(
        self, file_name: str, column: str, rows: Mapping[Key, Mapping[str, Sequence[Rows]]]
    ) -> dict[Key, ScoreTable]:
        """Build and return a table for each key of `rows`, a threshold or a rater.

        The sheet `file_name` gets all their records, with the key in a first column named `column`.
        """
        columns = build_row_columns(self.protocol)
        tables = {key: ScoreTable.from_rows(rows[key], self.row_names, columns) for key in rows}
        header = (column, *replace(self.table, case_columns={}).header)
        self.sheets[file_name] = Sheet.from_blocks(header, partial(_iter_variant_blocks, tables))
        return tables


def _iter_variant_blocks(tables: Mapping[Any, ScoreTable]) -> Iterator[Block]:
    """Yield the blocks of each of `tables`, with its key as an additional first column."""
    for key, table in tables.items():
        for block in table.iter_blocks():
            yield [[key] * len(block[0]), *block]
