"""The first pass of an audit: pairing the files and scoring their Dice, as `run` does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from segeval.autoconfig.cohorts import (
    resolve_from_sample,
    score_sampled_models,
)
from segeval.dataset.cohort import Cohort
from segeval.errors import SuggestedFix
from segeval.execution.dispatch import Executor, Progress
from segeval.execution.runner import Model, ScoredModel
from segeval.findings import Code
from segeval.protocol.input_sections import ValueRules
from segeval.protocol.loading import with_keys, with_values
from segeval.protocol.model import MIN_BOOTSTRAP_DRAWS, Protocol
from segeval.tuning.protocols import get_explicit_keys, remove_processing

# Predictions need not cover the references, nor references the predictions.
# An audit has no confusion matrix either.
_EXPECTED_CODES = (Code.MISSING_PREDICTION, Code.NO_REFERENCE, Code.NO_CLASSES)


def restrict_to_dice(protocol: Protocol) -> Protocol:
    """Return `protocol` with only what is needed to read the masks and count their overlap."""
    protocol = remove_processing(protocol)
    prediction = get_explicit_keys(protocol).get("prediction", {})
    prediction.pop("sweep", None)
    keys = {"gates": [], "aggregate": {}, "report": {}, "include_background": False}
    protocol = with_keys(protocol, metrics=["dice"], prediction=prediction, **keys)
    # An audit reports no interval.
    return with_values(protocol, "aggregate", bootstrap_draws=MIN_BOOTSTRAP_DRAWS)


def read_reference_as_prediction(protocol: Protocol) -> Protocol:
    """Return `protocol` for a model in the role of the reference, with the prediction's labels."""
    keys = get_explicit_keys(protocol)
    rules = {k: v for k, v in keys.get("prediction", {}).items() if k in ValueRules.model_fields}
    for structure in (structures := keys.get("structures") or {}).values():
        structure["reference"] = structure.pop("prediction", structure["reference"])
        structure.pop("extent", None)
    return with_keys(
        protocol, reference=rules, structures=structures or None, extent="whole", empty={}
    )


def select_model_fixes(fixes: Iterable[SuggestedFix]) -> list[SuggestedFix]:
    """Return the `fixes` that have an effect under `read_reference_as_prediction`."""
    return [
        fix
        for fix in fixes
        if not (fix.sides or any(setting.startswith("reference.") for setting in fix.settings))
    ]


def remove_predictions(cohort: Cohort) -> Cohort:
    """Return `cohort`, in which each reference is paired with itself, without predictions."""
    return replace(cohort, cases=[replace(case, prediction=None) for case in cohort.cases])


def keep_other_references(cohort: Cohort, paths: set[Path | None]) -> Cohort:
    """Return `cohort` without the cases whose reference is among `paths`."""
    return replace(cohort, cases=[case for case in cohort.cases if case.reference not in paths])


def score_cohorts(
    cohorts: Mapping[str, tuple[Cohort, Protocol]], executor: Executor, progress: Progress | None
) -> dict[str, ScoredModel]:
    """Decide how each model's files are read, and score them."""
    inputs = list(cohorts.values())
    models = [Model(*model) for model in resolve_from_sample(inputs, executor)]
    scored = score_sampled_models(inputs, models, executor, None, progress)
    return dict(zip(cohorts, map(_remove_expected_findings, scored), strict=True))


def _remove_expected_findings(model: ScoredModel) -> ScoredModel:
    findings = [
        finding
        for finding in model.results.findings
        if finding.code not in _EXPECTED_CODES
        and (finding.code != Code.SUBSET or model.cohort.left_out)
    ]
    return model._replace(results=model.results.replace_statistics(findings=findings))
