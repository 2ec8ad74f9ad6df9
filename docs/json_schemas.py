"""Derive the JSON Schema of each command's `--json` output from the types in the source.

pydantic's generator would describe a named tuple as an array and allow undeclared keys, and its
output changes between releases. Here, `Annotated[dict, T]` stands for the JSON form of `T`.
"""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NotRequired,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from pydantic import PlainSerializer

from segeval.aggregation.summary import Summary, Verdict
from segeval.analysis.error_summary import ErrorSummary
from segeval.analysis.explanation import Explanation
from segeval.auditing.outcome import AuditSummary
from segeval.auditing.review import ReviewRow
from segeval.cli.cache import CacheState
from segeval.cli.presets import PresetEntry
from segeval.findings import Finding
from segeval.protocol.model import Protocol
from segeval.results.exports import ChallengeMetrics
from segeval.results.studies import Agreement, Comparison
from segeval.section import Section, SparseSection
from segeval.storage.codec import ProtocolDetails
from segeval.tuning.applying import Applied
from segeval.tuning.outcome import TuningSummary

SCHEMAS = Path(__file__).parent / "schemas"
OUTPUT_TYPES = {
    "run": Summary | dict[str, Summary],
    "check": list[Finding],
    "gate": Verdict,
    "compare": Comparison,
    "agreement": Agreement,
    "explain": Explanation,
    "diagnose": ErrorSummary,
    "tune": TuningSummary,
    "apply": Applied,
    "audit": AuditSummary,
    "challenge": ChallengeMetrics,
    "cache": CacheState,
    "presets": PresetEntry | list[PresetEntry],
}
_PROTOCOL_DETAILS = get_type_hints(ProtocolDetails, include_extras=True)
_STUDY_KEYS = _PROTOCOL_DETAILS | {"written_by": NotRequired[str]}
# The keys that a type's encoder adds to its fields or replaces.
ENCODER_KEYS = {
    Summary: _PROTOCOL_DETAILS,
    Comparison: _STUDY_KEYS,
    Agreement: _STUDY_KEYS,
    Protocol: {
        key: NotRequired[Protocol.model_fields[key].annotation]
        for key in ("structures", "metadata")
    },
    TuningSummary: {"protocol": dict[str, Any], "findings": list[Finding]},
    Applied: {"complete": bool},
    AuditSummary: {"rows": NotRequired[list[ReviewRow]]},
    ReviewRow: {"rank": int},
}
SCALAR_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def get_key_types(record_type):
    """Map each key of the JSON form of `record_type` to its type, in `NotRequired` if it is optional."""
    hints, optional_keys = get_type_hints(record_type, include_extras=True), ()
    if issubclass(record_type, Section):
        hints = {key: hints[key] for key in record_type.model_fields}
        if issubclass(record_type, SparseSection):
            optional_keys = [k for k, f in record_type.model_fields.items() if f.default is None]
    elif is_dataclass(record_type):
        optional_keys = [field.name for field in fields(record_type) if field.default is None]
    elif not (is_typeddict(record_type) or hasattr(record_type, "_fields")):
        raise TypeError(f"{record_type} has no known JSON form")
    hints |= {key: NotRequired[hints[key]] for key in optional_keys}
    return hints | ENCODER_KEYS.get(record_type, {})


def merge_alternatives(schemas):
    """Return a schema that accepts any of `schemas`, as a list of types where that suffices."""
    scalars = [schema["type"] for schema in schemas if schema.keys() == {"type"}]
    names = [name for types in scalars for name in ([types] if isinstance(types, str) else types)]
    others = [schema for schema in schemas if schema.keys() != {"type"}]
    if names:
        others.append({"type": list(dict.fromkeys(names)) if names[1:] else names[0]})
    return {"anyOf": others} if others[1:] else others[0]


def convert_type(annotation, definitions):
    """Return the schema of the type `annotation`, and add its record types to `definitions`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return {}
    if origin is Annotated:
        encoded_type = arguments[0]
        for marker in arguments[1:]:
            if isinstance(marker, PlainSerializer):
                encoded_type = get_type_hints(marker.func)["return"]
            elif isinstance(marker, type | UnionType):
                encoded_type = marker
        return convert_type(encoded_type, definitions)
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin:
        parts = [convert_type(part, definitions) for part in arguments if part is not ...]
        if origin is NotRequired:
            return parts[0]
        if origin in (Union, UnionType):
            return merge_alternatives(parts)
        if origin is tuple and ... not in arguments:
            return {"type": "array", "prefixItems": parts, "minItems": len(parts), "items": False}
        if parts[1:]:  # a mapping
            return {"type": "object", "additionalProperties": parts[1]}
        return {"type": "array", "items": parts[0]}
    if annotation in SCALAR_TYPES:
        return {"type": SCALAR_TYPES[annotation]}
    if issubclass(annotation, Enum):
        return {"enum": [member.value for member in annotation]}
    key_types = get_key_types(annotation)
    definition = {
        "type": "object",
        "properties": {key: convert_type(hint, definitions) for key, hint in key_types.items()},
        "required": [key for key, hint in key_types.items() if get_origin(hint) is not NotRequired],
        "additionalProperties": False,
    }
    name = annotation.__name__
    assert definitions.setdefault(name, definition) == definition, f"two types are named {name}"
    return {"$ref": f"#/$defs/{name}"}


def render_schema(command):
    """Return the text of the schema of `command`, with one line per definition."""
    definitions = {}
    header = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"segeval {command} --json",
        **convert_type(OUTPUT_TYPES[command], definitions),
    }
    header_lines, definition_lines = (
        ",\n".join(f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in entries)
        for entries in (header.items(), sorted(definitions.items()))
    )
    return f'{{\n{header_lines},\n"$defs":{{\n{definition_lines}\n}}}}\n'


def write_schemas():
    SCHEMAS.mkdir(exist_ok=True)
    for command in OUTPUT_TYPES:
        (SCHEMAS / f"{command}.json").write_text(render_schema(command), "utf-8")
