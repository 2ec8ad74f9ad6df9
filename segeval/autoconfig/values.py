"""Detectors of what voxel values mean: one structure's foreground, or probabilities."""

from __future__ import annotations

from collections import Counter
from typing import Any

from segeval.autoconfig.decision import Decision, FileSet, Resolution, Source, get_labels
from segeval.dataset.probes import MAX_16_BIT, FileProbe, ValueSummary
from segeval.errors import InputError, SuggestedFix, UsageError, format_list
from segeval.findings import Code, Finding
from segeval.io.value_profile import is_bright
from segeval.masks.segmentation import Side
from segeval.metrics.intermediates import CALIBRATION
from segeval.protocol.labels import BLACK, format_label, format_relabel_setting
from segeval.scoring.resolved_protocol import BINARY_FOREGROUND_VALUES, BINARY_NAME, Validator

# Values that denote foreground in general and no particular class: 1, 255 and white.
GENERIC_FOREGROUNDS = frozenset({*BINARY_FOREGROUND_VALUES, BLACK + 0xFFFFFF})
_MIN_FOREGROUND_VALUE = 32  # two smaller values are more likely two classes


def detect_scale(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `scale`, the stored value of probability 1, for files that are declared soft.

    It needs no validator, since reading a value above the scale raises an error.

    Returns None for label maps and logits, if `scale` is set, or if predictions need no scaling.
    """
    side, probes = files.side, files.get_probes(resolution)
    rules = resolution.protocol.get_side_rules(side)
    if rules.scale or not rules.is_soft or getattr(rules, "kind", None) == "logits":
        return None
    summaries = [probe.values for probe in probes if probe.values]
    maximum = max((values.maximum for values in summaries), default=0)
    are_integer_rasters = any(probe.is_raster for probe in probes) and not any(
        values.is_fractional for values in summaries
    )
    if are_integer_rasters and 255 < maximum <= MAX_16_BIT:
        scale = MAX_16_BIT
    elif is_bright(maximum) or (are_integer_rasters and side == Side.PREDICTION and maximum > 1):
        scale = 255
    elif side == Side.REFERENCE:
        scale = 1
    else:
        return None
    message = f"In {files.description}, {scale} represents a probability of 1."
    return Decision({f"{side}.scale": scale}, Finding("info", Code.PROBABILITIES, message))


def detect_declared_foreground(files: FileSet, resolution: Resolution) -> Decision | None:
    """Relabel a thresholded foreground to the only declared structure's label, if that is bright.

    A bright label is a high grey value such as 255; see `is_bright`.

    Returns None if no relabelling applies.
    """
    side, protocol = files.side, resolution.protocol
    rules, structures = protocol.get_side_rules(side), list((protocol.structures or {}).values())
    if len(structures) != 1 or not rules.is_soft or rules.relabel:
        return None
    (label, *other_labels), probes = getattr(structures[0], side), files.get_probes(resolution)
    if other_labels or not (isinstance(label, int) and is_bright(label)):
        return None
    if not probes or any(probe.channel_count > 1 for probe in probes):
        return None
    message = f"The thresholded foreground of {files.description} is label {label}."
    return Decision({f"{side}.relabel": {1: label}}, Finding("info", Code.BINARY_MASKS, message))


def detect_binary_references(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `foreground` if the references are binary, and merge 1 and 255 if both occur.

    Returns None if they are not binary.
    """
    if not resolution.may_be_binary:
        return None
    probes = files.get_probes(resolution)
    label_sets = [get_labels(probe, resolution.protocol) for probe in probes]
    foreground = frozenset[int]().union(*label_sets)
    is_soft = resolution.protocol.reference.is_soft
    has_fractions = not is_soft and any(p.values and p.values.is_fractional for p in probes)
    if has_fractions or any(len(labels) > 1 for labels in label_sets):
        return None
    validate = Validator(_validate_unmixed_references, foreground)
    if len(foreground) < 2:
        return Decision(
            validate_sample=validate,
            facts={"foreground": foreground},
            needs_all_files=bool(
                resolution.protocol.reference.relabel
            ),  # probes hold stored labels
        )
    if foreground != set(BINARY_FOREGROUND_VALUES):
        return None
    message = (
        "Some references have the foreground value 1 and others 255. Their structure is named 1."
    )
    return Decision(
        {"structures": {BINARY_NAME: list(BINARY_FOREGROUND_VALUES)}},
        Finding("info", Code.BINARY_MASKS, message),
        facts={"foreground": foreground},
        needs_all_files=True,
    )


def _validate_unmixed_references(foreground: frozenset[int], probe: FileProbe) -> None:
    """Reject a reference that has 255 where the sampled `foreground` is 1, or the reverse."""
    if probe.values and foreground | probe.values.labels == set(BINARY_FOREGROUND_VALUES):
        _validate_binary_references(foreground, probe)


def _validate_binary_references(foreground: frozenset[int], probe: FileProbe) -> None:
    """Reject a reference that has a label outside the sampled `foreground`.

    Raises `InputError` for such a reference.
    """
    labels = probe.values.labels if probe.side == Side.REFERENCE and probe.values else foreground
    if not labels <= foreground:
        raise InputError(
            f"has the labels {format_list(labels)}, but the sampled references have "
            f"{format_list(foreground)}."
        )


def detect_probabilities(files: FileSet, resolution: Resolution) -> Decision | None:
    """Set `prediction.kind` and `prediction.scale` if most predictions look like probability maps.

    This applies only to binary references. A validator rejects each file that contradicts the
    majority.

    Returns None if it does not apply. Raises `UsageError` if they look like probability maps but
    `files.other_prediction_patterns` suggests that they are scans.
    """
    rules, probes = resolution.protocol.prediction, files.get_probes(resolution)
    if resolution.foreground is None or rules.is_soft or rules.colours or rules.relabel:
        return None
    has_channels = any(p.channel_count > 1 and not p.is_time_series for p in probes)
    if has_channels or any(probe.palette for probe in probes):
        return None
    summaries = [probe.values for probe in probes if probe.values]
    votes = Counter(values.probability_scale for values in summaries if values.probability_scale)
    scale = max(votes, key=lambda scale: (votes[scale], scale), default=None)
    if not scale or votes[scale] < sum(_contradicts_scale(v, scale) for v in summaries):
        if votes:
            return Decision(validate=Validator(_validate_scale, None), needs_all_files=True)
        return Decision(validate_sample=Validator(_validate_scale, None))
    if files.other_prediction_patterns:
        raise UsageError(
            f"The files in {files.root} that have the references' names are not masks. They may be "
            "the scans, beside the predictions.",
            *files.other_prediction_patterns,
            SuggestedFix.from_settings("prediction.kind=probabilities"),
        )
    settings: dict[str, Any] = {"prediction.kind": "probabilities"}
    settings |= {"prediction.scale": scale} if scale > 1 else {}
    message = (
        f"The references are binary and the predictions are not, so they were thresholded at "
        f"{scale / 2:g}."
    )
    are_mid_grey = all(v.is_mid_grey for v in summaries if v.probability_scale == scale)
    if are_mid_grey:
        message += " They are mostly mid-grey, so check that they are not the scans."
    return Decision(
        settings,
        Finding("warning" if are_mid_grey else "info", Code.CUT_IN_HALF, message),
        Validator(_validate_scale, scale),
        Validator(_validate_binary_references, resolution.foreground),
        needs_all_files=are_mid_grey,
    )


def _contradicts_scale(values: ValueSummary, scale: int | None) -> bool:
    """Return True if `values` cannot be probabilities up to `scale`, or with None, labels."""
    if values.probability_scale:
        return values.probability_scale != scale
    if scale is None:
        return False
    if scale == 1:
        return values.maximum > 1
    return values.has_small_labels or (len(values.labels) == 1 and values.maximum < scale / 2)


def _validate_scale(scale: int | None, probe: FileProbe) -> None:
    """Raise `InputError` if a prediction is not probabilities up to `scale`, or with None, labels."""
    values = probe.values
    if probe.side != Side.PREDICTION or not values or not _contradicts_scale(values, scale):
        return
    if scale is None:
        raise InputError(
            f"looks like probabilities up to {values.probability_scale}, while most other "
            "predictions are label maps. Save all files with one encoding, or declare the structures."
        )
    extent = "reaches only" if values.maximum < scale / 2 else "has small labels and reaches"
    raise InputError(
        f"{extent} {values.maximum:g}, as a mask or a map on another scale does, while most other "
        f"predictions are probabilities up to {scale}. Save all with one encoding. If it is that faint, set "
        "prediction.kind: probabilities."
    )


def detect_foreground_mapping(files: FileSet, resolution: Resolution) -> Decision | None:
    """Map the one nonzero value of a model's or rater's files to the references', as 255 to 1.

    One of the two must be a generic foreground value, so that a wrong class stays wrong.

    Returns None if there is nothing to map or validate.
    """
    foreground, side, protocol = resolution.foreground, files.side, resolution.protocol
    inherited = protocol.get_side_rules(side).relabel or {}
    if not foreground or (inherited and files.source == Source.MODEL):
        return None
    probes, references = files.get_probes(resolution), resolution.reference_probes
    if protocol.get_side_rules(side).colours and any(probe.palette for probe in references):
        return None  # the references' palette maps each colour to a class
    are_rasters = any(probe.is_raster for probe in (*references, *probes))
    label_sets = [get_labels(probe, protocol) for probe in probes]
    # Validators see stored values, which are not the labels of a thresholded or relabelled file.
    has_stored_labels = not (inherited or protocol.get_side_rules(side).is_soft)
    votes = Counter(
        label
        for labels in label_sets
        for label in labels
        if len(labels) == 1 and _is_mappable(label, foreground, are_rasters)
    )
    validate = Validator(_validate_unmapped, side, foreground, are_rasters)
    if not votes:
        return Decision(validate_sample=validate) if has_stored_labels else None
    mapped = {max(votes, key=lambda label: (votes[label], label)), *GENERIC_FOREGROUNDS & {*votes}}
    allowed = foreground | mapped
    rejected_count = sum(len(labels) > 1 or not labels <= allowed for labels in label_sets)
    if rejected_count > sum(votes[label] for label in mapped):
        return Decision(validate=validate, needs_all_files=True)
    target = format_label(min(foreground))
    message = (
        f"Each side has one structure, so {format_list(map(format_label, sorted(mapped)))} in "
        f"{files.description} is the references' {target}."
    )
    relabel = {format_label(label): format_label(new) for label, new in inherited.items()}
    return Decision(
        {f"{side}.relabel": relabel | {format_label(label): target for label in sorted(mapped)}},
        Finding("info", Code.BINARY_MASKS, message),
        Validator(_validate_binary, side, foreground, frozenset(mapped))
        if has_stored_labels
        else None,
        Validator(_validate_binary_references, foreground),
    )


def _is_mappable(label: int, foreground: frozenset[int], are_rasters: bool) -> bool:
    """Return True if `label` and the references' `foreground` may be two encodings of one structure."""
    values = {label, min(foreground)}
    return (
        label not in foreground
        and bool(values & GENERIC_FOREGROUNDS)
        and max(values) >= _MIN_FOREGROUND_VALUE
        and (are_rasters or 255 in values)
    )


def _validate_unmapped(
    side: Side, foreground: frozenset[int], are_rasters: bool, probe: FileProbe
) -> None:
    """Raise `InputError` if a file of `side` is a binary mask that needs mapping to `foreground`."""
    labels = probe.values.labels if probe.side == side and probe.values else frozenset()
    if len(labels) == 1 and _is_mappable(min(labels), foreground, are_rasters):
        raise InputError(
            f"is a binary mask with the value {format_label(min(labels))}, while most other files have "
            "several labels. Save all files with one encoding, or declare the structures."
        )


def _validate_binary(
    side: Side, foreground: frozenset[int], mapped: frozenset[int], probe: FileProbe
) -> None:
    """Raise `InputError` unless a file of `side` has at most one label, in `foreground` or `mapped`."""
    labels = probe.values.labels if probe.side == side and probe.values else frozenset()
    if len(labels) < 2 and labels <= foreground | mapped:
        return
    relabel = format_relabel_setting(side, dict.fromkeys(sorted(mapped | labels), min(foreground)))
    raise InputError(
        f"has the values {format_list(map(format_label, sorted(labels)))}, while most other files have "
        f"only the foreground value {format_list(map(format_label, sorted(mapped)))}. Save all files "
        "with one encoding, or declare the structures.",
        *(
            [SuggestedFix.from_settings(relabel)]
            if len(labels) == 1 and side == Side.PREDICTION
            else []
        ),
    )


def require_probabilities(files: FileSet, resolution: Resolution) -> Decision | None:
    """Raise `UsageError` for calibration metrics on label maps, and warn for confidence metrics.

    Returns the decision with that warning, or else None.
    """
    protocol = resolution.protocol
    if protocol.prediction.is_soft or not files.root:
        return None
    if CALIBRATION in protocol.needs and files.paths:
        may_be_soft = any(
            probe.is_raster or probe.channel_count > 1 or not probe.values
            or not (probe.values.has_small_labels or probe.values.is_empty)
            for probe in files.get_probes(resolution)
        )  # fmt: skip
        raise UsageError(
            f"Calibration needs probabilities, and {files.root} is read as label maps. Save the "
            "model's probabilities, as nnU-Net does with --save_probabilities.",
            *([SuggestedFix.from_settings("prediction.kind=probabilities")] if may_be_soft else []),
        )
    if not protocol.needs_probabilities:
        return None
    message = "The predictions are read as label maps, so every lesion has the confidence 1."
    return Decision(evidence=Finding("warning", Code.PROBABILITIES, message))
