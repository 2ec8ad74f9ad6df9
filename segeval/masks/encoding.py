"""Run-length encoding of dense arrays. Each voxel is read once as raw bits, whatever its dtype.

A *slab* is a flat chunk of consecutive voxels. A *change* is a voxel that differs from the previous
one, given by its flat position and its value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segeval.kernels import Ints, IntsOut, Words, WordsOut, kernel

SLAB_BYTES = 1 << 18  # stays in a core's cache between the decompressor and the scan
_BATCH_SIZE = 1 << 18


def iter_value_changes(slabs: Iterable[NDArray[Any]]) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Yield `(positions, values)` batches of the value changes in a stream of flat `slabs`.

    The first voxel counts as a change. Batching lets a caller stop early on a file that is not a
    label map. A slab may be overwritten once the next one is requested.
    """
    positions, bits = np.empty(0, np.int64), np.empty(0, np.uint64)
    current = np.zeros(1, np.uint64)
    count = offset = 0
    dtype: np.dtype[Any] = np.dtype(np.uint8)

    def copy_batch() -> tuple[Ints, NDArray[Any]]:
        return positions[:count].copy(), bits[:count].astype(f"u{dtype.itemsize}").view(dtype)

    for slab in slabs:
        if count + len(slab) + 8 > len(positions):
            if count:
                yield copy_batch()
            count = 0
            capacity = len(slab) + 8 + (_BATCH_SIZE if offset else 0)
            positions, bits = np.empty(capacity, np.int64), np.empty(capacity, np.uint64)
        if not offset:
            dtype = slab.dtype
            # The complement of the first voxel, so that it counts as a change.
            current[0] = ~slab[:1].view(f"u{dtype.itemsize}")[0]
        count = _scan_value_changes(
            _as_words(slab), 8 * dtype.itemsize, offset, current, positions, bits, count
        )
        offset += len(slab)
    if count:
        yield copy_batch()


def _as_words(slab: NDArray[Any]) -> Words:
    """Return `slab` as aligned 64-bit words, padded with its last voxel so that no change is added."""
    if padding := -slab.nbytes % 8:
        slab = np.concatenate([slab, slab[-1:].repeat(padding // slab.itemsize)], dtype=slab.dtype)
    words = slab.view(np.uint64)
    return words if words.flags.aligned else words.copy()


def iter_array_slabs(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield an array's voxels, first axis fastest, copying at most one slab at a time."""
    size = SLAB_BYTES // array.itemsize
    if array.flags.f_contiguous:
        flat = array.ravel(order="F")
        return (flat[start : start + size] for start in range(0, len(flat), size))
    return np.nditer(  # type: ignore[call-overload]
        array, ["external_loop", "buffered"], [["readonly", "contig"]], order="F", buffersize=size
    )


@kernel
def _scan_value_changes(
    words: Words,
    bit_width: int,
    offset: int,
    current: WordsOut,
    positions: IntsOut,
    values: WordsOut,
    count: int,
) -> int:
    """Append the value changes in `words` to `positions` and `values`, and return the new `count`.

    Each word packs `64 // bit_width` voxels (*lanes*), the first in the lowest bits. `offset` is
    the flat position of the first voxel, and `current[0]` carries the previous voxel's value
    between calls. Both outputs need one free entry per lane after the first `count`, because every
    lane of a changed word is written and only then kept or overwritten.
    """
    lanes = 64 // bit_width
    lane_mask = ~np.uint64(0) >> np.uint64(64 - bit_width)
    broadcast_factor = ~np.uint64(0) // lane_mask
    value = current[0]
    i, size = np.uint64(0), np.uint64(len(words))
    one, block = np.uint64(1), np.uint64(16)
    while True:
        # Skip words whose lanes all equal `value`: 16 at a time, which vectorises, then singly.
        unchanged = value * broadcast_factor
        while i + block <= size:
            difference = np.uint64(0)
            for k in range(16):
                difference |= words[i + np.uint64(k)] ^ unchanged
            if difference:
                break
            i += block
        while i < size and words[i] == unchanged:
            i += one
        if i == size:
            break
        word = words[i]
        for lane in range(lanes):
            lane_value = (word >> np.uint64(lane * bit_width)) & lane_mask
            positions[np.uint64(count)] = offset + np.int64(i) * lanes + lane
            values[np.uint64(count)] = lane_value
            count += lane_value != value
            value = lane_value
        i += one
    current[0] = value
    return count
