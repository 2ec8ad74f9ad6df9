"""The inputs of a detector (`FileSet`, `Resolution`) and its output (`Decision`)."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from pathlib import Path
from typing import Any, TypeAlias

from segeval.dataset.case import Case
from segeval.dataset.nnunet import Dataset
from segeval.dataset.probes import FileProbe
from segeval.errors import SuggestedFix
from segeval.findings import Finding, InputWarning
from segeval.masks.segmentation import Side
from segeval.protocol.labels import BLACK
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.scoring.resolved_protocol import BINARY_FOREGROUND_VALUES, ResolvedProtocol, Validator


class Source(Flag):
    """The origin of the files that are being resolved."""

    REFERENCES = auto()
    RATER = auto()  # a further rater, whose files are mapped onto the references' labels
    MODEL = auto()
    SHARED = auto()  # files that hold both sides, which are separated before either is resolved


@dataclass
class FileSet:
    """The files of one source, probed lazily. It gives no access to another source's files."""

    source: Source
    root: Path | None  # the directory, pattern or file that the user gave; None for arrays
    paths: Sequence[Path]
    probe_files: Callable[[Resolution], Sequence[FileProbe]] = lambda _: ()
    name: str = ""  # of a rater
    alternatives: Sequence[SuggestedFix] = ()  # fixes that select the files differently
    # Fixes that select other files in the same directory as the predictions.
    other_prediction_patterns: Sequence[SuggestedFix] = ()
    probes: tuple[FileProbe, ...] | None = None

    @classmethod
    def create(cls, source: Source, root: Path, cases: Sequence[Case]) -> FileSet:
        """Collect the paths of `cases`: their predictions for a model, and otherwise their references."""
        paths = [case.prediction if source == Source.MODEL else case.reference for case in cases]
        return cls(source, root, [path for path in paths if path])

    @property
    def side(self) -> Side:
        return Side.PREDICTION if self.source == Source.MODEL else Side.REFERENCE

    @property
    def description(self) -> str:
        """The phrase for these files in messages, such as "the predictions"."""
        return f"the masks of {self.name}" if self.name else f"the {self.side}s"

    def get_probes(self, resolution: Resolution) -> tuple[FileProbe, ...]:
        """Return the files' probes. The first call opens the files with `resolution` and caches them."""
        if self.probes is None:
            self.probes = tuple(self.probe_files(resolution))
        return self.probes


@dataclass(frozen=True)
class Decision:
    """The conclusion of one detector.

    A decision may be based on a sample only if every file that could have changed it is then
    rejected: by a validator, by its `header_signature`, or as unreadable. That includes a decision
    to change nothing. Any other decision must set `needs_all_files`.

    Validators are called for the files of both sides, once with the header and once with the
    values.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)  # as "key" or "section.key"
    evidence: Finding | None = None  # the reason for the decision, shown to the user
    validate: Validator | None = None  # rejects a file that contradicts the decision
    validate_sample: Validator | None = None  # rejects a file that the sample did not represent
    facts: Mapping[str, Any] = field(default_factory=dict)  # new values for fields of `Resolution`
    input_warning: InputWarning | None = None
    needs_all_files: bool = False


@dataclass(frozen=True)
class Resolution:
    """The protocol and facts that result from the decisions so far.

    All facts except `reference_names` and `predicted_names` derive from the references alone.
    """

    protocol: Protocol
    length_unit: str
    decisions: tuple[Decision, ...] = ()
    reference_probes: tuple[FileProbe, ...] = ()
    by_name: bool = False  # no structures are declared, and every reference names its masks
    dataset: Dataset | None = None  # the dataset.json that supplied the structures
    has_label_names: bool = False  # a dataset.json named the labels
    is_preset_confirmed: bool = False  # a dataset.json numbers the labels as the preset does
    # The references' label table, even if it is not used to name the structures.
    reference_table: Mapping[int, str] = field(default_factory=dict)
    # The foreground labels of binary references. Empty if all references are empty, and None if
    # there are several structures or declared ones.
    foreground: frozenset[int] | None = None
    reference_names: Mapping[int, str] = field(default_factory=dict)  # for numbered files
    predicted_names: Mapping[int, str] = field(default_factory=dict)  # only for display

    @property
    def may_be_binary(self) -> bool:
        """Return True unless the protocol already says that there are several structures."""
        protocol = self.protocol
        return not (
            protocol.declared_structures
            or self.by_name
            or protocol.ignore_label in BINARY_FOREGROUND_VALUES
            or len(protocol.reference.names or ()) > 1
        )

    def apply(self, decision: Decision) -> Resolution:
        """Return a copy with the settings and facts of `decision` applied."""
        return replace(
            self,
            protocol=_apply_settings(self.protocol, decision.settings),
            decisions=(*self.decisions, decision),
            **decision.facts,
        )

    def build_protocol(self, is_sampled: bool = False) -> ResolvedProtocol:
        """Return the protocol for scoring. `is_sampled` adds each decision's `validate_sample`."""
        validators = [decision.validate for decision in self.decisions]
        validators += [decision.validate_sample for decision in self.decisions if is_sampled]
        return ResolvedProtocol(
            self.protocol,
            self.length_unit,
            self.by_name,
            self.reference_names,
            tuple(filter(None, validators)),
            evidence=tuple(d.evidence for d in self.decisions if d.evidence),
            input_warnings=tuple(d.input_warning for d in self.decisions if d.input_warning),
        )


Detector: TypeAlias = Callable[[FileSet, Resolution], Decision | None]


def _apply_settings(protocol: Protocol, settings: Mapping[str, Any]) -> Protocol:
    """Return `protocol` with `settings`, keyed by "key" or "section.key", applied and validated."""
    keys: dict[str, Any] = {}
    for name, value in settings.items():
        section, _, key = name.partition(".")
        if not key:
            keys[section] = value
            continue
        if section not in keys:
            keys[section] = getattr(protocol, section).model_dump(mode="json", exclude_unset=True)
        keys[section][key] = value
    return with_keys(protocol, **keys) if keys else protocol


def get_labels(probe: FileProbe, protocol: Protocol) -> frozenset[int]:
    """Return the labels that `probe` has once `protocol` has decoded and relabelled it."""
    rules = protocol.get_side_rules(probe.side)
    labels = set(probe.values.labels if probe.values else probe.segment_names)
    has_classes = probe.channel_count > 2 and not (probe.is_time_series or protocol.cases.frames)
    if probe.mask_names and not labels:
        labels = {1}  # a single unnumbered mask is scored as label 1
    elif has_classes and (rules.is_soft or probe.side == Side.REFERENCE):
        labels = {1, 2}
    elif rules.is_soft:
        labels = {1}
    elif rules.colours and probe.colour_counts:
        colours = rules.colours if isinstance(rules.colours, tuple) else probe.colour_counts
        labels = set(colours) - {rules.background or BLACK}
    relabel = rules.relabel or {}
    relabelled = {relabel.get(label, label) for label in labels} - {0, protocol.ignore_label}
    return frozenset(label for label in relabelled if isinstance(label, int))
