"""Brute-force reference implementations of the metrics on dense arrays, independent of segeval."""

from collections import Counter

import numpy as np
from scipy import ndimage, stats
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist


def find_border(mask, ignored=False, rank=1, border_value=0):
    """Return the voxels of `mask` that erosion of `mask | ignored` with connectivity `rank` removes."""
    element = ndimage.generate_binary_structure(mask.ndim, rank)
    eroded = ndimage.binary_erosion(mask | ignored, element, mask=mask, border_value=border_value)
    return mask & ~eroded


def list_voxel_indices(mask):
    """Return `np.argwhere(mask)`, which is several times slower for more than one axis."""
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def compute_distances(source, target, spacing):
    """Return the distance from each voxel of `source` to the nearest voxel of `target`."""
    source_indices = list_voxel_indices(source)
    source_points, target_points = source_indices * spacing, list_voxel_indices(target) * spacing
    if len(source_points) * len(target_points) < 5e6:
        return cdist(source_points, target_points).min(axis=1)
    tree = cKDTree(target_points, leafsize=32, balanced_tree=False, compact_nodes=False)
    distances, is_outside_target = np.zeros(len(source_points)), target[*source_indices.T] == 0
    distances[is_outside_target] = tree.query(source_points[is_outside_target])[0]
    return distances


def compute_surface_metrics(
    prediction_border, reference_border, spacing, tolerance=2.0, pooled=False
):
    pred_to_ref, ref_to_pred = (
        compute_distances(prediction_border, reference_border, spacing),
        compute_distances(reference_border, prediction_border, spacing),
    )
    all_distances = np.concatenate([pred_to_ref, ref_to_pred])

    def compute_percentile(q):
        sides = [all_distances] if pooled else [pred_to_ref, ref_to_pred]
        return max(np.percentile(side, q) for side in sides)

    return {
        "hd": all_distances.max(),
        "hd95": compute_percentile(95),
        "hd50": compute_percentile(50),
        "hd99.5": compute_percentile(99.5),
        "assd": all_distances.mean(),
        "masd": (pred_to_ref.mean() + ref_to_pred.mean()) / 2,
        "rmsd": np.sqrt(np.mean(all_distances**2)),
        "nsd": np.mean(all_distances <= tolerance * (1 + 1e-6)),
    }


def compute_overlap_metrics(p, r):
    tp, fp, fn = (np.int64(np.count_nonzero(mask)) for mask in (p & r, p > r, p < r))
    return {
        "dice": 2 * tp / (2 * tp + fp + fn),
        "iou": tp / (tp + fp + fn),
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "rve": abs(fp - fn) / (tp + fn),
    }


def compute_metrics(p, r, spacing, **options):
    return compute_overlap_metrics(p, r) | compute_surface_metrics(
        find_border(p), find_border(r), spacing, **options
    )


def compute_signed_rank_p(differences):
    """Return the two-sided Wilcoxon signed-rank p-value of the nonzero `differences`.

    It is exact, by counting sign patterns, for up to 50 values, and SciPy's asymptotic one above that.
    """
    differences = differences[differences != 0]
    if len(differences) > 50:
        return stats.wilcoxon(differences, method="asymptotic").pvalue
    ranks, rank_sum_counts = stats.rankdata(np.abs(differences)), Counter([0])
    for rank in ranks:
        rank_sum_counts = Counter({t + rank: n for t, n in rank_sum_counts.items()}) + Counter(
            {t - rank: n for t, n in rank_sum_counts.items()}
        )
    observed = abs(ranks @ np.sign(differences))
    return (
        sum(n for total, n in rank_sum_counts.items() if abs(total) >= observed)
        / rank_sum_counts.total()
    )


def classify_errors(mask, other_mask, other_structures, spacing, tolerance_mm, unmatched_type):
    """Return the dense mask of each error type among the voxels that only `mask` has.

    `other_structures` marks the other side's disjoint structures. The last of three axes is axial.
    """
    ndim, remaining = mask.ndim, mask & ~other_mask
    near = ndimage.binary_dilation(other_mask)
    if other_mask.any():
        near |= ndimage.distance_transform_edt(~other_mask, spacing) <= tolerance_mm + 1e-6
    components = ndimage.label(mask, np.ones((3,) * ndim))[0]
    slices = np.flatnonzero(other_mask.any(axis=(0, 1))) if ndim == 3 else []
    z = np.arange(mask.shape[-1])
    candidates = {
        "confusion": other_structures & ~near,
        unmatched_type: ~np.isin(components, components[other_mask]),
        "hole": ndimage.binary_fill_holes(other_mask),
        "end": (z < slices[0]) | (z > slices[-1]) if len(slices) else False,
        "boundary": near,
        "region": True,
    }
    masks = {}
    for error_type, candidate in candidates.items():
        masks[error_type] = remaining & candidate
        remaining = remaining & ~masks[error_type]
    return masks
