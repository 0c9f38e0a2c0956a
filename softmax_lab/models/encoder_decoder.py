"""Two transformers, of which the second attends to the first (Vaswani et al., 2017)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture, Norm, TextPositions
from softmax_lab.models.layers import KeysAndValues, Linear, Stream
from softmax_lab.models.transformer import Cache, Memory, Transformer
from softmax_lab.variants import Registry


class Layout(NamedTuple):
    """Each token's sentence (from 1; 0 pads) and its place in it. Both are `[batch, length]`."""

    segments: Any
    positions: Any


def visible(queries: Layout, keys: Layout) -> Array:
    """The mask that keeps each token to its own sentence pair."""
    return queries.segments[:, None, :, None] == keys.segments[:, None, None, :]


class EncoderDecoder(nn.Module):
    """See `transformer`. It takes embedded tokens, and gives the hidden vectors for a head."""

    architecture: Architecture

    def setup(self) -> None:
        a = self.architecture
        self.encoder = Transformer(a)
        self.decoder = Transformer(dataclasses.replace(a, causal=True))
        self.key_value = Linear(2 * a.layers * a.heads * a.head_dim, a.dtype, zero_bias=True)

    def __call__(
        self, source: Stream, sources: Layout, target: Stream, targets: Layout, train: bool = False
    ) -> Stream:
        memory = Memory(self.encode(source, sources, train), visible(targets, sources))
        hidden, _ = self.decoder(
            target * self.architecture.width**0.5,
            positions=targets.positions,
            mask=visible(targets, targets),
            memory=memory,
            train=train,
        )
        return hidden.astype(self.architecture.dtype)

    def encode(
        self, source: Stream, layout: Layout, train: bool = False
    ) -> tuple[KeysAndValues, ...]:
        """What each layer of the decoder can read of the source."""
        a = self.architecture
        x, _ = self.encoder(
            source * a.width**0.5,
            positions=layout.positions,
            mask=visible(layout, layout),
            train=train,
        )
        both = self.key_value(x).reshape(*x.shape[:2], a.layers, 2, a.heads, a.head_dim)
        return tuple((both[:, :, i, 0], both[:, :, i, 1]) for i in range(a.layers))

    def decode(self, target: Stream, memory: Memory, cache: Cache) -> tuple[Stream, Cache]:
        """Reads further tokens of one translation a row."""
        return self.decoder(target * self.architecture.width**0.5, memory=memory, cache=cache)


def transformer(
    *,
    width: int = 128,
    layers: int = 2,
    heads: int = 4,
    head_dim: int = 0,
    ffn_width: int = 0,
    norm: Norm = "pre",
    positions: TextPositions = "sinusoidal",
    dropout: float = 0.1,
    learn_per_head: bool = True,
    attention: Mapping[str, str] | None = None,
    dtype: Any = jnp.float32,
) -> EncoderDecoder:
    """An encoder and a decoder of `layers` each. All three attentions use `attention.*`."""
    require(positions != "learnt", "A translation may be longer than any table of positions.")
    architecture = Architecture(
        width=width,
        layers=layers,
        heads=heads,
        head_dim=head_dim,
        ffn_width=ffn_width,
        norm=norm,
        positions=positions,
        dropout=dropout,
        learn_per_head=learn_per_head,
        dtype=dtype,
        **(attention or {}),  # type: ignore[arg-type]
    )
    return EncoderDecoder(architecture)


MODELS: Registry[EncoderDecoder] = Registry(
    "model", {"transformer": transformer}, context=("dtype", "attention")
)
