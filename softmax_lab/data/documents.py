"""A corpus's text as a stream of documents, each within one split.

The splits are decided before any tokeniser sees the text. So a tokeniser can be learnt from the
training split alone, and two tokenisers are scored on the same test text.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from softmax_lab.data import formats, holdout, progress, tables, text
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.splits import SPLITS, TRAIN
from softmax_lab.errors import require

HELD_OUT_PARTS = 20
"""A held-out split without files of its own is one of this many parts of the training files."""
PIECE_LENGTH = 1 << 16

Document = Iterable[str]
"""A text in pieces, since it may be larger than memory. Read it before asking for the next."""


class Reader:
    """Reads the files of a layout, as often as it is asked to.

    Attributes:
        kind: With "text", each split is one running text. With "documents", each row of a table
            and each other file is a document. With "ids", the files hold token ids.
        tables: The format of each file that is a table.
        cut: The held-out splits that are cut from the training files.
    """

    def __init__(self, layout: SplitFiles, settings: DataSettings) -> None:
        self.layout, self.settings = layout, settings
        self.cut = [split for split in SPLITS if not layout.splits[split]]
        self.tables: dict[Path, formats.Format] = {}
        if not settings.format and all(path.suffix == ".bin" for path in layout.files):
            self.kind = "ids"
            return
        for path in layout.files:
            if (kind := formats.of_file(path, settings.format, settings.encoding)) != "text":
                self.tables[path] = kind
        is_text = not self.tables and max(map(len, layout.splits)) == 1
        self.kind = "text" if is_text else "documents"

    def read(self, activity: str, wanted: Sequence[int] = SPLITS) -> Iterator[tuple[int, Document]]:
        """Each document of the wanted splits, after its split. A running text is one document."""
        own_files = [self.layout.splits[split] or self.layout.splits[TRAIN] for split in wanted]
        assignment = self._assignment if self.cut else None
        with progress.reading(activity, list(itertools.chain(*own_files))) as on_read:
            for split, files in zip(wanted, own_files, strict=True):
                documents = self.documents(files, on_read)
                if assignment is not None and split in (TRAIN, *self.cut):
                    documents = _of_split(documents, assignment, split)
                yield from zip(itertools.repeat(split), documents)

    def by_split(self, activity: str) -> Iterator[tuple[int, Iterator[Document]]]:
        """Each split that has any text, with its documents."""
        for split, own in itertools.groupby(self.read(activity), operator.itemgetter(0)):
            yield split, map(operator.itemgetter(1), own)

    def documents(self, files: Sequence[Path], on_read: text.OnRead = None) -> Iterator[Document]:
        """The documents of these files, but for the blank ones."""
        field, encoding = self.settings.field, self.settings.encoding
        for path in files:
            if kind := self.tables.get(path):
                yield from ([cell] for cell in tables.texts(path, kind, field, encoding, on_read))
                continue
            pieces, opening = text.read_pieces(path, encoding, PIECE_LENGTH, on_read), []
            for piece in pieces:
                opening.append(piece)
                if piece.strip():
                    yield itertools.chain(opening, pieces)
                    break

    @functools.cached_property
    def _assignment(self) -> np.ndarray | dict[int, range]:
        """The split of each document in the training files, or else each split's characters."""
        files, name = self.layout.splits[TRAIN], self.layout.name(TRAIN)
        with progress.reading("Measuring the text", files) as on_read:
            measured = map(holdout.content_hash, self.documents(files, on_read))
            hashes, lengths = np.fromiter(measured, (np.int64, 2)).T
        require(len(hashes), f"{name} is empty. Give a file with text in it.")
        if self.kind == "documents" and self.settings.holdout == "last":
            if len(hashes) > len(self.cut):
                return holdout.in_order(len(hashes), self.cut, HELD_OUT_PARTS)
        elif self.kind == "documents" and len(np.unique(hashes)) >= HELD_OUT_PARTS:
            found = holdout.by_hash(hashes, self.cut, HELD_OUT_PARTS)
            if 2 * lengths[found == TRAIN].sum() > lengths.sum():  # One book may outweigh the rest.
                return found
        require(
            lengths.sum() >= HELD_OUT_PARTS,
            f"{name} is too small to split: it needs at least {HELD_OUT_PARTS} characters, and has "
            f"{lengths.sum()}. Give more text.",
        )
        return self._in_order(int(lengths.sum()))

    def _in_order(self, total: int) -> dict[int, range]:
        """Gives each of the splits that are cut a part of `range(total)`, from its end."""
        part = max(total // HELD_OUT_PARTS, 1)
        edges = [0, *range(total - len(self.cut) * part, total + 1, part)]
        return dict(zip([TRAIN, *self.cut], map(range, edges, edges[1:]), strict=True))


def _of_split(
    documents: Iterator[Document], assignment: np.ndarray | dict[int, range], split: int
) -> Iterator[Document]:
    """A split's whole documents, or the parts of them that lie within its characters."""
    if isinstance(assignment, np.ndarray):
        return itertools.compress(documents, assignment == split)

    def numbered_pieces() -> Iterator[tuple[int, str]]:
        start, stop, place = assignment[split].start, assignment[split].stop, 0
        for number, document in enumerate(documents):
            for piece in document:
                if own := piece[max(start - place, 0) : max(stop - place, 0)]:
                    yield number, own
                place += len(piece)

    grouped = itertools.groupby(numbered_pieces(), operator.itemgetter(0))
    return (map(operator.itemgetter(1), own) for _, own in grouped)
