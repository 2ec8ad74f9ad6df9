"""DICOM SEG: its segments, and the regular grid on which their frames lie."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray

from segeval.errors import InputError, format_list
from segeval.findings import Code, Finding
from segeval.io.dicom.headers import (
    get_frame_items,
    get_frame_values,
    hash_uid,
    redact_dicom_errors,
)
from segeval.io.image import Image, Segment, Slabs, UnplacedSource, build_headerless_geometry
from segeval.kernels import Floats
from segeval.masks.encoding import iter_array_slabs
from segeval.masks.geometry import LPS, Geometry

_MAX_GAP_ERROR = 0.02  # in slices
_MAX_POSITION_ERROR = 0.1  # in voxels
_SAME_PLANE_MM = 0.002
_SAME_VALUE_TOLERANCE = 1e-4


class _FrameLayout(NamedTuple):
    """The grid of a SEG, and the slice on which each of its frames lies."""

    geometry: Geometry
    slice_indices: list[int]  # of each frame
    findings: tuple[Finding, ...] = ()


def open_seg(dataset: Any) -> Image | UnplacedSource:
    """Open the SEG `dataset`: as an `UnplacedSource`, or as a 2-D `Image` if it has no positions."""
    if not (_has_patient_positions(dataset) or _is_tiled(dataset)):
        return _open_frames(dataset, _compute_planar_layout(dataset))
    frame = hash_uid(dataset.get("FrameOfReferenceUID"))
    series = next(
        (item.get("SeriesInstanceUID") for item in dataset.get("ReferencedSeriesSequence", [])),
        None,
    )
    return UnplacedSource(
        frame, hash_uid(series), None, partial(_open_segmentation, dataset, frame)
    )


def _is_tiled(dataset: Any) -> bool:
    return "TotalPixelMatrixRows" in dataset


def _open_segmentation(dataset: Any, frame: str | None, grid: Geometry | None) -> Image:
    """Open a SEG that has positions. `grid` is the scan's or the reference's, if there is one."""
    with redact_dicom_errors():
        if _is_tiled(dataset):
            image = _open_tiles(dataset)
        else:
            image = _open_frames(dataset, _compute_volume_layout(dataset, grid))
    return replace(image, geometry=replace(image.geometry, frame=frame, is_partial=True))


def _list_segments(seg: Any) -> tuple[Segment, ...]:
    """Return the foreground segments: values in one channel for a LABELMAP, else one channel each."""
    is_label_map = seg.SegmentationType == "LABELMAP"
    items = [item for item in seg.SegmentSequence if item.SegmentNumber != _get_background(seg)]
    return tuple(
        Segment(
            str(item.SegmentLabel or ""),
            item.SegmentNumber,
            *((0, item.SegmentNumber) if is_label_map else (index, 1)),
        )
        for index, item in enumerate(items)
    )


def _get_background(seg: Any) -> int | None:
    """Return the stored value that a label map declares as its background.

    Returns None if `seg` is not a LABELMAP or has no PixelPaddingValue.
    """
    return seg.get("PixelPaddingValue") if seg.SegmentationType == "LABELMAP" else None


def _read_frame(seg: Any, index: int) -> NDArray[Any]:
    """Return the stored values of frame `index`, row × column."""
    if seg.BitsAllocated > 1 or seg.file_meta.TransferSyntaxUID.is_compressed:
        return np.asarray(pydicom.pixels.pixel_array(seg, index=index))
    # Binary frames are packed without padding, so one may start within a byte.
    pixel_count = seg.Rows * seg.Columns
    first_byte, first_bit = divmod(index * pixel_count, 8)
    packed = np.frombuffer(seg.PixelData, np.uint8, (first_bit + pixel_count + 7) // 8, first_byte)
    bits = np.unpackbits(packed, bitorder="little")[first_bit : first_bit + pixel_count]
    return bits.reshape(seg.Rows, seg.Columns)


def _open_frames(seg: Any, layout: _FrameLayout) -> Image:
    """Stack the frames of `seg` by `layout`. highdicom's volumes exclude tilted and 2-D sources.

    Raises `InputError` if `seg` is big-endian, or has several frames for one segment and position.
    """
    if not seg.file_meta.TransferSyntaxUID.is_little_endian:
        raise InputError("has a big-endian transfer syntax. Export it as little-endian.")
    segments, channels = _list_segments(seg), [0] * len(layout.slice_indices)
    if seg.SegmentationType != "LABELMAP":
        channel_by_number = {segment.number: segment.channel for segment in segments}
        numbers = get_frame_values(seg, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        channels = [channel_by_number[number] for number in numbers]
    keys = zip(channels, layout.slice_indices, strict=True)
    frame_indices = {key: index for index, key in enumerate(keys)}
    if len(frame_indices) != int(seg.NumberOfFrames):
        raise InputError(
            f"has {seg.NumberOfFrames} frames for {len(frame_indices)} combinations of segment and "
            "position, as a time series does. Export one SEG for each time point."
        )
    channel_count = 1 + max((segment.channel for segment in segments), default=0)
    columns, rows, slice_count = layout.geometry.shape
    background = _get_background(seg)
    scale = np.float32(seg.MaximumFractionalValue) if seg.SegmentationType == "FRACTIONAL" else None

    def read_slabs() -> Slabs:
        dtype = np.uint16 if seg.BitsAllocated > 8 else np.uint8
        for channel in range(channel_count):
            volume = np.zeros((slice_count, rows, columns), dtype)
            with redact_dicom_errors():
                for index in range(slice_count):
                    if (channel, index) in frame_indices:
                        volume[index] = _read_frame(seg, frame_indices[channel, index])
            if background:
                volume[volume == background] = 0
            for slab in iter_array_slabs(volume.T):
                yield slab if scale is None else slab / scale

    return Image(
        layout.geometry, read_slabs, channel_count, findings=layout.findings, segments=segments
    )


def _open_tiles(dataset: Any) -> Image:
    """Open the SEG of a whole-slide image, whose frames are tiles of one plane.

    Raises `InputError` if the tiles form no regular volume.
    """
    import highdicom  # which is slow to import

    seg = highdicom.seg.Segmentation.from_dataset(dataset, copy=False)
    volume = seg.get_volume_geometry()
    if volume is None:
        raise InputError("has frames that form no regular volume. Export it on a regular grid.")
    # highdicom's axes are slice, row, column.
    geometry = Geometry.from_steps(
        volume.spatial_shape[::-1], volume.affine[:3, 2::-1].T, volume.affine[:3, 3], LPS
    )
    numbers, is_label_map = list(seg.segment_numbers), seg.SegmentationType == "LABELMAP"

    def read_slabs() -> Slabs:
        for segment_numbers in [numbers] if is_label_map else [[number] for number in numbers]:
            with redact_dicom_errors():
                array = seg.get_volume(
                    segment_numbers=segment_numbers, combine_segments=is_label_map
                ).array
            yield from iter_array_slabs(array.reshape(volume.spatial_shape).T)

    return Image(
        geometry, read_slabs, 1 if is_label_map else len(numbers), segments=_list_segments(seg)
    )


def _has_patient_positions(seg: Any) -> bool:
    return any(get_frame_values(seg, "PlanePositionSequence", "ImagePositionPatient"))


def _compute_planar_layout(seg: Any) -> _FrameLayout:
    """Return the 2-D grid of a SEG whose source image has no position, such as a radiograph.

    Raises `InputError` if it refers to several source images or frames.
    """
    derivations = get_frame_items(seg, "DerivationImageSequence")
    source_frames = {
        (source.get("ReferencedSOPInstanceUID"), str(source.get("ReferencedFrameNumber") or 1))
        for derivation in filter(None, derivations)
        for source in derivation.get("SourceImageSequence", [])[:1]
    }
    if len(source_frames) > 1:
        raise InputError(
            f"segments {len(source_frames)} source images or frames, and has no "
            "ImagePositionPatient to stack them by. Export one SEG for each."
        )
    geometry = build_headerless_geometry((int(seg.Columns), int(seg.Rows)), "pixel")
    if (spacing := _get_common_value(seg, "PixelMeasuresSequence", "PixelSpacing")) is not None:
        y, x = spacing.tolist()
        geometry = replace(geometry, affine=np.diag([x, y, 1, 1]), pixdim=(x, y, 1.0), unit="mm")
    return _FrameLayout(geometry, [0] * len(derivations))


def _compute_volume_layout(seg: Any, grid: Geometry | None) -> _FrameLayout:
    """Return the grid of `seg` in patient coordinates.

    A SEG omits empty frames. `grid`, the scan's or the reference's, supplies the slice spacing and
    the gantry tilt if the remaining frames do not determine them.

    Raises `InputError` if a position, orientation or pixel spacing is missing, or the frames form
    no regular volume.
    """
    orientation = _get_common_value(seg, "PlaneOrientationSequence", "ImageOrientationPatient")
    pixel_spacing = _get_common_value(seg, "PixelMeasuresSequence", "PixelSpacing")
    stored_positions = get_frame_values(seg, "PlanePositionSequence", "ImagePositionPatient")
    if orientation is None or pixel_spacing is None or not all(stored_positions):
        raise InputError(
            "has frames without ImagePositionPatient, ImageOrientationPatient or PixelSpacing. "
            "Export it again."
        )
    directions, positions = orientation.reshape(2, 3), np.array(stored_positions, float)
    pixel_steps = directions * pixel_spacing[::-1, None]
    normal = np.cross(*directions[::-1])  # right-handed for (slice, row, column)
    normal /= np.linalg.norm(normal)
    origin = positions[(positions @ normal).argmin()]
    offsets = positions - origin
    grid_step = _find_slice_step(grid, normal)
    direction = _find_stack_direction(offsets, normal, grid_step, float(pixel_spacing.min()))
    grid_spacing = None if grid_step is None else abs(float(grid_step @ normal))
    spacing, findings = _choose_slice_spacing(
        seg, offsets @ normal, float(np.linalg.norm(direction)), grid_spacing
    )
    steps = np.vstack([pixel_steps, direction * spacing])
    indices = offsets @ np.linalg.inv(steps)
    slice_indices = np.rint(indices[:, 2]).astype(int)
    error = np.abs(indices - np.outer(slice_indices, (0, 0, 1))).max()
    if not error <= _MAX_POSITION_ERROR:
        raise InputError(
            f"has frames that form no regular volume: one is {error:.2g} voxels off the grid of the "
            "others. Export it on a regular grid."
        )
    shape = (seg.Columns, seg.Rows, slice_indices.max() + 1)
    return _FrameLayout(
        Geometry.from_steps(shape, steps, origin, LPS), slice_indices.tolist(), findings
    )


def _get_common_value(seg: Any, keyword: str, attribute: str) -> Floats | None:
    """Return the numbers of `attribute`, on which all frames that state it must agree.

    Returns None if no frame states it. Raises `InputError` if the frames disagree.
    """
    stated = [value for value in get_frame_values(seg, keyword, attribute) if value]
    if not stated:
        return None
    values = np.array(stated, float).reshape(len(stated), -1)
    if (is_different := (np.abs(values - values[0]) > _SAME_VALUE_TOLERANCE).any(axis=1)).any():
        raise InputError(
            f"has frames that form no regular volume: {attribute} is {values[0].tolist()} in one and "
            f"{values[is_different][0].tolist()} in another. Export it on a regular grid."
        )
    return np.asarray(values[0])


def _get_length(seg: Any, attribute: str) -> float:
    """Return `attribute` of the pixel measures in mm, or 0 if it is absent."""
    value = _get_common_value(seg, "PixelMeasuresSequence", attribute)
    return 0.0 if value is None else abs(float(value[0]))


def _find_slice_step(grid: Geometry | None, normal: Floats) -> Floats | None:
    """Return, in LPS, the step of the axis of `grid` that advances furthest along `normal`.

    Returns None if `grid` is None or has no axis directions.
    """
    if not (grid and grid.has_directions):
        return None
    steps = grid.affine[:3, :3].T * LPS
    return np.asarray(steps[np.abs(steps @ normal).argmax()])


def _find_stack_direction(
    offsets: Floats, normal: Floats, grid_step: Floats | None, pixel_mm: float
) -> Floats:
    """Return the displacement between frames per mm along `normal`. A gantry tilt makes it oblique.

    `offsets` holds the frames' relative positions in mm, with shape (n, 3). The result is parallel
    to the first of `grid_step` and `normal` that fits them within `_MAX_POSITION_ERROR` pixels of
    size `pixel_mm`, or else to the highest frame's offset.
    """
    heights, candidates = offsets @ normal, [normal]
    if grid_step is not None:
        candidates.insert(0, grid_step / (grid_step @ normal))
    for direction in candidates:
        if np.abs(offsets - np.outer(heights, direction)).max() <= _MAX_POSITION_ERROR * pixel_mm:
            return direction
    if heights.max() < _SAME_PLANE_MM:
        return normal
    return np.asarray(offsets[heights.argmax()] / heights.max())


def _choose_slice_spacing(
    seg: Any, heights: Floats, stack_length: float, grid_spacing: float | None
) -> tuple[float, tuple[Finding, ...]]:
    """Return the distance between adjacent planes in mm, and a finding if it is an assumption.

    `stack_length` is 1 / cos(tilt). Writers state either that distance or the table increment.

    Raises `InputError` if no spacing fits `heights`, or a single slice has no known thickness.
    """
    gaps = np.diff(np.unique(heights))
    gaps = gaps[gaps > _SAME_PLANE_MM]

    def fit_spacing(spacing: float) -> float | None:
        """Return `spacing`, or `spacing` as a table increment, if every gap is a multiple of it."""
        candidates, fits = [spacing, spacing / stack_length] if spacing > 0 else [], []
        if grid_spacing and np.isclose(candidates, grid_spacing, rtol=1e-5).any():
            candidates = [min(candidates, key=lambda value: abs(value - grid_spacing))]
        for candidate in candidates:
            counts = np.rint(gaps / candidate).clip(min=1)
            errors = gaps / candidate - counts
            if (np.abs(errors) <= _MAX_GAP_ERROR).all():
                drift = abs(errors.sum())
                # The rounding of a stated spacing accumulates over many slices.
                refined = gaps.sum() / counts.sum() if drift > _MAX_GAP_ERROR / 2 else candidate
                fits.append((drift, float(refined)))
        return min(fits, key=itemgetter(0))[1] if fits else None

    thickness = _get_length(seg, "SliceThickness")
    if stated := _get_length(seg, "SpacingBetweenSlices"):
        spacing = fit_spacing(stated)
    else:
        spacing = fit_spacing(thickness)
        if spacing and np.isclose(gaps, spacing, rtol=1e-2).any():
            return spacing, ()
        if grid_spacing and (fitted := fit_spacing(grid_spacing)):
            return fitted, ()
        source = "slice thickness" if spacing else "smallest distance between frames"
        if not (spacing or len(gaps)):
            raise InputError("has one slice and states no thickness. Give its scan with --images.")
        if spacing := spacing or fit_spacing(float(gaps.min())):
            message = f"states no slice spacing, so its {source} of {spacing:g} mm was taken."
            return spacing, (Finding("warning", Code.SLICE_THICKNESS, message),)
    if spacing:
        return spacing, ()
    raise InputError(
        "has frames that form no regular volume: they are "
        f"{format_list(np.unique(gaps.round(2)).tolist())} mm apart, and SpacingBetweenSlices is "
        f"{stated or 'absent'}. Export it on a regular grid."
    )
