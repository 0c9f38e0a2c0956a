"""Checks a sweep's points and lays out their folders, for this machine or for Slurm to run."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

from softmax_lab.errors import InputError, require
from softmax_lab.studies.points import Point
from softmax_lab.training.devices import split_devices
from softmax_lab.training.memory import explaining_memory
from softmax_lab.training.plan import earlier_run, make_plan
from softmax_lab.training.run_folder import RunFolder

LOG = "train.log"
POINT = "point"
"""The document that holds the config that a point's folder is to be trained with."""


def status(point: Point, workdir: Path) -> str:
    """`finished` or `diverged` if running the point again would change nothing, else `pending`."""
    summary = earlier_run(point.settings, RunFolder(workdir / point.name))
    if summary is None or summary["status"] == "interrupted":
        return "pending"
    if summary["status"] == "diverged":
        return "diverged" if summary["step"] <= point.settings.steps else "pending"
    return "finished" if summary["step"] == point.settings.steps else "pending"


def validate(points: Sequence[Point], workdir: Path, *, devices: int | None) -> dict[str, str]:
    """Each point's status by name, after every check that `train` makes before its first step.

    Args:
        points: Of those that differ only in seed and learning rate, one is built and traced.
        workdir: The sweep's folder.
        devices: How many a point will see, if that is known.
    """
    require(
        not (workdir / "summary.json").exists(),
        f"{workdir} holds a single run. Give the sweep a folder of its own.",
    )
    statuses, checked = {}, set()
    for point in points:
        try:
            statuses[point.name] = status(point, workdir)
            folder, settings = RunFolder(workdir / point.name), point.settings
            summary = folder.summary() or {}
            like = dataclasses.replace(settings, seed=0, learning_rate=0.0), summary.get("step")
            if statuses[point.name] == "pending" and like not in checked:
                checked.add(like)
                with explaining_memory(settings):
                    task = make_plan(dataclasses.replace(settings, devices=1), folder).trainer.task
                split_devices(settings, task, devices or settings.devices or 1)
        except InputError as error:
            raise InputError(f"In the point {point.name}: {error}") from error
    return statuses


def prepare(point: Point, workdir: Path) -> None:
    """Writes the point's config down, so that a later edit of the config file cannot reach it."""
    folder = RunFolder(workdir / point.name)
    folder.path.mkdir(exist_ok=True)
    folder.write(POINT, dataclasses.asdict(point.settings))


def train_command(imports: Sequence[str]) -> list[str]:
    """The start of the command that trains a point; `--config` and `--workdir` complete it."""
    files = (f"--import={Path(file).expanduser().absolute()}" for file in imports)
    return [sys.executable, "-m", "softmax_lab", "train", *files]
