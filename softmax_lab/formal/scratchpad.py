"""PARITY with a scratchpad: after the bits and a separator, the model writes the running parity.

Bit i and the position that predicts parity i share a position id (Cho et al., 2024). This is an
easier task than learning PARITY from final labels.
"""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer, PRNGKeyArray

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.cache import Cache, empty_cache
from softmax_lab.models.layers import Linear
from softmax_lab.models.transformer import Transformer, attention_report

SEPARATOR, EVEN, ODD = 2, 3, 4
"""The tokens beside the bits 0 and 1."""

PositionIds = Literal["random", "consecutive", "uncoupled"]
Bits = Integer[Array, "batch length"]
Doubled = Integer[Array, "batch 2*length"]


class Writer(nn.Module):
    """A causal transformer that gives, at each token, the logit that the next is `ODD`.

    The task uses only the public members below, so any module that has them will do.
    """

    architecture: Architecture

    @property
    def max_positions(self) -> int:
        """The number of position ids, which bounds the length."""
        return self.architecture.max_positions

    @nn.nowrap
    def empty_cache(self, batch_size: int, size: int) -> Cache:
        """The state before the first of `size` tokens."""
        return empty_cache(self.architecture, batch_size, size)

    @nn.compact
    def __call__(
        self, tokens: Array, ids: Array, real: Array | None = None, cache: Cache | None = None
    ) -> tuple[Float[Array, "batch tokens"], Cache | None]:
        """The logits and the next cache. Training gives `real`, and decoding gives a `cache`."""
        table = self.param(
            "embedding", nn.initializers.normal(1.0), (ODD + 1, self.architecture.width)
        )
        hidden, cache = Transformer(self.architecture, name="transformer")(
            nn.one_hot(tokens, len(table)) @ table, positions=ids, real=real, cache=cache
        )
        return Linear(1, hidden.dtype, name="readout")(hidden)[..., 0], cache

    @nn.nowrap
    def diagnose(
        self, params: Any, tokens: Array, ids: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The scalars and images of the attention. A model may leave this out."""
        _, sown = self.apply({"params": params}, tokens, ids, mutable="intermediates")
        return attention_report(sown["intermediates"]["transformer"], jnp.ones(tokens.shape, bool))


def running_parity(bits: Bits) -> Bits:
    """What the model should write."""
    return bits.cumsum(-1) % 2


def ids_needed(kind: PositionIds, length: int) -> int:
    """How many position ids a string of this length takes."""
    return 2 * length if kind == "uncoupled" else length


def draw_ids(
    key: PRNGKeyArray, kind: PositionIds, lengths: Integer[Array, " batch"], width: int, count: int
) -> Doubled:
    """Position ids below `count` for strings padded to `width`, and then for their scratchpads.

    `random` ids are distinct and in no order, and `consecutive` ones rise from a random start; both
    repeat on the scratchpad. `uncoupled` ones rise from a random start through the scratchpad too.
    """
    start_key, order_key = jax.random.split(key)
    lengths, slots = lengths[:, None], jnp.arange(width)
    if kind == "random":
        # Stretches of one shuffle: a shuffle for each string would cost more than the model.
        starts = jax.random.randint(start_key, lengths.shape, 0, count)
        return jnp.tile(jax.random.permutation(order_key, count)[(starts + slots) % count], 2)
    shift = lengths if kind == "uncoupled" else 0
    ids = jax.random.randint(start_key, lengths.shape, 0, count - lengths - shift + 1) + slots
    return jnp.minimum(jnp.concatenate([ids, ids + shift], -1), count - 1)


def worked_example(bits: Bits) -> Doubled:
    """The bits, the separator, and every running parity but the last."""
    written = EVEN + running_parity(bits)[:, :-1]
    return jnp.concatenate([bits, jnp.full_like(bits[:, :1], SEPARATOR), written], -1)


def cross_entropy(
    writer: Writer, params: Any, bits: Bits, ids: Doubled, real: Bool[Array, "batch length"]
) -> Float[Array, "batch length"]:
    """Nats for each scratchpad symbol, given the right ones before it; 0 at padding."""
    bits = jnp.where(real, bits, 0)
    logits, _ = writer.apply({"params": params}, worked_example(bits), ids, jnp.tile(real, 2))
    signs = 2 * running_parity(bits) - 1
    return jnp.where(real, nn.softplus(-signs * logits[:, bits.shape[1] :]), 0)


def decode(writer: Writer, params: Any, bits: Bits, ids: Doubled) -> Bits:
    """The scratchpad that greedy decoding writes: each symbol is fed back, right or wrong."""
    batch_size, length = bits.shape

    def write(state: tuple[Array, Any], position: Array) -> tuple[Any, Array]:
        token, cache = state
        logits, cache = writer.apply({"params": params}, token, position[:, None], cache=cache)
        is_odd = (logits > 0).astype(token.dtype)
        return (EVEN + is_odd, cache), is_odd[:, 0]

    cache: Any = writer.empty_cache(batch_size, 2 * length)
    _, cache = writer.apply({"params": params}, bits, ids[:, :length], cache=cache)
    start = jnp.full_like(bits[:, :1], SEPARATOR), cache
    return jax.lax.scan(write, start, ids[:, length:].T)[1].T
