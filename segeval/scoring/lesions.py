"""The per-lesion table of a structure."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from segeval.kernels import Floats, Ints
from segeval.metrics.lesions.confidences import CONFIDENCES
from segeval.metrics.lesions.distances import LESION_HD95
from segeval.metrics.lesions.splitting import Lesions
from segeval.metrics.pair import Pair

LESION_COLUMNS = (
    "side",
    "lesion",
    "status",
    "volume_ml",
    "x_mm",
    "y_mm",
    "z_mm",
    "partner",
    "partners",
    "dice",
    "iou",
    "hd95",
    "confidence",
)


class LesionStatus(IntEnum):
    """The outcome of matching one lesion, as stored in the `status` column."""

    MATCHED = 0
    MISSED = 1
    FALSE_POSITIVE = 2
    TOO_SMALL = 3
    DUPLICATE = 4


def build_lesion_rows(pair: Pair, affine: Floats) -> Floats:
    """Return one row of `LESION_COLUMNS` per reference lesion, then one per predicted lesion.

    Dice, IoU and HD95 are in the reference rows, and confidence is in the predicted rows. The 4×4
    `affine` maps voxel indices to the world coordinates of the centroids.
    """
    matching = pair.lesions
    ref_index, pred_index = matching.reference_index, matching.prediction_index
    statuses = (
        np.select(
            [matching.is_found, matching.is_missed],
            [LesionStatus.MATCHED, LesionStatus.MISSED],
            LesionStatus.TOO_SMALL,
        ),
        np.select(
            [matching.is_false_positive, matching.is_duplicate],
            [LesionStatus.FALSE_POSITIVE, LesionStatus.DUPLICATE],
            LesionStatus.MATCHED,
        ),
    )
    reference_count = len(matching.reference.ids)
    rows = np.empty((reference_count + len(matching.prediction.ids), len(LESION_COLUMNS)))
    blocks = np.split(rows, [reference_count])
    for side, (lesions, lesion_indices, partner_ids) in enumerate(
        [
            (matching.reference, ref_index, matching.prediction.ids[pred_index]),
            (matching.prediction, pred_index, matching.reference.ids[ref_index]),
        ]
    ):
        lesion_count = len(lesions.ids)
        scores = np.full((4, lesion_count), np.nan)
        if side == 0:
            scores[:2] = matching.dice, matching.iou
            if LESION_HD95 in pair.protocol.needs:
                scores[2] = pair[LESION_HD95]
            scores[:, ~matching.is_counted] = np.nan
        elif pair.confidences:
            scores[3] = pair[CONFIDENCES]
        columns = [
            np.full(lesion_count, side),
            lesions.ids,
            statuses[side],
            lesions.sizes * pair.domain.voxel_ml,
            *_compute_centroids(lesions, affine),
            _find_main_partners(lesion_indices, partner_ids, matching.shared, lesion_count),
            np.bincount(lesion_indices, minlength=lesion_count),
            *scores,
        ]
        np.stack(columns, axis=1, out=blocks[side])
    return rows


def _compute_centroids(lesions: Lesions, affine: Floats) -> list[Floats]:
    """Return the x, y and z world coordinates of the lesions' centroids under `affine`."""
    i, j, k = lesions.index_sums.T / lesions.sizes
    return [row[0] * i + row[1] * j + row[2] * k + row[3] for row in affine[:3]]


def _find_main_partners(
    lesion_indices: Ints, partner_ids: Ints, intersections: Ints, lesion_count: int
) -> Floats:
    """Return, per lesion, the id of the matched lesion with the largest intersection, or NaN."""
    order = np.argsort(-intersections, kind="stable")
    matched, first_indices = np.unique(lesion_indices[order], return_index=True)
    partners = np.full(lesion_count, np.nan)
    partners[matched] = partner_ids[order[first_indices]]
    return partners
