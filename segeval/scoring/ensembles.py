"""Fusion of several models' predictions of one case, on the first model's grid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from segeval.errors import InputError
from segeval.io.files import annotate_errors
from segeval.io.image import Image, Slabs
from segeval.kernels import Floats
from segeval.masks.alignment import find_placement
from segeval.masks.consensus import fuse_by_majority, fuse_labels
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Label, Segmentation, normalize_name
from segeval.probabilities.chunks import ProbabilityScale, iter_channel_chunks
from segeval.probabilities.decoding import (
    PredictedMasks,
    ProbabilityReadOptions,
    decode_probabilities,
)
from segeval.protocol.input_sections import EnsembleMethod, PredictionRules
from segeval.protocol.model import Protocol
from segeval.scoring.reader import CaseReader

_SLAB_VOXELS = 1 << 16


def fuse_predictions(readers: Sequence[CaseReader], method: EnsembleMethod | None) -> CaseReader:
    """Return the first of `readers` with the ensemble of all as its prediction.

    Their files must number the labels alike. Raises `InputError` if a file is unreadable, or does
    not fit the first one.
    """
    if len(readers) == 1:
        return readers[0]
    fuse = _average_probabilities if method == "mean" else _take_majority
    return readers[0].with_prediction(fuse(readers, readers[0].resolved_protocol.protocol))


def _take_majority(readers: Sequence[CaseReader], protocol: Protocol) -> PredictedMasks:
    """Give each voxel the labels that more than half of the models give it."""
    first = readers[0].prediction.segmentation
    grid = Mask.from_box((0, 0, 0), first.geometry.shape)
    labels_by_name = {normalize_name(name): label for label, name in first.names.items()}
    masks_by_model, names = [], dict(first.names)
    for reader in readers:
        model = reader.prediction.segmentation
        with annotate_errors(f"{reader.prediction_header.error_prefix}, against the first model,"):
            placement = find_placement(model.geometry, first.geometry, protocol.geometry)
        masks: dict[Label, Mask] = {}
        for label, mask in model.masks.items():
            key = label
            if first.names and (name := model.names.get(label)):  # named masks pair by name
                key = labels_by_name.setdefault(normalize_name(name), name)
                names.setdefault(key, name)
            placed = placement.transform_mask(mask)
            masks[key] = placed if placement.is_within(first.geometry.shape) else placed & grid
        masks_by_model.append(masks)
    votes = {
        label: [masks.get(label, Mask()) for masks in masks_by_model]
        for label in dict.fromkeys(label for masks in masks_by_model for label in masks)
    }
    unions = [[n for n in s.prediction if n in votes] for s in (protocol.structures or {}).values()]
    fused = fuse_labels(votes, unions, fuse_by_majority)
    return PredictedMasks(
        Segmentation(first.geometry, fused, first.findings, None, first.may_overlap, names)
    )


def _average_probabilities(readers: Sequence[CaseReader], protocol: Protocol) -> PredictedMasks:
    """Decode the mean of the models' probabilities, one slab at a time."""
    images: list[Image] = []
    for reader in readers:
        image = reader.prediction.image
        with annotate_errors(reader.prediction_header.error_prefix):
            if image is None:
                raise InputError("has no probabilities. Set ensemble.method: majority.")
            if images and not _have_same_layout(image, images[0]):
                raise InputError(
                    "differs from the first model's probabilities in its grid, channels or storage "
                    "order. Save all alike, or set ensemble.method: majority."
                )
        images.append(image)

    def iter_mean_slabs() -> Slabs:
        streams = [_iter_probabilities(image, protocol.prediction) for image in images]
        for slabs in zip(*streams, strict=True):
            yield np.mean(slabs, axis=0)

    mean = replace(
        images[0], slabs=iter_mean_slabs, scaling=None, sibling_label_map=None, alternative=None
    )
    thresholds = (*protocol.prediction.sweep, *protocol.postprocess_thresholds)
    options = ProbabilityReadOptions(keeps_channels=bool(thresholds), thresholds=thresholds)
    rules = protocol.prediction.model_copy(update={"kind": "probabilities"})
    return decode_probabilities(mean, rules, options)[0]


def _have_same_layout(image: Image, other: Image) -> bool:
    """Return True if the values of both images are stored for the same positions, in one order."""
    layouts = {(i.geometry.shape, i.channels, i.stored_axes) for i in (image, other)}
    return len(layouts) == 1 and np.allclose(
        image.geometry.affine, other.geometry.affine, atol=1e-3
    )


def _iter_probabilities(image: Image, rules: PredictionRules) -> Iterator[Floats]:
    """Yield the probabilities of `image` in slabs whose length does not depend on its format."""
    scale = ProbabilityScale(image, rules, image.channels > 1 and rules.channels == "argmax")
    pending, remaining = np.empty(0), prod(image.geometry.shape) * image.channels
    for chunk in iter_channel_chunks(image, rules):
        pending = np.append(pending, scale.to_probabilities(scale.to_comparable(chunk).values))
        while 0 < (size := min(_SLAB_VOXELS, remaining)) <= len(pending):
            yield pending[:size]
            pending, remaining = pending[size:], remaining - size
