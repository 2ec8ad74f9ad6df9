"""Metrics of how a structure is connected."""

from __future__ import annotations

from math import inf

from segeval.masks.components import compute_betti_numbers
from segeval.metrics.decorators import ALWAYS_COMPUTED, metric, set_name_and_formula
from segeval.metrics.pair import Intermediate, map_over_pairs

BETTI_NUMBERS = Intermediate(
    "betti numbers",
    map_over_pairs(
        lambda pair: (compute_betti_numbers(pair.prediction), compute_betti_numbers(pair.reference))
    ),
    (),
    lambda protocol, unit: ["Betti numbers join the foreground by corners, and the rest by faces."],
)


def _declare_betti_error(order: int, feature_name: str) -> None:
    """Declare `betti{order}_error`. `feature_name` says what that Betti number counts."""
    declare = metric(
        better="lower",
        range=(0, inf),
        unit="count",
        needs=[BETTI_NUMBERS],
        worst=lambda pair: pair.domain.voxel_count,
        rewards_a_miss=True,
        **ALWAYS_COMPUTED,
    )
    declare(
        set_name_and_formula(
            f"betti{order}_error",
            f"The absolute difference in the number of {feature_name}",
            lambda pair: abs(pair[BETTI_NUMBERS][0][order] - pair[BETTI_NUMBERS][1][order]),
        )
    )


_declare_betti_error(0, "components")
_declare_betti_error(1, "tunnels, or in 2-D of holes")
_declare_betti_error(2, "cavities")
