"""The training state, and the pure functions that create and advance it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab import optim
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Params, Task
from softmax_lab.training.devices import split_batch
from softmax_lab.training.optimizers import OPTIMIZERS
from softmax_lab.training.schedules import SCHEDULES


class Tally(NamedTuple):
    """What the host wants to know of the steps so far. It is kept on the device between logs.

    Attributes:
        loss_sum: The sum of the losses in the present window of `log_every` steps.
        loss_count: How many there were.
        diverged_at: The first step, counted from 1, that was not finite; 0 if there was none.
    """

    loss_sum: Any
    loss_count: Any
    diverged_at: Any


class State(NamedTuple):
    """Everything that a step changes. With replicas, each leaf leads with their axis."""

    params: Params
    optimizer: Any
    carry: Any
    tally: Tally


class Inputs(NamedTuple):
    """What a step only reads. Being traced, these can change without a new compilation."""

    constants: Any
    seed: Any
    learning_rate: Any
    log_every: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """A task with its optimiser and schedule."""

    task: Task
    settings: Settings
    horizon: int

    def inputs(self) -> Inputs:
        """The traced settings and the task's constants."""
        settings = self.settings
        seed, log_every = np.int32(settings.seed), np.int32(min(settings.log_every, 2**31 - 1))
        return Inputs(self.task.constants, seed, np.float32(settings.learning_rate), log_every)

    def init(self, inputs: Inputs, initial_params: Params | None) -> State:
        """The state before the first step. The task's `initial_params` come as an argument."""

        def init_replica(key: PRNGKeyArray, params: Params | None) -> State:
            params = self.task.init(jax.random.fold_in(key, 0)) if params is None else params
            optimizer = OPTIMIZERS.bind(self.settings.optimizer)(inputs.learning_rate)
            tally = Tally(jnp.float32(0), jnp.int32(0), jnp.int32(0))
            return State(params, optimizer.init(self._trained(params)), self.task.carry, tally)

        # A weakly typed leaf would come back from a checkpoint, or from a step, as another type.
        state = self._each_replica(init_replica, inputs.seed, initial_params)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def advance(self, state: State, inputs: Inputs, start: Any, stop: Any) -> tuple[State, Tally]:
        """Takes the steps from `start` to before `stop`, at most `task.steps_per_call` of them.

        The tally is also returned on its own, to outlive the state that the next call consumes.
        """

        def advance_replica(key: PRNGKeyArray, state: State) -> State:
            draw = functools.partial(self._draw, key, inputs)
            if self.task.steps_per_call == 1:
                return self._step(inputs, start, *draw(start), state)
            # Drawn one by one, the keys and batches would take a tenth of a tiny step.
            drawn = jax.vmap(draw)(start + jnp.arange(self.task.steps_per_call, dtype=jnp.int32))

            def step(index: Array, state: State) -> State:
                batch, key = jax.tree.map(lambda leaf: leaf[index - start], drawn)
                return self._step(inputs, index, batch, key, state)

            return jax.lax.fori_loop(start, stop, step, state)

        state = self._each_replica(advance_replica, inputs.seed, state)
        return state, state.tally

    def audit(self, state: State, step: Any) -> Tally:
        """The tally, counting parameters that are no longer finite as divergence at this step."""
        replica_axes = state.tally.diverged_at.ndim
        finite = [
            jnp.isfinite(leaf).all(range(replica_axes, leaf.ndim))
            for leaf in jax.tree.leaves(state.params)
        ]
        return _mark(state.tally, jnp.stack(finite).all(0), step)

    def _draw(self, key: PRNGKeyArray, inputs: Inputs, step: Array) -> tuple[Any, PRNGKeyArray]:
        """A step's batch, and the key for its loss."""
        batch_key, loss_key = jax.random.split(jax.random.fold_in(key, step + 1))
        return self.task.batch(inputs.constants, batch_key, step), loss_key

    def _step(
        self, inputs: Inputs, step: Array, batch: Any, loss_key: PRNGKeyArray, state: State
    ) -> State:
        task, settings = self.task, self.settings
        batch = batch if task.replicas else split_batch(batch)
        loss, grads, carry = task.loss_and_grad(
            inputs.constants, state.params, state.carry, batch, loss_key
        )

        trained, grads = self._trained(state.params), self._trained(grads)
        if settings.clip_norm:
            clip = optim.clip_by_global_norm(settings.clip_norm)
            grads, _ = clip.update(grads, clip.init(trained))
        rate = inputs.learning_rate * SCHEDULES.bind(settings.schedule)(step, self.horizon)
        optimizer = OPTIMIZERS.bind(settings.optimizer)(rate)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, trained)
        params = {**state.params, **optim.apply_updates(trained, updates)}

        same_window = step % inputs.log_every != 0
        tally = state.tally._replace(
            loss_sum=jnp.where(same_window, state.tally.loss_sum, 0) + loss.astype(jnp.float32),
            loss_count=jnp.where(same_window, state.tally.loss_count, 0) + 1,
        )
        return State(params, optimizer_state, carry, _mark(tally, jnp.isfinite(loss), step + 1))

    def _trained(self, tree: Params) -> Params:
        return {name: part for name, part in tree.items() if name not in self.task.frozen}

    def _each_replica(self, function: Callable[..., State], seed: Any, tree: Any) -> State:
        """Calls `function(key, tree)` for each replica, whose key is the same in any company."""

        def run(replica: Any, tree: Any) -> State:
            return function(jax.random.fold_in(jax.random.key(seed), replica), tree)

        if self.task.replicas is None:
            return run(0, tree)
        return jax.vmap(run)(jnp.arange(self.task.replicas), tree)


def _mark(tally: Tally, finite: Array, step: Any) -> Tally:
    first = (tally.diverged_at == 0) & ~finite
    return tally._replace(diverged_at=jnp.where(first, step, tally.diverged_at))
