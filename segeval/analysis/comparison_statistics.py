"""Per-model statistics, pairwise tests and ranking inputs for one metric of a comparison."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from math import isfinite, sqrt

import numpy as np

from segeval.aggregation.cohort_metrics import (
    compute_bootstrap_interval,
    count_informative_patients,
)
from segeval.aggregation.misses import compute_macro
from segeval.aggregation.table import ScoreTable
from segeval.analysis.paired import (
    MetricMatrix,
    compute_metric_draws,
    compute_permutation_p,
    find_invalid_estimates,
    get_statuses,
    stack_paired,
)
from segeval.analysis.paired_means import PairedMeans
from segeval.analysis.ranking import RankingInputs, compute_means_with_draws
from segeval.kernels import Bools, Floats, Ints
from segeval.metrics.metric import Metric
from segeval.protocol.analysis_sections import MACRO
from segeval.protocol.model import AggregateRules
from segeval.results.results import Results
from segeval.results.studies import ModelRow, PairRow, RankedMeans
from segeval.scoring.rows import Status
from segeval.stats.descriptive import (
    compute_mean_intervals,
    compute_nan_mean,
    describe_columns,
    sum_by_patient,
    to_json_number,
)
from segeval.stats.significance import (
    compute_aligned_rank_p,
    compute_patient_means,
    compute_wilcoxon_p,
)

_MAX_CHANGED_CASES = 3
_DISTRIBUTION_KEYS = ("std", "median", "q1", "q3", "min", "max")


@dataclass(frozen=True)
class ComparedModels:
    """The runs of the compared models, and the structures, cases and rules that they share."""

    models: Mapping[str, Sequence[Results]]  # name → its runs
    structures: list[str]
    is_in_macro: list[bool]  # by structure
    table: ScoreTable  # of any run, preferring one with patient ids
    rules: AggregateRules
    subgroups: Sequence[Sequence[int]] = ()  # case indices of each separately ranked subgroup

    @property
    def macro_columns(self) -> list[int]:
        return np.flatnonzero(self.is_in_macro).tolist()

    @property
    def macro_structures(self) -> list[str]:
        return list(compress(self.structures, self.is_in_macro))

    def compute_macro_average(self, values: Floats, has_misses: Bools) -> float | None:
        """Return the mean of one model's per-structure `values` over the macro structures.

        Returns None if a structure with `has_misses` set has no value.
        """
        entries = zip(map(to_json_number, values), has_misses.tolist(), strict=True)
        return compute_macro(compress(entries, self.is_in_macro))


def _convert_loss_to_score(metric: Metric, loss: float | None) -> float | None:
    """Undo the negation of `Metric.to_loss`. A signed metric remains a magnitude.

    Returns None if `loss` is None.
    """
    return -loss + 0.0 if loss is not None and metric.better == "higher" else loss


class MetricComparison(ABC):
    """Compares models by one metric."""

    metric: Metric
    compared: ComparedModels

    @abstractmethod
    def compare_means(self, a: str, b: str, columns: Sequence[int]) -> PairedMeans:
        """Compare the means of `a` and `b` over the structures `columns`; the difference is b − a."""

    @abstractmethod
    def generate_pair_rows(self, a: str, b: str) -> Iterator[PairRow]:
        """Yield the difference `b` − `a` of two models for each structure, with `p_holm` unset."""

    def build_macro_row(self, a: str, b: str) -> PairRow:
        """Return the difference `b` − `a` of the macro means, tested as a claim is."""
        means = self.compare_means(a, b, self.compared.macro_columns)
        low, high = means.compute_interval()
        return PairRow(
            a=a,
            b=b,
            structure=MACRO,
            metric=self.metric.name,
            n=means.case_count,
            mean_a=means.comparator,
            mean_b=means.result,
            difference=to_json_number(means.estimate.difference),
            ci_low=low,
            ci_high=high,
            p=to_json_number(means.estimate.p),
            **dict.fromkeys(("p_holm", "wins_b", "ties", "losses_b")),
            changed_most=[],
        )


class CaseMetricComparison(MetricComparison):
    """Compares models by a metric that has a value in each case."""

    def __init__(self, metric: Metric, compared: ComparedModels) -> None:
        """Build the matrix of `metric` for each run, and for each model the mean over its runs."""
        self.metric, self.compared = metric, compared
        self.runs = {
            n: [MetricMatrix.from_results(run, metric.name, compared.structures) for run in runs]
            for n, runs in compared.models.items()
        }
        self.matrices = {name: MetricMatrix.average_runs(runs) for name, runs in self.runs.items()}

    def count_misses(self, name: str) -> Ints:
        """Return, by structure, the number of rows that any run of model `name` misses."""
        misses = self.matrices[name].misses
        if misses is None:
            return np.zeros(len(self.compared.structures), np.int64)
        return np.count_nonzero(misses, axis=0)

    def find_invalid(self, name: str) -> Bools:
        """Return, by structure, whether a missing value of model `name` is due to its misses."""
        return self.count_misses(name) > 0

    def _compute_model_statistics(self, name: str) -> tuple[dict[str, Floats], Floats]:
        """Return the statistics of model `name` on its unpaired rows, and the std of its runs' means."""
        runs = np.array([run.values for run in self.runs[name]])
        over_runs = describe_columns(
            np.array([describe_columns(run, 100)["mean"] for run in runs]), 100
        )
        return describe_columns(compute_nan_mean(runs, 0), 100) | {
            "mean": over_runs["mean"]
        }, over_runs["std"]

    def _compute_p_value(
        self, a: str, b: str, paired_values: Floats, cases: Ints, column: int
    ) -> float:
        """Return the p-value for models `a` and `b` over the `cases` indices of structure `column`.

        `paired_values` is 2 × case × structure. Uses the signed-rank test if the run counts are
        equal, and otherwise aligned ranks.
        """
        patients = self.compared.table.patients
        patients = None if patients is None else patients[cases]
        if len(self.runs[a]) == len(self.runs[b]):
            return compute_wilcoxon_p(
                paired_values[1, cases, column] - paired_values[0, cases, column], patients
            )
        # With skewed scores, a mean over runs is usually below a single run's score. The
        # signed-rank test would mistake that for a difference between the models.
        first, second = (
            np.array(
                [
                    compute_patient_means(run.get_filled_column(column)[cases], patients)
                    for run in self.runs[name]
                ]
            )
            for name in (a, b)
        )
        return compute_aligned_rank_p(first, second)

    def generate_model_rows(self, name: str) -> Iterator[ModelRow]:
        """Yield the unpaired statistics of model `name` for each structure."""
        statistics, std_between_runs = self._compute_model_statistics(name)
        miss_counts = self.count_misses(name).tolist()
        for i, structure in enumerate(self.compared.structures):
            yield ModelRow(
                model=name,
                structure=structure,
                metric=self.metric.name,
                n=int(statistics["n"][i]),
                **{
                    key: to_json_number(statistics[key][i]) for key in ("mean", *_DISTRIBUTION_KEYS)
                },
                runs=len(self.runs[name]),
                std_between_runs=to_json_number(std_between_runs[i]),
                n_missed=miss_counts[i] if self.metric.is_signed else None,
            )

    def count_macro_cases(self, name: str) -> int:
        """Return the number of cases in which model `name` has a value for a macro structure."""
        return int(
            (~np.isnan(self.matrices[name].values[:, self.compared.is_in_macro])).any(axis=1).sum()
        )

    def compare_means(self, a: str, b: str, columns: Sequence[int]) -> PairedMeans:
        values = stack_paired([self.matrices[b], self.matrices[a]])[:, :, columns]
        run_noise = self._estimate_run_noise(a, b, columns, ~np.isnan(values[0]))
        return PairedMeans.from_cases(self.metric, self.compared.table, values, run_noise)

    def _estimate_run_noise(
        self, a: str, b: str, columns: Sequence[int], is_paired: Bools
    ) -> float:
        """Return the standard error that the variation between runs alone causes; 0 for equal run counts.

        A single run often has none of the rare failures that a mean of several runs shows, and the
        differences then look more regular than they are.
        """
        run_counts = len(self.runs[a]), len(self.runs[b])
        if run_counts[0] == run_counts[1] or not is_paired.any():
            return 0.0
        weights = is_paired / is_paired.sum(axis=0).clip(min=1) / is_paired.any(axis=0).sum()
        contributions = [
            np.nansum(np.column_stack(list(map(run.get_filled_column, columns))) * weights, axis=1)
            for run in max(self.runs[a], self.runs[b], key=len)
        ]
        by_patient = sum_by_patient(np.column_stack(contributions), self.compared.table.patients)[0]
        return sqrt(by_patient.var(axis=1, ddof=1).sum() * sum(1 / count for count in run_counts))

    def generate_pair_rows(self, a: str, b: str) -> Iterator[PairRow]:
        compared, paired_values = self.compared, stack_paired([self.matrices[a], self.matrices[b]])
        differences = paired_values[1] - paired_values[0]
        advantages = np.subtract(*self.metric.to_loss(paired_values))
        misses_a, misses_b = self.matrices[a].misses, self.matrices[b].misses
        if misses_a is not None and misses_b is not None:  # a miss counts as a loss
            advantages = np.where(misses_a + misses_b > 0, misses_a - misses_b, advantages)
        patients, max_difference = (
            compared.table.patients,
            compared.table.get_max_difference(self.metric),
        )
        intervals = compute_mean_intervals(differences, compared.rules, patients).clip(
            -max_difference, max_difference
        )
        for i, structure in enumerate(compared.structures):
            cases = np.flatnonzero(~np.isnan(differences[:, i]))
            difference, advantage = differences[cases, i], advantages[:, i]
            means = [
                float(values[cases, i].mean()) if len(cases) else None
                for values in (*paired_values, differences)
            ]
            largest_change_cases = cases[
                np.argsort(-np.abs(difference), kind="stable")[:_MAX_CHANGED_CASES]
            ]
            yield PairRow(
                a=a,
                b=b,
                structure=structure,
                metric=self.metric.name,
                n=len(cases),
                mean_a=means[0],
                mean_b=means[1],
                difference=means[2],
                ci_low=to_json_number(intervals[i, 0]),
                ci_high=to_json_number(intervals[i, 1]),
                p=self._compute_p_value(a, b, paired_values, cases, i) if len(cases) else None,
                p_holm=None,
                wins_b=int((advantage > 0).sum()),
                ties=int((advantage == 0).sum()),
                losses_b=int((advantage < 0).sum()),
                changed_most=[
                    (compared.table.cases[c], *paired_values[:, c, i].tolist())
                    for c in largest_change_cases
                    if differences[c, i]
                ],
            )

    def compute_ranking_inputs(self) -> tuple[RankingInputs, RankedMeans]:
        """Return the losses to rank by, and the macro averages to show beside the ranks."""
        compared, cells = self.compared, list(self.matrices.values())
        loss = self.metric.to_loss(stack_paired([entry.fill_misses() for entry in cells]))
        misses, measured_loss, miss_counts = None, loss, None
        if self.metric.is_signed:
            misses = np.array([entry.misses for entry in cells])
            measured_loss = np.where(misses > 0, np.nan, loss)
            miss_counts = {
                n: int(self.count_misses(n) @ compared.is_in_macro) for n in self.matrices
            }
        means = {
            n: _convert_loss_to_score(
                self.metric,
                compared.compute_macro_average(
                    describe_columns(model_loss, 100)["mean"], self.find_invalid(n)
                ),
            )
            for n, model_loss in zip(self.matrices, measured_loss, strict=True)
        }
        is_excluded = np.isnan(loss[:, :, compared.is_in_macro])
        has_different_rows = any(
            (is_excluded[0] != np.isnan(run.fill_misses().values[:, compared.is_in_macro])).any()
            for runs in self.runs.values()
            for run in runs
        )
        ranked_means = RankedMeans(
            int((~is_excluded[0]).any(axis=1).sum()), means, has_different_rows, miss_counts
        )
        return RankingInputs.from_cells(
            loss[:, :, compared.is_in_macro],
            compared.rules,
            compared.table.patients,
            compared.subgroups,
            None if misses is None else misses[:, :, compared.is_in_macro],
        ), ranked_means


class CohortMetricComparison(MetricComparison):
    """Compares models by a metric that has one value per cohort, using bootstrap draws.

    It has the same public methods as `CaseMetricComparison`, except `count_misses`.
    """

    def __init__(self, metric: Metric, compared: ComparedModels) -> None:
        """Compute the draws of `metric` for each run, and for each model the mean over its runs."""
        self.metric, self.compared, self.patients = metric, compared, compared.table.patient_indices
        self.runs = {
            name: np.array(
                [
                    compute_metric_draws(
                        run, metric.name, compared.structures, self.patients, compared.rules
                    )
                    for run in runs
                ]
            )
            for name, runs in compared.models.items()
        }
        self.draws = {name: runs.mean(axis=0) for name, runs in self.runs.items()}

    def find_invalid(self, name: str) -> Bools:
        """Return, by structure, whether an unscored case or an error nullifies model `name`'s value."""
        runs, structures = self.compared.models[name], self.compared.structures
        return np.logical_or.reduce(
            [find_invalid_estimates(run, self.metric.name, structures) for run in runs]
        )

    def _get_sample_size(self, name: str, structure: str) -> int:
        """Return the smallest n for `structure` among the runs of model `name`."""
        run_summaries = [
            run.statistics.structures.get(structure) for run in self.compared.models[name]
        ]
        return min(
            summary.get_estimate(self.metric.name).n if summary else 0 for summary in run_summaries
        )

    def generate_model_rows(self, name: str) -> Iterator[ModelRow]:
        """Yield the unpaired statistics of model `name` for each structure."""
        std_between_runs = describe_columns(self.runs[name][:, 0], 100)["std"]
        for i, structure in enumerate(self.compared.structures):
            yield ModelRow(
                model=name,
                structure=structure,
                metric=self.metric.name,
                n=self._get_sample_size(name, structure),
                mean=to_json_number(self.draws[name][0, i]),
                **dict.fromkeys(_DISTRIBUTION_KEYS),
                runs=len(self.runs[name]),
                std_between_runs=to_json_number(std_between_runs[i]),
            )

    def count_macro_cases(self, name: str) -> int:
        """Return the largest sample size of model `name` among the macro structures."""
        return max(
            (self._get_sample_size(name, s) for s in self.compared.macro_structures), default=0
        )

    def generate_pair_rows(self, a: str, b: str) -> Iterator[PairRow]:
        compared, name = self.compared, self.metric.name
        max_difference = compared.table.get_max_difference(self.metric)
        for i, structure in enumerate(compared.structures):
            differences = self.draws[b][:, i] - self.draws[a][:, i]
            sample_size = (
                0
                if np.isnan(differences[0])
                else min(self._get_sample_size(a, structure), self._get_sample_size(b, structure))
            )
            low, high = compute_bootstrap_interval(
                differences, min(sample_size, self.patients.max() + 1)
            ).clip(-max_difference, max_difference)
            yield PairRow(
                a=a,
                b=b,
                structure=structure,
                metric=name,
                n=sample_size,
                mean_a=to_json_number(self.draws[a][0, i]),
                mean_b=to_json_number(self.draws[b][0, i]),
                difference=to_json_number(differences[0]),
                ci_low=to_json_number(low),
                ci_high=to_json_number(high),
                p=compute_permutation_p(
                    compared.models[a],
                    compared.models[b],
                    name,
                    structure,
                    self.patients,
                    compared.rules,
                )
                if sample_size
                else None,
                p_holm=None,
                wins_b=None,
                ties=None,
                losses_b=None,
                changed_most=[],
            )

    def compare_means(self, a: str, b: str, columns: Sequence[int]) -> PairedMeans:
        draws = self.filled_draws[[list(self.draws).index(name) for name in (b, a)]][:, :, columns]
        has_value = (
            ~np.isnan(draws[:, 0]).all(axis=0)
            | (self.find_invalid(a) | self.find_invalid(b))[columns]
        )
        structures = [self.compared.structures[column] for column in columns if has_value.any()]
        case_count = max(
            (self._get_sample_size(name, s) for name in (a, b) for s in structures), default=0
        )
        patient_count = max(
            count_informative_patients(self.metric, run.table, structures, self.patients)
            for name in (a, b)
            for run in self.compared.models[name]
        )
        return PairedMeans.from_draws(
            self.metric, self.compared.table, draws[:, :, has_value], case_count, patient_count
        )

    @cached_property
    def filled_draws(self) -> Floats:
        """The model × (1 + draws) × structure values.

        A correct absence takes the metric's best value wherever another run has a value.
        """
        compared, best = self.compared, self.metric.best if isfinite(self.metric.best) else np.nan
        has_value = ~np.isnan(np.concatenate(list(self.runs.values()))).all(axis=0)

        def fill_run(run: Results, values: Floats) -> Floats:
            if not (is_missing := np.isnan(values) & has_value).any():
                return values
            statuses = get_statuses(run, compared.structures)
            is_present = ~np.isin(statuses, [Status.ABSENT, Status.NOT_ANNOTATED])
            is_absent = (
                compute_means_with_draws(
                    is_present.astype(float), compared.rules, compared.table.patients
                )
                == 0
            )
            is_invalid = np.array(
                find_invalid_estimates(run, self.metric.name, compared.structures)
            )
            return np.where(is_missing & is_absent & ~is_invalid, best, values)

        return np.array(
            [
                np.mean(list(map(fill_run, runs, self.runs[name])), axis=0)
                for name, runs in compared.models.items()
            ]
        )

    def compute_ranking_inputs(self) -> tuple[RankingInputs, RankedMeans]:
        """Return the losses to rank by, and the macro averages to show beside the ranks."""
        values = self.filled_draws
        loss = self.metric.to_loss(values)
        means = {
            n: _convert_loss_to_score(
                self.metric,
                self.compared.compute_macro_average(model_loss[0], self.find_invalid(n)),
            )
            for n, model_loss in zip(self.draws, loss, strict=True)
        }
        is_filled = np.isnan([model_draws[0] for model_draws in self.draws.values()]) != np.isnan(
            values[:, 0]
        )
        has_different_rows = bool(is_filled[:, self.compared.is_in_macro].any())
        ranked_means = RankedMeans(
            max(map(self.count_macro_cases, self.draws)), means, has_different_rows
        )
        return RankingInputs.from_draws(loss[:, :, self.compared.is_in_macro]), ranked_means


def create_comparison(
    metric: Metric, compared: ComparedModels
) -> CaseMetricComparison | CohortMetricComparison:
    """Return the comparison that suits `metric`."""
    return (CohortMetricComparison if metric.is_cohort else CaseMetricComparison)(metric, compared)
