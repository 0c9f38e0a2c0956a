"""Dot-product attention with any scaling and normaliser: fused where it can be, and in blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from softmax_lab.attention import scoring
from softmax_lab.attention.normalizers import NORMALIZERS, softmax
from softmax_lab.attention.scalings import SCALINGS
from softmax_lab.errors import require
from softmax_lab.variants import Variant

QUERY_BLOCK = 128
MAX_WHOLE_SCORES = 512 * 512
"""Above this many scores a head, queries go in blocks that the backward pass computes again."""


def attend(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
) -> Float[Array, "batch queries heads value_dim"]:
    """normalizer(scaling(q)·k + bias) · v. Memory grows with the length, not with its square.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, heads, dim]`.
        v: `[batch, keys, heads, value_dim]`.
        scaling: A call string or a function; see `scaling_names()`.
        normalizer: A call string or a function; see `normalizer_names()`.
        mask: True where a query sees a key; broadcasts to `[batch, heads, queries, keys]`. A query
            that sees no key returns zeros.
        bias: Added to the scores after scaling; broadcasts like the mask.
        causal: Hides later keys. The last query is aligned with the last key.
    """
    return attend_with_dropout(
        q, k, v, scaling=scaling, normalizer=normalizer, mask=mask, bias=bias, causal=causal
    )


def weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
) -> Float[Array, "batch heads queries keys"]:
    """The weights that `attend` gives the values, in at least float32."""
    scores, where = scoring.masked_scores(q, k, SCALINGS.bind(scaling), mask, bias, causal)
    return NORMALIZERS.bind(normalizer)(scores, where=where)


def attend_with_dropout(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scaling: Variant[Any],
    normalizer: Variant[Array],
    mask: ArrayLike | None,
    bias: ArrayLike | None,
    causal: bool = False,
    dropout: Callable[[PRNGKeyArray, Array], Array] | None = None,
    dropout_key: Any = None,
    precision: Any = None,
) -> Array:
    """`attend`, with the options that Flax adds. `dropout` is `(key, weights) -> weights`."""
    dtype = jnp.result_type(q, k, v, float)
    q, k, mask, bias = scoring.checked(jnp.asarray(q, dtype), k, mask, bias)
    values = jnp.asarray(v, dtype)
    require(
        values.shape[:-1] == k.shape[:-1],
        f"v must be shaped like k but for its last axis; they are {values.shape} and {k.shape}.",
    )
    scale, normalize = SCALINGS.bind(scaling), NORMALIZERS.bind(normalizer)
    queries, keys = q.shape[1], k.shape[1]
    fused = (
        normalize.func is softmax
        and dropout is None
        and precision is None
        and values.shape == k.shape
        and dtype != jnp.float64  # The kernel's softmax is in float32.
        and (dtype != jnp.float16 or jax.default_backend() == "gpu")  # Others lack its product.
    )
    # The kernel's own causal mask aligns the first query with the first key.
    if fused and mask is None and bias is None and (queries == keys or not causal) and _cudnn(q):
        visible = jnp.arange(1, keys + 1) if causal else jnp.array(keys)
        q, k = scoring.scale(scale, q, k, visible.reshape(1, -1, 1, 1))
        return jax.nn.dot_product_attention(
            q, k, values, scale=1.0, is_causal=causal, implementation="cudnn"
        )

    whole = queries <= QUERY_BLOCK or queries * keys <= MAX_WHOLE_SCORES

    def block(rows: Array, q: Array, mask: Array | None, bias: Array | None, key: Any) -> Array:
        where = scoring.visibility(mask, causal, rows, queries, keys)
        visible = scoring.count(where)
        q, scaled_k = scoring.scale(scale, q, k, visible)
        if fused and whole:  # On a block, the plain path is three times as fast on a CPU.
            with jax.softmax_custom_jvp(True):  # The closed-form derivative is the faster one.
                output = jax.nn.dot_product_attention(q, scaled_k, values, bias, where, scale=1.0)
            return jnp.where(visible > 0, output, 0)  # The kernel gives such rows the mean value.
        scores = scoring.product(q, scaled_k, bias, precision)
        p = normalize(scores, where=jnp.broadcast_to(where, scores.shape))
        p = p if dropout is None else dropout(key, p)
        # einsum would swap the operands, and XLA would then transpose the weights.
        by_head = jnp.matmul(p.astype(dtype), values.swapaxes(1, 2), precision=precision)
        return by_head.swapaxes(1, 2)

    if whole:
        return block(jnp.arange(queries), q, mask, bias, dropout_key)

    @jax.checkpoint
    def block_from(start: Array) -> Array:
        rows = jnp.minimum(start + jnp.arange(QUERY_BLOCK), queries - 1)
        key = None if dropout is None else jax.random.fold_in(dropout_key, start)
        return block(rows, q[:, rows], _take_rows(mask, rows), _take_rows(bias, rows), key)

    blocks = jax.lax.map(block_from, jnp.arange(0, queries, QUERY_BLOCK))
    return blocks.swapaxes(0, 1).reshape(len(q), -1, *values.shape[2:])[:, :queries]


def _take_rows(pairwise: Array | None, rows: Array) -> Array | None:
    return pairwise if pairwise is None or pairwise.shape[2] == 1 else pairwise[:, :, rows]


def _cudnn(q: Array) -> bool:
    """Whether cuDNN's flash attention takes such queries: half precision, on Ampere or later."""
    device = jax.local_devices()[0]
    return (
        "cuda" in device.client.platform_version
        and float(device.compute_capability) >= 8
        and q.dtype in (jnp.bfloat16, jnp.float16)
        and q.shape[-1] % 8 == 0
        and q.shape[-1] <= 128
    )
