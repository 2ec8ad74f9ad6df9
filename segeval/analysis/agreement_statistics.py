"""Statistics of an agreement study, computed from the results of all rater pairs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from segeval.aggregation.cohort_metrics import compute_bootstrap_interval
from segeval.aggregation.means import compute_column_statistics
from segeval.aggregation.summary import Estimate, Statistics
from segeval.analysis.paired import (
    MetricMatrix,
    compute_metric_draws,
    list_all_structures,
    stack_paired,
)
from segeval.analysis.paired_scores import PairedScores
from segeval.analysis.subgroup_results import (
    index_subgroups,
    list_stored_subgroups,
    select_subgroup,
)
from segeval.kernels import Floats
from segeval.metrics.metric import Metric
from segeval.protocol.model import Protocol
from segeval.results.results import Results
from segeval.results.studies import Ceiling, ModelAmongRaters, RaterPair
from segeval.stats.descriptive import (
    compute_mean_intervals,
    compute_nan_mean,
    describe_columns,
    to_json_number,
)

_ROUNDING_TOLERANCE = 1e-12


class RaterPanel:
    """Builds the tables of an agreement study.

    `pairwise_results` are keyed by (scored rater, reference rater), and `model_results` by
    reference rater. Value arrays are case × structure or, for a cohort metric, (1 + draws) ×
    structure.
    """

    def __init__(
        self,
        raters: list[str],
        pairwise_results: Mapping[tuple[str, str], Results],
        model_results: Mapping[str, Results],
        protocol: Protocol,
    ) -> None:
        """Index the raters' and models' results. `pairwise_results` must not be empty."""
        self.raters = raters
        self.pairwise_results = pairwise_results
        self.model_results = model_results
        self.protocol = protocol
        self.structures = list_all_structures([*pairwise_results.values(), *model_results.values()])
        self.table = next(iter(pairwise_results.values())).table

    def split_by_subgroup(self) -> dict[tuple[str, str], RaterPanel]:
        """Return a panel of each subgroup's cases, by (column, value)."""
        results = next(iter(self.pairwise_results.values()))
        return {
            (column, value): RaterPanel(
                self.raters,
                {
                    k: select_subgroup(r, column, value, cases)
                    for k, r in self.pairwise_results.items()
                },
                {
                    k: select_subgroup(r, column, value, cases)
                    for k, r in self.model_results.items()
                },
                self.protocol,
            )
            for column in list_stored_subgroups(results)
            for value, cases in index_subgroups(results, column).items()
        }

    def pair_model_with_raters(self, metric: Metric) -> PairedScores:
        """Pair the model with each rater in turn against the other raters, and average the pairs.

        No rater is selected by their scores, which would bias a test in the model's favour.
        """
        pairs = np.array([self._pair_rater_with_model(rater, metric) for rater in self.raters])
        values = compute_nan_mean(pairs, 0)[::-1]
        # Where only the model's cohort metric is undefined, the structure must not drop out.
        for (_, reference), results in self.pairwise_results.items() if metric.is_cohort else ():
            rater_value, model_value = (
                self._get_metric_matrix(side, metric).values[0]
                for side in (results, self.model_results[reference])
            )
            is_undefined = np.isnan(model_value) & ~np.isnan(rater_value)
            values[0, 0, is_undefined] = np.nan
            values[1, 0] = np.where(
                is_undefined & np.isnan(values[1, 0]), rater_value, values[1, 0]
            )
        return PairedScores(metric, self.structures, self.table, values)

    def generate_pair_rows(self) -> Iterator[RaterPair]:
        """Yield statistics by structure and metric for each rater pair and rater-model pair."""
        pairs = [(a, b, self.pairwise_results[b, a]) for a, b in combinations(self.raters, 2)]
        for a, b, results in [
            *pairs,
            *((rater, "(model)", r) for rater, r in self.model_results.items()),
        ]:
            for structure, summary in results.statistics.structures.items():
                for name in self.protocol.metrics:
                    row_fields = _get_row_fields(
                        summary.metrics.get(name) or summary.get_estimate(name)
                    )
                    yield RaterPair(
                        reference=a, rater=b, structure=structure, metric=name, **row_fields
                    )

    def generate_ceiling_rows(self) -> Iterator[Ceiling]:
        """Yield, by metric and structure, statistics of the mean over all ordered rater pairs.

        Magnitudes are averaged for a signed metric.
        """
        for metric in self.protocol.definitions.values():
            values = np.array(
                [
                    self._get_metric_matrix(results, metric).values
                    for results in self.pairwise_results.values()
                ]
            )
            if metric.better == "nearer zero":  # the two directions would cancel
                # Draws take the estimate's sign flip, not abs(), so that an interval can reach zero.
                values = values * np.copysign(1, values[:, :1] if metric.is_cohort else values)
                metric = replace(metric, range=(0, abs(metric.worst_bound)))
            values_by_rater = [
                values[[scored == rater for scored, _ in self.pairwise_results]]
                for rater in self.raters
            ]
            by_rater = describe_columns(
                np.array(
                    [
                        _aggregate_cases(compute_nan_mean(pairs, 0), metric)
                        for pairs in values_by_rater
                    ]
                ),
                100,
            )
            for i, statistics in enumerate(
                self._compute_statistics(compute_nan_mean(values, 0), metric)
            ):
                yield Ceiling(
                    structure=self.structures[i],
                    metric=metric.name,
                    **_get_row_fields(statistics),
                    rater_min=to_json_number(by_rater["min"][i]),
                    rater_max=to_json_number(by_rater["max"][i]),
                )

    def generate_model_rows(self) -> Iterator[ModelAmongRaters]:
        """Compare the model with the least agreeing rater, both scored against the other raters.

        No consensus mask is used.
        """
        for metric in self.protocol.definitions.values():
            paired_values = [self._pair_rater_with_model(rater, metric) for rater in self.raters]
            means = _aggregate_cases(np.array(paired_values), metric)
            # Each structure has its own least agreeing rater.
            worst_raters = np.nan_to_num(metric.to_loss(means[:, 0]), nan=-np.inf).argmax(axis=0)
            if not len(worst_raters):
                continue
            rater_values, model_values = np.stack(
                [paired_values[rater][..., i] for i, rater in enumerate(worst_raters)], -1
            )
            max_difference = self.table.get_max_difference(metric)
            advantages = self._compute_estimates(
                metric.to_loss(rater_values) - metric.to_loss(model_values),
                metric,
                (-max_difference, max_difference),
            )
            extra_misses = np.array([self._count_extra_misses(r, metric) for r in self.raters])
            for i, advantage in enumerate(advantages):
                if advantage.value is not None:
                    yield ModelAmongRaters(
                        structure=self.structures[i],
                        metric=metric.name,
                        n=advantage.n,
                        model=float(means[worst_raters[i], 1, i]),
                        least_agreeing_rater=self.raters[worst_raters[i]],
                        rater=float(means[worst_raters[i], 0, i]),
                        advantage=advantage.value,
                        ci_low=advantage.ci95[0],
                        ci_high=advantage.ci95[1],
                        verdict="worse"
                        if extra_misses[worst_raters[i], i] > 0
                        else _classify_advantage(advantage.value, advantage.ci95[1]),
                    )

    def _count_extra_misses(self, rater: str, metric: Metric) -> Floats:
        """Return, by structure, the model's misses minus `rater`'s against the other raters."""
        counts = np.zeros(len(self.structures))
        for other in self.raters if metric.is_signed else ():
            if other != rater:
                model_misses = self._get_metric_matrix(self.model_results[other], metric).misses
                rater_misses = self._get_metric_matrix(
                    self.pairwise_results[rater, other], metric
                ).misses
                assert model_misses is not None and rater_misses is not None
                counts += (model_misses - rater_misses).sum(axis=0)
        return counts

    def _get_metric_matrix(self, results: Results, metric: Metric) -> MetricMatrix:
        """Return `metric` of `results`, with columns in the order of `self.structures`."""
        if not metric.is_cohort:
            return MetricMatrix.from_results(results, metric.name, self.structures)
        draws = compute_metric_draws(
            results,
            metric.name,
            self.structures,
            self.table.patient_indices,
            self.protocol.aggregate,
        )
        return MetricMatrix(draws, fill_values=np.full_like(draws, np.nan))

    def _pair_rater_with_model(self, rater: str, metric: Metric) -> Floats:
        """Stack the values of `rater` and the model, each averaged over the other raters as references."""
        pairs = [
            stack_paired(
                [
                    self._get_metric_matrix(self.pairwise_results[rater, other], metric),
                    self._get_metric_matrix(self.model_results[other], metric),
                ]
            )
            for other in self.raters
            if other != rater
        ]
        return compute_nan_mean(np.array(pairs), 0)

    def _compute_statistics(
        self, values: Floats, metric: Metric
    ) -> Sequence[Statistics | Estimate]:
        """Return the statistics of each column (structure) of `values`."""
        if metric.is_cohort:
            return self._compute_estimates(values, metric, metric.range)
        return compute_column_statistics(values, metric, self.table, self.protocol.aggregate)

    def _compute_estimates(
        self, values: Floats, metric: Metric, bounds: tuple[float, float]
    ) -> list[Estimate]:
        """Return an estimate for each column of `values`, with its 95% interval clipped to
        `bounds`.
        """
        if metric.is_cohort:
            intervals = np.array(
                [
                    compute_bootstrap_interval(draws, self.table.patient_indices.max() + 1)
                    for draws in values.T
                ]
            )
            summaries = next(iter(self.pairwise_results.values())).statistics.structures
            sample_sizes = [
                summaries[name].get_estimate(metric.name).n if name in summaries else 0
                for name in self.structures
            ]
        else:
            intervals = compute_mean_intervals(values, self.protocol.aggregate, self.table.patients)
            sample_sizes = np.count_nonzero(~np.isnan(values), axis=0).tolist()
        return [
            Estimate(
                to_json_number(value), (to_json_number(low), to_json_number(high)), sample_size
            )
            for value, (low, high), sample_size in zip(
                _aggregate_cases(values, metric), intervals.clip(*bounds), sample_sizes, strict=True
            )
        ]


def _aggregate_cases(values: Floats, metric: Metric) -> Floats:
    """Reduce axis -2 of `values`: the mean over cases, or row 0 for a cohort `metric`."""
    return values[..., 0, :] if metric.is_cohort else compute_nan_mean(values, -2)


def _classify_advantage(advantage: float, ci_high: float | None) -> str:
    """Return "within" if `advantage` ≥ 0, "worse" if `ci_high` < 0, and otherwise "unclear"."""
    if advantage >= -_ROUNDING_TOLERANCE:
        return "within"
    return "worse" if ci_high is not None and ci_high < 0 else "unclear"


def _get_row_fields(statistics: Statistics | Estimate) -> dict[str, Any]:
    """Return n, mean, std, median and the interval as keyword arguments for a table row.

    The interval's keys are `ci_low` and `ci_high`. For an `Estimate`, std and median are None.
    """
    fields = (
        {"mean": statistics.value, "std": None, "median": None}
        if isinstance(statistics, Estimate)
        else {"mean": statistics.mean, "std": statistics.std, "median": statistics.median}
    )
    return {
        "n": statistics.n,
        **fields,
        "ci_low": statistics.ci95[0],
        "ci_high": statistics.ci95[1],
    }
