"""DICOM SEG and RTSTRUCT."""

from __future__ import annotations

from pathlib import Path

from segeval.errors import InputError
from segeval.io.dicom.headers import redact_dicom_errors
from segeval.io.dicom.seg import open_seg
from segeval.io.dicom.structure_set import open_structure_set
from segeval.io.image import Image, UnplacedSource
from segeval.io.mask_choice import EVERY_MASK, MaskChoice


def open_image(path: Path, choice: MaskChoice = EVERY_MASK) -> Image | UnplacedSource:
    """Open a SEG or an RTSTRUCT. `choice` selects the ROIs of an RTSTRUCT that are parsed.

    Raises `InputError` if the file is damaged or has another modality.
    """
    import pydicom

    with redact_dicom_errors():
        dataset = pydicom.dcmread(path, force=True)
        if dataset.Modality == "RTSTRUCT":
            return open_structure_set(dataset, choice)
        if dataset.Modality == "SEG":
            return open_seg(dataset)
    raise InputError(
        "is a DICOM image, not a SEG or an RTSTRUCT. Give the directory of the whole export."
    )
