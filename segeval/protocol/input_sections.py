"""The protocol sections `prediction`, `reference` and `cases`: file contents and case selection."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from segeval.masks.segmentation import Label
from segeval.protocol.labels import (
    expand_ranges,
    format_label,
    is_colour,
    parse_label,
    parse_stored_label,
)
from segeval.section import (
    AnyCase,
    Integer,
    NonNegative,
    Number,
    OneOrMore,
    Part,
    Positive,
    SparseSection,
    Text,
    build_union_validator,
)

Frames = Annotated[
    tuple[Annotated[Integer, Field(ge=0)], ...], BeforeValidator(expand_ranges), Field(min_length=1)
]


def _parse_colour(value: Any) -> Label:
    """Parse a colour such as '#ff0000' into its label. The enclosing union supplies the error text.

    Raises a bare `ValueError` if `value` is not a colour.
    """
    if not is_colour(label := parse_label(value)):
        raise ValueError
    return label


def _validate_permutation(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return `axes`, or raise `ValueError` unless it is a permutation of 2 or 3 axes."""
    if sorted(axes) not in ([0, 1], [0, 1, 2]):
        raise ValueError("should hold each axis once, as in [1, 0] or [2, 1, 0].")
    return axes


def _parse_numeric_label(value: Any) -> Label:
    """Parse an integer label or a colour. Raises `ValueError` for a name."""
    if isinstance(label := parse_label(value), str):
        raise ValueError(f"should be a number or a colour such as '#ffffff', not {value!r:.60}.")
    return label


Probability = Annotated[Number, Field(gt=0, lt=1)]
_LabelSerializer = PlainSerializer(format_label)
Colour = Annotated[int, BeforeValidator(_parse_colour), _LabelSerializer]
NumericLabel = Annotated[int, BeforeValidator(_parse_numeric_label), _LabelSerializer]
SourceLabel = Annotated[Label, BeforeValidator(parse_stored_label), _LabelSerializer]
TargetLabel = Annotated[
    Label, BeforeValidator(lambda value: parse_label(value, 0)), _LabelSerializer
]


def _validate_mask_pattern(pattern: str) -> str:
    """Return `pattern`, or raise `ValueError` unless it has exactly one `*` and other text."""
    if pattern.count("*") != 1 or pattern == "*":
        raise ValueError("should have one * for the structure's name, as in '*_AI'.")
    return pattern


def _parse_date_selector(value: Any) -> str:
    """Return `value` as "newest", "oldest", or a year with an optional month and day.

    Raises `ValueError` for any other value.
    """
    text = str(value).strip().lower()
    if text not in ("newest", "oldest") and not re.fullmatch(r"\d{4}(-?\d\d){0,2}", text):
        raise ValueError(
            f"should be newest, oldest or a date such as 2026-03-31, not {value!r:.40}."
        )
    return text


class SetRules(SparseSection):
    """The filters that select one side's file among a patient's DICOM structure sets or SEGs.

    A file must match every filter that is set.
    """

    label: Text | None = Field(
        None,
        description="Of a patient's DICOM structure sets or SEGs, use the one with this label. `*` "
        "matches any text.",
    )
    manufacturer: Text | None = Field(
        None, description="Use the set that this manufacturer's system wrote."
    )
    file: Text | None = Field(
        None, description="Use the set whose path ends like this, as in `auto/RS*`."
    )
    date: Annotated[str, BeforeValidator(_parse_date_selector)] | None = Field(
        None, description="Use the `newest` or `oldest` set, or the one of this day, month or year."
    )


class ValueRules(SparseSection):
    """The keys that `reference` and `prediction` share for decoding voxel values, in the order applied."""

    set: SetRules | None = None
    masks: Annotated[str, AfterValidator(_validate_mask_pattern)] | None = Field(
        None,
        description="If one file holds both the reference and the prediction, the pattern of this "
        "side's mask names, as in `'*_AI'`.",
    )
    colours: (
        Annotated[
            Annotated[Literal["exact", "nearest"], AnyCase]
            | Annotated[tuple[Colour, ...], Field(min_length=1, max_length=256)],
            build_union_validator("exact, nearest or a list such as ['#000000', '#ff0000']"),
        ]
        | None
    ) = Field(
        None,
        description="For colour images. `exact`: each colour is a class. A list of colours: each "
        "pixel takes the nearest. `nearest`: the same, with the references' colours as "
        "the list.",
    )
    nan: Annotated[Literal["background"], AnyCase] | None = Field(
        None, description="Take NaN voxels as the background. Omitted: they are an error."
    )
    round: bool | None = Field(None, description="Round interpolated labels to whole numbers.")
    background: NumericLabel | None = Field(
        None, description="The value or colour that marks the background. It is swapped with 0."
    )
    scale: Positive | None = Field(
        None, description="The value that represents a probability of 1. Omitted: 1, 255 or 65535."
    )
    relabel: dict[SourceLabel, TargetLabel] | None = Field(
        None,
        description="Maps a label or name in the files to the one that it is scored as, as in "
        "`{255: 1}`. Mapping to 0 removes it.",
    )
    names: dict[Integer, str] | None = Field(
        None,
        description="The path of a [label table](inputs.md#names), or a mapping such as `{1: "
        "liver}`. `{}` turns off the detection of a table.",
    )


class ReferenceRules(ValueRules):
    """The `reference` section: how reference files are decoded, and how raters are combined."""

    threshold: Probability | None = Field(
        None,
        description="For soft or blurred references: voxels above this fraction of `scale` get "
        "label 1.",
    )

    raters: Annotated[Literal["mean", "majority", "staple"], AnyCase] | None = Field(
        None,
        description="With [several raters](raters.md#scoring-against-several-raters), average the "
        "scores against each (`mean`, the default), or score against a consensus.",
    )
    levels: (
        Annotated[tuple[Probability, ...], OneOrMore, Field(min_length=1, max_length=200)] | None
    ) = Field(
        None, description="The thresholds of `threshold_dice`. Omitted: 0.1, 0.2 and so on to 0.9."
    )

    @property
    def dice_levels(self) -> tuple[float, ...]:
        """The thresholds of `threshold_dice`: `levels`, or 0.1 to 0.9 in steps of 0.1."""
        return self.levels or tuple(tenths / 10 for tenths in range(1, 10))

    @property
    def is_soft(self) -> bool:
        """True if the references hold continuous values that are thresholded."""
        return self.threshold is not None


class PredictionRules(ValueRules):
    """The `prediction` section: how prediction files are decoded into labels."""

    kind: Annotated[Literal["labels", "probabilities", "logits"], AnyCase] = Field(
        "labels",
        description="What the prediction's voxels hold; see [Probabilities](probabilities.md).",
    )
    channels: Annotated[Literal["argmax", "regions"], AnyCase] = Field(
        "argmax",
        description="`argmax`: each voxel's label is the index of its highest channel. `regions`: "
        "each channel is thresholded separately and is one structure, in the order of "
        "`structures`.",
    )
    threshold: Annotated[
        Probability | Annotated[Literal["otsu"], AnyCase],
        build_union_validator(
            "otsu or one number between 0 and 1 (list several under prediction.sweep)"
        ),
    ] = Field(
        0.5,
        description="Voxels above this probability are foreground. It is a probability for logits "
        "too. `otsu` chooses one per case.",
    )
    sweep: Annotated[tuple[Probability, ...], OneOrMore, Field(max_length=200)] = Field(
        (), description="Further thresholds to score. Their results go to `sweep.csv`."
    )
    candidates: Annotated[Literal["nonzero", "peaks"], AnyCase] | None = Field(
        None,
        description="Extracts [lesion candidates](lesions.md#detection) without a fixed threshold: "
        "the `nonzero` voxels of a detection map, or the `peaks` of a softmax map.",
    )
    calibration_bins: Annotated[Integer, Field(ge=1, le=1000), Part.TEST] = Field(
        15,
        description="The number of equally wide probability bins for calibration errors such as "
        "`ece`.",
    )
    soft_dice_smoothing: Annotated[NonNegative, Part.TEST] = Field(
        1e-5, description="The constant ε in the formula of `soft_dice`."
    )
    axes: Annotated[tuple[Integer, ...], AfterValidator(_validate_permutation)] | None = Field(
        None, description="Transpose the array to this order, and disregard its header."
    )

    @property
    def is_soft(self) -> bool:
        """True if the predictions hold probabilities or logits."""
        return self.kind != "labels"


class CaseRules(SparseSection):
    """The `cases` section: how files and frames become cases, and which cases are scored."""

    only: Annotated[Literal["predicted"] | None, AnyCase, Part.ANALYSIS] = Field(
        None, description="Leave out the cases that have no prediction. Such results pass no gate."
    )
    offset: Annotated[Integer | None, Part.MODEL] = Field(
        None,
        description="Add this to the number in a prediction's file name to find its reference, if "
        "the two are numbered from different starts.",
    )
    slices: Annotated[bool | None, Part.MODEL] = Field(
        None,
        description="Whether numbered 2-D images in a directory are the slices of one volume, or "
        "separate cases.",
    )
    frames: (
        Annotated[
            Annotated[Literal["all"], AnyCase] | Frames,
            build_union_validator("all, or frames from 0 such as [0, 12] or 0-9"),
        ]
        | None
    ) = Field(
        None,
        description="Read the fourth axis as time, and score `all` frames or those listed, counted "
        "from 0.",
    )
    blank_frames: Annotated[Literal["skip"] | None, AnyCase] = Field(
        None, description="Leave out the frames in which the reference is empty."
    )
    id: Annotated[str | None, Part.ANALYSIS] = Field(
        None,
        description="Makes a case's name from a manifest's columns, as in `'{patient}_{study}'`.",
    )


EnsembleMethod: TypeAlias = Literal["majority", "mean"]


class EnsembleRules(SparseSection):
    """The `ensemble` section: which of several models `apply` uses, and how it combines them."""

    models: Annotated[tuple[Text, ...], OneOrMore, Field(min_length=1)] | None = Field(
        None, description="The names of the models that `apply` uses. Omitted: all that are given."
    )
    method: Annotated[EnsembleMethod | None, AnyCase] = Field(
        None,
        description="`majority`: a voxel takes the label that more than half of the models give "
        "it. `mean`: their probabilities are averaged. Omitted: there must be one "
        "model.",
    )
