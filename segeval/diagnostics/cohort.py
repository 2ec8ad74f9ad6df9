"""Detection of misread inputs from scores. Strong evidence fails the run; weak evidence warns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.diagnostics.renumbering import RARE_LABEL_FRACTION, LabelOverlaps
from segeval.errors import SuggestedFix, format_count, format_list
from segeval.findings import Code, Finding, InputWarning
from segeval.io.value_profile import HALF_THRESHOLD_FIXES
from segeval.masks.segmentation import Side, sort_labels
from segeval.protocol.labels import format_label, format_relabel_setting, parse_label
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import has_preset_structures
from segeval.protocol.structures import Structure
from segeval.scoring.reference import Grid
from segeval.scoring.resolved_protocol import BINARY_FOREGROUND_VALUES
from segeval.scoring.rows import Status
from segeval.scoring.scores import CaseDiagnostics, CaseScores, RaterFault

Value = TypeVar("Value", bound=Hashable)

_MAX_STRUCTURES_FOR_RARE_LABELS = 8  # with more structures, some are expected to be small
_MIN_SCAN_WIDTH = 100  # voxels
_RATER_ADVICE_PREFIX = "Save all raters' masks with the same"
_OTHER_LABELS_MESSAGE = (
    f"cover the first rater's foreground with other labels. {_RATER_ADVICE_PREFIX} numbers, or put a label "
    "table beside each rater's files."
)
# By fault: the finding code, whether one case is sufficient evidence, and the end of the message.
_RATER_FAULTS: dict[RaterFault, tuple[Code, bool, str]] = {
    "inverted": (
        Code.INVERTED,
        True,
        f"are the complement of the first rater's. {_RATER_ADVICE_PREFIX} background.",
    ),
    "unused_labels": (Code.LABEL_MISMATCH, True, _OTHER_LABELS_MESSAGE),
    "other_labels": (Code.LABEL_MISMATCH, False, _OTHER_LABELS_MESSAGE),
    "reoriented": (
        Code.TRANSPOSED,
        False,
        "fit the first rater's far better when transposed or mirrored. "
        f"{_RATER_ADVICE_PREFIX} axes and header.",
    ),
}


@dataclass
class Diagnosis:
    """The checks for misread inputs over one cohort's `scores`, keyed by case name."""

    scores: Mapping[str, CaseScores]
    table: ScoreTable
    protocol: Protocol
    structures: Mapping[str, Structure]

    def find_input_warnings(self) -> list[InputWarning]:
        """Run the checks and return the warnings to report.

        The checks are ordered so that an earlier cause would explain the later ones. The result
        therefore has the first warning, each misreading up to the first that is not in
        `accept_findings`, and the warnings about blank frames and mask names, which are
        independent.
        """
        checks = (
            self._find_misread_raters,
            self._find_inverted_masks,
            self._find_blurred_edges,
            self._find_wrong_headers,
            self._find_transposed_axes,
            self._find_unused_labels,
            self._find_renumbered_labels,
            self._find_sparse_references,
        )
        input_warnings = list[InputWarning]()
        for input_warning in (input_warning for check in checks for input_warning in check()):
            if input_warning.is_misreading or not input_warnings:
                input_warnings.append(input_warning)
            if (
                input_warning.is_misreading
                and input_warning.code not in self.protocol.accept_findings
            ):
                break
        return [*input_warnings, *self._find_blank_frames(), *self._find_name_conflicts()]

    def find_self_scored_masks(self) -> list[InputWarning]:
        """Report the cases or structures in which one mask was taken as both sides."""
        if cases := self._list_cases(lambda diagnostics: diagnostics.is_same_file):
            cause = (
                f"The prediction of {format_list(cases, 3)} is the same file as its reference or a "
                "rater's, and was scored against itself. Check the paths and their links."
            )
            return [InputWarning(Code.SAME_INPUT, cause, [], is_misreading=True)]
        diagnostics = (case.diagnostics for case in self.scores.values() if case.diagnostics)
        names = sorted(
            {name for evidence in diagnostics for name in evidence.self_scored_structures}
        )
        cause = (
            f"Both sides took the same mask of one file for {format_list(names)}, which was scored "
            "against itself. Select different masks under prediction.masks, prediction.set or structures."
        )
        return [InputWarning(Code.SAME_INPUT, cause, [], is_misreading=True)] if names else []

    def _find_name_conflicts(self) -> Iterator[InputWarning]:
        """Report the cases in which a mask was selected by number although its name differs."""
        cases = [
            name
            for name, case in self.scores.items()
            if any(finding.code == Code.TAKEN_BY_NUMBER for finding in case.findings)
        ]
        if cases:
            cause = (
                f"In {format_list(cases, 3)}, a structure's label number selected a mask with another "
                "name. If it is that structure, list its name under structures."
            )
            yield InputWarning(Code.TAKEN_BY_NUMBER, cause, [], is_misreading=True)

    def _find_wrong_headers(self) -> Iterator[InputWarning]:
        """Report predictions that fit far better with the opposite `geometry.mismatch` setting."""
        cases = self._list_cases(lambda diagnostics: diagnostics.has_better_placement)
        if self.protocol.geometry.mismatch == "use_reference_header":
            if cases:
                cause = (
                    f"The predictions of {format_list(cases, 3)} fit far better where their headers put "
                    "them, which geometry.mismatch: use_reference_header disregards. Score them without it."
                )
                yield InputWarning(Code.TRANSPOSED, cause, [], is_misreading=True)
        elif self._get_majority_value(lambda diagnostics: diagnostics.has_better_placement or None):
            cause = (
                "The predictions' arrays fit the references far better than their headers do, which "
                "mirror, transpose or move them."
            )
            fix = SuggestedFix.from_settings("geometry.mismatch=use_reference_header")
            yield InputWarning(Code.TRANSPOSED, cause, [fix], is_misreading=True)

    def _find_misread_raters(self) -> Iterator[InputWarning]:
        """Report raters whose masks are inverted, renumbered or reoriented relative to the first's."""
        cases, compared_counts = defaultdict(list), Counter[str]()
        for name, case in self.scores.items():
            for rater, fault in case.diagnostics.rater_faults.items() if case.diagnostics else ():
                compared_counts[rater] += 1
                if fault:
                    cases[rater, fault].append(name)
        for (rater, fault), names in cases.items():
            code, is_one_case_sufficient, description = _RATER_FAULTS[fault]
            if is_one_case_sufficient or 2 * len(names) > compared_counts[rater]:
                cause = f"In {format_list(names, 3)}, the masks of {rater} {description}"
                yield InputWarning(code, cause, [], is_misreading=True)

    def _find_unused_labels(self) -> Iterator[InputWarning]:
        """Report references that lack a declared structure and have a label that none uses.

        Outside a preset, that is strong evidence only between the foreground values 1 and 255.
        """
        unused = sort_labels(
            n for c in self.scores.values() for n in c.unused.get(Side.REFERENCE, ())
        )
        structures, is_preset = self.protocol.structures or {}, has_preset_structures(self.protocol)
        volumes = np.nansum(self.table.column("ref_volume_ml"), axis=0)
        volume_by_structure = dict(zip(self.table.structures, volumes, strict=True))
        absent = {
            name: s.reference for name, s in structures.items() if not volume_by_structure[name]
        }
        labels = {*unused, *(label for s in structures.values() for label in s.reference)}
        if not (unused and absent and (is_preset or labels == set(BINARY_FOREGROUND_VALUES))):
            return
        label_source = f"the preset {self.protocol.preset}" if is_preset else "the protocol"
        cause = (
            f"The references seem to use other numbers than {label_source}. None has {format_list(absent)}, "
            f"and their label {format_list(map(format_label, unused))} is in no structure."
        )
        targets = {labels[0] for labels in absent.values() if len(labels) == 1}
        fixes = []
        if len(unused) == len(targets) == 1:
            sides = [
                side
                for side in Side
                if any(unused[0] in case.unused.get(side, ()) for case in self.scores.values())
            ]
            if not any(self.protocol.get_side_rules(side).relabel for side in sides):
                changes = {unused[0]: targets.pop()}
                fixes = [
                    SuggestedFix.from_settings(
                        *(format_relabel_setting(side, changes) for side in sides)
                    )
                ]
        yield InputWarning(Code.LABEL_MISMATCH, cause, fixes, is_misreading=True)

    def _get_majority_value(
        self, get_value: Callable[[CaseDiagnostics], Value | None], side: Side = Side.PREDICTION
    ) -> Value | None:
        """Return the commonest non-None `get_value` result, or None if it has no majority.

        The majority is of the scored cases in which both the reference and `side` are nonempty.
        """
        votes = Counter(
            get_value(case.diagnostics) for case in self.scores.values() if case.diagnostics
        )
        del votes[None]
        if not votes:
            return None
        value, count = votes.most_common(1)[0]
        return value if 2 * count > self._count_nonempty_cases(side) else None

    def _count_nonempty_cases(self, side: Side) -> int:
        """Count the scored cases in which both the reference and `side` are non-empty."""
        is_counted = np.array([not case.failure for case in self.scores.values()])
        for prefix in ("ref", "pred") if side == Side.PREDICTION else ("ref",):
            is_counted &= np.nansum(self.table.column(f"{prefix}_volume_ml"), axis=1) > 0
        return int(is_counted.sum())

    def _list_cases(self, predicate: Callable[[CaseDiagnostics], object]) -> list[str]:
        """List the names of the cases whose diagnostics satisfy `predicate`."""
        return [
            name
            for name, case in self.scores.items()
            if case.diagnostics and predicate(case.diagnostics)
        ]

    def _find_inverted_masks(self) -> Iterator[InputWarning]:
        """Report a nonzero background label in most cases, or else single inverted predictions."""
        labels = {}
        for side in Side:
            rules = self.protocol.get_side_rules(side)
            label = self._get_majority_value(lambda case: case.backgrounds.get(side), side)  # noqa: B023
            if label and not (rules.relabel and side == Side.REFERENCE and not rules.is_soft):
                labels[side] = f"{rules.scale or 1:g}" if rules.is_soft else label
        if labels and not any(self.protocol.get_side_rules(side).background for side in labels):
            cause = (
                f"A label fills most of the {' and the '.join(f'{side}s' for side in labels)}, corners "
                "included. It seems to be the background, as in an inverted mask."
            )
            fix = SuggestedFix.from_settings(
                *(f"{side}.background={label}" for side, label in labels.items())
            )
            swapped = {side: parse_label(label.strip("'\"")) for side, label in labels.items()}
            overlaps = LabelOverlaps(self.scores, self.protocol, self.structures, swapped)
            is_raw = not (self.protocol.prediction.relabel or self.protocol.prediction.is_soft)
            if (
                is_raw
                and len(overlaps.reference_counts) > 1
                and (next_warning := next(overlaps.find_renumbered_labels(), None))
            ):
                fix = fix.combine_with(next_warning.fixes[0]) if next_warning.fixes else fix
            yield InputWarning(Code.INVERTED, cause, [fix], is_misreading=True)
        elif cases := self._list_cases(lambda diagnostics: diagnostics.is_complement):
            advice = (
                "Score them without prediction.background."
                if self.protocol.prediction.background
                else "Save all predictions with the same background."
            )
            cause = (
                f"In {format_list(cases, 3)}, the prediction is the complement of its reference."
            )
            yield InputWarning(Code.INVERTED, f"{cause} {advice}", [], is_misreading=True)

    def _find_blurred_edges(self) -> Iterator[InputWarning]:
        """Yield a warning if every reference with grey labels has them only as a white mask's border.

        Yields nothing if no case has such labels, or if the protocol declares several structures.
        """
        edge_flags = {
            case.diagnostics.has_grey_border for case in self.scores.values() if case.diagnostics
        }
        if edge_flags - {None} == {True} and len(self.protocol.declared_structures or ()) < 2:
            cause = "The references' grey levels look like the blurred edge of a white mask, or stray pixels."
            yield InputWarning(Code.GREY_VALUES, cause, [HALF_THRESHOLD_FIXES[Side.REFERENCE]])

    def _find_transposed_axes(self) -> Iterator[InputWarning]:
        """Report an axis order with which most predictions fit far better."""
        if axes := self._get_majority_value(
            lambda diagnostics: tuple(diagnostics.axes or ()) or None
        ):
            cause = (
                "The predictions fit far better with their axes in another order, as if transposed."
            )
            fix = SuggestedFix.from_settings(f"prediction.axes={list(axes)}")
            yield InputWarning(Code.TRANSPOSED, cause, [fix], is_misreading=True)

    def _find_renumbered_labels(self) -> Iterator[InputWarning]:
        """Report label numbering that differs between the sides, from the pooled confusion matrix."""
        # Pooling the confusion matrices is slow, so skip it if every structure overlaps well.
        tp, fp, fn = (np.nansum(self.table.column(name), axis=0) for name in ("tp", "fp", "fn"))
        is_unused = any(any(case.unused.values()) for case in self.scores.values())
        has_rare_labels = (
            len(tp) <= _MAX_STRUCTURES_FOR_RARE_LABELS
            and (tp < RARE_LABEL_FRACTION * tp.sum()).any()
        )
        if is_unused or has_rare_labels or (2 * tp < fp + fn).any():
            yield from LabelOverlaps(
                self.scores, self.protocol, self.structures, {}
            ).find_input_warnings()

    def _find_sparse_references(self) -> Iterator[InputWarning]:
        """Report that most references skip slices that the predictions fill."""
        if (
            axis := self._get_majority_value(lambda diagnostics: diagnostics.sparse_axis)
        ) is not None:
            cause = (
                "The references skip slices that the predictions fill, as if only some were annotated. "
                "Predicted voxels on the skipped slices count as false positives."
            )
            fix = SuggestedFix.from_settings("extent=drawn_slices", f"extent_axis={axis}")
            yield InputWarning(Code.SPARSE_REFERENCE, cause, [fix])

    def _find_blank_frames(self) -> Iterator[InputWarning]:
        """Report frames that are empty in the reference but not in the prediction."""
        rules, statuses = self.protocol.cases, self.table.statuses
        is_blank = ~np.nansum(self.table.column("ref_volume_ml"), axis=1).astype(bool)
        count = int((is_blank & (statuses == Status.SPURIOUS).any(axis=1)).sum())
        if rules.frames and rules.blank_frames != "skip" and count:
            cause = (
                f"The references leave {format_count(count, 'predicted frame')} blank, as if only some "
                "were annotated. Predicted voxels in them count as false positives."
            )
            yield InputWarning(
                Code.BLANK_FRAMES, cause, [SuggestedFix.from_settings("cases.blank_frames=skip")]
            )


def find_placeholder_spacings(
    grids: Mapping[str, Grid], identity_affine_cases: Collection[str], protocol: Protocol, unit: str
) -> list[InputWarning]:
    """Warn of 1 mm isotropic spacing in thin stacks, which no scanner produces, or in a few references.

    A minority of references is reported only if they are in `identity_affine_cases`.
    """
    if unit != "mm" or protocol.geometry.spacing != "header":
        return []
    unit_spacing_cases = [name for name, grid in grids.items() if grid.spacing == (1, 1, 1)]
    if len(unit_spacing_cases) < len(grids) and 2 * len(identity_affine_cases) < len(grids):
        cause = (
            "The reference has a spacing of exactly 1 mm and no position, unlike most others. Its "
            "header may be a placeholder."
        )
        placeholder_cases = sorted(set(unit_spacing_cases) & set(identity_affine_cases))
        return [
            InputWarning(Code.PLACEHOLDER_SPACING, cause, [], name) for name in placeholder_cases
        ]
    thin_grids = [grids[name] for name in unit_spacing_cases if _is_thin(grids[name])]
    if 2 * len(thin_grids) <= len(grids):
        return []
    cause = (
        "A spacing of exactly 1 mm does not fit a stack of "
        f"{'×'.join(map(str, thin_grids[0].shape))} voxels. "
        f"The headers look like placeholders, so distances and volumes may not be in mm. Give the "
        "true spacing as geometry.spacing: [x, y, z], or measure in voxels."
    )
    return [
        InputWarning(
            Code.PLACEHOLDER_SPACING, cause, [SuggestedFix.from_settings("geometry.spacing=voxel")]
        )
    ]


def _is_thin(grid: Grid) -> bool:
    """Return True for a wide 3-D grid whose shortest axis is under a quarter of the next."""
    depth, width, _ = sorted(grid.shape)
    return width >= _MIN_SCAN_WIDTH and 1 < depth < width / 4


def find_copied_references(hashes: Mapping[str, Mapping[str, str]]) -> list[Finding]:
    """Return a warning if every prediction has the same hash as its reference."""
    pairs = [
        (h[Side.PREDICTION], h.get(Side.REFERENCE)) for h in hashes.values() if Side.PREDICTION in h
    ]
    message = "Every prediction has the same bytes as its reference. Check that they are a model's."
    is_copy = bool(pairs) and all(predicted == expected for predicted, expected in pairs)
    return [Finding("warning", Code.SAME_INPUT, message)] if is_copy else []
