"""CSV files: writing and reading results, and detecting the delimiter and header of users' tables.

Text that a spreadsheet would run as a formula is escaped when it is written.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, TextIO, TypeAlias

import numpy as np
from pydantic_core import to_json

Row: TypeAlias = tuple[int, list[str]]  # line number and cells

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_BLOCK_ROWS = 512
# Text that already looks escaped is escaped again, so that reading is the exact inverse.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")  # noqa: RUF001
# `Sheet.from_csv` parses the cells of all other columns as JSON.
_TEXT_COLUMNS = (
    "case",
    "structure",
    "status",
    "side",
    "reference",
    "prediction",
    "sample",
    "rater",
    "near_reference",
    "near_prediction",
)


@dataclass(frozen=True)
class CategoricalColumn:
    """A column of repeated texts, stored as `indices` into `categories`."""

    categories: Sequence[str]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def tolist(self) -> list[str]:
        return np.array(self.categories, object)[self.indices].tolist()


# The columns of consecutive records. An array holds only numbers and None.
Block: TypeAlias = Sequence[CategoricalColumn | np.ndarray | Sequence[Any]]


class Sheet(NamedTuple):
    """A CSV table whose records are generated lazily."""

    header: Sequence[str]
    records: Callable[[], Iterator[Sequence[Any]]]  # returns a new iterator on each call
    blocks: Callable[[], Iterator[Block]] | None = None  # the same records by column, if so stored

    @classmethod
    def from_blocks(cls, header: Sequence[str], blocks: Callable[[], Iterator[Block]]) -> Sheet:
        """Return the sheet whose records are those of the nonempty blocks that `blocks()` yields."""
        return cls(header, partial(_iter_block_records, blocks), blocks)

    @classmethod
    def from_csv(cls, path: Path) -> Sheet:
        """Load the CSV file at `path`.

        The text is read immediately, since a later run may replace the file. Records are parsed
        lazily.
        """
        text = path.read_bytes().decode("utf-8-sig")
        header = next(_parse_records(io.StringIO(text, newline="")))

        def parse_record(record: list[str]) -> list[Any]:
            cells = zip(header, record, strict=True)
            return [
                cell if name in _TEXT_COLUMNS else json.loads(cell or "null")
                for name, cell in cells
            ]

        return cls(
            header,
            lambda: map(
                parse_record, islice(_parse_records(io.StringIO(text, newline="")), 1, None)
            ),
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return each record as a dictionary keyed by `header`."""
        return [dict(zip(self.header, record, strict=True)) for record in self.records()]


def _iter_block_records(blocks: Callable[[], Iterator[Block]]) -> Iterator[Sequence[Any]]:
    return chain.from_iterable(map(_transpose_block, blocks()))


def _transpose_block(block: Block) -> Iterator[tuple[Any, ...]]:
    """Return the records of `block`, as tuples of Python values."""
    columns = (c.tolist() if isinstance(c, CategoricalColumn | np.ndarray) else c for c in block)
    return zip(*columns, strict=True)


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `_quote_cell` puts before formula-like `text`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_csv(path: Path, sheet: Sheet) -> None:
    """Write `sheet` to `path` as UTF-8, with None as an empty cell."""
    with path.open("w", encoding="utf-8", newline="") as stream:
        blocks = sheet.blocks() if sheet.blocks else _group_records(sheet.records())
        _write_blocks(stream, sheet.header, blocks)


def format_csv(header: Sequence[str], records: Iterable[Sequence[Any]]) -> str:
    """Return the text that `write_csv` would write."""
    _write_blocks(stream := io.StringIO(newline=""), header, _group_records(records))
    return stream.getvalue()


def _group_records(records: Iterable[Sequence[Any]]) -> Iterator[Block]:
    """Transpose `records` into blocks of up to `_BLOCK_ROWS` records of one length."""
    for _, same_length_records in groupby(records, len):
        while rows := list(islice(same_length_records, _BLOCK_ROWS)):
            yield list(zip(*rows, strict=True))


def _write_blocks(stream: TextIO, header: Sequence[str], blocks: Iterable[Block]) -> None:
    """Write CSV, with floats at their full precision and None as an empty cell."""
    # Whole columns are formatted at once, which is several times faster than csv's writer.
    stream.write(",".join(map(_quote_cell, header)) + "\n")
    for block in blocks:
        parts: list[list[str]] = []
        for is_array, group in groupby(block, lambda column: isinstance(column, np.ndarray)):
            columns = list(group)
            parts += [_format_numbers(columns)] if is_array else map(_format_column, columns)
        stream.write("\n".join(map(",".join, zip(*parts, strict=True))))
        stream.write("\n")


def _format_column(column: Any) -> list[str]:
    """Return the CSV text of each cell of `column`, a `CategoricalColumn` or a sequence."""
    if isinstance(column, CategoricalColumn):
        return CategoricalColumn(list(map(_quote_cell, column.categories)), column.indices).tolist()
    value_types = set(map(type, column))
    if value_types == {str}:
        return list(map(_quote_cell, column))
    if value_types <= {int, float, NoneType}:
        return _serialize_numbers(column)[1:-1].split(",")
    return ["" if cell is None else _quote_cell(str(cell), type(cell) is str) for cell in column]


def _format_numbers(columns: Block) -> list[str]:
    """Return the comma-separated cells of each record of `columns`, which hold numbers and None."""
    return _serialize_numbers(list(_transpose_block(columns)))[2:-2].split("],[")


def _serialize_numbers(numbers: Sequence[Any]) -> str:
    """Return `numbers` as a JSON array in which None, infinity and NaN are spelled as in CSV."""
    text = to_json(numbers).decode()
    for json_text, csv_text in (("null", ""), ("Infinity", "inf"), ("NaN", "nan")):
        if json_text[0] in text:  # searching for one character is far faster than for several
            text = text.replace(json_text, csv_text)
    return text


@lru_cache(maxsize=1 << 14)
def _quote_cell(text: str, is_text: bool = True) -> str:
    """Quote `text` if CSV requires it. If `is_text`, prefix a formula with an apostrophe."""
    text = f"'{text}" if is_text and _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text


def read_csv(path: Path) -> Iterator[list[str]]:
    """Yield the header, then the records, of a file that `write_csv` wrote."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        yield from _parse_records(stream)


def _parse_records(stream: TextIO) -> Iterator[list[str]]:
    """Yield the nonempty CSV records of `stream`, with formula escapes removed."""
    for record in csv.reader(stream):
        if record:
            yield list(map(_unescape_formula, record)) if "'" in "".join(record) else record


def detect_delimiter(
    text: str, is_header: Callable[[list[str]], bool], *, strict: bool = True
) -> str:
    """Return the delimiter under which `text` has the highest-scoring header (see `find_header`).

    `csv.Sniffer` is not used: it fails on title rows, ragged rows and single columns.
    """
    return max(
        _DELIMITERS,
        key=lambda delimiter: find_header(iter_rows(text, delimiter, strict=strict), is_header)[0],
    )


def find_header(
    rows: Iterable[Row], is_header: Callable[[list[str]], bool]
) -> tuple[tuple[bool, int], int]:
    """Return the score and the index of the header among the first 30 of `rows`.

    The header is the first row that satisfies `is_header`, or else the first with the most non-empty
    cells. Its score is `(is_header(cells), non-empty cell count)`.
    """
    scores = []
    with suppress(csv.Error):  # quoting is valid only under the correct delimiter
        for _, cells in islice(rows, _HEADER_SEARCH_ROWS):
            scores.append((is_header(cells), sum(map(bool, cells))))
            if scores[-1][0]:
                break
    return (max(scores), scores.index(max(scores))) if scores else ((False, 0), 0)


def iter_rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[Row]:
    """Yield the non-empty rows of `text`, stripped. With `strict`, invalid quoting raises `csv.Error`."""
    stream = io.StringIO(text)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for row in reader:
        # Spreadsheets keep leading zeros only in the form ="007".
        cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in row]
        if any(cells):
            yield reader.line_num, cells
