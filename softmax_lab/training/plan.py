"""Everything that is decided, and everything that can be refused, before a run writes a file."""

import dataclasses
from typing import Any

import jax
import numpy as np

from softmax_lab import tasks
from softmax_lab.errors import require
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import History
from softmax_lab.training import saved_run
from softmax_lab.training.checkpoints import Checkpoint, newest_checkpoint
from softmax_lab.training.devices import Placement, choose_placement
from softmax_lab.training.optimizers import OPTIMIZERS
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.schedules import SCHEDULES
from softmax_lab.training.step import State, Trainer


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
    placement: Placement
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


def earlier_run(given: Settings, folder: RunFolder) -> dict[str, Any] | None:
    """The summary of the run that these settings continue, or None if they begin one."""
    summary = folder.summary()
    if summary is None:
        _require_free(folder, ["config.json", "metrics.jsonl", "replicas.jsonl", "checkpoints"])
    elif summary["step"] or any((folder.path / name).exists() for name in _SIGNS_OF_PROGRESS):
        saved_run.require_continuation(given, folder, summary)
        return summary
    return None


def make_plan(given: Settings, folder: RunFolder) -> Plan:
    """Builds the task and traces its step, which finds every mistake in a config."""
    earlier = earlier_run(given, folder)
    checkpoint = newest_checkpoint(folder.path) if earlier else None
    settings = read_settings(dataclasses.asdict(given), earlier["variants"]) if earlier else given
    variants = {
        "optimizer": OPTIMIZERS.fill(settings.optimizer),
        "schedule": SCHEDULES.fill(settings.schedule),
    }
    resumed = None
    if earlier and checkpoint:
        require(
            checkpoint.step <= given.steps,
            f"The run in {folder.path} is already at step {checkpoint.step}, past "
            f"steps={given.steps}. Raise steps, or choose another workdir.",
        )
        resumed = saved_run.load_run(folder, earlier, checkpoint)
    task = tasks.build(settings, History(resumed, saved_run.open_run))
    if earlier:
        saved_run.require_same_data(task, folder, earlier)
    elif folder.summary() is None:
        _require_free(folder, [f"{name}.json" for name in task.assets])

    trainer = Trainer(task, settings, earlier["horizon"] if earlier else settings.steps)
    placement = choose_placement(settings, task)
    shapes, step = _trace(trainer, placement)
    variants = {**task.variants, **variants}
    return Plan(folder, given, variants, trainer, placement, earlier, checkpoint, shapes, step)


# A launch that left neither, as when it ran out of memory at once, does not claim its folder.
_SIGNS_OF_PROGRESS = ("metrics.jsonl", "checkpoints")


def _require_free(folder: RunFolder, names: list[str]) -> None:
    for name in names:
        require(
            not (folder.path / name).exists(),
            f"{folder.path} holds no run, but a run would overwrite its {name}. Choose another "
            "workdir.",
        )


def _trace(trainer: Trainer, placement: Placement) -> tuple[State, jax.stages.Traced]:
    def placed(leaf: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with placement.active():
        shapes = jax.eval_shape(trainer.init, trainer.inputs(), trainer.task.initial_params)
        shardings, whole = placement.state_shardings(shapes), placement.sharding()
        shapes = jax.tree.map(placed, shapes, shardings)
        advance = jax.jit(
            trainer.advance,
            in_shardings=(shardings, whole, whole, whole),
            out_shardings=(shardings, shardings.tally),
            donate_argnums=0,
        )
        inputs = jax.eval_shape(lambda inputs: inputs, trainer.inputs())
        return shapes, advance.trace(shapes, inputs, np.int32(0), np.int32(1))
