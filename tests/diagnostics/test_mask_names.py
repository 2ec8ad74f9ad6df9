"""The table that maps mask names to structures, and aliases."""

import csv
from pathlib import Path

import pytest

import segeval
from segeval.diagnostics.mask_names import are_names_similar
from tests.support.exports import AUTOMATIC, MANUAL, get_counts, make_box, write_patient
from tests.support.helpers import run_cli
from tests.support.try_lines import approx_dice, run_with_fixes


@pytest.fixture
def differently_spelled_rois():
    for name, spelling in (("p1", "Parotid_L"), ("p2", "Lt Parotid"), ("p3", "Parotid_L")):
        write_patient(f"refs/{name}", {spelling: MANUAL, "Parotid_R": MANUAL})
        write_patient(f"preds/{name}", {"parotid l": AUTOMATIC, "Parotid_R": MANUAL})


@pytest.mark.parametrize("options", [(), ("--set", "structures=[Parotid_L, Parotid_R]")])
def test_similar_name_is_reported_and_suggestion_scores_it(differently_spelled_rois, options):
    assert "– (Lt Parotid?)" in run_cli("check", "preds", "refs", *options).out
    run_cli("run", "preds", "refs", *options)
    rows = list(csv.reader(Path("segeval-results/matching.csv").read_text().splitlines()))
    assert ["p1", "Parotid_L", "Parotid_L", "parotid l", "", ""] in rows
    assert ["p2", "Parotid_L", "", "parotid l", "Lt Parotid", ""] in rows
    assert approx_dice(run_with_fixes("preds", "refs", *options, steps=1)) == [0.75, 1] * 3


def test_init_generates_aliases(differently_spelled_rois):
    assert run_cli("init", "refs").code == 0
    assert (
        approx_dice(run_with_fixes("preds", "refs", "--config", "protocol.yaml")) == [0.75, 1] * 3
    )


def test_aliases_combine_as_union_or_first():
    write_patient("refs/p1", {"old": make_box([8]), "cord": MANUAL})
    write_patient("refs/p2", {"old": make_box([8])})
    for name in ("p1", "p2"):
        write_patient(f"preds/{name}", {"cord": MANUAL})
    for combine, expected_missed in (("union", 16), ("first", 0)):
        structures = {"cord": {"reference": ["cord", "old"], "combine": combine}}
        results = segeval.run("preds", "refs", {"structures": structures})
        assert get_counts(results) == [(64, 0, expected_missed), (0, 64, 16)]


@pytest.mark.parametrize(
    "names",
    ["Lt Parotid/Parotid_L", "L_ParotidGland/parotid left", "Oesophagus/Esophagus", "Cord/SpinalCord",
     "FemoralHead (Left)/Femur_Head_L", "Mandibel/Mandible"],
)  # fmt: skip
def test_similar_names(names):
    assert are_names_similar(*names.split("/"))


@pytest.mark.parametrize(
    "names",
    ["Parotid_L/Parotid_R", "Parotid/Parotid_L", "SpinalCord/SpinalCord_PRV", "PTV60/PTV66", "CTV/GTV",
     "SpinalCord/SpinalCanal", "Ilium/Ileum",
     "LN_Neck_II_L/LN_Neck_III_L", "LN_Neck_IIA/LN_Neck_IIB", "Level IIa/Level IIb",
     "Ureter/Urethra", "rib_left_1/rib_left_11"],
)  # fmt: skip
def test_different_structures_are_not_similar(names):
    assert not are_names_similar(*names.split("/"))


def test_init_detects_model_masks_among_references():
    write_patient("all/p1", {"cord": MANUAL, "cord_AI": AUTOMATIC})
    assert run_cli("init", "all").code == 0
    assert approx_dice(run_with_fixes("all", "all", "--config", "protocol.yaml")) == [0.75]
