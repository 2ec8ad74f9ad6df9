"""Tests that distances and volumes of microscopic structures keep their significant digits."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import segeval
from segeval.aggregation.formatting import format_value
from segeval.analysis.grades import Grades
from segeval.metrics.registry import get_metric
from segeval.report.row_data import build_lesion_columns, build_row_columns
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, run_cli

PIXEL_MM = 0.0002
METRICS = ["hd95", "abs_volume_difference_ml", "lesion_hd95"]


@given(st.floats(-20, 4), st.sampled_from([-1, 1]), st.sampled_from(["hd", "volume_bias_ml"]))
def test_quantity_keeps_two_significant_digits(exponent, sign, name):
    value = sign * 10**exponent
    assert float(format_value(value, get_metric(name))) == approx(value, rel=0.05, abs=0)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, "0.00"), (12.345678, "12.35"), (0.0002, "0.00020"), (8e-15, "8.0e-15")],
)
def test_quantity_format(value, expected):
    assert format_value(value, get_metric("hd")) == expected


@pytest.fixture
def microscopy_results(study):
    for case in "abc":  # one slice of 16 voxels too many
        study.add(CUBE | CUBE_SHIFTED_X, CUBE, case, (PIXEL_MM,) * 3)
    return segeval.run(*study.directories, {"metrics": METRICS}, out=study.out)


def test_outputs_print_micrometre_values(study, microscopy_results):
    run_cli("compare", f"a={study.out}", f"b={study.out}", "--out", "compared")
    tables = Path("compared/tables.md").read_text("utf-8")
    page = segeval.write_report(study.out, pictures=0).read_text("utf-8")
    for text in (str(microscopy_results), tables, page):
        assert "0.00020" in text and "1.3e-13" in text  # 16 × 0.0002³ mm³ = 1.28e-13 ml
    assert "**0.00020 ± 0.00**" in tables


def test_row_table_rounds_no_value_to_zero(microscopy_results):
    grades = Grades.from_results(microscopy_results, microscopy_results.protocol.report)
    rows, lesions = (
        build_row_columns(microscopy_results, grades),
        build_lesion_columns(microscopy_results),
    )
    for column, expected in (
        (rows["hd95 (mm)"], PIXEL_MM),
        (rows["ref_volume_ml"], 64 * PIXEL_MM**3 / 1000),
        (lesions["volume_ml"], 64 * PIXEL_MM**3 / 1000),
        (lesions["x_mm"], 3.5 * PIXEL_MM),
    ):
        assert np.round(column.values.flat[0], column.decimals) == approx(expected, rel=0.05, abs=0)
