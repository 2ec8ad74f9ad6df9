"""Structures and findings derived from the labels of all cases."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.errors import format_count, format_list
from segeval.findings import Code, Finding
from segeval.masks.segmentation import Label, Side, normalize_name, sort_labels
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND, Structure
from segeval.scoring.rows import Status
from segeval.scoring.scores import CaseScores

_ABSENT_STRUCTURE_CODES = {
    Side.REFERENCE: Code.NEVER_IN_REFERENCE,
    Side.PREDICTION: Code.NEVER_IN_PREDICTION,
}


class CohortLabels:
    """The labels that occur in `cases`, and the structures that they define.

    `label_names` are the names that the prediction files give to label values. They are used unless
    `protocol.reference.names` is set.
    """

    def __init__(
        self, cases: Collection[CaseScores], protocol: Protocol, label_names: Mapping[int, str]
    ) -> None:
        """Collect the sorted labels of each side over all `cases`."""
        self.cases, self.protocol = cases, protocol
        self.label_names: Mapping[Any, str] = label_names
        self.labels_by_side = {
            side: sort_labels(dict.fromkeys(chain(*(case.labels.get(side, ()) for case in cases))))
            for side in Side
        }

    @cached_property
    def structures(self) -> dict[str, Structure]:
        """The protocol's declared structures, or else one per label of any case, by name."""
        if self.protocol.declared_structures:
            return self.protocol.declared_structures
        labels = sort_labels(label for side in self.labels_by_side.values() for label in side)
        return {
            self._get_label_name(n): Structure.from_labels(n)
            for n in labels
            if n != self.protocol.ignore_label
        }

    def _get_label_name(self, label: Label) -> str:
        """Return the display name of `label`.

        `label_names` takes precedence over the protocol unless `reference.names` is set.
        """
        protocol_name = self.protocol.get_label_name(label)
        return (
            protocol_name
            if self.protocol.reference.names
            else self.label_names.get(label, protocol_name)
        )

    @cached_property
    def row_names(self) -> dict[str, str]:
        """Each structure of the table, mapped to its name in a case's `Rows.structures`."""
        names = {BACKGROUND: BACKGROUND} if self.protocol.include_background else {}
        for name, structure in self.structures.items():
            names[name] = (
                name
                if self.protocol.declared_structures
                else normalize_name(str(structure.reference[0]))
            )
        return names

    def list_excluded_from_macro(self, table: ScoreTable) -> list[str]:
        """List the undeclared structures that no reference has, which the macro average excludes."""
        return (
            []
            if self.protocol.declared_structures
            else _list_absent_structures(Side.REFERENCE, table)
        )

    def list_findings(self, table: ScoreTable) -> list[Finding]:
        """Report unannotated rows, unused labels, and structures that a side never has."""
        findings = []
        if unannotated_count := int((table.statuses == Status.NOT_ANNOTATED).sum()):
            names = [
                n
                for n, statuses in zip(table.structures, table.statuses.T, strict=True)
                if Status.NOT_ANNOTATED in statuses
            ]
            message = (
                f"The references have no mask for {format_count(unannotated_count, 'row')}, left out as "
                f"not annotated: {format_list(names)}."
            )
            findings.append(Finding("info", Code.NOT_ANNOTATED, message))
        if not self.structures and not any(case.failure for case in self.cases):
            message = "No file has any foreground, so there is nothing to score."
            findings.append(Finding("warning", Code.NO_STRUCTURES, message))
        for side in Side:
            findings += build_unused_label_findings(side, self.list_unused_labels(side))
            if (absent_structures := _list_absent_structures(side, table)) and not all(
                case.failure for case in self.cases
            ):
                message = f"No {side} has these structures: {format_list(absent_structures)}."
                if side == Side.REFERENCE and self.list_excluded_from_macro(table):
                    message += " They have rows but are excluded from the macro average."
                findings.append(Finding("warning", _ABSENT_STRUCTURE_CODES[side], message))
        return findings

    def list_unused_labels(self, side: Side) -> list[Label]:
        """List the labels on `side` of any case that belong to no structure."""
        return sort_labels(label for case in self.cases for label in case.unused.get(side, ()))


def build_unused_label_findings(side: Side, unused: list[Label]) -> list[Finding]:
    """Return one warning that lists the `unused` labels of `side`, or none if there are none."""
    message = f"No structure uses these {side} values: {format_list(unused)}."
    return [Finding("warning", Code.UNUSED_LABELS, message)] if unused else []


def _list_absent_structures(side: Side, table: ScoreTable) -> list[str]:
    """List the structures whose volume on `side` is 0 in every case in which it is known."""
    volumes = table.column("ref_volume_ml" if side == Side.REFERENCE else "pred_volume_ml")
    totals = np.nansum(volumes, axis=0)
    ignored_statuses = (
        [Status.ERROR] if side == Side.REFERENCE else [Status.ERROR, Status.NOT_ANNOTATED]
    )
    is_absent = (totals == 0) & ~np.isin(table.statuses, ignored_statuses).all(axis=0)
    return [name for name, absent in zip(table.structures, is_absent, strict=True) if absent]
