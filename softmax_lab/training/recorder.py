"""Writes what happens in a run to its folder, to TensorBoard and to the terminal."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from softmax_lab._version import __version__
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten
from softmax_lab.tasks.task import Evaluation
from softmax_lab.training import events, fingerprints, metrics
from softmax_lab.training.checkpoints import discard_checkpoints
from softmax_lab.training.columns import columns
from softmax_lab.training.devices import is_writer
from softmax_lab.training.plan import Plan
from softmax_lab.training.run_folder import FORMAT_VERSION, to_json, to_plain
from softmax_lab.training.terminal import format_number, is_result, say


class Recorder:
    """The record of one launch. Every host keeps it, and one writes it."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._folder = plan, plan.folder
        self._events: events.EventFile | None = None
        task, config = plan.trainer.task, dataclasses.asdict(plan.given)
        opened = flatten(dataclasses.asdict(plan.trainer.settings))
        noted = (plan.earlier or {}).get("paths", {})
        self.summary: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "status": "interrupted",  # Which is what it will have been, if it is not written again.
            "step": plan.start,
            "seconds": plan.checkpoint.seconds if plan.checkpoint else 0.0,
            "horizon": plan.trainer.horizon,
            "metrics": {},
            **task.facts,
            "config": config,
            "earlier_defaults": (plan.earlier or {}).get("earlier_defaults", {}),
            "paths": noted | paths.notes(flatten(config), opened, plan.folder.path),
            "variants": plan.variants,
            "own_variants": fingerprints.own_variants(plan.variants),
            "assets": list(task.assets),
            "versions": _versions(),
            "device": jax.devices()[0].device_kind,
            "devices": plan.placement.data * plan.placement.vocab,
        }
        if is_writer():
            self._open_folder(config, paths.earlier_runs(opened))

    def log(self, step: int, seconds: float, values: Mapping[str, Any], diverged: Any) -> dict:
        """Adds a row of metrics, and returns their means over the replicas."""
        means, replicas = metrics.split_replicas(values, diverged)
        if self._events and means:
            when = {"step": step, "seconds": round(seconds, 4)}
            metrics.append_row(self._folder.path / "metrics.jsonl", when | means)
            if replicas:
                metrics.append_row(self._folder.path / "replicas.jsonl", when | replicas)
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
        means, replicas = metrics.split_replicas({**training, **found.scalars}, diverged)
        curves = {}
        for tag, curve in found.curves.items():
            points = {str(x): y for x, y in sorted(curve.items())}
            mean_at, replicas_at = metrics.split_replicas(points, diverged)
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

    def _open_folder(self, config: Mapping[str, Any], earlier_runs: Mapping[str, str]) -> None:
        """Leaves the folder as it was at the checkpoint that the run goes on from."""
        plan, folder = self._plan, self._folder
        if folder.summary() and not plan.checkpoint:
            events.discard(folder.path)
        self.update()
        folder.write("config", config)
        kept = fingerprints.read(folder) if plan.earlier else {}
        used = [plan.given.task, *plan.variants.values()]
        fingerprints.write(folder, kept, {} if plan.checkpoint else earlier_runs, used)
        if not plan.checkpoint:
            for name, document in plan.trainer.task.assets.items():
                folder.write(name, document)
        discard_checkpoints(folder.path, after=plan.start)

        # A run's last step is evaluated after its checkpoint, so that may have to happen again.
        first = min(plan.start + 1, plan.given.steps)

        def stands(row: metrics.Row) -> bool:
            return row["step"] < first or (row["step"] == plan.start and "train/loss" in row)

        metrics.keep_rows(folder.path / "replicas.jsonl", stands)
        rows = metrics.keep_rows(folder.path / "metrics.jsonl", stands)
        self._events = events.EventFile(folder.path, first)
        self._events.hparams(columns(config, plan.variants))
        self._events.text(events.CONFIG, to_json(config, indent=2), plan.start)
        for row in (row for row in rows if row["step"] == first):
            for tag in row.keys() - {"step", "seconds"}:
                self._events.scalar(tag, row[tag], first)


def _versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint")
    versions = {name: importlib.metadata.version(name) for name in libraries}
    return {"softmax_lab": __version__, "python": platform.python_version(), **versions}
