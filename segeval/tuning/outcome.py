"""The result of `tune`, as tuning.json holds it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from segeval.errors import SuggestedFix
from segeval.findings import Finding


@dataclass(frozen=True)
class Change:
    """A mean without and with the selected settings; None if it is undefined."""

    before: float | None
    after: float | None


@dataclass(frozen=True)
class RejectedStep:
    """A structure's best step on all cases, whose gain is not significant."""

    postprocess: dict[str, Any]
    gain: float  # on the same cases, and so optimistic
    improved_cases: int
    worsened_cases: int


@dataclass(frozen=True)
class StructureTuning:
    """The steps of one structure, and their held-out effect."""

    postprocess: dict[str, Any]
    metrics: dict[str, Change]
    removed_true_lesions: int
    rejected: RejectedStep | None


@dataclass(frozen=True)
class SourceScore:
    """The held-out macro mean of one model or ensemble, with its post-processing."""

    models: list[str]
    method: str | None
    held_out: float | None


@dataclass(frozen=True)
class TuningSummary:
    """The content of tuning.json."""

    written_by: str
    complete: bool  # every case of every model was scored, and no misreading is suspected
    metric: str
    units: dict[str, str]
    held_out: Change  # the macro mean of `metric`
    change_ci95: list[float | None]  # of `after - before`
    metrics: dict[str, Change]  # the macro mean of each metric
    removed_true_lesions: int
    cases: int
    patients: int
    folds: int
    uses_given_folds: bool
    selected: SourceScore
    sources: list[SourceScore]
    keep_largest_foreground: bool
    structures: dict[str, StructureTuning]


@dataclass(frozen=True)
class Tuning:
    """The summary and the tuned protocol, with the findings and fixes of the raw predictions."""

    summary: TuningSummary
    protocol: dict[str, Any]  # the keys that differ from the defaults
    findings: Sequence[Finding]
    fixes: Sequence[SuggestedFix]

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
        return asdict(self.summary) | {"protocol": self.protocol, "findings": findings}
