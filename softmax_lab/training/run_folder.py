"""The JSON files of a run folder. Each is replaced whole, so a kill never leaves half of one."""

import contextlib
import dataclasses
import fcntl
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from softmax_lab import migrations
from softmax_lab.errors import InputError, local_path, require

FORMAT_VERSION = 1
SCORES = ("valid/", "test/")
"""How the names of the metrics on held-out data begin."""
_LOCK = ".lock"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """A folder that holds, or will hold, one run."""

    path: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """The folder at a path as a user gives it."""
        return cls(local_path(path, "folder").absolute())

    def is_in_use(self) -> bool:
        """Whether a run has been started here, or is being started."""
        require(not self.path.is_file(), f"The workdir {self.path} is a file. Name a folder.")
        return any((self.path / name).exists() for name in (_LOCK, "summary.json"))

    def require_free(self, names: Iterable[str]) -> None:
        """Refuses a folder in which a new run would overwrite someone else's file."""
        for name in names:
            require(
                not os.path.lexists(self.path / name),
                f"{self.path} holds no run, but a run would overwrite its {name}. Choose another "
                "workdir.",
            )

    def summary(self) -> dict[str, Any] | None:
        """What `summary.json` holds, or None if no run has started here."""
        if not (self.path / "summary.json").exists():
            return None
        summary = self.read("summary")
        version = summary.get("format_version") if isinstance(summary, dict) else None
        foreign = f"{self.path}/summary.json is not a run's. Choose another folder."
        if not isinstance(version, int):
            raise InputError(foreign)
        require(
            version <= FORMAT_VERSION,
            f"The run in {self.path} has format_version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade softmax_lab.",
        )
        require(summary.keys() >= {"status", "step", "metrics", "variants"}, foreign)
        return migrations.summary(summary)

    def read(self, name: str) -> Any:
        """The document `NAME.json`."""
        file = self.path / f"{name}.json"
        try:
            return json.loads(file.read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise InputError(f"{file} is missing or damaged. Restore it from a copy.") from error

    def write(self, name: str, document: Any) -> None:
        """Replaces `NAME.json`."""
        replace_file(self.path / f"{name}.json", to_json(document, indent=1) + "\n")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates a folder and keeps other processes out of it.

    The lock's file stays. Removing it would let two processes lock two files of one name, and NFS
    keeps a file that is removed while it is open.
    """
    require(not folder.is_file(), f"The workdir {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another process is using {folder}. Wait for it, or choose another workdir."
            ) from None
        yield


def replace_file(file: Path, text: str) -> None:
    """Writes a text file in one atomic step."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        # A path that is not valid Unicode is written as the JSON escape that reads back as it.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def to_json(document: Any, *, indent: int | None = None) -> str:
    """Strict JSON. It has no word for infinity, but readers take the number 1e999 for that."""
    text = json.dumps(to_plain(document), indent=indent, ensure_ascii=False)
    return re.sub(r'("(?:[^"\\]|\\.)*")|Infinity', lambda found: found[1] or "1e999", text)


def to_plain(value: Any) -> Any:
    """The value as JSON would give it back: arrays become lists, and NaN None."""
    if isinstance(value, str | int) or value is None:
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return to_plain(np.asarray(value).tolist())
