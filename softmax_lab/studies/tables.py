"""Tables as Markdown, LaTeX, CSV and aligned text. Whatever a cell holds, it is shown as text."""

import csv
import html
import io
import math
import re
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from softmax_lab.terminal import plain

Table = Sequence[Sequence[Any]]
"""Rows of cells, the first of them the header."""

# An underscore inside a word is no markup, and neither are the dots and colons of a number.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]")
_LATEX = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    **{symbol: "{" + symbol + "}" for symbol in "[]*"},  # After a row's end, these are arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}


def one_line(text: str) -> str:
    """The text with its line ends and other control characters spelt out."""
    return re.sub("[\n\u2028\u2029]", lambda match: ascii(match[0])[1:-1], plain(text))


def escape_markdown(text: str) -> str:
    """Markdown that renders as this text, and as no link, tag, emphasis or end of a cell."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line(text)), quote=False)


def as_markdown(table: Table) -> str:
    """A pipe table."""
    header, *rows = ([escape_markdown(str(cell)) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def escape_latex(text: str) -> str:
    """LaTeX that prints this text. A hyphen that starts a number becomes a minus sign."""
    escaped = "".join(_LATEX.get(symbol, symbol) for symbol in one_line(text))
    unjoined = re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # Two in a row would be one glyph.
    unjoined = re.sub(r"(?<!\w)'|'(?!\w)", r"\\textquotesingle{}", unjoined)
    return re.sub(r"(?<![^ (])-(?=\d)", "$-$", unjoined)


def as_latex(table: Table, caption: str, text_columns: int) -> str:
    """A float in the style of `booktabs`, which `graphicx` shrinks if it is wider than the line."""
    header, *rows = (" & ".join(escape_latex(str(c)) for c in row) + r" \\" for row in table)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(caption)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * text_columns}{'r' * (len(table[0]) - text_columns)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def as_text(table: Table) -> str:
    """Columns for a terminal."""
    rows = [[one_line(str(cell)) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (
        (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in padded)


def as_csv(table: Table) -> str:
    """Numbers at full precision, and NaN as an empty cell."""
    stream = io.StringIO()
    csv.writer(stream).writerows([_csv_cell(cell) for cell in row] for row in table)
    return stream.getvalue()


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    # A spreadsheet would run such text as a formula; the apostrophe marks it as text.
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell)
    return f"'{cell}" if is_formula else cell
