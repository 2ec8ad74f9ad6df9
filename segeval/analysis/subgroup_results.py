"""Results restricted to the cases of one subgroup."""

from __future__ import annotations

from dataclasses import replace

from segeval.aggregation.subgroups import group_case_indices, list_subgroup_columns
from segeval.aggregation.summary import FORMAT_VERSION, Group
from segeval.results.results import Results


def list_stored_subgroups(results: Results) -> list[str]:
    """List the subgroup columns whose statistics `results` hold under today's rules."""
    if results.statistics.format_version < FORMAT_VERSION:  # an upgrade does not recompute them
        return []
    stored = results.statistics.groups or {}
    return [c for c in list_subgroup_columns(results.table, results.protocol) if c in stored]


def index_subgroups(results: Results, column: str) -> dict[str, list[int]]:
    """Map each value of `column` to its case indices; empty unless it is a stored subgroup column."""
    if column not in list_stored_subgroups(results):
        return {}
    return group_case_indices(results.table, column, results.protocol)


def select_subgroup(results: Results, column: str, value: str, cases: list[int]) -> Results:
    """Return `results` with only the rows at the indices `cases`, the subgroup `value` of `column`.

    `statistics.structures` is that of the subgroup if `results` stored it, and otherwise unchanged.
    """
    selected = replace(results, table=results.table.select_cases(cases))
    if index_subgroups(results, column).get(value) != cases:
        return selected
    group: Group = (results.statistics.groups or {})[column][value]
    # `make_comparable` renames the structures of the table, and not those of the groups.
    structures = dict(zip(results.table.structures, group.structures.values(), strict=True))
    return selected.replace_statistics(structures=structures)
