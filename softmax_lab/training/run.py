"""A whole run: from a config to a finished run folder, and from that to fresh metrics."""

import contextlib
import os
from typing import Any

import jax
from jax.experimental import multihost_utils

from softmax_lab import tasks
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.task import History
from softmax_lab.training import saved_run
from softmax_lab.training.devices import is_writer
from softmax_lab.training.loop import Loop
from softmax_lab.training.memory import explaining_memory, require_room
from softmax_lab.training.metrics import split_replicas
from softmax_lab.training.plan import Plan, make_plan
from softmax_lab.training.recorder import Recorder
from softmax_lab.training.run_folder import RunFolder, locked, to_plain
from softmax_lab.training.signals import stop_requests
from softmax_lab.training.step import Inputs, State
from softmax_lab.training.terminal import say


def train(config: Any, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains a config in a run folder, or resumes the run that is there.

    Returns:
        What `summary.json` holds. Its `status` is `finished`, `diverged` or, after SIGTERM or
        Ctrl-C, `interrupted`.

    Raises:
        ValueError: For a mistake in the config or the workdir, before anything is written.
    """
    settings, folder = read_settings(config), RunFolder.at(workdir)
    lock = locked(folder.path) if is_writer() else contextlib.nullcontext()
    with lock, explaining_memory(settings):
        plan = make_plan(settings, folder)
        earlier = plan.earlier or {"status": None}
        if earlier["status"] == "finished" and earlier["step"] == plan.start == settings.steps:
            _tell(f"The run in {folder.path} has already finished.")
            return earlier
        verb = f"Resuming from step {plan.start}" if plan.start else "Training"
        _tell(f"{verb} on {plan.placement}.")
        with plan.placement.active():
            return _launch(plan)


def evaluate(workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """The final evaluation's metrics, computed afresh from a run's newest checkpoint."""
    folder = RunFolder.at(workdir)
    summary, checkpoint = saved_run.require_checkpoint(folder)
    saved = saved_run.load_run(folder, summary, checkpoint)
    with explaining_memory(saved.settings):
        task = tasks.build(saved.settings, History(saved, saved_run.open_run))
        saved_run.require_same_data(task, folder, summary)
        found = task.evaluate(jax.device_put(saved.params), True)
    diverged = checkpoint.read("tally")["tally"]["diverged_at"] > 0
    return to_plain(split_replicas(found.scalars, diverged)[0])


def _launch(plan: Plan) -> dict[str, Any]:
    require_room(plan.shapes)
    inputs = jax.device_put(plan.trainer.inputs(), plan.placement.sharding())
    state = jax.block_until_ready(_first_state(plan, inputs))
    step = plan.step.lower().compile()
    multihost_utils.sync_global_devices("every host has read the run folder")
    with stop_requests() as stop_requested:
        recorder = Recorder(plan)
        multihost_utils.sync_global_devices("the run folder is ready")
        loop = Loop(plan, state, lambda state, *steps: step(state, inputs, *steps), recorder)
        del state
        loop.run(stop_requested)
    return recorder.summary


def _first_state(plan: Plan, inputs: Inputs) -> State:
    if plan.checkpoint:
        return plan.checkpoint.restore(plan.shapes)
    init = jax.jit(plan.trainer.init, out_shardings=plan.shardings)
    return init(inputs, plan.trainer.task.initial_params)


def _tell(message: str) -> None:
    if is_writer():
        say(message)
