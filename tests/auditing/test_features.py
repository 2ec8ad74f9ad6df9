"""Tests of an audit's features and its risk–coverage curve, against brute force."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage
from scipy.spatial.distance import cdist

from segeval.auditing.ordering import RankedPrediction, compute_risk_coverage
from segeval.auditing.shapes import measure_shapes
from segeval.masks.domain import Domain
from tests.support.helpers import make_mask


@given(
    arrays(bool, (7, 6, 5), fill=st.just(False)).filter(np.any),
    st.tuples(*[st.sampled_from([1.5, 4.0, 7.0])] * 3),
    st.integers(0, 2),
)
def test_shape_matches_brute_force(array, spacing, axial_axis):
    array = np.pad(array, 1)
    domain = Domain(array.shape, spacing, (0, 1, 2), axial_axis=axial_axis)
    (shape,) = measure_shapes([make_mask(array)], domain)
    indices = np.argwhere(array)
    assert shape["count"] == len(indices)
    assert shape["centroid"] == pytest.approx(indices.mean(axis=0) * spacing)
    assert shape["extent"] == pytest.approx((np.ptp(indices, axis=0) + 1) * spacing)
    faces = np.array([indices.min(axis=0) - 0.5, indices.max(axis=0) + 0.5]) * spacing
    assert shape["faces"] == pytest.approx(faces)
    assert shape["gaps"] == np.count_nonzero(np.diff(np.unique(indices[:, axial_axis])) > 1)
    labels, count = ndimage.label(array.T, np.ones((3, 3, 3)))
    components = [np.argwhere(labels == n)[:, ::-1] * spacing for n in range(1, count + 1)]
    distances = [cdist(component, max(components, key=len)).min() for component in components]
    assert shape["islands"] == np.count_nonzero(np.greater(distances, 10))
    assert shape["island_distance"] == pytest.approx(max(distances))


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), st.floats(0, 1)), min_size=1, max_size=5))
def test_risk_is_the_mean_over_all_orders_of_ties(rows):
    curve = compute_risk_coverage(RankedPrediction("a", "1", *row) for row in rows)
    orders = [sorted(order, key=lambda row: row[0]) for order in permutations(rows)]
    for kept in range(1, len(rows) + 1):
        risks = [np.mean([1 - dice for _, dice in order[:kept]]) for order in orders]
        best = np.mean(sorted(1 - dice for _, dice in rows)[:kept])
        assert [column[kept - 1] for column in curve] == pytest.approx(
            [kept / len(rows), np.mean(risks), best]
        )
