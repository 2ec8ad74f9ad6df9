"""Adding the references of additional raters to each case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from segeval.dataset.cohort import Cohort
from segeval.dataset.pairing import find_cases
from segeval.errors import UsageError, format_list
from segeval.findings import Code, Finding
from segeval.masks.segmentation import Side
from segeval.protocol.loading import with_values
from segeval.protocol.model import Protocol


def add_raters(cohort: Cohort, raters: Mapping[str, Path], protocol: Protocol) -> None:
    """Fill in `Case.raters` for each case of `cohort`. `raters` maps names to directories.

    `cohort.references` counts as one rater, whether or not `raters` includes it.

    Pairing errors and missing ratings are recorded in `cohort`. Raises `UsageError` if names or
    directories repeat, there is no second rater, or the manifest lists references.
    """
    if Side.REFERENCE in cohort.listed_sides:
        raise UsageError(
            "--rater cannot be combined with a manifest that has a 'reference' column. Remove either."
        )
    names = {path.resolve(): name for name, path in raters.items()}
    primary_name = names.get(cohort.references.resolve(), cohort.references.resolve().name)
    other_raters = {
        name: path for name, path in raters.items() if path.resolve() != cohort.references.resolve()
    }
    if len(names) < len(raters) or not other_raters or primary_name in other_raters:
        raise UsageError(
            f"Each rater needs a distinct name and directory, and there must be one besides "
            f"{cohort.references}. Given: {format_list(f'{n}={p}' for n, p in raters.items())}."
        )
    files = {case.reference: {primary_name: case.reference} for case in cohort.cases}
    rules = with_values(protocol, "cases", only=None, offset=None)
    for name, directory in other_raters.items():
        rater_cohort = find_cases(directory, cohort.references, rules, is_rater=True)
        cohort.validation_errors += rater_cohort.validation_errors
        if rater_cohort.validation_errors and (
            sides := next((r.sides for r in rater_cohort.fixes if r.sides), None)
        ):
            cohort.validation_errors.append(
                f'To pair them, give --rater "{name}={sides[0]}", and "{sides[-1]}" as the references.'
            )
        if rater_cohort.may_be_shifted:
            cohort.validation_errors.append(
                f"The numbering of the files in {directory} seems to be offset from the references'. "
                "Give each the name of its reference."
            )
        cohort.additional_inputs.append(directory)
        cohort.rater_roots[name] = directory
        cohort.findings += [f for f in rater_cohort.findings if f.code == Code.NO_REFERENCE]
        for case in rater_cohort.cases:
            if case.prediction and case.reference in files:
                files[case.reference][name] = case.prediction
        if missing_names := [
            case.name for case in cohort.cases if name not in files[case.reference]
        ]:
            message = (
                f"{name} has no file for {format_list(missing_names)}, so only the other "
                "raters are used for those cases."
            )
            cohort.findings.append(Finding("warning", Code.MISSING_RATING, message))
    cohort.cases = [replace(case, raters=files[case.reference]) for case in cohort.cases]
