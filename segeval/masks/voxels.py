"""Sparse voxels with one value each, such as a lesion's probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segeval.kernels import Floats, Ints
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, pack_key, unpack_keys


class Voxels(NamedTuple):
    """Voxel keys, each with one value."""

    keys: Ints  # sorted; may contain duplicates
    values: Floats

    @classmethod
    def from_unsorted(cls, keys: Ints, values: Floats) -> Voxels:
        order = np.argsort(keys, kind="stable")
        return cls(keys[order], values[order])

    @classmethod
    def concatenate(cls, parts: Sequence[Voxels]) -> Voxels:
        if len(parts) == 1:
            return parts[0]
        empty = cls(Mask().edges, np.empty(0))
        return cls.from_unsorted(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def transform(
        self,
        axes: Sequence[int],
        flips: Sequence[int] = (),
        shape: Sequence[int] = (),
        offset: Sequence[int] = (0, 0, 0),
    ) -> Voxels:
        """Transpose by `axes`, flip the new axes in `flips` within `shape`, then translate by `offset`."""
        if tuple(axes) == (0, 1, 2) and not len(flips):  # the order does not change
            return Voxels(self.keys + pack_key(*offset), self.values) if any(offset) else self
        stored = unpack_keys(self.keys)
        index = [stored[axis] for axis in axes]
        for axis in flips:
            index[axis] = shape[axis] - 1 - index[axis]
        return Voxels.from_unsorted(pack_key(*index) + pack_key(*offset), self.values)

    def compute_max_per_label(self, runs: LabelledRuns, count: int) -> Floats:
        """Return the maximum value in the `runs` of each label below `count`, or 0 if there is none."""
        offsets, maxima = self.keys.searchsorted(runs.edges), np.zeros(count)
        if len(offsets):
            # The appended value makes the offset `len(keys)` valid.
            run_maxima = np.maximum.reduceat(np.append(self.values, 0.0), offsets)[0::2]
            has_values = offsets[0::2] < offsets[1::2]
            np.maximum.at(maxima, runs.labels[has_values], run_maxima[has_values])
        return maxima
