"""Reads a stored run back, and checks that a launch may resume it with the same config and data."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from softmax_lab import migrations, tasks, variants
from softmax_lab.errors import InputError, require
from softmax_lab.optim.schedules import SCHEDULES
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.tasks.settings import CHANGEABLE, Settings
from softmax_lab.tasks.task import History, SavedRun, Task
from softmax_lab.terminal import say
from softmax_lab.training import fingerprints
from softmax_lab.training.checkpoints import BEST, Checkpoint, best_checkpoint, newest_checkpoint
from softmax_lab.training.run_folder import RunFolder

Summary = Mapping[str, Any]

_RUN_FILES = ("config.json", "fingerprints.json", "metrics.jsonl", "replicas.jsonl", "checkpoints")
# A launch that left neither, as when it ran out of memory at once, does not claim its folder.
_SIGNS_OF_PROGRESS = ("metrics.jsonl", "checkpoints")


def open_run(workdir: str | os.PathLike[str], which: str | None = None) -> SavedRun:
    """The run in a folder, at its newest intact checkpoint (`last`) or at its `best`."""
    folder = RunFolder.at(workdir)
    return load_run(folder, *require_checkpoint(folder, which))


def require_checkpoint(
    folder: RunFolder, which: str | None = None
) -> tuple[dict[str, Any], Checkpoint]:
    """The summary and the `last` or the `best` checkpoint of a run that must have both."""
    require(which in ("best", "last", None), f"checkpoint must be best or last, not {which!r}.")
    summary = folder.summary()
    if summary is None:
        raise InputError(f"There is no run in {folder.path}. Name a folder that `train` wrote.")
    wants_best = which == "best" or (which is None and summary.get("tests_best"))
    if wants_best and (best := best_checkpoint(folder.path)):
        return summary, best
    if which == "best":
        raise InputError(
            f"The run in {folder.path} has no best checkpoint. Language models, translations and "
            "recommenders keep one from their first validation on. Use the last checkpoint."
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
    config, written = folder.trained_config(summary), flatten(folder.read("config"))
    for change in (folder.edit_of_config(config), fingerprints.changed_import(folder)):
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


def with_earlier_defaults(given: Settings, folder: RunFolder) -> Settings:
    """The settings, with the defaults that the folder's run began under in place of today's."""
    summary = folder.summary()
    if not (summary and _has_progressed(folder, summary)):
        return given
    config = flatten(dataclasses.asdict(given))
    kept = migrations.kept_settings(config, folder.trained_config(summary), summary)
    return read_settings(config, kept) if kept else given


def _has_progressed(folder: RunFolder, summary: Summary) -> bool:
    return bool(summary["step"]) or any((folder.path / n).exists() for n in _SIGNS_OF_PROGRESS)


def earlier_run(given: Settings, folder: RunFolder) -> dict[str, Any] | None:
    """The summary of the run that these settings continue, or None if they begin one."""
    summary = folder.summary()
    if summary is None:
        folder.require_free((*_RUN_FILES, BEST))
    elif _has_progressed(folder, summary):
        _require_same_config(given, folder, summary)
        _require_schedule_left(given, folder, summary)
        fingerprints.refuse_change(fingerprints.changed_import(folder))
        fingerprints.require_same_variants(folder, summary)
        return summary
    return None


def continued_settings(given: Settings, folder: RunFolder, summary: Summary) -> Settings:
    """The settings with the run's filled-in call strings, and with paths that lead to its files."""
    config = flatten(dataclasses.asdict(given))
    found = paths.find(config, folder.path, summary)
    for key in (paths.DATA, *paths.HELD_OUT):
        if key in found and paths.exists(config[key]):
            del found[key]  # The user names this file, so the run's checksum must fit it.
    return read_settings(config, {**summary["variants"], **found})


def has_finished(given: Settings, summary: Summary | None) -> bool:
    """Whether the run has already taken these steps and been scored."""
    return bool(summary and summary["status"] == "finished" and summary["step"] == given.steps)


def require_nothing_lost(
    given: Settings, folder: RunFolder, summary: Summary, checkpoint: Checkpoint | None
) -> None:
    """Refuses to go on where that would replace what the run has logged with less."""
    saved = summary["step"]
    if summary["status"] == "diverged" and not summary["metrics"]:
        period = folder.trained_config(summary)["checkpoint_every"]
        saved = checkpoint.step if checkpoint else (saved - 1) // period * period
    saved = max(saved, checkpoint.step if checkpoint else 0)
    require(
        saved <= given.steps,
        f"The run in {folder.path} is already at step {saved}, past steps={given.steps}. Raise "
        "steps, or choose another workdir.",
    )
    require(
        checkpoint or not saved or has_finished(given, summary),
        f"The run in {folder.path} reached step {saved}, but its checkpoints are gone, and a new "
        "start would overwrite its metrics. Restore them from a copy, or choose another workdir.",
    )


def rebuilt_task(settings: Settings, history: History, folder: RunFolder, summary: Summary) -> Task:
    """The task of a stored run, whose data must be what it was trained on."""
    try:
        task = tasks.build(settings, history)
    except InputError:
        config = flatten(dataclasses.asdict(settings))
        for key in (paths.DATA, *paths.HELD_OUT):
            require(
                not paths.is_path(key, config.get(key)) or paths.exists(config[key]),
                f"The run in {folder.path} was trained on {key}={config.get(key)}, which is not "
                f"there. Give its present path as {key}, in the command or the run's config.json.",
            )
        raise
    if task.facts.get("data_checksum") == summary.get("data_checksum"):
        return task
    was = folder.trained_config(summary).get(paths.DATA)
    now = flatten(dataclasses.asdict(settings)).get(paths.DATA)
    named = f" ({paths.DATA} was {was!r}, now {now!r})" if was != now else ""
    raise InputError(
        f"The data has changed since the run in {folder.path} began{named}, or this release "
        "reads it differently. Restore the data or, in another workdir, start from the run's "
        "weights with init_from."
    )


def _require_same_config(given: Settings, folder: RunFolder, summary: Summary) -> None:
    filled, stored = summary["variants"], read_settings(folder.trained_config(summary))
    new, old = (flatten(dataclasses.asdict(settings)) for settings in (given, stored))
    found = old | paths.find(old, folder.path, summary)

    def same(key: str) -> bool:
        if key in filled and key in new:
            with contextlib.suppress(InputError):  # What is no call string differs from one.
                return variants.parse(new[key]) in map(variants.parse, (old[key], filled[key]))
        if paths.is_path(key, old[key]) and paths.is_path(key, new.get(key)):
            # Data may have been moved. Its checksum then decides, once it has been read.
            moved = (
                key in (paths.DATA, *paths.HELD_OUT)
                and "data_checksum" in summary
                and not paths.exists(found[key])
            )
            same_spelling = paths.tidy(key, old[key]) == paths.tidy(key, new[key])
            return moved or same_spelling or paths.resolved(found[key]) == paths.resolved(new[key])
        return new.get(key) == old[key]

    changed = [key for key in old if key not in CHANGEABLE and not same(key)]
    changes = "; ".join(f"{key} was {old[key]!r}, now {new.get(key)!r}" for key in changed[:5])
    require(
        not changed,
        f"{folder.path} holds a run with a different config ({changes}). Choose another workdir. "
        "To resume, change only steps, devices, weight_shards, microbatches, remat and the *_every "
        "keys.",
    )


def _require_schedule_left(given: Settings, folder: RunFolder, summary: Summary) -> None:
    horizon, schedule = summary["horizon"], SCHEDULES.bind(summary["variants"]["schedule"])
    require(
        given.steps <= horizon or schedule(horizon, horizon) > 1e-7,
        f"The schedule of the run in {folder.path} has decayed to zero at step {horizon}, so it "
        f"cannot go on to {given.steps}. Start from its weights in another workdir, with "
        f"--config.init_from={folder.path}",
    )
