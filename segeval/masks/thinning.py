"""The skeleton of a 3-D mask, by the thinning of Lee, Kashyap and Chu (1994).

The result depends on the order of deletion, which is that of scikit-image's `skeletonize`.

The mask's bounding box, padded with background, is packed into 64-bit *words* along z, in C order.
Bits 1 to 62 of a word are its own voxels, and bits 0 and 63 are copies of the adjacent voxels of the
previous and the next word. A *neighbourhood* is 27 bits: the voxel at the offset `(dx, dy, dz)`,
each from 0 to 2, is bit `9 * dx + 3 * dy + dz`. The centre's bit is always clear.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from segeval.kernels import Ints, IntsOut, helper, kernel
from segeval.masks.mask import Mask, pack_key, unpack_keys

_WORD_VOXELS = 62
_INTERIOR_BITS = (1 << 63) - 2
# The powers of two below 2⁶³ have distinct remainders modulo 67.
_BIT_INDEX_BY_REMAINDER = np.zeros(67, np.int64)
_BIT_INDEX_BY_REMAINDER[[pow(2, bit, 67) for bit in range(63)]] = range(63)

_CENTRE = 1 << 13
# The neighbourhood bits with dx, dy and dz equal to 1.
_MIDDLE_X, _MIDDLE_Y, _MIDDLE_Z = 0o000_777_000, 0o070_070_070, 0o222_222_222
_EDGE_NEIGHBOURS = 0o252_505_252

# Flags of a neighbourhood. A candidate is connected, is no end point and keeps the Euler number.
_IS_CONNECTED, _IS_CANDIDATE = 1, 2
_CACHE_BITS = 14


def thin_mask(mask: Mask) -> Mask:
    """Return the skeleton of the non-empty `mask`. It is empty for some shapes with even sides."""
    lower, upper = mask.bounds
    nx, ny, nz = np.subtract(upper, lower).tolist()
    shape = nx + 2, ny + 2, nz // _WORD_VOXELS + 1  # a row ends with at least one background bit
    x_stride, y_stride = shape[1] * shape[2], shape[2]
    origin = pack_key(lower[0] - 1, lower[1] - 1, lower[2])
    words = np.zeros(shape[0] * x_stride, np.int64)
    _pack_runs(*unpack_keys(mask.edges - origin), x_stride, y_stride, words)
    occupied = np.flatnonzero(words & _INTERIOR_BITS)
    # A word offset and a bit offset for each of -y, +y, +z, -z, +x and -x.
    directions = [(-y_stride, 0), (y_stride, 0), (0, 1), (0, -1), (x_stride, 0), (-x_stride, 0)]
    count = _thin_words(
        words, occupied, np.ravel(directions[: 4 if nx == 1 else 6]), x_stride, y_stride,
        np.empty(2 * len(occupied), np.int64), np.full(1 << _CACHE_BITS, -1, np.int64),
    )  # fmt: skip
    occupied = occupied[:count]
    bits = np.unpackbits((words[occupied] & _INTERIOR_BITS).view(np.uint8), bitorder="little")
    indices, bit_indices = np.divmod(np.flatnonzero(bits), 64)
    x, y, z_word = np.unravel_index(occupied[indices], shape)
    return Mask.from_keys(np.sort(pack_key(x, y, z_word * _WORD_VOXELS + bit_indices - 1) + origin))


@helper
def _toggle_voxel(words: IntsOut, word: int, bit: int) -> None:
    """Invert the voxel at `bit` of `words[word]`, and its copy in an adjacent word."""
    words[np.uint64(word)] ^= 1 << bit
    if bit == 1:
        words[word - 1] ^= -1 << 63
    elif bit == _WORD_VOXELS:
        words[word + 1] ^= 1


@kernel
def _pack_runs(x: Ints, y: Ints, z: Ints, x_stride: int, y_stride: int, words: IntsOut) -> None:
    """Set the voxels of a mask in the zeroed `words`. `x`, `y` and `z` are the indices of its edges."""
    for i in range(len(x)):
        word = x[i] * x_stride + y[i] * y_stride + z[i] // _WORD_VOXELS
        _toggle_voxel(words, word, z[i] % _WORD_VOXELS + 1)
    for word in range(x_stride, len(words)):
        words[np.uint64(word)] ^= words[np.uint64(word - x_stride)]


@helper
def _get_lowest_bit_index(bits: int) -> Any:
    """Return the index of the lowest set bit of `bits`, which must be below 63."""
    return _BIT_INDEX_BY_REMAINDER[np.uint64(bits & -bits) % np.uint64(67)]


@helper
def _read_neighbourhood(words: Ints, word: int, bit: int, x_stride: int, y_stride: int) -> int:
    """Return the neighbourhood of the voxel at `bit` of `words[word]`."""
    neighbours = 0
    for dx in range(3):
        for dy in range(3):
            row = words[np.uint64(word + (dx - 1) * x_stride + (dy - 1) * y_stride)]
            neighbours |= (row >> bit - 1 & 7) << 9 * dx + 3 * dy
    return neighbours & ~_CENTRE


@helper
def _classify_neighbourhood(neighbours: int) -> int:
    """Return the flags `_IS_CONNECTED` and `_IS_CANDIDATE` of `neighbours`.

    A neighbourhood is connected if it has at most one 26-connected component. Deleting the centre
    keeps the Euler number if the corners, edges and faces that its cube shares have the Euler number 1.
    """
    component, previous, shared = neighbours & -neighbours, 0, neighbours
    is_end_point = component == neighbours
    while component != previous:
        previous = component
        for middle, step in ((_MIDDLE_X, 9), (_MIDDLE_Y, 3), (_MIDDLE_Z, 1)):
            inner = component & middle
            component |= (
                inner << step | inner >> step | (component << step | component >> step) & middle
            )
        component &= neighbours
    if component != neighbours:
        return 0
    for middle, step in ((_MIDDLE_X, 9), (_MIDDLE_Y, 3), (_MIDDLE_Z, 1)):
        shared |= (shared & middle) << step | (shared & middle) >> step
    euler_number = 0
    for bit in range(27):
        euler_number += (shared >> bit & 1) * (1 - 2 * (_EDGE_NEIGHBOURS >> bit & 1))
    return _IS_CONNECTED | _IS_CANDIDATE * (euler_number == 1 and not is_end_point)


@helper
def _get_flags(neighbours: int, cache: IntsOut) -> int:
    """Return `_classify_neighbourhood(neighbours)`, through the direct-mapped `cache`."""
    slot = np.uint64(neighbours * 0x9E3779B1 >> 32 - _CACHE_BITS & (1 << _CACHE_BITS) - 1)
    if cache[slot] >> 2 != neighbours:
        cache[slot] = neighbours << 2 | _classify_neighbourhood(neighbours)
    return int(cache[slot] & 3)


@kernel
def _thin_words(
    words: IntsOut,
    occupied: IntsOut,
    directions: Ints,
    x_stride: int,
    y_stride: int,
    candidates: IntsOut,
    cache: IntsOut,
) -> int:
    """Thin `words` in place, and return how many entries of `occupied` still list its non-empty words.

    For each direction in turn, the candidates are collected among the voxels whose neighbour in
    that direction is background. Each is then deleted if its neighbourhood is still connected.

    Args:
        words: The packed mask.
        occupied: The ascending indices of the words with a voxel of their own.
        directions: A word offset and a bit offset for each direction.
        x_stride: The word offset of one voxel along x.
        y_stride: The word offset of one voxel along y.
        candidates: Scratch space for an index and the candidates' bits of each occupied word.
        cache: `1 << _CACHE_BITS` entries, initially -1.
    """
    occupied_count, direction, unchanged_count = len(occupied), 0, 0
    while unchanged_count < len(directions) // 2:
        word_offset, bit_offset = directions[direction], directions[direction + 1]
        direction = (direction + 2) % len(directions)
        kept_count = candidate_count = 0
        for i in range(occupied_count):
            word = occupied[i]
            voxels, adjacent = (
                words[np.uint64(word)] & _INTERIOR_BITS,
                words[np.uint64(word + word_offset)],
            )
            occupied[np.uint64(kept_count)] = word
            kept_count += voxels != 0
            border = voxels & ~(adjacent << max(-bit_offset, 0) >> max(bit_offset, 0))
            candidates[np.uint64(candidate_count)] = word
            candidates[np.uint64(candidate_count + 1)] = border
            candidate_count += 2 * (border != 0)
        occupied_count = kept_count
        for i in range(0, candidate_count, 2):
            word, border, selected = candidates[np.uint64(i)], candidates[np.uint64(i + 1)], 0
            while border:
                bit = _get_lowest_bit_index(border)
                flags = _get_flags(_read_neighbourhood(words, word, bit, x_stride, y_stride), cache)
                selected |= flags // _IS_CANDIDATE << bit
                border &= border - 1
            candidates[np.uint64(i + 1)] = selected
        unchanged_count += 1
        for i in range(0, candidate_count, 2):
            word, selected = candidates[np.uint64(i)], candidates[np.uint64(i + 1)]
            while selected:
                bit = _get_lowest_bit_index(selected)
                if _get_flags(_read_neighbourhood(words, word, bit, x_stride, y_stride), cache):
                    _toggle_voxel(words, word, bit)
                    unchanged_count = 0
                selected &= selected - 1
    return occupied_count
