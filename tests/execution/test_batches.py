"""Tests of scoring several small cases in one batch."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.execution import case_scoring, task
from segeval.metrics import plugins
from tests.support import oracle
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, make_fault_env, run_subprocess

CASE_COUNT = 40  # enough for batches of several cases
PROTOCOLS = [
    {},
    {"surface": {"method": "surfel"}, "metrics": ["hd95_pooled", "masd", "rmsd", "nsd", "mcc"]},
    {"surface": {"slice_axis": 2, "image_edge": "open"}, "ignore_label": 4},
    {"postprocess": {"keep_largest": 1}, "metrics": ["hd", "lesion_f1", "aggregated_dice"]},
]


def make_cases(seed, case_count):
    """Return `(prediction, reference, spacing)` of various shapes, some with absent labels."""
    rng, cases = np.random.default_rng(seed), []
    for _ in range(case_count):
        sides = rng.choice(5, (2, *rng.integers(2, 8, 3)), p=[0.5, 0.4, 0.07, 0.01, 0.02])
        sides[0][sides[0] == 4] = 0
        cases.append((*sides.astype(np.uint8), (1, 1, float(rng.choice([1, 2.5])))))
    return cases


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from(PROTOCOLS))
def test_rows_do_not_depend_on_the_batch(seed, protocol):
    cases, protocol = make_cases(seed, 6), {"structures": [1, 2, 3], **protocol}
    together, alone = segeval.Evaluator(protocol), segeval.Evaluator(protocol)
    together.update(*map(list, zip(*cases, strict=True)))
    for case in cases:
        alone.update(*case)
    assert together.compute().rows == alone.compute().rows
    assert together.compute().summary == alone.compute().summary


def test_batched_files_equal_brute_force(study):
    cases = make_cases(0, CASE_COUNT)
    for index, (prediction, reference, spacing) in enumerate(cases):
        study.add(prediction, reference, f"{index:02}", spacing)
    with mock.patch.object(
        case_scoring, "score_aligned_cases", wraps=case_scoring.score_aligned_cases
    ) as score:
        rows = segeval.run(*study.directories, {"structures": [1]}, jobs=1).rows
    assert score.call_count < CASE_COUNT / 3
    for (prediction, reference, spacing), row in zip(cases, rows, strict=True):
        borders = oracle.find_border(prediction == 1), oracle.find_border(reference == 1)
        sides = [oracle.compute_distances(*pair, spacing) for pair in (borders, borders[::-1])]
        assert row["tp"] == ((prediction == 1) & (reference == 1)).sum()
        assert row["hd95"] == approx(max(np.percentile(side, 95) for side in sides))
        assert row["assd"] == approx(np.concatenate(sides).mean())


@pytest.mark.parametrize("jobs", [1, 2])
@plugins.load_plugins([])
def test_bad_case_costs_only_itself(study, jobs):
    @segeval.metric(better="higher", range=(0, 1))
    def rejects_perfect_masks(pair):
        return pair.counts.fp / pair.counts.fp

    for index in range(CASE_COUNT):
        study.add(CUBE if index == 7 else CUBE_SHIFTED_X, CUBE, f"{index:02}")
    study.add(CUBE_SHIFTED_X * np.float32(np.nan), CUBE, "11")
    (study.predictions / "12.nii.gz").write_bytes(b"damaged")
    (study.predictions / "13.nii.gz").unlink()
    protocol = {"metrics": ["dice", "rejects_perfect_masks"], "structures": [1]}
    rows = segeval.run(*study.directories, protocol, jobs=jobs).rows
    statuses = {row["case"]: row["status"] for row in rows if row["dice"] != 0.75}
    assert statuses == {"07": "error", "11": "error", "12": "error", "13": "missing"}


@pytest.mark.parametrize(
    "surface",
    [{"method": "surfel"}, {"method": "corner"}, {"method": "mesh"}, {"sample_points": 9}],
)
@pytest.mark.parametrize("case_count", [1, 2])
@plugins.load_plugins([])
def test_masks_without_surface_have_areas_in_any_batch(surface, case_count):
    @segeval.metric(better="higher", range=(0, 1))
    def has_areas(pair):
        return float(pair.distances.from_prediction.areas is not None)

    masks = [np.ones_like(CUBE), CUBE][:case_count]  # a full image has no surface at open edges
    evaluator = segeval.Evaluator(
        {"metrics": ["hd", "has_areas"], "surface": {"image_edge": "open", **surface}}
    )
    evaluator.update(masks, masks, (1, 1, 1))
    rows = evaluator.compute().rows
    assert [(row["hd"], row["has_areas"]) for row in rows] == [(0, 1)] * case_count


def test_recorded_hashes_do_not_depend_on_the_batch(study, monkeypatch):
    for index in range(CASE_COUNT):
        study.add(CUBE_SHIFTED_X, CUBE * np.float32(np.nan if index % 2 else 1), f"{index:02}")
    together = segeval.run(*study.directories, {"structures": [1]}, jobs=1).summary
    monkeypatch.setattr(task, "MAX_BATCHED_VOXELS", 0)
    alone = segeval.run(*study.directories, {"structures": [1]}, jobs=1).summary
    assert together["provenance"]["inputs"] == alone["provenance"]["inputs"]


@pytest.mark.parametrize(("directory", "expected_dice"), [("preds", 0), ("refs", None)])
def test_worker_crash_costs_one_case_of_a_batch(study, directory, expected_dice):
    for index in range(CASE_COUNT):
        study.add(CUBE_SHIFTED_X, CUBE, f"{index:02}")
    fault_env = make_fault_env("SIGKILL", f"{directory}/13.nii.gz")
    run_subprocess("run", *study.directories, "--out", study.out, "--jobs", 2, **fault_env)
    expected = [0.75] * 13 + [expected_dice] + [0.75] * (CASE_COUNT - 14)
    assert [row["dice"] for row in segeval.load_results(study.out).rows] == expected
