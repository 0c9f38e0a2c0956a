"""Each token's products with a short list of rows of its own, such as the nodes on its path.

The first `top` rows are in most lists, so one matrix product scores them for all tokens. The other
rows are gathered. A CPU visits only the entries that name one, in a loop whose length depends on
the data. An accelerator would wait for the host at each turn of that, so it takes the padding too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from softmax_lab import optim
from softmax_lab.heads.kernels import routing, tiling
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.precision import linear, precise
from softmax_lab.heads.kernels.routing import take
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.optim.rows import distinct_ids

Lists = Int[Array, "tokens m"]
"""Each token's rows, padded with -1."""
PerEntry = Float[Array, "tokens m"]
Grads = tuple[Array, Array, Array]
"""By the features, the table and the bias."""


class Sizes(NamedTuple):
    """The number of `top` rows, and a bound on that of the `distinct` rows, counting those."""

    top: int
    distinct: Any


def products(block: LogitBlock, rows: Lists, sizes: Sizes) -> PerEntry:
    """`features[t]·table[r] + bias[r]` for each `r = rows[t, j]`, and 0 where that is negative."""
    return _products(*varying_alike((block, rows)), sizes)


def sparse_gradients(
    block: LogitBlock, rows: Lists, sizes: Sizes, cotangent: PerEntry
) -> tuple[Array, optim.RowGrad, optim.RowGrad]:
    """The gradients of `products` in the features, the table and the bias."""
    size, (block, rows, cotangent) = len(block.table), varying_alike((block, rows, cotangent))
    ids, slots = distinct_ids(jnp.where(rows < 0, size, rows).ravel(), size)
    ids = jnp.pad(ids, (0, sizes.top), constant_values=size)[: sizes.distinct]
    by_features, *by_rows = _gradients(block, rows, sizes.top, cotangent, ids, slots)
    by_table, by_bias = (optim.RowGrad(ids, grad, size, distinct=True) for grad in by_rows)
    return by_features, by_table, by_bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _products(block: LogitBlock, rows: Lists, sizes: Sizes) -> PerEntry:
    top_table, top_bias = _top(block, sizes.top)
    top_logits = linear(block.features, top_table) + top_bias
    lower_rows = jnp.where(rows < sizes.top, -1, rows)
    lower = tiling.by_platform(lambda platform: _gathered_products(platform, block, lower_rows))
    return jax.vmap(take)(top_logits, rows).astype(lower.dtype) + lower


def _forward(
    block: LogitBlock, rows: Lists, sizes: Sizes
) -> tuple[PerEntry, tuple[LogitBlock, Lists]]:
    return _products(block, rows, sizes), (block, rows)


def _backward(
    sizes: Sizes, inputs: tuple[LogitBlock, Lists], cotangent: PerEntry
) -> tuple[LogitBlock, None]:
    block, rows = inputs
    if block.table.dtype == precise(block.table):
        ids = jnp.arange(len(block.table))
        by_features, *grads = _gradients(block, rows, sizes.top, cotangent, ids, rows)
    else:
        # Summing in float32 would take a copy of the whole table, so sum only the distinct rows.
        by_features, *sparse = sparse_gradients(block, rows, sizes, cotangent)
        grads = [
            routing.put(jnp.zeros_like(like), grad.ids, grad.rows.astype(like.dtype))
            for grad, like in zip(sparse, jax.tree.leaves((block.table, block.bias)), strict=True)
        ]
    by_block = LogitBlock(by_features, grads[0], grads[1])
    return jax.tree.map(lambda grad, like: grad.astype(like.dtype), by_block, block), None


_products.defvjp(_forward, _backward)


def _top(block: LogitBlock, top: int) -> tuple[Array, Array]:
    # Without the barrier XLA may read these rows after the update's write, and copy the table.
    return lax.optimization_barrier(jax.tree.map(lambda x: x[:top], (block.table, block.bias)))


def _gradients(
    block: LogitBlock, rows: Lists, top: int, cotangent: PerEntry, ids: Array, slots: Array
) -> Grads:
    """Sums the gradient of row `rows[t, j]` in slot `slots[t, j]`. Slot i is for row `ids[i]`."""
    features = block.features
    lower_rows, slots = (jnp.where(rows < top, -1, x.reshape(rows.shape)) for x in (rows, slots))
    by_features, by_table, by_bias = tiling.by_platform(
        lambda platform: _gathered_gradients(
            platform, block, lower_rows, cotangent, slots, ids.size
        )
    )
    by_logits = jax.vmap(_add)(jnp.zeros((rows.shape[0], top), features.dtype), rows, cotangent)
    by_features += by_logits @ _top(block, top)[0].astype(features.dtype)
    # The ids rise, so any top row is in one of the first slots.
    by_logits = take(by_logits.T, ids[:top])
    by_table = by_table.at[:top].add(by_logits @ features)
    return by_features, by_table, by_bias.at[:top].add(by_logits.sum(axis=1))


def _gathered_products(platform: tiling.Platform, block: LogitBlock, rows: Lists) -> PerEntry:
    def logits(features: Array, own: Array) -> Array:
        assert block.bias is not None
        values = jnp.sum(features * take(block.table, own), axis=-1) + take(block.bias, own)
        return values.astype(features.dtype)

    if _takes_padding(platform, rows):
        groups = lax.map(lambda own: logits(block.features[:, None], own), _groups(platform, rows))
        return jnp.moveaxis(groups, 0, 1).reshape(rows.shape[0], -1)[:, : rows.shape[1]]

    def visit(entries: Array, tokens: Array, own: Array, values: Array) -> Array:
        return routing.put(values, entries, logits(take(block.features, tokens), own))

    zeros = jnp.zeros_like(rows, block.features.dtype).ravel()
    return _for_entries(platform, rows, visit, zeros).reshape(rows.shape)


def _gathered_gradients(
    platform: tiling.Platform,
    block: LogitBlock,
    rows: Lists,
    cotangent: PerEntry,
    slots: Lists,
    size: Any,
) -> Grads:
    features = block.features

    def add_group(grads: Grads, group: tuple[Array, Array, Array]) -> tuple[Grads, None]:
        (by_features, by_table, by_bias), (own, by_logits, places) = grads, group
        vectors = take(block.table, own).astype(features.dtype)
        return (
            by_features + jnp.sum(by_logits[..., None] * vectors, axis=1),
            _add(by_table, places, by_logits[..., None] * features[:, None]),
            _add(by_bias, places, by_logits),
        ), None

    def add_entries(entries: Array, tokens: Array, own: Array, grads: Grads) -> Grads:
        by_features, by_table, by_bias = grads
        by_logits, places = take(cotangent.ravel(), entries), take(slots.ravel(), entries, fill=-1)
        return (
            _add(by_features, tokens, by_logits[:, None] * take(block.table, own)),
            _add(by_table, places, by_logits[:, None] * take(features, tokens)),
            _add(by_bias, places, by_logits),
        )

    like = functools.partial(jnp.zeros_like, features)
    zeros = like(), like(shape=(size, features.shape[1])), like(shape=(size,))
    if _takes_padding(platform, rows):
        groups = (
            _groups(platform, rows),
            _groups(platform, cotangent, fill=0),
            _groups(platform, slots),
        )
        return lax.scan(add_group, zeros, groups)[0]
    return _for_entries(platform, rows, add_entries, zeros)


def _takes_padding(platform: tiling.Platform, rows: Lists) -> bool:
    return platform.static_loops or jax.export.is_symbolic_dim(rows.size)


def _groups(platform: tiling.Platform, values: Array, fill: int = -1) -> Array:
    """`[groups, tokens, columns]`. Each group has every token, so a split batch stays split."""
    tokens, length = values.shape
    groups = max(1, length)
    if not jax.export.is_symbolic_dim(tokens):
        groups = min(groups, max(1, math.ceil(values.size / platform.path_nodes)))
    padded = jnp.pad(values, [(0, 0), (0, -length % groups)], constant_values=fill)
    return jnp.moveaxis(padded.reshape(tokens, groups, -(-length // groups)), 1, 0)


def _for_entries(
    platform: tiling.Platform, rows: Lists, visit: Callable[..., Any], state: Any
) -> Any:
    """Folds `visit(entries, their tokens, their rows, state)` over tiles that skip the padding."""

    def body(entries: Array, state: Any) -> Any:
        return visit(entries, entries // rows.shape[1], take(rows.ravel(), entries), state)

    return routing.for_tiles(routing.where(rows.ravel() >= 0), platform.path_nodes, body, state)


def _add(values: Array, places: Array, terms: Array) -> Array:
    """Adds each term at its place, unless that is negative or past the end."""
    terms = terms.astype(values.dtype)
    return values.at[places].add(terms, mode="drop", wrap_negative_indices=False)
