"""Tests that execute the tracking recipes of docs/training.md with the real packages."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, ROOT, make_affine, make_block, save_nifti

# Trains for one step on the CPU, and validates through nnU-Net's own entry point.
TRAIN_NNUNET = """
import os

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.run.run_training import get_trainer_from_args

planning.extract_fingerprints([1], num_processes=1)
planning.plan_experiments([1])
planning.preprocess([1], configurations=["3d_fullres"], num_processes=[1])
os.environ["nnUNet_n_proc_DA"] = "0"  # no augmentation workers; the planner rejects 0
for fold in (0, "all"):
    trainer = get_trainer_from_args(
        "1", "3d_fullres", fold, "nnUNetTrainerSegeval", device=torch.device("cpu")
    )
    trainer.num_epochs = trainer.num_iterations_per_epoch = trainer.num_val_iterations_per_epoch = 1
    trainer.run_training()
    trainer.perform_actual_validation(False)
"""


def get_recipe(heading):
    text = (ROOT / "docs/training.md").read_text("utf-8")
    return re.search(rf"\n### {heading}\n.*?```python\n(.*?)```", text, re.S)[1]


def load_recipe_function(heading, name):
    exec(get_recipe(heading), scope := {})
    return scope[name]


def score_epochs():
    """Yield `(results, epoch)` with a Dice of 0.75 at epoch 10 and of 1 at epoch 20."""
    for epoch, prediction in ((10, CUBE_SHIFTED_X), (20, CUBE)):
        evaluator = segeval.Evaluator(
            {"structures": {"lung (left)": 1}, "metrics": ["dice"], "metadata": {"commit": "012"}}
        )
        evaluator.update([prediction], [CUBE])
        yield evaluator.compute(), epoch


def test_tensorboard_recipe_logs_each_epoch():
    pytest.importorskip("torch")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log_results = load_recipe_function("TensorBoard", "log_to_tensorboard")
    for results, epoch in score_epochs():
        log_results(results, epoch)
    accumulator = events.EventAccumulator("runs/unet").Reload()
    for key in ("val/dice", "val/dice/lung (left)"):
        assert sorted((e.step, e.value) for e in accumulator.Scalars(key)) == [(10, 0.75), (20, 1)]


def test_mlflow_recipe_logs_each_epoch_to_local_store(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # restored after the recipe has set it
    mlflow = pytest.importorskip("mlflow")
    log_results = load_recipe_function("MLflow", "log_to_mlflow")
    with mlflow.start_run() as run:
        for results, epoch in score_epochs():
            log_results(results, epoch)
    client = mlflow.MlflowClient()
    for key in ("val/dice", "val/dice/lung _left_"):
        history = client.get_metric_history(run.info.run_id, key)
        assert sorted((m.step, m.value) for m in history) == [(10, 0.75), (20, 1)]
    assert client.get_run(run.info.run_id).data.tags["commit"] == "012"
    assert Path("mlflow.db").is_file()


def test_nnunet_trainer_recipe_logs_same_dice_as_nnunet(tmp_path):
    pytest.importorskip("nnunetv2")
    dataset, rng = tmp_path / "raw/Dataset001_Blocks", np.random.default_rng(0)
    for index in range(5):
        mask, affine = make_block(np.s_[2 : 12 + index, 2:14, 2:14], (16, 16, 16)), make_affine()
        image = (mask + rng.normal(1, 0.1, mask.shape)).astype(np.float32)
        save_nifti(dataset / f"imagesTr/c{index}_0000.nii.gz", image, affine)
        save_nifti(dataset / f"labelsTr/c{index}.nii.gz", mask, affine)
    description = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0, "liver": 1},
        "numTraining": 5,
        "file_ending": ".nii.gz",
    }
    (dataset / "dataset.json").write_text(json.dumps(description))
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers/segeval_trainer.py").write_text(get_recipe("nnU-Net's trainer"))
    environment = {f"nnUNet_{n}": str(tmp_path / n) for n in ("raw", "preprocessed", "results")} | {
        "nnUNet_extTrainer": str(tmp_path / "trainers"),
        "nnUNet_def_n_proc": "1",
        "nnUNet_wandb_enabled": "0",
    }
    subprocess.run([sys.executable, "-c", TRAIN_NNUNET], check=True, env=os.environ | environment)
    for name, case_count in (("fold_0", 1), ("fold_all", 5)):
        (fold,) = tmp_path.glob(f"results/*/*/{name}")
        expected = json.loads((fold / "validation/summary.json").read_text())["mean"]["1"]["Dice"]
        log = next(fold.glob("training_log_*.txt")).read_text()
        assert float(re.search(r"final_val/dice/liver (\S+)", log)[1]) == pytest.approx(expected)
        results = segeval.load_results(fold / "segeval")
        assert (results.complete, results.statistics.cases.total) == (True, case_count)
