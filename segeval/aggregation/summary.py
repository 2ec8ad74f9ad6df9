"""Data classes of a run's summary.

`storage/codec.py` writes them to summary.json, so field names are stored keys. A field whose
default is None is omitted while it is None.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

from segeval.findings import Finding
from segeval.masks.segmentation import Label
from segeval.protocol.model import Protocol
from segeval.scoring.reference import Grid

FORMAT_VERSION = 3
MAX_LISTED_CASES = 3  # cases named in the message of a failed gate

OptionalFloat: TypeAlias = float | None  # None where undefined
Interval: TypeAlias = tuple[OptionalFloat, OptionalFloat]


@dataclass(frozen=True)
class CaseChange:
    """One case's value in the baseline, or among the raters, and in the result."""

    case: str
    baseline: float
    result: float


@dataclass(frozen=True)
class Check:
    """The result of checking one gate limit on one structure."""

    structure: str
    measure: str  # what `value` is, as shown in messages
    value: float | None
    relation: str  # "at least", "at most" or "below"
    limit: float
    passed: bool
    cases: list[tuple[str, float | None]]  # if it failed, the worst cases and their values
    n: int | None = None  # the number of cases in a metric's value
    obstacle: str | None = None  # why it could not be checked
    message: str = ""  # the outcome as a sentence; see analysis/messages.py
    subgroup: str | None = None  # the column whose `subgroup_value` selects the cases
    subgroup_value: str | None = None
    baseline: OptionalFloat = None  # with `result`, the statistics that a relative limit compares
    result: OptionalFloat = None
    interval: Interval | None = None  # of `result` − `baseline`, for a margin
    case_changes: list[CaseChange] = field(default_factory=list)  # both values of `cases`

    @property
    def subgroup_text(self) -> str:
        """The subgroup as " in site A", or "" for the whole cohort."""
        return f" in {self.subgroup} {self.subgroup_value or '(none)'}" if self.subgroup else ""

    @property
    def name(self) -> str:
        return f"{self.measure} {self.relation} {self.limit:g}{self.subgroup_text}"


@dataclass(frozen=True)
class Verdict:
    """The result of all gates on one run."""

    passed: bool  # every check passed
    complete: bool  # no case is unscored or excluded, and no misreading is unaccepted
    checks: list[Check]

    @classmethod
    def from_checks(cls, checks: list[Check], complete: bool) -> Verdict:
        """Return the verdict that passes if all `checks` do."""
        return cls(all(check.passed for check in checks), complete, checks)

    def to_dict(self) -> dict[str, Any]:
        """Return the `gates` entry of summary.json, which `segeval gate --json` prints.

        Its keys are `passed`, `complete` and `checks`, a list with one dict per check.
        """
        encoded: dict[str, Any] = json.loads(json.dumps(asdict(self)))  # tuples become lists
        return encoded


@dataclass  # not frozen, which would triple the construction time of thousands of instances
class Statistics:
    """Descriptive statistics of one metric on one structure, over the cases."""

    n: int  # cases with a value
    mean: OptionalFloat
    std: OptionalFloat
    median: OptionalFloat
    q1: OptionalFloat
    q3: OptionalFloat
    min: OptionalFloat
    max: OptionalFloat
    ci95: Interval  # of the mean


@dataclass
class DistanceStatistics(Statistics):
    """`Statistics` of a distance metric."""

    trimmed_mean: OptionalFloat  # without the values above `aggregate.trim_percentile`
    n_trimmed: int  # values that `trimmed_mean` omits


@dataclass
class SignedStatistics(Statistics):
    """`Statistics` of a signed metric, such as a volume difference."""

    n_missed: int  # rows that the statistics omit; see `misses.find_misses`


MetricStatistics: TypeAlias = DistanceStatistics | SignedStatistics | Statistics


@dataclass(frozen=True)
class Estimate:
    """A cohort metric's value or a case metric's mean, with its 95% interval and case count."""

    value: OptionalFloat
    ci95: Interval
    n: int
    n_missed: int | None = None  # rows that a signed mean omits, or that leave `value` undefined


def get_miss_count(statistics: Statistics) -> int | None:
    """Return `statistics.n_missed`, or None if the metric is not signed."""
    return statistics.n_missed if isinstance(statistics, SignedStatistics) else None


@dataclass  # not frozen, as for `Statistics`
class StructureSummary:
    """All statistics of one structure."""

    counts: dict[str, int]  # rows, by status
    metrics: dict[str, MetricStatistics]  # by case metric
    pooled: dict[str, OptionalFloat]  # metrics of the voxel counts summed over all cases
    tolerance_mm: float
    in_macro: bool  # whether the macro average includes it
    cohort: dict[str, Estimate] | None = None  # by cohort metric

    def get_estimate(self, metric: str) -> Estimate:
        """Return the mean of `metric` or, for a cohort metric, its value."""
        if stats := self.metrics.get(metric):
            return Estimate(stats.mean, stats.ci95, stats.n, get_miss_count(stats))
        return (self.cohort or {})[metric]


@dataclass(frozen=True, kw_only=True)
class Means:
    """The statistics of a set of cases, by structure and averaged over the structures."""

    structures: dict[str, StructureSummary]
    macro: dict[str, OptionalFloat]  # by metric: the mean over the structures
    macro_n: dict[str, int] = field(default_factory=dict)  # cases with a value in `macro`
    macro_n_missed: dict[str, int] | None = None  # by signed metric
    micro: dict[
        str, OptionalFloat
    ]  # metrics of the voxel counts summed over all cases and structures


@dataclass(frozen=True)
class CaseCounts:
    """The number of cases, by outcome."""

    total: int
    scored: int
    missing: int
    error: int
    left_out: int | None = None  # excluded by `cases.only`, and not counted in `total`


@dataclass(frozen=True)
class ClassSummary:
    """The cohort's confusion matrix, and the accuracies over all classes."""

    mean: dict[str, OptionalFloat]  # by accuracy: the mean over the cases
    pooled: dict[str, OptionalFloat]  # by accuracy: its value on the summed matrix
    confusion: dict[str, dict[str, int]]  # voxels, by reference class and predicted class
    n: dict[str, int] = field(default_factory=dict)  # cases in each `mean`


@dataclass(frozen=True)
class SizeClass:
    """Lesion recall in one volume bin."""

    from_ml: float
    below_ml: OptionalFloat  # None for the last bin
    n: int  # reference lesions
    found: int  # those that were detected
    recall: OptionalFloat


@dataclass(frozen=True)
class FalseLesions:
    """False-positive lesions in a set of cases."""

    cases: int
    cases_with_any: int
    per_case: OptionalFloat


@dataclass(frozen=True)
class LesionSummary:
    """Lesion detection for one structure, with lesion counts pooled over the cases."""

    tp: int
    fp: int
    fn: int
    precision: OptionalFloat
    recall: OptionalFloat
    f1: OptionalFloat
    recall_by_size: list[SizeClass]
    false_positives: dict[str, FalseLesions]  # with_reference and empty_reference


@dataclass(frozen=True, kw_only=True)
class Group(Means):
    """The statistics of one subgroup of the cases."""

    cases: int
    macro_ci95: dict[str, Interval] | None = None  # by metric
    lesions: dict[str, LesionSummary] | None = None

    def get_macro_interval(self, metric: str) -> Interval:
        """Return the 95% interval of `macro[metric]`, which earlier versions did not store."""
        return (self.macro_ci95 or {}).get(metric, (None, None))


@dataclass(frozen=True)
class VariantMeans:
    """Means without intervals, for one sweep threshold or one rater."""

    structures: dict[str, dict[str, OptionalFloat]]  # by structure and metric
    macro: dict[str, OptionalFloat]
    n: dict[str, dict[str, int]] = field(default_factory=dict)  # cases in each mean
    macro_n: dict[str, int] = field(default_factory=dict)
    n_missed: dict[str, dict[str, int]] | None = None  # by structure and signed metric
    macro_n_missed: dict[str, int] | None = None


@dataclass(frozen=True, kw_only=True)
class SweepStep(VariantMeans):
    """The means at one probability threshold."""

    threshold: float
    false_lesions: dict[str, OptionalFloat] | None = None  # per case, by structure


@dataclass(frozen=True)
class RawStructure:
    """The statistics of one structure before post-processing."""

    metrics: dict[str, MetricStatistics]
    removed_true_lesions: int
    in_macro: bool


@dataclass(frozen=True)
class RawSummary:
    """The cohort's statistics before post-processing."""

    structures: dict[str, RawStructure]
    macro: dict[str, OptionalFloat]
    macro_n: dict[str, int] = field(default_factory=dict)
    macro_n_missed: dict[str, int] | None = None


@dataclass(frozen=True)
class InputFile:
    """An input's redacted path, and its content hash if it was readable."""

    path: str
    sha256: str | None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The software, protocol and inputs that produced a summary."""

    versions: dict[str, str]
    protocol_hash: str
    scores_hash: str
    predictions: str | None = None
    references: str | None = None
    by_name: bool = False  # whether masks were matched by name and not by label value
    reference_names: dict[int, str] | None = None
    rater_settings: dict[str, dict[str, Any]] | None = None  # keys of `reference` that differ
    inputs: dict[str, dict[str, InputFile | None]] | None = None  # by case and side
    structure_rows: dict[str, str]  # `CohortLabels.row_names`, where the two names differ
    reference_fingerprints: dict[str, str | None]  # by case; None if the reference was unreadable
    grids: dict[str, Grid] = field(default_factory=dict)  # by case


@dataclass(frozen=True, kw_only=True)
class Summary(Means):
    """The content of summary.json."""

    format_version: int = FORMAT_VERSION
    complete: bool  # every case was scored, and no cohort metric raised
    cases: CaseCounts
    unscored: list[str] = field(default_factory=list)  # cases that are missing or have an error
    left_out: list[str] | None = None  # cases that `cases.only` excluded
    failed_metrics: dict[str, list[str]] | None = None  # cohort metric → structures it raised on
    groups: dict[str, dict[str, Group]] | None = None  # by subgroup column and value
    classes: ClassSummary | None = None
    lesions: dict[str, LesionSummary] | None = None  # by structure
    sweep: list[SweepStep] | None = None
    raters: dict[str, VariantMeans] | None = None  # by rater
    raw: RawSummary | None = None
    has_matching: bool | None = None  # a side names its masks, so there is a matching.csv
    unused_labels: list[Label] = field(default_factory=list)  # of the references, in no structure
    suspected_misreadings: list[str] | None = None  # finding codes, accepted or not
    findings: list[Finding]
    units: dict[str, str]  # by column, plus the key `length`
    protocol: Protocol
    provenance: Provenance
    gates: Verdict | None = None
    skipped_gates: int | None = None  # the number of gates that --no-gates skipped

    @property
    def unaccepted_findings(self) -> list[str]:
        """The codes of the suspected misreadings that are not in `accept_findings`."""
        accepted = self.protocol.accept_findings
        return [code for code in self.suspected_misreadings or () if code not in accepted]

    def list_statuses(self) -> list[str]:
        """List the statuses that at least one row has."""
        counts = [structure.counts for structure in self.structures.values()]
        return sorted({status for entry in counts for status, count in entry.items() if count})

    @property
    def length_unit(self) -> str:
        return self.units["length"]
