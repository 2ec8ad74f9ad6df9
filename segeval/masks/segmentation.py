"""A segmentation: a grid geometry and one mask per label."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypeAlias

from segeval.findings import Finding
from segeval.masks.geometry import Geometry
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask

Label: TypeAlias = int | str
EVERY_LABEL = "*"


class Side(StrEnum):
    REFERENCE = "reference"
    PREDICTION = "prediction"

    @property
    def other(self) -> Side:
        return Side.PREDICTION if self == Side.REFERENCE else Side.REFERENCE


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Return `name` case-folded, without whitespace, underscores and hyphens, for matching."""
    return re.sub(r"[\s_-]", "", name).casefold() or name


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Sort `labels`, integers before names, keeping the first spelling of each duplicate."""
    distinct: dict[Label, Label] = {}
    for label in labels:
        distinct.setdefault(normalize_name(label) if isinstance(label, str) else label, label)
    return sorted(distinct.values(), key=lambda label: (isinstance(label, str), label))


@dataclass(frozen=True)
class Segmentation:
    """The masks of one side of a case, on one grid."""

    geometry: Geometry
    masks: Mapping[Any, Mask]  # by Label, without the background
    findings: tuple[Finding, ...] = ()
    runs: LabelledRuns | None = None  # the same voxels in key order, if the reader produced them
    may_overlap: bool = False
    names: Mapping[Any, str] = field(
        default_factory=dict
    )  # by label, if the format names its masks
    omits_unannotated: bool = False  # a missing structure is unannotated rather than empty
    unusable: Mapping[Any, str] = field(
        default_factory=dict
    )  # by label, why its mask was left empty
    stored_names: Mapping[Any, str] = field(default_factory=dict)  # names before protocol renaming

    def get_stored_name(self, label: Label) -> str:
        """Return the name that `label` has in the file, or the label as text if it has none."""
        return self.stored_names.get(label) or self.names.get(label, str(label))

    def merge_labels(self, labels: Iterable[Label]) -> Mask:
        """Return the union of the masks of those `labels` that are present."""
        return Mask.union([self.masks[label] for label in labels if label in self.masks])

    def map_masks(self, transform: Callable[[Mask], Mask]) -> Segmentation:
        """Return a copy with `transform` applied to every mask. `geometry` is unchanged."""
        masks = {label: transform(mask) for label, mask in self.masks.items()}
        return replace(self, masks=masks, runs=None)

    def translate(self, offset: Sequence[int]) -> Segmentation:
        return self.map_masks(lambda mask: mask.translate(offset)) if any(offset) else self

    def to_labelled_runs(self) -> LabelledRuns:
        """Return the masks as one label map."""
        if self.may_overlap:
            return LabelledRuns.from_masks(self._resolve_overlaps())
        return self.runs or LabelledRuns.from_masks(self.masks)

    def _resolve_overlaps(self) -> dict[int, Mask]:
        """Assign each shared voxel to the earlier mask, and key named masks by their 1-based index."""
        covered, masks = Mask(), {}
        for index, (label, mask) in enumerate(self.masks.items(), start=1):
            masks[label if isinstance(label, int) else index] = mask - covered
            covered = covered | mask
        return masks
