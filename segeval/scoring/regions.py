"""The region of a case that is scored, such as the body or a retina's field of view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from segeval.errors import InputError, format_list
from segeval.findings import Code, Finding
from segeval.io.files import annotate_errors, open_file
from segeval.io.image import Image, UnplacedSource
from segeval.io.labels import read_labels
from segeval.io.value_profile import ValueProfile
from segeval.io.values import apply_value_rules
from segeval.masks.alignment import find_placement
from segeval.masks.geometry import Geometry, GeometryRules
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation, Side, sort_labels
from segeval.protocol.loading import load_protocol
from segeval.protocol.membership import resolve_labels
from segeval.protocol.model import Protocol


def select_region_mask(reference: Segmentation, protocol: Protocol) -> Mask:
    """Return the union of `reference`'s masks in `protocol.region_labels`, or raise `InputError`."""
    labels = resolve_labels(
        protocol.region_labels, Side.REFERENCE, reference.masks, reference.names
    )
    if (
        label := next((candidate for candidate in labels if candidate in reference.unusable), None)
    ) is not None:
        raise InputError(
            f"has a region, '{reference.get_stored_name(label)}', that {reference.unusable[label]}"
        )
    if not (region := reference.merge_labels(labels)):
        raise InputError(
            f"has no {format_list(protocol.region_labels)} to use as its region, only "
            f"{format_list(reference.names.values() or reference.masks)}. List each of its "
            "names under region."
        )
    return region


def report_excluded_labels(reference: Segmentation, protocol: Protocol) -> Segmentation:
    """Return `reference` with a warning if `protocol.region_labels` omits a label of a structure.

    A voxel of a label map has one label, so a body label does not contain the organs inside it.
    """
    if reference.may_overlap:
        return reference

    def resolve(labels: Sequence[Label]) -> set[Label]:
        return set(resolve_labels(tuple(labels), Side.REFERENCE, reference.masks, reference.names))

    scored_labels = {label for label, mask in reference.masks.items() if mask}
    if structures := protocol.declared_structures:
        scored_labels &= resolve([label for s in structures.values() for label in s.reference])
    excluded_labels = scored_labels - resolve(protocol.region_labels) - {protocol.ignore_label}
    if not excluded_labels:
        return reference
    names = format_list(map(reference.get_stored_name, sort_labels(excluded_labels)))
    message = (
        f"has labels that region excludes, so they score as empty: {names}. A label does not "
        "contain the labels that it surrounds. List them under region too."
    )
    finding = Finding("warning", Code.OUTSIDE_REGION, message)
    return replace(reference, findings=(*reference.findings, finding))


def read_region_mask(path: Path, grid: Geometry) -> Mask:
    """Read the nonzero voxels of `path` onto `grid`. An 8-bit grey raster is thresholded at 50%.

    Raises `InputError` if the region is empty or cannot be placed on `grid`.
    """
    with annotate_errors(path):
        opened = open_file(path)
        source = opened.on_grid(grid) if isinstance(opened, UnplacedSource) else opened
        if (
            isinstance(source, Image)
            and source.colours
            and ValueProfile.from_image(source).is_8_bit_grey
        ):
            threshold_protocol = load_protocol({"reference": {"threshold": 0.5, "scale": 255}})
            source = apply_value_rules(source, Side.REFERENCE, threshold_protocol)
        masks = read_labels(source) if isinstance(source, Image) else source.read()
        try:
            placement = find_placement(masks.geometry, grid, GeometryRules.model_construct())
        except InputError:
            raise InputError(
                f"is not on its reference's grid ({masks.geometry}, against {grid}). "
                "Resample it to that grid."
            ) from None
        if not (region := placement.transform_mask(masks.merge_labels(masks.masks))):
            raise InputError(
                "is empty, so nothing would be scored. Give a region mask with nonzero voxels."
            )
    return region
