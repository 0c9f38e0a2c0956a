"""Nothing that a release made public goes away. Add to the list, and never remove from it."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import softmax_lab
from softmax_lab.cli import list as list_command
from softmax_lab.cli import main
from softmax_lab.tasks.config import bundled_configs, flatten

RELEASED = Path(__file__).with_name("stable_interface.txt")
MODULES = ("", ".attention", ".formal", ".heads", ".linen", ".optim")


def python_names():
    for module in (importlib.import_module(f"softmax_lab{name}") for name in MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield path, [field.name for field in dataclasses.fields(value)]
                for method, function in vars(value).items():
                    if callable(function) and not method.startswith("_"):
                        yield f"{path}.{method}", list(inspect.signature(function).parameters)[1:]
            else:
                yield path, inspect.signature(value).parameters if name != "PerHead" else []


def config_names():
    yield "--config", bundled_configs()
    for task in ("language_model", "formal_language", "scratchpad", "translation"):
        yield f"task {task}", flatten(softmax_lab.default_config(task).to_dict())
    for title, path in list_command.REGISTRIES.items():
        for call in pkgutil.resolve_name(path).describe():
            yield f"{title} {call.partition('(')[0]}", re.findall(r"(\w+)=", call)


def flags(capsys):
    for command in main.COMMANDS:
        with pytest.raises(SystemExit):
            main.parse([command, "--help"])
        yield f"softmax-lab {command}", re.findall(r"^  (--\w+)", capsys.readouterr().out, re.M)


def test_every_released_name_argument_key_and_flag_is_still_there(capsys):
    present = dict([*python_names(), *config_names(), *flags(capsys)])
    for line in RELEASED.read_text("utf-8").splitlines():
        owner, _, names = line.partition(":")
        assert owner in present
        assert set(names.split()) <= set(present[owner]), owner
