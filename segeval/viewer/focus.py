"""The initial crosshair and field of view for a structure, an error component or a lesion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segeval.aggregation.formatting import format_quantity
from segeval.analysis.error_components import ErrorAnalysis, find_central_voxel
from segeval.kernels import Floats, Ints
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Index, Mask
from segeval.masks.segmentation import Side
from segeval.metrics.pair import Pair
from segeval.report.planes import compute_full_frame, compute_mask_frame
from segeval.report.thumbnails import compute_component_frame
from segeval.scoring.lesions import LESION_COLUMNS, LesionStatus, build_lesion_rows

_MAX_POSITION_VIEW_VOXELS = 96
_LESION_MARGIN = 2  # the width of the view, as a multiple of the lesion's longest side
_LESION_STATUS_TEXTS = {
    LesionStatus.MATCHED: "matched",
    LesionStatus.MISSED: "missed",
    LesionStatus.FALSE_POSITIVE: "false positive",
    LesionStatus.TOO_SMALL: "too small to count",
    LesionStatus.DUPLICATE: "an ignored duplicate",
}


@dataclass(frozen=True)
class Focus:
    """A view and its description. Coordinates are voxel indices of the pair's domain."""

    cursor: Floats
    centre: Floats
    width: float  # in the length unit
    caption: str | None = None
    component_index: int | None = None
    lesion_bounds: tuple[Index, Index] | None = None  # the upper corner is exclusive

    def to_dict(self, corner: Ints) -> dict[str, Any]:
        """Return the JSON keys for the page, with coordinates relative to the voxel `corner`."""
        return {
            "at": (self.cursor - corner).tolist(),
            "centre": (self.centre - corner).tolist(),
            "width": self.width,
            "caption": self.caption,
            "piece": self.component_index,
            "lesionBounds": self.lesion_bounds and (np.array(self.lesion_bounds) - corner).tolist(),
        }


def compute_structure_focus(pair: Pair) -> Focus:
    """Return the view of both masks of `pair`."""
    centre, width = compute_full_frame(pair)
    return Focus(np.rint(centre), centre, width)


def compute_position_focus(
    pair: Pair, geometry: Geometry, position: Sequence[float | None]
) -> Focus:
    """Return the view centred on `position`, in the world coordinates of `geometry`."""
    voxel = np.linalg.solve(geometry.affine, np.array([*position, 1], float))[:3].round()
    max_width = _MAX_POSITION_VIEW_VOXELS * min(pair.domain.spacing)
    return Focus(voxel, voxel, min(compute_full_frame(pair)[1], max_width))


def compute_component_focus(errors: ErrorAnalysis, index: int, unit: str) -> Focus:
    """Return the view of the component at `index` of `errors`. `unit` is the length unit."""
    component = errors.get_component(index)
    centre, width = compute_component_frame(component, errors.pair)
    caption = component.format_description(unit)
    return Focus(np.array(component.voxel), centre, width, caption, component_index=index)


def compute_lesion_focus(pair: Pair, side: Side, lesion_id: int, unit: str) -> Focus:
    """Return the view of lesion `lesion_id` of `side`. Raises ValueError if there is none.

    The cursor is on a voxel of the lesion, since the centroid of a curved lesion is outside it.
    """
    matching = pair.lesions
    lesions = matching.reference if side == Side.REFERENCE else matching.prediction
    index = lesions.ids.tolist().index(lesion_id)
    mask = Mask(lesions.runs.filter_runs(lesions.runs.labels == index).edges)
    centre, width = compute_mask_frame(mask, pair, _LESION_MARGIN)
    row_index = index if side == Side.REFERENCE else len(matching.reference.ids) + index
    row = dict(zip(LESION_COLUMNS, build_lesion_rows(pair, np.eye(4))[row_index], strict=True))
    status = _LESION_STATUS_TEXTS[LesionStatus(int(row["status"]))]
    if np.isfinite(row["partner"]):
        status += f" with {side.other} lesion {row['partner']:.0f}"
    size = f"{format_quantity(row['volume_ml'])} ml, " if unit == "mm" else ""
    caption = f"{side} lesion {lesion_id}: {size}{status}"
    cursor = np.array(find_central_voxel(mask, pair.domain.spacing))
    return Focus(cursor, centre, width, caption, lesion_bounds=mask.bounds)
