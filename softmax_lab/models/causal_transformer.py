"""The transformer as a language model's body."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture, Norm, TextPositions
from softmax_lab.models.body import Body
from softmax_lab.models.transformer import Cache, Transformer, attention_report, empty_cache

Inputs = Float[Array, "batch length dim"]


class Window(NamedTuple):
    """The tokens that decoding has in view: their cache, and their inputs to fill it anew."""

    cache: Cache
    inputs: Inputs


class CausalTransformer(Body):
    """See `transformer`. With the carry `()` it reads a window, and with a `Window` one token."""

    architecture: Architecture

    @property
    def input_dim(self) -> int:
        return self.architecture.width

    @property
    def output_dim(self) -> int:
        return self.architecture.width

    @property
    def embedding_scale(self) -> float:
        return self.architecture.width**-0.5

    @nn.nowrap
    def decoding_carry(self, batch_size: int, context: int) -> Window:
        inputs = jnp.zeros((batch_size, context, self.input_dim))
        return Window(empty_cache(self.architecture, batch_size, context), inputs)

    @nn.nowrap
    def diagnose(self, params: Any, inputs: Inputs) -> tuple[dict[str, Array], dict[str, Array]]:
        _, sown = self.apply({"params": params}, inputs, (), mutable="intermediates")
        real = jnp.ones(inputs.shape[:2], bool)
        return attention_report(sown["intermediates"]["transformer"], real)

    def setup(self) -> None:
        self.transformer = Transformer(self.architecture)

    def __call__(self, inputs: Inputs, carry: Any, *, train: bool = False) -> tuple[Inputs, Any]:
        a, x = self.architecture, inputs / self.embedding_scale
        if not isinstance(carry, Window):
            require(
                a.positions != "learnt" or x.shape[1] <= a.max_positions,
                f"A context of {x.shape[1]} needs as many learnt positions, but there are "
                f"{a.max_positions}. Raise model.max_positions, or use positions=rotary.",
            )
            return self.transformer(x, train=train)[0].astype(a.dtype), carry
        assert x.shape[1] == 1, "Decoding feeds one token at a time."
        is_full = carry.cache.filled[0] == carry.inputs.shape[1]
        cache, seen = nn.cond(is_full, _keep_newer_half, lambda _, window: window, self, carry)
        seen = seen.at[:, cache.filled[0]].set(x[:, 0].astype(seen.dtype))
        hidden, cache = self.transformer(x, cache=cache)
        return hidden.astype(a.dtype), Window(cache, seen)


def _keep_newer_half(body: CausalTransformer, window: Window) -> Window:
    """Starts a new window at position 0, so that decoding sees only what training has seen."""
    batch_size, context, _ = window.inputs.shape
    kept = context // 2
    inputs = jnp.roll(window.inputs, kept, axis=1)
    cache = empty_cache(body.architecture, batch_size, context)
    if kept:
        _, cache = body.transformer(inputs[:, :kept], cache=cache)
    return Window(cache, inputs)


def transformer(
    *,
    width: int = 128,
    layers: int = 2,
    heads: int = 4,
    head_dim: int = 0,
    ffn_width: int = 0,
    norm: Norm = "pre",
    positions: TextPositions = "rotary",
    max_positions: int = 1024,
    dropout: float = 0.0,
    learn_per_head: bool = True,
    attention: Mapping[str, str] | None = None,
    dtype: Any = jnp.float32,
) -> Body:
    """A causal transformer with any attention scaling and normaliser (Vaswani et al., 2017).

    Embeddings start at 1/√width and are multiplied by √width, so they can be tied to a head.
    """
    architecture = Architecture(
        width=width,
        layers=layers,
        heads=heads,
        head_dim=head_dim,
        ffn_width=ffn_width,
        norm=norm,
        positions=positions,
        max_positions=max_positions,
        causal=True,
        dropout=dropout,
        learn_per_head=learn_per_head,
        dtype=dtype,
        **(attention or {}),  # type: ignore[arg-type]
    )
    return CausalTransformer(architecture)
