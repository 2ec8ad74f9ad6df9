"""The paired tests and the claims of a comparison, on all its cases and in each subgroup."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from segeval.aggregation.subgroups import group_case_indices, list_subgroup_columns
from segeval.analysis.claims import (
    ModelPair,
    compare_endpoint,
    list_claimed_pairs,
    list_tested_pairs,
    make_claim,
)
from segeval.analysis.comparison_statistics import (
    CaseMetricComparison,
    ComparedModels,
    MetricComparison,
)
from segeval.protocol.analysis_sections import ComparisonRules
from segeval.protocol.model import Protocol
from segeval.results.studies import Claim, PairRow, Rank, SubgroupComparison
from segeval.stats.significance import adjust_holm

_MAX_SUBGROUP_PAIRS = 10  # of more, only the claimed pairs are tested in subgroups
_FAMILY_KEYS = {"all": (), "metric": ("metric",), "structure_and_metric": ("structure", "metric")}


class ComparisonTests(NamedTuple):
    """The fields of a `Comparison` that hold tests, and the size of each family of `pairs`."""

    pairs: list[PairRow]
    macro_pairs: list[PairRow]
    primary: list[Claim]
    subgroups: list[SubgroupComparison]
    family_sizes: list[int]


class _Hypotheses(NamedTuple):
    """Which metrics and pairs of models get tests by structure, and which get a claim."""

    tested_metrics: Sequence[str]
    tested_pairs: Sequence[ModelPair]
    primary_metric: str | None
    claimed_pairs: Sequence[ModelPair]


def run_comparison_tests(
    evaluators: Mapping[str, MetricComparison],
    protocol: Protocol,
    tested_metrics: Sequence[str],
    primary_metric: str | None,
    leaderboard: Sequence[Rank],
) -> ComparisonTests:
    """Test the models of `evaluators`, by metric. One model, which has no `leaderboard`, gets no test."""
    if not (leaderboard and tested_metrics):
        return ComparisonTests([], [], [], [], [])
    rules, compared = protocol.comparison, evaluators[tested_metrics[0]].compared
    tested_pairs = list_tested_pairs(list(compared.models), rules.baseline)
    claimed_pairs = (
        list_claimed_pairs(evaluators[primary_metric], rules, leaderboard) if primary_metric else []
    )
    hypotheses = _Hypotheses(tested_metrics, tested_pairs, primary_metric, claimed_pairs)
    pairs, macro_pairs, claims = _test_hypotheses(evaluators, hypotheses, rules)
    if rules.baseline is None and len(tested_pairs) > _MAX_SUBGROUP_PAIRS:
        claimed_models = set(map(frozenset, claimed_pairs))
        hypotheses = hypotheses._replace(
            tested_pairs=[p for p in tested_pairs if frozenset(p) in claimed_models]
        )
    case_metrics = [e.metric for e in evaluators.values() if not e.metric.is_cohort]
    subgroups = []
    for column, value, subset in _iter_subgroups(compared, protocol):
        subset_evaluators = {
            metric.name: CaseMetricComparison(metric, subset) for metric in case_metrics
        }
        tests = _test_hypotheses(subset_evaluators, hypotheses, rules)
        subgroups.append(SubgroupComparison(column, value, len(subset.table.cases), *tests))
    _apply_holm_correction([row for group in subgroups for row in group.pairs], rules)
    return ComparisonTests(
        pairs, macro_pairs, claims, subgroups, _apply_holm_correction(pairs, rules)
    )


def _test_hypotheses(
    evaluators: Mapping[str, MetricComparison], hypotheses: _Hypotheses, rules: ComparisonRules
) -> tuple[list[PairRow], list[PairRow], list[Claim]]:
    """Return the rows by structure, the macro rows and the claims, of the metrics in `evaluators`."""
    tested = [evaluators[name] for name in hypotheses.tested_metrics if name in evaluators]
    pairs, macro_pairs, claims = list[PairRow](), list[PairRow](), []
    for a, b in hypotheses.tested_pairs:
        rows_by_metric = [evaluator.generate_pair_rows(a, b) for evaluator in tested]
        pairs += [
            row for structure_rows in zip(*rows_by_metric, strict=True) for row in structure_rows
        ]
        macro_pairs += [evaluator.build_macro_row(a, b) for evaluator in tested]
    if primary := evaluators.get(hypotheses.primary_metric or ""):
        claims = [
            make_claim(compare_endpoint(primary, rules, a, b), rules, a, b)
            for a, b in hypotheses.claimed_pairs
        ]
    return pairs, macro_pairs, claims


def _iter_subgroups(
    compared: ComparedModels, protocol: Protocol
) -> Iterator[tuple[str, str, ComparedModels]]:
    """Yield `(column, value, its cases)` for each column that divides the cases alike in all runs."""
    divisions = defaultdict[str, list[dict[str, list[int]]]](list)
    for table in (run.table for runs in compared.models.values() for run in runs):
        for column in list_subgroup_columns(table, protocol):
            divisions[column].append(group_case_indices(table, column, protocol))
    for column, (first, *others) in divisions.items():
        if len(first) < 2 or any(other != first for other in others):
            continue
        for value, indices in first.items():
            models = {
                name: [replace(run, table=run.table.select_cases(indices)) for run in runs]
                for name, runs in compared.models.items()
            }
            yield (
                column,
                value,
                replace(compared, models=models, table=compared.table.select_cases(indices)),
            )


def _apply_holm_correction(pairs: list[PairRow], rules: ComparisonRules) -> list[int]:
    """Set `p_holm` in `pairs`, and return the size of each family of tests."""
    families = defaultdict(list)
    for row in pairs:
        if row.p is not None:
            families[tuple(getattr(row, key) for key in _FAMILY_KEYS[rules.family])].append(row)
    for family in families.values():
        adjusted = adjust_holm(np.array([row.p for row in family]))
        for row, p in zip(family, adjusted.tolist(), strict=True):
            row.p_holm = p
    return [len(family) for family in families.values()]
