"""A comparison states which ranks are shared."""

from pathlib import Path

import numpy as np
from pytest import approx

import segeval
from segeval.report.paper_tables import describe_first_rank
from segeval.results.studies import Rank
from tests.support.helpers import make_results, run_cli


def test_identical_models_are_reported_as_tied():
    for name, dice in (("a", 0.8), ("b", 0.8), ("c", 0.5)):
        make_results([dice] * 6).save(name)
    result = run_cli("compare", "a", "b", "c", "--out", "out", "--report")
    for text in (
        result.out,
        *(Path("out", n).read_text("utf-8") for n in ("tables.md", "report.html")),
    ):
        assert "Tied at rank 1: a, b." in " ".join(text.split())
    rows = segeval.compare(["a", "b", "c"])["rankings"]["aggregate_then_rank"]["models"]
    assert [(row["shares"][0], row["tied_first"]) for row in rows] == [(1, 1), (1, 1), (0, 0)]


def test_tied_fraction_equals_omission_probability():
    scores = np.linspace(0.5, 0.9, 20)
    models = {"better": make_results([0.6, *scores[1:]]), "worse": make_results(scores)}
    first, second = segeval.compare(models)["rankings"]["aggregate_then_rank"]["models"]
    assert first["shares"][0] == 1
    assert first["tied_first"] == second["tied_first"] == approx((19 / 20) ** 20, abs=0.04)


def test_first_rank_sentence_separates_ties():
    sentence = describe_first_rank(Rank("a", 1, 1, 1, [0.99, 0.01], tied_first=0.37))
    assert (
        sentence == "a is first alone in 62% of the resampled cohorts, and tied for first in 37%."
    )
