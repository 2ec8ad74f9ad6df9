"""Sentences of the methods text for the shared intermediates.

A function of `(protocol, unit)` is an `Intermediate.describe`: it yields the sentences that define
that intermediate under `protocol`. `unit` is the length unit to print, such as "mm".
"""

from __future__ import annotations

from collections.abc import Iterator

from segeval.masks.morphology import RANKS
from segeval.metrics.settings import ScoringSettings
from segeval.surfaces.rules import SurfaceRules

PERCENTILE_RULES = {
    "max": "the larger of the two directed percentiles",
    "pooled": "taken over both directions pooled",
    "mean": "the mean of the two directed percentiles",
    "pred_to_ref": "taken from the prediction's surface to the reference's only",
    "ref_to_pred": "taken from the reference's surface to the prediction's only",
}


def _describe_surface_method(rules: SurfaceRules, unit: str) -> str:
    """Return a noun phrase for the surface that `rules.method` extracts."""
    neighbour = {1: "face", 2: "face or edge", 3: "face, edge or corner"}[RANKS[rules.connectivity]]
    return {
        "voxel": f"the voxels with a background {neighbour} neighbour",
        "surfel": "area-weighted surfels",
        "corner": "voxel corners, weighted by their share of the exposed faces",
        "mesh": "marching-cubes meshes, measured from point to triangle and weighted by area",
        "band": f"the voxels within {rules.band_depth_mm:g} {unit} of the background",
    }[rules.method]


def describe_nsd(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    if protocol.surface.nsd_method:
        yield f"For NSD, surfaces are {_describe_surface_method(protocol.surface.for_nsd, unit)}."


def _describe_surfaces(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    """Yield the methods sentences on the surface method, image edge, slicing and sampling."""
    rules = protocol.surface
    yield f"Surfaces are {_describe_surface_method(rules, unit)}."
    if rules.image_edge == "open":
        yield "The image's edge makes no surface."
    if rules.slice_axis is not None:
        one_sided = "left out" if rules.one_sided_slices == "skip" else "a miss"
        yield (
            f"Distances are averaged over the slices along axis {rules.slice_axis}; a slice on one "
            f"side only is {one_sided}."
        )
    if rules.sample_points:
        yield f"Distances are estimated from {rules.sample_points:,} points per surface."


def format_penalty(protocol: ScoringSettings, unit: str) -> str:
    """Return `empty.penalty_mm` as a noun phrase."""
    penalty = protocol.empty.penalty_mm
    return "the image diagonal" if penalty == "diagonal" else f"{penalty:g} {unit}"


def describe_penalty(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    yield f"The distance of a structure on one side only is {format_penalty(protocol, unit)}."


def describe_percentiles(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    """Yield the methods sentence that defines percentile distances."""
    has_override = any(
        name.startswith("hd") and name.endswith(tuple(PERCENTILE_RULES))
        for name in protocol.metrics
    )
    subject = "Percentile distances" + (" that name no rule" if has_override else "")
    yield f"{subject} are {PERCENTILE_RULES[protocol.surface.percentile_rule]}."


def describe_named_rule(metric_name: str, percent: float, rule: str) -> str:
    """Return the definition of a metric such as hd95_pooled, whose name sets the percentile `rule`."""
    return f"{metric_name} is percentile {percent:g} of the distances, {PERCENTILE_RULES[rule]}."


def describe_tolerance(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    """Yield the methods sentence that gives each structure's surface tolerance in `unit`."""
    structures = protocol.structures or {}
    parts = [
        f"{structure.tolerance_mm:g} {unit} for {'label ' if name.isdecimal() else ''}{name}"
        for name, structure in structures.items()
        if structure.tolerance_mm is not None
    ]
    default_tolerance = f"{protocol.surface.tolerance_mm:g} {unit}"
    if not parts:
        parts.append(default_tolerance)
    elif len(parts) < len(structures):
        parts.append(f"and {default_tolerance} for the other structures")
    yield f"The surface tolerance is {', '.join(parts)}."


def describe_lesions(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    """Yield the methods sentences on the lesion rules, then on per-structure overrides."""
    rules_by_structure = {
        name: s.lesions for name, s in (protocol.structures or {}).items() if s.lesions
    }
    yield from protocol.lesions.describe_rules()
    for name, rules in rules_by_structure.items():
        changed = [s for s in rules.describe_rules() if s not in protocol.lesions.describe_rules()]
        yield from (f"In {name}: {sentence}" for sentence in changed)


def describe_shifts(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    yield (
        "Shifts are the prediction's place less the reference's, and positive to the patient's "
        "left, posterior and superior."
    )


def describe_distances(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    """Yield the methods sentences on surfaces and, if used, on `drawn_slices` distances."""
    yield from _describe_surfaces(protocol, unit)
    extents = {protocol.get_extent(name) for name in protocol.structures or [""]}
    if "drawn_slices" in extents and protocol.surface.slice_axis is None:
        yield (
            "Where only the slices that have the reference are scored, distances are measured in "
            "2-D on each of them and averaged; one without a prediction is measured to the nearest "
            "predicted contour on the others."
        )


def describe_calibration(protocol: ScoringSettings, unit: str) -> Iterator[str]:
    yield (
        f"Calibration errors use {protocol.prediction.calibration_bins} bins of equal width, over "
        "all voxels of each case."
    )
