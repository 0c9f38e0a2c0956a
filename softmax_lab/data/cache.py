"""Prepared corpora, kept on disk under a hash of their files' content and their options.

An entry is two files: KEY.tokens has the ids of all three splits, and KEY.npz has the rest. A
tokeniser that was learnt from a corpus has an entry of its own.
"""

import contextlib
import hashlib
import json
import os
import time
import unicodedata
import zipfile
from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from softmax_lab.data import token_file
from softmax_lab.data.corpus import Corpus, prepare
from softmax_lab.data.documents import Reader
from softmax_lab.data.tokenizers import Rule, SubwordTokenizer, WordTokenizer
from softmax_lab.errors import InputError

_LAYOUT = 4  # Raise it with any change to what an entry holds.
_SLOW_TO_HASH = 1 << 26  # Bytes.
_CLOCK_TICK = 2  # Seconds. No file system's times are coarser.


def folder() -> Path:
    """Where downloads and prepared corpora are kept."""
    chosen = os.environ.get("SOFTMAX_LAB_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("softmax_lab")


def sha256(path: Path) -> str:
    """The hash of a file's bytes. That of a large file is remembered until the file is touched."""
    try:
        status = path.stat()
        # A file that changed within the clock's last tick could change again and keep its times.
        is_settled = status.st_size >= _SLOW_TO_HASH and time.time() - status.st_ctime > _CLOCK_TICK
        memo = folder() / "hashes" / _key(_identity(path))
        with contextlib.suppress(OSError, ValueError):
            if is_settled and len(known := memo.read_text("ascii")) == 64:
                return known
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if is_settled:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest, "ascii")
    return digest


def prepared(reader: Reader, given: Rule | SubwordTokenizer) -> Corpus:
    """`corpus.prepare`, remembered. A damaged or read-only cache costs only time."""
    settings = reader.settings
    words = given, unicodedata.unidata_version, settings.min_count, settings.max_vocab
    key = _text_key(reader), words if isinstance(given, str) else given.digest
    entry = folder() / "corpora" / _key(key)
    if corpus := _read(entry, given):
        return corpus
    with contextlib.suppress(OSError), _locked(entry):
        return _read(entry, given) or _write(entry, reader, given)
    with token_file.temporary() as store:
        return prepare(reader, given, store)[0]


def learnt(reader: Reader, name: str, learn: Callable[[], SubwordTokenizer]) -> SubwordTokenizer:
    """The tokeniser that `learn` makes of the reader's text, remembered under its call string."""
    before = list(map(_identity, reader.layout.files))
    entry = folder() / "tokenizers" / _key((_text_key(reader), name, unicodedata.unidata_version))
    tokenizer = None
    with contextlib.suppress(OSError), _locked(entry):
        with contextlib.suppress(OSError, ValueError):
            digest, document = json.loads(entry.read_bytes())
            if (stored := SubwordTokenizer(document)).digest == digest:
                return stored
        tokenizer = learn()
        if list(map(_identity, reader.layout.files)) == before:
            entry.write_text(json.dumps([tokenizer.digest, tokenizer.document]), "ascii")
    return tokenizer or learn()


def _locked(entry: Path) -> filelock.BaseFileLock:
    """Of a sweep's runs, one prepares an entry and the rest wait."""
    return filelock.FileLock(entry.with_suffix(".lock"))


def _text_key(reader: Reader) -> str:
    """A hash of all that decides the text of each split."""
    layout, settings = reader.layout, reader.settings
    files = [[(sha256(path), reader.tables.get(path)) for path in own] for own in layout.splits]
    return _key((_LAYOUT, reader.kind, files, settings.holdout, settings.field, settings.encoding))


def _key(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _identity(path: Path) -> tuple[object, ...]:
    """Changes with every write: a program can set a file's mtime back, but not its ctime."""
    status = path.stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(entry: Path, given: Rule | SubwordTokenizer) -> Corpus | None:
    tokens = entry.with_suffix(".tokens")
    with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        with entry.with_suffix(".npz").open("rb") as file, np.load(file) as arrays:
            about, counts = json.loads(arrays["about"].tobytes()), arrays["counts"]
        if sha256(tokens) == about["tokens_sha256"]:
            with tokens.open("rb") as file:
                ids = token_file.as_array(file)
            train, valid, test = (ids[start:stop] for start, stop in about["spans"])
            words, test_bytes, checksum = about["words"], about["test_bytes"], about["checksum"]
            tokenizer = WordTokenizer(given, words) if isinstance(given, str) else given
            return Corpus(tokenizer, counts, train, valid, test, test_bytes, checksum)
    return None


def _write(entry: Path, reader: Reader, given: Rule | SubwordTokenizer) -> Corpus:
    files = reader.layout.files
    draft, before = entry.with_suffix(".draft"), list(map(_identity, files))
    try:
        with draft.open("w+b") as store:
            corpus, spans = prepare(reader, given, store)
        if list(map(_identity, files)) != before:  # The key is then that of other text.
            return corpus
        about = {
            "words": list(corpus.tokenizer.words),
            "spans": spans,
            "test_bytes": corpus.test_bytes,
            "checksum": corpus.checksum(),
            "tokens_sha256": sha256(draft),
        }
        draft.replace(entry.with_suffix(".tokens"))
        document = np.frombuffer(json.dumps(about).encode(), np.uint8)
        with draft.open("wb") as file:
            np.savez(file, about=document, counts=corpus.counts)
        draft.replace(entry.with_suffix(".npz"))
        return corpus
    finally:
        draft.unlink(missing_ok=True)
