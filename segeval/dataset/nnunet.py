"""nnU-Net's directory layout: the labels in dataset.json, and folds."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segeval.errors import SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding
from segeval.io.files import list_segmentation_files, list_visible_entries

_MAX_JSON_BYTES = 1 << 26
_REFERENCE_DIRECTORIES = ("labelsTr", "labelsTs", "gt_segmentations", "gt_niftis")
_VALIDATION = ("validation", "validation_raw")  # nnU-Net 2's name, and nnU-Net 1's
_MAX_MODELS = 200
_FOLD = re.compile(r"fold_(\d+)")


@dataclass(frozen=True)
class Dataset:
    """The labels declared in the dataset.json at `path`."""

    path: Path
    structures: dict[str, int | list[int]]  # a label, or a region's labels, by name
    ignore_label: int | None

    @property
    def has_regions(self) -> bool:
        return any(
            isinstance(labels, list) and len(labels) > 1 for labels in self.structures.values()
        )

    @property
    def label_names(self) -> dict[int, str]:
        """The names of the structures that consist of one label, by that label."""
        singles = {
            name: n[0] if isinstance(n, list) else n
            for name, n in self.structures.items()
            if not isinstance(n, list) or len(n) == 1
        }
        return {label: name for name, label in singles.items()}


def _read_json(path: Path) -> Any:
    """Parse the JSON file at `path`.

    Raises `UsageError` if it is unreadable, too large or invalid, or has a duplicate key.
    """

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(data := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return data

    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over {_MAX_JSON_BYTES >> 20} MiB")
        return json.loads(path.read_bytes(), object_pairs_hook=reject_duplicate_keys)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Repair it or move it away.") from None


def read_dataset(directory: Path) -> Dataset | None:
    """Parse `directory`/dataset.json, or return None if it is absent or has no `labels`.

    Raises `UsageError` if the JSON or its `labels` are malformed.
    """
    path = directory / "dataset.json"
    content = _read_json(path) if path.is_file() else None
    if not isinstance(content, dict) or "labels" not in content:
        return None
    try:
        labels = content["labels"]
        if all(map(str.isdecimal, labels)) and all(isinstance(n, str) for n in labels.values()):
            # nnU-Net 1 and the Decathlon map numbers to names.
            name_counts = Counter(labels.values())
            labels = {
                name if name_counts[name] == 1 else f"{name} {n}": n for n, name in labels.items()
            }
        parsed: dict[str, Any] = {
            name: [int(str(n)) for n in value] if isinstance(value, list) else int(str(value))
            for name, value in labels.items()
        }
        ignore_label = int(parsed.pop("ignore")) if "ignore" in parsed else None
    except (ValueError, TypeError, AttributeError):
        raise UsageError(
            f"{path}: 'labels' should map each name to a number or a list of numbers. Repair it, or "
            "declare structures in a protocol."
        ) from None
    return Dataset(path, {name: n for name, n in parsed.items() if n not in (0, [0])}, ignore_label)


def read_splits(path: Path) -> dict[str, list[str]]:
    """Map each fold in the splits_final.json at `path` to its validation cases.

    Raises `UsageError` if the file is unreadable or malformed.
    """
    content = _read_json(path)
    try:
        folds = {str(number): split["val"] for number, split in enumerate(content)}
        if not all(
            isinstance(cases, list) and all(isinstance(c, str) for c in cases)
            for cases in folds.values()
        ):
            raise TypeError
    except (TypeError, LookupError):
        raise UsageError(
            f"{path} should be a list of folds, each with the case names under 'val'."
        ) from None
    return folds


def find_validation_directories(directory: Path) -> dict[str, Path]:
    """Map fold numbers to validation directories, given a model, fold or validation `directory`.

    Returns {} if there are none. Raises `UsageError` if the only fold is `fold_all`.
    """
    resolved = directory.resolve()
    if match := _FOLD.fullmatch(
        resolved.parent.name if resolved.name.startswith(_VALIDATION) else ""
    ):
        return {match[1]: directory}
    if (match := _FOLD.fullmatch(resolved.name)) and _get_validation_directory(directory).is_dir():
        return {match[1]: _get_validation_directory(directory)}
    # A fold without a validation directory is kept, so that its predictions count as missing.
    folds = {
        match[1]: _get_validation_directory(path)
        for path in list_visible_entries(directory)
        if (match := _FOLD.fullmatch(path.name))
    }
    if not any(path.is_dir() for path in folds.values()):
        folds = {}
    if not folds and any(
        _get_validation_directory(directory / name).is_dir() for name in ("fold_all", "all")
    ):
        raise UsageError(
            f"{directory} has only fold_all, whose validation cases are its training data. "
            "Predict held-out cases."
        )
    return folds


def list_models(directory: Path) -> list[Path]:
    """List the trained models in a data set's results `directory`, which has one per trainer."""
    entries = list_visible_entries(directory)
    if len(entries) > _MAX_MODELS or list_segmentation_files(directory):
        return []
    return [entry for entry in entries if any(entry.glob("fold_[0-9]*/validation*"))]


def _get_validation_directory(fold: Path) -> Path:
    return next(
        (fold / name for name in _VALIDATION if (fold / name).is_dir()), fold / _VALIDATION[0]
    )


def is_one_fold(directory: Path) -> bool:
    """Return True if `directory` is a fold or its validation directory, and not a whole model."""
    has_folds = any(_FOLD.fullmatch(path.name) for path in list_visible_entries(directory))
    return not (has_folds or list_models(directory))


def check_directory_roles(predictions: Path, references: Path) -> Iterator[Finding]:
    """Yield warnings that nnU-Net's directory names imply. Raises `UsageError` if nothing can be scored."""
    if any(references.glob("fold_*/validation*")):
        raise UsageError(
            f"{references} is a trained model's directory, but was given as the references.",
            SuggestedFix(sides=(str(references), str(predictions))),
        )
    for side in (predictions, references):
        if (side / "labelsTr").is_dir() and not list_segmentation_files(side):
            prediction_path, reference_path = (
                str(p / "labelsTr" if p == side else p) for p in (predictions, references)
            )
            raise UsageError(
                f"{side} is the root of an nnU-Net data set; its label maps are in labelsTr.",
                SuggestedFix(sides=(prediction_path, reference_path)),
            )
    if "fold_all" in predictions.resolve().parts[-2:]:
        yield Finding(
            "warning", Code.TRAINING_DATA, "fold_all's validation cases are its training data."
        )
    if predictions.name in _REFERENCE_DIRECTORIES and references.name not in _REFERENCE_DIRECTORIES:
        message = f"{predictions} was scored as the predictions, which come first. Check the order."
        yield Finding("warning", Code.SWAPPED_SIDES, message)


def map_cases_to_folds(
    predicted: dict[str, str],
    folds: list[str],
    splits_path: Path,
    is_one_fold: bool,
    aliases: Mapping[str, str],
) -> dict[str, str]:
    """Map the cases to score to their folds; `predicted` maps those that have a prediction file.

    With `is_one_fold`, only the cases of `folds` are scored, otherwise those of every split.

    Raises `UsageError` if the splits lack one of `folds`, or do not hold out a case in the fold
    that predicted it.
    """
    splits = {
        fold: [aliases.get(case, case) for case in cases]
        for fold, cases in read_splits(splits_path).items()
    }
    if unknown := [fold for fold in folds if fold not in splits]:
        raise UsageError(
            f"{splits_path} has no fold {unknown[0]}. Give the model's splits file with --splits."
        )
    held_out = {fold: set(cases) for fold, cases in splits.items()}
    if trained_on := [case for case, fold in predicted.items() if case not in held_out[fold]]:
        raise UsageError(
            f"{splits_path} does not hold out {format_list(trained_on)} in the fold that predicted them. "
            "Give the model's splits file with --splits."
        )
    scored_folds = folds if is_one_fold else list(splits)
    return {case: fold for fold in scored_folds for case in splits[fold]} | predicted
