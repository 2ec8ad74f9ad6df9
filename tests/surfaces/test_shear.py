"""Volumes and distances on grids whose axes are not perpendicular."""

from itertools import product
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import pytest
from pytest import approx
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation
from skimage import measure

import segeval
from tests.support import oracle
from tests.support.helpers import join_messages, make_block, run_cli, save_nifti
from tests.support.strategies import make_blobs
from tests.support.try_lines import parse_tries, run_with_fixes

METRICS = ["hd", "hd95", "assd", "masd", "rmsd", "nsd"]
TILTED = np.array([[0.5, 0, 0], [0, 1.0, 1.5], [0, 0, 2.0]])  # columns are steps; 1 mm³ voxels
BOX = make_block(np.s_[2:6, 2:6, 2:6])


def write_pair(prediction, reference, linear):
    for directory, mask in (("preds", prediction), ("refs", reference)):
        save_nifti(Path(directory, "a.nii"), mask.astype(np.uint8), nib.affines.from_matvec(linear))


def score_pair(spacing="affine", **protocol):
    protocol = {"geometry": {"spacing": spacing}, "metrics": METRICS} | protocol
    (row,) = segeval.run("preds", "refs", protocol, jobs=1).rows
    return row


def make_case(seed):
    """Write and return two random masks and a rotated, sheared matrix that float32 holds."""
    rng = np.random.default_rng(seed)
    shear = np.eye(3) + np.triu(rng.uniform(0.15, 0.6, (3, 3)) * rng.choice([-1, 1], (3, 3)), 1)
    linear = Rotation.random(rng=rng).as_matrix() @ shear * rng.uniform(0.6, 2.5, 3)
    case = (
        make_blobs(rng, (7, 6, 8)),
        make_blobs(rng, (7, 6, 8)),
        linear.astype(np.float32).astype(float),
    )
    write_pair(*case)
    return case


def summarize_distances(forward, backward, forward_weights=None, backward_weights=None):
    weights = (
        None if forward_weights is None else np.concatenate([forward_weights, backward_weights])
    )
    pooled_distances = np.concatenate([forward, backward])
    return {"hd": pooled_distances.max(), "assd": np.average(pooled_distances, weights=weights)}


@pytest.mark.parametrize(("seed", "method"), list(product(range(4), ["voxel", "band"])))
def test_voxel_distances_and_volumes_equal_the_oracle(seed, method):
    prediction, reference, linear = make_case(seed)

    def find_points(mask):
        surface = oracle.find_border(mask)
        if method == "band":
            background = (np.argwhere(~np.pad(mask, 9)) - 9) @ linear.T
            surface[mask] |= cdist(np.argwhere(mask) @ linear.T, background).min(axis=1) <= 2
        return np.argwhere(surface) @ linear.T

    matrix = cdist(find_points(prediction), find_points(reference))
    expected = summarize_distances(matrix.min(axis=1), matrix.min(axis=0))
    expected["ref_volume_ml"] = reference.sum() * abs(np.linalg.det(linear)) / 1000
    for spacing in ("affine", "pixdim"):
        row = score_pair(spacing, surface={"method": method})
        assert {name: row[name] for name in expected} == approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_corner_distances_are_weighted_by_sheared_faces(seed):
    prediction, reference, linear = make_case(seed)

    def find_corners(mask):
        """Return the four corners of every exposed face, and that face's area for each."""
        points, areas = [], []
        for axis in range(3):
            u, v = np.delete(np.eye(3), axis, axis=0)
            faces = np.argwhere(np.diff(np.pad(mask, 1), axis=axis)) + np.eye(3)[axis]
            points += [(faces + offset) @ linear.T for offset in (0, u, v, u + v)]
            areas += [np.linalg.norm(np.cross(linear @ u, linear @ v))] * 4 * len(faces)
        return np.concatenate(points), areas

    (prediction_points, prediction_areas), (reference_points, reference_areas) = map(
        find_corners, (prediction, reference)
    )
    matrix = cdist(prediction_points, reference_points)
    expected = summarize_distances(
        matrix.min(axis=1), matrix.min(axis=0), prediction_areas, reference_areas
    )
    row = score_pair(surface={"method": "corner"})
    assert {name: row[name] for name in expected} == approx(expected, rel=1e-5)
    assert score_pair(surface={"method": "surfel"})["hd"] == approx(expected["hd"], rel=1e-5)


def test_mesh_distances_equal_a_dense_sample_of_the_triangles():
    prediction = make_block(np.s_[3:6, 3:8, 4:7])
    write_pair(prediction, BOX, TILTED)
    weights = np.array([(a, b, 24 - a - b) for a in range(25) for b in range(25 - a)]) / 24

    def find_triangles(mask):
        vertices, faces, *_ = measure.marching_cubes(mask, 0.5, method="lorensen")
        return (vertices @ TILTED.T)[faces]

    meshes = [find_triangles(mask) for mask in (prediction, BOX)]
    distances = [
        cdist(source.mean(axis=1), (weights @ target).reshape(-1, 3)).min(axis=1)
        for source, target in (meshes, meshes[::-1])
    ]
    areas = [np.linalg.norm(np.cross(m[:, 1] - m[:, 0], m[:, 2] - m[:, 0]), axis=1) for m in meshes]
    expected, row = summarize_distances(*distances, *areas), score_pair(surface={"method": "mesh"})
    assert {name: row[name] for name in expected} == approx(expected, abs=0.01)


@pytest.mark.parametrize("extension", ["nii", "nrrd"])
def test_suggested_setting_gives_the_true_volume_and_distance(extension):
    """One step along z and one back along y is (0, 0.5, 2) mm, and 2.69 mm without the shear."""
    for directory, index in (("preds", (3, 2, 4)), ("refs", (3, 3, 3))):
        path, mask = Path(directory, f"a.{extension}"), make_block(index)
        path.parent.mkdir()
        if extension == "nii":
            save_nifti(path, mask, nib.affines.from_matvec(TILTED))
        else:
            nrrd.write(str(path), mask, {"space": "RAS", "space directions": TILTED.T})
    result = run_cli("run", "preds", "refs")
    assert result.code == 3 and "sheared" in result.err and len(parse_tries(result)) == 1
    (row,) = run_with_fixes("preds", "refs", "--set", "metrics=[dice, hd]", steps=1).rows
    assert (row["hd"], row["ref_volume_ml"]) == approx((np.hypot(0.5, 2), 0.001))


def test_slight_shear_has_the_volume_of_the_determinant():
    linear = np.eye(3)
    linear[1, 2] = 1 / 64
    write_pair(BOX, BOX, linear)
    assert score_pair("header")["ref_volume_ml"] == approx(0.064, rel=1e-6)


def test_explicit_spacing_reports_the_disregarded_shear():
    write_pair(BOX, BOX, TILTED)
    results = segeval.run("preds", "refs", {"geometry": {"spacing": [1, 1, 3]}})
    assert results.rows[0]["ref_volume_ml"] == approx(0.192)
    assert "sheared" in join_messages(results, "odd_metadata")


def test_sheared_prediction_grid_has_true_volume():
    save_nifti(Path("preds/a.nii"), BOX, nib.affines.from_matvec(TILTED))
    save_nifti(Path("refs/a.nii"), BOX, np.diag([2.0, 2, 2, 1]))
    assert score_pair(metrics=["volume_bias_ml"])["pred_volume_ml"] == approx(0.064)


def test_penalty_is_the_longest_diagonal():
    write_pair(0 * BOX, BOX, TILTED)
    assert score_pair()["hd"] == approx(12 * np.linalg.norm([0.5, 2.5, 2]))


def test_signed_distance_follows_the_shear():
    write_pair(make_block(np.s_[3, [3, 2], [3, 4]]), make_block((3, 3, 3)), TILTED)
    assert score_pair(metrics=["signed_assd"])["signed_assd"] == approx(np.hypot(0.5, 2) / 3)


@pytest.mark.parametrize("seed", range(2))
def test_boundary_iou_follows_the_shear(seed):
    *masks, linear = make_case(seed)
    points = np.argwhere(np.ones_like(masks[0])) @ linear.T
    a, b = (
        mask.ravel() & (cdist(points, points[oracle.find_border(mask).ravel()]).min(axis=1) < 2)
        for mask in masks
    )
    expected = (a & b).sum() / (a | b).sum()
    assert score_pair(metrics=["boundary_iou"])["boundary_iou"] == approx(expected)
