"""The spelled-out names of the built-in metrics, and the works that define them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from segeval.aggregation.formatting import format_metric_title
from segeval.metrics.metric import Metric
from segeval.report import bibliography
from segeval.report.citations import Work

# A regular expression of the whole metric name → its long name, a template for `Match.expand`.
_LONG_NAMES = {
    "dice": "Dice similarity coefficient",
    "soft_dice": "soft Dice coefficient",
    "threshold_dice": "Dice coefficient averaged over thresholds",
    "aggregated_dice": "aggregated Dice coefficient",
    "iou": "intersection over union",
    "boundary_iou": "boundary intersection over union",
    "(precision|recall|specificity|accuracy)": r"voxel-wise \1",
    "balanced_accuracy": "balanced accuracy",
    "npv": "negative predictive value",
    "mcc": "Matthews correlation coefficient",
    "kappa": "Cohen's kappa coefficient",
    r"f([\d.]+)": r"F\1 score",
    "rve": "absolute relative volume error",
    "signed_rve": "signed relative volume error",
    "volume_difference_ml": "signed volume difference",
    "abs_volume_difference_ml": "absolute volume difference",
    "volume_similarity": "volume similarity",
    "hd": "Hausdorff distance",
    r"hd([\d.]+)": r"\1th-percentile Hausdorff distance",
    "hd_(?:pred_to_ref|ref_to_pred)": "directed Hausdorff distance",
    r"hd([\d.]+)_(?:pred_to_ref|ref_to_pred)": r"directed \1th-percentile Hausdorff distance",
    r"hd([\d.]+)_\w+": r"\1th-percentile Hausdorff distance",
    r"hd_\w+": "Hausdorff distance",
    "assd": "average symmetric surface distance",
    "signed_assd": "signed average symmetric surface distance",
    "masd": "mean average surface distance",
    "rmsd": "root mean square surface distance",
    "asd_pred_to_ref": "average surface distance from the prediction to the reference",
    "asd_ref_to_pred": "average surface distance from the reference to the prediction",
    "nsd": "normalised surface Dice",
    r"nsd_([\d.]+)mm": r"normalised surface Dice at a tolerance of \1 mm",
    "ece": "expected calibration error",
    "mce": "maximum calibration error",
    "classwise_ece": "class-wise expected calibration error",
    "top_label_ece": "top-label expected calibration error",
    "brier": "Brier score",
    "multiclass_brier": "multiclass Brier score",
    "nll": "negative log-likelihood",
    "multiclass_nll": "multiclass negative log-likelihood",
    "(voxel|patient)_auroc": r"\1-level area under the receiver operating characteristic curve",
    "(voxel|lesion)_ap": r"\1-level average precision",
    "patient_(sensitivity|specificity)": r"patient-level \1",
    "(lesion|component)_dice": r"\1-wise Dice coefficient",
    "(lesion|component)_hd95": r"\1-wise 95th-percentile Hausdorff distance",
    "lesion_nsd": "lesion-wise normalised surface Dice",
    r"lesion_nsd_([\d.]+)mm": r"lesion-wise normalised surface Dice at a tolerance of \1 mm",
    "lesion_tp": "number of detected lesions",
    "lesion_fp": "number of false positive lesions",
    "lesion_fn": "number of missed lesions",
    "lesion_count_difference": "absolute difference in the number of lesions",
    "lesion_fp_volume_ml": "volume of false positive lesions",
    "lesion_fn_volume_ml": "volume of missed lesions",
    "lesion_(precision|recall)": r"lesion-wise \1",
    "lesion_f1": "lesion-wise F1 score",
    "lesion_jaccard": "lesion-wise Jaccard index",
    r"lesion_recall_at_([\d.]+)fp": r"lesion-wise recall at a false positive rate of \1 per case",
    "matched_dice": "Dice coefficient of matched lesions",
    "matched_hd95": "95th-percentile Hausdorff distance of matched lesions",
    "matched_assd": "average symmetric surface distance of matched lesions",
    "matched_nsd": "normalised surface Dice of matched lesions",
    "sq": "segmentation quality",
    "rq": "recognition quality",
    "pq": "panoptic quality",
    "centroid_distance": "centroid distance",
    r"shift_(\w+)": r"centroid shift in the \1 direction",
    r"face_(\w+)": r"shift of the bounding box's \1 face",
    "cldice": "centreline Dice coefficient",
    "apl": "added path length",
    r"betti(\d)_error": r"absolute error in Betti number \1",
    "volume_icc": "intraclass correlation coefficient ICC(2,1) of the volumes",
    "volume_bias_ml": "mean volume difference",
    "volume_loa_low_ml": "lower 95% limit of agreement of the volumes",
    "volume_loa_high_ml": "upper 95% limit of agreement of the volumes",
    "volume_cv": "within-case coefficient of variation of the volumes",
}
_ORDINAL_SUFFIXES = {"1": "st", "2": "nd", "3": "rd"}
_DEFINING_WORKS = {
    "dice": bibliography.DICE,
    "iou": bibliography.JACCARD,
    "boundary_iou": bibliography.CHENG,
    "mcc": bibliography.MATTHEWS,
    "kappa": bibliography.COHEN,
    "hd.*": bibliography.HUTTENLOCHER,
    "assd|masd": bibliography.MAIER_HEIN,
    "nsd.*": bibliography.NIKOLOV,
    "ece|mce|top_label_ece": bibliography.GUO,
    ".*brier": bibliography.BRIER,
    "[srp]q": bibliography.KIRILLOV,
    "cldice": bibliography.CLDICE,
    "volume_icc": bibliography.SHROUT_FLEISS,
    "volume_(bias|loa).*": bibliography.BLAND_ALTMAN,
}


def find_long_name(metric: Metric) -> str | None:
    """Return the spelled-out name of `metric`, without an article, or None for a plug-in."""
    for pattern, template in () if metric.source else _LONG_NAMES.items():
        if match := re.fullmatch(pattern, metric.name):
            return re.sub(
                r"(?<!1)([123])th\b",
                lambda m: m[1] + _ORDINAL_SUFFIXES[m[1]],
                match.expand(template),
            )
    return None


def format_long_name(metric: Metric) -> str:
    """Return "the long name (table heading)", without the heading if the name contains its words."""
    title = format_metric_title(metric.name)
    if (long_name := find_long_name(metric)) is None:
        return title
    is_implied = set(re.findall(r"\w+", title.lower())) <= set(
        re.findall(r"\w+", long_name.lower())
    )
    return f"the {long_name}" + ("" if is_implied else f" ({title})")


def list_cited_names(metrics: Sequence[Metric]) -> list[str | Work]:
    """Return the sentence parts of "A, B and C" for `metrics`, citing each work at its first use."""
    parts: list[str | Work] = []
    for index, metric in enumerate(metrics):
        separator = "" if not index else " and " if index == len(metrics) - 1 else ", "
        parts.append(separator + format_long_name(metric))
        parts += [
            work
            for pattern, work in _DEFINING_WORKS.items()
            if not metric.source and re.fullmatch(pattern, metric.name) and work not in parts
        ]
    return parts
