"""Attention by whole rows of weights: any normaliser, with JAX's own derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.attention import normalizers, scoring, strips
from softmax_lab.attention.visibility import Visibility

Dropout = Callable[[Array, Array | None], Array]
"""`(weights, first_row) -> weights`. The row is None if the weights are all that there are."""


def attend(
    operands: scoring.Operands,
    normalizer: functools.partial[Array],
    *,
    dropout: Dropout | None = None,
    precision: Any = None,
    staged: bool = True,
    with_lse: bool = False,
) -> Float[Array, "batch heads queries value_dim"]:
    """weights · v, in at least float32. Without `staged` it is slower, and quicker to trace.

    `with_lse` adds each row's log-sum-exp as a last column.
    """
    (batch, heads, queries, _), keys = operands.queries.q.shape, operands.k.shape[2]

    def strip(per_query: tuple[Any, Array], visibility: Visibility, per_key: Any) -> Array:
        (these, rows), (k, v) = per_query, per_key
        p = scoring.weights(these, visibility, k, normalizer, precision)
        if dropout is not None:
            p = dropout(p, None if strips.fits_whole(queries, keys) else rows[0, 0, 0, 0])
        output = scoring.grouped_product(p.astype(v.dtype), v, precision)
        if not with_lse:
            return output
        lse = scoring.log_sum_exp(these, visibility, k, normalizer, precision)
        return jnp.concat([output, lse], axis=-1)

    rows = jnp.arange(queries).reshape(1, 1, queries, 1)
    # A user's normaliser may count on whole rows, as one that keeps the top k does. Dropout in one
    # piece draws what Flax's own would.
    staged = staged and normalizer.func in normalizers.BUILT_IN and dropout is None
    arguments = strip, (operands.queries, rows), operands.visibility, (operands.k, operands.v)
    in_strips = functools.partial(strips.map_strips, *arguments, staged=staged)
    size = strips.size_on_accelerator(batch, heads, queries, keys)
    if not staged or size == strips.STRIP or operands.visibility.left is not None:
        return in_strips()
    return jax.lax.platform_dependent(cpu=in_strips, default=lambda: in_strips(size=size))
