"""Detection and ordering of training checkpoints, by model name or by metadata."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from math import isfinite

# Numbered names that do not match are more likely folds, seeds or network sizes.
_CHECKPOINT_PATTERN = re.compile(
    r"epoch|step|iter|checkpoint|ckpt|(\b|_)ep?[-_=]?\d|^\d+$", re.IGNORECASE
)
_NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)?")
_PROGRESS_KEYS = ("epoch", "step", "global_step", "iteration", "checkpoint")  # by precedence


def parse_checkpoint_numbers(names: Collection[str]) -> dict[str, float]:
    """Map `names` to checkpoint numbers, ascending. Empty unless they differ only in their numbers."""
    if len(names) < 2 or len({_NUMBER_PATTERN.sub("", name) for name in names}) > 1:
        return {}
    if not all(map(_CHECKPOINT_PATTERN.search, names)):
        return {}
    # For names such as epoch=3-loss=0.41, use the first number that is distinct in all names.
    for number_strings in zip(*map(_NUMBER_PATTERN.findall, names), strict=False):
        if len(set(numbers := list(map(float, number_strings)))) == len(names):
            return {name: number for number, name in sorted(zip(numbers, names, strict=True))}
    return {}


def merge_metadata(runs: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Combine the metadata of one model's `runs`, joining the distinct values of a key with commas."""
    return {
        key: ", ".join(dict.fromkeys(run[key] for run in runs if key in run))
        for metadata in runs
        for key in metadata
    }


def parse_metadata_numbers(
    metadata: Mapping[str, Mapping[str, str]],
) -> tuple[str, dict[str, float]]:
    """Return the key of `metadata` (model → key → value) that orders the models, and their numbers.

    It is the first of `_PROGRESS_KEYS`, in any letter case, under which each model has a distinct
    finite number. The numbers are ascending, and empty if there is no such key.
    """
    lowercase = {
        model: {key.lower(): value for key, value in values.items()}
        for model, values in metadata.items()
    }
    for key in _PROGRESS_KEYS:
        try:
            numbers = {model: float(values[key]) for model, values in lowercase.items()}
        except (KeyError, ValueError):
            continue
        if len(set(filter(isfinite, numbers.values()))) == len(numbers) > 1:
            return key, dict(sorted(numbers.items(), key=lambda entry: entry[1]))
    return "checkpoint", {}


def sort_checkpoints(names: Collection[str]) -> list[str]:
    """Sort checkpoints by their number. Others, such as `best`, follow in the given order."""
    numbered = parse_checkpoint_numbers(
        [n for n in names if _CHECKPOINT_PATTERN.search(n) and _NUMBER_PATTERN.search(n)]
    )
    return [*numbered, *(name for name in names if name not in numbered)]
