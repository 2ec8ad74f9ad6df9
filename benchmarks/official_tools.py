"""Metric values computed by other libraries on the tests' worked examples."""

import sys

import numpy as np
import SimpleITK as sitk

from tests.support.challenge_cases import make_softmax_example
from tests.support.helpers import PUBLIC_DATA, make_surface_example

TOLERANCE = 1.5


def as_image(mask, spacing):
    image = sitk.GetImageFromArray(mask.astype(np.uint8))
    image.SetSpacing([float(size) for size in spacing[::-1]])
    return image


def run_medpy(prediction, reference, spacing):
    from medpy.metric import binary

    pred_to_ref, ref_to_pred = (
        binary.asd(prediction, reference, spacing),
        binary.asd(reference, prediction, spacing),
    )
    values = {
        name: getattr(binary, name)(prediction, reference, spacing)
        for name in ("hd", "hd95", "assd")
    }
    return values | {"asd_pred_to_ref": pred_to_ref, "masd": (pred_to_ref + ref_to_pred) / 2}


def run_monai(prediction, reference, spacing):
    import torch
    from monai import metrics

    masks = [torch.from_numpy(mask)[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": [float(size) for size in spacing]}
    return {
        "hd": metrics.compute_hausdorff_distance(*masks, **options),
        "hd95": metrics.compute_hausdorff_distance(*masks, percentile=95, **options),
        "assd": metrics.compute_average_surface_distance(*masks, symmetric=True, **options),
        "asd_pred_to_ref": metrics.compute_average_surface_distance(*masks, **options),
        "nsd": metrics.compute_surface_dice(*masks, [TOLERANCE], **options),
    }


def run_deepmind(prediction, reference, spacing):
    import surface_distance as tool

    distances = tool.compute_surface_distances(reference, prediction, spacing)
    ref_to_pred, pred_to_ref = tool.compute_average_surface_distance(distances)
    return {
        "hd": tool.compute_robust_hausdorff(distances, 100),
        "hd95": tool.compute_robust_hausdorff(distances, 95),
        "asd_ref_to_pred": ref_to_pred,
        "asd_pred_to_ref": pred_to_ref,
        "masd": (pred_to_ref + ref_to_pred) / 2,
        "nsd": tool.compute_surface_dice_at_tolerance(distances, TOLERANCE),
    }


def run_metrics_reloaded(prediction, reference, spacing, width=1):
    from MetricsReloaded.metrics.pairwise_measures import BinaryPairwiseMeasures

    options = {"nsd": TOLERANCE, "hd_perc": 95, "boundary_dist": width, "beta": 2}
    measures = BinaryPairwiseMeasures(
        prediction * 1, reference * 1, pixdim=list(spacing), dict_args=options
    )
    return {
        "hd95": measures.measured_hausdorff_distance_perc(),
        "masd": measures.measured_masd(),
        "nsd": measures.normalised_surface_distance(),
        "boundary_iou": measures.boundary_iou(),
        "cldice": measures.centreline_dsc(),
        "f2": measures.fbeta(),
        "mcc": measures.matthews_correlation_coefficient(),
        "kappa": measures.cohens_kappa(),
        "npv": measures.negative_predictive_value(),
        "balanced_accuracy": measures.balanced_accuracy(),
    }


def run_seg_metrics(prediction, reference, spacing):
    from seg_metrics.seg_metrics import write_metrics

    images = as_image(reference, spacing), as_image(prediction, spacing)
    (scores,) = write_metrics(
        [1], gdth_img=images[0], pred_img=images[1], metrics=["hd", "hd95", "msd"]
    )
    return {"hd": scores["hd"][0], "hd95": scores["hd95"][0], "assd": scores["msd"][0]}


def run_mikan(prediction, reference, spacing):
    import mikan as tool

    evaluator = tool.Evaluator(as_image(reference, spacing), as_image(prediction, spacing)).labels(
        1
    )
    return {name: evaluator.metrics(name) for name in ("hd", "hd95", "assd")}


def run_simpleitk(prediction, reference, spacing):
    distance_filter = sitk.HausdorffDistanceImageFilter()
    distance_filter.Execute(as_image(prediction, spacing), as_image(reference, spacing))
    return {
        "hd": distance_filter.GetHausdorffDistance(),
        "assd": distance_filter.GetAverageHausdorffDistance(),
    }


def run_distorch(prediction, reference, spacing):
    import distorch as tool
    import torch

    masks = [torch.from_numpy(mask)[None] for mask in (prediction, reference)]
    scores = tool.boundary_metrics(*masks, element_size=spacing, distance_threshold=TOLERANCE)
    return {
        "hd": scores.Hausdorff,
        "hd95": (scores.Hausdorff95_1_to_2 + scores.Hausdorff95_2_to_1) / 2,
        "assd": scores.AverageSymmetricSurfaceDistance,
        "nsd": scores.NormalizedSymmetricSurfaceDistance,
    }


def run_meshmetrics(prediction, reference, spacing=None):
    from meshmetrics import DistanceMetrics

    distance_metrics = DistanceMetrics()
    distance_metrics.set_input(reference, prediction, spacing=spacing)
    return {
        "hd": distance_metrics.hd(100),
        "hd95": distance_metrics.hd(95),
        "assd": distance_metrics.assd(),
        "nsd": distance_metrics.nsd(TOLERANCE),
    }


def compute_calibration():
    """Return calibration metrics by label, with the multiclass metrics under the key "case"."""
    import peers_of_calibration
    import torch
    from monai.metrics import CalibrationErrorMetric
    from sklearn import metrics

    probabilities, labels = make_softmax_example()
    one_hot = np.equal.outer(range(len(probabilities)), labels)
    tensors = [torch.from_numpy(array)[None].float() for array in (probabilities, one_hot)]
    ece, mce = (
        CalibrationErrorMetric(15, calibration_reduction=reduction)(*tensors)[0]
        for reduction in ("expected", "maximum")
    )
    values = {"case": peers_of_calibration.compute_exacta_values(probabilities, labels)}
    for label in range(1, len(probabilities)):
        arrays = one_hot[label].ravel(), probabilities[label].ravel().astype(float)
        values[str(label)] = {
            "ece": ece[label],
            "mce": mce[label],
            "brier": metrics.brier_score_loss(*arrays),
            "nll": metrics.log_loss(*arrays),
            "voxel_auroc": metrics.roc_auc_score(*arrays),
            "voxel_ap": metrics.average_precision_score(*arrays),
        }
    return values


def compute_icc():
    import pandas as pd
    import pingouin

    from tests.metrics.test_cohort_metrics import LARGE, MINI

    rows = [
        (case, side, v)
        for side, measurements in enumerate((LARGE, MINI))
        for case, v in enumerate(measurements)
    ]
    table = pingouin.intraclass_corr(pd.DataFrame(rows, columns=[*"crv"]), "c", "r", "v")
    return table.set_index("Type")["ICC"]["ICC(A,1)"]


def compute_tool_values(code_directory):
    sys.path += [str(code_directory / "MetricsReloaded"), str(code_directory / "distorch")]
    prediction, reference, spacing = make_surface_example()
    tools = {
        "medpy": run_medpy,
        "monai": run_monai,
        "deepmind": run_deepmind,
        "metrics_reloaded": run_metrics_reloaded,
        "seg_metrics": run_seg_metrics,
        "mikan": run_mikan,
        "simpleitk": run_simpleitk,
        "distorch": run_distorch,
        "meshmetrics": run_meshmetrics,
    }
    values = {
        name: run_tool(prediction > 0, reference > 0, spacing) for name, run_tool in tools.items()
    }
    values["boundary_iou_of_width_2"] = run_metrics_reloaded(
        prediction, reference, spacing, width=2
    )["boundary_iou"]
    values["spheres"] = {
        path.name.split(".")[0]: run_meshmetrics(
            *(
                sitk.ReadImage(PUBLIC_DATA / "spheres" / side / path.name)
                for side in ("prediction", "reference")
            )
        )
        for path in sorted((PUBLIC_DATA / "spheres/reference").iterdir())
    }
    return values | {"calibration": compute_calibration(), "icc": compute_icc()}
