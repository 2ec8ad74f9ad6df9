"""Tests that the text of reports, methods sections and workbooks matches what was computed."""

import html
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

import segeval
from segeval.aggregation.formatting import format_metric_title
from segeval.api.agreements import run_agreement_study
from segeval.report import headlines
from segeval.report.methods import describe_run_methods
from segeval.viewer.cases import Viewer
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, CUBE_SHIFTED_Z, run_cli, save_nifti

pytestmark = pytest.mark.usefixtures("blank_charts")

DICE_ONLY = ("--set", "metrics=[dice]")


def read_workbook(path):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}


@pytest.mark.parametrize(("missing_count", "expected_mean"), [(0, 0.75), (1, 0.75 * 2 / 3)])
def test_damaged_reference_is_described_as_left_out(study, missing_count, expected_mean):
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(CUBE_SHIFTED_X, CUBE, "b").add(
        CUBE_SHIFTED_X, CUBE, "damaged"
    )
    (study.references / "damaged.nii.gz").write_bytes(b"damaged")
    if missing_count:
        study.add(None, CUBE, "missing")
    assert study.run_cli(*DICE_ONLY, "--report", "--workbook").code == 3
    assert segeval.load_results(study.out).flat()["dice"] == expected_mean
    report = html.unescape((study.out / "report.html").read_text("utf-8"))
    for text in (report, str(read_workbook(study.out / "results.xlsx"))):
        # The headline and the methods each state both counts.
        assert text.count("Left out, because the reference is unreadable: 1 case.") == 2
        assert text.count("Counted at the worst values: 1 case.") == missing_count
        assert text.count("counted at the worst value: 1 case") == missing_count
        assert "count at the worst" not in text
        assert f"Segmentations of {2 + missing_count} cases were scored" in text
    comparison = segeval.compare({"x": study.out, "y": study.out}, out="comparison")
    assert comparison["macro"]["dice"]["x"] == expected_mean
    assert "left out where the reference is unreadable" in Path("comparison/methods.md").read_text()


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("hd95_pooled", "percentile 95 of the distances, taken over both directions pooled"),
        ("hd90_mean", "percentile 90 of the distances, the mean of the two directed"),
        ("hd_pred_to_ref", "percentile 100 of the distances, taken from the prediction's surface"),
    ],
)
def test_methods_define_the_named_percentile_rule(study, metric, expected):
    results = study.add(CUBE_SHIFTED_X, CUBE).run(metrics=["dice", metric])
    for text in (
        describe_run_methods(results.statistics, by_patient=False),
        html.unescape(
            segeval.write_report(results, out="report.html", pictures=0).read_text("utf-8")
        ),
    ):
        assert (
            f"{format_metric_title(metric)} was {expected}" in text
            and "larger of the two" not in text
        )
    mixed = describe_run_methods(study.run(metrics=["hd95", metric]).statistics, by_patient=False)
    assert expected in mixed and "that named no rule were the larger of the two" in mixed


def test_agreement_gives_each_structure_one_verdict():
    for directory, mask in (("first", CUBE), ("second", CUBE_SHIFTED_X), ("model", CUBE)):
        save_nifti(Path(directory, "a.nii.gz"), mask)
    protocol = {"structures": dict.fromkeys(["liver", "spleen", "kidney"], 1)}
    *_, agreement = run_agreement_study(
        ["first", "second"], protocol, "model", None, False, *[None] * 4
    )
    verdicts = {
        ("spleen", "hd"): "worse",
        ("spleen", "hd95"): "unclear",
        ("liver", "dice"): "unclear",
        ("liver", "nsd"): "unclear",
    }
    rows = [
        replace(row, verdict=verdicts.get((row.structure, row.metric), "within"))
        for row in agreement.model
    ]
    headline = headlines.build_agreement_headline(replace(agreement, model=rows))
    assert headline.startswith("Primary endpoint: the model against the raters' mean: ")
    assert (
        "Secondary result, against the least agreeing rater: the model is worse in spleen (by HD), "
        "and not clearly as good in liver (by Dice, NSD). "
    ) in headline


def test_workbook_has_gate_criteria_and_verdict(study):
    config = study.write_config(
        "structures: {'=1+1': 1}\ngates: [{metric: dice, min: 0.5}, {metric: dice, min: 0.8}]"
    )
    assert study.add(CUBE_SHIFTED_X, CUBE).run_cli("--config", config, "--workbook").code == 4
    path = study.out / "results.xlsx"
    workbook = read_workbook(path)
    rows = {row[4]: row for row in workbook["Gates"][1:] if row[3] == 0.75}
    assert rows[0.8][:3] == ("FAILED", "=1+1", "mean dice at least 0.8")
    assert rows[0.5][0] == "passed"
    assert (
        "Gates FAILED" in workbook["Gates"][-1][0] and "Gates FAILED" in workbook["Summary"][-1][0]
    )
    cells = [cell for row in openpyxl.load_workbook(path)["Gates"] for cell in row]
    assert not [cell for cell in cells if cell.data_type == "f"]


def test_view_rejects_results_of_different_references(study, monkeypatch, caplog):
    monkeypatch.setattr("segeval.viewer.server.serve", lambda *arguments: None)
    study.add(CUBE_SHIFTED_X, CUBE, "a").add(CUBE_SHIFTED_X, CUBE, "b").run().save("old")
    other_tolerance = study.run(surface={"tolerance_mm": 5})
    Viewer({"old": segeval.load_results("old"), "other": other_tolerance}, None)
    assert "not comparable" in caplog.text
    study.add(CUBE_SHIFTED_X, CUBE_SHIFTED_Z, "b").run().save("new")
    result = run_cli("view", "old", "new", "--no-browser")
    assert result.code == 2 and "different references; these cases differ: b." in result.err
