"""Writing new masks of structures back into a segmentation, in which a voxel has one label.

A changed voxel takes a label that puts it in exactly the structures whose new masks have it. If
there is no such label, a removed voxel becomes background, and an added voxel that is in no
structure goes to the first structure that adds it. Where masks may overlap, every addition is kept.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import TypeAlias

from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation

# By structure, its labels. They need not be present.
Members: TypeAlias = Mapping[str, Sequence[Label]]


def list_member_labels(members: Members) -> list[Label]:
    """List the labels that belong to any structure, each once."""
    return list(dict.fromkeys(label for labels in members.values() for label in labels))


def find_nested_structures(members: Members) -> list[str]:
    """List the structures that share a label with another one."""
    counts = Counter(label for labels in members.values() for label in set(labels))
    return [name for name, labels in members.items() if any(counts[n] > 1 for n in labels)]


def replace_structures(
    segmentation: Segmentation, members: Members, new_masks: Mapping[str, Mask]
) -> Segmentation:
    """Return `segmentation` with the structures of `new_masks` changed, by the module's rule."""
    masks = dict(segmentation.masks)
    if not (edits := _list_edits(segmentation, members, new_masks)):
        return segmentation
    for name, (removed, _) in edits.items():
        masks |= {n: masks[n] - removed for n in members[name] if removed and n in masks}
    is_exclusive = not segmentation.may_overlap
    if nested := {name: members[name] for name in find_nested_structures(members)}:
        changed = Mask.union([part for name in nested for part in edits.get(name, ())])
        if is_exclusive:
            other_labels = set(list_member_labels(members)) - set(list_member_labels(nested))
            changed -= _merge_labels(masks, list(other_labels))
        new_parts = {
            name: changed & new_masks.get(name, segmentation.merge_labels(labels))
            for name, labels in nested.items()
        }
        for label, voxels in _match_label_patterns(nested, new_parts).items():
            cleared = list(masks) if is_exclusive else list_member_labels(nested)
            masks |= {n: masks[n] - voxels for n in cleared if n in masks}
            masks[label] = masks.get(label, Mask()) | voxels
    if additions := {name: added for name, (_, added) in edits.items() if added}:
        _add_voxels(masks, segmentation, members, additions, new_masks)
    return replace(segmentation, masks=masks, runs=None)


def _merge_labels(masks: Mapping[Label, Mask], labels: Sequence[Label]) -> Mask:
    return Mask.union([masks[label] for label in labels if label in masks])


def _list_edits(
    segmentation: Segmentation, members: Members, new_masks: Mapping[str, Mask]
) -> dict[str, tuple[Mask, Mask]]:
    """Return `(removed, added)` voxels for each structure that has any, in the order of `members`."""
    edits = {}
    for name, labels in members.items():
        if name in new_masks and labels:
            old_mask = segmentation.merge_labels(labels)
            edits[name] = old_mask - new_masks[name], new_masks[name] - old_mask
    return {name: parts for name, parts in edits.items() if any(parts)}


def _match_label_patterns(members: Members, new_masks: Mapping[str, Mask]) -> dict[Label, Mask]:
    """Return by label the voxels that are in `new_masks` of exactly the structures with that label."""
    labels_by_pattern: dict[tuple[str, ...], Label] = {}
    for label in list_member_labels(members):
        labels_by_pattern.setdefault(tuple(n for n in members if label in members[n]), label)
    matches = {
        label: reduce(and_, (new_masks[name] for name in pattern))
        - Mask.union([mask for name, mask in new_masks.items() if name not in pattern])
        for pattern, label in labels_by_pattern.items()
    }
    return {label: voxels for label, voxels in matches.items() if voxels}


def _add_voxels(
    masks: dict[Label, Mask],
    original: Segmentation,
    members: Members,
    additions: Mapping[str, Mask],
    new_masks: Mapping[str, Mask],
) -> None:
    """Add to `masks` each structure's `additions`, under the nearest label that it retains.

    Labels of `original` propagate only within the structure's entry in `new_masks`.
    """
    member_labels = list_member_labels(members)
    occupied = Mask() if original.may_overlap else _merge_labels(masks, member_labels)
    for name, all_added in additions.items():
        if not (added := all_added - occupied - _merge_labels(masks, members[name])):
            continue
        labels = [n for n in members[name] if original.masks.get(n)] or members[name][:1]
        added_by_index = {0: added}
        if len(labels) > 1:
            parts = dict(enumerate(original.masks[label] for label in labels))
            runs = Segmentation(original.geometry, parts, may_overlap=True).to_labelled_runs()
            grown = runs.propagate_labels(new_masks[name])
            added_by_index = grown.clip_to_mask(added).to_masks()
        for index, part in added_by_index.items():
            masks[labels[index]] = masks.get(labels[index], Mask()) | part
        if not original.may_overlap:
            occupied |= added
    for label in masks.keys() - set(member_labels) if occupied else ():
        masks[label] -= occupied  # a label that is in no structure yields
