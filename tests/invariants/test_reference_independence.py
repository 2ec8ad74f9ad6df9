"""Tests that a prediction's format, orientation and extent change neither the grid nor the scores."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from tests.support import oracle
from tests.support.cohorts import FAST_BOOTSTRAP, METRICS, flatten_results, make_label_map
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    Study,
    join_messages,
    make_affine,
    make_block,
    save_nifti,
)
from tests.support.strategies import seeds
from tests.support.writers import (
    AFFINE,
    NAMES,
    REFERENCE,
    SHAPE,
    WRITERS,
    make_ct_series,
    write_dicom_seg,
    write_rtstruct,
)

ALL_METRICS_PROTOCOL = {
    "structures": {name: label for label, name in NAMES.items()},
    "metrics": list(METRICS),
    "aggregate": FAST_BOOTSTRAP,
}


def save_series(directory):
    directory.mkdir(parents=True)
    for index, image in enumerate(make_ct_series()):
        image.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory.parent


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize("seed", range(2))
def test_prediction_format_does_not_change_results(tmp_path, format_name, seed):
    rng = np.random.default_rng([seed, len(format_name)])
    nifti_study, format_study = Study(tmp_path / "plain"), Study(tmp_path / "other")
    for case in "ab":
        prediction, reference = make_label_map(rng, SHAPE, present=1), make_label_map(rng, SHAPE)
        prediction[0, 0, :2] = 1, 2
        for study, write in ((nifti_study, WRITERS["nifti"]), (format_study, WRITERS[format_name])):
            write(study.predictions / case, prediction)
            WRITERS["nifti"](study.references / case, reference)
    assert flatten_results(format_study.run(**ALL_METRICS_PROTOCOL)) == approx(
        flatten_results(nifti_study.run(**ALL_METRICS_PROTOCOL))
    )


@settings(max_examples=30)
@given(
    seeds,
    st.sampled_from([(9, 8, 6), (9, 8, 1)]),
    st.sampled_from(["voxel", "surfel", "mesh", "band"]),
    st.booleans(),
)
def test_prediction_orientation_and_extent_do_not_change_results(
    tmp_path_factory, seed, shape, method, with_background
):
    rng, study = np.random.default_rng(seed), Study(tmp_path_factory.mktemp("study"))
    prediction, spacing = make_label_map(rng, shape), np.array([0.5, 1, 2])
    prediction[:2] = 0
    study.add(prediction, make_label_map(rng, shape, present=1), spacing=spacing)
    protocol = ALL_METRICS_PROTOCOL | {
        "surface": {"method": method},
        "include_background": with_background,
    }
    expected = flatten_results(study.run(**protocol))

    pad_widths, crop_count = rng.integers(3, size=(3, 2)), rng.integers(3)
    pad_widths[0, 0] *= not crop_count
    origin = (np.array([crop_count, 0, 0]) - pad_widths[:, 0]) * spacing
    image = nib.Nifti1Image(
        np.pad(prediction[crop_count:], pad_widths), make_affine(spacing, origin)
    )
    orientation = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    nib.save(image.as_reoriented(orientation), study.predictions / "a.nii.gz")
    assert flatten_results(study.run(**protocol)) == approx(expected)


@pytest.mark.parametrize("method", ["voxel", "surfel", "mesh", "band"])
def test_foreground_outside_reference_is_false_with_capped_distance(study, method):
    padded_prediction = np.pad(CUBE, [(0, 200), (0, 0), (0, 0)])
    padded_prediction[-5:, :5, :5] = 1
    row = study.add(padded_prediction, CUBE).row(metrics=list(METRICS), surface={"method": method})
    assert (row["tp"], row["fp"], row["hd"]) == (64, 125, approx(12 * 3**0.5))
    assert row["accuracy"] == approx(12**3 / (12**3 + 125))
    assert max(row[name] for name, metric in METRICS.items() if metric.is_distance) == row["hd"]


def test_contours_use_scan_grid_with_coarse_prediction(study):
    write_rtstruct(study.references / "a", REFERENCE)
    coarse_affine = AFFINE @ np.diag([2, 2, 1, 1])
    save_nifti(study.predictions / "a.nii.gz", REFERENCE[::2, ::2], coarse_affine)
    protocol = {"structures": {"liver": 1}, "geometry": {"mismatch": "resample"}}
    assert "at most 1.5 mm" in join_messages(study.run(**protocol), "bad_input")
    (row,) = segeval.run(*study.directories, protocol, images=save_series(study.root / "ct/a")).rows
    assert (row["tp"] + row["fn"], row["dice"] < 1) == ((REFERENCE == 1).sum(), True)


def test_scan_next_to_contours_is_used(study):
    save_series(study.references / "a")
    write_rtstruct(study.references / "a" / "rs", REFERENCE)
    save_nifti(study.predictions / "a.nii.gz", REFERENCE * 0, AFFINE)
    results = segeval.run(
        study.predictions, study.references / "{case}/rs.dcm", ALL_METRICS_PROTOCOL
    )
    assert results.rows[0]["hd"] == approx(np.linalg.norm([7, 15, 14]))
    assert not join_messages(results, "no_scan")


def test_contours_without_scan_use_fine_prediction_grid(study):
    write_rtstruct(study.references / "a", REFERENCE)
    save_nifti(study.predictions / "a.nii.gz", REFERENCE, AFFINE)
    results = study.run(structures={"liver": 1})
    assert (results.rows[0]["dice"], "--images" in join_messages(results, "no_scan")) == (1, True)


def test_sparse_seg_uses_scan_grid_or_fixed_penalty(study):
    one_frame = REFERENCE * (np.arange(7) == 1).astype(np.uint8)
    write_dicom_seg(study.references / "a", one_frame)
    write_dicom_seg(study.references / "withheld", one_frame)
    shifted = np.roll(one_frame, 1, axis=0)
    save_nifti(study.predictions / "a.nii.gz", shifted, AFFINE)
    expected = oracle.compute_metrics(shifted == 1, one_frame == 1, (0.5, 1.25, 2))["assd"]
    protocol = {"structures": {"liver": 1}}
    results_without_scan = study.run(**protocol)
    assert [row["assd"] for row in results_without_scan.rows] == approx([expected, 3000])
    assert "3-D" in join_messages(results_without_scan, "no_scan")
    images = save_series(study.root / "ct/a")
    shutil.copytree(images / "a", images / "withheld")
    rows = segeval.run(*study.directories, protocol, images=images).rows
    assert [row["assd"] for row in rows] == approx([expected, np.linalg.norm([7, 15, 14])])


def test_prediction_label_names_do_not_affect_gates_or_comparison(study):
    reference = CUBE + make_block(np.s_[8:10, 8:10, 8:10], label=2)
    study.add(CUBE, reference, "a").add(CUBE, reference, "b")
    results = {}
    for name, labels in {"true": ("liver", "tumour"), "swapped": ("tumour", "liver")}.items():
        label_table = {"background": 0, labels[0]: 1, labels[1]: 2}
        (study.predictions / "dataset.json").write_text(json.dumps({"labels": label_table}))
        results[name] = study.run()
    with pytest.raises(segeval.ProtocolError, match="only if the references"):
        study.run(gates=[{"metric": "dice", "structure": "tumour", "min": 0.5}])
    assert {row["difference"] for row in segeval.compare(results)["pairs"]} == {0}


def test_explicit_structures_disable_discovery(study):
    for directory in study.directories:
        save_nifti(directory / "a/stem.nii.gz", CUBE)
        save_nifti(directory / "a/stem_AI.nii.gz", CUBE_SHIFTED_X)
    stem = {"reference": "stem", "prediction": "stem_AI"}
    assert study.row(structures={"stem": stem})["dice"] == 0.75


def test_ambiguous_roi_names_are_rejected(study, monkeypatch):
    monkeypatch.setattr("tests.support.writers.NAMES", {1: "Parotid_L", 2: "Parotid L"})
    write_rtstruct(study.predictions / "a", REFERENCE)
    save_nifti(study.references / "a.nii.gz", REFERENCE, AFFINE)
    results = study.run(structures={"Parotid_L": 1})
    assert "'Parotid_L' and 'Parotid L'" in join_messages(results, "bad_input")


@pytest.mark.parametrize("names", [NAMES, {1: "liver"}], ids=["template", "lacking"])
def test_uncontoured_organ_is_not_annotated(study, monkeypatch, names):
    monkeypatch.setattr("tests.support.writers.NAMES", names)
    write_rtstruct(study.references / "a", REFERENCE * (REFERENCE == 1))
    save_nifti(study.predictions / "a.nii.gz", REFERENCE, AFFINE)
    results = study.run(structures={"liver": 1, "Kidney L": 2})
    assert [row["status"] for row in results.rows] == ["not_annotated", "ok"]
    assert results.summary["macro"]["dice"] == 1
    assert "Kidney L" in join_messages(results, "not_annotated")
