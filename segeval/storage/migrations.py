"""Migration of results of format versions 1 and 2 on loading. Stored statistics are not recomputed."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from segeval.aggregation.means import count_macro_cases
from segeval.aggregation.subgroups import list_subgroup_columns
from segeval.aggregation.summary import Group, Provenance, Summary
from segeval.aggregation.table import ScoreTable
from segeval.findings import Code
from segeval.storage.locations import Locations

# Version 1's structure name for binary masks whose foreground is 1 in some files and 255 in others.
VERSION1_BINARY_STRUCTURE = "1=255"

# These match stored message text, so they must not follow changes to the current messages.
_UNUSED_LABELS_PREFIX = "No structure uses these reference values: "
_COHORT_FAILURE = re.compile(r"(?s)(.*?) has no value\. The metric '(\w+)' failed")


def upgrade_version1(summary: Summary, table: ScoreTable) -> Summary:
    """Return a version 1 `summary` with the fields of later versions, derived from `table`."""
    protocol = summary.protocol
    in_macro = np.array([structure.in_macro for structure in summary.structures.values()], bool)

    def add_macro_counts(group: Group, column: str, value: str) -> Group:
        case_indices = [i for i, cell in enumerate(table.case_columns[column]) if cell == value]
        return replace(
            group, macro_n=count_macro_cases(table.select_cases(case_indices), protocol, in_macro)
        )

    stored_groups = summary.groups or {}
    groups = {
        column: {
            value: add_macro_counts(group, column, value)
            for value, group in stored_groups[column].items()
        }
        for column in list_subgroup_columns(table, protocol)
        if column in stored_groups
    }
    unused_labels_texts = [
        f.message.removeprefix(_UNUSED_LABELS_PREFIX)
        for f in summary.findings
        if f.message.startswith(_UNUSED_LABELS_PREFIX)
    ]
    return replace(
        summary,
        macro_n=count_macro_cases(table, protocol, in_macro),
        groups=groups or None,
        unscored=list(
            dict.fromkeys(f.case for f in summary.findings if f.level == "error" and f.case)
        ),
        unused_labels=[text.removesuffix(".") for text in unused_labels_texts],
    )


def build_version1_locations(provenance: Provenance) -> Locations | None:
    """Return the input paths that version 1 stored in `provenance`, or None if it has none."""
    if not (provenance.predictions and provenance.references):
        return None
    files = {
        case: {side: file.path if file else None for side, file in sides.items()}
        for case, sides in (provenance.inputs or {}).items()
    }
    return Locations("", provenance.predictions, provenance.references, files=files)


def upgrade_version2(summary: Summary, table: ScoreTable) -> Summary:
    """Add the `failed_metrics` that version 2 held as findings, and hide private subgroups.

    The stored JSON document, which `Results.summary` returns, is not changed.
    """
    failed_metrics: dict[str, list[str]] = {}
    for finding in summary.findings:
        is_cohort_failure = finding.code == Code.METRIC_FAILED and finding.case is None
        if is_cohort_failure and (match := _COHORT_FAILURE.match(finding.message)):
            failed_metrics.setdefault(match[2], []).append(match[1])
    columns = list_subgroup_columns(table, summary.protocol)
    groups = {name: group for name, group in (summary.groups or {}).items() if name in columns}
    return replace(
        summary,
        complete=summary.complete and not failed_metrics,
        failed_metrics=failed_metrics or None,
        groups=groups or None,
    )
