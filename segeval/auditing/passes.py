"""The two kinds of audit, from paired files to an `Audit`: of references, and of predictions alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from segeval.auditing.cohorts import score_cohorts, select_model_fixes
from segeval.auditing.features import CohortFeatures, measure_cohort
from segeval.auditing.mask_signals import flag_masks
from segeval.auditing.model_signals import flag_predictions
from segeval.auditing.ordering import compute_risk_coverage, list_predictions
from segeval.auditing.outcome import Audit
from segeval.auditing.position_signals import flag_positions
from segeval.auditing.review import ReviewRow, list_disagreements, merge_flags
from segeval.auditing.skipped import list_skipped_signals
from segeval.dataset.cohort import ONLY_PREDICTED, Cohort
from segeval.errors import UsageError
from segeval.execution.dispatch import Executor, Progress
from segeval.execution.runner import ScoredModel
from segeval.findings import merge_findings
from segeval.protocol.model import Protocol

Cohorts = dict[str, tuple[Cohort, Protocol]]  # by model


def audit_references(
    cohorts: Cohorts, unreferenced: Cohorts, executor: Executor, progress: Progress | None
) -> Audit:
    """Flag the references of `cohorts`, and order the predictions if there are several models.

    `unreferenced` pairs the models with each other on the cases that have no reference.
    """
    models, features = _measure_models(cohorts, executor, progress, has_references=True)
    shapes = features.stack("shapes")
    flags = [
        *flag_masks(features, shapes),
        *flag_positions(features, shapes),
        *flag_predictions(features),
    ]
    predictions = list_predictions(features, has_references=True)
    other_models: dict[str, ScoredModel] = {}
    if unreferenced:
        other_models, others = _measure_models(
            unreferenced, executor, progress, has_references=False
        )
        predictions += list_predictions(others, has_references=False)
    predictions.sort(key=lambda row: (-row.disagreement, row.case))
    return _build_audit(
        merge_flags(flags, features),
        features,
        models,
        other_models,
        has_references=True,
        skipped=list_skipped_signals(features, shapes),
        predictions=predictions,
        curve=compute_risk_coverage(predictions),
    )


def audit_predictions(cohorts: Cohorts, executor: Executor, progress: Progress | None) -> Audit:
    """Order all rows by disagreement. The reference of `cohorts` is the first model."""
    models, features = _measure_models(cohorts, executor, progress, has_references=False)
    return _build_audit(list_disagreements(features), features, models, {}, has_references=False)


def _measure_models(
    cohorts: Cohorts, executor: Executor, progress: Progress | None, *, has_references: bool
) -> tuple[dict[str, ScoredModel], CohortFeatures]:
    """Score `cohorts` and measure their features. Raises `UsageError` if no mask can be read."""
    models = score_cohorts(cohorts, executor, progress)
    results = next(iter(models.values())).results
    if any(model.results.table.structures for model in models.values()):
        features = measure_cohort(
            list(models.values()), executor, progress, has_references=has_references
        )
        if features.stack("is_usable").any():
            return models, features
    causes = [f.message for f in results.findings if f.level == "error"] or [
        "No file has a structure."
    ]
    raise UsageError(f"No case could be audited. {causes[0]}", *results.fixes)


def _build_audit(
    rows: Sequence[ReviewRow],
    features: CohortFeatures,
    models: Mapping[str, ScoredModel],
    other_models: Mapping[str, ScoredModel],
    **fields: Any,
) -> Audit:
    all_results = {name: model.results for name, model in {**models, **other_models}.items()}
    fixes = [
        fix for results in all_results.values() for fix in results.fixes if fix != ONLY_PREDICTED
    ]
    return Audit(
        sorted(rows, key=lambda row: (-row.score, row.case, row.structure)),
        len(features.cases),
        len(features.structures),
        {name: model.results for name, model in models.items()},
        merge_findings({name: results.findings for name, results in all_results.items()}),
        fixes if fields["has_references"] else select_model_fixes(fixes),
        **fields,
    )
