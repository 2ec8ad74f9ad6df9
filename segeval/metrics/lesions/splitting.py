"""Splitting of a prediction or reference mask into lesions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from segeval.kernels import Ints
from segeval.masks.components import label_components
from segeval.masks.domain import Domain
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, pack_key, unpack_keys
from segeval.masks.morphology import build_neighbourhood, dilate
from segeval.masks.segmentation import Side
from segeval.metrics.lesions.rules import LesionRules


@dataclass(frozen=True)
class Lesions:
    """One side's lesions. The runs are labelled with indices into `ids` and `sizes`."""

    runs: LabelledRuns
    ids: Ints  # the file's labels under `instances: labels`, and otherwise 1, 2, ...
    sizes: Ints  # in voxels
    index_sums: Ints  # lesion × axis: the sum of its voxels' indices
    dilated_runs: LabelledRuns  # `runs` with the margin of `lesions.dilation`

    @classmethod
    def from_runs(
        cls, runs: LabelledRuns, ids: Ints, dilated_runs: LabelledRuns | None = None
    ) -> Lesions:
        """Build lesions from `runs` labelled with indices into `ids`, counting the voxels of each."""
        moments = runs.sum_moments(len(ids))
        return cls(runs, ids, moments[:, 0].copy(), moments[:, 1:], dilated_runs or runs)

    def select_small_lesions(self, max_voxels: int) -> Mask:
        """Return a mask of the lesions with at most `max_voxels` voxels."""
        return Mask(self.runs.filter_runs(self.sizes[self.runs.labels] <= max_voxels).edges)

    def merge_by_contact(self, bridges: Lesions, domain: Domain) -> Lesions:
        """Merge lesions that touch the same lesion of `bridges`. One that touches several joins the first."""
        lesion_count = len(self.ids)
        if lesion_count < 2 or not len(bridges.ids):
            return self
        # Bridges are ordered by the first voxel of their dilated runs, in C order of the array.
        first_keys = np.full(len(bridges.ids), np.iinfo(np.int64).max)
        np.minimum.at(
            first_keys,
            bridges.dilated_runs.labels,
            pack_key(*unpack_keys(bridges.dilated_runs.edges[0::2])[::-1]),
        )
        bridge_ranks = np.argsort(np.argsort(first_keys))
        groups = len(bridge_ranks) + np.arange(lesion_count)
        for shift, half_width in build_neighbourhood(domain.axes, 2).tolist():
            for run_offset in range(-half_width, half_width + 1):
                shifted_runs = LabelledRuns(
                    bridges.runs.edges + shift + run_offset, bridges.runs.labels
                )
                lesion_indices, bridge_indices, _ = self.runs.count_overlaps(shifted_runs)
                np.minimum.at(groups, lesion_indices, bridge_ranks[bridge_indices])
        group_ids, indices = np.unique(groups, return_inverse=True)
        runs, dilated_runs = (
            LabelledRuns(r.edges, indices[r.labels]) for r in (self.runs, self.dilated_runs)
        )
        return Lesions.from_runs(runs, np.arange(1, len(group_ids) + 1), dilated_runs)


def split_into_lesions(
    mask: Mask, side: Side, domain: Domain, rules: LesionRules, labels: LabelledRuns | None = None
) -> Lesions:
    """Split `mask` into lesions according to `rules`.

    `labels` is the label map of `side`, if labels identify instances.
    """
    if labels and rules.instances == "labels":
        masked_labels = labels.clip_to_mask(mask)
        ids, indices = np.unique(masked_labels.labels, return_inverse=True)
        return Lesions.from_runs(LabelledRuns(masked_labels.edges, indices), ids)
    dilation_steps = (
        rules.dilation if mask and (side == Side.REFERENCE or rules.group_prediction) else 0
    )
    dilated = mask
    for _ in range(dilation_steps):
        dilated = dilate(dilated, build_neighbourhood(domain.axes, 2))
    if dilation_steps:
        dilated = domain.clip(dilated, mask, dilation_steps)
        dilated = dilated | mask if domain.has_outside_voxels else dilated
    component_runs = label_components(
        labels.clip_to_mask(mask) if labels else dilated,
        domain.axes,
        rules.get_connectivity_rank(domain),
    )
    dilated_runs = LabelledRuns(component_runs.edges, component_runs.labels - 1)
    ids = np.arange(1, component_runs.labels.max(initial=0) + 1)
    return Lesions.from_runs(
        dilated_runs.clip_to_mask(mask) if dilation_steps else dilated_runs, ids, dilated_runs
    )
