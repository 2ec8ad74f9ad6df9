"""The protocol's `gates`, `comparison`, `ranking` and `report` sections. They do not affect scores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from segeval.metrics.metric import CaseMetric, Metric
from segeval.metrics.registry import get_metric
from segeval.section import (
    AnyCase,
    Integer,
    NonNegative,
    Number,
    OneOrMore,
    Positive,
    Section,
    SparseSection,
    Text,
    ensure_list,
)

StructureKind = Literal["large", "medium", "small", "thin"]
Fraction = Annotated[NonNegative, Field(le=1)]


def resolve_metric(name: str, stored: Mapping[str, Metric] | None) -> Metric:
    """Return the metric `name` from the `stored` plug-in descriptions, or else from the registry."""
    return stored[name] if stored and name in stored else get_metric(name)


def _validate_metric_name(name: str, info: ValidationInfo) -> str:
    """Return `name` if it is a known metric. `info.context` holds the stored plug-in descriptions."""
    return resolve_metric(name, info.context).name


MetricName = Annotated[str, AnyCase, AfterValidator(_validate_metric_name)]
Scheme = Literal["aggregate_then_rank", "rank_then_aggregate", "rank_each_mean", "mean_score"]
Count = Annotated[Integer, Field(ge=0)]

EVERY_STRUCTURE, MACRO = "*", "macro"
COUNT_LIMITS = ("max_missed", "max_newly_missed", "max_spurious")
_COHORT_STATISTICS = ("mean", "ci_low", "ci_high", "n")
_UNPAIRED_STATISTICS = ("std", "n", "ci_low", "ci_high", "pooled")


def _reject_trimmed_mean(statistic: Any) -> Any:
    """Return `statistic`, or raise `ValueError` if it is `trimmed_mean`."""
    if statistic == "trimmed_mean":
        raise ValueError(
            "trimmed_mean can hide a miss, so it cannot be a gate. Use mean or median."
        )
    return statistic


class Gate(SparseSection):
    """One entry of `gates`: limits on a metric's statistic, or on counts of missed or spurious cases."""

    metric: MetricName | None = Field(
        None, description="The metric that `min`, `max`, `max_worsening` and `margin` apply to."
    )
    structure: Text = Field(
        EVERY_STRUCTURE,
        description="A structure's name, `'*'` to check each structure that has a value, or "
        "`macro` to check their average.",
    )
    subgroup: Annotated[str, AnyCase] | None = Field(
        None,
        description="A manifest column, such as `site`. The limits must then hold for each of its "
        "values.",
    )
    statistic: Annotated[
        Literal[
            "mean",
            "median",
            "q1",
            "q3",
            "min",
            "max",
            "worst",
            "std",
            "n",
            "ci_low",
            "ci_high",
            "pooled",
        ],
        BeforeValidator(_reject_trimmed_mean),
        AnyCase,
    ] = Field(
        "mean",
        description="The statistic over cases that is checked. `worst` is the worst case's value. "
        "For a cohort metric, `mean` stands for its value.",
    )
    min: Number | None = Field(None, description="The statistic must be at least this.")
    max: Number | None = Field(None, description="The statistic must be at most this.")
    max_worsening: NonNegative | None = Field(
        None,
        description="How much worse than in `--baseline` the statistic may be, in the metric's "
        "unit. With `statistic: worst`, the limit applies to each case's change.",
    )
    margin: Positive | None = Field(
        None,
        description="Requires [non-inferiority](gates.md#non-inferiority) to `--baseline` or, in "
        "`agreement`, to the raters. In the metric's unit.",
    )
    max_missed: Count | None = Field(
        None, description="In how many cases the structure may be missed."
    )
    max_newly_missed: Count | None = Field(
        None,
        description="In how many cases the structure may be missed although `--baseline` found it.",
    )
    max_spurious: Count | None = Field(
        None,
        description="In how many cases the structure may be predicted although the reference lacks "
        "it.",
    )

    @model_validator(mode="after")
    def _validate_limits(self, info: ValidationInfo) -> Gate:
        """Raise `ValueError` unless the gate has a limit and its keys are consistent."""
        has_metric_limit = any(
            limit is not None for limit in (self.min, self.max, self.max_worsening, self.margin)
        )
        if not has_metric_limit and all(getattr(self, key) is None for key in COUNT_LIMITS):
            raise ValueError(
                f"a gate needs a limit: min, max, max_worsening, margin, {', '.join(COUNT_LIMITS)}."
            )
        if has_metric_limit and not self.metric:
            raise ValueError("min, max, max_worsening and margin need a metric.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}, so nothing could pass.")
        if self.max_worsening is not None and self.statistic in _UNPAIRED_STATISTICS:
            raise ValueError(
                f"max_worsening cannot be combined with {self.statistic}. Use mean, median or worst."
            )
        if self.margin and self.statistic != "mean":
            raise ValueError(f"margin tests the mean, not {self.statistic}. Leave statistic out.")
        if self.metric:
            self._validate_for_metric(resolve_metric(self.metric, info.context))
        return self

    def _validate_for_metric(self, metric: Metric) -> None:
        """Raise `ValueError` if the limits or the statistic cannot apply to `metric`."""
        limits = [limit or 0 for limit in (self.min, self.max, self.max_worsening)]
        is_too_large = max(limits) > 1 or (metric.is_fraction and (self.margin or 0) >= 1)
        if metric.range[1] == 1 and self.statistic != "n" and is_too_large:
            range_text = "runs from 0 to 1" if metric.is_fraction else "is at most 1"
            raise ValueError(f"{metric.name} {range_text}. Write 0.9 for 90%.")
        if self.margin and metric.better == "nearer zero":
            raise ValueError(
                f"{metric.name} is signed, so margin cannot apply. Use max_worsening, or a metric "
                "such as dice or hd95."
            )
        if metric.is_cohort and self.statistic not in _COHORT_STATISTICS:
            raise ValueError(
                f"{metric.name} has one value for the cohort, so it has no {self.statistic}. Leave "
                "statistic out, or use ci_low or ci_high."
            )
        if self.statistic == "pooled" and isinstance(metric, CaseMetric) and not metric.from_counts:
            raise ValueError(f"{metric.name} is not made of voxel counts, so it cannot be pooled.")

    @property
    def needs_baseline(self) -> bool:
        """True if a limit is relative to the results given with --baseline."""
        limits = self.max_worsening, self.margin, self.max_newly_missed
        return any(limit is not None for limit in limits)


class Endpoint(Section):
    """`comparison.primary`: the one mean on which a claim is made."""

    metric: MetricName | None = Field(
        None,
        description="The endpoint's metric. Omitted: `dice` if it is scored, or else the first "
        "ranked metric.",
    )
    structure: Text = Field(
        MACRO, description="The endpoint's structure, or `macro` for the average over structures."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        """Expand a bare metric name to `{"metric": name}`."""
        return {"metric": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_metric(self, info: ValidationInfo) -> Endpoint:
        """Raise `ValueError` for a signed metric, whose mean omits misses and lets errors cancel."""
        if self.metric and resolve_metric(self.metric, info.context).better == "nearer zero":
            raise ValueError(
                f"{self.metric} is signed, so a higher mean is neither better nor worse. Choose a "
                "metric such as dice or hd95."
            )
        return self


class ComparisonRules(Section):
    """The `comparison` section: the claim and the significance tests between models."""

    baseline: Text | None = Field(
        None,
        description="The model that the others are tested against. Omitted: all pairs are tested.",
    )
    primary: Endpoint = Field(
        Endpoint.model_construct(),
        description="The endpoint of the [claim](comparing.md#the-claim).",
    )
    margin: Positive | None = Field(
        None,
        description="The non-inferiority margin, in the primary metric's unit.",
    )
    metrics: Annotated[tuple[MetricName, ...], OneOrMore] = Field(
        (),
        description="The metrics that `compare` tests. Omitted: every metric that all results "
        "have.",
    )
    family: Annotated[Literal["all", "metric", "structure_and_metric"], AnyCase] = Field(
        "all",
        description="Which tests Holm's correction covers together: all, those of one metric, or "
        "those of one structure and metric.",
    )
    alpha: Annotated[Positive, Field(lt=1)] = Field(0.05, description="The significance level.")

    @model_validator(mode="after")
    def _validate_margin(self, info: ValidationInfo) -> ComparisonRules:
        """Raise `ValueError` if `margin` spans the whole range of the primary metric."""
        metric = resolve_metric(self.primary.metric or "dice", info.context)
        if self.margin and metric.is_fraction and self.margin >= 1:
            raise ValueError(
                f"margin is in the unit of {metric.name}, which runs from 0 to 1. Write 0.02 for 2 "
                "points, or set primary.metric."
            )
        return self


def _parse_tie_breaks(value: Any) -> Any:
    """Return `value` as a list in which each metric name is expanded to `{"metric": name}`."""
    return [{"metric": entry} if isinstance(entry, str) else entry for entry in ensure_list(value)]


class TieBreak(Section):
    """One entry of `ranking.ties`."""

    metric: MetricName = Field(
        description="The model with the better mean of this metric wins the tie."
    )
    structure: Text = Field(MACRO, description="The structure whose mean breaks the tie.")


class RankingRules(Section):
    """The `ranking` section: how models are ordered on the leaderboard."""

    priority: Annotated[tuple[MetricName, ...], OneOrMore] = Field(
        (), description="Rank by the first metric, and break ties by the next."
    )
    weights: dict[MetricName, Positive] = Field(
        {},
        description="The weight of each metric's rank, as in `{nsd: 2, dice: 1}`. Without this or "
        "`priority`, a challenge's preset gives the ranking, or else `dice` and `hd95` "
        "weigh equally.",
    )
    scheme: Annotated[Scheme, AnyCase] | None = Field(
        None,
        description="How scores become [ranks](comparing.md#ranking). Omitted: the preset's "
        "scheme, or else `aggregate_then_rank`.",
    )
    subgroup: Annotated[str, AnyCase] | None = Field(
        None,
        description="A manifest column. Models are ranked for each of its values, under the scheme "
        "`rank_each_mean`.",
    )
    ties: Annotated[tuple[TieBreak, ...], BeforeValidator(_parse_tie_breaks)] = Field(
        (), description="The tie-breakers in order. Each is a metric's name, or has the keys below."
    )

    @property
    def leading_scheme(self) -> Scheme:
        """The leaderboard's scheme: `scheme` if set, and otherwise a default that suits `subgroup`."""
        return self.scheme or ("rank_each_mean" if self.subgroup else "aggregate_then_rank")

    @model_validator(mode="after")
    def _validate_scheme(self) -> RankingRules:
        """Raise `ValueError` if `priority`, `weights`, `subgroup` and `scheme` conflict."""
        if self.priority and self.weights:
            raise ValueError("give priority or weights, not both.")
        if self.priority and self.scheme == "mean_score":
            raise ValueError("mean_score needs weights, not a priority.")
        if self.subgroup and self.leading_scheme != "rank_each_mean":
            raise ValueError("subgroup goes with scheme: rank_each_mean.")
        return self


class DiceLimits(Section):
    """The lowest Dice that the report rates as good, by structure kind."""

    large: Fraction = 0.90
    medium: Fraction = 0.80
    small: Fraction = 0.65
    thin: Fraction = 0.55


class DistanceLimits(Section):
    """The highest HD95 in mm that the report rates as good, by structure kind."""

    large: Positive = 10.0
    medium: Positive = 6.0
    small: Positive = 5.0
    thin: Positive = 4.0


class ReportRules(Section):
    """The `report` section: the limits by which the report rates scores."""

    kinds: dict[str, Annotated[StructureKind, AnyCase]] = Field(
        {},
        description="The kind of each structure, as in `{tumour: small}`, which selects the limits "
        "below. Other structures are classified by their median reference volume.",
    )
    min_dice: DiceLimits = Field(
        DiceLimits.model_construct(),
        description="For each kind, the lowest Dice that the [report](report.md) rates as good.",
    )
    max_hd95_mm: DistanceLimits = Field(
        DistanceLimits.model_construct(),
        description="For each kind, the highest HD95 that the report rates as good.",
    )
    max_volume_error: Positive = Field(
        0.1, description="The report marks relative volume errors above this."
    )
