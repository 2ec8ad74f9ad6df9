"""Data classes of comparison.json and agreement.json. Field names are stored keys."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isclose
from typing import Any

from segeval.aggregation.summary import FORMAT_VERSION, Interval, OptionalFloat, Verdict
from segeval.findings import Finding
from segeval.protocol.model import Protocol


@dataclass(frozen=True)
class Versions:
    """A study's provenance: software versions by package name."""

    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Study:
    """The fields that a comparison and an agreement study share."""

    format_version: int = FORMAT_VERSION
    cases: int
    unscored: dict[str, int]  # by model
    unaccepted_findings: list[str] | None = None  # codes of suspected misreadings
    structures: list[str]
    metrics: list[str]
    units: dict[str, str]
    findings: list[Finding]
    protocol: Protocol
    provenance: Versions


@dataclass(frozen=True, kw_only=True)
class ModelRow:
    """The statistics of one model, structure and metric."""

    model: str
    structure: str
    metric: str
    n: int
    mean: OptionalFloat  # for a cohort metric, its value
    std: OptionalFloat
    median: OptionalFloat
    q1: OptionalFloat
    q3: OptionalFloat
    runs: int
    std_between_runs: OptionalFloat
    n_missed: int | None = None  # rows that a signed mean omits, in any of the runs
    min: OptionalFloat = None  # with `max`, the range over the cases
    max: OptionalFloat = None


@dataclass(kw_only=True)
class PairRow:
    """The paired comparison of the models `a` and `b` on one structure and metric."""

    a: str
    b: str
    structure: str
    metric: str
    n: int
    mean_a: OptionalFloat
    mean_b: OptionalFloat
    difference: OptionalFloat
    ci_low: OptionalFloat
    ci_high: OptionalFloat
    p: OptionalFloat
    p_holm: OptionalFloat  # `p` after the Holm-Bonferroni correction
    wins_b: int | None  # None for a cohort metric, which has no per-case values
    ties: int | None
    losses_b: int | None
    changed_most: list[tuple[str, float, float]]  # the cases with the largest absolute difference


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The verdict on `b` against `a` in the primary endpoint: two models, or "model" and "raters"."""

    a: str
    b: str
    metric: str
    structure: str
    n: int  # cases
    patients: int  # or cases, if the patients are unknown
    mean_a: OptionalFloat
    mean_b: OptionalFloat
    difference: OptionalFloat  # b − a
    ci95: Interval  # null under five patients, as are `p` and the power
    interval: Interval | None = None  # that of the verdict, if alpha is not 0.05
    p: OptionalFloat
    verdict: str  # a `ClaimVerdict`
    detectable_difference: OptionalFloat
    required_patients: int | None


@dataclass(frozen=True)
class SubgroupComparison:
    """The tests and claims on the cases that have `value` in the column `subgroup`."""

    subgroup: str
    value: str
    cases: int
    pairs: list[PairRow]
    macro_pairs: list[PairRow]
    primary: list[Claim]


@dataclass(frozen=True)
class Rank:
    """One model's rank, and its stability under the bootstrap."""

    model: str
    rank: int
    rank_low: int  # with `rank_high`, the bootstrap interval of `rank`
    rank_high: int
    shares: list[float]  # the fraction of bootstrap draws at each rank, from the first
    mean_rank: OptionalFloat = (
        None  # over the metrics and, depending on the scheme, structures and cases
    )
    score: OptionalFloat = None  # only for the scheme mean_score
    tied_first: OptionalFloat = None  # the fraction of draws in which it ties for the first rank


@dataclass(frozen=True)
class Ranking:
    """The ranks of all models under one scheme."""

    kendall_tau: dict[str, OptionalFloat]  # median, low and high, over the bootstrap rankings
    models: list[Rank]  # best first


@dataclass(frozen=True)
class RankedMeans:
    """The macro averages that were ranked. For a signed metric, those of its absolute value."""

    n: int  # cases
    means: dict[str, OptionalFloat]  # by model
    differs: bool  # whether they include rows that a model's summary.json mean omits
    n_missed: dict[str, int] | None = None  # of a signed metric, by model; fewer rank better


@dataclass(frozen=True, kw_only=True)
class Comparison(Study):
    """The content of comparison.json."""

    runs: dict[str, int]  # by model
    folds: int
    patients: int | None
    tested: list[str]
    models: list[ModelRow]
    macro: dict[str, dict[str, OptionalFloat]]  # by metric and model
    macro_n: dict[str, dict[str, int]] = field(default_factory=dict)
    macro_structures: list[str] | None = None  # those that `macro` averages
    statuses: list[str] | None = None  # the row statuses that occur in any run
    pairs: list[PairRow]
    macro_pairs: list[PairRow] = field(default_factory=list)  # outside Holm's family
    primary: list[Claim] = field(default_factory=list)
    subgroups: list[SubgroupComparison] = field(default_factory=list)
    ranked_by: dict[str, Any]  # its one key is "weights" or "priority"
    ranked_means: dict[str, RankedMeans] = field(default_factory=dict)
    rankings: dict[str, Ranking]  # by scheme; the first is the leaderboard's
    failed_metrics: dict[str, list[str]] | None = None  # by model: cohort metrics that raised
    # By model: how its predictions were read and post-processed.
    model_notes: dict[str, list[str]] = field(default_factory=dict)
    metadata: dict[str, dict[str, str]] | None = None  # by model and key, if any model has some

    @property
    def has_informative_ranking(self) -> bool:
        """True for three or more models. Of two, the claim says all that a ranking could."""
        return len(self.runs) > 2 and bool(self.rankings)

    @property
    def leaderboard(self) -> list[Rank]:
        """The ranks under the first scheme, or an empty list if there is no ranking."""
        return next((ranking.models for ranking in self.rankings.values()), [])


@dataclass(frozen=True, kw_only=True)
class AgreementRow:
    """The statistics of one structure and metric between raters."""

    structure: str
    metric: str
    n: int
    mean: OptionalFloat
    std: OptionalFloat
    median: OptionalFloat
    ci_low: OptionalFloat
    ci_high: OptionalFloat


@dataclass(frozen=True, kw_only=True)
class RaterPair(AgreementRow):
    """The agreement of `rater` with the rater `reference`."""

    reference: str
    rater: str


@dataclass(frozen=True, kw_only=True)
class Ceiling(AgreementRow):
    """The mean agreement between raters, and the range of the per-rater means."""

    rater_min: OptionalFloat
    rater_max: OptionalFloat


@dataclass(frozen=True, kw_only=True)
class ModelAmongRaters:
    """The model and the least agreeing rater, both scored against the other raters."""

    structure: str
    metric: str
    n: int
    model: float
    least_agreeing_rater: str
    rater: float
    advantage: float
    ci_low: OptionalFloat
    ci_high: OptionalFloat
    verdict: str


@dataclass(frozen=True, kw_only=True)
class AgreementSubgroup:
    """An agreement study's statistics in the cases that have `value` in the column `subgroup`."""

    subgroup: str
    value: str
    cases: int
    ceiling: list[Ceiling]
    model: list[ModelAmongRaters] | None
    primary: Claim | None = None


@dataclass(frozen=True)
class SuggestedTolerance:
    """One structure's entry in tolerances.yaml: its reference labels and surface tolerance."""

    reference: list[int | str]
    tolerance_mm: float | None = None


@dataclass(frozen=True, kw_only=True)
class Agreement(Study):
    """The content of agreement.json."""

    complete: bool
    raters: list[str]
    by_patient: bool  # whether the bootstrap resampled patients and not cases
    left_out: int  # the number of excluded cases
    pairs: list[RaterPair]
    ceiling: list[Ceiling]
    model: list[ModelAmongRaters] | None
    tolerances: dict[str, SuggestedTolerance]  # by structure
    primary: Claim | None = None
    subgroups: list[AgreementSubgroup] = field(default_factory=list)
    gates: Verdict | None = None  # of the gates that have a margin


def find_pairs_with_different_means(
    pairs: Iterable[PairRow], models: Iterable[ModelRow]
) -> list[PairRow]:
    """Return the `pairs` whose case count or means differ from their rows in `models`.

    This happens where one model correctly predicts an empty structure and the other does not. Pairs
    with misses are skipped.
    """
    model_rows = {(row.model, row.structure, row.metric): row for row in models}

    def has_different_mean(pair: PairRow, model: str, mean: OptionalFloat) -> bool:
        row = model_rows[model, pair.structure, pair.metric]
        return pair.n > row.n or not isclose(mean or 0, row.mean or 0, abs_tol=1e-12)

    def has_misses(pair: PairRow) -> bool:
        return any(
            model_rows[model, pair.structure, pair.metric].n_missed for model in (pair.a, pair.b)
        )

    return [
        p
        for p in pairs
        if p.n
        and not has_misses(p)
        and (has_different_mean(p, p.a, p.mean_a) or has_different_mean(p, p.b, p.mean_b))
    ]
