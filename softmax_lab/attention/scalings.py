"""Scalings: what multiplies the score q·k.

A scaling is `(query, visible) -> query`, where `visible` counts the keys that each query can see.
It acts before the product, so a fused kernel still applies. One that also changes the keys is
`(query, visible, key) -> (query, key)`; the keys may have fewer heads than the queries.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Real

from softmax_lab.errors import require
from softmax_lab.variants import Registry

Query = Float[Array, "*batch queries heads dim"]
Key = Float[Array, "*batch keys key_heads dim"]
Visible = Integer[ArrayLike, "..."]
"""Broadcasts against `[batch, queries, heads, 1]`."""
PerHead = Real[ArrayLike, "..."] | tuple[float | int, ...]
"""A number, or one for each head. Our transformer learns an option that has this annotation."""
PerQuery = float | Real[ArrayLike, "_batch _queries _heads"] | PerHead
"""A number, one for each head, or an array that broadcasts to `[batch, queries, heads]`."""


def none(query: Query, visible: Visible) -> Query:
    """Leaves q·k as it is, so that its variance grows with d."""
    return query


def sqrt_d(query: Query, visible: Visible) -> Query:
    """Scales scores by 1 / √d, which gives them variance 1 (Vaswani et al., 2017).

    Their equation 1: https://arxiv.org/abs/1706.03762.

    >>> sqrt_d(jnp.ones((1, 1, 4)), visible=1).tolist()
    [[[0.5, 0.5, 0.5, 0.5]]]
    """
    return query / math.sqrt(query.shape[-1])


def mup(query: Query, visible: Visible) -> Query:
    """Scales scores by 1 / d, for queries and keys that training aligns (Yang et al., 2022).

    Their definition 4.1: https://arxiv.org/abs/2203.03466.
    """
    return query / query.shape[-1]


def fixed(query: Query, visible: Visible, *, scale: PerQuery = 1.0) -> Query:
    """Scales scores by a given number, like the `scale` of JAX's and PyTorch's attention."""
    return query * _per_query(scale, query, "fixed's scale")


def log_n(query: Query, visible: Visible) -> Query:
    """Scales scores by ln(n) / √d, so one key can outweigh n others (Chiang and Cholak, 2022).

    See https://arxiv.org/abs/2202.12172.

    >>> round(log_n(jnp.ones((1, 1, 1)), visible=100).item(), 3)
    4.605
    """
    return _times(sqrt_d(query, visible), _log(visible, query))


def entropy_invariant(query: Query, visible: Visible, *, base: int = 512) -> Query:
    """Scales scores by log_base(n) / √d, holding attention entropy steady as n grows (Su, 2021).

    Equal to `sqrt_d` where a query sees `base` keys. See https://kexue.fm/archives/8823.
    """
    require(2 <= base < math.inf, f"entropy_invariant's base must be at least 2, not {base}.")
    return log_n(query, visible) / math.log(base)


def clipped_log_n(query: Query, visible: Visible, *, train_length: int = 512) -> Query:
    """Scales scores by max(1, ln n / ln train_length) / √d, as Qwen does.

    Equal to `sqrt_d` up to `train_length` keys, so a trained model needs no retraining. This is
    the "LogN-Scaling" of Bai et al., 2023: https://arxiv.org/abs/2309.16609.
    """
    require(
        train_length >= 2, f"clipped_log_n's train_length must be at least 2, not {train_length}."
    )
    growth = jnp.maximum(1, _log(visible, query) / math.log(train_length))
    return _times(sqrt_d(query, visible), growth)


def ssmax(query: Query, visible: Visible, *, s: PerHead = 1.0) -> Query:
    """Scales scores by s · ln(n) / √d, with s learnt for each head (Scalable-Softmax, 2025).

    Nakanishi, 2025, writes it as n^(s z) / Σ n^(s z): https://arxiv.org/abs/2501.19399.
    """
    return log_n(query, visible) * per_head(s, query, axis=-2, name="ssmax's s")


def adaptive_scalable(
    query: Query,
    visible: Visible,
    *,
    beta: PerQuery = 1.0,
    gamma: PerQuery = 1.0,
    delta: PerQuery = 1.0,
) -> Query:
    """Scales scores by (δ + β · ln(n + 1)^γ) / √d; with `entmax`, this is ASEntmax.

    A model computes β and γ for each query and head, from the layer's input.
    Vasylenko et al., 2026: https://arxiv.org/abs/2506.16640.
    """
    beta = _per_query(beta, query, "adaptive_scalable's beta")
    gamma = _per_query(gamma, query, "adaptive_scalable's gamma")
    delta = _per_query(delta, query, "adaptive_scalable's delta")
    growth = _log(jnp.maximum(visible, 1) + 1, query) ** gamma
    return _times(sqrt_d(query, visible), delta + beta * growth)


def power_n(query: Query, visible: Visible, *, exponent: PerQuery = 0.5) -> Query:
    """Scales scores by n^exponent / √d, for a best key whose lead shrinks as n grows.

    ln n lets one key outweigh n others that trail it by a fixed gap. The top two of n uniform
    scores are only about 1/n apart, and the exponent 1 holds their ratio of weights steady.
    The exponent 0 is `sqrt_d`.

    >>> round(power_n(jnp.ones((1, 1, 1)), visible=100).item(), 3)
    10.0
    """
    exponent = _per_query(exponent, query, "power_n's exponent")
    return _times(sqrt_d(query, visible), jnp.exp(exponent * _log(visible, query)))


def yarn(query: Query, visible: Visible, *, factor: float = 4.0) -> Query:
    """Scales scores by (1 + 0.1 ln factor)² / √d: YaRN's temperature for RoPE scaling.

    Peng et al., 2024, equation 15, give the square root, since they scale both q and k:
    https://arxiv.org/abs/2309.00071.
    """
    require(1 <= factor < math.inf, f"yarn's factor must be finite and at least 1, not {factor}.")
    return sqrt_d(query, visible) * (1 + 0.1 * math.log(factor)) ** 2


def cosine(
    query: Query,
    visible: Visible,
    key: Key,
    *,
    gain: PerQuery = 10.0,
    log_n: bool = False,
    learn_gain: bool = False,
    exponent: PerQuery = 0.0,
) -> tuple[Query, Key]:
    """Scores by gain · cos(q, k), times ln n if asked (QK normalisation; Swin v2).

    An `exponent` multiplies the scores by n^exponent as well, as `power_n` does. With one for each
    head, a head that has ALiBi can keep its gain, and so its balance of content and distance.
    `learn_gain` tells our transformer to learn a gain for each head; other models pass their own.
    Liu et al., 2022, equation 2, where the gain is 1 / τ: https://arxiv.org/abs/2111.09883.
    """
    gain = jnp.asarray(gain)
    if gain.ndim > 1 and gain.shape[-1] == 1 and gain.shape != query.shape[:-1]:
        gain = gain[..., 0]  # It was shaped to multiply the query.
        gain = gain.reshape((1,) * (query.ndim - 1 - gain.ndim) + gain.shape)
    gain = _per_query(gain, query, "cosine's gain")
    if not isinstance(exponent, float | int) or exponent:
        gain *= jnp.exp(_per_query(exponent, query, "cosine's exponent") * _log(visible, query))
    return _times(_unit(query), gain * _log(visible, query) if log_n else gain), _unit(key)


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


def _per_query(value: PerQuery, query: Array, name: str) -> Array:
    """The value, shaped to multiply the query."""
    array = jnp.asarray(value, query.dtype)
    if array.ndim <= 1:
        return per_head(array, query, axis=-2, name=name)
    require(
        array.ndim == query.ndim - 1 and _broadcasts(array.shape, query.shape[:-1]),
        f"{name} must be a number, have one entry for each head, or broadcast to "
        f"[batch, queries, heads] = {query.shape[:-1]}; its shape is {array.shape}.",
    )
    return array[..., None]


def _log(visible: Visible, query: Array) -> Array:
    """ln max(n, 1), taken in at least float32: bfloat16 cannot count past 256."""
    require(
        jnp.shape(visible)[-1:] in ((), (1,)),
        "visible must broadcast to [batch, queries, heads, 1], or it would scale features; "
        f"its shape is {jnp.shape(visible)}.",
    )
    return jnp.log(jnp.maximum(visible, 1).astype(jnp.promote_types(query.dtype, jnp.float32)))


def _times(query: Array, factor: Array) -> Array:
    return (query * factor).astype(query.dtype)


def _unit(vectors: Array) -> Array:
    """x / √(|x|² + 1e-12). A huge vector shrinks first, so that its square stays finite."""
    x = vectors.astype(jnp.promote_types(vectors.dtype, jnp.float32))
    x /= jnp.maximum(1, jnp.abs(jax.lax.stop_gradient(x)).max(-1, keepdims=True) * 2.0**-20)
    return (x * jax.lax.rsqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-12)).astype(vectors.dtype)


def _broadcasts(shape: tuple[Any, ...], to: tuple[Any, ...]) -> bool:
    return all(n in (1, m) for n, m in zip(shape, to, strict=True))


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
        "fixed": fixed,
        "adaptive_scalable": adaptive_scalable,
        "power_n": power_n,
    },
)
