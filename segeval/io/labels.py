"""Conversion of an image's stored values to labelled runs, rejecting non-label images."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError, SuggestedFix
from segeval.io.devices import DeviceVoxels
from segeval.io.image import Image
from segeval.io.value_profile import compute_integer_tolerance
from segeval.kernels import Ints
from segeval.masks.encoding import iter_value_changes
from segeval.masks.geometry import MAX_VOXELS
from segeval.masks.labelled import ChangeBuffer, LabelledRuns
from segeval.masks.mask import MAX_AXIS_LENGTH, Mask
from segeval.masks.segmentation import Label, Segmentation
from segeval.protocol.labels import MAX_LABEL, is_colour

_MAX_PLAUSIBLE_LABELS = 150  # more than any common label set, fewer than an 8-bit image has


class NotLabelMapError(InputError):
    """Values of another kind than the protocol declares. The case reader adds suggested fixes."""


class NegativeLabelsError(NotLabelMapError):
    """Negative values that the protocol neither relabels nor ignores."""


def read_labels(
    image: Image, expected: Collection[int] = (), *, as_regions: bool = False
) -> Segmentation:
    """Read `image` as a label map, as named segments, or as one mask per channel.

    `expected` are the protocol's labels, which are never evidence of an intensity image. With
    `as_regions`, channels may overlap and are labelled from 1; otherwise they must be one-hot, with
    the background first.

    Raises `InputError` if `image` is too large, and `NotLabelMapError` if its values are not
    labels.
    """
    nx, ny, nz = image.stored_shape
    if nz * image.channels > MAX_AXIS_LENGTH or nx * ny * nz * image.channels > MAX_VOXELS * 8:
        raise InputError(
            f"declares {image.channels:,} channels, too many to read. Export a label map."
        )
    changes = ChangeBuffer()
    voxels = image.slabs
    for positions, stored in (
        voxels.iter_value_changes()
        if isinstance(voxels, DeviceVoxels)
        else iter_value_changes(voxels())
    ):
        labels = _to_integer_labels(stored, image)
        if image.channels > 1 and not image.segments and (labels >> 1).any():
            raise NotLabelMapError(
                f"has {image.channels} channels or time points that are not all 0 and 1, where one "
                f"label map is expected.{_get_axis_advice(image)}"
            )
        _reject_intensity_image(positions, labels, expected)
        changes.append(positions, labels)
    shape = (nx, ny, nz * image.channels)
    runs = LabelledRuns.from_changes(*changes.concatenate(), shape)
    if image.segments:
        return image.to_geometry_order(_from_segments(runs, image))
    if image.channels > 1:
        return image.to_geometry_order(_from_channels(Mask(runs.edges), image, as_regions))
    return image.to_geometry_order(
        Segmentation(image.geometry, runs.to_masks(), image.findings, runs)
    )


def _get_axis_advice(image: Image) -> str:
    if not (image.has_channel_axis and image.geometry.ndim == 2):
        return ""
    return " Its header states a channel axis. If the planes are slices, save it with axes ZYX."


def _extract_channel(stack: Mask, channel: int, image: Image) -> Mask:
    """Return `channel` of `stack`, in which the channels are concatenated along z."""
    depth = image.stored_shape[2]
    return stack.crop_slices(channel * depth, (channel + 1) * depth).translate(
        (0, 0, -channel * depth)
    )


def _from_segments(runs: LabelledRuns, image: Image) -> Segmentation:
    """Return one mask per segment of `image`. In `runs`, the channels are concatenated along z.

    Raises `InputError` if a nonzero voxel belongs to no segment.
    """
    by_value = runs.to_masks()
    is_numbered = len({segment.number for segment in image.segments}) == len(image.segments)
    masks: dict[Label, Mask] = {}
    names: dict[Label, str] = {}
    for index, segment in enumerate(image.segments, start=1):
        label = segment.number if is_numbered else f"segment {index}"
        masks[label] = _extract_channel(by_value.get(segment.value, Mask()), segment.channel, image)
        names[label] = segment.name or str(label)
    if sum(mask.count for mask in masks.values()) < runs.lengths.sum():
        raise InputError("has voxels that belong to none of its segments. Export it again.")
    may_overlap = image.channels > 1 or not is_numbered
    return Segmentation(image.geometry, masks, image.findings, may_overlap=may_overlap, names=names)


def _from_channels(stack: Mask, image: Image, as_regions: bool) -> Segmentation:
    """Return one mask per non-empty channel of `stack`, in which they are concatenated along z.

    Raises `NotLabelMapError` if the channels are not one-hot, unless `as_regions` is set.
    """
    voxel_count = prod(image.geometry.shape)
    channels = [_extract_channel(stack, channel, image) for channel in range(image.channels)]
    if not as_regions and not stack.count == Mask.union(channels).count == voxel_count:
        may_be_frames = stack.count > Mask.union(channels).count or not all(channels)
        raise NotLabelMapError(
            f"has {image.channels} channels that are not one-hot with the background first. They may "
            "be time points, or one structure each, as prediction.channels: regions says."
            + _get_axis_advice(image),
            *(
                [SuggestedFix.from_settings("cases.frames=all")]
                if may_be_frames and not image.has_channel_axis
                else []
            ),
        )
    masks: dict[Label, Mask] = {
        n: mask for n, mask in enumerate(channels, start=as_regions) if n and mask
    }
    return Segmentation(image.geometry, masks, image.findings, may_overlap=as_regions)


def _to_integer_labels(stored: NDArray[Any], image: Image) -> Ints:
    """Scale `stored` and round it to int64. Raises `InputError` if the values cannot be labels."""
    values = image.scaling.scale_values(stored) if image.scaling else stored
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise NotLabelMapError("holds NaN or infinite voxels, where labels or 0 are expected.")
        exact, values = values.astype(np.float64), np.rint(values, dtype=np.float64)
        if (
            fractions := np.abs(exact - values) > compute_integer_tolerance(stored, image, values)
        ).any():
            low, high = exact.min(), exact.max()
            kind = "a probability map" if low > -1e-3 and high < 1 + 1e-3 else (
                "an intensity image, logits or interpolated labels"
            )  # fmt: skip
            raise NotLabelMapError(
                f"holds fractions such as {exact[fractions][0]:.6g} (range {low:.6g} to {high:.6g}), "
                f"so it looks like {kind}, and not like a label map."
            )
    if values.itemsize > 4 and max(float(values.max()), -float(values.min())) > MAX_LABEL:
        raise InputError("holds values beyond 2^32, the largest label. Renumber its labels.")
    return values.astype(np.int64)


def _reject_intensity_image(positions: Ints, labels: Ints, expected: Collection[int]) -> None:
    """Raise `NotLabelMapError` if `labels`, the values of runs at `positions`, look like intensities."""
    low, high = int(labels.min()), int(labels.max())
    if low < 0 and not np.isin(labels[labels < 0], list(expected)).all():
        raise NegativeLabelsError(
            f"holds negative values (range {low} to {high}), so it may be a CT or another "
            "intensity image, and not a label map."
        )
    if high <= _MAX_PLAUSIBLE_LABELS or is_colour(high):
        return
    lengths = np.diff(positions)[labels[:-1] != 0]
    if 2 * np.count_nonzero(lengths == 1) > len(lengths):
        unexpected_count = len(np.setdiff1d(labels, list(expected)))
        if _MAX_PLAUSIBLE_LABELS < unexpected_count < len(lengths) / 2:
            raise NotLabelMapError(
                f"holds over {_MAX_PLAUSIBLE_LABELS} values (range {low} to {high}) that change from voxel "
                "to voxel, so it looks like an intensity image or a probability map. Give the label "
                "map; if these are labels, list them under structures."
            )
