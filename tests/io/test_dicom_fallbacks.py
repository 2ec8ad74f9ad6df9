"""DICOM exports that have preview images, or contours without a scan."""

from dataclasses import replace

import numpy as np

from segeval.io.dicom.contours import Contours
from segeval.io.dicom.detection import is_dicom_directory
from segeval.io.dicom.scan_grids import ScanlessContours, place_without_scan
from segeval.io.image import UnplacedSource
from segeval.masks.geometry import Geometry


def test_export_with_png_preview_is_dicom(tmp_path):
    (tmp_path / "structures.dcm").touch()
    (tmp_path / "preview.png").touch()
    assert is_dicom_directory(tmp_path)


def test_contours_on_blank_prediction_grid_are_not_blank():
    square = np.array([(0.5, 0.5, 0), (4.5, 0.5, 0), (4.5, 4.5, 0), (0.5, 4.5, 0)])
    contours = Contours({"liver": [square]})
    opened = UnplacedSource(None, None, contours.points, contours.on_grid)
    grid = replace(Geometry((1, 1, 1), np.eye(4), (1.0, 1.0, 1.0)), is_blank=True)
    source = place_without_scan(ScanlessContours(opened, ""), grid)
    assert not source.geometry.is_blank
    assert source.read().masks["liver"].count == 16
