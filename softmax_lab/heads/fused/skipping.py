"""Leaves the masked tokens out, with static shapes. No live token is ever dropped.

The live tokens are moved to the front. A loop over tiles of tokens then passes over each empty one,
and a schedule that takes all tokens together is compiled for a few capacities. On an accelerator
either choice is a host–device synchronisation, so `sizes` asks for it only where the work is large.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.kernels import routing

State = TypeVar("State")
Items = Int[Array, " size"] | Chunk | None
"""A tile's tokens: their places, padded with the number of tokens; a run of them; or all."""


class Tiles(NamedTuple):
    """Tiles of `size` tokens. With `skip`, the empty ones cost nothing."""

    items: Int[Array, "tiles size"] | None
    size: Any
    tokens: Any
    skip: bool = False


def tiles_of(softmax: Softmax, size: Any, *, capacity: Any = None, skip: bool = False) -> Tiles:
    """Tiles that hold the first `capacity` live tokens, or all of them."""
    tokens = softmax.tokens
    if size == tokens:
        return Tiles(None, size, tokens)
    count = ((tokens if capacity is None else capacity) + size - 1) // size
    return Tiles(live_first(softmax, count * size)[0].reshape(count, size), size, tokens, skip)


def live_first(softmax: Softmax, length: Any) -> tuple[Array, Callable[[Array], Array]]:
    """`length` places that begin with the live tokens', and the inverse of `take` at them."""
    live = softmax.targets >= 0
    order = jnp.pad(
        routing.where(live).order,
        (0, jax.core.max_dim(length - softmax.tokens, 0)),
        constant_values=softmax.tokens,
    )
    places = jnp.where(live, jnp.cumsum(live) - 1, length)
    return order[:length], lambda values: routing.take(values, places)


def with_small_tiles(tiles: Tiles, size: int, count: int) -> list[Tiles]:
    """Moves the last live tokens into `count` smaller tiles, if they fit."""
    if tiles.items is None:
        return [tiles]
    live = jnp.sum(tiles.items < tiles.tokens)
    kept = jnp.maximum(live - count * size + tiles.size - 1, 0) // tiles.size
    usual = jnp.where(jnp.arange(tiles.items.shape[0])[:, None] < kept, tiles.items, tiles.tokens)
    places = kept * tiles.size + jnp.arange(count * size).reshape(count, size)
    order = jnp.pad(tiles.items.ravel(), (0, 1), constant_values=tiles.tokens)
    small = order.at[places].get(mode="clip")
    return [tiles._replace(items=usual), tiles._replace(items=small, size=size)]


def for_tiles(visit: Callable[[State, Items], State], state: State, tiles: Tiles) -> State:
    """Folds `visit(state, items)` over the tiles. Read with `take`, and write with `put`."""
    if tiles.items is None:
        return visit(state, None)

    def turn(state: State, items: Array) -> tuple[State, None]:
        if not tiles.skip:
            return visit(state, items), None
        return only_if(items[0] < tiles.tokens, visit, state, items), None

    return lax.scan(turn, state, tiles.items)[0]


def only_if(
    is_live: Array, visit: Callable[[State, Any], State], state: State, items: Any
) -> State:
    """`visit(state, items)`, unless the tile is empty."""
    choice = routing.largest_in_batch(is_live.astype(jnp.int32))
    return lax.switch(choice, [lambda state: state, lambda state: visit(state, items)], state)


def least_capacity(
    softmaxes: Sequence[Softmax], capacities: Sequence[Sequence[int]]
) -> Int[Array, ""]:
    """The index of the first capacities, one for each softmax, that hold all their live tokens."""
    counts = jnp.stack([jnp.sum(softmax.targets >= 0, dtype=jnp.int32) for softmax in softmaxes])
    too_small = jnp.any(counts > jnp.array(capacities), axis=1).sum(dtype=jnp.int32)
    return routing.largest_in_batch(too_small)


def at_capacity(
    function: Callable[..., State], softmaxes: Sequence[Softmax], capacities: Sequence[Any]
) -> State:
    """`function(*capacities[i])`, for the least that suffice."""
    if len(capacities) == 1:
        return function(*capacities[0])
    branches = [lambda own=own: function(*own) for own in capacities]
    return lax.switch(least_capacity(softmaxes, capacities), branches)


def take(values: Any, items: Items) -> Any:
    """A tile's rows of each array in a pytree."""
    if isinstance(items, Chunk):
        return jax.tree.map(items.take, values)
    return values if items is None else jax.tree.map(lambda x: routing.take(x, items), values)


def put(values: Any, items: Items, rows: Any) -> Any:
    """A pytree of arrays with a tile's rows replaced."""
    if isinstance(items, Chunk):
        return jax.tree.map(items.put, values, rows)
    if items is None:
        return jax.tree.map(lambda old, new: new.astype(old.dtype), values, rows)
    return jax.tree.map(lambda old, new: routing.put(old, items, new), values, rows)
