"""Parsing a DICOM RTSTRUCT into contours in RAS millimetres."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import pydicom

from segeval.errors import InputError, format_list
from segeval.findings import Code, Finding
from segeval.io.dicom.contours import Contours
from segeval.io.dicom.headers import hash_uid, split_decimal_string
from segeval.io.image import UnplacedSource
from segeval.io.mask_choice import MaskChoice
from segeval.kernels import Floats
from segeval.masks.geometry import LPS

_XOR = "CLOSEDPLANAR_XOR"
_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", _XOR)
_MAX_COORDINATE_MM = 1e6
_SEQUENCE_END = b"\xfe\xff\xdd\xe0\0\0\0\0"
_SERIES_SEQUENCE_PATH = (
    "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence",
)  # fmt: skip


def open_structure_set(dataset: Any, choice: MaskChoice) -> UnplacedSource:
    """Read the points of the ROIs that are scored, and only the names of the others.

    Raises `InputError` if the scored ROIs are in several frames of reference.
    """
    _require_complete_contours(dataset)
    regions = {int(region.ROINumber): region for region in dataset.StructureSetROISequence}
    contours, frames, open_roi_names = Contours(choice=choice), set(), []
    for entry in dataset.ROIContourSequence:
        number = int(entry.ReferencedROINumber)
        name = str(regions[number].ROIName or number) if number in regions else ""
        if not (name and _has_contours(entry)):  # an ROI without contours is an unused template
            continue
        if not choice.is_scored(name):
            contours.outlines.setdefault(name, [])
            continue
        closed = [
            item
            for item in entry.ContourSequence
            if item.ContourGeometricType in _CLOSED_CONTOUR_TYPES
        ]
        if len(closed) < len(entry.ContourSequence):
            open_roi_names.append(name)
        if closed:
            frames.add(hash_uid(regions[number].get("ReferencedFrameOfReferenceUID")))
            _add_roi(contours, name, closed)
            if any(contour.ContourGeometricType == _XOR for contour in closed):
                contours.xor_names.add(name)
    if len(frames) > 1:
        raise InputError(
            "has structures in several frames of reference. Export one image's structures."
        )
    if open_roi_names:
        message = (
            f"has points or open lines, which enclose nothing, in: {format_list(open_roi_names)}."
        )
        contours.findings += (Finding("info", Code.OPEN_CONTOURS, message),)
    if not frames:
        frames = {hash_uid(item.get("ReferencedFrameOfReferenceUID")) for item in regions.values()}
    contours.frame = min(filter(None, frames), default=None)
    return UnplacedSource(
        contours.frame, _get_referenced_series(dataset), contours.points, contours.on_grid
    )


def _has_contours(entry: Any) -> bool:
    stored = entry.get_item("ContourSequence")
    return stored is not None and bool(stored.value)


def _add_roi(contours: Contours, name: str, closed_contours: list[Any]) -> None:
    """Add the points of `closed_contours` to `contours` under `name`, or record it as unusable."""
    is_repeated, contours.outlines[name] = name in contours.outlines, []
    try:
        outlines = list(map(_parse_contour_points, closed_contours))
    except (ValueError, TypeError, AttributeError):
        contours.unusable[name] = "has contours that are damaged. Export it again."
        return
    if is_repeated:
        contours.unusable[name] = "is the name of two ROIs. Rename one of them."
    elif not all((np.abs(points) < _MAX_COORDINATE_MM).all() for points in outlines):
        contours.unusable[name] = (
            "has coordinates that are not finite or exceed 1,000,000 mm. Export it again."
        )
    else:
        contours.outlines[name] = [points for points in outlines if len(points)]


def _parse_contour_points(contour: Any) -> Floats:
    """Return the points of `contour` with shape (n, 3), in RAS mm."""
    numbers = np.array(list(map(float, split_decimal_string(contour, "ContourData"))))
    return numbers.reshape(int(contour.NumberOfContourPoints), 3) * LPS


def _get_referenced_series(dataset: Any) -> str | None:
    """Return the hashed UID of the first image series that `dataset` references, or None."""
    items = [dataset]
    for keyword in _SERIES_SEQUENCE_PATH:
        items = [inner for item in items for inner in item.get(keyword, [])]
    return hash_uid(items[0].get("SeriesInstanceUID")) if items else None


def _require_complete_contours(dataset: Any) -> None:
    """Raise `InputError` if the file is truncated within its contours, which pydicom does not detect."""
    if "RTROIObservationsSequence" in dataset:  # which follows the contours
        return
    stored = dataset.get_item("ROIContourSequence")
    if getattr(stored, "is_raw", False):
        is_complete = len(stored.value) == stored.length
    else:  # a sequence of undefined length ends with a delimiter
        with Path(dataset.filename).open("rb") as stream:
            stream.seek(-len(_SEQUENCE_END), os.SEEK_END)
            is_last = max(dataset.keys()) == pydicom.tag.Tag("ROIContourSequence")
            is_complete = stored is not None and (not is_last or stream.read() == _SEQUENCE_END)
    if not is_complete:
        raise InputError("is truncated: it ends within its contours. Copy it again.")
