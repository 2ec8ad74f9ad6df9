"""Scoring of arrays on accelerator devices against scoring on the host."""

import pickle
import threading
from concurrent.futures import wait
from functools import partial
from unittest import mock

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import segeval
from segeval.api import pairs
from segeval.io import array_objects, devices
from segeval.metrics import plugins
from tests.support.helpers import CUBE, CUBE_SHIFTED_X

SPACING = (0.5, 1, 2)
DECODING_SETTINGS = [
    {},
    {"prediction": {"kind": "probabilities"}},
    {"prediction": {"kind": "probabilities", "channels": "regions", "threshold": 0.3}},
    {"prediction": {"kind": "logits", "channels": "regions", "threshold": 0.6}},
    {"prediction": {"kind": "probabilities", "sweep": [0.4]}, "metrics": ["soft_dice", "ece"]},
    {"prediction": {"kind": "probabilities", "background": 1}},
    {"ignore_label": 2, "metrics": ["dice", "lesion_f1"]},
]


def move_to_second_device(array):
    return strict.asarray(array, device=strict.Device("device1"))


def require_torch_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return torch


@pytest.fixture(scope="module", params=["strict", "torch", "cuda", "cupy", "jax"])
def to_device(request):
    if request.param == "strict":
        yield move_to_second_device
    elif request.param == "torch":
        # Real PyTorch operations run on CPU tensors that are treated as device tensors.
        with (
            mock.patch.object(devices, "is_on_device", devices.is_tensor),
            mock.patch.object(array_objects, "is_on_device", devices.is_tensor),
        ):
            yield pytest.importorskip("torch").tensor
    elif request.param == "cuda":
        yield partial(require_torch_gpu().tensor, device="cuda")
    else:
        require_torch_gpu()
        yield pytest.importorskip("cupy" if request.param == "cupy" else "jax.numpy").asarray


def compute_outcome(prediction, reference, spacing, protocol, axis):
    evaluator = segeval.Evaluator(protocol, channel_axis=axis)
    try:
        evaluator.update(prediction, reference, spacing)
        results = evaluator.compute()
    except (segeval.InputError, segeval.UsageError) as error:
        return str(error).partition(" such as ")[0]  # the error quotes the first invalid value
    return results.rows, results.summary


@given(
    seed=st.integers(0, 99),
    shape=st.lists(st.integers(1, 6), min_size=2, max_size=3),
    channels=st.integers(1, 3),
    protocol=st.sampled_from(DECODING_SETTINGS),
    axis=st.sampled_from([1, -1, None]),
    defect=st.sampled_from([0.3, 0.3, 0.3, np.nan, 7]),
)
def test_device_results_and_errors_equal_host(
    to_device, seed, shape, channels, protocol, axis, defect
):
    rng = np.random.default_rng(seed)
    reference = rng.integers(0, 3, (2, 1, *shape))
    # Tenths give ties between channels, and values on the threshold.
    values = (rng.integers(0, 11, (2, channels, *shape)) / 10).astype(np.float32)
    values.flat[0] = defect
    prediction = np.moveaxis(values, 1, axis) if axis else rng.integers(0, 3, (2, *shape))
    shared_arguments = SPACING[: len(shape)], protocol, axis
    assert compute_outcome(
        to_device(prediction), to_device(reference), *shared_arguments
    ) == compute_outcome(prediction, reference, *shared_arguments)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32"]
)
def test_labels_of_any_type_and_order(to_device, dtype, order):
    label = np.iinfo(dtype).max % 2**32 if "int" in dtype else 1
    prediction, reference = (
        to_device(side.astype(dtype, order) * np.array(label, dtype))
        for side in (CUBE_SHIFTED_X, CUBE)
    )
    assert segeval.evaluate(prediction, reference, SPACING)[str(label)]["dice"] == 0.75
    assert (
        segeval.evaluate(prediction, CUBE.astype(np.int64) * label, SPACING)[str(label)]["dice"]
        == 0.75
    )


def test_complex_values_are_refused(to_device):
    with pytest.raises(segeval.InputError, match="not plain numbers"):
        segeval.evaluate(to_device(CUBE_SHIFTED_X.astype(np.complex64)), to_device(CUBE), SPACING)


def test_bfloat16_labels_and_probabilities(to_device):
    xp = devices.get_array_namespace(reference := to_device(CUBE))
    if not hasattr(xp, "bfloat16"):
        pytest.skip("this library has no bfloat16")
    labels = xp.astype(to_device(CUBE_SHIFTED_X), xp.bfloat16)
    assert segeval.evaluate(labels, reference, SPACING)["1"]["dice"] == 0.75
    rules = {"prediction": {"kind": "probabilities"}, "metrics": ["dice", "brier"]}
    scores = segeval.evaluate(labels * 0.75, reference, SPACING, rules)
    assert scores == segeval.evaluate(CUBE_SHIFTED_X * np.float32(0.75), CUBE, SPACING, rules)


def test_only_runs_are_copied_to_host(to_device):
    # A patch of a CT, with four nested organs.
    x, y, z = np.ogrid[-96:96, -96:96, -64:64]
    reference = sum(x**2 + y**2 + z**2 < radius**2 for radius in (60, 45, 30, 15))
    logits = np.random.default_rng(0).random((5, *reference.shape), np.float32)
    logits += np.moveaxis(np.eye(5, dtype=np.float32)[np.roll(reference, 2, 0)], -1, 0)
    host_transfers, to_numpy = [], devices.to_numpy

    def record_transfer(value):
        host_transfers.append(to_numpy(value))
        return host_transfers[-1]

    with mock.patch.object(devices, "to_numpy", record_transfer):
        scores = segeval.evaluate(to_device(logits), to_device(reference), SPACING, channel_axis=0)
    assert scores == segeval.evaluate(logits, reference, SPACING, channel_axis=0)
    assert 0 < sum(transferred.nbytes for transferred in host_transfers) < 0.02 * logits.nbytes


def test_transfer_count_is_independent_of_batch_size(to_device):
    def count_transfers(case_count):
        logits = np.stack([np.stack([1 - CUBE_SHIFTED_X, CUBE_SHIFTED_X])] * case_count)
        batch = to_device(logits.astype(np.float32)), to_device(np.stack([CUBE] * case_count))
        evaluator = segeval.Evaluator(channel_axis=1)
        with mock.patch.object(devices, "to_numpy", wraps=devices.to_numpy) as to_numpy:
            evaluator.update(*batch, SPACING)
        assert [row["dice"] for row in evaluator.compute().rows] == [0.75] * case_count
        return to_numpy.call_count

    assert count_transfers(9) == count_transfers(1)


def test_half_precision_threshold_equals_host(to_device):
    if to_device is move_to_second_device:
        pytest.skip("the standard has no half precision")
    # This is 0.30005 in half precision, to which the threshold would be rounded too.
    values, rules = (
        np.float16(0.3) * CUBE_SHIFTED_X,
        {"prediction": {"kind": "probabilities", "threshold": 0.3}},
    )
    assert segeval.evaluate(to_device(values), to_device(CUBE), SPACING, rules)["1"]["dice"] == 0.75


def test_update_is_asynchronous_and_frees_arrays():
    resume_event, evaluator, prediction, score = (
        threading.Event(),
        segeval.Evaluator(),
        CUBE_SHIFTED_X.copy(),
        pairs.score_aligned_cases,
    )
    with mock.patch.object(
        pairs,
        "score_aligned_cases",
        lambda *aligned_cases: resume_event.wait(60) and score(*aligned_cases),
    ):
        evaluator.update(prediction, CUBE, SPACING)
        prediction[:] = 0
        assert len(evaluator) == 1
        resume_event.set()
        assert pickle.loads(pickle.dumps(evaluator)).compute().flat("val/")["val/dice/1"] == 0.75


@plugins.load_plugins([])
def test_queue_is_bounded_and_failure_names_batch():
    @segeval.metric(better="lower", range=(0, 1))
    def raise_on_input(pair):
        return 1 / (pair.counts.fp > 0) - 1 if pair.counts.fp else [][0]

    evaluator = segeval.Evaluator({"metrics": ["dice", "raise_on_input"]})
    for _ in range(40):
        evaluator.update(CUBE_SHIFTED_X, CUBE, SPACING)
        assert len(evaluator._pending_batches) <= 17
    with pytest.raises(segeval.InputError, match=r"^Batch 40: "):
        evaluator.update(CUBE_SHIFTED_X[1:], CUBE, SPACING)
    evaluator.update(np.stack([CUBE_SHIFTED_X, CUBE]), np.stack([CUBE, CUBE]), SPACING)
    with pytest.raises(segeval.MetricError, match=r"^Batch 41: .*raise_on_input"):
        evaluator.compute()
    assert evaluator.compute().statistics.cases.total == 40
    evaluator.update(CUBE, CUBE, SPACING)
    wait(evaluator._pending_batches[0].scores)
    with pytest.raises(segeval.MetricError, match=r"^Batch 42: "):
        evaluator.update(CUBE_SHIFTED_X, CUBE, SPACING)
    assert evaluator.compute().statistics.cases.total == 41


def test_overlap_needs_no_spacing():
    rules = {"metrics": ["dice", "iou"]}
    assert segeval.evaluate(CUBE_SHIFTED_X, CUBE, protocol=rules)["1"]["iou"] == 0.6
    evaluator = segeval.Evaluator(rules)
    evaluator.update(np.stack([CUBE_SHIFTED_X, CUBE]), np.stack([CUBE, CUBE]))
    evaluator.update([CUBE_SHIFTED_X], [CUBE])
    results = evaluator.compute()
    assert (results.flat()["dice"], results.statistics.length_unit) == (
        pytest.approx(2.5 / 3),
        "voxel",
    )
    with pytest.raises(segeval.InputError, match="one volume or a batch"):
        evaluator.update(CUBE_SHIFTED_X, CUBE)
    for metric in ("nsd", "hd95", "volume_difference_ml", "lesion_f1"):
        with pytest.raises(segeval.InputError, match="no spacing"):
            segeval.evaluate(CUBE_SHIFTED_X, CUBE, protocol={"metrics": [metric]})
