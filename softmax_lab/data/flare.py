"""One language's folder of FLaRe (Butoi et al., 2025), read as it is published.

A line of `main.tok` is a string, with spaces between its symbols, and the same line of `labels.txt`
is 0 or 1. The training pair lies in the folder itself, and the others under `datasets/`.
"""

import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softmax_lab.data import text
from softmax_lab.data.labelled import MAX_ALPHABET, Examples, LabelledSettings
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.splits import NAMES
from softmax_lab.errors import InputError, require

STRINGS, LABELS = "main.tok", "labels.txt"
_FOLDERS = {
    "train": ".",
    "valid": "datasets/validation-short",
    "test": "datasets/test",
    "valid_long": "datasets/validation-long",
}
_CHARACTERS_PER_SYMBOL = 32  # With the longest string, this bounds the line that is read.


def is_flare(path: Path) -> bool:
    """Whether this is a language's folder. What lies just above or below one is refused."""
    require(
        path.name != STRINGS,
        f"{path} holds strings without their labels. Give its folder as data.source.",
    )
    if (path / STRINGS).is_file():
        return True
    below = sorted(file.parents[2] for file in path.glob(f"*/{_FOLDERS['test']}/{STRINGS}"))
    if below and not any(path.glob("*train*")):
        raise InputError(f"{path} holds FLaRe's languages. Give one of them, such as {below[0]}.")
    return False


def load(
    folder: Path, settings: LabelledSettings, max_length: int
) -> tuple[dict[str, Examples], Sequence[str]]:
    """The splits `train`, `valid`, `test` and, if it is there, `valid_long`; and the alphabet.

    The alphabet is the symbols of all the files in sorted order, unless `data.alphabet` is set. It
    is a string if each symbol is one character.
    """
    require(
        settings
        == dataclasses.replace(settings, valid="", test="", format="", field="", label_field=""),
        f"{folder} is a FLaRe language, whose files and splits are fixed. Set only data.source.",
    )
    found = {
        split: _read(folder / place, settings.encoding, max_length)
        for split, place in _FOLDERS.items()
        if split != "valid_long" or (folder / place).exists()
    }
    seen = {symbol for strings, _ in found.values() for string in strings for symbol in string}
    require(
        1 <= len(seen) <= MAX_ALPHABET,
        f"The strings in {folder} use {len(seen):,} symbols, and an alphabet has 1 to "
        f"{MAX_ALPHABET}. In {STRINGS}, spaces must separate the symbols.",
    )
    symbols = sorted(seen) if settings.alphabet == LabelledSettings.alphabet else settings.symbols
    require(
        seen <= set(symbols),
        f"data.alphabet lacks {sorted(seen - set(symbols))[:5]}, which occur in {folder}. "
        "Leave it unset, and the files give the alphabet.",
    )
    ids = {symbol: index for index, symbol in enumerate(symbols)}
    splits = {
        split: Examples([np.array([ids[s] for s in line], np.uint8) for line in strings], labels)
        for split, (strings, labels) in found.items()
    }
    return splits, "".join(symbols) if all(len(s) == 1 for s in symbols) else tuple(symbols)


def layout_of(folder: Path) -> SplitFiles:
    """The files of the train, the valid and the test split."""
    return SplitFiles(
        [[folder / _FOLDERS[split] / name for name in (STRINGS, LABELS)] for split in NAMES]
    )


def _read(folder: Path, encoding: str, max_length: int) -> tuple[list[list[str]], np.ndarray]:
    """A split's strings, as lists of symbols, and their labels."""
    for name in (STRINGS, LABELS):
        require(
            (folder / name).is_file(),
            f"There is no {folder / name}. A FLaRe language has {STRINGS} and {LABELS} in its own "
            f"folder, in {_FOLDERS['valid']} and in {_FOLDERS['test']}.",
        )
        text.require_fits_in_memory(folder / name)
    labels = [line.strip() for line in text.read_lines(folder / LABELS, encoding, 100)]
    while labels and not labels[-1]:
        labels.pop()
    require(labels, f"{folder / LABELS} is empty.")
    for number, label in enumerate(labels, 1):
        if label not in ("0", "1"):
            raise InputError(f"{folder / LABELS}, line {number}: {label!r} is neither 0 nor 1.")

    strings = []
    lines = text.read_lines(folder / STRINGS, encoding, _CHARACTERS_PER_SYMBOL * max_length)
    for number, line in enumerate(lines, 1):
        strings.append(unicodedata.normalize("NFC", line).split())
        if len(strings[-1]) > max_length:
            raise InputError(
                f"{folder / STRINGS}, line {number}: over {max_length:,} symbols long."
            )
    # An empty line is the empty string, unless it lies past the last label.
    require(
        len(strings) >= len(labels) and not any(strings[len(labels) :]),
        f"{folder / STRINGS} has {len(strings):,} lines, but {LABELS} has {len(labels):,} labels. "
        "Each string needs one. An empty line is the empty string, so add or remove none.",
    )
    return strings[: len(labels)], np.array(labels) == "1"
