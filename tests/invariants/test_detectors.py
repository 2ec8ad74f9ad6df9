"""Tests of the invariants of input detection, for every entry of `DETECTORS`."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.api import runs
from segeval.autoconfig import cohorts, detectors
from segeval.autoconfig.decision import Source
from segeval.protocol.loading import WithSettings
from segeval.protocol.parts import flatten_keys
from segeval.section import Part
from tests.support.scenarios import SCENARIOS, Scenario, SharedExport, make_label_maps
from tests.support.strategies import seeds

CASE_NAMES = [f"c{index:02}" for index in range(12)]
FILE_SCENARIOS = [name for name, scenario in SCENARIOS.items() if isinstance(scenario, Scenario)]
FAST_PROTOCOL = {"aggregate": {"bootstrap_draws": 100}}


def list_case_names(scenario_name):
    """Return all `CASE_NAMES` if one file has another encoding, and four for a uniform cohort."""
    return CASE_NAMES if scenario_name.startswith("one_") else CASE_NAMES[:4]


def run_scenario(root, scenario, predictions=None, **options):
    references = Path(root, "data/refs")
    default = references if isinstance(scenario, SharedExport) else Path(root, "preds")
    protocol = FAST_PROTOCOL | scenario.protocol
    return segeval.run(predictions or default, references, protocol, jobs=1, cache=False, **options)


def get_dice_by_case(results):
    dice = {}
    for row in results.rows:
        dice.setdefault(row["case"].partition("_frame")[0], []).append(row["dice"])
    return {case: approx(sorted(values)) for case, values in dice.items()}


def get_reference_settings(results):
    """Return what only the references determine: protocol keys, averaged structures and fingerprints."""
    provenance = results.statistics.provenance
    row_names = {
        name: provenance.structure_rows.get(name, name) for name in results.table.structures
    }
    averaged = {
        row_names[name]
        for name, structure in results.statistics.structures.items()
        if structure.in_macro
    }
    return flatten_keys(results.protocol, Part.TEST), averaged, provenance.reference_fingerprints


@pytest.fixture
def decisions(monkeypatch):
    """A list that receives `(detector, source, decision, previous resolution)` for each decision."""
    records = []

    def wrap(detect):
        def detect_and_record(files, resolution):
            if decision := detect(files, resolution):
                records.append((detect, files.source, decision, resolution))
            return decision

        return detect_and_record

    wrapped = tuple((wrap(detect), sources) for detect, sources in detectors.DETECTORS)
    monkeypatch.setattr(detectors, "DETECTORS", wrapped)
    return records


ALL_DETECTORS = [detect for detect, _ in detectors.DETECTORS]


def test_detectors_have_scenarios_and_model_detectors_keep_test_keys(decisions):
    for name, scenario in SCENARIOS.items():
        scenario.write(name, CASE_NAMES[-2:] if name.startswith("model") else CASE_NAMES, seed=0)
        run_scenario(name, scenario)
    active = {
        detect
        for detect, _, decision, _ in decisions
        if decision.settings or decision.facts or decision.evidence
    }
    validators = {detect for detect in ALL_DETECTORS if detect.__name__.startswith("require_")}
    assert set(ALL_DETECTORS) - active - validators == set()
    for detect, source, decision, before in decisions:
        if source == Source.MODEL:
            after = before.apply(decision)
            assert flatten_keys(after.protocol, Part.TEST) == flatten_keys(
                before.protocol, Part.TEST
            ), detect


@pytest.mark.parametrize("scenario_name", SCENARIOS)
@settings(max_examples=3)
@given(seed=seeds, case_names=st.permutations(CASE_NAMES))
def test_results_are_independent_of_sample_and_order(
    tmp_path_factory, scenario_name, seed, case_names
):
    root, scenario = tmp_path_factory.mktemp(scenario_name), SCENARIOS[scenario_name]
    expected = scenario.write(
        root, case_names[:2] if scenario_name.startswith("model") else case_names, seed
    )
    sampled = run_scenario(root, scenario)
    assert sampled.is_success and get_dice_by_case(sampled) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "resolve_from_sample", cohorts.resolve_from_all_files)
        exhaustive = run_scenario(root, scenario)
    assert (sampled.rows, sampled.summary) == (exhaustive.rows, exhaustive.summary)


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name.startswith("one_")])
def test_previous_results_are_valid_baseline(name):
    gates = {"gates": {"metric": "dice", "max_worsening": 0}}
    scenario = replace(SCENARIOS[name], protocol=SCENARIOS[name].protocol | gates)
    scenario.write(".", [CASE_NAMES[0], *CASE_NAMES[2:], CASE_NAMES[1]], seed=4)
    baseline = run_scenario(".", scenario, gates=False)
    assert run_scenario(".", scenario, baseline=baseline).statistics.gates.passed


@pytest.mark.parametrize("scenario_name", FILE_SCENARIOS)
@settings(max_examples=2)
@given(seed=seeds)
def test_mixed_encoding_is_order_independent_and_fixes_work(tmp_path_factory, scenario_name, seed):
    """One file of a random side has another scenario's encoding, at either end of the cohort."""
    rng, scenario, outcomes = np.random.default_rng(seed), SCENARIOS[scenario_name], []
    side = rng.choice(["references", "predictions"])
    odd_writer = getattr(SCENARIOS[rng.choice(FILE_SCENARIOS)], side)[-1]
    usual_writer = getattr(scenario, side)[0]
    mixed_scenario = replace(
        scenario, **{side: [odd_writer, *[usual_writer] * (len(CASE_NAMES) - 1)]}
    )
    for case_names in (CASE_NAMES, [CASE_NAMES[-2], CASE_NAMES[-1], *CASE_NAMES[:-2]]):
        mixed_scenario.write(root := tmp_path_factory.mktemp(scenario_name), case_names, seed)
        try:
            results = run_scenario(root, mixed_scenario)
        except segeval.UsageError:
            outcomes.append("refused")
            continue
        rows = [
            row | {"case": case_names.index(row["case"][:3]), "patient": None}
            for row in results.rows
        ]
        outcomes.append((sorted(map(str, rows)), results.is_success))
        assert "internal_error" not in {finding.code for finding in results.findings}
        for fix in (fix for fix in results.fixes if not fix.sides):
            protocol = WithSettings(FAST_PROTOCOL | mixed_scenario.protocol, fix.settings)
            fixed_results = segeval.run(root / "preds", root / "data/refs", protocol, jobs=1)
            assert fix not in fixed_results.fixes and fixed_results.findings != results.findings
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("name", SCENARIOS)
def test_resolved_protocol_reproduces_rows(name):
    scenario = SCENARIOS[name]
    scenario.write(".", CASE_NAMES[-3:], seed=1)
    results = run_scenario(".", scenario, out="out")
    locations = results.locations
    rerun = segeval.run(locations.predictions, locations.references, "out/protocol.yaml", jobs=1)
    assert rerun.rows == results.rows


@pytest.mark.parametrize("scenario_name", FILE_SCENARIOS)
@settings(max_examples=2)
@given(seed=seeds, other_names=st.lists(st.sampled_from(FILE_SCENARIOS), min_size=3, max_size=3))
def test_predictions_do_not_change_reference_settings(
    tmp_path_factory, scenario_name, seed, other_names
):
    """Other models have another encoding, a suffix, and a random subset of the cases."""
    root, scenario = tmp_path_factory.mktemp(scenario_name), SCENARIOS[scenario_name]
    case_names = list_case_names(scenario_name)
    scenario.write(root, case_names, seed)
    expected, rng = (
        get_reference_settings(run_scenario(root, scenario)),
        np.random.default_rng(seed),
    )
    models = {"usual": root / "preds"}
    for index, other_name in enumerate(other_names):
        other_scenario, directory = SCENARIOS[other_name], root / f"models/model{index}"
        for case in rng.choice(case_names, 3, replace=False):
            prediction, _ = make_label_maps(rng, other_scenario.label_count)
            other_scenario.predictions[-1](f"{directory}/{case}_pred", prediction)
        try:
            assert get_reference_settings(run_scenario(root, scenario, directory)) == expected
        except segeval.UsageError:  # a rejected model has no results to compare
            continue
        models[f"model{index}"] = directory
    results_by_model = run_scenario(root, scenario, models)
    assert [get_reference_settings(results) for results in results_by_model.values()] == [
        expected
    ] * len(models)


# An array has no sidecar, palette, colours or names, and has explicit axes.
ONLY_FOR_FILES = (
    "colours white_background nearest_colours one_other_palette arrays slices frames organ_files "
    "segments sidecar_tables header_tables model_dataset nnunet_regions declared_probabilities"
)


@pytest.mark.parametrize(
    "name", [name for name in FILE_SCENARIOS if name not in ONLY_FOR_FILES.split()]
)
def test_arrays_are_resolved_like_files(name):
    def load_array(path):
        is_png = path.suffix == ".png"
        return np.asarray(PIL.Image.open(path)).T if is_png else np.asarray(nib.load(path).dataobj)

    scenario = SCENARIOS[name]
    scenario.write(".", list_case_names(name), seed=2)
    expected, evaluator = (
        run_scenario(".", scenario),
        segeval.Evaluator(FAST_PROTOCOL | scenario.protocol),
    )
    for case, paths in expected.locations.files.items():
        sides = [load_array(Path(paths[side])) for side in ("prediction", "reference")]
        spacing = expected.statistics.provenance.grids[case].spacing[: sides[0].ndim]
        evaluator.update(*sides, spacing, names=case)
    assert evaluator.compute().rows == [approx(row) for row in expected.rows]


# A rater supplies masks on the reference grid, never probabilities.
ONLY_FOR_MODELS = (
    "float_probabilities one_float_prediction grey_probabilities one_grey_prediction arrays "
    "declared_probabilities soft_references nearest_colours nnunet_regions labels_without_confidence"
)


@pytest.mark.parametrize(
    "name", [name for name in FILE_SCENARIOS if name not in ONLY_FOR_MODELS.split()]
)
def test_raters_are_resolved_like_models(name):
    """The rater has the references' masks in the predictions' encoding, and so changes no Dice."""
    scenario = SCENARIOS[name]
    expected = scenario.write(".", list_case_names(name), seed=3)
    rng = np.random.default_rng(3)
    for index, case in enumerate(list_case_names(name)):
        _, reference = make_label_maps(rng, scenario.label_count)
        scenario.predictions[index % len(scenario.predictions)](f"other/rater/{case}", reference)
    results = run_scenario(".", scenario, raters=["other/rater"], out="out")
    assert results.is_success and get_dice_by_case(results) == expected
    assert segeval.error_maps(segeval.load_results("out"), results.table.cases[-1], "maps")
    agreement = segeval.agreement(
        ["data/refs", "other/rater"], FAST_PROTOCOL | scenario.protocol, jobs=1
    )
    assert {row["mean"] for row in agreement["ceiling"] if row["metric"] == "dice"} == {1}
