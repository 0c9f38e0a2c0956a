"""The feed-forward n-gram model (Bengio et al., 2003)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.models.body import Body, check_options


class FeedForward(Body):
    """See `feed_forward`."""

    order: int
    width: int
    layers: int
    dropout: float
    dtype: Any

    @property
    def input_dim(self) -> int:
        return self.width

    @property
    def output_dim(self) -> int:
        return self.width

    @property
    def history(self) -> int:
        return self.order - 2

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "batch window dim"], carry: Any, *, train: bool = False
    ) -> tuple[Float[Array, "batch length dim"], Any]:
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        length = inputs.shape[1] - self.history
        x = jnp.concatenate([inputs[:, i : i + length] for i in range(self.order - 1)], axis=-1)
        for _ in range(self.layers):
            x = jnp.tanh(nn.Dense(self.width, dtype=self.dtype)(dropout(x)))
        return dropout(x), carry


def feed_forward(
    *,
    order: int = 5,
    width: int = 200,
    layers: int = 1,
    dropout: float = 0.0,
    dtype: Any = jnp.float32,
) -> Body:
    """An n-gram model: tanh layers over the last `order` − 1 embeddings (Bengio et al., 2003)."""
    check_options("feed_forward", dropout=dropout, width=width, layers=layers)
    require(2 <= order <= 256, f"feed_forward's order must be from 2 to 256, not {order}.")
    return FeedForward(order, width, layers, dropout, dtype)
