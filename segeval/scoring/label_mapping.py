"""Mapping of a file's masks to the cohort's identifiers: by explicit relabelling, colour or name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from segeval.errors import InputError, SuggestedFix, format_list
from segeval.findings import Code, Finding
from segeval.io.image import Image, Source
from segeval.io.mask_choice import MaskChoice
from segeval.io.rasters import pack_greys
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation, Side, normalize_name
from segeval.protocol.labels import format_label, is_colour
from segeval.protocol.model import Protocol
from segeval.protocol.structures import BACKGROUND
from segeval.scoring.resolved_protocol import (
    BINARY_FOREGROUND_VALUES,
    ResolvedProtocol,
    has_binary_structure,
)

MAX_DISCOVERED_LABELS = 5000
_MAPPING_HINT = "Map the names to labels, as in structures: {liver: 1}."


def map_names_to_numbers(protocol: Protocol) -> dict[str, int]:
    """Map normalised structure names to their numeric labels in the references."""
    numbers = {
        normalize_name(name): n for n, name in reversed((protocol.reference.names or {}).items())
    }
    for name, structure in (protocol.structures or {}).items():
        numeric_labels = [label for label in structure.prediction if isinstance(label, int)]
        if len(numeric_labels) == 1:
            numbers.setdefault(normalize_name(name), numeric_labels[0])
    return numbers


def select_side_masks(segmentation: Segmentation, choice: MaskChoice) -> Segmentation:
    """Keep the masks that `choice` selects from a file with both sides, stripping the side marker."""
    if not (segmentation.names and (choice.pattern or choice.other_pattern)):
        return segmentation
    names = {
        n: name
        for n, stored_name in segmentation.names.items()
        if (name := choice.get_mask_name(stored_name))
    }
    masks = {label: segmentation.masks[label] for label in names}
    return replace(
        segmentation, masks=masks, names=names, stored_names=segmentation.names, runs=None
    )


def compute_label_changes(
    names_by_label: Mapping[Label, str | None], side: Side, protocol: Protocol, reference: Source
) -> dict[Label, Label]:
    """Map each label of `side` that changes to its new label.

    `relabel` applies first. Remaining predicted labels are mapped by colour, using the palette of
    `reference`, or by name. `names_by_label` has None for unnamed labels.
    """
    rules, changes = protocol.get_side_rules(side), dict[Label, Label]()
    explicit_mapping = {
        normalize_name(n) if isinstance(n, str) else n: new_label
        for n, new_label in (rules.relabel or {}).items()
    }
    for label, name in names_by_label.items():
        if (
            new_label := explicit_mapping.get(
                normalize_name(name or ""), explicit_mapping.get(label)
            )
        ) is not None:
            changes[label] = new_label
    remaining = {label: name for label, name in names_by_label.items() if label not in changes}
    if side == Side.REFERENCE:
        return changes
    if rules.colours and not protocol.reference.colours:
        return changes | _map_colours_to_indices([n for n in remaining if is_colour(n)], reference)
    if rules.names:
        remaining = {
            n: name or _look_up_predicted_name(int(n), protocol) for n, name in remaining.items()
        }
    elif not protocol.reference.names:
        return changes
    numbers_by_name = map_names_to_numbers(protocol)
    changes_by_name = {
        n: numbers_by_name.get(normalize_name(name), name) for n, name in remaining.items() if name
    }
    # If no name matches, as with Slicer's default Segment_1, keep the numeric labels.
    should_keep_numbers = not rules.names and all(
        isinstance(n, int) and isinstance(new_label, str)
        for n, new_label in changes_by_name.items()
    )
    return changes if should_keep_numbers else changes | changes_by_name


def _look_up_predicted_name(label: int, protocol: Protocol) -> str | None:
    """Return the name of the predicted `label`, or None if both sides' name tables agree on it."""
    predicted_name, reference_name = (
        (protocol.get_side_rules(side).names or {}).get(label) for side in reversed(Side)
    )
    if protocol.reference.names and normalize_name(predicted_name or "") == normalize_name(
        reference_name or ""
    ):
        return None
    return predicted_name or f"label {label}"


def _map_colours_to_indices(colours: list[Label], reference: Source) -> dict[Label, Label]:
    """Map `colours` to indices in the reference's palette, or to grey levels if it has none.

    A colour missing from a palette raises `InputError`. Without a palette, other colours stay
    unmapped, so that they appear in the scores.
    """
    palette = reference.palette() if isinstance(reference, Image) else None
    entries = (pack_greys(np.arange(256)) if palette is None else palette).tolist()
    unknown_colours = [format_label(colour) for colour in colours if colour not in entries]
    if unknown_colours and palette is not None:
        raise InputError(
            f"has colours that the reference's palette lacks: {format_list(unknown_colours, 4)}. Map each "
            "to a label under prediction.relabel, or use the nearest palette colour.",
            SuggestedFix.from_settings("prediction.colours=nearest"),
        )
    return {colour: entries.index(colour) for colour in colours if colour in entries}


def apply_label_changes(
    segmentation: Segmentation, changes: Mapping[Label, Label], protocol: Protocol
) -> Segmentation:
    """Return `segmentation` with `changes` applied, merging equal labels and dropping label 0."""
    if not changes:
        return segmentation
    masks_by_label: dict[Label, list[Mask]] = {}
    names: dict[Label, str] = {}
    source_names: dict[Label, list[str]] = {}
    unusable = {}
    for label, mask in segmentation.masks.items():
        new_label = changes.get(label, label)
        if isinstance(new_label, str):  # merge into an existing mask of this name, if any
            same_name_labels = (
                n
                for n, name in segmentation.names.items()
                if normalize_name(name) == normalize_name(new_label)
            )
            new_label = next((n for n in same_name_labels if n not in changes), new_label)
        if new_label != 0:
            masks_by_label.setdefault(new_label, []).append(mask)
            source_names.setdefault(new_label, []).append(segmentation.get_stored_name(label))
        if label in segmentation.unusable:
            unusable[new_label] = segmentation.unusable[label]
        if isinstance(new_label, str) or (
            new_label in segmentation.names and new_label not in changes
        ):
            names[new_label] = (
                segmentation.names.get(new_label, str(new_label))
                if new_label not in changes
                else str(new_label)
            )
    masks = {label: Mask.union(group) for label, group in masks_by_label.items()}
    findings = segmentation.findings
    if protocol.reference.names and not protocol.declared_structures:
        if unknown_names := [
            label for label, mask in masks.items() if isinstance(label, str) and mask
        ]:
            message = (
                "has structures that the references' table lacks, not scored: "
                f"{format_list(unknown_names)}."
            )
            findings += (Finding("warning", Code.UNUSED_LABELS, message),)
        masks = {label: mask for label, mask in masks.items() if isinstance(label, int) and mask}
        names = {}
    names = {label: names.get(label, str(label)) for label in masks} if names else {}
    stored_names = {label: " + ".join(group) for label, group in source_names.items()}
    return replace(
        segmentation,
        masks=masks,
        names=names,
        runs=None,
        findings=findings,
        unusable=unusable,
        stored_names=stored_names,
    )


def conform_labels(
    segmentation: Segmentation,
    side: Side,
    resolved_protocol: ResolvedProtocol,
    reference: Segmentation | None = None,
) -> Segmentation:
    """Return `segmentation` with its masks named or numbered as `resolved_protocol` expects.

    Raises `InputError` if the masks cannot be mapped to the cohort's structures.
    """
    relabel = resolved_protocol.protocol.get_side_rules(side).relabel or {}
    if has_binary_structure(resolved_protocol.protocol):
        segmentation = _convert_to_numeric_labels(segmentation, relabel)
    if structures := resolved_protocol.protocol.declared_structures:
        if segmentation.names:
            requested = [
                text for name, s in structures.items() for text in (name, *getattr(s, side))
            ]
            _validate_distinct_names(
                segmentation.names, {normalize_name(str(text)) for text in requested}
            )
        return segmentation
    if len(segmentation.masks) > MAX_DISCOVERED_LABELS:
        raise InputError(
            f"has {len(segmentation.masks):,} labels; at most {MAX_DISCOVERED_LABELS:,} become structures "
            "automatically. List the ones to score under structures, or set lesions.instances: labels."
        )
    if not resolved_protocol.by_name:
        return _convert_to_numeric_labels(segmentation, relabel)
    _validate_distinct_names(segmentation.names, None)
    names = segmentation.names or _name_numeric_labels(segmentation, reference, resolved_protocol)
    # Rename a mask called background, which would collide with the background's result row.
    names = {
        n: f"{name} mask" if normalize_name(name) == BACKGROUND else name
        for n, name in names.items()
    }
    return replace(segmentation, names=names)


def _convert_to_numeric_labels(
    segmentation: Segmentation, relabel: Mapping[Label, Label]
) -> Segmentation:
    """Drop the mask names. A single unnumbered mask becomes label 1, mapped through `relabel`.

    Raises `InputError` if a named mask is unusable, or there are several masks and one has no
    number.
    """
    if not segmentation.names:
        return segmentation
    masks = dict(segmentation.masks)
    if segmentation.unusable:
        label, cause = next(iter(segmentation.unusable.items()))
        raise InputError(f"cannot be scored: '{segmentation.get_stored_name(label)}' {cause}")
    if not all(isinstance(label, int) for label in masks):
        if len(masks) > 1:
            raise InputError(
                f"names its structures ({format_list(segmentation.names.values())}), but the references "
                f"number them. {_MAPPING_HINT}"
            )
        masks = {relabel.get(1, 1): segmentation.merge_labels(masks)}
    return replace(segmentation, masks={n: mask for n, mask in masks.items() if mask}, names={})


def _name_numeric_labels(
    segmentation: Segmentation, reference: Segmentation | None, resolved_protocol: ResolvedProtocol
) -> dict[Label, str]:
    """Name each label as in `reference`, else as in `reference_names`, else by its number.

    Raises `InputError` if `segmentation` has masks and the reference has several unnumbered names.
    """
    names_by_label: dict[Label, str] = dict(resolved_protocol.reference_names.items())
    names_by_label |= reference.names if reference else {}
    if unnumbered := [name for label, name in names_by_label.items() if isinstance(label, str)]:
        if len(unnumbered) > 1 and segmentation.masks:
            raise InputError(
                "numbers its structures, but the reference names them "
                f"({format_list(unnumbered)}). {_MAPPING_HINT}"
            )
        names_by_label |= dict.fromkeys(BINARY_FOREGROUND_VALUES, unnumbered[0])
    return {label: names_by_label.get(label, str(label)) for label in segmentation.masks}


def _validate_distinct_names(names: Mapping[Label, str], requested: set[str] | None) -> None:
    """Raise `InputError` if two spellings normalise to one name in `requested` (any name, if None)."""
    spellings: dict[str, str] = {}
    for name in names.values():
        first_spelling = spellings.setdefault(normalize_name(name), name)
        if first_spelling != name and (requested is None or normalize_name(name) in requested):
            raise InputError(f"has '{first_spelling}' and '{name}' for one structure. Rename one.")
