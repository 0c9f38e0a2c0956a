"""Our attention in the shape that Flax's `MultiHeadDotProductAttention` calls."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from softmax_lab.attention.dot_product import attend_with_dropout, weights
from softmax_lab.attention.normalizers import NORMALIZERS
from softmax_lab.attention.scalings import SCALINGS
from softmax_lab.errors import require
from softmax_lab.variants import Variant


def make(
    *, scaling: Variant[Any] = "sqrt_d", normalizer: Variant[Array] = "softmax"
) -> Callable[..., Array]:
    """An `attention_fn` for `flax.linen.MultiHeadDotProductAttention`.

    It honours the module's mask, dropout, dtype, precision, decoding cache and `sow_weights`.
    """
    scaling, normalizer = SCALINGS.bind(scaling), NORMALIZERS.bind(normalizer)

    # Flax passes only the keywords that this signature names.
    def attention_fn(
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: Any = None,
        mask: Any = None,
        broadcast_dropout: bool = True,
        dropout_rng: Any = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Array:
        require(
            qk_attn_weights_einsum is None and attn_weights_value_einsum is None,
            "attention.make computes its own products; leave Flax's *_einsum_cls options unset.",
        )
        batch = jnp.shape(query)[:-3]
        q, k, v = (_one_batch_axis(jnp.asarray(x, dtype), batch) for x in (query, key, value))
        options: dict[str, Any] = {
            "scaling": scaling,
            "normalizer": normalizer,
            "mask": None if mask is None else _one_batch_axis(jnp.asarray(mask, bool), batch),
            "bias": None if bias is None else _one_batch_axis(jnp.asarray(bias), batch),
        }
        if module is not None:
            p = weights(q, k, **options)
            module.sow("intermediates", "attention_weights", p.reshape(*batch, *p.shape[1:]))

        def dropout(key: Any, p: Array) -> Array:
            shape = (1, 1, *p.shape[2:]) if broadcast_dropout else p.shape
            return jnp.where(
                jax.random.bernoulli(key, 1 - dropout_rate, shape), p / (1 - dropout_rate), 0
            )

        if dropout_rate > 0 and not deterministic:
            options |= {"dropout": dropout, "dropout_key": dropout_rng}
        output = attend_with_dropout(q, k, v, precision=precision, **options)
        return output.reshape(*batch, *output.shape[1:])

    return attention_fn


def _one_batch_axis(array: Array, batch: tuple[int, ...]) -> Array:
    """Flax allows any number of batch axes before the last three."""
    if array.ndim <= 3:
        return array.reshape((1,) * (4 - array.ndim) + array.shape)
    inner = array.shape[-3:]
    return jnp.broadcast_to(array, batch + inner if batch else array.shape).reshape(
        math.prod(batch), *inner
    )
