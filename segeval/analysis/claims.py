"""The claims of a study: which endpoint, which pairs of models, and each verdict."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from segeval.analysis.comparison_statistics import MetricComparison
from segeval.analysis.paired_means import PairedMeans
from segeval.analysis.ranking import list_ranking_metrics
from segeval.errors import ProtocolError, UsageError, format_list, format_suggestion
from segeval.protocol.analysis_sections import MACRO, ComparisonRules
from segeval.protocol.model import Protocol
from segeval.results.studies import Claim, Rank
from segeval.stats.claims import DEFAULT_ALPHA, decide_verdict
from segeval.stats.descriptive import to_json_number

ModelPair = tuple[str, str]  # (a, b), of which the difference is b − a


def choose_primary_metric(protocol: Protocol, shared_metrics: Sequence[str]) -> str | None:
    """Return the metric of the claims, or None if every one of `shared_metrics` is signed.

    Raises `ProtocolError` for a margin without a stated metric or Dice, since its unit is unknown.
    """
    rules = protocol.comparison
    if rules.margin and not rules.primary.metric and "dice" not in shared_metrics:
        raise ProtocolError(
            "comparison.margin needs a unit, and dice is not among the metrics. Add it, or set "
            "comparison.primary.metric."
        )
    candidates = ("dice", *list_ranking_metrics(protocol.ranking), *shared_metrics)
    return rules.primary.metric or next(
        (
            n
            for n in candidates
            if n in shared_metrics and protocol.definitions[n].better != "nearer zero"
        ),
        None,
    )


def validate_baseline(rules: ComparisonRules, models: Sequence[str]) -> None:
    """Raise `UsageError` if `rules` name a baseline that is not among `models`."""
    if rules.baseline is not None and rules.baseline not in models:
        raise UsageError(
            f"comparison.baseline is '{rules.baseline}', but the models are {format_list(models)}. "
            "Name the results with NAME=DIR, or set another baseline."
        )


def resolve_endpoint_columns(
    rules: ComparisonRules, structures: Sequence[str], macro_columns: list[int]
) -> list[int]:
    """Return the indices in `structures` that the primary endpoint averages, or raise `ProtocolError`.

    `MACRO` is the default, so unlike in a gate it is the average even if a structure has that name.
    """
    if (name := rules.primary.structure) == MACRO:
        return macro_columns
    if name not in structures:
        raise ProtocolError(
            f"comparison.primary: the results have no structure '{name}'. "
            f"{format_suggestion(name, structures)}"
        )
    return [structures.index(name)]


def list_tested_pairs(models: Sequence[str], baseline: str | None) -> list[ModelPair]:
    """List each model against `baseline` or, without one, all pairs."""
    if baseline is None:
        return list(combinations(models, 2))
    return [(baseline, name) for name in models if name != baseline]


def compare_endpoint(
    evaluator: MetricComparison, rules: ComparisonRules, a: str, b: str
) -> PairedMeans:
    """Compare model `b` with model `a` in the primary endpoint, whose metric is `evaluator`'s."""
    compared = evaluator.compared
    columns = resolve_endpoint_columns(rules, compared.structures, compared.macro_columns)
    return evaluator.compare_means(a, b, columns)


def list_claimed_pairs(
    evaluator: MetricComparison, rules: ComparisonRules, leaderboard: Sequence[Rank]
) -> list[ModelPair]:
    """List each model against the baseline or, without one, the winner against the runner-up.

    Of models with equal ranks, the one with the better primary endpoint comes first.
    """
    if rules.baseline is not None:
        return list_tested_pairs(list(evaluator.compared.models), rules.baseline)

    def compute_sort_key(row: Rank) -> tuple[int, float]:
        means = compare_endpoint(evaluator, rules, leaderboard[0].model, row.model)
        loss = evaluator.metric.to_loss(np.array(means.estimate.difference))
        return row.rank, float(np.nan_to_num(loss, nan=np.inf))

    contenders = [row for row in leaderboard if row.rank <= leaderboard[1].rank]
    winner, runner_up, *_ = sorted(contenders, key=compute_sort_key)
    return [(runner_up.model, winner.model)]


def make_claim(means: PairedMeans, rules: ComparisonRules, a: str, b: str) -> Claim:
    """Return the verdict on `b` against its comparator `a`, given their `means` in the endpoint."""
    estimate = means.estimate
    return Claim(
        a=a,
        b=b,
        metric=means.metric.name,
        structure=rules.primary.structure,
        n=means.case_count,
        patients=estimate.patient_count,
        mean_a=means.comparator,
        mean_b=means.result,
        difference=to_json_number(estimate.difference),
        ci95=means.compute_interval(),
        interval=None if rules.alpha == DEFAULT_ALPHA else means.compute_interval(rules.alpha),
        p=to_json_number(estimate.p),
        verdict=decide_verdict(estimate, means.sign, rules.margin, rules.alpha).value,
        detectable_difference=to_json_number(estimate.compute_detectable_difference(rules.alpha)),
        required_patients=estimate.count_required_patients(rules.alpha),
    )
