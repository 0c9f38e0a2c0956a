"""Encodes documents of any length with a subword tokeniser, a batch of passages at a time."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from softmax_lab.data.tokenizers import SubwordTokenizer, Tokenizer

PASSAGE_LENGTH = 1 << 14
BATCH_LENGTH = 1 << 19
BATCH_SIZE = 2048
"""A passage's characters, a batch's characters, and the most passages in a batch."""

# The last place where every usual tokeniser starts a new token: before the space between two words
# or, for scripts without spaces, at the start of a line or at a sign that follows a letter.
_CUTS = [
    re.compile(r"(?s).*\w(?= \w)"),
    re.compile(r"(?s).*\S\n(?=\w)"),
    re.compile(r"(?s).*[^\W_](?=[^\w\s'|>])"),
]


class Passage(NamedTuple):
    """A stretch of a document.

    Attributes:
        before: The character before it. Some tokenisers add a space to the start of a text, and
            with this they add none in the middle of a document.
        text: The stretch itself.
        is_last: Whether the document ends with it.
    """

    before: str
    text: str
    is_last: bool


def cut(document: Iterable[str]) -> Iterator[Passage]:
    """A document's passages, which do not depend on how it came in pieces."""
    before, held, size = "", [], 0
    for piece in document:
        held.append(piece)
        if (size := size + len(piece)) > PASSAGE_LENGTH:
            text, start = "".join(held), 0
            while len(text) - start > PASSAGE_LENGTH:
                limit = start + PASSAGE_LENGTH
                found = (pattern.match(text, start, limit) for pattern in _CUTS)
                stop = next((match.end() for match in found if match), limit)
                yield Passage(before, text[start:stop], False)
                before, start = text[stop - 1], stop
            held, size = [text[start:]], len(text) - start
    yield Passage(before, "".join(held), True)


def batches(documents: Iterable[Iterable[str]]) -> Iterator[list[Passage]]:
    """The documents' passages, enough at a time to keep the cores busy."""
    batch, size = [], 0
    for passage in itertools.chain.from_iterable(map(cut, documents)):
        batch.append(passage)
        if (size := size + len(passage.text)) >= BATCH_LENGTH or len(batch) >= BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode(batch: Sequence[Passage], tokenizer: SubwordTokenizer, *, ends: bool) -> Iterator[int]:
    """The passages' ids. With `ends`, each document has one opening and one end-of-text token."""
    encoded = tokenizer.encode_batch([passage.before + passage.text for passage in batch])
    for index, (passage, ids) in enumerate(zip(batch, encoded, strict=True)):
        if passage.before:
            extra = tokenizer.encode(passage.before).tolist()
            is_apart = ids[: len(extra)] == extra
            ids = ids[len(extra) :] if is_apart else tokenizer.encode(passage.text).tolist()
        elif ends and tokenizer.opening is not None and ids[:1] != [tokenizer.opening]:
            ids.insert(0, tokenizer.opening)
        if ends and passage.is_last and ids[-1:] != [tokenizer.end]:
            ids.append(tokenizer.end)
        encoded[index] = ids
    return itertools.chain.from_iterable(encoded)


def surviving_bytes(batch: Sequence[Passage], tokenizer: Tokenizer) -> int | None:
    """The passages' length in UTF-8, or None if encoding and decoding would change them."""
    for passage in batch:
        text = passage.before + passage.text
        if tokenizer.decode(tokenizer.encode(text)) != text:
            return None
    return sum(len(passage.text.encode()) for passage in batch)
