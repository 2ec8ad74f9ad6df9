"""The checks that one gate makes on a cohort or on one of its subgroups."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from segeval.aggregation.summary import MAX_LISTED_CASES, Check
from segeval.analysis.margins import check_margin, resolve_scopes
from segeval.analysis.messages import (
    describe_count_check,
    describe_limit_check,
    describe_margin_check,
    describe_worsening_check,
    format_structures,
)
from segeval.analysis.paired import (
    MetricMatrix,
    get_statuses,
    list_all_structures,
    list_macro_columns,
)
from segeval.analysis.paired_scores import PairedScores
from segeval.errors import (
    format_count,
    format_list,
)
from segeval.kernels import Bools, Floats
from segeval.metrics.metric import Metric
from segeval.protocol.analysis_sections import COUNT_LIMITS, EVERY_STRUCTURE, Gate
from segeval.results.results import Results
from segeval.scoring.rows import Status
from segeval.stats.descriptive import compute_mean, compute_nan_mean, to_json_number

_ROUNDING_TOLERANCE = 1e-12
_PERCENTILES = {"min": 0, "q1": 25, "median": 50, "q3": 75, "max": 100}


def find_reference_structures(results: Results) -> set[str]:
    """Return the structures of `results` that have a nonzero reference volume in any case."""
    volumes = np.nansum(results.table.column("ref_volume_ml"), axis=0)
    return {name for name, volume in zip(results.table.structures, volumes, strict=True) if volume}


def find_blocking_reason(
    gate: Gate,
    names: Sequence[str],
    results: Results,
    cohort_structures: set[str],
    subgroup_structures: set[str],
) -> str | None:
    """Return why `gate` lacks reference data in the structures `names` of `results`, or None.

    The two sets hold the structures that any reference of the cohort, and of the subgroup, has.
    """
    absent_structures = [name for name in names if name not in cohort_structures]
    if gate.structure in absent_structures:
        return f"No reference has '{gate.structure}'. Check its label."
    unused = results.statistics.unused_labels
    if absent_structures and unused and results.protocol.declared_structures:
        return (
            f"No reference has {format_structures(absent_structures)}, while no structure "
            f"uses the reference labels {format_list(unused)}. Check the labels."
        )
    if gate.structure in cohort_structures - subgroup_structures:
        return f"No reference of this subgroup has '{gate.structure}'."
    return None


class GateEvaluator:
    """Evaluates gates on `results` and an optional `baseline`, both from `make_comparable`.

    A column is an index into `structures`. A `misreading_reason` fails every check.
    """

    def __init__(
        self,
        results: Results,
        baseline: Results | None,
        misreading_reason: str | None,
        *,
        subgroup: tuple[str, str] | tuple[None, None] = (None, None),
        cohort_structures: set[str] | None = None,
    ) -> None:
        """Collect the structures of both results, and those with a nonzero reference volume.

        For results of one `subgroup` (column, value), `cohort_structures` are the structures that
        any reference of the whole cohort has.
        """
        self.subgroup = subgroup
        self.results, self.baseline = results, baseline
        self.misreading_reason = misreading_reason
        self.all_results = [results, *([baseline] if baseline else [])]
        self.structures = list_all_structures(self.all_results)
        self.macro_columns = list_macro_columns(self.all_results, self.structures)
        self.reference_structures = find_reference_structures(results)
        self.cohort_structures = cohort_structures or self.reference_structures

    def evaluate_gate(self, gate: Gate) -> Iterator[Check]:
        """Yield one check for each limit and scope of `gate`."""
        for key in COUNT_LIMITS:
            if (limit := getattr(gate, key)) is not None:
                yield from self._check_count(gate, key, limit)
        if not gate.metric:
            return
        metric = self.results.protocol.definitions[gate.metric]
        measure = f"{gate.statistic} {metric.name}"
        values = is_missed = None
        if metric.is_cohort:
            measure = measure.removeprefix("mean ")
        else:
            cells = MetricMatrix.from_results(self.results, metric.name, self.structures)
            use_magnitude = gate.statistic == "worst" and metric.is_signed
            values = abs(cells.values) if use_magnitude else cells.values
            is_missed = None if cells.misses is None else cells.misses > 0
        get_value = partial(self._get_statistic, self.results, gate.statistic, metric)
        for relation, limit in (("at least", gate.min), ("at most", gate.max)):
            if limit is None:
                continue
            for check in self._check_limit(
                gate, measure, relation, limit, values, get_value, is_missed
            ):
                check = self._finish_check(check)
                yield replace(check, message=describe_limit_check(check, gate, metric))
        if gate.max_worsening is not None:
            yield from self._check_worsening(gate, metric, measure, gate.max_worsening, is_missed)
        if gate.margin is not None:
            yield from self._check_margin(gate, metric, gate.margin)

    def _pair_scores(self, metric: Metric) -> PairedScores:
        assert self.baseline  # see `validate_gates`
        return PairedScores.from_results(self.results, self.baseline, metric, self.structures)

    def _check_margin(self, gate: Gate, metric: Metric, margin: float) -> Iterator[Check]:
        """Yield a check per scope that `metric` is non-inferior to the baseline under `margin`."""
        scores, alpha = self._pair_scores(metric), self.results.protocol.comparison.alpha
        for name, columns in self._get_scopes(gate).items():
            check = check_margin(scores, name, columns, margin, alpha)
            if blocking_reason := self._find_blocking_reason(
                gate, columns, self.reference_structures
            ):
                check = replace(check, passed=False, obstacle=blocking_reason)
            elif gate.structure == EVERY_STRUCTURE and not check.n:
                continue
            check = self._finish_check(check)
            yield replace(
                check, message=describe_margin_check(check, metric, "the baseline", alpha)
            )

    def _check_worsening(
        self, gate: Gate, metric: Metric, measure: str, limit: float, is_missed: Bools | None
    ) -> Iterator[Check]:
        """Yield a check per scope that `metric` is at most `limit` worse than in the baseline."""
        scores = case_worsening = None
        compute_losses = partial(self._compute_cohort_losses, metric)
        if not metric.is_cohort:
            scores = self._pair_scores(metric)
            if is_missed is not None:  # a miss that the baseline shares is no worsening
                baseline_cells = MetricMatrix.from_results(
                    self.all_results[1], metric.name, self.structures
                )
                is_missed = is_missed & (baseline_cells.misses == 0)
            case_worsening = np.subtract(*metric.to_loss(scores.values))
            compute_losses = partial(_compute_paired_losses, gate.statistic, metric, scores.values)
        scopes = self._get_scopes(gate)
        losses = {c: compute_losses(c) for columns in scopes.values() for c in columns}
        worsening = {c: to_json_number(np.subtract(*pair)) for c, pair in losses.items()}
        magnitude_prefix = "the size of " if metric.better == "nearer zero" else ""
        measure = f"the worsening of {magnitude_prefix}{measure}"
        sign = -1 if metric.better == "higher" else 1
        for check in self._check_limit(
            gate, measure, "at most", limit, case_worsening, worsening.__getitem__, is_missed
        ):
            check, columns = self._finish_check(check), scopes[check.structure]
            if pairs := [losses[c] for c in columns if worsening[c] is not None]:
                # Adding 0.0 turns -0.0 into 0.0.
                result, baseline = (sign * np.mean(pairs, axis=0) + 0.0).tolist()
                check = replace(check, baseline=baseline, result=result)
            if scores and (cases := [case for case, value in check.cases if value is not None]):
                # The sizes of a signed metric are compared, so those are shown.
                sizes = replace(scores, values=sign * metric.to_loss(scores.values) + 0.0)
                check = replace(check, case_changes=sizes.get_case_changes(columns, cases))
            yield replace(check, message=describe_worsening_check(check, gate, metric))

    def _finish_check(self, check: Check) -> Check:
        """Return `check` with its subgroup, and failed if there is a `misreading_reason`."""
        check = replace(check, subgroup=self.subgroup[0], subgroup_value=self.subgroup[1])
        if self.misreading_reason and check.passed:
            return replace(check, passed=False, obstacle=self.misreading_reason)
        return check

    def _get_scopes(self, gate: Gate) -> dict[str, list[int]]:
        """Map each scope of `gate` (a structure name or `MACRO`) to its structure indices."""
        return resolve_scopes(gate.structure, self.structures, self.macro_columns)

    def _find_blocking_reason(
        self, gate: Gate, columns: list[int], subgroup_structures: set[str]
    ) -> str | None:
        """Return why `gate` lacks reference data in `columns`, or None. Predictions have no effect."""
        names = [self.structures[column] for column in columns]
        return find_blocking_reason(
            gate, names, self.results, self.cohort_structures, subgroup_structures
        )

    def _check_limit(
        self,
        gate: Gate,
        measure: str,
        relation: str,
        limit: float,
        case_values: Floats | None,
        get_value: Callable[[int], float | None],
        is_missed: Bools | None,
    ) -> Iterator[Check]:
        """Yield a check without a message for each scope of `gate`.

        `get_value(column)` returns one structure's statistic; a scope's value is their mean.
        `case_values` (None for a cohort metric) and `is_missed` are case × structure. A True cell
        of `is_missed` fails its scope.
        """
        sign = 1 if relation == "at most" else -1
        for name, columns in self._get_scopes(gate).items():
            if blocking_reason := self._find_blocking_reason(
                gate, columns, self.reference_structures
            ):
                yield Check(
                    name, measure, None, relation, limit, False, [], obstacle=blocking_reason
                )
                continue
            values = [get_value(column) for column in columns]
            if case_values is None:
                is_in_reference = [
                    self.structures[column] in self.reference_structures for column in columns
                ]
                case_count = max(
                    (self._get_sample_size(gate, column) for column in columns), default=0
                )
                # A structure that is always missed can leave a cohort metric undefined. That must
                # fail the check instead of dropping out of the mean.
                is_undefined = any(
                    is_present and column_value is None
                    for is_present, column_value in zip(is_in_reference, values, strict=True)
                )
                has_rows = any(is_in_reference) or values != [None]
            else:
                has_values = ~np.isnan(case_values[:, columns])
                case_count, has_rows = int(has_values.any(axis=1).sum()), bool(has_values.any())
                is_undefined = any(
                    column_has_values.any() and column_value is None
                    for column_has_values, column_value in zip(has_values.T, values, strict=True)
                )
            value = None if is_undefined else compute_mean(values)
            if is_missed is not None and (misses := is_missed[:, columns]).any():
                cases = [self.results.table.cases[i] for i in np.flatnonzero(misses.any(axis=1))]
                blocking_reason = (
                    f"It has no value in {format_count(int(misses.sum()), 'row')}, where only one side has "
                    f"the structure or the case is unscored: {format_list(cases, MAX_LISTED_CASES)}."
                )
                missed_cases: list[tuple[str, float | None]] = [(case, None) for case in cases]
                yield Check(
                    name,
                    measure,
                    value,
                    relation,
                    limit,
                    False,
                    missed_cases,
                    case_count,
                    blocking_reason,
                )
                continue
            if gate.structure == EVERY_STRUCTURE and not has_rows:
                continue
            passed = value is not None and sign * (value - limit) <= _ROUNDING_TOLERANCE
            worst_cases = (
                []
                if passed or case_values is None
                else self._find_worst_cases(case_values[:, columns], sign, limit)
            )
            yield Check(name, measure, value, relation, limit, passed, worst_cases, case_count)

    def _find_worst_cases(
        self, values: Floats, sign: int, limit: float
    ) -> list[tuple[str, float | None]]:
        """Return `(case, mean)` of the cases furthest beyond `limit`, or the nearest if none exceeds it."""
        means = compute_nan_mean(values, 1)
        order = np.argsort(-sign * means, kind="stable")[
            : min(MAX_LISTED_CASES, np.count_nonzero(~np.isnan(means)))
        ]
        selected_indices = [index for index in order if sign * (means[index] - limit) > 0] or order
        return [
            (self.results.table.cases[index], float(means[index])) for index in selected_indices
        ]

    def _get_sample_size(self, gate: Gate, column: int) -> int:
        """Return n for the metric of `gate` in `column`, or 0 if the results lack that structure."""
        statistics = self.results.statistics.structures.get(self.structures[column])
        return statistics.get_estimate(gate.metric).n if statistics and gate.metric else 0

    def _get_statistic(
        self, results: Results, statistic: str, metric: Metric, column: int
    ) -> float | None:
        """Return the stored `statistic` of `metric` in `column` of `results`, or None if undefined."""
        structure_summary = results.statistics.structures.get(self.structures[column])
        if structure_summary is None:  # it is only in the other results
            return None
        estimate = structure_summary.get_estimate(metric.name)
        estimate_fields = {
            "mean": estimate.value,
            "n": estimate.n,
            "ci_low": estimate.ci95[0],
            "ci_high": estimate.ci95[1],
        }
        if statistic in estimate_fields:
            return estimate_fields[statistic]
        if statistic == "pooled":
            return structure_summary.pooled.get(metric.name)
        stats = structure_summary.metrics[metric.name]
        if statistic != "worst" or stats.min is None or stats.max is None:
            return getattr(stats, statistic, None)
        return {"higher": stats.min, "lower": stats.max, "nearer zero": max(-stats.min, stats.max)}[
            metric.better
        ]

    def _compute_cohort_losses(self, metric: Metric, column: int) -> Floats:
        """Return the [current, baseline] loss of cohort `metric` in `column`; NaN if undefined."""
        values = [self._get_statistic(side, "mean", metric, column) for side in self.all_results]
        return metric.to_loss(np.array(values, float))

    def _check_count(self, gate: Gate, key: str, limit: int) -> Iterator[Check]:
        """Yield a check per scope that at most `limit` rows have the status that `key` counts."""
        statuses = get_statuses(self.results, self.structures)
        is_counted = statuses == (Status.SPURIOUS if key == "max_spurious" else Status.MISSED)
        if key == "max_newly_missed" and self.baseline:
            is_counted &= get_statuses(self.baseline, self.structures) == Status.OK
        noun = f"{key.removeprefix('max_').replace('_', ' ')} case"
        measure = f"the number of {noun}s"
        for name, columns in self._get_scopes(gate).items():
            # A count is defined even if this subgroup lacks the structure.
            blocking_reason = self._find_blocking_reason(gate, columns, self.cohort_structures)
            if not (blocking_reason or self.cohort_structures or key == "max_spurious"):
                blocking_reason = "No reference has any structure that could be missed."
            count = int(is_counted[:, columns].sum())
            cases = np.flatnonzero(is_counted[:, columns].any(axis=1)) if count > limit else ()
            failing_cases: list[tuple[str, float | None]] = [
                (self.results.table.cases[i], None) for i in cases
            ]
            passed = count <= limit and not blocking_reason
            check = Check(
                name,
                measure,
                count,
                "at most",
                limit,
                passed,
                failing_cases,
                obstacle=blocking_reason,
            )
            check = self._finish_check(check)
            yield replace(check, message=describe_count_check(check, noun, name))


def _compute_paired_losses(
    statistic: str, metric: Metric, paired_values: Floats, column: int
) -> Floats:
    """Return the [current, baseline] loss of `statistic` in `column`; NaN without paired cases.

    `paired_values` is 2 × case × structure, in that order. The statistic "worst" selects the case
    that worsened most.
    """
    values = paired_values[:, :, column]
    values = values.compress(~np.isnan(values[0]), axis=1)
    if not values.size:
        return np.full(2, np.nan)
    if statistic == "worst":
        losses = metric.to_loss(values)
        return losses[:, np.argmax(losses[0] - losses[1])]
    if statistic == "mean":
        return metric.to_loss(values.mean(axis=1))
    return metric.to_loss(np.percentile(values, _PERCENTILES[statistic], axis=1))
