"""On-disk cache of the references' run-length encoded masks and surfaces.

An entry is one file that is replaced atomically and ends in its checksum, so concurrent runs need
no lock, and a corrupt entry is recomputed. It holds, in order: the header's length (8 bytes), the
JSON header, the int64 run edges of all masks and surfaces, the uint8 surface codes, and a CRC-32.
The arrays are uncompressed, so that loading them makes no copy.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path
from zlib_ng import zlib_ng

from segeval.files import replace_atomically
from segeval.findings import Finding
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Segmentation
from segeval.metrics.intermediates import SURFACE_KEYS
from segeval.protocol.model import Protocol
from segeval.scoring.reference import Reference
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.surfaces.surface import Surface
from segeval.version import get_engine_version

MAX_BYTES = 2 << 30
_SUFFIX = ".reference"
_TEXT_FIELDS = ("names", "stored_names", "unusable")


@dataclass(frozen=True)
class ReferenceCache:
    """A directory of cached references, with least-recently-used eviction above `max_bytes`."""

    directory: Path
    max_bytes: int = MAX_BYTES

    @classmethod
    def from_directory(cls, cache_dir: Path | None) -> ReferenceCache | None:
        """Return the cache under `cache_dir`, SEGEVAL_CACHE_DIR or the user's cache directory.

        Returns None if neither is set and the user has no home directory, as in a container.
        """
        root = cache_dir or os.environ.get("SEGEVAL_CACHE_DIR")
        if not root:
            try:
                root = user_cache_path("segeval")
            except RuntimeError:
                return None
            if not root.is_absolute():  # older platformdirs leave the ~ in place
                return None
        return cls(Path(root).absolute() / "references")

    @staticmethod
    def compute_key(
        content_hash: str, geometry: Geometry, resolved_protocol: ResolvedProtocol
    ) -> str:
        """Return the SHA-256 of a reference's `content_hash`, its `geometry` and its read settings."""
        protocol = resolved_protocol.protocol
        key_parts = (
            content_hash,
            _geometry_to_dict(geometry),  # for DICOM, it can come from another file
            get_engine_version(),
            # These decide how a file is read, and whether it is rejected.
            resolved_protocol.reference_hash,
            protocol.reference.raters and resolved_protocol.reference_names,
            (protocol.prediction.channels, protocol.geometry.spacing),
            [attrgetter(key)(protocol) for key in SURFACE_KEYS],
        )
        return hashlib.sha256(repr(key_parts).encode()).hexdigest()

    def load(self, key: str, protocol: Protocol) -> Reference | None:
        """Return the entry `key` bound to `protocol`, or None if it is absent, corrupt or untrusted."""
        path = self.directory / (key + _SUFFIX)
        try:
            content = memoryview(path.read_bytes()) if self._is_private() else None
        except OSError:
            return None
        if content is None or _compute_checksum(key, [content[:-4]]) != content[-4:]:
            return None
        with suppress(OSError):
            path.touch()
        return _decode_reference(content, protocol)

    def store(self, key: str, reference: Reference) -> None:
        """Write `reference` as the entry `key`. Do nothing if it is too large or writing fails."""
        parts = _encode_reference(reference)
        if sum(part.nbytes for part in parts) > self.max_bytes:
            return
        with suppress(OSError):
            self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            if self._is_private():
                with replace_atomically(self.directory / (key + _SUFFIX)) as temporary:
                    temporary.touch(mode=0o600)
                    with temporary.open("wb") as stream:
                        stream.writelines([*parts, _compute_checksum(key, parts)])

    def list_entries(self) -> dict[Path, os.stat_result]:
        """Return the `stat` result of each entry, by path."""
        stats = {}
        for path in self.directory.glob(f"*{_SUFFIX}") if os.path.isdir(self.directory) else ():  # noqa: PTH112
            with suppress(OSError):  # another run may be pruning
                stats[path] = path.stat()
        return stats

    def prune(self, max_bytes: int | None = None) -> None:
        """Evict the least recently used entries until the rest fit `max_bytes` (default: the cache's)."""
        remaining_bytes = self.max_bytes if max_bytes is None else max_bytes
        for path, stat in sorted(self.list_entries().items(), key=lambda entry: -entry[1].st_mtime):
            remaining_bytes -= max(stat.st_size, 1)
            if remaining_bytes < 0:
                with suppress(OSError):
                    path.unlink()

    def _is_private(self) -> bool:
        """Return True if only this user can write entries. Any writer could forge scores."""
        stat = self.directory.stat()
        return os.name != "posix" or (stat.st_uid == os.getuid() and not stat.st_mode & 0o022)


def _geometry_to_dict(geometry: Geometry) -> dict[str, Any]:
    return {**vars(geometry), "affine": geometry.affine.tolist()}


def _compute_checksum(key: str, parts: list[memoryview]) -> bytes:
    """Return the 4-byte CRC-32 of `key` followed by `parts`."""
    checksum = zlib_ng.crc32(key.encode())  # so that a renamed entry fails the check
    for part in parts:
        checksum = zlib_ng.crc32(part, checksum)
    return checksum.to_bytes(4)


def _encode_reference(reference: Reference) -> list[memoryview]:
    """Return the buffers of the entry for `reference`, in file order and without the checksum."""
    segmentation, geometry = reference.segmentation, reference.segmentation.geometry
    arrays = [
        *(mask.edges for mask in segmentation.masks.values()),
        *(surface.points.edges for surface in reference.surfaces.values()),
    ]
    code_arrays = [surface.codes for surface in reference.surfaces.values()]
    header = {
        "geometry": _geometry_to_dict(geometry),
        "findings": segmentation.findings,
        "flags": {key: getattr(segmentation, key) for key in ("may_overlap", "omits_unannotated")},
        "texts": {key: list(getattr(segmentation, key).items()) for key in _TEXT_FIELDS},
        "spacing": reference.spacing,
        "labels": list(segmentation.masks),
        "surfaces": list(reference.surfaces),
        "lengths": [len(array) for array in arrays],
        "code_lengths": [len(array) for array in code_arrays],
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # keeps the arrays aligned
    return [
        memoryview(len(text).to_bytes(8) + text),
        *(a.data for a in arrays),
        *(c.data for c in code_arrays),
    ]


def _decode_reference(content: memoryview, protocol: Protocol) -> Reference:
    """Rebuild a reference from a whole entry. Its arrays are read-only views of `content`."""
    arrays_offset = 8 + int.from_bytes(content[:8])
    header = json.loads(bytes(content[8:arrays_offset]))
    codes_offset = arrays_offset + 8 * sum(header["lengths"])
    arrays = _split_by_lengths(
        np.frombuffer(content[arrays_offset:codes_offset], np.int64), header["lengths"]
    )
    code_arrays = _split_by_lengths(
        np.frombuffer(content[codes_offset:-4], np.uint8), header["code_lengths"]
    )
    masks = {label: Mask(next(arrays)) for label in header["labels"]}
    surfaces = {
        tuple(key): Surface(Mask(next(arrays)), next(code_arrays)) for key in header["surfaces"]
    }
    fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in header["geometry"].items()}
    geometry = Geometry(**fields | {"affine": np.array(fields["affine"])})
    texts: Any = {key: dict(entries) for key, entries in header["texts"].items()}
    findings = tuple(Finding(*finding) for finding in header["findings"])
    return Reference(
        Segmentation(geometry, masks, findings, **texts, **header["flags"]),
        tuple(header["spacing"]),
        protocol,
        surfaces,
        is_cached=True,
    )


def _split_by_lengths(array: NDArray[Any], lengths: list[int]) -> Iterator[NDArray[Any]]:
    return iter(np.split(array, np.cumsum(lengths, dtype=int)))
