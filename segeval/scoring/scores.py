"""The result types of scoring one case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from segeval.errors import SuggestedFix
from segeval.findings import Finding
from segeval.kernels import Bytes, Floats, Ints
from segeval.masks.segmentation import Label, Side
from segeval.scoring.aligned_case import AlignedCase
from segeval.scoring.reference import Grid
from segeval.scoring.rows import Status

RaterFault: TypeAlias = Literal["inverted", "unused_labels", "other_labels", "reoriented"]


@dataclass
class MaskSelection:
    """The named masks of a case's files, and those selected for each structure."""

    chosen: dict[Side, dict[str, str]]  # by structure, the stored mask names joined by ' + '
    names: dict[Side, list[str]]  # of all masks, after relabelling


def build_mask_selection(aligned_case: AlignedCase) -> MaskSelection | None:
    """Return the stored mask names of each structure, or None if neither side has named masks."""
    if not any(side.names for side in aligned_case.sides.values()):
        return None
    selected_names = {
        side: {
            name: " + ".join(map(aligned_case.sides[side].get_stored_name, labels))
            for name, labels in aligned_case.membership[side].items()
            if labels
        }
        for side in Side
    }
    return MaskSelection(
        selected_names, {side: list(aligned_case.sides[side].names.values()) for side in Side}
    )


@dataclass
class Rows:
    """One result row per structure of a case, with the columns of `build_row_columns`."""

    structures: list[str]
    statuses: Bytes  # one `Status` per structure
    values: Floats  # structure × column
    # The samples of cohort metrics by intermediate name. Column 0 is the structure index.
    samples: dict[str, Floats] = field(default_factory=dict)

    def repeat_for_structures(self, names: Sequence[str]) -> Rows:
        """Return a copy of this single row for each structure in `names`."""
        count, samples = len(names), {}
        for intermediate_name, sample_rows in self.samples.items():
            samples[intermediate_name] = np.tile(sample_rows, (count, 1))
            samples[intermediate_name][:, 0] = np.arange(count).repeat(len(sample_rows))
        return Rows(list(names), self.statuses.repeat(count), self.values.repeat(count, 0), samples)


@dataclass(frozen=True)
class EmptyCaseGeometry:
    """The data, besides the grid, needed to score a case on a label that only other cases have."""

    axes: tuple[int, ...]
    ignored_voxels: int
    penalty_mm: float
    is_annotated: bool
    has_directions: bool


@dataclass
class Confusion:
    """A case's voxel confusion matrix in sparse form."""

    entries: Ints  # rows of (reference label, predicted label, voxels), with 0 for the background
    # For named masks, the labels in `entries` are 1-based indices into these lists.
    classes: dict[Side, list[str]] = field(default_factory=dict)


@dataclass
class CaseDiagnostics:
    """Evidence from one case that its files were read incorrectly."""

    # The label that covers most of the image, as YAML.
    backgrounds: dict[Side, str] = field(default_factory=dict)
    is_complement: bool = False  # the prediction closely matches the reference's complement
    axes: list[int] | None = None  # an axis order with which the prediction fits far better
    sparse_axis: int | None = None  # an axis along which the reference skips slices
    has_grey_border: bool | None = (
        None  # whether the reference's grey labels are thin; None without any
    )
    left_right_swaps: list[list[Label]] = field(
        default_factory=list
    )  # swapped left/right label pairs
    has_better_placement: bool = False  # the other `geometry.mismatch` setting fits far better
    has_identity_affine: bool = False  # the reference's affine is the identity, with 1 mm spacing
    # Both sides selected the same mask.
    self_scored_structures: list[str] = field(default_factory=list)
    is_same_file: bool = False  # the prediction's file is the reference's, or a rater's
    rater_faults: dict[str, RaterFault | None] = field(default_factory=dict)  # by compared rater


@dataclass(kw_only=True)
class CaseScores:
    """Everything that scoring one case produces, as stored in the journal and then aggregated."""

    rows: Rows
    failure: Status | None = None  # MISSING or ERROR if the whole case could not be scored
    fingerprint: str | None = None  # of the reference
    grid: Grid | None = None
    volume_factor: float = 1.0  # the voxel volume divided by the product of the grid's spacing
    empty_geometry: EmptyCaseGeometry | None = None  # set only if no structures are declared
    is_resampled: bool = False
    # Filled only if no structures are declared.
    labels: dict[Side, list[Label]] = field(default_factory=dict)
    unused: dict[Side, list[Label]] = field(default_factory=dict)  # the labels in no structure
    confusion: Confusion | None = None
    lesions: dict[str, Floats] = field(default_factory=dict)  # by structure, lesion × column
    sweep: dict[float, Rows] = field(default_factory=dict)  # by threshold
    raters: dict[str, Rows] = field(default_factory=dict)  # by rater, if `rows` is their mean
    findings: list[Finding] = field(default_factory=list)
    diagnostics: CaseDiagnostics | None = None
    matches: MaskSelection | None = None
    fixes: Sequence[SuggestedFix] = ()  # suggested for `failure`

    @property
    def failure_status(self) -> Status | None:
        """The case's failure status, or `Status.ERROR` if any row has it, or None."""
        has_error = Status.ERROR in self.rows.statuses.tolist()
        return self.failure or (Status.ERROR if has_error else None)

    def compact_fields(self, intern_table: dict[Any, Any]) -> None:
        """Save memory: intern lists in `intern_table`, and store counts as int32 where they fit."""

        def intern_list(items: list[Any]) -> list[Any]:
            return intern_table.setdefault(tuple(items), items)

        self.rows.structures = intern_list(self.rows.structures)
        self.labels = {side: intern_list(labels) for side, labels in self.labels.items()}
        if (confusion := self.confusion) and np.abs(confusion.entries).max(initial=0) < 1 << 31:
            confusion.entries = confusion.entries.astype(np.int32)
