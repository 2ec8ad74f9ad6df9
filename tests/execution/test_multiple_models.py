"""Tests of runs that score several prediction directories against the same references."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import segeval
from segeval.analysis.checkpoints import sort_checkpoints
from segeval.metrics import pair
from segeval.scoring import reader
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    join_messages,
    make_fault_env,
    posix_only,
    read_result_files,
    run_cli,
    run_subprocess,
    save_nifti,
)

MODEL_NAMES = ["epoch=10", "epoch=2", "best"]


@pytest.fixture
def multi_model_study(study):
    for case in "abc":
        study.add(None, CUBE, case)
        for name, prediction in zip(
            MODEL_NAMES, (CUBE, CUBE_SHIFTED_X, np.roll(CUBE, 2, 1)), strict=True
        ):
            save_nifti(study.root / name / f"{case}.nii.gz", prediction)
    return study


@pytest.mark.parametrize("options", [[], ["--jobs", 2], ["--set", "prediction.relabel={1: 2}"]])
def test_outputs_equal_single_model_runs(multi_model_study, options):
    (multi_model_study.root / "best/b.nii.gz").unlink()
    assert run_cli("run", *MODEL_NAMES, "refs", "--out", "all", *options).code == 3
    for name in MODEL_NAMES:
        run_cli("run", name, "refs", "--out", f"one/{name}", *options)
        assert read_result_files(f"all/{name}") == read_result_files(f"one/{name}")


def test_table_is_in_training_order_and_names_best(multi_model_study):
    result = run_cli("run", *MODEL_NAMES, "refs")
    rows = [line.split() for line in result.out.splitlines() if "3/3" in line]
    assert [(row[0], row[2], row[-1]) for row in rows] == [
        ("epoch=2", "0.750", "2"),
        ("epoch=10", "1.000", "1"),
        ("best", "0.500", "3"),
    ]
    assert result.code == 0 and result.out.rstrip().endswith("epoch=10.")
    assert sort_checkpoints(["resnet50", "resnet18"]) == ["resnet50", "resnet18"]


def test_reference_and_surface_are_computed_once(multi_model_study):
    with (
        mock.patch.object(reader, "read_labels", wraps=reader.read_labels) as read_labels,
        mock.patch.object(pair, "find_borders", wraps=pair.find_borders) as find_borders,
    ):
        results = segeval.run({name: name for name in MODEL_NAMES}, "refs", cache=False, jobs=1)
    assert read_labels.call_count == find_borders.call_count == 3 + 9  # references and predictions
    assert [model_results.flat()["dice"] for model_results in results.values()] == [1, 0.75, 0.5]


def test_models_resume_and_are_gated_independently(multi_model_study):
    run_cli("run", "x=epoch=2", "y=best", "refs", "--out", "o")
    save_nifti(multi_model_study.root / "best/a.nii.gz", EMPTY)
    result = run_cli("run", "x=epoch=2", "y=best", "refs", "--out", "o", "--json")
    assert "Resumed: 5 unchanged cases" in result.err
    assert json.loads(result.out)["y"]["macro"]["dice"] == pytest.approx(1 / 3)
    assert run_cli("run", "epoch=2", "refs", "--out", "o/x").err.count("Resumed: 3") == 1
    gate = "gates=[{metric: dice, min: 0.7}]"
    assert run_cli("run", "x=epoch=2", "y=best", "refs", "--out", "o", "--set", gate).code == 4
    assert [segeval.load_results(f"o/{name}").statistics.gates.passed for name in "xy"] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "arguments", [["a=best", "A=epoch=2"], ["..=best", "epoch=2"], ["best", "best"], ["best", "no"]]
)
def test_invalid_models_are_rejected_before_writing(multi_model_study, arguments):
    assert run_cli("run", *arguments, "refs", "--out", "o").code == 2
    assert not (multi_model_study.root / "o").exists()


def test_pattern_may_contain_equals_sign(multi_model_study):
    assert run_cli("run", "epoch=2/{case}.nii.gz", "refs").code == 0


@posix_only
def test_worker_crash_affects_only_its_model(multi_model_study):
    completed = run_subprocess(
        "run",
        *MODEL_NAMES,
        "refs",
        "--out",
        "o",
        "--jobs",
        2,
        **make_fault_env("SIGKILL", "best/b.nii.gz"),
    )
    assert completed.returncode == 3
    assert [segeval.load_results(f"o/{name}").unscored for name in MODEL_NAMES] == [0, 0, 1]


def test_multiclass_reference_disables_automatic_threshold(study):
    for index in range(40):
        reference_mask = CUBE * (2 if index == 23 else 1)  # case 23 is outside the sample of eight
        study.add(CUBE, reference_mask, f"c{index:02}")
        save_nifti(study.root / f"soft/c{index:02}.nii.gz", (CUBE * 0.8 + 0.1).astype(np.float32))
    results = segeval.run({"hard": "preds", "soft": "soft"}, "refs", jobs=1)
    assert (results["soft"].unscored, results["hard"].unscored) == (40, 0)
    assert results["soft"].fixes[0].settings == ("prediction.kind=probabilities",)


def test_omitted_references_argument_is_rejected(multi_model_study):
    result = run_cli("run", "epoch=1", *MODEL_NAMES[:2])
    assert result.code == 2 and "references" in result.err and not Path("segeval-results").exists()


def test_model_equal_to_references_warns(multi_model_study):
    shutil.copytree("refs", "copy")
    results = segeval.run({"copy": "copy", "best": "best"}, "refs")
    assert join_messages(results["copy"], "same_input") and not join_messages(
        results["best"], "same_input"
    )


def test_added_model_joins_output_directory(multi_model_study):
    run_cli("run", *MODEL_NAMES[:2], "refs", "--out", "all")
    assert run_cli("run", "epoch5=best", "refs", "--out", "all").code == 0
    assert segeval.load_results("all/epoch5").statistics.macro["dice"] == 0.5
    comparison = json.loads(run_cli("compare", "all", "--json").out)
    assert comparison["macro"]["dice"] == {"epoch=2": 0.75, "epoch=10": 1, "epoch5": 0.5}
    assert "epoch5" in run_cli("report", "all").err


def test_all_unpaired_models_are_named(multi_model_study):
    for name in ("x", "y"):
        save_nifti(multi_model_study.root / name / "other.nii.gz", CUBE)
    result = run_cli("run", "x", "best", "y", "refs")
    assert result.code == 2 and "No name in x" in result.err and "No name in y" in result.err


def test_stray_array_does_not_hide_nested_predictions(multi_model_study):
    shutil.copytree("best", "upload/submission/final")
    shutil.copytree("refs", "upload/gt")
    np.save("upload/3d_dice.npy", np.ones((3, 4)))
    assert segeval.run("upload", "refs").statistics.macro["dice"] == 0.5
    shutil.copytree("best", "upload/submission/earlier")
    with pytest.raises(segeval.UsageError, match=r"earlier.*final"):
        segeval.run("upload", "refs")
