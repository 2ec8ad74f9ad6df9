"""The table type that all output formats share, and its rendering as Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from segeval.aggregation.formatting import escape_control_characters

MARKDOWN_HEADER = "<!-- Written by segeval -->\n"
MAX_PAGE_ROWS, MAX_NUMERIC_COLUMNS = 36, 6  # of a table on one printed page
SIGNIFICANCE_MARKER = "*"


class ScoreCell(str):
    """The text of a table cell, with the emphasis that Markdown and LaTeX add to it."""

    is_best: bool  # printed in bold
    is_significant: bool  # followed by SIGNIFICANCE_MARKER

    def __new__(cls, text: str, *, is_best: bool, is_significant: bool) -> ScoreCell:
        cell = super().__new__(cls, text)
        cell.is_best, cell.is_significant = is_best, is_significant
        return cell


class PaperTable(NamedTuple):
    """A captioned table whose cells are formatted but not yet escaped."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the number of leading left-aligned columns; the rest are numeric
    column_groups: Sequence[str] = ()  # headings that each span an equal number of numeric columns
    block_starts: Sequence[int] = ()  # the indices of the rows that LaTeX sets below a rule
    label: str = ""  # for LaTeX's \ref; only score tables have one

    @property
    def group_width(self) -> int:
        """The number of columns under each of `column_groups`, or 1 if there are none."""
        numeric_count = len(self.header) - self.text_columns
        return numeric_count // len(self.column_groups) if self.column_groups else 1


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown, HTML and autolink syntax escaped."""
    one_line = escape_control_characters(text).replace("\n", " ")
    # An underscore inside a word is harmless, and common in names.
    return re.sub(r"[\\`*\[\]<>|&!#~$@]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", one_line)


def _format_markdown_cell(cell: str) -> str:
    text = escape_markdown(cell)
    if not isinstance(cell, ScoreCell):
        return text
    marker = escape_markdown(SIGNIFICANCE_MARKER) if cell.is_significant else ""
    return (f"**{text}**" if cell.is_best else text) + marker


def render_markdown_table(table: PaperTable) -> str:
    """Return the caption and `table` as escaped Markdown, with numeric columns right-aligned."""

    def format_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(_format_markdown_cell, cells)) + " |\n"

    header = list(table.header)  # Markdown has one header row, so each heading names its group
    for index in range(table.text_columns, len(header)) if table.column_groups else ():
        group = table.column_groups[(index - table.text_columns) // table.group_width]
        header[index] = f"{group} {header[index]}"
    rule = "|---" * table.text_columns + "|---:" * (len(table.header) - table.text_columns) + "|\n"
    body = "".join(map(format_row, table.rows))
    return f"{escape_markdown(table.caption)}\n\n{format_row(header)}{rule}{body}"
