"""Scalings: what multiplies the score q·k.

A scaling is `(query, visible) -> query`, where `visible` counts the keys that each query can see.
It acts before the product, so a fused kernel still applies. One that also changes the keys is
`(query, visible, key) -> (query, key)`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Real

from softmax_lab.errors import require
from softmax_lab.variants import Registry

Query = Float[Array, "*batch queries heads dim"]
Key = Float[Array, "*batch keys heads dim"]
Visible = Integer[ArrayLike, "..."]
"""Broadcasts against `[batch, queries, heads, 1]`."""
PerHead = Real[ArrayLike, "..."] | tuple[float | int, ...]
"""A number, or one for each head. Our transformer learns an option that has this annotation."""


def none(query: Query, visible: Visible) -> Query:
    """Leaves q·k as it is, so that its variance grows with d."""
    return query


def sqrt_d(query: Query, visible: Visible) -> Query:
    """Scales scores by 1 / √d, which gives them variance 1 (Vaswani et al., 2017)."""
    return query / math.sqrt(query.shape[-1])


def mup(query: Query, visible: Visible) -> Query:
    """Scales scores by 1 / d, for queries and keys that training aligns (Yang et al., 2022)."""
    return query / query.shape[-1]


def log_n(query: Query, visible: Visible) -> Query:
    """Scales scores by ln(n) / √d, so one key can outweigh n others (Chiang and Cholak, 2022)."""
    return sqrt_d(query, visible) * _log(visible, query)


def entropy_invariant(query: Query, visible: Visible, *, base: int = 512) -> Query:
    """Scales scores by log_base(n) / √d, holding attention entropy steady as n grows (Su, 2021).

    Equal to `sqrt_d` where a query sees `base` keys.
    """
    require(base >= 2, f"entropy_invariant's base must be at least 2, not {base}.")
    return log_n(query, visible) / math.log(base)


def clipped_log_n(query: Query, visible: Visible, *, train_length: int = 512) -> Query:
    """Scales scores by max(1, ln n / ln train_length) / √d, as Qwen does.

    Equal to `sqrt_d` up to `train_length` keys, so a trained model needs no retraining.
    """
    require(
        train_length >= 2, f"clipped_log_n's train_length must be at least 2, not {train_length}."
    )
    return sqrt_d(query, visible) * jnp.maximum(1, _log(visible, query) / math.log(train_length))


def ssmax(query: Query, visible: Visible, *, s: PerHead = 1.0) -> Query:
    """Scales scores by s · ln(n) / √d, with s learnt for each head (Scalable-Softmax, 2025)."""
    return log_n(query, visible) * per_head(s, query, axis=-2, name="ssmax's s")


def yarn(query: Query, visible: Visible, *, factor: float = 4.0) -> Query:
    """Scales scores by (1 + 0.1 ln factor)² / √d: YaRN's temperature for a stretched context."""
    require(factor >= 1, f"yarn's factor must be at least 1, not {factor}.")
    return sqrt_d(query, visible) * (1 + 0.1 * math.log(factor)) ** 2


def cosine(
    query: Query, visible: Visible, key: Key, *, gain: float = 10.0, log_n: bool = False
) -> tuple[Query, Key]:
    """Scores by gain · cos(q, k), times ln n if asked (QK normalisation; Swin v2)."""
    return _unit(query) * (gain * _log(visible, query) if log_n else gain), _unit(key)


def per_head(value: PerHead, like: Array, *, axis: int, name: str) -> Array:
    """The value, shaped to broadcast against an array whose heads lie on a negative `axis`."""
    array = jnp.asarray(value, like.dtype)
    if array.size == 1:
        return array.reshape(())
    require(
        like.ndim >= -axis and array.shape == (like.shape[axis],),
        f"{name} must be a number or have one entry for each head; its shape is {array.shape}.",
    )
    return array.reshape((-1,) + (1,) * (-axis - 1))


def _log(visible: Visible, like: Array) -> Array:
    """ln max(n, 1), taken in at least float32: bfloat16 cannot count past 256."""
    counts = jnp.maximum(visible, 1).astype(jnp.promote_types(like.dtype, jnp.float32))
    return jnp.log(counts).astype(like.dtype)


def _unit(vectors: Array) -> Array:
    wide = vectors.astype(jnp.promote_types(vectors.dtype, jnp.float32))
    return (wide * jax.lax.rsqrt(jnp.sum(wide**2, -1, keepdims=True) + 1e-12)).astype(vectors.dtype)


SCALINGS: Registry[Any] = Registry(
    "scaling",
    {
        "none": none,
        "sqrt_d": sqrt_d,
        "mup": mup,
        "log_n": log_n,
        "entropy_invariant": entropy_invariant,
        "clipped_log_n": clipped_log_n,
        "ssmax": ssmax,
        "yarn": yarn,
        "cosine": cosine,
    },
)
