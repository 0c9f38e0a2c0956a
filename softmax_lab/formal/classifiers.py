"""Networks that give a string one logit, and accept it if that is above 0.

Each is called as `(symbols, lengths) -> logits`. `symbols` is `[batch, length]`, padded on the
right with anything; `lengths` may be None if nothing is padded. A string with a symbol outside the
alphabet, or with a length that its row cannot hold, gets NaN.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from softmax_lab.errors import require
from softmax_lab.ids import clipped_ids
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.layers import Linear
from softmax_lab.models.lstm import LSTM
from softmax_lab.models.transformer import Transformer, attention_report

MAX_LENGTH = 100_000
"""The longest string. Time grows with the square of the length."""
SCORES_PER_BATCH = 2**21

Symbols = Integer[Array, "batch length"]
Lengths = Integer[Array, " batch"] | None
Start = Callable[[Any], Any]


class Classifier(nn.Module):
    """What `Encoder` and `Perceptron` share. Each has these fields, after its own.

    Attributes:
        start: `drawn parameters -> the parameters to start from`.
        exact: Whether products keep their type's whole precision. By default an accelerator rounds
            float32 operands to 11 bits or to 8, which is too few for a construction.
    """

    @property
    def only_length(self) -> int | None:
        """The length of every string, if the network reads no other."""
        return None

    @nn.nowrap
    def init(self, *arguments: Any, **options: Any) -> Any:
        variables = super().init(*arguments, **options)
        return {"params": self.start(variables["params"])} if self.start else variables

    @nn.nowrap
    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context for the network's products."""
        return jax.default_matmul_precision("highest") if self.exact else contextlib.nullcontext()


class Encoder(Classifier):
    """A transformer over CLS and the string, read at CLS or, if it is causal, at the last token."""

    architecture: Architecture
    alphabet_size: int = 2
    start: Start | None = None
    exact: bool = False

    @nn.compact
    def __call__(
        self, symbols: Symbols, lengths: Lengths = None, *, train: bool = False
    ) -> Float[Array, " batch"]:
        symbols, lengths, is_valid = _checked(symbols, lengths, self.alphabet_size)
        x, causal = _embedded(self, symbols, self.architecture.width), self.architecture.causal
        # Where only CLS is read, the last layer skips the other rows unless it is being inspected.
        rows = None if causal or self.is_mutable_collection("intermediates") else 1
        with self.precision():
            hidden, _ = Transformer(self.architecture, name="transformer")(
                x, lengths=None if lengths is None else lengths + 1, rows=rows, train=train
            )
            read = _at_last_token(hidden, lengths) if causal else hidden[:, 0]
            logits = Linear(1, hidden.dtype, name="readout")(read)[:, 0]
        return jnp.where(is_valid, logits, jnp.nan)

    @nn.nowrap
    def computing_in(self, dtype: Any, remat: bool) -> "Encoder":
        """The same network, with these two settings of a run."""
        architecture = dataclasses.replace(self.architecture, dtype=dtype, remat=remat)
        return self.clone(architecture=architecture)

    @nn.nowrap
    def diagnose(
        self, params: Any, symbols: Symbols, lengths: Integer[Array, " batch"]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Scalars and images of the attention, and scalars for the position that is read."""
        _, sown = self.apply({"params": params}, symbols, lengths, mutable="intermediates")
        layers = sown["intermediates"]["transformer"]
        real = jnp.arange(symbols.shape[1] + 1) <= lengths[:, None]
        scalars, images = attention_report(layers, real)
        for layer, values in layers.items():
            (weights,) = values["attention"]["weights"]
            (diagnostics,) = values["attention"]["diagnostics"]
            entropy = diagnostics["entropy"].swapaxes(1, 2)
            if self.architecture.causal:
                entropy = _at_last_token(entropy, lengths)
            else:
                entropy = entropy[:, 0]
                scalars[f"attention/{layer}/cls_to_first"] = weights[:, :, 0, 1:2].sum(-1).mean()
            scalars[f"attention/{layer}/readout_entropy"] = entropy.mean()
        return scalars, images


class Recurrent(nn.Module):
    """An LSTM over CLS and the string, read at the last token."""

    lstm: LSTM
    alphabet_size: int = 2

    @nn.compact
    def __call__(
        self, symbols: Symbols, lengths: Lengths = None, *, train: bool = False
    ) -> Float[Array, " batch"]:
        symbols, lengths, is_valid = _checked(symbols, lengths, self.alphabet_size)
        x = _embedded(self, symbols, self.lstm.width)
        hidden, _ = self.lstm(x, self.lstm.initial_carry(len(x)), train=train)
        logits = Linear(1, jnp.float32, name="readout")(_at_last_token(hidden, lengths))[:, 0]
        return jnp.where(is_valid, logits, jnp.nan)


def _embedded(network: Encoder | Recurrent, symbols: Symbols, width: int) -> Array:
    """The vectors of CLS, which is the token after the alphabet, and then of each symbol."""
    tokens = jnp.pad(symbols, ((0, 0), (1, 0)), constant_values=network.alphabet_size)
    shape = (network.alphabet_size + 1, width)
    table = network.param("embedding", nn.initializers.normal(1.0), shape)
    # With so few tokens, a product's gradient is cheaper than a look-up's.
    return jnp.dot(nn.one_hot(tokens, len(table), dtype=table.dtype), table, precision="highest")


def _at_last_token(x: Float[Array, "batch tokens dim"], lengths: Lengths) -> Array:
    """Each row at its last symbol or, for the empty string, at CLS."""
    if lengths is None:
        return x[:, -1]
    return jnp.sum(x, 1, where=(jnp.arange(x.shape[1]) == lengths[:, None])[..., None])


class Perceptron(Classifier):
    """A feed-forward network for one length: ReLUs on bits as ±1, or step units on 0 and 1."""

    length: int
    width: int
    layers: int = 1
    steps: bool = False
    dtype: Any = jnp.float32
    remat: bool = False
    start: Start | None = None
    exact: bool = False

    @property
    def only_length(self) -> int:
        return self.length

    @nn.compact
    def __call__(self, symbols: Symbols, lengths: Lengths = None) -> Float[Array, " batch"]:
        symbols, lengths, is_valid = _checked(symbols, lengths, 2)
        require(
            symbols.shape[1] == self.length
            or (lengths is not None and symbols.shape[1] > self.length),
            f"This network reads only strings of length {self.length}, not {symbols.shape[1]}.",
        )
        is_valid &= lengths is None or lengths == self.length
        layers = nn.remat(_dense_layers) if self.remat else _dense_layers
        with self.precision():
            return jnp.where(is_valid, layers(self, symbols[:, : self.length]), jnp.nan)

    @nn.nowrap
    def computing_in(self, dtype: Any, remat: bool) -> "Perceptron":
        """The same network, with these two settings of a run."""
        return self.clone(dtype=dtype, remat=remat)


def _dense_layers(network: Perceptron, bits: Symbols) -> Float[Array, " batch"]:
    dtype = network.dtype
    x = (bits if network.steps else 2 * bits - 1).astype(dtype)
    for layer in range(network.layers):
        x = Linear(network.width, dtype, name=f"hidden_{layer}")(x)
        x = (x > 0).astype(dtype) if network.steps else nn.relu(x)
    return Linear(1, jnp.promote_types(dtype, jnp.float32), name="readout")(x)[:, 0]


def _checked(symbols: Any, lengths: Any, alphabet_size: int) -> tuple[Symbols, Lengths, Array]:
    """Both as int32, with None for lengths that are known to fill the rows; and the valid rows."""
    symbols = clipped_ids(symbols, alphabet_size)
    require(
        symbols.ndim == 2 and (lengths is None or np.shape(lengths) == symbols.shape[:1]),
        "symbols must be [batch, length] and lengths [batch]; "
        f"they are {symbols.shape} and {np.shape(lengths)}.",
    )
    width, is_known = symbols.shape[1], (symbols >= 0) & (symbols < alphabet_size)
    is_one_number = isinstance(lengths, np.ndarray) and lengths.strides == (0,)  # From `apply`.
    if lengths is None or (is_one_number and lengths[0] == width):
        return symbols, None, is_known.all(1)
    lengths = clipped_ids(lengths, width + 1)
    fits = (lengths >= 0) & (lengths <= width)
    return symbols, lengths, fits & is_known.all(1, where=jnp.arange(width) < lengths[:, None])


def logits(
    module: nn.Module, params: Any, strings: Sequence[np.ndarray], *, pad: bool = True
) -> np.ndarray:
    """A classifier's logit for each string of symbol ids, whatever their number and lengths.

    Strings go longest first, in batches of bounded memory, padded to few shapes. Without `pad`,
    they must all be of one length, which is then that of the rows.
    """
    lengths = np.array([len(string) for string in strings], np.int32)
    order, results, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        longest = int(lengths[order[start]])
        width = _round_up(longest + 1) - 1 if pad else longest
        size = min(max(SCORES_PER_BATCH // (width + 1) ** 2, 1), _round_up(len(order)))
        chosen, start = order[start : start + size], start + size
        symbols = np.zeros((size, width), np.int32)
        for row, index in enumerate(chosen):
            symbols[row, : lengths[index]] = strings[index]
        padded_lengths = np.pad(lengths[chosen], (0, size - len(chosen)), "edge") if pad else None
        results.append((chosen, _apply(module, params, symbols, padded_lengths)))
    output = np.empty(len(strings), np.float64)
    for chosen, values in results:
        output[chosen] = np.asarray(values)[: len(chosen)]
    return output


def apply(
    module: nn.Module, params: Any, symbols: Symbols, lengths: Lengths, **options: Any
) -> Any:
    """A classifier's logits. It always gets lengths, as a NumPy array where nothing is padded."""
    known = (
        np.broadcast_to(np.int32(symbols.shape[1]), len(symbols)) if lengths is None else lengths
    )
    return module.apply({"params": params}, symbols.astype(jnp.int32), known, **options)


_apply = jax.jit(apply, static_argnums=0)


def _round_up(number: int) -> int:
    """The next multiple of 16 that has at most three significant bits."""
    unit = max(16, 2 ** (number.bit_length() - 3))
    return -(-number // unit) * unit
