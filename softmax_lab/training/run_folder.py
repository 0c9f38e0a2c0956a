"""A run folder's JSON files and metrics. A kill never leaves half of a file."""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from softmax_lab import migrations
from softmax_lab.errors import InputError, local_path, require
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten
from softmax_lab.tasks.settings import CHANGEABLE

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
        return migrations.summary(summary, lambda: self.read("config"))

    def trained_config(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """The flat config that the run was trained with, even if `config.json` has been edited."""
        return migrations.config(flatten(summary["config"]), summary)

    def edit_of_config(self, trained: Mapping[str, Any]) -> str | None:
        """Says how a run's `config.json` misstates it, if it does."""
        written = flatten(self.read("config"))
        for key, value in trained.items():
            if (
                key not in (*CHANGEABLE, paths.DATA, *paths.HELD_OUT)
                and written.get(key, value) != value
            ):
                return (
                    f"{self.path / 'config.json'} says {key}={written[key]}, but the run was "
                    f"trained with {value}. The edit is ignored."
                )
        return None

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
    """Creates a folder and keeps other processes out of it."""
    require(not folder.is_file(), f"The workdir {folder} is a file. Name a folder.")
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another process is using {folder}. Wait for it, or choose another workdir."
        ) from None
    with held:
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


Row = dict[str, Any]


def split_replicas(values: Mapping[str, Any], diverged: Any) -> tuple[Row, Row]:
    """Each metric's mean over the replicas that have not diverged, and its value for each one."""
    means, replicas, alive = {}, {}, ~np.asarray(diverged, bool)
    for name, value in values.items():
        value = np.asarray(value)
        if value.ndim == 0:
            means[name] = value.item()
        else:
            means[name] = value[alive].mean(dtype=np.float64).item() if alive.any() else np.nan
            replicas[name] = np.where(alive, value, np.nan).tolist()
    return means, replicas


def lacks_a_score(values: Mapping[str, Any]) -> np.ndarray:
    """Whether a validation or test score is NaN: one answer, or one for each replica."""
    lacking = [np.isnan(value) for name, value in values.items() if name.startswith(SCORES)]
    return np.any(np.broadcast_arrays(False, *lacking), axis=0)


def append_row(file: Path, row: Row) -> None:
    """Adds a line."""
    with file.open("a", encoding="utf-8") as stream:
        stream.write(to_json(row) + "\n")


def read_rows(file: Path) -> list[Row]:
    """The rows of a file, less any line that a crash has torn."""
    rows = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


def keep_rows(file: Path, wanted: Callable[[Row], bool]) -> list[Row]:
    """Drops the other rows from a file, and returns these."""
    rows = list(filter(wanted, read_rows(file)))
    if file.exists():
        replace_file(file, "".join(to_json(row) + "\n" for row in rows))
    return rows
