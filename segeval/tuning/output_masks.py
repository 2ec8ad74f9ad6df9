"""One case of `apply`: post-processing a prediction without a reference, and writing it as it was stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.dataset.case import Case
from segeval.errors import InputError
from segeval.io.files import annotate_errors, list_segmentation_files, open_file
from segeval.io.image import Image
from segeval.io.labels import read_labels
from segeval.io.organ_directory import get_structure_name
from segeval.io.values import apply_value_rules
from segeval.io.writing import require_writable_format, write_like
from segeval.masks.geometry import choose_spacing
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Segmentation, Side
from segeval.protocol.input_sections import PredictionRules
from segeval.protocol.labels import BLACK
from segeval.protocol.model import Protocol
from segeval.scoring.ensembles import fuse_predictions
from segeval.scoring.reader import CaseReader
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.tuning.protocols import needs_spacing


def open_prediction(path: Path, protocol: Protocol) -> CaseReader:
    """Return a reader of the prediction at `path`, against an empty reference on its own grid.

    Raises `InputError` if it cannot be opened, or its format cannot be written.
    """
    with annotate_errors(path):
        if not path.is_dir():
            require_writable_format(path)
        case = Case(path.name, path, path)
        opened = case.open_prediction(None, protocol)
        source = opened.source
        if path.is_dir() and isinstance(source, Image):
            raise InputError(
                "is a stack of slices, which apply does not write. Save it as one file."
            )
        grid = (
            apply_value_rules(source, Side.PREDICTION, protocol)
            if isinstance(source, Image)
            else source
        ).geometry
        rules = protocol.geometry
        if grid.unit is None and rules.is_from_header and not needs_spacing(protocol):
            rules = rules.model_copy(update={"spacing": "voxel"})
        reference = Reference(Segmentation(grid, {}), choose_spacing(grid, rules), protocol)
    resolved = ResolvedProtocol(
        protocol, protocol.length_unit, bool(source.names) and not protocol.declared_structures
    )
    return CaseReader(case, resolved).with_reference(reference, opened)


def write_processed_prediction(readers: Sequence[CaseReader], template: Path, target: Path) -> bool:
    """Write the post-processed ensemble of `readers` to `target`, in the form of the first's `template`.

    Returns True if post-processing changed a voxel. Raises `InputError` if a file is unusable, or the
    written one does not read back as those masks.
    """
    protocol = readers[0].resolved_protocol.protocol
    reader = fuse_predictions(readers, protocol.ensemble.method)
    masks = _to_stored_labels(reader)
    with annotate_errors(template):
        if template.is_dir():
            _write_structure_files(masks, template, target)
        else:
            image = open_file(template, side=Side.PREDICTION)
            assert isinstance(image, Image)
            write_like(
                template, image, _to_stored_values(masks, image, protocol.prediction), target
            )
        if not _is_stored_exactly(target, masks, protocol):
            raise InputError(
                "has a form in which the new masks cannot be stored. Convert it to NIfTI."
            )
    case = reader.aligned_case
    return not _have_equal_masks(case.sides[Side.PREDICTION], case.processed_prediction)


def _have_equal_masks(*segmentations: Segmentation) -> bool:
    """Return True if both `segmentations` have the same voxels under each label."""
    first, second = (
        {label: mask.edges.tobytes() for label, mask in side.masks.items() if mask}
        for side in segmentations
    )
    return first == second


def _to_stored_labels(reader: CaseReader) -> Segmentation:
    """Return the post-processed prediction of `reader` with the labels that its file uses."""
    stored, case = reader.prediction.segmentation, reader.aligned_case
    before, after = case.sides[Side.PREDICTION], case.processed_prediction
    if any(before.masks.values()) and not (before.names or any(case.predicted_members.values())):
        raise InputError(
            "The structures list only names, and the file has only label numbers. List the numbers, "
            "as in structures: {liver: 1}, or set prediction.names."
        )
    rules = case.protocol.prediction
    # A threshold or a nested structure may bring in a label that this file lacks.
    absent_labels = (
        [] if stored.names else [*(rules.relabel or ()), *(rules.names or ()), *after.masks]
    )
    labels = list(
        dict.fromkeys([*stored.masks, *(n for n in absent_labels if isinstance(n, int) and n)])
    )
    # Map one voxel per label, to see which scored label each becomes.
    probes = {
        label: Mask(np.array([2 * index, 2 * index + 1])) for index, label in enumerate(labels)
    }
    masks = dict(stored.masks)
    for scored_label, probe in reader.map_predicted_labels(
        replace(stored, masks=probes, runs=None)
    ).masks.items():
        sources = [labels[key // 2] for key in probe.starts.tolist()]
        new_mask = after.masks.get(scored_label, Mask())
        masks |= {label: masks[label] & new_mask for label in sources if label in masks}
        if added := new_mask - before.masks.get(scored_label, Mask()):
            if not stored.may_overlap:  # also from a label that relabelling drops
                masks = {label: mask - added for label, mask in masks.items()}
            masks[sources[0]] = masks.get(sources[0], Mask()) | added
    return replace(stored, masks=masks, runs=None)


def _paint_labels(masks: Mapping[int, Mask], shape: Sequence[int]) -> NDArray[Any]:
    """Return the label array of `masks`, in the smallest dtype. Raises `InputError` if they overlap."""
    runs = LabelledRuns.from_masks(masks)
    if (np.diff(runs.edges) < 0).any():
        raise InputError("has segments in one layer that now overlap. Save each in its own file.")
    return runs.to_dense(shape)


def _to_stored_values(
    segmentation: Segmentation, image: Image, rules: PredictionRules
) -> NDArray[Any]:
    """Return the (x, y, z, channel) array from which `rules` would read `segmentation`."""
    masks, shape = segmentation.masks, segmentation.geometry.shape
    if image.segments:
        is_numbered = len({segment.number for segment in image.segments}) == len(image.segments)
        layers: list[dict[int, Mask]] = [{} for _ in range(image.channels)]
        for index, segment in enumerate(image.segments, start=1):
            label = segment.number if is_numbered else f"segment {index}"
            layers[segment.channel][segment.value] = masks.get(label, Mask())
    elif segmentation.may_overlap:
        layers = [{1: masks.get(n, Mask())} for n in range(1, max(image.channels, *masks, 1) + 1)]
    else:
        layers = [dict(masks)]
    arrays = [_paint_labels(layer, shape) for layer in layers]
    values = np.stack(arrays, axis=-1) if len(arrays) > 1 else arrays[0][..., None]
    if rules.colours and image.colours:
        values = np.where(values, values, np.int64(rules.background or BLACK))
    elif rules.background and not rules.is_soft:
        values = values.astype(np.promote_types(values.dtype, np.min_scalar_type(rules.background)))
        values = np.where(values == rules.background, 0, np.where(values, values, rules.background))
    return values.transpose(*np.argsort((*rules.axes, 2)[:3]), 3) if rules.axes else values


def _write_structure_files(segmentation: Segmentation, template: Path, target: Path) -> None:
    """Write one file per structure into `target`, each like its file in the directory `template`."""
    target.mkdir()
    for path in list_segmentation_files(template):
        image = open_file(path)
        if not isinstance(image, Image) or image.geometry.shape != segmentation.geometry.shape:
            raise InputError(f"has {path.name} on another grid. Export all structures on one grid.")
        value = max(read_labels(image).masks, default=1)
        values = _paint_labels(
            {value: segmentation.masks[get_structure_name(path)]}, image.geometry.shape
        )
        write_like(path, image, values[..., None], target / path.name)


def _is_stored_exactly(path: Path, expected: Segmentation, protocol: Protocol) -> bool:
    """Return True if the file at `path` has the masks and the grid of `expected`."""
    rules = protocol.prediction
    if rules.is_soft:
        rules = PredictionRules(channels=rules.channels, axes=rules.axes)
    written = open_prediction(
        path, protocol.model_copy(update={"prediction": rules})
    ).prediction.segmentation
    grid, expected_grid = written.geometry, expected.geometry
    return (
        _have_equal_masks(written, expected)
        and grid.shape == expected_grid.shape
        and np.allclose(grid.affine, expected_grid.affine)
    )
