"""The signals that compare a reference mask with the same structure in the other cases."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from segeval.aggregation.formatting import format_length
from segeval.auditing.features import CohortFeatures
from segeval.auditing.flags import (
    MAX_PREVALENCE,
    MAX_STRENGTH,
    MIN_CASES,
    Flag,
    Signal,
    compute_rarity,
)
from segeval.auditing.outliers import compute_median, estimate_distribution, sample_cases
from segeval.auditing.shapes import Shapes
from segeval.errors import format_count, format_list
from segeval.kernels import Bools, Ints

MIN_Z = 5.0
_LOG_EXTENT_SD_FLOOR = 0.05
_MIN_DUPLICATE_VOXELS = 10  # smaller masks may be equal by chance
_SPACING_RATIO, _MAX_SIMILAR_SPACINGS, _SPACING_SAMPLE = 1.5, 0.01, 1000
_AXIS_NAMES = ("left to right", "front to back", "head to foot")


def flag_masks(features: CohortFeatures, shapes: Shapes) -> Iterator[Flag]:
    """Yield the flags of these signals. `shapes` is case × structure."""
    for index, case in enumerate(features.cases):
        if case.error:
            yield Flag(index, None, Signal.UNREADABLE, MAX_STRENGTH, case.error)
    yield from _flag_missing(features, shapes)
    yield from _flag_excess(shapes, Signal.GAP, "gaps", _describe_gaps)
    yield from _flag_excess(
        shapes, Signal.ISLAND, "islands", partial(_describe_islands, features.unit)
    )
    yield from _flag_duplicates(features, shapes)
    yield from _flag_spacings(features)
    yield from _flag_extents(features, shapes)


def _find_excess_counts(
    counts: Ints, is_known: Bools, signal: Signal
) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the cells of `counts` above a value that nearly all other known cases have.

    Each is (case index, structure index, that value, the cases that have it, the other cases).
    """
    usual = np.nan_to_num(compute_median(np.where(is_known, counts, np.nan))).astype(int)
    other_counts, usual_counts = (
        is_known.sum(axis=0) - 1,
        (is_known & (counts == usual)).sum(axis=0),
    )
    is_regular = other_counts - usual_counts <= MAX_PREVALENCE * other_counts
    is_flagged = is_known & (counts > usual) & is_regular & (other_counts + 1 >= MIN_CASES[signal])
    for row, column in np.argwhere(is_flagged).tolist():
        yield row, column, usual.item(column), usual_counts.item(column), other_counts.item(column)


def _flag_missing(features: CohortFeatures, shapes: Shapes) -> Iterator[Flag]:
    is_absent = (shapes["count"] == 0).astype(int)
    for row, column, _, usual_count, other_count in _find_excess_counts(
        is_absent, features.stack("is_usable"), Signal.MISSING
    ):
        reason = f"It is absent, and {usual_count:,} of {other_count:,} other cases have it."
        strength = compute_rarity(other_count - usual_count, other_count)
        yield Flag(row, column, Signal.MISSING, strength, reason)


def _flag_excess(
    shapes: Shapes, signal: Signal, count_field: str, describe: Callable[[Any], tuple[str, Any]]
) -> Iterator[Flag]:
    """Flag each mask whose `count_field` is unusually high. `describe` gives a record's text and voxel."""
    for row, column, usual, usual_count, other_count in _find_excess_counts(
        shapes[count_field], shapes["count"] > 0, signal
    ):
        text, voxel = describe(shapes[row, column])
        reason = (
            f"It has {text}; {usual_count:,} of {other_count:,} other cases have {usual or 'none'}."
        )
        strength = compute_rarity(other_count - usual_count, other_count)
        yield Flag(row, column, signal, strength, reason, voxel)


def _describe_gaps(shape: Any) -> tuple[str, Any]:
    qualifier = "the first " if shape["gaps"] > 1 else ""
    size = format_count(shape["gap_slices"], "axial slice")
    return f"{format_count(shape['gaps'], 'gap')}, {qualifier}of {size}", shape["gap_voxel"]


def _describe_islands(unit: str, shape: Any) -> tuple[str, Any]:
    qualifier = "the furthest " if shape["islands"] > 1 else ""
    size = format_count(shape["island_count"], "pixel" if unit == "pixel" else "voxel")
    distance = format_length(shape["island_distance"], unit)
    text = f"{format_count(shape['islands'], 'island')}, {qualifier}of {size} and {distance} away"
    return text, shape["island_voxel"]


def _flag_duplicates(features: CohortFeatures, shapes: Shapes) -> Iterator[Flag]:
    names = features.structure_names
    for row, case in enumerate(features.cases):
        for column, other in case.copies.items():
            reason = f"It is identical to {names[other]} in this case."
            yield Flag(row, column, Signal.DUPLICATE, MAX_STRENGTH, reason)
    for column in range(len(names)):
        rows_by_hash = defaultdict[int, list[int]](list)
        rows = np.flatnonzero(shapes["count"][:, column] >= _MIN_DUPLICATE_VOXELS)
        for row, mask_hash in zip(
            rows.tolist(), shapes["hash"][rows, column].tolist(), strict=True
        ):
            rows_by_hash[mask_hash].append(row)
        for group in (group for group in rows_by_hash.values() if group[1:]):
            for row in group:
                other_name = features.case_names[group[row == group[0]]]
                others = [other_name, format_count(len(group) - 2, "more case")][: len(group) - 1]
                reason = f"It is identical to that of {format_list(others)}."
                yield Flag(row, column, Signal.DUPLICATE, MAX_STRENGTH, reason)


def _flag_spacings(features: CohortFeatures) -> Iterator[Flag]:
    spacings = features.stack("spacing")
    rows = np.flatnonzero(~np.isnan(spacings[:, 0]))
    if len(rows) < MIN_CASES[Signal.SPACING]:
        return
    logarithms = np.log(spacings[rows])
    sample, usual = sample_cases(logarithms, _SPACING_SAMPLE).T.copy(), compute_median(spacings)
    max_similar = max(1, _MAX_SIMILAR_SPACINGS * sample.shape[1])  # including the case itself
    for row, logarithm in zip(rows.tolist(), logarithms, strict=True):
        differences = np.abs(sample - logarithm[:, None]).max(axis=0)
        if np.count_nonzero(differences < np.log(_SPACING_RATIO)) <= max_similar:
            texts = [
                " × ".join(f"{size:.3g}" for size in sizes) for sizes in (spacings[row], usual)
            ]
            reason = f"The spacing is {texts[0]} {features.unit}, and the median is {texts[1]}."
            strength = np.median(differences) / np.log(_SPACING_RATIO)
            yield Flag(row, None, Signal.SPACING, strength, reason)


def _flag_extents(features: CohortFeatures, shapes: Shapes) -> Iterator[Flag]:
    logarithms = np.log(shapes["extent"])
    median, deviation = estimate_distribution(
        logarithms, _LOG_EXTENT_SD_FLOOR, MIN_CASES[Signal.EXTENT]
    )
    one_voxel = np.log1p(features.stack("spacing")[:, None] / np.exp(median))
    z = np.nan_to_num(np.abs(logarithms - median) / np.maximum(deviation, one_voxel))
    for row, column in np.argwhere(z.max(axis=2, initial=0) >= MIN_Z).tolist():
        axis = z[row, column].argmax()
        direction = _AXIS_NAMES[axis] if features.cases[row].has_directions else f"on axis {axis}"
        length, usual = (
            format_length(value, features.unit)
            for value in (shapes["extent"][row, column, axis], np.exp(median[column, axis]))
        )
        reason = f"It measures {length} {direction}, and the median is {usual}."
        yield Flag(row, column, Signal.EXTENT, z[row, column, axis] / MIN_Z, reason)
