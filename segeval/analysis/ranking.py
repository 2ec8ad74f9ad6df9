"""Model ranking under the common schemes, with bootstrap rank stability."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from segeval.aggregation.subgroups import group_case_indices
from segeval.aggregation.table import ScoreTable
from segeval.errors import UsageError, format_list, format_suggestion
from segeval.findings import Code, Finding
from segeval.kernels import Bools, Floats, Ints
from segeval.protocol.analysis_sections import MACRO, RankingRules, Scheme
from segeval.protocol.loading import with_keys
from segeval.protocol.model import AggregateRules, Protocol
from segeval.protocol.preset_files import list_preset_names, read_preset
from segeval.results.studies import Rank, Ranking
from segeval.stats.descriptive import bootstrap_means, compute_nan_mean, to_json_number

_TIE_DECIMALS = 10  # so that the order of summation cannot break a tie
_WORST_LOSS = 1e200
_COMMON_SCHEMES: tuple[Scheme, ...] = ("aggregate_then_rank", "rank_then_aggregate")


class RankingInputs(NamedTuple):
    """Each model's loss (lower is better) for one metric.

    Row 0 is on the original data, and each further row on one bootstrap draw.
    """

    means: Floats  # (1 + draws) × model × structure
    case_ranks: Floats  # (1 + draws) × model
    subgroup_means: Floats | None = None  # as `means`, for each subgroup of each structure
    has_misses: Bools | None = None  # by model; the `means` of such a model include a penalty

    @classmethod
    def from_cells(
        cls,
        loss: Floats,
        rules: AggregateRules,
        patients: Ints | None,
        subgroups: Sequence[Sequence[int]] = (),
        misses: Floats | None = None,
    ) -> RankingInputs:
        """Rank by `loss`, which is model × case × structure.

        `misses` has the same shape, for a signed metric. Models rank by it first, and by `loss`
        only where they miss equally often.
        """
        if misses is None or not misses.any():
            means, subgroup_means = _compute_subgroup_means(loss, rules, patients, subgroups)
            case_ranks = _average_structures(
                _compute_case_means(_compute_ranks(loss, 0), rules, patients)
            )
            return cls(means, case_ranks, subgroup_means)
        # One miss outweighs any mean of `loss`. The weight orders models and is never reported.
        weight = 4 * loss.size * np.nanmax(loss, initial=1.0)
        misses = np.where(np.isnan(loss), np.nan, misses)
        means, subgroup_means = _compute_subgroup_means(loss, rules, patients, subgroups)
        rates, subgroup_rates = _compute_subgroup_means(misses, rules, patients, subgroups)
        means = means.round(_TIE_DECIMALS) + weight * rates.round(_TIE_DECIMALS)
        if subgroup_means is not None and subgroup_rates is not None:
            subgroup_means = subgroup_means.round(_TIE_DECIMALS) + weight * subgroup_rates.round(
                _TIE_DECIMALS
            )
        case_ranks = _average_structures(
            _compute_case_means(_compute_ranks(loss + weight * misses, 0), rules, patients)
        )
        return cls(means, case_ranks, subgroup_means, np.nansum(misses, axis=(1, 2)) > 0)

    @classmethod
    def from_draws(cls, loss: Floats) -> RankingInputs:
        """Rank by `loss`, which is model × (1 + draws) × structure.

        A model without a value ranks last wherever another model has one.
        """
        loss = np.where(np.isnan(loss[:, 1:]).all(axis=(0, 1)), loss[:, :1], loss)
        loss = np.where(np.isnan(loss) & ~np.isnan(loss).all(axis=0), _WORST_LOSS, loss)
        means = loss.transpose(1, 0, 2)
        return cls(means, _average_structures(_compute_ranks(means, 1)))

    @property
    def has_value(self) -> bool:
        """True if any model has a value on the original data."""
        return not np.isnan(self.means[0]).all()

    def compute_scheme_score(self, scheme: Scheme) -> Floats:
        """Return this metric's score under `scheme`, as (1 + draws) × model. Lower is better."""
        if scheme == "rank_then_aggregate":
            return self.case_ranks
        if scheme == "rank_each_mean":
            means = self.means if self.subgroup_means is None else self.subgroup_means
            return _average_structures(_compute_ranks(means, 1))
        macro = _average_structures(self.means)
        return macro if scheme == "mean_score" else _compute_ranks(macro, 1)


def _compute_subgroup_means(
    cells: Floats, rules: AggregateRules, patients: Ints | None, subgroups: Sequence[Sequence[int]]
) -> tuple[Floats, Floats | None]:
    """Return `_compute_case_means` of `cells` over all cases, and within `subgroups` (or None)."""
    cases = np.arange(cells.shape[1])[:, None]
    parts = [np.where(np.isin(cases, members), cells, np.nan) for members in subgroups]
    return _compute_case_means(cells, rules, patients), (
        _compute_case_means(np.dstack(parts), rules, patients) if parts else None
    )


def _average_structures(values: Floats) -> Floats:
    """Average over axis 2 (structures), ignoring NaN. An all-NaN slice gives 0."""
    return np.nan_to_num(compute_nan_mean(values, 2))


def _compute_ranks(scores: Floats, axis: int) -> Floats:
    """Rank `scores` ascending along `axis`. Ties share the lowest rank; a NaN makes its slice NaN."""
    rounded, ranks = np.round(scores, _TIE_DECIMALS), np.ones(scores.shape)
    for other in np.split(rounded, scores.shape[axis], axis):
        ranks += other < rounded
    return np.where(np.isnan(scores).any(axis, keepdims=True), np.nan, ranks)


def rank_models(
    models: Sequence[str],
    ranking_inputs: Mapping[str, RankingInputs],
    rules: RankingRules,
    structures: list[str],
    sign: int,
) -> dict[str, Ranking]:
    """Return a ranking by scheme name, for `rules.leading_scheme` and `_COMMON_SCHEMES`.

    `ranking_inputs` are by metric name, with axes in the order of `models` and `structures`. `sign`
    is -1 if higher scores are better, and otherwise 1.
    """
    tie_breaks = [
        _average_structures(ranking_inputs[tie.metric].means)
        if tie.structure == MACRO
        else np.nan_to_num(ranking_inputs[tie.metric].means[:, :, structures.index(tie.structure)])
        for tie in rules.ties
    ]
    rankings = {}
    for scheme in dict.fromkeys([rules.leading_scheme, *_COMMON_SCHEMES]):

        def compute_weighted_score(score_scheme: Scheme) -> Floats:
            scores = [
                ranking_inputs[name].compute_scheme_score(score_scheme) for name in rules.weights
            ]
            return np.average(scores, axis=0, weights=list(rules.weights.values()))

        keys = [ranking_inputs[name].compute_scheme_score(scheme) for name in rules.priority] or [
            compute_weighted_score(scheme)
        ]
        ranks = np.zeros_like(keys[0])
        for key in [*keys, *tie_breaks]:
            ranks = _compute_ranks(ranks * len(models) + _compute_ranks(key, 1), 1)
        is_score = scheme == "mean_score"
        mean_ranks = (compute_weighted_score("aggregate_then_rank") if is_score else keys[0])[0]
        # A metric that no model has a value of changes no rank, but leaves the score undefined.
        has_score = is_score and all(ranking_inputs[name].has_value for name in rules.weights)
        scores = (sign * keys[0][0] + 0.0) if has_score else np.full(len(models), np.nan)
        for name in rules.weights:
            if (has_misses := ranking_inputs[name].has_misses) is not None:
                scores[has_misses] = np.nan
        rankings[str(scheme)] = _build_ranking(models, ranks.astype(int), mean_ranks, scores)
    return rankings


def compute_means_with_draws(
    columns: Floats, rules: AggregateRules, patients: Ints | None
) -> Floats:
    """Return (1 + draws) × column: the means of `columns`, then their bootstrap means."""
    return np.vstack([compute_nan_mean(columns, 0), bootstrap_means(columns, rules, patients)])


def _compute_case_means(cells: Floats, rules: AggregateRules, patients: Ints | None) -> Floats:
    """Average model × case × structure `cells` over cases, to (1 + draws) × model × structure."""
    model_count, case_count, structure_count = cells.shape
    columns = cells.transpose(1, 0, 2).reshape(case_count, -1)
    means = compute_means_with_draws(columns, rules, patients)
    return means.reshape(len(means), model_count, structure_count)


def _build_ranking(
    models: Sequence[str], all_ranks: Ints, mean_ranks: Floats, scores: Floats
) -> Ranking:
    """Summarise (1 + draws) × model `all_ranks` as ranks, 95% intervals and Kendall's tau-b."""
    ranks, bootstrap_ranks = all_ranks[0], all_ranks[1:]
    # Kendall's tau-b is the cosine between two rankings' signs of all pairs.
    first, second = np.triu_indices(len(models), 1)
    int16_ranks = all_ranks.astype(np.int16)
    signs = np.sign(int16_ranks[:, first] - int16_ranks[:, second])
    untied_counts = np.count_nonzero(signs, axis=1)
    is_defined = untied_counts[1:] * untied_counts[0] > 0
    taus = (signs[1:] * signs[0]).sum(axis=1)[is_defined] / np.sqrt(
        untied_counts[1:] * untied_counts[0]
    )[is_defined]
    lows = np.percentile(bootstrap_ranks, 2.5, axis=0, method="lower")
    highs = np.percentile(bootstrap_ranks, 97.5, axis=0, method="higher")
    rank_frequencies = [
        np.bincount(model_ranks, minlength=len(models) + 1)[1:] / len(bootstrap_ranks)
        for model_ranks in bootstrap_ranks.T
    ]
    is_ranked_first = bootstrap_ranks == 1
    tied_first = (is_ranked_first & (is_ranked_first.sum(axis=1, keepdims=True) > 1)).mean(axis=0)
    return Ranking(
        {
            name: to_json_number(np.percentile(taus, percent) if len(taus) else np.nan)
            for name, percent in (("median", 50), ("low", 2.5), ("high", 97.5))
        },
        [
            Rank(
                models[i],
                int(ranks[i]),
                int(lows[i]),
                int(highs[i]),
                rank_frequencies[i].tolist(),
                float(mean_ranks[i]),
                to_json_number(scores[i]) if abs(scores[i]) < _WORST_LOSS / 1e9 else None,
                float(tied_first[i]),
            )
            for i in np.argsort(ranks, kind="stable")
        ],
    )


def list_ranking_metrics(rules: RankingRules) -> list[str]:
    """Return the distinct metric names in the weights, priority and ties of `rules`."""
    return list(dict.fromkeys([*rules.weights, *rules.priority, *(t.metric for t in rules.ties)]))


def resolve_ranking(
    protocol: Protocol, shared_metric_names: list[str], structures: Sequence[str]
) -> tuple[Protocol, list[Finding]]:
    """Complete `protocol.ranking` from its preset or the defaults, using `shared_metric_names`.

    Returns the protocol, unchanged if it sets weights or a priority, and a list with a warning if
    the preset's ranking needs a missing metric or structure.
    """
    configured, findings = protocol.ranking, []
    if configured.weights or configured.priority:
        return protocol, []
    default_metrics = [n for n in ("dice", "hd95") if n in shared_metric_names] or (
        protocol.comparison.metrics or shared_metric_names
    )[:1]
    keys = {"weights": dict.fromkeys(default_metrics, 1.0)}
    if protocol.preset in list_preset_names() and (
        preset_ranking := read_preset(protocol.preset).ranking
    ):
        rules = RankingRules.model_validate(preset_ranking)
        missing_names = [
            name for name in list_ranking_metrics(rules) if name not in shared_metric_names
        ]
        missing_names += [
            t.structure for t in rules.ties if t.structure not in (MACRO, *structures)
        ]
        if missing_names:
            message = (
                f"The ranking is not that of the preset {protocol.preset}, which needs "
                f"{format_list(missing_names)}."
            )
            findings.append(Finding("warning", Code.RANKING, message))
        else:
            keys = preset_ranking
    overrides = configured.model_dump(mode="json", exclude_defaults=True)
    if configured.subgroup:
        overrides["scheme"] = configured.leading_scheme
    return with_keys(protocol, ranking=keys | overrides), findings


def require_rankable(protocol: Protocol, structures: Sequence[str]) -> None:
    """Raise UsageError if `protocol.ranking` is unusable with its metrics or with `structures`."""
    rules = protocol.ranking
    for tie in rules.ties:
        if tie.structure not in (MACRO, *structures):
            hint = format_suggestion(tie.structure, structures)
            raise UsageError(f"ranking.ties: no reference has '{tie.structure}'. {hint}")
    metrics = [protocol.definitions[name] for name in list_ranking_metrics(rules)]
    if rules.subgroup and any(metric.is_cohort for metric in metrics):
        raise UsageError("ranking.subgroup cannot rank by a cohort metric. Remove one of the two.")
    directions_and_units = {(m.better, m.unit) for m in metrics if m.name in rules.weights}
    if rules.scheme == "mean_score" and len(directions_and_units) > 1:
        raise UsageError(
            f"mean_score cannot add up {format_list(rules.weights)}, which differ in unit or direction. "
            "Choose another ranking.scheme."
        )


def list_ranking_subgroups(protocol: Protocol, tables: Sequence[ScoreTable]) -> list[list[int]]:
    """Return the case indices of each subgroup of the column `protocol.ranking.subgroup`.

    The list is empty if that key is unset. Raises `UsageError` if none of `tables` has the column.
    """
    if not (column := protocol.ranking.subgroup):
        return []
    for table in tables:
        if column in table.case_columns:
            return list(group_case_indices(table, column, protocol).values())
    raise UsageError(
        f"ranking.subgroup: the results have no column '{column}'. Score them with a --manifest "
        "that has it."
    )
