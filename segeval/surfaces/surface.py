"""The surface of a mask, by the protocol's method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from segeval.kernels import Bytes
from segeval.masks.domain import Domain
from segeval.masks.mask import Mask
from segeval.masks.morphology import RANKS, build_neighbourhood, extract_boundary
from segeval.masks.stack import MaskStack
from segeval.surfaces.cells import find_cells
from segeval.surfaces.rules import SurfaceRules

_NO_CODES = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Surface:
    """A surface as voxels or, for `surfel`, `corner` and `mesh`, as cells with their codes."""

    points: Mask
    # One per cell in key order; empty for a surface of voxels.
    codes: Bytes = field(default_factory=lambda: _NO_CODES)


def find_surface(mask: Mask, domain: Domain, rules: SurfaceRules) -> Surface:
    """Return the surface of `mask` under `rules.method` and `rules.image_edge`."""
    is_open = rules.image_edge == "open"
    if rules.method in ("surfel", "corner", "mesh"):
        return Surface(
            *find_cells(mask, domain.find_unknown_voxels(mask, 1, outside=is_open), domain.axes)
        )
    if rules.method == "voxel":
        return Surface(find_border(mask, domain, RANKS[rules.connectivity], is_open=is_open))
    depth = rules.band_depth_mm * (1 + rules.tolerance_slack)
    if depth >= domain.diagonal_mm:
        return Surface(mask)
    solid = mask | domain.find_unknown_voxels(
        mask, domain.compute_voxel_span(depth), outside=is_open
    )
    band = extract_boundary(mask, solid, domain.build_ball(depth))
    # Slices thicker than the depth would otherwise leave the top and bottom without a surface.
    return Surface(band | find_border(mask, domain, is_open=is_open))


def find_border(mask: Mask, domain: Domain, rank: int = 1, *, is_open: bool = False) -> Mask:
    """Return the voxels of `mask` with a background neighbour in the neighbourhood of `rank`.

    Ignored voxels are not background; nor, if `is_open`, are those outside the image.
    """
    return find_borders([mask], 0, [domain], rank, is_open=is_open).mask


def find_borders(
    masks: Sequence[Mask], depth: int, domains: Sequence[Domain], rank: int, *, is_open: bool
) -> MaskStack:
    """Return the `find_border` of each of `masks` as one stack of `depth` slices per layer.

    `domains` has one entry per mask, and all have the same `axes`.
    """
    stack = solids = MaskStack.from_masks(masks, depth)
    if is_open or any(len(domain.ignored.edges) for domain in domains):
        solid_masks = [
            mask | domain.find_unknown_voxels(mask, 1, outside=is_open)
            for mask, domain in zip(masks, domains, strict=True)
        ]
        solids = MaskStack.from_masks(solid_masks, depth)
    element = build_neighbourhood(domains[0].axes, rank)
    return stack.with_mask(extract_boundary(stack.mask, solids.mask, element))
