"""The rows of an audit, as the viewer lists and opens them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from segeval.auditing.review import ReviewRow
from segeval.report.row_data import Column
from segeval.results.results import Results
from segeval.scoring.rows import FAILURE_STATUSES


class Review:
    """The `rows` of an audit, each with the one of `models` and the structure that it opens."""

    def __init__(self, rows: Sequence[ReviewRow], models: Mapping[str, Results]) -> None:
        tables = {name: results.table for name, results in models.items()}
        structures = {name: set(table.structures) for name, table in tables.items()}
        predicted_cases = {
            name: {
                table.cases[index]
                for index in np.flatnonzero(~np.isin(table.statuses, FAILURE_STATUSES).all(axis=1))
            }
            for name, table in tables.items()
        }
        self._rows = rows
        self._keys: list[tuple[str, str]] = []  # the model and structure of each row
        self._rows_by_cell: dict[tuple[str, str], list[ReviewRow]] = {}
        for row in rows:
            # A row of a whole case opens its first structure.
            structure = row.structure or next(iter(tables.values())).structures[0]
            model = max(
                tables, key=lambda n: (structure in structures[n], row.case in predicted_cases[n])
            )
            self._keys.append((model, structure))
            self._rows_by_cell.setdefault((row.case, structure), []).append(row)

    def build_columns(self) -> dict[str, Column]:
        """Return the columns of the viewer's table, in the order of the ranks."""
        return {
            "case": Column.from_texts(row.case for row in self._rows),
            "structure": Column.from_texts(structure for _, structure in self._keys),
            "rank": Column(np.arange(1, len(self._rows) + 1)),
            "score": Column(np.array([row.score for row in self._rows]), None, 2),
            "signals": Column.from_texts(row.signals for row in self._rows),
            "model": Column.from_texts(model for model, _ in self._keys),
        }

    def get_reason(self, case: str, structure: str) -> str:
        """Return why the row is listed, or an empty text if it is not."""
        return " ".join(row.reason for row in self._rows_by_cell.get((case, structure), ()))

    def get_position(self, case: str, structure: str) -> list[float | None] | None:
        """Return the world position that the row's reason concerns, if it has one."""
        rows = self._rows_by_cell.get((case, structure), ())
        return next(([r.x_mm, r.y_mm, r.z_mm] for r in rows if r.x_mm is not None), None)
