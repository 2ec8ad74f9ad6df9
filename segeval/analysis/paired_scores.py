"""One metric of a result beside that of its comparator: a baseline, or the raters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from segeval.aggregation.cohort_metrics import count_informative_patients, get_samples
from segeval.aggregation.summary import MAX_LISTED_CASES, CaseChange
from segeval.aggregation.table import ScoreTable
from segeval.analysis.comparison_statistics import CohortMetricComparison, ComparedModels
from segeval.analysis.paired import MetricMatrix, stack_paired
from segeval.analysis.paired_means import PairedMeans
from segeval.kernels import Floats
from segeval.metrics.metric import CohortMetric, Metric
from segeval.results.results import Results
from segeval.stats.descriptive import compute_nan_mean


@dataclass(frozen=True)
class PairedScores:
    """The values of `metric` on the same cases. A column is an index into `structures`."""

    metric: Metric
    structures: Sequence[str]
    table: ScoreTable  # of the result
    # [result, comparator] × case × structure. A cohort metric has 1 + draws rows instead of cases.
    values: Floats

    @classmethod
    def from_results(
        cls, results: Results, baseline: Results, metric: Metric, structures: Sequence[str]
    ) -> PairedScores:
        """Pair `metric` of `results` with that of `baseline`, both from `make_comparable`."""
        sides, table = (results, baseline), results.table
        if table.patients is None and (patients := baseline.table.case_columns.get("patient")):
            table = replace(table, case_columns=table.case_columns | {"patient": patients})
        if metric.is_cohort:
            models = {"result": [results], "baseline": [baseline]}
            compared = ComparedModels(models, [*structures], [], table, results.protocol.aggregate)
            values = CohortMetricComparison(metric, compared).filled_draws
        else:
            values = stack_paired(
                [MetricMatrix.from_results(side, metric.name, structures) for side in sides]
            )
        return cls(metric, structures, table, values)

    def compare_means(self, columns: list[int]) -> PairedMeans:
        """Compare the result's mean over `columns` with the comparator's."""
        values = self.values[..., columns]
        if not self.metric.is_cohort:
            return PairedMeans.from_cases(self.metric, self.table, values)
        names = [self.structures[column] for column in columns]
        return PairedMeans.from_draws(
            self.metric,
            self.table,
            values[..., ~np.isnan(values[:, 0]).all(axis=0)],
            self._count_sampled_cases(names),
            count_informative_patients(self.metric, self.table, names, self.table.patient_indices),
        )

    def _count_sampled_cases(self, structures: Sequence[str]) -> int:
        """Return the number of cases that contribute to a cohort metric in any of `structures`."""
        is_included = np.zeros(len(self.table.cases), bool)
        for name in {*structures} & {*self.table.structures}:
            index = self.table.structures.index(name)
            if isinstance(self.metric, CohortMetric):
                is_included[get_samples(self.table, self.metric.collect.name, index).cases] = True
            else:  # the plug-in is not loaded, so its samples are unknown
                is_included |= ~np.isnan(self.table.column("ref_volume_ml")[:, index])
        return int(is_included.sum())

    def get_case_changes(self, columns: list[int], cases: Sequence[str]) -> list[CaseChange]:
        """Return both values of each of `cases`, averaged over `columns`."""
        means = compute_nan_mean(self.values[..., columns], 2)
        return [
            CaseChange(case, *means[::-1, self.table.cases.index(case)].tolist()) for case in cases
        ]

    def list_worsened_cases(self, columns: list[int]) -> list[tuple[str, float | None]]:
        """Return `(case, worsening)` of the cases that worsened most, averaged over `columns`."""
        if self.metric.is_cohort:
            return []
        losses = self.metric.to_loss(self.values[..., columns])
        worsening = compute_nan_mean(losses[0] - losses[1], 1)
        order = np.argsort(-worsening, kind="stable")[:MAX_LISTED_CASES]
        return [(self.table.cases[i], float(worsening[i])) for i in order if worsening[i] > 0]
