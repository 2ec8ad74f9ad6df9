"""Patient directories as treatment planning systems export them, with box-shaped ROIs."""

from pathlib import Path

import numpy as np
import pydicom

from tests.support.writers import FRAME_UID, make_ct_series, make_dataset, write_structure_set

SERIES_UID = FRAME_UID + ".3"
VOXEL_ML = 0.5 * 1.25 * 2 / 1000


def make_box(planes, x=2, y=2, width=4):
    """Return one rectangular contour of `width` × 4 pixels for each z index in `planes`."""
    corners = np.array([[0, 0], [width, 0], [width, 4], [0, 4]]) + np.array([x, y]) - 0.5
    return [np.insert(corners, 2, z, axis=1) for z in planes]


MANUAL, AUTOMATIC = make_box(range(2, 6)), make_box(range(2, 6), x=3)  # Dice 0.75


def save_ct(directory, planes=range(12), frame=FRAME_UID, name="CT{}", **tags):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(make_ct_series(frame, planes)):
        image.update(tags)
        image.save_as(Path(directory) / name.format(index), enforce_file_format=True)


def write_patient(directory, *structure_sets, planes=range(12), frame=FRAME_UID):
    """Write a CT series, a plan, a dose and `structure_sets` as DICOM files without extensions.

    Each structure set is a mapping of ROI name to contours, or a tuple of that and DICOM tags.
    """
    directory = Path(directory)
    save_ct(directory, planes, frame)
    for sop_class, modality in (
        (pydicom.uid.RTPlanStorage, "RTPLAN"),
        (pydicom.uid.RTDoseStorage, "RTDOSE"),
    ):
        make_dataset(sop_class, modality, frame).save_as(
            directory / modality, enforce_file_format=True
        )
    for number, entry in enumerate(structure_sets):
        rois, tags = entry if isinstance(entry, tuple) else (entry, {})
        write_structure_set(directory / f"1.2.840.{number}", rois, frame, SERIES_UID, **tags)
    return directory


def get_counts(results, structure="cord"):
    """Return `(tp, fp, fn)` for each row of `structure`."""
    return [(r["tp"], r["fp"], r["fn"]) for r in results.rows if r["structure"] == structure]
