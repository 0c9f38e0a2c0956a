"""A user's labelled strings: on each line a string, and whether it is in the language."""

import dataclasses
import hashlib
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from softmax_lab.data import columns, formats, holdout, sources, tables, text
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.settings import FileSettings
from softmax_lab.data.splits import SPLITS, TRAIN
from softmax_lab.errors import InputError, require

MAX_ALPHABET = 256
MAX_PADDED_SYMBOLS = 2**30
_HELD_OUT_PARTS = 10  # A split without files of its own takes one of these.
_EMPTY = re.compile(r'[\s,;"]*')


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelledSettings(FileSettings):
    """The `data.*` keys of a formal language. An empty `source` means that no file is read.

    Attributes:
        field: The column of the strings. By default it has a usual name, such as `string`.
        label_field: The column of the labels, likewise.
    """

    field: str = ""
    label_field: str = ""
    alphabet: str = "01"

    def __post_init__(self) -> None:
        symbols = unicodedata.normalize("NFC", self.alphabet)
        require(
            1 <= len(set(symbols)) == len(symbols) <= MAX_ALPHABET
            and not any(map(str.isspace, symbols)),
            f"data.alphabet must list 1 to {MAX_ALPHABET} symbols, each once and with no spaces, "
            f"such as 01; it is {self.alphabet!r}.",
        )

    @property
    def symbols(self) -> str:
        """The alphabet with accents composed; a symbol's index is its id."""
        return unicodedata.normalize("NFC", self.alphabet)


class Examples(NamedTuple):
    """Strings of symbol ids, and whether each is in the language."""

    strings: list[np.ndarray]
    labels: np.ndarray

    def take(self, indices: np.ndarray) -> "Examples":
        """The examples at these indices."""
        return Examples([self.strings[index] for index in indices], self.labels[indices])

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """The strings as rows of one array, padded on the right, and their lengths."""
        lengths = np.array([len(string) for string in self.strings], np.int32)
        require(
            len(lengths) * int(lengths.max()) <= MAX_PADDED_SYMBOLS,
            f"{len(lengths):,} strings padded to the longest, of {lengths.max():,} symbols, are "
            f"over {MAX_PADDED_SYMBOLS:,} symbols. Leave out the longest, or use fewer.",
        )
        symbols = np.zeros((len(lengths), lengths.max()), np.uint8)
        symbols[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(self.strings)
        return symbols, lengths


def load(settings: LabelledSettings, max_length: int) -> tuple[list[Examples], SplitFiles]:
    """Train, valid and test, and their files. A split without files takes a tenth of train."""
    layout = sources.files(settings)
    found = {
        split: _joined([_read(path, settings, max_length) for path in files])
        for split, files in enumerate(layout.splits)
        if files
    }
    if cut := [split for split in SPLITS if split not in found]:
        parts = _parts(found[TRAIN], cut, settings, layout.name(TRAIN))
        found |= dict(zip([TRAIN, *cut], map(found[TRAIN].take, parts), strict=True))
    return [found[split] for split in SPLITS], layout


def _joined(parts: list[Examples]) -> Examples:
    strings = [string for part in parts for string in part.strings]
    return Examples(strings, np.concatenate([part.labels for part in parts]))


def _parts(
    examples: Examples, cut: list[int], settings: LabelledSettings, name: str
) -> list[np.ndarray]:
    """The indices of the training strings, and of each split that is cut from them."""
    spelt = ("".join(settings.symbols[i] for i in string) for string in examples.strings)
    hashes = np.array([holdout.content_hash([string])[0] for string in spelt])
    count = len(set(hashes)) if settings.holdout == "hash" else len(hashes)
    require(
        count >= _HELD_OUT_PARTS,
        f"{name} has {count} different strings; splitting needs at least {_HELD_OUT_PARTS}.",
    )
    if settings.holdout == "hash":
        found = holdout.by_hash(hashes, cut, _HELD_OUT_PARTS)
        return [np.flatnonzero(found == split) for split in (TRAIN, *cut)]
    # RandomState, unlike Generator, is promised to give the same order in every NumPy release.
    order, part = np.random.RandomState(0).permutation(count), count // _HELD_OUT_PARTS
    return np.split(order, range(count - len(cut) * part, count, part))


def checksum(examples: list[Examples]) -> str:
    """A SHA-256 of the strings and labels, so it is the same however the files were saved."""
    digest = hashlib.sha256()
    for strings, labels in examples:
        digest.update(np.array([len(labels), *map(len, strings)], "<i8").tobytes())
        digest.update(np.concatenate(strings).tobytes() + labels.tobytes())
    return digest.hexdigest()


def _read(path: Path, settings: LabelledSettings, max_length: int) -> Examples:
    kind = formats.of_file(path, settings.format, settings.encoding, header=True)
    text.require_fits_in_memory(path)
    lines = (
        (number, unicodedata.normalize("NFC", line))
        for number, line in enumerate(text.read_lines(path, settings.encoding, 4 * max_length), 1)
        if not _EMPTY.fullmatch(line)
    )
    ids = {symbol: index for index, symbol in enumerate(settings.symbols)}
    strings, labels = [], []
    if kind in ("jsonl", "parquet"):
        fields = [settings.field or "string", settings.label_field or "label"]
        examples = columns.of_cells(tables.rows(path, kind, fields, settings.encoding), path)
    else:
        examples = columns.read(lines, settings.symbols, path, settings.field, settings.label_field)
    for number, string, label in examples:
        if len(string) > max_length:
            raise InputError(f"{path}, line {number}: over {max_length:,} symbols long.")
        try:
            strings.append(np.array([ids[symbol] for symbol in string], np.uint8))
        except KeyError as error:
            raise InputError(
                f"{path}, line {number}: {error} is not among the symbols {settings.symbols!r}. "
                "Fix the line, or list every symbol in data.alphabet."
            ) from None
        labels.append(label)
    require(strings, f"{path} is empty.")
    return Examples(strings, np.array(labels))
