"""Tests of the count metrics on counts whose products exceed the precision of a float."""

import numpy as np
import pytest

import segeval
from segeval.metrics.pair import CountColumns


@pytest.mark.parametrize("name", ["mcc", "kappa"])
def test_identical_masks_score_exactly_one(name):
    tp, tn = np.random.default_rng(0).integers(1, 10**9, (2, 1000)).astype(float)
    metric = segeval.load_protocol({"metrics": [name]}).definitions[name]
    assert (metric.compute_pooled(CountColumns(tp, 0 * tp, 0 * tp, tn)) == 1).all()


def test_mcc_of_complementary_masks_is_exactly_minus_one():
    fp, fn = np.random.default_rng(0).integers(1, 10**9, (2, 1000)).astype(float)
    metric = segeval.load_protocol({"metrics": ["mcc"]}).definitions["mcc"]
    assert (metric.compute_pooled(CountColumns(0 * fp, fp, fn, 0 * fp)) == -1).all()
