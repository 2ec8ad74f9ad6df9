"""The `Protocol` model, which holds every setting of a run."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from segeval.errors import format_suggestion
from segeval.findings import MisreadingCode
from segeval.kernels import Floats
from segeval.masks.geometry import GeometryRules
from segeval.masks.postprocessing import GeneralPostprocessRules, PostprocessRules
from segeval.masks.segmentation import EVERY_LABEL, Label, Side, normalize_name
from segeval.metrics.intermediates import CALIBRATION, LEVELS, RELIABILITY, SOFT_SUMS
from segeval.metrics.lesions.confidences import CONFIDENCES
from segeval.metrics.lesions.rules import LesionRules
from segeval.metrics.metric import CohortMetric, Metric
from segeval.metrics.pair import Intermediate
from segeval.protocol.analysis_sections import (
    ComparisonRules,
    Gate,
    MetricName,
    RankingRules,
    ReportRules,
    resolve_metric,
)
from segeval.protocol.input_sections import (
    CaseRules,
    EnsembleRules,
    PredictionRules,
    ReferenceRules,
)
from segeval.protocol.label_tables import is_valid_label_name
from segeval.protocol.labels import expand_ranges, format_label, is_colour
from segeval.protocol.metadata import METADATA, Metadata
from segeval.protocol.structures import Extent, Labels, Structure, StructureName
from segeval.section import (
    AnyCase,
    Integer,
    Number,
    OneOrMore,
    Part,
    Positive,
    Section,
    build_union_validator,
)
from segeval.surfaces.rules import SurfaceRules

MIN_BOOTSTRAP_DRAWS = 100
REGION_FILES = "files"  # the value of `region` that selects the files of --regions


class EmptyRules(Section):
    """The `empty` section: how a structure is scored if either side lacks it."""

    reference: Annotated[Literal["spurious", "skip"], AnyCase] = Field(
        "spurious",
        description="If the reference lacks a structure, `spurious` counts a prediction of it as "
        "false, and `skip` leaves the row out as `not_annotated`. A DICOM structure "
        "set always uses `skip`.",
    )
    skip_metrics: Annotated[tuple[MetricName, ...], OneOrMore] = Field(
        (), description="These metrics have no value where the reference lacks the structure."
    )
    both: Annotated[Literal["skip", "perfect"], AnyCase] = Field(
        "skip",
        description="If neither mask has the structure, `skip` leaves the row out of means, and "
        "`perfect` gives it each metric's best value.",
    )
    penalty_mm: Annotated[
        Annotated[Literal["diagonal"], AnyCase] | Positive,
        build_union_validator("diagonal or a positive number"),
    ] = Field(
        "diagonal",
        description="The [distance](empty-rows.md#the-penalty) for a missed or spurious structure: "
        "the reference image's diagonal, or a number.",
    )


class AggregateRules(Section):
    """The `aggregate` section: pooling, bootstrap intervals and subgroups."""

    pooling: Annotated[Literal["voxels", "volume"], AnyCase] = Field(
        "voxels",
        description="Whether `pooled` and `micro` statistics sum the cases' voxel counts or their "
        "volumes in ml.",
    )
    trim_percentile: Annotated[Number, Field(gt=0, le=100)] = Field(
        99.0, description="`trimmed_mean` is the mean of the values at or below this percentile."
    )
    bootstrap_draws: Annotated[Integer, Field(ge=MIN_BOOTSTRAP_DRAWS, le=100_000)] = Field(
        2000, description="The number of bootstrap resamples for each confidence interval."
    )
    seed: Annotated[Integer, Field(ge=0)] = Field(0, description="Seed of the bootstrap.")
    lesion_sizes_ml: Annotated[tuple[Positive, ...], OneOrMore] = Field(
        (0.01, 0.1, 1.0, 10.0),
        description="The volumes that separate the size classes in which lesion recall is "
        "reported.",
    )
    subgroups: Annotated[tuple[Annotated[str, AnyCase], ...], OneOrMore] = Field(
        (),
        description="The manifest columns that get [separate statistics](inputs.md#manifest) for "
        "each value. Omitted: standard ones, such as site.",
    )
    bins: dict[
        Annotated[str, AnyCase], Annotated[tuple[Number, ...], OneOrMore, Field(min_length=1)]
    ] = Field(
        {},
        description="Divides a numeric manifest column into subgroups at these values, as in "
        "`{age: [50, 65]}`.",
    )

    def __hash__(self) -> int:
        return hash(repr(self))  # `bins` is a dict, which is unhashable


class Protocol(Section):
    """Every setting of a run, with one attribute per protocol key.

    Create one with `load_protocol`, which applies the preset. Each key belongs to one part: the
    test, the model or the analysis.
    """

    preset: Annotated[str, Part.ANALYSIS] = Field(
        "default",
        description="The [preset](other-tools.md#presets) that supplies the keys which you do not "
        "set.",
    )
    structures: Annotated[dict[StructureName, Structure], Field(min_length=1)] | None = Field(
        None,
        description="Maps each [structure's name](inputs.md#names) to a label, a list of labels, "
        "or the keys below. Omitted: each non-zero label is a structure.",
    )
    ignore_label: Integer | None = Field(
        None,
        description="Voxels with this value in the reference are [not "
        "scored](metrics.md#ignored-voxels).",
    )
    include_background: bool = Field(
        False,
        description="Score the voxels that are in no structure as `background`, and include that "
        "in averages.",
    )
    metrics: Annotated[tuple[MetricName, ...], OneOrMore, Field(min_length=1)] = Field(
        ("dice", "iou", "precision", "recall", "rve", "hd", "hd95", "assd", "nsd"),
        description="The [metrics](metrics.md) to compute.",
    )
    surface: SurfaceRules = SurfaceRules.model_construct()
    lesions: LesionRules = LesionRules.model_construct()
    extent: Extent = Field(
        "whole",
        description="The slices to score for a [partial "
        "reference](coordinates.md#partial-references): all, those from the "
        "structure's first slice to its last, or only those that contain it.",
    )
    extent_axis: Annotated[Integer, Field(ge=0, le=2)] | None = Field(
        None,
        description="The array axis along which `extent` takes slices. Omitted: the one nearest to "
        "head–foot.",
    )
    region: Labels | None = Field(
        None,
        description="Score only inside these labels or masks of the reference, such as the body. "
        "The value `files` selects the masks given with `--regions`.",
    )
    cases: CaseRules = CaseRules.model_construct()
    reference: ReferenceRules = ReferenceRules.model_construct()
    prediction: Annotated[PredictionRules, Part.MODEL] = PredictionRules.model_construct()
    ensemble: Annotated[EnsembleRules, Part.MODEL] = EnsembleRules.model_construct()
    postprocess: Annotated[GeneralPostprocessRules, Part.MODEL] = (
        GeneralPostprocessRules.model_construct()
    )
    prior_processing: Annotated[str | None, Part.MODEL] = Field(
        None, description="Free text: what was done to the predictions before segeval saw them."
    )
    empty: EmptyRules = EmptyRules.model_construct()
    aggregate: Annotated[AggregateRules, Part.ANALYSIS] = AggregateRules.model_construct()
    geometry: GeometryRules = GeometryRules.model_construct()
    accept_findings: Annotated[
        tuple[Annotated[MisreadingCode, AnyCase], ...], OneOrMore, Part.ANALYSIS
    ] = Field(
        (),
        description="[Suspected misreadings](inputs.md#suspected-misreadings) that you have checked. "
        "They no longer change the exit code or fail a gate.",
    )
    gates: Annotated[tuple[Gate, ...], OneOrMore, Part.ANALYSIS] = Field(
        (), description="A list of limits, each with the keys below; see [Gates](gates.md)."
    )
    comparison: Annotated[ComparisonRules, Part.ANALYSIS] = ComparisonRules.model_construct()
    ranking: Annotated[RankingRules, Part.ANALYSIS] = RankingRules.model_construct()
    report: Annotated[ReportRules, Part.ANALYSIS] = ReportRules.model_construct()
    metadata: Annotated[Metadata, Part.ANALYSIS] = Field(
        {},
        description="Your own keys, such as `commit` or `epoch`, with values kept as text; see "
        "[Pipelines](pipelines.md#metadata).",
    )

    _definitions: dict[str, Metric] = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        """Resolve `metrics` to definitions. `context` holds the stored plug-in descriptions, if any."""
        self._definitions = {name: resolve_metric(name, context) for name in self.metrics}

    @model_validator(mode="before")
    @classmethod
    def _complete_lesion_rules(cls, keys: Any) -> Any:
        """Merge the top-level `lesions` keys into each structure's `lesions` as defaults."""
        structures, defaults = keys.get("structures"), keys.get("lesions") or {}
        if not (isinstance(structures, dict) and isinstance(defaults, dict)):
            return keys
        completed = {
            name: structure | {"lesions": defaults | structure["lesions"]}
            for name, structure in structures.items()
            if isinstance(structure, dict) and isinstance(structure.get("lesions"), dict)
        }
        return keys | {"structures": structures | completed}

    @model_validator(mode="after")
    def _validate_lesion_rules(self) -> Protocol:
        """Reject `instances` set per structure, and a `joined_by` entry that is no structure or label."""
        structures = self.structures or {}
        for rules in map(self.get_lesion_rules, ["", *structures]):
            if rules.instances != self.lesions.instances:
                raise ValueError(
                    "lesions.instances applies to all structures. Set it only at the top level."
                )
            for name in rules.joined_by:
                if name not in structures and not name.isdecimal():
                    raise ValueError(
                        f"lesions.joined_by: '{name}' is not a structure or label. "
                        f"{format_suggestion(name, structures)}"
                    )
        return self

    @model_validator(mode="after")
    def _validate_probability_steps(self) -> Protocol:
        """Reject `postprocess.threshold` and a mean ensemble unless probabilities are thresholded."""
        needs_probabilities = self.postprocess_thresholds or self.ensemble.method == "mean"
        if needs_probabilities and (self.prediction.candidates or not self.prediction.is_soft):
            raise ValueError(
                "postprocess.threshold and ensemble.method: mean need prediction.kind: probabilities "
                "or logits, without prediction.candidates."
            )
        return self

    @field_validator("structures", mode="before")
    @classmethod
    def _name_structures(cls, value: Any) -> Any:
        """Expand the short forms of `structures`: a list or range of labels, and a name without labels."""
        if isinstance(value, list | tuple | str):
            labels = expand_ranges(value)
            if all(isinstance(label, int | str) for label in labels):
                return {str(label): label for label in labels}
        if not isinstance(value, dict):
            return value
        for name, label in value.items():
            if str(name).isdecimal() and isinstance(label, str) and label[:1].isalpha():
                raise ValueError(f"the name comes first. Write '{label}: {name}'.")
        return {
            str(name): {"reference": str(name), **(keys or {})}
            if isinstance(keys, dict | None)
            else keys
            for name, keys in value.items()
        }

    @field_validator("ignore_label")
    @classmethod
    def _validate_ignore_label(cls, label: int | None, info: ValidationInfo) -> int | None:
        if label == 0:
            raise ValueError("0 is the background; ignoring it would hide every false positive.")
        for name, structure in (info.data.get("structures") or {}).items():
            if label in structure.reference:
                raise ValueError(f"{label} is also a label of '{name}'. Remove one of the two.")
        return label

    @field_validator("metrics")
    @classmethod
    def _validate_unique_metrics(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"'{name}' is listed twice.")
        return names

    @field_validator("prediction")
    @classmethod
    def _validate_thresholds(cls, rules: PredictionRules) -> PredictionRules:
        if not rules.is_soft and (rules.sweep or rules.threshold != 0.5):
            raise ValueError("a threshold needs kind: probabilities or kind: logits.")
        if rules.candidates and (rules.sweep or rules.threshold != 0.5):
            raise ValueError(
                "candidates cannot be combined with threshold or sweep. Remove one of them."
            )
        if rules.candidates == "nonzero" and rules.kind == "logits":
            raise ValueError(
                "candidates: nonzero is unsupported with kind: logits. Set candidates: peaks."
            )
        return rules

    @cached_property
    def declared_structures(self) -> dict[str, Structure] | None:
        """The structures with their labels after reading, or None if the files determine them."""
        if not self.structures:
            all_labels_structure = {"lesions": Structure.from_labels(EVERY_LABEL)}
            return all_labels_structure if self.lesions.are_labelled else None
        if self.prediction.channels != "regions":
            return self.structures
        return {
            name: structure.model_copy(update={"prediction": (channel,)})
            for channel, (name, structure) in enumerate(self.structures.items(), start=1)
        }

    def get_declared_labels(self, side: Side) -> set[int]:
        """Return the integer labels that the structures list for `side`, and `ignore_label`."""
        labels = [
            n for structure in (self.structures or {}).values() for n in getattr(structure, side)
        ]
        return {label for label in (*labels, self.ignore_label) if isinstance(label, int)}

    def get_side_rules(self, side: Side) -> ReferenceRules | PredictionRules:
        """Return the `reference` or the `prediction` section, according to `side`."""
        return self.reference if side == Side.REFERENCE else self.prediction

    @cached_property
    def _table_names(self) -> dict[Label, str]:
        """The valid names of `reference.names` by label. Duplicate names get their label appended."""
        table = {
            n: name for n, name in (self.reference.names or {}).items() if is_valid_label_name(name)
        }
        name_counts = Counter(map(normalize_name, table.values()))
        return {
            n: name if name_counts[normalize_name(name)] == 1 else f"{name} {n}"
            for n, name in table.items()
        }

    def get_label_name(self, label: Label) -> str:
        """Return the structure name of an undeclared `label`: its colour, table name or number."""
        if is_colour(label) and (self.reference.colours or self.prediction.colours):
            return str(format_label(label))
        return self._table_names.get(label, str(label))

    @property
    def has_region_files(self) -> bool:
        """True if the scored region comes from the files of --regions."""
        return self.region == (REGION_FILES,)

    @property
    def region_labels(self) -> tuple[Label, ...]:
        """The reference labels that make up the scored region; empty if it is unset or in files."""
        return () if self.has_region_files else self.region or ()

    @cached_property
    def is_by_volume(self) -> bool:
        """True if only volume metrics are requested, so that the two sides need no shared grid."""
        needs_grid = (
            self.ignore_label
            or self.region
            or self.has_extents
            or self.has_postprocessing
            or self.include_background
        )
        return not needs_grid and all(metric.by_volume for metric in self.definitions.values())

    def get_extent(self, name: str) -> str:
        """Return the `extent` of the structure `name`, or the top-level one if it sets none."""
        structure = (self.structures or {}).get(name)
        return (structure and structure.extent) or self.extent

    @cached_property
    def has_extents(self) -> bool:
        """True if any structure is scored on only some slices."""
        return any(self.get_extent(name) != "whole" for name in self.structures or [""])

    @cached_property
    def definitions(self) -> dict[str, Metric]:
        """The `Metric` for each name in `metrics`, cached because private attributes are slow to read."""
        return self._definitions

    @cached_property
    def case_metrics(self) -> list[Metric]:
        return [metric for metric in self.definitions.values() if not metric.is_cohort]

    @cached_property
    def cohort_metrics(self) -> list[Metric]:
        return [metric for metric in self.definitions.values() if metric.is_cohort]

    def __getstate__(self) -> dict[Any, Any]:
        """Return the pickled state without the cached intermediates, which hold local functions."""
        state = super().__getstate__()
        cached = ("collectors", "needs")
        return state | {"__dict__": {k: v for k, v in state["__dict__"].items() if k not in cached}}

    @cached_property
    def collectors(self) -> list[Intermediate[Floats]]:
        """The intermediates that collect samples, for cohort metrics and the reliability diagram."""
        cohort_collectors = [m.collect for m in self.cohort_metrics if isinstance(m, CohortMetric)]
        return list(
            dict.fromkeys([*cohort_collectors, *(n for n in self.needs if n is RELIABILITY)])
        )

    @property
    def soft_metrics(self) -> list[str]:
        """The names of the metrics that read unthresholded probabilities."""
        soft = {SOFT_SUMS, LEVELS, CALIBRATION, CONFIDENCES}
        return [name for name, metric in self.definitions.items() if soft & {*(metric.needs or ())}]

    @property
    def needs_probabilities(self) -> bool:
        """Return True if a metric reads calibration or the lesions' confidences."""
        return not {CALIBRATION, CONFIDENCES}.isdisjoint(self.needs)

    @property
    def has_samples(self) -> bool:
        """True if scoring collects samples for a cohort metric or the reliability diagram."""
        return bool(self.cohort_metrics or self.collectors)

    @cached_property
    def needs(self) -> list[Intermediate[Any]]:
        """The distinct intermediates that the metrics declare, in order."""
        metrics = self.definitions.values()
        return list(
            dict.fromkeys(intermediate for metric in metrics for intermediate in metric.needs or ())
        )

    @cached_property
    def has_postprocessing(self) -> bool:
        """True if any structure has a post-processing step."""
        return bool(self.postprocess.keep_largest_foreground) or any(
            self.get_postprocess_rules(name).has_steps for name in self.structures or [""]
        )

    @cached_property
    def postprocess_thresholds(self) -> tuple[float, ...]:
        """The distinct values of `postprocess.threshold` over all structures, ascending."""
        rules = map(self.get_postprocess_rules, self.structures or [""])
        return tuple(sorted({steps.threshold for steps in rules if steps.threshold}))

    def get_lesion_rules(self, name: str) -> LesionRules:
        """Return the `lesions` section of the structure `name`, or the top-level one if it has none."""
        structure = (self.structures or {}).get(name)
        return (structure and structure.lesions) or self.lesions

    def get_postprocess_rules(self, name: str) -> PostprocessRules:
        """Return the `postprocess` section of the structure `name`, or the top-level one if it has none."""
        structure = (self.structures or {}).get(name)
        return (structure and structure.postprocess) or self.postprocess

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data with every default filled in. Empty `structures` and `metadata` are omitted."""
        empty_keys = {key for key in ("structures", METADATA) if not getattr(self, key)}
        return self.model_dump(mode="json", exclude=empty_keys)

    def get_tolerance_mm(self, name: str) -> float:
        """Return the NSD tolerance in mm of the structure `name`, or else `surface.tolerance_mm`."""
        structure = (self.structures or {}).get(name)
        if structure is None or structure.tolerance_mm is None:
            return self.surface.tolerance_mm
        return structure.tolerance_mm

    @property
    def length_unit(self) -> str:
        """The unit of distances before any file is probed: "voxel" or "mm"."""
        return "voxel" if self.geometry.spacing == "voxel" else "mm"


def report_unloaded_plugins(protocol: Protocol) -> list[str]:
    """Return an error message for each metric of stored results whose plug-in is not loaded."""
    return [
        f"The metric '{name}' is a plug-in that is not loaded as it was. Give its file with --plugin."
        for name, metric in protocol.definitions.items()
        if type(metric) is Metric
    ]
