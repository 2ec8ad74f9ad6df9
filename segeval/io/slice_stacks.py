"""A volume stored as a directory of numbered raster images."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd
from pathlib import Path
from typing import Any

import numpy as np

from segeval.errors import InputError, format_count
from segeval.findings import Code, Finding
from segeval.io.files import (
    annotate_errors,
    get_stem,
    is_raster,
    list_segmentation_files,
    open_file,
)
from segeval.io.image import Image, Slabs
from segeval.io.rasters import ColourImageError
from segeval.kernels import Ints
from segeval.protocol.labels import BLACK
from segeval.protocol.model import Protocol

_MAX_BLANK_SLICES = 5000


def index_numbered_rasters(files: Sequence[Path]) -> dict[int, Path]:
    """Map slice numbers, ascending, to `files`; empty unless they are rasters differing in one number."""
    if len(files) < 2 or not all(map(is_raster, files)):
        return {}
    parts = [re.split(r"(\d+)", get_stem(file)) for file in files]
    if len({len(tokens) for tokens in parts}) > 1:
        return {}
    varying = [
        index for index, tokens in enumerate(zip(*parts, strict=True)) if len(set(tokens)) > 1
    ]
    if len(varying) != 1 or varying[0] % 2 == 0:
        return {}
    numbered = {int(tokens[varying[0]]): file for tokens, file in zip(parts, files, strict=True)}
    return dict(sorted(numbered.items())) if len(numbered) == len(files) else {}


def find_slice_files(directory: Path) -> dict[int, Path]:
    """Map slice numbers to the raster files in `directory`; empty if it is not a slice stack."""
    return index_numbered_rasters(list_segmentation_files(directory))


def infer_number_range(numbers: Sequence[int]) -> range:
    """Return the range with the largest step that contains the two or more ascending `numbers`."""
    step = gcd(*(b - a for a, b in pairwise(numbers)))
    return range(numbers[0], numbers[-1] + 1, step)


def open_slices(slices: dict[int, Path], reference_numbers: Sequence[int] = ()) -> Image:
    """Stack `slices`, files by slice number, into a 3-D image in which missing numbers are blank.

    `reference_numbers` are the slice numbers of the reference, if `slices` are a prediction and the
    reference is a stack too. The image then covers those as well.

    Raises `InputError` if the numbers are too far apart, or the files are not single-channel 2-D
    images of one size.
    """
    numbers, start = _align_slice_numbers(list(slices), reference_numbers)
    if len(numbers) > len(slices) + _MAX_BLANK_SLICES:
        raise InputError(
            f"has {len(slices)} images for the slice numbers {numbers[0]} to {numbers[-1]}, which are too "
            "far apart for one volume. Renumber them."
        )
    images = {number: _open_slice(path) for number, path in slices.items()}
    first = next(iter(images.values()))
    x, y, _ = first.geometry.shape
    for number, image in images.items():
        if (*image.geometry.shape, image.channels) != (x, y, 1, 1):
            raise InputError(
                f"has images that are not the slices of one volume: {slices[number].name} is "
                f"{image.geometry.size} with {format_count(image.channels, 'channel')}, not {x}×{y} with 1. "
                "To score them as separate cases, give a pattern."
            )
    geometry = replace(
        first.geometry, shape=(x, y, len(numbers)), ndim=3, affine=np.eye(4), unit="pixel"
    )

    def iter_stacked_slabs(read: Callable[[Image], Slabs], blank: int) -> Slabs:
        dtype: Any = None
        for number in numbers:
            with annotate_errors(slices.get(number, "")):
                parts = read(images[number]) if number in images else [np.full(x * y, blank)]
                for part in parts:
                    # All slabs need one dtype. It is widened, as a blank first slice may be 1-bit.
                    dtype = dtype or (np.int32 if part.dtype.kind in "biu" else np.float32)
                    if not np.can_cast(part.dtype, dtype, "same_kind"):
                        raise InputError(
                            f"has dtype {part.dtype}, but the first slice holds integers. Save all "
                            "slices with one dtype."
                        )
                    yield part.astype(dtype)

    def iter_value_slabs() -> Slabs:
        yield from iter_stacked_slabs(lambda image: image.slabs(), 0)
        if len({palette.tobytes() for palette in iter_palettes()}) > 1:
            raise ColourImageError("has slices with different palettes.")

    def iter_palettes() -> Iterator[Ints]:
        return (
            slice_palette
            for image in images.values()
            if (slice_palette := image.palette()) is not None
        )

    affine = np.eye(4)
    affine[2, 3] = start
    message = f"has no image for {len(numbers) - len(slices)} of its slices, taken as blank."
    findings = (
        [] if len(numbers) == len(slices) else [Finding("warning", Code.BLANK_SLICES, message)]
    )
    findings += first.findings
    if spacings := {i.geometry.pixdim[:2] for i in images.values() if i.geometry.unit == "mm"}:
        message = (
            f"has slices that state the pixel size {min(spacings)} mm, which is not used because they "
            "state no slice spacing. If it is the reference, set geometry.spacing to [x, y, z]."
        )
        findings.append(Finding("warning", Code.ODD_METADATA, message))
    return Image(
        replace(
            geometry, pixdim=(1.0, 1.0, 1.0), affine=affine, may_be_cropped=bool(reference_numbers)
        ),
        iter_value_slabs,
        findings=tuple(findings),
        data_files=(*slices.values(), *(path for i in images.values() for path in i.data_files)),
        colours=lambda: iter_stacked_slabs(lambda image: (image.colours or image.slabs)(), BLACK),
        palette=lambda: next(iter_palettes(), None),
    )


def _open_slice(path: Path) -> Image:
    image = open_file(path)
    assert isinstance(image, Image)
    return image


def _align_slice_numbers(numbers: list[int], reference_numbers: Sequence[int]) -> tuple[range, int]:
    """Return the slice numbers to stack, and the reference's slice index of the first of them.

    Raises `InputError` if `numbers` cannot be aligned unambiguously with `reference_numbers`.
    """
    full_range = infer_number_range(numbers)
    if not reference_numbers:
        return full_range, 0
    reference_range = infer_number_range(reference_numbers)
    is_offset_by_one = {numbers[0], reference_numbers[0]} == {0, 1}
    if is_offset_by_one and len(full_range) == len(reference_range):
        return full_range, 0
    # One side may count from 1 and also lack its last slice, which would shift all others.
    may_be_shifted = is_offset_by_one and len(numbers) == len(full_range)
    if may_be_shifted or any(
        (number - reference_range[0]) % reference_range.step for number in numbers
    ):
        raise InputError(
            f"has {len(numbers)} slices from {numbers[0]}, and the reference "
            f"{len(reference_range)} from {reference_range[0]}. "
            "Save every slice on both sides, blank ones too, under the same numbers."
        )
    first, last = min(numbers[0], reference_range[0]), max(numbers[-1], reference_range[-1])
    start_index = (first - reference_range[0]) // reference_range.step
    return range(first, last + 1, reference_range.step), start_index


def is_stack(path: Path, protocol: Protocol) -> bool:
    """Return True if `cases.slices` is set and `path` is a directory of numbered slices."""
    return bool(protocol.cases.slices and path.is_dir() and find_slice_files(path))
