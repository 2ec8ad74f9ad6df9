"""The edits that `tune` and `apply` make to a protocol. None reads a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from segeval.errors import UsageError
from segeval.masks.segmentation import Label
from segeval.protocol.loading import with_keys
from segeval.protocol.model import Protocol
from segeval.scoring.resolved_protocol import ResolvedProtocol


def get_explicit_keys(protocol: Protocol) -> dict[str, Any]:
    """Return the keys that were set, without those of a structure that repeat their default."""
    keys = protocol.model_dump(mode="json", exclude_unset=True)
    for structure in (keys.get("structures") or {}).values():
        if structure.get("prediction") == structure["reference"]:
            del structure["prediction"]
    return {key: value for key, value in keys.items() if value != {}}


def _drop_structure_key(protocol: Protocol, key: str) -> dict[str, Any] | None:
    """Return the `structures` section of `protocol`, if it has one, without `key` in any structure."""
    structures = get_explicit_keys(protocol).get("structures")
    for structure in (structures or {}).values():
        structure.pop(key, None)
    return structures


def remove_processing(protocol: Protocol) -> Protocol:
    """Return `protocol` without post-processing or an ensemble, which `tune` decides."""
    if not (protocol.has_postprocessing or protocol.ensemble.models or protocol.ensemble.method):
        return protocol
    structures = _drop_structure_key(protocol, "postprocess")
    return with_keys(protocol, structures=structures, postprocess={}, ensemble={})


def restrict_to_mask_metrics(protocol: Protocol, metric_name: str) -> Protocol:
    """Return `protocol` with `metric_name` first, and the other metrics that post-processing can change.

    Raises `UsageError` if `metric_name` is not one of those.
    """
    protocol = with_keys(protocol, metrics=list(dict.fromkeys([metric_name, *protocol.metrics])))
    names = [m.name for m in protocol.case_metrics if m.name not in protocol.soft_metrics]
    if protocol.metrics[0] not in names:
        raise UsageError(
            f"{metric_name} cannot be tuned, since it has no value per case or does not depend on the "
            "masks. Choose a --metric such as dice, hd95 or lesion_f1."
        )
    prediction = get_explicit_keys(protocol).get("prediction", {})
    prediction.pop("sweep", None)
    return with_keys(protocol, metrics=names, gates=[], prediction=prediction)


def with_prediction_keys(protocol: Protocol, **keys: Any) -> Protocol:
    """Return `protocol` with `keys` merged into its `prediction` section."""
    return with_keys(protocol, prediction=get_explicit_keys(protocol).get("prediction", {}) | keys)


def with_protocol(resolved: ResolvedProtocol, protocol: Protocol) -> ResolvedProtocol:
    """Return `resolved` with `protocol`, which declares its structures.

    The files have been validated, and the validators may not hold for the probabilities beside them.
    """
    return replace(resolved, protocol=protocol, by_name=False, validators=())


def add_steps(
    protocol: Protocol, steps: Mapping[str, Mapping[str, Any]], keeps_largest_foreground: bool
) -> Protocol:
    """Return `protocol` with the `postprocess` keys in `steps`, by declared structure."""
    structures = {
        name: keys | ({"postprocess": steps[name]} if steps[name] else {})
        for name, keys in get_explicit_keys(protocol)["structures"].items()
    }
    general = {"keep_largest_foreground": 1} if keeps_largest_foreground else {}
    return with_keys(protocol, structures=structures, postprocess=general)


def restore_analysis(tuned: Protocol, original: Protocol) -> dict[str, Any]:
    """Return the explicit keys of `tuned`, with the metrics, gates and sweep of `original`.

    This reverts `restrict_to_mask_metrics`, except that the tuned metric stays listed.
    """
    keys, original_keys = get_explicit_keys(tuned), get_explicit_keys(original)
    if tuned.metrics[0] not in original.metrics:
        original_keys["metrics"] = [*original.metrics, tuned.metrics[0]]
    for key in ("metrics", "gates"):
        keys.pop(key, None)
        if key in original_keys:
            keys[key] = original_keys[key]
    if original.prediction.sweep:
        keys["prediction"]["sweep"] = list(original.prediction.sweep)
    return keys


def remove_reference_keys(protocol: Protocol) -> Protocol:
    """Return `protocol` without the keys that need a reference, for `apply`."""
    structures = _drop_structure_key(protocol, "extent")
    restricted = with_keys(
        protocol, structures=structures, metrics=["dice"], gates=[], extent="whole", region=None
    )
    return with_prediction_keys(restricted, sweep=[])


def require_applicable(protocol: Protocol) -> None:
    """Raise `UsageError` if `apply` cannot write the masks that `run` scores under `protocol`."""
    geometry = protocol.geometry
    uses_reference_spacing = geometry.mismatch == "use_reference_header" and geometry.is_from_header
    if uses_reference_spacing and needs_spacing(protocol):
        raise UsageError(
            "The steps need a spacing, and geometry.mismatch says that the predictions' headers are "
            "wrong. Give geometry.spacing as [x, y, z]."
        )
    names_by_labels: dict[frozenset[Label], str] = {}
    for name, declared in (protocol.declared_structures or {}).items():
        first = names_by_labels.setdefault(frozenset(declared.prediction), name)
        if protocol.get_postprocess_rules(first) != protocol.get_postprocess_rules(name):
            raise UsageError(
                f"{first} and {name} have the same labels and different steps, which one mask cannot "
                "hold. Remove one of them."
            )
    if protocol.cases.frames:
        raise UsageError("apply does not write time series. Save each frame as a file.")


def needs_spacing(protocol: Protocol) -> bool:
    """Return True if a post-processing step of `protocol` has a length or a volume."""
    all_rules = map(protocol.get_postprocess_rules, protocol.structures or [""])
    return any(rules.smooth_mm or rules.close_mm or rules.min_volume_mm3 for rules in all_rules)
