"""Several contours of one ROI on one slice."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from hypothesis import given

import segeval
from segeval.io.dicom.polygons import fill_nested
from tests.support.exports import write_patient
from tests.support.helpers import save_nifti
from tests.support.strategies import seeds
from tests.support.writers import AFFINE, SHAPE


def make_rectangle(x0, x1, y0, y1, z=0):
    """Return the contour around the pixels [x0:x1, y0:y1]."""
    corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)]) - 0.5
    return np.insert(corners, 2, z, axis=1)


def make_circle(x, y, radius):
    angles = np.linspace(0, 2 * np.pi, 400, endpoint=False)
    return np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles), 0 * angles])


def paint_rectangle(bounds, shape=(40, 40)):
    mask = np.zeros(shape, bool)
    mask[bounds[0] : bounds[1], bounds[2] : bounds[3]] = True
    return mask


def rasterize_contours(contours):
    return fill_nested(contours).to_dense((0, 0, 0), (40, 40, 1))[..., 0]


def score_contours(contours, expected, geometric_type="CLOSED_PLANAR"):
    path = write_patient("refs/p1", {"gtv": contours}) / "1.2.840.0"
    dataset = pydicom.dcmread(path)
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourGeometricType = geometric_type
    dataset.save_as(path)
    save_nifti(Path("preds/p1.nii.gz"), np.dstack([expected]).astype(np.uint8), AFFINE)
    (row,) = segeval.run("preds", "refs", {"structures": {"gtv": 1}}).rows
    return row["tp"], row["fp"], row["fn"]


@pytest.mark.parametrize(
    ("geometric_type", "combine", "count"),
    [("CLOSED_PLANAR", np.logical_or, 66), ("CLOSEDPLANAR_XOR", np.logical_xor, 54)],
)
def test_partial_overlap_follows_the_geometric_type(geometric_type, combine, count):
    bounds = [(1, 7, 1, 7), (4, 11, 3, 9)]
    expected = combine(*(paint_rectangle(rectangle, SHAPE[:2]) for rectangle in bounds))
    contours = [make_rectangle(*rectangle) for rectangle in bounds]
    assert score_contours(contours, expected, geometric_type) == (count, 0, 0)


@given(seeds)
def test_two_rectangles_are_united_unless_nested(seed):
    rng = np.random.default_rng(seed)
    bounds = [[n for _ in "xy" for n in np.sort(rng.choice(6, 2, replace=False))] for _ in "ab"]
    a, b = map(paint_rectangle, bounds)
    is_nested = (a <= b).all() != (b <= a).all()
    contours = [make_rectangle(*rectangle)[:: rng.choice([1, -1])] for rectangle in bounds]
    assert (rasterize_contours(contours) == (a ^ b if is_nested else a | b)).all()


@given(seeds)
def test_holes_islands_and_overlaps_in_any_order(seed):
    bounds = [(1, 30, 1, 30), (4, 16, 4, 20), (12, 24, 8, 24), (6, 10, 6, 10), (20, 38, 20, 38)]
    outer, hole, other_hole, island, neighbour = map(paint_rectangle, bounds)
    contours = [
        make_rectangle(*rectangle) for rectangle in np.random.default_rng(seed).permutation(bounds)
    ]
    assert (
        rasterize_contours(contours) == (outer & ~hole & ~other_hole) | island | neighbour
    ).all()


@pytest.mark.parametrize(
    ("inner", "is_hole"),
    [
        ((20.1, 20.2, 14.9), True),  # a wall thinner than a pixel
        ((25.25, 20.2, 10.25), True),  # protrudes by 0.1 pixel
        ((20.2, 20.2, 15.29), False),  # a shifted copy
        ((20.1, 20.2, 15.3), False),  # an exact copy
        ((27, 20.2, 10.25), False),
    ],
)
def test_nesting_tolerates_rounding(inner, is_hole):
    circles = [(20.1, 20.2, 15.3), inner]
    x, y = np.indices((40, 40))
    margins = [radius - np.hypot(x - cx, y - cy) for cx, cy, radius in circles]
    a, b = (margin > 0 for margin in margins)
    is_decided = np.abs(margins).min(axis=0) > 0.001  # the polygons only approximate circles
    actual = rasterize_contours([make_circle(*circle) for circle in circles])
    assert (actual == (a & ~b if is_hole else a | b))[is_decided].all()


def test_traced_ring_of_one_pixel_keeps_its_hole():
    diamond = np.array([(5, 2, 0), (8, 5, 0), (5, 8, 0), (2, 5, 0)])
    x, y = np.indices(SHAPE[:2])
    assert score_contours([diamond, diamond[::-1]], abs(x - 5) + abs(y - 5) == 3) == (12, 0, 0)
