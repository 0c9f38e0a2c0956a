"""From queries and keys to scores: who sees whom, the scaling, and the product."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer

from softmax_lab.errors import require

Pairwise = Bool[Array, "#batch #heads #queries keys"]


def checked(
    q: ArrayLike, k: ArrayLike, mask: ArrayLike | None, bias: ArrayLike | None
) -> tuple[Array, Array, Array | None, Array | None]:
    """The inputs as arrays: q and k of one type, and the mask and bias with four axes."""
    q, k = (jnp.asarray(x, jnp.result_type(q, k, float)) for x in (q, k))
    require(
        q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0] and q.shape[2:] == k.shape[2:],
        "q and k must be [batch, length, heads, dim] and differ at most in length; "
        f"their shapes are {q.shape} and {k.shape}.",
    )
    require(k.shape[1] > 0, "k must hold at least one key; hide unwanted keys with the mask.")
    require(
        mask is None or jnp.result_type(mask) == jnp.bool_,
        "The mask must be boolean, True where a query sees a key. For 0s and 1s pass mask != 0.",
    )
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return q, k, _four_axes("mask", mask, shape), _four_axes("bias", bias, shape)


def visibility(
    mask: Array | None, causal: bool, rows: Integer[Array, " rows"], queries: int, keys: int
) -> Array:
    """Which keys these rows see. When causal, the last of all the queries is at the last key."""
    where = jnp.ones((1, 1, 1, keys), bool)
    if causal:
        where &= jnp.arange(keys) <= rows[:, None] + (keys - queries)
    return where if mask is None else where & mask


def count(where: Pairwise) -> Integer[Array, "#batch #queries #heads 1"]:
    """Each query's n, laid out like the queries."""
    return where.sum(-1, keepdims=True, dtype=jnp.int32).swapaxes(1, 2)


def scale(scaling: Callable[..., Any], q: Array, k: Array, visible: Array) -> tuple[Array, Array]:
    """Applies a scaling in at least float32, and rounds once."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    if "key" not in inspect.signature(scaling).parameters:
        return scaling(q.astype(wide), visible).astype(q.dtype), k
    query, key = scaling(q.astype(wide), visible, key=k.astype(wide))
    return query.astype(q.dtype), key.astype(k.dtype)


def product(
    q: Array, k: Array, bias: Array | None, precision: Any = None
) -> Float[Array, "batch heads queries keys"]:
    """q·k + bias, in at least float32."""
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision=precision, preferred_element_type=wide)
    return scores if bias is None else scores + bias.astype(wide)


def masked_scores(
    q: ArrayLike,
    k: ArrayLike,
    scaling: Callable[..., Any],
    mask: ArrayLike | None,
    bias: ArrayLike | None,
    causal: bool,
) -> tuple[Array, Array]:
    """Every score at once, and which of them count."""
    q, k, mask, bias = checked(q, k, mask, bias)
    where = visibility(mask, causal, jnp.arange(q.shape[1]), q.shape[1], k.shape[1])
    scores = product(*scale(scaling, q, k, count(where)), bias)
    return scores, jnp.broadcast_to(where, scores.shape)


def _four_axes(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    require(
        array.ndim == 4 and all(n in (1, m) for n, m in zip(array.shape, shape, strict=True)),
        f"The {name} must broadcast to [batch, heads, queries, keys] = {shape}; "
        f"its shape is {jnp.shape(value)}.",
    )
    return array
