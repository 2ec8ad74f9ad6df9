"""Tables as LaTeX source for pdflatex, using the packages booktabs and graphicx.

A large table is split at fixed row and column counts, and LaTeX shrinks a part that is too wide.
longtable is not used, because it fails in two-column documents.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from math import ceil

from segeval.aggregation.formatting import escape_control_characters
from segeval.report.markup import (
    MAX_NUMERIC_COLUMNS,
    MAX_PAGE_ROWS,
    SIGNIFICANCE_MARKER,
    PaperTable,
    ScoreCell,
)

_HEADER_COMMENT = "% Written by segeval. Needs \\usepackage{booktabs,graphicx}.\n"
_MAX_SINGLE_COLUMN_CHARACTERS = 64  # a wider table spans both columns of a two-column page
_MAX_PENDING_FLOATS = 12  # LaTeX fails with "Too many unprocessed floats"
_TABLE_TEMPLATE = r"""\begin{%(environment)s}
\centering
%(caption)s
\medskip\footnotesize\setlength{\tabcolsep}{4pt}
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\begin{tabular}{%(alignment)s}
\toprule
%(header)s\midrule
%(body)s\bottomrule
\end{tabular}}
\end{%(environment)s}
"""
_CONTINUED_CAPTION = r"\addtocounter{table}{-1}\caption[]{Continued.}"
_SYMBOLS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r'\texttt{"}',
    "–": "--",
    "—": "---",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    **{symbol: symbol for symbol in "ßæÆœŒøØłŁ°"},
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # else parsed as arguments of \\
    **{
        s: f"${code}$"
        for s, code in zip(
            "±−×≤≥→²³", [r"\pm", r"-", r"\times", r"\le", r"\ge", r"\to", r"^2", r"^3"], strict=True
        )
    },
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)


def _escape_character(symbol: str) -> str:
    """Return LaTeX source for `symbol`, or its code point if pdflatex has no glyph for it."""
    if symbol in _SYMBOLS or symbol.isascii():
        return _SYMBOLS.get(symbol, symbol)
    base, *accents = list(unicodedata.normalize("NFKD", symbol))
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(base, ""))
    if greek and not accents:
        name = greek[2].replace("LAMDA", "LAMBDA").lower()
        name = name.capitalize() if greek[1] == "CAPITAL" else name
        if name in _GREEK.split():
            return f"$\\{name}$"
    return f"{{[}}U+{ord(symbol):04X}{{]}}"


def escape_latex(text: str) -> str:
    """Return `text` as one line of LaTeX source that typesets it literally."""
    one_line = escape_control_characters(text).replace("\n", " ")
    return "".join(map(_escape_character, unicodedata.normalize("NFC", one_line)))


def _drop_constant_columns(table: PaperTable) -> PaperTable:
    """Move constant text columns into the caption, keeping at least one and any verdict.

    A score table keeps all.
    """
    constant_columns = [
        i
        for i in range(table.text_columns)
        if len({row[i] for row in table.rows}) == 1 and table.header[i] != "verdict"
    ]
    if table.label or not (constant_columns := constant_columns[: table.text_columns - 1]):
        return table
    header, *rows = (
        [cell for i, cell in enumerate(row) if i not in constant_columns]
        for row in (table.header, *table.rows)
    )
    caption = f"{', '.join(table.rows[0][i] for i in constant_columns)}. {table.caption}"
    return PaperTable(caption, header, rows, table.text_columns - len(constant_columns))


def _format_number_cell(cell: str) -> str:
    """Return the source of a numeric `cell`, with minus signs and any emphasis."""
    source = escape_latex(re.sub(r"(?<!\w)-(?=\d)", "−", cell))
    if not isinstance(cell, ScoreCell):
        return source
    # The marker has no width, so that it does not displace the number.
    marker = rf"\rlap{{$^{{{SIGNIFICANCE_MARKER}}}$}}" if cell.is_significant else ""
    return (rf"\textbf{{{source}}}" if cell.is_best else source) + marker


def _join_cells(sources: Sequence[str]) -> str:
    return " & ".join(sources) + " \\\\\n"


def _render_header(table: PaperTable, columns: range) -> str:
    """Return the header rows of the text columns and of the numeric `columns`."""
    text_count, width = table.text_columns, table.group_width
    header = _join_cells([escape_latex(table.header[i]) for i in (*range(text_count), *columns)])
    if not table.column_groups:
        return header
    groups = [table.column_groups[(i - text_count) // width] for i in columns[::width]]
    spans = [rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(group)}}}" for group in groups]
    rules = "".join(
        rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
        for first in range(text_count + 1, text_count + len(columns) + 1, width)
    )
    return f"{_join_cells([*[''] * text_count, *spans])}{rules}\n{header}"


def _render_body(table: PaperTable, row_indices: Sequence[int], columns: range) -> str:
    """Return the rows `row_indices`. A block's repeated first cell is printed once."""
    lines: list[str] = []
    previous_name = None
    for index in row_indices:
        row = table.rows[index]
        if lines and index in table.block_starts:
            lines.append("\\midrule\n")
        cells = [escape_latex(cell) for cell in row[: table.text_columns]]
        if index not in table.block_starts and table.block_starts and row[0] == previous_name:
            cells[0] = ""
        lines.append(_join_cells([*cells, *(_format_number_cell(row[i]) for i in columns)]))
        previous_name = row[0]
    return "".join(lines)


def _split_rows(row_indices: list[int], block_starts: Sequence[int]) -> Iterator[list[int]]:
    """Yield at least one page of `row_indices`, and end each before a block if one starts in it."""
    while len(row_indices) > MAX_PAGE_ROWS:
        page_count = ceil(len(row_indices) / MAX_PAGE_ROWS)
        end = max(
            # The last row alone, such as a macro average, does not make a page.
            (
                i
                for i in range(1, MAX_PAGE_ROWS + 1)
                if row_indices[i] in block_starts and row_indices[i + 1 :]
            ),
            default=ceil(len(row_indices) / page_count),
        )
        yield row_indices[:end]
        row_indices = row_indices[end:]
    yield row_indices


def _count_characters(table: PaperTable, columns: Sequence[int]) -> int:
    """Estimate the width of `columns` in characters, with two for the space between columns."""
    return sum(2 + max(len(row[i]) for row in (table.header, *table.rows)) for i in columns)


def _render_table_parts(table: PaperTable) -> Iterator[str]:
    """Yield table floats that each fit a page. Each repeats the header and the text columns."""
    text_count, column_count = table.text_columns, len(table.header)
    caption = rf"\caption{{{escape_latex(table.caption)}}}"
    caption += rf"\label{{{table.label}}}" if table.label else ""
    step = max(1, MAX_NUMERIC_COLUMNS // table.group_width) * table.group_width
    for first_column in range(text_count, column_count, step):
        columns = range(first_column, min(first_column + step, column_count))
        row_indices = [i for i, row in enumerate(table.rows) if any(row[c] for c in columns)]
        width = _count_characters(table, [*range(text_count), *columns])
        for page_indices in _split_rows(row_indices, table.block_starts):
            yield _TABLE_TEMPLATE % {
                "environment": "table*" if width > _MAX_SINGLE_COLUMN_CHARACTERS else "table",
                "caption": caption,
                "alignment": "l" * text_count + ("c" if table.label else "r") * len(columns),
                "header": _render_header(table, columns),
                "body": _render_body(table, page_indices, columns),
            }
            caption = _CONTINUED_CAPTION


def render_latex_document(tables: Sequence[PaperTable]) -> str:
    """Return the content of tables.tex: `tables` as floats, without a preamble."""
    floats = (
        part for table in tables for part in _render_table_parts(_drop_constant_columns(table))
    )
    parts = [_HEADER_COMMENT]
    for number, part in enumerate(floats, start=1):
        parts.append(part + ("\\clearpage\n" if number % _MAX_PENDING_FLOATS == 0 else ""))
    return "\n".join(parts)
