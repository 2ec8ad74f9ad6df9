"""User-facing exceptions. Each message names the file, the cause and the fix."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple


class SuggestedFix(NamedTuple):
    """A suggested change of arguments. The CLI prints it as a complete command after `Try:`."""

    settings: tuple[str, ...] = ()  # KEY=VALUE, as --set takes them
    sides: tuple[str, ...] | None = None  # replaces PREDS and REFS; the last is REFS
    out: str | None = None  # replaces --out
    accepted_codes: tuple[
        str, ...
    ] = ()  # finding codes, if all that `settings` does is accept them
    model: str | None = None  # NAME=PREDS, if the fix applies to only one of several models

    @classmethod
    def from_settings(cls, *settings: str) -> SuggestedFix:
        return cls(settings)

    def combine_with(self, other: SuggestedFix) -> SuggestedFix:
        """Return this fix with the settings of `other` appended, and its `sides` if this has none."""
        settings = tuple(dict.fromkeys(self.settings + other.settings))
        return self._replace(settings=settings, sides=self.sides or other.sides)

    def is_described_in(self, text: str) -> bool:
        """Return True if this fix is one setting, and `text` has "set KEY to" followed by its value."""
        if len(self.settings) != 1 or self.sides or self.out:
            return False
        key, _, value = self.settings[0].partition("=")
        return bool(re.search(rf"[Ss]et {re.escape(key)} to .*\b{re.escape(value)}\b", text))

    def __str__(self) -> str:
        steps = [f"give {' and '.join(self.sides)}"] if self.sides else []
        steps += [f"set {' and '.join(self.settings)}"] if self.settings else []
        steps += [f"write to {self.out}"] if self.out else []
        return " and ".join(steps)


def format_with_fixes(cause: str, fixes: Iterable[SuggestedFix]) -> str:
    """Return `cause` followed by `fixes` as a sentence, for output that has no `Try:` lines.

    A fix that `cause` already describes is omitted.
    """
    advice = "; or ".join(str(f) for f in dict.fromkeys(fixes) if not f.is_described_in(cause))
    return f"{cause} {advice[0].upper()}{advice[1:]}." if advice else cause


class SegevalError(Exception):
    """Base class of every error that is not a bug in segeval.

    Args:
        cause: The message without the fixes. Available as an attribute.
        fixes: Suggested changes of arguments, which `str()` appends. Available as an attribute.
    """

    def __init__(self, cause: str, *fixes: SuggestedFix) -> None:
        super().__init__(cause, *fixes)
        self.cause, self.fixes = cause, fixes

    def __str__(self) -> str:
        return format_with_fixes(self.cause, self.fixes)


class UsageError(SegevalError):
    """Invalid arguments or an unusable directory."""


class ProtocolError(SegevalError, ValueError):
    """An invalid protocol."""


class InputError(SegevalError, ValueError):
    """A segmentation that cannot be read, or two that cannot be compared."""


class MetricError(SegevalError):
    """A user-defined metric raised an exception or returned an invalid value."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence suggesting the closest of `valid_names`, or listing them if none is close."""
    by_casefold = {candidate.casefold(): candidate for candidate in valid_names}
    nearest = get_close_matches(name.casefold(), by_casefold, n=1)
    if nearest:
        return f"Did you mean '{by_casefold[nearest[0]]}'?"
    return f"Choose from: {format_list(by_casefold.values(), max_items=40)}."


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas and append the count of omitted items."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralised with "s" unless `count` is 1."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def build_missing_extra_error(purpose: str, extra: str) -> UsageError:
    """Return the error for a feature, `purpose`, whose optional dependency group `extra` is missing."""
    return UsageError(
        f"{purpose} needs the '{extra}' extra. In segeval's checkout, run: pip install '.[{extra}]'"
    )
