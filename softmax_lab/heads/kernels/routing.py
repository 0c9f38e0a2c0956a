"""The tile router: a loop over only those items that need work, with static shapes.

The loop's length depends on the data, so nothing is dropped and at most one tile is partly empty.
Such a loop has no reverse-mode derivative: call it from the rules of a `jax.custom_vjp`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from softmax_lab.chunks import rows_of


class Route(NamedTuple):
    """The `count` items to visit, in order. The rest of `order` is one past the last item."""

    order: Int[Array, " items"]
    count: Any


def where(wanted: Bool[Array, " items"]) -> Route:
    """Visits the wanted items."""
    (items,) = wanted.shape
    places = jnp.where(wanted, jnp.cumsum(wanted) - 1, items)
    order = put(jnp.full(items, items, jnp.int32), places, jnp.arange(items, dtype=jnp.int32))
    return Route(order, wanted.sum(dtype=jnp.int32))


def by_key(keys: Int[Array, " items"]) -> Route:
    """Visits items by rising key, so that a tile holds few distinct keys. Skips negative keys."""
    order = jnp.argsort(keys.astype(jnp.uint32)).astype(jnp.int32)
    count = jnp.sum(keys >= 0, dtype=jnp.int32)
    return Route(jnp.where(keys[order] < 0, keys.shape[0], order), count)


@jax.custom_batching.custom_vmap
def largest_in_batch(count: Int[Array, ""]) -> Int[Array, ""]:
    """`count` or, under `vmap`, the largest in the batch.

    A loop or a branch that depends on it then stays one, where `vmap` would run every alternative.
    """
    return count


@largest_in_batch.def_vmap
def _largest(size: int, batched: Any, counts: Array) -> tuple[Array, bool]:
    return largest_in_batch(counts.max()), False


def for_tiles(route: Route, size: int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """Folds `body(items, state)` over tiles of `size` items. Read with `take`, write with `put`."""
    (items,) = route.order.shape
    if isinstance(items, int) and size >= items:
        return body(route.order, state)
    order = jnp.pad(route.order, (0, size), constant_values=items)
    trips = (largest_in_batch(route.count) + size - 1) // size
    return lax.fori_loop(
        0, trips, lambda i, state: body(rows_of(order, i * size, size), state), state
    )


def take(values: Array, items: Array, *, fill: Any = 0) -> Array:
    """A tile's rows of `values`, with `fill` in its empty places."""
    return values.at[items].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def put(values: Array, items: Array, rows: Array) -> Array:
    """`values` with a tile's rows replaced."""
    return values.at[items].set(rows.astype(values.dtype), mode="drop", wrap_negative_indices=False)
