"""Raster views of one row: slices through its main error component, and a projection."""

from __future__ import annotations

import base64
import io
from typing import NamedTuple

import numpy as np
import PIL.Image

from segeval.analysis.error_components import ErrorAnalysis, ErrorComponent
from segeval.io.scans import Scan
from segeval.kernels import Floats
from segeval.masks.geometry import Geometry
from segeval.masks.mask import Mask
from segeval.metrics.pair import Pair
from segeval.report.planes import (
    Pixels,
    Plane,
    Viewport,
    Window,
    apply_window,
    choose_default_window,
    compute_full_frame,
    compute_mask_frame,
    list_planes,
    render_layer,
)

_SIZE, _COMPACT_SIZE = 320, 224  # pixels per side
_RING_RADIUS = 13  # pixels
_MAX_VIEW_VOXELS = 200


class View(NamedTuple):
    """One plane of a thumbnail, as square RGB images."""

    name: str
    sides: str  # as in `Plane`
    overlay: Pixels  # contours and errors
    heat: Pixels | None  # surface distances


class EncodedView(NamedTuple):
    """One image of a `View`, for embedding in a page."""

    name: str
    sides: str
    uri: str


class Thumbnail(NamedTuple):
    """The images and the caption of one row in the report."""

    views: list[View]  # the last is a projection of the whole structure
    caption: str
    width: float  # of the planes, in the run's length unit
    max_distance: float | None  # the upper limit of the heat scale
    window: Window | None  # None if no scan is shown


def compute_component_frame(component: ErrorComponent, pair: Pair) -> tuple[Floats, float]:
    """Return the centre and width of a view around an error component, cropping a long one."""
    centre, width = compute_mask_frame(component.mask, pair, 2.5)
    spacing = np.array(pair.domain.spacing)
    full_width = compute_full_frame(pair)[1]
    max_width = max(
        _MAX_VIEW_VOXELS * spacing[list(pair.domain.axes)].min(), 3 * (component.distance or 0)
    )
    width = min(width, full_width, max_width)
    max_offset = 0.3 * width / spacing
    return np.clip(centre, component.voxel - max_offset, component.voxel + max_offset), width


def render_thumbnail(
    errors: ErrorAnalysis,
    component_index: int,
    geometry: Geometry,
    unit: str,
    scan: Scan | None = None,
    window: Window | None = None,
    *,
    is_compact: bool = False,
) -> Thumbnail:
    """Render each plane through error component `component_index`, and one projection.

    `unit` is the caption's length unit. `scan` is the background, shown with `window` or else a
    default window; it is omitted if it does not cover the view. If `is_compact`, only the plane of
    the projection is rendered, at a smaller size and without distances.
    """
    pair, component = errors.pair, errors.get_component(component_index)
    planes, spacing = list_planes(geometry, pair.domain.axes), pair.domain.spacing
    main_plane = _choose_projection_plane(planes, component, pair)
    centre, width = compute_component_frame(component, pair)
    size = _COMPACT_SIZE if is_compact else _SIZE
    viewports = [
        Viewport(plane, component.voxel[plane.normal], centre, width, spacing, size)
        for plane in ([main_plane] if is_compact else planes)
    ]
    default_window = scan and choose_default_window(scan, geometry, pair, viewports)
    window = (window or default_window) if default_window else None
    max_distance, views = None if is_compact else errors.max_distance or None, []
    for viewport in viewports:
        greys = (
            apply_window(viewport.sample_scan(scan, geometry), window) if scan and window else None
        )
        overlay = _render_overlay(errors, viewport, greys, component)
        heat = (
            render_layer(errors, viewport, greys, "distances", max_distance)
            if max_distance
            else None
        )
        views.append(View(viewport.plane.name, viewport.plane.sides, overlay, heat))
    viewport = Viewport(main_plane, None, *compute_full_frame(pair), spacing, size)
    projection = _render_overlay(errors, viewport, None, component)
    views.append(View("whole", main_plane.sides, projection, None))
    return Thumbnail(views, component.format_description(unit), width, max_distance, window)


def encode_thumbnail(thumbnail: Thumbnail) -> list[list[EncodedView]]:
    """Return the overlays of `thumbnail` as WebP, followed by its distance images if it has any."""
    has_scan = thumbnail.window is not None
    layers = [
        [
            EncodedView(view.name, view.sides, _encode_webp_uri(pixels, has_scan))
            for view in thumbnail.views
            if (pixels := getattr(view, layer)) is not None
        ]
        for layer in ("overlay", "heat")
    ]
    return list(filter(None, layers))


def _encode_webp_uri(pixels: Pixels, has_scan: bool) -> str:
    """Return RGB `pixels` as a WebP data URI: lossy if `has_scan`, and otherwise lossless."""
    stream = io.BytesIO()
    PIL.Image.fromarray(pixels).save(
        stream, "WEBP", lossless=not has_scan, quality=88 if has_scan else 20, method=2
    )
    return f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _choose_projection_plane(planes: list[Plane], component: ErrorComponent, pair: Pair) -> Plane:
    """Return the plane that hides the least of the offset of `component` from the structure."""
    spacing = pair.domain.spacing
    structure_centre = compute_mask_frame(pair.reference or pair.prediction, pair, 1)[0]
    offsets = np.abs(component.voxel - structure_centre) * spacing
    lengths = np.diff(Mask.union([pair.prediction, pair.reference]).bounds, axis=0)[0] * spacing
    return min(planes, key=lambda plane: (offsets + lengths / 4)[plane.normal])


def _render_overlay(
    errors: ErrorAnalysis, viewport: Viewport, greys: Pixels | None, component: ErrorComponent
) -> Pixels:
    """Render contours and errors, with an antialiased white ring around `component.voxel`."""
    pixels = render_layer(errors, viewport, greys)
    x, y = viewport.to_pixel_coordinates(component.voxel)
    pixel_centres = np.arange(viewport.size) + 0.5
    rows, columns = (np.flatnonzero(abs(pixel_centres - at) < _RING_RADIUS + 2) for at in (y, x))
    radii = np.hypot(pixel_centres[columns] - x, pixel_centres[rows, None] - y)
    opacity = (1.2 - np.abs(radii - _RING_RADIUS)).clip(0, 1)
    box = np.ix_(rows, columns)
    pixels[box] += np.rint(opacity[..., None] * (255 - pixels[box])).astype(np.uint8)
    return pixels
