"""The keys and values that a causal transformer keeps of the tokens that it has read."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.layers import KeysAndValues


class Cache(NamedTuple):
    """Each layer's keys and values for the first `filled` tokens, as many in every row.

    Rows of unequal length are padded on the left, each with `padding` tokens that nothing sees.
    """

    filled: Integer[Array, " batch"]
    positions: Integer[Array, "batch size"]
    layers: tuple[KeysAndValues, ...]
    padding: Integer[Array, " batch"] | None = None


def empty_cache(architecture: Architecture, batch_size: int, size: int) -> Cache:
    """Room for `size` tokens."""
    a = architecture
    zeros = jnp.zeros((batch_size, size, a.kv_heads, a.head_dim), a.dtype)
    positions = jnp.zeros((batch_size, size), jnp.int32)
    layer = [zeros, zeros]
    if (scheme := a.position_scheme).read:

        def features(key: Array) -> Array:
            params = {
                n: x
                for init in (scheme.init, scheme.layer_init)
                if init
                for n, x in init(key).items()
            }
            return scheme.read(params, jnp.zeros((batch_size, size, a.width)))  # type: ignore[misc]

        shape = jax.eval_shape(features, jax.random.key(0)).shape
        layer.append(jnp.zeros(shape, jnp.promote_types(a.dtype, "f")))
    return Cache(jnp.zeros(batch_size, jnp.int32), positions, (tuple(layer),) * a.layers)


def append(cached: Any, new: Any, start: Array) -> Any:
    """The cached arrays, with the new ones written along their second axis from `start`."""
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
    return jax.tree.map(write, cached, new)
