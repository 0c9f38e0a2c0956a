"""Finds the string and the label on each line of a file of labelled strings."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from softmax_lab.errors import InputError, require

Labelled = tuple[int, str, bool]
"""A line's number, its string and its label."""

_FRACTION = r"(\.0+(e\+00)?|e\+00)?"  # As pandas, NumPy and spreadsheets write a whole number.
_LABEL = re.compile(rf"(?P<true>1{_FRACTION}|true|yes)|0{_FRACTION}|false|no", re.IGNORECASE)
_DELIMITERS = "\t;,"
# The usual names of the two columns, the surest first.
_LABEL_NAMES = ("labels?", "targets?|class|y|outputs?|answer")
_STRING_NAMES = ("strings?|texts?", "sequences?|seq|inputs?|x|bits|words?|sentences?|symbols")
_INDEX_NAMES = "|id|idx|index|row|unnamed: 0"


class _Row(NamedTuple):
    number: int
    line: str
    cells: list[str]
    delimited: bool  # Otherwise only spaces part the cells, and those may lie within the string.


def read(
    lines: Iterable[tuple[int, str]], symbols: str, path: Path, field: str, label_field: str
) -> Iterator[Labelled]:
    """The examples on numbered lines, none of which is empty. A field of "" has a usual name."""
    rows = [_Row(number, line, *_cells(line, symbols)) for number, line in lines]
    names, rows = _header(rows, symbols, [name.lower() for name in (field, label_field) if name])
    for key, name in [("data.field", field), ("data.label_field", label_field)]:
        require(
            not name or name.lower() in names,
            f"{path} has no column {name!r}. Its columns are: {', '.join(names) or 'unnamed'}. Set "
            f"{key} to one of them.",
        )
    if field or label_field or _is_table(names, rows):
        return _by_name(names, rows, symbols, path, field.lower(), label_field.lower())
    return _by_position(names, _without_index(rows, symbols), path)


def _cells(line: str, symbols: str) -> tuple[list[str], bool]:
    """A line's cells, and whether more than spaces parts them."""
    delimiters = [mark for mark in _DELIMITERS if mark not in symbols]
    delimiter = next((mark for mark in delimiters if mark in line.strip()), None)
    if delimiter and '"' in line and '"' not in symbols and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif delimiter or ("\t" in line and len(line.split()) == 1):
        cells = line.split(delimiter or "\t")
    elif found := re.fullmatch(r'(.*)[,;]("?\w+(?:\.0+)?"?)\s*', line):
        cells = list(found.groups())  # The delimiter is also a symbol, so only the last one counts.
    else:
        return [_unquoted(cell, symbols) for cell in line.split()], False
    padding = "".join(delimiters)
    return [_unquoted(cell.strip().strip(padding).strip(), symbols) for cell in cells], True


def _unquoted(cell: str, symbols: str) -> str:
    return cell if '"' in symbols and not _label_in(cell.strip('"')) else cell.strip('"')


def _label_in(cell: str) -> re.Match[str] | None:
    return _LABEL.fullmatch(cell)


def _spelt_in(cell: str, symbols: str) -> bool:
    return all(symbol in symbols or symbol.isspace() for symbol in cell)


def _header(rows: list[_Row], symbols: str, fields: list[str]) -> tuple[list[str], list[_Row]]:
    """The columns' names, if a header has them, and the rows below it and any title above it."""

    def is_heading(row: _Row) -> bool:
        has_words = len(row.cells) > 1 or not _spelt_in(row.line, symbols)
        return has_words and not any(map(_label_in, row.cells))

    above = list(itertools.takewhile(is_heading, rows))
    for count in range(min(len(above), len(rows) - 1), 0, -1):
        names = [name.lower() for name in _cells(above[count - 1].line, "")[0]]
        if len(names) > 1 and _named(
            names, [*_LABEL_NAMES, *_STRING_NAMES, *map(re.escape, fields)]
        ):
            return names, rows[count:]
    return [], rows


def _named(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """The columns whose whole name is the surest of these."""
    for pattern in patterns:
        if found := [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]:
            return found
    return []


def _is_table(names: list[str], rows: list[_Row]) -> bool:
    """Whether a header names more columns than a string's and a label's, and the rows have them."""
    full = sum(row.delimited or len(row.cells) == len(names) for row in rows)
    return (
        len(names) > 2 and 2 * full > len(rows) and any(sum(map(bool, r.cells)) > 2 for r in rows)
    )


def _by_name(
    names: list[str], rows: list[_Row], symbols: str, path: Path, field: str, label_field: str
) -> Iterator[Labelled]:
    for row in rows:
        if any(row.cells[len(names) :]) or (not row.delimited and len(row.cells) < len(names)):
            raise _unreadable(path, row, f"The header has {len(names)} columns.")
    columns = list(zip(*(row.cells + [""] * len(names) for row in rows), strict=False))
    data = [i for i, name in enumerate(names) if not re.fullmatch(_INDEX_NAMES, name)]
    labels = _named(names, [re.escape(label_field)] if label_field else _LABEL_NAMES)
    labels = labels or [i for i in data if names[i] != field and all(map(_label_in, columns[i]))]
    spelt = [i for i in data if i not in labels and _spelt_in("".join(columns[i]), symbols)]
    # One symbol in each column is one way to write a string. Beside longer cells it is a feature.
    longer = [i for i in spelt if max(map(len, columns[i])) > 1]
    named = [
        i for i in _named(names, [re.escape(field)] if field else _STRING_NAMES) if i not in labels
    ]
    strings = named if len(named) == 1 else longer or spelt
    if len(labels) != 1 or not strings or (len(strings) > 1 and longer):
        raise InputError(
            f"{path}: cannot tell which of the columns {', '.join(names)} to read. Name them with "
            "data.field and data.label_field."
        )
    for row, *cells in zip(rows, *(columns[i] for i in [*strings, *labels]), strict=True):
        yield _example(path, row, cells[:-1], cells[-1])


def _without_index(rows: list[_Row], symbols: str) -> list[_Row]:
    """The rows without a first column that numbers them."""
    firsts = [row.cells[0] for row in rows]
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", cell) for cell in firsts):
        return rows
    counts_up = all(int(b) == int(a) + 1 for a, b in itertools.pairwise(firsts))
    shuffled = len(set(firsts)) == len(rows) > 2 * sum(_spelt_in(c, symbols) for c in firsts)
    has_third = any(sum(map(bool, row.cells)) > 2 for row in rows)
    if len(rows) > 1 and has_third and (counts_up or shuffled):
        return [row._replace(cells=row.cells[1:]) for row in rows]
    return rows


def _by_position(names: list[str], rows: list[_Row], path: Path) -> Iterator[Labelled]:
    """The label is last on a line, unless the header or most lines have it first."""
    filled = [[cell for cell in row.cells if cell] or [""] for row in rows]
    votes = collections.Counter(end for cells in filled for end in (0, -1) if _label_in(cells[end]))
    names = [name for name in names if not re.fullmatch(_INDEX_NAMES, name)]
    named = _named(names, _LABEL_NAMES)
    label_first = named == [0] if named else votes[0] > votes[-1]
    one_symbol_a_cell = all(len(cell) == 1 or _label_in(cell) for own in filled for cell in own)
    for row, cells in zip(rows, filled, strict=True):
        label, string = (cells[0], cells[1:]) if label_first else (cells[-1], cells[:-1])
        if len(string) > 1 and row.delimited and not one_symbol_a_cell:
            mend = "Keep two, or add a header that names one 'string' and one 'label'."
            raise _unreadable(path, row, f"It has {len(cells)} columns. {mend}")
        # A lone label is that of the empty string, unless it stands in the string's column.
        if not string and len(row.cells) > 1 and bool(row.cells[0]) != label_first:
            label = ""
        if len(string) > 1 and len(label) == 1 and _label_in(label) and not names:
            header = "label string" if label_first else "string label"
            remedy = f"If the lines do have labels, say so with a header such as '{header}'."
            raise _unreadable(path, row, f"Nothing sets a label apart from the symbols. {remedy}")
        yield _example(path, row, string, label)


def of_cells(rows: Iterable[tuple[int, list[Any]]], path: Path) -> Iterator[Labelled]:
    """The examples in numbered rows of a string and a label, as JSON Lines and Parquet have."""
    for number, (string, label) in rows:
        row = _Row(number, f"{string!r}, {label!r}", [], True)
        if not isinstance(string, str):
            raise _unreadable(
                path, row, "A string must be saved as text, or it loses leading zeros."
            )
        yield _example(path, row, [string], str(label))


def _example(path: Path, row: _Row, string: Sequence[str], label: str) -> Labelled:
    if not (found := _label_in(label)):
        raise _unreadable(
            path,
            row,
            "Write the string, then a tab, space, comma or semicolon, then its label: 0 or 1, or "
            "False or True. A header above them names the columns 'string' and 'label', or as "
            "data.field and data.label_field do.",
        )
    return row.number, "".join("".join(string).split()), bool(found["true"])


def _unreadable(path: Path, row: _Row, reason: str) -> InputError:
    return InputError(f"{path}, line {row.number}: cannot read {row.line[:60]!r}. {reason}")
