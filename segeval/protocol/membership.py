"""Mapping of structures to the labels of a segmentation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher

from segeval.masks.segmentation import EVERY_LABEL, Label, Side, normalize_name
from segeval.protocol.labels import match_names
from segeval.protocol.structures import Structure

_GENERIC_NAME = re.compile(r"(segment(ation)?|label|mask|roi|structure|class)?\d*")
_MIN_NAME_SIMILARITY = 0.8  # admits another spelling, such as tumor for tumour


def are_names_unrelated(first_name: str, second_name: str) -> bool:
    """Return True if neither name is generic, and neither resembles or contains the other."""
    first, second = normalize_name(first_name), normalize_name(second_name)
    if any(map(_GENERIC_NAME.fullmatch, (first, second))) or first in second or second in first:
        return False
    return SequenceMatcher(None, first, second).ratio() < _MIN_NAME_SIMILARITY


def resolve_labels(
    requested: Sequence[Label], side: Side, present: Collection[Label], names: Mapping[Label, str]
) -> list[Label]:
    """List the labels in `present` that the names or numbers in `requested` refer to.

    `side`, `present` and `names` describe one file, as for `map_structures_to_labels`.
    """
    structures = {"": Structure.from_labels(*requested)}
    return map_structures_to_labels(structures, side, present, names)[""]


def map_structures_to_labels(
    structures: Mapping[str, Structure],
    side: Side,
    present: Collection[Label],
    names: Mapping[Label, str],
) -> dict[str, list[Label]]:
    """Map each structure's name to its labels among those `present` in the file of `side`.

    `names` maps the file's labels to their names, and is empty if it has none. Names take
    precedence over numbers, which are often arbitrary.
    """
    requested: dict[str, tuple[Label, ...]] = {
        name: getattr(s, side) for name, s in structures.items()
    }
    if not names:
        return {
            name: list(present)
            if EVERY_LABEL in labels
            else [n for n in dict.fromkeys(labels) if n in present]
            for name, labels in requested.items()
        }
    labels_by_name = defaultdict(list)
    for label, name in names.items():
        labels_by_name[normalize_name(name)].append(label)

    def find_by_listed_names(name: str) -> list[Label]:
        """Return the labels whose names match those that the structure `name` lists."""
        matches = [
            n
            for text in requested[name]
            if isinstance(text, str)
            for matching_name in match_names(text, labels_by_name)
            for n in labels_by_name[matching_name]
        ]
        return matches[:1] if structures[name].combine == "first" else matches

    def find_by_structure_name(name: str) -> list[Label]:
        """Return the masks named like the structure, unless it lists names specifically for `side`."""
        is_explicit = structures[name].reference != structures[name].prediction and any(
            isinstance(label, str) for label in requested[name]
        )
        return [] if is_explicit else labels_by_name.get(normalize_name(name), [])

    # Translate the protocol's numbers to this file's: if a structure has exactly one number, that
    # number refers to the masks that match the structure by name.
    labels_by_number: dict[Label, list[Label]] = {}
    for name, labels in requested.items():
        numbers = [label for label in labels if isinstance(label, int)]
        if len(numbers) == 1 and (
            matches := find_by_listed_names(name) or find_by_structure_name(name)
        ):
            labels_by_number.setdefault(numbers[0], matches)
    assigned_labels = {label for matches in labels_by_number.values() for label in matches}

    def resolve_structure(name: str) -> list[Label]:
        if EVERY_LABEL in requested[name]:
            return list(present)
        matches = find_by_listed_names(name)
        if matches and structures[name].combine == "first":
            return matches
        for number in (label for label in requested[name] if isinstance(label, int)):
            is_unassigned = number in present and number not in assigned_labels
            matches += labels_by_number.get(number) or ([number] if is_unassigned else [])
        return list(dict.fromkeys(matches or find_by_structure_name(name)))

    return {name: resolve_structure(name) for name in requested}
