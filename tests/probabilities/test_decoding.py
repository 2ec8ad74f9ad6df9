"""Decoding of probability maps into masks: thresholds, argmax and one-hot channels."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit, logit, softmax
from skimage.filters import threshold_otsu

import segeval
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    join_messages,
    make_affine,
    make_block,
    save_nifti,
)
from tests.support.strategies import seeds

PROBABILITY_SETTINGS = {"kind": "probabilities"}
GRADED_PROBABILITIES = (0.1 + 0.3 * (CUBE | CUBE_SHIFTED_X) + 0.5 * (CUBE & CUBE_SHIFTED_X)).astype(
    np.float32
)


def compute_dice(prediction, reference):
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


@pytest.mark.parametrize(
    ("kind", "values"),
    [("probabilities", GRADED_PROBABILITIES), ("logits", logit(GRADED_PROBABILITIES))],
)
def test_single_channel_threshold_and_sweep(study, kind, values):
    study.add(values, CUBE)
    assert study.row(prediction={"kind": kind})["dice"] == approx(96 / 112)
    results = study.run(prediction={"kind": kind, "threshold": 0.3, "sweep": [0.95, 0.3, 0.5]})
    assert results.rows[0]["dice"] == approx(128 / 144)
    sweep_scores = [
        (row["threshold"], row["status"], row["dice"]) for row in results.sheets["sweep.csv"].rows()
    ]
    assert sweep_scores == [
        (0.3, "ok", approx(128 / 144)),
        (0.5, "ok", approx(96 / 112)),
        (0.95, "missed", 0),
    ]
    assert [step["macro"]["dice"] for step in results.summary["sweep"]] == [
        s[2] for s in sweep_scores
    ]
    assert "threshold" in str(results)


def test_otsu_threshold(study):
    values = (0.1 + 0.25 * CUBE + np.random.default_rng(0).uniform(0, 0.05, CUBE.shape)).astype(
        np.float32
    )
    assert np.array_equal(values > threshold_otsu(values) + 0.001, CUBE)
    results = study.add(values, CUBE).run(prediction=PROBABILITY_SETTINGS | {"threshold": "otsu"})
    assert (results.rows[0]["dice"], "0.15" in join_messages(results, "otsu_threshold")) == (
        1,
        True,
    )


@settings(max_examples=12)
@given(seeds, st.sampled_from(["probabilities", "logits"]), st.booleans())
def test_channels_equal_numpy(tmp_path, seed, kind, by_regions):
    rng = np.random.default_rng(seed)
    logits, reference_labels = (
        rng.normal(0, 2, (47, 43, 37, 3)),
        rng.integers(0, 4, (47, 43, 37), np.uint8),
    )
    probabilities = expit(logits) if by_regions else softmax(logits, axis=-1)
    stored = (probabilities if kind == "probabilities" else logits)[::-1].transpose(1, 0, 2, 3)
    affine = make_affine((-1, 1, 1), (46, 0, 0))[:, [1, 0, 2, 3]]
    results = segeval.run(
        save_nifti(tmp_path / "p.nii", stored, affine),
        save_nifti(tmp_path / "r.nii", reference_labels),
        {
            "structures": {"a": 1, "b": 2, "c": [1, 2]},
            "ignore_label": 3,
            "metrics": ["dice", "soft_dice"],
            "prediction": {
                "kind": kind,
                "channels": "regions" if by_regions else "argmax",
                "sweep": 0.3,
            },
        },
    )
    probabilities, reference_labels = (
        probabilities[reference_labels != 3],
        reference_labels[reference_labels != 3],
    )
    for index, labels in enumerate([[1], [2], [1, 2]]):
        channels, reference = [index] if by_regions else labels, np.isin(reference_labels, labels)
        binary_mask = (
            probabilities[:, index] > 0.5
            if by_regions
            else np.isin(probabilities.argmax(axis=1), labels)
        )
        soft = probabilities[:, channels].sum(axis=1)
        assert results.rows[index]["dice"] == approx(compute_dice(binary_mask, reference))
        assert results.rows[index]["soft_dice"] == approx(
            (2 * soft[reference].sum() + 1e-5) / (soft.sum() + reference.sum() + 1e-5)
        )
        sweep_dice = results.sheets["sweep.csv"].rows()[index]["dice"]
        assert sweep_dice == approx(
            compute_dice((probabilities[:, channels] > 0.3).any(axis=1), reference)
        )


def test_one_hot_masks_on_either_side(study):
    one_hot = np.eye(3, dtype=np.uint8)
    assert study.add(one_hot[2 * CUBE_SHIFTED_X], 2 * CUBE).row()["dice"] == 0.75
    assert study.add(2 * CUBE_SHIFTED_X, one_hot[2 * CUBE]).row()["dice"] == 0.75
    study.add(np.stack([CUBE, CUBE_SHIFTED_X], axis=-1), np.stack([CUBE, CUBE], axis=-1))
    assert "prediction.channels: regions" in join_messages(study.run(), "bad_input")
    assert [row["dice"] for row in study.run(prediction={"channels": "regions"}).rows] == [1, 0.75]


@pytest.mark.parametrize(
    ("values", "keys", "cause"),
    [
        (np.where(CUBE, np.nan, 0), {}, "NaN"),
        (logit(GRADED_PROBABILITIES), {}, "logits"),
        (
            np.stack([1 - GRADED_PROBABILITIES, GRADED_PROBABILITIES], axis=-1),
            {"threshold": 0.3},
            "does not apply",
        ),
        (
            np.stack([GRADED_PROBABILITIES] * 3, axis=-1),
            {"channels": "regions"},
            "3 channels for 1 structure",
        ),
    ],
)
def test_invalid_probabilities_are_refused(study, values, keys, cause):
    results = study.add(values, CUBE).run(prediction=PROBABILITY_SETTINGS | keys, structures=[1])
    assert cause in join_messages(results, "bad_input")


def test_nnunet_probabilities(study):
    labels = make_block(np.s_[1:4, 2:6, 3:9], (12, 10, 11))
    channels = np.stack([0.9 - 0.8 * labels.T, 0.1 + 0.8 * labels.T]).astype(np.float32, order="C")
    npz = study.add(labels, labels, spacing=(1, 2, 3)).predictions / "a.npz"
    (study.predictions / "a.pkl").write_bytes(b"never opened")
    keys = {"prediction": PROBABILITY_SETTINGS, "metrics": ["dice", "soft_dice"]}
    np.savez_compressed(npz, probabilities=channels)
    row = study.row(**keys)
    assert (row["dice"], row["soft_dice"]) == (
        1,
        approx(2 * 0.9 * 72 / (0.8 * 72 + 132 + 72), abs=1e-6),
    )
    np.savez_compressed(npz, probabilities=channels[..., ::-1].copy())
    assert "another orientation" in join_messages(study.run(**keys), "bad_input")
    np.savez(npz, probabilities=np.array([print], object))
    assert "not plain numbers" in join_messages(study.run(**keys), "bad_input")
    np.savez(npz, probabilities=channels)
    npz.write_bytes(
        npz.read_bytes().replace(np.float32(0.1).tobytes(), np.float32(0.2).tobytes(), 1)
    )
    assert "a.npz is damaged" in join_messages(study.run(**keys), "bad_input")


def test_memory_does_not_grow_with_channels(study):
    def measure_peak_memory(channels):
        values = np.zeros((64, 64, 64, channels), np.float32, order="F")
        study.add(values, np.ones((64, 64, 64), np.uint8))
        tracemalloc.start()
        assert study.run(prediction=PROBABILITY_SETTINGS).complete
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak_memory(2)
    assert measure_peak_memory(30) < measure_peak_memory(2) + 2**20  # one channel is 1 MiB
