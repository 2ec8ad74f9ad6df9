"""Slice extents: scoring only the annotated slices equals ignoring the other slices."""

import numpy as np
import pytest

import segeval
from tests.support.cohorts import METRICS, SPACING, make_random_cases
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, join_messages, make_block, save_nifti
from tests.support.try_lines import approx_dice, run_with_fixes, save_array

CORD = make_block(np.s_[2:6, 2:6, 1:11])
PARTIAL_CORD = make_block(np.s_[2:6, 2:6, 4:8])


def uses_distances(column):
    metric = METRICS.get(column.removeprefix("raw_"))
    return metric is not None and (
        metric.name == "signed_assd"
        or any("surface.method" in requirement.keys for requirement in metric.needs)
    )


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("extent", ["reference_range", "drawn_slices"])
@pytest.mark.parametrize(
    "keys", [{}, {"postprocess": {"fill_holes": True}, "lesions": {"instances": "labels"}}]
)
def test_extent_equals_ignoring_other_slices(extent, axis, keys):
    keys = keys | {
        "metrics": [name for name, m in METRICS.items() if not m.is_cohort],
        "structures": [1],
    }
    for prediction, reference in zip(
        *make_random_cases(np.random.default_rng(axis), count=3), strict=True
    ):
        index = np.indices(reference.shape)[axis]
        reference = (reference == 1) & (index % 3 > 0)
        drawn_slices = np.unique(index[reference])
        if not len(drawn_slices):
            continue
        in_extent = np.isin(
            index,
            drawn_slices
            if extent == "drawn_slices"
            else range(drawn_slices[0], drawn_slices[-1] + 1),
        )
        row = segeval.evaluate(
            prediction, reference, SPACING, keys | {"extent": extent, "extent_axis": axis}
        )["1"]
        expected = segeval.evaluate(
            prediction, reference + 9 * ~in_extent, SPACING, keys | {"ignore_label": 9}
        )["1"]
        assert (
            row.pop("ignored_volume_ml")
            >= ((prediction == 1) & ~in_extent).sum() * np.prod(SPACING) / 1000 - 1e-9
        )
        if extent == "drawn_slices":  # test_drawn_slices.py checks the metrics of distances
            for name in filter(uses_distances, list(row)):
                del row[name], expected[name]
        assert row == expected


def test_extent_is_per_structure_along_axial_axis(study):
    permuted_affine = np.eye(4)[[1, 2, 0, 3]]
    for directory, mask in zip(study.directories, (CORD, PARTIAL_CORD), strict=True):
        save_nifti(directory / "a.nii.gz", mask.transpose(2, 0, 1), permuted_affine)
    rows = study.run(
        structures={"cut": {"reference": 1, "extent": "reference_range"}, "whole": 1}
    ).rows
    assert [(row["dice"], row["ignored_volume_ml"]) for row in rows] == [
        (1, 0.096),
        (pytest.approx(8 / 14), 0),
    ]
    assert (rows[0]["hd95"], rows[0]["pred_volume_ml"]) == (0, 0.064)


def test_prediction_longer_than_grid(study):
    row = study.add(
        np.pad(CORD, [(0, 0), (0, 0), (0, 5)], "edge") | np.pad(CUBE, [(0, 0), (0, 0), (5, 0)]),
        PARTIAL_CORD[..., :9],
    ).row(extent="reference_range")
    assert (row["dice"], row["fp"]) == (1, 0)


def test_empty_reference_uses_full_extent(study):
    assert study.add(CUBE_SHIFTED_X, EMPTY).row(extent="drawn_slices")["status"] == "spurious"


def test_soft_dice_sums_inside_the_extent(study):
    study.add(CORD * np.float32(0.75), PARTIAL_CORD)
    row = study.row(
        extent="reference_range", metrics="soft_dice", prediction={"kind": "probabilities"}
    )
    assert row["soft_dice"] == pytest.approx(1.5 / 1.75)


def test_extent_requires_slices_and_orientation():
    save_array("preds/a.npy", CORD)
    save_array("refs/a.npy", PARTIAL_CORD)
    options = "--set", "extent=reference_range", "--set", "geometry.spacing=voxel"
    assert approx_dice(run_with_fixes("preds", "refs", *options, steps=1)) == [1]
    save_array("a.png", CUBE[3])
    assert "2-D" in join_messages(
        segeval.run("a.png", "a.png", {"extent": "drawn_slices"}), "bad_input"
    )
