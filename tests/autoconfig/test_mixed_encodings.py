"""Cohorts whose files differ in format or foreground value."""

import numpy as np
import pytest
from PIL import Image

import segeval
from segeval.errors import UsageError


def create_mask(value):
    mask = np.zeros((32, 32), np.uint8)
    mask[4:10, 12:28] = value
    return mask


def write_masks(directory, values):
    directory.mkdir()
    for index, value in enumerate(values):
        Image.fromarray(create_mask(value)).save(directory / f"case{index}.png")
    return directory


def test_evaluator_rejects_mapping_that_cohort_did_not_adopt():
    evaluator = segeval.Evaluator({"metrics": ["dice"]})
    for predicted_value, reference_value in [(1, 1), (2, 255), (255, 255)]:
        evaluator.update(create_mask(predicted_value), create_mask(reference_value))
    with pytest.raises(UsageError, match=r"prediction\.relabel"):
        evaluator.compute()


def test_square_npy_among_png_predictions_is_error(tmp_path):
    references = write_masks(tmp_path / "references", [1, 1, 1])
    predictions = write_masks(tmp_path / "predictions", [1, 1])
    np.save(predictions / "case2.npy", create_mask(1))
    results = segeval.run(predictions, references)
    errors = [finding for finding in results.findings if finding.level == "error"]
    assert [finding.case for finding in errors if "axis order" in finding.message] == ["case2"]


def test_suggested_relabelling_keeps_correct_foreground_value(tmp_path):
    references = write_masks(tmp_path / "references", [1, 255, 1, 1])
    predictions = write_masks(tmp_path / "predictions", [255, 2, 255, 255])
    results = segeval.run(predictions, references)
    (message,) = [f.message for f in results.findings if f.code == "label_mismatch"]
    assert "prediction.relabel={2: 255}" in message
