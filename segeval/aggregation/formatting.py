"""Text formatting of values and metric definitions, shared by all outputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from math import floor, log10

import numpy as np

from segeval.aggregation.summary import SizeClass
from segeval.errors import format_list
from segeval.metrics.intermediates import PENALTY
from segeval.metrics.metric import Metric
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import find_preset_overrides

_MIN_FIXED_POINT = 1e-5
_EXTENTS = {
    "reference_range": "the slices from its reference's first to its last are",
    "drawn_slices": "the slices that have its reference are",
}
_RATERS = {
    "mean": "A case's score is the mean of those against each rater; its lesion lists and "
    "confusion matrix go by their majority.",
    "majority": "The reference is what more than half of the raters drew.",
    "staple": "The reference is the raters' consensus by STAPLE.",
}
_ACRONYMS = (
    r"hd[\d.]*|f[\d.]+|ass?d|masd|rmsd|nsd|rve|npv|mcc|[em]ce|nll|apl?|auroc|icc|cv|[tf][pn]|.q"
)
_TITLE_WORDS = {
    "dice": "Dice",
    "iou": "IoU",
    "cldice": "clDice",
    "brier": "Brier",
    "loa": "limit of agreement,",
    "abs": "absolute",
    "pred": "prediction",
    "ref": "reference",
    **{f"betti{n}": f"Betti {n}" for n in range(3)},
}
_STEPS = {
    "threshold": "thresholded at a probability of {:g}",
    "keep_largest_foreground": "all foreground limited to its largest {} components",
    "smooth_mm": "smoothed with sigma {:g} mm",
    "close_mm": "closed by {:g} mm",
    "fill_holes": "holes filled",
    "min_volume_mm3": "components under {:g} mm³ removed",
    "keep_largest": "components limited to the largest {}",
}


def format_quantity(value: float, decimals: int = 2) -> str:
    """Format a distance or volume with `decimals` decimals, or more for two significant digits.

    Magnitudes under 1e-5 take an exponent, so only 0 itself prints as zero.
    """
    magnitude = abs(value)
    if not 0 < magnitude < 10.0 ** (1 - decimals):
        return f"{value:.{decimals}f}"
    if magnitude < _MIN_FIXED_POINT:
        return f"{value:.1e}"
    return f"{value:.{1 - floor(log10(magnitude))}f}"


def format_magnitude(value: float) -> str:
    """Format `value` as an integer from 10 upwards, and otherwise with two significant digits."""
    if abs(value) >= 10:
        return f"{value:,.0f}"
    return np.format_float_positional(float(f"{value:.2g}"), trim="-")


def format_length(length: float, unit: str) -> str:
    """Return `format_magnitude(length)` with `unit`, such as "4.5 mm" or "12 voxels"."""
    return f"{format_magnitude(length)} {unit}" + "s" * (unit != "mm")


def format_value(value: float | None, metric: Metric | None = None) -> str:
    """Format `value` with the decimals that suit the unit of `metric`; None and NaN as a dash."""
    if value is None or value != value:
        return "–"
    if metric and metric.unit in ("mm", "ml"):
        return format_quantity(value)
    return f"{value:.2f}" if (metric and metric.unit) or abs(value) >= 100 else f"{value:.3f}"


def format_interval(
    value: float | None, low: float | None, high: float | None, metric: Metric | None = None
) -> str:
    """Return "value (low, high)", or only the value if `low` is None."""
    bounds_text = (
        "" if low is None else f" ({format_value(low, metric)}, {format_value(high, metric)})"
    )
    return format_value(value, metric) + bounds_text


def format_with_count(
    value: float | None, n: int | None, metric: Metric, miss_count: int | None = None
) -> str:
    """Return "value (n=6, 1 missed)", without the parts that are None or zero."""
    misses = f", {miss_count:,} missed" if miss_count else ""
    return format_value(value, metric) + ("" if n is None else f" (n={n:,}{misses})")


def format_with_unit(metric: str, units: Mapping[str, str]) -> str:
    """Return the name `metric` followed by its unit from `units`, as in "hd95 (mm)"."""
    return metric if units[metric] in ("", "count") else f"{metric} ({units[metric]})"


def format_metric_title(metric: str, units: Mapping[str, str] | None = None) -> str:
    """Return the publication-style name of `metric`, with its unit if `units` is given."""
    words = [
        _TITLE_WORDS.get(word) or (word.upper() if re.fullmatch(_ACRONYMS, word) else word)
        for word in re.sub(r"(?<=\d)(mm|fp)$", r"_\1", metric.removesuffix("_ml")).split("_")
    ]
    name = " ".join(words)
    name = name if name.startswith("cl") and "Dice" in name else name[0].upper() + name[1:]
    return name + (format_with_unit(metric, units).removeprefix(metric) if units else "")


def select_headline_metrics(metrics: Sequence[str]) -> list[str]:
    """Return up to three `metrics`, with dice, hd95 and nsd first if `metrics` starts with one."""
    standard_metrics = [name for name in ("dice", "hd95", "nsd") if name in metrics]
    return list(
        dict.fromkeys(
            [*standard_metrics, *metrics] if metrics and metrics[0] in standard_metrics else metrics
        )
    )[:3]


def escape_control_characters(text: str) -> str:
    """Escape control characters, which a file name can hold and a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def describe_preset_overrides(protocol: Protocol) -> str:
    """Return a sentence listing the keys that override the preset. Show its name only with this."""
    keys = [
        f"{key}: {'unset' if value is None else value}"
        for key, value in find_preset_overrides(protocol).items()
    ]
    if not keys:
        return f"The definitions are those of the preset {protocol.preset}."
    return f"These keys override the preset {protocol.preset}, so its tool may differ: {'; '.join(keys)}."


def describe_definitions(
    protocol: Protocol,
    unit: str,
    metrics: Sequence[str] | None = None,
    *,
    include_empty_rules: bool = True,
) -> list[str]:
    """Return one sentence for each protocol setting that the values of `metrics` depend on.

    `unit` is the unit of length. `include_empty_rules` adds how missed and absent structures count.
    """
    selected_metrics = [protocol.definitions[name] for name in metrics or protocol.metrics]
    sentences = [] if protocol.preset == "default" else [describe_preset_overrides(protocol)]
    sentences += [
        sentence
        for metric in selected_metrics
        for intermediate in metric.needs or ()
        if include_empty_rules or intermediate is not PENALTY
        for sentence in intermediate.describe(protocol, unit)
    ]
    sentences += [
        f"{m.name} is a plug-in: {m.formula}." for m in selected_metrics if m.source and m.formula
    ]
    if undescribed := [m.name for m in selected_metrics if m.source and not m.formula]:
        sentences.append(f"Defined by plug-ins: {', '.join(undescribed)}.")
    both = "is left out" if protocol.empty.both == "skip" else "scores perfectly"
    if include_empty_rules and not all(metric.is_cohort for metric in selected_metrics):
        sentences.append(
            f"A structure on one side only has no overlap; one on neither side {both}."
        )
    signed = [metric.name for metric in selected_metrics if metric.is_signed]
    if include_empty_rules and signed:
        sentences.append(
            f"Signed means take no penalty, and count a row without a value as a miss: {', '.join(signed)}."
        )
    if cohort := [metric.name for metric in selected_metrics if metric.is_cohort]:
        sentences.append(
            f"Computed over the whole cohort, not averaged over cases: {', '.join(cohort)}."
        )
    if protocol.ignore_label is not None:
        sentences.append(f"Reference voxels labelled {protocol.ignore_label} are ignored.")
    return list(dict.fromkeys([*sentences, *_describe_scoring_scope(protocol)]))


def _describe_scoring_scope(protocol: Protocol) -> Iterator[str]:
    """Yield a sentence for each setting that restricts which cases, rows or voxels are scored."""
    if protocol.cases.only:
        yield "Only the subset of cases that have a prediction is scored."
    if protocol.cases.frames:
        frame_qualifier = " that the reference has drawn" if protocol.cases.blank_frames else ""
        yield f"Each frame{frame_qualifier} is a case, and intervals resample patients."
    if protocol.empty.reference == "skip":
        yield "A structure that a reference lacks counts as not annotated, whatever is predicted."
    if skipped := protocol.empty.skip_metrics:
        yield f"Where a reference lacks a structure, these are left out: {format_list(skipped)}."
    if raters := protocol.reference.raters:
        yield _RATERS[raters]
    if protocol.aggregate.pooling == "volume":
        yield "Pooled values sum volumes, not voxels."
    if protocol.region:
        region = (
            "each case's region mask"
            if protocol.has_region_files
            else f"the reference's {format_list(protocol.region)}"
        )
        yield f"Only what lies inside {region} is scored."
    if threshold := protocol.reference.threshold:
        yield f"References are thresholded at {threshold:g} of their value range."
    for extent, description in _EXTENTS.items():
        structure_names = [
            name for name in protocol.structures or [""] if protocol.get_extent(name) == extent
        ]
        if structure_names:
            scope = "each structure" if protocol.extent == extent else format_list(structure_names)
            yield f"Of {scope}, only {description} scored."


def describe_model_processing(protocol: Protocol) -> Iterator[str]:
    """Yield sentences on how the predictions were read and post-processed."""
    rules = protocol.prediction
    if rules.candidates == "nonzero":
        yield "Predictions are detection maps, in which all that is not 0 is a lesion."
    elif rules.candidates:
        yield "Lesions are components of over 10 voxels that reach 0.4 of the map's highest probability."
    elif rules.is_soft:
        threshold = (
            "Otsu's threshold"
            if rules.threshold == "otsu"
            else f"a probability of {rules.threshold:g}"
        )
        argmax_clause = (
            ", or by argmax where there are several channels" if rules.channels == "argmax" else ""
        )
        yield f"Predictions are {rules.kind}, cut above {threshold}{argmax_clause}."
    if protocol.prior_processing:
        yield f"Processing before evaluation: {protocol.prior_processing.strip().rstrip('.')}."
    structure_rules = {
        f" of {name}": s.postprocess
        for name, s in (protocol.structures or {}).items()
        if s.postprocess
    }
    for scope, steps in {"": protocol.postprocess, **structure_rules}.items():
        if applied_steps := [
            template.format(value)
            for key, template in _STEPS.items()
            if (value := getattr(steps, key, None))
        ]:
            yield f"Post-processing{scope}: {', '.join(applied_steps)}."


def format_size_class(size: SizeClass) -> str:
    """Return the volume range of `size` in ml, as "1–10", or "10+" if it has no upper bound."""
    return f"{size.from_ml:g}+" if size.below_ml is None else f"{size.from_ml:g}–{size.below_ml:g}"
