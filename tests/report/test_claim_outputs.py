"""Tests of where a comparison's claims appear, and of the length and tense of its text."""

import re

import numpy as np
import pytest

from segeval.cli import terminal
from segeval.metrics.registry import list_documented_metrics
from segeval.protocol.loading import load_protocol
from segeval.protocol.parts import describe_key_differences, flatten_keys
from segeval.report import methods
from segeval.report.figures import use_chart_style
from segeval.report.markup import PaperTable
from segeval.report.study_pages import build_comparison_page
from segeval.section import Part
from tests.report.test_paper import (
    DOCUMENT,
    GAINS,
    SCORES,
    compare_scores,
    compile_document,
    read_paper_file,
)
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, run_cli, save_nifti


@pytest.fixture
def cohort_arguments(tmp_path):
    """Save ten cases in two sites, and return the `run` arguments that follow the models."""
    for index in range(10):
        for directory, mask in {"refs": CUBE, "exact": CUBE, "shifted": CUBE_SHIFTED_X}.items():
            (tmp_path / directory).mkdir(exist_ok=True)
            save_nifti(tmp_path / directory / f"c{index}.nii.gz", mask)
    rows = "".join(f"c{index},{'AB'[index % 2]}\n" for index in range(10))
    (tmp_path / "cases.csv").write_text(f"case,site\n{rows}")
    return ["refs", "--manifest", "cases.csv", "--set", "metrics=[dice]", "--out", "results"]


@pytest.mark.parametrize("order", [("low", "high"), ("high", "low")])
def test_differences_have_the_direction_of_the_claim(order):
    scores = {"low": SCORES, "high": SCORES + GAINS}
    compare_scores({name: scores[name] for name in order})
    for name in ("claim.md", "claim.tex"):
        text = read_paper_file(name)
        assert "high against low: Dice is 0.700 against 0.600, a difference of +0.100" in text
    row = re.search(r"high − low .* 0\.100 \((.*), (.*)\) \| 9/0/0", read_paper_file("tables.md"))
    assert 0.05 < float(row[1]) < 0.1 < float(row[2]) < 0.15


def test_claim_compiles_with_special_characters_in_names():
    compare_scores({"a_1 & 50%": SCORES, "b#2": SCORES + GAINS})
    compile_document(DOCUMENT.replace(r"\ref", r"\input{paper/claim}\ref") % "")


def test_several_claims_are_a_table_in_the_paper_and_the_report():
    scores = {"base": SCORES, "high": SCORES + GAINS, "low": SCORES - GAINS}
    study = compare_scores(scores, protocol={"comparison": {"baseline": "base"}})
    assert "| high | superior | +0.100 |" in read_paper_file("tables.md")
    assert "low & inferior & $-$0.100 &" in read_paper_file("tables.tex")
    with use_chart_style():
        (table,) = build_comparison_page(study).sections[0].tables
    assert [row[:2] for row in table.rows] == [["high", "superior"], ["low", "inferior"]]


def test_subgroup_claims_reach_the_paper_and_the_dated_report(
    cohort_arguments, tmp_path, monkeypatch
):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    output = run_cli("run", "exact", "shifted", *cohort_arguments)
    assert output.err.count("cases.csv lists 10 cases") == 1
    run_cli("compare", "results", "--out", "paper", "--report")
    assert re.search(r"exact − shifted \| site: A .* \+0\.250", read_paper_file("tables.md"))
    assert "subgroup & verdict & n" in read_paper_file("tables.tex")
    page = (tmp_path / "paper/report.html").read_text("utf-8")
    assert "site: B" in page and "<time>1970-01-02</time>" in page


def test_run_of_two_models_prints_the_claim(cohort_arguments):
    output = run_cli("run", "exact", "shifted", *cohort_arguments).out
    assert "exact against shifted: Dice is 1.000 against 0.750, a difference of +0.250" in output


def test_terminal_has_two_lines_per_checkpoint(cohort_arguments):
    checkpoints = [f"epoch_{n}={'exact' if n else 'shifted'}" for n in range(12)]
    run_cli("run", *checkpoints, *cohort_arguments)
    output = run_cli("compare", "results", "--set", "comparison.baseline=epoch_0").out
    assert re.search(r"^epoch_11 +\w+ +\+0\.250 ", output, re.M)
    assert len(re.findall(r"^epoch_11 (?!−)", output, re.M)) == 2  # its claim and its rank
    assert "±" not in output


def test_terminal_aligns_text_columns(capsys):
    rows = [["liver", "Dice", "1"], ["oesophagus", "HD95", "2"]]
    terminal.show_table(PaperTable("", ["structure", "metric", "n"], rows, 2))
    assert "liver       Dice    1\noesophagus  HD95    2" in capsys.readouterr().out


def test_methods_are_in_the_past_tense():
    names = [m.name for m in list_documented_metrics() if m.name.startswith(("dice", "hd", "nsd"))]
    compare_scores({"low": np.c_[SCORES, SCORES], "high": np.c_[SCORES, SCORES] + 0.1}, names[:3])
    assert not re.search(r"\b(is|are)\b", read_paper_file("methods.md"))


def test_past_tense_keeps_user_text():
    text = "Processing before evaluation: holes are filled."
    assert methods._convert_to_past_tense(text) == text


def test_key_differences_omit_inherited_values():
    first, second = (
        flatten_keys(load_protocol({"structures": {"liver": {"reference": 1, **keys}}}), Part.MODEL)
        for keys in ({}, {"postprocess": {"keep_largest": 1}})
    )
    assert describe_key_differences(first, second) == [
        "structures.liver.postprocess.keep_largest (unset against 1)"
    ]
