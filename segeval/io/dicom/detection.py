"""Detection of DICOM files by extension or content, without importing a DICOM library."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from segeval.io.files import get_extension, get_file_format, list_visible_entries

MAX_LEVELS = 4  # study, series, and two more, as archives nest them
_NON_DICOM_SUFFIXES = (
    ".txt", ".json", ".xml", ".csv", ".pdf", ".zip", ".yaml", ".md", ".log", ".raw", ".npz", ".pkl",
)  # fmt: skip


def is_dicom(path: Path) -> bool:
    """Return True if `path` ends in .dcm, or has an unknown extension and starts like DICOM."""
    if get_extension(path):
        return get_file_format(path) == "dicom"
    if path.suffix.lower() in _NON_DICOM_SUFFIXES or path.name.upper() == "DICOMDIR":
        return False
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                start = stream.read(132)
            # Older systems leave out the preamble, and begin with group 8.
            return start[128:] == b"DICM" or (start[:2] == b"\x08\x00" and start[3:4] == b"\0")
    return False


def iter_files_under(directory: Path, max_depth: int = MAX_LEVELS) -> Iterator[Path]:
    """Yield the files in `directory`, then those in its subdirectories, up to `max_depth` levels."""
    entries = list_visible_entries(directory) if os.access(directory, os.R_OK) else []
    subdirectories = {entry for entry in entries if not get_extension(entry) and entry.is_dir()}
    yield from (entry for entry in entries if entry not in subdirectories)
    for entry in sorted(subdirectories) if max_depth > 1 else ():
        yield from iter_files_under(entry, max_depth - 1)


def is_dicom_directory(directory: Path, max_depth: int = MAX_LEVELS) -> bool:
    """Return True if `directory` has DICOM files and no other masks. Top-level files take precedence."""
    top_level_files = list(iter_files_under(directory, max_depth=1))
    if any(
        get_file_format(path) not in (None, "dicom", "raster", "tiff") for path in top_level_files
    ):
        return False
    if any(map(is_dicom, top_level_files)):
        return True
    if max_depth == 1:
        return False
    all_files = list(iter_files_under(directory, max_depth))
    has_other_masks = any(get_extension(path) and not is_dicom(path) for path in all_files)
    return not has_other_masks and any(map(is_dicom, all_files))


class SelectedMaskFile(NamedTuple):
    """One side's file in an export."""

    path: Path
    note: str | None  # the reason for selecting it, if no protocol key did
