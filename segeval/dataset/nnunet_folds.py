"""Validation predictions of a trained nnU-Net model, and the assignment of cases to folds."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from segeval.dataset import nnunet
from segeval.dataset.cohort import Cohort
from segeval.dataset.layouts import CaseListing, get_pattern_root, is_pattern, list_cases
from segeval.errors import SuggestedFix, UsageError, format_count, format_list
from segeval.findings import Code
from segeval.io.files import list_segmentation_files


def list_folds(cohort: Cohort, splits: Path | None) -> dict[str, CaseListing]:
    """Map fold names to their validation predictions; empty unless given a model or fold directory.

    Raises `UsageError` if there are several models or no validation predictions yet, or if `splits`
    is given without folds.
    """
    predictions = cohort.predictions
    directories = {} if is_pattern(predictions) else nnunet.find_validation_directories(predictions)
    if not (directories or is_pattern(predictions)) and (models := nnunet.list_models(predictions)):
        if models[1:]:
            paths, references = list(map(str, models)), str(cohort.references)
            raise UsageError(
                f"{predictions} holds {len(models)} trained models: "
                f"{format_list(model.name for model in models)}. Give each as a model, or one of them.",
                SuggestedFix(sides=(*paths, references)),
                *(SuggestedFix(sides=(path, references)) for path in paths),
            )
        cohort.add_info_finding(Code.LAYOUT, f"The predictions were taken from {models[0]}.")
        directories = nnunet.find_validation_directories(models[0])
    if splits and not directories:
        raise UsageError(
            f"--splits needs a trained model's directory or one of its folds, not {predictions}."
        )
    folds = {
        fold: list_cases(directory)
        if directory.is_dir() and list_segmentation_files(directory)
        else CaseListing()
        for fold, directory in directories.items()
    }
    if folds and not any(fold.paths for fold in folds.values()):
        raise UsageError(f"{predictions} has no validation predictions yet. Run its validation.")
    return folds


def assign_folds(
    cohort: Cohort, fold_by_case: dict[str, str], folds: list[str], splits: Path | None
) -> None:
    """Set each case's `fold` column, and keep only the cases in the splits file if there is one.

    `fold_by_case` maps the predicted cases to `folds`. `splits` defaults to splits_final.json in
    the parent of the references' directory.
    """
    default_splits = get_pattern_root(cohort.references).absolute().parent / "splits_final.json"
    splits = splits or (default_splits if default_splits.is_file() else None)
    message = (
        f"The validation cases of {format_count(len(folds), 'fold')} "
        f"({format_list(folds)}) were gathered."
    )
    is_one_fold = nnunet.is_one_fold(cohort.predictions)
    if splits:
        fold_by_case = nnunet.map_cases_to_folds(
            fold_by_case, folds, splits, is_one_fold, cohort.case_aliases
        )
        if missing_cases := sorted(fold_by_case.keys() - {case.name for case in cohort.cases}):
            cohort.validation_errors.append(
                f"{splits} lists {format_list(missing_cases)}, which {cohort.references} lacks."
            )
        cohort.cases = [case for case in cohort.cases if case.name in fold_by_case]
        message += f" {splits} assigns them {format_count(len(cohort.cases), 'case')}."
    else:
        purpose = " and to score only those" if is_one_fold else ""
        message += (
            " No splits_final.json is beside the references. Give it with --splits, to check that "
            f"each case was held out{purpose}."
        )
    if len(folds) == 1 and not is_one_fold:
        message += f" To score that fold alone, give {cohort.predictions / f'fold_{folds[0]}'}."
    cohort.add_info_finding(Code.FOLDS, message)
    cohort.cases = [
        replace(case, columns={"fold": fold_by_case.get(case.name, "")}) for case in cohort.cases
    ]
