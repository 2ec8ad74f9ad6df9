"""The entries of the protocol's `structures` section: named labels or unions of labels."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from segeval.masks.postprocessing import PostprocessRules
from segeval.masks.segmentation import Label
from segeval.metrics.lesions.rules import LesionRules
from segeval.protocol.labels import expand_ranges, format_label, parse_label
from segeval.section import AnyCase, NonNegative, Part, SparseSection

BACKGROUND = "background"


def _validate_structure_name(name: str) -> str:
    """Return `name`; raise `ValueError` if it is the background, blank, unprintable or `*`."""
    if name == BACKGROUND:
        raise ValueError("is not a structure. Remove it; to score it, set include_background.")
    if not name.strip() or not name.isprintable() or name == "*":
        raise ValueError(f"{name!r} cannot name a structure. Rename it.")
    return name


StructureName = Annotated[str, AfterValidator(_validate_structure_name)]
_StructureLabel = Annotated[
    Label, BeforeValidator(lambda value: parse_label(value)), PlainSerializer(format_label)
]
Labels = Annotated[tuple[_StructureLabel, ...], BeforeValidator(expand_ranges), Field(min_length=1)]
Extent = Annotated[Literal["whole", "reference_range", "drawn_slices"], AnyCase]


class Structure(SparseSection):
    """One structure: its labels on each side, and its overrides of top-level keys."""

    reference: Labels = Field(
        description="The structure's label, range of labels, colour, name or wildcard in the "
        "reference, or a list of those. `'*'` is every label. Omitted: the structure's "
        "own name."
    )
    prediction: Annotated[Labels, Part.MODEL] = Field(
        description="The same for the prediction. Omitted: as `reference`."
    )
    tolerance_mm: NonNegative | None = Field(
        None, description="Replaces `surface.tolerance_mm` for this structure."
    )
    combine: Annotated[Literal["union", "first"], AnyCase] | None = Field(
        None,
        description="If a file has several of the listed names, use their `union` (the default) or "
        "only the `first`.",
    )
    extent: Extent | None = Field(None, description="Replaces `extent` for this structure.")
    lesions: LesionRules | None = Field(
        None, description="The keys of `lesions` that differ for this structure."
    )
    postprocess: Annotated[PostprocessRules | None, Part.MODEL] = Field(
        None, description="Replaces `postprocess`, with the same keys, for this structure."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, value: Any) -> Any:
        """Expand bare labels to `{"reference": labels}`, and default `prediction` to `reference`."""
        if not isinstance(value, dict):
            value = {"reference": value}
        return {"prediction": value["reference"], **value} if "reference" in value else value

    @staticmethod
    @lru_cache(maxsize=1 << 13)
    def from_labels(*labels: Label) -> Structure:
        """Return a structure with `labels` on both sides, without validating them."""
        return Structure.model_construct(reference=labels, prediction=labels)
