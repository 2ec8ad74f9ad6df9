"""Metrics per reference component, each within its Voronoi cell."""

from __future__ import annotations

from dataclasses import replace
from math import inf

import numpy as np

from segeval.kernels import Ints
from segeval.masks.components import label_components
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, unpack_keys
from segeval.metrics.batch import PairBatch, split_into_batches
from segeval.metrics.decorators import metric
from segeval.metrics.intermediates import PERCENTILE_RULE, reduce_distances
from segeval.metrics.lesions.distances import LESION_SURFACES
from segeval.metrics.pair import NEIGHBOUR_KEYS, Intermediate, Pair, map_over_pairs
from segeval.surfaces.surface import find_border

_FIRST_NEIGHBOUR_COUNT = 4


def _split_into_cells(pair: Pair) -> list[Pair]:
    """Return one pair per component of the reference, with the predicted voxels nearest to it."""
    components = label_components(pair.reference, pair.domain.axes, 3)
    references = components.to_masks()
    if len(references) < 2:
        return [pair.with_masks(pair.prediction, pair.reference)]
    predicted = components.clip_to_mask(pair.prediction)
    if false_positives := pair.prediction - pair.reference:
        keys = false_positives.to_keys()
        border = find_border(pair.reference, replace(pair.domain, ignored=Mask())).to_keys()
        nearest = border[_find_nearest_indices(keys, border)]
        labels = components.labels[components.edges.searchsorted(nearest, side="right") // 2]
        predicted = predicted.merge_runs(LabelledRuns(Mask.from_runs(keys, keys + 1).edges, labels))
    predictions = predicted.to_masks()
    return [pair.with_masks(predictions.get(n, Mask()), mask) for n, mask in references.items()]


def _find_nearest_indices(queries: Ints, targets: Ints) -> Ints:
    """Return for each key of `queries` the index of the nearest of `targets`, in voxel units.

    A tie goes to the lowest key, as in SciPy's distance transform, which MONAI uses.
    """
    from scipy.spatial import cKDTree

    tree = cKDTree(np.column_stack(unpack_keys(targets)))
    points, nearest = np.column_stack(unpack_keys(queries)), np.empty(len(queries), np.int64)
    pending, count = np.arange(len(queries)), _FIRST_NEIGHBOUR_COUNT
    while len(pending):
        distances, indices = tree.query(points[pending], count)
        is_tied = distances == distances[:, :1]
        nearest[pending] = np.where(is_tied, indices, len(targets)).min(axis=1)
        pending, count = pending[is_tied[:, -1]], 4 * count
    return nearest


CELLS = Intermediate(
    "component cells",
    map_over_pairs(_split_into_cells),
    NEIGHBOUR_KEYS,
    lambda protocol, unit: [
        "For the component metrics, each predicted voxel belongs to the nearest 26-connected "
        "component of the reference, by distance in voxels."
    ],
)


@metric(better="higher", range=(0, 1), needs=[CELLS])
def component_dice(pair: Pair) -> float:
    """Mean Dice over reference components, each against the prediction in its Voronoi cell."""
    tp, fp, fn, _ = PairBatch(pair[CELLS]).counts
    return float(np.mean(2 * tp / (2 * tp + fp + fn)))


@metric(better="lower", range=(0, inf), unit="mm", needs=[CELLS, LESION_SURFACES, PERCENTILE_RULE])
def component_hd95(pair: Pair) -> float:
    """Mean HD95 over the same cells, the penalty where nothing is predicted."""
    values = [
        reduce_distances(batch, lambda table: table.compute_percentiles(95, *pair[PERCENTILE_RULE]))
        for batch in split_into_batches(pair[CELLS])
    ]
    return float(np.concatenate(values).mean())
