"""A corpus as token arrays, and how files become one."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from softmax_lab.data import passages, token_file, token_ids, word_ids
from softmax_lab.data.documents import Document, Reader
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.splits import TEST, TRAIN
from softmax_lab.data.tokenizers import Rule, SubwordTokenizer, Tokenizer, WordTokenizer
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require

_NO_FILES = SplitFiles([[], [], []])


@dataclasses.dataclass(frozen=True, eq=False)
class Corpus:
    """Three splits of int32 ids, with their tokeniser.

    A split may be a memory map of any length, so index it with 64 bits and do not copy it whole.

    Attributes:
        tokenizer: What turns text into these ids.
        counts: How often each id occurs in the training split.
        test_bytes: The length of the test text in UTF-8, if it survives encoding and decoding.
        layout: The files that it was read from.
    """

    tokenizer: Tokenizer
    counts: np.ndarray
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    test_bytes: int | None = None
    known_checksum: str = ""
    layout: SplitFiles = _NO_FILES

    @property
    def vocabulary(self) -> Vocabulary:
        """The ids' spellings and counts."""
        return Vocabulary(self.tokenizer.words, self.counts)

    def report(self) -> dict[str, Any]:
        """How many files and tokens each split has, and what was left out."""
        return self.layout.report([len(self.train), len(self.valid), len(self.test)])

    def checksum(self) -> str:
        """A SHA-256 of the words and tokens, so it is the same however the files were saved."""
        splits = ((len(split), [split]) for split in (self.train, self.valid, self.test))
        return self.known_checksum or _checksum(self.tokenizer.words, splits)


def prepare(
    reader: Reader,
    given: Rule | SubwordTokenizer,
    store: IO[bytes],
) -> tuple[Corpus, list[tuple[int, int]]]:
    """Streams a corpus's ids into `store`, an empty file, so only the vocabulary is in memory.

    Args:
        reader: The files.
        given: A tokeniser, or the rule of one whose words are to come from the training split.
        store: Where the ids go.

    Returns:
        The corpus, and where each of its splits begins and ends in the store.
    """
    tokenizer: Tokenizer
    if isinstance(given, str):
        words, spans = word_ids.write(reader, given, store)
        tokenizer, counts = WordTokenizer(given, words.words), words.counts
        test_bytes = None
    else:
        write = _write_ids if reader.kind == "ids" else _write_subwords
        tokenizer, (spans, test_bytes) = given, write(reader, given, store)
        counts = token_file.count(store, *spans[TRAIN], len(tokenizer))
    chunks = ((stop - start, token_file.chunks(store, start, stop)) for start, stop in spans)
    checksum, ids = _checksum(tokenizer.words, chunks), token_file.as_array(store)
    train, valid, test = (ids[start:stop] for start, stop in spans)
    if isinstance(tokenizer, WordTokenizer):
        test_bytes = _bytes_of_test_words(reader, test, tokenizer)
    return Corpus(tokenizer, counts, train, valid, test, test_bytes, checksum), spans


def encode(reader: Reader, tokenizer: Tokenizer) -> tuple[np.ndarray, int | None]:
    """The ids of all the reader's text, and its length in UTF-8 if it survives the tokeniser."""
    layout, name = reader.layout, reader.layout.name(TRAIN)
    require(reader.kind != "ids", f"{name} holds token ids. Give a text or a table.")
    texts, size = reader.documents(layout.files), None
    with token_file.temporary() as store:
        if isinstance(tokenizer, SubwordTokenizer):
            size = _append(store, texts, tokenizer, ends=reader.kind == "documents", measure=True)
        elif isinstance(tokenizer, WordTokenizer):
            rule, encoding = tokenizer.rule, reader.settings.encoding
            if reader.kind == "text":
                words = word_ids.of_text(layout.files[0], rule, encoding)
            else:
                words = word_ids.of_documents(texts, rule, name)
            token_file.append(store, tokenizer.look_up(words))
        everything = token_file.chunks(store, 0, token_file.size(store))
        token_file.require_text(everything, tokenizer.end, name)
        ids = token_file.as_array(store)
    if isinstance(tokenizer, WordTokenizer) and layout.files[0].is_file():  # A pipe is spent.
        size = word_ids.text_bytes(reader.documents(layout.files), ids, tokenizer)
    return ids, size


def _write_subwords(
    reader: Reader, tokenizer: SubwordTokenizer, store: IO[bytes]
) -> tuple[list[tuple[int, int]], int | None]:
    spans, test_bytes, ends = [(0, 0)] * 3, None, reader.kind == "documents"
    for split, texts in reader.by_split("Tokenising"):
        start = token_file.size(store)
        size = _append(store, texts, tokenizer, ends=ends, measure=split == TEST)
        spans[split] = start, token_file.size(store)
        test_bytes = size if split == TEST else test_bytes
    for split, span in enumerate(spans):
        chunks = token_file.chunks(store, *span)
        token_file.require_text(chunks, tokenizer.end, reader.layout.name(split))
    return spans, test_bytes


def _write_ids(
    reader: Reader, tokenizer: SubwordTokenizer, store: IO[bytes]
) -> tuple[list[tuple[int, int]], int | None]:
    spans = list(itertools.pairwise(token_ids.copy(reader.layout, tokenizer, store)))
    return spans, token_ids.text_bytes(token_file.chunks(store, *spans[TEST]), tokenizer)


def _append(
    store: IO[bytes],
    texts: Iterable[Document],
    tokenizer: SubwordTokenizer,
    *,
    ends: bool,
    measure: bool,
) -> int | None:
    """Writes the texts' ids. With `measure`, gives their length in UTF-8 if they all survive."""
    total = 0 if measure else None
    for batch in passages.batches(texts):
        token_file.append(store, passages.encode(batch, tokenizer, ends=ends))
        if total is not None:
            size = passages.surviving_bytes(batch, tokenizer)
            total = None if size is None else total + size
    return total


def _bytes_of_test_words(reader: Reader, ids: np.ndarray, tokenizer: WordTokenizer) -> int | None:
    layout = reader.layout
    if reader.kind == "text" and not layout.splits[TEST]:
        return word_ids.text_bytes(
            reader.documents(layout.splits[TRAIN]), ids, tokenizer, whole=False
        )
    texts = (document for _, document in reader.read("Measuring the test text", [TEST]))
    return word_ids.text_bytes(texts, ids, tokenizer)


def _checksum(words: Sequence[str], splits: Iterable[tuple[int, Iterable[np.ndarray]]]) -> str:
    """Each split is given as its length and its chunks."""
    digest = hashlib.sha256("\n".join(words).encode())
    for length, chunks in splits:
        digest.update(f"\n{length}\n".encode())
        for chunk in chunks:
            digest.update(np.ascontiguousarray(chunk, token_file.TYPE).data)
    return digest.hexdigest()
