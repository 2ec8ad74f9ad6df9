"""Protocol keys by dotted name and by `Part`."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic.fields import FieldInfo

from segeval.metrics.metric import Metric
from segeval.metrics.registry import list_documented_metrics
from segeval.protocol.model import Protocol
from segeval.section import Part, Section

# These keys affect every metric, even if they also match the patterns of some intermediate.
_ROW_DEFINING_KEYS = (
    "geometry.*",
    "empty.both",
    "ignore_label",
    "include_background",
    "*.reference",
    "*.erase_voxels",
)


def get_field_part(field: FieldInfo, inherited: Part) -> Part:
    """Return the `Part` with which `field` is annotated, or else `inherited`."""
    return next(
        (annotation for annotation in field.metadata if isinstance(annotation, Part)), inherited
    )


def flatten_keys(protocol: Protocol, *parts: Part) -> dict[str, Any]:
    """Map the dotted keys of `protocol` that belong to `parts` to their values, omitting None."""
    return {
        key: value for key, value, part in _walk_section(protocol, "", Part.TEST) if part in parts
    }


def _walk_section(
    section: Section, prefix: str, inherited: Part
) -> Iterator[tuple[str, Any, Part]]:
    """Yield `(prefix + dotted key, value, part)` for each leaf of `section` that is not None."""
    for name, field in type(section).model_fields.items():
        value, part = getattr(section, name), get_field_part(field, inherited)
        if isinstance(value, Section):
            yield from _walk_section(value, f"{prefix}{name}.", part)
        elif name == "structures":
            for structure_name, structure in (value or {}).items():
                yield from _walk_section(structure, f"structures.{structure_name}.", part)
        elif value is not None:
            yield prefix + name, list(value) if isinstance(value, tuple) else value, part


def matches_any_pattern(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _get_declared_keys(metrics: Iterable[Metric]) -> set[str]:
    """Return the key patterns that the intermediates of `metrics` declare."""
    return {
        key
        for metric in metrics
        for intermediate in metric.needs or ()
        for key in intermediate.keys
    }


def select_defining_keys(protocol: Protocol, metrics: Collection[Metric]) -> dict[str, Any]:
    """Return the `Part.TEST` keys that can affect one of `metrics`.

    A key is omitted only if some intermediate declares it and no intermediate of `metrics` does.
    """
    required_patterns = _get_declared_keys(metrics)
    declared_patterns = _get_declared_keys(list_documented_metrics())
    if any(metric.needs is None for metric in metrics):
        declared_patterns = set()
    return {
        key: value
        for key, value in flatten_keys(protocol, Part.TEST).items()
        if key != "metrics"
        and (
            matches_any_pattern(key, [*required_patterns, *_ROW_DEFINING_KEYS])
            or not matches_any_pattern(key, declared_patterns)
        )
    }


def compute_scoring_hash(protocol: Protocol) -> str:
    """Hash everything that determines a case's scores, including the source of plug-in metrics."""
    keys = flatten_keys(protocol, Part.TEST, Part.MODEL)
    keys.pop("prior_processing", None)  # free text
    sources = [
        (metric.source, metric.source_files_digest) for metric in protocol.definitions.values()
    ]
    return hashlib.sha256(ascii((keys, sources)).encode()).hexdigest()


def describe_key_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Return "key (first value against second value)" for each key whose values differ.

    A structure's key that only repeats the other side's protocol-wide value is omitted, unless
    nothing else differs.
    """

    def get_effective_value(keys: Mapping[str, Any], key: str) -> Any:
        return keys.get(key, keys.get(re.sub(r"^structures\..+\.(?=\w+\.\w+$)", "", key)))

    differing_keys = [key for key in {**first, **second} if first.get(key) != second.get(key)]
    effective_keys = [
        key
        for key in differing_keys
        if get_effective_value(first, key) != get_effective_value(second, key)
    ]
    return [
        f"{key} ({first.get(key, 'unset')} against {second.get(key, 'unset')})"
        for key in effective_keys or differing_keys
    ]
