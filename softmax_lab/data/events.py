"""Reads a table of events, each a user, an item and perhaps a time, into users' histories."""

import array
import dataclasses
import datetime
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from softmax_lab.data import formats, sources, tables, text
from softmax_lab.data.settings import FileSettings
from softmax_lab.errors import InputError, require

_MAX_LINE = 10_000
_SEPARATOR = re.compile(r"\s*[,;]\s*| *\t *| +")
_LIKE_A_TIME = re.compile(r"(?i).*(time|date).*|ts|.*_at")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EventSettings:
    """The `data.*` keys of a recommender. An empty `source` stands for generated events.

    Attributes:
        user_field, item_field: The columns. By default `user` and `item`, with or without `_id`.
        time_field: By default `timestamp`, if there is one. `none` keeps the file's order.
    """

    source: str = ""
    user_field: str = ""
    item_field: str = ""
    time_field: str = ""
    format: formats.Choice = ""
    encoding: str = "utf-8"


class Histories(NamedTuple):
    """User u's item ids, in order of time, are `ids[bounds[u] : bounds[u + 1]]`."""

    items: Sequence[str]
    ids: np.ndarray
    bounds: np.ndarray

    def checksum(self) -> str:
        """A SHA-256 that is the same however the events were saved."""
        arrays = self.ids.astype("<i4").tobytes() + self.bounds.astype("<i8").tobytes()
        return hashlib.sha256("\n".join(self.items).encode(errors="replace") + arrays).hexdigest()


def load(settings: EventSettings) -> Histories:
    """Users and items are numbered in the order of their names, whatever the rows' order."""
    if not settings.source:
        require(settings == EventSettings(), "data.* needs a file: set data.source.")
        return generated(users=2000, items=500)
    files = sources.files(FileSettings(source=settings.source)).files
    users, items = dict[str, int](), dict[str, int]()
    user_ids, item_ids, times, kinds = array.array("i"), array.array("i"), array.array("d"), set()
    for path in files:
        for number, (user, item, *time) in _rows(path, settings):
            try:
                user_ids.append(users.setdefault(_name(user, "user"), len(users)))
                item_ids.append(items.setdefault(_name(item, "item"), len(items)))
                kind, moment = _moment(time[0]) if time else ("no time", 0.0)
                kinds.add(kind)
                require(len(kinds) == 1, "It has another kind of time than the rows before it.")
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            times.append(moment)
    require(times, f"{settings.source} holds no events.")
    by_user, by_item = _by_name(users)[np.asarray(user_ids)], _by_name(items)[np.asarray(item_ids)]
    order = np.lexsort((np.asarray(times), by_user))  # It keeps the file's order among ties.
    return Histories(sorted(items), by_item[order], np.cumsum([0, *np.bincount(by_user)]))


def generated(*, users: int, items: int, length: int = 10, seed: int = 0) -> Histories:
    """Each event is a popular item or, four times in five, one of three that follow the last."""
    rng = np.random.RandomState(seed)
    popular = (items ** rng.random_sample((length, users))).astype(np.int32) - 1
    following, ids = rng.randint(items, size=(items, 3)).astype(np.int32), popular.copy()
    for t in range(1, length):
        nexts = following[ids[t - 1], rng.randint(3, size=users)]
        ids[t] = np.where(rng.random_sample(users) < 0.8, nexts, popular[t])
    names = [f"item{index}" for index in range(items)]
    return Histories(names, ids.T.ravel(), np.arange(users + 1) * length)


def _rows(path: Path, settings: EventSettings) -> Iterator[tuple[int, Sequence[Any]]]:
    """Each event's cells, after the number of its line."""
    kind = formats.of_file(path, settings.format, settings.encoding, header=True)
    if kind != "text":
        names = tables.columns(path, kind, settings.encoding)
        return tables.rows(path, kind, _fields(names, settings, path), settings.encoding)
    lines = enumerate(text.read_lines(path, settings.encoding, _MAX_LINE), start=1)
    filled = ((number, line.strip()) for number, line in lines if line.strip(" \t,;"))
    first = list(itertools.islice(filled, 1))
    names = [name.strip('"') for _, line in first for name in _SEPARATOR.split(line)]
    is_named = settings.user_field or settings.item_field or settings.time_field
    if is_named or _matches(names, "", "user"):
        places = [names.index(name) for name in _fields(names, settings, path)]
        return _cells(filled, len(names), places, path)
    count = min(max(len(names), 2), 3)
    return _cells(itertools.chain(first, filled), count, range(count), path)


def _cells(
    lines: Iterator[tuple[int, str]], count: int, places: Sequence[int], path: Path
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        cells = _SEPARATOR.split(line, max(count - 1, 2))  # A date and its hour stay together.
        if len(cells) != count:
            raise InputError(
                f"{path}, line {number}: {line[:60]!r} has {len(cells)} cells, not {count}. A line "
                "is `user item` or `user item time`, unless a header names the columns."
            )
        yield number, [cells[place].strip('"') for place in places]


def _fields(names: Sequence[str], settings: EventSettings, path: Path) -> list[str]:
    """The columns of the user, the item and any time."""
    fields = []
    for role, usual in {"user": "user", "item": "item", "time": "timestamp"}.items():
        given = getattr(settings, f"{role}_field")
        found = _matches(names, given, usual)
        has_no_time = given == "none" or not (given or any(map(_LIKE_A_TIME.fullmatch, names)))
        if role == "time" and has_no_time:
            break
        remedy = ", or to none for the file's order" if role == "time" else ""
        require(
            len(found) == 1,
            f"{path} has {len(found) or 'no'} columns named {given or usual!r}. Its header has: "
            f"{', '.join(names[:50])}. Set data.{role}_field to one of them{remedy}. For lines of "
            "`user item` without a header, set data.format=text.",
        )
        fields += found
    return fields


def _matches(names: Sequence[str], given: str, usual: str) -> list[str]:
    pattern = re.escape(given) if given else f"{usual}(_?id)?"
    return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]


def _name(cell: Any, role: str) -> str:
    """An id is a name, so `007` and `7` differ. JSON and Parquet may hold it as a number."""
    if isinstance(cell, str) and (name := cell.strip()):
        return name
    if type(cell) in (int, float) and cell % 1 == 0:
        return str(int(cell))
    raise InputError(f"The {role} is {cell!r:.40}, but must be a name or a whole number.")


def _moment(cell: Any) -> tuple[str, float]:
    """A time's kind, and a number that orders it. A date without a zone is taken as UTC."""
    try:
        if math.isfinite(number := float(cell)):
            return "number", number
    except (TypeError, ValueError):
        pass
    try:
        date = datetime.datetime.fromisoformat(str(cell).strip())
    except ValueError:
        raise InputError(
            f"The time {cell!r:.40} is neither a number nor an ISO date, such as 2024-01-31 09:30."
        ) from None
    return "date", date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()


def _by_name(numbers: dict[str, int]) -> np.ndarray:
    """For each number, the place of its name among the sorted names."""
    return np.argsort([numbers[name] for name in sorted(numbers)]).astype(np.int32)
