"""Non-inferiority of a model to the raters, in the cohort and in subgroups."""

import csv
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import segeval
from tests.support.helpers import make_results, run_cli, save_nifti

RATER_SHIFTS = {"one": 0, "two": 1, "three": 3}
MODEL_SHIFTS = np.array([3, 4, 5, 6, 7, 3, 5, 7])  # symmetric in each site
SITES = "AAAAABBB"
LENGTH = 20
COMMAND = ["agreement", *RATER_SHIFTS, "--model", "model", "--manifest", "sites.csv"]
COMMAND += ["--no-consensus", "--out", "out", "--set", "metrics=[dice]"]

# Two bars that are `shift` voxels apart have a Dice of 1 − shift / LENGTH.
RATER_DICE = np.mean([1 - abs(a - b) / LENGTH for a, b in combinations(RATER_SHIFTS.values(), 2)])
MODEL_DICE = np.mean([1 - (MODEL_SHIFTS - s) / LENGTH for s in RATER_SHIFTS.values()], axis=0)


@pytest.fixture(autouse=True)
def write_bars(isolate_directories):
    for index, model_shift in enumerate(MODEL_SHIFTS):
        for name, shift in (RATER_SHIFTS | {"model": model_shift}).items():
            mask = np.zeros((32, 6, 6), np.uint8)
            mask[1 + shift : 1 + shift + LENGTH, 2:4, 2:4] = 1
            save_nifti(Path(name, f"c{index}.nii.gz"), mask)
    Path("sites.csv").write_text(
        "case,site\n" + "".join(f"c{i},{s}\n" for i, s in enumerate(SITES))
    )


@pytest.mark.parametrize(("excess", "verdict"), [(1e-6, "non_inferior"), (-1e-6, "inferior")])
def test_claim_and_gate_agree_with_student(excess, verdict):
    expected = stats.ttest_1samp(MODEL_DICE - RATER_DICE, 0)
    margin = excess - expected.confidence_interval().low
    settings = [f"comparison.margin={margin}", f"gates=[{{metric: dice, margin: {margin}}}]"]
    result = run_cli(*COMMAND, "--json", *(f"--set={setting}" for setting in settings))
    study = json.loads(result.out)
    claim = study["primary"]
    assert (claim["mean_b"], claim["mean_a"]) == approx((MODEL_DICE.mean(), RATER_DICE))
    assert [*claim["ci95"], claim["p"]] == approx(
        [*expected.confidence_interval(), expected.pvalue]
    )
    assert (claim["verdict"], study["gates"]["passed"]) == (verdict, excess > 0)
    assert result.code == (0 if excess > 0 else 4)


def test_claim_equals_that_of_comparison_and_states_power():
    scores = {"raters": np.full(len(SITES), RATER_DICE), "model": MODEL_DICE}
    results = {name: make_results(values) for name, values in scores.items()}
    (expected,) = segeval.compare(results, {"comparison": {"baseline": "raters"}})["primary"]
    text = " ".join(run_cli(*COMMAND).out.split())
    claim = json.loads(Path("out/agreement.json").read_bytes())["primary"]
    assert claim.pop("ci95") == approx(expected.pop("ci95"))
    assert claim == approx(expected)
    assert text.startswith(
        "Primary endpoint: the model against the raters' mean: Dice is 0.817 against 0.900"
    )
    assert "the observed one needs" not in text  # it is already significant
    assert "the model is inferior. With 80% power, these 8 cases detect" in text


@pytest.mark.usefixtures("blank_charts")
def test_subgroups_have_own_n_interval_and_verdict():
    gates = "gates=[{metric: dice, margin: 0.5, subgroup: site}]"
    result = run_cli(*COMMAND, "--set", "comparison.margin=0.5", "--set", gates, "--report")
    assert result.code == 4 and "in site B could not be checked" in result.out
    first, second = (
        g["primary"] for g in json.loads(Path("out/agreement.json").read_bytes())["subgroups"]
    )
    interval = stats.ttest_1samp(MODEL_DICE[:5] - RATER_DICE, 0).confidence_interval()
    assert (first["n"], first["verdict"], first["ci95"]) == (
        5,
        "non_inferior",
        approx(list(interval)),
    )
    assert (second["n"], second["verdict"], second["ci95"]) == (3, "inconclusive", [None, None])
    rows = csv.DictReader(Path("out/subgroups.csv").read_text("utf-8").splitlines())
    assert [(r["subgroup"], r["value"], r["n"], float(r["mean"])) for r in rows] == [
        ("site", "A", "5", approx(RATER_DICE)),
        ("site", "B", "3", approx(RATER_DICE)),
    ]
    for name in ("report.html", "tables.md"):
        text = Path("out", name).read_text("utf-8")
        assert "site: A" in text and "non-inferior" in text


@pytest.mark.parametrize("structure", ["bar", "*", "macro"])
def test_mistyped_label_is_not_non_inferior(structure):
    gates = [{"metric": "dice", "structure": structure, "margin": 0.1}]
    protocol = {"structures": {"bar": 11}, "empty": {"both": "perfect"}, "gates": gates}
    check = segeval.agreement(list(RATER_SHIFTS), protocol, model="model")["gates"]["checks"][-1]
    assert not check["passed"] and "No reference has" in check["message"]


@pytest.mark.parametrize("both_rule", ["skip", "perfect"])
def test_structure_absent_from_subgroup_is_not_non_inferior(both_rule):
    for name in (*RATER_SHIFTS, "model"):
        for index, site in enumerate(SITES):
            mask = np.zeros((8, 6, 6), np.uint8)
            mask[2:6, 2:4, 2:4] = 1 if site == "A" else 2
            save_nifti(Path(name, f"c{index}.nii.gz"), mask)
    gates = [{"metric": "dice", "structure": "2", "margin": 0.1, "subgroup": "site"}]
    protocol = {"empty": {"both": both_rule}, "gates": gates}
    study = segeval.agreement(list(RATER_SHIFTS), protocol, model="model", manifest="sites.csv")
    check = study["gates"]["checks"][0]
    assert (check["subgroup_value"], check["passed"]) == ("A", False)
    assert "No reference of this subgroup has '2'" in check["message"]


def test_missing_prediction_fails_margin():
    Path("model/c0.nii.gz").unlink()
    result = run_cli(*COMMAND, "--set", "gates=[{metric: dice, margin: 0.9}]")
    assert result.code == 3 and "FAILED 1 unscored case" in result.out


@pytest.mark.parametrize(
    ("primary", "cause"),
    [({"metric": "apl"}, "not among"), ({"structure": "x"}, "no structure 'x'")],
)
def test_unknown_endpoint_is_refused(primary, cause):
    with pytest.raises(segeval.ProtocolError, match=cause):
        segeval.agreement(list(RATER_SHIFTS), {"comparison": {"primary": primary}}, model="model")
