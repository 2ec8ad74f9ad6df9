"""Conversion of a file's stored values according to the protocol's reading rules."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError
from segeval.io.image import Image, Slabs
from segeval.io.labels import NotLabelMapError
from segeval.io.rasters import iter_colour_slabs
from segeval.io.value_profile import HALF_OF_8_BITS
from segeval.masks.segmentation import Side
from segeval.protocol.input_sections import PredictionRules, ReferenceRules
from segeval.protocol.model import Protocol

_LOWEST_LOGIT = -1e30


def apply_value_rules(image: Image, side: Side, protocol: Protocol) -> Image:
    """Return `image` with the axis, colour, NaN, rounding, scale and threshold rules of `side`."""
    rules = protocol.get_side_rules(side)
    if isinstance(rules, PredictionRules) and rules.axes:
        image = _transpose_image(image, rules.axes)
    if rules.colours and image.colours:
        return replace(image, slabs=lambda: iter_colour_slabs(image, side, rules))
    is_thresholded = isinstance(rules, ReferenceRules) and rules.is_soft
    if not (rules.nan or rules.round or rules.background or is_thresholded or rules.scale):
        return image

    def iter_slabs() -> Slabs:
        maximum = 0.0
        for slab in image.slabs():
            values = _normalize_values(
                image.scaling.scale_values(slab) if image.scaling else slab, rules
            )
            if isinstance(rules, ReferenceRules) and rules.threshold:
                is_ignored = values == (protocol.ignore_label or np.nan)
                maximum = max(maximum, float(values.max(initial=0, where=~is_ignored)))
                labels = (_scale_to_fractions(values, rules) > rules.threshold).view(np.uint8)
                yield np.where(is_ignored, values, labels) if protocol.ignore_label else labels
            else:
                yield _scale_to_fractions(values, rules) if rules.is_soft else values
        if rules.scale and is_thresholded:
            _require_scale(maximum, rules.scale)

    return replace(image, slabs=iter_slabs, scaling=None)


def _normalize_values(
    values: NDArray[Any], rules: ReferenceRules | PredictionRules
) -> NDArray[Any]:
    """Apply `rules.nan`, `rules.round` and `rules.background` to `values`.

    Raises `NotLabelMapError` if soft values contain NaN and `rules.nan` is not set.
    """
    is_logits = isinstance(rules, PredictionRules) and rules.kind == "logits"
    if values.dtype.kind == "f":
        if rules.nan:
            values = np.where(np.isnan(values), np.float32(_LOWEST_LOGIT * is_logits), values)
        elif rules.is_soft and np.isnan(values).any():
            raise NotLabelMapError("holds NaN voxels.")
        if rules.round:
            values = np.rint(values).clip(min=0)
    if not (background_value := rules.background):
        return values
    values = values.astype(np.promote_types(values.dtype, np.min_scalar_type(background_value)))
    if rules.is_soft:
        return (0 if is_logits else background_value) - values.astype(
            np.promote_types(values.dtype, np.float32)
        )
    return np.where(
        values == background_value, 0, np.where(values == 0, background_value, values)
    ).astype(values.dtype)


def _scale_to_fractions(
    values: NDArray[Any], rules: ReferenceRules | PredictionRules
) -> NDArray[Any]:
    """Return `values` divided by `rules.scale`, as floats."""
    return values.astype(np.promote_types(values.dtype, np.float32)) / (rules.scale or 1)


def _require_scale(highest: float, scale: float) -> None:
    """Raise `InputError` if `highest`, a reference's maximum, implies another scale than `scale`."""
    if (scale > 1 and highest == 1) or (scale == 1 and highest > HALF_OF_8_BITS):
        raise InputError(
            f"has the maximum {highest:g}, but reference.scale is {scale:g}. Save all references "
            "on one scale."
        )


def _transpose_image(image: Image, axes: tuple[int, ...]) -> Image:
    """Return `image` with stored axis `axes[i]` as axis i, and without a position in space."""
    order, stored_geometry = (*axes, 2)[:3], image.geometry
    x, y, z = (stored_geometry.shape[axis] for axis in order)
    a, b, c = (order.index(axis) for axis in image.stored_axes)
    geometry = replace(
        stored_geometry, shape=(x, y, z), ndim=3 if z > 1 else 2, affine=np.eye(4), has_header=False
    )
    return replace(
        image, geometry=geometry, stored_axes=(a, b, c), sibling_label_map=None, alternative=None
    )
