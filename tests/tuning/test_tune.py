"""Tests of `tune` from files to its protocol."""

import json
from itertools import product

import numpy as np
import pytest
from pytest import approx
from scipy import ndimage

import segeval
from segeval.api.pairs import read_pair
from segeval.dataset.memory_case import MemoryCase
from segeval.tuning.candidates import SearchSpace, score_candidates
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, make_block, run_cli, save_nifti

ISLAND = make_block(np.s_[10:12, 10:12, 10:12])
LESION = make_block(np.s_[8:11, 1:4, 1:4])
NAMES = [f"c{index}" for index in range(8)]


def get_steps(tuning):
    return {name: entry["postprocess"] for name, entry in tuning["structures"].items()}


def test_islands_are_removed_from_one_structure(study):
    second = 2 * LESION + 2 * make_block(np.s_[1, 10, 10])  # a small true component, to keep
    for name in NAMES:
        study.add(CUBE + ISLAND + second, CUBE + second, name)
    result = run_cli("tune", *study.directories, "--out", study.out)
    assert result.code == 0, result.err
    tuning = json.loads((study.out / "tuning.json").read_text())
    assert tuning["held_out"] == approx({"before": (128 / 136 + 1) / 2, "after": 1})
    assert get_steps(tuning) == {"1": {"min_volume_mm3": 10}, "2": {}}
    assert tuning["metrics"]["hd"]["after"] == tuning["removed_true_lesions"] == 0
    assert "0.941 → 1.000" in result.out and str(study.root) not in json.dumps(tuning)
    config = study.out / "protocol.yaml"
    assert segeval.run(*study.directories, config).flat()["dice"] == 1
    assert run_cli("apply", study.predictions, "--config", config, "--out", "masks").code == 0
    assert segeval.run("masks", study.references).flat()["dice"] == 1
    assert run_cli("tune", *study.directories, "--config", config, "--out", study.out).code == 2


def test_a_gain_in_one_patient_is_reported_and_not_kept(study):
    for name in NAMES:
        study.add(CUBE_SHIFTED_X | ISLAND * (name == "c3"), CUBE, name)
    tuning = segeval.tune(*study.directories, metric="hd")
    assert (
        get_steps(tuning) == {"1": {}}
        and tuning["held_out"]["before"] == tuning["held_out"]["after"]
    )
    assert tuning["structures"]["1"]["rejected"]["improved_cases"] == 1


def test_removed_true_lesions_and_failed_cases_count(study):
    speck = make_block(np.s_[1, 10, 10])
    for name in NAMES:
        study.add(CUBE | ISLAND | speck, CUBE | speck, name)
    tuning = segeval.tune(*study.add(None, CUBE, "missing").directories)
    assert tuning["held_out"] == approx({"before": 8 / 9 * 130 / 138, "after": 8 / 9 * 128 / 129})
    assert (tuning["removed_true_lesions"], tuning["complete"]) == (8, False)


def test_majority_beats_each_model(study):
    for name, model in product(NAMES, range(3)):
        # Each model lacks another face of the cube.
        prediction = CUBE - np.moveaxis(make_block(np.s_[2, 2:6, 2:6]), 0, model)
        save_nifti(study.root / f"m{model}/{name}.nii.gz", prediction)
        study.add(None, CUBE, name)
    tuning = segeval.tune(
        {name: name for name in ("m0", "m1", "m2")}, study.references, out=study.out
    )
    # The vote loses only the 10 voxels that lie on two of those faces.
    assert tuning["held_out"]["before"] == approx(96 / 112)
    assert tuning["held_out"]["after"] >= 108 / 118 - 1e-9
    assert tuning["protocol"]["ensemble"] == {"method": "majority"}
    assert (
        run_cli(
            "apply", "m0", "m1", "m2", "--config", study.out / "protocol.yaml", "--out", "masks"
        ).code
        == 0
    )
    assert segeval.run("masks", study.references).flat()["dice"] == approx(
        tuning["held_out"]["after"]
    )


@pytest.mark.parametrize("is_nnunet_archive", [False, True])
def test_threshold_is_tuned(study, is_nnunet_archive):
    foreground = (0.35 * CUBE + 0.5 * make_block(np.s_[2:4, 2:6, 2:6]) + 0.25 * ISLAND).astype(
        np.float32
    )
    for name in NAMES:
        study.add(np.uint8(foreground > 0.5) if is_nnunet_archive else foreground, CUBE, name)
        if is_nnunet_archive:
            np.savez(
                study.predictions / f"{name}.npz",
                probabilities=np.array([1 - foreground.T, foreground.T], order="C"),
            )
    tuning = segeval.tune(*study.directories)
    assert tuning["held_out"] == approx({"before": 2 / 3, "after": 1})
    assert get_steps(tuning) == {"1": {"threshold": 0.3}}
    assert segeval.run(*study.directories, tuning["protocol"]).flat()["dice"] == 1


def test_nnunet_folds_and_rule(study):
    for index, name in enumerate(NAMES):
        prediction = CUBE + 2 * LESION + ISLAND * (index == 0)
        save_nifti(study.root / f"model/fold_{index % 2}/validation/{name}.nii.gz", prediction)
        study.add(None, CUBE + 2 * LESION, name)
    tuning = segeval.tune("model", study.references, nnunet=True)
    assert (tuning["folds"], tuning["uses_given_folds"], tuning["keep_largest_foreground"]) == (
        2,
        True,
        False,
    )
    assert get_steps(tuning) == {"1": {"keep_largest": 1}, "2": {}}


@pytest.mark.parametrize("metric", ["aggregated_dice", "soft_dice", "no_such_metric"])
def test_untunable_metrics_are_refused(study, metric):
    result = run_cli("tune", *study.add(CUBE_SHIFTED_X, CUBE).directories, "--metric", metric)
    assert result.code == 2 and metric in result.err


@pytest.mark.parametrize("seed", range(3))
def test_each_candidate_scores_as_its_protocol(seed):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, 3, 12, 11, 10)), (0, 0, 1, 1, 1)
    )
    fields[:, 0] += 0.15
    arrays, keys = fields.argmax(axis=1), {"structures": {"a": 1, "b": 2}, "metrics": ["assd"]}
    case = read_pair(MemoryCase(*arrays, (1, 1, 2), None), segeval.load_protocol(keys)).aligned_case
    space = SearchSpace.for_cohort(1, 2, 30, has_probabilities=False)
    scores = score_candidates(case, space)[0]
    for foreground, shape, size in np.ndindex(scores.shape):
        steps = space.shapes[shape].model_dump(exclude_defaults=True) | space.filters[
            size
        ].model_dump(exclude_defaults=True)
        protocol = keys | {
            "structures": {"a": {"reference": 1, "postprocess": steps}, "b": 2},
            "postprocess": {"keep_largest_foreground": foreground or None},
        }
        assert scores[foreground, shape, size] == approx(
            segeval.evaluate(*arrays, (1, 1, 2), protocol)["a"]["assd"]
        )
