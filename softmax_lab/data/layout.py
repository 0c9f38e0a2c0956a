"""Which files make up a corpus, and which split each belongs to."""

import dataclasses
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from softmax_lab.data import splits
from softmax_lab.data.splits import TRAIN
from softmax_lab.errors import InputError, require

# As in pyarrow, a name that begins with a dot or an underscore is no data. Neither is an editor's
# lock or backup, nor one of the files that describe a data set.
_NO_DATA = re.compile(r"[._~].*|.*(~|\.bak)")
_DESCRIPTIONS = re.compile(
    r"(?i)(readme|licen[cs]e|sha256sums|makefile|requirements[\w-]*|metadata)(\.\w+)?"
    r"|(config|state|dataset_(infos?|dict))\.json"
)
_WRITTEN_BY_A_RUN = re.compile(
    r".*\.json|(metrics|replicas)\.jsonl|checkpoints|best|train\.log|events\.out\..*|report.*"
)


@dataclasses.dataclass(frozen=True)
class SplitFiles:
    """The files of a corpus.

    Attributes:
        splits: The train, the valid and the test files. A held-out split that has none is cut from
            the training files.
        left_out: The other files of the source.
    """

    splits: Sequence[Sequence[Path]]
    left_out: Sequence[Path] = ()

    @property
    def files(self) -> list[Path]:
        """All the files, split by split."""
        return [path for own in self.splits for path in own]

    def name(self, split: int) -> str:
        """What to call a split's files in an error message."""
        first, *others = self.splits[split] or self.splits[TRAIN]
        return f"{first} (with {len(others):,} more)" if others else str(first)

    def report(self, tokens: Sequence[int]) -> dict[str, Any]:
        """The entry `splits` of a run's summary, given the number of tokens in each split."""
        sizes = zip(splits.NAMES, map(len, self.splits), tokens, strict=True)
        return {
            **{name: {"files": files, "tokens": count} for name, files, count in sizes},
            "left_out": {"files": len(self.left_out), "first": list(map(str, self.left_out[:20]))},
        }


class FileFilter(NamedTuple):
    """Which of a folder's files to read, what to call them, and whether a glob is filtered too.

    `advice` says what to do if there are none, and may name the `{place}`.
    """

    accepts: Callable[[Path], object]
    name: str
    in_globs: bool = False
    advice: str = "For files with another suffix, give a glob, such as '{place}/**/*.py'."


def find(source: Path, valid: Path | None, test: Path | None, wanted: FileFilter) -> SplitFiles:
    """Sorts the files into splits. Each place is a file, a folder or a glob."""
    (root, files, others), given = _listed(source, wanted, "data.source"), []
    if not (valid or test):
        groups = [files, [], []] if source.is_file() else splits.by_name(root, files)
    else:
        for key, place in [("data.valid", valid), ("data.test", test)]:
            given.append(_listed(place, wanted, key)[1] if place else [])
        held_out = [{path.resolve() for path in own} for own in given]
        require(not held_out[0] & held_out[1], "data.valid and data.test share a file.")
        groups = [
            [path for path in files if path.resolve() not in held_out[0] | held_out[1]],
            *given,
        ]
    require(groups[TRAIN], f"{source} has no file to train on: all its files are held out.")
    used = {path.resolve() for own in groups for path in own}
    return SplitFiles(groups, sorted(path for path in files + others if path.resolve() not in used))


def is_glob(source: str) -> bool:
    """Whether a source has wildcards. A file of that very name still comes first."""
    return bool(re.search(r"[*?[]", source))


def matches(pattern: str) -> Iterator[Path]:
    """The files that a glob matches. `**` stands for any depth of folders."""
    found = glob.iglob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    return (path.absolute() for path in map(Path, found) if path.is_file())


def _listed(place: Path, wanted: FileFilter, key: str) -> tuple[Path, list[Path], list[Path]]:
    """The folder that a place's files lie under, the files to read, and those to leave out."""
    if place.is_file():
        return place.parent, [place], []
    none_wanted = f"{key}: {place} holds no {wanted.name}. {wanted.advice.format(place=place)}"
    is_run = functools.cache(_holds_runs)

    def is_ours(path: Path) -> bool:
        return any(_WRITTEN_BY_A_RUN.fullmatch(p.name) and is_run(p) for p in (path, *path.parents))

    if not place.is_dir():
        files = sorted(path for path in matches(str(place)) if not is_ours(path))
        require(files, f"{key}: no file matches {place.absolute()}.")
        files = list(filter(wanted.accepts, files)) if wanted.in_globs else files
        require(files, none_wanted)
        return Path(os.path.commonpath([path.parent for path in files])), files, []
    found = [path for path in _walk(place) if not is_ours(path)]
    files = [
        path
        for path in found
        if path.is_file() and wanted.accepts(path) and not _DESCRIPTIONS.fullmatch(path.name)
    ]
    require(files, none_wanted)
    return place, files, sorted({*found} - {*files})


def _holds_runs(entry: Path) -> bool:
    """Whether an entry lies in a run's folder or, if it is a report, in that of a sweep."""
    folders = [entry.parent, *(entry.parent.iterdir() if entry.name.startswith("report") else ())]
    marks = [(".lock",), ("point.json",), ("config.json", "summary.json", "metrics.jsonl")]
    return any(all((folder / name).exists() for name in own) for folder in folders for own in marks)


def _walk(folder: Path) -> list[Path]:
    """The files at any depth, in order."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link may lead back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _NO_DATA.fullmatch(name))
        files += [Path(parent, name) for name in names if not _NO_DATA.fullmatch(name)]
    return sorted(files)
