"""Summary statistics of an image's voxel values, and the settings that they suggest for an invalid file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.errors import SuggestedFix
from segeval.io.image import Image, Slabs
from segeval.masks.encoding import iter_value_changes
from segeval.masks.segmentation import Segmentation, Side
from segeval.protocol.labels import format_relabel_setting
from segeval.protocol.model import Protocol

HALF_OF_8_BITS = 127.5
WHITES = range(250, 256)
PROBABILITY_TOLERANCE = 1e-3
_MAX_VALUES = 1 << 12
_FEW_GREYS, _MANY_GREYS = 8, 100
_EDGE_WIDTH = 3  # voxels; a class has longer runs than the greys of an edge
# Uniform noise crosses 127.5 at every second voxel; a mask rarely does.
_MIN_NOISE_CROSSING_FRACTION = 0.4
_EXTREME_RANGE_FRACTION = 0.2
_MIN_EXTREME_VOXEL_FRACTION = 0.6  # uniformly distributed values have 40% in the two outer fifths

HALF_THRESHOLD_FIXES = {
    Side.REFERENCE: SuggestedFix.from_settings("reference.threshold=0.5"),
    Side.PREDICTION: SuggestedFix.from_settings(
        "prediction.kind=probabilities", "prediction.scale=255"
    ),
}
_MAX_LOGIT = 200

_MAX_NEGATIVE_LABELS = 3  # an intensity image or a map of logits has more
_MIN_LABEL = -128  # air in a CT is near -1000


def is_bright(value: float) -> bool:
    """Return True if `value` is in the upper half of the 8-bit range."""
    return HALF_OF_8_BITS < value <= 255


@dataclass
class ValueProfile:
    """Running statistics of an image's values, after its `scaling`."""

    voxels: int = 0
    low: float = inf
    high: float = -inf
    total: float = 0.0  # the sum of the values
    has_nan: bool = False
    fractional: int = 0  # the number of non-integer voxels
    crossings: int = 0  # consecutive voxel pairs on opposite sides of 127.5
    # Voxels per integer value; no longer updated beyond `_MAX_VALUES` values.
    counts: Counter[int] = field(default_factory=Counter)

    @classmethod
    def from_image(cls, image: Image) -> ValueProfile:
        profile = cls()
        for slab in image.slabs():
            profile.add(slab, image)
        return profile

    @classmethod
    def sample(cls, image: Image, min_label_count: int | None) -> ValueProfile:
        """Profile `image` until `min_label_count` small labels were seen, or with None to its end.

        After the first fractional value, only `low` and `high` are kept up to date.
        """
        profile = cls()
        for slab in image.slabs():
            if profile.fractional and not image.scaling:
                profile.low = min(profile.low, float(np.fmin.reduce(slab)))
                profile.high = max(profile.high, float(np.fmax.reduce(slab)))
            elif min_label_count and not slab.any():
                profile.counts[0] += len(slab)
            else:
                profile.add(slab, image)
            seen_count = len(profile.labels) + bool(profile.fractional)
            if min_label_count and seen_count >= min_label_count and not is_bright(profile.high):
                break
        return profile

    @classmethod
    def from_segmentation(cls, segmentation: Segmentation) -> ValueProfile:
        """Count the voxels of each integer label, and of the background."""
        voxel_count = prod(segmentation.geometry.shape)
        counts = Counter({label: mask.count for label, mask in segmentation.masks.items()})
        counts[0] = voxel_count - counts.total()
        counts = +counts
        return cls(voxel_count, min(counts, default=0), max(counts, default=0), counts=counts)

    def add(self, slab: NDArray[Any], image: Image) -> None:
        """Update the statistics with `slab`, a 1-D chunk of the stored values of `image`."""
        if slab.dtype == np.uint8 and not image.scaling:
            self._add_bytes(slab)
            return
        ((positions, stored),) = iter_value_changes([slab])
        lengths = np.diff(positions, append=len(slab))
        values = image.scaling.scale_values(stored) if image.scaling else stored.astype(float)
        self.voxels += len(slab)
        self.has_nan |= bool(np.isnan(values).any())
        values = np.nan_to_num(values, posinf=1e30, neginf=-1e30).clip(-1e30, 1e30)
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())
        self.crossings += int(np.count_nonzero(np.diff(values > HALF_OF_8_BITS)))
        self.total += float(values @ lengths)
        is_integer = np.abs(values - np.rint(values)) <= compute_integer_tolerance(
            stored, image, values
        )
        self.fractional += int(lengths[~is_integer].sum())
        if len(self.counts) <= _MAX_VALUES:
            unique_values, inverse = np.unique(np.rint(values[is_integer]), return_inverse=True)
            voxel_counts = np.bincount(inverse, lengths[is_integer], len(unique_values))
            self.counts.update(
                dict(zip(map(int, unique_values), map(int, voxel_counts), strict=True))
            )

    def _add_bytes(self, slab: NDArray[np.uint8]) -> None:
        """Add `slab` through a histogram, which needs no sorting however noisy the values are."""
        histogram = np.bincount(slab)
        values = np.flatnonzero(histogram)
        self.voxels += len(slab)
        self.low, self.high = min(self.low, int(values[0])), max(self.high, int(values[-1]))
        self.crossings += int(np.count_nonzero(np.diff(slab > 127)))
        self.total += float(values @ histogram[values])
        self.counts.update(dict(zip(values.tolist(), histogram[values].tolist(), strict=True)))

    @property
    def has_small_labels(self) -> bool:
        """Return True for at most eight labels, of which the most frequent is not bright.

        Bright means at least `HALF_OF_8_BITS`. Fractional values or no labels give False.
        """
        labels = self.labels
        if self.fractional or not 0 < len(labels) <= _FEW_GREYS:
            return False
        return max(labels, key=lambda label: (self.counts[label], label)) < HALF_OF_8_BITS

    @property
    def labels(self) -> set[int]:
        return self.counts.keys() - {0}

    @property
    def is_within_unit_interval(self) -> bool:
        """True if all values are in [0, 1], within `PROBABILITY_TOLERANCE`."""
        return self.low >= -PROBABILITY_TOLERANCE and self.high <= 1 + PROBABILITY_TOLERANCE

    @property
    def is_8_bit_grey(self) -> bool:
        """True if the values are in [0, 255], reach over 127.5, and are neither binary nor noise."""
        is_varied = len(self.counts) > 2 or self.fractional > 0
        is_noise = (
            len(self.counts) > _MANY_GREYS
            and self.crossings > _MIN_NOISE_CROSSING_FRACTION * self.voxels
        )
        return is_varied and self.low >= 0 and is_bright(self.high) and not is_noise

    @property
    def has_mostly_extreme_values(self) -> bool:
        """True if over 60% of the voxels are in the outer fifths of [0, `high`], as in a blurred mask."""
        extreme_count = sum(
            n
            for value, n in self.counts.items()
            if not _EXTREME_RANGE_FRACTION < value / self.high < 1 - _EXTREME_RANGE_FRACTION
        )
        return extreme_count > _MIN_EXTREME_VOXEL_FRACTION * self.voxels


def record_profile(image: Image, profile: ValueProfile) -> Image:
    """Return `image` with slabs that are added to `profile` as they are read."""

    def read_slabs() -> Slabs:
        for slab in image.slabs():
            profile.add(slab, image)
            yield slab

    return replace(image, slabs=read_slabs)


def compute_integer_tolerance(
    stored: NDArray[Any], image: Image, values: NDArray[Any]
) -> NDArray[Any]:
    """Return the maximum distance from an integer at which each of `values` counts as a label."""
    # Scaled integer storage has a quantization error of up to half the slope.
    half_step = abs(image.scaling.slope) / 2 if image.scaling and stored.dtype.kind != "f" else 0.0
    return min(half_step, 0.49) + 1e-6 * np.clip(np.abs(values), 1, 1000)


def is_blurred(sizes: Iterable[tuple[int, int]]) -> bool:
    """Return True if `sizes`, a `(voxels, runs)` pair per value, suggest blurred edges, not classes."""
    lengths = [voxels / runs for voxels, runs in sizes]
    return len(lengths) > _FEW_GREYS and float(np.median(lengths)) < _EDGE_WIDTH


def suggest_value_fixes(
    image: Image, side: Side, protocol: Protocol, is_soft: bool
) -> list[SuggestedFix]:
    """Return settings that may make `image` readable. `is_soft` if it was read as probabilities."""
    profile = ValueProfile.from_image(image)
    nan_settings = [f"{side}.nan=background"] if profile.has_nan else []
    if side == Side.REFERENCE:
        choices = _suggest_reference_settings(profile, image)
    else:
        choices = _suggest_prediction_settings(profile, image, protocol)
    if nan_settings and (is_soft or protocol.get_side_rules(side).is_soft or not choices):
        return [SuggestedFix.from_settings(*nan_settings)]
    return [SuggestedFix.from_settings(*nan_settings, *settings) for settings in choices]


def _is_interpolated(profile: ValueProfile) -> bool:
    """Return True for interpolated labels: mostly integers, with a minimum above -`high` / 2."""
    is_mostly_integer = 0 < profile.fractional < profile.voxels / 2
    return is_mostly_integer and profile.low > -profile.high / 2 and profile.high < HALF_OF_8_BITS


def _suggest_reference_settings(profile: ValueProfile, image: Image) -> list[list[str]]:
    """Return alternative lists of KEY=VALUE settings for a reference, the most likely first."""
    if image.channels > 1:
        if profile.fractional:
            return [["reference.round=true", "cases.frames=all"]] if profile.high > 1.5 else []
        return (
            [["prediction.channels=regions"]] if profile.labels <= {1} else [["cases.frames=all"]]
        )
    is_soft = profile.fractional and profile.low > -0.5 and profile.high < 1.5
    if is_soft or (profile.is_8_bit_grey and profile.has_mostly_extreme_values):
        return [["reference.threshold=0.5"]]
    return [["reference.round=true"]] if _is_interpolated(profile) else []


def _suggest_prediction_settings(
    profile: ValueProfile, image: Image, protocol: Protocol
) -> list[list[str]]:
    """Return alternative lists of KEY=VALUE settings for a prediction, the most likely first."""
    probabilities, logits = "prediction.kind=probabilities", "prediction.kind=logits"
    regions, rules = "prediction.channels=regions", protocol.prediction
    is_logits = (
        profile.low < -PROBABILITY_TOLERANCE and max(-profile.low, profile.high) < _MAX_LOGIT
    )
    if image.channels > 1:
        sums_to_one = np.isclose(profile.total, prod(image.geometry.shape), rtol=0.02)
        if not profile.is_within_unit_interval:
            return [[logits], [logits, regions]] if profile.fractional or is_logits else []
        kind = [probabilities] if profile.fractional else []
        return [kind if sums_to_one and kind else [*kind, regions]]
    if profile.is_within_unit_interval:
        return [[probabilities]] if profile.fractional else []
    if profile.is_8_bit_grey:
        return [list(HALF_THRESHOLD_FIXES[Side.PREDICTION].settings)]
    if _is_interpolated(profile) and not rules.is_soft:
        return [["prediction.round=true"], [logits]] if is_logits else [["prediction.round=true"]]
    has_no_background = 2 * profile.counts[0] < profile.voxels
    return [[logits]] if is_logits and (profile.fractional or has_no_background) else []


def suggest_negative_label_fixes(
    image: Image, side: Side, protocol: Protocol
) -> tuple[SuggestedFix, ...]:
    """Suggest scoring the negative values as background or, in a reference, ignoring the only one.

    Background comes first, because `ignore_label` also discards the false positives on those voxels.
    """
    profile, relabel = ValueProfile.from_image(image), protocol.get_side_rules(side).relabel or {}
    values = sorted(
        value
        for value in profile.labels
        if value < 0 and value not in relabel and value != protocol.ignore_label
    )
    if profile.fractional or profile.has_nan or not 0 < len(values) <= _MAX_NEGATIVE_LABELS:
        return ()
    is_like_logits = 0 not in profile.counts and values != [-1]
    if is_like_logits or values[0] < _MIN_LABEL:
        return ()
    as_background = SuggestedFix.from_settings(
        format_relabel_setting(side, {**relabel, **dict.fromkeys(values, 0)})
    )
    if side == Side.REFERENCE and len(values) == 1 and protocol.ignore_label is None:
        return as_background, SuggestedFix.from_settings(f"ignore_label={values[0]}")
    return (as_background,)
