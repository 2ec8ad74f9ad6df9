"""Reading stored voxels from a stream, slab by slab and to its end."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
from zlib_ng import gzip_ng, zlib_ng

from segeval.errors import InputError
from segeval.files import open_binary, read_small_file
from segeval.io.image import Slabs
from segeval.masks.encoding import SLAB_BYTES

CORRUPTION_ERRORS: tuple[Any, ...] = (
    EOFError,
    gzip_ng.BadGzipFile,
    zlib_ng.error,
    zlib.error,
    BadZipFile,
)
MAX_PADDING_BYTES = 1 << 16
MAX_TEXT_HEADER_BYTES = 1 << 22


def open_stream(path: Path) -> IO[bytes]:
    """Open `path` for binary reading, decompressing it if its name ends in .gz or .mgz."""
    if not path.name.lower().endswith((".gz", ".mgz")):
        return open_binary(path)
    if (compressed := read_small_file(path)) is None:
        return gzip_ng.open(path)
    content = _inflate_small_file(compressed)
    return gzip_ng.open(io.BytesIO(compressed)) if content is None else io.BytesIO(content)


@lru_cache(maxsize=64)  # the headers of a batch of small cases are read before its voxels
def _inflate_small_file(compressed: bytes) -> bytes | None:
    """Return the content of an intact, single-member gzip file of at most one slab, else None.

    A stream reads every other file, and reports its errors.
    """
    if int.from_bytes(compressed[-4:], "little") > SLAB_BYTES:  # the size in the trailer
        return None
    inflater = zlib_ng.decompressobj(zlib_ng.MAX_WBITS | 16)
    try:
        content = inflater.decompress(compressed, SLAB_BYTES + 1)
    except CORRUPTION_ERRORS:
        return None
    return content if inflater.eof and not inflater.unused_data else None


def stream_slabs(stream: Any, dtype: np.dtype[Any], count: int, *, trailer_bytes: int = 0) -> Slabs:
    """Yield `count` values of `dtype` in 1-D slabs, then read to the end to verify the checksum.

    The values may be followed by `trailer_bytes` of any content, and then only by padding.

    Raises `InputError` if `stream` is truncated or has extra data.
    """
    remaining = count * dtype.itemsize
    while remaining:
        requested_bytes = min(remaining, SLAB_BYTES)
        # Not readinto, which for gzip reads and then copies.
        if len(slab := stream.read(requested_bytes)) < requested_bytes:
            raise InputError(
                f"is truncated: it holds fewer voxels than the {count:,} in its header. Copy it again."
            )
        remaining -= len(slab)
        yield np.frombuffer(slab, dtype)
    padding = stream.read(MAX_PADDING_BYTES + trailer_bytes + 1)[trailer_bytes:]
    if len(padding) > MAX_PADDING_BYTES or padding.strip(b"\0\r\n"):
        raise InputError("holds more data than its header says, so it is damaged. Export it again.")


def deinterleave_channels(read_slabs: Callable[[], Slabs], channel_count: int) -> Slabs:
    """Yield interleaved values channel by channel. `read_slabs` is called once per channel."""
    for channel in range(channel_count):
        position = 0
        for slab in read_slabs():
            if len(part := slab[(channel - position) % channel_count :: channel_count]):
                yield part.copy()
            position += len(slab)


def skip_header(stream: IO[bytes], header_bytes: int, data_bytes: int) -> None:
    """Skip `header_bytes` of `stream` or, if that is -1, seek to its last `data_bytes`."""
    start, size = stream.tell(), os.fstat(stream.fileno()).st_size
    stream.seek(
        max(size - data_bytes, start)
        if header_bytes == -1
        else min(start + max(header_bytes, 0), size)
    )


class ZlibStream:
    """A reader that inflates a zlib stream on demand.

    The standard library has one only for gzip.
    """

    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        self._inflater = zlib_ng.decompressobj(zlib_ng.MAX_WBITS | 32)

    def read(self, size: int) -> bytes:
        """Return `size` decompressed bytes, or fewer at the end. Raises `EOFError` if truncated."""
        parts = []
        while size and not self._inflater.eof:
            pending = self._inflater.unconsumed_tail or self._compressed.read(1 << 14)
            parts.append(self._inflater.decompress(pending, size))
            if not (pending or parts[-1]):
                raise EOFError("the compressed data ends before its checksum")
            size -= len(parts[-1])
        return b"".join(parts)


def resolve_data_file(header: Path, name: str) -> Path:
    """Return the data file `name` next to `header`.

    Other locations raise `InputError`, so that a submission cannot point at the references.
    """
    name = name.removeprefix("./").removeprefix(".\\")
    if Path(name).name != name or name.upper() == "LIST" or "%" in name or "\0" in name:
        raise InputError(
            f"names the data file {name!r:.80}, but only one file in the header's directory is "
            "supported. Save it as a single file."
        )
    if not (path := header.with_name(name)).is_file():
        raise InputError(
            f"names the data file {name}, which is not in its directory. Copy both files."
        )
    return path
