"""Detectors of the voxel grid: slice stacks, axis order, the length unit and its scale."""

from __future__ import annotations

from collections import Counter

from segeval.autoconfig.decision import Decision, FileSet, Resolution, Source
from segeval.dataset.probes import MICROSCOPIC_SPACING_MM, FileProbe
from segeval.errors import InputError, SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding, InputWarning
from segeval.io.files import get_extension, get_stem, is_raster
from segeval.io.slice_stacks import find_slice_files, is_stack
from segeval.masks.segmentation import normalize_name
from segeval.metrics.intermediates import TOLERANCE
from segeval.scoring.resolved_protocol import Validator

MIXED_UNITS_MESSAGE = (
    "Some references are raster images, measured in pixels, and some are not. Score the two groups "
    "separately."
)
_MAX_NUMBERED_STRUCTURES = 3  # a directory with more consecutive images is a slice stack


def detect_slice_stacks(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `cases.slices` if the cases are directories of consecutively numbered images.

    Raises `UsageError` if the images could be either slices or one mask per structure.
    """
    protocol = resolution.protocol
    if protocol.cases.slices is not None:
        return None
    directories = [path for path in files.paths if not get_extension(path) and path.is_dir()]
    stacks = [slices for directory in directories if (slices := find_slice_files(directory))]
    structure_names = {
        normalize_name(text)
        for name, structure in (protocol.structures or {}).items()
        for text in (name, *structure.reference)
        if isinstance(text, str) and not text.isdecimal()
    }
    slice_paths = [path for slices in stacks for path in slices.values()]
    if not stacks or any(normalize_name(get_stem(path)) in structure_names for path in slice_paths):
        return None
    example = format_list((path.name for path in stacks[0].values()), 3)
    is_consecutive = all(max(slices) - min(slices) < len(slices) for slices in stacks)
    is_explicit = all("slice" in path.name.lower() for path in slice_paths) or (
        files.source != Source.REFERENCES and not resolution.by_name
    )
    if is_consecutive and (is_explicit or max(map(len, stacks)) > _MAX_NUMBERED_STRUCTURES):
        message = f"Each directory of images ({example}) is one volume's slices."
        return Decision({"cases.slices": True}, Finding("info", Code.SLICES, message))
    raise UsageError(
        f"The images in a case's directory ({example}) may be a volume's slices, or one mask per "
        "structure.",
        *(SuggestedFix.from_settings(f"cases.slices={choice}") for choice in ("true", "false")),
        *files.alternatives,
    )


def detect_length_unit(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `length_unit` to the unit that most references state, or to pixels for raster images.

    It needs no validator, since scoring rejects a reference in another unit.

    Returns None if no unit needs setting. Raises `UsageError` if raster and other references are
    mixed, unless `geometry.spacing` is explicit or `voxel`.
    """
    protocol = resolution.protocol
    are_rasters = {is_raster(path) or is_stack(path, protocol) for path in files.paths}
    if isinstance(protocol.geometry.spacing, tuple):
        return None
    if len(are_rasters) > 1 and protocol.geometry.spacing != "voxel":
        raise UsageError(MIXED_UNITS_MESSAGE)
    grids = [probe.geometry for probe in files.get_probes(resolution)]
    votes = Counter(grid.unit for grid in grids if grid.unit and not grid.has_header)
    if votes and protocol.geometry.is_from_header:
        return Decision(facts={"length_unit": max(sorted(votes), key=votes.__getitem__)})
    return Decision(facts={"length_unit": "pixel"}) if True in are_rasters else None


def detect_microscopic_scale(files: FileSet, resolution: Resolution) -> Decision | None:
    """Drop the metrics that would use the default tolerance, if it spans over 100 pixels.

    Raises `UsageError` instead if the user listed the metrics, or a gate uses one of those.
    """
    protocol, probes = resolution.protocol, files.get_probes(resolution)
    structures = (protocol.structures or {}).values()
    is_set = "tolerance_mm" in protocol.surface.model_fields_set or (
        structures and all(structure.tolerance_mm is not None for structure in structures)
    )
    affected_metrics = [
        name for name, m in protocol.definitions.items() if TOLERANCE in (m.needs or ())
    ]
    if isinstance(protocol.geometry.spacing, tuple):
        sizes = [max(protocol.geometry.spacing[:2])]
    else:
        is_measured = protocol.geometry.is_from_header
        sizes = [max(p.geometry.pixdim[:2]) for p in probes if is_measured and p.is_microscopic]
    if is_set or not affected_metrics or not sizes or min(sizes) >= MICROSCOPIC_SPACING_MM:
        return None
    cause = (
        f"The references have pixels of {min(sizes) * 1000:.3g} µm, so "
        f"{format_list(affected_metrics)} would be trivial at the default surface.tolerance_mm of "
        f"{protocol.surface.tolerance_mm:g}."
    )
    fix = SuggestedFix.from_settings(f"surface.tolerance_mm={2 * min(sizes):.2g}")
    if "metrics" in protocol.model_fields_set or {g.metric for g in protocol.gates} & {
        *affected_metrics
    }:
        raise UsageError(cause, fix)
    metrics = [name for name in protocol.metrics if name not in affected_metrics]
    input_warning = InputWarning(Code.DEFAULT_TOLERANCE, f"{cause} It was left out.", [fix])
    return Decision({"metrics": metrics}, input_warning=input_warning, needs_all_files=True)


def _reject_symmetric_array(probe: FileProbe) -> None:
    """Raise InputError for a .npy file whose shape is unchanged when its axes are reversed."""
    if not probe.is_npy:
        return
    shape = probe.geometry.shape
    if shape[0] == shape[1 if shape[2] == 1 else 2]:
        raise InputError(
            "is a .npy array among raster images, and its shape does not show its axis order. "
            "Save it in the format of the references."
        )


def detect_array_axes(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.axes` to read .npy predictions of raster references as (row, column) arrays.

    Returns None if the references are not all rasters, or a model's `axes` is already set.
    """
    references = {probe.case_name: probe for probe in resolution.reference_probes}
    probes = files.get_probes(resolution)
    if not (probes and references and all(probe.is_raster for probe in references.values())):
        return None
    is_model = files.source == Source.MODEL
    if is_model and resolution.protocol.prediction.axes:
        return None
    if not (is_model and all(probe.is_npy for probe in probes)):
        return Decision(validate=Validator(_reject_symmetric_array))
    shapes = [
        (probe.geometry.shape, references[probe.case_name].geometry.shape)
        for probe in probes
        if probe.case_name in references
    ]
    axes = [1, 0] if all(a[2] == b[2] == 1 for a, b in shapes) else [2, 1, 0]
    # An asymmetric shape that equals the reference's shows that the array was transposed already.
    if any(a == b and tuple(a[axis] for axis in axes) != a[: len(axes)] for a, b in shapes):
        return Decision(needs_all_files=True)
    message = "The arrays' axes were taken as rows and columns, like those of the reference images."
    evidence = Finding("info", Code.TRANSPOSED, message)
    return Decision({"prediction.axes": axes}, evidence, needs_all_files=True)
