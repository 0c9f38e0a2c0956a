"""The feed-forward n-gram model (Bengio et al., 2003)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from softmax_lab.models import limits
from softmax_lab.models.body import Body, Inputs, require_inputs

MAX_ORDER = 256


class NGramModel(Body):
    """See `feed_forward`."""

    order: int
    width: int
    layers: int
    dropout: float
    dtype: Any
    remat: bool = False

    @property
    def history(self) -> int:
        return self.order - 2

    @nn.nowrap
    def decoding_carry(self, batch_size: int, context: int) -> tuple[()]:
        return ()

    @nn.compact
    def __call__(self, inputs: Inputs, carry: Any, *, train: bool = False) -> tuple[Inputs, Any]:
        require_inputs(self, inputs)
        # A layer keeps only its output, so memory is saved only by computing all of them again.
        layers = nn.remat(_layers, static_argnums=2) if self.remat else _layers
        return layers(self, inputs, train), carry


def _layers(body: NGramModel, inputs: Inputs, train: bool) -> Inputs:
    dropout = nn.Dropout(body.dropout, deterministic=not train)
    length = inputs.shape[1] - body.history
    x = jnp.concatenate([inputs[:, i : i + length] for i in range(body.order - 1)], axis=-1)
    for _ in range(body.layers):
        x = jnp.tanh(nn.Dense(body.width, dtype=body.dtype)(dropout(x)))
    return dropout(x)


def feed_forward(
    *,
    order: int = 5,
    width: int = 200,
    layers: int = 1,
    dropout: float = 0.0,
    dtype: Any = jnp.float32,
    remat: bool = False,
) -> Body:
    """An n-gram model: tanh layers over the last `order` − 1 embeddings (Bengio et al., 2003)."""
    limits.require_size("feed_forward", width=width)
    limits.require_size("feed_forward", least=2, most=MAX_ORDER, order=order)
    limits.require_stack("feed_forward", layers, width**2)
    limits.require_dropout("feed_forward", dropout)
    return NGramModel(order, width, layers, dropout, dtype, remat)
