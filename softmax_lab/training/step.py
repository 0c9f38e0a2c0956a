"""The training state, and the pure functions that create and advance it.

All randomness comes from the seed. Replica r has the key `fold_in(key(seed), r)`. Folding 0 into
that gives the key of its first parameters, and folding in t + 1 gives the keys of step t's batch
and loss. So a step does not depend on where a run was resumed, nor a replica on how many there are.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from softmax_lab import optim
from softmax_lab.optim.microbatches import accumulated
from softmax_lab.optim.registry import OPTIMIZERS
from softmax_lab.optim.schedules import SCHEDULES
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Params, Task
from softmax_lab.training.devices import split_batch

Step = Int[Array, ""]


class RunningMetrics(NamedTuple):
    """The running metrics. They stay on the device between logs, so that no step waits for them.

    Attributes:
        loss_sum: The sum of the losses since the last multiple of `log_every` steps.
        loss_count: How many losses that is.
        diverged_at: The first step, counted from 1, that was not finite; 0 if there was none.
    """

    loss_sum: Float[Array, "*replicas"]
    loss_count: Int[Array, "*replicas"]
    diverged_at: Int[Array, "*replicas"]

    def with_loss(
        self, loss: Float[Array, ""], step: Step, log_every: ArrayLike
    ) -> "RunningMetrics":
        """Counts the loss of a step, which is numbered from 0."""
        restart = step % log_every == 0
        loss_sum = jnp.where(restart, 0, self.loss_sum) + loss.astype(jnp.float32)
        loss_count = jnp.where(restart, 0, self.loss_count) + 1
        return RunningMetrics(loss_sum, loss_count, self.diverged_at).checked(
            jnp.isfinite(loss), step + 1
        )

    def checked(self, finite: Bool[Array, "*replicas"], steps_taken: Step) -> "RunningMetrics":
        """Marks the replicas that are not `finite` as diverged, unless they were already."""
        newly_diverged = (self.diverged_at == 0) & ~finite
        return self._replace(diverged_at=jnp.where(newly_diverged, steps_taken, self.diverged_at))


class State(NamedTuple):
    """Everything that a step changes. With replicas, each leaf leads with their axis.

    Attributes:
        params: All the parameters, frozen ones included.
        optimizer: The optimiser's state, for the trainable parameters.
        carry: What one batch hands to the next, such as an LSTM's state.
        tally: The running metrics.
    """

    params: Params
    optimizer: optax.OptState
    carry: Any
    tally: RunningMetrics


class StepInputs(NamedTuple):
    """What a step only reads. Being arguments, these can change without a new compilation.

    Attributes:
        constants: The task's own arrays, such as a head's tables.
        block: For a task that reads on the host, the batches of some consecutive steps. Step t has
            the one at t modulo their number. See `training.feed`.
    """

    constants: Any
    seed: Int[ArrayLike, ""]
    learning_rate: Float[ArrayLike, ""]
    log_every: Int[ArrayLike, ""]
    block: Any = ()


@dataclasses.dataclass(frozen=True)
class Trainer:
    """A task with its optimiser, and a learning-rate schedule that lasts `horizon` steps."""

    task: Task
    settings: Settings
    horizon: int

    def inputs(self) -> StepInputs:
        """The task's constants, and the settings that are arguments of the compiled step."""
        return StepInputs(
            constants=self.task.constants,
            seed=np.int32(self.settings.seed),
            learning_rate=np.float32(self.settings.learning_rate),
            log_every=np.int32(min(self.settings.log_every, 2**31 - 1)),
        )

    def init(self, inputs: StepInputs, initial_params: Params | None) -> State:
        """The state before the first step, with fresh parameters unless some are given."""

        def init_replica(key: PRNGKeyArray, params: Params | None) -> State:
            params = self.task.init(jax.random.fold_in(key, 0)) if params is None else params
            optimizer = OPTIMIZERS.bind(self.settings.optimizer)(inputs.learning_rate)
            carry = self.task.carry() if callable(self.task.carry) else self.task.carry
            tally = RunningMetrics(jnp.float32(0), jnp.int32(0), jnp.int32(0))
            return State(params, optimizer.init(self._trainable(params)), carry, tally)

        state = self._map_replicas(init_replica, inputs.seed, initial_params)
        # A Python number has a weak type, and would come back from a step or a checkpoint with a
        # strong one, for which the step would be compiled again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def advance(
        self, state: State, inputs: StepInputs, start: Step, stop: Step
    ) -> tuple[State, RunningMetrics]:
        """Takes the steps from `start` to before `stop`, at most `task.steps_per_call` of them.

        The tally is returned a second time because the state is donated to the next call, and the
        host reads the tally only after it has made that call.
        """

        def advance_replica(key: PRNGKeyArray, state: State) -> State:
            batch_and_key = functools.partial(self._batch_and_loss_key, key, inputs)
            if self.task.steps_per_call == 1:
                return self._train_step(state, inputs, start, *batch_and_key(start))
            # The call's batches are drawn at once. One by one, that takes a tenth of a tiny step.
            steps = start + jnp.arange(self.task.steps_per_call, dtype=jnp.int32)
            batches_and_keys = jax.vmap(batch_and_key)(steps)

            def train_step(step: Step, state: State) -> State:
                batch, loss_key = jax.tree.map(lambda leaf: leaf[step - start], batches_and_keys)
                return self._train_step(state, inputs, step, batch, loss_key)

            return jax.lax.fori_loop(start, stop, train_step, state)

        state = self._map_replicas(advance_replica, inputs.seed, state)
        return state, state.tally

    def check_params(self, state: State, steps_taken: Step) -> RunningMetrics:
        """The tally, in which a replica whose parameters are not all finite has diverged."""
        replica_axes = state.tally.diverged_at.ndim
        finite = [
            jnp.isfinite(leaf).all(range(replica_axes, leaf.ndim))
            for leaf in jax.tree.leaves(state.params)
        ]
        return state.tally.checked(jnp.stack(finite).all(0), steps_taken)

    def draw_block(self, inputs: StepInputs, steps: Int[ArrayLike, " steps"]) -> Any:
        """What `task.batch` draws at each of these steps, for `task.read` to turn into batches."""
        key = _replica_key(inputs.seed, 0)
        return jax.vmap(lambda step: self.task.batch((), _step_keys(key, step)[0], step))(steps)

    def _batch_and_loss_key(
        self, key: PRNGKeyArray, inputs: StepInputs, step: Step
    ) -> tuple[Any, PRNGKeyArray]:
        batch_key, loss_key = _step_keys(key, step)
        if self.task.read:
            return jax.tree.map(lambda leaf: leaf[step % len(leaf)], inputs.block), loss_key
        return self.task.batch(inputs.constants, batch_key, step), loss_key

    def _train_step(
        self, state: State, inputs: StepInputs, step: Step, batch: Any, loss_key: PRNGKeyArray
    ) -> State:
        """One update: the batch's gradient, clipped, goes to the optimiser at the step's rate."""
        task, settings, trainable = self.task, self.settings, self._trainable(state.params)

        def loss_and_grad(carry: Any, batch: Any, key: PRNGKeyArray) -> tuple[Array, Params, Any]:
            batch = batch if task.replicas else split_batch(batch)
            loss, grads, carry = task.loss_and_grad(
                inputs.constants, state.params, carry, batch, key
            )
            return loss, self._trainable(grads), carry

        over_batch = accumulated(loss_and_grad, settings.microbatches, task.loss_weight)
        loss, grads, carry = over_batch(state.carry, batch, loss_key)

        if settings.clip_norm:
            clip = optim.clip_by_global_norm(settings.clip_norm)
            grads, _ = clip.update(grads, clip.init(trainable))
        rate = inputs.learning_rate * SCHEDULES.bind(settings.schedule)(step, self.horizon)
        optimizer = OPTIMIZERS.bind(settings.optimizer)(rate)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, trainable)

        params = {**state.params, **optim.apply_updates(trainable, updates)}
        tally = state.tally.with_loss(loss, step, inputs.log_every)
        return State(params, optimizer_state, carry, tally)

    def _trainable(self, tree: Params) -> Params:
        """The parameters, or their gradients, without the frozen ones."""
        return {name: part for name, part in tree.items() if name not in self.task.frozen}

    def _map_replicas(
        self, function: Callable[[PRNGKeyArray, Any], State], seed: ArrayLike, tree: Any
    ) -> State:
        """Calls `function` with each replica's key and its slice of `tree`."""
        if self.task.replicas is None:
            return function(_replica_key(seed, 0), tree)
        replicas = jnp.arange(self.task.replicas)
        return jax.vmap(lambda r, own: function(_replica_key(seed, r), own))(replicas, tree)


def _replica_key(seed: ArrayLike, replica: ArrayLike) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), replica)


def _step_keys(replica_key: PRNGKeyArray, step: Step) -> PRNGKeyArray:
    """The key of a step's batch, and that of its loss."""
    return jax.random.split(jax.random.fold_in(replica_key, step + 1))
