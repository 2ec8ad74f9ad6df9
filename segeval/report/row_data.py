"""Columnar encoding of score rows and lesions for table.js, in the report and the viewer."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from segeval.aggregation.formatting import format_with_unit
from segeval.aggregation.subgroups import get_subgroup_values, list_subgroup_columns
from segeval.analysis.grades import GRADES, Grades
from segeval.kernels import Floats
from segeval.results.results import Results
from segeval.scoring.rows import RAW_PREFIX, Status
from segeval.storage import output_files

SEVERITY = "× limit"
_LESION_DECIMALS = {
    "lesion": 0,
    "partner": 0,
    "partners": 0,
    "x_mm": 2,
    "y_mm": 2,
    "z_mm": 2,
    "hd95": 2,
}


class Column(NamedTuple):
    """One table column: numeric with `decimals`, or dictionary-encoded text if it has `names`."""

    values: NDArray[Any]  # of a text column, indices into `names`
    names: Sequence[str] | None = None
    decimals: int = 0

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Column:
        """Dictionary-encode `texts`, in order of first appearance."""
        index_by_text: dict[str, int] = {}
        indices = [index_by_text.setdefault(text, len(index_by_text)) for text in texts]
        return cls(np.array(indices, np.int32), list(index_by_text))


def build_row_columns(results: Results, grades: Grades) -> dict[str, Column]:
    """Return the columns by heading, with one entry per case and structure in case-major order."""
    table, units, protocol = results.table, results.statistics.units, results.protocol
    cases, structures = np.indices(table.statuses.shape, np.int32).reshape(2, -1)
    columns = {
        "case": Column(cases, table.cases),
        "structure": Column(structures, table.structures),
        "status": Column(table.statuses.ravel(), [status.display_name for status in Status]),
        SEVERITY: Column(grades.severity, None, 2),
    }
    for name in table.written_columns:
        is_length = units.get(name.removeprefix(RAW_PREFIX)) == units["length"]
        decimals = 0 if table.columns[name] else 2 if is_length else 4
        if _is_quantity(name, units):
            decimals = _choose_decimals(table.column(name), decimals)
        heading = format_with_unit(name, units) if name in protocol.metrics else name
        columns[heading] = Column(table.column(name), None, decimals)
    if any(grades.count_grades()):
        grade_names = ["", *(grade.name for grade in GRADES), "Missed or false lesions"]
        has_only_lesion_errors = (grades.cells == 0) & (grades.lesion_severity > 0)
        cells = np.where(has_only_lesion_errors, len(GRADES), grades.cells)
        columns["reading"] = Column(cells.ravel() + 1, grade_names)
    # A manifest's other columns may identify a patient.
    for name in [
        *list_subgroup_columns(table, protocol),
        *table.case_columns.keys() & {"resampled"},
    ]:
        column = Column.from_texts(get_subgroup_values(table, name, protocol))
        columns[f"{name} " if name in (*columns, "model") else name] = column._replace(
            values=column.values[cases]
        )
    return columns


def build_lesion_columns(results: Results) -> dict[str, Column]:
    """Return the columns of the lesion table by heading, or {} if there is none."""
    sheet = results.sheets.get(output_files.LESIONS)
    if not sheet:
        return {}
    return {
        name: Column.from_texts(cells)
        if isinstance(cells[0], str)
        else _build_lesion_column(name, np.array(cells, float))
        for name, cells in zip(sheet.header, zip(*sheet.records(), strict=True), strict=False)
    }


def _build_lesion_column(name: str, values: Floats) -> Column:
    """Return the lesion column `name`; distances and volumes get decimals that suit `values`."""
    decimals = _LESION_DECIMALS.get(name, 4)
    if name in ("hd95", "volume_ml"):
        decimals = _choose_decimals(values, decimals)
    elif name.endswith("_mm"):  # a coordinate may be near 0 at any scale
        decimals = _choose_decimals(np.nanmax(np.abs(values), initial=0, keepdims=True), decimals)
    return Column(values, None, decimals)


def _is_quantity(name: str, units: Mapping[str, str]) -> bool:
    """Return True if column `name` holds a distance or a volume."""
    unit = units.get(name.removeprefix(RAW_PREFIX), "")
    return name.endswith("_ml") or unit not in ("", "count")


def _choose_decimals(values: Floats, minimum: int) -> int:
    """Return at least `minimum` decimals, enough that no nonzero entry of `values` rounds to zero.

    The median keeps two significant digits. Entries under 1e-9 of the largest are rounding error.
    """
    magnitudes = np.abs(values[np.isfinite(values)])
    magnitudes = magnitudes[magnitudes > 1e-9 * magnitudes.max(initial=0)]
    if not magnitudes.size:
        return minimum
    smallest, median = np.floor(np.log10([magnitudes.min(), np.median(magnitudes)]))
    return int(max(minimum, -smallest, 1 - median))


def concatenate_model_columns(tables: Mapping[str, dict[str, Column]]) -> dict[str, Column]:
    """Concatenate the rows of several models' `tables`, keeping the columns common to all."""
    tables = {name: entry for name, entry in tables.items() if entry}
    if not tables:
        return {}
    sizes, joined = [entry["case"].values.size for entry in tables.values()], {}
    for heading, first in next(iter(tables.values())).items():
        parts = [entry[heading] for entry in tables.values() if heading in entry]
        if len(parts) < len(tables):
            continue
        if len(parts) == 1:
            joined[heading] = first
        elif first.names is None:
            joined[heading] = first._replace(
                values=np.concatenate([p.values.ravel() for p in parts]),
                decimals=max(part.decimals for part in parts),
            )
        else:
            merged = Column.from_texts(name for part in parts for name in part.names or ())
            index_maps = np.split(
                merged.values, np.cumsum([len(part.names or ()) for part in parts])
            )
            values = [entry[part.values] for entry, part in zip(index_maps, parts, strict=False)]
            joined[heading] = merged._replace(values=np.concatenate(values))
    models = {"model": Column(np.repeat(np.arange(len(sizes)), sizes), list(tables))}
    names = {heading: joined[heading] for heading in ("case", "structure")}
    return names | models | joined if sizes[1:] else joined | models


def encode_columns(columns: Mapping[str, Column]) -> list[dict[str, Any]]:
    """Encode each column in base64 as fixed-point int16 or int32, or as float64 if neither fits.

    An integer type's minimum represents NaN, and its maximum represents infinity.
    """
    result = []
    for heading, (values, names, decimals) in columns.items():
        scaled = np.rint(values.ravel() * 10.0**decimals)
        max_magnitude = np.abs(scaled).max(initial=0, where=np.isfinite(scaled))
        bits = 16 if max_magnitude < (1 << 15) - 1 else 32 if max_magnitude < (1 << 31) - 1 else 64
        if bits < 64:
            end = 1 << (bits - 1)
            scaled = np.nan_to_num(scaled, nan=-end, posinf=end - 1).astype(f"<i{bits // 8}")
        data = b64encode(scaled.tobytes()).decode()
        result.append(
            {"heading": heading, "names": names, "decimals": decimals, "bits": bits, "data": data}
        )
    return result
