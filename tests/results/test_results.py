"""Tests of result files, summary statistics and the terminal table."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import segeval
from segeval.aggregation.means import compute_column_statistics
from segeval.csv_files import Sheet, read_csv, write_csv
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, SAMPLES, Study, make_results, run_cli
from tests.support.strategies import seeds


def test_cases_csv_columns_and_order(study):
    study.add(CUBE_SHIFTED_X, CUBE, "b").add(CUBE, CUBE, "a")
    study.run_cli("--config", study.write_config("structures: {z: 1, y: 2}\nmetrics: [hd, dice]"))
    assert (study.out / "cases.csv").read_text().splitlines() == [
        "case,structure,status,hd,dice,tp,fp,fn,ref_volume_ml,pred_volume_ml",
        "a,y,absent,,,0,0,0,0.0,0.0",
        "a,z,ok,0.0,1.0,64,0,0,0.064,0.064",
        "b,y,absent,,,0,0,0,0.0,0.0",
        "b,z,ok,1.0,0.75,48,16,16,0.064,0.064",
    ]


def compute_statistics(values):
    protocol = segeval.load_protocol({"metrics": ["hd"]})
    table = make_results(np.ones(len(values))).table
    return list(
        map(
            vars,
            compute_column_statistics(
                values, protocol.definitions["hd"], table, protocol.aggregate
            ),
        )
    )


@given(seeds, st.integers(2, 40))
def test_statistics_equal_numpy(seed, case_count):
    rng = np.random.default_rng(seed)
    values = rng.exponential(size=(case_count, 3))
    values[2:][rng.random((case_count - 2, 3)) < 0.3] = np.nan
    for column, actual in zip(values.T, compute_statistics(values), strict=True):
        sample = column[~np.isnan(column)]
        trimmed = sample[sample <= np.percentile(sample, 99)]
        low, high = actual.pop("ci95")
        assert 0 <= low <= sample.mean() <= high
        quartiles = dict(
            zip(
                ("min", "q1", "median", "q3", "max"),
                np.percentile(sample, range(0, 101, 25)),
                strict=True,
            )
        )
        assert actual == approx(
            {"n": len(sample), "mean": sample.mean(), "std": sample.std(ddof=1), **quartiles}
            | {"trimmed_mean": trimmed.mean(), "n_trimmed": len(sample) - len(trimmed)}
        )


def test_interval_is_close_to_scipy_bootstrap():
    values = np.random.default_rng(1).exponential(size=200)
    expected = stats.bootstrap((values,), np.mean, method="BCa", rng=0).confidence_interval
    (actual,) = compute_statistics(values[:, None])
    assert actual["ci95"] == approx(list(expected), abs=0.015)


@given(st.lists(st.text("=+-@'\t\r\n ,\"a", min_size=1), min_size=1))
def test_csv_round_trips_text_and_escapes_formulas(tmp_path, cells):
    write_csv(tmp_path / "t.csv", Sheet(["h"], [cells].__iter__))
    assert list(read_csv(tmp_path / "t.csv")) == [["h"], cells]
    with (tmp_path / "t.csv").open(newline="") as stream:
        assert not any(
            cell.lstrip()[:1] in tuple("=+-@") for row in csv.reader(stream) for cell in row
        )


def test_saved_results_round_trip(study):
    results = (
        study.add(CUBE_SHIFTED_X, CUBE, "=cmd()")
        .add(None, CUBE, "007")
        .run(structures={"-[red]x": 1})
    )
    results.save(study.out)
    assert "'=cmd(),'-[red]x" in (study.out / "cases.csv").read_text()
    loaded = segeval.load_results(study.out)
    assert (loaded.rows, loaded.summary) == (results.rows, results.summary)
    assert "-[red]x" in str(loaded)


def test_truncated_csv_is_rejected(study):
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_X, CUBE, "b").run_cli()
    path = study.out / "cases.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(segeval.UsageError, match="changed after the run"):
        segeval.load_results(study.out)


@pytest.mark.parametrize("name", ["summary.json", "cases.csv", "protocol.yaml"])
def test_foreign_file_is_not_overwritten(study, name):
    study.out.mkdir()
    (study.out / name).write_text('{"foreground_mean": {}}')
    result = study.add(CUBE, CUBE).run_cli()
    assert (result.code, name in result.err) == (2, True)
    assert [path.read_text() for path in study.out.iterdir()] == ['{"foreground_mean": {}}']


def test_default_directory_rejects_other_inputs(study):
    other_study = Study(study.root / "other").add(CUBE, CUBE)
    study.add(CUBE_SHIFTED_X, CUBE)
    assert [run_cli("run", *inputs.directories).code for inputs in (study, study, other_study)] == [
        0,
        0,
        2,
    ]
    assert run_cli("run", *other_study.directories, "--out", "segeval-results").code == 0


def test_json_stdout_has_only_summary(study):
    result = study.add(3 * CUBE, CUBE).run_cli("--json")
    assert json.loads(result.out) == json.loads((study.out / "summary.json").read_text())
    assert "label_mismatch" in result.err and "\x1b" not in result.err


def test_terminal_table_of_sample_data():
    directories = SAMPLES / "model_a", SAMPLES / "references"
    results = segeval.run(*directories, SAMPLES / "protocol.yaml")
    text = str(results)
    assert max(map(len, text.splitlines())) <= 80 and "…" not in text
    for word in ("missed", "missing", "mm", "nsd at", "diagonal", "kidney_right"):
        assert word in text
    structures = results.summary["structures"]
    assert structures["tumour"]["counts"]["missed"] == 1
    assert structures["spleen"]["metrics"]["hd95"]["max"] > 100  # the false island


def test_edited_protocol_is_kept(study):
    study.add(CUBE, CUBE).run_cli()
    path = study.out / "protocol.yaml"
    path.write_text(edited := path.read_text().replace("tolerance_mm: 2.0", "tolerance_mm: 3.0"))
    assert [study.run_cli().code, study.run_cli("--config", path).code, study.run_cli().code] == [
        2,
        0,
        2,
    ]
    assert path.read_text() == edited


def test_new_run_removes_stale_error_maps(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    maps = segeval.error_maps(study.out, "a", study.out / "maps")
    study.add(CUBE, CUBE).run_cli()
    assert [path.exists() for path in maps] == [False, False]
