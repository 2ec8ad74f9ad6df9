"""The signals that compare the arrangement of a case's structures with that of the other cases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segeval.aggregation.formatting import format_length
from segeval.auditing.features import CohortFeatures
from segeval.auditing.flags import (
    MAX_PREVALENCE,
    MIN_CASES,
    Flag,
    Signal,
    compute_rarity,
)
from segeval.auditing.mask_signals import MIN_Z
from segeval.auditing.outliers import compute_median, estimate_distribution, sample_cases
from segeval.auditing.shapes import Shapes
from segeval.errors import format_list
from segeval.kernels import Bools, Floats, Ints

_OFFSET_SD_FLOOR = 2.0  # in the length unit
_NEIGHBOUR_COUNT, _CANDIDATE_COUNT, _PARTNER_COUNT = 16, 8, 3
_TEMPLATE_SAMPLE = 200
_MAX_VOLUME_RATIO = 2.0  # of a bilateral pair
_DIRECTIONS = (("left", "right"), ("back", "forward"), ("up", "down"))


def flag_positions(features: CohortFeatures, shapes: Shapes) -> Iterator[Flag]:
    """Yield the flags of these signals. `shapes` is case × structure."""
    if shapes.shape[1] > 1 and len(shapes) >= MIN_CASES[Signal.SIDE]:
        landmarks = _select_landmarks(shapes)
        template = _build_template(sample_cases(landmarks, _TEMPLATE_SAMPLE))
        yield from _flag_sides(features, shapes, landmarks, template)
        if len(shapes) >= MIN_CASES[Signal.POSITION]:
            yield from _flag_displacements(features, landmarks, template)


def _select_landmarks(shapes: Shapes) -> Floats:
    """Return case × structure × axis coordinates that the image's edge does not affect.

    They are the centroid's, or a face's of the bounding box if that is known twice as often.
    """
    candidates = np.stack([shapes["centroid"], *np.moveaxis(shapes["faces"], 2, 0)])
    known_counts = np.count_nonzero(~np.isnan(candidates), axis=1)
    known_counts[0] *= 2
    return np.take_along_axis(candidates, known_counts.argmax(axis=0)[None, None], axis=0)[0]


def _build_template(landmarks: Floats) -> Floats:
    """Return each structure's usual landmark, up to a common translation, by median polish."""
    template = np.zeros(landmarks.shape[1:])
    for _ in range(4):
        shifts = compute_median((landmarks - template).swapaxes(0, 1))
        template = compute_median(landmarks - shifts[:, None])
    return template


def _find_bilateral_pairs(shapes: Shapes, template: Floats) -> list[tuple[int, int]]:
    """Return the (left, right) structures that are most like mirror images of each other."""
    log_volumes = np.log(compute_median(np.where(shapes["count"], shapes["volume"], np.nan)))
    offsets = template[:, None] - template
    lateral, other = (
        np.abs(offsets[..., 0]),
        np.linalg.norm(np.nan_to_num(offsets[..., 1:]), axis=2),
    )
    ratios = np.abs(log_volumes[:, None] - log_volumes) / np.log(_MAX_VOLUME_RATIO)
    is_candidate = (lateral > 2 * other) & (ratios < 1)
    costs = np.where(is_candidate, 2 * other / np.where(is_candidate, lateral, 1) + ratios, np.inf)
    return [
        (left, right)
        for left, right in enumerate(costs.argmin(axis=1).tolist())
        if is_candidate[left, right]
        and costs[right].argmin() == left
        and offsets[left, right, 0] > 0
    ]


def _flag_sides(
    features: CohortFeatures, shapes: Shapes, landmarks: Floats, template: Floats
) -> Iterator[Flag]:
    names = features.structure_names
    for pair in _find_bilateral_pairs(shapes, template):
        offsets = landmarks[:, pair[0], 0] - landmarks[:, pair[1], 0]
        other_count, rows = (
            int(np.count_nonzero(~np.isnan(offsets))) - 1,
            np.flatnonzero(offsets < 0),
        )
        if other_count + 1 < MIN_CASES[Signal.SIDE] or len(rows) - 1 > MAX_PREVALENCE * other_count:
            continue
        for row in rows.tolist():
            for side, column in enumerate(pair):
                reason = (
                    f"It lies {format_length(-offsets[row], features.unit)} to the "
                    f"{_DIRECTIONS[0][1 - side]} of {names[pair[1 - side]]}, and in "
                    f"{other_count + 1 - len(rows):,} of {other_count:,} other cases to the "
                    f"{_DIRECTIONS[0][side]}."
                )
                yield Flag(
                    row, column, Signal.SIDE, compute_rarity(len(rows) - 1, other_count), reason
                )


class _Offsets(NamedTuple):
    """How one structure deviates from its usual offset to each candidate partner."""

    partners: Ints  # the steadiest first
    deviations: Floats  # case × partner × axis, in the length unit
    z: Floats  # case × partner: the norm over the known axes; NaN if there is none

    def select_partners(self, is_allowed: Bools) -> Bools:
        """Return case × partner flags for the first `_PARTNER_COUNT` known and allowed partners."""
        is_usable = is_allowed & ~np.isnan(self.z)
        return is_usable & (is_usable.cumsum(axis=1) <= _PARTNER_COUNT)

    def compute_scores(self, is_selected: Bools) -> Floats:
        """Return each case's median `z` over its selected partners, or 0 without any."""
        return np.nan_to_num(compute_median(np.where(is_selected, self.z, np.nan).T))


def _measure_offsets(landmarks: Floats, template: Floats, column: int) -> _Offsets:
    distances = np.linalg.norm(np.nan_to_num(template - template[column]), axis=1)
    distances[np.isnan(template).all(axis=1)] = np.inf
    neighbours = distances.argsort(kind="stable")
    neighbours = neighbours[neighbours != column][:_NEIGHBOUR_COUNT]
    offsets = landmarks[:, [column]] - landmarks[:, neighbours]
    median, deviation = estimate_distribution(offsets, _OFFSET_SD_FLOOR, MIN_CASES[Signal.POSITION])
    # A partner that is known on fewer axes comes later.
    order = np.lexsort([np.nansum(deviation**2, axis=1), np.isnan(deviation).sum(axis=1)])
    order = order[:_CANDIDATE_COUNT]
    deviations = offsets[:, order] - median[order]
    z = np.sqrt(np.nansum((deviations / deviation[order]) ** 2, axis=2))
    return _Offsets(
        neighbours[order], deviations, np.where(np.isnan(deviations).all(axis=2), np.nan, z)
    )


def _flag_displacements(
    features: CohortFeatures, landmarks: Floats, template: Floats
) -> Iterator[Flag]:
    names = features.structure_names
    all_offsets = [_measure_offsets(landmarks, template, column) for column in range(len(names))]
    suspicions = np.column_stack(
        [offsets.compute_scores(np.array(True)) for offsets in all_offsets]
    )
    for column, offsets in enumerate(all_offsets):
        # A displaced partner must not make its neighbours look displaced.
        is_allowed = suspicions[:, offsets.partners] <= np.maximum(suspicions[:, [column]], MIN_Z)
        is_selected = offsets.select_partners(is_allowed)
        scores = offsets.compute_scores(is_selected)
        for row in np.flatnonzero(scores >= MIN_Z).tolist():
            deviation = np.nan_to_num(compute_median(offsets.deviations[row, is_selected[row]]))
            axis = np.abs(deviation).argmax()
            direction = _DIRECTIONS[axis][int(deviation[axis] < 0)]
            reason = (
                f"It lies {format_length(float(np.linalg.norm(deviation)), features.unit)} from its "
                "median position relative to "
                f"{format_list(names[index] for index in offsets.partners[is_selected[row]])}, mostly "
                f"{direction if features.cases[row].has_directions else f'on axis {axis}'}; that is "
                f"{scores[row]:.0f} standard deviations."
            )
            yield Flag(row, column, Signal.POSITION, scores[row] / MIN_Z, reason)
