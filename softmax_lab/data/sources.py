"""What `data.source` may name: a data set, synthetic text, a file or a folder of splits."""

import dataclasses
import re
from pathlib import Path

from softmax_lab.data import cache, downloads
from softmax_lab.data.corpus import Corpus, DataSettings
from softmax_lab.data.zipf import zipf
from softmax_lab.errors import InputError, require, unknown
from softmax_lab.variants import Registry

SYNTHETIC: Registry[Corpus] = Registry("synthetic corpus", {"zipf": zipf})
_BUNDLED = "sotu"
_SPLIT_NAMES = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev", "tst2012"},
    "test": {"test", "testing", "tst2013"},
}
"""IWSLT 2015 names its valid and test sets by year."""


def names() -> list[str]:
    """Every name that `data.source` takes in place of a path."""
    return [_BUNDLED, *downloads.DATA_SETS, *SYNTHETIC.names()]


def is_synthetic(source: str) -> bool:
    """Whether the source is a call string."""
    return source.partition("(")[0].strip() in SYNTHETIC.names()


def load(settings: DataSettings) -> Corpus:
    """The corpus that the settings describe."""
    if is_synthetic(settings.source):
        require(
            dataclasses.replace(DataSettings(), source=settings.source) == settings,
            f"{settings.source} reads no text, so leave data.tokenizer, data.encoding, "
            "data.min_count and data.max_vocab at their defaults.",
        )
        return SYNTHETIC.bind(settings.source)()
    path = locate(settings.source)
    return cache.prepared(split_files(path) if path.is_dir() else [path], settings)


def locate(source: str) -> Path:
    """The file or folder of a source. A name comes before a path, which `./` then selects."""
    if source == _BUNDLED:
        return Path(__file__).with_name(_BUNDLED)
    if source in downloads.DATA_SETS:
        return downloads.fetch(source)
    try:
        path = Path(source).expanduser()
        exists, regular = path.exists(), path.is_file() or path.is_dir()
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read data.source: {error}") from None
    if not exists:
        hint = f" {unknown('data set', source, names())}" if path.name == source else ""
        raise InputError(f"data.source: there is no file or folder {path.absolute()}.{hint}")
    require(regular, f"data.source: {path} is a pipe or a device. Save the text to a file first.")
    return path


def split_files(folder: Path, language: str = "") -> list[Path]:
    """A folder's train, valid and test files, of one language if given, known by their names."""
    try:
        files = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    words = {
        path: set(re.findall(r"tst\d+|[a-z]+", path.name.lower()))
        for path in files
        if not path.name.startswith((".", "~")) and not path.name.endswith(("~", ".bak"))
        if not language or language.lower() in path.name.lower().split(".")
    }
    advice = (
        f" in the language {language}. Name it like SPLIT.{language}, or set data.source_language "
        "and data.target_language."
        if language
        else ". A folder needs three, named like train.txt, valid.txt and test.txt. To have one "
        "file split for you, give its path as data.source."
    )
    found = []
    for split, spellings in _SPLIT_NAMES.items():
        matches = [path for path in words if words[path] & spellings and path not in found]
        require(matches, f"{folder} has no {split} file{advice}")
        require(
            len(matches) == 1,
            f"{folder} has {len(matches)} {split} files "
            f"({', '.join(path.name for path in matches[:5])}). Keep one, or give one file's path.",
        )
        found += matches
    return found
