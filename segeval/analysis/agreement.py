"""Inter-rater agreement, the surface tolerances derived from it, and model-rater comparison."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, permutations
from math import ceil, floor, log10
from pathlib import Path
from typing import Any

from segeval.aggregation.labels import CohortLabels
from segeval.analysis.agreement_statistics import RaterPanel
from segeval.analysis.rater_claims import (
    apply_rater_gates,
    make_rater_claim,
    validate_primary_metric,
    validate_rater_gates,
)
from segeval.analysis.rater_pairs import RaterOutcome, RaterTask, run_rater_tasks
from segeval.autoconfig.cohorts import resolve_cohort
from segeval.autoconfig.frames import expand_frames
from segeval.dataset.case import Case
from segeval.dataset.cohort import Cohort
from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.execution.dispatch import Executor, Progress
from segeval.findings import Code, Finding, InputWarning
from segeval.masks.segmentation import sort_labels
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.protocol.parts import flatten_keys
from segeval.results.assembly import CohortContext, assemble_results
from segeval.results.studies import Agreement, AgreementSubgroup, SuggestedTolerance, Versions
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.section import Part
from segeval.surfaces.samples import Sample

TOLERANCE_PERCENTILE = 95


def measure_agreement(
    raters: Mapping[str, Cohort],
    model: Cohort | None,
    protocol: Protocol,
    executor: Executor,
    *,
    consensus_directory: Path | None,
    progress: Progress | None,
) -> tuple[Agreement, list[SuggestedFix]]:
    """Score all rater pairs, and `model` against each rater.

    Each cohort has the first rater's cases, with one rater's or the model's files as predictions.
    Consensus masks are written if `consensus_directory` is given. Returns the study and the fixes
    suggested for the model. Raises UsageError if no case is readable for all raters.
    """
    if model:
        validate_primary_metric(protocol)
        validate_rater_gates(protocol, None, model)
    resolved_protocol = _resolve_raters(raters, model, protocol, executor)
    rater_protocol = replace(
        resolved_protocol, protocol=_build_rater_protocol(resolved_protocol.protocol)
    )
    raters = {
        name: expand_frames(cohort, resolved_protocol.protocol, executor)
        for name, cohort in raters.items()
    }
    model = model and expand_frames(model, resolved_protocol.protocol, executor)
    tasks, missing_raters_by_case = _build_rater_tasks(raters, rater_protocol, consensus_directory)
    findings = [
        Finding(
            "error",
            Code.MISSING_RATING,
            f"Left out, since it has no annotation from {format_list(missing_raters)}.",
            name,
        )
        for name, missing_raters in missing_raters_by_case.items()
    ]
    if model:
        predictions = {case.name: case.prediction for case in model.cases}
        tasks = [
            replace(task, model=(predictions.get(task.name), resolved_protocol)) for task in tasks
        ]
    outcomes: dict[str, RaterOutcome] = {}
    for outcome in run_rater_tasks(executor, tasks):
        outcomes[outcome.name] = outcome
        if progress:
            progress(len(outcomes), len(tasks))
    findings += [finding for name in sorted(outcomes) for finding in outcomes[name].findings]
    outcomes = {name: outcome for name, outcome in sorted(outcomes.items()) if outcome.scores}
    if not outcomes:
        raise UsageError(f"No case could be read for every rater. {findings[-1].message}")
    excluded_count = len(missing_raters_by_case) + len(tasks) - len(outcomes)
    context = CohortContext(
        columns={case.name: case.columns for case in next(iter(raters.values())).cases},
        input_warnings=[
            InputWarning(Code.SAME_INPUT, f"{name} has the first rater's files.", [], None, True)
            for name, cohort in raters.items()
            if cohort.is_shared
        ],
    )
    pairwise_results = {
        pair: assemble_results(
            {name: outcome.scores[pair] for name, outcome in outcomes.items()},
            rater_protocol,
            replace(context, rater_pair=pair),
        )
        for pair in permutations(raters, 2)
    }
    model_results = {
        rater: assemble_results(
            {name: outcome.model_scores[rater] for name, outcome in outcomes.items()},
            resolved_protocol,
            replace(context, findings=model.findings, input_warnings=model.input_warnings),
        )
        for rater in raters
        if model
    }
    first_results = next(iter(pairwise_results.values()))
    panel = RaterPanel(list(raters), pairwise_results, model_results, resolved_protocol.protocol)
    findings += _generate_panel_findings(panel)
    unscored_count = max((results.unscored for results in model_results.values()), default=0)
    all_results = [*pairwise_results.values(), *model_results.values()]
    unaccepted_codes = {
        code for results in all_results for code in results.statistics.unaccepted_findings
    }
    failed_metrics = {name for r in all_results for name in r.statistics.failed_metrics or ()}
    incomplete_counts = {
        "excluded case": excluded_count,
        "unscored case": unscored_count,
        "failed cohort metric": len(failed_metrics),
        "suspected misreading": len(unaccepted_codes),
    }
    subgroup_panels = panel.split_by_subgroup()
    study = Agreement(
        unaccepted_findings=sorted(unaccepted_codes) or None,
        complete=not (excluded_count or unscored_count or failed_metrics),
        raters=list(raters),
        by_patient=first_results.table.patients is not None,
        cases=len(outcomes),
        left_out=excluded_count,
        unscored={"the model": unscored_count},
        structures=panel.structures,
        metrics=list(protocol.metrics),
        units=first_results.statistics.units,
        pairs=list(panel.generate_pair_rows()),
        ceiling=list(panel.generate_ceiling_rows()),
        model=list(panel.generate_model_rows()) if model else None,
        primary=make_rater_claim(panel),
        subgroups=[
            AgreementSubgroup(
                subgroup=column,
                value=value,
                cases=len(part.table.cases),
                ceiling=list(part.generate_ceiling_rows()),
                model=list(part.generate_model_rows()) if model else None,
                primary=make_rater_claim(part),
            )
            for (column, value), part in subgroup_panels.items()
        ],
        gates=apply_rater_gates(panel, subgroup_panels, incomplete_counts) if model else None,
        tolerances=_suggest_tolerances(outcomes, rater_protocol),
        findings=list(dict.fromkeys(findings)),
        protocol=resolved_protocol.protocol,
        provenance=Versions(first_results.statistics.provenance.versions),
    )
    return study, [fix for results in list(model_results.values())[:1] for fix in results.fixes]


def _resolve_raters(
    raters: Mapping[str, Cohort], model: Cohort | None, protocol: Protocol, executor: Executor
) -> ResolvedProtocol:
    """Complete `protocol` from the files, with the first of `raters` as the reference."""
    first, *other_raters = raters
    paths_by_rater = {
        name: {c.name: c.prediction for c in raters[name].cases} for name in other_raters
    }
    predictions = {case.name: case.prediction for case in model.cases} if model else {}
    cases = [
        replace(
            case,
            prediction=predictions.get(case.name),
            raters={first: case.reference}
            | {
                name: path for name in other_raters if (path := paths_by_rater[name].get(case.name))
            },
        )
        for case in raters[first].cases
    ]
    roots = {name: raters[name].predictions for name in other_raters}
    cohort = replace(model or raters[first], cases=cases, rater_roots=roots)
    return resolve_cohort(cohort, protocol, executor)[1]


def _build_rater_protocol(protocol: Protocol) -> Protocol:
    """Return `protocol` without its model-specific keys, since all raters supply references."""
    structures: dict[str, Any] | None = protocol.structures and {
        name: {
            "reference": structure.reference,
            "tolerance_mm": structure.tolerance_mm,
            "extent": structure.extent,
            "combine": structure.combine,
        }
        for name, structure in protocol.structures.items()
    }
    prediction_test_keys = {
        key.removeprefix("prediction."): value
        for key, value in flatten_keys(protocol, Part.TEST).items()
        if key.startswith("prediction.")
    }
    return with_keys(
        protocol, structures=structures, prediction=prediction_test_keys, postprocess={}
    )


def _build_rater_tasks(
    raters: Mapping[str, Cohort], resolved_protocol: ResolvedProtocol, directory: Path | None
) -> tuple[list[RaterTask], dict[str, list[str]]]:
    """Return a task per case that all `raters` annotated, and the missing raters of other cases."""
    cases_by_name: dict[str, dict[str, Case]] = defaultdict(dict)
    for rater, cohort in raters.items():
        for case in cohort.cases:
            if case.prediction:
                cases_by_name[case.name][rater] = replace(
                    case, prediction=case.reference, reference=case.prediction
                )
    unpaired = {name for cohort in raters.values() for name in cohort.unpaired}
    tasks, missing_raters_by_case = [], {}
    for name in sorted(cases_by_name.keys() | unpaired):
        if missing_raters := [
            r
            for r, cohort in raters.items()
            if r not in cases_by_name[name] and name not in cohort.unpaired
        ]:
            missing_raters_by_case[name] = missing_raters
        else:
            tasks.append(RaterTask(name, cases_by_name[name], resolved_protocol, directory))
    return tasks, missing_raters_by_case


def _generate_panel_findings(panel: RaterPanel) -> Iterator[Finding]:
    """Yield the cohort's notes, and the warnings and errors of the rater pairs and the model."""
    first_results = next(iter(panel.pairwise_results.values()))
    yield from (f for f in first_results.findings if f.level == "info" and f.case is None)
    for pair in combinations(panel.raters, 2):
        yield from (f for f in panel.pairwise_results[pair].findings if f.level != "info")
    # The model's findings repeat for each rater, apart from the file name, so keep one of each.
    yield from {
        (f.code, f.case or f.message): f
        for results in reversed(list(panel.model_results.values()))
        for f in results.findings
        if f.level != "info"
    }.values()


def _suggest_tolerances(
    outcomes: Mapping[str, RaterOutcome], resolved_protocol: ResolvedProtocol
) -> dict[str, SuggestedTolerance]:
    """Return, by structure, the `TOLERANCE_PERCENTILE` of distances over all rater pairs and cases."""
    labels = CohortLabels(
        [s for outcome in outcomes.values() for s in outcome.scores.values()],
        resolved_protocol.protocol,
        {},
    )
    samples = defaultdict(list)
    for outcome in outcomes.values():
        for row_name, sample in outcome.distances:
            samples[row_name].append(sample)
    tolerances, row_names = {}, labels.row_names
    for name, structure in labels.structures.items():
        tolerance = None
        if structure_samples := samples[row_names[name]]:
            # Round up, so that the percentile itself is within the tolerance.
            distance = Sample.concatenate(structure_samples).compute_percentile(
                TOLERANCE_PERCENTILE
            )
            steps_per_mm = 10 ** max(3, 1 - floor(log10(distance or 1)))  # 2+ significant digits
            tolerance = ceil(round(distance * steps_per_mm, 3)) / steps_per_mm
        # A binary structure lists every rater's foreground value, so that each can be the reference.
        relabels = (
            rater.protocol.reference.relabel or {} for rater in resolved_protocol.raters.values()
        )
        foreground_values = [
            n for relabel in relabels for n in relabel if len(labels.structures) == 1
        ]
        tolerances[name] = SuggestedTolerance(
            sort_labels([*structure.reference, *foreground_values]), tolerance
        )
    return tolerances
