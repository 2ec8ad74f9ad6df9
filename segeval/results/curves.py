"""froc.csv and reliability.csv, computed from the per-case samples."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from segeval.aggregation.cohort_metrics import get_samples
from segeval.aggregation.misses import find_unscored_rows
from segeval.aggregation.table import ScoreTable
from segeval.csv_files import Sheet
from segeval.metrics.intermediates import RELIABILITY
from segeval.metrics.lesions.confidences import DETECTIONS, UNDETECTED, DetectionCurve
from segeval.protocol.model import Protocol
from segeval.stats.descriptive import to_json_number
from segeval.storage import output_files


def build_curve_sheets(table: ScoreTable, protocol: Protocol) -> dict[str, Sheet]:
    """Return the curves for which `protocol` collects samples, by file name."""
    sheets = {}
    if DETECTIONS in protocol.collectors:
        header = ("structure", "threshold", "false_per_case", "recall", "precision")
        sheets[output_files.FROC] = Sheet(header, partial(_iter_froc_records, table))
    if RELIABILITY in protocol.collectors:
        columns = ("structure", "from", "to", "voxels", "mean_probability", "share_true")
        bin_count = protocol.prediction.calibration_bins
        sheets[output_files.RELIABILITY] = Sheet(
            columns, partial(_iter_reliability_records, table, bin_count)
        )
    return sheets


def _iter_froc_records(table: ScoreTable) -> Iterator[list[Any]]:
    """Yield the records of froc.csv, one per structure and confidence threshold.

    A structure with an unscored row is skipped, since its false lesion count is unknown.
    """
    is_unscored = np.asarray(find_unscored_rows(table).any(axis=0))
    for index, structure in enumerate(table.structures):
        rows = get_samples(table, DETECTIONS.name, index).values
        if len(rows) and not is_unscored[index]:
            confidence, true_counts, false_counts, cases = rows.T
            curve = DetectionCurve.from_confidences(
                confidence, true_counts, false_counts, np.ones((1, len(rows)))
            )
            with np.errstate(invalid="ignore"):
                precision = curve.true / (curve.true + curve.false)
                points = np.vstack(
                    [curve.thresholds, curve.false / cases.sum(), curve.recall, precision]
                )
            for point in points.T[curve.thresholds > UNDETECTED].tolist():
                yield [structure, *map(to_json_number, point)]


def _iter_reliability_records(table: ScoreTable, bin_count: int) -> Iterator[list[Any]]:
    """Yield the records of reliability.csv, one per structure and nonempty probability bin."""
    for index, structure in enumerate(table.structures):
        if len(rows := get_samples(table, RELIABILITY.name, index).values):
            sums = (np.bincount(rows[:, 0].astype(int), column).tolist() for column in rows.T[1:])
            for bin_index, (voxels, probability_sum, foreground_voxels) in enumerate(
                zip(*sums, strict=True)
            ):
                if voxels:
                    bin_edges = bin_index / bin_count, (bin_index + 1) / bin_count
                    yield [
                        structure,
                        *bin_edges,
                        int(voxels),
                        probability_sum / voxels,
                        foreground_voxels / voxels,
                    ]
