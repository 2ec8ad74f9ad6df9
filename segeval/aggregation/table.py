"""The rows of a run, as a case × structure × column array."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import compress, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from segeval.csv_files import Block, CategoricalColumn, Sheet
from segeval.errors import MetricError, format_list
from segeval.kernels import Bytes, Floats, Ints
from segeval.metrics.metric import Metric
from segeval.protocol.model import Protocol
from segeval.scoring.reference import Grid
from segeval.scoring.rows import Column, Status

if TYPE_CHECKING:
    from segeval.scoring.scores import Rows

_UNREAD_STATUS = 255  # not a `Status`
_ROWS_PER_BATCH = 1 << 10
KEY_COLUMNS = ("case", "structure", "status")


def convert_to_cells(values: Floats, is_integer: Sequence[bool]) -> list[list[Any]]:
    """Convert `values` to lists of Python numbers: int in `is_integer` columns, None for NaN."""
    columns = _convert_to_columns(values, is_integer)
    return list(map(list, zip(*(column.tolist() for column in columns), strict=True)))


def _convert_to_columns(values: Floats, is_integer: Sequence[bool]) -> list[np.ndarray]:
    """Split `values` into columns: of int64 if `is_integer`, and of objects if any NaN becomes None."""
    is_undefined = np.isnan(values)
    columns = list(values.T)
    with np.errstate(invalid="ignore"):  # NaN has no integer value, and is replaced below
        for index in compress(range(len(columns)), is_integer):
            columns[index] = columns[index].astype(np.int64)
    for index in np.flatnonzero(is_undefined.any(axis=0)).tolist():
        columns[index] = columns[index].astype(object)
        columns[index][is_undefined[:, index]] = None
    return columns


def compute_max_distance(protocol: Protocol, grids: Iterable[Grid]) -> float:
    """Return the largest diagonal penalty of `grids`, which bounds all distances.

    Return infinity if `empty.penalty_mm` is a number, which is not a bound.
    """
    penalties = [grid.penalty for grid in grids] if protocol.empty.penalty_mm == "diagonal" else []
    return max(penalties, default=np.inf)


class Samples(NamedTuple):
    """The samples that a cohort metric collected for one structure."""

    cases: Ints  # each sample's index into `ScoreTable.cases`
    values: Floats  # sample × value

    def select_cases(self, indices: Sequence[int]) -> Samples:
        """Keep the samples of the cases at the sorted `indices`, and renumber those cases from 0."""
        is_selected = np.isin(self.cases, indices)
        return Samples(np.searchsorted(indices, self.cases[is_selected]), self.values[is_selected])


def group_samples(rows: np.ndarray, structure_count: int) -> list[Samples]:
    """Split `rows` of (structure index, case index, values...) by structure, keeping their order."""
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    parts = np.split(rows, np.searchsorted(rows[:, 0], range(1, structure_count)))
    return [Samples(part[:, 1].astype(np.int64), part[:, 2:]) for part in parts]


@dataclass(frozen=True)
class ScoreTable:
    """The scores of every case and structure of a cohort: the content of cases.csv."""

    cases: list[str]  # sorted
    structures: list[str]  # in the protocol's order
    columns: dict[str, bool]  # column name → whether it holds integers
    statuses: Bytes  # case × structure, of `Status` values
    values: Floats  # case × structure × column; NaN where undefined
    case_columns: dict[str, list[str]] = field(default_factory=dict)  # text, one value per case
    # By intermediate name, then by structure index.
    samples: dict[str, list[Samples]] = field(default_factory=dict)
    max_distance: float = np.inf  # upper bound of all distances; see `compute_max_distance`
    voxel_sizes: Floats | None = None  # each case's voxel volume, if counts are pooled by volume

    def column(self, name: str) -> Floats:
        """Return a case × structure view of the column `name`."""
        return self.values[:, :, list(self.columns).index(name)]

    def get_metric_range(self, metric: Metric) -> tuple[float, float]:
        """Return the `(low, high)` bounds of `metric` in this cohort."""
        return (0, self.max_distance) if metric.is_distance else metric.range

    def get_max_difference(self, metric: Metric) -> float:
        """Return the width of the range of `metric`, which bounds any paired difference."""
        low, high = self.get_metric_range(metric)
        return high - low

    @property
    def patient_indices(self) -> Ints:
        """`patients`, or one distinct index per case if the patients are unknown."""
        return np.arange(len(self.cases)) if self.patients is None else self.patients

    @property
    def patients(self) -> Ints | None:
        """Each case's patient index, or None if there is no `patient` column.

        A case with an empty cell is a separate patient.
        """
        if "patient" not in self.case_columns:
            return None
        ids = [
            patient or f"\0{case}"
            for case, patient in zip(self.cases, self.case_columns["patient"], strict=True)
        ]
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(patient, len(numbers)) for patient in ids])

    def compute_digest(self, metrics: Sequence[Metric]) -> str:
        """Return the SHA-256 of the statuses, the samples and the columns of `metrics`.

        It covers the values and not the CSV text, whose line endings Git may change.
        """
        digest = hashlib.sha256(self.statuses.tobytes())
        columns = [self.column(metric.name) for metric in metrics]
        for column in [
            *columns,
            *(s.values for name in sorted(self.samples) for s in self.samples[name]),
        ]:
            # NaN and zero each have several bit patterns.
            values = np.nan_to_num(column, nan=np.inf) + 0.0
            digest.update(values.astype("<f8").tobytes())
        return digest.hexdigest()

    def select_cases(self, indices: Sequence[int]) -> ScoreTable:
        """Return a table of only the cases at the sorted `indices`."""
        return replace(
            self,
            cases=[self.cases[i] for i in indices],
            statuses=self.statuses[indices],
            values=self.values[indices],
            voxel_sizes=None if self.voxel_sizes is None else self.voxel_sizes[indices],
            case_columns={
                name: [cells[i] for i in indices] for name, cells in self.case_columns.items()
            },
            samples={
                name: [s.select_cases(indices) for s in structure_samples]
                for name, structure_samples in self.samples.items()
            },
        )

    @property
    def written_columns(self) -> list[str]:
        """The numeric columns of cases.csv: all but `tn`, which is used only for pooling."""
        return [name for name in self.columns if name != "tn"]

    @property
    def header(self) -> list[str]:
        """The column names of cases.csv."""
        return [*KEY_COLUMNS, *self.written_columns, *self.case_columns]

    def to_sheet(self) -> Sheet:
        """Return the content of cases.csv."""
        return Sheet.from_blocks(self.header, self.iter_blocks)

    def records(self) -> Iterator[Sequence[Any]]:
        """Yield rows in the order of `header`, sorted by case and structure, with None for undefined."""
        return self.to_sheet().records()

    def iter_blocks(self) -> Iterator[Block]:
        """Yield the columns of `records`, for as many cases at a time as fill `_ROWS_PER_BATCH` rows."""
        if not (structure_count := len(self.structures)):
            return
        order = np.array(sorted(range(structure_count), key=self.structures.__getitem__))
        status_names = [status.display_name for status in Status]
        case_count = max(_ROWS_PER_BATCH // structure_count, 1)
        for first in range(0, len(self.cases), case_count):
            cases = slice(first, first + case_count)
            statuses = self.statuses[cases].take(order, axis=1).ravel()
            values = self.values[cases].take(order, axis=1).reshape(len(statuses), -1)
            numbers = _convert_to_columns(values, list(self.columns.values()))
            case_indices, positions = np.divmod(np.arange(len(statuses)), structure_count)
            yield [
                CategoricalColumn(self.cases[cases], case_indices),
                CategoricalColumn(self.structures, order[positions]),
                CategoricalColumn(status_names, statuses),
                *map(
                    dict(zip(self.columns, numbers, strict=True)).__getitem__, self.written_columns
                ),
                *(CategoricalColumn(c[cases], case_indices) for c in self.case_columns.values()),
            ]

    @classmethod
    def from_rows(
        cls,
        rows_by_case: Mapping[str, Sequence[Rows]],
        row_names: Mapping[str, str],
        columns: Sequence[Column],
    ) -> ScoreTable:
        """Copy scored rows into a table.

        Args:
            rows_by_case: Each case's blocks of rows, which together cover every structure. A case
                with no blocks is not annotated.
            row_names: Each structure of the table, mapped to its name in `Rows.structures`.
            columns: The columns of `Rows.values`.

        Raises:
            MetricError: The samples of one cohort metric differ in length.
        """
        is_integer = {column.name: column.is_integer for column in columns}
        row_indices = {row: index for index, row in enumerate(row_names.values())}
        statuses = np.empty((len(rows_by_case), len(row_indices)), np.uint8)
        values = np.empty((*statuses.shape, len(is_integer)))
        samples = defaultdict(list)

        @lru_cache(maxsize=64)  # most cases have the same rows
        def index_rows(names: tuple[str, ...]) -> tuple[Ints, Ints | slice]:
            """Return the table index of each of `names` or -1, and a selector of those that have one."""
            # A sweep threshold can produce a label that is not in `row_names`. It is dropped.
            indices = np.array([row_indices.get(name, -1) for name in names], int)
            return indices, np.flatnonzero(indices >= 0) if -1 in indices else slice(None)

        for index, blocks in enumerate(rows_by_case.values()):
            if not blocks:
                statuses[index], values[index] = Status.NOT_ANNOTATED, np.nan
            for rows in blocks:
                indices, known = index_rows(tuple(rows.structures))
                statuses[index][indices[known]] = rows.statuses[known]
                values[index][indices[known]] = rows.values[known]
                for name, case_samples in rows.samples.items():
                    indexed_samples = np.insert(case_samples, 1, index, axis=1)
                    indexed_samples[:, 0] = indices[case_samples[:, 0].astype(int)]
                    samples[name].append(indexed_samples[indexed_samples[:, 0] >= 0])
        table = cls(list(rows_by_case), list(row_names), is_integer, statuses, values)
        for name, arrays in samples.items():
            if len(widths := sorted({array.shape[1] - 2 for array in arrays})) > 1:
                raise MetricError(
                    f"The metric '{name}' collects rows of different lengths ({format_list(widths)}). "
                    "Collect the same number of values in every row."
                )
            table.samples[name] = group_samples(np.vstack(arrays), len(row_indices))
        return table

    @classmethod
    def from_records(
        cls,
        header: Sequence[str],
        records: Iterable[Sequence[str]],
        cases: list[str],
        structures: list[str],
        columns: Sequence[Column],
    ) -> ScoreTable:
        """Parse the `header` and `records` of cases.csv.

        Raises ValueError or KeyError unless it has the written `columns`, and exactly one record
        for each combination of `cases` and `structures`.
        """
        stored_columns = {column.name: column.is_integer for column in columns if column.is_written}
        first, stop = len(KEY_COLUMNS), len(KEY_COLUMNS) + len(stored_columns)
        if list(header[first:stop]) != list(stored_columns):
            raise ValueError("its columns have changed")
        cases = sorted(cases)
        case_index = {name: index for index, name in enumerate(cases)}
        structure_index = {name: index for index, name in enumerate(structures)}
        status_index = {status.display_name: status.value for status in Status}
        statuses = np.full(len(cases) * len(structures), _UNREAD_STATUS, np.uint8)
        values = np.empty((len(statuses), len(stored_columns)))
        texts = dict[int, Sequence[str]]()
        row_count = 0
        record_iterator = iter(records)
        # Parse in batches, since the text takes far more memory than the numbers.
        while rows := list(islice(record_iterator, _ROWS_PER_BATCH)):
            cells = [case_index[r[0]] * len(structures) + structure_index[r[1]] for r in rows]
            statuses[cells] = [status_index[row[2]] for row in rows]
            row_count = row_count + len(rows)
            numbers = [cell or "nan" for row in rows for cell in row[first:stop]]
            values[cells] = np.array(numbers, float).reshape(len(rows), -1)
            if len(header) > stop:
                texts |= {case_index[row[0]]: row for row in rows}
        if row_count != len(statuses) or _UNREAD_STATUS in statuses:
            raise ValueError("rows are missing or repeated")
        case_columns = {
            header[column]: [texts[i][column] if texts else "" for i in range(len(cases))]
            for column in range(stop, len(header))
        }
        shape = (len(cases), len(structures))
        return cls(
            cases,
            structures,
            stored_columns,
            statuses.reshape(shape),
            values.reshape(*shape, len(stored_columns)),
            case_columns,
        )
