"""Compiles one head's work on a given batch, and times it."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from softmax_lab import optim
from softmax_lab.heads import Head
from softmax_lab.training.memory import DeviceMemory, require_room_for_step


class Work(NamedTuple):
    """A compiled program on its inputs.

    Attributes:
        run: Runs it once, and waits for the loss.
        temporary_bytes: The compiler's count of the memory that it needs while it runs.
        peak_bytes: That, with its inputs and outputs.
        parameters: How many the head has.
    """

    run: Callable[[], float]
    temporary_bytes: int
    peak_bytes: int
    parameters: int


def random_batch(counts: np.ndarray, tokens: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal hidden states, and targets that are as frequent as the counts say."""
    rng = np.random.default_rng(0)
    targets = rng.choice(len(counts), tokens, p=counts / counts.sum())
    return rng.standard_normal((tokens, dim), np.float32), targets.astype(np.int32)


def gradients(head: Head, hidden: Any, targets: Any, params: Any = None) -> Work:
    """The loss with dense gradients for the parameters and the hidden states."""

    def compute(head: Head, params: Any, hidden: Any, targets: Any, key: Any) -> Any:
        return jax.value_and_grad(head.loss, (0, 1))(params, hidden, targets, None, key)

    key = jax.random.key(0)
    params = head.init(key) if params is None else params
    inputs = jax.device_put((head, params, hidden, targets, key))
    program = jax.jit(compute).lower(*inputs).compile()
    return _work(lambda: float(jax.block_until_ready(program(*inputs))[0]), program, params)


def train_step(optimizer: optax.GradientTransformation) -> Any:
    """`(head, (params, state, key), hidden, targets) -> (loss, hidden_grad, the next three)`."""

    def step(head: Head, carried: Any, hidden: Any, targets: Any) -> Any:
        params, state, key = carried
        key, own = jax.random.split(key)
        loss, (grads, hidden_grad) = head.value_and_sparse_grad(params, hidden, targets, key=own)
        updates, state = optimizer.update(grads, state, params)
        return loss, hidden_grad, (optim.apply_updates(params, updates), state, key)

    return jax.jit(step, donate_argnums=1)


def state_shapes(head: Head, optimizer: optax.GradientTransformation) -> tuple[Any, Any]:
    """The shapes of a head's parameters, and of their optimiser's state."""
    params = jax.eval_shape(head.init, jax.random.key(0))
    return params, jax.eval_shape(optimizer.init, params)


def step(head: Head, hidden: Any, targets: Any, optimizer: optax.GradientTransformation) -> Work:
    """The loss, its gradients and an update in place. Raises `MemoryError` if it cannot fit."""
    batch, key = jax.device_put((hidden, targets)), jax.random.key(1)
    traced = train_step(optimizer).trace(head, (*state_shapes(head, optimizer), key), *batch)
    require_room_for_step(traced, 1, DeviceMemory.here())
    params, program = head.init(jax.random.key(0)), traced.lower().compile()
    carried = params, optimizer.init(params), key

    def run() -> float:
        nonlocal carried
        loss, _, carried = jax.block_until_ready(program(head, carried, *batch))
        return float(loss)

    return _work(run, program, params)


def predictions(head: Head, hidden: Any, k: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Calls of `top_k` and of `sample` on the head's initial parameters, which wait for the ids."""
    key, hidden = jax.random.key(0), jax.device_put(hidden)
    scorer, params = head.for_inference(head.init(key))
    return (
        lambda: jax.block_until_ready(scorer.top_k(params, hidden, k)),
        lambda: jax.block_until_ready(scorer.sample(params, hidden, key)),
    )


def seconds(run: Callable[[], Any], *, budget: float = 1.0) -> float:
    """The median time of as many runs as fit the budget, from 3 to 100, after one to warm up."""
    run()
    times: list[float] = []
    while len(times) < 3 or (sum(times) < budget and len(times) < 100):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _work(run: Callable[[], float], program: Any, params: Any) -> Work:
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
    return Work(run, memory.temp_size_in_bytes, memory.temp_size_in_bytes + held, parameters)
