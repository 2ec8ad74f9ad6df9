"""Selection and ordering of suggested fixes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from segeval.errors import ProtocolError, SuggestedFix
from segeval.findings import InputWarning
from segeval.protocol.loading import WithSettings, load_protocol
from segeval.protocol.model import Protocol

_MAX_CHECKED_FIXES = 12


def rank_failure_fixes(fixes_by_case: Iterable[Iterable[SuggestedFix]]) -> list[SuggestedFix]:
    """Return the distinct fixes in descending order of the number of cases that suggest them."""
    case_counts = Counter(fix for fixes in fixes_by_case for fix in fixes)
    return [fix for fix, _ in case_counts.most_common()]


def finalize_fixes(
    fixes: Iterable[SuggestedFix], input_warnings: Sequence[InputWarning], protocol: Protocol
) -> list[SuggestedFix]:
    """Return the applicable `fixes`, followed by one that accepts any unaccepted misreadings."""
    candidates = list(dict.fromkeys(fixes))[:_MAX_CHECKED_FIXES]
    applicable = [fix for fix in candidates if is_fix_applicable(fix, protocol)]
    accepted = protocol.accept_findings
    codes = [
        str(warning.code)
        for warning in input_warnings
        if warning.is_misreading and warning.code not in accepted
    ]
    return [*applicable, build_acceptance([*accepted, *codes])] if codes else applicable


def filter_applicable_fixes(input_warning: InputWarning, protocol: Protocol) -> InputWarning:
    """Return `input_warning` with only the fixes that satisfy `is_fix_applicable`."""
    return input_warning._replace(
        fixes=[fix for fix in input_warning.fixes if is_fix_applicable(fix, protocol)]
    )


def build_acceptance(codes: Iterable[str]) -> SuggestedFix:
    """Return the fix that sets `accept_findings` to `codes`."""
    distinct = tuple(dict.fromkeys(codes))
    return SuggestedFix((f"accept_findings=[{', '.join(distinct)}]",), accepted_codes=distinct)


def is_fix_applicable(fix: SuggestedFix, protocol: Protocol) -> bool:
    """Return False if `fix` is in force already, is invalid, or redefines declared structures."""
    if fix.sides or fix.out:
        return True
    try:
        changed = load_protocol(
            WithSettings(protocol.to_dict(), fix.settings), stored=protocol.definitions
        )
    except ProtocolError:
        return False
    before, after = (
        {name: structure.reference for name, structure in (rules.structures or {}).items()}
        for rules in (protocol, changed)
    )
    return changed.to_dict() != protocol.to_dict() and (not before or before == after)
