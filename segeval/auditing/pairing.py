"""Pairing the files of an audit, and reporting the predictions that cannot be paired."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from os import PathLike
from typing import NamedTuple

from segeval.auditing.cohorts import (
    keep_other_references,
    read_reference_as_prediction,
    remove_predictions,
    select_model_fixes,
)
from segeval.auditing.passes import Cohorts
from segeval.dataset.cohort import Cohort
from segeval.errors import UsageError, format_count, format_list
from segeval.findings import Code, Finding
from segeval.protocol.model import Protocol

_REFERENCES = "references"  # the name of the scores without a model

InputPath = str | PathLike[str]
# Pairs predictions, or None, with references. Raises `UsageError` if they cannot be scored.
PairFiles = Callable[[InputPath | None, InputPath, Protocol], tuple[Cohort, Protocol]]


class AuditInputs(NamedTuple):
    """The cohorts of an audit, with the findings of their pairing."""

    paired: Cohorts
    unreferenced: Cohorts  # the models against the first one, on the cases without a reference
    findings: list[Finding]


def list_references(references: InputPath, protocol: Protocol, pair: PairFiles) -> AuditInputs:
    """Return the cohort of `references`, without predictions."""
    cohort, rules = _pair_model(None, references, protocol, pair)
    return AuditInputs({_REFERENCES: (remove_predictions(cohort), rules)}, {}, [])


def pair_models(
    models: Mapping[str, InputPath], protocol: Protocol, pair: PairFiles
) -> AuditInputs:
    """Pair each of `models` with the first one, which has the role of the references."""
    (first_name, first_path), *others = models.items()
    rules = read_reference_as_prediction(protocol)
    try:
        paired = {
            f"{name} against {first_name}": pair(path, first_path, rules) for name, path in others
        }
    except UsageError as error:
        raise UsageError(
            f"The first model, {first_name}, is read as the references of the others. {error.cause}",
            *select_model_fixes(error.fixes),
        ) from None
    cause = f"The first model, {first_name}, has no prediction. Give a model with all cases first."
    return AuditInputs(paired, {}, _report_omitted(_collect_unpaired(paired), cause))


def pair_references(
    models: Mapping[str, InputPath],
    references: InputPath,
    protocol: Protocol,
    pair: PairFiles,
    has_manifest: bool,
) -> AuditInputs:
    """Pair `models` with `references`, and with each other on the cases that have no reference."""
    paired = {name: _pair_model(path, references, protocol, pair) for name, path in models.items()}
    first_cohort = next(iter(paired.values()))[0]
    has_folds = any(finding.code == Code.FOLDS for finding in first_cohort.findings)
    if has_folds and not protocol.cases.only:
        _add_unpredicted_cases(first_cohort, pair(None, references, protocol)[0])
    omitted, cause = _collect_unpaired(paired), "There is no reference."
    unreferenced = Cohorts()
    if omitted and len(models) > 1 and not has_manifest:
        try:
            between_models = pair_models(models, protocol, pair).paired
        except UsageError as error:
            cause += f" {error.cause}"
        else:
            cause += f" The first model, {next(iter(models))}, has no prediction."
            omitted &= _collect_unpaired(between_models)
            if first_cohort.unpaired:
                referenced = {case.prediction for case in first_cohort.cases}
                unreferenced = {
                    name: (keep_other_references(cohort, referenced), rules)
                    for name, (cohort, rules) in between_models.items()
                }
    return AuditInputs(paired, unreferenced, _report_omitted(omitted, cause))


def _pair_model(
    path: InputPath | None, references: InputPath, protocol: Protocol, pair: PairFiles
) -> tuple[Cohort, Protocol]:
    """Call `pair`. In its error, a fix that changes only the references names only those."""
    try:
        return pair(path, references, protocol)
    except UsageError as error:
        fixes = (
            fix._replace(sides=fix.sides[-1:])
            if fix.sides and (path is None or fix.sides[:-1] == (str(path),))
            else fix
            for fix in error.fixes
        )
        raise UsageError(error.cause, *fixes) from None


def _add_unpredicted_cases(cohort: Cohort, references: Cohort) -> None:
    """Add to `cohort` the cases of `references` that the splits file assigns to other folds."""
    names = {case.name for case in cohort.cases}
    cohort.cases += [
        replace(case, prediction=None, columns={"fold": "", **case.columns})
        for case in references.cases
        if case.name not in names
    ]
    cohort.cases.sort(key=lambda case: case.name)


def _collect_unpaired(cohorts: Cohorts) -> set[str]:
    return {name for cohort, _ in cohorts.values() for name in cohort.unpaired}


def _report_omitted(names: Collection[str], cause: str) -> list[Finding]:
    """Return a warning about the predicted cases `names`, if there are any."""
    message = f"The audit omits {format_count(len(names), 'case')} ({format_list(sorted(names))}). {cause}"
    return [Finding("warning", Code.NO_REFERENCE, message)] if names else []
