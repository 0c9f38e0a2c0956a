"""Two transformers, of which the second attends to the first (Vaswani et al., 2017)."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.errors import require
from softmax_lab.models import CONTEXT
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.cache import Cache, empty_cache
from softmax_lab.models.layers import Linear, Stream
from softmax_lab.models.norms import Norm
from softmax_lab.models.transformer import Memory, Transformer, attention_report
from softmax_lab.variants import Registry


class Packing(NamedTuple):
    """Each token's sentence (from 1; 0 pads) and its place in it. Both are `[batch, length]`."""

    segments: Any
    positions: Any


class EncoderDecoder(nn.Module):
    """See `transformer`. It takes embedded tokens, and gives the hidden states for a head.

    A translation uses only the public members below, so any module that has them will do. Its
    memory and its cache may be any trees of arrays that lead with the batch axis.
    """

    architecture: Architecture

    @property
    def width(self) -> int:
        """The width of an embedded token, and of a hidden state."""
        return self.architecture.width

    def setup(self) -> None:
        a = self.architecture
        self.encoder = Transformer(a)
        self.decoder = Transformer(dataclasses.replace(a, causal=True))
        size = 2 * a.layers * a.kv_heads * a.head_dim
        self.key_value = Linear(size, a.dtype, zero_bias=True, use_bias=a.biases != "none")
        self.key_norm = Norm(a.layer_norm_eps, rms=True, shift=False)

    def __call__(
        self,
        source: Stream,
        sources: Packing,
        target: Stream,
        targets: Packing,
        train: bool = False,
    ) -> Stream:
        """A hidden state for each target token. Rows are packed with several sentence pairs."""
        memory = self.encode(source, sources, train)
        hidden, _ = self.decoder(
            self._scaled(target), **targets._asdict(), memory=memory, train=train
        )
        return hidden.astype(self.architecture.dtype)

    def encode(self, source: Stream, layout: Packing, train: bool = False) -> Memory:
        """What the decoder can read of the source."""
        a = self.architecture
        x, _ = self.encoder(self._scaled(source), **layout._asdict(), train=train)
        both = self.key_value(x).reshape(*x.shape[:2], a.layers, 2, a.kv_heads, a.head_dim)
        keys, values = both[:, :, :, 0], both[:, :, :, 1]
        keys = self.key_norm(keys).astype(a.dtype) if a.qk_norm else keys
        layers = tuple((keys[:, :, i], values[:, :, i]) for i in range(a.layers))
        return Memory(layers, jnp.asarray(layout.segments))

    @nn.nowrap
    def empty_cache(self, batch_size: int, size: int) -> Cache:
        """The decoder's state before the first of at most `size` tokens."""
        return empty_cache(self.architecture, batch_size, size)

    def decode(self, target: Stream, memory: Memory, cache: Cache) -> tuple[Stream, Cache]:
        """Reads further tokens of one translation a row."""
        return self.decoder(self._scaled(target), memory=memory, cache=cache)

    @nn.nowrap
    def diagnose(
        self, params: Any, source: Stream, layout: Packing
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The scalars and images of the encoder's attention. A model may leave this out."""
        variables = {"params": params}
        _, sown = self.apply(variables, source, layout, method="encode", mutable="intermediates")
        return attention_report(sown["intermediates"]["encoder"], layout.segments > 0)

    def _scaled(self, x: Stream) -> Stream:
        return x * self.width**0.5 if self.architecture.scale_embeddings else x


@with_options(positions="sinusoidal", dropout=0.1, omit=["max_positions"])
def transformer(architecture: Architecture) -> EncoderDecoder:
    """An encoder and a decoder of `layers` each. All three attentions use `attention.*`."""
    require(
        not architecture.has_position_table,
        "A translation may be longer than any table of positions.",
    )
    return EncoderDecoder(architecture)


MODELS: Registry[EncoderDecoder] = Registry("model", {"transformer": transformer}, context=CONTEXT)
