"""The standard charts of a run's report."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from segeval.aggregation.formatting import format_with_unit
from segeval.analysis.grades import GRADES, Grades
from segeval.kernels import Floats
from segeval.metrics.intermediates import AGREEMENT_LIMIT
from segeval.protocol.analysis_sections import ReportRules
from segeval.report.colours import ALERT, FOREGROUND, GRADE_COLOURS, POINT
from segeval.report.figures import (
    Chart,
    create_chart,
    create_row_chart,
    plot_points,
    set_distance_scale,
    set_general_tick_format,
    share_x_limits,
    truncate_label,
)
from segeval.report.volume_differences import compute_volume_differences
from segeval.results.results import Results
from segeval.scoring.rows import VOLUME_COLUMNS, Status
from segeval.stats.descriptive import describe_columns

_KIND_TITLES = {
    "large": "Large organs",
    "medium": "Medium structures",
    "small": "Small structures",
    "thin": "Thin structures",
}
MAX_ROWS, _MAX_ROWS_PER_CHART = 126, 42


def plot_distributions(results: Results, grades: Grades, metric: str) -> list[Chart]:
    """Return page-sized strip plots of `metric` on a shared axis, with the worst structures first."""
    order, charts = grades.worst_structures, []
    for number, first in enumerate(
        range(0, min(len(order), MAX_ROWS), _MAX_ROWS_PER_CHART), start=1
    ):
        structure_indices = order[first : first + _MAX_ROWS_PER_CHART]
        part = f", structures {first + 1}–{first + len(structure_indices)} of {len(order)}"
        name = f"distribution-{metric}" + (f"-{number}" if first else "")
        title = metric + part * (len(order) > len(structure_indices))
        charts.append(_plot_distribution(results, metric, structure_indices, name, title))
    share_x_limits(charts)
    return charts


def _plot_distribution(
    results: Results, metric: str, structure_indices: list[int], name: str, title: str
) -> Chart:
    """Plot `metric` of each case in `structure_indices`, with crosses for misses and failures."""
    table = results.table
    values = table.column(metric)[:, structure_indices]
    statuses = table.statuses[:, structure_indices]
    names = [table.structures[index] for index in structure_indices]
    chart, axes = create_row_chart(
        name, title, format_with_unit(metric, results.statistics.units), names
    )
    rows = np.arange(len(structure_indices)) + np.random.default_rng(0).uniform(
        -0.22, 0.22, values.shape
    )
    is_measured = np.isin(statuses, [Status.OK, Status.ABSENT])
    plot_points(axes, values[is_measured], rows[is_measured], POINT, values.size)
    plot_points(
        axes,
        values[~is_measured],
        rows[~is_measured],
        ALERT,
        values.size,
        marker="X",
        markersize=6,
        alpha=0.9,
    )
    medians = [results.statistics.structures[name].metrics[metric].median for name in names]
    if len(table.cases) > 1:
        axes.plot(
            np.array(medians, float),
            range(len(names)),
            "|",
            color=FOREGROUND,
            markersize=12,
            markeredgewidth=1.6,
        )
    if results.protocol.definitions[metric].is_distance:
        set_distance_scale(axes, "x", np.nanmax(table.column(metric), initial=1))
    return chart


def plot_dice_against_hd95(results: Results, grades: Grades, rules: ReportRules) -> Iterator[Chart]:
    """Yield a scatter plot for each size class, since each has different limits, on shared axes."""
    all_dice, all_hd95 = map(results.table.column, ("dice", "hd95"))
    lowest_limit = min(getattr(rules.min_dice, kind) for kind in grades.kinds)
    left = max(-0.03, min(np.nanmin(all_dice), lowest_limit - 0.15) - 0.05)
    max_distance = 2.5 * np.nanmax(all_hd95, initial=2 * grades.distance_limits.max())
    for kind, title in _KIND_TITLES.items():
        columns = np.array(grades.kinds) == kind
        dice, hd95 = all_dice[:, columns], all_hd95[:, columns]
        if np.isnan(dice).all():
            continue
        min_dice, max_hd95 = getattr(rules.min_dice, kind), getattr(rules.max_hd95_mm, kind)
        heading = (
            f"{title}: Dice ≥ {min_dice:g}, HD95 ≤ {max_hd95:g} {results.statistics.length_unit}"
        )
        chart, axes = create_chart(
            f"dice-hd95-{kind}", heading, "dice", format_with_unit("hd95", results.statistics.units)
        )
        set_distance_scale(axes, "y", max_distance)
        bottom, top = axes.get_ylim()
        axes.set_xlim(left, 1.01)
        for index, (colour, marker) in enumerate(zip(GRADE_COLOURS, "oDs^X", strict=True)):
            has_grade = grades.cells[:, columns] == index
            plot_points(
                axes, dice[has_grade], hd95[has_grade], colour, dice.size, alpha=0.85, marker=marker
            )
        for index, (is_low, is_far) in enumerate(product((False, True), repeat=2)):
            axes.fill_between(
                (left, min_dice) if is_low else (min_dice, 1.01),
                *((max_hd95, top) if is_far else (bottom, max_hd95)),
                color=GRADE_COLOURS[index],
                alpha=0.11,
                linewidth=0,
            )
            axes.text(
                0.015 if is_low else 0.985,
                0.98 if is_far else 0.06,
                textwrap.fill(GRADES[index].name, 13),
                transform=axes.transAxes,
                ha="left" if is_low else "right",
                va="top" if is_far else "bottom",
                size=8,
            )
        yield chart


def _get_counts_and_volumes(results: Results) -> tuple[Floats, ...]:
    """Return tp, fp, fn and both volumes of the rows in which both masks are nonempty."""
    table = results.table
    return tuple(
        table.column(name)[table.statuses == Status.OK]
        for name in ("tp", "fp", "fn", "ref_volume_ml", "pred_volume_ml")
    )


def plot_precision_recall(results: Results) -> Chart:
    """Plot precision against recall for the rows in which both masks are nonempty."""
    tp, fp, fn, *_ = _get_counts_and_volumes(results)
    recall, precision = tp / (tp + fn), tp / (tp + fp)
    chart, axes = create_chart("precision-recall", "Too much or too little", "recall", "precision")
    axis_min = min(recall.min(initial=0.8), precision.min(initial=0.8)) - 0.04
    top = 1 + (1 - axis_min) / 12
    axes.set(xlim=(axis_min, top), ylim=(axis_min, top))
    axes.axline((0, 0), slope=1, color=FOREGROUND, linewidth=0.7)
    plot_points(axes, recall, precision, POINT, len(recall))
    axes.text(0.02, 0.98, "Under-segmented", transform=axes.transAxes, va="top", size=8)
    axes.text(0.98, 0.02, "Over-segmented", transform=axes.transAxes, ha="right", size=8)
    return chart


class VolumeBias(NamedTuple):
    """One structure's mean relative volume difference over `n` cases."""

    n: int
    bias: float  # in per cent of the mean of both volumes
    half_width: float  # of the limits of agreement


def compute_volume_biases(results: Results) -> list[VolumeBias]:
    """Return each structure's bias, over the cases in which both masks are nonempty."""
    table = results.table
    reference, predicted = (
        np.where(table.statuses == Status.OK, table.column(c), np.nan) for c in VOLUME_COLUMNS
    )
    statistics = describe_columns(200 * (predicted - reference) / (predicted + reference), 100)
    limits = AGREEMENT_LIMIT * statistics["std"]
    return list(map(VolumeBias, statistics["n"].astype(int), statistics["mean"], limits))


def plot_volume_agreement(results: Results, rules: ReportRules) -> Chart:
    """Plot all structures in one Bland-Altman chart, in per cent since their volumes vary widely."""
    *_, reference, predicted = _get_counts_and_volumes(results)
    means = (reference + predicted) / 2
    differences = 100 * (predicted - reference) / means
    exceeds_limit = np.abs(predicted - reference) > rules.max_volume_error * reference
    unit = results.statistics.units["ref_volume_ml"]
    chart, axes = create_chart(
        "volume-agreement",
        "Volume agreement",
        f"mean of both volumes ({unit})",
        "prediction − reference (% of mean)",
    )
    plot_points(axes, means[~exceeds_limit], differences[~exceeds_limit], POINT, len(means))
    label = f"off by over {rules.max_volume_error:.0%}: {exceeds_limit.sum():,} of {len(means):,}"
    plot_points(
        axes,
        means[exceeds_limit],
        differences[exceeds_limit],
        ALERT,
        len(means),
        marker="D",
        label=label,
    )
    # A single bias line would be misleading for several structures.
    if (
        len(results.table.structures) == 1
        and (volume_bias := compute_volume_biases(results)[0]).n > 1
    ):
        axes.axhline(
            volume_bias.bias,
            color=FOREGROUND,
            linewidth=0.9,
            label=f"bias {volume_bias.bias:+.1f}%",
        )
        dashed: dict[str, Any] = {"color": FOREGROUND, "linewidth": 0.8, "linestyle": "--"}
        axes.axhline(
            volume_bias.bias - volume_bias.half_width,
            **dashed,
            label=f"limits of agreement ±{volume_bias.half_width:.0f}%",
        )
        axes.axhline(volume_bias.bias + volume_bias.half_width, **dashed)
    if len(means) > 1 and means.max() > 20 * means.min():
        axes.set_xscale("log")
        set_general_tick_format(axes.xaxis)
    chart.figure.legend(loc="outside lower center", ncols=2, fontsize=8)
    return chart


def plot_bland_altman(results: Results, max_charts: int) -> Iterator[Chart]:
    """Yield a Bland-Altman chart in absolute volume for at most `max_charts` structures."""
    unit = results.statistics.units["ref_volume_ml"]
    for number, entry in enumerate(
        islice(compute_volume_differences(results.table), max_charts), start=1
    ):
        title = f"Bland–Altman: {truncate_label(entry.structure)}"
        labels = f"mean of both volumes ({unit})", f"prediction − reference ({unit})"
        chart, axes = create_chart(f"bland-altman-{number}", title, *labels, height=3)
        # Fixed margins and few ticks halve the rendering time of these numerous charts.
        chart.figure.set_layout_engine(None)
        chart.figure.subplots_adjust(left=0.17, right=0.97, bottom=0.24, top=0.9)
        axes.locator_params(nbins=4)
        plot_points(axes, entry.means, entry.differences, POINT, len(entry.means))
        low, bias, high = entry.limits_and_bias
        axes.axhline(bias, color=FOREGROUND, linewidth=0.9, label=f"bias {bias:+.3g}")
        dashed: dict[str, Any] = {"color": FOREGROUND, "linewidth": 0.8, "linestyle": "--"}
        axes.axhline(
            low, **dashed, label=f"limits {low:+.3g} to {high:+.3g}, n = {len(entry.means)}"
        )
        axes.axhline(high, **dashed)
        chart.figure.legend(loc="lower center", ncols=2, fontsize=8)
        yield chart
