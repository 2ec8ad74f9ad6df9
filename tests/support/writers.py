"""One label map in every format, written by other libraries."""

import highdicom as hd
import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pydicom
import SimpleITK as sitk
import tifffile
from pydicom.sr.codedict import codes
from pydicom.uid import ExplicitVRLittleEndian, generate_uid
from skimage.measure import find_contours

from tests.support.helpers import make_affine, make_block, save_nifti

NAMES = {1: "liver", 2: "Kidney L"}
SHAPE = (14, 12, 7)
AFFINE = make_affine((-0.5, -1.25, 2), (20, 30, -8))
LPS = np.diag([-1, -1, 1, 1]) @ AFFINE
FRAME_UID = "1.2.826.0.1.3680043.8.498.1"
PATIENT_NAME = "Secret^Patient"

REFERENCE = make_block(np.s_[2:9, 1:7, 1:5], SHAPE) + make_block(np.s_[10:14, 7:11, 2:6], SHAPE, 2)
REFERENCE[4:6, 3:5, 2] = 0  # a hole
PREDICTION = np.roll(REFERENCE, (-1, 1, 1), (0, 1, 2))


def make_simpleitk_writer(extension, compress=True):
    def write(stem, labels):
        image = sitk.GetImageFromArray(labels.T)
        image.SetSpacing(np.diag(LPS)[:3].tolist())
        image.SetOrigin(LPS[:3, 3].tolist())
        sitk.WriteImage(sitk.PermuteAxes(image, [1, 2, 0]), f"{stem}{extension}", compress)

    return write


def make_nibabel_writer(image_class, extension):
    return lambda stem, labels: nib.save(image_class(labels, AFFINE), f"{stem}{extension}")


def write_layered_nrrd(stem, labels):
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([np.full(3, np.nan), LPS[:3, :3].T]),
        "space origin": LPS[:3, 3],
        "kinds": ["list", "domain", "domain", "domain"],
    }
    for layer, name in enumerate(NAMES.values()):
        header |= {
            f"Segment{layer}_{k}": v
            for k, v in {"Name": name, "Layer": layer, "LabelValue": 1}.items()
        }
    nrrd.write(f"{stem}.seg.nrrd", np.stack([labels == n for n in NAMES]).astype(np.uint8), header)


def write_organ_directory(stem, labels):
    for label, name in NAMES.items():
        save_nifti(stem / f"{name}.nii.gz", (labels == label).astype(np.uint8) * 255, AFFINE)


def make_dataset(sop_class, modality, frame=FRAME_UID):
    data = pydicom.Dataset()
    data.file_meta = pydicom.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    data.SOPClassUID, data.SOPInstanceUID, data.Modality = sop_class, generate_uid(), modality
    data.PatientName, data.PatientID, data.FrameOfReferenceUID = PATIENT_NAME, "Secret-ID", frame
    data.StudyInstanceUID, data.SeriesInstanceUID = FRAME_UID + ".2", FRAME_UID + ".3"
    for keyword in (
        "PatientBirthDate",
        "PatientSex",
        "AccessionNumber",
        "StudyID",
        "StudyDate",
        "StudyTime",
    ):
        setattr(data, keyword, None)
    return data


def make_ct_series(frame=FRAME_UID, planes=range(SHAPE[2])):
    slices = []
    for z in planes:
        data = make_dataset(pydicom.uid.CTImageStorage, "CT", frame)
        data.Columns, data.Rows, data.SliceThickness = *SHAPE[:2], 2
        data.PixelSpacing, data.ImageOrientationPatient = [1.25, 0.5], [1, 0, 0, 0, 1, 0]
        data.ImagePositionPatient = (LPS @ [0, 0, z, 1])[:3].tolist()
        slices.append(data)
    return slices


def write_dicom_seg(stem, labels, segmentation_type="BINARY", frame=FRAME_UID):
    descriptions = [
        hd.seg.SegmentDescription(n, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for n, name in NAMES.items()
    ]
    hd.seg.Segmentation(
        make_ct_series(frame),
        labels.T,
        segmentation_type,
        descriptions,
        generate_uid(),
        1,
        generate_uid(),
        1,
        "x",
        "x",
        "1",
        "1",
    ).save_as(f"{stem}.dcm")


def write_structure_set(path, contours, frame=FRAME_UID, series=None, **tags):
    """Write an RTSTRUCT. `contours` maps each ROI name to `(n, 3)` arrays of voxel coordinates."""
    data = make_dataset(pydicom.uid.RTStructureSetStorage, "RTSTRUCT")
    data.StructureSetROISequence, data.ROIContourSequence, data.RTROIObservationsSequence = (
        [],
        [],
        [],
    )
    for number, (name, roi_contours) in enumerate(contours.items(), start=7):
        roi, roi_contour = pydicom.Dataset(), pydicom.Dataset()
        roi.ROINumber, roi.ROIName, roi.ReferencedFrameOfReferenceUID = number, name, frame
        roi_contour.ReferencedROINumber, roi_contour.ContourSequence = number, []
        for points in roi_contours:
            contour = pydicom.Dataset()
            contour.ContourGeometricType, contour.NumberOfContourPoints = (
                "CLOSED_PLANAR",
                len(points),
            )
            contour.ContourData = nib.affines.apply_affine(LPS, points).round(5).ravel().tolist()
            roi_contour.ContourSequence.append(contour)
        data.StructureSetROISequence.append(roi)
        data.ROIContourSequence.append(roi_contour)
    data.update(tags)
    data.ReferencedFrameOfReferenceSequence = [referenced_frame := pydicom.Dataset()]
    referenced_frame.FrameOfReferenceUID = frame
    if series:
        referenced_frame.RTReferencedStudySequence = [study := pydicom.Dataset()]
        study.RTReferencedSeriesSequence = [pydicom.Dataset()]
        study.RTReferencedSeriesSequence[0].SeriesInstanceUID = series
    data.save_as(path, enforce_file_format=True)


def trace_contours(mask):
    """Return the contours of each z slice of `mask` as `(n, 3)` arrays of voxel coordinates."""
    return [
        np.insert(contour - 1, 2, z, axis=1)
        for z in range(mask.shape[2])
        for contour in find_contours(np.pad(mask[:, :, z], 1), 0.5)
    ]


def write_rtstruct(stem, labels, frame=FRAME_UID):
    write_structure_set(
        f"{stem}.dcm", {name: trace_contours(labels == n) for n, name in NAMES.items()}, frame
    )


def write_imagej_stack(stem, labels):
    metadata = {"spacing": 2, "unit": "mm", "axes": "ZYX"}
    tifffile.imwrite(f"{stem}.tif", labels.T, imagej=True, resolution=(2, 0.8), metadata=metadata)


def write_lzw_stack(stem, labels):
    tifffile.imwrite(f"{stem}.tif", labels.T, compression="lzw")


def write_slice_directory(stem, labels):
    stem.mkdir(exist_ok=True)
    for z, pixels in enumerate(labels.T):
        PIL.Image.fromarray(pixels.copy()).save(stem / f"{z}.png")


# These have no position in space.
STACK_WRITERS = {
    "imagej": write_imagej_stack,
    "lzw": write_lzw_stack,
    "slices": write_slice_directory,
}
WRITERS = {
    "nifti": make_nibabel_writer(nib.Nifti1Image, ".nii.gz"),
    "hdr": make_nibabel_writer(nib.Nifti1Pair, ".hdr"),
    "mgz": make_nibabel_writer(nib.MGHImage, ".mgz"),
    "nrrd": make_simpleitk_writer(".nrrd"),
    "nhdr": make_simpleitk_writer(".nhdr", compress=False),
    "mha": make_simpleitk_writer(".mha"),
    "mhd": make_simpleitk_writer(".mhd", compress=False),
    "seg.nrrd": write_layered_nrrd,
    "folder": write_organ_directory,
    "seg": write_dicom_seg,
    "labelmap-seg": lambda stem, labels: write_dicom_seg(stem, labels, "LABELMAP"),
    "rtstruct": write_rtstruct,
}
