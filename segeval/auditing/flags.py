"""The signals of an audit, and the flag with which one reports a row."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

MAX_PREVALENCE = 0.2  # of the other cases, for a property to be unusual
MAX_STRENGTH = 5.0


class Signal(StrEnum):
    """A reason to review a row. docs/audit.md has the rule of each."""

    UNREADABLE = "unreadable"
    MISSING = "missing"
    GAP = "gap"
    ISLAND = "island"
    DUPLICATE = "duplicate"
    SIDE = "side"
    SPACING = "spacing"
    EXTENT = "extent"
    POSITION = "position"
    MODELS_AGREE = "models_agree"
    LOW_DICE = "low_dice"
    TRUNCATED = "truncated"
    CONFIDENT = "confident"
    DISAGREEMENT = "disagreement"  # the only one without references


MIN_CASES = {
    Signal.MISSING: 5,
    Signal.GAP: 5,
    Signal.ISLAND: 5,
    Signal.DUPLICATE: 2,
    Signal.SIDE: 5,
    Signal.SPACING: 10,
    Signal.EXTENT: 20,
    Signal.POSITION: 20,
}


class Flag(NamedTuple):
    """One signal of one row."""

    case_index: int
    structure_index: int | None  # None if it concerns the whole case
    signal: Signal
    strength: float  # how many times its threshold is met
    reason: str
    voxel: Sequence[int] | None = None  # on which to centre a view


def compute_rarity(similar_count: int, other_count: int) -> float:
    """Return the strength of a property that `similar_count` of `other_count` other cases share."""
    return MAX_PREVALENCE * (other_count + 1) / (similar_count + 1)
