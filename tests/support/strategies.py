"""Random masks and spacings."""

import numpy as np
from hypothesis import strategies as st
from scipy import ndimage

seeds = st.integers(0, 2**32 - 1)
voxel_sizes = st.sampled_from([0.3, 0.5, 0.8, 1.0, 2.5, 5.0]) | st.floats(0.1, 8)


def make_blobs(rng, shape):
    """Return a nonempty random mask, from scattered voxels to smooth shapes that touch the boundary."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), rng.choice([0, 0.8, 2]))
    return field >= np.quantile(field, rng.choice([0.1, 0.5, 0.8, 0.97]))


@st.composite
def pairs(draw, ndims=(2, 3), shortest=2, longest=13):
    ndim = draw(st.sampled_from(ndims))
    shape = draw(st.tuples(*[st.integers(shortest, longest)] * ndim))
    rng = np.random.default_rng(draw(seeds))
    return make_blobs(rng, shape), make_blobs(rng, shape), draw(st.tuples(*[voxel_sizes] * ndim))
