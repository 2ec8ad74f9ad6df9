"""Per-structure volume differences for Bland-Altman plots."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segeval.aggregation.table import ScoreTable
from segeval.kernels import Floats
from segeval.metrics.intermediates import AGREEMENT_LIMIT
from segeval.scoring.rows import VOLUME_COLUMNS, Status


class VolumeDifferences(NamedTuple):
    """The mean and the difference of both volumes of one structure, for each of `cases`."""

    structure: str
    cases: list[str]
    means: Floats
    differences: Floats  # prediction − reference

    @property
    def limits_and_bias(self) -> tuple[float, float, float]:
        """The lower limit of agreement, the bias and the upper limit."""
        bias = float(self.differences.mean())
        half_width = AGREEMENT_LIMIT * float(self.differences.std(ddof=1))
        return bias - half_width, bias, bias + half_width


def compute_volume_differences(table: ScoreTable) -> Iterator[VolumeDifferences]:
    """Yield an entry for each structure with at least two rows in which both masks are nonempty."""
    reference, predicted = map(table.column, VOLUME_COLUMNS)
    for index, name in enumerate(table.structures):
        rows = np.flatnonzero(table.statuses[:, index] == Status.OK)
        predicted_volumes, reference_volumes = predicted[rows, index], reference[rows, index]
        if len(rows) > 1:
            yield VolumeDifferences(
                name,
                [table.cases[row] for row in rows],
                (predicted_volumes + reference_volumes) / 2,
                predicted_volumes - reference_volumes,
            )
