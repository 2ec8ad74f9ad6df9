"""Tests that all interfaces give the same rows, and all outputs the same mean and sample size."""

import json
import re
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.api.comparisons import run_comparison
from segeval.report.paper_files import render_comparison_paper
from segeval.results.terminal_table import format_value
from tests.support.cohorts import (
    CASE_METRICS,
    FAST_BOOTSTRAP,
    METRICS,
    SPACING,
    evaluate_cohort,
    flatten_results,
    make_random_cases,
)
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    make_block,
    make_results,
    run_cli,
    write_manifest,
)
from tests.support.strategies import seeds
from tests.support.writers import AFFINE, PREDICTION, REFERENCE, WRITERS


def compute_mean_and_count(rows, structure, metric):
    values = [
        row[metric] for row in rows if row["structure"] == structure and row[metric] is not None
    ]
    return approx(np.mean(values)), len(values)


@pytest.mark.usefixtures("blank_charts")
@settings(max_examples=4)
@given(seeds)
def test_outputs_agree_on_mean_and_count(tmp_path_factory, seed):
    study = Study(tmp_path_factory.mktemp("study"))
    predictions, references = make_random_cases(np.random.default_rng(seed), count=5)
    for labels in (*predictions[:2], *references[:2]):
        labels[4, 4, 2] = 1  # signed means need two cases that are not misses
    for index, pair in enumerate(zip(predictions, references, strict=True)):
        study.add(np.float32(pair[0] == 1) if index < 4 else None, pair[1], f"c{index}", SPACING)
    manifest = write_manifest(study.root / "m.csv", site="xxxxx")
    protocol = {
        "structures": {"organ": 1},
        "metrics": CASE_METRICS,
        "prediction": {"kind": "probabilities", "sweep": [0.5]},
        "aggregate": FAST_BOOTSTRAP,
    }
    results = segeval.run(*study.directories, protocol, manifest=manifest, out=study.out)
    summary, comparison_directory = results.summary, study.root / "compared"
    compared = run_comparison(
        {"a": results, "b": study.out}, None, CASE_METRICS, comparison_directory
    )
    comparison = json.loads((comparison_directory / "comparison.json").read_bytes())
    gates = [{"metric": name, "structure": "organ", "max": 1} for name in CASE_METRICS]
    checks = segeval.gate(study.out, {"gates": gates}).checks[1:]
    terminal_rows = [
        line.split()[1:] for line in str(results).splitlines() if line.startswith("organ")
    ]
    page = segeval.write_report(study.out, pictures=0).read_text("utf-8")

    for name, check in zip(CASE_METRICS, checks, strict=True):
        expected = compute_mean_and_count(results.rows, "organ", name)
        for means in (summary, summary["groups"]["site"]["x"]):
            statistics = means["structures"]["organ"]["metrics"][name]
            assert (
                (statistics["mean"], statistics["n"])
                == (means["macro"][name], means["macro_n"][name])
                == expected
            )
        (step,) = summary["sweep"]
        assert (step["structures"]["organ"][name], step["n"]["organ"][name]) == expected
        assert (check.value, check.n) == expected
        for row in comparison["models"]:
            assert row["metric"] != name or (row["mean"], row["n"]) == expected
        (pair,) = (row for row in comparison["pairs"] if row["metric"] == name)
        assert (pair["mean_a"], pair["n"]) == expected
        text = format_value(statistics["mean"], METRICS[name])
        assert any(text in line and str(statistics["n"]) in line for line in terminal_rows), name
        tables = render_comparison_paper(replace(compared, tested=[name]))["tables.md"]
        assert f"| organ | {statistics['n']} | **{text} ±" in tables, name
        assert text in page, name


@settings(max_examples=6)
@given(seeds)
def test_run_evaluate_and_evaluator_agree(tmp_path_factory, seed):
    study = Study(tmp_path_factory.mktemp("study"))
    predictions, references = make_random_cases(np.random.default_rng(seed))
    # Arrays have no anatomical orientation, and the sign of a penalty depends on the cohort.
    metrics = [name for name in METRICS if not name.startswith(("shift_", "face_", "signed_assd"))]
    protocol, spacing = {"metrics": metrics, "aggregate": FAST_BOOTSTRAP}, (0.5, 1, 2)
    for index, pair in enumerate(zip(predictions, references, strict=True)):
        study.add(*pair, f"c{index}", spacing)
    results = study.run(**protocol)
    assert flatten_results(
        evaluate_cohort(predictions, references, spacing, **protocol)
    ) == flatten_results(results)
    for name, row in segeval.evaluate(predictions[0], references[0], spacing, protocol).items():
        assert {"case": "c0", "structure": name, **row} in results.rows


def assert_evaluate_equals_run(prediction, reference, protocol=None):
    rows = segeval.run(prediction, reference, protocol).rows
    scores = segeval.evaluate(prediction, reference, protocol=protocol)
    assert {row.pop("structure"): row for row in rows if row.pop("case")} == scores
    return list(scores.values())


@pytest.mark.parametrize("format_name", sorted(WRITERS.keys() - {"rtstruct"}))
def test_evaluate_matches_run_for_each_format(study, format_name):
    WRITERS[format_name](study.predictions / "a", PREDICTION)
    WRITERS[format_name](study.references / "a", REFERENCE)
    rows = study.run().rows
    files = [
        next(path for path in directory.iterdir() if path.suffix not in (".raw", ".img"))
        for directory in study.directories
    ]
    assert {row.pop("structure"): row for row in rows if row.pop("case")} == segeval.evaluate(
        *files
    )


def test_evaluate_matches_segments_by_name(tmp_path):
    for path, labels in (("p.seg.nrrd", (2, 1)), ("r.seg.nrrd", (1, 2))):
        header = {"space": "RAS", "space directions": AFFINE[:3, :3], "space origin": [0, 0, 0]}
        for index, (name, label) in enumerate(zip(("liver", "kidney"), labels, strict=True)):
            fields = {"Name": name, "LabelValue": label, "Layer": 0}
            header |= {f"Segment{index}_{key}": value for key, value in fields.items()}
        nrrd.write(path, np.uint8([0, *labels])[REFERENCE], header)
    assert [row["dice"] for row in assert_evaluate_equals_run("p.seg.nrrd", "r.seg.nrrd")] == [1, 1]


def test_evaluate_reads_sidecar_probabilities(study):
    study.add(CUBE, CUBE)
    probabilities = np.stack([1 - 0.8 * CUBE, 0.8 * CUBE]).astype(np.float32)
    np.savez(study.predictions / "a.npz", probabilities=probabilities.transpose(0, 3, 2, 1))
    protocol = {"metrics": ["soft_dice"], "prediction": {"kind": "probabilities"}}
    (row,) = assert_evaluate_equals_run(
        *(directory / "a.nii.gz" for directory in study.directories), protocol
    )
    assert row["soft_dice"] == approx(1.6 / 1.8, abs=1e-4)


def test_raster_distances_are_in_pixels():
    for name, mask in (("p.png", CUBE_SHIFTED_X), ("r.png", CUBE)):
        PIL.Image.fromarray(mask[:, :, 3] * 255).save(name)
    assert assert_evaluate_equals_run("p.png", "r.png")[0]["hd"] == 1
    evaluator = segeval.Evaluator()
    evaluator.update([Path("p.png")], [Path("r.png")])
    assert evaluator.compute().summary["units"]["hd"] == "pixel"


@pytest.mark.usefixtures("blank_charts")
def test_comparison_reports_ranked_means(tmp_path):
    """Model a leaves three cases correctly empty. They are ranked, since b has false positives there."""
    a, b = make_results([0.6, np.nan, np.nan, np.nan]), make_results([0.9, 0, 0, 0])
    comparison = segeval.compare({"a": a, "b": b}, out="out")
    assert comparison["macro"]["dice"] == {"a": 0.6, "b": 0.225}
    assert comparison["ranked_means"]["dice"] == {
        "n": 4,
        "means": {"a": 0.9, "b": 0.225},
        "differs": True,
    }
    assert "paired_rows" in [finding["code"] for finding in comparison["findings"]]
    assert "0.900" in segeval.write_report("out").read_text("utf-8")
    a.save("a")
    b.save("b")
    assert "0.900" in run_cli("compare", "a", "b", "--out", "out").out


def test_subgroup_mean_has_subgroup_count(study):
    sites = ["north"] * 7 + ["south"]
    for index in range(8):
        study.add(*([CUBE_SHIFTED_X, CUBE] if index in (0, 7) else [EMPTY, EMPTY]), f"c{index}")
    write_manifest("m.csv", site=sites)
    north = segeval.run(*study.directories, manifest="m.csv").summary["groups"]["site"]["north"]
    assert (north["cases"], north["macro"]["dice"], north["macro_n"]["dice"]) == (7, 0.75, 1)
    assert re.search(r"north +7 +1 +0\.750", study.run_cli("--manifest", "m.csv").out)


@pytest.mark.usefixtures("blank_charts")
def test_report_shows_volume_bias_per_structure(study):
    reference_block, larger_block = (
        make_block(np.s_[8:10, 8:10, 8:10], label=2),
        make_block(np.s_[8:11, 8:10, 8:10], label=2),
    )
    study.add(CUBE + larger_block, CUBE + reference_block).add(
        CUBE + larger_block, CUBE + reference_block, "b"
    ).run_cli()
    page = segeval.write_report(study.out, pictures=0).read_text("utf-8")
    biases = re.findall(r"[+−-]\d+\.?\d*%", page)
    assert "+40.0%" in biases and "+20.0%" not in biases


def test_postprocessing_applies_to_lesions_background_and_classes():
    hollow_cube = CUBE - make_block(np.s_[3:5, 3:5, 3:5])
    results = evaluate_cohort(
        [hollow_cube * 7],
        [CUBE * 3],
        metrics=["dice", "lesion_dice"],
        lesions={"instances": "labels"},
        postprocess={"fill_holes": True},
        include_background=True,
    )
    background, lesions = results.rows
    assert (background["dice"], lesions["dice"], lesions["lesion_dice"]) == (1, 1, 1)
    assert results.summary["classes"]["pooled"]["pixel_accuracy"] == 1


def test_background_soft_dice_uses_probabilities():
    probabilities, reference = np.float32(0.6 * CUBE + 0.2), CUBE
    protocol = {"prediction": {"kind": "probabilities"}, "include_background": True}
    rows = evaluate_cohort([probabilities], [reference], metrics=["soft_dice"], **protocol).rows
    p, r = 1 - probabilities.astype(float), 1 - reference
    assert rows[1]["soft_dice"] == approx(2 * (p * r).sum() / (p.sum() + r.sum()))


def test_apl_defaults_to_axial_plane(study):
    """A missed 4×4×2 block has two axial contours, and four across the first axis."""
    study.add(EMPTY, make_block(np.s_[2:6, 2:6, 2:4]), spacing=(1.17, 1.17, 1))
    corner_length = np.hypot(1.17, 1) / 2
    assert study.row(metrics=["apl"])["apl"] == approx(2 * 1.17 * (12 + 2 * 2**0.5))
    sagittal_results = study.run(metrics=["apl"], surface={"apl_axis": 0})
    assert sagittal_results.rows[0]["apl"] == approx(4 * (6 * 1.17 + 2 + 4 * corner_length))
    assert "axial" in str(study.run(metrics=["apl"]))


def test_soft_dice_with_reference_value_255(study):
    study.add(np.float32(0.8) * CUBE, 255 * CUBE)
    protocol = {"metrics": ["soft_dice"], "prediction": {"kind": "probabilities"}}
    (row,) = assert_evaluate_equals_run(
        *(directory / "a.nii.gz" for directory in study.directories), protocol
    )
    assert row["soft_dice"] == approx(1.6 / 1.8)


@settings(max_examples=10)
@given(seeds, st.sampled_from(["skip", "perfect"]))
def test_declaring_present_labels_changes_no_row(seed, both_empty):
    predictions, references = make_random_cases(np.random.default_rng(seed))
    references[1][:3, 0] = 9
    protocol = {"metrics": list(METRICS), "ignore_label": 9, "empty": {"both": both_empty}}
    inferred, declared = (
        evaluate_cohort(predictions, references, structures=structures, **protocol)
        for structures in (None, [1, 2])
    )
    assert (inferred.rows, inferred.summary["structures"]) == (
        declared.rows,
        declared.summary["structures"],
    )


def test_in_memory_image_uses_reference_dataset_json(study):
    (study.root / "dataset.json").write_text(
        '{"labels": {"background": 0, "liver": 1, "ignore": 2}}'
    )
    study.add(CUBE_SHIFTED_X, CUBE + 2 * (CUBE_SHIFTED_X > CUBE).astype(np.uint8))
    image = nib.load(study.predictions / "a.nii.gz")
    assert segeval.evaluate(image, study.references / "a.nii.gz")["liver"]["precision"] == 1


def test_compare_accepts_different_foreground_values(study):
    models = {
        str(foreground_value): study.add(foreground_value * CUBE_SHIFTED_X, 255 * CUBE).run()
        for foreground_value in (1, 255)
    }
    assert segeval.compare(models)["macro"]["dice"] == {"1": 0.75, "255": 0.75}
