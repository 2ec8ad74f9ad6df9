"""One side of a case as a directory with one mask file per structure. Overlaps are kept."""

from __future__ import annotations

import re
from math import prod
from pathlib import Path
from typing import Any

from segeval.errors import InputError
from segeval.files import compute_file_sha256
from segeval.io.files import (
    annotate_errors,
    get_extension,
    get_stem,
    is_raster,
    list_segmentation_files,
    open_file,
)
from segeval.io.image import Image, MaskSet, Source, UnplacedSource
from segeval.io.labels import read_labels
from segeval.masks.alignment import find_placement
from segeval.masks.geometry import GeometryRules
from segeval.masks.mask import Mask
from segeval.masks.segmentation import Segmentation, normalize_name
from segeval.threads import map_in_threads

_PATTERN_HINT = (
    'If the directory holds a label map, give a pattern such as "directory/{case}/NAME".'
)


def get_structure_name(path: Path) -> str:
    """Return the stem of `path`, without a prefix that repeats the name of its directory."""
    return re.sub(rf"^{re.escape(path.parent.name)}[_ -]+(?=[^\W\d])", "", get_stem(path))


def open_structure_directory(directory: Path) -> MaskSet:
    """Open each file in `directory` as one named mask, on the grid of the largest file.

    Raises `InputError` if there is no mask file, two files name one structure, or a file is a
    structure set or does not fit that grid.
    """
    images: dict[Path, Image] = {}
    path_by_name: dict[str, Path] = {}
    for path in list_segmentation_files(directory):
        if (
            other := path_by_name.setdefault(normalize_name(get_structure_name(path)), path)
        ) != path:
            raise InputError(
                f"has {other.name} and {path.name} for one structure. Give each a distinct name."
            )
        image: Source | UnplacedSource = open_file(path)
        if isinstance(image, UnplacedSource) and not image.is_contours:
            image = image.on_grid(None)
        if not isinstance(image, Image):
            raise InputError(f"holds the structure set {path.name}. {_PATTERN_HINT}")
        images[path] = image
    if not images:
        raise InputError("holds no mask file. Add the case's masks.")
    grid = max((image.geometry for image in images.values()), key=lambda g: prod(g.shape))
    placements = {}
    for path, image in images.items():
        with annotate_errors(f"{path}, compared with the largest grid in its directory,"):
            placements[path] = find_placement(image.geometry, grid, GeometryRules.model_construct())
            if not placements[path].is_within(grid.shape):
                raise InputError("extends beyond it. Export all structures on one grid.")
    findings = tuple(
        dict.fromkeys(finding for image in images.values() for finding in image.findings)
    )

    def decode_mask(path: Path) -> Mask:
        with annotate_errors(path):
            masks = list(read_labels(images[path]).masks.values())
            if len(masks) > 1:
                raise InputError(f"holds {len(masks)} labels, not one structure's mask.")
        return Mask.union(masks)

    def get_content_key(path: Path) -> object:
        """Return a key that is equal for files with the same voxels, as empty masks often are."""
        if images[path].data_files:
            return path
        with annotate_errors(path):
            return get_extension(path), compute_file_sha256(path)

    def read_masks() -> dict[str, Mask]:
        """Read each file's mask by structure name, decoding each distinct content once."""
        first_paths: dict[object, Path] = {}
        originals = {path: first_paths.setdefault(get_content_key(path), path) for path in images}
        distinct = list(first_paths.values())
        # Pillow's warnings are not thread-safe.
        map_paths: Any = map if any(map(is_raster, distinct)) else map_in_threads
        decoded = dict(zip(distinct, map_paths(decode_mask, distinct), strict=True))
        return {
            get_structure_name(path): placements[path].transform_mask(decoded[original])
            for path, original in originals.items()
        }

    def read_segmentation() -> Segmentation:
        try:
            masks = read_masks()
        except InputError as error:
            raise type(error)(f"{error.cause} {_PATTERN_HINT}") from None
        names = {name: name for name in masks}
        return Segmentation(
            grid, masks, findings, may_overlap=True, names=names, omits_unannotated=True
        )

    files = tuple(file for path, image in images.items() for file in (path, *image.data_files))
    return MaskSet(
        grid, read_segmentation, findings, files, names=tuple(map(get_structure_name, images))
    )
