"""Tests against hand-computed values for cases that other tools get wrong."""

import json
from math import sqrt

import numpy as np
import pytest
from pytest import approx

from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    CUBE_SHIFTED_Z,
    EMPTY,
    join_messages,
    make_block,
)


def test_false_island_affects_directed_but_not_pooled_hd95(study):
    reference = make_block(np.s_[2:6, 2:6, 2:6], (40, 8, 8))
    study.add(reference | make_block(np.s_[35, 2:6, 2], (40, 8, 8)), reference)
    assert study.row()["hd95"] == 30
    assert study.row(surface={"percentile_rule": "pooled"})["hd95"] == 0


def test_anisotropic_spacing_follows_axes(study):
    row = study.add(CUBE_SHIFTED_Z, CUBE, spacing=(1, 1, 5)).row(surface={"tolerance_mm": 1})
    assert (row["hd95"], row["nsd"]) == (5, approx(0.7143, abs=1e-4))
    assert row["ref_volume_ml"] == row["pred_volume_ml"] == approx(64 * 5 / 1000)


def test_assd_and_masd_differ(study):
    prediction, reference = (
        make_block(np.s_[2:6, 2:6, z], (12, 12, 24)) for z in (slice(2, 22), slice(8, 16))
    )
    row = study.add(prediction, reference, spacing=(1, 1, 3)).row(metrics=["assd", "masd"])
    assert (row["assd"], row["masd"]) == approx((4.7273, 3.3772), abs=1e-4)


def test_float32_spacing_keeps_tolerance_tie(study):
    study.add(CUBE_SHIFTED_Z, CUBE, spacing=(0.8, 0.8, 0.8))
    assert study.row(surface={"tolerance_mm": 0.8})["nsd"] == 1
    assert study.row(surface={"tolerance_mm": 0.8, "tolerance_slack": 0})["nsd"] < 1


@pytest.mark.parametrize("shape", [(40, 40, 1), (40, 40)])
def test_single_slice_uses_2d_border(study, shape):
    study.add(make_block(np.s_[13:27, 13:27], shape), make_block(np.s_[10:30, 10:30], shape))
    assert study.row()["assd"] == approx(3.0868, abs=1e-4)


def test_image_edge_is_surface(study):
    row = study.add(make_block(np.s_[:, :, :4], (6, 6, 6)), np.ones((6, 6, 6), np.uint8)).row()
    assert (row["dice"], row["hd95"]) == (0.8, 2)


def test_missed_organ_counts_in_mean(study):
    for name in "abc":
        study.add(CUBE_SHIFTED_X, CUBE, name)
    results = study.add(EMPTY, CUBE, "d").run()
    entry = results.summary["structures"]["1"]
    assert entry["metrics"]["hd95"]["mean"] == approx((3 + 12 * sqrt(3)) / 4)
    assert entry["metrics"]["hd95"]["trimmed_mean"] == entry["metrics"]["hd95"]["n_trimmed"] == 1
    assert entry["counts"]["missed"] == 1
    missed = results.rows[3]
    assert [missed[key] for key in ("dice", "nsd", "precision", "rve")] == [0, 0, 0, 1]


def test_spurious_structure_gets_fixed_penalty(study):
    row = study.add(CUBE, EMPTY).row(empty={"penalty_mm": 373})
    assert (row["status"], row["hd"], row["recall"], row["rve"]) == ("spurious", 373, None, None)


def test_absent_class_keeps_macro_mean_defined(study):
    study.add(CUBE, CUBE)
    summary = study.run(structures={"1": 1, "2": 2}).summary
    assert summary["macro"]["dice"] == 1
    stats = summary["structures"]["2"]["metrics"]["dice"]
    assert (stats["n"], stats["mean"], stats["ci95"]) == (0, None, [None, None])
    json.dumps(summary, allow_nan=False)
    perfect = study.row(structures={"2": 2}, empty={"both": "perfect"})
    assert (perfect["status"], perfect["dice"], perfect["hd95"]) == ("absent", 1, 0)


def test_macro_and_micro_dice_differ(study):
    large = make_block(np.s_[:10, :10, :10])
    summary = study.add(large, large).add(EMPTY, make_block(np.s_[:2, :2, :2]), "b").run().summary
    assert (summary["macro"]["dice"], summary["micro"]["dice"]) == (0.5, approx(2000 / 2008))
    assert summary["structures"]["1"]["pooled"]["recall"] == approx(1000 / 1008)


def test_ignore_label_is_excluded(study):
    reference = CUBE | make_block(np.s_[:, :, 6:], label=255)
    row = study.add(make_block(np.s_[2:6, 2:6, 2:10]), reference).row(ignore_label=255)
    assert (row["dice"], row["hd"]) == (1, 0)


def test_sparse_annotation_does_not_inflate_nsd(study):
    radius = np.linalg.norm(np.indices((61, 61, 61)) - 30, axis=0)
    reference = (radius <= 25).astype(np.uint8)
    reference[:, :, np.arange(61) % 5 != 0] = 255
    assert study.add((radius <= 21).astype(np.uint8), reference).row(ignore_label=255)["nsd"] == 0


def test_label_unions_side_labels_and_structure_tolerance(study):
    extra = make_block(np.s_[8:10, 8:10, 8:10])
    study.add(
        3 * CUBE_SHIFTED_X + 2 * extra, 4 * CUBE + 2 * extra + make_block(np.s_[0, 0, 0], label=7)
    )
    results = study.run(
        structures={
            "core": {"reference": 4, "prediction": 3, "tolerance_mm": 0.5},
            "whole": {"reference": [2, 4], "prediction": [2, 3]},
        }
    )
    core_row, whole_row = results.rows
    assert (core_row["dice"], whole_row["dice"]) == (0.75, approx(56 / 72))
    assert core_row["nsd"] < whole_row["nsd"] == 1
    assert "reference values: 7" in join_messages(results, "unused_labels")


def test_prediction_only_label_is_excluded_from_macro(study):
    results = study.add(CUBE | make_block(np.s_[9, 9, 9], label=5), CUBE).add(CUBE, CUBE, "b").run()
    assert [row["status"] for row in results.rows] == ["ok", "spurious", "ok", "absent"]
    assert results.summary["macro"]["dice"] == 1
    assert "5" in join_messages(results, "never_in_reference")
