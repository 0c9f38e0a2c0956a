"""A corpus as token arrays, and how text files become one."""

import array
import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from softmax_lab.data import text, vocabulary
from softmax_lab.data.tokenizers import END, UNKNOWN, Tokenizer, tokenize
from softmax_lab.errors import InputError, require

MAX_TOKENS = 2_000_000_000
_PIECE_LENGTH = 1 << 16
_CHUNK = 1 << 20
_HELD_OUT_PARTS = 20  # A single file gives one part to valid and one to test.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The `data.*` keys."""

    source: str = "sotu"
    tokenizer: Tokenizer = "words"
    encoding: str = "utf-8"
    min_count: int = 1
    max_vocab: int = 0

    def __post_init__(self) -> None:
        require(self.source, "data.source is empty. Give a name, a text file or a folder.")
        vocabulary.check_limits(self.min_count, self.max_vocab)


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Three splits of int32 ids, and the vocabulary of the first."""

    vocabulary: vocabulary.Vocabulary
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray

    def checksum(self) -> str:
        """A SHA-256 of the words and tokens, so it is the same however the files were saved."""
        digest = hashlib.sha256("\n".join(self.vocabulary.words).encode())
        for split in (self.train, self.valid, self.test):
            digest.update(f"\n{len(split)}\n".encode())
            digest.update(np.ascontiguousarray(split, "<i4").data)
        return digest.hexdigest()


def prepare(files: Sequence[Path], settings: DataSettings) -> Corpus:
    """Reads a train, a valid and a test file, or one file to split 90/5/5, in a single pass."""
    # Words are numbered as they appear, and renumbered in place once their counts are known.
    numbers: dict[str, int] = collections.defaultdict(itertools.count(2).__next__)
    numbers.update({UNKNOWN: 0, END: 1})
    splits = [_number(path, numbers, settings) for path in files]
    if len(splits) == 1:
        splits = _split(splits[0], files[0])
    counts = np.zeros(len(numbers), np.int64)
    for chunk in _chunks(splits[0]):
        np.add.at(counts, chunk, 1)
    kept = vocabulary.most_frequent(
        list(numbers), counts, min_count=settings.min_count, max_vocab=settings.max_vocab
    )
    require(
        len(kept) > 2,
        f"No word occurs data.min_count={settings.min_count} times in the training text of "
        f"{files[0]}. Lower it, or give more text.",
    )
    ids = kept.encode(numbers)
    for chunk in itertools.chain.from_iterable(map(_chunks, splits)):
        chunk[:] = ids[chunk]
    return Corpus(kept, *splits)


def encode(path: Path, known: vocabulary.Vocabulary, settings: DataSettings) -> np.ndarray:
    """A file's ids in an existing vocabulary."""
    tokens = known.encode(itertools.chain.from_iterable(_read_tokens(path, settings)))
    _require_words(tokens, known.end, path)
    return tokens


def _read_tokens(path: Path, settings: DataSettings) -> Iterator[list[str]]:
    pieces = text.read_pieces(path, settings.encoding, _PIECE_LENGTH)
    return tokenize(pieces, settings.tokenizer, path)


def _require_words(tokens: np.ndarray, end: int, path: Path) -> None:
    has_words = any((chunk != end).any() for chunk in _chunks(tokens))
    require(has_words, f"{path} is empty. Give a file with text in it.")


def _chunks(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Views of a token array that are short enough to copy."""
    return (tokens[start : start + _CHUNK] for start in range(0, len(tokens), _CHUNK))


def _number(path: Path, numbers: dict[str, int], settings: DataSettings) -> np.ndarray:
    tokens = array.array("i")
    for run in _read_tokens(path, settings):
        tokens.extend(map(numbers.__getitem__, run))
        if len(numbers) > vocabulary.MAX_SIZE or len(tokens) > MAX_TOKENS:
            raise InputError(
                f"{path} is too large: a corpus has at most {vocabulary.MAX_SIZE:,} distinct "
                f"words, and a file {MAX_TOKENS:,} tokens. Use a part of it."
            )
    result = np.frombuffer(tokens, np.int32)
    _require_words(result, numbers[END], path)
    return result


def _split(tokens: np.ndarray, path: Path) -> list[np.ndarray]:
    held_out = len(tokens) // _HELD_OUT_PARTS
    require(
        held_out,
        f"{path} is too small to split: it has {len(tokens)} tokens, and needs at least "
        f"{_HELD_OUT_PARTS}. Give more text.",
    )
    return np.split(tokens, [len(tokens) - 2 * held_out, len(tokens) - held_out])
