"""Connected components and Betti numbers of run-length encoded masks."""

from __future__ import annotations

import numpy as np

from segeval.kernels import Ints, IntsOut, helper, kernel
from segeval.masks.labelled import LabelledRuns
from segeval.masks.mask import Mask, get_key_stride
from segeval.masks.morphology import build_neighbourhood

_ALL_AXES = (0, 1, 2)


def label_components(mask: Mask | LabelledRuns, axes: tuple[int, ...], rank: int) -> LabelledRuns:
    """Label the runs of `mask` by connected component, from 1, in order of first voxel.

    Voxels connect along `axes`, through faces (`rank` 1), also edges (2) or also corners (3). For
    `LabelledRuns`, only runs with the same label are connected.
    """
    parents = np.arange(len(mask.edges) // 2)
    labels = mask.labels if isinstance(mask, LabelledRuns) else np.zeros_like(parents)
    for shift, half_width in build_neighbourhood(axes, rank).tolist():
        if shift > 0:
            _union_adjacent_runs(mask.edges, labels, shift, half_width, parents)
    _number_components(parents)
    return LabelledRuns(mask.edges, parents)


def select_disjoint_components(mask: Mask, other: Mask, axes: tuple[int, ...], rank: int) -> Mask:
    """Return the components of `mask`, as in `label_components`, that share no voxel with `other`."""
    components = label_components(mask, axes, rank)
    is_disjoint = np.ones(len(components.labels) + 1, bool)
    is_disjoint[components.clip_to_mask(other).labels] = False
    return Mask(components.filter_runs(is_disjoint[components.labels]).edges)


@helper
def _find_root(parents: IntsOut, run: int) -> int:
    """Return the root of `run` in the union-find forest `parents`, halving the path to it."""
    while parents[np.uint64(run)] != run:
        grandparent = parents[np.uint64(parents[np.uint64(run)])]
        parents[np.uint64(run)] = grandparent
        run = grandparent
    return run


@kernel
def _union_adjacent_runs(
    edges: Ints, labels: Ints, shift: int, half_width: int, parents: IntsOut
) -> None:
    """Union each run with the same-label runs within `half_width` of it in the row at offset `shift`.

    `shift` is a key offset. `labels` and `parents` have one entry per run of the sorted `edges`, so
    the first candidate run only moves forward. The lower root becomes the parent, which keeps
    `parents[run] <= run`.
    """
    first, run_count = 0, len(parents)
    for run in range(run_count):
        start, end = edges[2 * run] + shift - half_width, edges[2 * run + 1] + shift + half_width
        while first < run_count and edges[np.uint64(2 * first + 1)] <= start:
            first += 1
        other = first
        while other < run_count and edges[np.uint64(2 * other)] < end:
            is_joined = parents[run] == parents[np.uint64(other)]
            if not is_joined and labels[run] == labels[np.uint64(other)]:
                a, b = _find_root(parents, run), _find_root(parents, other)
                parents[np.uint64(max(a, b))] = parents[np.uint64(other)] = min(a, b)
            other += 1


@kernel
def _number_components(parents: IntsOut) -> None:
    """Replace `parents` in place with component numbers from 1.

    Requires `parents[run] <= run`: a run's parent then already holds its component number.
    """
    count = 0
    for run in range(len(parents)):
        if parents[run] == run:
            count += 1
            parents[run] = count
        else:
            parents[run] = parents[parents[run]]


def compute_betti_numbers(mask: Mask) -> tuple[int, int, int]:
    """Return the counts of components, tunnels and cavities. The holes of a 2-D mask are tunnels.

    The foreground is 26-connected and the background 6-connected.
    """
    if not mask:
        return 0, 0, 0
    lower, upper = mask.bounds
    padded_box = Mask.from_box(np.subtract(lower, 1).tolist(), np.add(upper, 1).tolist())
    component_count = int(label_components(mask, _ALL_AXES, 3).labels.max())
    cavity_count = int(label_components(padded_box - mask, _ALL_AXES, 1).labels.max()) - 1
    return (
        component_count,
        component_count + cavity_count - _compute_euler_number(mask),
        cavity_count,
    )


def _compute_euler_number(mask: Mask) -> int:
    """Return the Euler number of `mask` as a union of closed cubes.

    Projected along x, the grid has faces (rows), edges (2 adjacent rows) and corners (4 adjacent
    rows). Each run in the union of those rows contributes +1, -1 and +1 respectively.
    """
    across_y, across_z = (mask | Mask(mask.edges + get_key_stride(axis)) for axis in (1, 2))
    corners = across_y | Mask(across_y.edges + get_key_stride(2))
    return (len(mask.edges) - len(across_y.edges) - len(across_z.edges) + len(corners.edges)) // 2
