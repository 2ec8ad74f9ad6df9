"""`explain`: reproducing other tools' values and tracing published values to definitions."""

import pytest
from pytest import approx

import segeval
from tests.support.challenge_cases import load_recorded, write_cohort
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, make_surface_example, run_cli


@pytest.fixture
def example_directories(study):
    prediction, reference, spacing = make_surface_example()
    return study.add(prediction, reference, spacing=spacing).directories


def test_tools_have_recorded_values_and_causes(example_directories):
    tools = {
        tool["tool"]: tool
        for tool in segeval.explain(*example_directories, {"surface": {"tolerance_mm": 1.5}})[
            "tools"
        ]
    }
    examples = load_recorded("examples")
    for name, key, mean in [
        ("MONAI 1.6", "monai", "asd_pred_to_ref"),
        ("MedPy 0.4", "medpy", "masd"),
        ("DeepMind", "deepmind", "masd"),
        ("seg-metrics", "seg_metrics", "assd"),
        ("mikan-rs", "mikan", "assd"),
        ("SimpleITK", "simpleitk", "assd"),
        ("DisTorch", "distorch", "assd"),
        ("MeshMetrics (approx.)", "meshmetrics", "assd"),
    ]:
        values = [examples[key].get(metric) for metric in ("hd", "hd95", mean, "nsd")]
        margin = {"rel": 0.01} if "approx" in name else {"abs": 2e-6}
        assert list(tools[name]["values"].values())[1:] == approx(values, **margin), name
    (cause,) = tools["MedPy 0.5"]["causes"]
    assert (cause["key"], list(cause["changes"])) == ("percentile_rule", ["hd95"])


def test_synapse_values_are_traced_to_transunet(tmp_path):
    official_values = load_recorded("synapse")["cohort"]["macro"]
    expect = [f"{name}={value:.6f}" for name, value in official_values.items()]
    explanation = segeval.explain(
        *write_cohort("synapse", tmp_path), {"structures": "1-8"}, expect=expect
    )
    assert {name: explanation["tools"][-1]["values"][name] for name in official_values} == approx(
        official_values
    )
    for expected in explanation["expected"]:
        assert "TransUNet (Synapse)" in expected["definitions"][0]["tools"]


@pytest.mark.parametrize(
    ("expect", "choices"),
    [
        ("hd95=7.77", {"percentile_rule": "pooled"}),
        ("HD95 = 7.483", {"percentile_rule": "pooled", "spacing": "reversed"}),
        ("hd95=6.928", {"percentile_rule": "pooled", "spacing": "voxel"}),
        ("assd=1.7739", {"mean_distance": "masd"}),
        ("nsd=71.84", {"method": "surfel", "tolerance": 1.5}),
    ],
)
def test_published_value_is_traced(example_directories, expect, choices):
    expected = segeval.explain(*example_directories, expect=expect)["expected"]
    assert expected["matched"]
    assert choices in [definition["choices"] for definition in expected["definitions"]]


@pytest.mark.parametrize(
    ("published_value", "expected_message"),
    [("1.000", "misses dropped"), ("0.667", "misses scored 0")],
)
def test_mishandled_misses_are_traced(study, published_value, expected_message):
    study.add(CUBE_SHIFTED_X, CUBE).add(CUBE_SHIFTED_X, CUBE, "b").add(EMPTY, CUBE, "c")
    assert (
        expected_message
        in run_cli("explain", *study.directories, "--expect", f"hd95={published_value}").out
    )


def test_explain_command(example_directories):
    assert (
        "As in: MedPy 0.5" in run_cli("explain", *example_directories, "--expect", "hd95=7.77").out
    )
    assert (
        "Nothing gives hd95 = 55.5"
        in run_cli("explain", *example_directories, "--expect", "hd95=55.5").out
    )
    for option, value in [
        ("--expect", "hd95"),
        ("--expect", "foo=1"),
        ("--expect", "hd=nan"),
        ("--structure", "x"),
    ]:
        assert run_cli("explain", *example_directories, option, value).code == 2
