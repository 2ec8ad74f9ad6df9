"""Grid geometry from file headers, and selection of the spacing used for distances."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf, prod, sqrt
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from segeval.errors import InputError, SuggestedFix
from segeval.kernels import Floats
from segeval.masks.mask import MAX_AXIS_LENGTH, Index
from segeval.section import AnyCase, Part, Positive, Section, build_union_validator

Spacing: TypeAlias = tuple[float, float, float]
Basis: TypeAlias = tuple[Spacing, Spacing, Spacing]  # the step vector of each axis, in mm

RAS, LPS = (1, 1, 1), (-1, -1, 1)  # the signs that convert each coordinate system to RAS

MAX_VOXELS = 1 << 33
_PIXDIM_RELATIVE_TOLERANCE = 1e-3
_HALF_VOXEL_WITH_TOLERANCE = 0.55
_MAX_COORDINATE = 1e39  # past float32; anything larger would overflow, and counts as unknown
_MAX_SHEAR = 0.01
_IDENTITY = np.eye(4)
_IDENTITY_TOLERANCE = 1e-6 + 1e-5 * _IDENTITY  # absolute plus relative
_VOLUME_TOLERANCE = 1e-9  # relative; above the error of a float32 rotation matrix
_SPACING_RANGE_MM = (1e-9, 1e9)
_MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "micron": 1e-3, "nm": 1e-6}


def get_mm_per_unit(unit: str) -> float | None:
    """Return the millimetres per `unit`, or None if unknown. Accepts ImageJ's escapes for µ."""
    ascii_unit = re.sub(r"[µμ]|\\u00b5|&#181;", "u", unit.lower())
    return _MM_PER_UNIT.get(ascii_unit.removesuffix("s"))


class GeometryRules(Section):
    """The protocol's `geometry` section."""

    spacing: Annotated[
        Annotated[Literal["header", "affine", "pixdim", "voxel", "reversed"], AnyCase]
        | Annotated[tuple[Positive, ...], Field(min_length=2, max_length=3)],
        build_union_validator("header, affine, pixdim, voxel or positive numbers [x, y, z]"),
    ] = Field(
        "header",
        description="`header`: the reference's pixdim, which must agree with its affine. `affine` "
        "or `pixdim`: that one alone. `voxel`: distances in voxels. `[x, y, z]`: these millimetres. "
        "`reversed`: the header's in reverse order, only to reproduce that common mistake.",
    )
    mismatch: Annotated[
        Literal["error", "resample", "use_reference_header"], AnyCase, Part.MODEL
    ] = Field(
        "error",
        description="`resample`: where two grids cannot be matched without loss, move or, without a "
        "header, resize the prediction by nearest neighbour. `use_reference_header`: compare arrays "
        "of equal shape voxel by voxel, whatever the prediction's header says.",
    )

    @property
    def is_from_header(self) -> bool:
        return isinstance(self.spacing, str) and self.spacing != "voxel"


@dataclass(frozen=True, eq=False)
class Geometry:
    """A grid of three axes. A 2-D image has `ndim` 2 and a third axis of length 1."""

    shape: Index
    affine: Floats  # voxel index to RAS millimetres
    pixdim: Spacing  # the header's spacing field, which is independent of the affine
    ndim: int = 3
    unit: str | None = "mm"  # "pixel" if there is no physical size; None if there is no default
    has_header: bool = True  # False for a bare array, which takes the other side's geometry
    frame: str | None = None  # identifies a DICOM frame of reference
    series: str | None = None  # identifies a DICOM image series
    missing_slices: tuple[int, ...] = ()  # indices for which an uneven series has no image
    uneven_slices: tuple[int, ...] = ()  # indices where the series' step differs from this grid's
    is_oriented: bool = True  # False where the header gives a spacing but no directions
    is_partial: bool = False  # the format omits empty slices, so the extent is arbitrary
    covers_scan: bool = False  # partial, but extended to its scan's extent
    is_synthetic: bool = False  # synthesised for contours that have no image
    may_be_cropped: bool = False  # the format may crop to the masks, so the offset is arbitrary
    is_blank: bool = False  # an empty mask that matches any grid

    @classmethod
    def from_steps(
        cls, shape: Sequence[int], steps: Floats, origin: Floats, world: Sequence[int] = RAS
    ) -> Geometry:
        """Build a geometry from `steps`, one voxel step vector per axis, and the first voxel's `origin`.

        Both are in mm, in the 2-D or 3-D coordinate system `world` (`RAS` or `LPS`).
        """
        affine = np.eye(4)
        affine[: len(origin), : len(shape)], affine[: len(origin), 3] = steps.T, origin
        if len(shape) == 2 and len(origin) == 3:
            normal = np.cross(*steps)
            affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
        affine[:3] *= np.reshape(world, (3, 1))
        x, y, z = (*map(int, shape), 1)[:3]
        sx, sy, sz = np.linalg.norm(affine[:3, :3], axis=0).tolist()
        return cls((x, y, z), affine, (sx, sy, sz), len(shape))

    def with_extent(self, before: Sequence[float], shape: Index) -> Geometry:
        """Return the same lattice with another shape, starting `before` voxels earlier."""
        affine = self.affine.copy()
        affine[:3, 3] -= affine[:3, :3] @ before
        return replace(self, shape=shape, affine=affine, ndim=3 if shape[2] > 1 else self.ndim)

    def reorient(self, world: Sequence[int]) -> Geometry:
        """Return the same voxel centres, with axes that run as nearly as possible along `world`."""
        if not (self.ndim == 3 and self.has_header and self.is_invertible):
            return self
        from nibabel.orientations import inv_ornt_aff, io_orientation

        orientation = io_orientation(np.diag([*world, 1]) @ self.affine)
        if np.isnan(orientation).any() or orientation.tolist() == [[0, 1], [1, 1], [2, 1]]:
            return self
        x, y, z = np.argsort(orientation[:, 0]).tolist()
        return replace(
            self,
            shape=(self.shape[x], self.shape[y], self.shape[z]),
            affine=self.affine @ inv_ornt_aff(orientation, self.shape),
            pixdim=(self.pixdim[x], self.pixdim[y], self.pixdim[z]),
        )

    @property
    def has_extent(self) -> bool:
        """Return True if the extent is the image's, so that its diagonal and dimensions are meaningful."""
        return self.covers_scan or not self.is_partial

    @property
    def has_directions(self) -> bool:
        """Return True if the affine gives usable anatomical directions."""
        return self.has_header and self.is_oriented and self.is_invertible

    def find_axial_axis(self, spacing: Spacing) -> int:
        """Return the axis nearest to head–foot or, without directions, the one whose spacing differs."""
        steps = self.step_lengths
        if self.has_header and self.is_oriented and all(0 < size < inf for size in steps):
            cosines = [
                abs(z) / size for z, size in zip(self.affine[2].tolist(), steps, strict=False)
            ]
            return cosines.index(max(cosines))
        sizes = [round(size, 4) for size in spacing]
        return max(range(3), key=lambda axis: (-sizes.count(sizes[axis]), sizes[axis], axis))

    def cover_indices(self, indices: Floats, *, include_grid: bool = True) -> Geometry:
        """Return the same lattice with an extent containing `indices`, of shape (points, 3).

        If `include_grid` is True, the extent also contains this grid.
        """
        if include_grid:
            indices = np.vstack([indices, (0, 0, 0), np.subtract(self.shape, 1)])
        # A contour along the image's edge, within rounding error, needs no extra voxel.
        lower = np.floor(indices.min(axis=0) + _HALF_VOXEL_WITH_TOLERANCE)
        upper = np.maximum(np.ceil(indices.max(axis=0) - _HALF_VOXEL_WITH_TOLERANCE), lower) + 1
        x, y, z = (int(length) for length in upper - lower)
        return self.with_extent((-lower).tolist(), (x, y, z))

    def map_box_corners(self, other: Geometry, corners: Floats | None = None) -> Floats:
        """Return this grid's indices, of shape (8, 3), of the corners of a box on the grid `other`.

        `corners` holds the box's lower and upper indices on `other`; None means its whole extent.
        """
        bounds = np.array([(0, 0, 0), np.subtract(other.shape, 1)]) if corners is None else corners
        index_map = np.linalg.solve(self.affine, other.affine)
        return np.array(list(product(*bounds.T))) @ index_map[:3, :3].T + index_map[:3, 3]

    @property
    def is_invertible(self) -> bool:
        """Whether the affine is finite and has a nonzero determinant."""
        if not np.isfinite(self.affine).all():
            return False
        if self.is_axis_aligned and self.affine[3].tolist() == [0, 0, 0, 1]:
            return bool(prod(self.step_lengths))
        with np.errstate(all="ignore"):
            return bool(np.linalg.det(self.affine))

    def __post_init__(self) -> None:
        """Replace affine entries beyond `_MAX_COORDINATE` by NaN, and validate the shape.

        Raises `InputError` if an axis is empty, or `MAX_VOXELS` or `MAX_AXIS_LENGTH` is exceeded.
        """
        if np.count_nonzero(is_out_of_range := abs(self.affine) > _MAX_COORDINATE):
            object.__setattr__(self, "affine", np.where(is_out_of_range, np.nan, self.affine))
        if min(self.shape) < 1:
            raise InputError(f"the header gives the impossible shape {self.size}. Export it again.")
        if prod(self.shape) > MAX_VOXELS or max(self.shape) > MAX_AXIS_LENGTH:
            raise InputError(
                f"the header claims {self.size} voxels; the limit is 2^33 in all and "
                f"{MAX_AXIS_LENGTH:,} on an axis. If the header is not damaged, split the image."
            )

    @property
    def size(self) -> str:
        """The shape as text, such as "512×512×90"."""
        return "×".join(map(str, self.shape[: self.ndim]))

    @property
    def step_lengths(self) -> list[float]:
        """The spacing implied by the affine: the length of each axis's step vector."""
        xs, ys, zs, _ = self.affine.tolist()
        return [sqrt(xs[a] * xs[a] + ys[a] * ys[a] + zs[a] * zs[a]) for a in range(3)]

    @property
    def steps(self) -> Floats:
        """`step_lengths` as an array."""
        return np.array(self.step_lengths)

    @property
    def is_axis_aligned(self) -> bool:
        """Return True if each array axis runs along the world axis of the same index."""
        (_, xy, xz), (yx, _, yz), (zx, zy, _) = self.affine[:3, :3].tolist()
        return not (xy or xz or yx or yz or zx or zy)

    @property
    def shear(self) -> float:
        """Return the largest fraction by which non-perpendicular axes change a distance."""
        if self.is_axis_aligned:
            return 0.0
        axes = self.long_axes
        with np.errstate(all="ignore"):
            directions = self.affine[:3, axes] / self.steps[axes]
        return _compute_shear(directions) if axes and np.isfinite(directions).all() else 0.0

    @property
    def is_sheared(self) -> bool:
        """Return True if disregarding `shear` would change a distance by more than 1%."""
        return self.shear > _MAX_SHEAR

    @property
    def long_axes(self) -> list[int]:
        """The axes with more than one voxel."""
        return [axis for axis in range(3) if self.shape[axis] > 1]

    @property
    def is_identity(self) -> bool:
        """Return True if the affine is the identity up to signs, which writers store by default."""
        return bool((abs(abs(self.affine) - _IDENTITY) <= _IDENTITY_TOLERANCE).all())

    def __str__(self) -> str:
        """Format the size, spacing, nearest anatomical axis codes and origin for messages."""
        directions = "".join(
            ("RAS" if column[axis] >= 0 else "LPI")[axis]
            for column in np.nan_to_num(self.affine[:3, : self.ndim].T)
            for axis in [int(np.abs(column).argmax())]
        )
        return (
            f"{self.size} voxels, spacing {_format_vector(self.steps[: self.ndim])}, "
            f"axes {directions}, origin {_format_vector(self.affine[:3, 3])}"
        )


def choose_spacing(geometry: Geometry, rules: GeometryRules) -> Spacing:
    """Return the spacing for distances. Raises `InputError` if it is missing or inconsistent."""
    long_axes = geometry.long_axes
    if rules.spacing == "voxel":
        return (1.0, 1.0, 1.0)
    if isinstance(rules.spacing, tuple):
        if len(rules.spacing) <= max(long_axes, default=0):
            raise InputError(
                f"is {geometry.size}, but geometry.spacing gives two numbers. Give three."
            )
        return (*rules.spacing, 1.0)[:3]  # type: ignore[return-value]

    if geometry.unit is None:
        raise InputError(
            "has no spacing. Give geometry.spacing as [x, y, z] in mm, in the array's axis order, "
            "unless distances in voxels will do.",
            SuggestedFix.from_settings("geometry.spacing=voxel"),
        )
    steps, pixdim = geometry.step_lengths, [abs(float(size)) for size in geometry.pixdim]
    low, high = _SPACING_RANGE_MM

    def build_spacing_error(cause: str) -> InputError:
        """Return an error for `cause` that suggests each other plausible source of spacing."""
        return InputError(
            f"{cause}: pixdim is {_format_vector(geometry.pixdim)} and the affine gives "
            f"{_format_vector(steps)}. "
            "Repair the header, or set geometry.spacing to affine, pixdim or [x, y, z].",
            *(
                SuggestedFix.from_settings(f"geometry.spacing={name}")
                for name, sizes in (("affine", np.array(steps)), ("pixdim", np.array(pixdim)))
                # Writers store a spacing of 1 by default, so it is not suggested.
                if name != rules.spacing
                and not (name == "pixdim" and geometry.is_sheared)  # which would drop the shear
                and not np.allclose(sizes[long_axes], 1)
                and (sizes[long_axes] > low).all()
            ),
        )

    spacing = steps if rules.spacing == "affine" else pixdim
    if not all(low < spacing[axis] < high for axis in long_axes):
        raise build_spacing_error("has no usable spacing")
    # A single slice often states no thickness.
    spacing = [size if low < size < high else 1.0 for size in spacing]
    if rules.spacing in ("header", "reversed") and not _has_affine_steps(geometry, spacing):
        raise build_spacing_error("has conflicting spacings")
    if rules.spacing in ("header", "reversed") and geometry.is_sheared:
        raise InputError(
            f"has a sheared grid, which changes distances by up to {geometry.shear:.1%}. The cause "
            "is a tilted gantry or a damaged affine. If the shear is real, measure with the affine.",
            SuggestedFix.from_settings("geometry.spacing=affine"),
        )
    if rules.spacing == "reversed":
        spacing[: geometry.ndim] = spacing[: geometry.ndim][::-1]
    x, y, z = spacing
    return x, y, z


def uses_affine(geometry: Geometry, spacing: Spacing, rules: GeometryRules) -> bool:
    """Return True if `spacing` is the header's and equals the step lengths of the affine.

    The angles between the affine's axes then apply to volumes and distances too.
    """
    return rules.is_from_header and _has_affine_steps(geometry, spacing)


def _has_affine_steps(geometry: Geometry, spacing: Sequence[float]) -> bool:
    """Return True if `spacing` equals the affine's step lengths on each axis with several voxels."""
    steps = geometry.step_lengths
    return all(
        abs(spacing[axis] - steps[axis]) <= _PIXDIM_RELATIVE_TOLERANCE * spacing[axis]
        for axis in geometry.long_axes
    )


def compute_volume_factor(geometry: Geometry, spacing: Spacing, rules: GeometryRules) -> float:
    """Return the voxel volume divided by the product of `spacing`: cos(tilt) for a tilted gantry."""
    if geometry.is_axis_aligned or not (
        geometry.has_header and uses_affine(geometry, spacing, rules)
    ):
        return 1.0
    with np.errstate(all="ignore"):
        directions = (geometry.affine[:3, :3] / geometry.steps)[:, : geometry.ndim]
        factor = float(np.sqrt(np.linalg.det(directions.T @ directions)))
    # A single slice may have a degenerate third axis, for which the factor is 0 or NaN.
    return factor if _VOLUME_TOLERANCE < factor**2 < 1 - _VOLUME_TOLERANCE else 1.0


def get_sheared_basis(geometry: Geometry, spacing: Spacing, rules: GeometryRules) -> Basis | None:
    """Return the affine's step vectors if distances must follow its shear, and otherwise None."""
    if not (geometry.has_header and geometry.is_sheared and uses_affine(geometry, spacing, rules)):
        return None
    x, y, z = ((a, b, c) for a, b, c in np.nan_to_num(geometry.affine[:3, :3].T).tolist())
    return x, y, z


def _compute_shear(directions: Floats) -> float:
    """Return the largest fraction by which non-perpendicular `directions` change a distance."""
    if np.count_nonzero(directions.T @ directions) == directions.shape[1]:
        return 0.0
    return float(np.abs(np.linalg.svd(directions, compute_uv=False) - 1).max())


def _format_vector(values: Any) -> str:
    return "(" + ", ".join(f"{value + 0:.6g}" for value in values) + ")"
