"""Raster pixels as an image, by stored value or by colour class. x runs along a row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.errors import InputError, SuggestedFix
from segeval.findings import Code, Finding
from segeval.io.files import FileError
from segeval.io.image import Image, Slabs
from segeval.kernels import Ints
from segeval.masks.encoding import iter_array_slabs
from segeval.masks.geometry import Geometry
from segeval.masks.segmentation import Side
from segeval.protocol.input_sections import ValueRules
from segeval.protocol.labels import BLACK, COLOUR_OFFSET, format_colour, format_label_yaml

MAX_PIXELS = 1 << 30  # an image or a stack is decoded into memory at once
_JPEG_TINT = 12  # the largest channel difference that JPEG introduces in a grey pixel
_GREY = 0x010101

# Colour distances are the largest difference in any RGB band (Chebyshev).
NEAR_BLACK_DISTANCE = 12  # the largest JPEG error in a uniformly black area
_MAX_SAME_CLASS_DISTANCE = 48
DISTINCT_CLASS_DISTANCE = 100  # too far from any listed colour to be its blurred form


class ColourImageError(FileError):
    """A raster image whose pixels have no scalar value. The handler adds the file name."""


class Pixels(NamedTuple):
    """The decoded pixels of a raster file."""

    values: NDArray[Any]  # [page ×] row × column × sample
    palette: NDArray[Any] | None = None  # stored value × RGB
    is_lossy: bool = False

    def drop_alpha(self) -> NDArray[Any]:
        """Return `values` without the alpha sample. Raises `InputError` if alpha encodes the mask."""
        if self.values.shape[-1] in (1, 3):
            return self.values
        colours, alpha = self.values[..., :-1], self.values[..., -1]
        if alpha.min() != alpha.max() and not (colours.any() and alpha[colours.any(axis=-1)].all()):
            raise InputError(
                "stores its mask in the alpha channel. Save it in greyscale, without transparency."
            )
        return colours

    def to_scalar_values(self) -> NDArray[Any]:
        """Return each pixel's grey value or palette index. Raises `ColourImageError` for RGB colours."""
        samples = self.drop_alpha()
        if samples.shape[-1] > 1:
            red, green, blue = np.moveaxis(samples, -1, 0)
            spread = np.maximum(np.maximum(red, green), blue) - np.minimum(
                np.minimum(red, green), blue
            )
            if spread.max() > _JPEG_TINT * self.is_lossy:
                raise ColourImageError("is a colour image.")
        return samples[..., 0]

    def to_packed_colours(self) -> NDArray[Any]:
        """Return each pixel's colour as `pack_rgb` encodes it.

        Raises `InputError` if there is no palette and the samples are neither uint8 nor bool.
        """
        samples = self.drop_alpha()
        if self.palette is not None:
            return pack_rgb(self.palette).astype(np.int32)[samples[..., 0]]
        if samples.dtype == bool:
            samples = samples * np.uint8(255)
        if samples.dtype != np.uint8:
            raise InputError(
                f"has dtype {samples.dtype}, but colours need 8-bit values. Save it as uint8."
            )
        return pack_rgb(samples) if samples.shape[-1] == 3 else pack_greys(samples[..., 0])


def pack_rgb(rgb: NDArray[Any]) -> NDArray[Any]:
    """Encode 8-bit `rgb` of shape (..., 3) as the labels `COLOUR_OFFSET + 0xRRGGBB`."""
    red, green, blue = (rgb[..., band].astype(np.int32) for band in range(3))
    return COLOUR_OFFSET + (red << 16) + (green << 8) + blue


def unpack_rgb(colours: NDArray[Any]) -> NDArray[Any]:
    """Decode the result of `pack_rgb` to shape (..., 3)."""
    return (np.asarray(colours)[..., None] >> np.array([16, 8, 0])) & 255


def pack_greys(values: NDArray[Any]) -> NDArray[Any]:
    """Encode 8-bit grey `values` as `pack_rgb` would encode the same colours."""
    return COLOUR_OFFSET + _GREY * values.astype(np.int32)


def report_orientation(orientation: Any) -> tuple[Finding, ...]:
    """Return a warning if the TIFF or EXIF `orientation` tag rotates or mirrors the stored pixels."""
    if orientation not in range(2, 9):
        return ()
    message = (
        f"has the orientation tag {int(orientation)}, so viewers rotate or mirror it. The tag is not "
        "applied: pixels are scored as stored. Check that the other side is stored the same way."
    )
    return (Finding("warning", Code.ODD_METADATA, message),)


def build_raster_image(
    geometry: Geometry,
    load: Callable[[], Pixels],
    load_palette: Callable[[], NDArray[Any] | None],
    channels: int = 1,
) -> Image:
    """Return an `Image` that calls `load` for its pixels and `load_palette` for an (n, 3) palette."""

    def make_slab_reader(view: Callable[[Pixels], NDArray[Any]]) -> Callable[[], Slabs]:
        return lambda: iter_array_slabs(np.ascontiguousarray(view(load())).ravel())

    def read_palette() -> Ints | None:
        entries = load_palette()
        return None if entries is None else pack_rgb(entries)

    return Image(
        geometry,
        make_slab_reader(Pixels.to_scalar_values),
        channels,
        colours=make_slab_reader(Pixels.to_packed_colours),
        palette=read_palette,
    )


def iter_colour_slabs(image: Image, side: Side, rules: ValueRules) -> Slabs:
    """Yield each pixel's packed colour as its label, with 0 for the background colour.

    If `rules.colours` lists colours, each pixel takes the nearest of them.
    """
    assert image.colours
    slabs = image.colours()
    if isinstance(rules.colours, tuple):
        colours = np.concatenate(list(slabs))
        _require_listed_colours(
            count_solid_colours(colours, image.stored_shape[0]), rules.colours, side
        )
        unique_colours, inverse = np.unique(colours, return_inverse=True)
        slabs = iter_array_slabs(
            _find_nearest_colours(unique_colours, rules.colours).astype(np.int32)[inverse]
        )
    for slab in slabs:
        yield slab * (slab != (rules.background or BLACK))


def _find_nearest_colours(colours: NDArray[Any], classes: Sequence[int]) -> NDArray[Any]:
    """Return for each of the packed `colours` the nearest of `classes`, by Euclidean RGB distance."""
    bands = unpack_rgb(colours)
    squared_distances = [
        ((bands - class_bands) ** 2).sum(axis=-1) for class_bands in unpack_rgb(np.array(classes))
    ]
    return np.array(classes)[np.argmin(squared_distances, axis=0)]


def compute_colour_distance(colour: int, others: Iterable[int]) -> int:
    """Return the Chebyshev distance from `colour` to the nearest of `others`, or 256 without any."""
    bands = unpack_rgb(np.array([colour, *others]))
    return int(np.abs(bands[1:] - bands[0]).max(axis=1).min(initial=256))


def count_solid_colours(colours: NDArray[Any], width: int) -> Counter[int]:
    """Count, per colour, the pixels with a uniform 3×3 neighbourhood, which excludes blurred edges."""
    rows = colours.reshape(-1, width)
    is_row_uniform = (rows[:, :-2] == rows[:, 1:-1]) & (rows[:, 2:] == rows[:, 1:-1])
    middle = rows[:, 1:-1]
    is_column_uniform = (middle[:-2] == middle[1:-1]) & (middle[2:] == middle[1:-1])
    unique_colours, counts = np.unique(
        middle[1:-1][
            is_row_uniform[:-2] & is_row_uniform[1:-1] & is_row_uniform[2:] & is_column_uniform
        ],
        return_counts=True,
    )
    return Counter(dict(zip(unique_colours.tolist(), counts.tolist(), strict=True)))


def infer_class_colours(solid: Counter[int]) -> list[int]:
    """Return the most frequent colour of each cluster in `solid`, mapping near-black to `BLACK`."""
    classes: list[int] = []
    for colour, _ in solid.most_common(1 << 12):
        if compute_colour_distance(colour, classes) > _MAX_SAME_CLASS_DISTANCE:
            classes.append(colour)
    return [
        BLACK if compute_colour_distance(colour, [BLACK]) < NEAR_BLACK_DISTANCE else colour
        for colour in classes
    ]


def _require_listed_colours(solid: Counter[int], listed: Sequence[int], side: Side) -> None:
    """Raise `InputError` if `solid`, from `count_solid_colours`, has a colour far from all `listed`."""
    if unlisted := [
        colour
        for colour in infer_class_colours(solid)
        if compute_colour_distance(colour, listed) > DISTINCT_CLASS_DISTANCE
    ]:
        raise InputError(
            f"has an area of {format_colour(unlisted[0])}, which is not close to any of {side}.colours "
            "and may be a separate class.",
            SuggestedFix.from_settings(
                f"{side}.colours=[{', '.join(map(format_label_yaml, [*listed, *unlisted]))}]"
            ),
        )
