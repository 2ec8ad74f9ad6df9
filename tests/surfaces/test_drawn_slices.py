"""Distances against a reference that is drawn on some slices only."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import segeval
from tests.support import oracle
from tests.support.helpers import make_block, score_pair
from tests.support.strategies import make_blobs, seeds

METRICS = ["hd", "hd95", "hd50", "hd99.5", "assd", "masd", "rmsd", "nsd"]
METHODS = ["voxel", "surfel", "corner", "mesh", "band"]
SPACING = (0.8, 1.3, 2.5)


def score_drawn_slices(prediction, reference, spacing=SPACING, metrics=METRICS, axis=2, **protocol):
    protocol = {"extent": "drawn_slices", "extent_axis": axis, "metrics": metrics} | protocol
    scores = score_pair(prediction, reference, spacing, **protocol)
    return {name: scores[name] for name in metrics}


def make_stacks(seed):
    """Return a prediction on every slice, and a reference on adjacent and on isolated slices."""
    rng = np.random.default_rng(seed)
    prediction, reference = (
        np.dstack([make_blobs(rng, (9, 8)) for _ in range(8)]) for _ in range(2)
    )
    drawn_slices = np.sort(rng.choice(8, rng.integers(2, 6), replace=False))
    return prediction, reference & np.isin(range(8), drawn_slices), drawn_slices


def average_rows(rows):
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def find_contours(mask):
    return np.dstack([oracle.find_border(mask[..., z]) for z in range(mask.shape[2])])


@settings(max_examples=25)
@given(seeds, st.integers(0, 2), st.booleans())
def test_voxel_distances_equal_the_oracle(seed, axis, omits_slice):
    prediction, reference, drawn_slices = make_stacks(seed)
    prediction[..., drawn_slices[0]] &= not omits_slice
    predicted, expected = (
        find_contours(prediction & reference.any((0, 1))),
        find_contours(reference),
    )
    rows = [
        oracle.compute_surface_metrics(predicted[..., z], expected[..., z], SPACING[:2])
        for z in drawn_slices[int(omits_slice) :]
    ]
    if omits_slice:
        values = oracle.compute_distances(
            expected & (np.arange(8) == drawn_slices[0]), predicted, SPACING
        )
        rows.append(
            {f"hd{q}": np.percentile(values, q) for q in (95, 50, 99.5)}
            | dict.fromkeys(["assd", "masd"], values.mean())
            | {"hd": values.max(), "rmsd": np.sqrt(np.mean(values**2)), "nsd": np.mean(values <= 2)}
        )
    masks = (np.moveaxis(mask, 2, axis) for mask in (prediction, reference))
    spacing = tuple(np.insert(SPACING[:2], axis, SPACING[2]))
    assert score_drawn_slices(*masks, spacing, axis=axis) == approx(average_rows(rows))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_surface_methods_equal_mean_over_2d_images(method, seed):
    prediction, reference, drawn_slices = make_stacks(seed)
    protocol = {"metrics": METRICS, "surface": {"method": method}}
    rows = [
        score_pair(prediction[..., z], reference[..., z], SPACING, **protocol) for z in drawn_slices
    ]
    expected = average_rows([{name: row[name] for name in METRICS} for row in rows])
    assert score_drawn_slices(prediction, reference, surface={"method": method}) == approx(expected)


@pytest.mark.parametrize("method", METHODS)
def test_omitted_slice_uses_distance_to_next_drawn_slice(method):
    reference = make_block(np.s_[2:8, 2:8, [1, 4, 7]])
    prediction = make_block(np.s_[2:8, 2:8, 2:9])
    actual = score_drawn_slices(prediction, reference, surface={"method": method})
    assert actual == approx(dict.fromkeys(METRICS, 3 * SPACING[2] / 3) | {"nsd": 2 / 3})


def test_axial_shift_is_not_inflated():
    x, y, z = np.indices((56, 56, 30))
    prediction, reference = (
        np.hypot(np.hypot(x - 28, y - 28), 2 * (z - c)) <= 22 for c in (16, 15)
    )
    dense = oracle.compute_metrics(prediction, reference, (1, 1, 2))["hd95"]
    sparse = score_drawn_slices(prediction, reference & (z % 3 == 0), (1, 1, 2))["hd95"]
    assert 0.5 * dense < sparse < 1.5 * dense


@pytest.mark.parametrize("lesion_count", [1, 20])
def test_lesion_distances_stay_in_their_slice(lesion_count):
    """Each lesion is one slice of a box, against which the prediction is 3 pixels wider."""
    shape = (14, 10, 2 * lesion_count)
    reference, prediction = (
        make_block(np.s_[2:8, 2:8, ::2], shape),
        make_block(np.s_[2:11, 2:8], shape),
    )
    borders = (oracle.find_border(mask[..., 0] > 0) for mask in (prediction, reference))
    expected = oracle.compute_surface_metrics(*borders, SPACING[:2])
    actual = score_drawn_slices(prediction, reference, metrics=["lesion_hd95", "lesion_nsd"])
    assert actual == approx({"lesion_hd95": expected["hd95"], "lesion_nsd": expected["nsd"]})


def test_extent_applies_only_to_its_structure():
    prediction, reference = make_block(np.s_[2:8, 2:8, 2:9]), make_block(np.s_[2:8, 2:8, [3, 6]])
    structures = {"sparse": {"reference": 1, "extent": "drawn_slices"}, "whole": 1}
    protocol = {"structures": structures, "extent_axis": 2, "metrics": ["hd"]}
    rows = segeval.evaluate(prediction, reference, SPACING, protocol)
    expected = oracle.compute_metrics(prediction > 0, reference > 0, SPACING)["hd"]
    assert (rows["sparse"]["hd"], rows["whole"]["hd"]) == approx((0, expected))


@pytest.mark.parametrize("seed", range(3))
def test_reference_range_of_tube_equals_whole_reference(seed):
    rng = np.random.default_rng(seed)
    sections = [ndimage.binary_dilation(np.pad(make_blobs(rng, (8, 8)), 2)) for _ in range(2)]
    prediction, reference = (np.dstack([section] * 9) for section in sections)
    expected = oracle.compute_surface_metrics(*map(oracle.find_border, sections), SPACING[:2])
    reference[..., :3] = reference[..., 7:] = False
    names = ["hd", "assd", "masd", "rmsd", "nsd"]
    actual = score_drawn_slices(prediction, reference, metrics=names, extent="reference_range")
    assert actual == approx({name: expected[name] for name in names})


@pytest.mark.parametrize("sign", [1, -1])
def test_signed_distance_equals_the_oracle_for_nested_contours(sign):
    x, y, z = np.indices((24, 24, 5))
    inner, outer = (np.hypot(x - 12, y - 12) <= radius + z for radius in (2, 7))
    prediction, reference = (outer, inner)[::sign]
    rows = [oracle.compute_metrics(inner[..., k], outer[..., k], SPACING[:2]) for k in (0, 2, 4)]
    actual = score_drawn_slices(prediction, reference & (z % 2 == 0), metrics=["signed_assd"])
    assert actual["signed_assd"] == approx(sign * average_rows(rows)["assd"])
