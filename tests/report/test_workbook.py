"""Tests of the Excel workbook."""

import statistics

import numpy as np
import openpyxl
from pytest import approx

import segeval
from tests.support.exports import AUTOMATIC, MANUAL, write_patient
from tests.support.helpers import CUBE, make_block, run_cli


def read_workbook(path):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}


def test_workbook_has_summary_rows_and_volumes(study):
    depths = [1, 2, 4, 6, 0]
    for index, depth in enumerate(depths):
        study.add(make_block(np.s_[2:6, 2:6, 2 : 2 + depth]), CUBE, f"c{index}")
    assert study.run_cli("--workbook", "--report").code == 0
    workbook = read_workbook(study.out / "results.xlsx")
    dice_values = [2 * min(depth, 4) / (depth + 4) for depth in depths]
    mean, std, quartiles = (
        np.mean(dice_values),
        statistics.stdev(dice_values),
        np.percentile(dice_values, [50, 25, 75]),
    )
    texts = f"{mean:.3f} ± {std:.3f}", "{:.3f} ({:.3f} to {:.3f})".format(*quartiles)
    assert workbook["Summary"][1][:2] == ("1", "dice") and workbook["Summary"][1][3:8] == (
        5,
        *texts,
        1,
        0,
    )
    header, *rows = workbook["Rows"]
    assert [row[header.index("dice")] for row in rows] == approx(dice_values)
    depths = [depth for depth in depths if depth]  # a missed structure has no volume to compare
    differences = (np.array(depths) - 4) * 0.016
    limits = differences.mean() + np.array([-1.96, 0, 1.96]) * differences.std(ddof=1)
    for row, depth, difference in zip(
        workbook["Bland-Altman"][1:], depths, differences, strict=True
    ):
        assert row[2:] == approx(((depth + 4) * 0.008, difference, *limits))
    assert "5 of 5 scored" in workbook["Methods"][1][1]
    assert "Volume by structure" in (study.out / "report.html").read_text("utf-8")


def test_names_are_not_formulas_or_links():
    names = ["=1+1", "{=A1}", "http://a.b", "@x"]
    write_patient("refs/007", dict.fromkeys(names, MANUAL))
    write_patient("preds/007", dict.fromkeys(names, AUTOMATIC))
    run_cli("run", "preds", "refs", "--out", "out")
    workbook = openpyxl.load_workbook(segeval.write_workbook("out"))
    cells = [cell for sheet in workbook for row in sheet for cell in row]
    assert not [cell for cell in cells if cell.data_type == "f" or cell.hyperlink]
    for sheet in ("Rows", "Matching"):
        assert {*names, "007"} <= {cell.value for row in workbook[sheet] for cell in row}


def test_edited_workbook_is_kept_and_stale_one_removed(study):
    study.add(CUBE, CUBE).run_cli("--workbook")
    path = study.out / "results.xlsx"
    assert study.run_cli().code == 0 and not path.exists()
    assert run_cli("report", study.out, "--workbook").code == 0
    path.write_bytes(path.read_bytes() + b"notes")
    assert study.run_cli("--workbook").code == 2 and path.read_bytes().endswith(b"notes")


def test_matching_sheet_suggests_similar_name():
    write_patient("refs/p1", {"Parotid_L": MANUAL})
    write_patient("preds/p1", {"Lt Parotid": AUTOMATIC})
    options = ["--set", "structures=[Parotid_L]", "--workbook", "--out", "out"]
    assert run_cli("run", "preds", "refs", *options).code == 0
    assert ("p1", "prediction", "– (Lt Parotid?)") in read_workbook("out/results.xlsx")["Matching"]
