"""The figure that sets the models' distributions side by side, from a comparison's quantiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import product
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from segeval.aggregation.formatting import format_metric_title
from segeval.metrics.metric import Metric
from segeval.report.colours import FOREGROUND, GRID, SERIES
from segeval.report.figures import PAGE_WIDTH, Chart, set_distance_scale, truncate_labels_uniquely
from segeval.report.paper_selection import select_paper_metrics
from segeval.results.studies import Comparison, ModelRow

_MAX_PLOT_HEIGHT, _MIN_PLOT_HEIGHT, _MAX_SLOT_HEIGHT = 7.6, 0.9, 0.15  # inches
_MAX_SLOTS = 96  # of one page; a slot holds one box, or the gap between two structures
_MAX_PANELS, _MAX_PAGES = 4, 8
_MIN_LOG_DISTANCE = 10  # a distance axis is logarithmic if a value exceeds it
_QUANTITIES = ("min", "q1", "median", "q3", "max", "mean")


def split_structures(study: Comparison) -> list[list[str]]:
    """Split the structures evenly into pages. Those beyond `_MAX_PAGES` pages are omitted."""
    page_size = max(1, _MAX_SLOTS // (len(study.runs) + 1))
    structures = study.structures[: page_size * _MAX_PAGES]
    page_size = ceil(len(structures) / ceil(len(structures) / page_size))
    return [structures[i : i + page_size] for i in range(0, len(structures), page_size)]


def plot_distributions(study: Comparison) -> list[Chart]:
    """Return the figure, with a panel per metric and a box per structure and model.

    It has several pages if the structures or metrics exceed one. A metric has the same axis on all.
    """
    metrics = [study.protocol.definitions[name] for name in select_paper_metrics(study)]
    panel_count = ceil(len(metrics) / ceil(len(metrics) / _MAX_PANELS))
    panel_groups = [metrics[i : i + panel_count] for i in range(0, len(metrics), panel_count)]
    rows = {(row.metric, row.structure, row.model): row for row in study.models}
    return [
        Chart(
            "distributions" + (f"-{number}" if number > 1 else ""),
            "The models' distributions by metric and structure",
            _plot_page(study, rows, panels, structures),
        )
        for number, (panels, structures) in enumerate(
            product(panel_groups, split_structures(study)), start=1
        )
    ]


def _plot_page(
    study: Comparison,
    rows: Mapping[tuple[str, str, str], ModelRow],
    metrics: Sequence[Metric],
    structures: Sequence[str],
) -> Figure:
    """Plot `metrics` for `structures`. `rows` are by metric, structure and model."""
    models, stride = list(study.runs), len(study.runs) + 1
    slot_count = stride * len(structures)
    plot_height = float(
        np.clip(
            slot_count * _MAX_SLOT_HEIGHT,
            _MIN_PLOT_HEIGHT,
            _MAX_PLOT_HEIGHT * max(1, slot_count / _MAX_SLOTS),
        )
    )
    figure = Figure((PAGE_WIDTH, plot_height + 1), layout="constrained")
    panels = figure.subplots(
        1, len(metrics), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.06}
    )[0]
    starts = stride * np.arange(len(structures))
    positions = (starts[:, None] + np.arange(len(models))).ravel()
    colours = [SERIES[index % len(SERIES)] for index in range(len(models))]
    box_width = min(9, 0.75 * 72 * plot_height / slot_count)  # points
    for axes, metric in zip(panels, metrics, strict=True):
        page_rows = [rows[metric.name, name, model] for name in structures for model in models]
        _plot_boxes(axes, page_rows, positions, colours * len(structures), box_width)
        _set_value_axis(axes, metric, [row for row in study.models if row.metric == metric.name])
        axes.set_xlabel(format_metric_title(metric.name, study.units))
        axes.hlines(starts[1:] - 1, 0, 1, GRID, linewidth=0.8, transform=axes.get_yaxis_transform())
        axes.grid(False, axis="y")
        axes.tick_params(axis="x", labelsize=8)
        axes.tick_params(axis="y", length=0)
    panels[0].set_ylim(slot_count - 1, -1)
    centres = starts + (len(models) - 1) / 2
    structure_labels, model_labels = map(truncate_labels_uniquely, (structures, models))
    if len(models) <= len(SERIES):
        panels[0].set_yticks(centres, structure_labels, fontsize=8)
        handles = [Patch(color=colour) for colour in colours]
        figure.legend(handles, model_labels, loc="outside upper center", ncols=3, fontsize=8)
    else:  # colours repeat, so each box has a label
        panels[0].set_yticks(positions, model_labels * len(structures), fontsize=6)
        structure_axis = panels[-1].secondary_yaxis("right")
        structure_axis.set_yticks(centres, structure_labels, fontsize=8)
        structure_axis.tick_params(length=0)
    has_whiskers = any(row.min is not None for row in study.models)
    key = "Box: quartiles and median. " + "Whiskers: range. " * has_whiskers + "Diamond: mean."
    if all(metric.is_cohort for metric in metrics):
        key = "Diamond: the value of the whole cohort."
    figure.supxlabel(key, fontsize=7)
    return figure


def _get_quantities(rows: Sequence[ModelRow]) -> np.ndarray:
    """Return the `_QUANTITIES` × row array of `rows`, with NaN for None."""
    return np.array([[getattr(row, key) for row in rows] for key in _QUANTITIES], float)


def _plot_boxes(
    axes: Axes, rows: Sequence[ModelRow], positions: np.ndarray, colours: list[str], width: float
) -> None:
    """Draw a horizontal box of `width` points for each of `rows`, at y = `positions`."""
    low, q1, median, q3, high, mean = _get_quantities(rows)
    axes.hlines(positions, low, high, colours, linewidth=0.8)
    axes.hlines(positions, q1, q3, colours, linewidth=width)
    axes.plot(median, positions, "|", color=FOREGROUND, markersize=width, markeredgewidth=1)
    # Without a box, only the diamond's colour identifies the model.
    fills = ["white" if has_box else c for c, has_box in zip(colours, q1 < q3, strict=True)]
    axes.scatter(
        mean,
        positions,
        (0.45 * width) ** 2,
        fills,
        marker="D",
        edgecolors=FOREGROUND,
        linewidths=0.4,
        zorder=3,
    )


def _set_value_axis(axes: Axes, metric: Metric, rows: Sequence[ModelRow]) -> None:
    """Fit the x axis to all `rows` of `metric`, including those on other pages."""
    values = _get_quantities(rows)
    if not len(values := values[np.isfinite(values)]):
        return
    low, high = values.min(), values.max()
    if metric.is_distance and high > _MIN_LOG_DISTANCE:
        set_distance_scale(axes, "x", high)
        return
    if metric.better == "nearer zero":
        axes.axvline(0, color=FOREGROUND, linewidth=0.6)
        low, high = min(low, 0), max(high, 0)
    margin = 0.05 * ((high - low) or abs(high) or 1)
    axes.set_xlim(low - margin, high + margin)
    ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin)
    # A margin can extend beyond the metric's range, where a tick would mislead.
    min_tick, max_tick = max(low - margin, metric.range[0]), min(high + margin, metric.range[1])
    axes.set_xticks([tick for tick in ticks if min_tick <= float(f"{tick:.12g}") <= max_tick])
