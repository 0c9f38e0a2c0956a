"""Parallel text: for each split, two files whose lines translate each other."""

import dataclasses
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from softmax_lab.data import alignment, formats, holdout, sources, text
from softmax_lab.data.layout import SplitFiles
from softmax_lab.data.settings import FileSettings
from softmax_lab.data.splits import NAMES, SPLITS
from softmax_lab.data.tokenizers import END, UNKNOWN, Rule, tokenize_prompt
from softmax_lab.data.vocabulary import Vocabulary, check_limits, most_frequent
from softmax_lab.errors import require

MAX_SENTENCE = 1000
_MAX_LINE = 100_000
_HELD_OUT_PARTS = 20

Sentence = list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelSettings(FileSettings):
    """The `data.*` keys of a translation.

    Attributes:
        source_language, target_language: What marks each side's files, as in `train.en`.
        max_train_length: Training pairs with more tokens than this on a side are left out.
        min_test_length: Test pairs with fewer source tokens than this are left out.
    """

    source: str = "multi30k"
    source_language: str = "en"
    target_language: str = "de"
    tokenizer: Literal["words", "whitespace"] = "words"
    min_count: int = 2
    max_vocab: int = 0
    max_train_length: int = 100
    min_test_length: int = 0

    def __post_init__(self) -> None:
        require(self.source, "data.source is empty. Give a name or a folder.")
        require(
            self.source_language.lower() != self.target_language.lower(),
            "data.source_language and data.target_language must differ.",
        )
        require(self.format in ("", "text"), "Parallel text is plain text: unset data.format.")
        check_limits(self.min_count, self.max_vocab)
        require(self.max_train_length >= 1, "data.max_train_length must be at least 1.")
        require(self.min_test_length >= 0, "data.min_test_length must be at least 0.")


class Pair(NamedTuple):
    """A sentence and its translation."""

    source: Sentence
    target: Sentence


@dataclasses.dataclass(frozen=True)
class ParallelCorpus:
    """The pairs that the settings keep, how many training pairs are left out, and the files."""

    train: Sequence[Pair]
    valid: Sequence[Pair]
    test: Sequence[Pair]
    left_out: int
    layout: SplitFiles = dataclasses.field(compare=False)

    def report(self) -> dict[str, Any]:
        """How many files and tokens each split has, over both sides, and what was left out."""
        splits = self.train, self.valid, self.test
        found = self.layout.report([sum(len(p.source) + len(p.target) for p in s) for s in splits])
        return found | {"left_out": found["left_out"] | {"pairs": self.left_out}}

    def checksum(self) -> str:
        """A SHA-256 of the tokens, so it is the same however the files were saved."""
        return hashlib.sha256(json.dumps([self.train, self.valid, self.test]).encode()).hexdigest()


def load(settings: ParallelSettings) -> ParallelCorpus:
    """Reads a file for each split and side. A doubtful or one-sided training pair is left out."""
    folder, layout = settings.source, _layout(settings)
    found = [
        _read_pairs((files[0], files[1]), settings, training=split == 0) if files else ([], 0)
        for split, files in enumerate(layout.splits)
    ]
    splits, doubtful = [pairs for pairs, _ in found], found[0][1]
    if cut := [split for split in SPLITS if not layout.splits[split]]:
        pool, splits[0] = splits[0], []
        for pair, split in zip(pool, _splits_of(pool, cut, settings), strict=True):
            splits[split if _is_trainable(pair, settings) else 0].append(pair)
    train, valid, test = splits
    require(valid, f"{layout.name(1)} has no pair to validate on.")
    kept = [p for p in train if _is_trainable(p, settings)]
    require(
        kept, f"No training pair in {folder} has from 1 to data.max_train_length tokens a side."
    )
    test = [pair for pair in test if len(pair.source) >= settings.min_test_length]
    require(test, f"No test sentence in {folder} has data.min_test_length tokens. Lower it.")
    return ParallelCorpus(kept, valid, test, len(train) - len(kept) + doubtful, layout)


def _layout(settings: ParallelSettings) -> SplitFiles:
    """Each split's source file and target file, or none."""

    def side(language: str) -> SplitFiles:
        require(
            not (place := sources.locate(settings.source)).is_file(),
            f"{place} is one file. Parallel text needs one for each language: give their folder.",
        )
        return sources.files(settings, language=language)

    sides = side(settings.source_language), side(settings.target_language)
    splits = [[*ours, *theirs] for ours, theirs in zip(*(own.splits for own in sides), strict=True)]
    for name, files, ours in zip(NAMES, splits, sides[0].splits, strict=True):
        require(
            (len(files), len(ours)) in ((0, 0), (2, 1)),
            f"The {name} split needs one file in each language, but has "
            f"{', '.join(map(str, files[:10]))}. Set data.source, data.valid and data.test.",
        )
    return SplitFiles(splits, sorted({*sides[0].left_out} & {*sides[1].left_out}))


def _splits_of(pairs: Sequence[Pair], cut: Sequence[int], settings: ParallelSettings) -> np.ndarray:
    """Each pair's split. Pairs with one source sentence stay together."""
    hashes = np.array([holdout.content_hash(pair.source)[0] for pair in pairs])
    require(
        len(set(hashes)) >= _HELD_OUT_PARTS,
        f"{settings.source} has too few pairs to hold some out. Give data.valid and data.test.",
    )
    if settings.holdout == "hash":
        return holdout.by_hash(hashes, cut, _HELD_OUT_PARTS)
    return holdout.in_order(len(pairs), cut, _HELD_OUT_PARTS)


def _is_trainable(pair: Pair, settings: ParallelSettings) -> bool:
    return all(1 <= len(side) <= settings.max_train_length for side in pair)


def to_sentence(line: str, tokenizer: Rule, where: str) -> Sentence:
    """A line's tokens, without an `<eos>`."""
    return _within_limits(_tokens(line, tokenizer, where), line, where)


def count_words(sentences: Iterable[Sentence], settings: ParallelSettings) -> Vocabulary:
    """One side's vocabulary."""
    counts = Counter({UNKNOWN: 0, END: 0})
    for sentence in sentences:
        counts.update([*sentence, END])
    limits = {"min_count": settings.min_count, "max_vocab": settings.max_vocab}
    vocabulary = most_frequent(list(counts), np.array(list(counts.values())), **limits)
    require(
        len(vocabulary) > 2,
        f"No word occurs data.min_count={settings.min_count} times. Lower it, or give more text.",
    )
    return vocabulary


def _read_pairs(
    files: tuple[Path, Path], settings: ParallelSettings, training: bool
) -> tuple[list[Pair], int]:
    """The pairs, and how many more were left out because their sides may be out of step."""
    source, target = files
    require(source != target, f"{source} is named as both sides. Each needs a file of its own.")
    for path in files:
        kind = formats.of_file(path, settings.format, settings.encoding)
        require(kind == "text", f"{path} is a table. Parallel text has a sentence on each line.")
        text.require_fits_in_memory(path)
    sentences, translations = (_read_side(path, settings, training) for path in files)
    # Blank lines at the end of only one file shift nothing.
    for longer, shorter in [(sentences, translations), (translations, sentences)]:
        if not any(longer[len(shorter) :]):
            del longer[len(shorter) :]
    require(
        len(sentences) == len(translations),
        f"{source} has {len(sentences):,} lines, but {target} has {len(translations):,}. "
        "Each line of one must translate the same line of the other.",
    )
    lengths = [[sum(map(len, words)) for words in side] for side in (sentences, translations)]
    doubtful = alignment.doubtful_lines(files, np.array(lengths))
    pairs = [(n, pair) for n, pair in enumerate(map(Pair, sentences, translations)) if any(pair)]
    sure = [pair for number, pair in pairs if number not in doubtful]
    return sure, len(pairs) - len(sure)


def _read_side(path: Path, settings: ParallelSettings, training: bool) -> list[Sentence]:
    sentences = []
    for number, line in enumerate(text.read_lines(path, settings.encoding, _MAX_LINE, cut=True), 1):
        where = f"{path}, line {number:,}"
        tokens = _tokens(line, settings.tokenizer, where)
        if training and len(tokens) > settings.max_train_length:
            sentences.append(tokens[: settings.max_train_length + 1])  # Enough to be left out.
        else:
            sentences.append(_within_limits(tokens, line, where))
    require(any(sentences), f"{path} is empty. Give a file with text in it.")
    return sentences


def _tokens(line: str, tokenizer: Rule, where: str) -> Sentence:
    # Decoding stops at an <eos>, so one that the text spells out cannot be part of a sentence.
    tokens = tokenize_prompt(line, tokenizer, where)
    return [sys.intern(token) for token in tokens if token != END]


def _within_limits(tokens: Sentence, line: str, where: str) -> Sentence:
    require(len(line) <= _MAX_LINE, f"{where} is over {_MAX_LINE:,} characters long.")
    require(
        len(tokens) <= MAX_SENTENCE,
        f"{where} has {len(tokens):,} tokens, and a sentence has at most {MAX_SENTENCE:,}.",
    )
    return tokens
