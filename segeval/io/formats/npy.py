"""NumPy's .npy: a 2-D or 3-D array, or channels first in 4-D."""

from __future__ import annotations

from pathlib import Path
from tokenize import TokenError

from numpy.lib.format import open_memmap

from segeval.errors import InputError
from segeval.io.image import Image, build_array_image, build_headerless_geometry

NPY_HEADER_ERRORS = (ValueError, SyntaxError, TypeError, OverflowError, TokenError)


def open_image(path: Path) -> Image:
    """Memory-map the array at `path` as an image without a spacing.

    Raises `InputError` if the file is not a numeric array or its size contradicts its header.
    """
    try:
        array = open_memmap(path, mode="r")  # refuses Python objects, so nothing is unpickled
    except NPY_HEADER_ERRORS as error:
        raise InputError(
            f"is truncated or is not a numeric array ({error}). Save it again."
        ) from None
    if array.offset + array.nbytes != path.stat().st_size:
        raise InputError("holds more data than its header says, so it is damaged. Save it again.")
    channels = array if array.ndim == 4 else array[None]
    return build_array_image(channels, build_headerless_geometry(channels.shape[1:], unit=None))
