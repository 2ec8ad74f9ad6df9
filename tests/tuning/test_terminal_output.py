"""Tests of the sentences that `tune` prints, and of the layout of the error types' chart."""

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from segeval.api.diagnoses import compute_error_summary
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, run_cli


def run_tune(study, *options):
    result = run_cli("tune", *study.directories, "--out", study.out, *options)
    assert result.code == 0, result.err
    return " ".join((result.out + result.err).split())


@pytest.mark.parametrize(
    ("patient_count", "options", "expected"),
    [
        (1, [], "to 0.750. That is over 1 patient in 1 fold."),
        (4, [], "needs at least 5 patients"),
        (4, ["--nnunet"], "No post-processing step helps"),
        (5, [], "No post-processing step helps"),
        (5, [], "Unchanged and not listed: 1 structure."),
    ],
)
def test_tune_explains_a_protocol_without_steps(study, patient_count, options, expected):
    for index in range(patient_count):
        study.add(CUBE_SHIFTED_X, CUBE, f"case{index}")
    assert expected in run_tune(study, *options)


def test_tune_says_that_the_protocol_needs_probabilities(study):
    foreground = np.where(CUBE, 0.9, 0.6 * CUBE_SHIFTED_X).astype(np.float32)
    for index in range(6):
        study.add((foreground > 0.5).astype(np.uint8), CUBE, f"case{index}")
        probabilities = np.stack([1 - foreground.T, foreground.T])
        np.savez(study.predictions / f"case{index}.npz", probabilities=probabilities)
    assert "--save_probabilities" in run_tune(study)


def test_error_type_legend_is_inside_the_figure(study):
    study.add(CUBE_SHIFTED_X, CUBE).run_cli()
    from segeval.report.feature_charts import plot_error_costs

    charts = list(plot_error_costs(compute_error_summary(study.out, None, 1, None)))
    assert len(charts) == 2
    for chart in charts:
        FigureCanvasAgg(chart.figure).draw()
        extent = chart.figure.legends[0].get_window_extent()
        assert extent.x0 >= 0 and extent.x1 <= chart.figure.bbox.x1
