"""The config keys that name files, and how a stored run finds those files from any directory.

A config keeps each path as it was given. The run's summary also notes where the path led, both from
the run folder and from the root, so the run may be moved with its data or without it.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from softmax_lab.data import layout, sources
from softmax_lab.data.tokenizers import registry as tokenizer_names

DATA = "data.source"
HELD_OUT = ("data.valid", "data.test")
RUNS = ("init_from", "word_vectors")
"""The keys that name an earlier run."""


def is_path(key: str, value: Any) -> bool:
    """Whether a setting names a file or a folder, and not a data set or nothing."""
    if key == "data.tokenizer":
        return isinstance(value, str) and tokenizer_names.is_path(value)
    if key not in (DATA, *HELD_OUT, *RUNS) or not (value and isinstance(value, str)):
        return False
    return key != DATA or not (value in sources.names() or sources.is_synthetic(value))


def earlier_runs(config: Mapping[str, Any]) -> dict[str, str]:
    """The run folders that a flat config names, by key."""
    return {key: config[key] for key in RUNS if is_path(key, config.get(key))}


def tidy(key: str, value: Any) -> Any:
    """One spelling for `a.txt`, `./a.txt` and `a.txt/`. Any other setting stays as it is."""
    if not is_path(key, value):
        return value
    return str(Path(value)) if is_path(key, str(Path(value))) else f"./{Path(value)}"


def resolved(path: str) -> str:
    """The absolute path, without `~`, `..` or links. It need not exist."""
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on `~name`)


def _absolute(path: str | Path) -> str:
    """Like `resolved`, but a link keeps its own name, whose suffix says how to read the file."""
    folder, name = os.path.split(Path(path))
    is_link = os.path.islink(link := Path(resolved(folder), name))  # noqa: PTH114 (never raises)
    return str(link) if is_link else resolved(os.fspath(path))


def exists(path: str) -> bool:
    """Whether there is a file or a folder at a path as a user gives it, or a glob has a match."""
    return os.access(resolved(path), os.F_OK) or (
        layout.is_glob(path) and any(layout.matches(path))
    )


def notes(given: Mapping[str, Any], found: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """What a summary keeps of a flat config's paths. `found` has them as they were opened."""
    places = {key: _absolute(found[key]) for key in given if is_path(key, given[key])}
    return {
        key: {"given": given[key], "from_run": os.path.relpath(at, run.resolve()), "absolute": at}
        for key, at in places.items()
        if exists(at)
    }


def find(config: Mapping[str, Any], run: Path, summary: Mapping[str, Any]) -> dict[str, str]:
    """Overrides for those paths of a stored run's flat config that lead elsewhere from here."""
    overrides: dict[str, str] = {}
    for key, path in config.items():
        if is_path(key, path):
            place = next(filter(exists, map(_absolute, _places(key, path, run, summary))), path)
            overrides |= {key: place} if resolved(place) != resolved(path) else {}
    return overrides


def _places(key: str, path: str, run: Path, summary: Mapping[str, Any]) -> list[str | Path]:
    """Where a file may be, the likeliest first."""
    note = summary.get("paths", {}).get(key)
    if not note or tidy(key, note["given"]) != tidy(key, path):
        return [path]
    noted = [run / note["from_run"], note["absolute"]]
    return [path, *noted] if path.startswith(("/", "~")) else [*noted, path]
