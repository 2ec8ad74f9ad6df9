"""The ordered list of detectors, and the one function that applies them."""

from __future__ import annotations

from dataclasses import replace

from segeval.autoconfig import colours, frames, geometry, label_names, nnunet, shared_inputs, values
from segeval.autoconfig.decision import Decision, Detector, FileSet, Resolution, Source

_RATER_OR_MODEL = Source.RATER | Source.MODEL

# Each detector with the sources that it applies to. It sees the decisions of those above it.
DETECTORS: tuple[tuple[Detector, Source], ...] = (
    # These read names and sidecars alone, and decide how the files are opened for probing.
    (shared_inputs.detect_model_set, Source.SHARED),
    (geometry.detect_slice_stacks, Source.REFERENCES | _RATER_OR_MODEL),
    (nnunet.detect_reference_dataset, Source.REFERENCES),
    (nnunet.detect_model_dataset, Source.MODEL),
    (nnunet.detect_saved_probabilities, Source.MODEL),
    # These read headers.
    (shared_inputs.detect_model_masks, Source.SHARED),
    (label_names.detect_named_masks, Source.REFERENCES),
    (label_names.detect_reference_table, Source.REFERENCES),
    (label_names.detect_renumbering, _RATER_OR_MODEL),
    (label_names.require_matchable_masks, Source.REFERENCES | _RATER_OR_MODEL),
    (label_names.detect_segment_numbers, _RATER_OR_MODEL),
    (geometry.detect_length_unit, Source.REFERENCES),
    (geometry.detect_microscopic_scale, Source.REFERENCES),
    (geometry.detect_array_axes, _RATER_OR_MODEL),
    # These read values.
    (frames.detect_time_series, Source.REFERENCES),
    (colours.detect_reference_colours, Source.REFERENCES),
    (colours.detect_matching_colours, _RATER_OR_MODEL),
    (colours.detect_class_colours, Source.REFERENCES | Source.MODEL),
    (values.detect_scale, Source.REFERENCES | Source.MODEL),
    (values.detect_declared_foreground, Source.REFERENCES | Source.MODEL),
    (values.detect_binary_references, Source.REFERENCES),
    (values.detect_probabilities, Source.MODEL),
    (values.detect_foreground_mapping, _RATER_OR_MODEL),
    (nnunet.detect_region_channels, Source.MODEL),
    (values.require_probabilities, Source.MODEL),
)


def apply_detectors(files: FileSet, resolution: Resolution) -> Resolution:
    """Return `resolution` with the decisions of every detector that applies to `files.source`."""
    for detect, sources in DETECTORS:
        if files.source in sources and (decision := detect(files, resolution)):
            _require_within_scope(decision, files.source)
            resolution = resolution.apply(decision)
    if files.source == Source.REFERENCES:
        return replace(resolution, reference_probes=files.get_probes(resolution))
    return resolution


def _require_within_scope(decision: Decision, source: Source) -> None:
    """Assert that `decision` states its evidence, and sets nothing that another source decides."""
    assert not decision.settings or decision.evidence or decision.input_warning, decision
    if source == Source.REFERENCES:
        assert not any(key.startswith("prediction.") for key in decision.settings), decision
    elif source != Source.SHARED:
        prefixes = ("prediction." if source == Source.MODEL else "reference.", "cases.slices")
        assert all(key.startswith(prefixes) for key in decision.settings), decision
        assert decision.facts.keys() <= {"reference_names", "predicted_names"}, decision
