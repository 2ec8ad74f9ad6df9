"""Other tools, called as their documentation recommends.

Each takes two label arrays and a spacing, and returns {label: {segeval's metric name: value}}
for the labels that both arrays have.
"""

from functools import reduce

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

TOLERANCE_MM = 2.0
PANOPTIC_METRICS = ("lesion_tp", "lesion_fp", "lesion_fn", "pq", "sq", "rq")


def read_with_simpleitk(path):
    import SimpleITK as sitk

    image = sitk.ReadImage(path)
    return sitk.GetArrayFromImage(image).T, image.GetSpacing()


def score_files(function, prediction, reference):
    """Apply `function` to two label map files, or to two directories with one file per organ."""
    if not reference.is_dir():
        return function(*load_pair(prediction, reference))
    organs = {
        path.stem: function(*load_pair(prediction / path.name, path))
        for path in reference.iterdir()
    }
    return {name: scores[1] for name, scores in organs.items() if scores}


def load_pair(prediction, reference, keeps_floats=False):
    """Read two image files, and return `(prediction_array, reference_array, spacing)`."""
    if ".nii" not in reference.suffixes:
        return read_with_simpleitk(prediction)[0], *read_with_simpleitk(reference)
    images = [nib.load(path) for path in (prediction, reference)]
    arrays = [np.asanyarray(image.dataobj) for image in images]
    if not keeps_floats:
        arrays = [array.astype(np.int32) if array.dtype.kind == "f" else array for array in arrays]
    return *arrays, tuple(map(float, images[1].header.get_zooms()))


def iter_cropped_masks(prediction, reference):
    """Yield each label of both arrays with its two masks, cropped to their joint bounding box."""
    boxes = zip(ndimage.find_objects(prediction), ndimage.find_objects(reference), strict=False)
    for label, (a, b) in enumerate(boxes, start=1):
        if a and b:
            box = tuple(
                slice(min(i.start, j.start), max(i.stop, j.stop)) for i, j in zip(a, b, strict=True)
            )
            yield label, prediction[box] == label, reference[box] == label


def iter_full_masks(prediction, reference):
    for label in np.intersect1d(np.unique(prediction), np.unique(reference)).tolist():
        if label:
            yield label, prediction == label, reference == label


def compute_scipy_scores(p, r, spacing):
    prediction_points, reference_points = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (p, r)
    )
    pred_to_ref = cKDTree(reference_points).query(prediction_points)[0]
    ref_to_pred = cKDTree(prediction_points).query(reference_points)[0]
    all_distances = np.concatenate([pred_to_ref, ref_to_pred])
    return {
        "dice": 2 * np.count_nonzero(p & r) / (np.count_nonzero(p) + np.count_nonzero(r)),
        "hd": all_distances.max(),
        "hd95": max(np.percentile(pred_to_ref, 95), np.percentile(ref_to_pred, 95)),
        "assd": all_distances.mean(),
        "nsd": np.mean(all_distances <= TOLERANCE_MM * (1 + 1e-6)),
    }


def score_with_scipy(prediction, reference, spacing):
    """Score with a SciPy baseline: erosion inside each label's bounding box, and a k-d tree."""
    if prediction.flags.f_contiguous:  # SciPy is quicker in memory order
        prediction, reference, spacing = prediction.T, reference.T, spacing[::-1]
    return {
        n: compute_scipy_scores(p, r, spacing)
        for n, p, r in iter_cropped_masks(prediction, reference)
    }


def to_tensors(prediction, reference, spacing):
    import torch

    torch.set_num_threads(1)
    if prediction.flags.f_contiguous:  # avoids a copy in the peer
        prediction, reference, spacing = prediction.T, reference.T, spacing[::-1]
    signed = [a.astype(np.int32) if a.dtype == np.uint16 else a for a in (prediction, reference)]
    return *(torch.from_numpy(array)[None] for array in signed), spacing


def score_with_exacta(prediction, reference, spacing, surface="voxels"):
    return score_tensors_with_exacta(*to_tensors(prediction, reference, spacing), surface)


def score_tensors_with_exacta(p, r, spacing, surface="voxels"):
    from exacta.functional import evaluate

    options = {"surface": surface}
    scores = evaluate(
        p,
        r,
        num_classes=max(int(p.max()), int(r.max()), 1) + 1,
        include_background=False,
        spacing=spacing,
        metrics={
            "dice": {},
            "hausdorff_distance": options,
            "hd95": options,
            "assd": options,
            "nsd": {"tolerance": TOLERANCE_MM * (1 + 1e-6), **options},
        },
    )
    scores = {name: values[0].tolist() for name, values in scores.items()}
    scores["hd"] = scores.pop("hausdorff_distance")
    return {
        index + 1: {name: values[index] for name, values in scores.items()}
        for index, distance in enumerate(scores["hd"])
        if np.isfinite(distance)
    }


def score_dice_with_exacta(prediction, reference, spacing):
    from exacta.functional import dice

    p, r, _ = to_tensors(prediction, reference, spacing)
    class_count = max(int(p.max()), int(r.max()), 1) + 1
    values = dice(p, r, num_classes=class_count, include_background=False)[0].tolist()
    return {label: {"dice": value} for label, value in enumerate(values, 1) if value > 0}


def score_cldice_with_exacta(prediction, reference, spacing):
    """Score cropped masks in their own axis order, on which the skeleton depends."""
    from exacta.functional import cldice

    return {
        label: {"cldice": float(cldice(p[None, None], r[None, None], input_format="one-hot")[0, 0])}
        for label, p, r in iter_cropped_masks(prediction, reference)
    }


def score_probabilities_with_exacta(probabilities, reference, spacing, sweep=()):
    """Score one channel at each threshold of `sweep`, and return its scores at 0.5."""
    for threshold in (*sweep, 0.5):
        scores = score_with_exacta((probabilities > threshold).view(np.uint8), reference, spacing)
    return scores


def score_calibration_with_exacta(probabilities, reference, spacing):
    from exacta.functional import brier_score, expected_calibration_error

    p, r, _ = to_tensors(probabilities, reference, spacing)
    functions = {"ece": expected_calibration_error, "brier": brier_score}
    return {1: {name: float(function(p[None], r)) for name, function in functions.items()}}


def score_detection_with_exacta(probabilities, reference, spacing):
    """Compute the detection curve of one channel. Return no scores, since it is of the cohort."""
    from exacta.detection import lesion_detection

    p, r, _ = to_tensors(probabilities, reference, spacing)
    lesion_detection((p > 0.5).byte(), r, p, connectivity=3, num_classes=2)
    return {}


def score_with_deepmind(prediction, reference, spacing):
    import surface_distance as sd

    scores = {}
    for label, p, r in iter_full_masks(prediction, reference):
        distances = sd.compute_surface_distances(r, p, spacing)
        scores[label] = {
            "dice": sd.compute_dice_coefficient(r, p),
            "hd": sd.compute_robust_hausdorff(distances, 100),
            "hd95": sd.compute_robust_hausdorff(distances, 95),
            "masd": np.mean(sd.compute_average_surface_distance(distances)),
            "nsd": sd.compute_surface_dice_at_tolerance(distances, TOLERANCE_MM),
        }
    return scores


def score_with_monai(prediction, reference, spacing, all_metrics=False):
    return {
        label: score_tensors_with_monai(*to_tensors(p, r, spacing), all_metrics)
        for label, p, r in iter_full_masks(prediction, reference)
    }


def score_tensors_with_monai(p, r, spacing, all_metrics=False):
    """Score one label, whose two masks have a batch axis."""
    from monai import metrics

    p, r = p[None], r[None]
    values = {
        "dice": metrics.compute_dice(p, r),
        "hd95": metrics.compute_hausdorff_distance(p, r, percentile=95, spacing=spacing),
    }
    if all_metrics:
        values |= {
            "hd": metrics.compute_hausdorff_distance(p, r, spacing=spacing),
            "asd_pred_to_ref": metrics.compute_average_surface_distance(p, r, spacing=spacing),
            "assd": metrics.compute_average_surface_distance(p, r, symmetric=True, spacing=spacing),
            "nsd": metrics.compute_surface_dice(p, r, [TOLERANCE_MM], spacing=spacing),
        }
    return {name: float(value) for name, value in values.items()}


def score_with_medpy(prediction, reference, spacing):
    from medpy.metric import binary

    return {
        label: {"dice": binary.dc(p, r), "hd95": binary.hd95(p, r, spacing)}
        for label, p, r in iter_full_masks(prediction, reference)
    }


def score_with_meshmetrics(prediction, reference, spacing):
    from meshmetrics import DistanceMetrics

    scores = {}
    for label, p, r in iter_cropped_masks(prediction, reference):
        tool = DistanceMetrics()
        tool.set_input(r, p, spacing=spacing)
        scores[label] = {"hd95": tool.hd(percentile=95), "assd": tool.assd(), "nsd": tool.nsd(2.0)}
    return scores


BRATS_REGIONS = {"WT": (1, 2, 4), "TC": (1, 4), "ET": (4,)}


def score_brats_with_exacta(prediction, reference, spacing):
    import torch
    from exacta.lesions import brats2023

    *sides, spacing = to_tensors(prediction, reference, spacing)
    p, r = (
        torch.stack(
            [reduce(torch.logical_or, (x == n for n in ids)) for ids in BRATS_REGIONS.values()], 1
        )
        for x in sides
    )
    result = brats2023(p, r, challenge="GLI", spacing=spacing)
    return {
        name: {m: float(getattr(result, m)[0, i]) for m in ("lesion_dice", "lesion_hd95")}
        for i, name in enumerate(BRATS_REGIONS)
    }


def score_matching_with_exacta(prediction, reference, spacing):
    from exacta.lesions import evaluate

    p, r, _ = to_tensors(prediction, reference, spacing)
    class_count = max(int(p.max()), int(r.max())) + 1
    result = evaluate(
        p, r, matching="greedy", connectivity=3, num_classes=class_count, include_background=False
    )
    columns = result.tp, result.fp, result.fn, result.pq_iou, result.sq_iou, result.f1
    return {
        label: {
            name: float(column[0, label - 1])
            for name, column in zip(PANOPTIC_METRICS, columns, strict=True)
        }
        for label in range(1, class_count)
        if result.tp[0, label - 1]
    }


def compute_panoptica_scores(p, r, metrics):
    import panoptica as tool

    tool.disable_citation_reminder()
    evaluator = tool.Panoptica_Evaluator(
        expected_input=tool.InputType.SEMANTIC,
        instance_approximator=tool.ConnectedComponentsInstanceApproximator(),
        instance_matcher=tool.NaiveThresholdMatching(),
        instance_metrics=[getattr(tool.Metric, name) for name in metrics],
        global_metrics=[],
    )
    result = evaluator.evaluate(p.view(np.uint8), r.view(np.uint8), verbose=False)["ungrouped"]
    return dict(
        zip(
            PANOPTIC_METRICS,
            (result.tp, result.fp, result.fn, result.pq, result.sq, result.rq),
            strict=True,
        )
    )


def score_with_panoptica(prediction, reference, _):
    return {
        n: compute_panoptica_scores(p, r, ["IOU"])
        for n, p, r in iter_cropped_masks(prediction, reference)
    }


def score_brats_with_panoptica(prediction, reference, _):
    """Approximate the BraTS lesion-wise evaluation with panoptica, which does not dilate lesions."""
    regions = (
        (name, np.isin(prediction, ids), np.isin(reference, ids))
        for name, ids in BRATS_REGIONS.items()
    )
    return {
        name: compute_panoptica_scores(p, r, ["IOU", "DSC", "HD95"])
        for name, p, r in regions
        if p.any()
    }
