"""Migration of results of format versions 1 and 2, for comparison with current results.

Changes that depend only on the rows are applied directly. If a version 1 input may now be read
differently, its case is rescored; the results are rejected if a value changes or a file is gone.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from segeval.aggregation.means import compute_metric_statistics
from segeval.aggregation.misses import find_misses
from segeval.aggregation.summary import Estimate
from segeval.analysis.messages import format_structure
from segeval.analysis.outdated import format_rescore_advice, require_current
from segeval.analysis.stored_case import StoredCase
from segeval.errors import InputError, UsageError
from segeval.findings import Code
from segeval.io.files import get_extension, get_probabilities_path, has_names
from segeval.masks.segmentation import normalize_name
from segeval.metrics.intermediates import LESIONS
from segeval.metrics.metric import CaseMetric
from segeval.results.results import Results
from segeval.scoring.reference import Grid
from segeval.scoring.rows import FAILURE_STATUSES, Status, build_row_columns
from segeval.scoring.scorer import score_absent_structures, score_aligned_case
from segeval.storage import output_files

_REREAD_EXTENSIONS = (".tif", ".tiff", ".gif", ".dcm")
_TRUE_NEGATIVE_METRICS = ("specificity", "accuracy")


def upgrade_results(
    results: Results, metrics: Collection[str], grids: Mapping[str, Grid]
) -> Results:
    """Migrate `results` to the current rules, or raise UsageError if `metrics` cannot be migrated.

    `grids` are those of any newer results on the same references.
    """
    require_current(results, metrics)
    if results.statistics.format_version == 1:
        return _migrate_version1(results, metrics, grids)
    return _remove_penalties(results) if results.statistics.format_version == 2 else results


def _remove_penalties(results: Results) -> Results:
    """Clear signed-metric cells that hold a penalty, and cohort estimates affected by unscored cases."""
    protocol, structures = results.protocol, results.statistics.structures
    if signed := [metric for metric in protocol.case_metrics if metric.is_signed]:
        table = replace(results.table, values=results.table.values.copy())
        for metric in signed:
            statuses = list(FAILURE_STATUSES)
            if isinstance(metric, CaseMetric):
                rules = {Status.MISSED: metric.missed, Status.SPURIOUS: metric.spurious}
                statuses += [status for status, rule in rules.items() if rule == "empty"]
            table.column(metric.name)[np.isin(table.statuses, statuses)] = np.nan
        results = _recompute_statistics(replace(results, table=table))
        structures = results.statistics.structures
    miss_counts = {
        metric.name: find_misses(results.table, protocol, metric).sum(axis=0).tolist()
        for metric in protocol.cohort_metrics
    }
    migrated = {}
    for index, (name, entry) in enumerate(structures.items()):
        cohort = {
            metric: Estimate(None, (None, None), estimate.n, miss_count)
            if (miss_count := miss_counts[metric][index])
            else estimate
            for metric, estimate in (entry.cohort or {}).items()
        }
        migrated[name] = replace(entry, cohort=cohort or None)
    return results.replace_statistics(structures=migrated)


def _migrate_version1(
    results: Results, metrics: Collection[str], grids: Mapping[str, Grid]
) -> Results:
    """Return a migrated copy of `results`, rescoring the cases in which `metrics` may differ."""
    table = replace(results.table, values=results.table.values.copy())
    results = replace(results, table=table)
    for metric in results.protocol.case_metrics:
        assert isinstance(metric, CaseMetric)
        _fill_empty_rows(results, metric)
        if metric.is_distance and grids:
            _cap_distances(results, metric, grids)
    requested_metrics = [name for name in results.protocol.metrics if name in metrics]
    results = _remove_penalties(results)
    for index, case in enumerate(table.cases):
        if affected_metrics := [
            name
            for name in requested_metrics
            if _may_have_changed(results, index, name, grids.get(case))
        ]:
            _require_unchanged_scores(results, index, affected_metrics)
    return _recompute_statistics(results)


def _recompute_statistics(results: Results) -> Results:
    """Return `results` with the per-structure statistics recomputed from its table."""
    by_metric = compute_metric_statistics(results.table, results.protocol)
    return results.replace_statistics(
        structures={
            name: replace(
                summary, metrics={metric: stats[i] for metric, stats in by_metric.items()}
            )
            for i, (name, summary) in enumerate(results.statistics.structures.items())
        }
    )


def _fill_empty_rows(results: Results, metric: CaseMetric) -> None:
    """Apply the current empty-mask rules of `metric` to the table of `results`, in place."""
    table = results.table
    values, statuses = table.column(metric.name), table.statuses
    if metric.absent == "computed":
        values[statuses == Status.ABSENT] = 1 if metric.is_fraction else 0
    if metric.missed == "worst" and metric.is_fraction:
        is_missed = statuses == Status.MISSED
        if LESIONS in (metric.needs or ()):
            is_missed = _find_missed_lesion_rows(results)
        values[is_missed & np.isnan(values)] = 0
    if metric.name == "soft_dice":
        values[statuses == Status.SPURIOUS] = 0
    if metric.spurious == "empty":
        values[np.isin(statuses, FAILURE_STATUSES) & (table.column("fn") == 0)] = np.nan


def _find_missed_lesion_rows(results: Results) -> np.ndarray:
    """Return a case × structure mask of the rows with at least one missed lesion."""
    table, sheet = results.table, results.sheets.get(output_files.LESIONS)
    if sheet is None:
        return table.statuses == Status.MISSED
    missed = {(row["case"], row["structure"]) for row in sheet.rows() if row["status"] == "missed"}
    return np.array(
        [[(case, name) in missed for name in table.structures] for case in table.cases], bool
    )


def _cap_distances(results: Results, metric: CaseMetric, grids: Mapping[str, Grid]) -> None:
    """Apply the current penalty bounds to distance `metric` in `results`, in place.

    With the diagonal penalty, no value exceeds it. With a fixed penalty, unscored rows get at least
    the diagonal of their case's entry in `grids`.
    """
    table = results.table
    for case, values, statuses in zip(
        table.cases, table.column(metric.name), table.statuses, strict=True
    ):
        if (grid := grids.get(case)) and results.protocol.empty.penalty_mm == "diagonal":
            values.clip(max=grid.penalty, out=values)
        elif grid:
            is_unscored = np.isin(statuses, FAILURE_STATUSES)
            values[is_unscored] = values[is_unscored].clip(
                min=np.hypot.reduce(np.multiply(grid.shape, grid.spacing))
            )


def _may_have_changed(results: Results, index: int, name: str, grid: Grid | None) -> bool:
    """Return True if metric `name` of case `index` may differ from its format version 1 value."""
    protocol, case = results.protocol, results.table.cases[index]
    metric, rules = protocol.definitions[name], protocol.surface
    if np.isin(results.table.statuses[index], FAILURE_STATUSES).any():
        return name in ("lesion_fp", "lesion_fp_volume_ml")  # these had no worst value
    if grid is None:  # no newer results are compared, so any reading differences are shared
        return False
    files = [
        Path(path)
        for path in (results.locations.files[case] if results.locations else {}).values()
        if path
    ]
    codes = {finding.code for finding in results.findings if finding.case == case}
    is_count_metric = isinstance(metric, CaseMetric) and bool(metric.from_counts)
    coarsest_axis = 2 - int(np.argmax(np.round(grid.spacing[::-1], 4)))
    has_implicit_name = any(
        any(isinstance(label, str) for label in s.prediction)
        and normalize_name(structure_name) not in map(normalize_name, map(str, s.prediction))
        for structure_name, s in (protocol.structures or {}).items()
    )
    has_npz = any(get_probabilities_path(path).exists() for path in files)
    depends_on_edge = (
        grid.dimensions == 2 or rules.image_edge == "open" or protocol.lesions.dilation > 0
    )
    depends_on_extent = (
        name in _TRUE_NEGATIVE_METRICS
        or protocol.include_background
        or protocol.has_postprocessing
        or (depends_on_edge and not is_count_metric)
    )
    has_no_tolerance = name == "nsd_0mm" or (name.startswith("nsd") and rules.tolerance_mm == 0)
    is_lesion_metric = LESIONS in (metric.needs or ())
    changes = {
        "how raster images and DICOM are read": any(
            get_extension(p) in _REREAD_EXTENSIONS for p in files
        ),
        "a mirrored .npz": protocol.prediction.is_soft and has_npz,
        "explicit lists of names": has_implicit_name and any(map(has_names, files)),
        # Version 1 recorded these two only as findings.
        "foreground lost by resampling": Code.RESAMPLED in codes,
        "the grid that is scored": Code.CROPPED_GRID in codes and depends_on_extent,
        "the plane of apl": name == "apl"
        and (grid.dimensions, rules.slice_axis) == (3, None)
        and coarsest_axis != grid.axial_axis,
        "the soft background": name == "soft_dice" and protocol.include_background,
        "what is post-processed": protocol.has_postprocessing
        and (protocol.include_background or protocol.lesions.instances == "labels"),
        "shared mesh surface": rules.method == "mesh" and has_no_tolerance,
        "one-slice volumes": is_lesion_metric
        and grid.dimensions == 2
        and protocol.lesions.connectivity_2d,
    }
    return any(changes.values())


def _require_unchanged_scores(results: Results, index: int, metrics: list[str]) -> None:
    """Rescore case `index`, and raise UsageError if that fails or any of `metrics` differs."""
    table, case = results.table, results.table.cases[index]
    stored_case = StoredCase.from_results(results, case)
    try:
        scores = score_aligned_case(stored_case.reload_case())
    except InputError as error:
        raise UsageError(
            f"The {metrics[0]} of case {case} may differ under today's rules, and cannot be "
            f"checked. {error} {format_rescore_advice(results)}"
        ) from None
    columns = [column.name for column in build_row_columns(results.protocol)]
    for structure_index, structure in enumerate(table.structures):
        row, rows = stored_case.row_names.get(structure, structure), scores.rows
        if row not in rows.structures:
            rows = score_absent_structures(scores, [row], results.protocol)
        row_values = rows.values[rows.structures.index(row)]
        for name in metrics:
            stored_value = table.column(name)[index, structure_index]
            current_value = row_values[columns.index(name)]
            if not np.isclose(stored_value, current_value, rtol=1e-9, atol=1e-6, equal_nan=True):
                digits = 4 if f"{stored_value:.4g}" != f"{current_value:.4g}" else 9
                raise UsageError(
                    f"The {name} of {format_structure(structure)} in case {case} "
                    f"was {stored_value:.{digits}g}, and is {current_value:.{digits}g} under "
                    f"today's rules. {format_rescore_advice(results)}"
                )
