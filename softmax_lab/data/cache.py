"""Prepared corpora, kept on disk under a hash of their files' content and their options."""

import contextlib
import dataclasses
import hashlib
import os
import tempfile
import unicodedata
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softmax_lab.data.corpus import Corpus, DataSettings, prepare
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import InputError

_VERSION = 1  # Raise it with any change to the tokens or the vocabulary that a file gives.


def folder() -> Path:
    """Where downloads and prepared corpora are kept."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SOFTMAX_LAB_CACHE") or base / "softmax_lab").expanduser()


def sha256(path: Path) -> str:
    """The hash of a file's bytes."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def prepared(files: Sequence[Path], settings: DataSettings) -> Corpus:
    """`corpus.prepare`, remembered. A damaged or read-only cache costs only time."""
    options = dataclasses.astuple(dataclasses.replace(settings, source="any"))
    key = (_VERSION, unicodedata.unidata_version, options, [sha256(path) for path in files])
    entry = folder() / "corpora" / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.npz"
    with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return _read(entry)
    corpus = prepare(files, settings)
    with contextlib.suppress(OSError):
        _write(entry, corpus)
    return corpus


def _read(entry: Path) -> Corpus:
    with entry.open("rb") as file, np.load(file) as arrays:
        vocabulary = Vocabulary(arrays["words"].tobytes().decode().split("\n"), arrays["counts"])
        return Corpus(vocabulary, arrays["train"], arrays["valid"], arrays["test"])


def _write(entry: Path, corpus: Corpus) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch) / entry.name
        np.savez(
            draft,
            words=np.frombuffer("\n".join(corpus.vocabulary.words).encode(), np.uint8),
            counts=corpus.vocabulary.counts,
            train=corpus.train,
            valid=corpus.valid,
            test=corpus.test,
        )
        draft.replace(entry)
