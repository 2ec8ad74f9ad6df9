"""Presets against values recorded from the tools, and against the tools themselves."""

import nibabel as nib
import numpy as np
import pytest
import surface_distance as deepmind
from hypothesis import given
from medpy.metric import binary as medpy
from pytest import approx
from scipy import ndimage

import segeval
from segeval.protocol.preset_files import list_preset_names
from tests.support.challenge_cases import (
    COHORT_SPECS,
    compute_differences,
    load_recorded,
    run_segeval,
    write_cohort,
)
from tests.support.helpers import (
    CUBE,
    EMPTY,
    make_surface_example,
    require_dataset,
    run_cli,
    score_pair,
)
from tests.support.strategies import pairs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EXAMPLES = load_recorded("examples")


@pytest.mark.parametrize("preset", ["medpy", "monai", "deepmind", "metrics-reloaded"])
def test_recorded_values(preset):
    expected, surface = EXAMPLES[preset.replace("-", "_")], {"tolerance_mm": 1.5}
    scores = score_pair(
        *make_surface_example(), preset=preset, metrics=list(expected), surface=surface
    )
    assert {name: scores[name] for name in expected} == approx(expected, abs=2e-6)


def test_recorded_boundary_iou_with_other_width():
    scores = score_pair(
        *make_surface_example(), preset="metrics-reloaded", surface={"boundary_width": 2}
    )
    assert scores["boundary_iou"] == approx(EXAMPLES["boundary_iou_of_width_2"])


@pytest.mark.parametrize("name", sorted(COHORT_SPECS.keys() - {"synapse"}))
def test_values_equal_official_evaluator(tmp_path, name):
    results = run_segeval(name, *write_cohort(name, tmp_path))
    differences = compute_differences(results, load_recorded(name))
    assert (results.complete, bool(differences)) == (True, True)
    assert {
        key: difference for key, difference in differences.items() if abs(difference) > 1e-6
    } == {}


def test_listed_presets_print_as_protocols(study):
    preset_listing = run_cli("presets").out
    assert all(name in preset_listing for name in list_preset_names())
    copy = segeval.load_protocol(study.write_config(run_cli("presets", "KiTS23").out))
    assert (copy.ranking.ties[0].structure, copy.surface.method) == ("tumor", "surfel")
    assert "Did you mean 'picai'" in run_cli("presets", "pi-cai").err


def test_brats_legacy(study):
    rows = {
        row["structure"]: row for row in study.add(2 * CUBE, CUBE).run(preset="brats-legacy").rows
    }
    assert [(rows[name]["dice"], rows[name]["hd95"]) for name in ("WT", "TC", "ET")] == [
        (1, 0), (0, approx(12 * 3**0.5)), (1, 0)
    ]  # fmt: skip


def assert_equals_medpy(prediction, reference, spacing):
    expected = {
        "dice": medpy.dc(prediction, reference),
        "iou": medpy.jc(prediction, reference),
        "precision": medpy.precision(prediction, reference),
        "recall": medpy.recall(prediction, reference),
        "signed_rve": medpy.ravd(prediction, reference),
        "hd": medpy.hd(prediction, reference, spacing),
        "hd95": medpy.hd95(prediction, reference, spacing),
        "assd": medpy.assd(prediction, reference, spacing),
        "asd_pred_to_ref": medpy.asd(prediction, reference, spacing),
    }
    scores = score_pair(prediction, reference, spacing, preset="medpy")
    assert {name: scores[name] for name in expected} == approx(expected, abs=1e-9)


def assert_equals_deepmind(prediction, reference, spacing):
    distances = deepmind.compute_surface_distances(reference, prediction, spacing)
    backward, forward = deepmind.compute_average_surface_distance(distances)
    expected = {
        "hd": deepmind.compute_robust_hausdorff(distances, 100),
        "asd_ref_to_pred": backward,
        "asd_pred_to_ref": forward,
        "nsd": deepmind.compute_surface_dice_at_tolerance(distances, 2.0),
    }
    scores = score_pair(prediction, reference, spacing, preset="deepmind")
    assert {name: scores[name] for name in expected} == approx(expected, abs=1e-9)
    # Where 95% of the area falls exactly between two elements, rounding picks either.
    hd95_bounds = [
        deepmind.compute_robust_hausdorff(distances, 95 + epsilon) for epsilon in (-1e-9, 1e-9)
    ]
    assert scores["hd95"] in [approx(value, abs=1e-9) for value in hd95_bounds]


@pytest.mark.parametrize("check", [assert_equals_medpy, assert_equals_deepmind])
@given(pairs(shortest=1))
def test_random_pairs_equal_original_tool(check, pair):
    check(*pair)


@pytest.mark.parametrize("check", [assert_equals_medpy, assert_equals_deepmind])
@pytest.mark.parametrize("name", ["prostate-zones/{}/10002_1000002", "head-neck/{}/0522c0014"])
def test_real_pairs_equal_original_tool(check, name):
    images = [
        nib.load(require_dataset(name.format(side) + ".nii.gz"))
        for side in ("prediction", "reference")
    ]
    prediction, reference = (np.asarray(image.dataobj) == 2 for image in images)
    (box,) = ndimage.find_objects((prediction | reference).view(np.uint8))
    check(prediction[box], reference[box], tuple(map(float, images[1].header.get_zooms())))


@pytest.mark.parametrize("preset", list_preset_names())
def test_every_preset_penalizes_miss(study, preset):
    row = study.add(EMPTY, CUBE).row(
        preset=preset, structures={"a": 1}, metrics=["dice", "hd95", "nsd"]
    )
    assert (row["status"], row["dice"], row["nsd"], row["hd95"] > 20) == ("missed", 0, 0, True)


def test_preset_override_precedence(study):
    config = study.write_config("preset: deepmind\nsurface: {tolerance_mm: 7}\nmetrics: [nsd]")
    protocol = segeval.load_protocol(config)
    assert (protocol.surface.method, protocol.surface.tolerance_mm, protocol.metrics) == (
        "surfel",
        7,
        ("nsd",),
    )
    assert segeval.load_protocol(config, preset="medpy").surface.method == "voxel"


def test_pre_2023_brats_labels_get_suggestion(study):
    (fix, *_) = study.add(4 * CUBE, 4 * CUBE).run(preset="brats2023-gli").fixes
    assert "reference.relabel={4: 3}" in fix.settings
