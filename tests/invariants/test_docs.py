"""Tests that the documentation's tables, links, commands and Python examples are current."""

import doctest
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import openpyxl
import pytest

from segeval.api import arrays
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, ROOT, SAMPLES, posix_only, run_cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_and_links_are_current(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(ROOT / "docs/generate.py")["refresh_tables"](text) == text, (
        "run: make docs"
    )
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def run_page_commands(page, directory):
    """Save the example files of `page` in `directory`, run its commands and return their output."""
    text, output = page.read_text("utf-8"), ""
    shutil.copytree(SAMPLES, directory / "sample_data")
    for name, content in re.findall(r"Save this as `(.+?)`:\s+```\w+\n(.*?)```", text, re.S):
        (directory / name).write_text(content, "utf-8")
    for line, code in re.findall(r"^segeval (\w+ \S+/.*?)(?:# exit code (\d))?$", text, re.M):
        result = run_cli(*shlex.split(line))
        assert result.code == int(code or 0), (line, result.err)
        output += result.out + result.err
    return output


@posix_only
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_console_blocks_match_command_output(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(ROOT / "docs/examples.py")["insert_command_output"](text) == text, (
        "run: make docs"
    )


@pytest.mark.usefixtures("blank_charts")
def test_released_tutorial_commands_work(tmp_path):
    output = run_page_commands(ROOT / "tests/stored/tutorial-0.1.0.md", tmp_path)
    assert "tumour: 1 newly missed case" in output
    for name in ("results/a/report.html", "comparison/tables.tex", "agreement/tolerances.yaml"):
        assert (tmp_path / name).exists()


def run_examples(page, **scope):
    text = page.read_text("utf-8").partition("\n## Tracking\n")[0]  # see test_tracking_recipes.py
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, scope)
    return scope


@pytest.mark.parametrize("page", ["docs/python.md", "tests/stored/python-0.1.0.md"])
@pytest.mark.usefixtures("blank_charts")
def test_python_examples_run(tmp_path, page):
    shutil.copytree(SAMPLES, tmp_path / "sample_data")
    assert run_examples(ROOT / page)["scores"]["1"]["dice"] == 0.75
    assert doctest.testmod(arrays) == (0, 5)


def test_training_examples_run(study):
    torch, monai, lightning = map(pytest.importorskip, ("torch", "monai", "lightning"))
    scope = run_examples(ROOT / "docs/training.md")
    network = torch.nn.Conv3d(1, 2, 1)  # its argmax reproduces the binary input
    network.weight.data, network.bias.data = (
        torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1),
        torch.tensor([0.5, 0]),
    )
    batches = [
        (
            torch.tensor(CUBE_SHIFTED_X)[None, None].float(),
            torch.tensor(CUBE)[None],
            [(2, 1, 1)],
            ["a"],
        )
    ]
    assert scope["validate"](network, batches) == {
        "dice": 0.75,
        "dice/liver": 0.75,
        "hd95": 2,
        "hd95/liver": 2,
    }
    shutil.copytree(SAMPLES, "sample_data")
    released_scope = run_examples(ROOT / "tests/stored/python-0.1.0.md", torch=torch)
    assert released_scope["validate"](network, batches).summary["macro"]["dice"] == 0.75
    study.add(CUBE_SHIFTED_X, CUBE, spacing=(2, 1, 1))
    files = [{"image": study.predictions / "a.nii.gz", "label": study.references / "a.nii.gz"}]
    load_transform = monai.transforms.LoadImaged(["image", "label"], ensure_channel_first=True)
    loader = monai.data.DataLoader(monai.data.Dataset(files, load_transform))
    (row,) = scope["validate_monai"](network, loader).rows
    assert (row["case"], row["dice"], row["hd95"]) == ("a", 0.75, 2)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert trainer.validate(scope["Segmenter"](network), loader)[0]["val/hd95/liver"] == 2


def test_help_groups_options():
    text = run_cli("run", "--help").out
    assert re.search(r"Gates:\n  --baseline RESULTS .*\nSpeed:\n  --jobs N", text, re.S)


@pytest.mark.usefixtures("blank_charts")
def test_clinic_guide_produces_workbook(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")  # starting workers costs more than they save
    subprocess.run([sys.executable, SAMPLES / "make_export.py", "export"], check=True)
    assert "Lt Parotid?" in run_page_commands(ROOT / "docs/clinic.md", tmp_path)
    workbook = openpyxl.load_workbook("commissioning/results.xlsx")
    assert workbook.sheetnames == ["Summary", "Rows", "Matching", "Bland-Altman", "Methods"]
    means = {row[:2]: row[8] for row in workbook["Summary"].values}
    assert means["Parotid_L", "shift_superior"] == pytest.approx(1.5, abs=0.6)
    assert means["SpinalCord", "face_superior"] == 0


def test_custom_metric_guide_passes_gate(tmp_path):
    output = run_page_commands(ROOT / "docs/own-metrics.md", tmp_path)
    assert "tumour Tversky" in output and "Gates passed" in output
