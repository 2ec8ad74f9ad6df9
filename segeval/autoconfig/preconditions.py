"""Validation of a cohort against its protocol that needs no file to be opened."""

from __future__ import annotations

from dataclasses import replace

from segeval.aggregation.table import KEY_COLUMNS
from segeval.dataset.cohort import Cohort
from segeval.errors import SuggestedFix, format_suggestion
from segeval.io.image import FRAME
from segeval.protocol.model import Protocol, report_unloaded_plugins
from segeval.scoring.rows import build_row_columns


def add_validation_errors(cohort: Cohort, protocol: Protocol) -> Cohort:
    """Return a copy of `cohort` whose `validation_errors` include its conflicts with `protocol`."""
    errors, fixes = list(cohort.validation_errors), list(cohort.fixes)
    columns = cohort.cases[0].columns if cohort.cases else {}
    result_columns = {
        *KEY_COLUMNS,
        *(c.name for c in build_row_columns(protocol)),
        "resampled",
        "threshold",
    }
    errors += [
        f"The manifest's column '{name}' is also a column of the results. Rename it."
        for name in columns
        if name in result_columns
    ]
    errors += [
        f"aggregate.{key}: the manifest has no column '{name}'. {format_suggestion(name, columns)}"
        for key in (("subgroups", "bins") if columns.keys() - {"fold"} else ())
        for name in getattr(protocol.aggregate, key)
        if name not in (*columns, FRAME)
    ]
    if protocol.ensemble.method:
        errors.append(
            "The protocol is that of an ensemble. Write its masks with segeval apply, and score those "
            "without the keys ensemble and postprocess."
        )
    if protocol.has_region_files and not any(case.region for case in cohort.cases):
        errors.append("The protocol's region is in files. Pass their directory with --regions.")
    if protocol.reference.raters and not any(case.raters for case in cohort.cases):
        errors.append(
            "reference.raters needs further references. Pass each rater's directory with --rater."
        )
    if protocol.reference.raters == "mean" and protocol.cohort_metrics:
        name = protocol.cohort_metrics[0].name
        errors.append(
            f"{name} is a cohort metric and needs one reference per case, unlike reference.raters: mean."
        )
        fixes.append(SuggestedFix.from_settings("reference.raters=majority"))
    return replace(
        cohort, validation_errors=errors + report_unloaded_plugins(protocol), fixes=fixes
    )


def require_scorable(cohort: Cohort, protocol: Protocol) -> None:
    """Raise an error that lists the validation errors of `cohort` under `protocol`, if any."""
    add_validation_errors(cohort, protocol).raise_validation_errors()
