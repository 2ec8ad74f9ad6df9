"""Affines of MONAI MetaTensors, checked against the transforms that MONAI recorded.

MONAI's transforms update the affine and record their input's shape. PyTorch's operations (permute,
interpolate, indexing) do neither, so a shape that the record does not explain means a stale affine.
The record is replayed backwards, from the tensor to the loaded image.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from segeval.errors import InputError, format_count
from segeval.io.devices import is_tensor, to_numpy
from segeval.io.formats.units import parse_length_unit
from segeval.kernels import Floats

_Operation: TypeAlias = Mapping[str, Any]

_SHAPE_PRESERVING_CLASSES = ("Flip", "Transposed", "OneOf", "SomeOf", "RandomOrder")
_RESAMPLING_TOLERANCE_VOXELS = 1.5  # MONAI rounds the output's shape, and aligns voxel centres


class StaleAffineError(InputError):
    """A MetaTensor whose affine does not describe its axes."""


class _Grid(NamedTuple):
    """The shape and voxel steps of a tensor at one point in its record of transforms."""

    shape: Floats  # NaN for an axis that was sliced to one index, whose length is unknown
    steps: Floats | None  # the affine's 3×3 linear part; None if a transform's effect is unknown
    tolerance: float | None = None  # of the extent, as a fraction; None if no Resize came later


def has_affine(value: Any) -> bool:
    """Return True for a MetaTensor with an original or non-identity affine (identity is the default)."""
    if not (is_tensor(value) and hasattr(value, "meta")):
        return False
    affine = to_numpy(value.affine)
    return "original_affine" in value.meta or bool((affine != np.eye(affine.shape[-1])).any())


def get_ras_affine(tensor: Any) -> Floats:
    """Return one case's affine, from voxel indices to RAS millimetres."""
    _require_untransposed(tensor)
    affine = to_numpy(tensor.affine).astype(float)
    affine[:-1] *= _get_mm_per_unit(tensor.meta)
    if str(tensor.meta.get("space")) == "LPS":
        affine[:2] *= -1
    return affine


def _get_mm_per_unit(meta: Any) -> float:
    """Return the mm per length unit of the file, which MONAI keeps in `meta` but does not apply.

    Raises `InputError` if the space units are mixed, unknown or the ambiguous `m`.
    """
    # ITKReader gives header fields as strings, and ITK has converted its spacing to mm.
    if "xyzt_units" in meta and not isinstance(meta["xyzt_units"], str):
        from segeval.io.formats.nifti import get_nifti_unit_scale

        return get_nifti_unit_scale(meta)
    units = [str(unit) for unit in meta.get("space units", [])][:3] or ["mm"]
    scales = {parse_length_unit(unit or "mm") for unit in units}
    # pynrrd drops the µ of µm, so its "m" is ambiguous.
    if "m" in units or len(scales) > 1 or not (scale := scales.pop()):
        raise InputError(
            f"A MetaTensor has the space units {units}, which are mixed, unknown or ambiguous. Give "
            "spacing=(...) in millimetres."
        )
    return scale


def has_physical_spacing(tensor: Any, spatial_shape: Sequence[int]) -> bool:
    """Return False if the affine derives from the identity by transforms only, as for a resized PNG.

    Raises StaleAffineError if the affine does not describe `spatial_shape`.
    """
    initial_steps = _trace_initial_steps(tensor, spatial_shape)
    is_assigned = not tensor.applied_operations and "spatial_shape" not in tensor.meta
    if "original_affine" in tensor.meta or is_assigned:
        return True
    if initial_steps is None:
        return False
    return not np.allclose(np.linalg.norm(initial_steps, axis=0), 1, atol=1e-4)


def _get_loaded_shape(tensor: Any) -> list[int]:
    return to_numpy(tensor.meta.get("spatial_shape", [0, 0, 0])).ravel().tolist()


def has_different_orientation(affine: Floats, other: Floats) -> bool:
    """Return True if an axis of `affine` deviates by over 60° from that of an equally sized `other`."""
    if affine.shape != other.shape:
        return False
    steps, other_steps = affine[:-1, :-1], other[:-1, :-1]
    lengths = np.linalg.norm(steps, axis=0) * np.linalg.norm(other_steps, axis=0)
    return bool(((steps * other_steps).sum(axis=0) < lengths / 2).any())


def has_batch_axis(tensor: Any) -> bool:
    """Return True for a batch. Only MONAI's collation sets `is_batch`; others are inferred by shape."""
    if tensor.is_batch:
        return True
    loaded_shape = _get_loaded_shape(tensor)
    spatial_ndim = min(len(loaded_shape), tensor.affine.shape[-1] - 1)
    is_stack_of_slices = tensor.ndim == 4 and tensor.shape[1] == 1 and loaded_shape[0] != 1
    return bool(tensor.ndim == spatial_ndim + 2 or is_stack_of_slices)


def count_affines(batch: Any) -> int:
    """Count a batch's affines. Stacking with PyTorch keeps only the first case's."""
    return len(batch.affine) if batch.is_batch and batch.affine.ndim == 3 else 1


def split_batch_with_affines(batch: Any) -> list[Any]:
    """Split `batch` into MetaTensors. Raises `InputError` unless it has one affine per case."""
    if (affine_count := count_affines(batch)) != len(batch):
        raise InputError(
            f"The reference has {format_count(len(batch), 'case')} and "
            f"{format_count(affine_count, 'affine')}. Batch "
            "MetaTensors with MONAI's DataLoader and pass the batch whole, or give spacing=(...)."
        )
    return split_batch(batch)


def split_batch(batch: Any) -> list[Any]:
    """Split a batch once. Iterating over it would split all its metadata again for each case."""
    if not batch.is_batch:
        return list(batch)
    from monai.data.utils import decollate_batch

    return decollate_batch(batch, detach=False)


def list_patch_identities(reference: Any, case_count: int) -> list[tuple[str, bytes] | None]:
    """Return each case's `(filename, affine bytes)`, which identify a patch, or None where unknown."""
    if not isinstance(reference, list | tuple):
        reference = split_batch(reference) if getattr(reference, "is_batch", False) else [reference]
    sources = [
        (str(file), to_numpy(tensor.affine).tobytes())
        if is_tensor(tensor) and (file := getattr(tensor, "meta", {}).get("filename_or_obj"))
        else None
        for tensor in reference
    ]
    return sources if len(sources) == case_count else [None] * case_count


def _trace_initial_steps(tensor: Any, spatial_shape: Sequence[int]) -> Floats | None:
    """Return the 3×3 linear part of the affine before all transforms, or None if it is unknown.

    Raises StaleAffineError if the transforms do not lead to `spatial_shape`.
    """
    _require_untransposed(tensor)
    operations = [_unwrap_operation(operation) for operation in tensor.applied_operations]
    if "spatial_shape" in tensor.meta:
        extra_info = {"original_affine": tensor.meta.get("original_affine")}
        name = "ToTensor" if _is_record_cleared(tensor) else "LoadImage"
        size = tensor.meta["spatial_shape"]
        operations.insert(0, {"class": name, "orig_size": size, "extra_info": extra_info})
    shape = np.array([length if length > 1 else np.nan for length in spatial_shape], float)
    grid = _Grid(shape, _get_steps(tensor.affine))
    return _undo_operations(grid, operations, is_2d_affine=tensor.affine.shape[-1] == 3).steps


def _require_untransposed(tensor: Any) -> None:
    """Raise StaleAffineError after MONAI's Transposed, which does not update the affine."""
    for operation in tensor.applied_operations:
        if operation.get("class") == "Transposed":
            order = [int(axis) for axis in operation["extra_info"]["indices"]][1:]
            if order != sorted(order):
                raise _make_error(f"its spatial axes were exchanged by Transposed({order})")


def _is_record_cleared(tensor: Any) -> bool:
    """Return True if transforms may precede the record, which MONAI's ToTensor clears."""
    if tensor.applied_operations:
        return tensor.applied_operations[0].get("class") == "ToTensord"
    affine = to_numpy(tensor.affine)
    original = to_numpy(tensor.meta.get("original_affine", np.eye(4)))
    return affine.shape != original.shape or not np.allclose(affine, original)


def _make_error(cause: str) -> StaleAffineError:
    return StaleAffineError(
        f"A MetaTensor's affine does not describe its axes: {cause}. Use MONAI's spatial transforms, "
        "or give spacing=(...) in the order of the tensor's axes."
    )


def _make_shape_error(grid: _Grid, operation: _Operation) -> StaleAffineError:
    """Return the error for a `grid` whose shape cannot be the output of `operation`."""
    shape = tuple(np.nan_to_num(grid.shape, nan=1).astype(int).tolist())
    return _make_error(
        f"MONAI's record of transforms does not explain the spatial shape {shape} after "
        f"{operation.get('class')}, so axes were exchanged, resized or sliced outside MONAI"
    )


def _unwrap_operation(operation: _Operation) -> _Operation:
    """Return the record of the transform that a random or dictionary transform delegated to."""
    while "class" in (operation.get("extra_info") or {}):
        operation = operation["extra_info"]
    return operation


def _to_floats(values: Any) -> Floats:
    return np.array(to_numpy(values), float).ravel()


def _get_steps(affine: Any) -> Floats:
    """Return the linear part of a 2-D or 3-D `affine` as a 3×3 matrix with one column per axis."""
    linear = to_numpy(affine)[:-1, :-1][:3, :3]
    steps = np.eye(3)
    steps[: len(linear), : len(linear)] = linear
    return steps


def _undo_operations(grid: _Grid, operations: list[_Operation], is_2d_affine: bool) -> _Grid:
    """Return the grid before `operations`, given `grid`, the grid after them.

    Raises `StaleAffineError` if `operations` do not explain the shape of `grid`.
    """
    for index, operation in reversed(list(enumerate(operations))):
        if operation.get("orig_size") is None:
            continue
        input_shape = _to_floats(operation["orig_size"])
        if len(input_shape) == 3 and len(grid.shape) == 2:
            return _undo_slicing(grid, operations[: index + 1], is_2d_affine)
        if len(grid.shape) == 3 and len(input_shape) == 2:
            if not np.isnan(grid.shape[2]):
                raise _make_shape_error(grid, operation)
            grid = grid._replace(shape=grid.shape[:2])
        if len(input_shape) != len(grid.shape):  # recorded with a time axis
            return grid._replace(steps=None)
        grid = _undo_operation(grid, operation, input_shape)
    return grid


def _undo_slicing(grid: _Grid, operations: list[_Operation], is_2d_affine: bool) -> _Grid:
    """Undo 3-D `operations` on a 2-D `grid`, trying each axis as the one that was indexed.

    Raises `StaleAffineError` if no axis fits, or the choice of axis would change the spacing.
    """
    initial_grids = {}
    for axis in range(3):
        steps = None if is_2d_affine else grid.steps
        try:
            volume = grid._replace(shape=np.insert(grid.shape, axis, np.nan), steps=steps)
            initial_grids[axis] = _undo_operations(volume, operations, is_2d_affine)
        except StaleAffineError:
            continue
    if is_2d_affine and initial_grids:  # SqueezeDim dropped the axis from the affine too
        return next(iter(initial_grids.values()))
    # The affine's first two columns are right only if the last axis was dropped.
    sizes = np.ones(3) if grid.steps is None else np.linalg.norm(grid.steps, axis=0)
    if 2 in initial_grids and all(
        np.allclose(np.delete(sizes, axis), sizes[:2], rtol=1e-3, atol=0) for axis in initial_grids
    ):
        return initial_grids[2]
    raise _make_shape_error(grid, operations[-1])


def _undo_operation(grid: _Grid, operation: _Operation, input_shape: Floats) -> _Grid:
    """Return the grid of the input of `operation`, whose output has `grid`.

    Raises `StaleAffineError` if `grid` cannot be the output of `operation`.
    """
    name, extra_info = operation.get("class"), operation.get("extra_info") or {}
    steps, tolerance, ndim = grid.steps, grid.tolerance, len(input_shape)
    output_shape = input_shape
    if (growth := _sum_margins(extra_info)) is not None:
        output_shape = input_shape + growth[:ndim]
    elif name == "Resize":
        output_shape = np.nan_to_num(grid.shape, nan=1)
        if steps is not None:
            steps = steps * np.append(output_shape / input_shape, 1)[:3]
        shortest_length = min(*output_shape, *input_shape)
        is_corner_aligned = extra_info.get("align_corners") is True
        tolerance = (tolerance or 0) + is_corner_aligned / max(shortest_length - 1, 1)
    elif name == "Rotate90":
        if int(extra_info["k"]) % 2:
            first, second = (int(axis) % ndim for axis in extra_info["axes"])
            order = np.arange(3)
            order[[first, second]] = second, first
            output_shape = input_shape[order[:ndim]]
            steps = None if steps is None else steps[:, order]
    elif name == "LoadImage":
        # A user may have assigned another affine, so it is compared only where it shows a Resize.
        if tolerance is not None and extra_info["original_affine"] is not None:
            _require_same_extent(grid, _get_steps(extra_info["original_affine"]), operation)
    elif name == "ToTensor":
        output_shape, steps = _undo_cleared_record(grid, operation, input_shape)
    elif name in ("Orientation", "SpatialResample"):
        input_affine = extra_info.get("original_affine", extra_info.get("src_affine"))
        steps = None if input_affine is None else _get_steps(input_affine)
        if steps is not None:
            _require_same_extent(grid, steps, operation)
        output_shape, tolerance = grid.shape, None
    elif extra_info and name not in _SHAPE_PRESERVING_CLASSES:
        steps = None
        is_permuted = sorted(grid.shape) == sorted(input_shape)
        if not (is_permuted or extra_info.get("do_padcrop")):
            output_shape = grid.shape
    if (np.abs(grid.shape - output_shape) > 0).any():
        raise _make_shape_error(grid, operation)
    return _Grid(input_shape, steps, tolerance)


def _undo_cleared_record(
    grid: _Grid, operation: _Operation, loaded_shape: Floats
) -> tuple[Floats, Floats | None]:
    """Return the expected output shape of unknown transforms, and the steps of the loaded image."""
    is_reshaped = bool((np.abs(grid.shape - loaded_shape) > 0).any())
    if (original_affine := operation["extra_info"]["original_affine"]) is None:
        return grid.shape, None if is_reshaped else grid.steps
    loaded_steps = _get_steps(original_affine)
    # Any MONAI transform that reorders the lengths also changes the steps.
    is_permuted = sorted(grid.shape) == sorted(loaded_shape)
    has_loaded_steps = grid.steps is not None and np.allclose(grid.steps, loaded_steps)
    return loaded_shape if is_permuted and has_loaded_steps else grid.shape, loaded_steps


def _sum_margins(extra_info: Mapping[str, Any]) -> Floats | None:
    """Return the voxels that a crop or a pad adds along each of 3 axes; None for other transforms."""
    margins = []
    if "cropped" in extra_info:
        margins.append(-_to_floats(extra_info["cropped"]).reshape(-1, 2).sum(axis=1))
    if "padded" in extra_info:  # the first pair is the channel axis's
        margins.append(np.array([_to_floats(pair).sum() for pair in extra_info["padded"][1:]]))
    for key in ("pad_info", "crop_info"):
        inner_info = (extra_info.get(key) or {}).get("extra_info") or {}
        if inner_info and (inner_margin := _sum_margins(inner_info)) is not None:
            margins.append(inner_margin)
    return np.sum([np.append(m, [0, 0, 0])[:3] for m in margins], axis=0) if margins else None


def _require_same_extent(grid: _Grid, input_steps: Floats, operation: _Operation) -> None:
    """Raise StaleAffineError unless `grid` covers the same box as the input of `operation`."""
    input_shape, ndim = _to_floats(operation["orig_size"]), len(grid.shape)
    if grid.steps is None or not abs(np.linalg.det(input_steps)) > 0:
        return
    # Input voxels per output voxel, as input axis × output axis.
    ratios = np.abs(np.linalg.solve(input_steps, grid.steps))[:ndim, :ndim]
    scales = ratios.max(axis=1)
    if not np.allclose(ratios.sum(axis=1), scales, rtol=1e-3):  # resampled to rotated axes
        return
    tolerance = input_shape * ((grid.tolerance or 0) + 1e-4)
    if operation.get("class") == "SpatialResample":
        tolerance += _RESAMPLING_TOLERANCE_VOXELS * np.maximum(scales, 1)
    if (np.abs(scales * grid.shape[ratios.argmax(axis=1)] - input_shape) > tolerance).any():
        raise _make_shape_error(grid, operation)
