"""Tests that comparisons show the models' `metadata`."""

import csv
import json
import re
from pathlib import Path
from unittest import mock

import pytest

from segeval.report import study_charts
from tests.support.helpers import make_results, run_cli


@pytest.mark.usefixtures("blank_charts")
def test_comparison_shows_metadata_and_orders_chart_by_epoch():
    for name, dice, metadata in (
        ("best", 0.9, {"epoch": 100, "commit": "0123456"}),
        ("first", 0.5, {"epoch": 5, "commit": "1e10", "note": "=<b>[red]"}),
        ("middle", 0.7, {"epoch": 40}),
    ):
        make_results([dice] * 6, metadata=metadata).save(name)
    with mock.patch.object(study_charts, "plot_lines", wraps=study_charts.plot_lines) as plot_lines:
        result = run_cli("compare", "best", "first", "middle", "--out", "study", "--report")
    assert result.code == 0, result.err
    assert re.search(r"first +5 +1e10 +=<b>\[red]\nmiddle +40 *\nbest +100 +0123456", result.out)
    axes, epochs, lines = plot_lines.call_args.args
    assert (axes.get_xlabel(), epochs) == ("epoch", [5, 40, 100])
    assert lines["macro"] == pytest.approx([0.5, 0.7, 0.9])
    comparison = json.loads(Path("study/comparison.json").read_bytes())
    assert comparison["metadata"]["best"] == {"epoch": "100", "commit": "0123456"}
    assert "metadata" not in comparison["protocol"]
    rows = csv.DictReader(Path("study/leaderboard.csv").read_text().splitlines())
    assert [(row["model"], row["metadata.epoch"], row["metadata.note"]) for row in rows] == [
        ("best", "100", ""),
        ("middle", "40", ""),
        ("first", "5", "'=<b>[red]"),
    ]
    page = Path("study/report.html").read_text("utf-8")
    assert "0123456" in page and "=&lt;b&gt;[red]" in page
