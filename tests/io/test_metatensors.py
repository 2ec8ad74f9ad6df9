"""Spacing, orientation and case names from MONAI MetaTensors."""

from unittest import mock

import nibabel as nib
import numpy as np
import pytest

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, make_block

torch, monai = map(pytest.importorskip, ("torch", "monai"))
transforms, collate = monai.transforms, monai.data.list_data_collate
load_image = transforms.LoadImage(ensure_channel_first=True)
SPACING = (0.5, 1, 2)


@pytest.fixture
def make_metatensor(tmp_path):
    def save_and_load(name, array, affine):
        nib.save(nib.Nifti1Image(array.astype(np.uint8), affine), tmp_path / f"{name}.nii")
        return load_image(tmp_path / f"{name}.nii")

    return save_and_load


def compute_rows(prediction, reference, *spacing, **protocol):
    evaluator = segeval.Evaluator(protocol)
    evaluator.update(prediction, reference, *spacing)
    results = evaluator.compute()
    assert all(finding.level == "info" for finding in results.findings)
    return results.rows


def test_metatensor_supplies_spacing_and_name(study):
    study.add(CUBE_SHIFTED_X, CUBE, "a", SPACING).add(
        make_block(np.s_[2:6, 2:6, 4:8]), CUBE, "b", (3, 1, 1.5)
    )
    expected = study.run().rows
    tensors = [
        [load_image(path) for path in sorted(directory.iterdir())]
        for directory in study.directories
    ]
    one_hot = [monai.transforms.AsDiscrete(to_onehot=2)(tensor) for tensor in tensors[0]]
    for prediction, reference, axis in [
        (*tensors, None),
        (*map(collate, tensors), None),
        (collate(one_hot), collate(tensors[1]), 1),
        (one_hot, tensors[1], 1),
    ]:
        first, second = (segeval.Evaluator(channel_axis=axis) for _ in range(2))
        first.update(prediction, reference)
        second.update(prediction[1], reference[1])  # as a sampler repeats it on another rank
        assert first.merge(second).compute().rows == expected
    assert segeval.evaluate(tensors[0][0], tensors[1][0])["1"]["hd"] == 0.5
    with pytest.raises(segeval.InputError, match="no spacing"):
        segeval.evaluate(CUBE_SHIFTED_X, monai.data.MetaTensor(CUBE))


@pytest.mark.parametrize("ndim", [2, 3])
def test_manual_batch_axis_keeps_spacing(make_metatensor, ndim):
    mask = np.pad(np.ones((6,) * ndim), ((4, 10), (4, 14), (2, 2))[:ndim])
    affine = np.diag([0.5, 3, 2, 1])
    tensors = make_metatensor("p", np.roll(mask, 2, 0), affine), make_metatensor("r", mask, affine)
    (row,) = compute_rows(*(side[None] for side in tensors))
    assert (row["case"], row["hd"]) == ("r", 2 * 0.5)
    with pytest.raises(segeval.InputError, match="2 cases and 1 affine"):
        compute_rows(*(torch.stack([side, side]) for side in tensors))


def test_batch_split_count_is_constant_and_input_intact(make_metatensor):
    def count_splits(cases):
        batch = collate(
            [make_metatensor(f"r{n}", CUBE, np.diag([*SPACING, 1])) for n in range(cases)]
        )
        with mock.patch.object(torch, "unbind", wraps=torch.unbind) as unbind:
            assert [row["case"] for row in compute_rows(batch, batch)] == [
                f"r{n}" for n in range(cases)
            ]
        assert batch.is_batch and batch.affine.shape == (cases, 4, 4)
        return unbind.call_count

    assert 0 < count_splits(2) == count_splits(8)


def test_explicit_spacing_keeps_name(make_metatensor):
    tensors = (
        collate([make_metatensor(*side, np.diag([*SPACING, 1]))])
        for side in (("p", CUBE_SHIFTED_X), ("r", CUBE))
    )
    (row,) = compute_rows(*tensors, (3, 1, 1))
    assert (row["case"], row["hd"]) == ("r", 3)


def test_orientation_is_applied_as_for_files(make_metatensor):
    superior_first = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1.0]])
    prediction, reference = (
        make_metatensor("p", CUBE_SHIFTED_X, superior_first),
        make_metatensor("r", CUBE, superior_first),
    )
    reoriented = transforms.Orientation("LPS")(prediction)
    for tensor in (prediction, prediction.as_tensor(), reoriented):
        (row,) = compute_rows(tensor, reference, metrics=["dice", "shift_superior"])
        assert (row["dice"], row["shift_superior"]) == (0.75, 2)


def test_transposed_tensor_is_refused(make_metatensor):
    reference, order = make_metatensor("r", CUBE[:, :-1, :-2], np.diag([*SPACING, 1])), (0, 3, 1, 2)
    by_monai = transforms.Transposed("label", order)({"label": reference.clone()})["label"]
    for reoriented in (by_monai, reference.permute(order)):
        with pytest.raises(segeval.InputError, match="exchanged"):
            compute_rows(reoriented.as_tensor(), reoriented)


def test_empty_patches_are_not_duplicates(make_metatensor):
    depth = CUBE.shape[2]
    volume = make_metatensor(
        "r", np.pad(CUBE, ((0, 0), (0, 0), (0, 3 * depth))), np.diag([*SPACING, 1])
    )
    ranks = [segeval.Evaluator({"structures": {"a": 1}}) for _ in range(2)]
    for number in range(4):
        part = np.s_[:, :, number * depth : (number + 1) * depth]
        patch = transforms.SpatialCrop(roi_slices=part)(volume)
        ranks[number % 2].update([CUBE * (number in (0, 3))], collate([patch]))
    merged = ranks[0].merge(ranks[1])
    assert (len(merged), merged.compute().flat()["dice"]) == (4, (1 + 0) / 2)
