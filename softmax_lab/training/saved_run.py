"""Reads a run back. No code in its folder is run."""

import os
from collections.abc import Mapping
from typing import Any

from softmax_lab import migrations
from softmax_lab.errors import InputError, require
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.tasks.task import SavedRun
from softmax_lab.training import events, fingerprints
from softmax_lab.training.checkpoints import Checkpoint, best_checkpoint, newest_checkpoint
from softmax_lab.training.columns import CHANGEABLE
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.terminal import say


def open_run(workdir: str | os.PathLike[str], which: str = "last") -> SavedRun:
    """The run in a folder, at its newest intact checkpoint (`last`) or at its `best`."""
    folder = RunFolder.at(workdir)
    return load_run(folder, *require_checkpoint(folder, which))


def require_checkpoint(folder: RunFolder, which: str = "last") -> tuple[dict[str, Any], Checkpoint]:
    """The summary and the `last` or the `best` checkpoint of a run that must have both."""
    require(which in ("best", "last"), f"checkpoint must be best or last, not {which!r}.")
    summary = folder.summary()
    if summary is None:
        raise InputError(f"There is no run in {folder.path}. Name a folder that `train` wrote.")
    if which == "best":
        if best := best_checkpoint(folder.path):
            return summary, best
        raise InputError(
            f"The run in {folder.path} has no best checkpoint. Language and translation models "
            "keep one from their first validation on, unless an earlier release trained them. Use "
            "the last checkpoint."
        )
    checkpoint = newest_checkpoint(folder.path)
    if checkpoint is None and summary["step"] and summary["status"] != "diverged":
        raise InputError(f"The checkpoints of the run in {folder.path} are gone. Restore them.")
    if checkpoint is None:
        raise InputError(f"The run in {folder.path} has no checkpoint yet. Train it further first.")
    return summary, checkpoint


def load_run(folder: RunFolder, summary: Mapping[str, Any], checkpoint: Checkpoint) -> SavedRun:
    """The run at one of its checkpoints. Its settings' paths lead to its files from here."""
    fingerprints.require_same_variants(folder, summary)
    config, written = trained_config(folder, summary), flatten(folder.read("config"))
    for change in (edit_of_config(folder, config), fingerprints.changed_import(folder)):
        if change:
            say(f"Warning: {change}")
    for key in (paths.DATA, *paths.HELD_OUT):  # The user may point it at data that has moved.
        if paths.is_path(key, written.get(key)) and key not in summary["variants"]:
            config[key] = written[key]
    found = paths.find(config, folder.path, summary)
    assets = {name: folder.read(name) for name in summary["assets"]}
    parts = checkpoint.read("params", "tables")
    settings = read_settings(config, {**summary["variants"], **found})
    return SavedRun(settings, parts["params"], summary, assets, parts["tables"])


def trained_config(folder: RunFolder, summary: Mapping[str, Any]) -> dict[str, Any]:
    """The flat config that a run was trained with, even if its `config.json` has been edited."""
    return migrations.config(_stored_config(folder, summary), summary)


def _stored_config(folder: RunFolder, summary: Mapping[str, Any]) -> dict[str, Any]:
    if "config" in summary:
        return flatten(summary["config"])
    # The first release kept its only other copy for TensorBoard, and wrapped the lines of that.
    written, logged = flatten(folder.read("config")), events.logged_config(folder.path)
    if logged is None:
        return written
    return {
        key: written[key] if _without_spaces(written.get(key, ...)) == value else value
        for key, value in flatten(logged).items()
    }


def edit_of_config(folder: RunFolder, trained: Mapping[str, Any]) -> str | None:
    """Says how a run's `config.json` misstates it, if it does."""
    written = flatten(folder.read("config"))
    for key, value in trained.items():
        if (
            key not in (*CHANGEABLE, paths.DATA, *paths.HELD_OUT)
            and written.get(key, value) != value
        ):
            return (
                f"{folder.path / 'config.json'} says {key}={written[key]}, but the run was trained "
                f"with {value}. The edit is ignored."
            )
    return None


def _without_spaces(value: Any) -> Any:
    return "".join(value.split()) if isinstance(value, str) else value
