"""A run's summary as tables for a terminal, with the definitions that affected their values."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from segeval.aggregation.formatting import (
    describe_definitions,
    describe_model_processing,
    escape_control_characters,
    format_size_class,
    format_value,
)
from segeval.aggregation.summary import (
    DistanceStatistics,
    Means,
    RawSummary,
    Summary,
    SweepStep,
    VariantMeans,
    get_miss_count,
)
from segeval.aggregation.summary import Group as Subgroup
from segeval.errors import format_count, format_list
from segeval.metrics.intermediates import TOLERANCE
from segeval.metrics.metric import Metric
from segeval.protocol.model import Protocol

_NAME_WIDTH = 26  # longer row names may be wrapped
_MIN_NAME_WIDTH = 12  # row names are wrapped down to this width if that avoids a second table
_DEFAULT_TABLE_METRICS = ("dice", "hd95", "nsd")
_SCORED_STATUSES = ("ok", "missed", "spurious", "absent")
# The row statuses that each count column sums. A column is shown only if it is not all zeros.
_STATUS_COLUMNS = {"missed": ["missed"], "spurious": ["spurious"], "unscored": ["missing", "error"]}


class Column(NamedTuple):
    """A table column. `heading` may have several lines. Rows beyond `cells` are blank."""

    heading: str
    cells: Sequence[str]
    is_case_count: bool = False  # it holds the n of the metric named by `heading`

    @property
    def width(self) -> int:
        return max(map(len, [*self.heading.splitlines(), *self.cells]))


def render_text(renderable: RenderableType, width: int) -> str:
    """Render `renderable` as plain text of at most `width` characters per line."""
    stream = io.StringIO()
    Console(file=stream, width=width, force_jupyter=False, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def _merge_case_counts(columns: Sequence[Column]) -> list[Column]:
    """Head the first case count column `n`. Keep a later one, under its metric, only if it differs."""
    first_counts, merged = None, []
    for column in columns:
        if not column.is_case_count:
            merged.append(column)
        elif first_counts is None:
            first_counts = column.cells
            merged.append(Column("n", column.cells))
        elif column.cells != first_counts:
            merged.append(Column(f"{column.heading}\nn", column.cells))
    return merged


def _measure_width(columns: Sequence[Column], gap: int) -> int:
    """Return the displayed width of `columns`, with `gap` characters before each."""
    return sum(column.width + gap for column in _merge_case_counts(columns))


def build_fitted_tables(
    names: Column,
    groups: Sequence[Sequence[Column]],
    width: int,
    name_width_fraction: float = 1 / 3,
    labels: Sequence[Column] = (),
) -> Group:
    """Split the column `groups` into tables that fit `width`, each led by `names` and `labels`.

    No group is split.
    """
    text_columns = [names, *labels]
    name_width = names.width + _measure_width(labels, gap=2)
    name_width = min(name_width, max(_NAME_WIDTH, int(width * name_width_fraction)))
    remaining_width = width - _measure_width([c for group in groups for c in group], gap=1)
    if remaining_width >= _MIN_NAME_WIDTH:
        name_width = min(name_width, remaining_width)
    pages: list[list[Column]] = [[]]
    for group in groups:
        if pages[-1] and name_width + _measure_width([*pages[-1], *group], gap=1) > width:
            pages.append([])
        pages[-1] += group
    parts: list[RenderableType] = []
    for page in pages:
        has_padding = name_width + _measure_width(page, gap=2) <= width
        padding, columns = (0, 0, 0, int(has_padding)), _merge_case_counts(page)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=padding)
        for column in text_columns:
            table.add_column(Text(column.heading), max_width=name_width, overflow="fold")
        for column in columns:
            table.add_column(Text(column.heading), justify="right", no_wrap=True)
        for row in zip_longest(
            *(column.cells for column in (*text_columns, *columns)), fillvalue=""
        ):
            if any(row[len(text_columns) :]):
                table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
        parts += [table, Text()]
    return Group(*parts)


def has_scores(summary: Summary) -> bool:
    """Return False if every case is missing or in error, with no row that could be scored."""
    return bool(summary.cases.scored or _count_rows(summary, _SCORED_STATUSES))


def _count_rows(summary: Summary, statuses: Collection[str]) -> int:
    """Count the rows of all structures that have one of `statuses`."""
    counts = (structure.counts for structure in summary.structures.values())
    return sum(by_status.get(status, 0) for by_status in counts for status in statuses)


def select_table_metrics(protocol: Protocol) -> list[Metric]:
    """Return the metrics that the user listed, or Dice, HD95 and NSD of the default list."""
    default_names = Protocol.model_fields["metrics"].default
    # Detection removes nsd from the default list if the default tolerance does not suit the data.
    is_default = protocol.metrics in (default_names, tuple(n for n in default_names if n != "nsd"))
    metrics = protocol.definitions.values()
    return [m for m in metrics if m.name in _DEFAULT_TABLE_METRICS or not is_default]


def build_summary_table(summary: Summary, width: int, *, verbose: bool = False) -> Group:
    """Build the tables, notes and status line that close a run, at most `width` characters wide.

    `verbose` adds every metric, the pooled (micro) values and every definition. If nothing could be
    scored, only the status line is built.
    """
    is_success = summary.complete and not summary.unaccepted_findings
    status_line = Text(_format_status_line(summary), style="bold" if is_success else "bold red")
    if not has_scores(summary):
        return Group(status_line)
    protocol = summary.protocol
    metrics = list(protocol.definitions.values()) if verbose else select_table_metrics(protocol)
    names = [
        name if structure.in_macro else f"{name} *"
        for name, structure in summary.structures.items()
    ]
    groups = [_build_metric_columns(summary, metric, verbose) for metric in metrics]
    groups[0][1:1] = _build_status_columns(summary)
    notes = _describe_table(summary, metrics, verbose)
    return Group(
        build_fitted_tables(Column("structure", [*names, "macro", "micro"]), groups, width),
        *_build_subgroup_tables(summary, metrics, width),
        *_build_lesion_tables(summary, width),
        *_build_sweep_tables(summary, metrics, width),
        *(Text(escape_control_characters(note), style="dim") for note in notes),
        status_line,
    )


def _format_status_line(summary: Summary) -> str:
    """Format the case counts, followed by any subset, failure, misreading or incomplete flag."""
    cases = summary.cases
    line = (
        f"{cases.scored:,} of {format_count(cases.total, 'case')} scored, "
        f"{cases.missing:,} missing, {cases.error:,} in error."
    )
    if cases.left_out:
        line += f" SUBSET: {cases.left_out:,} more have no prediction."
    if summary.failed_metrics:
        line += f" FAILED: {format_list(summary.failed_metrics)}."
    if codes := summary.unaccepted_findings:
        line += f" SUSPECTED MISREADING ({format_list(codes)}): see the findings."
    if not summary.complete:
        line += " INCOMPLETE: see the findings."
    return line


def _describe_table(summary: Summary, metrics: Sequence[Metric], verbose: bool) -> Iterator[str]:
    """Yield the notes under a table of `metrics`.

    Unless `verbose`, these are only the settings that differ from the defaults, the definitions of
    metrics outside the default list, and the rules for empty rows that occurred.
    """
    protocol, unit = summary.protocol, summary.length_unit
    names = [metric.name for metric in metrics]
    if verbose:
        yield "macro is the mean of the structures' means; micro pools the voxels of all of them."
        yield from describe_definitions(protocol, unit, names)
    else:
        implied = set(describe_definitions(Protocol(), unit))
        if "nsd" in names:  # its column shows the tolerance
            implied.update(TOLERANCE.describe(protocol, unit))
        definitions = describe_definitions(protocol, unit, names, include_empty_rules=False)
        yield from (sentence for sentence in definitions if sentence not in implied)
        yield from _describe_empty_rows(summary, metrics)
    yield from describe_model_processing(protocol)
    if summary.raw:
        yield "The raw means are those before post-processing."
    if not all(structure.in_macro for structure in summary.structures.values()):
        yield "* Not in the macro average."


def _describe_empty_rows(summary: Summary, metrics: Sequence[Metric]) -> Iterator[str]:
    """Yield how the empty and unscored rows that occurred enter the means of `metrics`."""
    empty = summary.protocol.empty
    case_metrics = [metric for metric in metrics if not metric.is_cohort]
    unsigned = [metric for metric in case_metrics if not metric.is_signed]
    one_sided = [status for status in ("missed", "spurious") if _count_rows(summary, [status])]
    if one_sided and any(metric.is_distance for metric in unsigned):
        penalty = (
            "the image diagonal"
            if empty.penalty_mm == "diagonal"
            else f"{empty.penalty_mm:g} {summary.length_unit}"
        )
        yield f"A {' or '.join(one_sided)} structure counts as a distance of {penalty}."
    if unsigned and _count_rows(summary, _STATUS_COLUMNS["unscored"]):
        yield "An unscored case counts with the worst values" + (
            ", or is left out if its reference is unreadable." if summary.cases.error else "."
        )
    if unsigned and empty.both == "perfect" and _count_rows(summary, ["absent"]):
        yield "A structure that is absent on both sides counts with the best values."
    if signed := [m.name for m in case_metrics if _get_macro_misses(summary, m.name)]:
        yield f"The means of {format_list(signed)} leave out the misses."


def _build_status_columns(summary: Summary) -> list[Column]:
    """Return a column of per-structure counts for each status group that occurs."""
    counts = [structure.counts for structure in summary.structures.values()]
    return [
        Column(heading, [str(sum(c.get(s, 0) for s in statuses)) for c in counts])
        for heading, statuses in _STATUS_COLUMNS.items()
        if _count_rows(summary, statuses)
    ]


def _build_metric_columns(summary: Summary, metric: Metric, show_micro: bool) -> list[Column]:
    """Build the columns of `metric`, n first. Each has a cell per structure, then any averages."""
    name, structures = metric.name, summary.structures.values()
    unit = summary.units[name]
    title = name if unit in ("", "count") or name.endswith(unit) else f"{name} {unit}"

    def build_value_column(statistic: str, values: Sequence[float | None]) -> Column:
        return Column(f"{title}\n{statistic}", [format_value(v, metric) for v in values])

    def build_n_column(heading: str, counts: Sequence[int], macro_count: int | None) -> Column:
        return Column(heading, [*map(str, counts), str(macro_count or "")], True)

    estimates = [structure.get_estimate(name) for structure in structures]
    values = [*(estimate.value for estimate in estimates), summary.macro[name]]
    if show_micro and name in summary.micro:
        values.append(summary.micro[name])
    tolerances = [f"{structure.tolerance_mm:g}" for structure in structures]
    if name == "nsd" and len(set(tolerances)) == 1:
        title = f"nsd at {tolerances[0]} {summary.length_unit}"
    columns = [
        build_n_column(name, [estimate.n for estimate in estimates], summary.macro_n.get(name)),
        build_value_column("cohort" if metric.is_cohort else "mean", values),
    ]
    if metric.is_signed and any(estimate.n_missed for estimate in estimates):
        counts = [estimate.n_missed for estimate in estimates]
        columns.append(_build_miss_column([*counts, _get_macro_misses(summary, name)]))
    if name == "hd95":
        distances = [d for s in structures if isinstance(d := s.metrics[name], DistanceStatistics)]
        columns.append(build_value_column("median", [d.median for d in distances]))
        columns.append(build_value_column("trimmed", [d.trimmed_mean for d in distances]))
        if any(d.n_trimmed for d in distances):
            columns.append(Column("worst\ndropped", [str(d.n_trimmed) for d in distances]))
    if name == "nsd" and len(set(tolerances)) > 1:
        columns.append(Column(f"nsd at\n{summary.length_unit}", tolerances))
    if (raw := summary.raw) and not metric.is_cohort:
        statistics = [structure.metrics[name] for structure in raw.structures.values()]
        columns += [
            build_n_column(f"raw {name}", [s.n for s in statistics], raw.macro_n.get(name)),
            build_value_column("raw mean", [*(s.mean for s in statistics), raw.macro[name]]),
        ]
        if any(counts := [get_miss_count(s) for s in statistics]):
            columns.append(_build_miss_column([*counts, _get_macro_misses(raw, name)]))
    return columns


def _get_macro_misses(means: Means | VariantMeans | RawSummary, metric: str) -> int | None:
    """Return how many rows the macro mean of the signed `metric` omits, or None if it is unsigned."""
    return (means.macro_n_missed or {}).get(metric)


def _build_miss_column(counts: Sequence[int | None]) -> Column:
    return Column("misses", ["" if count is None else str(count) for count in counts])


def _build_lesion_tables(summary: Summary, width: int) -> list[Group]:
    """Build the table of lesions found by size and of false positives, without empty columns."""
    if not summary.lesions:
        return []
    entries = list(summary.lesions.values())
    groups = [
        [
            Column(
                f"found\n{format_size_class(sizes[0])} ml",
                [f"{size.found}/{size.n}" for size in sizes],
            )
        ]
        for sizes in zip(*(entry.recall_by_size for entry in entries), strict=True)
        if any(size.n for size in sizes)
    ]
    for key, heading in (("with_reference", "with lesions"), ("empty_reference", "with none")):
        false_positives = [entry.false_positives[key] for entry in entries]
        if not any(counts.cases for counts in false_positives):
            continue
        groups.append(
            [
                Column(f"cases\n{heading}", [str(counts.cases) for counts in false_positives]),
                Column(
                    f"FP per case\n{heading}",
                    [format_value(counts.per_case) for counts in false_positives],
                ),
            ]
        )
    names = Column("lesions of", list(summary.lesions))
    return [build_fitted_tables(names, groups, width)] if groups else []


def _build_sweep_tables(summary: Summary, metrics: Sequence[Metric], width: int) -> list[Group]:
    """Build the table of macro means by probability threshold, if there was a sweep."""
    if not summary.sweep:
        return []
    names = Column("threshold", [f"{step.threshold:g}" for step in summary.sweep])
    case_metrics = [metric for metric in metrics if not metric.is_cohort]
    return [build_fitted_tables(names, _build_macro_columns(case_metrics, summary.sweep), width)]


def _build_subgroup_tables(summary: Summary, metrics: Sequence[Metric], width: int) -> list[Group]:
    """Build one table of macro means for each subgroup column."""
    tables = []
    for column, groups in (summary.groups or {}).items():
        cases = Column("cases", [str(group.cases) for group in groups.values()])
        names = Column(escape_control_characters(column), [value or "(none)" for value in groups])
        columns = [[cases], *_build_macro_columns(metrics, groups.values())]
        for metric, metric_columns in zip(metrics, columns[1:], strict=True):
            cells = [
                ""
                if low is None
                else f"{format_value(low, metric)} to {format_value(high, metric)}"
                for low, high in (
                    group.get_macro_interval(metric.name) for group in groups.values()
                )
            ]
            metric_columns[2:2] = [Column("95% CI", cells)] if any(cells) else []
        if all(group.lesions for group in groups.values()):
            lesions = [list((group.lesions or {}).values()) for group in groups.values()]
            totals = {"found": "tp", "missed": "fn", "false": "fp"}
            columns.append(
                [
                    Column(
                        f"lesions\n{heading}",
                        [
                            str(sum(getattr(s, key) for s in group_lesions))
                            for group_lesions in lesions
                        ],
                    )
                    for heading, key in totals.items()
                ]
            )
        tables.append(build_fitted_tables(names, columns, width))
    return tables


def _build_macro_columns(
    metrics: Collection[Metric], parts: Collection[Subgroup | SweepStep]
) -> list[list[Column]]:
    """Build one column group per metric, with a cell for each subgroup or threshold in `parts`."""
    return [
        [
            Column(metric.name, [str(part.macro_n.get(metric.name, "")) for part in parts], True),
            Column(
                f"macro\n{metric.name}",
                [format_value(part.macro[metric.name], metric) for part in parts],
            ),
            *([_build_miss_column(counts)] if any(counts) else []),
        ]
        for metric in metrics
        for counts in [[_get_macro_misses(part, metric.name) for part in parts]]
    ]
