"""Subgroup columns, and the bins of numeric ones. Other case columns are excluded from shared output."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from unicodedata import normalize

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.dataset.cohort import Cohort
from segeval.findings import Code
from segeval.io.image import FRAME
from segeval.protocol.loading import with_values
from segeval.protocol.model import Protocol

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d{1,2})?", re.I)
_NO_VALUE = re.compile(r"n/?a|nan|null|none|unknown|[-–?.]?|#[\w/]+[!?]?", re.I)
_AGE = "age"
# "40-49", "65 to 74 years", "<18" or "90+"
_AGE_RANGE = re.compile(r"(\d+ ?(-|–|to) ?\d+|[<>≤≥]=? ?\d+|\d+ ?\+)\D*")
_MAX_UNBINNED_VALUES = 8
_MIN_CASES_PER_BIN = 4

_MAX_SUBGROUPS = 50
RESERVED_COLUMNS = ("patient", "resampled")  # never subgroups by default
_DEFAULT_SUBGROUP_COLUMNS = (
    *("fold", "site", "center", "centre", "institution", "scanner", "vendor", "manufacturer"),
    *("modality", "sex", "gender", _AGE, "diagnosis", "split"),
)


def _parse_cell_number(cell: str) -> float | None:
    """Parse `cell` as a number with a decimal point or comma, or return None."""
    normalized = normalize("NFKC", cell).replace("−", "-")
    return float(normalized.replace(",", ".")) if _NUMBER.fullmatch(normalized) else None


def _list_non_numeric_cells(cells: Sequence[str]) -> list[str]:
    """List the `cells` that are neither numbers nor markers of a missing value, such as N/A.

    If every comma could be a thousands separator, as in 1,500, list the cells with a comma instead.
    """
    commas = [cell for cell in cells if "," in cell]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) for cell in commas):
        return commas
    return [
        cell for cell in cells if _parse_cell_number(cell) is None and not _NO_VALUE.fullmatch(cell)
    ]


def _has_exact_age(cells: Iterable[str]) -> bool:
    """Return True if a cell has a digit and is not a range such as 40-49."""
    return any(re.search(r"\d", cell) and not _AGE_RANGE.fullmatch(cell) for cell in cells)


def _compute_default_bin_edges(column: str, cells: Sequence[str]) -> list[float]:
    """Return bin edges near the quartiles of `cells`, or fewer quantiles for a small cohort.

    Non-numeric columns get none. Nor do category codes and columns with few distinct values, unless
    `column` is `age`, whose values could identify a patient.
    """
    values = np.array([n for n in map(_parse_cell_number, cells) if n is not None])
    distinct = np.unique(values)
    if len(distinct) <= (1 if column == _AGE else _MAX_UNBINNED_VALUES) or _list_non_numeric_cells(
        cells
    ):
        return []
    is_code = (
        not (distinct % 1).any() and distinct[0] in (0, 1) and np.ptp(distinct) < len(distinct)
    )
    if is_code and column != _AGE:
        return []
    bin_count = min(4, len(values) // _MIN_CASES_PER_BIN)
    # Rounded edges are easier to read, and do not reveal an individual patient's value.
    digits = 1 - int(np.floor(np.log10(np.ptp(distinct))))
    limits = np.unique(np.quantile(values, np.arange(1, bin_count) / bin_count).round(digits))
    return [limit for limit in limits.tolist() if distinct[0] < limit <= distinct[-1]]


def _format_bin_names(limits: Sequence[float]) -> list[str]:
    """Name the bins between the edges `limits`, in ascending order: "under 50", "50 or more"."""
    edges = [f"{limit:g}" for limit in sorted(set(limits))]
    middle = [f"{low} to under {high}" for low, high in pairwise(edges)]
    return [f"under {edges[0]}", *middle, f"{edges[-1]} or more"]


def _assign_bins(cells: Iterable[str], limits: Sequence[float]) -> list[str]:
    """Return the bin name of each of `cells` for the edges `limits`, or "" if it is no number."""
    names, edges = _format_bin_names(limits), sorted(set(limits))
    return [
        "" if n is None else names[bisect_right(edges, n)] for n in map(_parse_cell_number, cells)
    ]


def _list_analysed_columns(protocol: Protocol) -> list[str]:
    """List the subgroup columns that the ranking and the gates of `protocol` name."""
    columns = [protocol.ranking.subgroup, *(gate.subgroup for gate in protocol.gates)]
    return [column for column in columns if column]


def add_default_bins(protocol: Protocol, cohort: Cohort) -> Protocol:
    """Return `protocol` with default `aggregate.bins` for numeric subgroup columns without any.

    Adds to `cohort` a finding that lists the new edges, and a validation error for each explicitly
    binned column that is not numeric.
    """
    rules, default_edges = protocol.aggregate, {}
    # Bin edges are written to protocol.yaml, so they must not derive from a private column.
    binnable_columns = rules.subgroups or (_AGE, *_list_analysed_columns(protocol))
    for column in cohort.cases[0].columns.keys() - {"fold", "patient"}:
        cells = [case.columns[column] for case in cohort.cases]
        if column in rules.bins:
            if non_numeric := _list_non_numeric_cells(cells):
                cohort.add_validation_error(
                    f"aggregate.bins: the column '{column}' holds '{non_numeric[0]}', which is not "
                    "an unambiguous number. Correct that cell, or remove the column from aggregate.bins."
                )
        elif column in binnable_columns and (limits := _compute_default_bin_edges(column, cells)):
            default_edges[column] = limits
    if not default_edges:
        return protocol
    default_edges = dict(sorted(default_edges.items()))
    parts = [
        f"{name} at {', '.join(f'{n:g}' for n in limits)}" for name, limits in default_edges.items()
    ]
    cohort.add_info_finding(
        Code.BINNED, f"Subgroups divide {'; '.join(parts)}. See aggregate.bins."
    )
    return with_values(protocol, "aggregate", bins=rules.bins | default_edges)


def list_subgroup_columns(table: ScoreTable, protocol: Protocol) -> list[str]:
    """List the case columns of `table` that define subgroups.

    These are `fold`, the columns that `protocol.aggregate` names and, if it lists no `subgroups`,
    the default columns. A default column is skipped if it is empty, has over `_MAX_SUBGROUPS`
    values, or holds exact ages.
    """
    rules = protocol.aggregate
    candidates = {*_DEFAULT_SUBGROUP_COLUMNS, *_list_analysed_columns(protocol)} - {
        *RESERVED_COLUMNS
    }
    if protocol.cases.frames not in (None, "all"):
        candidates.add(FRAME)

    def is_default_subgroup(column: str) -> bool:
        cells = table.case_columns[column]
        return (
            column in candidates
            and not rules.subgroups
            and any(cells)
            and len(set(cells)) <= _MAX_SUBGROUPS
            and not (column == _AGE and _has_exact_age(cells))
        )

    requested_columns = ("fold", *rules.subgroups, *rules.bins)
    return [
        name
        for name in table.case_columns
        if name in requested_columns or is_default_subgroup(name)
    ]


def get_shareable_columns(table: ScoreTable, protocol: Protocol) -> dict[str, list[str]]:
    """Return the case columns that a shared file may hold: binned subgroups and `resampled`."""
    names = [*list_subgroup_columns(table, protocol), *table.case_columns.keys() & {"resampled"}]
    return {name: get_subgroup_values(table, name, protocol) for name in names}


def get_subgroup_values(table: ScoreTable, column: str, protocol: Protocol) -> list[str]:
    """Return each case's value in `column`, binned if `aggregate.bins` has limits for it."""
    cells, limits = table.case_columns[column], protocol.aggregate.bins.get(column)
    return _assign_bins(cells, limits) if limits else cells


def group_case_indices(table: ScoreTable, column: str, protocol: Protocol) -> dict[str, list[int]]:
    """Map each subgroup of `column` to its case indices, in bin order or else sorted."""
    indices_by_value: dict[str, list[int]] = {}
    for index, cell in enumerate(get_subgroup_values(table, column, protocol)):
        indices_by_value.setdefault(cell, []).append(index)
    limits = protocol.aggregate.bins.get(column)
    order = [*_format_bin_names(limits), ""] if limits else sorted(indices_by_value)
    return {value: indices_by_value[value] for value in order if value in indices_by_value}
