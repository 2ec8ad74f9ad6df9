"""Matplotlib figures in the report's style, and their SVG and PDF files. No global state changes."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from segeval.aggregation.formatting import escape_control_characters, format_quantity
from segeval.report.colours import FOREGROUND, GRID, SERIES
from segeval.storage.output_directory import WRITER_SIGNATURE, open_output_directory

WIDTH = 4.6  # inches; readable on a phone, and two fit side by side on a laptop
PAGE_WIDTH = 7.0  # inches; the text width of a two-column paper
MAX_VECTOR_POINTS = 3000
_MAX_LABEL_LENGTH = 26

_STYLE: dict[Any, Any] = {
    **{key: value for key, value in rcParamsDefault.items() if key != "backend"},
    "text.parse_math": False,  # a $ in a name is literal
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "segeval",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ae",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.color": GRID,
    "legend.frameon": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), FOREGROUND
    ),
    **dict.fromkeys(("xtick.color", "ytick.color"), "#9aa3ae"),
}

_SIDE_LABEL_POSITIONS = ((0.04, 0.5), (0.96, 0.5), (0.5, 0.95), (0.5, 0.05))


class Chart(NamedTuple):
    """A matplotlib figure with its file name and alternative text."""

    name: str  # the file's stem
    description: str
    figure: Figure

    @property
    def is_wide(self) -> bool:
        """True if the figure needs a report's full width."""
        return self.figure.get_figwidth() >= PAGE_WIDTH

    def render_bytes(self, file_format: str) -> bytes:
        """Return the chart as "svg" or "pdf", without a date, so that the output is reproducible."""
        stream = io.BytesIO()
        self.figure.savefig(
            stream,
            format=file_format,
            dpi=170,
            metadata={
                "Creator": WRITER_SIGNATURE,
                "Date" if file_format == "svg" else "CreationDate": None,
            },
        )
        return stream.getvalue()


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the report's style. Charts must be both created and rendered inside this context."""
    with rc_context(_STYLE), warnings.catch_warnings():
        # The browser renders the SVG text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_chart(
    name: str, title: str, x: str, y: str = "", height: float = 3.5
) -> tuple[Chart, Axes]:
    """Create an empty chart with the axis labels `x` and `y`. `height` is in inches."""
    figure = Figure((WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    return Chart(name, title, figure), axes


def create_row_chart(name: str, title: str, x: str, rows: Sequence[str]) -> tuple[Chart, Axes]:
    """Create an empty chart whose y axis lists `rows` from the top, at y = 0, 1, ...

    Returns the chart and its axes.
    """
    chart, axes = create_chart(
        name, title, x, height=1.1 + len(rows) * (0.3 if len(rows) < 12 else 0.19)
    )
    axes.set_yticks(range(len(rows)), truncate_labels_uniquely(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    if len(rows) > 25:
        axes.tick_params(axis="x", top=True, labeltop=True)
    return chart, axes


def truncate_label(label: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `label` on one line, with its middle elided if it exceeds `max_length`."""
    label = escape_control_characters(label).replace("\n", " ")
    return (
        label
        if len(label) <= max_length
        else f"{label[: max_length // 2]}…{label[1 - max_length // 2 :]}"
    )


def truncate_labels_uniquely(
    labels: Sequence[str], max_length: int = _MAX_LABEL_LENGTH
) -> list[str]:
    """Truncate `labels`. Those that would become equal keep their differing suffix."""
    shortened = [truncate_label(label, max_length) for label in labels]
    for text in {text for text in shortened if shortened.count(text) > 1}:
        duplicate_indices = [
            index for index, candidate in enumerate(shortened) if candidate == text
        ]
        prefix = commonprefix([labels[index] for index in duplicate_indices])  # noqa: RUF071, not paths
        start = max(
            (separator.end() for separator in re.finditer(r"[\W_]", prefix)), default=len(prefix)
        )
        for index in duplicate_indices:
            suffix = escape_control_characters(labels[index][start:]).replace("\n", " ")
            shortened[index] = f"{text[: min(start, max_length // 3)]}…{suffix}"
    return shortened


def plot_points(axes: Axes, x: Any, y: Any, colour: str, point_count: int, **style: Any) -> None:
    """Plot points. They are small and rasterised if the chart's `point_count` point count is large."""
    should_rasterize = point_count > MAX_VECTOR_POINTS
    style = {
        "marker": "o",
        "markersize": 2 if should_rasterize else 4.2,
        "alpha": 0.3 if should_rasterize else 0.7,
    } | style
    axes.plot(
        x, y, linestyle="", color=colour, markeredgewidth=0, rasterized=should_rasterize, **style
    )


def plot_lines(axes: Axes, x: Sequence[float], lines: Mapping[str, Sequence[float | None]]) -> None:
    """Plot `lines` (legend entry → y values) against `x`. At most 1 + len(SERIES) are drawn."""
    handles = [
        axes.plot(x, np.array(values, float), "o-", color=colour, markersize=3.5)[0]
        for values, colour in zip(lines.values(), (FOREGROUND, *SERIES), strict=False)
    ]
    if len(lines) > 1:
        names = truncate_labels_uniquely(list(lines))
        axes.legend(handles, names, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def share_x_limits(charts: Sequence[Chart]) -> None:
    """Set the x limits of the single-panel `charts` to the union of their current limits."""
    limits = [chart.figure.axes[0].get_xlim() for chart in charts]
    for chart in charts:
        chart.figure.axes[0].set_xlim(np.min(limits), np.max(limits))


def set_general_tick_format(axis: Any) -> None:
    """Label the major ticks of `axis` in the format "g", and hide the minor labels."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def set_distance_scale(axes: Axes, axis_name: str, max_distance: float) -> None:
    """Make axis "x" or "y" linear below 1 and logarithmic up to `max_distance`.

    A miss's penalty then does not compress the other values.
    """
    ticks = [
        0,
        *(
            t * 10**power
            for power in range(7)
            for t in (1, 3)
            if t * 10**power <= 1.3 * max_distance
        ),
    ]
    getattr(axes, f"set_{axis_name}scale")("symlog", linthresh=1, linscale=0.4)
    axes.set(**{f"{axis_name}ticks": ticks, f"{axis_name}lim": (-0.15, 1.3 * max(max_distance, 1))})
    set_general_tick_format(getattr(axes, f"{axis_name}axis"))


def plot_worst_cases(cards: Sequence[Mapping[str, Any]], unit: str) -> Iterator[Chart]:
    """Yield a chart for each of the run page's `cards` that has a thumbnail."""
    for number, card in enumerate(cards, start=1):
        if not (thumbnail := card["thumbnail"]):
            continue
        rows = ["overlay", "heat"] if thumbnail.max_distance else ["overlay"]
        figure = Figure((2.3 * len(thumbnail.views), 2.3 * len(rows) + 0.7), layout="constrained")
        for kind, row in zip(
            rows, figure.subplots(len(rows), len(thumbnail.views), squeeze=False), strict=True
        ):
            for view, axes in zip(thumbnail.views, row, strict=True):
                axes.set_axis_off()
                if (pixels := getattr(view, kind)) is None:
                    continue
                axes.imshow(pixels, interpolation="none")
                for side, position in zip(view.sides, _SIDE_LABEL_POSITIONS, strict=False):
                    axes.text(
                        *position,
                        side,
                        color="white",
                        transform=axes.transAxes,
                        ha="center",
                        va="center",
                    )
        title = f"{truncate_label(card['structure'])}, {truncate_label(card['case'])}"
        scale = (
            f"\nBelow: distance, 0 (violet) to {format_quantity(thumbnail.max_distance, 1)} {unit} "
            "(yellow)."
            if thumbnail.max_distance
            else ""
        )
        figure.suptitle(
            f"{title}: {thumbnail.caption}. The planes are {format_quantity(thumbnail.width, 0)} {unit} wide."
            f"\nBlue: reference; orange: prediction.{scale}",
            size=7,
        )
        yield Chart(f"worst-{number}", title, figure)


def save_figures(charts: Sequence[Chart], directory: Path) -> None:
    """Write each of `charts` to `directory` as SVG and PDF."""
    files = {f"{chart.name}.{kind}": (chart, kind) for chart in charts for kind in ("svg", "pdf")}
    with open_output_directory(directory) as out:
        out.require_replaceable(files)
        for name, (chart, kind) in files.items():
            out.write(name, partial(Path.write_bytes, data=chart.render_bytes(kind)))
