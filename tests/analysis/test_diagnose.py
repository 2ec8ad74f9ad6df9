"""Tests of `diagnose`: the error types, their gains, and the change from a baseline."""

import csv
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy import ndimage

import segeval
from segeval.analysis.error_types import ErrorClassifier, ErrorType
from segeval.api.pairs import read_pair
from segeval.dataset.memory_case import MemoryCase
from segeval.report.colours import ERROR_TYPE_COLOURS
from tests.support import oracle
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, Study, make_block, run_cli

ISLAND = make_block(np.s_[10:12, 10:12, 10:12])


def make_labels(rng, shape):
    """Return labels 0 to 2 in blobs with cavities and specks."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    labels = np.digitize(field / field.std(), [-0.8, 0.4])
    labels = np.array([2, 0, 1], np.uint8)[labels]
    return np.where(rng.random(shape) < 0.02, rng.integers(0, 3, shape), labels).astype(np.uint8)


def classify_with_oracle(prediction, reference, label, spacing, tolerance_mm):
    """Return the dense `(false positives, false negatives)` of `label` by type."""
    return [
        oracle.classify_errors(
            side_labels == label,
            other == label,
            (other > 0) & (other != label),
            spacing,
            tolerance_mm,
            kind,
        )
        for side_labels, other, kind in (
            (prediction, reference, "island"),
            (reference, prediction, "missed_component"),
        )
    ]


def read_counts(directory):
    with (directory / "errors.csv").open() as stream:
        rows = csv.DictReader(stream)
        assert rows.fieldnames == ["case", "structure", "error_type", "fp", "fn"]
        return {tuple(row.values())[:3]: (int(row["fp"]), int(row["fn"])) for row in rows}


@given(
    st.integers(0, 9999),
    st.sampled_from([(14, 13, 12), (25, 22)]),
    st.sampled_from([0, 1, 2, 3.5, 1000]),
)
def test_error_types_equal_dense_oracle(seed, shape, tolerance_mm):
    rng = np.random.default_rng(seed)
    spacing = [*rng.choice([0.5, 1.0], 2), 2.5][: len(shape)]
    reference = make_labels(rng, shape)
    prediction = np.where(make_labels(rng, shape) == 1, make_labels(rng, shape), reference)
    prediction[..., : rng.integers(3)] = reference[..., shape[-1] - rng.integers(3) :] = 0
    protocol = segeval.load_protocol(
        {"structures": [1, 2], "surface": {"tolerance_mm": tolerance_mm}}
    )
    case = read_pair(MemoryCase(prediction, reference, spacing, None), protocol).aligned_case
    for label in (1, 2):
        errors = ErrorClassifier(case).classify_pair(case.build_pair(str(label)))
        expected = classify_with_oracle(prediction, reference, label, spacing, tolerance_mm)
        for masks, expected_masks in zip(errors, expected, strict=False):
            assert masks.keys() == {name for name, mask in expected_masks.items() if mask.any()}
            for name, mask in masks.items():
                dense = mask.to_dense((0, 0, 0), case.geometry.shape).reshape(shape)
                assert (dense == expected_masks[name]).all()


@settings(max_examples=4)
@given(seed=st.integers(0, 9999), metrics=st.sampled_from([["dice", "hd95"], ["iou"]]))
def test_gains_equal_rescoring_the_corrected_masks(tmp_path_factory, seed, metrics):
    rng, spacing = np.random.default_rng(seed), (1, 1, 2.5)
    study, gains, volumes = Study(tmp_path_factory.mktemp("gains")), Counter(), Counter()
    for name in "abc":
        prediction, reference = make_labels(rng, (2, 14, 13, 12))
        study.add(prediction, reference, name, spacing)
        false_positives, false_negatives = classify_with_oracle(
            prediction, reference, 1, spacing, 2
        )
        before = oracle.compute_metrics(prediction == 1, reference == 1, spacing)
        for kind in ErrorType:
            removed, added = (m.get(kind, np.False_) for m in (false_positives, false_negatives))
            after = oracle.compute_metrics(
                (prediction == 1) & ~removed | added, reference == 1, spacing
            )
            gains[kind, "dice"] += (after["dice"] - before["dice"]) / 3
            gains[kind, "hd95"] += (before["hd95"] - after["hd95"]) / 3
            volumes[kind] += np.sum(removed | added) * 2.5 / 1000
    actual = segeval.diagnose(study.run(metrics=metrics))["structures"]["1"]
    for kind in ErrorType:
        expected = {f"{metric}_gain": gains[kind, metric] for metric in ("dice", "hd95")}
        assert actual[kind] == approx(expected | {"volume_ml": volumes[kind]})


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["ignore_label=2"],
        ["include_background=true"],
        ["postprocess={fill_holes: true, min_volume_mm3: 3}"],
        ["structures={whole: [1, 2], core: 2}", "extent=reference_range"],
    ],
)
def test_types_sum_to_the_stored_counts(study, settings):
    rng = np.random.default_rng(0)
    for name in "abc":
        study.add(*make_labels(rng, (2, 12, 12, 12)), name)
    study.add(None, CUBE, "missing").add(CUBE, CUBE, "damaged").add(CUBE, EMPTY, "spurious")
    (study.predictions / "damaged.nii.gz").write_bytes(b"damaged")
    study.run_cli(*(part for setting in settings for part in ("--set", setting)))
    assert run_cli("diagnose", study.out).code == 0
    counts = read_counts(study.out)
    for row in segeval.load_results(study.out).rows:
        cells = [pair for key, pair in counts.items() if key[:2] == (row["case"], row["structure"])]
        assert np.sum([(0, 0), *cells], axis=0).tolist() == [row["fp"], row["fn"]]


def test_nested_structures_are_not_confused(study):
    far_block = make_block(np.s_[2:6, 2:6, 6:11])
    study.add(2 * CUBE + 2 * far_block, 2 * CUBE + far_block)
    for structures, error_type in (({"a": 1, "b": 2}, "confusion"), ({"a": [1, 2], "b": 2}, "end")):
        result = segeval.diagnose(study.run(structures=structures, surface={"tolerance_mm": 0}))
        # One of the five false slices touches the reference, and is never a confusion.
        slice_count = 4 if error_type == "confusion" else 5
        assert result["structures"]["b"][error_type]["volume_ml"] == approx(slice_count * 0.016)
        assert list(result["details"]["b"]["confused_with"]) == ["a"] * (error_type == "confusion")


@pytest.mark.parametrize(("sides", "bias"), [(1, "outward"), (-1, "inward")])
def test_output_names_bias_and_worst_case(study, sides, bias):
    grown = make_block(np.s_[1:7, 2:6, 2:6])
    for index in range(6):
        prediction, reference = (grown, CUBE)[::sides]
        study.add(prediction | ISLAND * (index == 4), reference, f"c{index}")
    study.run_cli()
    lines = run_cli("diagnose", study.out).out.splitlines()
    assert any(f"boundary, 100% {bias}" in line for line in lines)
    assert next(line for line in lines if line.startswith("island")).split()[-1] == "c4"


def test_baseline_attributes_a_regression(study):
    study.add(CUBE_SHIFTED_X, CUBE).run().save("baseline")
    segeval.diagnose("baseline")  # its prediction is replaced next
    study.add(CUBE_SHIFTED_X | ISLAND, None).run_cli()
    change = json.loads(run_cli("diagnose", study.out, "--baseline", "baseline", "--json").out)[
        "changes"
    ]["1"]
    assert change["dice"] == approx(96 / 136 - 0.75)
    assert change["error_types"]["island"]["dice_gain"] == approx(0.75 - 96 / 136)
    assert change["error_types"]["boundary"]["volume_ml"] == 0
    assert "island" in run_cli("diagnose", study.out, "--baseline", "baseline").out


def test_changed_inputs_and_rater_means_are_refused(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    assert run_cli("diagnose", study.out).code == 0
    study.add(CUBE | ISLAND, None)
    result = run_cli("diagnose", study.out)
    assert result.code == 2 and "a.nii.gz has changed" in result.err
    study.run_cli("--rater", shutil.copytree(study.references, study.root / "second"))
    assert not (study.out / "errors.csv").exists()
    result = run_cli("diagnose", study.out)
    assert result.code == 2 and "several raters" in result.err


def test_report_charts_the_types(study):
    study.add(CUBE_SHIFTED_X | ISLAND, CUBE).run_cli("--report")
    page = (study.out / "report.html").read_text("utf-8")
    assert "Gain in Dice" in page and "Each false voxel has one type" in page
    assert list(ERROR_TYPE_COLOURS) == list(ErrorType)


def test_gains_do_not_use_the_scores_of_an_older_format_version(study):
    results = study.add(CUBE | ISLAND, CUBE).run(metrics=["dice", "hd95"])
    expected_gain = results.flat()["hd95"]  # without the island, HD95 is 0
    old_results = results.replace_statistics(format_version=2)
    old_results.table.values[..., 1] += 5
    assert segeval.diagnose(old_results)["structures"]["1"]["island"]["hd95_gain"] == expected_gain


@pytest.mark.parametrize("surface", [{"tolerance_mm": 5}, {"percentile_rule": "pooled"}])
def test_baseline_needs_the_same_surface_rules_without_surface_metrics(study, surface):
    baseline = study.add(CUBE_SHIFTED_X, CUBE).run(metrics=["dice"])
    with pytest.raises(segeval.UsageError, match=next(iter(surface))):
        segeval.diagnose(study.run(metrics=["dice"], surface=surface), baseline=baseline)
