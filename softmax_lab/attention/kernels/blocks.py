"""Which blocks of scores hold a visible pair, and a loop over those blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.attention.visibility import Visibility

CPU_SIDE = 512
"""Queries and keys in a block on a CPU: 1 MB of scores, which stays in a core's cache."""
MIN_CPU_SIDE = 64
"""Narrower products run far below a CPU's peak."""
VECTOR = 16
"""A block's sides are multiples of this, which vector units and tensor cores take whole."""
MAX_LANES = 8
"""Each lane adds to the time for compiling."""
ACCELERATOR_SCORES, MIN_ACCELERATOR_SIDE = 2**24, 256
"""Scores in a block on an accelerator: 64 MB, for products large enough to fill it."""


class BlockShape(NamedTuple):
    """The size of a block, or its start, along each axis of the scores."""

    batch: Any
    heads: Any
    queries: Any
    keys: Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How to go through the scores.

    Attributes:
        block: The size of a block. It has one head, or all of them.
        reads_data: Whether to skip blocks that only the data shows to be hidden. That takes a loop
            of unknown length, for which an accelerator would wait on its host.
        band: Whether each row of blocks is a single block, which starts where its window does.
        lanes: The parts of the heads that each step visits a block of. XLA runs a small product on
            one core of a CPU, so independent ones are what keeps the other cores busy.
    """

    block: BlockShape
    reads_data: bool = False
    band: bool = False
    lanes: int = 1


def for_cpu(shape: BlockShape, key_heads: int, visibility: Visibility) -> Schedule:
    """One head of one sequence at a time, in blocks that fit the cache."""
    width = _window_width(visibility)
    side = CPU_SIDE if width is None else _power_of_two(width // 2, MIN_CPU_SIDE, CPU_SIDE)
    queries, keys = _even(shape.queries, side), _even(shape.keys, side)
    band = False
    if width is not None and visibility.offset is not None and side < CPU_SIDE:
        band, keys = True, min(shape.keys, _whole_vectors(queries + width - 1))
    lanes = max(n for n in range(1, MAX_LANES + 1) if key_heads % n == 0)
    is_small = 2 * queries * keys < CPU_SIDE**2
    return Schedule(BlockShape(1, 1, queries, keys), not band, band, lanes if is_small else 1)


def for_accelerator(shape: BlockShape, visibility: Visibility) -> Schedule:
    """Large blocks that span the batch and the heads, which devices may then split among them."""
    side = int((ACCELERATOR_SCORES / (shape.batch * shape.heads)) ** 0.5)
    # A block on the edge of a triangle or of a window is partly wasted, so it is small beside them.
    if visibility.right is not None:
        side = min(side, shape.keys // 4, (_window_width(visibility) or shape.keys) // 2)
    side = _power_of_two(side, MIN_ACCELERATOR_SIDE, side)
    queries, keys = _even(shape.queries, side), _even(shape.keys, side)
    return Schedule(BlockShape(shape.batch, shape.heads, queries, keys))


def loop(
    visit: Callable[[Any, BlockShape], Any],
    state: Any,
    schedule: Schedule,
    shape: BlockShape,
    visibility: Visibility,
) -> Any:
    """`state = visit(state, start)` for each block that may hold a visible pair.

    The shape is a whole number of blocks. The state's arrays have their heads on axis 1, and each
    lane is given its own part. An array with one head for all must be a sum that starts at zero.
    """
    size, lanes = schedule.block, schedule.lanes
    listed = _in_reach(schedule, shape, visibility)
    starts, count = jnp.asarray(listed), listed.shape[1]
    if count == 0:
        return state
    if schedule.reads_data:
        needed = _for_any_call(_holds_a_pair(size, visibility, listed))
        starts, count = starts[:, jnp.nonzero(needed, size=count)[0]], needed.sum(dtype=jnp.int32)
    heads, visit = shape.heads // lanes, jax.jit(visit)

    def step(index: Any, parts: list[Any]) -> list[Any]:
        turn, item = divmod(jnp.asarray(index, jnp.int32), jnp.maximum(count, 1))
        batch, row, column = starts[:, item]
        return [
            visit(part, BlockShape(batch, lane * heads + turn * size.heads, row, column))
            for lane, part in enumerate(parts)
        ]

    def part(x: Array, lane: int) -> Array:
        return x if x.shape[1] == 1 else jnp.split(x, lanes, 1)[lane]

    def join(x: Array, *parts: Array) -> Array:
        return functools.reduce(jnp.add, parts) if x.shape[1] == 1 else jnp.concatenate(parts, 1)

    parts = [jax.tree.map(functools.partial(part, lane=lane), state) for lane in range(lanes)]
    return jax.tree.map(
        join, state, *jax.lax.fori_loop(0, count * heads // size.heads, step, parts)
    )


def _window_width(visibility: Visibility) -> int | None:
    left, right = visibility.left, visibility.right
    return None if left is None or right is None else left + right + 1


def _power_of_two(size: int, lowest: int, highest: int) -> int:
    return 2 ** int(math.log2(max(lowest, min(size, highest))))


def _even(length: int, side: int) -> int:
    """The size of blocks up to `side` that cover a length with little padding."""
    return min(length, _whole_vectors(math.ceil(length / math.ceil(length / side))))


def _whole_vectors(size: int) -> int:
    return VECTOR * math.ceil(size / VECTOR)


def _in_reach(schedule: Schedule, shape: BlockShape, visibility: Visibility) -> np.ndarray:
    """The first sequence, query and key of each block that causality and the window leave."""
    size, left, right, offset = schedule.block, visibility.left, visibility.right, visibility.offset

    def columns(row: int) -> range:
        if offset is None:
            return range(0, shape.keys, size.keys)
        first = 0 if left is None else max(0, offset + row - left)
        end = shape.keys if right is None else min(shape.keys, offset + row + size.queries + right)
        if schedule.band and first < end:
            first = min(first, shape.keys - size.keys)
            return range(first, first + 1)
        return range(first - first % size.keys, end if first < end else 0, size.keys)

    pairs = [(row, j) for row in range(0, shape.queries, size.queries) for j in columns(row)]
    blocks = [(batch, *pair) for batch in range(0, shape.batch, size.batch) for pair in pairs]
    return np.array(blocks, np.int32).reshape(-1, 3).T


def _holds_a_pair(size: BlockShape, visibility: Visibility, starts: np.ndarray) -> Array:
    """For each listed block, false if one option alone hides all of it."""
    batches, rows, columns = starts // np.array(
        [[size.batch], [size.queries], [size.keys]], np.int32
    )

    def over_block(reduce: Callable[..., Array], x: Array) -> Array:
        sizes = [1 if x.shape[axis] == 1 else size[axis] for axis in (0, 2, 3)]
        split = (-1, sizes[0], x.shape[1], x.shape[2] // sizes[1], sizes[1])
        by_block = reduce(x.reshape(*split, x.shape[3] // sizes[2], sizes[2]), (1, 2, 4, 6))
        index = zip((batches, rows, columns), by_block.shape, strict=True)
        return by_block[tuple(i % blocks for i, blocks in index)]

    lowest, highest = (functools.partial(over_block, reduce) for reduce in (jnp.min, jnp.max))
    needed = jnp.ones(len(rows), bool)
    if visibility.first is not None:
        needed &= lowest(visibility.first) < (columns + 1) * size.keys
    if visibility.end is not None:
        needed &= highest(visibility.end) > columns * size.keys
    if visibility.query_segments is not None and visibility.key_segments is not None:
        needed &= lowest(visibility.query_segments) <= highest(visibility.key_segments)
        needed &= lowest(visibility.key_segments) <= highest(visibility.query_segments)
    if visibility.mask is not None:
        needed &= highest(visibility.mask)
    if visibility.bias is not None:
        needed &= highest(visibility.bias != -jnp.inf)
    return needed


@jax.custom_batching.custom_vmap
def _for_any_call(needed: Array) -> Array:
    """Under `vmap`, the blocks that any call needs. A loop whose length differed among the calls
    would copy its whole state at each step.
    """
    return needed


@_for_any_call.def_vmap
def _(_: int, __: list[bool], needed: Array) -> tuple[Array, bool]:
    return _for_any_call(needed.any(0)), False
