"""The protocol after detection, and the validation of each file against it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

from segeval.dataset.probes import FileProbe
from segeval.errors import InputError, SuggestedFix, format_count
from segeval.findings import Finding, InputWarning
from segeval.io.image import Image, MaskSet, Source
from segeval.io.mask_choice import MaskChoice
from segeval.io.value_profile import HALF_THRESHOLD_FIXES, ValueProfile, is_blurred, is_bright
from segeval.masks.geometry import Geometry
from segeval.masks.segmentation import Segmentation, Side
from segeval.protocol.labels import is_colour
from segeval.protocol.loading import with_values
from segeval.protocol.model import Protocol
from segeval.protocol.parts import compute_scoring_hash

BINARY_FOREGROUND_VALUES = (1, 255)
BINARY_NAME = "1"

_DOMINANT_COLOUR_COUNT = 16  # this many colours cover most of a mask but not of a photograph
_MIN_SOLID_RUN_LENGTH, _MID_GREYS = 20, range(41, 215)


class Validator:
    """A check of a file's probe, which raises InputError if the file contradicts a decision.

    `function` must be module-level and `arguments` plain data, since validators are sent to workers,
    compared, and part of cache keys. The probe is the function's last argument.
    """

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, probe: FileProbe) -> None:
        self.function(*self.arguments, probe)

    def __repr__(self) -> str:
        return f"{self.function.__qualname__}{self.arguments!r}"


@dataclass(frozen=True)
class ResolvedProtocol:
    """The settings and validators for reading one model's predictions and their references."""

    protocol: Protocol
    length_unit: str
    by_name: bool = False  # no structures are declared, and every reference has named masks
    # By label, for predictions without names.
    reference_names: Mapping[int, str] = field(default_factory=dict)
    validators: tuple[Validator, ...] = ()
    # By rater: the `reference` keys that differ for that rater's files, and the validators.
    rater_settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rater_validators: Mapping[str, tuple[Validator, ...]] = field(default_factory=dict)
    evidence: tuple[Finding, ...] = ()  # one finding per detected setting
    input_warnings: tuple[InputWarning, ...] = ()
    # By side, if only a sample was probed: the `header_signature` that every file must have.
    sampled_headers: Mapping[Side, tuple[object, ...]] = field(default_factory=dict)

    @cached_property
    def raters(self) -> dict[str, ResolvedProtocol]:
        """By rater, the protocol that reads that rater's file as a reference."""
        return {
            name: ResolvedProtocol(
                with_values(self.protocol, "reference", **settings) if settings else self.protocol,
                self.length_unit,
                self.by_name,
                self.reference_names,
                self.rater_validators.get(name, ()),
            )
            for name, settings in self.rater_settings.items()
        }

    def get_rater_protocol(self, name: str) -> ResolvedProtocol:
        """Return the protocol for the files of rater `name`, or `self` if it has no separate one."""
        return self.raters.get(name, self)

    @cached_property
    def reference_hash(self) -> str:
        """A hash of all settings that determine how a reference is read and validated."""
        protocol = self.protocol
        structures = protocol.declared_structures or {}
        rules = (
            protocol.reference,
            protocol.cases.slices,
            protocol.lesions.instances,
            protocol.ignore_label,
            MaskChoice.from_protocol(protocol, Side.REFERENCE),
            sorted({str(text) for name, s in structures.items() for text in (name, *s.reference)}),
            self.by_name,
            self.rater_settings,
            self.validators,
            self.rater_validators,
        )
        return hashlib.sha256(ascii(rules).encode()).hexdigest()

    @cached_property
    def rules_hash(self) -> str:
        """A hash of the protocol settings that affect a case's scores."""
        return compute_scoring_hash(self.protocol)

    def implies(self, other: ResolvedProtocol) -> bool:
        """Return True if every case that this protocol scores gets the same scores from `other`."""
        return (
            (self.rules_hash, self.length_unit) == (other.rules_hash, other.length_unit)
            and (self.by_name, self.reference_names) == (other.by_name, other.reference_names)
            and set(map(repr, other.validators)) <= set(map(repr, self.validators))
        )


def has_binary_structure(protocol: Protocol) -> bool:
    """Return True if the only structure is the binary one, with reference label 1 or 255."""
    structures = protocol.structures or {}
    return [(name, s.reference) for name, s in structures.items()] == [
        (BINARY_NAME, BINARY_FOREGROUND_VALUES)
    ]


def validate_reference_grid(grid: Geometry, resolved_protocol: ResolvedProtocol) -> None:
    """Raise `InputError` if `grid` differs from the cohort's length unit or cannot support
    `extent`.
    """
    protocol = resolved_protocol.protocol
    if (
        protocol.geometry.is_from_header
        and not grid.has_header
        and grid.unit not in (None, resolved_protocol.length_unit)
    ):
        raise InputError(
            f"is measured in {grid.unit}, and most other references in {resolved_protocol.length_unit}. "
            "Give all a spacing, or none.",
            SuggestedFix.from_settings("geometry.spacing=voxel"),
        )
    if protocol.has_extents and grid.has_extent and len(grid.long_axes) < 3:
        raise InputError("is 2-D, so it has no slices for extent to choose from. Remove that key.")
    if protocol.has_extents and protocol.extent_axis is None and not grid.has_directions:
        raise InputError(
            "has no orientation, so the head-to-foot axis that extent needs is unknown.",
            SuggestedFix.from_settings(f"extent_axis={grid.find_axial_axis(grid.pixdim)}"),
        )


def validate_prediction_source(source: Source, protocol: Protocol) -> None:
    """Raise `InputError` if `source` conflicts with `prediction.kind` or `prediction.channels`."""
    rules, structures = protocol.prediction, protocol.structures
    if isinstance(source, MaskSet):
        if rules.is_soft:
            raise InputError(
                "holds masks, and probabilities must be in one file. Set prediction.kind: labels."
            )
    elif rules.channels == "regions" and structures and source.channels != len(structures):
        raise InputError(
            f"has {source.channels} channels for {len(structures)} structures. With "
            "prediction.channels: regions, list one structure per channel, in the channels' order."
        )


def validate_sharp_edges(raster: Segmentation, side: Side, protocol: Protocol) -> None:
    """Raise `InputError` if `raster` has blurred edges, whose values would each become a structure."""
    masks = raster.masks
    is_listed = isinstance(protocol.get_side_rules(side).colours, tuple)
    if (
        is_listed
        or protocol.lesions.are_labelled
        or not is_blurred(
            (mask.count, len(mask.edges) // 2)
            for label, mask in masks.items()
            if mask and label not in protocol.get_declared_labels(side)
        )
    ):
        return
    nearest_colour_fix = SuggestedFix.from_settings(f"{side}.colours=nearest")
    max_label = max(masks)
    if is_colour(max_label):
        rare_counts = sorted(mask.count for mask in masks.values())[:-_DOMINANT_COLOUR_COUNT]
        if 2 * sum(rare_counts) > prod(raster.geometry.shape):
            raise InputError(
                f"has {format_count(len(masks), 'colour')}, as a photograph does. Give the mask."
            )
        raise InputError(
            f"has {format_count(len(masks), 'colour')}, as a blurred mask does.", nearest_colour_fix
        )
    if is_bright(max_label):
        # A mid-grey value with long runs is a class rather than a blurred edge.
        solid_greys = [
            n
            for n, mask in masks.items()
            if mask.count > _MIN_SOLID_RUN_LENGTH * len(mask.edges) / 2 and n in _MID_GREYS
        ]
        fixes = (
            [nearest_colour_fix, HALF_THRESHOLD_FIXES[side]]
            if solid_greys
            else [HALF_THRESHOLD_FIXES[side]]
        )
        raise InputError(
            f"has {len(masks) + 1} grey levels, as a blurred mask or a probability map does.",
            *fixes,
        )


def validate_probability_scale(image: Image, protocol: Protocol) -> None:
    """Raise `InputError` if `image` holds fractions in [0, 1] but `prediction.scale` is larger.

    Thresholding such a map would give an empty mask.
    """
    if (scale := protocol.prediction.scale or 1) == 1:
        return
    profile = ValueProfile.from_image(image)
    if profile.fractional and profile.is_within_unit_interval:
        raise InputError(
            f"reaches only {profile.high:g} and looks like a map on that scale, while "
            f"prediction.scale is {scale:g}. Save all predictions on one scale."
        )


def validate_channel_count(prediction: Image, protocol: Protocol) -> None:
    """Raise `InputError` if there is a channel per structure and argmax cannot reach a declared label."""
    rules, channel_count = protocol.prediction, prediction.channels
    if (
        rules.channels != "argmax"
        or rules.relabel
        or not 1 < channel_count == len(protocol.structures or ())
    ):
        return
    labels = protocol.get_declared_labels(Side.PREDICTION) - {protocol.ignore_label}
    if max(labels, default=0) >= channel_count:
        kinds = [rules.kind] if rules.is_soft else ["logits", "probabilities"]
        raise InputError(
            f"has {channel_count} channels, so its argmax cannot give the declared label {max(labels)}. It "
            "seems to have one channel for each structure.",
            *(
                SuggestedFix.from_settings(f"prediction.kind={k}", "prediction.channels=regions")
                for k in kinds
            ),
        )
