"""Detection of time series, and their expansion into one case per frame."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from segeval.autoconfig.decision import Decision, FileSet, Resolution
from segeval.dataset.case import Case
from segeval.dataset.cohort import Cohort
from segeval.errors import InputError, UsageError, format_list
from segeval.execution.dispatch import Executor
from segeval.findings import Code, Finding
from segeval.io.files import annotate_errors
from segeval.io.image import FRAME, Image, count_frames
from segeval.io.value_profile import ValueProfile
from segeval.io.values import apply_value_rules
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol


def detect_time_series(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `cases.frames` if the references have a fourth axis that is not one mask per structure.

    Returns None if no reference has channels and `cases.frames` is unset, or `files` has no root.
    """
    protocol, probes = resolution.protocol, files.get_probes(resolution)
    has_channels = any(probe.channel_count > 1 for probe in probes)
    if not (files.root and (protocol.cases.frames or has_channels)):  # arrays have explicit axes
        return None
    series = [probe for probe in probes if probe.is_time_series]
    is_one_per_structure = all(
        probe.values and probe.values.maximum <= 1
        and probe.channel_count == len(protocol.structures or ())
        for probe in series
    )  # fmt: skip
    if protocol.cases.frames or protocol.prediction.channels == "regions" or is_one_per_structure:
        return Decision(needs_all_files=True)
    message = (
        "The references have a fourth axis, taken as time: each frame is a case of its patient."
    )
    evidence = Finding("info", Code.FRAMES, message)
    return Decision({"cases.frames": "all"}, evidence, needs_all_files=True)


def expand_frames(cohort: Cohort, protocol: Protocol, executor: Executor) -> Cohort:
    """Return `cohort` with one case for each frame that `protocol.cases` selects.

    A series whose frames cannot be listed stays one case. Raises `UsageError` if no case remains.
    """
    if not protocol.cases.frames:
        return cohort
    work, series = partial(_list_frames, protocol), executor.resolve_worker_paths(cohort.cases)
    frames_by_case = dict(executor.run(work, series, lambda case, _: (case.name, None)))
    cases = [
        replace(
            case,
            name=f"{case.name}_frame{frame:03}",
            frame=frame,
            columns={
                **case.columns,
                "patient": case.columns.get("patient") or case.name,
                FRAME: str(frame),
            },
        )
        for case in cohort.cases
        for frame in frames_by_case[case.name] or ()
    ]
    # A series whose frames could not be listed stays one case, whose error scoring reports.
    cases += [case for case in cohort.cases if frames_by_case[case.name] is None]
    cases.sort(key=lambda case: case.name)
    if not cases:
        raise UsageError("The references are empty in every selected frame. Check cases.frames.")
    findings = list(cohort.findings)
    if protocol.cases.blank_frames == "skip":
        message = f"Only the {len(cases):,} frames with a non-empty reference were scored."
        blank = [name for name, frames in frames_by_case.items() if frames == []]
        message += f" All frames of {format_list(blank)} are empty." if blank else ""
        findings.append(Finding("info", Code.BLANK_FRAMES, message))
    return replace(cohort, cases=cases, findings=findings)


def _list_frames(protocol: Protocol, case: Case) -> tuple[str, list[int] | None]:
    """Return the case's name and its selected frames, or None if the reference is unreadable."""
    selected = protocol.cases.frames
    try:
        count = count_frames(case.open_reference(protocol).source)
        frames = sorted(set(selected)) if isinstance(selected, tuple) else list(range(count))
        if protocol.cases.blank_frames == "skip":
            frames = [
                n for n in frames if n >= count or _has_labels(replace(case, frame=n), protocol)
            ]
    except InputError:
        return case.name, None
    return case.name, frames


def _has_labels(case: Case, protocol: Protocol) -> bool:
    """Return True unless the reference image of `case` has only background and ignored voxels."""
    source = case.open_reference(protocol).source
    if not isinstance(source, Image):
        return True
    with annotate_errors(case.reference):
        profile = ValueProfile.from_image(apply_value_rules(source, Side.REFERENCE, protocol))
    return bool(profile.labels - {protocol.ignore_label})
