"""The status and numeric columns of a structure's result row."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum
from math import nan
from typing import Any, NamedTuple

import numpy as np

from segeval.errors import MetricError
from segeval.kernels import Floats
from segeval.masks.components import label_components
from segeval.metrics.batch import ArrayFormula, PairBatch
from segeval.metrics.metric import CaseMetric, Metric
from segeval.metrics.pair import Intermediate, Pair
from segeval.protocol.model import Protocol

VOLUME_COLUMNS = ("ref_volume_ml", "pred_volume_ml")
REMOVED_LESIONS_COLUMN = "removed_true_lesions"
RAW_PREFIX = "raw_"


class Status(IntEnum):
    """The status of one structure in one case."""

    OK = 0  # both masks are non-empty
    MISSED = 1  # only the prediction is empty
    SPURIOUS = 2  # only the reference is empty
    ABSENT = 3  # both masks are empty
    MISSING = 4  # the case has no prediction
    ERROR = 5  # the case or structure could not be read or scored
    NOT_ANNOTATED = 6  # the reference does not annotate the structure

    @property
    def display_name(self) -> str:
        """The status as written in result files."""
        return self.name.lower()


FAILURE_STATUSES = (Status.MISSING, Status.ERROR)


def get_pair_status(pair: Pair) -> Status:
    is_predicted, is_in_reference = pair.has_voxels
    if is_in_reference:
        return Status.OK if is_predicted else Status.MISSED
    return Status.SPURIOUS if is_predicted else Status.ABSENT


class Column(NamedTuple):
    """A numeric result column, with the function that computes its value for a pair."""

    name: str
    value: Callable[[Pair], float]  # an `ArrayFormula` computes a whole batch at once
    is_integer: bool = False  # whether the values are integers
    is_written: bool = True  # whether cases.csv includes the column
    is_raw: bool = False  # whether `value` takes the pair before post-processing


def build_row_columns(protocol: Protocol, is_prediction_missing: bool = False) -> list[Column]:
    """List a row's numeric columns in the order of cases.csv, followed by the unwritten `tn`."""

    def build_metric_column(metric: Metric) -> Column:
        get_value: Callable[[Pair], float] = _raise_plugin_not_loaded
        if isinstance(metric, CaseMetric):
            get_value = (
                metric.score_missing_prediction if is_prediction_missing else metric.row_function
            )
        return Column(metric.name, get_value, _is_integer_valued(metric))

    metric_columns = list(map(build_metric_column, protocol.case_metrics))
    columns = metric_columns + _COUNT_COLUMNS
    if protocol.has_extents:
        columns.append(
            Column("ignored_volume_ml", lambda pair: pair.ignored_voxels * pair.voxel_ml)
        )
    if protocol.has_postprocessing:
        columns += [c._replace(name=RAW_PREFIX + c.name, is_raw=True) for c in metric_columns]
        columns.append(Column(REMOVED_LESIONS_COLUMN, _count_removed_lesions, is_integer=True))
    if protocol.reference.raters == "mean":
        columns = [column._replace(is_integer=False) for column in columns]
    return [*columns, _TRUE_NEGATIVE_COLUMN]


def compute_rows(
    batch: PairBatch,
    columns: Sequence[Column],
    needs: Collection[Intermediate[Any]],
    visitors: Iterator[Callable[[Pair], None]] | None = None,
) -> Floats:
    """Return the values of `batch` as pair × column. `needs` are the protocol's.

    The next of `visitors` is called on each pair, while its intermediates are cached.
    """
    values = np.empty((len(batch.pairs), len(columns)))
    pair_functions, raw_indices = {}, []
    for index, column in enumerate(columns):
        if column.is_raw:
            raw_indices.append(index)
        elif isinstance(column.value, ArrayFormula):
            values[:, index] = column.value.compute_batch(batch)
        else:
            pair_functions[index] = column.value
    if pair_functions or visitors:
        pair_values = []
        for pair in batch.iter_pairs(needs):
            pair_values.append([get_value(pair) for get_value in pair_functions.values()])
            if visitors:
                next(visitors)(pair)
        values[:, list(pair_functions)] = pair_values
    if raw_indices:
        # The raw columns repeat the first ones, and equal them for a structure without steps.
        values[:, raw_indices] = values[:, : len(raw_indices)]
        if raw_pairs := {index: pair.raw for index, pair in enumerate(batch.pairs) if pair.raw}:
            values[np.ix_(list(raw_pairs), raw_indices)] = compute_rows(
                PairBatch(list(raw_pairs.values())), columns[: len(raw_indices)], needs
            )
    return values


def get_count_column_slice(protocol: Protocol) -> slice:
    """Return the slice of a row that holds `tp`, `fp` and `fn`."""
    return slice(len(protocol.case_metrics), len(protocol.case_metrics) + 3)


def _raise_plugin_not_loaded(pair: Pair) -> float:
    """Raise `MetricError` for a metric whose plug-in is not loaded.

    Stored results can name such columns. Protocol resolution rejects them before scoring.
    """
    raise MetricError("A plug-in is not loaded. Give its file with --plugin.")


def _is_integer_valued(metric: Metric) -> bool:
    return metric.unit == "count" and metric.source is None  # a plug-in's count may be a mean


def _count_removed_lesions(pair: Pair) -> int:
    """Count the reference's components that the raw prediction touches and the processed one does not."""
    if (raw := pair.raw) is None:
        return 0
    lesions = label_components(
        pair.reference,
        pair.domain.axes,
        pair.protocol.get_lesion_rules(pair.structure).get_connectivity_rank(pair.domain),
    )
    before, after = (
        set(lesions.clip_to_mask(side.prediction).labels.tolist()) for side in (raw, pair)
    )
    return len(before - after)


def _build_count_column(name: str) -> Column:
    """Build the column of the count `name`.

    It is NaN, like `tn`, if the sides are on separate grids: they have volumes, but no overlap.
    """
    formula = ArrayFormula(
        lambda batch: np.where(np.isnan(batch.counts.tn), nan, getattr(batch.counts, name))
    )
    return Column(name, formula, is_integer=True)


_COUNT_COLUMNS = [
    *map(_build_count_column, ("tp", "fp", "fn")),
    Column("ref_volume_ml", ArrayFormula(lambda b: (b.counts.tp + b.counts.fn) * b.voxel_ml)),
    Column("pred_volume_ml", ArrayFormula(lambda b: (b.counts.tp + b.counts.fp) * b.voxel_ml)),
]
# For pooled metrics.
_TRUE_NEGATIVE_COLUMN = Column("tn", ArrayFormula(lambda batch: batch.counts.tn), is_written=False)
