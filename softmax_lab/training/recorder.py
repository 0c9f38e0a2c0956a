"""Writes what happens in a run to its folder, to TensorBoard and to the terminal."""

import dataclasses
import hashlib
import importlib.metadata
import io
import itertools
import platform
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import (
    RawEventFileLoader,
)
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from softmax_lab._version import __version__
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import columns, flatten
from softmax_lab.tasks.task import Evaluation
from softmax_lab.terminal import format_number, is_result, say
from softmax_lab.training import fingerprints, run_folder
from softmax_lab.training.checkpoints import discard_checkpoints
from softmax_lab.training.devices import is_writer
from softmax_lab.training.plan import Plan
from softmax_lab.training.run_folder import FORMAT_VERSION, to_json, to_plain


class Recorder:
    """The record of one launch. Every host keeps it, and one writes it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder = plan, plan.folder
        self._events: EventFile | None = None
        task, config = plan.trainer.task, dataclasses.asdict(plan.given)
        opened = flatten(dataclasses.asdict(plan.trainer.settings))
        noted = (plan.earlier or {}).get("paths", {})
        used = [plan.given.task, *plan.variants.values()]
        self.summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "status": "interrupted",  # Which is what it will have been, if it is not written again.
            "step": plan.start,
            "seconds": plan.checkpoint.seconds if plan.checkpoint else 0.0,
            "horizon": plan.trainer.horizon,
            "metrics": {},
            **task.facts,
            **({"tests_best": True} if task.tests_best else {}),
            "config": config,
            "earlier_defaults": (plan.earlier or {}).get("earlier_defaults", {}),
            "paths": noted | paths.notes(flatten(config), opened, plan.folder.path),
            "variants": plan.variants,
            "replaced_variants": fingerprints.replaced_variants(used),
            "assets": list(task.assets),
            "versions": _versions(),
            "device": jax.devices()[0].device_kind,
            "devices": plan.placement.count,
        }
        if is_writer():
            self._open_folder(config, paths.earlier_runs(opened), used)

    def log(self, step: int, seconds: float, values: Mapping[str, Any], diverged: Any) -> dict:
        """Adds a row of metrics, and returns their means over the replicas."""
        means, replicas = run_folder.split_replicas(values, diverged)
        if self._events and means:
            when = {"step": step, "seconds": round(seconds, 4)}
            run_folder.append_row(self._folder.path / "metrics.jsonl", when | means)
            if replicas:
                run_folder.append_row(self._folder.path / "replicas.jsonl", when | replicas)
            for tag, value in means.items():
                self._events.scalar(tag, value, step)
        return means

    def log_evaluation(self, step: int, seconds: float, found: Evaluation, diverged: Any) -> None:
        """Adds an evaluation's metrics, pictures and texts."""
        means = self.log(step, seconds, found.scalars, diverged)
        if not self._events:
            return
        for tag, pixels in found.images.items():
            self._events.image(tag, pixels, step)
        for tag, text in found.texts.items():
            self._events.text(tag, text, step)
        shown = [f"{tag} {format_number(means[tag])}" for tag in means if is_result(tag)]
        if shown and step < self._plan.given.steps:
            say(f"step {step}: {', '.join(shown)}")

    def finish(self, training: Mapping[str, Any], found: Evaluation, diverged: Any) -> None:
        """Records the final results."""
        means, replicas = run_folder.split_replicas({**training, **found.scalars}, diverged)
        curves = {}
        for tag, curve in found.curves.items():
            points = {str(x): y for x, y in sorted(curve.items())}
            mean_at, replicas_at = run_folder.split_replicas(points, diverged)
            curves[tag] = replicas_at or mean_at
            for x, y in mean_at.items() if self._events else ():
                self._events.scalar(tag, y, int(x))  # type: ignore[union-attr]
        if np.ndim(diverged):
            self.summary |= {"replicas": replicas, "diverged_replicas": np.flatnonzero(diverged)}
        status = "diverged" if np.all(diverged) else "finished"
        self.update(status=status, metrics=means, curves=curves, texts=found.texts)

    def update(self, **entries: Any) -> None:
        """Changes entries of `summary.json`."""
        self.summary = to_plain(self.summary | entries)
        if is_writer():
            self._folder.write("summary", self.summary)

    def _open_folder(
        self, config: Mapping[str, Any], earlier_runs: Mapping[str, str], used: list[str]
    ) -> None:
        """Leaves the folder as it was at the checkpoint that the run goes on from."""
        plan, folder = self._plan, self._folder
        if folder.summary() and not plan.checkpoint:
            discard_events(folder.path)
        self.update()
        folder.write("config", config)
        kept = fingerprints.read_fingerprints(folder) if plan.earlier else {}
        fingerprints.write_fingerprints(folder, kept, {} if plan.checkpoint else earlier_runs, used)
        if not plan.checkpoint:
            for name, document in plan.trainer.task.assets.items():
                folder.write(name, document)
        discard_checkpoints(folder.path, after=plan.start)

        # A run's last step is evaluated after its checkpoint, so that may have to happen again.
        first = min(plan.start + 1, plan.given.steps)

        def stands(row: run_folder.Row) -> bool:
            return row["step"] < first or (row["step"] == plan.start and "train/loss" in row)

        run_folder.keep_rows(folder.path / "replicas.jsonl", stands)
        rows = run_folder.keep_rows(folder.path / "metrics.jsonl", stands)
        self._events = EventFile(folder.path, first)
        self._events.hparams(columns(config, plan.variants))
        self._events.text(_CONFIG_TAG, to_json(config, indent=2), plan.start)
        for row in (row for row in rows if row["step"] == first):
            for tag in row.keys() - {"step", "seconds"}:
                self._events.scalar(tag, row[tag], first)


def _versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"softmax_lab": __version__, "python": platform.python_version(), **versions}


_CONFIG_TAG = "config"
"""The tag of the text with which each launch logs its config."""
_PREFIX = "events.out.tfevents."


class EventFile:
    """One launch's events. Each is written at once, so a failed write raises in the caller."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads a run's files in the order of their names.
        last = max((int(file.name.removeprefix(_PREFIX)) for file in _numbered(folder)), default=-1)
        self._file = folder / f"{_PREFIX}{last + 1:06}"
        self._write(Event(file_version="brain.Event:2"))
        # This makes TensorBoard forget what an earlier launch logged past its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def hparams(self, columns: Mapping[str, Any]) -> None:
        """The run's row in the HParams table. Runs with equal columns share a row."""
        values = {
            key: value if isinstance(value, int | float) else _unicode(str(value))
            for key, value in columns.items()
        }
        trial = hashlib.sha256(ascii(sorted(values.items())).encode()).hexdigest()
        summary = hparams_pb(values, trial_id=trial[:12])
        for file in _numbered(self._file.parent)[:-1]:  # TensorBoard shows only a run's first row.
            _drop_tag(file, summary.value[0].tag)
        self._write(Event(summary=summary))

    def scalar(self, tag: str, value: float, step: int) -> None:
        """A point on a curve."""
        self._write(Event(step=step, summary=scalar_pb(tag, value)))

    def text(self, tag: str, text: str, step: int) -> None:
        """Text as it is: indented, TensorBoard's Markdown takes it for a block of code."""
        lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 100) or [""]]
        block = "\n".join(f"    {line}" for line in lines)
        self._write(Event(step=step, summary=text_pb(tag, _unicode(block))))

    def image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        """A grey-scale picture with values within [0, 1]."""
        grey = np.nan_to_num(np.asarray(pixels, np.float32)).clip(0, 1)
        png = io.BytesIO()
        Image.fromarray((grey * 255).round().astype(np.uint8)).save(png, "PNG")
        height, width = grey.shape
        image = Summary.Image(
            height=height, width=width, colorspace=1, encoded_image_string=png.getvalue()
        )
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._file.open("ab") as stream:
            RecordWriter(stream).write(event.SerializeToString())


def discard_events(folder: Path) -> None:
    """Removes the files of a run's earlier launches, and none of any other program's."""
    for file in _numbered(folder):
        if _opens_with(file, _CONFIG_TAG):
            file.unlink()


def _drop_tag(file: Path, tag: str) -> None:
    """Rewrites one of our files without the events of this tag."""
    if _opens_with(file, tag):
        partial = file.with_name(".events.partial")
        with partial.open("wb") as stream:
            for record in RawEventFileLoader(str(file)).Load():
                if not _has_tag(record, tag):
                    RecordWriter(stream).write(record)
        partial.replace(file)


def _opens_with(file: Path, tag: str) -> bool:
    first = itertools.islice(RawEventFileLoader(str(file)).Load(), 4)
    return any(_has_tag(record, tag) for record in first)


def _has_tag(record: bytes, tag: str) -> bool:
    return any(value.tag == tag for value in Event.FromString(record).summary.value)


def _numbered(folder: Path) -> list[Path]:
    """The files that are named as ours are. Other programs put a time and a host in the name."""
    return sorted(folder.glob(_PREFIX + "[0-9]" * 6))


def _unicode(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which a protocol buffer refuses."""
    return text.encode(errors="backslashreplace").decode()
