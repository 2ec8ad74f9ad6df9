"""Tests of `segeval.evaluate` and `segeval.Evaluator` on in-memory inputs."""

import pickle
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st

import segeval
from tests.support.helpers import CUBE, CUBE_SHIFTED_X, EMPTY, SAMPLES, make_block
from tests.support.strategies import pairs

SPACING = (0.5, 1, 2)


def get_rows_by_structure(results):
    return {row.pop("structure"): row for row in results.rows if row.pop("case")}


@settings(max_examples=25)
@given(pairs(), st.sampled_from(["voxel", "surfel", "mesh"]), st.sampled_from([0, 1 << 16]))
def test_memory_layout_does_not_change_scores(
    study, monkeypatch, pair, method, max_resident_voxels
):
    monkeypatch.setattr(
        "segeval.io.image._MAX_CACHE_RESIDENT_VOXELS", max_resident_voxels
    )  # 0 selects the code path for large arrays
    prediction, reference, spacing = (
        pair[0].view(np.uint8),
        pair[1].view(np.uint8),
        np.float32(pair[2]).tolist(),
    )
    protocol = {"surface": {"method": method}}
    expected = get_rows_by_structure(
        study.add(prediction, reference, spacing=spacing).run(**protocol)
    )
    layouts = [
        np.asfortranarray,
        lambda array: array.astype(bool),
        lambda array: array.astype(np.int64)[::-1].copy()[::-1],
        lambda array: np.moveaxis(np.moveaxis(array, 0, 1).copy(), 1, 0),
        lambda array: np.repeat(array, 2, axis=-1).astype(np.float32)[..., ::2],
    ]
    for prediction_layout, reference_layout in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        assert (
            segeval.evaluate(
                prediction_layout(prediction), reference_layout(reference), spacing, protocol
            )
            == expected
        )


@pytest.mark.parametrize("load", [nib.load, sitk.ReadImage, str])
def test_image_objects_supply_spacing(load):
    paths = [SAMPLES / side / "case_04.nii.gz" for side in ("model_a", "references")]
    assert segeval.evaluate(*map(load, paths)) == get_rows_by_structure(segeval.run(*paths))
    with pytest.raises(segeval.InputError, match="Omit the spacing argument"):
        segeval.evaluate(*map(load, paths), spacing=(1, 1, 1))


@pytest.mark.parametrize(
    "make_view", [lambda array: array, np.transpose, lambda array: array[:, ::2, 1:]]
)
def test_volume_is_not_copied_or_modified(make_view):
    volume = make_block(np.s_[50:70, 50:70, 50:70], (256, 256, 256), dtype=np.int32)
    volume.flags.writeable = False
    segeval.evaluate(CUBE, CUBE_SHIFTED_X, SPACING)
    tracemalloc.start()
    assert segeval.evaluate(make_view(volume), make_view(volume), SPACING)["1"]["dice"] == 1
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < volume.nbytes / 5


@pytest.mark.parametrize(
    ("prediction", "spacing", "expected_message"),
    [
        (CUBE, None, "no spacing"),
        (CUBE, (1, 1), "3 spatial axes"),
        (CUBE, (1, 0, 1), "positive"),
        (CUBE, 1.0, "2 or 3 numbers"),
        (CUBE[:5], SPACING, "5×12×12"),
        (CUBE * 1.3, SPACING, "interpolated labels"),
        (CUBE.astype(str), SPACING, "not plain numbers"),
        (sitk.GetImageFromArray(CUBE), SPACING, "two images or two arrays"),
    ],
)
def test_invalid_arrays_are_rejected(prediction, spacing, expected_message):
    with pytest.raises(segeval.InputError, match=expected_message):
        segeval.evaluate(prediction, CUBE, spacing)


class FakeDeviceArray:
    """The part of CuPy's array interface that segeval uses."""

    __cuda_array_interface__ = None

    def __init__(self, array):
        self.get = array.copy


def test_device_arrays_are_copied_to_host():
    assert (
        segeval.evaluate(FakeDeviceArray(CUBE_SHIFTED_X), FakeDeviceArray(CUBE), SPACING)["1"]["hd"]
        == 0.5
    )


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    logits = torch.tensor(
        np.stack([1.0 - CUBE_SHIFTED_X, CUBE_SHIFTED_X])[None],
        dtype=torch.bfloat16,
        requires_grad=True,
    )
    evaluator = segeval.Evaluator(channel_axis=1)
    evaluator.update(logits, torch.tensor(CUBE)[None, None].long(), torch.tensor([SPACING]))
    assert evaluator.compute().rows[0]["dice"] == 0.75


def test_evaluator_equals_run_for_all_batch_shapes(study):
    predictions, references, spacings = (
        np.stack([CUBE_SHIFTED_X, EMPTY, 2 * CUBE]),
        np.stack([CUBE, CUBE, 2 * CUBE]),
        [SPACING, (1, 1, 1), (3, 2, 1)],
    )
    for case in zip(predictions, references, "abc", spacings, strict=True):
        study.add(*case)
    expected, logits = study.run(), np.eye(3)[predictions] * 4 - 1
    for prediction, reference, axis in [
        (predictions, references, None),
        (predictions[:, None], references[:, None], None),
        (list(predictions), list(references), None),
        (logits, references, -1),
        (np.moveaxis(logits, -1, 1), references[:, None], 1),
        (np.moveaxis(logits, -1, 1), np.moveaxis(np.eye(3)[references], -1, 1), 1),
    ]:
        evaluator = segeval.Evaluator(channel_axis=axis)
        evaluator.update(prediction, reference, spacing=spacings, names=list("abc"))
        results = evaluator.compute()
        assert results.rows == expected.rows
        assert all(
            results.summary[key] == expected.summary[key]
            for key in ("structures", "macro", "classes")
        )
    assert segeval.compare({"loop": results, "files": expected})["pairs"][0]["difference"] == 0


def test_spacing_length_distinguishes_volume_from_slice_batch():
    evaluator = segeval.Evaluator()
    evaluator.update(CUBE_SHIFTED_X, CUBE, SPACING)
    assert len(evaluator) == 1
    evaluator.update(CUBE_SHIFTED_X, CUBE, (1, 1))
    assert len(evaluator.compute().rows) == 13
    evaluator.reset()
    with pytest.raises(segeval.UsageError, match="update"):
        evaluator.compute()


def test_negative_ignore_label_and_failed_batch():
    reference = np.where(CUBE_SHIFTED_X & ~CUBE, -100, CUBE.astype(np.int64))
    evaluator = segeval.Evaluator({"ignore_label": -100})
    evaluator.update(CUBE_SHIFTED_X, reference, SPACING)
    with pytest.raises(segeval.InputError, match="NaN"):
        evaluator.update([CUBE_SHIFTED_X, CUBE_SHIFTED_X * np.nan], [CUBE, CUBE], SPACING)
    assert [(row["tp"], row["fp"]) for row in evaluator.compute().rows] == [(48, 0)]
    with pytest.raises(segeval.InputError, match="ignore_label"):
        segeval.evaluate(CUBE_SHIFTED_X, reference, SPACING)


def test_evaluators_pickle_compactly_and_merge_without_duplicates():
    ranks = [segeval.Evaluator(), segeval.Evaluator()]
    large = np.pad(CUBE, 40)
    for rank, names in zip(ranks, ("ab", "ca"), strict=True):
        rank.update([large] * 2, [large] * 2, SPACING, names=list(names))
        rank.update(CUBE_SHIFTED_X, CUBE, SPACING)
    assert len(pickle.dumps(ranks[0])) < 10_000
    merged = ranks[0].merge(pickle.loads(pickle.dumps(ranks[1])))
    assert merged.compute().to_pandas()["dice"].tolist() == [0.75, 0.75, 1, 1, 1]
    with pytest.raises(segeval.UsageError, match="different protocols"):
        merged.merge(segeval.Evaluator(preset="medpy"))
    with pytest.raises(segeval.UsageError, match="reset"):
        merged.update(CUBE_SHIFTED_X, CUBE, SPACING, names="a")


def test_conflicting_duplicate_case_is_reported():
    ranks = [segeval.Evaluator() for _ in range(3)]
    for rank, pair in zip(
        ranks, [(CUBE, CUBE), (CUBE_SHIFTED_X, CUBE), (CUBE, CUBE_SHIFTED_X)], strict=True
    ):
        rank.update(*pair, SPACING, names="a")
    results = ranks[0].merge(ranks[1]).compute()
    assert (results.rows[0]["dice"], results.findings[0].code) == (1, "repeated_case")
    with pytest.raises(segeval.UsageError, match="different cases"):
        ranks[0].merge(ranks[2])
    with pytest.raises(segeval.UsageError, match="Unpack"):
        ranks[0].merge(ranks[1:])


def test_spacings_collated_by_axis_are_rejected():
    by_axis = [SimpleNamespace(detach=None, ndim=1)] * 3
    with pytest.raises(segeval.InputError, match="by case or by axis"):
        segeval.Evaluator().update(np.stack([CUBE] * 3), np.stack([CUBE] * 3), by_axis)


def test_channel_axis_misuse_is_reported():
    with pytest.raises(segeval.InputError, match="give channel_axis"):
        segeval.evaluate(np.stack([1 - CUBE, CUBE]), CUBE, SPACING)
    with pytest.raises(segeval.InputError, match="labels need no channel_axis"):
        segeval.Evaluator(channel_axis=1).update(CUBE[None], CUBE[None], SPACING)


def test_import_is_lazy_and_has_no_side_effects():
    script = """
import logging, os, signal, sys, warnings
state = lambda: (dict(os.environ), list(warnings.filters), logging.root.handlers[:], signal.getsignal(2))
before = state()
import segeval
assert state() == before and not {"numpy", "numba", "pydantic", "torch"} & set(sys.modules)
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (completed.returncode, completed.stdout, completed.stderr) == (0, b"", b"")
    assert all(getattr(segeval, name) for name in segeval.__all__)


def test_nan_logits_suggest_only_nan_setting():
    logits = np.stack([0.5 - CUBE, CUBE - 0.5]) * 7.3
    logits[0, 0, 0, 0] = np.nan
    with pytest.raises(segeval.InputError) as error:
        segeval.evaluate(logits, CUBE, (1, 1, 1), channel_axis=0)
    assert [fix.settings for fix in error.value.fixes] == [("prediction.nan=background",)]
