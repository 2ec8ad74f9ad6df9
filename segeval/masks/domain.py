"""The voxels that a case is scored on: the reference's grid without the ignored voxels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from math import hypot, prod

import numpy as np

from segeval.kernels import Floats
from segeval.masks.geometry import Basis, Spacing
from segeval.masks.mask import Index, Mask, pack_key
from segeval.masks.morphology import Element, build_ball_element


@dataclass(frozen=True)
class Domain:
    """The reference's grid in the index space of a case's masks, with its spacing and ignored voxels."""

    shape: Index
    spacing: Spacing
    axes: tuple[int, ...]  # along which voxels have neighbours: two of them for a 2-D image
    ignored: Mask = field(default_factory=Mask)  # voxels excluded from scoring
    axial_axis: int = 2  # the axis nearest to head–foot
    stored_ndim: int = 3  # the number of axes in the reference's file
    # The index of the grid's first voxel. It is positive where a prediction extends below the grid,
    # since indices cannot be negative.
    corner: Index = (0, 0, 0)
    has_outside_voxels: bool = False  # a prediction has foreground outside the grid
    directions: Floats | None = None  # axis × (left, posterior, superior), if the header has them
    basis: Basis | None = None  # None unless the axes are sheared
    volume_factor: float = 1.0  # the voxel volume divided by the product of `spacing`

    @cached_property
    def voxel_count(self) -> int:
        """The number of scored voxels."""
        return prod(self.shape) - self.ignored.count

    @property
    def voxel_mm3(self) -> float:
        return prod(self.spacing) * self.volume_factor

    @property
    def voxel_ml(self) -> float:
        return self.voxel_mm3 / 1000

    @property
    def diagonal_mm(self) -> float:
        """The length of the grid's longest diagonal along `axes`."""
        if self.basis is None:
            return hypot(*(self.shape[axis] * self.spacing[axis] for axis in self.axes))
        edges = np.array([np.multiply(self.basis[axis], self.shape[axis]) for axis in self.axes])
        signs = np.array(list(product((-1, 1), repeat=len(edges))))
        return float(np.linalg.norm(signs @ edges, axis=1).max())

    @property
    def far_corner(self) -> list[int]:
        """The exclusive upper index of the grid on each axis."""
        return [first + length for first, length in zip(self.corner, self.shape, strict=True)]

    @cached_property
    def scored_mask(self) -> Mask:
        """The mask of all scored voxels."""
        return Mask.from_box(self.corner, self.far_corner) - self.ignored

    def count_outside(self, mask: Mask) -> int:
        """Return the number of voxels of `mask` outside the grid."""
        return mask.count - self.clip(mask, mask, 0).count if self.has_outside_voxels else 0

    def get_padded_bounds(self, mask: Mask, margin: int) -> tuple[list[int], list[int]]:
        """Return the bounds of `mask` padded by `margin` voxels, with the padding limited to the grid.

        The result is the (lower, upper) corners in voxel indices.
        """
        lower, upper = mask.bounds
        return (
            [min(low, max(low - margin, end)) for low, end in zip(lower, self.corner, strict=True)],
            [
                max(high, min(high + margin, end))
                for high, end in zip(upper, self.far_corner, strict=True)
            ],
        )

    def clip(self, mask: Mask, around: Mask, margin: int) -> Mask:
        """Clip `mask` to the grid. It must lie within `margin` voxels of the bounds of `around`."""
        lower = [max(a - margin, b) for a, b in zip(around.bounds[0], self.corner, strict=True)]
        upper = [min(a + margin, b) for a, b in zip(around.bounds[1], self.far_corner, strict=True)]
        return mask & Mask.from_box(lower, upper) if lower[0] < upper[0] else Mask()

    def find_unknown_voxels(self, mask: Mask, margin: int, *, outside: bool) -> Mask:
        """Return a mask covering the voxels of unknown class within `margin` voxels of `mask`.

        These are the ignored voxels and, if `outside` is True, the voxels outside the grid.
        """
        if not (outside or self.ignored):
            return self.ignored
        lower, upper = mask.bounds
        unknown = self.ignored and self.ignored.crop_slices(lower[2] - margin, upper[2] + margin)
        if outside and any(
            lower[a] - margin < self.corner[a] or upper[a] + margin > self.far_corner[a]
            for a in self.axes
        ):
            padded_box = Mask.from_box(
                [low - margin for low in lower], [high + margin for high in upper]
            )
            unknown |= padded_box - self.clip(padded_box, mask, margin)
        return unknown

    def compute_voxel_span(self, length_mm: float) -> int:
        """Return the most whole voxels that `length_mm` spans along any axis, at least 1."""
        if self.basis is None:
            return max(1, int(length_mm / min(self.spacing[axis] for axis in self.axes)))
        to_index = np.linalg.pinv(np.array(self.basis)[list(self.axes)])
        return max(1, int(length_mm * np.linalg.norm(to_index, axis=0).max()))

    def build_ball(self, radius_mm: float) -> Element:
        """Return the structuring element of the voxels within `radius_mm` of the central one."""
        if self.basis is None:
            return build_ball_element(self.axes, self.spacing, radius_mm)
        radius_voxels = self.compute_voxel_span(radius_mm)
        x, y, z = (
            np.arange(-radius_voxels, radius_voxels + 1) if a in self.axes else np.arange(1)
            for a in range(3)
        )
        rows = []
        for dy, dz in product(y, z):
            offsets = np.column_stack(np.broadcast_arrays(x, dy, dz))
            inside = offsets[np.linalg.norm(offsets @ self.basis, axis=1) <= radius_mm, 0]
            if len(inside):
                # An element's rows have odd lengths, so a row of even length needs two that overlap.
                half_width = (len(inside) - 1) // 2
                centres = {inside[0] + half_width, inside[-1] - half_width}
                rows += [(pack_key(centre, dy, dz), half_width) for centre in centres]
        return np.array(rows, np.int64)

    def transpose(self, order: Index) -> Domain:
        """Return the domain whose axis i is this domain's axis `order[i]`."""
        x, y, z = order
        return replace(
            self,
            shape=(self.shape[x], self.shape[y], self.shape[z]),
            spacing=(self.spacing[x], self.spacing[y], self.spacing[z]),
            axes=tuple(new for new, old in enumerate(order) if old in self.axes),
            ignored=self.ignored.transpose(order),
            directions=None if self.directions is None else self.directions[[x, y, z]],
            basis=self.basis and (self.basis[x], self.basis[y], self.basis[z]),
            axial_axis=order.index(self.axial_axis),
            corner=(self.corner[x], self.corner[y], self.corner[z]),
        )

    def extract_slice(self, z: int) -> Domain:
        """Return the domain of slice `z`, translated to z = 0. `shape` is unchanged."""
        return replace(self, ignored=self.ignored.extract_slice(z), corner=(*self.corner[:2], 0))
