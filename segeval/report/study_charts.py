"""The charts of a comparison and of an agreement study."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from segeval.aggregation.formatting import format_with_unit
from segeval.report.colours import ALERT, FOREGROUND, POINT, SERIES
from segeval.report.figures import (
    Chart,
    create_chart,
    create_row_chart,
    plot_lines,
    set_distance_scale,
    truncate_labels_uniquely,
)
from segeval.report.paper_selection import is_significant
from segeval.report.run_charts import MAX_ROWS
from segeval.results.studies import Agreement, Comparison, Ranking


def _get_float_column(rows: Sequence[Any], key: str) -> Any:
    """Return attribute `key` of each of `rows` as a float array, with NaN for None."""
    return np.array([getattr(row, key) for row in rows], float)


def plot_paired_differences(study: Comparison, a: str, b: str, metric: str, number: int) -> Chart:
    """Plot `b` − `a` in `metric` by structure. `number` is part of the file name."""
    rows = [r for r in study.pairs if (r.a, r.b, r.metric) == (a, b, metric) and r.n][:MAX_ROWS]
    title = " − ".join(truncate_labels_uniquely([b, a], 18))
    better = study.protocol.definitions[metric].better
    label = f"difference in {format_with_unit(metric, study.units)}; {better} is better"
    chart, axes = create_row_chart(
        f"differences-{number}-{metric}", title, label, [row.structure for row in rows]
    )
    positions, differences = np.arange(len(rows)), _get_float_column(rows, "difference")
    is_filled = np.array([is_significant(r, study.protocol.comparison.alpha) for r in rows], bool)
    axes.axvline(0, color=FOREGROUND, linewidth=0.8)
    axes.locator_params("x", nbins=5)
    axes.hlines(
        positions,
        _get_float_column(rows, "ci_low"),
        _get_float_column(rows, "ci_high"),
        color=POINT,
    )
    axes.plot(differences, positions, "o", color=POINT, markerfacecolor="white")
    axes.plot(differences[is_filled], positions[is_filled], "o", color=POINT)
    return chart


def plot_rank_stability(scheme: str, ranking: Ranking) -> Chart:
    """Plot each model's rank, with discs whose area is the bootstrap frequency of each rank."""
    rows = ranking.models
    chart, axes = create_row_chart(
        f"ranks-{scheme}",
        scheme.replace("_", " ").capitalize(),
        "rank",
        [row.model for row in rows],
    )
    fractions = _get_float_column(rows, "shares")
    models, ranks = np.nonzero(fractions)
    axes.scatter(
        ranks + 1,
        models,
        (260 if len(rows) < 12 else 110) * fractions[models, ranks],
        POINT,
        alpha=0.55,
        linewidths=0,
    )
    axes.plot(_get_float_column(rows, "rank"), range(len(rows)), "+", color=FOREGROUND)
    axes.set(xticks=range(1, len(rows) + 1, 1 + len(rows) // 16), xlim=(0.4, len(rows) + 0.6))
    return chart


def plot_rater_range(study: Agreement, metric: str) -> Chart:
    """Plot the raters' mean, range and interval of `metric` by structure, and any model's mean."""
    rows = [row for row in study.ceiling if row.metric == metric and row.n][:MAX_ROWS]
    names, positions = [row.structure for row in rows], np.arange(len(rows))
    chart, axes = create_row_chart(
        f"raters-{metric}", metric, f"mean {format_with_unit(metric, study.units)}", names
    )
    axes.hlines(
        positions,
        _get_float_column(rows, "ci_low"),
        _get_float_column(rows, "ci_high"),
        color=POINT,
        linewidth=1,
        label="95% interval",
    )
    axes.hlines(
        positions,
        _get_float_column(rows, "rater_min"),
        _get_float_column(rows, "rater_max"),
        color=POINT,
        linewidth=7,
        alpha=0.45,
        label="raters' range",
    )
    axes.plot(
        _get_float_column(rows, "mean"),
        positions,
        "o",
        color=POINT,
        markersize=4.5,
        label="raters' mean",
    )
    model = {row.structure: row.model for row in study.model or () if row.metric == metric}
    if model:
        axes.plot(
            [model.get(name, np.nan) for name in names],
            positions,
            "D",
            color=ALERT,
            markersize=5,
            label="model",
        )
    if study.protocol.definitions[metric].is_distance:
        set_distance_scale(
            axes,
            "x",
            np.nanmax(
                [
                    *_get_float_column(rows, "ci_high"),
                    *_get_float_column(rows, "rater_max"),
                    *model.values(),
                    1,
                ]
            ),
        )
    chart.figure.legend(loc="outside lower center", ncols=2, fontsize=8)
    chart.figure.set_figheight(chart.figure.get_figheight() + 0.4)
    return chart


def plot_checkpoints(
    study: Comparison, numbers: Mapping[str, float], metric: str, axis_label: str
) -> Chart:
    """Plot `metric` against `numbers` (model name → checkpoint), circling the first-ranked."""
    label = format_with_unit(metric, study.units)
    chart, axes = create_chart(
        f"checkpoints-{metric}", f"{metric} by {axis_label}", axis_label, label, 3
    )
    means = {(row.structure, row.model): row.mean for row in study.models if row.metric == metric}
    lines = {"macro": [study.macro[metric][model] for model in numbers]}
    if 1 < len(study.structures) <= len(SERIES):
        lines |= {f"{s} ": [means[s, model] for model in numbers] for s in study.structures}
    plot_lines(axes, list(numbers.values()), lines)
    winners = [row.model for row in study.leaderboard if row.rank == 1]
    axes.plot(
        [numbers[model] for model in winners],
        np.array([study.macro[metric][model] for model in winners], float),
        "o",
        color=FOREGROUND,
        fillstyle="none",
        markersize=12,
    )
    return chart
