"""Results in other tools' schemas: nnU-Net's summary.json and grand-challenge.org's metrics.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np

from segeval.aggregation.summary import CaseCounts, Estimate, MetricStatistics
from segeval.masks.segmentation import Label
from segeval.protocol.analysis_sections import RankingRules
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES
from segeval.stats.descriptive import compute_nan_mean

METRICS_FILE = "metrics.json"


class ChallengeAggregates(TypedDict):
    """The means in metrics.json, which a leaderboard can show."""

    macro: dict[str, float | None]  # by metric
    macro_n_missed: NotRequired[dict[str, int]]
    score: NotRequired[float | None]
    # By structure and metric.
    structures: dict[str, dict[str, Annotated[dict[str, Any], MetricStatistics | Estimate]]]


class ChallengeMetrics(TypedDict):
    """The content of metrics.json."""

    complete: bool
    cases: Annotated[dict[str, Any], CaseCounts]
    aggregates: ChallengeAggregates
    case: dict[str, dict[str, dict[str, str | float | None]]]  # by case, structure and column


def format_nnunet_summary(results: Results, declared: Mapping[str, int | list[int]]) -> str:
    """Return `results` as the text of nnU-Net's summary.json.

    `declared` is the `labels` entry of dataset.json. nnU-Net keys each structure by its label
    value, or by the tuple of a region's values.
    """
    table, structures = results.table, results.protocol.structures or {}

    def format_key(name: str) -> str:
        labels: tuple[Label, ...] = (name,)
        if name in structures:
            labels = structures[name].reference
        elif name == BACKGROUND:
            labels = (0,)
        elif results.protocol.reference.names:
            labels = (results.statistics.provenance.structure_rows.get(name, name),)
        label_spec = declared.get(name, labels[0] if len(labels) == 1 else list(labels))
        return str(tuple(label_spec) if isinstance(label_spec, list) else label_spec)

    tp, fp, fn, tn = (table.column(name) for name in ("tp", "fp", "fn", "tn"))
    is_failed = np.isin(table.statuses, FAILURE_STATUSES) & ~np.isnan(tp)
    with np.errstate(invalid="ignore"):
        scores = {"Dice": 2 * tp / (2 * tp + fp + fn), "IoU": tp / (tp + fp + fn)}
    counts = {"FN": fn, "FP": fp, "TN": tn, "TP": tp, "n_pred": tp + fp, "n_ref": tp + fn}
    columns = {name: np.where(is_failed, 0, values) for name, values in scores.items()} | counts
    means = {name: compute_nan_mean(values, 0) for name, values in columns.items()}
    keys = [format_key(name) for name in table.structures]
    is_foreground = np.array([name != "0" for name in keys], bool)

    def convert_cell(name: str, value: float) -> float:
        return int(value) if name in counts and not np.isnan(value) else float(value)

    content = {
        "foreground_mean": {
            n: float(m[is_foreground].mean()) if is_foreground.any() else np.nan
            for n, m in means.items()
        },
        "mean": {
            k: {name: float(mean[i]) for name, mean in means.items()} for i, k in enumerate(keys)
        },
        "metric_per_case": [
            {
                "metrics": {
                    k: {n: convert_cell(n, v[row, i]) for n, v in columns.items()}
                    for i, k in enumerate(keys)
                },
                **{
                    f"{side}_file": file and file.path
                    for side, file in (results.statistics.provenance.inputs or {})[case].items()
                    if side in ("prediction", "reference")
                },
            }
            for row, case in enumerate(table.cases)
        ],
    }
    return json.dumps(content, indent=4, sort_keys=True) + "\n"


def build_challenge_metrics(results: Results, ranking: RankingRules) -> ChallengeMetrics:
    """Return the content of grand-challenge.org's metrics.json.

    If `ranking.scheme` is mean_score, `aggregates.score` is the weighted mean of the macro
    averages, or None if one of them is undefined or has misses.
    """
    summary, protocol = results.statistics, results.protocol
    aggregates: dict[str, Any] = {"macro": summary.macro}
    miss_counts = summary.macro_n_missed or {}
    if miss_counts:
        aggregates["macro_n_missed"] = miss_counts
    if ranking.scheme == "mean_score":
        # The platform ranks by this one number, so a signed mean with misses must not enter it.
        values_and_weights = [
            (None if miss_counts.get(name) else summary.macro.get(name), weight)
            for name, weight in ranking.weights.items()
        ]
        weighted_values = [
            value * weight for value, weight in values_and_weights if value is not None
        ]
        total = sum(ranking.weights.values())
        aggregates["score"] = (
            sum(weighted_values) / total
            if len(weighted_values) == len(values_and_weights)
            else None
        )
    aggregates["structures"] = {
        name: entry["metrics"] | entry.get("cohort", {})
        for name, entry in results.summary["structures"].items()
    }
    by_case: dict[str, Any] = {}
    columns = ["status", *(metric.name for metric in protocol.case_metrics)]
    for row in results.rows:
        by_case.setdefault(row["case"], {})[row["structure"]] = {
            name: row[name] for name in columns
        }
    return {
        "complete": summary.complete,
        "cases": results.summary["cases"],
        "aggregates": _replace_key_dots(aggregates),
        "case": _replace_key_dots(by_case),
    }


def _replace_key_dots(value: Any) -> Any:
    """Replace "." with "_" in all nested keys: a leaderboard addresses values by dotted paths."""
    if not isinstance(value, dict):
        return value
    return {key.replace(".", "_"): _replace_key_dots(child) for key, child in value.items()}
