"""Loading and validation of a protocol from a file, a mapping or a preset."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from segeval.errors import ProtocolError, format_list, format_suggestion
from segeval.masks.segmentation import Side
from segeval.metrics.metric import Metric
from segeval.protocol.label_tables import read_label_table
from segeval.protocol.metadata import METADATA
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import (
    PRESET_METADATA_KEYS,
    list_preset_names,
    load_preset_protocol,
    read_preset,
)
from segeval.protocol.yaml_text import Document, KeyPath, parse_yaml, read_yaml
from segeval.section import Section

ProtocolSource: TypeAlias = Protocol | Mapping[str, Any] | str | os.PathLike[str] | None


class WithSettings(NamedTuple):
    """A protocol source and the KEY=VALUE arguments of --set that override it."""

    source: ProtocolSource | Document  # a `Document` is already parsed, as from standard input
    settings: Sequence[str]


ProtocolLike: TypeAlias = ProtocolSource | WithSettings

_MAX_LISTED_ERRORS = 10


def get_protocol_path(protocol: ProtocolLike) -> Path | None:
    """Return the path of the YAML file that `protocol` refers to, or None if it is not a file."""
    source = protocol.source if isinstance(protocol, WithSettings) else protocol
    return Path(source) if isinstance(source, str | os.PathLike) else None


def load_protocol(
    source: ProtocolLike = None,
    *,
    preset: str | None = None,
    only: Collection[str] | None = None,
    stored: Mapping[str, Metric] | None = None,
) -> Protocol:
    """Load and validate a protocol, with its keys applied on top of its preset.

    Args:
        source: A YAML file, a mapping with the same keys, or a `Protocol`. None uses the defaults.
        preset: The name of a preset that replaces the one in `source`.
        only: The top-level keys to read from `source`; others are ignored. None reads all.
        stored: Definitions of plug-in metrics by name, from stored results, so that their code need
            not be loaded.

    Returns:
        The `Protocol`.

    Raises:
        ProtocolError: If the file cannot be read, or a key, value or preset is invalid.

    Example:
        >>> import segeval
        >>> segeval.load_protocol({"surface": {"tolerance_mm": 1.5}}).surface.tolerance_mm
        1.5
    """
    base, settings = source if isinstance(source, WithSettings) else (source, ())
    if isinstance(base, Protocol):
        if preset is None and not settings:
            return base
        stored = base.definitions
        base = _get_non_preset_keys(base)
    if isinstance(base, Document):
        document = replace(base, origins={})
    elif base is None or isinstance(base, Mapping):
        document = Document("protocol", dict(base or {}))
    else:
        document = read_yaml(Path(base))
    keys = {} if document.data is None else document.data
    if not isinstance(keys, dict):
        raise ProtocolError(
            f"{document.source}: should hold 'key: value' lines, such as 'metrics: [dice, hd95]'."
        )

    # Ignoring preset metadata makes a copy of a preset's file a valid protocol.
    keys = {
        k: v
        for k, v in keys.items()
        if k not in PRESET_METADATA_KEYS and (only is None or k in only)
    }
    # Apply `preset=` first, because the other settings may modify the preset's structures.
    for setting in settings:
        if setting.partition("=")[0].strip() == "preset":
            keys = _apply_setting(keys, setting, document, only)
    name = str(preset or keys.get("preset") or "default").strip().lower()
    if name not in list_preset_names():
        location = "" if preset else f"{document.locate(('preset',))}: "
        raise ProtocolError(
            f"{location}unknown preset '{name}'. {format_suggestion(name, list_preset_names())}"
        )
    keys = _merge_keys(read_preset(name).keys, keys)
    for setting in settings:
        keys = _apply_setting(keys, setting, document, only)
    keys = _inline_label_tables(keys, document, source)
    try:
        return Protocol.model_validate(keys | {"preset": name}, context=stored)
    except ValidationError as error:
        raise ProtocolError(_format_validation_error(error, document)) from None


def _inline_label_tables(
    keys: dict[str, Any], document: Document, source: ProtocolLike
) -> dict[str, Any]:
    """Replace each `names` path with its table, so that the resolved protocol is self-contained."""
    for side in Side:
        rules = keys.get(side)
        table_path = rules.get("names") if isinstance(rules, dict) else None
        if isinstance(table_path, str | os.PathLike):
            file = None if (side, "names") in document.origins else get_protocol_path(source)
            relative_path = file.parent / table_path if file else Path(table_path)
            table = read_label_table(relative_path if relative_path.exists() else Path(table_path))
            keys = keys | {str(side): keys[side] | {"names": table}}
    return keys


def with_values(protocol: Protocol, section: str, **values: Any) -> Protocol:
    """Return a validated copy of `protocol` with `values` replacing those keys of `section`."""
    current_values = getattr(protocol, section).model_dump(mode="json")
    return with_keys(protocol, **{section: current_values | values})


def with_keys(protocol: Protocol, **keys: Any) -> Protocol:
    """Return a validated copy of `protocol` with `keys` replacing whole top-level keys."""
    # Keys that were never set stay unset, to distinguish defaults from explicit values.
    current_keys = {"structures": None} | protocol.model_dump(mode="json", exclude_unset=True)
    return load_protocol(current_keys | keys, stored=protocol.definitions)


def with_sections(protocol: Protocol, source: ProtocolLike, sections: Collection[str]) -> Protocol:
    """Return `protocol` with its `sections` taken from `source`, a protocol or --set arguments."""
    base, settings = source if isinstance(source, WithSettings) else (source, ())
    other = WithSettings(protocol.to_dict() if base is None else base, settings)
    keys = load_protocol(other, only=sections, stored=protocol.definitions).to_dict()
    return with_keys(protocol, **{section: keys[section] for section in sections})


def _get_non_preset_keys(protocol: Protocol) -> dict[str, Any]:
    """Return the keys set beyond the preset of `protocol`, so that the preset can be replaced."""
    keys = protocol.model_dump(mode="json", exclude_unset=True)
    inherited = load_preset_protocol(protocol.preset).model_dump(mode="json", exclude_unset=True)
    for key, value in inherited.items():
        if isinstance(getattr(protocol, key), Section):
            keys[key] = {k: v for k, v in keys.get(key, {}).items() if (k, v) not in value.items()}
        elif keys.get(key) == value:
            del keys[key]
    return keys


def _merge_keys(base: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """Return `base` overridden by `keys`. Sections merge key by key; other values are replaced."""
    merged = base | keys
    for key, field in Protocol.model_fields.items():
        if isinstance(field.default, Section) and isinstance(keys.get(key) or {}, dict):
            merged[key] = base.get(key, {}) | (keys.get(key) or {})
    return merged


def _format_validation_error(error: ValidationError, document: Document) -> str:
    """Format `error` as one line per distinct problem, each with its location in `document`."""
    problems = error.errors()
    # pydantic also reports a list as too short when its items are bad.
    problems = [
        problem
        for problem in problems
        if problem["type"] != "too_short" or not problem["input"] or len(problems) == 1
    ]
    lines: dict[tuple[str, str], str] = {}
    for problem in problems:
        path = problem["loc"]
        location, cause = document.locate(path), _describe_problem(problem)
        name = ".".join(
            key for key in _trim_key_path(path, problem, document) if isinstance(key, str)
        )
        if f"{location}.".startswith(f"--set {name}."):  # the location already names the key
            name = ""
        lines.setdefault((location, cause), f"{location}: {name + ': ' if name else ''}{cause}")
    return "\n".join(list(lines.values())[:_MAX_LISTED_ERRORS])


def _trim_key_path(path: KeyPath, problem: ErrorDetails, document: Document) -> KeyPath:
    """Drop the trailing keys of `path` that are unknown, missing or omitted by a short form."""
    if problem["type"] in ("extra_forbidden", "missing"):
        return path[:-1]
    while document.lines and len(path) > 1 and path not in document.lines:
        path = path[:-1]
    return path


def _describe_problem(problem: ErrorDetails) -> str:
    """Return the message for one pydantic error, without its location."""
    error_type, path, value = problem["type"], problem["loc"], problem["input"]
    if error_type == "extra_forbidden":
        return f"unknown key '{path[-1]}'. {_suggest_key(path)}"
    if error_type == "missing":
        return f"needs the key '{path[-1]}'."
    if error_type == "value_error":
        return str(problem["ctx"]["error"])
    if error_type == "literal_error":
        choices = re.findall(r"[\w.-]+", str(problem["ctx"]["expected"]).replace(" or ", " "))
        return f"{value!r} is not allowed. {format_suggestion(str(value), choices)}"
    if error_type == "too_short":
        return "is empty. Add an entry or remove the key."
    if error_type in ("model_type", "dict_type"):
        return f"should hold indented 'key: value' lines, not {value!r:.60}."
    value_text = "empty" if value is None else f"{value!r:.60}"
    return f"{problem['msg'].removeprefix('Input ').split(',')[0]}, not {value_text}."


def _suggest_key(path: KeyPath) -> str:
    """Return a hint for the unknown key at `path`: its correct section, or similar key names."""
    section: type[Section] = Protocol
    for key in path[:-1]:
        if key in section.model_fields:
            section = find_section_type(section.model_fields[str(key)].annotation) or section
    if section is Protocol:
        for name, field in Protocol.model_fields.items():
            nested_section = find_section_type(field.annotation)
            if (
                nested_section
                and isinstance(field.default, Section)
                and path[-1] in nested_section.model_fields
            ):
                return f"It belongs under '{name}:', indented."
    return format_suggestion(str(path[-1]), section.model_fields)


def find_section_type(annotation: Any) -> type[Section] | None:
    """Return the `Section` class in the type `annotation`, at any depth, or None."""
    if not get_args(annotation) and isinstance(annotation, type):
        return annotation if issubclass(annotation, Section) else None
    return next(filter(None, map(find_section_type, get_args(annotation))), None)


def _apply_setting(
    keys: dict[str, Any], setting: str, document: Document, only: Collection[str] | None
) -> dict[str, Any]:
    """Return `keys` with the KEY=VALUE `setting` applied, recorded in `document.origins` for errors.

    Raises `ProtocolError` if it is malformed, or if `only` is given and lacks its top-level key.
    """
    name, equals, text = setting.partition("=")
    source = f"--set {name.strip()}"
    path = re.sub(r"\[(\d+)\]", r".\1", name.strip()).split(".")  # gates[0] is gates.0
    if not (equals and all(path)):
        raise ProtocolError(f"Write --set as in surface.tolerance_mm=1, not {setting!r:.80}.")
    if only is not None and path[0] not in only:
        raise ProtocolError(f"{source}: this command reads only {format_list(only)}. Leave it out.")
    value: Any = text.strip()
    if path[0] == METADATA and path[1:]:  # the key may hold dots, and the value is not YAML
        path = [METADATA, ".".join(path[1:])]
    elif not value.startswith("*"):  # a wildcard, which YAML would parse as an alias
        value = parse_yaml(text.encode(errors="surrogateescape"), source, tuple(path)).data
    return _set_nested_value(keys, path, value, source, document, ())


def _set_nested_value(
    data: Any,
    path: list[str],
    value: Any,
    source: str,
    document: Document,
    parent_path: tuple[Any, ...],
) -> Any:
    """Return a copy of `data` with `value` at the key path `path`.

    `parent_path` is the path of `data` within the protocol. `source` names the --set argument, and
    is recorded in `document.origins` for the keys that it sets. Raises `ProtocolError` if `path` has
    an invalid index into a list.
    """
    if not path:
        document.origins[parent_path] = source
        return value
    if parent_path == ("structures",) and isinstance(data, list):
        data = {str(label): label for label in data}
    if (
        len(parent_path) == 2
        and parent_path[0] == "structures"
        and not isinstance(data, dict | None)
    ):
        data = {"reference": data}  # the long form of a structure
    if isinstance(data, list):
        if not (path[0].isdecimal() and (index := int(path[0])) < len(data)):
            raise ProtocolError(
                f"{source}: {parent_path[-1]} is a list of {len(data)}. Set all of it, or an entry by its "
                "number from 0."
            )
        entry = _set_nested_value(
            data[index], path[1:], value, source, document, (*parent_path, index)
        )
        return [*data[:index], entry, *data[index + 1 :]]
    data = data if isinstance(data, dict) else {}
    # A name may hold dots, as hd99.5 does.
    length = next((n for n in range(len(path), 1, -1) if ".".join(path[:n]) in data), 1)
    key = ".".join(path[:length])
    if key not in data:
        document.origins[*parent_path, key] = source
    return data | {
        key: _set_nested_value(
            data.get(key), path[length:], value, source, document, (*parent_path, key)
        )
    }
