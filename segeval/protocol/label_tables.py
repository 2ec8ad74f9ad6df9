"""Parsing of label tables (label → name) in the FreeSurfer, BIDS, ITK-SNAP and Caret formats."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator
from html import unescape
from pathlib import Path

from segeval.csv_files import detect_delimiter
from segeval.errors import ProtocolError
from segeval.masks.segmentation import normalize_name
from segeval.protocol.structures import BACKGROUND

MAX_BYTES = 1 << 22
_ITK_SNAP = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')
_FREESURFER = re.compile(r"(\d+)\s+(\S+)(?:\s+\d+){3,5}(?:\s*#.*)?")
_CARET = re.compile(r'<Label Key="(\d{1,9})"[^<>]*>(?:<!\[CDATA\[([^\]<]*)\]\]>|([^<]*))</Label>')
_NUMBER_HEADINGS, _NAME_HEADINGS = ("index", "id", "value", "label"), ("name", "label")
_SUPPORTED_FORMATS = (
    "FreeSurfer's colour table, ITK-SNAP's label descriptions, or columns headed index and name"
)


def read_label_table(path: Path) -> dict[int, str]:
    """Return the label → name table in the file `path`. Raises `ProtocolError` if it is unusable."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ProtocolError(
                f"{path} is over {MAX_BYTES >> 20} MiB, too large for a label table."
            )
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise ProtocolError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ProtocolError(f"{path} is not text in UTF-8. Save it as UTF-8.") from None
    # Skip blank lines and comments, but not rows that start with a colour such as #ff0000.
    lines = [
        line
        for line in text.splitlines()
        if line.strip(" \t,;") and not re.match(r"\s*#(?![0-9a-fA-F]{6}[\t,;])", line)
    ]
    try:
        entries = list(_parse_delimited_rows(lines)) or list(_parse_headerless_rows(lines))
        if not entries:
            raise ValueError("it names no label")
        return _build_label_table(entries)
    except (ValueError, csv.Error) as error:
        raise ProtocolError(
            f"{path} is not a usable label table: {error}. Give {_SUPPORTED_FORMATS}."
        ) from None


def parse_caret_table(xml: str) -> dict[int, str]:
    """Return the label → name table in `xml`, a NIfTI extension from TotalSegmentator or Workbench."""
    entries = {int(key): data or unescape(text) for key, data, text in _CARET.findall(xml)}
    return _build_label_table(entries.items())


def _parse_delimited_rows(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield `(label, name)` per row below the first header with both columns, or nothing without one.

    Raises `ValueError` for a row that lacks a label or a name.
    """
    for line_index, line in enumerate(lines):
        if not any(heading in line.lower() for heading in _NAME_HEADINGS):
            continue
        separator = detect_delimiter(
            line.lower(), lambda cells: any(h in cells for h in _NAME_HEADINGS), strict=False
        )
        headings = [cell.strip(' "').lower() for cell in line.split(separator)]
        name_column = next((h for h in _NAME_HEADINGS if h in headings), None)
        number_column = next(
            (h for h in _NUMBER_HEADINGS if h in headings and h != name_column), None
        )
        if name_column and number_column:
            for cells in csv.reader(
                lines[line_index + 1 :], delimiter=separator, skipinitialspace=True
            ):
                row = dict(zip(headings, map(str.strip, cells), strict=False))
                if not (
                    re.fullmatch(r"\d+(\.0*)?", row.get(number_column, "")) and name_column in row
                ):
                    raise ValueError(f"the row {cells!r:.60} lacks a number or a name")
                yield int(row[number_column].partition(".")[0]), row[name_column]
            return


def _parse_headerless_rows(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Yield `(label, name)` per ITK-SNAP or FreeSurfer line. Lines must start with a digit to count.

    Raises `ValueError` for such a line in neither format.
    """
    for line in filter(lambda line: line[:1].isdecimal(), map(str.strip, lines)):
        if not (entry := _ITK_SNAP.fullmatch(line) or _FREESURFER.fullmatch(line)):
            raise ValueError(f"the line {line!r:.60} has an unknown format")
        yield int(entry[1]), entry[2]


def _build_label_table(entries: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Return `entries` as a dictionary with normalized whitespace, without label 0 or invalid names.

    Raises `ValueError` if one label has two names.
    """
    names: dict[int, str] = {}
    for number, name in entries:
        if not name.isprintable():
            name = "".join(c if c.isprintable() else " " for c in name)
        name = " ".join(name.split())
        if names.setdefault(number, name) != name:
            raise ValueError(f"label {number} is both '{names[number]}' and '{name}'")
    return {number: name for number, name in names.items() if number and is_valid_label_name(name)}


def is_valid_label_name(name: str) -> bool:
    """Return True if `name` is printable, contains a letter, and is not "background" or "n/a"."""
    is_word = name.isprintable() and any(map(str.isalpha, name))
    return is_word and normalize_name(name) not in (BACKGROUND, "n/a")
