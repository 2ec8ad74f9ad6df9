"""Write a synthetic planning-system export: python sample_data/make_export.py FOLDER

Each patient has a blank CT, a plan, a clinician's structure set and a model's. The organs are
ellipsoids, and no patient data is involved.
"""

import sys
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

FIELD_OF_VIEW_MM, THICKNESS_MM = 500, 2
# The centre and the radii in LPS millimetres.
ORGANS = {
    "Parotid_L": ((52, 5, 10), (13, 18, 24)),
    "Parotid_R": ((-52, 5, 10), (13, 18, 24)),
    "Brainstem": ((0, 22, 42), (13, 12, 20)),
    "SpinalCord": ((0, 32, -20), (5, 5, 400)),
    "BODY": ((0, 0, 0), (85, 100, 400)),
}


def make_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def save_dicom(directory, sop_class, **tags):
    dataset = make_dataset(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), **tags)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    name = f"{dataset.Modality[:2]}.{dataset.SOPInstanceUID}"
    dataset.save_as(directory / name, enforce_file_format=True)


def iter_contours(centre, radii, z_positions):
    """Yield a contour item for each of `z_positions` that intersects the ellipsoid, in LPS mm."""
    for z in z_positions[np.abs(z_positions - centre[2]) < 0.98 * radii[2]]:
        semi_axes = np.multiply(radii[:2], np.sqrt(1 - ((z - centre[2]) / radii[2]) ** 2))
        angles = np.linspace(0, 2 * np.pi, int(12 + 4 * semi_axes.mean()), endpoint=False)
        x, y = centre[0] + semi_axes[0] * np.cos(angles), centre[1] + semi_axes[1] * np.sin(angles)
        text = "\\".join(f"{a:.2f}\\{b:.2f}\\{z:g}" for a, b in zip(x, y, strict=True))
        contour = make_dataset(
            ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(angles)
        )
        # The file stores no types, and pydicom is slow to format each number by itself.
        contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
        yield contour


def save_structure_set(directory, rois, frame, series, **tags):
    study = make_dataset(RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=series)])
    save_dicom(
        directory,
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            make_dataset(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            make_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for number, name in enumerate(rois, start=1)
        ],
        ROIContourSequence=[
            make_dataset(ReferencedROINumber=number, ContourSequence=list(roi_contours))
            for number, roi_contours in enumerate(rois.values(), start=1)
        ],
        **tags,
    )


def write_patient(directory, number, organs=ORGANS, slices=64, pixels=256):
    directory.mkdir(parents=True)
    rng, frame, series = np.random.default_rng(number), uid.generate_uid(), uid.generate_uid()
    z_positions = THICKNESS_MM * (np.arange(slices) - slices // 2)
    for z in z_positions.tolist():
        save_dicom(
            directory, uid.CTImageStorage, Modality="CT", FrameOfReferenceUID=frame,
            SeriesInstanceUID=series, ImagePositionPatient=[-FIELD_OF_VIEW_MM / 2, -FIELD_OF_VIEW_MM / 2, z],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0], PixelSpacing=[FIELD_OF_VIEW_MM / pixels] * 2,
            Rows=pixels, Columns=pixels, SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16, BitsStored=16, HighBit=15, PixelRepresentation=0,
            PixelData=bytes(2 * pixels**2),
        )  # fmt: skip
    save_dicom(directory, uid.RTPlanStorage, Modality="RTPLAN", FrameOfReferenceUID=frame)
    manual, automatic = {}, {}
    for name, (centre, radii) in organs.items():
        radii = np.multiply(radii, rng.uniform(0.85, 1.15))
        # The clinician draws the cord only near the target, and spells some names another way.
        contoured_z = (
            z_positions[(z_positions > -40) & (z_positions < 20)]
            if name == "SpinalCord"
            else z_positions
        )
        roi_name = "Lt Parotid" if name == "Parotid_L" and number % 3 == 0 else name
        manual[roi_name] = iter_contours(centre, radii, contoured_z)
        shifted_centre = centre + rng.normal((0, 0, 1.5), 0.8)
        automatic[name] = iter_contours(
            shifted_centre, radii * rng.normal(1.03, 0.04, 3), z_positions
        )
    save_structure_set(directory, manual, frame, series, StructureSetLabel="Approved")
    save_structure_set(directory, automatic, frame, series, StructureSetLabel="AutoContour")


if __name__ == "__main__":
    for number in range(1, 7):
        write_patient(Path(sys.argv[1]) / f"patient{number}", number)
