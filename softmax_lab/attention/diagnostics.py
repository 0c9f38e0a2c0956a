"""Measures of how close attention is to argmax: the four steps of the argument for √d."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from softmax_lab.attention import scoring
from softmax_lab.attention.dot_product import on_operands
from softmax_lab.attention.normalizers import entropy, softmax
from softmax_lab.attention.visibility import Numbers, Window
from softmax_lab.variants import Variant


def diagnose(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: Numbers | None = None,
    bias: Numbers | None = None,
    causal: bool = False,
    window: Window | None = None,
    segment_ids: Numbers | None = None,
    key_lengths: Numbers | None = None,
    query_offset: Numbers | None = None,
    alibi_slopes: Numbers | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    implementation: str | None = None,
) -> dict[str, Float[Array, "batch heads queries"]]:
    """Five numbers for each query, over the keys that it sees; all are 0 if it sees none.

    The arguments are those of `weights`, and like it this builds every score at once.

    Returns:
        `score_variance` and `score_range`; the `max_weight` and `entropy` of the weights; and
        `softmax_jacobian_norm`, the Frobenius norm of diag(p) − ppᵀ at p = softmax(scores).

    >>> q = k = jnp.zeros((1, 2, 1, 8))
    >>> diagnose(q, k, causal=True)["max_weight"].tolist()
    [[[1.0, 0.5]]]
    """
    return on_operands(_measures, (0, 2, 1), v=k, **locals())


def _measures(
    operands: scoring.Operands, normalizer: functools.partial[Array], nans: Array | None
) -> dict[str, Array]:
    queries, visibility, k, _ = operands
    weights = scoring.weights(queries, visibility, k, normalizer)
    scores = scoring.scores_from(scoring.grouped_product(queries.q, k, axis=3), queries, visibility)
    where = jnp.broadcast_to(visibility.where(), scores.shape)
    n = jnp.maximum(where.sum(-1, keepdims=True), 1)
    # Distances below the largest score keep their digits, whatever the level of the row.
    highest = scores.max(-1, keepdims=True, where=where, initial=-jnp.inf)
    gaps = jnp.where(where, highest - scores, 0)
    deviations = jnp.where(where, gaps - gaps.sum(-1, keepdims=True) / n, 0)
    measures = {
        "score_variance": jnp.sum(deviations**2 / n, -1),
        "score_range": gaps.max(-1),
        "max_weight": weights.max(-1),
        "entropy": entropy(weights),
        "softmax_jacobian_norm": _jacobian_norm(softmax(scores, where=where)),
    }
    return {name: x if nans is None else x + nans[..., 0] for name, x in measures.items()}


def _jacobian_norm(p: Array) -> Array:
    """Row i of the Jacobian has squared norm p_i² ((1 − p_i)² + Σ_{j≠i} p_j²)."""
    square = jnp.sum(p**2 * (_sum_of_others(p) ** 2 + _sum_of_others(p**2)), -1)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _sum_of_others(x: Array) -> Array:
    """Σ_{j≠i} x_j. Taking the largest entry from the total would round the rest away."""
    largest = jnp.arange(x.shape[-1]) == x.argmax(-1, keepdims=True)
    rest = x.sum(-1, keepdims=True, where=~largest)
    return jnp.where(largest, rest, x.sum(-1, keepdims=True) - x)
