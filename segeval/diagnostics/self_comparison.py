"""Detection of a case whose prediction was scored against itself."""

from __future__ import annotations

import os
from typing import NamedTuple

from segeval.dataset.case import Case
from segeval.io.image import Source
from segeval.masks.segmentation import Side
from segeval.scoring.case_structures import CaseStructures


class CaseSources(NamedTuple):
    """The paths of a case, with the source that was opened for each side."""

    case: Case
    reference: Source
    prediction: Source


def find_self_comparison(
    sources: CaseSources, structures: CaseStructures, *, is_predicted: bool, is_perfect: bool
) -> tuple[bool, list[str]]:
    """Return `(is_same_file, names)` for a scored case.

    If both sides select named masks from one file, `names` lists the structures for which they
    selected the same mask. Otherwise `is_same_file` is True if the prediction's file is a rater's or
    the reference's, also through a link. That check requires a non-empty prediction
    (`is_predicted`) and, without raters, no false voxel (`is_perfect`).
    """
    case = sources.case
    if _is_one_file_of_named_masks(sources):
        return False, _list_structures_with_shared_mask(structures)
    if not (case.prediction and is_predicted and (case.raters or is_perfect)):
        return False, []
    if any(rules.set or rules.masks for rules in map(structures.protocol.get_side_rules, Side)):
        return False, []
    if not any(map(case.prediction.samefile, [case.reference, *case.raters.values()])):
        return False, []
    from segeval.io.formats.npz import has_both_sides

    return not has_both_sides(case.prediction), []


def _is_one_file_of_named_masks(sources: CaseSources) -> bool:
    """Return True if both sides have one path, with named masks that they may divide between them.

    A label map that both sides share is reported before scoring, when the cases are paired.
    """
    case, reference, prediction = sources
    if not (case.prediction and reference.names):
        return False
    # Links are not resolved: a content-addressed store links any two equal files.
    if os.path.abspath(case.prediction) != os.path.abspath(case.reference):  # noqa: PTH100
        return False
    reference_files, prediction_files = (
        list(map(os.path.realpath, source.data_files)) for source in (reference, prediction)
    )
    return reference_files == prediction_files


def _list_structures_with_shared_mask(structures: CaseStructures) -> list[str]:
    """List the structures for which both sides selected the same non-empty stored mask."""

    def get_stored_names(side: Side, structure: str) -> set[str]:
        segmentation = structures.sides[side]
        labels = structures.get_structure_labels(side, structure)
        return {segmentation.get_stored_name(n) for n in labels if segmentation.masks[n]}

    return [
        name
        for name in structures.structures
        if get_stored_names(Side.REFERENCE, name) & get_stored_names(Side.PREDICTION, name)
    ]
