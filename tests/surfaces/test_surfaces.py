"""Surface extraction methods and their distances against brute-force oracles."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage
from skimage import measure

import segeval
from segeval.masks.mask import Mask
from segeval.surfaces.cells import compute_corner_areas, compute_surfel_areas, find_cells
from tests.support import oracle
from tests.support.challenge_cases import load_recorded
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_Z,
    join_messages,
    make_block,
    make_mask,
    make_surface_example,
    require_dataset,
    score_pair,
)
from tests.support.strategies import pairs

METRICS = ["hd", "hd95", "hd50", "hd99.5", "assd", "masd", "rmsd", "nsd"]


def compute_surface_scores(pair, metrics=METRICS, **surface):
    scores = score_pair(*pair, metrics=metrics, surface=surface)
    return {name: scores[name] for name in metrics}


@given(pairs(), st.sampled_from([(6, 1), (18, 2), (26, 3)]), st.booleans())
def test_connectivity_and_open_edges(pair, neighbours, is_open):
    borders = [
        oracle.find_border(mask, rank=neighbours[1], border_value=is_open) for mask in pair[:2]
    ]
    assume(all(border.any() for border in borders))
    edge = "open" if is_open else "closed"
    actual = compute_surface_scores(pair, connectivity=neighbours[0], image_edge=edge)
    assert actual == approx(oracle.compute_surface_metrics(*borders, pair[2]), abs=1e-9)


@given(pairs(), st.sampled_from([0.7, 2.0, 3.3, 1e6]))
def test_band_contains_voxels_near_background(pair, depth):
    inner = (slice(1, -1),) * pair[0].ndim
    bands = [
        mask
        & (ndimage.distance_transform_edt(np.pad(mask, 1), pair[2])[inner] <= depth * (1 + 1e-6))
        | oracle.find_border(mask)
        for mask in pair[:2]
    ]
    actual = compute_surface_scores(pair, method="band", band_depth_mm=depth)
    assert actual == approx(oracle.compute_surface_metrics(*bands, pair[2]), abs=1e-9)


@given(pairs())
def test_directed_distances_rules_and_tolerances(pair):
    prediction, reference = map(oracle.find_border, pair[:2])
    forward, backward = (
        oracle.compute_distances(prediction, reference, pair[2]),
        oracle.compute_distances(reference, prediction, pair[2]),
    )
    expected = {
        "hd95": (np.percentile(forward, 95) + np.percentile(backward, 95)) / 2,
        "hd": max(forward.max(), backward.max()),
        "hd_ref_to_pred": backward.max(),
        "hd90_pred_to_ref": np.percentile(forward, 90),
        "hd95_pooled": np.percentile([*forward, *backward], 95),
        "asd_pred_to_ref": forward.mean(),
        "asd_ref_to_pred": backward.mean(),
        **{
            f"nsd_{t}mm": np.mean([*forward, *backward] <= np.float64(t * 1.000001))
            for t in (0, 1, 2.5)
        },
    }
    assert compute_surface_scores(pair, list(expected), percentile_rule="mean") == approx(
        expected, abs=1e-9
    )


@given(pairs(ndims=[3]), st.integers(0, 2), st.sampled_from(["penalty", "skip"]))
def test_per_slice_distances(pair, axis, rule):
    values = []
    for prediction, reference in zip(
        *(np.moveaxis(mask, axis, 0) for mask in pair[:2]), strict=True
    ):
        if prediction.any() and reference.any():
            values.append(
                oracle.compute_metrics(prediction, reference, np.delete(pair[2], axis))["hd95"]
            )
        elif (prediction.any() or reference.any()) and rule == "penalty":
            values.append(99)
    surface = {"slice_axis": axis, "one_sided_slices": rule}
    actual = score_pair(*pair, metrics=["hd95"], surface=surface, empty={"penalty_mm": 99})
    assert actual["hd95"] == approx(np.mean(values or 99))


def test_surfel_area_total():
    assert compute_surfel_areas((1, 1, 1)).sum() == approx(241.343140)
    assert compute_surfel_areas((2, 1, 0.5)).sum() == approx(309.163223)
    assert 8 * compute_surfel_areas((1, 1, 1))[1] == approx(3**0.5)


def test_surface_dice_depends_on_the_surface():
    scores = compute_surface_scores(
        (CUBE_SHIFTED_Z, CUBE, (1, 1, 5)), method="surfel", tolerance_mm=1
    )
    assert scores["nsd"] == approx(0.8570, abs=1e-4)


@pytest.mark.parametrize("method", ["surfel", "mesh", "band"])
def test_cut_faces_are_excluded(method):
    """Two pillars cut by ignored slices, or by an open edge, are as far apart as their sections."""
    prediction, reference = (make_block(np.s_[n:-n, n:-n, :], (20, 20, 11)) for n in (7, 2))
    surface = {"method": method, "band_depth_mm": 1}
    assert score_pair(prediction, reference, surface=surface)["hd"] > 5
    opened = score_pair(
        prediction, reference, metrics=["hd25", "nsd"], surface=surface | {"image_edge": "open"}
    )
    reference[:, :, np.arange(11) % 5 != 2] = 9
    sparse = score_pair(
        prediction, reference, metrics=["hd25", "nsd"], surface=surface, ignore_label=9
    )
    assert (opened["hd25"], opened["nsd"]) == (sparse["hd25"], sparse["nsd"]) == (approx(5), 0)


def build_full_mesh(mask, spacing):
    padded = np.pad(mask, 1)
    if mask.ndim == 2:
        lines = measure.find_contours(padded, 0.5)
        corners = np.concatenate([np.stack([line[:-1], line[1:]], 1) for line in lines]) * spacing
        return corners, np.linalg.norm(corners[:, 1] - corners[:, 0], axis=1)
    vertices, faces, *_ = measure.marching_cubes(padded, 0.5, method="lorensen")
    a, b, c = (corners := vertices[faces].astype(float) * spacing).transpose(1, 0, 2)
    return corners, np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


def compute_element_distances(points, corners):
    """The nearest of: each edge, and each plane where the foot lies inside its triangle."""
    points, candidates = points[:, None], []
    for a, b in zip(
        corners.transpose(1, 0, 2), np.roll(corners, 1, 1).transpose(1, 0, 2), strict=True
    ):
        t = (((points - a) * (b - a)).sum(-1) / ((b - a) ** 2).sum(-1)).clip(0, 1)
        candidates.append(np.linalg.norm(points - a - t[..., None] * (b - a), axis=-1))
    if corners.shape[1] == 3:
        edge_vectors = (corners[:, 1:] - corners[:, :1]).transpose(0, 2, 1)
        st_ = np.einsum("tij,ptj->pti", np.linalg.pinv(edge_vectors), points - corners[:, 0])
        heights = np.linalg.norm(
            points - corners[:, 0] - np.einsum("tji,pti->ptj", edge_vectors, st_), axis=-1
        )
        candidates.append(np.where((st_ >= 0).all(-1) & (st_.sum(-1) <= 1), heights, np.inf))
    return np.min(candidates, axis=(0, 2))


@settings(max_examples=25)
@given(pairs(longest=6))
def test_mesh_distances_equal_brute_force(pair):
    (prediction, p_areas), (reference, r_areas) = (
        build_full_mesh(mask, pair[2]) for mask in pair[:2]
    )
    pooled_distances = np.concatenate(
        [
            compute_element_distances(prediction.mean(axis=1), reference),
            compute_element_distances(reference.mean(axis=1), prediction),
        ]
    )
    expected = {
        "hd": pooled_distances.max(),
        "assd": np.average(pooled_distances, weights=[*p_areas, *r_areas]),
    }
    assert compute_surface_scores(pair, list(expected), method="mesh") == approx(expected, abs=1e-9)


def test_meshes_of_spheres_agree_with_meshmetrics():
    directories = require_dataset("spheres/prediction"), require_dataset("spheres/reference")
    circle, sphere = segeval.run(*directories, {"surface": {"method": "mesh"}}).rows
    for row in (circle, sphere):
        expected = load_recorded("examples")["spheres"][row["case"]]
        assert (row["hd95"], row["assd"]) == approx((expected["hd95"], expected["assd"]), abs=1e-5)


@pytest.mark.parametrize("method", ["voxel", "surfel", "mesh"])
def test_subsampling_is_seeded_accurate_and_recorded(study, method):
    prediction, reference, spacing = make_surface_example()
    study.add(prediction, reference, spacing=spacing)
    exact = study.row(surface={"method": method})
    runs = [
        study.run(surface={"method": method, "sample_points": 200, "sample_seed": s})
        for s in (1, 1, 2)
    ]
    first, repeated, other_seed = (results.rows[0]["assd"] for results in runs)
    assert first == repeated != other_seed
    assert first == approx(exact["assd"], rel=0.15)
    assert "200" in join_messages(runs[0], "subsampled")
    assert study.row(surface={"method": method}) == exact  # now from the cache


@given(pairs())
def test_corner_weights_equal_exposed_face_area(pair):
    mask, spacing = np.pad(pair[0], 1).astype(int), np.array(pair[2])
    faces = [np.abs(np.diff(mask, axis=axis)).sum() for axis in range(mask.ndim)]
    axes = tuple(range(mask.ndim))
    _, codes = find_cells(make_mask(np.atleast_3d(mask).astype(np.uint8)), Mask(), axes)
    assert compute_corner_areas(tuple(spacing))[codes].sum() == approx(
        faces @ (spacing.prod() / spacing)
    )
