"""Case ids in file names: matching names to references by id, and naming cases after their references."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple, TypeAlias

from segeval.io.file_roles import (
    COMPOUND_QUALIFIER,
    FILLERS,
    QUALIFIERS,
    TIME_WORDS,
    WORD,
    Role,
    infer_role,
    list_non_role_words,
)

Key: TypeAlias = tuple[int | str, ...]  # without separators, letter case and leading zeros

# A UUID, a hash or a DICOM UID is one token, so that its digits are never taken for a case's id.
_TOKEN = re.compile(
    r"(?<![^\W_])(?:[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
    r"|(?=\d*[a-f]+\d+[a-f])[0-9a-f]{12,}|\d+(?:\.\d+){5,})(?![^\W_])|" + WORD.pattern
)
# nnU-Net's splits. The TS in BraTS or KiTS does not match.
_SPLIT = re.compile(r"(?i:(?<![a-z])t[rs](?![a-z]))|(?<=s)T[rs](?![a-z])")
_MAX_WORDS, _MAX_PATTERNS = 40, 12
_NON_PREDICTION_ROLES = (Role.REFERENCE, Role.SCAN, Role.PREVIEW)
_MIN_SHARED_TOKEN_FRACTION = 0.6  # of a side's names, which leaves room for unrelated files

_MASK_ROLES = (Role.REFERENCE, Role.MASK)


class Affixes(NamedTuple):
    """The text before and after the case id in a file stem."""

    prefix: str
    suffix: str

    @property
    def text(self) -> str:
        return f"{self.prefix} {self.suffix}"

    def extract_id(self, name: str) -> str:
        """Return `name` without the prefix and suffix, or "" if it lacks either."""
        has_affixes = name.startswith(self.prefix) and name.endswith(self.suffix)
        return name[len(self.prefix) : len(name) - len(self.suffix)] if has_affixes else ""


def tokenize_name(text: str) -> Key:
    """Split `text` into case-folded words and integers: "Case_007" gives `("case", 7)`."""
    return tuple(
        int(word) if word.isdecimal() else word.casefold() for word in _TOKEN.findall(text)
    )


@dataclass(frozen=True)
class FilenamePattern:
    """Names with a common prefix and suffix, paired with references by the id between those."""

    affixes: Affixes
    reference_affixes: Affixes
    pairs: Mapping[str, str]  # from a reference's name to the matching name
    unpaired_ids: list[Key]  # of names that have the affixes and match no reference

    @property
    def role(self) -> Role:
        return infer_role(self.affixes.text)

    @property
    def has_other_numbers(self) -> bool:
        """True if each side's affixes have a number that the other's lack, which may denote another scan."""
        sides = [
            [
                pair
                for pair in pairwise(("", *tokenize_name(affixes.text)))
                if isinstance(pair[1], int)
            ]
            for affixes in (self.affixes, self.reference_affixes)
        ]
        for word in (None, *(word for word, _ in sides[0])):
            first, second = ({n for w, n in side if word in (None, w)} for side in sides)
            if first - second and second - first:
                return True
        return False

    @property
    def dropped_qualifiers(self) -> list[str]:
        return list_dropped_qualifiers(self.pairs)

    @property
    def differs_by_suffix(self) -> bool:
        """True if each pair's names are equal without a suffix that starts with a separator."""
        stems = [
            (
                reference.removesuffix(self.get_distinct_suffix(self.reference_affixes)),
                name.removesuffix(self.get_distinct_suffix(self.affixes)),
            )
            for reference, name in self.pairs.items()
        ]
        suffixes = map(self.get_distinct_suffix, (self.affixes, self.reference_affixes))
        return all(a == b for a, b in stems) and all(e[:1] in "_.-" for e in suffixes)

    @property
    def likelihood(self) -> tuple[int, ...]:
        """A sort key that is greater for the pattern that is more likely to be the predictions'."""
        rank = {Role.PREDICTION: 2, Role.MASK: 1, Role.NONE: 1}.get(self.role, 0)
        prediction_tokens, reference_tokens = (
            {word for word in tokenize_name(affixes.text) if infer_role(str(word)) == Role.NONE}
            for affixes in (self.affixes, self.reference_affixes)
        )
        return (
            len(self.pairs),
            not self.has_other_numbers,
            len(prediction_tokens & reference_tokens),
            rank,
        )

    def get_distinct_suffix(self, affixes: Affixes) -> str:
        """Return `affixes.suffix` without the leading tokens that both sides' suffixes share."""
        suffixes = [self.affixes.suffix, self.reference_affixes.suffix]
        common_length = _count_common_prefix(suffixes)
        ends = [{0, *(word.end() for word in _TOKEN.finditer(suffix))} for suffix in suffixes]
        return affixes.suffix[max(end for end in ends[0] & ends[1] if end <= common_length) :]


def find_filename_patterns(
    names: Collection[str], references: Collection[str], offset: int = 0
) -> list[FilenamePattern]:
    """List the patterns in `names`, most likely first. `offset` is added to their last number."""
    by_pairs: dict[tuple[tuple[str, str], ...], FilenamePattern] = {}
    for reference_affixes in _iter_reference_affixes(references):
        ids = {
            _offset_last_number(tokenize_name(reference_affixes.extract_id(name)), -offset): name
            for name in references
        }
        if len(ids) == len(references):
            for pattern in _iter_patterns_with_ids(ids, reference_affixes, names):
                by_pairs.setdefault(tuple(sorted(pattern.pairs.items())), pattern)
    return sorted(by_pairs.values(), key=lambda pattern: pattern.likelihood, reverse=True)


def find_shared_affixes(names: Collection[str]) -> Affixes:
    """Return the prefix and suffix common to all `names`, leaving each name at least one token."""
    token_matches = [list(_TOKEN.finditer(name)) for name in names]
    if len(token_matches) < 2 or not all(token_matches):
        return Affixes("", "")
    texts = [[word[0] for word in words] for words in token_matches]
    max_affix_tokens = min(map(len, token_matches)) - 1
    prefix_count = min(_count_common_prefix(texts), max_affix_tokens)
    suffix_count = min(
        _count_common_prefix([item[::-1] for item in texts]), max_affix_tokens - prefix_count
    )
    name_affixes = [
        _get_surrounding_affixes(words[prefix_count], words[-1 - suffix_count])
        for words in token_matches
    ]
    prefix, suffix = name_affixes[0]
    suffix_length = _count_common_prefix([item.suffix[::-1] for item in name_affixes])
    return Affixes(
        prefix[: _count_common_prefix([item.prefix for item in name_affixes])],
        suffix[len(suffix) - suffix_length :],
    )


def _count_common_prefix(sequences: Sequence[Sequence[str]]) -> int:
    """Count the items that all sequences start with."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def _iter_reference_affixes(references: Collection[str]) -> Iterator[Affixes]:
    """Yield the affixes shared by `references` or, for a single one, those around each possible id."""
    if len(references) > 1:
        yield find_shared_affixes(references)
        return
    words = list(_TOKEN.finditer(next(iter(references))))[:_MAX_WORDS]
    has_number = any(word[0].isdecimal() for word in words)
    for length in range(len(words), 0, -1):
        for start in range(len(words) - length + 1):
            text = " ".join(word[0] for word in words[start : start + length])
            is_id = any(map(str.isdecimal, text)) if has_number else bool(list_non_role_words(text))
            if is_id or length == len(words):
                yield _get_surrounding_affixes(words[start], words[start + length - 1])


def _get_surrounding_affixes(first: re.Match[str], last: re.Match[str]) -> Affixes:
    return Affixes(first.string[: first.start()], last.string[last.end() :])


def _iter_patterns_with_ids(
    ids: Mapping[Key, str], reference_affixes: Affixes, names: Collection[str]
) -> Iterator[FilenamePattern]:
    """Yield a pattern for each of the most frequent affixes that surround one of `ids` in `names`."""
    lengths = set(map(len, ids)) - {0}
    members: dict[Affixes, list[tuple[str, str]]] = defaultdict(list)
    for name in names:
        words, key = list(_TOKEN.finditer(name))[:_MAX_WORDS], tokenize_name(name)
        for start in range(len(words)):
            for stop in (start + n for n in lengths if start + n <= len(words)):
                if reference := ids.get(key[start:stop]):
                    members[_get_surrounding_affixes(words[start], words[stop - 1])].append(
                        (reference, name)
                    )
    ranked_affixes = sorted(members, key=lambda affixes: -len(members[affixes]))
    for affixes in ranked_affixes[:_MAX_PATTERNS]:
        pairs = dict(members[affixes])
        if len(pairs) == len(members[affixes]):  # and not both 1 and 01 for one reference
            paired_names = set(pairs.values())
            unpaired_texts = (
                affixes.extract_id(name) for name in names if name not in paired_names
            )
            key_types = {tuple(map(type, key)) for key in ids}
            unpaired_ids = [
                key
                for text in unpaired_texts
                if tuple(map(type, key := tokenize_name(text))) in key_types
            ]
            yield FilenamePattern(affixes, reference_affixes, pairs, unpaired_ids)


def _offset_last_number(key: Key, offset: int) -> Key:
    last = max((index for index, word in enumerate(key) if isinstance(word, int)), default=None)
    return key if last is None else (*key[:last], int(key[last]) + offset, *key[last + 1 :])


def infer_numbering_offset(names: Collection[str], references: Collection[str]) -> int | None:
    """Return the offset from the numbers in `names` to `references` that pairs all of both, or None.

    Only offsets that make one side count from 0 or 1 are tried.
    """
    numbers = [number for name in references for number in extract_numbers(name)]
    varying = [number for number, count in Counter(numbers).items() if count < len(references)]
    lowest = min(varying, default=0)
    for offset in filter(None, dict.fromkeys([1, -1, lowest, lowest - 1])):
        best = next(iter(find_filename_patterns(names, references, offset)), None)
        if best and len(best.pairs) == len(references) > 1 and not best.unpaired_ids:
            return offset
    return None


def pair_without_shared_tokens(
    names: Collection[str], references: Collection[str]
) -> dict[str, str]:
    """Map `references` to `names`, ignoring the words common on each side; {} unless one-to-one."""
    indexes = []
    for group in (references, names):
        token_counts = Counter(
            word for name in group for word in set(tokenize_name(name)) if isinstance(word, str)
        )
        shared = {
            word
            for word, count in token_counts.items()
            if count >= max(len(group) * _MIN_SHARED_TOKEN_FRACTION, 2)
        }
        by_key = defaultdict(list)
        for name in group:
            by_key[tuple(word for word in tokenize_name(name) if word not in shared)].append(name)
        indexes.append(by_key)
    matches = {group[0]: indexes[1][key] for key, group in indexes[0].items()}
    is_one_to_one = len(matches) == len(references) and {*map(len, matches.values())} == {1}
    return {name: group[0] for name, group in matches.items()} if is_one_to_one else {}


def pair_by_numbers(names: Collection[str], references: Collection[str]) -> dict[str, str]:
    """Map each reference to the one name that has all its numbers and its distinguishing words.

    The rest of the names may differ from file to file. Return nothing unless the numbers are unique.
    """
    shared_words = set.intersection(*(set(tokenize_name(reference)) for reference in references))
    by_numbers = {extract_numbers(reference): reference for reference in references}
    if len(by_numbers) < len(references) or () in by_numbers or len(references) < 2:
        return {}
    pairs: dict[str, str] = {}
    for name in names:
        reference = by_numbers.get(extract_numbers(name))
        if not reference or (name != reference and infer_role(name) in _NON_PREDICTION_ROLES):
            continue
        distinguishing_words = set(tokenize_name(reference)) - shared_words
        if reference in pairs or not distinguishing_words <= set(tokenize_name(name)):
            return {}
        pairs[reference] = name
    return pairs


def extract_numbers(name: str) -> tuple[int, ...]:
    """Return the integers in `name`, in order."""
    return tuple(word for word in tokenize_name(name) if isinstance(word, int))


def list_dropped_qualifiers(pairs: Mapping[str, str]) -> list[str]:
    """List the words for a split, side, time point or class that only one name of a pair has.

    Any word without a role may be one, if the other name has a different word in turn.
    """
    dropped: set[str] = set()
    for reference, name in pairs.items():
        if qualifiers := find_qualifiers(reference) ^ find_qualifiers(name):
            dropped |= qualifiers
        elif (words := _find_unshared_words(name, reference)) and (
            reference_words := _find_unshared_words(reference, name)
        ):
            dropped |= words | reference_words
    return sorted(dropped)


def _find_unshared_words(name: str, other_name: str) -> set[str]:
    """Return the words of `name` that have no role and that `other_name` lacks in any spelling."""
    words = set(list_non_role_words(name)) - FILLERS - set(tokenize_name(other_name))
    return {word for word in words if len(word) < 3 or word not in other_name.casefold()}


def find_qualifiers(name: str) -> set[str]:
    """Return the qualifiers in `name`, with a letter or number that follows, as in testA or week6."""
    qualifiers = {split.casefold() for split in _SPLIT.findall(name)}
    for word, following in pairwise([*map(str, tokenize_name(name)), ""]):
        if word in TIME_WORDS:
            qualifiers.add(f"{word} {following}" if following.isdecimal() else word)
        elif word in QUALIFIERS or COMPOUND_QUALIFIER.match(word):
            has_letter = len(following) == 1 and following.isalpha()
            qualifiers.add(f"{word} {following}" if has_letter else word)
    return qualifiers


def is_unambiguous_pair(pattern: FilenamePattern) -> bool:
    """Return True if a single pair's id has a number, or one side's affix words include the other's."""
    prediction_words, reference_words = (
        set(list_non_role_words(a.text)) for a in (pattern.affixes, pattern.reference_affixes)
    )
    (reference,) = pattern.pairs
    is_numbered = any(
        isinstance(w, int) for w in tokenize_name(pattern.reference_affixes.extract_id(reference))
    )
    return is_numbered or prediction_words <= reference_words or reference_words <= prediction_words


def list_shared_suffixes(names: Collection[str]) -> list[str]:
    """List the suffixes that start with a separator and end all `names`, the shortest first."""
    first = next(iter(names), "")
    suffixes = [first[match.start() :] for match in re.finditer(r"(?<=.)[_.-]", first)]
    return [s for s in reversed(suffixes) if all(n.endswith(s) and n != s for n in names)]


def get_case_names(stems: Collection[str]) -> dict[str, str]:
    """Map each of the references' `stems` to its case name.

    That is the stem without a shared suffix that only calls it a mask, such as `_gt` or `_manual1`.
    """
    suffix = next(filter(_is_mask_suffix, reversed(list_shared_suffixes(stems))), "")
    return {stem: stem.removesuffix(suffix) for stem in stems}


def get_case_aliases(stems: Collection[str]) -> dict[str, str]:
    """Map each stem, with and without any shared suffix, to its case name."""
    names = get_case_names(stems)
    suffixes = ["", *list_shared_suffixes(stems)]
    aliases = {stem.removesuffix(s): name for s in suffixes for stem, name in names.items()}
    return aliases | {name: name for name in names.values()}


def _is_mask_suffix(suffix: str) -> bool:
    """Return True if `suffix` is a mask role word followed only by such words or numbers."""
    words = WORD.findall(suffix)
    return (
        bool(words)
        and infer_role(words[0]) in _MASK_ROLES
        and all(word.isdecimal() or infer_role(word) in _MASK_ROLES for word in words)
    )
