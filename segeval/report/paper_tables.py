"""The formatted tables of a comparison and of an agreement study."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from segeval.aggregation.formatting import (
    format_interval,
    format_metric_title,
    format_quantity,
    format_value,
)
from segeval.errors import format_list
from segeval.metrics.metric import Metric
from segeval.report import methods
from segeval.report.markup import PaperTable
from segeval.results.studies import (
    Agreement,
    Ceiling,
    Comparison,
    ModelRow,
    PairRow,
    Rank,
    find_pairs_with_different_means,
)

_MAX_DESCRIBED_TIES = 3
_EXTRA_CASES_TEXT = (
    "cases in which only another model predicts a structure that the reference lacks; "
    "a model that correctly omits it gets the best value"
)


def _format_sample_sizes(sizes: Sequence[int]) -> str:
    """Return `sizes` joined by "/", or one number if all are equal."""
    return "/".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))


def build_model_tables(study: Comparison, metrics: list[str]) -> list[PaperTable]:
    """Return a table per metric, with a row for each structure and a column for each model."""
    has_runs, tables = max(study.runs.values()) > 1, []
    rows = {(row.metric, row.structure, row.model): row for row in study.models}
    for name in metrics:
        metric, body = study.protocol.definitions[name], []
        for structure in study.structures:
            model_rows = [rows[name, structure, model] for model in study.runs]
            cells = [
                _format_mean_std(row, metric) + _format_misses(row.n_missed) for row in model_rows
            ]
            if has_runs:
                cells = [
                    f"{cell} [{format_value(r.std_between_runs, metric)}]"
                    for cell, r in zip(cells, model_rows, strict=True)
                ]
            body.append([structure, _format_sample_sizes([row.n for row in model_rows]), *cells])
        if len(body) > 1:
            sizes = _format_sample_sizes(list(study.macro_n.get(name, {}).values()))
            body.append(
                [
                    "macro",
                    sizes,
                    *(format_value(value, metric) for value in study.macro[name].values()),
                ]
            )
        description = (
            "each model's value"
            if metric.is_cohort
            else "each model's own mean ± standard deviation"
        )
        run_std_text = ", and in brackets the standard deviation between runs" if has_runs else ""
        caption = (
            f"{format_metric_title(name, study.units)}: {description} over n cases{run_std_text}."
        )
        if any(row.n_missed for row in study.models if row.metric == name):
            caption += " A missed row has no value, and is not in n."
        caption += methods.describe_unscored_counts(study.unscored)
        tables.append(PaperTable(caption, ["structure", "n", *study.runs], body))
    return tables


def _format_misses(miss_count: int | None) -> str:
    return f" ({miss_count:,} missed)" if miss_count else ""


def _format_mean_std(row: ModelRow | Ceiling, metric: Metric) -> str:
    return format_value(row.mean, metric) + (
        "" if row.std is None else f" ± {format_value(row.std, metric)}"
    )


def orient_pairs(study: Comparison) -> Comparison:
    """Return `study` with each difference in the direction of its claim.

    Without a claim, it is the better-ranked model minus the other, or a model minus the baseline.
    """
    ranks = {row.model: index for index, row in enumerate(study.leaderboard)}
    claimed_pairs = {(claim.a, claim.b) for claim in study.primary}

    def is_reversed(a: str, b: str) -> bool:
        if (a, b) in claimed_pairs or a == study.protocol.comparison.baseline:
            return False
        return (b, a) in claimed_pairs or ranks[a] < ranks[b]

    def orient_rows(rows: Iterable[PairRow]) -> list[PairRow]:
        return [_swap_models(row) if is_reversed(row.a, row.b) else row for row in rows]

    return replace(
        study, pairs=orient_rows(study.pairs), macro_pairs=orient_rows(study.macro_pairs)
    )


def _swap_models(row: PairRow) -> PairRow:
    """Return `row` with `a` and `b` exchanged."""
    difference, ci_low, ci_high = (
        value and -value for value in (row.difference, row.ci_high, row.ci_low)
    )
    return replace(
        row,
        a=row.b,
        b=row.a,
        mean_a=row.mean_b,
        mean_b=row.mean_a,
        difference=difference,
        ci_low=ci_low,
        ci_high=ci_high,
        wins_b=row.losses_b,
        losses_b=row.wins_b,
        changed_most=[(case, value_b, value_a) for case, value_a, value_b in row.changed_most],
    )


def list_significant_pairs(study: Comparison) -> list[PairRow]:
    """Return the pairs whose Holm-adjusted p-value is at most `comparison.alpha`."""
    return [
        row
        for row in study.pairs
        if row.p_holm is not None and row.p_holm <= study.protocol.comparison.alpha
    ]


def build_difference_table(study: Comparison, pairs: Iterable[PairRow]) -> PaperTable:
    """Return the table of differences, wins and p-values for the `pairs` with any cases."""
    pairs = [row for row in pairs if row.n]
    extended_row_ids, rows = set(map(id, find_pairs_with_different_means(pairs, study.models))), []
    for row in pairs:
        rows.append(
            [
                f"{row.b} − {row.a}",
                row.structure,
                format_metric_title(row.metric, study.units),
                f"{row.n}*" if id(row) in extended_row_ids else str(row.n),
                format_interval(
                    row.difference, row.ci_low, row.ci_high, study.protocol.definitions[row.metric]
                ),
                "–" if row.ties is None else f"{row.wins_b}/{row.ties}/{row.losses_b}",
                "–" if row.p_holm is None else f"{row.p_holm:.2g}",
            ]
        )
    caption = (
        "Secondary results: mean paired differences with 95% bootstrap intervals. W/T/L counts the cases "
        "that the first-named model wins, ties and loses. p is from paired tests "
        f"({methods.describe_test_family(study)}). p and the interval can disagree: p asks whether one "
        "model usually wins, by ranks and after correction, and the interval is of the mean, which a few "
        f"large differences can decide.{methods.describe_unscored_counts(study.unscored)}"
    )
    compared = {(row.metric, row.structure) for row in pairs}
    if any(row.n_missed and (row.metric, row.structure) in compared for row in study.models):
        caption += " In a signed metric, a missed row is a loss and is not in n."
    if extended_row_ids:
        caption += f" * n includes {_EXTRA_CASES_TEXT}."
    return PaperTable(
        caption, ["models", "structure", "metric", "n", "difference", "W/T/L", "p (Holm)"], rows, 3
    )


def build_ranking_table(study: Comparison) -> PaperTable:
    """Return the leaderboard: each model's rank under each scheme, and its macro averages."""
    rankings, ranked, definitions = study.rankings, study.ranked_means, study.protocol.definitions
    cells = [
        {m.model: f"{m.rank} ({m.rank_low}–{m.rank_high})" for m in r.models}
        for r in rankings.values()
    ]
    is_score = study.protocol.ranking.scheme == "mean_score"
    rows = [
        [
            row.model,
            cells[0][row.model],
            format_value(row.score, definitions[next(iter(ranked))] if ranked else None)
            if is_score
            else f"{row.mean_rank or row.rank:.2f}",
            *(scheme[row.model] for scheme in cells[1:]),
            *(
                format_value(ranked_means.means[row.model], definitions[m])
                + _format_misses((ranked_means.n_missed or {}).get(row.model))
                for m, ranked_means in ranked.items()
            ),
        ]
        for row in study.leaderboard
    ]
    taus = [ranking.kendall_tau for ranking in rankings.values()]
    rows.append(
        [
            "Kendall's tau",
            *(format_interval(t["median"], t["low"], t["high"]) for t in taus),
            *[""] * len(ranked),
        ]
    )
    header = ["model", *(scheme.replace("_", " ") for scheme in rankings)]
    header.insert(2, "its score" if is_score else "its mean rank")
    rows[-1].insert(2, "")
    for name, ranked_means in ranked.items():
        size = "size of " if definitions[name].better == "nearer zero" else ""
        header.append(f"{size}{format_metric_title(name, study.units)}, n={ranked_means.n}")
    caption = (
        f"Ranks {methods.describe_ranking_criteria(study)} over {study.cases} cases, with 95% "
        "bootstrap intervals. Kendall's tau is the median correlation between this ranking "
        "and those of the bootstrap samples."
        f"{methods.describe_unscored_counts(study.unscored)}"
    )
    if ranked:
        caption += (
            " Each metric column is the mean over structures, on the same cases for all models."
        )
    if any(ranked_means.differs for ranked_means in ranked.values()):
        caption += f" Unlike a model's own mean, it includes {_EXTRA_CASES_TEXT}."
    if any(any((ranked_means.n_missed or {}).values()) for ranked_means in ranked.values()):
        caption += (
            " For a signed metric, the model with fewer misses ranks better, whatever its mean."
        )
    return PaperTable(caption + _describe_ties(study), header, rows)


def _describe_ties(study: Comparison) -> str:
    """Return a sentence, after a space, for each of the best ranks that models share."""
    by_rank: dict[int, list[str]] = {}
    for row in study.leaderboard:
        by_rank.setdefault(row.rank, []).append(row.model)
    sentences = [
        f" Tied at rank {rank}: {format_list(models)}."
        for rank, models in by_rank.items()
        if models[1:]
    ]
    return "".join(sentences[:_MAX_DESCRIBED_TIES])


def describe_first_rank(row: Rank) -> str:
    """Return how often `row.model` is first in the bootstrap, with ties counted separately."""
    if row.tied_first is None:  # format versions 1 and 2 did not store it
        return f"{row.model} is first or tied for first in {row.shares[0]:.0%} of the resampled cohorts."
    if not row.tied_first:
        return f"{row.model} is first in {row.shares[0]:.0%} of the resampled cohorts."
    return (
        f"{row.model} is first alone in {max(row.shares[0] - row.tied_first, 0):.0%} of the resampled "
        f"cohorts, and tied for first in {row.tied_first:.0%}."
    )


def build_ceiling_table(study: Agreement, metrics: list[str]) -> PaperTable:
    """Return the table of inter-rater `metrics` and suggested tolerances, by structure."""
    rows = {(row.structure, row.metric): row for row in study.ceiling}
    definitions = study.protocol.definitions
    body = []
    for name in study.structures:
        tolerance = study.tolerances[name].tolerance_mm if name in study.tolerances else None
        body.append(
            [
                name,
                _format_sample_sizes([rows[name, metric].n for metric in metrics]),
                *(_format_mean_std(rows[name, metric], definitions[metric]) for metric in metrics),
                "–" if tolerance is None else format_quantity(tolerance),
            ]
        )
    header = [
        "structure",
        "n",
        *(format_metric_title(m, study.units) for m in metrics),
        f"suggested tolerance ({study.units['length']})",
    ]
    caption = "Agreement between raters, averaged over their pairs: mean ± standard deviation over n cases."
    if "nsd" in metrics:
        caption += " NSD is at the protocol's tolerance, not the suggested one."
    return PaperTable(caption + methods.describe_incomplete_cases(study), header, body)


def build_model_rater_table(study: Agreement, metrics: list[str]) -> PaperTable:
    """Return the table that compares the model with the least agreeing rater in `metrics`."""
    rows = [
        [
            row.structure,
            format_metric_title(row.metric, study.units),
            row.verdict,
            str(row.n),
            format_value(row.model, metric),
            format_value(row.rater, metric),
            format_interval(row.advantage, row.ci_low, row.ci_high, metric),
        ]
        for row in study.model or ()
        if row.metric in metrics
        for metric in [study.protocol.definitions[row.metric]]
    ]
    caption = (
        "Secondary results, by a more lenient standard than the raters' mean: the model and the "
        "rater who agrees least with the others, both scored against the other "
        "raters on the same cases. Advantage: how much better the model is, with a 95% bootstrap "
        "interval. Within: the model is at least as good. Worse: the whole interval is "
        f"below 0.{methods.describe_unscored_counts(study.unscored)}"
    )
    return PaperTable(
        caption, ["structure", "metric", "verdict", "n", "model", "rater", "advantage"], rows, 3
    )
