"""Checks a sweep's points and lays out their folders, for this machine or for Slurm to run."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from softmax_lab.errors import InputError, local_path, require
from softmax_lab.studies.points import Point
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten
from softmax_lab.tasks.settings import Settings
from softmax_lab.training import fingerprints, resuming
from softmax_lab.training.checkpoints import newest_checkpoint
from softmax_lab.training.memory import LARGEST_DEVICE, DeviceMemory, explaining_memory
from softmax_lab.training.plan import build_task, make_plan
from softmax_lab.training.run_folder import RunFolder

LOG = "train.log"
POINT = "point"
"""The document that holds the config that a point's folder is to be trained with."""


def validate(points: Sequence[Point], workdir: Path, room: DeviceMemory | None) -> dict[str, str]:
    """Each point's status by name, after every check that `train` makes before its first step.

    A status is `finished` or `diverged` if running the point again would change nothing, and else
    `pending`. A point whose data, code or starting weights have changed is refused.

    Args:
        points: Of those that differ only in seed and learning rate, one is built and traced.
        workdir: The sweep's folder.
        room: The devices that a point will see, if they are known.
    """
    require(not workdir.is_file(), f"The workdir {workdir} is a file. Name a folder.")
    require(
        not (workdir / "summary.json").exists(),
        f"{workdir} holds a single run. Give the sweep a folder of its own.",
    )
    statuses: dict[str, str] = {}
    checked: set[Any] = set()
    for point in points:
        try:
            with explaining_memory(point.settings):
                folder = RunFolder(workdir / point.name)
                statuses[point.name] = _check(point.settings, folder, room, checked)
        except InputError as error:
            raise InputError(f"In the run {point.name}: {error}") from error
    return statuses


def _check(given: Settings, folder: RunFolder, room: DeviceMemory | None, checked: set[Any]) -> str:
    """A point's status. `checked` has the slow checks that a like point has passed."""

    def is_first(*check: Any) -> bool:
        is_new = check not in checked
        checked.add(check)
        return is_new

    if not folder.is_in_use() and not _holds_a_point(folder):
        folder.require_free([f"{POINT}.json", LOG])
    given = resuming.with_earlier_defaults(given, folder)
    summary = resuming.earlier_run(given, folder)
    if summary:
        settings = resuming.continued_settings(given, folder, summary)
        runs = paths.earlier_runs(flatten(dataclasses.asdict(settings)))
        fingerprints.refuse_change(fingerprints.changed_run(folder, runs))
        data = given.task, getattr(settings, "data", None)
        if "data_checksum" in summary and is_first("data", data, summary["data_checksum"]):
            build_task(settings, folder, summary, newest_checkpoint(folder.path))
        if resuming.has_finished(given, summary):
            return "finished"
        if summary["status"] == "diverged" and summary["step"] <= given.steps:
            return "diverged"
    progress = summary and summary["step"], any(folder.path.glob("checkpoints/*"))
    if is_first("plan", dataclasses.replace(given, seed=0, learning_rate=0.0), progress):
        make_plan(given, folder, room or DeviceMemory(given.devices or 1, LARGEST_DEVICE))
    return "pending"


def _holds_a_point(folder: RunFolder) -> bool:
    with contextlib.suppress(InputError, TypeError):
        return {"task", "steps", "checkpoint_every"} <= set(folder.read(POINT))
    return False


def prepare(point: Point, workdir: Path) -> None:
    """Writes the point's config down, so that a later edit of the config file cannot reach it."""
    folder = RunFolder(workdir / point.name)
    folder.path.mkdir(exist_ok=True)
    folder.write(POINT, dataclasses.asdict(point.settings))


def train_command(imports: Sequence[str]) -> list[str]:
    """The start of the command that trains a point; `--config` and `--workdir` complete it."""
    files = (f"--import={local_path(file, 'file').absolute()}" for file in imports)
    return [sys.executable, "-m", "softmax_lab", "train", *files]
