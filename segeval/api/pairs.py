"""In-process scoring of one pair of arrays, images or files, with the same pipeline as a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from segeval.autoconfig.decision import Resolution, get_labels
from segeval.autoconfig.geometry import MIXED_UNITS_MESSAGE
from segeval.autoconfig.pairs import ResolvedPair, resolve_pair, resolve_probes
from segeval.dataset.memory_case import MemoryCase
from segeval.diagnostics.case import compute_case_diagnostics
from segeval.errors import InputError, UsageError, format_list
from segeval.masks.segmentation import Segmentation, Side, normalize_name
from segeval.metrics.intermediates import COUNTS, LESIONS, SOFT_SUMS
from segeval.protocol.loading import with_values
from segeval.protocol.model import Protocol
from segeval.protocol.parts import compute_scoring_hash, describe_key_differences, flatten_keys
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.resolved_protocol import BINARY_NAME, ResolvedProtocol
from segeval.scoring.scorer import MAX_BATCHED_VOXELS, score_aligned_cases
from segeval.scoring.scores import CaseScores, Rows
from segeval.section import Part


class ScoredPair(NamedTuple):
    """The scores of one case, with the settings that were inferred from that case alone."""

    scores: CaseScores
    resolved_protocol: ResolvedProtocol  # for a cohort of this pair alone
    resolved: ResolvedPair
    source: tuple[str, bytes] | None = None  # the file and the affine of a MetaTensor


class ReadPair(NamedTuple):
    """One case as masks, which no longer refer to its input arrays."""

    aligned_case: AlignedCase
    sweep: dict[float, AlignedCase]
    stored_prediction: Segmentation  # before alignment
    resolved: ResolvedPair


def read_pair(case: MemoryCase, protocol: Protocol) -> ReadPair:
    """Run-length encode both sides of `case`."""
    if not case.has_spacing and _needs_no_spacing(protocol):
        protocol = with_values(protocol, "geometry", spacing="voxel")
    reader, resolved = resolve_pair(case, protocol)
    aligned_case = reader.aligned_case
    return ReadPair(
        aligned_case, reader.build_sweep_cases(), reader.prediction.segmentation, resolved
    )


def group_small_pairs(pairs: Sequence[ReadPair]) -> list[list[ReadPair]]:
    """Group consecutive `pairs` that are small and have equal protocols, for `score_pairs`."""
    groups: list[list[ReadPair]] = []
    protocol = None  # of the last group, if that takes further pairs
    for pair in pairs:
        is_small = prod(pair.aligned_case.domain.shape) < MAX_BATCHED_VOXELS
        if not (is_small and protocol == pair.aligned_case.protocol):
            groups.append([])
        groups[-1].append(pair)
        protocol = pair.aligned_case.protocol if is_small else None
    return groups


def score_pairs(pairs: Sequence[ReadPair]) -> list[ScoredPair]:
    """Score `pairs`, whose protocols are equal, together."""
    all_scores = score_aligned_cases([p.aligned_case for p in pairs], [p.sweep for p in pairs])
    scored = []
    for (aligned_case, _, stored_prediction, resolved), scores in zip(
        pairs, all_scores, strict=True
    ):
        scores.diagnostics = compute_case_diagnostics(aligned_case, stored_prediction, scores)
        scored.append(ScoredPair(scores, aligned_case.resolved_protocol, resolved))
    return scored


def _needs_no_spacing(protocol: Protocol) -> bool:
    """Return True if `protocol` takes its spacing from headers, but none of its scores depends on it."""
    return (
        protocol.geometry.is_from_header
        and {*protocol.needs} <= {COUNTS, SOFT_SUMS}
        and not any(
            m.unit in ("mm", "ml") or m.needs is None for m in protocol.definitions.values()
        )
        and not (
            protocol.has_postprocessing or protocol.lesions.erase_voxels or protocol.has_extents
        )
        and protocol.aggregate.pooling == "voxels"
    )


def join_pairs(pairs: Mapping[str, ScoredPair]) -> tuple[dict[str, CaseScores], Resolution]:
    """Return the scores by case name, and the resolution that a run of all `pairs` would have.

    Raises UsageError if that run would score a pair differently, since its voxels are not retained.
    """
    if len({pair.resolved_protocol.length_unit for pair in pairs.values()}) > 1:
        raise UsageError(MIXED_UNITS_MESSAGE)
    resolution = resolve_probes([pair.resolved for pair in pairs.values()])
    cohort_protocol, scores = resolution.build_protocol(), {}
    has_cohort_rules: dict[int, bool] = {}  # by the id of a pair's protocol
    for name, pair in pairs.items():
        try:
            for validate in cohort_protocol.validators:
                for probe in pair.resolved.probes.values():
                    validate(probe)
        except InputError as error:
            raise UsageError(f"The {probe.side} of case {name} {error}") from None
        protocol = pair.resolved_protocol.protocol
        if id(protocol) not in has_cohort_rules:
            has_cohort_rules[id(protocol)] = (
                compute_scoring_hash(protocol) == cohort_protocol.rules_hash
            )
        if pair.resolved_protocol.by_name != cohort_protocol.by_name:
            raise UsageError(
                f"The reference of case {name} names its masks, and others only number them. Declare "
                "the structures in the protocol."
            )
        scores[name] = (
            pair.scores
            if has_cohort_rules[id(protocol)]
            else _rename_foreground(name, pair, resolution)
        )
    if resolution.by_name:
        _require_names_known(pairs)
    return scores, resolution


def _require_names_known(pairs: Mapping[str, ScoredPair]) -> None:
    """Raise UsageError for a predicted label named only by another case's reference.

    A run would resolve that label to the name.
    """
    references = (pair.resolved.probes[Side.REFERENCE] for pair in pairs.values())
    names = {
        str(n): name for probe in references for n, name in probe.segment_names.items() if name
    }
    for case, pair in pairs.items():
        for label in map(str, pair.scores.labels.get(Side.PREDICTION, ())):
            if label.isdecimal() and names.get(label, label) != label:
                raise UsageError(
                    f"Case {case} predicts label {label}, which only other references name. Declare "
                    f"the structures, as in structures: {{{names[label]}: {label}}}."
                )


def _is_mapping_implied(pair: ScoredPair, cohort: Resolution) -> bool:
    """Return False if `pair` maps a predicted label to the foreground and `cohort` does not."""
    rules, probe = (
        pair.resolved_protocol.protocol.prediction,
        pair.resolved.probes.get(Side.PREDICTION),
    )
    if probe is None or rules.is_soft or not (rules.relabel or rules.colours):
        return True
    return not cohort.foreground or get_labels(probe, cohort.protocol) <= cohort.foreground


def _rename_foreground(case_name: str, pair: ScoredPair, cohort: Resolution) -> CaseScores:
    """Return the scores of `pair` under the name of the binary `cohort`'s one structure.

    Raises UsageError if the protocols of `pair` and `cohort` differ in more than that name.
    """
    scores, protocol = pair.scores, pair.resolved_protocol.protocol
    soft_flags = {protocol.prediction.is_soft, cohort.protocol.prediction.is_soft}
    if (
        cohort.foreground is None
        or len(set(scores.rows.structures) - {BACKGROUND}) > 1
        or (len(soft_flags) > 1 and (protocol.soft_metrics or LESIONS in protocol.needs))
        or protocol.reference.background != cohort.protocol.reference.background
        or not _is_mapping_implied(pair, cohort)
    ):
        keys = (flatten_keys(rules, Part.TEST, Part.MODEL) for rules in (protocol, cohort.protocol))
        raise UsageError(
            f"Case {case_name} implies different settings than the whole cohort: "
            f"{format_list(describe_key_differences(*keys))}. Declare the structures in the "
            "protocol, or set that key."
        )
    label = min(cohort.foreground, default=1)
    new_name = BINARY_NAME if cohort.protocol.structures else normalize_name(str(label))

    def rename_structure(name: str) -> str:
        return name if name == BACKGROUND else new_name

    def rename_rows(rows: Rows) -> Rows:
        return replace(rows, structures=list(map(rename_structure, rows.structures)))

    confusion = scores.confusion
    if confusion and not confusion.classes:
        entries = confusion.entries.copy()
        entries[:, :2] = (entries[:, :2] > 0) * label
        confusion = replace(confusion, entries=entries)
    return replace(
        scores,
        rows=rename_rows(scores.rows),
        sweep={threshold: rename_rows(rows) for threshold, rows in scores.sweep.items()},
        lesions={rename_structure(name): rows for name, rows in scores.lesions.items()},
        labels={side: [label] * len(labels) for side, labels in scores.labels.items()},
        confusion=confusion,
    )
