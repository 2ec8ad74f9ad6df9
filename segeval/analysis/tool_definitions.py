"""The metric definitions of other tools, as choices that differ from segeval's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from segeval.protocol.loading import load_protocol
from segeval.surfaces.rules import SurfaceRules

COLUMNS = ("dice", "hd", "hd95", "assd", "nsd")

# The keys of `surface` on which tools differ, in the order in which differences are explained.
SURFACE_KEYS = (
    "method",
    "band_depth_mm",
    "connectivity",
    "image_edge",
    "single_slice",
    "percentile_rule",
    "percentile_rank",
    "nsd_rule",
    "tolerance_slack",
)
_ALL_VOXELS_CHOICES = {"method": "band", "band_depth_mm": 1e9}

# A choice is a key and a value that departs from segeval's default.
_CHOICE_DESCRIPTIONS = {
    ("method", "surfel"): "area-weighted surfels",
    ("method", "corner"): "voxel corners, weighted by their faces",
    ("method", "mesh"): "a marching-cubes mesh",
    ("method", "band"): "a band of voxels, not just the border",
    ("band_depth_mm", 1e9): "all foreground voxels",
    ("connectivity", 18): "a border by 18 neighbours",
    ("connectivity", 26): "a border by 26 neighbours",
    ("image_edge", "open"): "no surface at the image's edge",
    ("single_slice", "3d"): "a single slice scored as 3-D",
    ("percentile_rule", "pooled"): "one percentile over both directions",
    ("percentile_rule", "mean"): "the mean of the two directed percentiles",
    ("percentile_rule", "pred_to_ref"): "the direction from prediction to reference only",
    ("percentile_rule", "ref_to_pred"): "the direction from reference to prediction only",
    ("percentile_rank", "rounded"): "a percentile by rounded rank",
    ("nsd_rule", "mean"): "the mean of each surface's share",
    ("mean_distance", "masd"): "the mean of the two directed means",
    ("mean_distance", "asd_pred_to_ref"): "the mean from prediction to reference only",
    ("mean_distance", "asd_ref_to_pred"): "the mean from reference to prediction only",
    ("spacing", "voxel"): "distances in voxels (a mistake)",
    ("spacing", "reversed"): "the spacing in reverse order (a mistake)",
    ("misses", "dropped"): "misses dropped (a mistake)",
    ("misses", "zero"): "misses scored 0 (a mistake)",
    (
        "misses",
        "rewarded",
    ): "misses and absences scored 0, and false structures as perfect (a mistake)",
    ("absent", "perfect"): "absent structures scored as perfect",
    ("statistic", "median"): "the median over cases",
    ("statistic", "structures_first"): "averaging over structures, then cases",
}
_CHOICE_TEMPLATES = {
    "tolerance_slack": "other rounding at the tolerance",
    "tolerance": "a tolerance of {:g} mm",
}


def describe_choice(key: str, value: Any) -> str:
    """Return the phrase that explains setting `key` to `value`."""
    return _CHOICE_DESCRIPTIONS.get((key, value)) or _CHOICE_TEMPLATES[key].format(value)


@dataclass(frozen=True)
class Tool:
    """Another tool's definitions: the surface settings of `preset`, overridden by `choices`."""

    name: str
    choices: Mapping[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] = COLUMNS  # the metrics that it implements
    preset: str | None = None

    @cached_property
    def all_choices(self) -> dict[str, Any]:
        """The preset's non-default surface settings, merged with `choices`."""
        surface, default = load_protocol(preset=self.preset).surface, SurfaceRules()
        overrides = {
            key: getattr(surface, key)
            for key in SURFACE_KEYS
            if getattr(surface, key) != getattr(default, key)
        }
        return overrides | dict(self.choices)


_COLUMNS_WITHOUT_NSD = COLUMNS[:-1]
TOOLS = (
    Tool("segeval", preset="default"),
    Tool("Metrics Reloaded", preset="metrics-reloaded"),
    Tool("MONAI 1.6", {"mean_distance": "asd_pred_to_ref"}, preset="monai"),
    Tool("MedPy 0.5", columns=_COLUMNS_WITHOUT_NSD, preset="medpy"),
    Tool("MedPy 0.4", {"mean_distance": "masd"}, _COLUMNS_WITHOUT_NSD, preset="medpy"),
    Tool("DeepMind", {"mean_distance": "masd"}, preset="deepmind"),
    Tool("panoptica", {"mean_distance": "masd"}, preset="panoptica"),
    Tool(
        "seg-metrics",
        {"connectivity": 26, "image_edge": "open", "percentile_rule": "pooled"},
        _COLUMNS_WITHOUT_NSD,
    ),
    Tool("mikan-rs", {"image_edge": "open", "percentile_rank": "rounded"}, _COLUMNS_WITHOUT_NSD),
    Tool("SimpleITK", {**_ALL_VOXELS_CHOICES, "mean_distance": "masd"}, ("dice", "hd", "assd")),
    Tool("DisTorch", {"method": "corner", "percentile_rule": "mean"}),
    Tool("MeshMetrics (approx.)", {"method": "mesh"}),
    Tool(
        "TransUNet (Synapse)",
        {"spacing": "voxel", "misses": "rewarded"},
        ("dice", "hd95"),
        preset="medpy",
    ),
)

# The surface settings that --expect tries in addition to those of `TOOLS`.
SURFACES: tuple[Mapping[str, Any], ...] = (
    {},
    {"method": "surfel"},
    {"method": "corner"},
    {"method": "mesh"},
    {"connectivity": 18},
    {"connectivity": 26},
    {"image_edge": "open"},
)
