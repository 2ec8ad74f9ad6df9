"""Selection and naming of the masks in a file that belong to one side and are scored."""

from __future__ import annotations

import re
from dataclasses import dataclass

from segeval.masks.segmentation import EVERY_LABEL, Side, normalize_name
from segeval.protocol.labels import match_names
from segeval.protocol.model import Protocol


@dataclass(frozen=True)
class MaskChoice:
    """Rules that select one side's masks in a file by name, before they are rasterized."""

    pattern: str | None = None  # the pattern of this side's names, such as *_AI
    other_pattern: str | None = None  # the other side's
    requested: tuple[str, ...] | None = None  # names and wildcards; None for all
    drawn_extent_names: tuple[str, ...] = ()  # the names whose extent is drawn_slices
    region: tuple[str, ...] = ()  # the names of the masks that define the scored region
    listed: tuple[str, ...] = ()  # normalized names under `structures`; these keep the side's affix
    side: Side = Side.REFERENCE

    @classmethod
    def from_protocol(cls, protocol: Protocol, side: Side) -> MaskChoice:
        """Collect the mask names and patterns that `protocol` selects for `side`.

        All masks are requested (None) if no structures are declared, if one uses `EVERY_LABEL`, or
        if `reference.names` is set.
        """
        rules, other_rules = protocol.get_side_rules(side), protocol.get_side_rules(side.other)
        structures, requested = protocol.declared_structures or {}, None
        labels = [text for name, s in structures.items() for text in (name, *getattr(s, side))]
        if structures and EVERY_LABEL not in labels and not protocol.reference.names:
            extra_labels = [*(rules.relabel or ()), *protocol.region_labels]
            requested = tuple(text for text in (*labels, *extra_labels) if isinstance(text, str))
        drawn_extent_names = _list_drawn_extent_names(protocol, side)
        region = tuple(text for text in protocol.region_labels if isinstance(text, str))
        listed = tuple(
            normalize_name(str(n)) for s in structures.values() for n in getattr(s, side)
        )
        return cls(
            rules.masks, other_rules.masks, requested, drawn_extent_names, region, listed, side
        )

    def get_mask_name(self, stored_name: str) -> str | None:
        """Return `stored_name` without its side's affix, or None if it is not this side's."""
        if self.pattern:
            name = _strip_side_affix(stored_name, self.pattern)
            return stored_name if name and normalize_name(stored_name) in self.listed else name
        return (
            None
            if self.other_pattern and _strip_side_affix(stored_name, self.other_pattern)
            else stored_name
        )

    def is_scored(self, stored: str) -> bool:
        """Return True if the mask named `stored` belongs to this side and is requested."""
        name = self.get_mask_name(stored)
        if name is None or self.requested is None:
            return name is not None
        return _matches_any_pattern(name, self.requested)

    def should_fill_gaps(self, stored: str) -> bool:
        """Return True if skipped slices take the nearest contour, which a prediction's never do."""
        is_region = _matches_any_pattern(self.get_mask_name(stored) or stored, self.region)
        return self.side == Side.REFERENCE and (is_region or not self.has_drawn_extent(stored))

    def has_drawn_extent(self, stored: str) -> bool:
        """Return True if the mask named `stored` is scored with `extent: drawn_slices`."""
        return _matches_any_pattern(self.get_mask_name(stored) or stored, self.drawn_extent_names)


EVERY_MASK = MaskChoice()


def _list_drawn_extent_names(protocol: Protocol, side: Side) -> tuple[str, ...]:
    """List the names of `side` whose extent is the drawn slices, also before relabelling."""
    if protocol.extent == "drawn_slices" and not protocol.declared_structures:
        return (EVERY_LABEL,)
    names = tuple(
        text
        for name, structure in (protocol.structures or {}).items()
        if protocol.get_extent(name) == "drawn_slices"
        for text in (name, *getattr(structure, side))
        if isinstance(text, str)
    )
    relabel_pairs = (protocol.get_side_rules(side).relabel or {}).items()
    return (
        *names,
        *(str(old) for old, new in relabel_pairs if _matches_any_pattern(str(new), names)),
    )


def _matches_any_pattern(name: str, patterns: tuple[str, ...]) -> bool:
    return any(
        pattern == EVERY_LABEL or match_names(pattern, [normalize_name(name)])
        for pattern in patterns
    )


def _strip_side_affix(name: str, pattern: str) -> str | None:
    """Return the part of `name` that matches the `*` in `pattern`, or None if it does not match."""
    prefix, suffix = (
        re.sub(r"(\\?[ _-])+", "[ _-]+", re.escape(part)) for part in pattern.split("*")
    )
    match = re.fullmatch(f"{prefix}(.+?){suffix}", name, re.I)
    return match[1] if match else None
