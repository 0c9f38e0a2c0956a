"""Networks that give a string one logit, and accept it if that is above 0.

Each is called as `(symbols, lengths) -> logits`. `symbols` is `[batch, length]`, padded on the
right with any symbol; `lengths` may be None if nothing is padded.
"""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.layers import Linear
from softmax_lab.models.transformer import Transformer

MAX_LENGTH = 100_000
"""The longest string. Time grows with the square of the length."""
SCORES_PER_BATCH = 2**21

Symbols = Integer[Array, "batch length"]
Lengths = Integer[Array, " batch"] | None


class Encoder(nn.Module):
    """A transformer over CLS and the string, read at CLS. CLS is the token after the alphabet."""

    architecture: Architecture
    alphabet_size: int = 2

    @nn.compact
    def __call__(self, symbols: Symbols, lengths: Lengths = None) -> Float[Array, " batch"]:
        tokens = jnp.pad(symbols, ((0, 0), (1, 0)), constant_values=self.alphabet_size)
        real = None if lengths is None else jnp.arange(tokens.shape[1]) <= lengths[:, None]
        shape = (self.alphabet_size + 1, self.architecture.width)
        table = self.param("embedding", nn.initializers.normal(1.0), shape)
        # With so few tokens, a product's gradient is cheaper than a look-up's.
        x = jnp.dot(nn.one_hot(tokens, len(table), dtype=table.dtype), table, precision="highest")
        # Only CLS is read, so the last layer skips the other rows unless it is being inspected.
        rows = None if self.is_mutable_collection("intermediates") else 1
        hidden, _ = Transformer(self.architecture, name="transformer")(x, real=real, rows=rows)
        return Linear(1, hidden.dtype, name="readout")(hidden[:, 0])[:, 0]


class Perceptron(nn.Module):
    """A feed-forward network for one length: ReLUs on bits as ±1, or step units on 0 and 1."""

    length: int
    width: int
    layers: int = 1
    steps: bool = False
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, symbols: Symbols, lengths: Lengths = None) -> Float[Array, " batch"]:
        x = symbols[:, : self.length].astype(self.dtype)
        x = x if self.steps else 2 * x - 1
        for layer in range(self.layers):
            x = Linear(self.width, self.dtype, name=f"hidden_{layer}")(x)
            x = (x > 0).astype(self.dtype) if self.steps else nn.relu(x)
        return Linear(1, jnp.promote_types(self.dtype, jnp.float32), name="readout")(x)[:, 0]


def logits(module: nn.Module, params: Any, strings: Sequence[np.ndarray]) -> np.ndarray:
    """A classifier's logit for each string of symbol ids, whatever their number and lengths.

    Strings go longest first, in batches of bounded memory, padded to few shapes.
    """
    lengths = np.array([len(string) for string in strings], np.int32)
    order, results, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        tokens = _round_up(int(lengths[order[start]]) + 1)
        size = min(max(SCORES_PER_BATCH // tokens**2, 1), _round_up(len(order)))
        chosen, start = order[start : start + size], start + size
        symbols = np.zeros((size, tokens - 1), np.int32)
        for row, index in enumerate(chosen):
            symbols[row, : lengths[index]] = strings[index]
        padded_lengths = np.pad(lengths[chosen], (0, size - len(chosen)))
        results.append((chosen, _apply(module, params, symbols, padded_lengths)))
    output = np.empty(len(strings), np.float64)
    for chosen, values in results:
        output[chosen] = np.asarray(values)[: len(chosen)]
    return output


@functools.partial(jax.jit, static_argnums=0)
def _apply(module: nn.Module, params: Any, symbols: Symbols, lengths: Lengths) -> Any:
    return module.apply({"params": params}, symbols, lengths)


def _round_up(number: int) -> int:
    """The next multiple of 16 that has at most three significant bits."""
    unit = max(16, 2 ** (number.bit_length() - 3))
    return -(-number // unit) * unit
