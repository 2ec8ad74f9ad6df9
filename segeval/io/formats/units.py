"""Length units as file headers spell them."""

from __future__ import annotations

import html
import re

from segeval.masks.geometry import get_mm_per_unit

_PREFIXES = {"": "m", "centi": "cm", "milli": "mm", "micro": "um", "nano": "nm"}


def parse_length_unit(unit: str) -> float | None:
    """Return the millimetres in one `unit`, or None if `unit` is not m, cm, mm, µm or nm."""
    unit = html.unescape(unit).strip().lower()
    if match := re.fullmatch(r"(|centi|milli|micro|nano)met(?:er|re)s?", unit):
        unit = _PREFIXES[match[1]]
    return get_mm_per_unit(unit)
