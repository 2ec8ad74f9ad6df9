"""Tests of the protocol's `metadata` section."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segeval
from segeval.analysis.checkpoints import merge_metadata, parse_metadata_numbers
from segeval.protocol.loading import WithSettings
from segeval.protocol.yaml_text import format_yaml, parse_yaml
from tests.support.helpers import CUBE, CUBE_SHIFTED_X


def load_metadata(*settings, source=None):
    return segeval.load_protocol(WithSettings(source, settings)).metadata


@pytest.mark.parametrize(
    "text", ["0123456", "1e10", "1234567", "0x1f", "1_000", "1.10", "null", "true", "2026-01-02"]
)
def test_value_is_kept_as_typed(text):
    Path("protocol.yaml").write_text(f"metadata:\n  commit: {text}\n")
    assert load_metadata(source="protocol.yaml") == {"commit": text}
    assert load_metadata(f"metadata.commit={text}") == {"commit": text}
    assert load_metadata(f"metadata={{commit: {text}}}") == {"commit": text}


@given(st.text("019e.:#*&!'\"[]{}=-%@äx ", max_size=12).map(str.strip))
def test_any_line_survives_setting_and_yaml(text):
    protocol = segeval.load_protocol(WithSettings(None, [f"metadata.git.subject={text}"]))
    assert protocol.metadata == {"git.subject": text}
    document = parse_yaml(format_yaml(protocol.to_dict()).encode(), "protocol")
    assert load_metadata(source=document) == {"git.subject": text}


def test_settings_extend_python_values():
    source = {"metadata": {"epoch": np.int64(3), "lr": 0.5, "seed": 1}}
    assert load_metadata("metadata.seed=2", source=source) == {
        "epoch": "3",
        "lr": "0.5",
        "seed": "2",
    }
    assert load_metadata("metadata=", source=source) == {}


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("metadata=40", "--set metadata: should hold indented 'key: value' lines"),
        ("metadata={git: {commit: a}}", "should be one text or number"),
        ("metadata.note=a\nb", "--set metadata.note: should be one line"),
        ("metadata.note=\x1b[2J", "should be one line"),
        ("metadata.note=\udcff", "should be one line"),
        ("metadata.note=" + "a" * 1001, "at most 1,000"),
        ("metadata.my key=1", "'my key' is not a valid key"),
        ("metadata=" + json.dumps(dict.fromkeys(range(101), 1)), "has 101 keys"),
    ],
    ids=["scalar", "nested", "newline", "escape", "surrogate", "long", "key", "count"],
)
def test_invalid_metadata_names_cause(setting, expected_message):
    with pytest.raises(segeval.ProtocolError, match=expected_message):
        load_metadata(setting)


def test_metadata_is_stored_and_changes_nothing_else(study, monkeypatch):
    study.add(CUBE_SHIFTED_X, CUBE)
    expected = json.loads(study.run_cli("--json").out)
    protocol_text = (study.out / "protocol.yaml").read_text()
    monkeypatch.setattr("segeval.execution.case_scoring.score_aligned_cases", scorer := mock.Mock())
    assert study.run_cli("--set", "metadata.commit=0123456").code == 0
    assert not any(call.args[0] for call in scorer.call_args_list)  # the case was resumed
    assert segeval.load_results(study.out).protocol.metadata == {"commit": "0123456"}
    summary = json.loads((study.out / "summary.json").read_bytes())
    assert summary["protocol"].pop("metadata") == {"commit": "0123456"}
    assert summary == expected
    assert (study.out / "protocol.yaml").read_text() == protocol_text


def test_runs_of_one_model_join_distinct_values():
    runs = [{"seed": "1", "commit": "a"}, {"seed": "2", "commit": "a", "host": "b"}]
    assert merge_metadata(runs) == {"seed": "1, 2", "commit": "a", "host": "b"}


@pytest.mark.parametrize(
    ("first", "second", "expected_key"),
    [
        ({"epoch": "100"}, {"Epoch": "020"}, "epoch"),
        ({"epoch": "1", "step": "1e2"}, {"epoch": "1", "step": "20"}, "step"),
        ({"epoch": "100"}, {}, None),
        ({"epoch": "100"}, {"epoch": "best"}, None),
        ({"epoch": "100"}, {"epoch": "nan"}, None),
        ({"seed": "100"}, {"seed": "20"}, None),
    ],
)
def test_distinct_epochs_or_steps_order_models(first, second, expected_key):
    key, numbers = parse_metadata_numbers({"a": first, "b": second})
    assert key == (expected_key or "checkpoint")
    assert list(numbers.items()) == ([("b", 20), ("a", 100)] if expected_key else [])
