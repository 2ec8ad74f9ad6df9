"""Tests of `--set`, and of which metrics and comparisons each protocol key affects."""

import numpy as np
import pytest
from pytest import approx

import segeval
from segeval.cli.main import app
from segeval.protocol.loading import WithSettings
from segeval.protocol.parts import flatten_keys, select_defining_keys
from segeval.section import Part
from tests.support.cohorts import (
    FAST_BOOTSTRAP,
    METRICS,
    SPACING,
    evaluate_cohort,
    make_random_cases,
)
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, CUBE_SHIFTED_Z, Study, run_cli


def load_with_settings(*settings, **protocol):
    return segeval.load_protocol(WithSettings(protocol, settings))


def test_setting_overrides_only_its_key():
    protocol = load_with_settings(
        "surface.tolerance_mm=1", surface={"tolerance_mm": 3, "method": "band"}
    )
    assert (protocol.surface.tolerance_mm, protocol.surface.method) == (1, "band")


def test_settings_apply_to_structures_presets_and_lists():
    assert (
        load_with_settings(
            "structures.liver.tolerance_mm=5", structures={"liver": 1}
        ).get_tolerance_mm("liver")
        == 5
    )
    assert load_with_settings("preset=brats2023-gli", "structures.ET.reference=4").structures[
        "ET"
    ].reference == (4,)
    assert (
        load_with_settings("gates=[{metric: dice, min: 0.5}]", "gates.0.min=0.7").gates[0].min
        == 0.7
    )
    assert load_with_settings("metrics=dice", "metrics=[hd99.5, iou]").metrics == ("hd99.5", "iou")


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("surface.tolerance=1", "tolerance_mm"),
        ("tolerance_mm=1", "belongs under 'surface:'"),
        ("surface.tolerance_mm", "as in surface.tolerance_mm=1"),
        ("surface.tolerance_mm=wide", "--set surface.tolerance_mm"),
        ("metrics=[dice", "--set metrics"),
        ("gates.3.min=1", "--set gates.3.min"),
    ],
)
def test_invalid_setting_error_names_option_not_config(study, setting, expected_message):
    result = study.add(CUBE, CUBE).run_cli(
        "--config", study.write_config("metrics: [dice]"), "--set", setting
    )
    assert (result.code, expected_message in result.err, "config.yaml" in result.err) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    "command_name", [command.callback.__name__ for command in app.registered_commands]
)
def test_config_commands_accept_set_and_plugin(command_name):
    text = run_cli(command_name, "--help").out
    assert ("--config" in text) == ("--plugin FILE" in text) <= ("--set KEY=VALUE" in text)


def test_models_with_different_model_keys_are_comparable(tmp_path):
    models = {
        "plain": (CUBE_SHIFTED_X, {"structures": {"organ": 1}}),
        "renumbered": (
            7 * CUBE_SHIFTED_X,
            {"structures": {"organ": {"reference": 1, "prediction": 7}}},
        ),
        "soft": (
            np.float32(0.3) * CUBE_SHIFTED_X,
            {"structures": {"organ": 1}, "prediction": {"kind": "probabilities", "threshold": 0.2}},
        ),
        "cleaned": (
            CUBE_SHIFTED_X | np.roll(CUBE_SHIFTED_Z & CUBE_SHIFTED_X, 5, axis=1),
            {"structures": {"organ": 1}, "postprocess": {"keep_largest": 1}},
        ),
    }
    runs = {
        name: Study(tmp_path / name).add(mask, CUBE).run(**keys)
        for name, (mask, keys) in models.items()
    }
    comparison = segeval.compare(runs)
    assert comparison["macro"]["dice"] == dict.fromkeys(models, 0.75)
    assert sum(finding["code"] == "model_keys" for finding in comparison["findings"]) == 3


def test_compare_summarises_runs_of_single_model(study):
    for seed, mask in enumerate((CUBE, CUBE_SHIFTED_X)):
        study.add(mask, CUBE).run().save(f"seed{seed}")
    (row,) = segeval.compare({"net": ["seed0", "seed1"]}, metrics=["dice"])["models"][:1]
    assert (row["mean"], row["std_between_runs"]) == approx((0.875, np.std([1, 0.75], ddof=1)))
    assert run_cli("compare", "net=seed0", "net=seed1", "--out", "out", "--report").code == 0


NON_DEFAULT_VALUES = {
    "include_background": "true",
    "extent": "reference_range",
    "surface.method": "surfel",
    "surface.connectivity": 26,
    "surface.image_edge": "open",
    "surface.band_depth_mm": 3,
    "surface.single_slice": "3d",
    "surface.percentile_rule": "pooled",
    "surface.percentile_rank": "rounded",
    "surface.tolerance_mm": 1,
    "surface.tolerance_slack": 0.1,
    "surface.nsd_rule": "mean",
    "surface.boundary_width": 1,
    "surface.boundary_width_unit": "voxel",
    "surface.slice_axis": 0,
    "surface.apl_axis": 0,
    "surface.one_sided_slices": "skip",
    "surface.sample_points": 100,
    "surface.sample_seed": 1,
    "lesions.instances": "labels",
    "lesions.connectivity": 6,
    "lesions.connectivity_2d": 4,
    "lesions.matching": "overlap",
    "lesions.threshold": 0.01,
    "lesions.assignment": "optimal",
    "lesions.dilation": 1,
    "lesions.min_volume_mm3": 9,
    "lesions.duplicates": "ignore",
    "lesions.group_prediction": "true",
    "lesions.joined_by": 2,
    "lesions.erase_voxels": 3,
    "structures.1.lesions.connectivity": 6,
    "surface.nsd_method": "corner",
    "reference.levels": 0.3,
    "empty.skip_metrics": "dice",
    "prediction.calibration_bins": 3,
    "prediction.soft_dice_smoothing": 1,
    "empty.both": "perfect",
    "empty.reference": "skip",
    "empty.penalty_mm": 2,
    "geometry.spacing": "voxel",
    "structures.1.tolerance_mm": 1,
}


def test_every_test_key_has_non_default_value():
    keys = {key for key in flatten_keys(segeval.load_protocol(), Part.TEST) if key != "metrics"}
    assert keys <= NON_DEFAULT_VALUES.keys()


def evaluate_with_settings(surface, *settings):
    """Return the protocol and the rows of every metric on two fixed cases."""
    cases = make_random_cases(np.random.default_rng(5), count=2)
    protocol = load_with_settings(
        *settings,
        metrics=list(METRICS),
        structures=[1, 2],
        surface=surface,
        extent_axis=2,
        aggregate=FAST_BOOTSTRAP,
    )
    return protocol, evaluate_cohort(*cases, SPACING, **protocol.to_dict()).rows


@pytest.fixture(scope="module", params=[{}, {"method": "band", "slice_axis": 1}])
def baseline(request):
    """A `surface` section, with its protocol and rows before any key is changed."""
    return request.param, *evaluate_with_settings(request.param)


@pytest.mark.parametrize("key", NON_DEFAULT_VALUES)
def test_key_affects_only_metrics_that_declare_it(key, baseline):
    surface, base_protocol, base_rows = baseline
    protocol, rows = evaluate_with_settings(surface, f"{key}={NON_DEFAULT_VALUES[key]}")
    for name, metric in METRICS.items():
        if [row.get(name) for row in rows] != [row.get(name) for row in base_rows]:
            base_keys = select_defining_keys(base_protocol, [metric])
            assert select_defining_keys(protocol, [metric]) != base_keys, name
