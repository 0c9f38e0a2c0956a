"""Brings the batches of a task that reads them on the host to the devices, ahead of their steps.

Batches travel in blocks of consecutive steps, so a step costs the host nothing. While the devices
work through one block, a thread reads the next. Each host reads only its own devices' rows.
"""

import concurrent.futures
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from softmax_lab.training.memory import size_in_bytes
from softmax_lab.training.step import StepInputs, Trainer

MOST_STEPS = 64
BLOCK_BYTES = 4_000_000
"""A block holds as many steps as fit in this, and at least one."""


def block_shapes(trainer: Trainer) -> Any:
    """The shapes of a block, `[steps, batch, ...]`; `()` if the task draws batches on devices."""
    read = trainer.task.read
    if read is None:
        return ()
    drawn = jax.eval_shape(trainer.draw_block, trainer.inputs(), np.zeros(1, np.int32))
    batch_size = jax.tree.leaves(drawn)[0].shape[1]
    row = read(jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[2:]), leaf.dtype), drawn))
    steps = min(max(BLOCK_BYTES // (batch_size * size_in_bytes(row)), 1), MOST_STEPS)

    def block(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct((steps, batch_size, *leaf.shape[1:]), dtype)

    return jax.tree.map(block, row)


class Prefetcher:
    """Gives each step its `StepInputs`. Use it in a `with` statement, which ends its thread.

    Attributes:
        period: A call to the devices must end at each multiple of this, where a new block begins.
    """

    def __init__(self, trainer: Trainer, whole: Sharding, by_rows: Sharding) -> None:
        """`whole` places the constants, and `by_rows` splits a block's second axis."""
        self._trainer, self._by_rows = trainer, by_rows
        self._inputs: StepInputs = jax.device_put(trainer.inputs(), whole)
        self._shapes = block_shapes(trainer)
        leaves = jax.tree.leaves(self._shapes)
        self.period: int = leaves[0].shape[0] if leaves else trainer.settings.steps
        self._draw = jax.jit(trainer.draw_block)
        self._blocks: dict[int, concurrent.futures.Future[Any]] = {}
        self._reader = concurrent.futures.ThreadPoolExecutor(1, "feed")

    def __enter__(self) -> "Prefetcher":
        return self

    def __exit__(self, *error: object) -> None:
        self._reader.shutdown(cancel_futures=True)

    @property
    def constant(self) -> StepInputs:
        """The inputs on their devices, without any batch."""
        return self._inputs

    def at(self, step: int) -> StepInputs:
        """The inputs for this step and for the rest of its block."""
        if self._trainer.task.read is None:
            return self._inputs
        index = step // self.period
        self._blocks = {i: self._blocks.get(i) or self._request(i) for i in (index, index + 1)}
        return self._inputs._replace(block=self._blocks[index].result())

    def _request(self, index: int) -> concurrent.futures.Future[Any]:
        steps = np.minimum(index * self.period + np.arange(self.period), 2**31 - 1)
        # Each host draws for itself, on one device, and the tables stay where they are.
        with jax.set_mesh(None):
            drawn = self._draw(self._trainer.inputs()._replace(constants=()), np.int32(steps))
        return self._reader.submit(self._read_block, drawn)

    def _read_block(self, drawn: Any) -> Any:
        drawn, read = jax.device_get(drawn), self._trainer.task.read
        assert read is not None

        @functools.cache
        def read_rows(start: int | None, stop: int | None) -> list[np.ndarray]:
            rows = jax.tree.map(lambda leaf: np.concatenate(leaf[:, start:stop]), drawn)
            return [x.reshape(self.period, -1, *x.shape[1:]) for x in jax.tree.leaves(read(rows))]

        shapes, structure = jax.tree.flatten(self._shapes)
        return jax.tree.unflatten(
            structure,
            [
                jax.make_array_from_callback(
                    shape.shape,
                    self._by_rows,
                    lambda index, leaf=leaf: read_rows(index[1].start, index[1].stop)[leaf],  # type: ignore[misc]
                )
                for leaf, shape in enumerate(shapes)
            ],
        )
