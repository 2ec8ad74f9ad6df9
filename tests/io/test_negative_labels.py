"""Negative values in a label map, such as nnU-Net's -1 outside the scan."""

import numpy as np
import pytest

import segeval
from tests.support.helpers import CUBE, join_messages, run_cli
from tests.support.try_lines import approx_dice, parse_tries, run_with_fixes

REFERENCE = CUBE.astype(np.int8)
REFERENCE[9:] = -1
PREDICTION = CUBE.astype(np.int8)
PREDICTION[10, :2, :4] = 1  # 8 false positives on -1


@pytest.mark.parametrize(("choice", "expected_dice"), [(0, 128 / 136), (1, 1)])
def test_relabel_is_suggested_before_ignore_label(study, choice, expected_dice):
    study.add(PREDICTION, REFERENCE)
    results = run_with_fixes(steps=1, choice=choice)
    assert approx_dice(results) == [expected_dice]
    assert results.protocol.reference.relabel == ({-1: 0}, None)[choice]


def test_suggestion_keeps_the_existing_relabel(study):
    study.add(np.where(PREDICTION == 1, 7, REFERENCE.clip(max=0)).astype(np.int8), CUBE)
    results = run_with_fixes("preds", "refs", "--set", "prediction.relabel={7: 1}", steps=1)
    assert approx_dice(results) == [128 / 136]


@pytest.mark.parametrize("seed", range(5))
def test_relabelled_negative_values_match_numpy(seed):
    prediction, reference = np.random.default_rng(seed).integers(-2, 3, (2, 6, 5, 4))
    rules = {"relabel": {-2: 1, -1: 0}}
    protocol = {"prediction": rules, "reference": rules, "metrics": ["dice"]}
    scores = segeval.evaluate(prediction, reference, (1, 1, 1), protocol)
    predicted, expected = (np.isin(array, [-2, 1]) for array in (prediction, reference))
    dice = 2 * (predicted & expected).sum() / (predicted.sum() + expected.sum())
    assert sorted(scores) == ["1", "2"] and scores["1"]["dice"] == pytest.approx(dice)


def test_intensity_image_gets_no_relabel_suggestion(study):
    study.add(CUBE, np.random.default_rng(0).integers(-1000, 1000, CUBE.shape).astype(np.int16))
    assert "CT" in join_messages(study.run(), "bad_input")
    assert "relabel" not in str(parse_tries(run_cli("run", "preds", "refs")))


def test_negative_background_names_relabel():
    with pytest.raises(segeval.ProtocolError, match=r"relabel: \{-1: 0\}"):
        segeval.load_protocol({"reference": {"background": -1}})
