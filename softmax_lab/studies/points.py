"""A sweep's points: which settings to run, and what each run's folder is called."""

import dataclasses
import hashlib
import inspect
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from softmax_lab import variants
from softmax_lab.errors import InputError, require
from softmax_lab.tasks import config, paths
from softmax_lab.tasks.settings import Settings

MAX_POINTS = 10_000
MAX_NAME, MAX_VALUE = 120, 24

Grid = Mapping[str, Any]
"""Values by dotted key. A list, tuple or range is an axis."""


@dataclasses.dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    name: str
    settings: Settings


def read_points(
    name: str, overrides: Mapping[str, Any], grid_flags: Sequence[str], workdir: Path | None = None
) -> list[Point]:
    """The points of a config's `get_sweep()`, crossed with those of the `--grid` flags.

    A flag of either kind replaces an axis of the same key in `get_sweep()`, which is given
    their values by key if it has a parameter `flags`. Two spellings of one
    path are one point, which keeps the folder that it may already have in `workdir`.
    """
    namespace, axes = config.read_file(name), _read_flags(grid_flags)
    base = config.config_in(namespace, name)
    for key in axes.keys() & overrides.keys():
        raise InputError(f"{key} is set by both --grid and --config.{key}. Drop one of them.")
    require(
        axes or "get_sweep" in namespace,
        "There is nothing to sweep. Give --grid='KEY=(A, B)', or define get_sweep() in the config.",
    )
    flags = {**overrides, **axes}
    grids = _own_grids(namespace, name, flags)
    require(
        expand(grids) == expand(_own_grids(config.read_file(name), name, flags)),
        "get_sweep() gives other runs each time, so the sweep could not be resumed. Seed its "
        "generator, or use softmax_lab.random_search.",
    )
    grids = [{key: overrides.get(key, value) for key, value in g.items()} | axes for g in grids]

    points: dict[tuple[Any, ...], Point] = {}
    for values in expand(grids):
        try:
            settings = config.read_settings(base, {**overrides, **values})
        except InputError as error:
            raise InputError(f"In the run {folder_name(values)}: {error}") from error
        typed = config.flatten(dataclasses.asdict(settings))
        for key, value in values.items():  # So that 1 and 1.0 name the same folder.
            values[key] = value if isinstance(typed.get(key, ""), str) else typed[key]
        tidy = folder_name({key: paths.tidy(key, value) for key, value in values.items()})
        folder = (workdir and _existing(workdir, folder_name(values), tidy)) or tidy
        places = {k: paths.resolved(v) for k, v in typed.items() if paths.is_path(k, v)}
        points.setdefault(tuple((typed | places).items()), Point(folder, settings))
    return list(points.values())


def expand(grids: Sequence[Grid]) -> list[dict[str, Any]]:
    """Every combination of each grid's axes, the last axis changing fastest."""
    axes = [{key: _axis(key, value) for key, value in grid.items()} for grid in grids]
    count = sum(math.prod(map(len, grid.values())) for grid in axes)
    require(0 < count <= MAX_POINTS, f"A sweep has from 1 to {MAX_POINTS:,} runs, not {count:,}.")
    return [
        dict(zip(grid, values, strict=True))
        for grid in axes
        for values in itertools.product(*grid.values())
    ]


def folder_name(values: Mapping[str, Any]) -> str:
    """Such as `head=tree,learning_rate=0.01,seed=0`.

    A checksum is added where a value had to be changed to be safe in a path, so that different
    points never share a folder, even where the file system ignores case.
    """
    keys = sorted(values, key=lambda key: (key == "seed", key))
    pairs = [(k, str(v).lower() if isinstance(v := values[k], bool) else str(v)) for k in keys]
    safe = [tuple(re.sub(r"[^a-z0-9_.+-]+", "_", text.lower()) for text in pair) for pair in pairs]
    name = ",".join(f"{key}={value.strip('_')}" for key, value in safe) or "default"
    if len(name) <= MAX_NAME and all(v == v.strip("_") for _, v in safe) and safe == pairs:
        return name
    if len(name) > MAX_NAME:  # One long value must not hide the keys after it.
        name = ",".join(f"{key}={value.strip('_')[:MAX_VALUE]}" for key, value in safe)
    return f"{name[:MAX_NAME]}~{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:8]}"


def _existing(workdir: Path, *names: str) -> str | None:
    """A run's folder under any of these names. Where there is a checksum, that alone decides."""
    for name in dict.fromkeys(names):
        if (workdir / name).exists():
            return name
        if folder := next(workdir.glob(re.sub(".*~", "*~", name)), None):
            return folder.name
    return None


def _axis(key: str, value: Any) -> Sequence[Any]:
    axis = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(axis, list | tuple | range):
        return [axis]
    require(axis, f"The axis {key} has no values.")
    require(not axis[MAX_POINTS:], f"A sweep has from 1 to {MAX_POINTS:,} runs; {key} has more.")
    return axis


def _read_flags(flags: Sequence[str]) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for flag in flags:
        key, _, text = (part.strip() for part in flag.partition("="))
        require(key not in axes, f"--grid gives {key} twice. Put all its values in one flag.")
        try:
            axes[key] = variants.parse_value(text)
        except InputError as error:
            raise InputError(
                f"Cannot read --grid={flag[:200]!r}. Write --grid='KEY=(A, B)', with double quotes "
                "around a value that is neither a number nor a call string."
            ) from error
    return axes


def _own_grids(namespace: Mapping[str, Any], name: str, flags: Mapping[str, Any]) -> list[Grid]:
    with config.blaming(name):
        get_sweep = namespace.get("get_sweep", lambda: {})
        takes_flags = "flags" in inspect.signature(get_sweep).parameters
        sweep = get_sweep(flags=dict(flags)) if takes_flags else get_sweep()
        single = isinstance(sweep, Mapping) or not isinstance(sweep, Iterable)
        grids = [sweep] if single else list(itertools.islice(sweep, MAX_POINTS + 1))
        require(
            all(isinstance(grid, Mapping) for grid in grids),
            "get_sweep() must return a dict of values by key, or a list of such dicts.",
        )
        return [config.flatten(grid) for grid in grids]
