"""On-disk journal of a run's finished cases, from which the same command resumes.

A record is a `_HEADER`, then two lines of JSON, `[case name, key]` and the `CaseScores`, then the
data of their arrays. The key is the hash of all inputs of those scores. The checksum detects
truncation by a killed run or a full disk; that record and any after it are scored again.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from segeval.files import replace_atomically, translate_write_errors
from segeval.findings import Finding
from segeval.scoring.reference import Grid
from segeval.scoring.scores import (
    CaseDiagnostics,
    CaseScores,
    Confusion,
    EmptyCaseGeometry,
    MaskSelection,
    Rows,
)

_BUFFER_BYTES = 1 << 18
_HEADER = struct.Struct("<QI")  # the size and the CRC-32 of the rest of the record


class _RecordLocation(NamedTuple):
    """A record's key, and its byte range in the file, including the header."""

    key: str
    offset: int
    size: int


class Journal:
    """One model's journal. The file is opened for each access, so many models need no open files."""

    def __init__(self, state_directory: Path) -> None:
        """Index the records of the journal in `state_directory`, creating the file if absent."""
        self._path = state_directory / "journal"
        self._output_directory = state_directory.parent
        self._locations: dict[str, _RecordLocation] = {}
        self._end_offset = 0
        with (
            translate_write_errors(state_directory),
            self._path.open("a+b", _BUFFER_BYTES) as stream,
        ):
            self._scan_records(stream)

    def _scan_records(self, stream: IO[bytes]) -> None:
        """Index the valid records of `stream`, and truncate it at the first corrupt one."""
        file_size = stream.seek(0, 2)
        stream.seek(0)
        with suppress(struct.error, ValueError):
            while self._end_offset < file_size:
                payload = _read_payload(stream, file_size - self._end_offset)
                name, key = json.loads(payload[: payload.index(b"\n")])
                self._index_record(name, key, _HEADER.size + len(payload))
        stream.truncate(self._end_offset)

    def _index_record(self, name: str, key: str, size: int) -> None:
        self._locations[name] = _RecordLocation(key, self._end_offset, size)
        self._end_offset += size

    def get_key(self, name: str) -> str | None:
        """Return the key of the latest record of the case `name`, or None if it has none."""
        return self._locations[name].key if name in self._locations else None

    def iter_scores(self, names: Iterable[str]) -> Iterator[tuple[str, CaseScores]]:
        """Yield each of the cases `names` with the scores in its latest record, which must exist."""
        with (
            translate_write_errors(self._output_directory),
            self._path.open("rb", _BUFFER_BYTES) as stream,
        ):
            for name in sorted(names, key=lambda name: self._locations[name].offset):
                _, offset, size = self._locations[name]
                stream.seek(offset)
                _, text, array_data = _read_payload(stream, size).split(b"\n", 2)
                yield name, _decode_scores(json.loads(text.decode()), array_data)

    def append_record(self, name: str, key: str, scores: CaseScores) -> None:
        """Append the `scores` of the case `name`, whose inputs have the hash `key`."""
        payload = json.dumps([name, key]).encode() + b"\n" + _encode_scores(scores)
        with (
            translate_write_errors(self._output_directory, "Finished cases are kept."),
            self._path.open("ab") as stream,
        ):
            stream.write(_HEADER.pack(len(payload), zlib_ng.crc32(payload)) + payload)
        self._index_record(name, key, _HEADER.size + len(payload))

    def compact_records(self, names: Iterable[str]) -> None:
        """Rewrite the file with only the latest record of each of `names`, to bound its growth.

        The journal must not be used afterwards, since its offsets are stale. On an `OSError`, the
        file is left unchanged and nothing is raised.
        """
        retained = [self._locations[name] for name in names if name in self._locations]
        if sum(location.size for location in retained) < self._end_offset:
            # `stream` is closed before the replacement: Windows cannot replace an open file.
            with (
                suppress(OSError),
                replace_atomically(self._path) as temporary,
                self._path.open("rb") as stream,
                temporary.open("wb") as output_stream,
            ):
                output_stream.writelines(
                    _read_range(stream, offset, size) for _, offset, size in retained
                )


def _read_range(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def _read_payload(stream: IO[bytes], max_size: int) -> bytes:
    """Read the record of at most `max_size` bytes at the position of `stream`, without its header.

    Raises `struct.error` or `ValueError` if it is truncated or corrupt.
    """
    size, checksum = _HEADER.unpack(stream.read(_HEADER.size))
    if _HEADER.size + size > max_size or zlib_ng.crc32(payload := stream.read(size)) != checksum:
        raise ValueError("the journal record is corrupt")
    return payload


def _encode_scores(scores: CaseScores) -> bytes:
    """Return a line of JSON for `scores`, followed by the data of its arrays."""
    array_data = bytearray()

    def encode_value(value: Any) -> Any:
        """Encode an array as `[dtype, shape, offset in array_data]`, and a dataclass as its fields."""
        if not isinstance(value, np.ndarray):
            return vars(value)
        array_data.extend(value.tobytes())
        return [value.dtype.str, value.shape, len(array_data) - value.nbytes]

    text = json.dumps(scores, default=encode_value, separators=(",", ":"), check_circular=False)
    return text.encode() + b"\n" + array_data


def _decode_scores(fields: dict[str, Any], array_data: bytes) -> CaseScores:
    """Rebuild `CaseScores` from its parsed JSON. Only cases that did not fail are recorded."""

    def decode_array(dtype: str, shape: list[int], offset: int) -> Any:
        # A view would be unaligned, and would keep all of `array_data` in memory.
        return np.frombuffer(array_data, dtype, prod(shape), offset).reshape(shape).copy()

    def decode_rows(rows: dict[str, Any]) -> Rows:
        return Rows(
            rows["structures"],
            decode_array(*rows["statuses"]),
            decode_array(*rows["values"]),
            {name: decode_array(*samples) for name, samples in rows["samples"].items()},
        )

    grid, empty_geometry, confusion = fields["grid"], fields["empty_geometry"], fields["confusion"]
    fields |= {
        "rows": decode_rows(fields["rows"]),
        "grid": Grid(**grid | {key: tuple(grid[key]) for key in ("shape", "spacing")}),
        "empty_geometry": empty_geometry
        and EmptyCaseGeometry(**empty_geometry | {"axes": tuple(empty_geometry["axes"])}),
        "confusion": confusion
        and Confusion(decode_array(*confusion["entries"]), confusion["classes"]),
        "lesions": {name: decode_array(*rows) for name, rows in fields["lesions"].items()},
        "sweep": {
            float(threshold): decode_rows(rows) for threshold, rows in fields["sweep"].items()
        },
        "raters": {name: decode_rows(rows) for name, rows in fields["raters"].items()},
        "diagnostics": fields["diagnostics"] and CaseDiagnostics(**fields["diagnostics"]),
        "matches": fields["matches"] and MaskSelection(**fields["matches"]),
        "findings": [Finding(*finding) for finding in fields["findings"]],
    }
    return CaseScores(**fields)
