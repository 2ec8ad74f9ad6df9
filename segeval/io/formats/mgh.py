"""FreeSurfer's .mgh and .mgz."""

from __future__ import annotations

from math import prod
from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from segeval.errors import InputError
from segeval.io.image import Image, Slabs
from segeval.io.streams import open_stream, stream_slabs
from segeval.masks.geometry import Geometry

_MAX_FOOTER_BYTES = 1 << 24  # scan parameters, command lines and a colour table


def open_image(path: Path) -> Image:
    """Parse the MGH header at `path`; voxels are read on demand."""
    with open_stream(path) as stream:
        block = stream.read(DATA_OFFSET)
    header_error = InputError(
        "has no MGH header: it is empty, damaged or in another format. Export it again."
    )
    if len(block) < DATA_OFFSET or block[:4] != (1).to_bytes(4, "big"):
        raise header_error
    header = MGHHeader(block[:90], check=False)
    x, y, z, channels = header["dims"].tolist()
    try:
        dtype = header.get_data_dtype()
    except KeyError:
        raise header_error from None
    if channels < 1:
        raise header_error

    def read_slabs() -> Slabs:
        with open_stream(path) as stream:
            stream.seek(DATA_OFFSET)
            yield from stream_slabs(
                stream, dtype, prod((x, y, z, channels)), trailer_bytes=_MAX_FOOTER_BYTES
            )

    geometry = Geometry(
        (x, y, z), header.get_affine().astype(float), tuple(header["delta"].tolist())
    )
    return Image(geometry, read_slabs, channels)
