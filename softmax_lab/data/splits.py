"""Tells a file's split by its name, as Hugging Face's `datasets` does.

The convention is that of https://huggingface.co/docs/hub/datasets-file-names-and-splits: a split's
keyword is a word of the file's name or of a folder above it. Where that could mislead, we refuse.
"""

import functools
import operator
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from softmax_lab.data import formats
from softmax_lab.errors import InputError

TRAIN, VALID, TEST = SPLITS = range(3)
NAMES = ("train", "valid", "test")
_KEYWORDS = {  # IWSLT 2015 names its held-out sets by year.
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "val", "dev", "tst2012"], VALID),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout", "holdout"], TEST),
    "tst2013": TEST,
}
_FILLER = re.compile(r"(data|set|split)+$")
_FEW = 10


def by_name(root: Path, files: Sequence[Path]) -> list[list[Path]]:
    """The train, the valid and the test files. A file that is in none of them is left out."""
    words = {path: _words_of_name(path.relative_to(root)) for path in files}
    named = [path for path in files if words[path].keys() & _KEYWORDS]
    if _by_chance(named, words):
        named = []
    if len(named) > 1:  # In training_data.test.txt, only the word that its kin lack counts.
        shared = functools.reduce(operator.and_, (words[path] for path in named))
        if all((words[path] - shared).keys() & _KEYWORDS for path in named):
            words |= {path: words[path] - shared for path in named}

    groups: list[list[Path]] = [[], [], []]
    for path in named:
        first, *others = {_KEYWORDS[word] for word in words[path] if word in _KEYWORDS}
        if others:
            raise _two_readings(root, [path], "names several splits")
        groups[first].append(path)
    for name, own in zip(NAMES, groups, strict=True):
        loose = [path for path in own if path.parent == own[0].parent]
        kinds = {(_is_bare(words[path]), formats.of_name(path)) for path in loose}
        if len(kinds) > 1 and not _in_named_folder(own[0].relative_to(root)):
            raise _two_readings(root, loose, f"may each be the {name} split, or be parts of it")

    unnamed = sorted({*files} - {*named})
    if not groups[TRAIN]:
        return [unnamed, groups[VALID], groups[TEST]]
    is_clear = len(named) > len(groups[TRAIN]) and all(_is_bare(words[p]) for p in groups[TRAIN])
    if len(unnamed) > (_FEW if is_clear else 0):
        raise _two_readings(
            root, named, f"may name splits, but {len(unnamed):,} other files do not"
        )
    return groups


def is_named(path: Path) -> bool:
    """Whether a file's own name has a split's keyword."""
    return bool(_words(formats.without_suffix(path)).keys() & _KEYWORDS)


def _words_of_name(path: Path) -> Counter[str]:
    """The words of the outermost folder that names a split, or else those of the file."""
    names = [*path.parent.parts, formats.without_suffix(path)]
    return next((own for own in map(_words, names) if own.keys() & _KEYWORDS), _words(names[-1]))


def _words(name: str) -> Counter[str]:
    """`myTrainset-00000-of-00008` has the words `my` and `train`."""
    name = re.sub(r"-\d+-of-\d+.*", "", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    words = re.findall(r"tst\d+|[^\W\d_]+", re.sub(r"(?<=held|hold)[-_ ](?=out)", "", name))
    return Counter(filter(None, (_FILLER.sub("", word) for word in words)))


def _is_bare(words: Counter[str]) -> bool:
    return words.keys() <= _KEYWORDS.keys()


def _in_named_folder(path: Path) -> bool:
    return any(_words(part).keys() & _KEYWORDS for part in path.parent.parts)


def _by_chance(named: Sequence[Path], words: dict[Path, Counter[str]]) -> bool:
    """Whether these are a few texts among many, with titles of their own like `turing-test.md`."""
    titles = {path: frozenset(own.keys() - _KEYWORDS) for path, own in words.items()}
    counts = Counter(titles.values())
    return _FEW * len(named) <= len(words) and all(
        titles[path] and counts[titles[path]] == 1 and formats.of_name(path) in ("text", None)
        for path in named
    )


def _two_readings(root: Path, files: Sequence[Path], doubt: str) -> InputError:
    listed = ", ".join(str(path.relative_to(root)) for path in files[:_FEW])
    return InputError(
        f"In {root}, {listed}{', ...' * (len(files) > _FEW)} {doubt}. Name the held-out files with "
        "data.valid and data.test, and the training files with data.source. Each takes a file, a "
        "folder or a glob, and the files' names then mean nothing."
    )
