"""The one transformer: for the constructions, the formal tasks, language models and translation."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.layers import (
    Attention,
    FeedForward,
    KeysAndValues,
    LayerNorm,
    Residual,
    Stream,
)
from softmax_lab.models.positions import AddPositions, Index


class Cache(NamedTuple):
    """Each layer's keys and values for the first `filled` tokens, as many in every row."""

    filled: Integer[Array, " batch"]
    layers: tuple[KeysAndValues, ...]


class Memory(NamedTuple):
    """Another sequence's keys and values for each layer, and which of them each query sees."""

    layers: tuple[KeysAndValues, ...]
    mask: Bool[Array, "batch 1 #length keys"]


def empty_cache(architecture: Architecture, batch_size: int, size: int) -> Cache:
    """Room for `size` tokens."""
    zeros = jnp.zeros(
        (batch_size, size, architecture.heads, architecture.head_dim), architecture.dtype
    )
    return Cache(jnp.zeros(batch_size, jnp.int32), ((zeros, zeros),) * architecture.layers)


class Block(nn.Module):
    """Self-attention, attention to any `memory`, then a feed-forward network.

    Only the first `rows` rows are computed.
    """

    architecture: Architecture

    @nn.compact
    def __call__(
        self,
        x: Stream,
        positions: Index,
        mask: Array | None,
        *,
        past: tuple[Array, KeysAndValues] | None = None,
        memory: tuple[KeysAndValues, Array] | None = None,
        rows: int | None = None,
        train: bool = False,
    ) -> tuple[Stream, KeysAndValues]:
        attention = Attention(self.architecture, name="attention")
        residual = Residual(self.architecture, name="attention_residual")
        inputs = residual.enter(x)
        source = attention.keys_and_values(inputs, positions)
        if past is not None:
            filled, cached = past
            source = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, filled, 1),
                cached,
                source,
            )
        causal = self.architecture.causal and past is None  # With a cache, the mask is causal.
        update = attention(inputs[:, :rows], positions[:, :rows], source, mask, causal)
        x = residual.leave(x[:, :rows], update, train)
        if memory is not None:
            attention = Attention(self.architecture, name="cross_attention")
            residual = Residual(self.architecture, name="cross_attention_residual")
            x = residual.leave(x, attention(residual.enter(x), None, *memory), train)
        residual = Residual(self.architecture, name="feed_forward_residual")
        update = FeedForward(self.architecture, name="feed_forward")(residual.enter(x))
        return residual.leave(x, update, train), source


class Transformer(nn.Module):
    """Positions and a stack of blocks. Token embeddings and the output layer are the caller's."""

    architecture: Architecture

    @nn.compact
    def __call__(
        self,
        x: Stream,
        *,
        positions: Index | None = None,
        real: Bool[Array, "batch keys"] | None = None,
        mask: Bool[Array, "batch 1 length keys"] | None = None,
        memory: Memory | None = None,
        cache: Cache | None = None,
        rows: int | None = None,
        train: bool = False,
    ) -> tuple[Stream, Any]:
        """The final hidden vectors, and the `Cache` with these tokens added, or None.

        Args:
            x: Embedded tokens.
            positions: By default, each token's rank among the real ones.
            real: False at padding. With a cache, it covers the whole cache.
            mask: In place of `real`, which keys each query sees, as packed rows need.
            memory: An encoder's output, for a decoder.
            cache: The tokens before these, for a causal model. It must have room for them.
            rows: For an encoder, computes only this many leading rows of the last layer.
            train: Whether to apply dropout.
        """
        a = self.architecture
        assert (cache is None or a.causal) and (rows is None or not a.causal)
        start = jnp.int32(0) if cache is None else cache.filled[0]
        slots = start + jnp.arange(x.shape[1])
        if positions is None:
            # Padding takes position 0: past a learnt table's end, its NaN would reach real tokens.
            ranks = None if real is None else (jnp.cumsum(real, -1) - 1) * real
            positions = slots[None] if ranks is None else ranks[:, slots]
        n = jnp.full((1, 1), x.shape[1]) if real is None else real.sum(-1, keepdims=True)
        mask = mask if real is None else real[:, None, None]
        if cache is not None:
            earlier = jnp.arange(cache.layers[0][0].shape[1]) <= slots[:, None]
            mask = earlier if mask is None else mask & earlier

        x = x.astype(jnp.promote_types(a.dtype, jnp.float32))
        x = AddPositions(a, name="positions")(x, positions, jnp.maximum(n, 1))
        x = nn.Dropout(a.dropout)(x, deterministic=not train)
        sources = []
        for layer in range(a.layers):
            x, source = Block(a, name=f"layer_{layer}")(
                x,
                positions,
                mask,
                past=None if cache is None else (start, cache.layers[layer]),
                memory=None if memory is None else (memory.layers[layer], memory.mask),
                rows=rows if layer == a.layers - 1 else None,
                train=train,
            )
            sources.append(source)
        if a.norm == "pre":
            x = LayerNorm(a.layer_norm_eps, name="final_norm")(x)
        return x, None if cache is None else Cache(cache.filled + len(slots), tuple(sources))


def attention_report(
    intermediates: dict[str, Any], real: Bool[Array, "batch length"]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Scalars and images, by tag, from what a `Transformer` sowed on a full pass.

    Scalars are means over heads and real queries. An image shows one head on the first sequence,
    a row for each query, with the row's largest weight white.
    """
    scalars, images = {}, {}
    for layer, sown in intermediates.items():
        (diagnostics,), (weights,) = sown["attention"]["diagnostics"], sown["attention"]["weights"]
        for name, values in diagnostics.items():
            scalars[f"attention/{layer}/{name}"] = values.mean(where=real[:, None])
        for head, picture in enumerate(weights[0] * real[0, :, None]):
            brightest = jnp.maximum(picture.max(-1, keepdims=True), 1e-30)
            images[f"attention/{layer}/head_{head}"] = jnp.minimum(picture / brightest, 1)
    return scalars, images
