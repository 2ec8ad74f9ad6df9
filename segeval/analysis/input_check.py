"""Validation of a cohort's files without scoring them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from segeval.aggregation.labels import build_unused_label_findings
from segeval.dataset.case import Case
from segeval.errors import InputError, SuggestedFix, format_list
from segeval.execution.dispatch import Executor, Progress
from segeval.findings import Code, Finding, prefix_findings
from segeval.masks.segmentation import Label, Side, sort_labels
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Grid
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.scores import MaskSelection, build_mask_selection


@dataclass
class CaseCheck:
    """The outcome of checking the files of one case."""

    name: str
    findings: list[Finding] = field(default_factory=list)
    grid: Grid | None = None  # of the reference; None if its header is unreadable
    has_identity_affine: bool = False
    matches: MaskSelection | None = None  # the named masks that each structure uses
    fixes: list[SuggestedFix] = field(default_factory=list)
    labels: dict[Side, list[Label]] = field(default_factory=dict)  # read only when deep
    unreadable_reference: Finding | None = None


def check_cohort(
    cases: Sequence[Case],
    resolved_protocol: ResolvedProtocol,
    executor: Executor,
    *,
    is_deep: bool,
    progress: Progress | None,
) -> dict[str, CaseCheck]:
    """Return a `CaseCheck` by case name. Reads headers, and also voxels if `is_deep`."""

    def handle_worker_failure(case: Case, cause: str) -> CaseCheck:
        finding = Finding("error", Code.WORKER_LOST, cause, case.name)
        return CaseCheck(case.name, [finding], unreadable_reference=finding)

    case_checks = {}
    for case_check in executor.run(
        partial(_check_case, resolved_protocol=resolved_protocol, is_deep=is_deep),
        cases,
        handle_worker_failure,
    ):
        case_check.findings = [
            finding._replace(case=case_check.name) for finding in case_check.findings
        ]
        case_checks[case_check.name] = case_check
        if progress:
            progress(len(case_checks), len(cases))
    return dict(sorted(case_checks.items()))


def _check_case(case: Case, resolved_protocol: ResolvedProtocol, is_deep: bool) -> CaseCheck:
    """Check both sides of `case`, recording each InputError as a finding."""
    case_check, reader = CaseCheck(case.name), CaseReader(case, resolved_protocol)
    try:
        case_check.findings += prefix_findings(
            Side.REFERENCE, reader.reference_header.source.findings
        )
        geometry = reader.reference_header.source.geometry
        case_check.grid = Grid(
            geometry.shape, reader.spacing, geometry.ndim, axial_axis=2, penalty=0
        )
        case_check.has_identity_affine = geometry.is_identity
        if is_deep:
            _check_reference(
                AlignedCase.without_prediction(reader.reference, resolved_protocol), case_check
            )
    except InputError as error:
        case_check.unreadable_reference = Finding("error", Code.BAD_INPUT, str(error), case.name)
        case_check.findings.append(case_check.unreadable_reference)
        case_check.fixes += error.fixes
    try:
        if case.prediction is None:
            case_check.findings.append(
                Finding("error", Code.MISSING_PREDICTION, f"{case.reference} has no prediction.")
            )
        elif (
            case_check.grid is None
        ):  # the reference is unreadable; check the prediction's header alone
            case.open_prediction(None, resolved_protocol.protocol)
        elif is_deep and not case_check.unreadable_reference:
            aligned_case = reader.aligned_case
            case_check.findings += [
                *aligned_case.collect_findings(),
                *_check_labels(aligned_case, Side.PREDICTION, case_check),
            ]
        else:
            case_check.findings += reader.list_header_findings()
        if case.prediction and case_check.grid and (header_case := reader.build_header_only_case()):
            case_check.matches = build_mask_selection(header_case)
            case_check.findings += [
                Finding("error", Code.BAD_INPUT, cause)
                for side in Side
                for cause in header_case.describe_unusable_masks(side).values()
            ]
    except InputError as error:
        case_check.findings.append(Finding("error", Code.BAD_INPUT, str(error)))
        case_check.fixes += error.fixes
    return case_check


def _check_reference(aligned_case: AlignedCase, case_check: CaseCheck) -> None:
    """Add the reference's labels to `case_check`, with findings if it is empty or touches the edge."""
    domain = aligned_case.domain
    case_check.findings += _check_labels(aligned_case, Side.REFERENCE, case_check)
    masks = {
        name: mask
        for name in aligned_case.structures
        if (mask := aligned_case.get_structure_mask(Side.REFERENCE, name))
    }
    if not masks:
        case_check.findings.append(
            Finding("warning", Code.EMPTY_REFERENCE, "The reference has no structure.")
        )
    truncated_names = [
        name
        for name, mask in masks.items()
        if any(mask.bounds[0][a] == 0 or mask.bounds[1][a] == domain.shape[a] for a in domain.axes)
    ]
    if truncated_names and aligned_case.geometry.has_extent:
        message = (
            f"The image's edge cuts the reference's {format_list(truncated_names)}; see "
            "surface.image_edge."
        )
        case_check.findings.append(Finding("info", Code.CUT_BY_EDGE, message))


def _check_labels(aligned_case: AlignedCase, side: Side, case_check: CaseCheck) -> list[Finding]:
    """Store the labels of `side` in `case_check`, and return findings for those that no structure uses."""
    case_check.labels[side], unused = (
        aligned_case.labels[side],
        aligned_case.list_unused_labels(side),
    )
    return build_unused_label_findings(side, unused)


def list_detected_structures(case_checks: Mapping[str, CaseCheck], protocol: Protocol) -> list[str]:
    """Return the structure names that a run would detect from the labels in `case_checks`."""
    labels = sort_labels(
        n
        for side in Side
        for case_check in case_checks.values()
        for n in case_check.labels.get(side, ())
    )
    names = [protocol.get_label_name(label) for label in labels if label != protocol.ignore_label]
    return [*names, BACKGROUND] if protocol.include_background else names


def find_stray_labels(case_checks: Mapping[str, CaseCheck], has_structures: bool) -> list[Finding]:
    """Return warnings for predicted labels that no reference has, and for labels of one reference.

    The latter needs at least 5 `case_checks`. Returns no warnings if `has_structures`.
    """
    if has_structures:
        return []
    findings = []
    reference_label_counts = Counter(
        label
        for case_check in case_checks.values()
        for label in case_check.labels.get(Side.REFERENCE, ())
    )
    for name, case_check in case_checks.items():
        if stray_labels := [
            n for n in case_check.labels.get(Side.PREDICTION, ()) if not reference_label_counts[n]
        ]:
            message = (
                f"The prediction has labels that no reference has: {format_list(stray_labels)}."
            )
            findings.append(Finding("warning", Code.STRAY_LABELS, message, name))
        if len(case_checks) >= 5 and (
            rare_labels := [
                n
                for n in case_check.labels.get(Side.REFERENCE, ())
                if reference_label_counts[n] == 1
            ]
        ):
            message = f"Only this reference has the labels {format_list(rare_labels)}."
            findings.append(Finding("warning", Code.STRAY_LABELS, message, name))
    return findings
