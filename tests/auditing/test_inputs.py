"""Tests of the inputs that `audit` pairs, and of its messages about them."""

import json
from pathlib import Path

import numpy as np
import pytest

import segeval
from segeval.auditing.outcome import load_audit
from tests.auditing.test_audit import get_signals, make_case, write_cohort
from tests.support.helpers import run_cli
from tests.support.try_lines import parse_tries


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_models(**indices):
    return {name: write_cohort(Path(name), cases) for name, cases in indices.items()}


def get_warnings(audit):
    return {f["code"]: f["message"] for f in audit["findings"] if f["level"] == "warning"}


def run_suggested_command(result):
    return run_cli(*parse_tries(result)[0])


@pytest.mark.parametrize("has_references", [False, True])
@pytest.mark.parametrize("first_count", [2, 3])
def test_case_that_the_first_model_lacks_is_reported(has_references, first_count):
    models = write_models(a=range(first_count), b=range(4), c=range(4))
    audit = segeval.audit(write_cohort(Path("refs"), range(2)) if has_references else None, models)
    expected = {2: "omits 2 cases (c2, c3)", 3: "omits 1 case (c3)"}[first_count]
    assert expected in get_warnings(audit)["no_reference"]


def test_unreferenced_cases_are_ordered_if_a_later_model_lacks_them():
    models = write_models(a=range(3), b=range(3), c=range(2))
    audit = segeval.audit(write_cohort(Path("refs"), range(2)), models, out="out")
    assert "no_reference" not in get_warnings(audit)
    assert ",c2," in Path("out/predictions.csv").read_text()


def test_partial_model_gets_no_advice_to_exclude_cases():
    write_models(refs=range(10), a=range(9))
    result = run_cli("audit", "refs", "--model", "a")
    assert result.code == 0
    assert "cases.only" not in result.err


def test_one_fold_excludes_no_reference():
    references = write_cohort(Path("labelsTr"), range(6), c5=make_case(4))
    splits = [{"train": [], "val": [f"c{n}" for n in range(i, i + 3)]} for i in (0, 3)]
    Path("splits_final.json").write_text(json.dumps(splits))
    write_cohort(Path("model/fold_0/validation"), range(3))
    audit = segeval.audit(references, "model/fold_0")
    assert audit["cases"] == 6
    assert {case for case, _ in get_signals(audit)} == {"c4", "c5"}


def test_trained_models_may_have_more_cases_than_the_references():
    for name in "ab":
        write_cohort(Path(name, "fold_0/validation"), range(3))
    audit = segeval.audit(write_cohort(Path("refs"), range(2)), {"a": "a", "b": "b"})
    assert "omits 1 case (c2)" in get_warnings(audit)["no_reference"]
    result = run_cli("audit", "--model", "a", "--model", "b")
    assert "The first model, a, is read as the references" in result.err
    assert "Give a and b" not in result.err


@pytest.mark.parametrize("options", [["--quiet"], ["--model", "a"]])
def test_suggested_command_replaces_the_root_of_a_data_set(options):
    write_models(a=range(2))
    write_cohort(Path("data/labelsTr"), range(2))
    result = run_suggested_command(run_cli("audit", "data", *options))
    assert (result.code, result.out.startswith("2 cases of 5 structures")) == (0, True)


def test_suggested_command_applies_a_setting():
    for name, label in (("refs", 2), ("a", 1)):
        cases = {f"c{n}": np.uint8(label * (make_case(n) == 1)) for n in range(2)}
        write_cohort(Path(name), range(2), **cases)
    result = run_suggested_command(run_cli("audit", "refs", "--model", "a", "--json"))
    assert json.loads(result.out)["structures"] == 1


def test_splits_without_a_model_are_refused():
    result = run_cli("audit", write_cohort(Path("refs"), range(2)), "--splits", "splits.json")
    assert (result.code, "--splits needs a trained model" in result.err) == (2, True)


def test_empty_rows_in_review_csv_are_ignored():
    audit = segeval.audit(write_cohort(Path("refs"), range(2), c1=make_case(0)), out="out")
    with Path("out/review.csv").open("a") as stream:
        stream.write("\n,,,,,,,,,\n")
    assert len(load_audit(Path("out")).rows) == len(audit["rows"]) == 10


def test_report_names_the_command_for_an_audit():
    segeval.audit(write_cohort(Path("refs"), range(2)), out="out")
    assert "out holds an audit, which segeval view shows" in run_cli("report", "out").err
