"""Metrics of the distances between two surfaces."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from segeval.kernels import Floats
from segeval.metrics import registry
from segeval.metrics.batch import ArrayFormula, PairBatch
from segeval.metrics.decorators import metric, set_name_and_formula
from segeval.metrics.intermediates import (
    DISTANCES,
    NSD_DISTANCES,
    PERCENTILE_RULE,
    TOLERANCE,
    compute_surface_dice,
    reduce_distances,
)
from segeval.metrics.methods_text import describe_named_rule
from segeval.metrics.pair import Intermediate, map_over_pairs

_DECIMALS_REGEX = r"(?:\.\d*[1-9])?"
_RULE_DESCRIPTIONS = {
    None: "by `surface.percentile_rule`; any `hdNN`",
    "max": "the larger of the two directions",
    "pooled": "over both directions, whatever the protocol's rule; also `_max` and `_mean`",
    "mean": "the mean of the two directions",
    "pred_to_ref": "from the prediction to the reference only; also `_ref_to_pred`, and for `hd`",
    "ref_to_pred": "from the reference to the prediction only",
}

PERCENTILE_RANK = Intermediate(
    "percentile rank",
    map_over_pairs(lambda pair: pair.protocol.surface.percentile_rank),
    ("surface.percentile_rank",),
)


def _declare_distance_metric(
    name: str, formula: str, reduce: Callable[..., Floats], *needs: Intermediate[Any]
) -> None:
    """Declare a metric whose `reduce` takes a `DistanceTable`, then the value of each of `needs`.

    `needs` must depend on the protocol alone.
    """

    def compute_distances(batch: PairBatch) -> Floats:
        rules = [batch.pairs[0][intermediate] for intermediate in needs]
        return reduce_distances(batch, lambda table: reduce(table, *rules))

    declare = metric(better="lower", range=(0, inf), unit="mm", needs=[DISTANCES, *needs])
    declare(ArrayFormula(set_name_and_formula(name, formula, compute_distances)))


def _declare_percentile_metric(match: re.Match[str]) -> None:
    """Declare the metric `hd[percent][_rule]` that `match` names."""
    percent, rule_override = float(match[1] or 100), match[2]
    formula = f"Percentile {percent:g} of the distances, {_RULE_DESCRIPTIONS[rule_override]}"
    if rule_override:
        definition = describe_named_rule(match[0], percent, rule_override)
        _declare_distance_metric(
            match[0],
            formula,
            lambda distances, rank: distances.compute_percentiles(percent, rule_override, rank),
            replace(PERCENTILE_RANK, describe=lambda protocol, unit: [definition]),
        )
    else:
        _declare_distance_metric(
            match[0],
            formula,
            lambda distances, rules: distances.compute_percentiles(percent, *rules),
            PERCENTILE_RULE,
        )


def _declare_nsd_metric(name: str, formula: str, tolerance_mm: float | None) -> None:
    """Declare an NSD metric at `tolerance_mm`, or at the protocol's tolerance if that is None."""

    def compute_nsd(batch: PairBatch) -> Floats:
        if tolerance_mm is not None:
            return compute_surface_dice(batch, tolerance_mm)
        get_tolerance_mm = batch.protocol.get_tolerance_mm
        return compute_surface_dice(
            batch, batch.get_column(lambda p: get_tolerance_mm(p.structure))
        )

    needs: list[Intermediate[Any]] = [DISTANCES, NSD_DISTANCES]
    if tolerance_mm is None:
        needs.append(TOLERANCE)
    metric(better="higher", range=(0, 1), needs=needs)(
        ArrayFormula(set_name_and_formula(name, formula, compute_nsd))
    )


_declare_distance_metric(
    "hd",
    "The largest distance from either surface to the other",
    lambda d: np.maximum(d.from_prediction.maxima, d.from_reference.maxima),
)
_declare_distance_metric(
    "assd",
    "The mean distance over the elements of both surfaces",
    lambda d: d.average_powers(1),
)
_declare_distance_metric(
    "masd",
    "The mean of the two directed mean distances",
    lambda d: (d.from_prediction.means + d.from_reference.means) / 2,
)
_declare_distance_metric(
    "rmsd",
    "The root mean square distance over the elements of both surfaces",
    lambda d: np.sqrt(d.average_powers(2)),
)
_declare_distance_metric(
    "asd_pred_to_ref",
    "The mean distance from the prediction's surface to the reference's",
    lambda d: d.from_prediction.means,
)
_declare_distance_metric(
    "asd_ref_to_pred",
    "The mean distance from the reference's surface to the prediction's",
    lambda d: d.from_reference.means,
)
_declare_nsd_metric("nsd", "The share of both surfaces within the tolerance of the other", None)

registry.patterns += [
    registry.MetricPattern(
        rf"hd(100|[1-9]\d?{_DECIMALS_REGEX})?(?:_({'|'.join(filter(None, _RULE_DESCRIPTIONS))}))?",
        ("hd95", "hd95_pooled", "hd95_pred_to_ref"),
        _declare_percentile_metric,
    ),
    registry.MetricPattern(
        rf"nsd_((?:0|[1-9]\d*){_DECIMALS_REGEX})mm",
        ("nsd_1mm",),
        lambda match: _declare_nsd_metric(
            match[0],
            "`nsd` at the tolerance in its name; list as many as you need",
            float(match[1]),
        ),
    ),
]
