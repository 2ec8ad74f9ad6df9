"""Recognizing segmentation files by extension, listing them, and opening one with its reader."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from importlib import import_module
from pathlib import Path

import numpy as np

from segeval.errors import InputError, UsageError
from segeval.files import get_stat_signature
from segeval.io.image import Image, UnplacedSource
from segeval.io.mask_choice import EVERY_MASK, MaskChoice
from segeval.io.streams import CORRUPTION_ERRORS
from segeval.masks.segmentation import Side

# Extension to the module of `formats` with its `open_image`. Loaded on first use.
FORMATS = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr.gz", ".hdr"), "nifti"),
    **dict.fromkeys((".seg.nrrd", ".nrrd", ".nhdr"), "nrrd"),
    **dict.fromkeys((".mha", ".mhd"), "metaimage"),
    **dict.fromkeys((".mgz", ".mgh"), "mgh"),
    **dict.fromkeys((".png", ".gif", ".bmp", ".pgm", ".ppm", ".pbm", ".jpeg", ".jpg"), "raster"),
    **dict.fromkeys((".tiff", ".tif"), "tiff"),
    **dict.fromkeys((".npy", ".npz"), "npy"),
    ".dcm": "dicom",
}
_EXTENSION = re.compile(f"(?:{'|'.join(map(re.escape, FORMATS))})\\Z")
_NAMED_STRUCTURE_EXTENSIONS = (".seg.nrrd", ".dcm")
_LFS_POINTER = b"version https://git-lfs"
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "HDF5"),
    **dict.fromkeys((".pt", ".pth"), "PyTorch's pickle"),
    **dict.fromkeys((".pkl", ".pickle"), "Python's pickle"),
    **dict.fromkeys((".stl", ".obj", ".ply", ".vtk", ".vtp", ".gii"), "a surface mesh"),
    **dict.fromkeys((".zip", ".tar", ".7z", ".rar", ".tgz"), "an archive"),
    **dict.fromkeys((".json", ".geojson", ".xml"), "annotations as text"),
    ".mat": "MATLAB",
    ".npz": "probabilities or metadata without a label map",
    ".mnc": "MINC",
    ".zarr": "Zarr",
    ".webp": "WebP",
}


class FileError(InputError):
    """An InputError that already names its file."""


def get_extension(path: Path) -> str | None:
    """Return the extension of a segmentation file, or None if `path` is not one."""
    extension = _match_extension(path.name)
    if extension == ".npz" and not _is_label_archive(
        path, get_stat_signature(path), get_stat_signature(path.parent)
    ):
        return None
    return extension


@lru_cache(maxsize=1 << 16)  # discovery looks up each name dozens of times
def _match_extension(name: str) -> str | None:
    match = _EXTENSION.search(name.lower())
    return match[0] if match else None


@lru_cache(maxsize=1 << 16)
def _is_label_archive(path: Path, *stat_signatures: object) -> bool:
    """Return False for a .npz file that only accompanies a case. `stat_signatures` key the cache."""
    from segeval.io.formats.npz import may_hold_labels

    if path.exists() and not path.is_file():
        return False
    siblings = (path.with_name(path.stem + suffix) for suffix in FORMATS if suffix != ".npz")
    return may_hold_labels(path, has_sibling_image=any(map(os.path.lexists, siblings)))


def get_file_format(path: Path) -> str | None:
    """Return the name of the module in `formats` that reads `path`, or None."""
    return FORMATS.get(get_extension(path) or "")


def is_raster(path: Path) -> bool:
    return get_file_format(path) in ("raster", "tiff")


def is_jpeg(path: Path) -> bool:
    return get_extension(path) in (".jpg", ".jpeg")


def describe_unsupported_format(paths: Iterable[Path]) -> str | None:
    """Return a message naming the most frequent known unsupported format in `paths`, or None."""
    counts = Counter(
        suffix for path in paths if (suffix := path.suffix.lower()) in _UNSUPPORTED_FORMATS
    )
    for suffix, _ in counts.most_common(1):
        fix = (
            "Unpack it"
            if _UNSUPPORTED_FORMATS[suffix] == "an archive"
            else "Export NIfTI, NRRD, PNG or .npy"
        )
        return f"{_UNSUPPORTED_FORMATS[suffix]} ({suffix}), which segeval does not read. {fix}."
    return None


def has_names(path: Path) -> bool:
    """Return True if `path` is a directory or has a format that stores structure names."""
    return get_extension(path) in (*_NAMED_STRUCTURE_EXTENSIONS, None) or path.is_dir()


def get_stem(path: Path) -> str:
    """Return the name of `path` without its format's extension, with undecodable bytes escaped."""
    stem = path.name[: len(path.name) - len(_match_extension(path.name) or "")]
    return stem.encode(errors="backslashreplace").decode()


def list_visible_entries(directory: Path) -> list[Path]:
    """List `directory` sorted by name, without dotfiles and __MACOSX.

    Raises `UsageError` if it cannot be listed.
    """
    try:
        names = sorted(os.listdir(directory))  # noqa: PTH208, paths are slow to compare
    except OSError as error:
        raise UsageError(f"{directory} cannot be listed: {error.strerror}.") from None
    return list(_build_visible_paths(str(directory), tuple(names)))


@lru_cache(maxsize=4)  # discovery lists each side five times, and paths are slow to build
def _build_visible_paths(directory: str, names: tuple[str, ...]) -> list[Path]:
    parent = Path(directory)
    return [parent / name for name in names if not name.startswith((".", "__MACOSX"))]


def list_segmentation_files(directory: Path) -> list[Path]:
    """List the files in `directory` that have a supported extension and are not previews."""
    return exclude_previews(
        [path for path in list_visible_entries(directory) if get_extension(path)]
    )


def exclude_previews(files: list[Path]) -> list[Path]:
    """Return only those `files` that have the most preferred kind of format.

    The order is: formats with a medical image header; rasters other than JPEG, and .npy; .npz;
    JPEG.
    """
    with_header = [path for path in files if get_file_format(path) not in ("raster", "tiff", "npy")]
    if with_header:
        return with_header
    lossless = [path for path in files if not is_jpeg(path)]
    return [path for path in lossless if _match_extension(path.name) != ".npz"] or lossless or files


class annotate_errors:
    """Re-raise input, decompression, memory and OS errors as a `FileError` that starts with `path`."""

    def __init__(self, path: Path | str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, FileError):
            return
        path = self._path
        if isinstance(error, InputError):
            raise FileError(f"{path} {error.cause}", *error.fixes) from None
        if isinstance(error, CORRUPTION_ERRORS):
            raise FileError(
                f"{path} is damaged or is not compressed as its name says ({error}). Copy or export it again."
            ) from None
        if isinstance(error, MemoryError):
            raise FileError(
                f"{path} needs more memory than is free. Lower --jobs, or crop it."
            ) from None
        if isinstance(error, OSError):
            raise FileError(
                f"{path} cannot be read: {error.strerror or error}. Check the file and its permissions."
            ) from None


def open_file(
    path: Path, choice: MaskChoice = EVERY_MASK, side: Side | None = None
) -> Image | UnplacedSource:
    """Read the header of `path`. A file without a known extension is opened as DICOM.

    `choice` selects the ROIs of an RTSTRUCT. `side` selects the array of a .npz archive that holds
    both a prediction and a reference.

    Raises `InputError` if `path` is not a regular file, is a Git LFS pointer, or is unreadable.
    """
    # Header values may overflow; non-finite results are rejected where they are used.
    with annotate_errors(path), np.errstate(all="ignore"):
        if not path.is_file():
            if path.exists():
                raise InputError("is not a regular file. Give a regular file instead.")
            if path.is_symlink():
                raise InputError("is a broken link. Restore its target or correct the link.")
        try:
            if _match_extension(path.name) == ".npz":
                return import_module("segeval.io.formats.npz").open_image(path, side)
            file_format = get_file_format(path) or "dicom"
            reader = import_module(f"segeval.io.formats.{file_format}")
            return (
                reader.open_image(path, choice)
                if file_format == "dicom"
                else reader.open_image(path)
            )
        except (InputError, *CORRUPTION_ERRORS):
            with path.open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InputError(
                        "is a Git LFS pointer, not an image. Fetch it with 'git lfs pull'."
                    ) from None
            raise


def get_probabilities_path(prediction: Path) -> Path:
    """Return the path of the .npz probabilities that nnU-Net saves next to `prediction`."""
    # For a .npz prediction, the result must not be the prediction itself.
    is_archive = _match_extension(prediction.name) == ".npz"
    return prediction.parent / f"{prediction.name if is_archive else get_stem(prediction)}.npz"
