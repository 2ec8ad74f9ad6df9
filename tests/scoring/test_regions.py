"""Scoring restricted to a region and to annotated structures."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segeval
from tests.support.exports import MANUAL, get_counts, make_box, write_patient
from tests.support.helpers import (
    CUBE,
    CUBE_SHIFTED_X,
    EMPTY,
    Study,
    join_messages,
    make_block,
    run_cli,
    save_nifti,
)
from tests.support.try_lines import run_with_fixes, save_array
from tests.support.writers import AFFINE, REFERENCE, WRITERS


@settings(max_examples=15)
@given(st.integers(0, 1 << 30))
def test_region_equals_ignoring_outside(tmp_path_factory, seed):
    prediction, reference, region = np.random.default_rng(seed).random((3, 6, 7, 5)) < 0.6
    prediction, reference = prediction.astype(np.uint8), reference.astype(np.uint8)
    root = tmp_path_factory.mktemp("region")
    protocol = {"structures": [1], "metrics": ["dice", "specificity", "hd95", "assd"]}
    # The region's file is stored with a different orientation.
    save_nifti(
        root / "regions/a.nii.gz",
        region[::-1] * np.uint8(255),
        np.diag([-1.0, 1, 1, 1]) + np.eye(4, k=3) * 5,
    )
    study = Study(root / "plain").add(prediction, reference)
    (row,) = segeval.run(*study.directories, protocol, regions=root / "regions").rows
    ignoring = Study(root / "ignoring").add(
        prediction, np.where(region, reference, 9).astype(np.uint8)
    )
    assert row == ignoring.row(**protocol, ignore_label=9)
    assert row["tp"] == (prediction & reference & region).sum()
    assert row["specificity"] == pytest.approx(1 - prediction[region & (reference == 0)].mean())


def test_named_roi_as_region():
    write_patient("refs/p1", {"cord": MANUAL, "BODY": make_box(range(12), x=0, width=7)})
    write_patient("preds/p1", {"cord": make_box(range(2, 6), width=9)})
    protocol = {"structures": ["cord"], "region": "body"}
    assert get_counts(segeval.run("preds", "refs", protocol)) == [(64, 16, 0)]
    results = segeval.run("preds", "refs", protocol | {"region": "External"})
    assert "no External" in join_messages(results, "bad_input") and not results.complete


def test_retina_field_of_view():
    vessels = make_block(np.s_[2:6, 2:4], (12, 10), 255)
    for case in ("01", "02"):
        save_array(f"refs/{case}_manual1.gif", vessels)
        save_array(f"preds/{case}.png", vessels | make_block(np.s_[:, 6:], (12, 10), 255))
        save_array(f"fov/{case}_test_mask.gif", make_block(np.s_[:, :7], (12, 10), 255))
    assert (
        get_counts(run_with_fixes("preds", "refs", "--regions", "fov"), "255") == [(8, 12, 0)] * 2
    )
    save_array("fov/02_test_mask.gif", make_block(np.s_[:, :6], (12, 10), 255))
    assert get_counts(run_with_fixes("preds", "refs", "--regions", "fov"), "255") == [
        (8, 12, 0),
        (8, 0, 0),
    ]
    rerun = run_cli(
        "run", "preds", "refs", "--config", "segeval-results/protocol.yaml", "--out", "b"
    )
    assert rerun.code == 2 and "--regions" in rerun.err
    Path("fov/02_test_mask.gif").unlink()
    assert "no mask for" in run_cli("run", "preds", "refs", "--regions", "fov").err


@pytest.mark.parametrize(("region", "cause"), [(EMPTY, "is empty"), (CUBE[:, :, ::2], "grid")])
def test_invalid_region_is_error(study, region, cause):
    save_nifti(study.root / "regions/a.nii.gz", region, np.diag([1.0, 1, 12 / region.shape[2], 1]))
    results = segeval.run(
        *study.add(CUBE_SHIFTED_X, CUBE).directories, regions=study.root / "regions"
    )
    assert cause in join_messages(results, "bad_input")


@pytest.mark.parametrize("name", WRITERS)
def test_empty_reference_as_unannotated_in_every_format(study, name):
    for case, reference in (("a", REFERENCE), ("b", REFERENCE * (REFERENCE == 1))):
        WRITERS[name](study.references / case, reference)
        save_nifti(study.predictions / f"{case}.nii.gz", REFERENCE, AFFINE)
    results = study.run(structures={"liver": 1, "Kidney L": 2}, empty={"reference": "skip"})
    assert [(row["case"], row["structure"]) for row in results.rows if row["status"] != "ok"] == [
        ("b", "Kidney L")
    ]
    assert get_counts(results, "Kidney L")[1] == (None, None, None)
    assert results.summary["macro"]["dice"] == 1


@pytest.mark.parametrize(
    ("protocol", "is_reported"),
    [
        ({"region": 9}, True),
        ({"region": 9, "structures": {"organ": 1}}, True),
        ({"region": [9, 1], "structures": {"organ": 1}}, False),
        ({"region": 9, "structures": {"body": 9}}, False),
        ({"region": 9, "ignore_label": 1}, False),
    ],
)
def test_label_enclosed_by_region_label_is_reported(study, protocol, is_reported):
    labels = np.where(CUBE, 1, 9).astype(np.uint8)
    message = join_messages(study.add(labels, labels).run(**protocol), "outside_region")
    assert ("region excludes, so they score as empty: 1." in message) == is_reported
