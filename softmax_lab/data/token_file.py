"""Token ids in a file, as little-endian int32, so that their number is limited only by the disk."""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from softmax_lab.errors import InputError, require

TYPE = np.dtype("<i4")
CHUNK = 1 << 20
"""The most tokens that are in memory while a file is written or read through."""
IN_MEMORY = 1 << 26
"""A file of up to this many bytes is simply held in memory."""


@contextlib.contextmanager
def temporary() -> Iterator[IO[bytes]]:
    """A file without a name. An array from `as_array` outlives it."""
    try:
        with tempfile.SpooledTemporaryFile(IN_MEMORY) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot keep the text's tokens, 4 bytes each, on disk: {error.strerror}. Make room, "
            "or set SOFTMAX_LAB_CACHE and TMPDIR to folders that have it."
        ) from None


def append(file: IO[bytes], ids: Iterable[int]) -> None:
    """Writes the ids at the file's end."""
    file.seek(0, io.SEEK_END)
    stream = iter(ids)
    while len(chunk := np.fromiter(itertools.islice(stream, CHUNK), TYPE)):
        file.write(chunk.data)


def size(file: IO[bytes]) -> int:
    """The number of tokens in a file."""
    return file.seek(0, io.SEEK_END) // TYPE.itemsize


def chunks(file: IO[bytes], start: int, stop: int) -> Iterator[np.ndarray]:
    """The tokens from `start` to `stop`, a chunk at a time."""
    for first in range(start, stop, CHUNK):
        file.seek(first * TYPE.itemsize)
        yield np.frombuffer(file.read(min(CHUNK, stop - first) * TYPE.itemsize), TYPE)


def count(file: IO[bytes], start: int, stop: int, vocab_size: int) -> np.ndarray:
    """How often each id occurs from `start` to `stop`."""
    counts = np.zeros(vocab_size, np.int64)
    for chunk in chunks(file, start, stop):
        np.add.at(counts, chunk, 1)
    return counts


def require_text(ids: Iterable[np.ndarray], end: int, source: object) -> None:
    """Refuses a source that gave no id but the one that ends a text."""
    has_text = any((chunk != end).any() for chunk in ids)
    require(has_text, f"{source} is empty, or too small to split. Give more text.")


def renumber(file: IO[bytes], new_ids: np.ndarray) -> None:
    """Replaces each id `i` by `new_ids[i]`."""
    for chunk in chunks(file, 0, size(file)):
        file.seek(-chunk.nbytes, io.SEEK_CUR)
        file.write(new_ids[chunk].astype(TYPE, copy=False).data)


def as_array(file: IO[bytes]) -> np.ndarray:
    """All the tokens, read-only. A large file is memory-mapped: only what is indexed is read."""
    file.flush()
    if size(file) * TYPE.itemsize > IN_MEMORY:
        return np.asarray(np.memmap(file, TYPE, mode="r"))
    file.seek(0)
    return np.frombuffer(file.read(), TYPE)
