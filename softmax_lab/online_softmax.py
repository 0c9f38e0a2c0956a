"""The running log-sum-exp (Milakov and Gimelshein, 2018, https://arxiv.org/abs/1805.02867).

`log Σ exp z = m + log Σ exp(z − m)` for any m. With m the largest score so far, no exponential
overflows, and the sum can be taken a part of the scores at a time. The two terms are kept apart,
since a large m would round the other away. No result depends on m, so autodiff takes it for a
constant.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def lowest(like: Array) -> Array:
    """The peak m before any score. It is finite, so that `z − m` is never NaN."""
    return jnp.full_like(like, jnp.finfo(like.dtype).min)


def peak_of(scores: Array, axis: Any, *, keepdims: bool = False) -> Array:
    """The largest score along an axis, as a constant. It is finite even if all scores are −∞."""
    return lax.stop_gradient(scores).max(
        axis, initial=jnp.finfo(scores.dtype).min, keepdims=keepdims
    )


def raised(peak: Array, other: Array) -> tuple[Array, Array]:
    """The higher of two peaks, and the factor that makes a sum relative to `peak` relative to it.

    >>> peak, decay = raised(jnp.log(2.0), jnp.log(8.0))
    >>> print(f"{jnp.exp(peak):.2f} {decay:.2f}")
    8.00 0.25
    """
    higher = jnp.maximum(peak, other)
    return higher, jnp.exp(peak - higher)


def log_total(total: Array) -> Array:
    """`log Σ exp(z − m)`, or 0 if every score is −∞, so that each log-probability is then −∞."""
    return jnp.log(jnp.where(total == 0, 1, total))


def log_prob(target: Array, others: Array) -> Array:
    """log p(y), from `z_y − m` and from `Σ exp(z − m)` over the words other than y.

    For a likely target it is `−log(1 + Σ_others exp(z − z_y))`, which keeps its digits near 0.
    """
    likely = target > -1
    surprisal = jnp.log1p(others * jnp.exp(-jnp.where(likely, target, 0)))
    return jnp.where(likely, -surprisal, target - log_total(others + jnp.exp(target)))
