"""A file's format is what its suffix or `data.format` says."""

import re
import typing
from pathlib import Path
from typing import Literal

from softmax_lab.data import text
from softmax_lab.errors import InputError

Format = Literal["text", "jsonl", "csv", "tsv", "parquet"]
Choice = Literal["", "text", "jsonl", "csv", "tsv", "parquet"]
"""The values of `data.format`. With the first, each file's suffix decides."""

_SUFFIXES: dict[Format, str] = {
    "text": r"(\.(txt|text|md|markdown|rst|tex|tokens|raw|train|valid|val|dev|test|\d+))?",
    "jsonl": r"\.(jsonl|ndjson|json)",
    "csv": r"\.csv",
    "tsv": r"\.tsv",
    "parquet": r"\.(parquet|pq)",
}
_TABLE = "a table with a header"
_SAVE = "Save its text as a plain text file."
# Any other wrong format fails to decode. These would pass for prose.
_OPENINGS = [
    (r"version https://git-lfs\.", "a Git LFS pointer", "Fetch the file with `git lfs pull`."),
    (r'\{\s*"[^"\n]*"\s*:', "JSON Lines", "Set data.format=jsonl."),
    (r'\[\s*\{\s*"[^"\n]*"\s*:', "a JSON array", "Convert it to JSON Lines, with `jq -c '.[]'`."),
    (
        r'(?i)(?=[^\n]*[,;\t])("?+\w*"?[,;\t])*"?text"?([,;\t]"?\w+"?)*\n',
        _TABLE,
        "Set data.format=csv.",
    ),
    (r"(?i)<\?xml\s|<(!doctype html|html)\b", "HTML or XML", _SAVE),
    (r"%PDF-\d|\{\\rtf1", "a PDF or RTF document", _SAVE),
]


def suffix(path: Path) -> str:
    """A file's suffix in lower case, not counting that of its compression."""
    is_compressed = path.suffix.lower() in (*text.COMPRESSIONS, ".gzip", ".snappy")
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def without_suffix(path: Path) -> str:
    """A file's name less its suffixes. One that names a split, as in `corpus.dev`, stays."""
    own = suffix(path)
    is_split = own in (".train", ".valid", ".val", ".dev", ".test")
    return (
        path.name if not own else path.name[: path.name.lower().rindex(own) + len(own) * is_split]
    )


def of_name(path: Path) -> Format | None:
    """The format of a file's suffix, if that is a suffix of data."""
    return next((kind for kind, own in _SUFFIXES.items() if re.fullmatch(own, suffix(path))), None)


def of_file(path: Path, choice: Choice, encoding: str, *, header: bool = False) -> Format:
    """The format to read a file in. With `header`, a text may open as a table does."""
    kind = typing.cast(Format, choice or of_name(path) or "text")
    if path.is_file():  # A pipe can be read only once.
        with text.opened(path, "latin-1" if kind == "parquet" else encoding) as file:
            opening = file.read(4096).lstrip(text.BYTE_ORDER_MARK).lstrip()
        for pattern, name, remedy in _OPENINGS if kind == "text" and not choice else _OPENINGS[:1]:
            if re.match(pattern, opening) and not (header and name == _TABLE):
                as_text = "" if "lfs" in remedy else " To read it as it is, set data.format=text."
                raise InputError(f"{path} opens as {name} does. {remedy}{as_text}")
    return kind
