"""The difference of two means, as comparisons, gates and agreement studies estimate it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from segeval.aggregation.summary import Interval, OptionalFloat
from segeval.aggregation.table import ScoreTable
from segeval.kernels import Floats
from segeval.metrics.metric import Metric
from segeval.stats.claims import (
    DEFAULT_ALPHA,
    DifferenceEstimate,
    estimate_from_draws,
    estimate_mean_difference,
)
from segeval.stats.descriptive import compute_nan_mean, to_json_number


@dataclass(frozen=True)
class PairedMeans:
    """The means of `metric` over the same cells, for a result and for its comparator."""

    metric: Metric
    table: ScoreTable  # gives the range of `metric`
    case_count: int
    result: OptionalFloat
    comparator: OptionalFloat
    estimate: DifferenceEstimate  # of `result` − `comparator`

    @classmethod
    def from_cases(
        cls, metric: Metric, table: ScoreTable, values: Floats, min_standard_error: float = 0.0
    ) -> PairedMeans:
        """Average [result, comparator] × case × structure `values`, in which NaN excludes a cell."""
        case_count = int((~np.isnan(values[0])).any(axis=1).sum())
        result, comparator = map(to_json_number, compute_nan_mean(compute_nan_mean(values, 1), 1))
        estimate = estimate_mean_difference(
            values[0] - values[1], table.patients, min_standard_error
        )
        return cls(metric, table, case_count, result, comparator, estimate)

    @classmethod
    def from_draws(
        cls, metric: Metric, table: ScoreTable, values: Floats, case_count: int, patient_count: int
    ) -> PairedMeans:
        """Average the [result, comparator] × (1 + draws) × structure `values` of a cohort metric.

        A side that has no value in one of the structures has no mean.
        """
        means = values[:, 0].mean(axis=1) if values.size else np.full(2, np.nan)
        draws = compute_nan_mean(values[0, 1:] - values[1, 1:], 1)
        estimate = estimate_from_draws(np.append(means[0] - means[1], draws), patient_count)
        result, comparator = map(to_json_number, means)
        return cls(metric, table, case_count, result, comparator, estimate)

    @property
    def sign(self) -> int:
        """1 if a positive difference is an improvement, and otherwise -1."""
        return 1 if self.metric.better == "higher" else -1

    def compute_interval(self, alpha: float = DEFAULT_ALPHA) -> Interval:
        """Return the 1 − `alpha` interval of the difference, clipped to the possible differences."""
        limit = self.table.get_max_difference(self.metric)
        low, high = np.clip(self.estimate.compute_interval(alpha), -limit, limit)
        return to_json_number(low), to_json_number(high)
