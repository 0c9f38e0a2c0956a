"""Streams some columns of a table: JSON Lines, CSV, TSV or Parquet."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from softmax_lab.data import formats, text
from softmax_lab.errors import InputError, require

MAX_RECORD = 1 << 26
"""The most characters in a line or a cell, each of which is held in memory."""
_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 20  # Lines. A spreadsheet may have a title above its header.
_PARQUET_ROWS = 256
_FIXED_NAMES = ("messages", "prompt", "completion")


def rows(
    path: Path,
    kind: formats.Format,
    fields: Sequence[str],
    encoding: str,
    on_read: text.OnRead = None,
    *,
    optional: Sequence[str] = (),
) -> Iterator[tuple[int, list[Any]]]:
    """Each row's cells in these columns, after the number of its line or, in Parquet, of its row.

    Args:
        path: The file, which may be compressed.
        kind: Its format.
        fields: The columns' names.
        encoding: That of a file other than Parquet.
        on_read: Is told how many bytes each read takes from the disk.
        optional: Further columns, whose cells are None where they are absent.
    """
    if kind == "jsonl":
        return _json_lines(path, fields, optional, _lines(path, encoding, on_read))
    present = [name for name in optional if name in columns(path, kind, encoding)]
    wanted = [*fields, *present]
    if kind == "parquet":
        found = _parquet(path, wanted, on_read)
    else:
        found = _delimited(path, wanted, _lines(path, encoding, on_read))
    if len(present) == len(optional):
        return found
    named = ((number, dict(zip(wanted, cells, strict=True))) for number, cells in found)
    return ((number, list(map(own.get, [*fields, *optional]))) for number, own in named)


def columns(path: Path, kind: formats.Format, encoding: str) -> list[str]:
    """The names in a table's header, or the keys of its first row."""
    try:
        next(rows(path, kind, ["\0"], encoding), None)
    except _NoColumnError as error:
        return error.names
    return []


class _NoColumnError(InputError):
    """A column is missing. `names` are those that the table has."""

    names: list[str]


def texts(
    path: Path, kind: formats.Format, field: str, encoding: str, on_read: text.OnRead = None
) -> Iterator[str]:
    """The column's texts, in order. A row whose text is null or blank is left out."""
    unit = "row" if kind == "parquet" else "line"
    for number, (cell,) in rows(path, kind, [field], encoding, on_read):
        if cell is None:
            continue
        if not isinstance(cell, str):
            raise InputError(
                f"{path}, {unit} {number}: {field!r} holds {repr(cell)[:40]}, which is no text. "
                "Set data.field to a column of strings."
            )
        try:
            cell.encode()
        except UnicodeError as error:
            raise InputError(
                f"{path}, {unit} {number}: the text holds half of a surrogate pair, which is no "
                f"character ({error}). Mend or remove it."
            ) from None
        if cell and not cell.isspace():
            yield cell


def _lines(path: Path, encoding: str, on_read: text.OnRead) -> Iterator[str]:
    for number, line in enumerate(text.read_pieces(path, encoding, MAX_RECORD, on_read), start=1):
        if len(line) >= MAX_RECORD - 1:
            raise InputError(
                f"{path}, line {number}: over {MAX_RECORD - 2:,} characters long. Give so long a "
                "document a text file of its own."
            )
        yield line


def _json_lines(
    path: Path, fields: Sequence[str], optional: Sequence[str], lines: Iterable[str]
) -> Iterator[tuple[int, Any]]:
    advice = "JSON Lines has one object on each line. Convert an array with `jq -c '.[]'`."
    decoder = json.JSONDecoder(strict=False)  # A string may hold a tab as it is.
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deep")
            raise InputError(f"{path}, line {number}: not JSON ({cause}). {advice}") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: not a JSON object. {advice}")
        for field in fields:
            if field not in record:
                raise _no_column(f"{path}, line {number}", field, list(record))
        yield number, [record.get(field) for field in (*fields, *optional)]


def _delimited(
    path: Path, fields: Sequence[str], lines: Iterator[str]
) -> Iterator[tuple[int, Any]]:
    opening = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(opening).strip():
        return
    header_line, delimiter, names = _header(path, fields[0], opening)
    indices = [_index(path, field, names) for field in fields]
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    rest = itertools.chain(opening[header_line:], lines)
    # A header such as `id, text` shows that a space after a separator is no part of the cell.
    is_spaced = opening[header_line - 1].count(f"{delimiter} ") == len(names) - 1 > 0
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    advice = 'A cell with a separator, a quote or a line break goes in quotes, with "" for a quote.'
    number = header_line + 1
    try:
        for row in reader:
            is_header = len(row) > 1 and row == names  # As where two files were joined.
            if any(map(str.strip, row)) and not is_header:
                if len(row) < len(names) or any(map(str.strip, row[len(names) :])):
                    raise InputError(
                        f"{path}, line {number}: the header has {len(names)} cells, but this row "
                        f"has {len(row)}. {advice}"
                    )
                if delimiter == "\t" and _may_be_several_rows(row):
                    raise InputError(
                        f"{path}, line {number}: a cell's opening quote closes lines later, "
                        f"yet each of those lines could be a row of its own. {advice}"
                    )
                yield number, [row[index] for index in indices]
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is amiss ({error}). {advice}") from None


def _may_be_several_rows(cells: list[str]) -> bool:
    """Whether a record's lines each have a whole row's tabs. Many TSV files quote nothing."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _header(path: Path, field: str, opening: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of the header's line, its delimiter and its names.

    Lines above it are titles, which have fewer cells. So a row that happens to hold the column's
    name is not taken for the header.
    """
    widest: list[str] = []
    for number, line in enumerate(opening, start=1):
        if line.startswith("sep="):  # Excel's note of the delimiter.
            continue
        readings = {delimiter: _names(line, delimiter) for delimiter in _DELIMITERS}
        filled = {delimiter: list(filter(None, names)) for delimiter, names in readings.items()}
        for delimiter, names in readings.items():
            if field.lower() in map(str.lower, names) and len(filled[delimiter]) > len(widest):
                # A table of one column has no separator, and so need not quote its commas.
                alone = "\t" if formats.of_name(path) == "tsv" else "\0"
                return number, delimiter if len(names) > 1 else alone, names
        if len(widest) < 2:
            widest = max(widest, *filled.values(), key=len)
    raise _no_column(path, field, widest)


def _names(line: str, delimiter: str) -> list[str]:
    cells = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    return [name.strip() for name in next(cells)]


def _parquet(path: Path, fields: Sequence[str], on_read: text.OnRead) -> Iterator[tuple[int, Any]]:
    import pyarrow
    from pyarrow import parquet

    with text.opened(path, on_read=on_read) as file:
        try:
            # Without these options, a whole row group is read at once.
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            names = [names[_index(path, field, names)] for field in fields]
            batches = table.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                cells = (record[name] for name in names)
                yield number, [cell.decode() if isinstance(cell, bytes) else cell for cell in cells]
        except UnicodeError:
            raise InputError(f"{path}: the column {fields[0]!r} is not UTF-8 text.") from None
        except pyarrow.ArrowException as error:
            raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _index(path: Path, field: str, names: list[str]) -> int:
    """The place of the column. Its case counts only where that tells two columns apart."""
    found = [index for index, name in enumerate(names) if name == field]
    found = found or [index for index, name in enumerate(names) if name.lower() == field.lower()]
    if not found:
        raise _no_column(path, field, names)
    require(len(found) == 1, f"{path} has {len(found)} columns named {field!r}. Rename the others.")
    return found[0]


def _no_column(where: object, field: str, names: Sequence[str]) -> InputError:
    listed = ", ".join(repr(name[:40]) for name in names[:50]) or "none"
    error = _NoColumnError(
        f"{where} has no column {field!r}. Its columns are: {listed}."
        + " Set data.field to the one that holds the text." * (field not in _FIXED_NAMES)
    )
    error.names = list(names)
    return error
