"""Case discovery in a directory of DICOM exports, and pairing by frame of reference."""

from __future__ import annotations

from pathlib import Path

from segeval.dataset.layouts import CaseListing, is_broken_link
from segeval.errors import InputError, UsageError
from segeval.io.dicom.detection import is_dicom, is_dicom_directory, iter_files_under
from segeval.io.files import get_extension, get_stem, is_raster, list_visible_entries

_MAX_SERIES_DIRECTORIES = 8


def list_exports(root: Path) -> CaseListing | None:
    """List the cases of `root`: a directory or file per patient, or one patient. None if not DICOM."""
    entries = list_visible_entries(root)
    if any(get_extension(path) and not (is_dicom(path) or is_raster(path)) for path in entries):
        return None
    if any(map(is_dicom, entries)):
        return _list_flat_export(root)
    directories = [entry for entry in entries if not get_extension(entry) and entry.is_dir()]
    exports = [
        directory
        for directory in directories[:_MAX_SERIES_DIRECTORIES]
        if is_dicom_directory(directory)
    ]
    if 2 * len(exports) <= len(directories[:_MAX_SERIES_DIRECTORIES]):
        return None
    if len(directories) <= _MAX_SERIES_DIRECTORIES and _is_single_patient(exports):
        return CaseListing({root.resolve().name: root})
    listing = CaseListing.from_entries(
        (directory.name, directory) for directory in directories if is_dicom_directory(directory)
    )
    listing.skipped_paths = [
        f for f in directories if f.name not in listing.paths and any(iter_files_under(f))
    ]
    listing.paths |= {e.name: e for e in entries if is_broken_link(e)}
    return listing


def _list_flat_export(root: Path) -> CaseListing | None:
    """List the cases of a directory with DICOM files at its top level; None if all are .dcm masks.

    Raises `UsageError` if it mixes several patients and one has several structure sets.
    """
    from segeval.io.dicom.headers import read_export

    export = read_export(root, max_depth=1)
    # The SEG of a radiograph has no frame of reference, so its study identifies the patient.
    mask_frames = {
        header.frame or (None if export.slices else header.study) for header in export.mask_files
    }
    frames = mask_frames | {header.frame for header in export.slices}
    has_dcm_suffixes = all(header.path.suffix.lower() == ".dcm" for header in export.mask_files)
    has_other_files = len(export.mask_files) + len(export.damaged) < sum(
        map(is_dicom, iter_files_under(root))
    )
    if not has_other_files and has_dcm_suffixes:
        return None
    if len(frames - {None}) <= 1 and has_other_files:
        return CaseListing({root.resolve().name: root})
    if has_other_files and len(mask_frames) < len(export.mask_files):
        raise UsageError(
            f"{root} holds the files of several patients, some with several structure sets. Export "
            "each patient to a separate directory."
        )
    files = [*(header.path for header in export.mask_files), *export.damaged]
    return CaseListing.from_entries((get_stem(path), path) for path in files)


def _is_single_patient(directories: list[Path]) -> bool:
    """Return True if `directories` are one patient's separate image, structure and dose series."""
    from segeval.io.dicom.headers import read_export

    if (
        len(directories) < 2
        or len({read_frame_of_reference(directory) for directory in directories} - {None}) > 1
    ):
        return False
    exports = [read_export(directory) for directory in directories]
    return not any(export.mask_files and export.slices for export in exports) and any(
        export.slices for export in exports
    )


def read_frame_of_reference(path: Path) -> str | None:
    """Return the hashed frame of reference of `path`, or of the first file under it that has one.

    Returns None if there is none. Unreadable files are skipped.
    """
    from segeval.io.dicom.headers import read_header

    for file in filter(is_dicom, iter_files_under(path) if path.is_dir() else [path]):
        try:
            if (header := read_header(file)) and header.frame:
                return header.frame
        except (InputError, OSError):
            continue
    return None


def pair_by_frame(predictions: CaseListing, references: CaseListing) -> dict[str, str]:
    """Map reference to prediction names by frame of reference; empty if a frame is missing or repeated."""
    paths = [next(iter(side.paths.values())) for side in (predictions, references)]
    if not all(is_dicom_directory(path) if path.is_dir() else is_dicom(path) for path in paths):
        return {}
    prediction_names, reference_names = (
        {read_frame_of_reference(path): name for name, path in side.paths.items()}
        for side in (predictions, references)
    )
    if (
        None in (*prediction_names, *reference_names)
        or len(prediction_names) != len(predictions.paths)
        or len(reference_names) != len(references.paths)
    ):
        return {}
    return {
        name: prediction_names[frame]
        for frame, name in reference_names.items()
        if frame in prediction_names
    }
