"""Writing masks and maps as NIfTI."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import nibabel as nib
from numpy.typing import NDArray

from segeval.masks.geometry import Geometry
from segeval.masks.labelled import LabelledRuns
from segeval.masks.segmentation import Segmentation
from segeval.storage.output_directory import WRITER_SIGNATURE


def escape_file_name(name: str) -> str:
    """Percent-encode the characters of `name` that are illegal in a file name, and a leading dot.

    Nothing else is encoded, so that the file still pairs with its case by name.
    """
    illegal = r'[<>:"\\|?*/\0-\x1f]' if os.name == "nt" else r"[/\0]"
    return re.sub(rf"^\.|{illegal}", lambda match: f"%{ord(match[0]):02X}", name)


def write_volume(path: Path, array: NDArray[Any], geometry: Geometry) -> None:
    """Write `array` on `geometry` as a NIfTI file with `WRITER_SIGNATURE` in its header."""
    image = nib.Nifti1Image(
        array.reshape(geometry.shape[: geometry.ndim]), geometry.affine, dtype=array.dtype
    )
    image.header["descrip"] = WRITER_SIGNATURE.encode()
    image.header.set_xyzt_units("mm")
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)


def write_segmentation(directory: Path, case: str, segmentation: Segmentation) -> None:
    """Write `segmentation` under `directory` as NIfTI.

    Integer labels become the label map `<case>.nii.gz`, in which the lower label takes precedence
    where masks overlap. Named masks become one file each, `<case>/<name>.nii.gz`.
    """
    geometry = segmentation.geometry
    if all(isinstance(label, int) for label in segmentation.masks):
        files = {f"{escape_file_name(case)}.nii.gz": segmentation.to_labelled_runs()}
    else:
        files = {
            f"{escape_file_name(case)}/{escape_file_name(str(label))}.nii.gz": LabelledRuns.from_masks(
                {1: mask}
            )
            for label, mask in segmentation.masks.items()
        }
    for name, runs in files.items():
        write_volume(directory / name, runs.to_dense(geometry.shape), geometry)
