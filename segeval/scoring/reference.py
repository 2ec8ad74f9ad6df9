"""A reference prepared for scoring, with a cache of its surfaces."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from zlib_ng import zlib_ng

from segeval.masks.domain import Domain
from segeval.masks.geometry import LPS, Spacing, compute_volume_factor, get_sheared_basis
from segeval.masks.mask import Index, Mask
from segeval.masks.segmentation import Label, Segmentation
from segeval.protocol.model import Protocol
from segeval.surfaces.surface import Surface

# The penalty for a DICOM file without its scan, which has no diagonal. It exceeds any body size.
PENALTY_WITHOUT_SCAN_MM = 3000.0


@dataclass(frozen=True)
class Grid:
    """The properties of a case's scoring grid that are stored with the results."""

    shape: Index
    spacing: Spacing
    dimensions: int
    axial_axis: int
    penalty: float


@dataclass
class Reference:
    """A case's reference masks, with the spacing and protocol under which they are scored."""

    segmentation: Segmentation
    spacing: Spacing
    protocol: Protocol
    # Keyed by `(is_background, *labels)`.
    surfaces: dict[tuple[Label, ...], Surface] = field(default_factory=dict)
    is_cached: bool = False  # it needs no new cache entry unless surfaces are added
    outside: Mask = field(default_factory=Mask)  # the voxels outside the scored region
    raters: dict[str, Reference] = field(default_factory=dict)  # set if this is their consensus

    def restrict_to_region(self, region: Mask) -> Reference:
        """Return a copy in which all voxels outside `region` are cleared and ignored."""
        outside = Mask.from_box((0, 0, 0), self.segmentation.geometry.shape) - region
        inside = self.segmentation.map_masks(lambda mask: mask - outside)
        raters = {name: rater.restrict_to_region(region) for name, rater in self.raters.items()}
        return Reference(inside, self.spacing, self.protocol, outside=outside, raters=raters)

    @cached_property
    def domain(self) -> Domain:
        """The scored voxels of the reference's grid, with their spacing and orientation."""
        geometry, ignore_label = self.segmentation.geometry, self.protocol.ignore_label
        axes = list(range(geometry.ndim))
        is_flat = geometry.has_extent and len(geometry.long_axes) < 3
        if self.protocol.surface.single_slice == "2d" and is_flat:
            # A single row is still a row of a 2-D image.
            axes = sorted(sorted(range(3), key=lambda axis: geometry.shape[axis] == 1)[:2])
        ignored = self.segmentation.masks.get(ignore_label, Mask()) | self.outside
        axial = geometry.find_axial_axis(self.spacing)
        directions = (
            (geometry.affine[:3, :3] / geometry.steps).T * LPS if geometry.has_directions else None
        )
        return Domain(
            geometry.shape,
            self.spacing,
            tuple(axes),
            ignored,
            axial,
            geometry.ndim,
            directions=directions,
            basis=get_sheared_basis(geometry, self.spacing, self.protocol.geometry),
            volume_factor=compute_volume_factor(geometry, self.spacing, self.protocol.geometry),
        )

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of the voxels and spacing, independent of file name and compression.

        None if the grid was generated for contours without an image (`geometry.is_synthetic`).
        """
        geometry = self.segmentation.geometry
        # The extent of a partial grid depends on other files, so only voxel counts are hashed.
        shape = None if geometry.is_partial else geometry.shape
        parts = sorted(
            (str(label), mask.count, shape and zlib_ng.crc32(mask.edges.data))
            for label, mask in self.segmentation.masks.items()
        )
        if self.outside:
            parts.append(("", self.outside.count, shape and zlib_ng.crc32(self.outside.edges.data)))
        parts += sorted((rater.fingerprint or "", 0, 0) for rater in self.raters.values())
        if geometry.is_synthetic:
            return None
        spacing = [f"{size:.5g}" for size in self.spacing]
        return hashlib.sha256(ascii((parts, shape, spacing)).encode()).hexdigest()[:16]

    @property
    def default_penalty_mm(self) -> float:
        """The image diagonal, or `PENALTY_WITHOUT_SCAN_MM` if the extent is unknown."""
        has_extent = self.segmentation.geometry.has_extent
        return self.domain.diagonal_mm if has_extent else PENALTY_WITHOUT_SCAN_MM

    @property
    def penalty_mm(self) -> float:
        """The distance assigned if one side of a structure is empty, from `empty.penalty_mm`."""
        penalty = self.protocol.empty.penalty_mm
        return self.default_penalty_mm if penalty == "diagonal" else penalty

    @property
    def grid(self) -> Grid:
        domain = self.domain
        return Grid(
            domain.shape, domain.spacing, len(domain.axes), domain.axial_axis, self.penalty_mm
        )
