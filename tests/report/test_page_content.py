"""Tests of what the reports state about incomplete runs, volumes and comparisons."""

import numpy as np
import pytest

import segeval
from segeval.analysis.grades import Grades
from segeval.report import run_charts
from segeval.report.study_pages import build_comparison_page
from segeval.results.studies import Comparison
from segeval.storage.codec import decode_document
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, make_block, make_results

pytestmark = pytest.mark.usefixtures("blank_charts")


def build_page(means, **comparison):
    """Return the comparison page's model for a model per entry of `means` (name → mean Dice)."""
    rng = np.random.default_rng(0)
    models = {name: make_results(rng.normal(mean, 0.002, (8, 2))) for name, mean in means.items()}
    document = segeval.compare(models, {"comparison": comparison})
    return build_comparison_page(decode_document(Comparison, document))


def get_section(page, title):
    return next(section for section in page.sections if section.title == title)


def test_incomplete_run_explains_penalties(study, open_report):
    study.add(CUBE, CUBE).add(CUBE_SHIFTED_X, CUBE, "b").add(None, CUBE, "lost")
    results = study.run(metrics=["dice", "hd95", "nsd", "lesion_f1", "lesion_fp"])
    page = open_report(segeval.write_report(results, out="r.html", pictures=0))
    assert "∞" in page.inner_text("#headline")
    further = page.inner_text("section:has(h2:text('Further metrics'))")
    assert f"{CUBE.size / 3:.2f}" in further and "number of voxels" in further
    cells = page.locator("section:has(h2:text('Scored cases only')) td").all_inner_texts()
    assert (cells[1], cells[-1]) == ("0.875 (n=2)", "0.00 (n=2)")


def test_left_out_cases_are_named(study, open_report):
    names = [f"absent_{index}" for index in range(10)]
    for name in names:
        study.add(None, CUBE, name)
    study.add(CUBE, CUBE).run_cli("--set", "cases.only=predicted")
    page = open_report(segeval.write_report(study.out, pictures=0))
    assert "absent_0" in page.inner_text("#verdict")
    assert page.text_content("#left-out-cases p").split(", ") == names


def test_volume_plots_and_table_use_same_cases(study):
    study.add(CUBE, CUBE).add(CUBE_SHIFTED_X, CUBE, "b")
    results = study.add(EMPTY, CUBE, "c").add(CUBE, EMPTY, "d").add(EMPTY, EMPTY, "e").run()
    charts = [
        *run_charts.plot_bland_altman(results, 1),
        run_charts.plot_volume_agreement(results, results.protocol.report),
    ]
    point_counts = [
        sum(len(line.get_xdata()) for line in axes.lines if line.get_linestyle() == "None")
        for chart in charts
        for axes in chart.figure.axes
    ]
    assert point_counts == [2, 2] and run_charts.compute_volume_biases(results)[0].n == 2


def test_size_classes_share_axes(study):
    block = 2 * make_block(np.s_[8:11, 8:11, 8:11])
    study.add(CUBE + np.roll(block, 1, 0), CUBE + block)
    results = study.run(report={"kinds": {"1": "large"}})
    rules = results.protocol.report
    large, small = (
        chart.figure.axes[0]
        for chart in run_charts.plot_dice_against_hd95(
            results, Grades.from_results(results, rules), rules
        )
    )
    assert large.axis() == small.axis()


def test_distribution_pages_share_axis():
    results = make_results(np.linspace(0.1, 0.9, 50)[None])
    grades = Grades.from_results(results, results.protocol.report)
    first, second = run_charts.plot_distributions(results, grades, "dice")
    assert first.figure.axes[0].get_xlim() == second.figure.axes[0].get_xlim()


def test_differences_have_one_direction_and_axis():
    page = build_page({"a": 0.7, "b": 0.9, "c": 0.8, "d": 0.6})
    section = get_section(page, "Paired differences")
    assert {row[0] for row in section.tables[0].rows} == {"b − a", "b − c", "b − d"}
    assert not any(row[4].startswith("-") for row in section.tables[0].rows)
    assert len({chart.figure.axes[0].get_xlim() for chart in section.charts}) == 1


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        ({}, "b against c"),
        ({"baseline": "c"}, "b against c"),
        ({"baseline": "a"}, "To test it against the runner-up, c,"),
    ],
)
def test_headline_compares_winner_with_runner_up(comparison, expected):
    page = build_page({"a": 0.7, "b": 0.9, "c": 0.8}, **comparison)
    assert expected in " ".join(page.extras["headline"])


def test_many_models_get_collapsed_charts_and_one_row_each():
    page = build_page({f"epoch_{epoch}": 0.5 + epoch / 50 for epoch in range(12)})
    collapsed_titles = [section.title for section in page.sections if section.has_collapsed_charts]
    assert collapsed_titles == ["Ranking", "Distributions"]
    names = [row[0] for row in get_section(page, "Scores").tables[0].rows]
    assert names == ["n", *(f"epoch_{epoch}" for epoch in reversed(range(12)))]
