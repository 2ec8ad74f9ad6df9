"""Ranking schemes against their definitions and official challenge rankings."""

import csv

import numpy as np
import pytest
from hypothesis import given, settings
from pytest import approx
from scipy.stats import rankdata

import segeval
from segeval.results.assembly import CohortContext, assemble_results
from segeval.scoring.resolved_protocol import ResolvedProtocol
from segeval.scoring.rows import build_row_columns
from segeval.scoring.scores import CaseScores, Rows
from tests.support.challenge_cases import load_recorded
from tests.support.cohorts import FAST_BOOTSTRAP
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, Study, make_results, run_cli
from tests.support.strategies import seeds


def make_synthetic_results(values, groups=None, **keys):
    """Results of a case × structure × metric array."""
    protocol, scores, columns = segeval.load_protocol({"aggregate": FAST_BOOTSTRAP, **keys}), {}, {}
    for index, case_values in enumerate(values):
        cells = np.ones((len(case_values), len(build_row_columns(protocol))))
        cells[:, : case_values.shape[1]] = case_values
        rows = Rows(list(protocol.structures), np.zeros(len(case_values), np.uint8), cells)
        scores[f"c{index}"] = CaseScores(rows=rows, fingerprint="same")
        columns[f"c{index}"] = {"centre": groups[index]} if groups else {}
    return assemble_results(
        scores, ResolvedProtocol(protocol, "mm"), CohortContext(columns=columns)
    )


def get_leaderboard(comparison):
    first = next(iter(comparison["rankings"].values()))
    return {row["model"]: [row["rank"], approx(row["mean_rank"])] for row in first["models"]}


def test_kits_ranking_equals_official(tmp_path):
    means, official_ranks = (
        load_recorded("examples")[key] for key in ("kits23_means", "kits23_ranks")
    )
    teams = {
        team: make_synthetic_results(np.reshape(team_means, (1, 2, 3)).mT, preset="kits23")
        for team, team_means in means.items()
    }
    assert len({mean for _, mean in official_ranks.values()}) < len(
        official_ranks
    )  # so ties are broken
    assert get_leaderboard(segeval.compare(teams, out=tmp_path)) == official_ranks
    with (tmp_path / "leaderboard.csv").open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    assert [int(row["rank"]) for row in rows] == sorted(rank for rank, _ in official_ranks.values())
    assert [float(row["dice tumor"]) for row in rows] == [means[row["model"]][2] for row in rows]


@settings(max_examples=10)
@given(seeds)
def test_each_scheme_equals_definition(seed):
    values, groups = np.random.default_rng(seed).integers(5, size=(4, 6, 3, 2)) / 4, "aaabbc"
    keys, weights = {"structures": [1, 2, 3], "metrics": ["dice", "nsd"]}, [3, 1]
    teams = {
        str(team): make_synthetic_results(team_values, groups, **keys)
        for team, team_values in enumerate(values)
    }

    def compute_ranks(scores):
        return rankdata(-scores.round(9), "min", axis=0)

    by_group = np.stack([values[:, cases].mean(axis=1) for cases in ([0, 1, 2], [3, 4], [5])], 1)
    for rules, parts in [
        ({}, compute_ranks(values.mean(axis=(1, 2)))),
        ({"scheme": "rank_then_aggregate"}, compute_ranks(values).mean(axis=(1, 2))),
        ({"scheme": "rank_each_mean"}, compute_ranks(values.mean(axis=1)).mean(axis=1)),
        ({"subgroup": "centre"}, compute_ranks(by_group).mean(axis=(1, 2))),
        ({"scheme": "mean_score"}, -values.mean(axis=(1, 2))),
    ]:
        ranking = {"weights": dict(zip(keys["metrics"], weights, strict=True)), **rules}
        actual = get_leaderboard(
            segeval.compare(teams, {"ranking": ranking, "aggregate": FAST_BOOTSTRAP})
        )
        expected = compute_ranks(-np.average(parts, axis=1, weights=weights))
        assert [actual[team][0] for team in teams] == expected.tolist(), rules


def test_picai_ranks_by_mean_of_cohort_metrics(tmp_path):
    for team, (hit, false) in {"sure": (0.9, 0.2), "fooled": (0.2, 0.9)}.items():
        study = (
            Study(tmp_path / team)
            .add(np.float32(hit) * CUBE_SHIFTED_X, CUBE, "a")
            .add(np.float32(false) * CUBE, EMPTY, "b")
        )
        study.run_cli("--preset", "picai")
    teams = [f"{team}={tmp_path / team / 'out'}" for team in ("fooled", "sure")]
    assert run_cli("compare", *teams, "--out", tmp_path / "board").code == 0
    lines = (tmp_path / "board/leaderboard.csv").read_text("utf-8").splitlines()
    assert [line.split(",")[:3] for line in lines] == [
        ["rank", "model", "score"], ["1", "sure", "1.0"], ["2", "fooled", "0.25"]
    ]  # fmt: skip


def test_protocol_ranking_or_metrics_override_preset():
    teams = {
        name: make_results([dice] * 3, preset="kits23") for name, dice in (("a", 0.5), ("b", 0.6))
    }
    comparison = segeval.compare(teams)
    assert (comparison["ranked_by"], comparison["findings"][0]["code"]) == (
        {"weights": {"dice": 1}},
        "ranking",
    )
    custom_ranking = segeval.compare(teams, {"ranking": {"priority": "dice"}})
    assert "ranking" not in [finding["code"] for finding in custom_ranking["findings"]]


@pytest.mark.parametrize(
    ("ranking", "expected_message"),
    [
        ({"ties": {"metric": "dice", "structure": "s9"}}, "no reference has 's9'"),
        ({"subgroup": "centre"}, "no column 'centre'"),
        ({"weights": {"dice": 1, "hd95": 1}, "scheme": "mean_score"}, "differ in unit"),
    ],
)
def test_impossible_ranking_is_refused(ranking, expected_message):
    teams = {name: make_results([0.5] * 3, metrics=["dice", "hd95"]) for name in "ab"}
    with pytest.raises(segeval.UsageError, match=expected_message):
        segeval.compare(teams, {"ranking": ranking})


def test_negative_score_keeps_sign():
    teams = {
        name: make_results([value] * 3, metrics=["mcc"])
        for name, value in (("a", -0.4), ("b", 0.1))
    }
    rankings = segeval.compare(teams, {"ranking": {"scheme": "mean_score"}})["rankings"]
    assert [row["score"] for row in rankings["mean_score"]["models"]] == approx([0.1, -0.4])


@pytest.mark.parametrize("manipulation", ["a false voxel", "withheld cases"])
def test_structure_without_references_rewards_no_error(tmp_path, manipulation):
    single_voxel = EMPTY.copy()
    single_voxel[0, 0, 0] = 2
    honest_study, other_study = Study(tmp_path / "honest"), Study(tmp_path / "other")
    for case in "abcd":
        honest_study.add(CUBE_SHIFTED_X, CUBE, case)
        other_study.add(
            single_voxel if manipulation == "a false voxel" else EMPTY if case == "a" else None,
            CUBE,
            case,
        )
    teams = {
        team_study.root.name: team_study.run(preset="hecktor")
        for team_study in (honest_study, other_study)
    }
    first, second = next(iter(segeval.compare(teams)["rankings"].values()))["models"]
    assert (first["model"], first["rank_high"], second["rank_low"]) == ("honest", 1, 2)
    # Withheld cases leave no score, and so no model with a value for the second structure.
    expected = (
        (approx((0.75 + 1) / 2), 0) if manipulation == "a false voxel" else (approx(0.75), None)
    )
    assert (first["score"], second.get("score")) == expected


def test_undefined_metric_makes_score_undefined(tmp_path):
    ranking = {"weights": {"lesion_ap": 1, "patient_auroc": 1}, "scheme": "mean_score"}
    teams = {
        name: Study(tmp_path / name)
        .add(prediction, CUBE)
        .add(prediction, CUBE, "b")
        .run(metrics=list(ranking["weights"]), ranking=ranking)
        for name, prediction in (("found", CUBE_SHIFTED_X), ("missed", EMPTY))
    }
    rows = next(iter(segeval.compare(teams)["rankings"].values()))["models"]
    assert [(row["model"], row["rank"], row.get("score")) for row in rows] == [
        ("found", 1, None),
        ("missed", 2, None),
    ]
