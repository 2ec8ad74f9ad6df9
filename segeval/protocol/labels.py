"""Parsing and formatting of labels: numbers, ranges, colours, names and wildcards."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from segeval.masks.segmentation import EVERY_LABEL, Label, normalize_name
from segeval.section import ensure_list

MAX_LABEL = 1 << 32
_MAX_RANGE_LENGTH = 5000
# A colour's label is 0xRRGGBB plus this offset, so that it collides with no small label or with 0.
COLOUR_OFFSET = 1 << 24
BLACK = COLOUR_OFFSET

_RANGE = re.compile(r"\s*(\d+)\s*(?:-|–|\.\.)\s*(\d+)\s*")


def format_colour(label: int) -> str:
    """Format the colour label `label` as `#rrggbb`."""
    return f"#{label - COLOUR_OFFSET:06x}"


def is_colour(label: Label) -> bool:
    return isinstance(label, int) and COLOUR_OFFSET <= label < 2 * COLOUR_OFFSET


def format_label(label: Label) -> Label:
    """Return `label` in protocol notation: `#rrggbb` for a colour, otherwise unchanged."""
    return format_colour(int(label)) if is_colour(label) else label


def format_label_yaml(label: Label) -> str:
    """Format `label` as YAML, with quotes that differ from those the platform's shell needs."""
    text = format_label(label)
    if isinstance(text, str) and os.name == "nt":
        return "'" + text.replace("'", "''") + "'"
    return json.dumps(text, ensure_ascii=False)


def format_relabel_setting(side: str, changes: Mapping[Any, Label]) -> str:
    """Format `changes` as the --set argument `{side}.relabel={...}`."""
    entries = ", ".join(
        f"{format_label_yaml(old)}: {format_label_yaml(new)}" for old, new in changes.items()
    )
    return f"{side}.relabel={{{entries}}}"


def parse_label(value: Any, min_label: int = 1) -> Label:
    """Parse `value` as an integer label, a `#rrggbb` colour, a name or the wildcard "*".

    Raises `ValueError` for any other value, or for an integer outside `min_label` to `MAX_LABEL`.
    """
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", value):
        return COLOUR_OFFSET + int(value[1:], 16)
    if isinstance(value, str) and (value == EVERY_LABEL or any(map(str.isalpha, value))):
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(
            f"should be a number (an integer label), a name, or a list such as [1, 2], not {value!r:.60}."
        )
    if value == 0 and min_label:
        raise ValueError(
            "0 is the background, not a structure. To score it, set include_background."
        )
    if not min_label <= int(value) <= MAX_LABEL:
        advice = f" To score {value} as background, set relabel: {{{value}: 0}}." * (int(value) < 0)
        raise ValueError(f"{value} is not a label; labels run from 1 to 2^32.{advice}")
    return int(value)


def parse_stored_label(value: Any) -> Label:
    """Parse a key of `relabel`, which unlike a scored label may be negative."""
    if isinstance(value, Integral | str) and re.fullmatch(r"-[1-9]\d{0,9}", str(value).strip()):
        return int(value)
    return parse_label(value)


def expand_ranges(value: Any) -> list[Any]:
    """Return `value` as a list, with a range such as "1-3" expanded to 1, 2, 3.

    Raises `ValueError` if a range descends, or extends the list beyond `_MAX_RANGE_LENGTH` items.
    """
    items: list[Any] = []
    for item in ensure_list(value):
        if isinstance(item, str) and (range_match := _RANGE.fullmatch(item)):
            first, last = map(int, range_match.groups())
            if not 0 <= last - first < _MAX_RANGE_LENGTH - len(items):
                raise ValueError(
                    f"{item} should be ascending and span at most {_MAX_RANGE_LENGTH:,} numbers."
                )
            items += range(first, last + 1)
        else:
            items.append(item)
    return items


def match_names(text: str, names: Iterable[str]) -> list[str]:
    """Return those of the normalized `names` that `text` matches: exactly, or else as a wildcard."""
    pattern, candidates = normalize_name(text), list(names)
    if pattern in candidates or not is_wildcard(text):
        return [pattern] if pattern in candidates else []
    return [name for name in candidates if fnmatchcase(name, pattern.replace("[", "[[]"))]


def is_wildcard(text: str) -> bool:
    """Return True if `text` is a name pattern with * or ?, other than a lone "*"."""
    return text != EVERY_LABEL and ("*" in text or "?" in text)
