"""Reads a run back, and decides whether a config may continue it. No code in the folder is run."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from softmax_lab import variants
from softmax_lab.errors import InputError, require
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import SavedRun, Task
from softmax_lab.training.checkpoints import Checkpoint, newest_checkpoint
from softmax_lab.training.columns import BOOKKEEPING
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.schedules import SCHEDULES


def open_run(workdir: str | os.PathLike[str]) -> SavedRun:
    """The run in a folder, at its newest intact checkpoint."""
    folder = RunFolder.at(workdir)
    return load_run(folder, *require_checkpoint(folder))


def require_checkpoint(folder: RunFolder) -> tuple[dict[str, Any], Checkpoint]:
    """The summary and the newest intact checkpoint of a run that must have both."""
    summary = folder.summary()
    if summary is None:
        raise InputError(f"There is no run in {folder.path}. Name a folder that `train` wrote.")
    checkpoint = newest_checkpoint(folder.path)
    if checkpoint is None:
        raise InputError(f"The run in {folder.path} has no checkpoint yet. Train it further first.")
    return summary, checkpoint


def load_run(folder: RunFolder, summary: Mapping[str, Any], checkpoint: Checkpoint) -> SavedRun:
    """The run at one of its checkpoints."""
    settings = read_settings(folder.read("config"), summary["variants"])
    assets = {name: folder.read(name) for name in summary["assets"]}
    parts = checkpoint.read("params", "tables")
    return SavedRun(settings, parts["params"], summary, assets, parts["tables"])


def require_continuation(settings: Settings, folder: RunFolder, summary: Mapping[str, Any]) -> None:
    """Refuses settings that would make the stored run another experiment."""
    filled = summary["variants"]
    new, old = (
        flatten(dataclasses.asdict(s)) for s in (settings, read_settings(folder.read("config")))
    )

    def same(key: str) -> bool:
        if key in filled and key in new:
            with contextlib.suppress(InputError):  # What is no call string differs from one.
                return variants.parse(new[key]) in map(variants.parse, (old[key], filled[key]))
        return new.get(key) == old.get(key)

    changed = [key for key in old if key not in ("steps", *BOOKKEEPING) and not same(key)]
    changes = "; ".join(f"{key} was {old[key]!r}, now {new.get(key)!r}" for key in changed[:5])
    require(
        not changed,
        f"{folder.path} holds a run with a different config ({changes}). Choose another workdir. "
        "To resume, change only steps, devices and the *_every keys.",
    )
    horizon = summary["horizon"]
    require(
        settings.steps <= horizon or SCHEDULES.bind(filled["schedule"])(horizon, horizon) > 1e-7,
        f"The schedule of the run in {folder.path} has decayed to zero at step {horizon}, so it "
        f"cannot go on to {settings.steps}. Start from its weights in another workdir, with "
        f"--config.init_from={folder.path}",
    )


def require_same_data(task: Task, folder: RunFolder, summary: Mapping[str, Any]) -> None:
    """Refuses a task whose data is not what the stored run was trained on."""
    require(
        task.facts.get("data_checksum") == summary.get("data_checksum"),
        f"The data has changed since the run in {folder.path} began. Restore the data, or train "
        "in another workdir.",
    )
