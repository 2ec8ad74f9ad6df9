"""Detection of misread rater files, by comparison with the first rater."""

from __future__ import annotations

from collections.abc import Mapping

from segeval.diagnostics.mask_fit import (
    FAIR_DICE,
    MAJORITY_FRACTION,
    POOR_DICE,
    compute_complement_dice,
    compute_foreground_dice,
    find_background_label,
    find_better_axes,
    is_mirrored,
)
from segeval.masks.segmentation import Segmentation, Side
from segeval.scoring.case_structures import CaseStructures
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.scores import RaterFault


def find_rater_faults(
    raters: Mapping[str, Reference], resolved_protocol: ResolvedProtocol
) -> dict[str, RaterFault | None]:
    """Return each further rater's suspected reading error, or None. All `raters` share one grid.

    A rater is omitted if their masks, or the first rater's, are empty.
    """
    cases = {
        name: CaseStructures.from_reference(rater, resolved_protocol)
        for name, rater in raters.items()
    }
    first, *others = raters
    nonempty = {name for name, rater in raters.items() if any(rater.segmentation.masks.values())}
    return {
        name: _find_rater_fault(cases[name], cases[first])
        for name in others
        if {name, first} <= nonempty
    }


def _find_rater_fault(case: CaseStructures, first_case: CaseStructures) -> RaterFault | None:
    """Return the suspected reading error of the rater in `case` relative to `first_case`, or None."""
    segmentation = case.reference.segmentation
    first_segmentation = first_case.reference.segmentation
    dice = _compute_structure_dice(case, first_case)
    if dice > POOR_DICE:
        return None
    if _is_inverted(segmentation, first_segmentation, case) or _is_inverted(
        first_segmentation, segmentation, case
    ):
        return "inverted"
    foreground_dice = compute_foreground_dice(segmentation, first_segmentation)
    is_numbered = not (segmentation.names or first_segmentation.names)
    if (
        is_numbered
        and foreground_dice > FAIR_DICE
        and dice < (1 - MAJORITY_FRACTION) * foreground_dice
    ):
        has_unused = any(
            segmentation.masks[n] and not first_segmentation.masks.get(n)
            for n in case.list_unused_labels(Side.REFERENCE)
        )
        return "unused_labels" if has_unused else "other_labels"
    if find_better_axes(segmentation, segmentation, first_segmentation) or is_mirrored(
        segmentation, first_segmentation
    ):
        return "reoriented"
    return None


def _is_inverted(side: Segmentation, other: Segmentation, case: CaseStructures) -> bool:
    """Return True if `side` has a background-like label whose complement matches `other`."""
    has_background_label = bool(find_background_label(side, case.protocol.ignore_label))
    return (
        has_background_label
        and compute_complement_dice(side, other, case.domain.scored_mask) > POOR_DICE
    )


def _compute_structure_dice(case: CaseStructures, other_case: CaseStructures) -> float:
    """Return the Dice of two raters, pooled over the structures that either has."""
    pairs = [
        (
            case.get_structure_mask(Side.REFERENCE, name),
            other_case.get_structure_mask(Side.REFERENCE, name),
        )
        for name in case.structures | other_case.structures
    ]
    intersection = sum((a & b).count for a, b in pairs)
    return 2 * intersection / max(sum(a.count + b.count for a, b in pairs), 1)
