"""What the user docs show keeps working. A break needs its upgrade step in CHANGELOG.md.

A line of stable_interface.txt is an owner, then its arguments, keys or flags with their defaults.
Those before a `*` may be given by position, so their order is fixed too.
`python tests/test_stable_interface.py` prints the present interface in that form.
"""

import argparse
import dataclasses
import importlib
import inspect
import itertools
import pkgutil
import shlex
from pathlib import Path

import pytest

import softmax_lab
from softmax_lab import variants
from softmax_lab.cli import flags, main
from softmax_lab.cli import list as list_command
from softmax_lab.tasks.config import bundled_configs, flatten

RELEASED = Path(__file__).with_name("stable_interface.txt").read_text("utf-8").splitlines()
MODULES = ("", ".attention", ".formal", ".heads", ".linen", ".optim")
OPAQUE = ("softmax_lab.heads.Shortlist",)  # Only the library builds one, so its fields may change.
TASKS = ("language_model", "formal_language", "scratchpad", "sequences", "translation")


def entry(name, default):
    if default is inspect.Parameter.empty or str(default) == "required":
        return name
    return f"{name}={getattr(default, '__name__', default)}"


def arguments(function):
    """The entries of a signature. Flax adds `parent` and `name` to every module's."""
    positional, named = [], []
    for name, own in inspect.signature(function).parameters.items():
        if name == "self" or (hasattr(function, "apply") and name in ("parent", "name")):
            continue
        if own.kind is own.POSITIONAL_OR_KEYWORD:
            positional.append(entry(name, own.default))
        elif own.kind is own.KEYWORD_ONLY:
            named.append(entry(name, own.default))
        elif own.kind is own.POSITIONAL_ONLY:
            positional.append(entry(f"{name}/", own.default))
        else:
            named.append(f"{'**' if own.kind is own.VAR_KEYWORD else '*'}{name}")
    return [*positional, *["*"] * bool(named), *named]


def python_names():
    modules = (importlib.import_module(f"softmax_lab{name}") for name in MODULES)
    paths = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    for path in paths:
        value = pkgutil.resolve_name(path)
        is_function = inspect.isroutine(value) or hasattr(value, "__wrapped__")
        is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
        yield path, arguments(value) if (is_function or is_record) and path not in OPAQUE else []
        for name, member in vars(value).items() if is_record else ():
            if inspect.isroutine(member) and callable(member) and not name.startswith("_"):
                yield f"{path}.{name}", arguments(getattr(value, name))


def keywords(defaults):
    return ["*", *(entry(*item) for item in defaults.items())] if defaults else []


def config_names():
    yield "--config", ["*", *bundled_configs()]
    for task in TASKS:
        yield f"task {task}", keywords(flatten(softmax_lab.default_config(task).to_dict()))
    for title, path in list_command.REGISTRIES.items():
        for text in pkgutil.resolve_name(path).describe():
            call = variants.parse(text.replace("=...", "=required"))
            yield f"{title} {call.name}", keywords(call.arguments)


def command_flags():
    for command in main.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"softmax_lab.cli.{command}").add_arguments(parser)
        flags.add_import(parser)
        entries = {True: [], False: []}
        for action in parser._actions:
            default = inspect.Parameter.empty if action.required else action.default
            for name in action.option_strings or [action.dest]:
                entries[name.startswith("-")].append(entry(name, default))
        yield f"softmax-lab {command}", [*entries[False], "*", *entries[True]]


def interface():
    return dict([*python_names(), *config_names(), *command_flags()])


def breaks(released, present):
    """The released entries that no longer work as they did, and new ones that must be given."""

    def accepts(old, new):  # What had to be given may gain a default.
        return old in (new, new.partition("=")[0])

    old_order, new_order = (own[: [*own, "*"].index("*")] for own in (released, present))
    pairs = itertools.zip_longest(old_order, new_order[: len(old_order)], fillvalue="")
    moved = [a for a, b in pairs if not accepts(a, b)]
    lost = [a for a in released if a != "*" and not any(accepts(a, b) for b in present)]
    required = [b for b in present if "=" not in b and b[0] != "*" and b not in released]
    return {*moved, *lost, *required}


def test_everything_released_is_still_there_in_its_order_and_with_its_default():
    present, broken = interface(), {}
    for line in RELEASED:
        owner, _, entries = line.partition(":")
        released = shlex.split(entries)
        if owner == "--config":  # These are choices, so a new one obliges nobody.
            present[owner] = [name for name in present[owner] if name in released]
        broken[owner] = breaks(released, present[owner]) if owner in present else {"is gone"}
    assert not {owner: entries for owner, entries in broken.items() if entries}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, set()),
        (lambda a=0, b=1, c=2, d=3, *, e=4: 0, set()),
        (lambda b=1, a=0, *, c=2: 0, {"a", "b=1"}),
        (lambda a, new=0, b=1, *, c=2: 0, {"b=1"}),
        (lambda a, *, b=1, c=2: 0, {"b=1"}),
        (lambda a, /, b=1, *, c=2: 0, {"a", "a/"}),
        (lambda a, b=1, *, c=3: 0, {"c=2"}),
        (lambda a, b=1: 0, {"c=2"}),
        (lambda a, b=1, *, c=2, new: 0, {"new"}),
    ],
)
def test_a_break_is_told_from_an_addition(function, expected):
    assert breaks(["a", "b=1", "*", "c=2"], arguments(function)) == expected


if __name__ == "__main__":
    for owner, entries in interface().items():
        print(f"{owner}:", *(own if " " not in own else shlex.quote(own) for own in entries))
