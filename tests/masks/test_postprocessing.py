"""Post-processing steps against SciPy, and their raw and processed scores."""

import numpy as np
import pytest
from hypothesis import given
from scipy import ndimage

import segeval
from segeval.masks.domain import Domain
from segeval.masks.postprocessing import PostprocessRules, postprocess
from tests.support.helpers import CUBE, join_messages, make_block, make_mask
from tests.support.strategies import pairs


def close_mask(mask, spacing):
    padded = np.pad(mask, 22)
    grown = ndimage.distance_transform_edt(~padded, spacing) <= 2.000002
    return (ndimage.distance_transform_edt(grown, spacing) > 2.000002)[
        (slice(22, -22),) * mask.ndim
    ]


def filter_components(mask, select_indices):
    labels, _ = ndimage.label(mask.T, np.ones((3,) * mask.ndim))
    return np.isin(labels.T, select_indices(np.bincount(labels.ravel())[1:]) + 1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"fill_holes": True}, lambda mask, _: ndimage.binary_fill_holes(mask)),
        ({"close_mm": 2}, close_mask),
        (
            {"keep_largest": 2},
            lambda mask, _: filter_components(mask, lambda n: np.argsort(-n, kind="stable")[:2]),
        ),
        (
            {"min_volume_mm3": 3.01},
            lambda mask, s: filter_components(
                mask, lambda n: np.flatnonzero(n * np.prod(s) >= 3.01)
            ),
        ),
        (
            {"smooth_mm": 1},
            lambda mask, s: (
                ndimage.gaussian_filter(mask * 1.0, 1 / np.array(s), mode="nearest") > 0.5
            ),
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@given(pairs(longest=10))
def test_each_step_equals_scipy(keys, expected, pair):
    mask, _, spacing = pair
    shape = (*mask.shape, 1)[:3]
    domain = Domain(shape, (*spacing, 1.0)[:3], tuple(range(mask.ndim)))
    actual = postprocess(make_mask(mask), domain, PostprocessRules(**keys))
    assert np.array_equal(actual.edges, make_mask(expected(mask, spacing)).edges)


def test_raw_and_processed_scores_are_reported(study):
    true_speck, island = make_block(np.s_[9, 9, 9]), make_block(np.s_[11, 0, 5:12])
    study.add(CUBE + true_speck + island, CUBE + true_speck)
    config = """
structures:
  cleaned: {reference: 1, postprocess: {keep_largest: 1}}
  untouched: 1
metrics: [dice, precision]
prior_processing: test-time mirroring
"""
    result = study.run_cli("--config", study.write_config(config))
    results = segeval.load_results(study.out)
    cleaned, unchanged = results.rows
    assert (cleaned["dice"], cleaned["raw_dice"]) == (128 / 129, 130 / 137)
    assert (cleaned["removed_true_lesions"], unchanged["removed_true_lesions"]) == (1, 0)
    assert unchanged["dice"] == unchanged["raw_dice"] == results.summary["raw"]["macro"]["dice"]
    gain = join_messages(results, "postprocessing_gain")
    assert "precision" in gain and "dice" not in gain and "untouched" not in gain
    assert "raw" in result.out and "mirroring" in result.out
    assert results.protocol.prior_processing == "test-time mirroring"


def test_postprocessing_excludes_ignored_regions(study):
    outside = make_block(np.s_[:, :, 8:])
    keys = {"ignore_label": 9, "postprocess": {"keep_largest": 1}}
    assert study.add(CUBE + outside, CUBE + 9 * outside).row(**keys)["status"] == "missed"


def test_flat_case_has_exterior_per_slice(study):
    prediction = np.repeat(CUBE[:, :, 3:4], 2, axis=2)
    row = study.add(prediction, CUBE[:, :, 3:4]).row(postprocess={"fill_holes": True})
    assert (row["tp"], row["fp"]) == (16, 16)
