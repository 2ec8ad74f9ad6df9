"""The YAML presets in presets/, and a protocol's overrides of its preset."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from segeval.protocol.model import Protocol
from segeval.protocol.parts import matches_any_pattern, select_defining_keys
from segeval.protocol.yaml_text import read_yaml

PRESETS = Path(__file__).parent / "presets"
# The keys of a preset file that are not protocol keys.
PRESET_METADATA_KEYS = ("about", "label_names")
# The reproduced tools take these as input, so they count as overrides only if the preset sets them.
_USER_DEFINED_KEYS = (
    "structures.*",
    "reference.*",
    "region",
    "cases.*",
    "ignore_label",
    "include_background",
    "surface.tolerance_mm",
    "prediction.calibration_bins",
)


class PresetDescription(NamedTuple):
    """A preset's `about` block: the tool that it reproduces, and how that was verified."""

    reproduces: str
    checked_against: str


class Preset(NamedTuple):
    """The contents of a preset file. `keys` holds its protocol keys."""

    keys: dict[str, Any]
    about: PresetDescription
    # Separate from `keys`, so that a protocol can override the metrics or the ranking and stay valid.
    ranking: dict[str, Any]
    label_names: dict[int, str]  # for each of its labels, a regular expression of its usual names


@cache
def list_preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in PRESETS.glob("*.yaml")))


@cache
def read_preset(name: str) -> Preset:
    """Return the parsed file of the preset `name`. It is cached, so callers must not modify it."""
    keys = read_yaml(PRESETS / f"{name}.yaml").data
    about = PresetDescription(**keys.pop("about"))
    ranking = keys.pop("ranking", {})
    label_names = {int(label): regex for label, regex in keys.pop("label_names", {}).items()}
    return Preset(keys, about, ranking, label_names)


@cache
def load_preset_protocol(name: str) -> Protocol:
    """Return the validated protocol of the preset `name`, with no overrides."""
    return Protocol.model_validate(read_preset(name).keys)


def has_preset_structures(protocol: Protocol) -> bool:
    """Return True if the structures of `protocol` have the labels that its preset gives them."""
    if not protocol.structures or protocol.preset == "default":
        return False
    labels, preset_labels = (
        {name: structure.reference for name, structure in (rules.structures or {}).items()}
        for rules in (protocol, load_preset_protocol(protocol.preset))
    )
    return labels == preset_labels


def _has_key(keys: dict[str, Any], pattern: str) -> bool:
    """Return True if the nested `keys` set `pattern`: "section", "section.*" or "section.key"."""
    section, _, key = pattern.partition(".")
    return section in keys and (key in ("", "*") or key in keys[section])


def find_preset_overrides(protocol: Protocol) -> dict[str, Any]:
    """Return the dotted keys and values by which `protocol` can score differently from its preset."""
    if protocol.preset == "default" or protocol.preset not in list_preset_names():
        return {}
    preset_keys, metrics = read_preset(protocol.preset).keys, protocol.definitions.values()
    user_patterns = [
        pattern for pattern in _USER_DEFINED_KEYS if not _has_key(preset_keys, pattern)
    ]
    preset_values, protocol_values = (
        select_defining_keys(p, metrics) for p in (load_preset_protocol(protocol.preset), protocol)
    )
    return {
        key: protocol_values.get(key)
        for key in protocol_values | preset_values
        if protocol_values.get(key) != preset_values.get(key)
        and not matches_any_pattern(key, user_patterns)
    }
