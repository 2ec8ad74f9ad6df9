"""Classification of the files in a DICOM export from their tags. No pixel data is read."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

from segeval.errors import InputError, build_missing_extra_error
from segeval.files import FileLruCache
from segeval.io.dicom.detection import MAX_LEVELS, is_dicom, iter_files_under

try:
    import pydicom
    from pydicom.filereader import read_partial
except ImportError:
    raise build_missing_extra_error("Reading DICOM", "dicom") from None

MASK_KINDS = ("RTSTRUCT", "SEG")
_KEYWORDS = [
    "Modality", "Manufacturer", "SeriesDescription", "SeriesDate", "SeriesTime", "SeriesInstanceUID",
    "FrameOfReferenceUID", "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing",
    "NumberOfFrames", "Rows", "Columns", "StructureSetLabel", "StructureSetDate",
    "StructureSetTime", "ReferencedFrameOfReferenceSequence", "SOPClassUID", "StudyInstanceUID",
]  # fmt: skip
_TAGS = [pydicom.tag.Tag(keyword) for keyword in _KEYWORDS]
_LAST_TAG = int(max(_TAGS))
_PLANE_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
_PLANE_GROUPS = ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")
_SECONDARY_CAPTURE = pydicom.uid.SecondaryCaptureImageStorage  # the prefix of its multi-frame UIDs
_MASK_CLASSES = (
    pydicom.uid.RTStructureSetStorage,
    pydicom.uid.SegmentationStorage,
    "1.2.840.10008.5.1.4.1.1.66.7",  # Label Map Segmentation Storage
)
_SLICE_CLASSES = (
    pydicom.uid.CTImageStorage,
    pydicom.uid.MRImageStorage,
    pydicom.uid.PositronEmissionTomographyImageStorage,
)


class Slice(NamedTuple):
    """The plane of one slice of a scan. UIDs are hashed with `hash_uid`."""

    path: Path
    frame: str | None  # the frame of reference UID
    series: str | None
    position: tuple[float, ...]  # ImagePositionPatient, in LPS mm
    grid: tuple[float, ...]  # the orientation, the pixel spacing, the rows and the columns
    frame_index: int | None = None  # within a multi-frame file


class MultiFrameImage(NamedTuple):
    """An enhanced CT, MR or PET image."""

    frame: str | None
    slices: list[Slice]


class MaskFile(NamedTuple):
    """A structure set or a SEG."""

    path: Path
    kind: str
    frame: str | None
    label: str
    manufacturer: str
    date: str  # with the time, as digits that sort
    study: str | None = None


class Export(NamedTuple):
    """The headers of the DICOM files in a directory, and the paths of the unreadable ones."""

    slices: list[Slice]
    mask_files: list[MaskFile]
    damaged: list[Path]


_export_cache = FileLruCache[Export](size=2)  # both sides of a case are often in one directory
_warnings_lock = RLock()  # overlapping `catch_warnings` blocks would restore each other's filters


@contextmanager
def redact_dicom_errors() -> Iterator[None]:
    """Suppress pydicom's warnings and replace its error messages, which quote tag values.

    Other exceptions become `InputError`, except `FileNotFoundError`, `PermissionError` and
    `MemoryError`.
    """
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (InputError, FileNotFoundError, PermissionError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"is damaged or is not valid DICOM ({type(error).__name__}). Export it again."
            ) from None


def hash_uid(uid: object) -> str | None:
    """Return the SHA-256 hex digest of `uid`, which is safe to store, or None if `uid` is empty."""
    return hashlib.sha256(str(uid).encode()).hexdigest() if uid else None


def read_export(directory: Path, max_depth: int = MAX_LEVELS) -> Export:
    """Read the headers of the DICOM files under `directory`, which may also be a single file."""
    files = [directory] if directory.is_file() else list(iter_files_under(directory, max_depth))
    return _export_cache.get(files, lambda: _read_export_headers(files))


def _read_export_headers(files: list[Path]) -> Export:
    """Sort the DICOM `files` into slices, mask files and unreadable files; skip all others."""
    export = Export([], [], [])
    for path in filter(is_dicom, files):
        try:
            header = read_header(path)
        except (InputError, OSError):
            export.damaged.append(path)
            continue
        if isinstance(header, Slice):
            export.slices.append(header)
        elif isinstance(header, MultiFrameImage):
            export.slices.extend(header.slices)
        elif header:
            export.mask_files.append(header)
    return export


def read_header(path: Path) -> Slice | MultiFrameImage | MaskFile | None:
    """Return the header of a scan or mask file, or None for others (plans, doses, screenshots).

    Raises `InputError` if the file is damaged, such as a slice with an incomplete image plane.
    """
    with redact_dicom_errors(), path.open("rb") as stream:
        tags = read_partial(
            stream, lambda tag, *_: tag > _LAST_TAG, force=True, specific_tags=_TAGS
        )
        sop_class = str(
            tags.get("SOPClassUID") or tags.file_meta.get("MediaStorageSOPClassUID", "")
        )
        kind = tags.get("Modality") or ""
        # A screenshot may copy the modality of what it shows.
        if kind in MASK_KINDS and not sop_class.startswith(_SECONDARY_CAPTURE):
            return _parse_mask_header(path, kind, tags)
        if not kind and (not sop_class or sop_class in (*_MASK_CLASSES, *_SLICE_CLASSES)):
            raise InputError("is damaged: it has no Modality. Export it again.")
        if kind.startswith("RT"):
            return None
        has_position = _has_value(tags, "ImagePositionPatient")
        frame_count = int(tags.get("NumberOfFrames") or 0)
        if frame_count > 1 or (frame_count and not has_position):
            stream.seek(0)
            return _read_frames(path, pydicom.dcmread(stream, force=True, stop_before_pixels=True))
        if not has_position:
            return None
        if not all(_has_value(tags, keyword) for keyword in (*_PLANE_KEYWORDS, "Rows", "Columns")):
            if sop_class in _SLICE_CLASSES:
                raise InputError("is damaged: its image plane is incomplete. Export it again.")
            return None
        return _make_slice(
            path, tags, [_parse_decimal_tag(tags, keyword) for keyword in _PLANE_KEYWORDS]
        )


def _has_value(tags: Any, keyword: str) -> bool:
    return keyword in tags and bool(tags.get_item(keyword).value)


def _make_slice(path: Path, tags: Any, plane: Sequence[Any], index: int | None = None) -> Slice:
    """Return the slice whose `plane` holds the values of `_PLANE_KEYWORDS`."""
    position, orientation, pixel_spacing = (tuple(map(float, values)) for values in plane)
    return Slice(
        path,
        hash_uid(tags.get("FrameOfReferenceUID")),
        hash_uid(tags.get("SeriesInstanceUID")),
        position,
        (*orientation, *pixel_spacing, tags.Rows, tags.Columns),
        index,
    )


def _read_frames(path: Path, dataset: Any) -> MultiFrameImage | None:
    """Return the frames of `dataset` that have an image plane, or None if there are none."""
    planes = zip(
        *map(partial(get_frame_values, dataset), _PLANE_GROUPS, _PLANE_KEYWORDS), strict=True
    )
    slices = [
        _make_slice(path, dataset, plane, index) for index, plane in enumerate(planes) if all(plane)
    ]
    return MultiFrameImage(slices[0].frame, slices) if slices else None


def _parse_decimal_tag(tags: Any, keyword: str) -> tuple[float, ...]:
    return tuple(map(float, split_decimal_string(tags, keyword)))


def split_decimal_string(tags: Any, keyword: str) -> list[Any]:
    """Return the raw values of a decimal-string tag, avoiding pydicom's object per value."""
    value = tags.get_item(keyword).value
    return value.strip(b"\0 ").split(b"\\") if isinstance(value, bytes) else list(value)


def _parse_mask_header(path: Path, kind: str, tags: Any) -> MaskFile:
    """Build a `MaskFile` from `tags` with hashed UIDs; label and date fall back to the series'."""

    def get_text(*keywords: str) -> str:
        return str(next(filter(None, map(tags.get, keywords)), "")).strip()

    frames = [*tags.get("ReferencedFrameOfReferenceSequence", []), tags]
    return MaskFile(
        path,
        kind,
        hash_uid(next(filter(None, (item.get("FrameOfReferenceUID") for item in frames)), None)),
        get_text("StructureSetLabel", "SeriesDescription"),
        get_text("Manufacturer"),
        get_text("StructureSetDate", "SeriesDate") + get_text("StructureSetTime", "SeriesTime"),
        hash_uid(tags.get("StudyInstanceUID")),
    )


def get_frame_items(dataset: Any, keyword: str) -> list[Any]:
    """Return for each frame the item of the functional group `keyword`, or None where it is absent.

    PS3.3 C.7.6.16 lets a writer store a group once for all frames, or in each frame.
    """
    shared_item = _get_item(_get_item(dataset, "SharedFunctionalGroupsSequence"), keyword)
    frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or [None]
    return [_get_item(group, keyword) or shared_item for group in frame_groups]


def get_frame_values(dataset: Any, keyword: str, attribute: str) -> list[Any]:
    """Return for each frame `attribute` of the functional group `keyword`, or None if it is absent."""
    return [item.get(attribute) if item else None for item in get_frame_items(dataset, keyword)]


def _get_item(parent: Any, keyword: str) -> Any:
    sequence = parent.get(keyword) if parent else None
    return sequence[0] if sequence else None
