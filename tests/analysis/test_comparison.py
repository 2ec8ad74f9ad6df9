"""Model comparison: paired tests, intervals, rankings and output files."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from pytest import approx

import segeval
from segeval.stats.descriptive import compute_mean_intervals
from segeval.stats.significance import adjust_holm, compute_wilcoxon_p
from tests.support import oracle
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    make_block,
    make_results,
    require_dataset,
    run_cli,
)
from tests.support.strategies import seeds

FEW_DRAWS = {"aggregate": {"bootstrap_draws": 200}}


def get_ranks(summary, scheme):
    return {row["model"]: row["rank"] for row in summary["rankings"][scheme]["models"]}


@settings(max_examples=15)
@given(seeds)
def test_paired_tests_equal_scipy(seed):
    rng = np.random.default_rng(seed)
    dice = rng.random((3, rng.choice([5, 20, 60]), 2)).round(rng.choice([1, 9]))
    dice[:, 2:][rng.random(dice[:, 2:].shape) < 0.3] = np.nan
    summary = segeval.compare(
        {name: make_results(d, **FEW_DRAWS) for name, d in zip("xyz", dice, strict=True)}
    )
    for row in summary["pairs"]:
        paired_dice = dice[
            ["xyz".index(row["a"]), "xyz".index(row["b"])], :, int(row["structure"][1])
        ]
        a, b = np.nan_to_num(
            paired_dice[:, ~np.isnan(paired_dice).all(axis=0)], nan=1
        )  # a correct absence is best
        assert [row[key] for key in ("n", "mean_a", "difference")] == approx(
            [len(a), a.mean(), (b - a).mean()]
        )
        assert row["p"] == approx(oracle.compute_signed_rank_p(b - a))
        assert (row["wins_b"], row["ties"], row["losses_b"]) == (
            (b > a).sum(),
            (b == a).sum(),
            (b < a).sum(),
        )
        assert abs(np.subtract(*row["changed_most"][0][1:])) == np.abs(b - a).max()
    assert min(row["p_holm"] for row in summary["pairs"]) == approx(
        min(1, 6 * min(pair_row["p"] for pair_row in summary["pairs"]))
    )


def test_holm_worked_example():
    assert adjust_holm(np.array([0.04, 0.01, 0.03, 0.5])) == approx([0.09, 0.04, 0.09, 0.5])


def test_interval_coverage_and_false_positive_rate():
    rng, rules = np.random.default_rng(0), segeval.load_protocol().aggregate
    differences = rng.normal(0, 0.05, (50, 1000))
    low, high = compute_mean_intervals(differences, rules).T
    assert 0.925 < np.mean((low < 0) & (high > 0)) < 0.97
    p_values = np.array([compute_wilcoxon_p(column) for column in differences.T])
    assert 0.03 < np.mean(p_values <= 0.05) < 0.07
    assert (
        np.mean([adjust_holm(family).min() <= 0.05 for family in p_values.reshape(200, 5)]) < 0.085
    )
    # Four scans a patient: resampling scans would give too narrow an interval.
    patients = np.arange(50).repeat(4)
    scans = differences[patients] + rng.normal(0, 0.01, (200, 1000))
    by_patient, by_scan = (
        np.mean(np.prod(compute_mean_intervals(scans, rules, g), axis=1) < 0)
        for g in (patients, None)
    )
    assert by_scan < 0.75 and by_patient > 0.925


def test_patient_clusters_widen_interval():
    gains = np.repeat([0.0, 0.1, 0.3], 10)

    def compute_interval_width(patients):
        (row,) = segeval.compare(
            {"a": make_results(0 * gains, patients), "b": make_results(gains, patients)}
        )["pairs"]
        return row["ci_high"] - row["ci_low"]

    assert compute_interval_width(np.repeat([0, 1, 2], 10)) > 2 * compute_interval_width(None)


def test_ranking_schemes_can_disagree():
    summary = segeval.compare(
        {"steady": make_results([0.8] * 5), "erratic": make_results([0.85] * 4 + [0.1])}
    )
    assert get_ranks(summary, "aggregate_then_rank") == {"steady": 1, "erratic": 2}
    assert get_ranks(summary, "rank_then_aggregate") == {"erratic": 1, "steady": 2}
    first = summary["rankings"]["aggregate_then_rank"]["models"][0]
    assert (first["rank_low"], first["rank_high"]) == (1, 2)
    assert first["shares"][1] == approx(0.8**5, abs=0.03)  # the draws without the failed case


def test_priority_and_weights(study):
    island = CUBE | make_block(np.s_[11, 11, :8])
    models = {
        "island": study.add(island, CUBE).run(),
        "moved": study.add(CUBE_SHIFTED_X, CUBE).run(),
    }
    for ranking, expected in [
        ({}, [1, 1]),
        ({"priority": ["hd95", "dice"]}, [2, 1]),
        ({"weights": {"dice": 2, "hd95": 1}}, [1, 2]),
    ]:
        actual_ranks = get_ranks(
            segeval.compare(models, {"ranking": ranking}), "aggregate_then_rank"
        )
        assert [actual_ranks["island"], actual_ranks["moved"]] == expected


@pytest.mark.parametrize(
    "keys", [{}, {"metrics": ["lesion_fp"]}, {"metrics": ["hd"], "empty": {"penalty_mm": 1}}]
)
def test_missing_case_never_improves_rank(study, keys):
    poor_prediction = make_block(np.s_[::3, 11, 11])
    other_results = (
        study.add(CUBE, CUBE)
        .add(CUBE_SHIFTED_X | make_block(np.s_[0, 9, 9]), CUBE, "b")
        .run(**keys)
    )
    complete_results = study.add(poor_prediction, CUBE, "b").run(**keys)
    (study.predictions / "b.nii.gz").unlink()
    for results in (complete_results, study.run(**keys)):
        summary = segeval.compare({"rival": other_results, "ours": results})
        assert [get_ranks(summary, scheme)["ours"] for scheme in summary["rankings"]] == [2, 2]


def test_repeated_runs_report_spread():
    runs = [make_results([0.5 + shift, 0.7 + shift]) for shift in (0, 0.1, 0.2)]
    summary = segeval.compare({"seeds": runs, "other": make_results([0.6, 0.8])})
    assert [summary["models"][0][key] for key in ("mean", "runs", "std_between_runs")] == approx(
        [0.7, 3, 0.1]
    )
    assert summary["pairs"][0]["difference"] == approx(0)


def test_compare_command_and_files(study):
    other = (
        Study(study.root / "other")
        .add(CUBE | make_block(np.s_[9, 9, 9], label=7), CUBE)
        .add(CUBE, EMPTY, "b")
    )
    study.add(CUBE_SHIFTED_X, CUBE).add(EMPTY, EMPTY, "b").run_cli()
    other.run_cli()
    for _ in ("first", "again"):
        result = run_cli(
            "compare", f"a_&%={study.out}", other.out, "--out", "cmp", "--metric", "dice"
        )
        assert (result.code, "too_few_cases" in result.err) == (0, True)
    with open("cmp/comparison.csv") as stream:  # noqa: PTH123
        header, first, extra_row, macro_row = csv.reader(stream)
    assert macro_row[2] == "macro"
    assert (
        ",".join(header)
        == "a,b,structure,metric,n,mean_a,mean_b,difference,ci_low,ci_high,p,p_holm"
    )
    assert first[:8] == ["a_&%", "out", "1", "dice", "2", "0.875", "0.5", "-0.375"]
    assert extra_row[2:7] == ["7", "dice", "1", "1.0", "0.0"]
    assert r"a\_\&\%" in (study.root / "cmp/tables.tex").read_text()
    assert "standard deviation over n cases" in (study.root / "cmp/tables.md").read_text()
    assert "Wilcoxon" in (study.root / "cmp/methods.md").read_text()
    (study.root / "cmp/tables.md").write_text("mine")
    assert run_cli("compare", study.out, other.out, "--out", "cmp").code == 2


def test_two_real_cases_are_not_significant():
    data = require_dataset("brain-tumour")
    models = {path.name: segeval.run(path, data / "reference") for path in data.glob("*-20")}
    summary = segeval.compare(models)
    assert len(models) == 5 and min(row["p"] for row in summary["pairs"]) >= 0.5


def test_paper_tables_list_missing_cases_and_macro_mean(study, tmp_path):
    two_labels = CUBE + make_block(np.s_[9:11, 9:11, 9:11], label=2)
    complete_results = study.add(two_labels, two_labels, "a").add(two_labels, two_labels, "b").run()
    (study.predictions / "b.nii.gz").unlink()
    segeval.compare({"whole": complete_results, "half": study.run()}, out="out")
    for name in ("tables.md", "tables.tex", "methods.md"):
        assert "1 case of half." in (tmp_path / "out" / name).read_text("utf-8")
    tables = (tmp_path / "out/tables.md").read_text("utf-8")
    assert "| macro average | whole | 2 | **1.000** |" in tables
    assert "| macro average | half | 2 | 0.500 |" in tables
    with (tmp_path / "out/ranking.csv").open() as stream:
        assert [row["unscored_cases"] for row in csv.DictReader(stream)] == ["0", "1"] * 2


def test_test_selection_does_not_change_ranking():
    models = {
        n: make_results([0.5, 0.6], metrics=["dice", "hd95", "iou"], **FEW_DRAWS) for n in "xy"
    }
    assert segeval.compare(models, metrics=["iou"])["ranked_by"] == {
        "weights": {"dice": 1, "hd95": 1}
    }


@pytest.mark.parametrize(("structures", "codes"), [(3, []), (4, ["too_many_tests"])])
def test_oversized_test_family_is_reported(structures, codes):
    """The least p of 7 cases is 1/64: 3 tests can reach 0.05 and 4 cannot."""
    dice = np.random.default_rng(0).random((7, structures))
    summary = segeval.compare(
        {"x": make_results(dice / 2, **FEW_DRAWS), "y": make_results(dice, **FEW_DRAWS)}
    )
    assert [finding["code"] for finding in summary["findings"]] == codes
    assert (summary["pairs"][0]["p_holm"] <= 0.05) == (not codes)
