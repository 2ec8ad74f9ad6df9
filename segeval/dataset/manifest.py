"""Reading a manifest: a CSV file or workbook that lists or selects cases, with metadata for each."""

from __future__ import annotations

import csv
import re
import zipfile
import zlib
from dataclasses import dataclass
from datetime import datetime, time
from itertools import zip_longest
from pathlib import Path
from typing import Any
from unicodedata import normalize

from segeval.csv_files import Row, detect_delimiter, find_header, iter_rows
from segeval.errors import UsageError
from segeval.masks.segmentation import Side

CASE = "case"
_HEADINGS = {
    **dict.fromkeys(("case", "caseid", "casename"), CASE),
    **dict.fromkeys(("patient", "patientid", "subject", "subjectid", "participantid"), "patient"),
    **dict.fromkeys(("prediction", "pred"), "prediction"),
    **dict.fromkeys(("reference", "ref", "gt"), "reference"),
    "fold": "fold",
}

MAX_BYTES = 1 << 26
MAX_CELLS = 1 << 25
_CELL = re.compile(rb"""<(?:\w+:)?c [^<>]*?r=["']([A-Za-z]+)(\d+)["'][^<>]*(?<!/)>""")


@dataclass(frozen=True)
class Manifest:
    """The parsed rows of a manifest. There is at least one, and every cell is a string."""

    path: Path
    rows: dict[int, dict[str, str]]  # by line number, then by normalized heading

    @property
    def headings(self) -> list[str]:
        return list(next(iter(self.rows.values())))

    @property
    def listed_sides(self) -> list[Side]:
        """The sides whose paths have a column in the manifest."""
        return [side for side in (Side.PREDICTION, Side.REFERENCE) if side in self.headings]


def read_manifest(path: Path) -> Manifest:
    """Parse the CSV file or workbook at `path`. Cells stay strings, so 007 is not 7.

    Raises `UsageError` if it is unreadable, or has no data rows, a duplicate heading or a value
    without a heading.
    """
    (_, cells), *data_rows = _read_from_header(path)
    header = [normalize_heading(cell) for cell in cells]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path} has two '{repeated[0]}' columns. Rename one.")
    rows: dict[int, dict[str, str]] = {}
    spellings: dict[tuple[str, str], str] = {}

    def get_canonical_spelling(name: str, cell: str) -> str:
        """Return the first spelling of `cell` in column `name`, ignoring case and Unicode form.

        This makes 'Male' and 'male' one subgroup. Case names and paths are unchanged.
        """
        if name in (CASE, *Side):
            return cell
        return spellings.setdefault((name, normalize("NFKC", cell).casefold()), cell)

    for line, cells in data_rows:
        pairs = list(zip_longest(header, cells, fillvalue=""))
        # A clinical sheet often has a legend in unnamed columns next to its table.
        is_legend = CASE not in header and len(cells) <= len(header)
        if not is_legend and any(cell for name, cell in pairs if not name):
            raise UsageError(
                f"{path}, line {line}: has a value under no heading. Name its column, or quote a "
                "value that contains the delimiter."
            )
        rows[line] = {name: get_canonical_spelling(name, cell) for name, cell in pairs if name}
    if not rows:
        raise UsageError(f"{path} lists no case. Add a row for each case under its header.")
    return Manifest(path, rows)


def normalize_heading(cell: str) -> str:
    """Return the standard column name for `cell` ("Case ID" is "case"), or else `cell` in lower case."""
    return _HEADINGS.get(re.sub(r"[\W_]", "", cell).casefold(), " ".join(cell.lower().split()))


def _has_case_heading(cells: list[str]) -> bool:
    return CASE in map(normalize_heading, cells)


def _read_from_header(path: Path) -> list[Row]:
    """Return the non-empty rows of `path` from its header on.

    Raises `UsageError` if there are none.
    """
    rows = read_table_rows(path)
    if not rows:
        raise UsageError(f"{path} has no column headed 'case'. Add a header row that names one.")
    _, header_index = find_header(rows, _has_case_heading)
    return rows[header_index:]


def read_table_rows(path: Path) -> list[Row]:
    """Return the non-empty rows of a CSV file, or of the worksheet with the best header.

    Raises `UsageError` if the file is unreadable, too large, not UTF-8 or invalid CSV.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a manifest.")
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            sheets = _read_worksheets(path)
            return max(sheets, key=lambda rows: find_header(rows, _has_case_heading)[0], default=[])
        text = path.read_text("utf-8-sig")
        return list(iter_rows(text, detect_delimiter(text, _has_case_heading)))
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV ({error}). Check its quotes.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(
            f"{path} is neither UTF-8 text nor an .xlsx workbook. Save it as 'CSV UTF-8' or .xlsx."
        ) from None


def _read_worksheets(path: Path) -> list[list[Row]]:
    """Return the non-empty rows of each worksheet in `path`, with cells as text.

    Raises `UsageError` if the workbook is damaged or locked.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _require_small_workbook(path)
        with CalamineWorkbook.from_path(path) as book:
            sheets = [
                book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names
            ]
            tables = [sheet.to_python(skip_empty_area=False) for sheet in sheets]
    except (
        CalamineError,
        zipfile.BadZipFile,
        EOFError,
        ValueError,
        RuntimeError,
        zlib.error,
    ) as error:
        raise UsageError(
            f"{path} is damaged, locked or not a workbook ({error!s:.80}). Save it again."
        ) from None
    texts = [[list(map(_format_cell_text, row)) for row in table] for table in tables]
    return [[row for row in enumerate(rows, start=1) if any(row[1])] for rows in texts]


def _require_small_workbook(path: Path) -> None:
    """Raise `UsageError` if loading the workbook at `path` would use too much memory.

    The reader decompresses all of it, and allocates every cell up to a sheet's last one.
    """
    with zipfile.ZipFile(path) as archive:
        is_small = sum(part.file_size for part in archive.infolist()) <= 4 * MAX_BYTES
        for name in archive.namelist() if is_small else ():
            if cells := _CELL.findall(archive.read(name)):
                columns = max(26 ** len(letters[:4]) for letters, _ in cells)
                is_small &= columns * max(int(row[:9]) for _, row in cells) <= MAX_CELLS
    if not is_small:
        raise UsageError(f"{path} is too large for a manifest. Copy its table to a new workbook.")


def _format_cell_text(cell: Any) -> str:
    """Return a worksheet value as text, without a midnight time or a trailing `.0`."""
    if isinstance(cell, datetime) and cell.time() == time():
        cell = cell.date()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell).strip()
