"""Metrics of the position of a prediction relative to the reference."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from segeval.kernels import Floats
from segeval.masks.domain import Domain
from segeval.masks.mask import Mask, unpack_keys
from segeval.metrics.decorators import metric, set_name_and_formula
from segeval.metrics.intermediates import (
    DIRECTIONS,
    clip_distances,
    compute_signed_distance,
)
from segeval.metrics.pair import NEIGHBOUR_KEYS, Intermediate, Pair, map_over_pairs

# The (positive, negative) anatomical direction of each world axis.
_AXIS_DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("superior", "inferior"))


class _Position(NamedTuple):
    """A mask's centroid and bounding box in mm, along the left, posterior and superior axes."""

    centroid: Floats
    upper: Floats
    lower: Floats


def _compute_position(mask: Mask, domain: Domain) -> _Position:
    """Return the position of the non-empty `mask`. Array axes are used if `domain` has no orientation."""
    directions = np.eye(3) if domain.directions is None else domain.directions
    voxel_to_world = directions * np.reshape(domain.spacing, (3, 1))
    run_starts, run_ends = (
        np.column_stack(unpack_keys(keys)) @ voxel_to_world for keys in (mask.starts, mask.ends - 1)
    )
    endpoints = np.vstack([run_starts, run_ends])
    centroid = (mask.ends - mask.starts) @ (run_starts + run_ends) / (2 * mask.count)
    return _Position(centroid, endpoints.max(axis=0), endpoints.min(axis=0))


def _compute_shifts(pair: Pair) -> _Position:
    """Return the prediction's position minus the reference's, in mm."""
    prediction, reference = (
        _compute_position(mask, pair.domain) for mask in (pair.prediction, pair.reference)
    )
    # Rounding makes identical masks give exactly 0, and adding 0.0 turns -0.0 into 0.0.
    return _Position(*np.subtract(prediction, reference).round(9) + 0.0)


SHIFTS = Intermediate("shifts", map_over_pairs(_compute_shifts), ())


@metric(better="lower", range=(0, inf), unit="mm", needs=[SHIFTS])
def centroid_distance(pair: Pair) -> float:
    """The distance between the two centres of mass."""
    return float(
        clip_distances(np.linalg.norm(pair[SHIFTS].centroid), pair.penalty_mm, pair.protocol)
    )


def _declare_signed_metric(
    name: str, formula: str, get_value: Callable[[Pair], float], *needs: Intermediate[Any]
) -> None:
    """Declare a signed metric in mm. It is NaN if it needs `DIRECTIONS` and the grid has none."""

    def compute_signed_value(pair: Pair) -> float:
        return nan if DIRECTIONS in needs and not pair[DIRECTIONS] else float(get_value(pair))

    declare = metric(better="nearer zero", range=(-inf, inf), unit="mm", needs=needs)
    declare(set_name_and_formula(name, formula, compute_signed_value))


def _declare_shift_metric(name: str, formula: str, field_name: str, axis: int) -> None:
    """Declare a metric that is component `axis` of the `_Position` field `field_name` of `SHIFTS`."""
    _declare_signed_metric(
        name, formula, lambda pair: getattr(pair[SHIFTS], field_name)[axis], SHIFTS, DIRECTIONS
    )


for _axis, (_positive, _negative) in enumerate(_AXIS_DIRECTIONS):
    _declare_shift_metric(
        f"shift_{_positive}", f"The centroid's shift; positive is {_positive}", "centroid", _axis
    )
for _axis, (_positive, _negative) in enumerate(_AXIS_DIRECTIONS):
    for _face, _field_name in ((_positive, "upper"), (_negative, "lower")):
        _formula = f"The shift of the bounding box's {_face} face; positive is {_positive}"
        _declare_shift_metric(f"face_{_face}", _formula, _field_name, _axis)


SIGNED_DISTANCE = Intermediate(
    "signed distance",
    map_over_pairs(compute_signed_distance),
    (*NEIGHBOUR_KEYS, "surface.image_edge"),
)
_declare_signed_metric(
    "signed_assd",
    "`assd` between border voxels, negative where the prediction lies inside the reference",
    lambda pair: pair[SIGNED_DISTANCE],
    SIGNED_DISTANCE,
)
