"""Measures of how close attention is to argmax: the four steps of the argument for √d."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from softmax_lab.attention.normalizers import NORMALIZERS, entropy, softmax
from softmax_lab.attention.scalings import SCALINGS
from softmax_lab.attention.scoring import masked_scores
from softmax_lab.variants import Variant


def diagnose(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
) -> dict[str, Float[Array, "batch heads queries"]]:
    """Five numbers for each query, over the keys that it sees; all are 0 if it sees none.

    The arguments are those of `weights`, and like it this builds every score at once.

    Returns:
        `score_variance` and `score_range`; the `max_weight` and `entropy` of the weights; and
        `softmax_jacobian_norm`, the Frobenius norm of diag(p) − ppᵀ at p = softmax(scores).
    """
    scores, where = masked_scores(q, k, SCALINGS.bind(scaling), mask, bias, causal)
    weights = NORMALIZERS.bind(normalizer)(scores, where=where)
    visible = jnp.maximum(where.sum(-1), 1)
    mean = scores.sum(-1, where=where) / visible
    highest = scores.max(-1, where=where, initial=-jnp.inf)
    lowest = scores.min(-1, where=where, initial=jnp.inf)
    return {
        "score_variance": jnp.sum((scores - mean[..., None]) ** 2, -1, where=where) / visible,
        "score_range": jnp.maximum(highest - lowest, 0),
        "max_weight": weights.max(-1),
        "entropy": entropy(weights),
        "softmax_jacobian_norm": _jacobian_norm(softmax(scores, where=where)),
    }


def _jacobian_norm(p: Array) -> Array:
    """Row i of the Jacobian has squared norm p_i² ((1 − p_i)² + Σ_{j≠i} p_j²)."""
    return jnp.sqrt(jnp.sum(p**2 * (_sum_of_others(p) ** 2 + _sum_of_others(p**2)), -1))


def _sum_of_others(x: Array) -> Array:
    """Σ_{j≠i} x_j. Taking the largest entry from the total would round the rest away."""
    largest = jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
    rest = x.sum(-1, keepdims=True, where=~largest)
    return jnp.where(largest, rest, x.sum(-1, keepdims=True) - x)
