"""Reads `.bin` files of little-endian token ids: nanoGPT's are bare, and llm.c's have a header."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from softmax_lab.data import progress, text, token_file
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.splits import TEST, TRAIN, VALID
from softmax_lab.data.tokenizers import Tokenizer
from softmax_lab.errors import require

_PROBE = " Two  Spaces,\ta Tab\n\nand Café 红楼梦 🙂 "
_LLM_C_TYPES: dict[int, Any] = {20240520: np.dtype("<u2"), 20240801: np.dtype("<u4")}
"""llm.c's header is 256 32-bit numbers: one of these, a version, and the number of tokens."""


def copy(layout: SplitFiles, tokenizer: Tokenizer, store: IO[bytes]) -> list[int]:
    """Copies the ids to the store, and says where its three splits begin and end.

    Without a test file, the second half of the valid file is the test split.
    """
    require(
        layout.splits[VALID],
        f"{layout.name(TRAIN)} holds token ids, but has no val.bin. Name one with data.valid.",
    )
    edges = [0]
    with progress.reading("Reading token ids", layout.files) as on_read:
        for split, files in enumerate(filter(None, layout.splits)):
            for chunk in (
                chunk for path in files for chunk in _chunks(path, len(tokenizer), on_read)
            ):
                store.write(chunk.astype(token_file.TYPE).data)
            edges.append(token_file.size(store))
            require(edges[-1] - edges[-2] >= 2, f"{layout.name(split)} is empty, or has one token.")
    if not layout.splits[TEST]:
        edges.insert(2, _middle(store, edges[1], edges[2], tokenizer.end))
    return edges


def text_bytes(ids: Iterator[np.ndarray], tokenizer: Tokenizer) -> int | None:
    """The length in UTF-8 of the text behind these ids, if the tokeniser is one that loses none."""
    if tokenizer.decode(tokenizer.encode(_PROBE)) != _PROBE:
        return None
    return sum(len(tokenizer.decode(own[own != tokenizer.end]).encode()) for own in ids) or None


def _chunks(path: Path, vocab_size: int, on_read: text.OnRead) -> Iterator[np.ndarray]:
    dtype = np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
    not_ids = (
        f"{path} does not hold bare ids of {8 * dtype.itemsize} bits, which a tokeniser of "
        f"{vocab_size:,} ids calls for. Save them with `ids.astype(np.{dtype.name}).tofile(path)`."
    )
    with text.opened(path, on_read=on_read) as file:
        opening = file.read(1024)
        if len(opening) == 1024 and (
            own := _LLM_C_TYPES.get(int.from_bytes(opening[:4], "little"))
        ):
            dtype, count, opening = own, int.from_bytes(opening[8:12], "little"), b""
            is_whole = path.stat().st_size == 1024 + count * dtype.itemsize
            require(is_whole, f"{path} does not hold the {count:,} tokens that its header counts.")
        require(path.stat().st_size % dtype.itemsize == 0, not_ids)
        halves = np.frombuffer(opening, "<u2")
        # Wider ids would be read as every second id being zero.
        too_wide = dtype.itemsize == 2 and len(halves) > 16 and not halves[1::2].any()
        require(not (too_wide or opening.startswith(b"\x93NUMPY")), not_ids)
        while content := opening or file.read(token_file.CHUNK * dtype.itemsize):
            chunk, opening = np.frombuffer(content, dtype), b""
            require(
                int(chunk.max()) < vocab_size,
                f"{path} holds the id {chunk.max():,}, but the tokeniser has only {vocab_size:,}. "
                "Set data.tokenizer to the one that wrote the file.",
            )
            yield chunk


def _middle(store: IO[bytes], start: int, stop: int, end: int) -> int:
    """The end of the document nearest to the middle, or the middle if no document ends nearby."""
    middle = (start + stop) // 2
    first = max(start, middle - token_file.CHUNK // 2)
    nearby = next(token_file.chunks(store, first, stop - 1))
    ends = first + np.flatnonzero(nearby == end) + 1
    ends = ends[ends > start + 1]  # Some files put the token before each document.
    return int(ends[np.abs(ends - middle).argmin()]) if len(ends) else middle
