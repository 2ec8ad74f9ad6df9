"""JSON serialization of typed results. No other module depends on the dictionary layout."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from functools import cache
from math import inf, isfinite
from typing import Any, NotRequired, TypedDict, TypeVar, cast

from pydantic import TypeAdapter

from segeval.aggregation.summary import Statistics, Verdict
from segeval.findings import Finding
from segeval.metrics import intermediates
from segeval.metrics.metric import Metric
from segeval.metrics.registry import find_metric
from segeval.protocol.loading import load_protocol
from segeval.protocol.model import Protocol
from segeval.protocol.preset_files import find_preset_overrides

Document = TypeVar("Document")
_SCALARS = {float, int, str, bool, type(None)}
_FIRST_KEYS = ("format_version", "complete", "cases")
_PLUGIN_FIELDS = ("formula", "better", "unit", "is_distance", "is_cohort", "source")


class PluginEntry(TypedDict):
    """The stored declaration of a plug-in metric."""

    formula: str
    better: str
    unit: str
    is_distance: bool
    is_cohort: bool
    source: str
    requires_reference: NotRequired[bool]
    range: tuple[float | None, float | None]  # None for an infinite bound
    needs: list[str] | None  # names of intermediates


class ProtocolDetails(TypedDict):
    """The keys that `encode_document` adds after a document's `protocol`."""

    preset_overrides: NotRequired[dict[str, Any]]
    plugins: NotRequired[dict[str, PluginEntry]]


def encode_document(
    document: Any, redact: Callable[[Finding], Finding] | None = None
) -> dict[str, Any]:
    """Return the JSON form of `document`: a `Summary`, a `Comparison` or an `Agreement`.

    `redact` is applied to each finding, to remove local paths.
    """
    if redact:
        document = replace(document, findings=list(map(redact, document.findings)))
    encoded: dict[str, Any] = {}
    for key, value in _to_json_value(document).items():
        encoded[key] = value
        if key == "protocol":
            encoded |= _encode_protocol_details(document.protocol)
    return {key: encoded[key] for key in _FIRST_KEYS if key in encoded} | encoded


def decode_document(document_type: type[Document], encoded: dict[str, Any]) -> Document:
    """Rebuild a `document_type` from the output of `encode_document`.

    Raises ValueError, LookupError or TypeError if `encoded` is malformed.
    """
    stored_metrics = {
        name: _decode_metric(name, entry) for name, entry in encoded.get("plugins", {}).items()
    }
    typed = encoded | {
        "protocol": load_protocol({"structures": None} | encoded["protocol"], stored=stored_metrics)
    }
    if "gates" in encoded and "complete" not in encoded["gates"]:  # from an earlier version
        misreadings = {*encoded.get("suspected_misreadings", ())} - {
            *typed["protocol"].accept_findings
        }
        is_complete = encoded["complete"] and "left_out" not in encoded["cases"] and not misreadings
        typed["gates"] = encoded["gates"] | {"complete": is_complete}
    return _build_adapter(cast(Hashable, document_type)).validate_python(typed)


@cache
def _build_adapter(document_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(document_type)


def _to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types, omitting optional dataclass fields that are None."""
    value_type: Any = type(value)
    if value_type in _SCALARS:
        return value
    if value_type is dict:
        return {str(k): v if type(v) in _SCALARS else _to_json_value(v) for k, v in value.items()}
    if value_type in (list, tuple):
        return [v if type(v) in _SCALARS else _to_json_value(v) for v in value]
    if isinstance(value, Statistics):  # fast path: most of a summary consists of these
        return vars(value) | {"ci95": list(value.ci95)}
    if isinstance(value, Protocol | Verdict | Finding):
        return value.to_dict()
    optional = _get_optional_fields(value_type)
    return {
        k: _to_json_value(v) for k, v in vars(value).items() if v is not None or k not in optional
    }


@cache
def _get_optional_fields(dataclass_type: Any) -> set[str]:
    """Return the names of the fields of `dataclass_type` whose default is None."""
    return {field.name for field in fields(dataclass_type) if field.default is None}


def _encode_protocol_details(protocol: Protocol) -> dict[str, Any]:
    """Return the nonempty `preset_overrides` and `plugins` entries for `protocol`."""
    plugins = {
        name: {
            **{key: getattr(metric, key) for key in _PLUGIN_FIELDS},
            **({"requires_reference": True} if metric.requires_reference else {}),
            "range": [bound if isfinite(bound) else None for bound in metric.range],
            "needs": None
            if metric.needs is None
            else [intermediate.name for intermediate in metric.needs],
        }
        for name, metric in protocol.definitions.items()
        if metric.source
    }
    parts = {"preset_overrides": find_preset_overrides(protocol), "plugins": plugins}
    return {key: part for key, part in parts.items() if part}


def _decode_metric(name: str, entry: dict[str, Any]) -> Metric:
    """Return the loaded plug-in if its source matches `entry`, else a `Metric` built from `entry`."""
    if (loaded := find_metric(name)) and loaded.source == entry["source"]:
        return loaded
    (low, high), intermediate_names = entry["range"], entry["needs"]
    are_known = intermediate_names is not None and all(
        intermediate_name in intermediates.BY_NAME for intermediate_name in intermediate_names
    )
    return Metric(
        name=name,
        requires_reference=entry.get("requires_reference", False),
        range=(-inf if low is None else low, inf if high is None else high),
        needs=tuple(
            intermediates.BY_NAME[intermediate_name] for intermediate_name in intermediate_names
        )
        if are_known
        else None,
        **{key: entry[key] for key in _PLUGIN_FIELDS},
    )
