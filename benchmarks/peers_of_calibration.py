"""Calibration metrics of channel-first probabilities, computed by exacta and MONAI."""

import torch


def compute_exacta_values(probabilities, labels, names=None):
    from exacta import functional as exacta

    tensors = torch.from_numpy(probabilities)[None], torch.from_numpy(labels)[None].long()
    calls = {
        "top_label_ece": lambda: exacta.expected_calibration_error(*tensors, mode="top-label"),
        "classwise_ece": lambda: exacta.expected_calibration_error(
            *tensors, mode="classwise"
        ).mean(),
        "multiclass_brier": lambda: exacta.brier_score(*tensors),
        "multiclass_nll": lambda: exacta.negative_log_likelihood(*tensors),
    }
    return {name: float(calls[name]()) for name in names or calls}


def compute_monai_values(probabilities, labels):
    from monai.metrics import CalibrationErrorMetric

    one_hot = torch.from_numpy(labels)[None, None] == torch.arange(len(probabilities)).view(
        1, -1, 1, 1, 1
    )
    errors = CalibrationErrorMetric(15)(torch.from_numpy(probabilities)[None], one_hot.float())
    return {"classwise_ece": float(errors.mean())}
