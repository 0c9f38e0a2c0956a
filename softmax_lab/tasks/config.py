"""From config files and overrides to validated settings."""

import contextlib
import dataclasses
import json
import os
import runpy
import sys
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ml_collections import ConfigDict

from softmax_lab import migrations, tasks, variants
from softmax_lab.errors import InputError, require, unknown
from softmax_lab.tasks import paths
from softmax_lab.tasks.settings import Settings

Record = TypeVar("Record")


def default_config(task: str) -> ConfigDict:
    """A task's defaults, for a config file's `get_config()` to change and return."""
    defaults = tasks.settings_class(task)(task=task)
    return ConfigDict(dataclasses.asdict(defaults), type_safe=False)


def load_config(
    name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A bundled config, a config file or a run's `config.json`, with every key filled in.

    Args:
        name: A bundled config's name, a task's name, or the path of a `.py` or `.json` file.
        overrides: Values by dotted key, such as `{"steps": 100, "head.num_samples": 512}`.
    """
    settings = read_settings(config_in(read_file(name), name), overrides)
    return ConfigDict(dataclasses.asdict(settings), type_safe=False)


def bundled_configs() -> dict[str, Path]:
    """The file of each bundled config: inside the package if installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def read_file(name: str | os.PathLike[str]) -> dict[str, Any]:
    """The names that a config file defines, `get_config` among them."""
    path = Path(name).expanduser()
    if path.suffix not in (".py", ".json"):
        if str(name) not in bundled_configs() and str(name) in tasks.TASKS.names():
            return {"get_config": lambda: {"task": str(name)}}
        if str(name) not in bundled_configs():
            error = unknown("config", str(name), bundled_configs())
            raise InputError(f"{error} Or give the path of a .py file.")
        path = bundled_configs()[str(name)]
    require(path.is_file(), f"There is no config file {path}.")
    with blaming(path):
        if path.suffix == ".json":
            values = json.loads(path.read_bytes())
            if path.name == "config.json" and path.with_name("summary.json").is_file():
                values = _with_the_runs_paths(values, path.parent)
            return {"get_config": lambda: values}
        return _imported(path) or runpy.run_path(str(path))


def _imported(path: Path) -> dict[str, Any] | None:
    """The names of a file that `--import` has run. Run again, it would register its names twice."""
    modules = (module for name, module in sys.modules.items() if name.startswith("imported_"))
    return next((vars(m) for m in modules if m.__file__ == str(path.resolve())), None)


def config_in(namespace: Mapping[str, Any], name: str | os.PathLike[str]) -> dict[str, Any]:
    """What a config file's `get_config()` returns, as plain dicts."""
    require("get_config" in namespace, f"{name} must define a function get_config().")
    with blaming(name):
        return _as_dict(namespace["get_config"]())


@contextlib.contextmanager
def blaming(file: str | os.PathLike[str]) -> Iterator[None]:
    """Reports an error in a user's file as their mistake, with its line."""
    try:
        yield
    except Exception as error:
        place, frame = str(file), error.__traceback__
        while frame:
            if Path(frame.tb_frame.f_code.co_filename) == Path(file):
                place = f"{file}, line {frame.tb_lineno}"
            frame = frame.tb_next
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{place}: {kind}{error}") from error


def read_settings(config: Any, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Validates a config, which may leave out any key but `task`."""
    values, overrides = _as_dict(config), overrides or {}
    task = overrides.get("task", values.get("task"))
    require(
        isinstance(task, str) and task,
        f"The config names no task. Set config.task to one of: {', '.join(tasks.TASKS.names())}.",
    )
    return fill(tasks.settings_class(task), values, overrides)


def fill(
    cls: type[Record], values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Record:
    """A settings dataclass from its defaults, then nested `values`, then dotted `overrides`.

    An override may be text, as a flag gives it. One that reaches past a key that holds a call
    string sets that argument.
    """
    types, flat = _types(cls), _defaults(cls) | flatten(values)
    # Whole call strings go first, so that they do not undo an argument that was given before them.
    for key, value in sorted((overrides or {}).items(), key=lambda item: item[0].count(".")):
        owner = next((k for k in types if key.startswith(f"{k}.") and types[k] is str), None)
        if owner:
            path = key.removeprefix(f"{owner}.").split(".")
            call = variants.convert(flat[owner], str, owner)
            flat[owner] = variants.with_argument(call, path, _read_text(value))
        else:
            flat[key] = value if types.get(key) is str else _read_text(value)
    for key in flat:
        if key not in types:
            raise unknown("config key", key, types)
    return _assemble(cls, {key: _check(value, types[key], key) for key, value in flat.items()})


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def columns(config: Mapping[str, Any], call_strings: Mapping[str, str]) -> dict[str, Any]:
    """Every setting but the seed. A call string gives its name, and a column for each argument."""
    flat = flatten(config)
    del flat["seed"]
    for key, text in call_strings.items():
        flat |= _call_columns(key, variants.parse(text))
    return {key: tuple(value) if isinstance(value, list) else value for key, value in flat.items()}


def _call_columns(key: str, call: variants.Call) -> dict[str, Any]:
    flat: dict[str, Any] = {key: call.name}
    for name, value in call.arguments.items():
        if isinstance(value, str) and variants.is_nested(value):
            flat |= _call_columns(f"{key}.{name}", variants.parse(value))
        else:
            flat[f"{key}.{name}"] = value
    return flat


def _with_the_runs_paths(config: Any, run: Path) -> dict[str, Any]:
    """A run's own config, whose paths lead to the run's files from whichever directory this is."""
    flat, summary = flatten(_as_dict(config)), {}
    with contextlib.suppress(ValueError, TypeError):  # Opening the run says that it is damaged.
        summary = dict(json.loads((run / "summary.json").read_bytes()))
    return migrations.config(flat, summary) | paths.find(flat, run, summary)


def _as_dict(config: Any) -> dict[str, Any]:
    require(
        isinstance(config, ConfigDict | Mapping),
        f"A config must be a ConfigDict or a dict, not {type(config).__name__}.",
    )
    return config.to_dict() if isinstance(config, ConfigDict) else dict(config)


def _read_text(value: Any) -> Any:
    if isinstance(value, str):
        # Text that is no literal stays text, for the check of its type to accept or refuse.
        with contextlib.suppress(InputError):
            return variants.parse_value(value)
    return value


def _check(value: Any, annotation: Any, key: str) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return variants.convert(value, annotation, key)


def _fields(cls: Any) -> Iterator[tuple[str, Any]]:
    hints = typing.get_type_hints(cls)
    return ((field.name, hints[field.name]) for field in dataclasses.fields(cls))


def _types(cls: Any) -> dict[str, Any]:
    return flatten({k: _types(t) if dataclasses.is_dataclass(t) else t for k, t in _fields(cls)})


def _defaults(cls: Any) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        value = field.default_factory() if callable(field.default_factory) else field.default
        if value is not dataclasses.MISSING:
            nested = dataclasses.is_dataclass(value) and not isinstance(value, type)
            defaults[field.name] = dataclasses.asdict(value) if nested else value
    return flatten(defaults)


def _assemble(cls: Any, flat: Mapping[str, Any], prefix: str = "") -> Any:
    arguments = {}
    for name, annotation in _fields(cls):
        key = f"{prefix}{name}"
        if dataclasses.is_dataclass(annotation):
            arguments[name] = _assemble(annotation, flat, f"{key}.")
        else:
            require(key in flat, f"The config must set {key}.")
            arguments[name] = flat[key]
    return cls(**arguments)
