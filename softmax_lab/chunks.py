"""The loops over an array's rows in chunks of one static length: `fold` and `map_padded`.

The length need not divide the table, and padding the table would copy it. So a chunk that would run
past the end steps back until it fits, and the rows that it shares with its neighbour are not new.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

State = TypeVar("State")


class Chunk(NamedTuple):
    """The `length` rows from `first` on, among the first `size` rows of a table.

    >>> chunk = Chunk(first=8, length=4, size=10)
    >>> chunk.rows.tolist(), chunk.is_new.tolist()
    ([6, 7, 8, 9], [False, False, True, True])
    """

    first: int | Array
    length: int
    size: Any

    @property
    def start(self) -> int | Array:
        """The first row that is read: `first`, unless the chunk steps back."""
        minimum = min if isinstance(self.first, int) else jnp.minimum
        return minimum(self.first, self.size - self.length)

    @property
    def rows(self) -> Int[Array, " length"]:
        """The numbers of the rows that are read."""
        return self.start + jnp.arange(self.length, dtype=jnp.int32)

    @property
    def is_new(self) -> Bool[Array, " length"]:
        """Which of those rows no earlier chunk has covered."""
        return self.rows >= self.first

    def take(self, table: Array, axis: int = 0) -> Array:
        """The chunk's rows of a table."""
        return rows_of(table, self.start, self.length, axis)

    def put(self, table: Array, rows: Array, axis: int = 0) -> Array:
        """The table with the chunk's rows replaced, whether they are new or not."""
        return lax.dynamic_update_slice_in_dim(
            table, rows.astype(table.dtype), self.start, axis, allow_negative_indices=False
        )

    def add(self, table: Array, rows: Array, axis: int = 0) -> Array:
        """The table with these values added to the chunk's rows."""
        return self.put(table, self.take(table, axis) + rows, axis)


def fold(
    visit: Callable[[State, Chunk], State],
    state: State,
    size: int,
    length: int,
    *,
    reverse: bool = False,
) -> State:
    """`state = visit(state, chunk)` for each chunk of `length` among `size` rows."""
    if length == size:
        return visit(state, Chunk(0, size, size))

    def step(state: State, first: Array) -> tuple[State, None]:
        return visit(state, Chunk(first, length, size)), None

    return lax.scan(step, state, first_rows(size, length), reverse=reverse)[0]


def map_padded(
    function: Callable[[Array], Array], ids: Int[Array, " n"], length: int, *, fill: Any
) -> Array:
    """`function` of at most `length` ids at a time. The last chunk is padded with `fill`."""
    if not jax.export.is_symbolic_dim(ids.size):
        length = min(length, max(1, ids.size))
    count = (ids.size + length - 1) // length
    padded = jnp.pad(ids, (0, count * length - ids.size), constant_values=fill)
    return lax.collapse(lax.map(function, padded.reshape(count, length)), 0, 2)[: ids.size]


def first_rows(size: int, length: int) -> Int[Array, " chunks"]:
    """The `first` of each chunk of a table."""
    return jnp.arange(0, size, length, dtype=jnp.int32)


def rows_of(table: Array, start: int | Array, count: int, axis: int = 0) -> Array:
    """`table[start : start + count]`, where `start` may be traced."""
    return lax.dynamic_slice_in_dim(table, start, count, axis, allow_negative_indices=False)
