"""Assignment of label numbers to structures that a protocol defines only by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from segeval.masks.segmentation import EVERY_LABEL, Label, Side, normalize_name
from segeval.protocol.labels import match_names
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol


def has_unnumbered_structures(protocol: Protocol) -> bool:
    """Return True if any structure lists only names, and no number, for the reference."""
    return any(
        all(isinstance(label, str) and label != EVERY_LABEL for label in structure.reference)
        for structure in (protocol.structures or {}).values()
    )


def with_table_numbers(protocol: Protocol, table: Mapping[int, str]) -> Protocol:
    """Return `with_numbers` of `protocol` for the label → name `table`."""
    by_name: dict[str, list[int]] = {}
    for number, name in table.items():
        by_name.setdefault(name, []).append(number)
    return with_numbers(protocol, by_name) if protocol.structures else protocol


def with_numbers(protocol: Protocol, labels: Mapping[str, Sequence[int]]) -> Protocol:
    """Return `protocol` with the `labels` of each name added to the structures that list that name.

    The names are kept, for files with named masks. If nothing is added, the same object is
    returned.
    """
    by_name: dict[str, list[int]] = {}
    for name, numbers in labels.items():
        by_name.setdefault(normalize_name(name), []).extend(numbers)

    def add_label_numbers(declared_labels: Sequence[Label]) -> list[Label]:
        texts = [label for label in declared_labels if isinstance(label, str)]
        matched_numbers = [
            n for text in texts for name in match_names(text, by_name) for n in by_name[name]
        ]
        return list(dict.fromkeys([*declared_labels, *matched_numbers]))

    structures = {
        name: structure.model_dump(mode="json")
        | {str(side): add_label_numbers(getattr(structure, side)) for side in Side}
        for name, structure in (protocol.structures or {}).items()
    }
    numbered = with_keys(protocol, structures=structures or None)
    return protocol if numbered.structures == protocol.structures else numbered
