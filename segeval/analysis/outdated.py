"""Rejection of stored results whose values this release would compute differently.

`RULES` has one entry for each change that stored rows cannot be migrated across. `upgrade.py`
handles the other changes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segeval.autoconfig.values import GENERIC_FOREGROUNDS
from segeval.errors import UsageError, format_list
from segeval.findings import Code
from segeval.masks.label_edits import find_nested_structures
from segeval.metrics.intermediates import DISTANCES
from segeval.metrics.lesions.distances import LESION_HD95, LESION_SURFACES
from segeval.metrics.metric import Metric
from segeval.protocol.structures import BACKGROUND
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES, Status
from segeval.shell import format_command_line
from segeval.storage import output_files

_SURFACE_INTERMEDIATES = {DISTANCES, LESION_HD95, LESION_SURFACES}
_ONE_SIDED = (Status.MISSED, Status.SPURIOUS)


class IncompatibilityRule(NamedTuple):
    """One change in scoring that invalidates some stored values."""

    last_version: int  # the newest format version that the rule applies to
    applies: Callable[[Results, Metric], bool]  # whether that metric of those results may differ
    reason: str  # a clause that follows "because"


def _has_drawn_slice_distances(results: Results, metric: Metric) -> bool:
    """Return True if `metric` may use surfaces and a structure has `extent: drawn_slices`."""
    protocol = results.protocol
    reads_surfaces = (
        metric.needs is None
        or metric.name == "signed_assd"
        or not _SURFACE_INTERMEDIATES.isdisjoint(metric.needs)
    )
    return reads_surfaces and any(
        protocol.get_extent(name) == "drawn_slices" for name in protocol.structures or [""]
    )


def _has_filled_prediction(results: Results, metric: Metric) -> bool:
    """Return True if slices that a prediction's contours skip were filled in."""
    return any(
        finding.code == Code.SKIPPED_SLICES and finding.message.startswith("The prediction skips")
        for finding in results.findings
    )


def _has_same_input(results: Results, metric: Metric) -> bool:
    """Return True if a reference file was also used as the prediction."""
    return any(
        finding.code == Code.SAME_INPUT
        and not finding.message.startswith("Every prediction has the same bytes")
        for finding in results.findings
    )


def _has_misreading_warning(results: Results, metric: Metric) -> bool:
    """Return True if `results` have a warning that this release may treat as a misreading."""
    codes = (Code.INVERTED, Code.LABEL_MISMATCH, Code.TRANSPOSED)
    return any(finding.code in codes and finding.level != "info" for finding in results.findings)


def _has_relabelled_class(results: Results, metric: Metric) -> bool:
    """Return True if the predictions' only label was mapped to a different reference class."""
    relabel = results.protocol.prediction.relabel or {}
    is_inferred = any(finding.code == Code.BINARY_MASKS for finding in results.findings)
    return is_inferred and any(GENERIC_FOREGROUNDS.isdisjoint(pair) for pair in relabel.items())


def _has_inferred_background(results: Results, metric: Metric) -> bool:
    """Return True if the predictions' inferred background colour differs from the references'."""
    protocol = results.protocol
    return protocol.prediction.background != protocol.reference.background and any(
        finding.code == Code.BY_COLOUR and finding.message.startswith("The predictions'")
        and "as the background" in finding.message
        for finding in results.findings
    )  # fmt: skip


def _has_placement_by_header(results: Results, metric: Metric) -> bool:
    """Return True if a prediction was reoriented or cropped under `use_reference_header`."""
    return results.protocol.geometry.mismatch == "use_reference_header" and any(
        finding.code in (Code.REORIENTED, Code.CROPPED_GRID) for finding in results.findings
    )


def _has_inseparable_penalty(results: Results, metric: Metric) -> bool:
    """Return True if a signed `metric` may hold a penalty that the rows' statuses do not identify."""
    if not metric.is_signed:
        return False
    table = results.table
    if metric.source:  # the stored description of a plug-in lacks its rules for empty rows
        return bool(np.isin(table.statuses, (*_ONE_SIDED, *FAILURE_STATUSES)).any())
    if metric.unit != "mm":
        return False
    if results.protocol.reference.raters == "mean":
        sheet, statuses = (
            results.sheets.get(output_files.RATERS),
            [s.display_name for s in _ONE_SIDED],
        )
        if sheet is None or any(row["status"] in statuses for row in sheet.rows()):
            return True
    grids = results.statistics.provenance.grids
    penalties = np.array([[grids[c].penalty if c in grids else np.nan] for c in table.cases])
    is_penalty = np.isclose(np.abs(table.column(metric.name)), penalties, rtol=1e-9, atol=0)
    return bool((is_penalty & (table.statuses == Status.OK)).any())


def _has_conflicting_steps(results: Results, metric: Metric) -> bool:
    """Return True if post-processing one structure may have entered another, or changed a nested one."""
    protocol, names = results.protocol, results.table.structures
    members = {name: s.prediction for name, s in (protocol.declared_structures or {}).items()}
    nested = find_nested_structures(members)
    rules = {name: protocol.get_postprocess_rules(name) for name in names if name != BACKGROUND}
    bridges = {bridge for name in rules for bridge in protocol.get_lesion_rules(name).joined_by}
    reads_labels = bridges - set(rules) or (protocol.lesions.are_labelled and BACKGROUND in names)
    return len(names) > 1 and any(
        (steps.may_add_voxels and len(rules) > 1)
        or (steps.has_steps and (name in nested or reads_labels))
        for name, steps in rules.items()
    )


RULES = (
    IncompatibilityRule(
        2, _has_conflicting_steps, "post-processed structures now form one label map"
    ),
    IncompatibilityRule(
        2,
        _has_drawn_slice_distances,
        "distances under extent: drawn_slices are now measured within the drawn slices",
    ),
    IncompatibilityRule(
        2, _has_filled_prediction, "slices that a prediction's contours skip are no longer filled"
    ),
    IncompatibilityRule(2, _has_same_input, "the references were scored against themselves"),
    IncompatibilityRule(
        2, _has_misreading_warning, "the masks may be inverted, transposed or numbered differently"
    ),
    IncompatibilityRule(
        2, _has_relabelled_class, "a predicted class is no longer taken for another"
    ),
    IncompatibilityRule(
        2, _has_inferred_background, "the references alone now decide the background colour"
    ),
    IncompatibilityRule(
        2,
        _has_placement_by_header,
        "use_reference_header now disregards the header of every array of the reference's shape",
    ),
    IncompatibilityRule(2, _has_inseparable_penalty, "signed metrics no longer take a penalty"),
)


def require_current(results: Results, metrics: Collection[str]) -> None:
    """Raise UsageError if an entry of `RULES` applies to `results` for any of `metrics`."""
    definitions = [m for name, m in results.protocol.definitions.items() if name in metrics]
    for rule in RULES:
        if results.statistics.format_version > rule.last_version:
            continue
        if names := [metric.name for metric in definitions if rule.applies(results, metric)]:
            raise UsageError(
                f"The stored values of {format_list(names)} cannot be used, because {rule.reason}. "
                + format_rescore_advice(results)
            )


def format_rescore_advice(results: Results) -> str:
    """Return advice that ends in the command which scores `results` again in their directory."""
    provenance, directory = results.statistics.provenance, results.directory or Path("RESULTS")
    input_paths = [provenance.predictions or "PREDS", provenance.references or "REFS"]
    if (locations := results.locations) and locations.directory:
        input_paths = list(locations.sources.values())
    options = [
        "--config",
        str(directory / output_files.PROTOCOL),
        "--no-gates",
        "--out",
        str(directory),
    ]
    return (
        f"{directory} has format version {results.statistics.format_version}. Renew it from the same "
        "predictions, adding any --manifest, --images, --regions, --rater and --plugin of its run: "
        + format_command_line(["segeval", "run", *input_paths, *options])
    )
