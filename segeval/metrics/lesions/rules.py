"""The protocol's `lesions` section."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from segeval.errors import format_count, format_list
from segeval.masks.domain import Domain
from segeval.masks.morphology import RANKS, Connectivity
from segeval.section import AnyCase, Integer, NonNegative, OneOrMore, Positive, Section


class LesionRules(Section):
    """How masks are split into lesions, and how predicted and reference lesions are matched."""

    instances: Annotated[Literal["components", "labels", "label_components"], AnyCase] = Field(
        "components",
        description="Whether a lesion is a connected component, one label of the file, or a "
        "component of one label. With the last two and no `structures`, all labels "
        "form one structure, named `lesions`.",
    )
    connectivity: Connectivity = Field(
        26, description="The neighbourhood that connects voxels into one lesion."
    )
    connectivity_2d: Literal[4, 8] | None = Field(
        None, description="Replaces `connectivity` for files that have only two axes."
    )
    matching: Annotated[Literal["iou", "dice", "overlap"], AnyCase] = Field(
        "iou",
        description="`iou` or `dice`: lesions match one to one if that score reaches `threshold`. "
        "`overlap`: a reference lesion matches every predicted lesion that touches it.",
    )
    threshold: Annotated[Positive, Field(le=1)] = Field(
        0.1, description="The lowest IoU or Dice at which two lesions match."
    )
    assignment: Annotated[Literal["greedy", "optimal", "most"], AnyCase] = Field(
        "greedy",
        description="How competing matches are resolved. `greedy`: the best pair first. `optimal`: "
        "the highest total score. `most`: the same with 1 added to each score, which "
        "favours more pairs.",
    )
    duplicates: Annotated[Literal["count", "ignore"], AnyCase] = Field(
        "count",
        description="Whether a second predicted lesion that reaches `threshold` with an already "
        "matched lesion counts as a false positive.",
    )
    dilation: Annotated[Integer, Field(ge=0, le=50)] = Field(
        0,
        description="Dilate the reference this many times (18 neighbours), so that nearby "
        "components form one lesion. `overlap` matches against the dilated lesion, but "
        "scores use the original.",
    )
    group_prediction: bool = Field(
        False, description="Let `dilation` also join the prediction's components."
    )
    joined_by: Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], OneOrMore] = Field(
        (),
        description="Other structures or labels, applied in order. Lesions that touch the same "
        "lesion of one of them are merged into one.",
    )
    min_volume_mm3: NonNegative = Field(
        0.0,
        description="Reference lesions of at most this volume are left out, and their matches are "
        "not false positives.",
    )
    erase_voxels: Annotated[Integer, Field(ge=0)] = Field(
        0, description="Predicted lesions of at most this many voxels are erased from the mask."
    )

    @model_validator(mode="after")
    def _validate_grouping(self) -> LesionRules:
        """Raise `ValueError` if `dilation` or `joined_by` is set for labelled instances."""
        for key in ("dilation", "joined_by") if self.are_labelled else ():
            if getattr(self, key):
                raise ValueError(
                    f"{key} groups components, which conflicts with instances: {self.instances}."
                )
        return self

    @property
    def are_labelled(self) -> bool:
        """True if the files' labels distinguish lesions, and not connectivity alone."""
        return self.instances != "components"

    def get_connectivity_rank(self, domain: Domain) -> int:
        """Return the neighbourhood rank: from `connectivity_2d` for 2-D files if set, else `connectivity`."""
        return RANKS[(domain.stored_ndim == 2 and self.connectivity_2d) or self.connectivity]

    def describe_rules(self) -> Iterator[str]:
        """Yield the sentences of the methods text that describe these rules."""
        instance_text = {
            "components": f"{self.connectivity}-connected components",
            "labels": "the files' labels",
            "label_components": f"{self.connectivity}-connected components of each label",
        }[self.instances]
        matching_text = "by any overlap"
        if score_name := {"iou": "IoU", "dice": "Dice"}.get(self.matching):
            assignment_name = "most pairs" if self.assignment == "most" else self.assignment
            matching_text = (
                f"one to one ({assignment_name}) at {score_name} {self.threshold:g} or more"
            )
        if self.dilation:
            matching_text += (
                f", with the reference dilated by {format_count(self.dilation, 'voxel')}"
            )
        yield f"Lesions are {instance_text}, matched {matching_text}."
        if self.duplicates == "ignore":
            yield "A second prediction of one lesion is not false."
        if self.dilation and self.group_prediction:
            yield "The same dilation groups the predicted components."
        if self.joined_by:
            yield f"Lesions that touch the same lesion of {format_list(self.joined_by)} are one."
        if self.min_volume_mm3:
            yield f"Reference lesions up to {self.min_volume_mm3:g} mm³ are left out."
        if self.erase_voxels:
            yield f"Predicted lesions up to {format_count(self.erase_voxels, 'voxel')} are erased."
