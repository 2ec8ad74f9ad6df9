"""The Markdown and JSON that a gate gives a pull request, and the date of a run's documents."""

import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segeval
from segeval.report.gate_markdown import render_gate_markdown
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, ROOT, make_results, run_cli

GATES = "gates=[{metric: dice, max_worsening: 0.01}]"


@pytest.fixture
def regression(study):
    """A study whose case b fell from Dice 1 in the results "base" to 0.75."""
    study.add(CUBE, CUBE).add(CUBE, CUBE, "b")
    run_cli("run", *study.directories, "--out", "base")
    return study.add(CUBE_SHIFTED_X, CUBE, "b")


def check_worsening(result, baseline, limit):
    gates = {"gates": [{"metric": "dice", "max_worsening": limit}]}
    return segeval.gate(make_results(result), gates, baseline=make_results(baseline)).checks[1]


def test_failure_names_both_values_of_structure_and_cases():
    assert check_worsening([0.950, 0.874], [0.952, 0.950], 0.01).message == (
        "s0 Dice fell from 0.951 to 0.912; allowed drop 0.010 (n = 2). "
        "Worst cases: c0001 (0.950 to 0.874)."
    )


@given(st.floats(0.5, 1), st.floats(1e-9, 0.1), st.sampled_from([0, 0.01, 0.0025]))
def test_printed_values_exceed_printed_limit(baseline, excess, limit):
    message = check_worsening([baseline - limit - excess], [baseline], limit).message
    before, after, allowed = map(float, re.findall(r"\d\.\d+", message)[:3])
    assert allowed == limit and round(before - after, 12) > limit


def test_standard_output_has_only_verdict_table_and_details(regression):
    options = ["--baseline", "base", "--markdown", "-", "--set", GATES]
    result = regression.run_cli(*options)
    visible, _, folded = result.out.partition("<details")
    assert result.code == 4 and visible.startswith("### Gates FAILED: 1 of 2 checks.\n")
    assert "| structure 1 | 1.000 | 0.875 | -0.125 | – | 2 |" in visible
    assert "b (1.000 to 0.750)" in folded and result.out.endswith(" -->\n")
    assert run_cli("gate", regression.out, *options).out == result.out
    assert not Path("-").exists()
    assert regression.run_cli(*options, "--json").code == 2


def test_baseline_needs_no_gate(regression):
    options = ["--baseline", "base", "--markdown", "-"]
    result = regression.run_cli(*options)
    assert result.code == 0 and "| 1.000 | 0.875 | -0.125 |" in result.out
    assert "no gate was checked" in result.out and "passed" not in result.out
    assert run_cli("gate", regression.out, *options).out == result.out
    assert regression.run_cli("--baseline", "base").code == 2
    assert run_cli("gate", regression.out, *options, "--junit", "j.xml").code == 2
    (regression.predictions / "a.nii.gz").unlink()
    for result in (regression.run_cli(*options), run_cli("gate", regression.out, *options)):
        assert (result.code, result.out.startswith("### INCOMPLETE")) == (3, True)
    result = regression.add(CUBE, CUBE_SHIFTED_X).run_cli(*options)
    assert (result.code, result.out, "different references" in result.err) == (2, "", True)


def test_only_unedited_markdown_is_emptied(regression):
    path, options = Path("comment.md"), ["--baseline", "base", "--markdown", "comment.md"]
    regression.run_cli(*options)
    text = path.read_text("utf-8")
    earlier_format = "### Gates passed: 1 check.\n\n- passed: 0 unscored cases; allowed 0.\n"
    edited = text.replace("</details>", "mine</details>")
    for content, expected in [(text, ""), (earlier_format, ""), (edited, edited)]:
        path.write_text(content, "utf-8")
        assert run_cli("gate", "nowhere", *options).code == 2
        assert path.read_text("utf-8") == expected


def test_thousand_structures_fit_in_comment():
    dice = np.random.default_rng(0).uniform(0.5, 0.9, (5, 1000))
    changes = np.where(np.arange(1000) % 2, -0.1, 0.05)
    changes[777] = -0.4
    results, baseline = (
        make_results(d, metrics=["dice", "hd95", "nsd"]) for d in (dice + changes, dice)
    )
    gates = {"gates": [{"metric": "dice", "max_worsening": 0.01}]}
    text = render_gate_markdown(results, segeval.gate(results, gates, baseline=baseline), baseline)
    rows = re.findall(r"^\| (\w+)", text.partition("<details")[0], re.M)
    assert len(text.encode()) < 65_000 and rows[:3] == ["structure", "macro", "s777"]
    assert text.count("<details") == text.count("</details>")
    omitted_count = int(re.search(r"(\d+) more are not shown", text)[1])
    assert text.count("**FAILED**") + omitted_count == 500


def test_gate_prints_verdict_as_json(regression):
    regression.run_cli("--baseline", "base", "--set", GATES)
    result = run_cli("gate", regression.out, "--baseline", "base", "--json")
    verdict = json.loads(result.out)
    assert verdict == segeval.load_results(regression.out).summary["gates"]
    assert (result.code, verdict["passed"], verdict["complete"]) == (4, False, True)
    assert verdict["checks"][1]["case_changes"] == [{"case": "b", "baseline": 1, "result": 0.75}]


@pytest.mark.usefixtures("blank_charts")
def test_documents_carry_date_criteria_and_verdict(study, monkeypatch):
    def write_documents(epoch):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
        study.run_cli("--set", "gates=[{metric: dice, min: 0.8}]", "--workbook", "--report")
        return [
            (study.out / n).read_bytes() for n in ("summary.json", "report.html", "results.xlsx")
        ]

    study.add(CUBE_SHIFTED_X, CUBE)
    earlier, documents = write_documents("0"), write_documents(str(365 * 86400))
    assert earlier[0] == documents[0] and documents == write_documents(str(365 * 86400))
    workbook = openpyxl.load_workbook(study.out / "results.xlsx")
    cells = " ".join(str(cell.value) for sheet in workbook for row in sheet for cell in row)
    for text in (documents[1].decode(), cells):
        assert "1971-01-01" in text and "required at least 0.800" in text
        assert "gates failed" in text.lower()
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "today")
    with pytest.raises(segeval.UsageError, match="SOURCE_DATE_EPOCH is 'today'"):
        segeval.write_workbook(study.out)


@pytest.mark.parametrize("summary", sorted(ROOT.glob("tests/stored/version-*/*/summary.json")))
def test_stored_results_give_comment_or_clear_error(summary):
    result = run_cli("gate", summary.parent, "--baseline", summary.parent, "--markdown", "-")
    assert result.out.startswith("### ") or (result.code == 2 and "error: " in result.err)


@pytest.mark.parametrize("prediction", [EMPTY, CUBE, None])
@pytest.mark.parametrize(
    "gates", ["[]", "[{max_spurious: 0, metric: dice, structure: macro, margin: 0.1}]"]
)
def test_cohort_without_foreground_gives_comment(study, prediction, gates):
    metrics = ["--set", "metrics=[dice, signed_rve, volume_icc]"]
    study.add(EMPTY, EMPTY).add(EMPTY, EMPTY, "b")
    run_cli("run", *study.directories, "--out", "base", *metrics)
    (study.predictions / "a.nii.gz").unlink()
    options = ["--baseline", "base", "--markdown", "-", "--set", f"gates={gates}", *metrics]
    assert study.add(prediction, EMPTY).run_cli(*options).out.startswith("### ")
