"""The protocol's `surface` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from segeval.masks.morphology import Connectivity
from segeval.section import AnyCase, Integer, NonNegative, Positive, Section

Method = Annotated[Literal["voxel", "surfel", "corner", "mesh", "band"], AnyCase]


class SurfaceRules(Section):
    """The definitions of surfaces, and of the metrics that are computed from their distances."""

    method: Method = Field(
        "voxel", description="How a mask's [surface](metrics.md#surfaces) is represented."
    )
    connectivity: Connectivity = Field(
        6,
        description="For `voxel`: a voxel is on the surface if any of this many neighbours is "
        "background. In 2-D, 6 means 4, and 18 or 26 means 8.",
    )
    image_edge: Annotated[Literal["closed", "open"], AnyCase] = Field(
        "closed",
        description="Whether the cut face counts as surface (`closed`) or not (`open`) where the "
        "image's edge cuts a mask.",
    )
    band_depth_mm: Positive = Field(
        2.0, description="For `band`: how far into the mask the band reaches."
    )
    single_slice: Annotated[Literal["2d", "3d"], AnyCase] = Field(
        "2d", description="How to score a 3-D grid that has an axis of length 1."
    )
    percentile_rule: Annotated[Literal["max", "pooled", "mean"], AnyCase] = Field(
        "max",
        description="How HD95 combines its two directions: the larger percentile (`max`), one "
        "percentile of all distances (`pooled`), or the `mean` of both percentiles.",
    )
    percentile_rank: Annotated[Literal["linear", "rounded"], AnyCase] = Field(
        "linear",
        description="For `voxel` and `band`: whether a percentile is interpolated (`linear`), or "
        "is the value at rank round(q·n).",
    )
    tolerance_mm: NonNegative = Field(
        2.0,
        description="The distance up to which `nsd` and `apl` count a surface as correct, unless a "
        "structure has its own.",
    )
    tolerance_slack: NonNegative = Field(
        1e-6,
        description="A distance may exceed the tolerance by this fraction and count as within it, "
        "so that a float32 spacing does not decide a tie.",
    )
    nsd_rule: Annotated[Literal["pooled", "mean"], AnyCase] = Field(
        "pooled",
        description="Whether NSD is one fraction of both surfaces together (`pooled`), or the "
        "`mean` of each surface's fraction.",
    )
    nsd_method: Method | None = Field(
        None, description="Replaces `method` for `nsd` and its variants."
    )
    boundary_width: Positive = Field(
        2.0, description="The width of the boundary region in `boundary_iou`."
    )
    boundary_width_unit: Annotated[Literal["mm", "voxel"], AnyCase] = Field(
        "mm", description="The unit of `boundary_width`."
    )
    slice_axis: Annotated[Integer, Field(ge=0, le=2)] | None = Field(
        None,
        description="Measure distances in 2-D on each slice along this axis, and average them.",
    )
    apl_axis: Annotated[Integer, Field(ge=0, le=2)] | None = Field(
        None,
        description="The axis along which `apl` takes its slices. Omitted: `slice_axis`, or else "
        "the one nearest to head–foot.",
    )
    one_sided_slices: Annotated[Literal["penalty", "skip"], AnyCase] = Field(
        "penalty",
        description="With `slice_axis`: whether a slice on which only one mask has the structure "
        "takes the penalty or is skipped. If the masks share no slice, the structure "
        "always takes the penalty.",
    )
    sample_points: Annotated[Integer, Field(ge=1)] | None = Field(
        None,
        description="Measure from at most this many random elements of each surface. Distances are "
        "then estimates, and `hd` is too low.",
    )
    sample_seed: Annotated[Integer, Field(ge=0)] = Field(
        0, description="The random seed for `sample_points`."
    )

    @field_validator("tolerance_mm", mode="before")
    @classmethod
    def _reject_tolerance_list(cls, value: Any) -> Any:
        """Return `value`, or raise `ValueError` if it is a list."""
        if isinstance(value, list):
            raise ValueError(
                "takes one number. For more, list metrics such as nsd_1mm and nsd_2.5mm."
            )
        return value

    @property
    def for_nsd(self) -> Self:
        """These rules with `method` replaced by `nsd_method`, if that is set."""
        return self.model_copy(update={"method": self.nsd_method}) if self.nsd_method else self

    @property
    def contour_axis(self) -> int | None:
        """Return the slice axis for `apl`, or None for the axial one."""
        return self.slice_axis if self.apl_axis is None else self.apl_axis
