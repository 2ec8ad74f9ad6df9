"""The protocol's `postprocess` section, and applying it to a prediction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from segeval.kernels import Bools
from segeval.masks.components import label_components, select_disjoint_components
from segeval.masks.domain import Domain
from segeval.masks.label_edits import Members, list_member_labels, replace_structures
from segeval.masks.labelled import mask_from_dense
from segeval.masks.mask import BITS, Mask
from segeval.masks.morphology import (
    RANKS,
    Connectivity,
    build_neighbourhood,
    dilate,
    erode,
    extract_boundary,
)
from segeval.masks.segmentation import Segmentation
from segeval.section import Integer, NonNegative, Number, Section

_SPACING_TOLERANCE = 1e-6
Radius = Annotated[NonNegative, Field(le=100)]


class PostprocessRules(Section):
    """The steps of post-processing, which run in the order of these keys."""

    threshold: Annotated[Number, Field(gt=0, lt=1)] | None = Field(
        None,
        description="Rebuild the structure's mask from the voxels whose probability is above this.",
    )
    smooth_mm: Radius = Field(
        0.0, description="Blur with a Gaussian of this sigma, and keep what is above 0.5."
    )
    close_mm: Radius = Field(
        0.0, description="Apply morphological closing with a ball of this radius."
    )
    fill_holes: bool = Field(False, description="Fill background that the structure encloses.")
    min_volume_mm3: NonNegative = Field(0.0, description="Remove components under this volume.")
    keep_largest: Annotated[Integer, Field(ge=1)] | None = Field(
        None, description="Keep only this many of the largest components."
    )
    connectivity: Connectivity = Field(
        26, description="The neighbourhood that connects voxels into one component."
    )

    @property
    def has_steps(self) -> bool:
        return bool(
            self.threshold or self.min_volume_mm3 or self.keep_largest or self.may_add_voxels
        )

    @property
    def may_add_voxels(self) -> bool:
        return bool(self.smooth_mm or self.close_mm or self.fill_holes)


class GeneralPostprocessRules(PostprocessRules):
    """The top-level section: the default steps of a structure, and one that applies to all."""

    keep_largest_foreground: Annotated[Integer, Field(ge=1)] | None = Field(
        None,
        description="Keep only this many of the largest components of all structures together. It "
        "runs after `threshold` and before the other steps, and cannot be set per "
        "structure.",
    )


def postprocess_labels(
    segmentation: Segmentation,
    members: Members,
    domain: Domain,
    rules: Mapping[str, PostprocessRules],
    general_rules: GeneralPostprocessRules,
    thresholded: Mapping[float, Segmentation],
) -> Segmentation:
    """Return `segmentation` after the `rules` of each structure of `members`.

    `thresholded` has the same prediction at each threshold. A threshold that it lacks is skipped.
    """
    threshold_masks = {
        name: thresholded[threshold].merge_labels(labels)
        for name, labels in members.items()
        if (threshold := rules[name].threshold) and threshold in thresholded
    }
    segmentation = replace_structures(segmentation, members, threshold_masks)
    if count := general_rules.keep_largest_foreground:
        labels = list_member_labels(members)
        foreground = segmentation.merge_labels(labels)
        foreground_rules = PostprocessRules(
            keep_largest=count, connectivity=general_rules.connectivity
        )
        removed = foreground - postprocess(foreground, domain, foreground_rules)
        kept = {n: segmentation.masks[n] - removed for n in labels if n in segmentation.masks}
        segmentation = replace(segmentation, masks={**segmentation.masks, **kept}, runs=None)
    new_masks = {
        name: postprocess(segmentation.merge_labels(labels), domain, rules[name])
        for name, labels in members.items()
        if rules[name].has_steps
    }
    return replace_structures(segmentation, members, new_masks)


def postprocess(mask: Mask, domain: Domain, rules: PostprocessRules) -> Mask:
    """Return `mask` after the steps that `rules` enable, other than `threshold`."""
    if mask and rules.smooth_mm:
        mask = _smooth_mask(mask, domain, rules.smooth_mm)
    if mask and rules.close_mm:
        element = domain.build_ball(rules.close_mm * (1 + _SPACING_TOLERANCE))
        mask = erode(dilate(mask, element), element)
    if mask and rules.fill_holes:
        mask |= find_cavities(mask, domain.axes)
    if mask and (rules.min_volume_mm3 or rules.keep_largest):
        mask = Components(mask, domain, rules.connectivity).filter_components(rules)
    return mask


class Components:
    """The connected components of a mask, from which any size limit and top-k are selected."""

    def __init__(self, mask: Mask, domain: Domain, connectivity: int) -> None:
        self._runs = label_components(mask, domain.axes, RANKS[connectivity])
        self._sizes = np.bincount(self._runs.labels, self._runs.lengths)
        self._volumes_mm3 = self._sizes * domain.voxel_mm3 * (1 + _SPACING_TOLERANCE)

    def select_components(self, rules: PostprocessRules) -> Bools:
        """Return by component number whether it passes `min_volume_mm3` and `keep_largest`."""
        is_kept = (self._volumes_mm3 >= rules.min_volume_mm3) & (self._sizes > 0)
        if rules.keep_largest:
            is_kept[np.argsort(-self._sizes, kind="stable")[rules.keep_largest :]] = False
        return is_kept

    def filter_components(self, rules: PostprocessRules) -> Mask:
        """Return the mask of `select_components`."""
        return Mask(self._runs.filter_runs(self.select_components(rules)[self._runs.labels]).edges)


def _smooth_mask(mask: Mask, domain: Domain, sigma_mm: float) -> Mask:
    """Return the voxels above 0.5 after blurring `mask` with a Gaussian of `sigma_mm`."""
    from scipy.ndimage import gaussian_filter

    # One voxel of background is enough: `nearest` extends it, or the mask at the image's edge.
    lower, upper = domain.get_padded_bounds(mask, 1)
    sigmas = [sigma_mm / domain.spacing[axis] if axis in domain.axes else 0 for axis in range(3)]
    blurred = gaussian_filter(
        mask.to_dense(lower, upper).T, sigmas[::-1], output=np.float32, mode="nearest"
    )
    return mask_from_dense(blurred.T > 0.5).translate(lower)


def find_cavities(mask: Mask, axes: tuple[int, ...]) -> Mask:
    """Return the background of `mask` that is not face-connected to the outside along `axes`."""
    if 0 not in axes:
        return find_cavities(mask.transpose((1, 2, 0)), (0, 1)).transpose((2, 0, 1))
    # A cavity consists of gaps between the runs of a row. All other background is outside.
    between_runs = mask.edges[1:-1].reshape(-1, 2)
    gaps = Mask(between_runs[between_runs[:, 0] >> BITS == between_runs[:, 1] >> BITS].ravel())
    if not gaps:
        return gaps
    open_voxels = extract_boundary(gaps, mask | gaps, build_neighbourhood(axes, 1))
    return select_disjoint_components(gaps, open_voxels, axes, 1)
