"""File probes: the header and value summary of one file, as input to detectors and validators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segeval.dataset.case import OpenedSide
from segeval.io.files import get_file_format
from segeval.io.image import Image, MaskSet
from segeval.io.labels import read_labels
from segeval.io.rasters import ColourImageError, count_solid_colours, pack_greys
from segeval.io.value_profile import ValueProfile
from segeval.io.values import apply_value_rules
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Side
from segeval.protocol.model import Protocol

MAX_16_BIT = (1 << 16) - 1
MICROSCOPIC_SPACING_MM = 0.02
_MAX_KEPT_LABELS = 32  # bounds the memory of a large cohort's probes
_MAX_KEPT_COLOURS = 255


class ValueSummary(NamedTuple):
    """The properties of a file's voxel values on which detectors depend."""

    labels: frozenset[int] = frozenset()  # nonzero integer values; only the lowest of many
    maximum: float = 0.0
    is_fractional: bool = False
    probability_scale: int | None = None  # 1, 255 or 65535, if the values look like probabilities
    has_small_labels: bool = False  # few values, of which the most frequent is under 128
    is_mid_grey: bool = False  # 8-bit with many mid-range values, as in an intensity image

    @classmethod
    def from_profile(cls, profile: ValueProfile, is_raster: bool) -> ValueSummary:
        """Summarize `profile`, keeping at most its `_MAX_KEPT_LABELS` lowest labels.

        The probability scale is 1 for fractions in [0, 1], 255 for 8-bit grey values, `MAX_16_BIT`
        for a raster with several values that reach the upper half of that range, and otherwise
        None.
        """
        labels, scale = profile.labels, None
        if profile.fractional and profile.is_within_unit_interval:
            scale = 1
        elif profile.is_8_bit_grey and not profile.has_small_labels:
            scale = 255
        elif is_raster and len(labels) > 1 and MAX_16_BIT / 2 < profile.high <= MAX_16_BIT:
            scale = MAX_16_BIT
        return cls(
            frozenset(sorted(labels)[:_MAX_KEPT_LABELS]),
            max(profile.high, 0.0),
            bool(profile.fractional),
            scale,
            profile.has_small_labels,
            scale == 255 and not profile.has_mostly_extreme_values,
        )

    @property
    def is_empty(self) -> bool:
        return not (self.labels or self.is_fractional)


@dataclass(frozen=True)
class FileProbe:
    """The header and value summary of one side of one case: a file, a mask directory or an array.

    `values` is None if only the header was read. Colours are integers from `pack_rgb`.
    """

    side: Side
    case_name: str
    path: Path | None
    geometry: Geometry
    channel_count: int = 1
    is_raster: bool = False  # PNG, TIFF and the like
    is_named: bool = False  # its masks have names, not only label numbers
    mask_names: tuple[str, ...] = ()
    # By segment number; empty if numbers repeat.
    segment_names: Mapping[int, str] = field(default_factory=dict)
    label_table: Mapping[int, str] = field(default_factory=dict)  # from the header
    values: ValueSummary | None = None
    is_coloured: bool = False  # some pixel is not grey
    is_time_series: bool = False  # its channels are label maps, and not one mask per class
    palette: tuple[int, ...] = ()  # the colour of each stored value
    palette_in_use: Mapping[int, int] = field(default_factory=dict)  # value → colour
    colour_counts: Mapping[int, int] = field(default_factory=dict)  # colour → pixels
    # `count_solid_colours`; computed only with `colours: nearest`.
    solid_colour_counts: Mapping[int, int] = field(default_factory=dict)

    @property
    def is_microscopic(self) -> bool:
        geometry = self.geometry
        return geometry.unit == "mm" and max(geometry.pixdim[:2]) < MICROSCOPIC_SPACING_MM

    @property
    def is_npy(self) -> bool:
        return self.path is not None and get_file_format(self.path) == "npy"

    @property
    def header_signature(self) -> tuple[object, ...]:
        """Return the header properties that detectors read, which a sample must represent."""
        return (
            self.is_raster,
            self.is_npy,
            self.is_named,
            self.is_microscopic,
            self.channel_count > 1,
            self.geometry.unit,
            tuple(self.label_table.items()),
        )


def probe_header(opened: OpenedSide, side: Side, case_name: str = "") -> FileProbe:
    """Return the probe of `opened` without reading a voxel."""
    source, path = (
        opened.source,
        opened.error_prefix if isinstance(opened.error_prefix, Path) else None,
    )
    if isinstance(source, MaskSet):
        return FileProbe(
            side, case_name, path, source.geometry, is_named=True, mask_names=source.names
        )
    names = {segment.number: segment.name for segment in source.segments}
    return FileProbe(
        side,
        case_name,
        path,
        source.geometry,
        channel_count=1 if source.segments else source.channels,
        is_raster=source.colours is not None,
        is_named=bool(source.segments) or source.geometry.is_blank,
        mask_names=source.names,
        segment_names=names if len(names) == len(source.segments) else {},
        label_table=source.label_names(),
    )


def add_profile(header: FileProbe, image: Image, profile: ValueProfile) -> FileProbe:
    """Return `header` with the values in `profile`, which was taken from `image`."""
    values = ValueSummary.from_profile(profile, header.is_raster)
    if (palette := image.palette()) is None:
        return replace(header, values=values)
    in_use = {value: int(palette[value]) for value in profile.counts if 0 <= value < len(palette)}
    return replace(header, values=values, palette=tuple(palette.tolist()), palette_in_use=in_use)


def probe_values(
    header: FileProbe, image: Image, protocol: Protocol, min_label_count: int | None
) -> FileProbe:
    """Read the voxels of `image` and return `header` with their summary.

    Reading may stop once `min_label_count` small labels were seen; None reads everything. The
    summary is the value profile, whether the channels are a time series, and the pixel count per
    colour of a raster image.
    """
    rules = protocol.get_side_rules(header.side)
    decoded = (
        image if rules.is_soft or rules.colours else apply_value_rules(image, header.side, protocol)
    )
    try:
        profile = ValueProfile.sample(decoded, min_label_count)
    except ColourImageError:
        header, profile = replace(header, is_coloured=True), ValueProfile()
    probe = add_profile(header, image, profile)
    if image.channels > 1 and not (profile.fractional or image.has_channel_axis):
        probe = replace(probe, is_time_series=profile.high > 1 or _are_binary_frames(image))
    if not image.colours:
        return probe
    colours = Counter[int]()
    if probe.palette:
        for value, colour in probe.palette_in_use.items():
            colours[colour] += profile.counts[value]
    elif probe.is_coloured:
        colours = ValueProfile.from_image(replace(image, slabs=image.colours)).counts
    elif profile.low >= 0 and profile.high <= 255:
        colours.update({int(pack_greys(np.array(n))): count for n, count in profile.counts.items()})
    solid = Counter[int]()
    if rules.colours == "nearest":
        solid = count_solid_colours(np.concatenate(list(image.colours())), image.geometry.shape[0])
    return replace(
        probe,
        colour_counts=dict(colours.most_common(_MAX_KEPT_COLOURS)),
        solid_colour_counts=dict(solid.most_common(_MAX_KEPT_COLOURS)),
    )


def _are_binary_frames(image: Image) -> bool:
    """Return True if the binary channels of `image` overlap, and are not a few nested regions."""
    masks = sorted(read_labels(image, as_regions=True).masks.values(), key=lambda mask: mask.count)
    are_nested = not any(inner - outer for inner, outer in pairwise(masks))
    if image.channels == 2 or (image.channels == 3 and are_nested):
        return False
    return len(masks) < 2 or sum(mask.count for mask in masks) > Mask.union(masks).count
