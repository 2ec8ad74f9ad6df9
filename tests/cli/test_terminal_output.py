"""The default table, --verbose, and the merging of findings that share a cause."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

from segeval.cli.main import app
from segeval.cli.terminal import group_by_cause
from segeval.findings import Finding
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    make_affine,
    make_block,
    run_cli,
    run_subprocess,
    save_nifti,
)


def get_row(output, name):
    table = output.split("\n\n")[0]
    (row,) = (line.split()[1:] for line in table.splitlines() if line.startswith(f"{name} "))
    return row


def test_default_table_has_dice_hd95_and_nsd(study):
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli().out
    # A 4×4×4 cube shifted by 1 mm overlaps in 3 of 4 slices, and no distance exceeds 1 mm.
    assert get_row(output, "1") == ["1", "0.750", "1.00", "1.00", "1.00", "1.000"]
    assert "nsd at 2 mm" in output and "iou" not in output and "micro" not in output
    assert output.split("\n\n")[1] == "1 of 1 case scored, 0 missing, 0 in error.\n"
    assert ",iou," in (study.out / "cases.csv").read_text()


def test_listed_metrics_are_shown(study):
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli("--set", "metrics=[iou, hd]").out
    assert get_row(output, "1") == ["1", "0.600", "1.00"]


def test_verbose_shows_all_metrics_and_definitions(study):
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli("--verbose").out
    for text in ("iou", "assd", "micro", "directed percentiles", "face neighbour", "diagonal"):
        assert text in output


def test_changed_definition_is_shown(study):
    output = study.add(CUBE_SHIFTED_X, CUBE).run_cli("--set", "surface.percentile_rule=pooled").out
    assert "both directions pooled" in output and "face neighbour" not in output


@pytest.mark.parametrize("has_miss", [False, True])
def test_penalty_is_explained_only_after_a_miss(study, has_miss):
    study.add(CUBE, CUBE).add(EMPTY if has_miss else CUBE, CUBE, "b")
    output = study.run_cli("--set", "empty.penalty_mm=374").out
    assert ("374 mm" in output, "missed" in output) == (has_miss, has_miss)


def test_trimmed_mean_shows_dropped_case_count(study):
    output = study.add(CUBE, CUBE).add(CUBE_SHIFTED_X, CUBE, "b").run_cli().out
    assert "dropped" in output
    assert get_row(output, "1") == ["2", "0.875", "0.50", "0.50", "0.00", "1", "1.000"]


def test_widest_default_table_fits_100_columns(study, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    far_cube = make_block(np.s_[8:10, 8:10, 8:10], label=2)
    spacing = (900, 900, 900)
    study.add(CUBE + far_cube, CUBE, "a", spacing).add(EMPTY, CUBE + far_cube, "b", spacing)
    study.add(None, CUBE, "c", spacing).add(CUBE, CUBE, "d", spacing)
    structures = "{left_anterior_descending_coronary_artery: 1, b: {reference: 2, tolerance_mm: 3}}"
    output = run_subprocess("run", *study.directories, "--set", f"structures={structures}").stdout
    table_lines = output.split("\n\n")[0].splitlines()
    assert max(map(len, table_lines)) <= 100 and output.count("structure ") == 2  # and one note
    for heading in ("missed", "spurious", "unscored", "trimmed", "nsd at"):
        assert any(heading in line for line in table_lines)


@pytest.mark.parametrize("options", [[], ["--set", "gates=[{metric: dice, min: 0.5}]"]])
def test_unscored_run_prints_cause_and_command_only(study, options):
    for index in range(12):
        study.add(None, CUBE, f"c{index}", spacing=(1, 1, 2))
        save_nifti(study.predictions / f"c{index}.nii.gz", CUBE, make_affine((3, 3, 3 + index)))
    result = study.run_cli(*options)
    output = result.out + result.err
    assert result.code == 3 and len(output.splitlines()) < 10
    assert "─" not in output and "Results are in" not in output
    assert output.count("(bad_input)") == 1 and "12 cases" in output
    assert "Try: " in output and "Set geometry.mismatch" not in output
    assert study.run_cli("--verbose").err.count("(bad_input)") == 12


def test_damaged_reference_is_not_merged_with_damaged_predictions(cohort):
    for path in (cohort.references / "c0.nii.gz", *cohort.predictions.glob("c[12].nii.gz")):
        path.write_bytes(b"damaged")
    errors = [line for line in cohort.run_cli().err.splitlines() if "(bad_input)" in line]
    assert len(errors) == 2 and "2 cases (c1, c2)" in errors[1]


def test_check_names_every_case(cohort):
    for path in cohort.predictions.iterdir():
        path.write_bytes(b"damaged")
    names = ", ".join(f"c{index}" for index in range(8))
    assert f"8 cases ({names})" in run_cli("check", *cohort.directories).err


@given(st.lists(st.tuples(st.sampled_from(["is damaged", "is empty"]), st.integers(0, 5))))
def test_groups_partition_findings_by_cause(causes):
    findings = [
        Finding("error", "bad_input", f"preds/c{index}.nii {cause} at {index}.5 mm", f"c{index}")
        for cause, index in causes
    ]
    groups = group_by_cause(findings)
    assert sorted(finding for group in groups for finding in group) == sorted(findings)
    for group in groups:
        assert len({"damaged" in finding.message for finding in group}) == 1
        assert len({finding.case for finding in group}) == len(group)
    if len(set(causes)) == len(causes):
        assert len(groups) == len({cause for cause, _ in causes})


def test_help_lists_every_command_once_under_its_purpose():
    sections = re.findall(r"^(\w+):\n((?:  .*\n)+)", run_cli("--help").out, re.MULTILINE)[1:]
    assert [purpose for purpose, _ in sections] == ["Score", "Inspect", "Improve", "Decide"]
    names = [name for _, lines in sections for name in re.findall(r"^  (\w+)", lines, re.MULTILINE)]
    assert sorted(names) == sorted(get_command(app).commands)
