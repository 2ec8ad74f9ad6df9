"""Sampling of masks and scans on slice planes, and their rendering for the report and the viewer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import PIL.Image
from nibabel.orientations import io_orientation
from numpy.typing import NDArray
from scipy import ndimage

from segeval.analysis.error_components import ErrorAnalysis
from segeval.io.scans import Scan
from segeval.kernels import Bools, Floats, Ints
from segeval.masks.geometry import Geometry, Spacing
from segeval.masks.mask import Mask, unpack_keys
from segeval.metrics.pair import Pair
from segeval.report.colours import (
    ERROR_TYPE_COLOURS,
    IGNORED,
    PREDICTION,
    REFERENCE,
    TRUE_POSITIVE,
    compute_heat_colours,
    to_rgb_array,
)

_MIN_VIEW_VOXELS = 32
# The horizontal and vertical world axes, and the letters at the left, right, top and bottom edges.
_PLANES = {"axial": (0, 1, "RLAP"), "coronal": (0, 2, "RLSI"), "sagittal": (1, 2, "APSI")}

Window: TypeAlias = tuple[float, float]  # level and width
Pixels: TypeAlias = NDArray[np.uint8]

_MAX_LUNG_HU, _MIN_BONE_HU = -400, 250
_CT_WINDOWS = {"lung": (-600.0, 1500.0), "bone": (400.0, 1800.0), "soft": (40.0, 400.0)}
_NO_SCAN_GREY = 24


class Plane(NamedTuple):
    """A slice orientation. The field names are JSON keys that the viewer's scripts read."""

    name: str
    sides: str  # left, right, top and bottom letters; empty if the orientation is unknown
    axes: tuple[int, int]  # the horizontal and vertical voxel axes
    signs: tuple[int, int]  # 1 if the index increases rightwards or downwards, else -1
    normal: int  # the voxel axis perpendicular to the plane


def list_planes(geometry: Geometry, axes: Sequence[int]) -> list[Plane]:
    """Return the planes spanned by two of the voxel `axes`, in radiological orientation if known."""
    is_oriented = geometry.has_directions and geometry.ndim == 3 and not geometry.is_identity
    voxel_axes, signs = [0, 1, 2], [1, 1, 1]
    if is_oriented:
        for axis, (world, direction) in enumerate(
            io_orientation(geometry.affine).astype(int).tolist()
        ):
            voxel_axes[world], signs[world] = axis, -direction
    return [
        Plane(
            name if is_oriented else f"axes {horizontal} and {vertical}",
            sides if is_oriented else "",
            (voxel_axes[horizontal], voxel_axes[vertical]),
            (signs[horizontal], signs[vertical]),
            voxel_axes[3 - horizontal - vertical],
        )
        for name, (horizontal, vertical, sides) in _PLANES.items()
        if {voxel_axes[horizontal], voxel_axes[vertical]} <= set(axes)
    ]


def compute_mask_frame(mask: Mask, pair: Pair, margin: float) -> tuple[Floats, float]:
    """Return the centre (voxel coordinates) and width (length unit) of a view around `mask`.

    The width is `margin` times the longest side of its bounding box, and at least
    `_MIN_VIEW_VOXELS` voxels.
    """
    (lower, upper), axes = np.array(mask.bounds), list(pair.domain.axes)
    spacing = np.array(pair.domain.spacing)
    width = margin * ((upper - lower) * spacing)[axes].max()
    return (lower + upper - 1) / 2, float(max(width, _MIN_VIEW_VOXELS * spacing[axes].min()))


@dataclass(frozen=True)
class Viewport:
    """A square region of slice `index`, or of the projection along the normal if `index` is None."""

    plane: Plane
    index: int | None
    centre: Sequence[float] | Floats  # in voxel coordinates
    width: float  # in the length unit
    spacing: Spacing
    size: int  # pixels per side

    def _to_voxel_coordinates(self, side: int, pixels: Floats) -> Floats:
        """Convert pixel coordinates to voxel coordinates. `side` is 0 for x or 1 for y."""
        axis, sign = self.plane.axes[side], self.plane.signs[side]
        return (
            self.centre[axis] + sign * (pixels / self.size - 0.5) * self.width / self.spacing[axis]
        )

    @cached_property
    def _voxels(self) -> list[Ints]:
        """The voxel index of each pixel column, and that of each pixel row."""
        pixels = np.arange(self.size, dtype=float) + 0.5
        return [
            np.floor(self._to_voxel_coordinates(side, pixels) + 0.5).astype(np.int64)
            for side in (0, 1)
        ]

    def to_pixel_coordinates(self, voxel: Sequence[int]) -> list[float]:
        """Return the [x, y] pixel coordinates of the 3-D index `voxel`."""
        return [
            self.size * (0.5 + sign * (voxel[a] - self.centre[a]) * self.spacing[a] / self.width)
            for a, sign in zip(self.plane.axes, self.plane.signs, strict=True)
        ]

    def sample(self, mask: Mask) -> Bools:
        """Return `mask` as a size × size boolean image."""
        lower, upper = map(list, mask.bounds)
        normal = self.plane.normal
        if not mask or (self.index is not None and not lower[normal] <= self.index < upper[normal]):
            return np.zeros((self.size, self.size), bool)
        if self.index is None:
            dense = _project_mask(mask, normal)
        else:
            lower[normal], upper[normal] = self.index, self.index + 1
            dense = mask.crop_slices(lower[2], upper[2]).to_dense(lower, upper)
        return self._resample_to_pixels(dense, lower, False)

    def _resample_to_pixels(
        self, dense: NDArray[np.generic], lower: Sequence[int], fill_value: float
    ) -> NDArray[Any]:
        """Resample `dense`, a one-slice 3-D array with origin `lower`, to size × size pixels.

        Uses the nearest voxel, and `fill_value` outside the array.
        """
        horizontal, vertical = self.plane.axes
        flat = np.pad(
            dense.transpose(vertical, horizontal, self.plane.normal)[..., 0],
            1,
            constant_values=fill_value,
        )
        for side, axis in ((1, vertical), (0, horizontal)):
            flat = flat.take(self._voxels[side] - lower[axis] + 1, axis=1 - side, mode="clip")
        return flat

    def sample_distances(self, errors: ErrorAnalysis) -> Floats:
        """Return a size × size image of the border voxels' distances, with −1 elsewhere."""
        (keys, distances), normal = errors.distances, self.plane.normal
        index = np.array(unpack_keys(keys))
        is_in_slice = index[normal] == self.index
        index, distances = index[:, is_in_slice], distances[is_in_slice]
        if not len(distances):
            return np.full((self.size, self.size), -1.0)
        lower = index.min(axis=1)
        dense = np.full(index.max(axis=1) - lower + 1, -1.0)
        dense[tuple(index - lower[:, None])] = distances
        # Dilate, so that a border stays visible where a pixel spans several voxels.
        filter_size = np.ceil(2.5 * self.width / self.size / np.array(self.spacing)).astype(int)
        return self._resample_to_pixels(
            ndimage.maximum_filter(dense, filter_size), lower.tolist(), -1
        ).astype(float)

    def sample_scan(self, scan: Scan, geometry: Geometry) -> NDArray[np.float32]:
        """Return a size × size image of `scan`, with NaN outside it. `geometry` is the masks' grid."""
        has_headers = scan.geometry.has_header and geometry.has_header
        to_scan = (
            np.linalg.solve(scan.geometry.affine, geometry.affine) if has_headers else np.eye(4)
        )
        # The scan is read at the voxels in view, and only that small image is enlarged.
        ends = [self._to_voxel_coordinates(side, np.array([0.0, self.size])) for side in (0, 1)]
        steps = [max(1.0, abs(last - first) / self.size) for first, last in ends]
        lines = [
            np.arange(np.floor(endpoints.min()) - 1, endpoints.max() + 2 * n, n)
            for endpoints, n in zip(ends, steps, strict=True)
        ]
        horizontal, vertical = (to_scan[:3, axis, None, None] for axis in self.plane.axes)
        start = to_scan[:3, self.plane.normal] * (self.index or 0) + to_scan[:3, 3]
        index = start[:, None, None] + horizontal * lines[0] + vertical * lines[1][:, None]
        order = 0 if np.allclose(to_scan, to_scan.round(), atol=1e-3) else 1
        values = ndimage.map_coordinates(scan.stored, index, np.float32, order, "nearest")
        is_inside = ((index > -0.5) & (index < np.reshape(scan.stored.shape, (3, 1, 1)) - 0.5)).all(
            0
        )
        image = PIL.Image.fromarray(
            np.where(is_inside, scan.scaling.scale_values(values), np.nan).astype(np.float32)
        )
        (left, right), (top, bottom) = (
            (endpoints - line[0]) / n + 0.5
            for endpoints, line, n in zip(ends, lines, steps, strict=True)
        )
        box, extent = (left, top, right, bottom), PIL.Image.Transform.EXTENT
        return np.asarray(
            image.transform((self.size,) * 2, extent, box, PIL.Image.Resampling.BILINEAR)
        )


def _project_mask(mask: Mask, normal: int) -> Bools:
    """Project `mask` along axis `normal` without building a dense volume.

    The result covers the bounding box, with length 1 along `normal`.
    """
    lower, upper = np.array(mask.bounds)
    x, y, z = np.array(unpack_keys(mask.starts)) - lower[:, None]
    lengths = mask.ends - mask.starts
    shape = np.where(np.arange(3) == normal, 1, upper - lower)
    if normal == 0:
        x, lengths = 0 * x, np.ones_like(lengths)
    rows = y * (normal != 1), z * (normal != 2)
    changes = np.zeros(np.add(shape, [1, 0, 0]), np.int32)
    np.add.at(changes, (x, *rows), 1)
    np.add.at(changes, (x + lengths, *rows), -1)
    return changes.cumsum(axis=0)[:-1] > 0


def compute_full_frame(pair: Pair) -> tuple[Floats, float]:
    """Return the centre and width of a view around both masks, or the domain if both are empty."""
    return compute_mask_frame(
        (pair.prediction | pair.reference) or pair.domain.scored_mask, pair, 1.2
    )


def choose_default_window(
    scan: Scan, geometry: Geometry, pair: Pair, viewports: Sequence[Viewport]
) -> Window | None:
    """Return the tissue's standard window for a CT, else the 1st to 99.5th percentile in view.

    Return None if `viewports` contain no finite scan value.
    """
    intensities = np.array([viewport.sample_scan(scan, geometry) for viewport in viewports])
    structure_intensities = intensities[
        np.array([viewport.sample(pair.reference or pair.prediction) for viewport in viewports])
    ]
    intensities = intensities[np.isfinite(intensities)]
    structure_intensities = structure_intensities[np.isfinite(structure_intensities)]
    if not len(intensities):
        return None
    if scan.is_ct:
        median = np.median(structure_intensities) if len(structure_intensities) else 0
        return _CT_WINDOWS[
            "lung" if median < _MAX_LUNG_HU else "bone" if median > _MIN_BONE_HU else "soft"
        ]
    low, high = np.percentile(intensities, [1, 99.5]).tolist()
    return (low + high) / 2, (high - low) or 1.0


def apply_window(values: NDArray[np.float32], window: Window) -> Pixels:
    """Map `values` to grey levels from 0 to 215, so that overlay colours remain visible."""
    fractions = np.nan_to_num((values - window[0]) / window[1] + 0.5).clip(0, 1)
    return (215 * fractions).astype(np.uint8)


def render_layer(
    errors: ErrorAnalysis,
    viewport: Viewport,
    greys: Pixels | None,
    layer: str = "errors",
    max_distance: float = 0,
) -> Pixels:
    """Render `layer` as RGB: "errors", "types", "scan", or "distances" on a scale up to `max_distance`."""
    pair, has_scan = errors.pair, greys is not None
    greys = (
        np.full((viewport.size, viewport.size), _NO_SCAN_GREY, np.uint8) if greys is None else greys
    )
    flags = []
    if layer != "scan":
        predicted, reference = viewport.sample(pair.prediction), viewport.sample(pair.reference)
        flags = [
            viewport.sample(pair.domain.ignored if viewport.index is not None else Mask()),
            predicted & reference,
        ]
    if layer in ("errors", "types"):
        shown = (
            viewport.sample(Mask.union(list(errors.masks.values()))) if errors.only_type else True
        )
        # The reference contour is wider, so that it remains visible under the prediction's.
        thickness = max(1, viewport.size // 200)
        flags += [
            reference & ~predicted & shown,
            predicted & ~reference & shown,
            _find_contour(reference, 2 * thickness + 1),
            _find_contour(predicted, thickness + 1),
        ]
    codes = greys.astype(np.uint16)
    for bit, flag in enumerate(flags, start=8):
        codes |= flag.astype(np.uint16) << bit
    pixels = _build_palette(has_scan).take(codes, axis=0)
    for (error_type, _), mask in errors.masks.items() if layer == "types" else ():
        pixels[viewport.sample(mask)] = to_rgb_array(ERROR_TYPE_COLOURS[error_type]).round()
    if layer == "distances" and max_distance:
        values = viewport.sample_distances(errors)
        pixels[values >= 0] = compute_heat_colours(values[values >= 0] / max_distance)
    return pixels


def _find_contour(flags: Bools, thickness: int) -> Bools:
    """Return the inner contour of `flags`, `thickness` pixels wide. The image border is no contour."""
    inner = flags
    for _ in range(thickness):
        padded = np.pad(inner, 1, "edge")
        inner = inner & padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
    return flags & ~inner


@cache
def _build_palette(has_scan: bool) -> Pixels:
    """Return an RGB lookup table indexed by grey level (bits 0 to 7) and one flag bit per tint."""
    tints = [
        (IGNORED, 0.35),
        (TRUE_POSITIVE, not has_scan),
        (REFERENCE, 0.5),
        (PREDICTION, 0.5),
        (REFERENCE, 1),
        (PREDICTION, 1),
    ]
    codes = np.arange(1 << (8 + len(tints)))
    colours = np.repeat(codes[:, None] % 256.0, 3, axis=1)
    for bit, (colour, opacity) in enumerate(tints, start=8):
        colours += opacity * (codes[:, None] >> bit & 1) * (to_rgb_array(colour) - colours)
    return np.rint(colours).astype(np.uint8)
