"""Runs a search whose length depends on the data on a few tokens at a time, on their own device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from softmax_lab.heads.kernels.sharding import Placement

Work = Callable[[Any, Any, Array], Any]
"""`(shared, per_token, number) -> results`. `number` tells the calls apart, to vary their noise."""


def on_each_device(
    function: Work, shared: Any, per_token: Any, tile: int, placement: Placement
) -> Any:
    """`in_tiles` on each device's own tokens, so that no device waits for another's loops."""
    tokens = _count(per_token)
    if not placement.tokens:
        return in_tiles(function, shared, per_token, tile)
    parts, by_token = placement.parts(placement.tokens), PartitionSpec(placement.tokens)

    def on_device(shared: Any, per_token: Any) -> Any:
        def numbered(shared: Any, per_token: Any, number: Array) -> Any:
            return function(shared, per_token, number * parts + lax.axis_index(placement.tokens))

        return in_tiles(numbered, shared, per_token, tile)

    results = placement.shard_map(on_device, (PartitionSpec(), by_token), by_token)(
        shared, _padded(per_token, -tokens % parts)
    )
    return jax.tree.map(lambda values: values[:tokens], results)


def in_tiles(function: Work, shared: Any, per_token: Any, tile: int) -> Any:
    """`function` on at most `tile` tokens at a time. Its results have an entry for each token."""
    tokens = _count(per_token)
    if isinstance(tokens, int) and tokens <= tile:
        return function(shared, per_token, jnp.int32(0))
    tiles = (tokens + tile - 1) // tile
    tile = -(-tokens // tiles) if isinstance(tokens, int) else tile

    # A tile takes every so many tokens, so that it has some from each device of a split batch.
    def split(values: Array) -> Array:
        return values.reshape(tile, tiles, *values.shape[1:]).swapaxes(0, 1)

    inputs = jax.tree.map(split, _padded(per_token, tiles * tile - tokens)), jnp.arange(tiles)
    results = lax.map(lambda own: function(shared, *own), inputs)
    return jax.tree.map(lambda values: lax.collapse(values.swapaxes(0, 1), 0, 2)[:tokens], results)


def _count(per_token: Any) -> Any:
    return jax.tree.leaves(per_token)[0].shape[0]


def _padded(per_token: Any, extra: Any) -> Any:
    """Repeats the last token. A zero vector could have a flat distribution, which is slow."""

    def pad(values: Array) -> Array:
        return jnp.concatenate([values, jnp.broadcast_to(values[-1], (extra, *values.shape[1:]))])

    return per_token if isinstance(extra, int) and not extra else jax.tree.map(pad, per_token)
