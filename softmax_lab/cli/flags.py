"""The flags that several commands share."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from softmax_lab.errors import InputError, require


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds `--config`, and with it `--config.KEY=VALUE`."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE",
        help="a bundled config or a config file; change any key with --config.KEY=VALUE",
    )


def add_workdir(parser: argparse.ArgumentParser, purpose: str = "the run's folder") -> None:
    """Adds `--workdir`."""
    parser.add_argument("--workdir", required=True, metavar="DIR", help=purpose)


def add_import(parser: argparse.ArgumentParser) -> None:
    """Adds `--import`."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file that registers variants of your own; may be repeated",
    )


def read_overrides(extras: Sequence[str], *, allowed: bool) -> dict[str, str]:
    """The text of each `--config.KEY=VALUE`, by key. Any other argument is refused."""
    overrides = {}
    for argument in extras:
        flag, equals, value = argument.partition("=")
        if not (allowed and flag.startswith("--config.")):
            hint = "Set a key with --config.KEY=VALUE, and quote a value with spaces. " * allowed
            raise InputError(f"Stray argument {argument!r}. {hint}See --help for the flags.")
        require(equals, f"Stray argument {flag!r}. Join it to its value: {flag}=VALUE.")
        overrides[flag.removeprefix("--config.")] = value
    return overrides


def import_files(files: Sequence[str]) -> None:
    """Runs each file once, as a module."""
    for file in files:
        from softmax_lab.tasks.config import blaming

        path = Path(file).expanduser().resolve()
        name = f"imported_{path.stem}".replace(".", "_")
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            continue
        spec = importlib.util.spec_from_file_location(name, path)
        if not (spec and spec.loader and path.is_file()):
            raise InputError(f"--import needs a Python file, and there is none at {file}.")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        with blaming(path):
            spec.loader.exec_module(sys.modules[name])
