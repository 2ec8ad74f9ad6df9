"""Tests of misses, failed cohort metrics and ties in agreement studies, exit codes and headlines."""

from pathlib import Path

import numpy as np
import pytest

import segeval
from segeval.metrics import plugins
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_Z,
    EMPTY,
    Study,
    make_results,
    run_cli,
    save_nifti,
)


def test_model_with_extra_miss_is_worse_than_raters(tmp_path):
    for case, prediction in zip("abc", (CUBE, CUBE, EMPTY), strict=True):
        for name, mask in (
            ("one", CUBE),
            ("two", np.roll(CUBE, 2, axis=2)),
            ("three", CUBE_SHIFTED_Z),
        ):
            save_nifti(tmp_path / name / f"{case}.nii.gz", mask)
        save_nifti(tmp_path / "model" / f"{case}.nii.gz", np.roll(prediction, 1, axis=2))
    agreement = segeval.agreement(
        ["one", "two", "three"], {"metrics": ["shift_superior"]}, model="model"
    )
    assert [row["verdict"] for row in agreement["model"]] == ["worse"]


def test_failed_cohort_metric_exits_3_in_compare_and_agreement(tmp_path):
    Path("plugin.py").write_text(
        "import segeval\n"
        "@segeval.cohort_metric(collect=lambda pair: 1, better='lower', range=(0, 1))\n"
        "def broken(values):\n    raise KeyError('weights')\n"
    )
    study = Study(tmp_path).add(CUBE_SHIFTED_Z, CUBE)
    options = ["--plugin", "plugin.py", "--set", "metrics=[dice, broken]"]
    with plugins.load_plugins([]):
        assert study.run_cli(*options, "--report", "--workbook").code == 3
        assert run_cli("agreement", *study.directories, "--out", "raters", *options).code == 3
    assert "Incomplete: broken failed" in (study.out / "report.html").read_text("utf-8")
    assert run_cli("compare", "a=out", "b=out", "--out", "compared").code == 3


@pytest.mark.usefixtures("blank_charts")
def test_headline_states_ties():
    segeval.compare({name: make_results([0.8] * 6) for name in "abc"}, out="out")
    page = segeval.write_report("out").read_text("utf-8")
    assert "a is first alone in 0% of the resampled cohorts, and tied for first in 100%." in page
