"""A head as plain data, and back.

The names of a head's class and fields are part of the stored format. Reading imports nothing: it
chooses among the classes that the program has already defined.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from softmax_lab import migrations
from softmax_lab.errors import require
from softmax_lab.heads.base import Head
from softmax_lab.heads.registry import HEADS, is_built_in

StoredHead = Mapping[str, Any]
"""JSON: the class's `"type"` and `"origin"`, its `"settings"`, and the nested heads' `"parts"`."""


def to_state(head: Head, *, brief: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """A head's layout, and its tables by name.

    With `brief`, the layout gives a class's origin only if the class cannot be found without it.
    """
    cls = type(head)
    settings, parts = {}, {}
    tables: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        name, value = field.name, getattr(head, field.name)
        if field.metadata.get("static"):
            if field.metadata.get("stored", True) and not _is_switched_off(cls, field, value):
                settings[name] = value
        elif isinstance(value, Head):
            parts[name], inner = to_state(value, brief=brief)
            tables |= {f"{name}.{key}": table for key, table in inner.items()}
        elif value is not None:
            tables[name] = value
    layout = {"type": _type_name(cls), "settings": settings, "parts": parts}
    if not is_built_in(cls) and not (brief and _likeliest_classes(layout, tables) == [cls]):
        layout["origin"] = _origin(cls)
    return layout, tables


def from_state(layout: StoredHead, tables: Mapping[str, Any]) -> Head:
    """The inverse of `to_state`. Nothing is rebuilt, so the weights keep their meaning."""
    cls = _find_class(layout, tables)
    values = {name: _tuples(value) for name, value in layout["settings"].items()}
    for field in dataclasses.fields(cls):
        name, prefix = field.name, f"{field.name}."
        if name in layout["parts"]:
            inner = {k.removeprefix(prefix): v for k, v in tables.items() if k.startswith(prefix)}
            values[name] = from_state(layout["parts"][name], inner)
        elif not field.metadata.get("static"):
            with jax.ensure_compile_time_eval():  # Under `jit`, known tables stay known.
                values[name] = jnp.asarray(tables[name]) if name in tables else None
    return cls(**values)


def _is_switched_off(cls: type[Head], field: dataclasses.Field[Any], value: Any) -> bool:
    """Whether this is an optional setting of a built-in head, at its default.

    Such a setting is not stored. `linen.Head` keeps the layout as a key in users' checkpoints, so
    a new option must not change the layout of a head that does not use it.
    """
    ours = (base for base in cls.__mro__ if issubclass(base, Head) and is_built_in(base))
    inherited = any(field in dataclasses.fields(base) for base in ours)
    return inherited and field.name != "spec" and value == field.default


def _find_class(layout: StoredHead, tables: Mapping[str, Any]) -> type[Head]:
    name = layout["settings"]["spec"] or layout["type"]
    classes = _likeliest_classes(layout, tables)
    source = f" It came from {layout['origin']['path']}." if "origin" in layout else ""
    require(
        classes or layout["type"].startswith("custom "),
        f"The head {name} was stored by a later softmax_lab. Upgrade to read it.",
    )
    require(
        classes,
        f"The head {name} is user-defined, and its class has not been imported."
        f"{source} First import the file that defines it (on the command line: --import=FILE).",
    )
    paths = sorted({_path(cls) for cls in classes})
    require(
        len(paths) == 1,
        f"The head {name} could be any of {', '.join(paths)}. Import only the one that was saved.",
    )
    return classes[-1]


def _likeliest_classes(layout: StoredHead, tables: Mapping[str, Any]) -> list[type[Head]]:
    """The classes with the stored name and fields: those of the stored module, if it has any."""
    classes = [cls for cls in _classes_named(layout["type"]) if _fits(cls, layout, tables)]
    name = layout["settings"]["spec"].partition("(")[0]
    constructor = HEADS.function(name) if name in HEADS.names() else None
    module = migrations.head_module(layout, constructor)
    if own := [cls for cls in classes if cls.__module__ == module]:
        # A factory makes several classes of one name. A notebook's newest replaces the others.
        made = [
            cls for cls in own if "<locals>" in _path(cls) and _origin(cls) == layout.get("origin")
        ]
        return made or own
    # A class may have moved, if a registered name vouches for it or its file is run as a script.
    may_move = constructor or module in (None, "__main__")
    return [cls for cls in classes if may_move or cls.__module__ == "__main__"]


def _fits(cls: type[Head], layout: StoredHead, tables: Mapping[str, Any]) -> bool:
    """Whether the class has a field for all that is stored, and needs no setting that is not."""
    fields = dataclasses.fields(cls)
    settings = [field for field in fields if field.metadata.get("static")]
    needed = {f.name for f in settings if f.default is f.default_factory is dataclasses.MISSING}
    stored = {*layout["parts"], *(name.partition(".")[0] for name in tables)}
    has_settings = needed <= layout["settings"].keys() <= {field.name for field in settings}
    return has_settings and stored <= {field.name for field in fields}


def _classes_named(name: str) -> list[type[Head]]:
    def descendants(cls: type[Head]) -> Iterator[type[Head]]:
        for child in cls.__subclasses__():
            yield child
            yield from descendants(child)

    return [cls for cls in dict.fromkeys(descendants(Head)) if _type_name(cls) == name]


def _type_name(cls: type[Head]) -> str:
    return cls.__name__ if is_built_in(cls) else f"custom {cls.__name__}"


def _path(cls: type[Head]) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _origin(cls: type[Head]) -> dict[str, Any]:
    """Where the class was defined, and how many others were defined there before it."""
    twins = [other for other in _classes_named(_type_name(cls)) if _path(other) == _path(cls)]
    return {"path": _path(cls), "index": twins.index(cls)}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
