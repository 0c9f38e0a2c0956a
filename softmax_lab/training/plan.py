"""Everything that is decided, and everything that can be refused, before a run writes a file."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from softmax_lab import tasks
from softmax_lab.errors import require
from softmax_lab.optim.registry import OPTIMIZERS
from softmax_lab.optim.schedules import SCHEDULES
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import History, Task
from softmax_lab.training import feed, memory, resuming
from softmax_lab.training.checkpoints import Checkpoint, newest_checkpoint
from softmax_lab.training.devices import DeviceMesh, MeshShape, choose_layout, choose_placement
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.step import State, StepInputs, Trainer


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run that is ready to start or to resume.

    Attributes:
        given: The settings as the user gave them. The trainer's hold the filled-in call strings.
        earlier: The summary of the run that is resumed.
        checkpoint: Where it is resumed, if it got as far as one.
        shapes: The state's shapes, types and shardings.
        step: `Trainer.advance`, traced for those.
    """

    folder: RunFolder
    given: Settings
    variants: dict[str, str]
    trainer: Trainer
    placement: DeviceMesh
    earlier: dict[str, Any] | None
    checkpoint: Checkpoint | None
    shapes: State
    step: jax.stages.Traced

    @property
    def start(self) -> int:
        """The number of steps already taken."""
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def shardings(self) -> State:
        """Where each leaf of the state lives."""
        return jax.tree.map(lambda leaf: leaf.sharding, self.shapes)


def make_plan(
    given: Settings, folder: RunFolder, elsewhere: memory.DeviceMemory | None = None
) -> Plan:
    """Builds the task and traces its step, which finds every mistake in a config.

    Args:
        given: The settings.
        folder: Where the run is, or is to be.
        elsewhere: The devices of another process that will do the training. The plan is then only
            a check, and is traced for one device of this process.
    """
    given = resuming.with_earlier_defaults(given, folder)
    earlier = resuming.earlier_run(given, folder)
    settings = resuming.continued_settings(given, folder, earlier) if earlier else given
    variants = {
        "optimizer": OPTIMIZERS.fill(settings.optimizer),
        "schedule": SCHEDULES.fill(settings.schedule),
    }
    checkpoint = newest_checkpoint(folder.path) if earlier else None
    if earlier:
        resuming.require_nothing_lost(given, folder, earlier, checkpoint)
    task = build_task(settings, folder, earlier, checkpoint)

    trainer = Trainer(task, settings, earlier["horizon"] if earlier else settings.steps)
    layout: MeshShape
    if elsewhere:
        layout = choose_layout(settings, task, elsewhere.devices)
        placement = DeviceMesh(task, 1, 1, 1, jax.devices())
    else:
        layout = placement = choose_placement(settings, task)
    room = elsewhere or memory.DeviceMemory.here()
    with placement.active():
        shapes = _state_shapes(trainer, placement)
        memory.require_room_for_state(shapes, layout, room)
        step = _trace(trainer, placement, shapes)
        memory.require_room_for_step(step, layout.count, room)
    variants = {**task.variants, **variants}
    return Plan(folder, given, variants, trainer, placement, earlier, checkpoint, shapes, step)


def build_task(
    settings: Settings,
    folder: RunFolder,
    earlier: dict[str, Any] | None,
    checkpoint: Checkpoint | None,
) -> Task:
    """The task of a new run, or of a stored one, whose data must then be what it was."""
    resumed = resuming.load_run(folder, earlier, checkpoint) if earlier and checkpoint else None
    history = History(resumed, functools.cache(resuming.open_run))
    if earlier:
        return resuming.rebuilt_task(settings, history, folder, earlier)
    task = tasks.build(settings, history)
    require(not (task.read and task.replicas), "A task with replicas cannot have a `read`.")
    left_by_a_failed_launch = (folder.summary() or {}).get("assets", ())
    folder.require_free(f"{n}.json" for n in task.assets if n not in left_by_a_failed_launch)
    return task


def lower_step(settings: Settings, devices: Sequence[Any]) -> jax.stages.Lowered:
    """A new run's whole training step for these devices, which may be mere descriptions."""
    task = tasks.build(settings, History(None, resuming.open_run))
    trainer = Trainer(task, settings, settings.steps)
    placement = choose_placement(settings, task, devices)
    with placement.active():
        return _trace(trainer, placement, _state_shapes(trainer, placement)).lower()


def _state_shapes(trainer: Trainer, placement: DeviceMesh) -> State:
    def placed(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    given = trainer.task.initial_params
    shapes = jax.eval_shape(trainer.init, trainer.inputs(), None if callable(given) else given)
    return jax.tree.map(placed, shapes, placement.state_shardings(shapes))


def _trace(trainer: Trainer, placement: DeviceMesh, shapes: State) -> jax.stages.Traced:
    shardings, whole = jax.tree.map(lambda leaf: leaf.sharding, shapes), placement.sharding()
    of_inputs = dict.fromkeys(StepInputs._fields, whole) | {
        "block": placement.sharding(None, placement.batch_axes)
    }
    # On a GPU, XLA would search for minutes for ways to tile the tiny norms of replicas.
    for_replicas = {"xla_disable_hlo_passes": "triton-softmax-rewriter"}
    advance = jax.jit(
        trainer.advance,
        in_shardings=(shardings, StepInputs._make(of_inputs.values()), whole, whole),
        out_shardings=(shardings, shardings.tally),
        donate_argnums=0,
        compiler_options=for_replicas if trainer.task.replicas else None,
    )
    inputs = jax.eval_shape(lambda inputs: inputs, trainer.inputs())
    inputs = inputs._replace(block=feed.block_shapes(trainer))
    return advance.trace(shapes, inputs, np.int32(0), np.int32(1))
