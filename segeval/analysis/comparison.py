"""Comparison of several models on the same cases: statistics, paired tests and ranks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from segeval.aggregation.formatting import describe_model_processing
from segeval.aggregation.summary import FORMAT_VERSION
from segeval.analysis.checkpoints import merge_metadata
from segeval.analysis.claims import (
    choose_primary_metric,
    resolve_endpoint_columns,
    validate_baseline,
)
from segeval.analysis.comparable import (
    list_shared_metrics,
    make_comparable,
    require_same_test,
)
from segeval.analysis.comparison_statistics import (
    CaseMetricComparison,
    CohortMetricComparison,
    ComparedModels,
    create_comparison,
)
from segeval.analysis.comparison_tests import run_comparison_tests
from segeval.analysis.messages import format_structures
from segeval.analysis.paired import get_macro_flags, list_all_structures
from segeval.analysis.ranking import (
    list_ranking_metrics,
    list_ranking_subgroups,
    rank_models,
    require_rankable,
    resolve_ranking,
)
from segeval.errors import UsageError, format_count, format_list
from segeval.findings import Code, Finding
from segeval.metrics.metric import CohortMetric
from segeval.protocol.model import Protocol
from segeval.protocol.parts import describe_key_differences, flatten_keys
from segeval.results.results import Results
from segeval.results.studies import (
    Comparison,
    ModelRow,
    PairRow,
    RankedMeans,
    Ranking,
    Versions,
    find_pairs_with_different_means,
)
from segeval.section import Part

_Evaluators = Mapping[str, CaseMetricComparison | CohortMetricComparison]  # by metric


class _MetricRoles(NamedTuple):
    """The names of the metrics that a comparison uses."""

    tested: list[str]
    primary: str | None
    reported: list[str]  # the tested, the ranked and the primary


def compare_models(
    models: Mapping[str, Sequence[Results]], protocol: Protocol, *, only_ranks: bool = False
) -> Comparison:
    """Compare `models` (name → runs) with the statistical tests and the ranking of `protocol`.

    `only_ranks` skips the pairwise tests. Raises UsageError if the runs differ in scoring rules or
    references, or lack a requested metric.
    """
    labels = {
        name: [name] if len(runs) == 1 else [f"{name} (run {n + 1})" for n in range(len(runs))]
        for name, runs in models.items()
    }
    runs = {
        label: run for name in models for label, run in zip(labels[name], models[name], strict=True)
    }
    require_same_test({name: run.protocol for name, run in runs.items()})
    shared_metric_names = list_shared_metrics([run.protocol for run in runs.values()])
    structure_names = list_all_structures(runs.values())
    protocol, findings = resolve_ranking(
        protocol,
        shared_metric_names,
        list(compress(structure_names, get_macro_flags(runs.values(), structure_names))),
    )
    metrics = _select_metrics(protocol, shared_metric_names, len(models), only_ranks)
    runs = make_comparable(runs, metrics.reported)
    by_model = {name: [runs[label] for label in run_labels] for name, run_labels in labels.items()}
    compared = _align_models(by_model, protocol, has_claim=bool(metrics.primary))
    evaluators = {n: create_comparison(protocol.definitions[n], compared) for n in metrics.reported}
    rows, macro = _summarise_models(evaluators, compared)
    rankings, ranked_means, ranking_findings = _compute_rankings(evaluators, compared, protocol)
    leaderboard = next((ranking.models for ranking in rankings.values()), [])
    tests = run_comparison_tests(evaluators, protocol, metrics.tested, metrics.primary, leaderboard)
    findings += [
        *_generate_run_findings(runs, protocol, metrics.reported),
        *_generate_pairing_findings(tests.pairs, rows),
        *ranking_findings,
    ]
    if len(models) > 1 and metrics.tested:
        alpha = protocol.comparison.alpha
        findings += _generate_power_findings(compared, tests.family_sizes, alpha)
    first_run, table, rules = next(iter(runs.values())), compared.table, protocol.ranking
    return Comparison(
        runs={name: len(run_labels) for name, run_labels in labels.items()},
        cases=len(table.cases),
        unscored={
            name: sum(run.unscored for run in model_runs) for name, model_runs in by_model.items()
        },
        unaccepted_findings=sorted(
            {c for r in runs.values() for c in r.statistics.unaccepted_findings}
        )
        or None,
        folds=len((first_run.statistics.groups or {}).get("fold", ())),
        patients=None if table.patients is None else int(table.patients.max()) + 1,
        structures=compared.structures,
        metrics=metrics.reported,
        tested=metrics.tested,
        units=first_run.statistics.units,
        models=rows,
        macro=macro,
        macro_n={n: {m: e.count_macro_cases(m) for m in models} for n, e in evaluators.items()},
        macro_structures=compared.macro_structures,
        statuses=sorted({s for run in runs.values() for s in run.statistics.list_statuses()}),
        pairs=tests.pairs,
        macro_pairs=tests.macro_pairs,
        primary=tests.primary,
        subgroups=tests.subgroups,
        ranked_by={"weights": rules.weights}
        if rules.weights
        else {"priority": list(rules.priority)},
        ranked_means=ranked_means,
        rankings=rankings,
        failed_metrics={
            name: list(dict.fromkeys(failed))
            for name, model_runs in by_model.items()
            if (failed := [m for run in model_runs for m in run.statistics.failed_metrics or ()])
        }
        or None,
        model_notes={
            label: list(describe_model_processing(run.protocol)) for label, run in runs.items()
        },
        metadata={m: merge_metadata([run.protocol.metadata for run in models[m]]) for m in models}
        if any(run.protocol.metadata for run in runs.values())
        else None,
        findings=findings,
        protocol=protocol,
        provenance=Versions(first_run.statistics.provenance.versions),
    )


def _select_metrics(
    protocol: Protocol, shared_names: list[str], model_count: int, only_ranks: bool
) -> _MetricRoles:
    """Return the metrics that `protocol` asks for. Raises UsageError if `shared_names` lacks one."""
    tested = [] if only_ranks else list(dict.fromkeys(protocol.comparison.metrics or shared_names))
    has_claim = model_count > 1 and not only_ranks
    primary = choose_primary_metric(protocol, shared_names) if has_claim else None
    ranked = list_ranking_metrics(protocol.ranking)
    reported = list(dict.fromkeys([*tested, *ranked, *([primary] if primary else [])]))
    if missing_names := [name for name in reported if name not in shared_names]:
        raise UsageError(
            f"Not every result has {format_list(missing_names)}. All of them have: "
            f"{format_list(shared_names, 40)}."
        )
    return _MetricRoles(tested, primary, reported)


def _align_models(
    models: Mapping[str, Sequence[Results]], protocol: Protocol, *, has_claim: bool
) -> ComparedModels:
    """Return what the comparable runs of `models` share. Raises if `protocol` does not fit them."""
    runs = [run for model_runs in models.values() for run in model_runs]
    if not (structures := list_all_structures(runs)):
        raise UsageError("The results have no structure to compare.")
    if has_claim:
        validate_baseline(protocol.comparison, list(models))
        resolve_endpoint_columns(protocol.comparison, structures, [])  # raises for an unknown name
    tables, is_in_macro = [run.table for run in runs], get_macro_flags(runs, structures)
    require_rankable(protocol, list(compress(structures, is_in_macro)))
    table = max(tables, key=lambda t: (t.patients is not None, t.max_distance < np.inf))
    subgroups = list_ranking_subgroups(protocol, tables)
    return ComparedModels(models, structures, is_in_macro, table, protocol.aggregate, subgroups)


def _summarise_models(
    evaluators: _Evaluators, compared: ComparedModels
) -> tuple[list[ModelRow], dict[str, dict[str, float | None]]]:
    """Return each model's rows, and the macro averages by metric and model."""
    rows: list[ModelRow] = []
    macro: dict[str, dict[str, float | None]] = {name: {} for name in evaluators}
    for name, evaluator in evaluators.items():
        for model in compared.models:
            model_rows = list(evaluator.generate_model_rows(model))
            means = np.array([row.mean for row in model_rows], float)
            macro[name][model] = compared.compute_macro_average(
                means, evaluator.find_invalid(model)
            )
            rows += model_rows
    return rows, macro


def _compute_rankings(
    evaluators: _Evaluators, compared: ComparedModels, protocol: Protocol
) -> tuple[dict[str, Ranking], dict[str, RankedMeans], list[Finding]]:
    """Return the rankings by scheme, the ranked means by metric, and findings; none for one model."""
    if len(compared.models) < 2:
        return {}, {}, []
    names, losses, means = list_ranking_metrics(protocol.ranking), {}, {}
    for name in names:
        losses[name], means[name] = evaluators[name].compute_ranking_inputs()
    sign = -1 if protocol.definitions[names[0]].better == "higher" else 1
    rankings = rank_models(
        list(compared.models), losses, protocol.ranking, compared.macro_structures, sign
    )
    findings = []
    if undefined_names := [name for name in names if not losses[name].has_value]:
        message = (
            f"No model has a value of {format_list(undefined_names)}, so the ranks do "
            "not depend on it."
        )
        findings.append(Finding("warning", Code.RANKING, message))
    return rankings, means, findings


def _generate_run_findings(
    runs: Mapping[str, Results], protocol: Protocol, metrics: list[str]
) -> Iterator[Finding]:
    """Yield findings for `runs` that are incomplete, outdated or processed differently."""
    first_name, expected = next(
        (name, flatten_keys(run.protocol, Part.MODEL)) for name, run in runs.items()
    )
    for name, run in runs.items():
        if codes := run.statistics.unaccepted_findings:
            message = f"{name} has a suspected misreading ({format_list(codes)}); see its findings."
            yield Finding("error", Code.INCOMPLETE, message)
        if run.unscored:
            message = (
                f"{name} has {format_count(run.unscored, 'unscored case')}. Each counts at "
                "the worst values, or is left out if its reference is unreadable."
            )
            yield Finding("warning", Code.INCOMPLETE, message)
        for metric_name, structures in (run.statistics.failed_metrics or {}).items():
            message = (
                f"{metric_name} failed on {format_structures(structures)} for model {name}, so "
                f"{name} ranks last by that metric."
            )
            yield Finding("error", Code.METRIC_FAILED, message)
        if excluded_count := run.statistics.cases.left_out:
            message = f"{name} was scored on a subset: it leaves out {format_count(excluded_count, 'case')}."
            yield Finding("warning", Code.SUBSET, message)
        if (version := run.statistics.format_version) < FORMAT_VERSION:
            message = (
                f"{name} has format version {version}. Its means were recomputed under the "
                "current rules for empty masks."
            )
            yield Finding("info", Code.OLDER_FORMAT, message)
        if differing_keys := describe_key_differences(
            expected, flatten_keys(run.protocol, Part.MODEL)
        ):
            message = (
                f"{first_name} and {name} were read or processed differently: "
                f"{format_list(differing_keys)}."
            )
            yield Finding("info", Code.MODEL_KEYS, message)
    if len(notes := {run.protocol.prior_processing for run in runs.values()}) > 1:
        declared = format_list(sorted(note or "none" for note in notes))
        message = f"The models declare different prior processing: {declared}."
        yield Finding("warning", Code.PRIOR_PROCESSING, message)
    for metric in protocol.cohort_metrics:
        if metric.name in metrics and not isinstance(metric, CohortMetric):
            message = (
                f"{metric.name} is compared by its stored values. For an interval and a test, "
                "give its file with --plugin."
            )
            yield Finding("warning", Code.ABSENT_PLUGIN, message)


def _generate_pairing_findings(pairs: list[PairRow], rows: list[ModelRow]) -> Iterator[Finding]:
    """Yield a finding if `pairs` cover other cases than the models' `rows` do."""
    if affected_structures := dict.fromkeys(
        pair.structure for pair in find_pairs_with_different_means(pairs, rows)
    ):
        message = (
            f"For {format_structures(affected_structures)}, paired differences and ranks use "
            "more cases than a model's own mean. If one model or run predicts a structure that "
            "the reference lacks, those that correctly omit it get the best value for that case."
        )
        yield Finding("info", Code.PAIRED_ROWS, message)


def _generate_power_findings(
    compared: ComparedModels, family_sizes: list[int], alpha: float
) -> Iterator[Finding]:
    """Yield a warning if the smallest attainable p-value, raw or corrected, exceeds `alpha`."""
    patient_count = int(compared.table.patient_indices.max()) + 1
    sample_size_text = format_count(
        patient_count, "case" if compared.table.patients is None else "patient"
    )
    min_p = 2.0 ** (1 - patient_count)
    if min_p > alpha:
        yield Finding(
            "warning",
            Code.TOO_FEW_CASES,
            f"With {sample_size_text} no difference by structure can be significant.",
        )
    elif min_p * (test_count := min(family_sizes, default=1)) > alpha:
        message = (
            f"With {sample_size_text}, no difference by structure can stay significant after correcting "
            f"for {test_count:,} tests. "
            "Choose fewer beforehand, with --metric or comparison.family."
        )
        yield Finding("warning", Code.TOO_MANY_TESTS, message)
