"""A whole run: from a config to a finished run folder."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from softmax_lab.errors import require
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.terminal import describe_splits, say
from softmax_lab.training import fingerprints, resuming
from softmax_lab.training.devices import is_writer
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.loop import Loop, stop_requests
from softmax_lab.training.memory import explaining_memory
from softmax_lab.training.plan import Plan, make_plan
from softmax_lab.training.recorder import Recorder
from softmax_lab.training.run_folder import RunFolder, locked
from softmax_lab.training.step import State, StepInputs


def train(config: Any, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains a config in a run folder, or resumes the run that is there.

    Returns:
        What `summary.json` holds. Its `status` is `finished`, `diverged` or, after SIGTERM or
        Ctrl-C, `interrupted`.

    Raises:
        ValueError: For a mistake in the config or the workdir, before anything is written.
    """
    settings, folder = read_settings(config), RunFolder.at(workdir)
    with contextlib.ExitStack() as stack, explaining_memory(settings):
        # A new folder is made only once the run is sure to start, so a mistake leaves nothing.
        is_new = not folder.is_in_use()
        if is_writer() and not is_new:
            stack.enter_context(locked(folder.path))

        def claim_folder() -> None:
            if is_writer() and is_new:
                stack.enter_context(locked(folder.path))
                require(not folder.summary(), f"Another process began a run in {folder.path}.")

        plan = make_plan(settings, folder)
        runs = paths.earlier_runs(flatten(dataclasses.asdict(plan.trainer.settings)))
        if plan.earlier and (change := fingerprints.changed_run(folder, runs)):
            _tell(f"Warning: {change}")
        # A finished run whose last checkpoint is damaged takes its last steps again.
        is_done = resuming.has_finished(settings, plan.earlier)
        if plan.earlier and is_done and plan.start in (0, settings.steps):
            _tell(f"The run in {folder.path} has already finished.")
            return plan.earlier
        if splits := plan.trainer.task.facts.get("splits"):
            _tell(describe_splits(splits))
        verb = f"Resuming from step {plan.start}" if plan.start else "Training"
        _tell(f"{verb} on {plan.placement}.")
        with plan.placement.active():
            return _launch(plan, claim_folder)


def _launch(plan: Plan, claim_folder: Callable[[], None]) -> dict[str, Any]:
    placement = plan.placement
    with Prefetcher(
        plan.trainer, placement.sharding(), placement.sharding(None, placement.batch_axes)
    ) as feed:
        state = jax.block_until_ready(_first_state(plan, feed.constant))
        advance = plan.step.lower().compile()
        multihost_utils.sync_global_devices("every host has read the run folder")
        claim_folder()
        with stop_requests() as stop_requested:
            recorder = Recorder(plan)
            multihost_utils.sync_global_devices("the run folder is ready")
            loop = Loop(plan, state, advance, feed, recorder)
            del state
            loop.run(stop_requested)
    return recorder.summary


def _first_state(plan: Plan, inputs: StepInputs) -> State:
    if plan.checkpoint:
        return plan.checkpoint.restore(plan.shapes)
    init = jax.jit(plan.trainer.init, out_shardings=plan.shardings, donate_argnums=1)
    given = plan.trainer.task.initial_params
    params = given() if callable(given) else given
    return init(inputs, params and jax.tree.map(_placed, plan.shapes.params, params))


def _placed(like: jax.ShapeDtypeStruct, leaf: Any) -> jax.Array:
    """Reads one array, and gives each device only its shard. No host holds the whole model."""
    array = np.array(leaf, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, array.__getitem__)


def _tell(message: str) -> None:
    if is_writer():
        say(message)
