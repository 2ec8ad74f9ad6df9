"""YAML parsing with line numbers, and YAML formatting."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from segeval.errors import ProtocolError
from segeval.protocol.metadata import METADATA

KeyPath: TypeAlias = tuple[str | int, ...]

MAX_BYTES = 1 << 19
MAX_DEPTH = 16
MAX_VALUES = 100_000  # after aliases are expanded


@dataclass
class Document:
    """Parsed YAML `data` with the line number of each key. `source` names it in error messages."""

    source: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)  # the --set argument that set a key

    def locate(self, path: KeyPath) -> str:
        """Return the origin, or the source and line number, of the longest known prefix of `path`."""
        prefixes = [path[:length] for length in range(len(path), 0, -1)]
        if origin := next(filter(None, map(self.origins.get, prefixes)), None):
            return origin
        line = next(filter(None, map(self.lines.get, prefixes)), None)
        return f"{self.source}, line {line}" if line else self.source


def read_yaml(path: Path) -> Document:
    """Parse the YAML file `path`. Raises `ProtocolError` if it is unreadable, invalid or too large."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ProtocolError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes, source: str, root_path: KeyPath = ()) -> Document:
    """Parse `content`, which is the value at the key path `root_path` of a protocol.

    Raises `ProtocolError`, naming `source`, if it is invalid or exceeds a limit.
    """
    if len(content) > MAX_BYTES:
        raise ProtocolError(f"{source}: is over {MAX_BYTES >> 10} KiB, too large for a protocol.")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    document = Document(source)
    try:
        root = yaml.compose(content)
        document.data = (
            None if root is None else _NodeConverter(yaml, document).convert_node(root, root_path)
        )
    except MaxDepthExceededError:
        raise ProtocolError(
            f"{source}: is nested more than {MAX_DEPTH} deep. Flatten it."
        ) from None
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ProtocolError(
            f"{source}, line {line}: is not valid YAML: {cause}. Indent with spaces (no tabs or "
            "non-breaking ones), write 'key: value', and quote text that starts with a symbol."
        ) from None
    except (YAMLError, AssertionError):  # ruamel asserts on an unknown %YAML version
        raise ProtocolError(f"{source}: is not YAML text in UTF-8. Save it as UTF-8.") from None
    return document


@dataclass
class _NodeConverter:
    """Converter of YAML nodes to Python data. Keys stay strings, so a structure 007 keeps its name."""

    yaml: YAML
    document: Document
    value_count: int = 0

    def convert_node(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        """Return the data of `node`, which is at key path `path`, and record its keys' line numbers.

        Timestamps and the values of `metadata` stay strings. Raises `ProtocolError` for an invalid
        scalar, or beyond `MAX_VALUES` values or `MAX_DEPTH` levels.
        """
        self.value_count += 1
        if self.value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._build_error(
                node,
                f"its aliases expand beyond {MAX_VALUES:,} values or {MAX_DEPTH} levels. Remove them.",
            )
        if isinstance(node, MappingNode):
            return self._convert_mapping(node, path, depth + 1)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self.document.lines[*path, index] = item.start_mark.line + 1
            return [
                self.convert_node(item, (*path, i), depth + 1) for i, item in enumerate(node.value)
            ]
        if str(node.tag).endswith(":timestamp") or (len(path) == 2 and path[0] == METADATA):
            return node.value
        try:
            return self.yaml.constructor.construct_object(node, deep=True)
        except (ValueError, LookupError):
            raise self._build_error(node, f"{node.value[:40]!r} is not a usable value.") from None

    def _convert_mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        """Return `node` as a dict with `<<` merged. Reject a duplicate or non-scalar key.

        Records the line of each key in `document.lines`.
        """
        data: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._build_error(key, "a key must be a name, not a list or a mapping.")
            if key.value in lines:
                first_line = lines[key.value]
                raise self._build_error(
                    key, f"duplicate key '{key.value}', first on line {first_line}. Keep one."
                )
            lines[key.value] = self.document.lines[*path, key.value] = key.start_mark.line + 1
            if key.value == "<<" and isinstance(value, MappingNode):
                data = self.convert_node(value, path, depth) | data
            else:
                data[key.value] = self.convert_node(value, (*path, key.value), depth)
        return data

    def _build_error(self, node: Node, message: str) -> ProtocolError:
        return ProtocolError(f"{self.document.source}, line {node.start_mark.line + 1}: {message}")


class _Representer(SafeRepresenter):
    """YAML representer with block-style mappings and flow-style flat lists."""

    def represent_list(self, data: list[Any]) -> Any:
        is_flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)

    def represent_float(self, data: float) -> Any:
        # YAML 1.1 parsers read 1e-06 as a string.
        text = np.format_float_positional(data, trim="0")
        return self.represent_scalar("tag:yaml.org,2002:float", text)


_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(float, _Representer.represent_float)


def format_yaml(data: Any) -> str:
    """Return `data` as YAML text, preserving the order of keys."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.width = 100
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(data, stream)
    return stream.getvalue()
