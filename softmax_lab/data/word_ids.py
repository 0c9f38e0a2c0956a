"""Turns text into the ids of words or characters, and builds their vocabulary on the way."""

import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from softmax_lab.data import documents, passages, progress, text, token_file, vocabulary
from softmax_lab.data.documents import Document, Reader
from softmax_lab.data.splits import SPLITS, TRAIN
from softmax_lab.data.tokenizers import END, UNKNOWN, Rule, WordTokenizer, tokenize
from softmax_lab.errors import InputError, require


def write(
    reader: Reader, rule: Rule, store: IO[bytes]
) -> tuple[vocabulary.Vocabulary, list[tuple[int, int]]]:
    """Writes the ids to the store. Gives the vocabulary, and where each split begins and ends."""
    layout, settings = reader.layout, reader.settings
    # Words are numbered as they appear, and renumbered once their counts are known.
    numbers = _Numbering({UNKNOWN: 0, END: 1})
    spans = [(0, 0)] * 3
    for split, tokens in _splits(reader, rule):
        numbers.source, start = layout.name(split), token_file.size(store)
        token_file.append(store, map(numbers.__getitem__, tokens))
        spans[split] = start, token_file.size(store)
    cut = reader.cut if reader.kind == "text" else []
    for split in (split for split in SPLITS if split not in cut):
        chunks = token_file.chunks(store, *spans[split])
        token_file.require_text(chunks, numbers[END], layout.name(split))
    if cut:  # A running text's held-out splits are its last tokens.
        for split, own in zip(
            [TRAIN, *cut], _cut(spans[TRAIN][1], len(cut), layout.name(TRAIN)), strict=True
        ):
            spans[split] = own

    counts = token_file.count(store, *spans[0], len(numbers))
    kept = vocabulary.most_frequent(
        list(numbers), counts, min_count=settings.min_count, max_vocab=settings.max_vocab
    )
    require(
        len(kept) > 2,
        f"No word occurs data.min_count={settings.min_count} times in the training text of "
        f"{layout.name(0)}. Lower it, or give more text.",
    )
    token_file.renumber(store, kept.encode(numbers))
    return kept, spans


def of_text(path: Path, rule: Rule, encoding: str, on_read: text.OnRead = None) -> Iterator[str]:
    """The tokens of a running text."""
    pieces = text.read_pieces(path, encoding, documents.PIECE_LENGTH, on_read)
    return itertools.chain.from_iterable(tokenize(pieces, rule, path))


def of_documents(texts: Iterable[Document], rule: Rule, source: str) -> Iterator[str]:
    """The documents' tokens. Each ends in one `<eos>`, however many blank lines it ends in."""

    def runs(document: Document) -> Iterator[Iterable[str]]:
        lines = (line for piece in document for line in io.StringIO(piece, newline=None))
        ends = 0
        for tokens in tokenize(lines, rule, f"A document of {source}"):
            size = len(tokens)
            while tokens and tokens[-1] == END:
                tokens.pop()
            if tokens:
                yield itertools.repeat(END, ends)
                yield tokens
                ends = 0
            ends += size - len(tokens)
        yield [END]

    return itertools.chain.from_iterable(run for document in texts for run in runs(document))


def text_bytes(
    texts: Iterable[Document], ids: np.ndarray, tokenizer: WordTokenizer, *, whole: bool = True
) -> int | None:
    """The length in UTF-8 of the text behind these ids, or None if decoding does not give it back.

    Args:
        texts: The documents. They are read only if no id is `<unk>`.
        ids: Their ids.
        tokenizer: What gave the ids.
        whole: False if there is one text, and the ids are only those of its end.
    """
    chunks = [ids[at : at + token_file.CHUNK] for at in range(0, len(ids), token_file.CHUNK)]
    if any((chunk == tokenizer.unknown).any() for chunk in chunks):
        return None
    if not whole:
        return _bytes_of_ending(itertools.chain.from_iterable(texts), chunks, tokenizer)
    total = 0
    for batch in passages.batches(texts):
        if (size := passages.surviving_bytes(batch, tokenizer)) is None:
            return None
        total += size
    return total


def _bytes_of_ending(
    pieces: Iterable[str], chunks: list[np.ndarray], tokenizer: WordTokenizer
) -> int | None:
    decoded, size, last = hashlib.sha256(), 0, ""
    for chunk in chunks:
        last = tokenizer.continuation(last[-1:], chunk)
        decoded.update(last.encode())
        size += len(last.encode())
    with token_file.temporary() as copy:
        piece = ""
        for piece in filter(None, pieces):
            copy.write(piece.encode())
        added = copy.write(b"" if piece.endswith("\n") else b"\n")  # The last line's <eos>.
        copy.seek(max(copy.tell() - size, 0))
        ending = hashlib.sha256()
        while block := copy.read(token_file.CHUNK):
            ending.update(block)
    return size - added if ending.digest() == decoded.digest() else None


def _splits(reader: Reader, rule: Rule) -> Iterator[tuple[int, Iterator[str]]]:
    layout, activity = reader.layout, "Tokenising"
    if reader.kind == "text":
        with progress.reading(activity, layout.files) as on_read:
            for split in (split for split in SPLITS if split not in reader.cut):
                (path,) = layout.splits[split]
                yield split, of_text(path, rule, reader.settings.encoding, on_read)
    else:
        for split, texts in reader.by_split(activity):
            yield split, of_documents(texts, rule, layout.name(split))


class _Numbering(dict[str, int]):
    """Gives each new word of `source` the next number."""

    source: str

    def __missing__(self, word: str) -> int:
        if len(self) >= vocabulary.MAX_SIZE:
            raise InputError(
                f"{self.source} is too large: a corpus has at most {vocabulary.MAX_SIZE:,} "
                "distinct words. Use a part of it, or set data.tokenizer=bpe."
            )
        return self.setdefault(word, len(self))


def _cut(size: int, count: int, path: str) -> list[tuple[int, int]]:
    """Where a text's training split and `count` held-out ones begin and end."""
    held_out = size // documents.HELD_OUT_PARTS
    require(
        held_out,
        f"{path} is too small to split: it has {size} tokens, and needs at least "
        f"{documents.HELD_OUT_PARTS}. Give more text.",
    )
    return list(itertools.pairwise([0, *range(size - count * held_out, size + 1, held_out)]))
