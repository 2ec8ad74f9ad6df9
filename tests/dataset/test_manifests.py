"""Unmodified clinical spreadsheets as manifests."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, join_messages, make_block, run_cli
from tests.support.try_lines import parse_tries, run_with_fixes, save_array

HEADER = ["Patient ID", "study_id", "Age", "PSA", "site", "scanned"]
ROWS = [
    [10000 + n, 1000000 + n, 40 + 2 * n, 1.5 + n / 4, "ab"[n % 2], datetime.date(2020, 1, n + 1)]
    for n in range(24)
]


@pytest.fixture
def cohort():
    """The first 20 rows are cases, and those under 60 score 0.75."""
    for patient, study, age, *_ in ROWS[:20]:
        save_array(f"preds/{patient}_{study}.nii.gz", CUBE_SHIFTED_X if age < 60 else CUBE)
        save_array(f"refs/{patient}_{study}.nii.gz", CUBE)


def write_sheet(name, header=HEADER, rows=ROWS):
    if name.endswith(".csv"):
        lines = [";".join(str(cell).replace(".", ",") for cell in row) for row in [header, *rows]]
        Path(name).write_text("\r\n".join(["Cohort of 2020", "", *lines]), "utf-8-sig")
        return name
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    page = workbook.create_sheet("data")
    for row in [["Cohort of 2020"], [], header, *rows]:
        page.append(row)
    workbook.save(name)
    return name


def get_subgroup_dice(results, column):
    return {
        value: group.macro["dice"] for value, group in results.statistics.groups[column].items()
    }


@pytest.mark.parametrize("name", ["m.csv", "m.xlsx"])
@pytest.mark.usefixtures("blank_charts")
def test_clinical_sheet_is_used_as_saved(cohort, name):
    results = run_with_fixes("preds", "refs", "--manifest", write_sheet(name), "--report")
    assert results.statistics.cases.total == 20 and list(results.statistics.groups) == [
        "age",
        "site",
    ]
    assert [group.cases for group in results.statistics.groups["age"].values()] == [5, 5, 4, 6]
    named = segeval.run("preds", "refs", {"aggregate": {"subgroups": "PSA"}}, manifest=name)
    assert list(get_subgroup_dice(named, "psa").values()) == [0.75, 0.75, 1, 1]
    assert (results.rows[0]["patient"], results.rows[0]["scanned"]) == ("10000", "2020-01-01")
    assert "No case matches 4 rows" in join_messages(results, "manifest")
    rerun = segeval.run("preds", "refs", "segeval-results/protocol.yaml", manifest=name)
    assert rerun.statistics.groups == results.statistics.groups
    assert '"78"' not in Path("segeval-results/report.html").read_text("utf-8")


def test_custom_bins_and_subgroups(cohort):
    keys = {"aggregate": {"subgroups": "site", "bins": {"Age": 60}}}
    results = segeval.run("preds", "refs", keys, manifest=write_sheet("m.csv"))
    assert list(results.statistics.groups) == ["age", "site"]
    assert get_subgroup_dice(results, "age") == {"under 60": 0.75, "60 or more": 1}
    for bins, cause in (({"site": 1}, "holds 'a'"), ({"ages": 1}, "Did you mean 'age'")):
        with pytest.raises(segeval.UsageError, match=cause):
            segeval.run("preds", "refs", {"aggregate": {"bins": bins}}, manifest="m.csv")


def test_incomplete_sheet_requires_suggestion(cohort):
    assert (
        run_with_fixes(
            "preds", "refs", "--manifest", write_sheet("m.csv", rows=ROWS[2:]), steps=1
        ).statistics.cases.total
        == 18
    )


def test_numeric_id_matches_padded_case_not_row_counter():
    for number, mask in ((1, CUBE), (2, CUBE_SHIFTED_X), (3, CUBE_SHIFTED_X)):
        save_array(f"preds/patient{number:03}.nii.gz", mask)
        save_array(f"refs/patient{number:03}.nii.gz", CUBE)
    arguments = (
        "preds",
        "refs",
        "--manifest",
        write_sheet("m.xlsx", ["row", "id"], [[1, 3], [2, 2], [3, 1]]),
    )
    assert len(parse_tries(run_cli("run", *arguments))) == 2
    assert [row["row"] for row in run_with_fixes(*arguments, steps=1, choice=1).rows] == [
        "3",
        "2",
        "1",
    ]


def test_invalid_workbooks(cohort):
    Path("m.xlsx").write_text("case\na\n")
    assert "not a workbook" in run_cli("run", "preds", "refs", "--manifest", "m.xlsx").err
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "case", "x"
    workbook.save("m.xlsx")
    assert "too large" in run_cli("run", "preds", "refs", "--manifest", "m.xlsx").err


def test_subgroups_have_lesion_totals(study):
    distant_lesion = make_block(np.s_[9:11, 9:11, 9:11])
    study.add(CUBE + distant_lesion, CUBE, "a").add(CUBE, CUBE, "b").add(
        EMPTY, CUBE + distant_lesion, "c"
    ).add(CUBE, CUBE, "d")
    Path("m.csv").write_text("case,site\na,x\nb,x\nc,y\nd,y\n")
    results = segeval.run(*study.directories, {"metrics": ["lesion_f1"]}, manifest="m.csv")
    totals = {
        site: group["lesions"]["1"] for site, group in results.summary["groups"]["site"].items()
    }
    assert {site: (t["tp"], t["fp"], t["fn"]) for site, t in totals.items()} == {
        "x": (2, 1, 0),
        "y": (1, 0, 2),
    }
