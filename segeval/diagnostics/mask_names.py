"""matching.csv, which lists the mask selected for each structure, and aliases suggested by fuzzy matching."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from typing import Any

from segeval.errors import SuggestedFix, format_list
from segeval.findings import Code, InputWarning
from segeval.io.file_roles import WORD
from segeval.masks.segmentation import Side, normalize_name, sort_labels
from segeval.protocol.labels import format_relabel_setting, is_wildcard
from segeval.protocol.model import Protocol
from segeval.scoring.scores import MaskSelection

MATCHING_HEADER = (
    "case",
    "structure",
    "reference",
    "prediction",
    "near_reference",
    "near_prediction",
)

SIDE_WORDS = {
    **dict.fromkeys(("l", "lt", "lft", "left", "li", "links", "lh"), "left"),
    **dict.fromkeys(("r", "rt", "right", "re", "rechts", "rh"), "right"),
}
_STOP_WORDS = ("gland", "glnd", "gl", "bone", "spinal")
_SYNONYMS = {"femoral": "femur", "oesophagus": "esophagus", "spinalcord": "cord"}
_NUMBER = re.compile(r"\d+|[ivx]+[abc]?|[a-z]")  # includes lymph node levels such as IIa
_MIN_SIMILARITY = 0.85  # allows one or two wrong letters, but not a suffix such as PRV


@dataclass
class Matching:
    """The masks selected in each case of a cohort, and the names that nearly match a structure."""

    cases: Mapping[str, MaskSelection]
    protocol: Protocol

    @cached_property
    def row_names(self) -> dict[str, str]:
        """Map each structure's display name to its key in `MaskSelection.chosen`."""
        if structures := self.protocol.declared_structures:
            return {name: name for name in structures}
        names = sort_labels(
            n for side in Side for case in self.cases.values() for n in case.names[side]
        )
        return {str(name): normalize_name(str(name)) for name in names}

    @cached_property
    def aliases(self) -> dict[Side, dict[str, str]]:
        """By side, map each unmatched mask name to the structure that it resembles."""
        files = {side: [case.names[side] for case in self.cases.values()] for side in Side}
        if not (structures := self.protocol.declared_structures):
            canonical_names = find_spelling_variants(
                [names for side in Side for names in files[side]]
            )
            return {
                side: {
                    n: canonical_names[n]
                    for names in files[side]
                    for n in names
                    if n in canonical_names
                }
                for side in Side
            }
        aliases: dict[Side, dict[str, str]] = {side: {} for side in Side}
        for side in Side:
            targets = {
                name: [text for text in (name, *getattr(structure, side)) if isinstance(text, str)]
                for name, structure in structures.items()
            }
            known = {normalize_name(text) for texts in targets.values() for text in texts}
            for name in dict.fromkeys(name for names in files[side] for name in names):
                target = (
                    None
                    if normalize_name(name) in known
                    else find_alias_target(name, targets, files[side])
                )
                if target and any(
                    name in matches.names[side] and target not in matches.chosen[side]
                    for matches in self.cases.values()
                ):
                    aliases[side][name] = target
        return aliases

    def records(self) -> Iterator[list[Any]]:
        """Yield one row of `MATCHING_HEADER` per case and structure."""
        for case, matches in self.cases.items():
            for structure, row in self.row_names.items():
                near_misses = [
                    ", ".join(
                        n for n in matches.names[side] if self.aliases[side].get(n) == structure
                    )
                    for side in Side
                ]
                chosen = [matches.chosen[side].get(row, "") for side in Side]
                yield [case, structure, *chosen, *near_misses]

    def find_input_warnings(self) -> list[InputWarning]:
        """Return one warning that lists `aliases` and suggests relabelling them, if there are any."""
        pairs = {
            name: target
            for side_aliases in self.aliases.values()
            for name, target in side_aliases.items()
        }
        if not pairs:
            return []
        name, target = next(iter(pairs.items()))
        pair_list = format_list(f"'{name}' for {target}" for name, target in pairs.items())
        cause = (
            f"Some names nearly match a structure, and were not scored as it: {pair_list}. To keep one as "
            f"an alias, write {target}: {{reference: [{target}, {name}], combine: first}}."
        )
        settings = [self._format_relabel_setting(side) for side in Side if self.aliases[side]]
        return [InputWarning(Code.NEAR_MISS, cause, [SuggestedFix.from_settings(*settings)])]

    def _format_relabel_setting(self, side: Side) -> str:
        """Return the `relabel` setting of `side`, extended by its aliases."""
        changes = dict(self.protocol.get_side_rules(side).relabel or {})
        for name, target in self.aliases[side].items():
            structure = (self.protocol.structures or {}).get(target)
            listed = getattr(structure, side) if structure else ()
            changes[name] = next(
                (n for n in listed if isinstance(n, str) and not is_wildcard(n)), target
            )
        return format_relabel_setting(side, changes)


def pivot_matching_records(records: list[list[Any]]) -> tuple[list[str], list[list[str]]]:
    """Return `(header, rows)` of `records`, with a row per case and side and a column per
    structure.
    """
    structures = list(dict.fromkeys(record[1] for record in records))
    rows: dict[tuple[str, Side], list[str]] = {}
    for case, _, *cells in records:
        for side, mask_name, near_miss in zip(Side, cells[:2], cells[2:], strict=True):
            rows.setdefault((case, side), []).append(
                mask_name or (f"– ({near_miss}?)" if near_miss else "–")
            )
    return ["case", "side", *structures], [
        [case, str(side), *cells] for (case, side), cells in rows.items()
    ]


@lru_cache(maxsize=1 << 12)
def _split_name(name: str) -> tuple[tuple[str, ...], str]:
    """Return the tokens of `name` that must match exactly (laterality, numbers), and its other words."""
    words = [word.casefold() for word in WORD.findall(name) if word.casefold() not in _STOP_WORDS]
    words = [_SYNONYMS.get(word, word) for word in words]
    exact = [
        SIDE_WORDS.get(word, word)
        for word in words
        if word in SIDE_WORDS or _NUMBER.fullmatch(word)
    ]
    rest = [word for word in words if word not in SIDE_WORDS and not _NUMBER.fullmatch(word)]
    return tuple(sorted(exact)), " ".join(rest)


def are_names_similar(first: str, second: str) -> bool:
    """Return True if the names have equal laterality and numbers and nearly equal other words."""
    (exact, words), (other_exact, other_words) = _split_name(first), _split_name(second)
    if exact != other_exact or not (words and other_words):
        return False
    if sorted(words.split()) == sorted(other_words.split()):
        return True
    # Words with different prefixes, such as anterior and posterior, are not misspellings.
    prefixes = [sorted(word[:2] for word in text.split()) for text in (words, other_words)]
    is_comparable = prefixes[0] == prefixes[1] or words.replace(" ", "") == other_words.replace(
        " ", ""
    )
    return is_comparable and SequenceMatcher(None, words, other_words).ratio() >= _MIN_SIMILARITY


def find_spelling_variants(files: Sequence[Sequence[str]]) -> dict[str, str]:
    """Map each rarer name to the similar, more frequent name, provided no file has both."""
    name_counts = Counter(normalize_name(name) for names in files for name in names)
    original_names = {normalize_name(name): name for names in reversed(files) for name in names}
    targets: dict[str, list[str]] = {}
    canonical_names = {}
    for name in (original_names[key] for key, _ in name_counts.most_common()):
        if target := find_alias_target(name, targets, files):
            canonical_names[name] = target
            targets[target].append(name)
        else:
            targets[name] = [name]
    return canonical_names


def find_alias_target(
    name: str, targets: Mapping[str, Iterable[str]], files: Sequence[Sequence[str]]
) -> str | None:
    """Return the only target with a name similar to `name`, or None.

    Also return None if one of `files` has both `name` and a name of that target.
    """
    similar_targets = [
        target
        for target, aliases in targets.items()
        if any(are_names_similar(name, other) for other in aliases)
    ]
    if len(similar_targets) != 1:
        return None
    target_names = set(map(normalize_name, targets[similar_targets[0]]))
    names_by_file = (set(map(normalize_name, names)) for names in files)
    return (
        None
        if any(
            normalize_name(name) in file_names and file_names & target_names
            for file_names in names_by_file
        )
        else similar_targets[0]
    )
