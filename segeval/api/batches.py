"""Splitting of a training loop's batches into cases with spacings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from segeval.dataset.memory_case import MemoryCase
from segeval.errors import InputError, format_count
from segeval.io.array_objects import has_geometry
from segeval.io.devices import as_array, is_tensor, to_numpy
from segeval.io.metatensors import (
    count_affines,
    has_affine,
    has_batch_axis,
    split_batch,
    split_batch_with_affines,
)
from segeval.kernels import Floats


def _parse_spacing(spacing: Any) -> Floats:
    """Convert `spacing` to a float array of shape `(ndim,)` or `(cases, ndim)`, with ndim 2 or 3.

    Raises `InputError` if it has another shape, is not numeric, or is a list of non-scalar tensors.
    """
    is_sequence = isinstance(spacing, list | tuple)
    if is_sequence and any(is_tensor(part) and part.ndim for part in spacing):
        raise InputError(
            "spacing is a list of tensors, which could be indexed by case or by axis. Make your "
            "data set return each case's spacing as one NumPy array, not as a tuple. MONAI tensors "
            "need no spacing."
        )
    with suppress(ValueError, TypeError, IndexError):
        spacings = np.array(
            [to_numpy(part) for part in spacing] if is_sequence else to_numpy(spacing), float
        )
        if spacings.shape[-1] in (2, 3) and spacings.ndim <= 2:
            return spacings
    raise InputError(
        f"spacing should be 2 or 3 numbers, or a row of those per case, not {spacing!r:.80}."
    )


def broadcast_spacing(spacing: Any, case_count: int) -> list[list[float]]:
    """Return one spacing for each of `case_count` cases, repeating a single `spacing`.

    Raises `InputError` if the number of spacings is neither 1 nor `case_count`.
    """
    rows = np.atleast_2d(_parse_spacing(spacing)).tolist()
    if len(rows) not in (1, case_count):
        raise InputError(f"There are {len(rows)} spacings for {format_count(case_count, 'case')}.")
    return rows * (case_count // len(rows))


def list_batch_cases(
    prediction: Any, reference: Any, spacing: Any, channel_axis: int | None
) -> Iterator[MemoryCase]:
    """Yield the cases of a batch, or a single case. `channel_axis` counts the batch axis, if any.

    Raises `InputError` if the batch sizes differ, or `channel_axis` is missing or is the batch
    axis.
    """
    if spacing is None and has_affine(reference):
        if not has_batch_axis(reference):
            # Without a batch axis, channel axis 1 of a batch is axis 0.
            yield MemoryCase.from_objects(
                prediction, reference, None, 0 if channel_axis == 1 else channel_axis
            )
            return
        reference = split_batch_with_affines(reference)
        if has_affine(prediction) and count_affines(prediction) == len(prediction):
            prediction = split_batch(prediction)
    if has_geometry(reference):
        prediction, reference = [prediction], [reference]
    elif not isinstance(reference, list | tuple):
        prediction, reference = as_array(prediction), as_array(reference)
        ndim = (
            _infer_spatial_ndim(prediction, channel_axis)
            if spacing is None
            else _parse_spacing(spacing).shape[-1]
        )
        if prediction.ndim - (channel_axis is not None) == ndim:
            case_spacing = None if spacing is None else broadcast_spacing(spacing, 1)[0]
            yield MemoryCase.from_objects(prediction, reference, case_spacing, channel_axis)
            return
        # Labels often come as (batch, 1, ...).
        if reference.ndim == ndim + 2 and reference.shape[1] == 1:
            reference = reference[:, 0, ...]
        if channel_axis is None and prediction.ndim == ndim + 2:
            if prediction.shape[1] != 1:
                raise InputError(
                    f"The prediction has shape {tuple(prediction.shape)}. If it has channels, "
                    "give channel_axis."
                )
            prediction = prediction[:, 0, ...]
        if channel_axis is not None and channel_axis % prediction.ndim == 0:
            raise InputError("channel_axis is 0, which is the batch axis. Put the batch first.")
    predictions, references = _unstack_batch(prediction), _unstack_batch(reference)
    if len(predictions) != len(references):
        raise InputError(
            f"There are {len(predictions)} predictions for {len(references)} references."
        )
    spacings = (
        [None] * len(references) if spacing is None else broadcast_spacing(spacing, len(references))
    )
    for case_prediction, case_reference, case_spacing in zip(
        predictions, references, spacings, strict=True
    ):
        yield MemoryCase.from_objects(
            case_prediction,
            case_reference,
            case_spacing,
            channel_axis - 1 if channel_axis and channel_axis > 0 else channel_axis,
        )


def _unstack_batch(batch: Any) -> Sequence[Any]:
    """Return the cases of `batch`: the entries of a list, or views along an array's first axis."""
    if isinstance(batch, list | tuple):
        return batch
    array = as_array(batch)
    return [array[case, ...] for case in range(array.shape[0])]


def _infer_spatial_ndim(prediction: Any, channel_axis: int | None) -> int:
    """Infer a case's number of spatial axes from `prediction.shape`; raise InputError if ambiguous."""
    axis_count = prediction.ndim - (channel_axis is not None)
    if channel_axis in (0, 1):
        return axis_count - channel_axis
    if axis_count == 3:
        raise InputError(
            f"An array of shape {tuple(prediction.shape)} may be one volume or a batch of 2-D masks. "
            "Give a list of cases, or spacing=(...) with one value per spatial axis."
        )
    is_2d_batch = axis_count == 4 and channel_axis is None and prediction.shape[1] == 1
    return 2 if axis_count == 2 or is_2d_batch else 3
