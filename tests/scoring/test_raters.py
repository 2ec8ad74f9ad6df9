"""`run` with several references per case."""

import numpy as np
import pytest
from hypothesis import given, settings
from pytest import approx

import segeval
from tests.support.cohorts import FAST_BOOTSTRAP, SPACING, make_label_map
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    join_messages,
    make_affine,
    run_cli,
    save_nifti,
)
from tests.support.strategies import seeds

METRICS = ["dice", "hd95", "recall", "lesion_fp"]


def write_raters(study, *masks, name="a", spacing=(1, 1, 1)):
    directories = [study.root / f"rater{index}" for index in range(len(masks))]
    for directory, mask in zip(directories, masks, strict=True):
        if mask is not None:
            save_nifti(directory / f"{name}.nii.gz", mask, make_affine(spacing))
    return directories


@settings(max_examples=10)
@given(seeds)
def test_row_is_mean_over_raters(tmp_path_factory, seed):
    rng, study = np.random.default_rng(seed), Study(tmp_path_factory.mktemp("study"))
    for case in "ab":
        prediction, *rater_masks = (make_label_map(rng, present=1) for _ in range(4))
        for mask in (prediction, *rater_masks):
            mask[0, 0, :2] = 1, 2
        raters = write_raters(
            study.add(prediction, rater_masks[0], case, SPACING),
            *rater_masks[1:],
            name=case,
            spacing=SPACING,
        )
    protocol = {"metrics": METRICS, "aggregate": FAST_BOOTSTRAP}
    segeval.run(*study.directories, protocol, raters=raters, out=study.out)
    results = segeval.load_results(study.out)
    single_rater_runs = [
        segeval.run(study.predictions, rater, protocol) for rater in (*raters, study.references)
    ]
    for name in (*METRICS, "tp", "ref_volume_ml"):
        rater_values = [[row[name] for row in rater.rows] for rater in single_rater_runs]
        assert [row[name] for row in results.rows] == approx(np.mean(rater_values, axis=0))
        assert [row[name] for row in results.sheets["raters.csv"].rows()] == approx(
            np.ravel(rater_values)
        )
    assert results.summary["structures"]["1"]["metrics"]["dice"]["n"] == 2
    assert results.summary["raters"]["refs"]["macro"] == approx(
        single_rater_runs[2].summary["macro"]
    )


@pytest.mark.parametrize("method", ["majority", "staple"])
def test_consensus_equals_agreement_output(study, method):
    raters = write_raters(study.add(CUBE_SHIFTED_X, CUBE), CUBE_SHIFTED_X, np.roll(CUBE, 1, axis=1))
    segeval.agreement([study.references, *raters], out=study.out)
    expected = segeval.run(study.predictions, study.out / "consensus" / method).rows
    assert (
        segeval.run(*study.directories, {"reference": {"raters": method}}, raters=raters).rows
        == expected
    )


def test_dice_over_thresholds_of_rater_mean(study):
    rater_masks, probabilities = np.zeros((3, 6, 8, 12), np.uint8), np.zeros((6, 8, 12), np.float32)
    for index, mask in enumerate(rater_masks):
        mask[1:5, 1 : 4 + index, :3] = 1
    probabilities[2:6, :5, :2] = 0.75
    levels = np.linspace(0.1, 0.8, 6).round(2).tolist()
    mask_pairs = [(probabilities > t, rater_masks.mean(axis=0) > t) for t in levels]
    expected = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in mask_pairs])
    protocol = {"metrics": ["threshold_dice", "brier"], "reference": {"levels": levels}}
    raters = write_raters(study.add(probabilities, rater_masks[0]), *rater_masks[1:])
    (row,) = segeval.run(*study.directories, protocol, raters=raters).rows
    assert (row["threshold_dice"], row["brier"]) == approx(
        (expected, np.mean((probabilities - rater_masks) ** 2))
    )


@pytest.mark.parametrize(
    ("prediction", "status", "dice"),
    [(EMPTY, "missed", 2 / 3), (CUBE, "ok", 1 / 3), (None, "missing", 0)],
)
def test_structure_of_one_rater_is_scored_against_all(study, prediction, status, dice):
    raters = write_raters(study.add(prediction, EMPTY).add(CUBE, CUBE, "b"), EMPTY, CUBE)
    results = segeval.run(*study.directories, raters=raters)
    assert (results.rows[0]["status"], results.rows[0]["dice"]) == (status, approx(dice))
    assert "rater0 has no file for b" in join_messages(results, "missing_rating")


def test_edited_rater_file_is_rescored_and_incomparable(study):
    (rater,) = write_raters(study.add(CUBE_SHIFTED_X, CUBE), CUBE_SHIFTED_X)
    assert study.run_cli("--rater", f"second={rater}").code == 0
    before = segeval.load_results(study.out)
    assert "Resumed" in study.run_cli("--rater", f"second={rater}").err
    write_raters(study, CUBE)
    with pytest.raises(segeval.SegevalError, match=r"rater second a\.nii\.gz has changed"):
        segeval.error_maps(before, "a", study.root / "maps")
    study.run_cli("--rater", f"second={rater}")
    after = segeval.load_results(study.out)
    assert (before.rows[0]["dice"], after.rows[0]["dice"]) == (0.875, 0.75)
    with pytest.raises(segeval.UsageError, match="different references"):
        segeval.compare({"before": before, "after": after})
    assert (
        "--rater" in run_cli("run", *study.directories, "--config", study.out / "protocol.yaml").err
    )


def test_threshold_dice_matches_formula_with_faint_voxels(study):
    for name, prediction, first in (("a", 0.0 * CUBE, CUBE), ("b", 0.4 * CUBE_SHIFTED_X, EMPTY)):
        raters = write_raters(
            study.add(prediction.astype(np.float32), first, name), EMPTY, EMPTY, name=name
        )
    protocol = {"metrics": ["threshold_dice"], "prediction": {"kind": "probabilities"}}
    rows = segeval.run(*study.directories, protocol, raters=raters).rows
    assert [row["threshold_dice"] for row in rows] == approx([6 / 9, 0])


def test_cohort_metric_requires_consensus(study):
    raters = write_raters(study.add(CUBE, CUBE), CUBE_SHIFTED_X)
    with pytest.raises(segeval.UsageError, match=r"reference\.raters=majority"):
        segeval.run(*study.directories, {"metrics": ["lesion_ap"]}, raters=raters)
