"""Charts of optional features: lesions, threshold sweeps, post-processing, subgroups and classes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from segeval.aggregation.formatting import format_size_class, format_with_unit
from segeval.aggregation.summary import Group, LesionSummary, RawSummary, Summary, SweepStep
from segeval.analysis.error_summary import ErrorSummary
from segeval.report.colours import ALERT, ERROR_TYPE_COLOURS, FOREGROUND, POINT, SERIES
from segeval.report.figures import (
    Chart,
    create_chart,
    create_row_chart,
    plot_lines,
    set_distance_scale,
    truncate_label,
    truncate_labels_uniquely,
)
from segeval.report.run_charts import MAX_ROWS

_MAX_CLASSES = 25

_MAX_ERROR_COST_ROWS = 40
_LEGEND_INCHES = 0.6


def plot_lesions_by_size(name: str, number: int, entry: LesionSummary) -> Chart:
    """Plot recall by lesion size for structure `name`. `number` is part of the file name."""
    sizes = entry.recall_by_size
    chart, axes = create_chart(
        f"lesions-{number}",
        f"Lesions found: {truncate_label(name)}",
        "lesion volume (ml)",
        "recall",
        2.8,
    )
    bars = axes.bar(
        [format_size_class(size) for size in sizes],
        [size.recall or 0 for size in sizes],
        0.6,
        color=POINT,
    )
    axes.bar_label(bars, [f"{size.found}/{size.n}" for size in sizes], padding=2)
    axes.set(ylim=(0, 1.12), yticks=np.linspace(0, 1, 5))
    axes.grid(False, axis="x")
    return chart


def plot_threshold_sweep(summary: Summary, sweep: list[SweepStep], metric: str) -> Chart:
    """Plot `metric` by threshold: the macro average, and each structure if there are few."""
    lines = {"macro": [step.macro[metric] for step in sweep]}
    if 1 < len(summary.structures) <= len(SERIES):
        lines |= {
            f"{n} ": [step.structures[n][metric] for step in sweep] for n in summary.structures
        }
    return _plot_by_threshold(
        summary, metric, f"mean {format_with_unit(metric, summary.units)}", lines
    )


def plot_false_lesion_sweep(summary: Summary, sweep: list[SweepStep]) -> Chart:
    """Plot false lesions per case by threshold, summed over structures."""
    counts = [list((step.false_lesions or {}).values()) for step in sweep]
    totals = np.array(counts, float).sum(axis=1).tolist()
    return _plot_by_threshold(summary, "false lesions", "false lesions a case", {"all": totals})


def _plot_by_threshold(
    summary: Summary, name: str, label: str, lines: Mapping[str, Sequence[float | None]]
) -> Chart:
    """Plot `lines` (legend entry → value per sweep step), and mark the threshold in use."""
    chart, axes = create_chart(
        f"sweep-{name.replace(' ', '-')}", f"{name} by threshold", "threshold", label, 3
    )
    plot_lines(axes, [step.threshold for step in summary.sweep or ()], lines)
    if (threshold := summary.protocol.prediction.threshold) != "otsu":
        axes.axvline(threshold, color=ALERT, linewidth=0.9, linestyle="--")
        axes.text(
            threshold, 0.02, " in use", transform=axes.get_xaxis_transform(), color=ALERT, size=8
        )
    return chart


def _create_curve_charts(
    rows: Sequence[Mapping[str, Any]], name: str, title: str, x: str, y: str
) -> Iterator[tuple[Chart, Axes, list[tuple[str, list[Mapping[str, Any]]]]]]:
    """Yield `(chart, axes, [(colour, rows), ...])` per batch of structures, then add its legend.

    `rows` must be grouped by structure. A batch has one structure per colour in `SERIES`, and no
    batch starts after `MAX_ROWS` structures. `x` and `y` are the axis labels.
    """
    by_structure = [(key, list(group)) for key, group in groupby(rows, itemgetter("structure"))]
    for first in range(0, min(len(by_structure), MAX_ROWS), len(SERIES)):
        names, parts = zip(*by_structure[first : first + len(SERIES)], strict=True)
        chart, axes = create_chart(f"{name}-{first // len(SERIES) + 1}", title, x, y, 3.9)
        yield chart, axes, list(zip(SERIES, parts, strict=False))
        chart.figure.legend(
            axes.lines[-len(names) :],
            truncate_labels_uniquely(names),
            loc="outside lower center",
            ncols=2,
            fontsize=8,
        )


def plot_froc(rows: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    """Yield FROC charts from the `rows` of the FROC table, with one curve per structure."""
    for chart, axes, curves in _create_curve_charts(
        rows, "froc", "FROC", "false lesions a case", "recall"
    ):
        for colour, curve_rows in curves:
            x, y = (
                np.array([0, *(row[key] for row in curve_rows)], float)
                for key in ("false_per_case", "recall")
            )
            axes.plot(
                x, y, color=colour, drawstyle="steps-post", marker="o" * (len(x) < 30), markersize=3
            )
        axes.set_ylim(-0.02, 1.02)
        yield chart


def plot_reliability(rows: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    """Yield reliability diagrams from the `rows` of the reliability table."""
    labels = "Reliability", "mean probability", "share of true voxels"
    for chart, axes, curves in _create_curve_charts(rows, "reliability", *labels):
        axes.plot([0, 1], [0, 1], color=FOREGROUND, linewidth=0.7, linestyle="--")
        for colour, curve_rows in curves:
            x, y, voxels = (
                [row[key] for row in curve_rows]
                for key in ("mean_probability", "share_true", "voxels")
            )
            axes.plot(x, y, color=colour, linewidth=1)
            axes.scatter(x, y, 4 + 6 * np.log10(voxels), color=colour)
        yield chart


def plot_raw_against_processed(summary: Summary, raw_summary: RawSummary, metric: str) -> Chart:
    """Plot each structure's mean `metric` before and after post-processing."""
    names = list(summary.structures)[:MAX_ROWS]
    raw = np.array([raw_summary.structures[name].metrics[metric].mean for name in names], float)
    processed = np.array([summary.structures[name].metrics[metric].mean for name in names], float)
    chart, axes = create_row_chart(
        f"postprocessing-{metric}",
        f"{metric} before and after",
        f"mean {format_with_unit(metric, summary.units)}",
        names,
    )
    axes.hlines(range(len(names)), raw, processed, color="#9aa3ae")
    axes.plot(
        raw, range(len(names)), "o", color=ALERT, markerfacecolor="white", markersize=8, label="raw"
    )
    axes.plot(
        processed, range(len(names)), "o", color=POINT, markersize=4.5, label="post-processed"
    )
    if summary.protocol.definitions[metric].is_distance:
        set_distance_scale(axes, "x", np.nanmax([raw, processed], initial=1))
    chart.figure.legend(loc="outside upper right", ncols=2, fontsize=8)
    return chart


def plot_subgroups(
    summary: Summary, column: str, groups: Mapping[str, Group], number: int, metric: str
) -> Chart:
    """Plot the macro `metric` of the `groups` of `column`. `number` is part of the file name."""
    names = [
        f"{label} (n={group.macro_n[metric]})"
        for label, group in zip(
            truncate_labels_uniquely([v or "(none)" for v in groups], 18),
            groups.values(),
            strict=True,
        )
    ]
    chart, axes = create_row_chart(
        f"groups-{number}-{metric}",
        f"{metric} by {truncate_label(column)}",
        f"macro {format_with_unit(metric, summary.units)}",
        names,
    )
    axes.plot(
        np.array([group.macro[metric] for group in groups.values()], float),
        range(len(names)),
        "o",
        color=POINT,
    )
    bounds = np.array([group.get_macro_interval(metric) for group in groups.values()], float)
    axes.hlines(range(len(names)), *bounds.T, color=POINT, linewidth=1)
    if (overall := summary.macro[metric]) is not None:
        axes.axvline(overall, color=FOREGROUND, linewidth=0.8, linestyle="--")
    return chart


def plot_confusion_matrix(confusion: Mapping[str, Mapping[str, int]], order: list[str]) -> Chart:
    """Plot the row-normalised `confusion` matrix, limited to the classes with the highest error rate."""
    indices = {name: index for index, name in enumerate(["background", *order])}
    present = {name for reference, row in confusion.items() for name in (reference, *row)}

    def compute_error_rate(name: str) -> float:
        row = confusion.get(name, {})
        return 2.0 if name == "background" else 1 - row.get(name, 0) / (sum(row.values()) or 1)

    names = sorted(
        sorted(sorted(present), key=compute_error_rate)[-_MAX_CLASSES:],
        key=lambda n: (indices.get(n, len(indices)), len(n), n),
    )
    fractions = np.array(
        [
            [
                confusion.get(a, {}).get(b, 0) / (sum(confusion.get(a, {}).values()) or 1)
                for b in names
            ]
            for a in names
        ]
    )
    title = (
        "Confusion" if len(names) == len(present) else f"Confusion, the {len(names)} most confused"
    )
    chart, axes = create_chart("confusion", title, "predicted as", "reference", 4.3)
    image = axes.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none")
    labels = truncate_labels_uniquely(names, 16)
    axes.set_xticks(range(len(names)), labels, rotation=90, size=7.5)
    axes.set_yticks(range(len(names)), labels, size=7.5)
    axes.grid(False)
    chart.figure.colorbar(image, shrink=0.7, label="share of the reference's voxels")
    for (row, column), fraction in np.ndenumerate(
        fractions if len(names) <= 8 else np.empty((0, 0))
    ):
        if fraction >= 0.005:
            axes.text(
                column,
                row,
                f"{fraction:.0%}",
                ha="center",
                va="center",
                size=7.5,
                # Not THEME colours: the cells look the same in the dark theme.
                color="snow" if fraction > 0.4 else "black",
            )
    return chart


def plot_error_costs(summary: ErrorSummary) -> Iterator[Chart]:
    """Yield stacked bars of each error type's gain in Dice and in HD95, for the worst structures."""
    names = [
        n for n, costs in summary.structures.items() if any(c.volume_ml for c in costs.values())
    ]
    names = sorted(names, key=lambda name: summary.details[name].dice or 0)[:_MAX_ERROR_COST_ROWS]
    for metric, title in (
        (("dice", "Dice"), ("hd95", f"HD95 ({summary.length_unit})")) if names else ()
    ):
        chart, axes = create_row_chart(
            f"error-types-{metric}", f"Gain in {title}", "gain by correcting each type", names
        )
        chart.figure.set_figheight(chart.figure.get_figheight() + _LEGEND_INCHES)
        ends = np.zeros(len(names))
        for error_type, colour in ERROR_TYPE_COLOURS.items():
            costs = [summary.structures[name][error_type] for name in names]
            gains = np.maximum([getattr(cost, f"{metric}_gain") or 0 for cost in costs], 0)
            label = error_type.replace("_", " ")
            axes.barh(range(len(names)), gains, 0.7, ends, color=colour, label=label)
            ends = ends + gains
        axes.set_xlim(0, 1.03 * ends.max() or 1)
        chart.figure.legend(
            loc="outside lower center",
            ncols=4,
            frameon=False,
            fontsize=8,
            handlelength=1,
            columnspacing=1.2,
        )
        yield chart
