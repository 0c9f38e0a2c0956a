"""The flags that several commands share."""

import argparse
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from softmax_lab import variants
from softmax_lab.errors import InputError, local_path, require

if TYPE_CHECKING:
    from softmax_lab.tasks.task import SavedRun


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


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    """Adds `--checkpoint`."""
    parser.add_argument(
        "--checkpoint",
        choices=("best", "last"),
        help="last, or best by validation score (default: last, but best for a recommender)",
    )


def add_trained_model(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that name a trained model, and with them `--config.KEY=VALUE`."""
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder")
    add_checkpoint(parser)
    parser.add_argument(
        "--pretrained", metavar="NAME", help="instead of a run: a Hugging Face folder or hub name"
    )
    parser.epilog = (
        "--config.KEY=VALUE runs the model under another context, test_length, dtype, "
        "attention.scaling or attention.normalizer, or with other options that have no weights."
    )
    parser.set_defaults(config=None)


def require_one_model(args: argparse.Namespace) -> None:
    """Refuses flags of `add_trained_model` that do not name exactly one model."""
    require(
        (args.workdir is None) != (args.pretrained is None),
        "Name one model: a run with --workdir=DIR, or a public one with --pretrained=NAME.",
    )
    require(
        args.pretrained is None or args.checkpoint is None,
        "--checkpoint chooses among a run's checkpoints, and a --pretrained model has none.",
    )


def trained_model(args: argparse.Namespace) -> "SavedRun":
    """The model that the flags of `add_trained_model` name, under their overrides."""
    from softmax_lab.tasks.language_model import pretrained
    from softmax_lab.trained import overridden
    from softmax_lab.training.resuming import open_run

    if args.pretrained is not None:
        return overridden(pretrained.as_run(args.pretrained), args.overrides)
    return overridden(open_run(args.workdir, args.checkpoint), args.overrides)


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


def run_imports(files: Sequence[str]) -> None:
    """Runs each file once, as a module, and notes what it held."""
    variants.IMPORTED.clear()
    for file in files:
        path = local_path(file, "file").resolve()
        is_python = path.suffix == ".py" and path.is_file()
        require(is_python, f"--import needs a Python file, and there is none at {file}.")
        variants.IMPORTED[path] = path.read_bytes()
        _run_module(path, variants.IMPORTED[path])


def _run_module(path: Path, source: bytes) -> None:
    """Python's own loader could run stale bytecode for a file that was edited within a second."""
    from softmax_lab.tasks.config import blaming

    name = f"imported_{path.stem}".replace(".", "_")
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        with blaming(path):
            exec(compile(source, path, "exec"), vars(module))
