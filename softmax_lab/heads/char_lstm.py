"""Character prediction (Józefowicz et al., 2016, https://arxiv.org/abs/1602.02410).

An LSTM started from h spells the word: `p(w) = Π_t p(byte t of w | h, earlier bytes)`, with an end
mark as the last byte. The closed model normalises each factor over the bytes that continue some
word, so it sums to one over the vocabulary and stops at a word's last fork. The paper's open model
may spell anything, and sums to less.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from softmax_lab import chunks
from softmax_lab.errors import require
from softmax_lab.heads.base import Head, Hidden, Params
from softmax_lab.heads.initializers import init_table
from softmax_lab.heads.kernels import routing, tiling
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.prediction.methods import Shortcuts
from softmax_lab.heads.pytree import static
from softmax_lab.heads.vocabulary import spelling, trie

SYMBOL_DIM = 32
MAX_WIDTH = 2**14  # Its gates then have a billion weights.
_MOST_KEPT_PATHS = 2**13  # The gradient of more paths walks each tile again, to bound its memory.

State = Float[Array, "paths state"]
"""The LSTM's cell, then its output. A path is the spelling of one word for one token."""


def char_lstm(
    counts: np.ndarray,
    dim: int,
    words: Sequence[str] | None,
    *,
    width: int = 128,
    closed: bool = True,
    max_bytes: int = spelling.MAX_BYTES,
) -> Head:
    """An LSTM spells the token, at a cost that does not depend on V (Józefowicz et al., 2016)."""
    require(
        1 <= width <= MAX_WIDTH, f"char_lstm's width must be from 1 to {MAX_WIDTH:,}, not {width}."
    )
    spellings = spelling.spell(words, max_bytes)
    tables: dict[str, Any] = dict.fromkeys(trie.Trie._fields)
    if closed:
        tables = trie.build(spellings)._asdict()
        counted = tables["forks"] > 0
    else:
        counted = spellings != spelling.PAD
    depth = counted.shape[1]
    tables |= {
        "spellings": spellings[:, :depth],
        "lengths": (depth - counted[:, ::-1].argmax(axis=1)).astype(np.int32),
    }
    arrays = jax.tree.map(jnp.asarray, tables)
    return CharLSTM(vocab_size=len(counts), dim=dim, width=width, closed=closed, **arrays)


def advance(
    params: Params, state: State, inputs: Float[Array, "paths symbol_dim"]
) -> tuple[State, Float[Array, "paths symbols"]]:
    """One LSTM step: the next state, and the logits of the next symbol."""
    cell, output = jnp.split(state, 2, axis=1)
    gates = _dense(params["gates"], jnp.concatenate([inputs, output], axis=1))
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=1)
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    output = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
    # A large part that all biases share would round the products away.
    kernel, bias = params["output"]["kernel"], params["output"]["bias"]
    logits = output @ kernel + (bias - lax.stop_gradient(bias.max()))
    return jnp.concatenate([cell, output], axis=1), logits


def among(allowed: Bool[Array, "paths symbols"], logits: Array) -> Float[Array, "paths symbols"]:
    """The logits with −∞ for each symbol that is not allowed.

    Biases of −∞ cannot rule out all the allowed symbols, which are then equally likely.
    """
    any_left = jnp.any(allowed & (logits != -jnp.inf), axis=1, keepdims=True)
    return jnp.where(allowed, jnp.where(any_left, logits, 0), -jnp.inf)


class CharLSTM(Head):
    """Parameters `"symbols"` and the linear maps `"start"`, `"gates"` and `"output"`.

    `lengths` is how many symbols decide each word's probability. The fields after it are those of
    a `trie.Trie`, which the open model does without.
    """

    width: int = static()
    closed: bool = static()
    spellings: Array
    lengths: Array
    forks: Any
    choices: Any
    first_branch: Any
    branch_words: Any

    factorized: ClassVar[bool] = True

    @property
    def normalized(self) -> bool:
        return self.closed

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        keys, width = iter(jax.random.split(key, 4)), self.width

        def dense(inputs: int, bias: Array) -> dict[str, Array]:
            return {"kernel": init_table(next(keys), len(bias), inputs).T, "bias": bias}

        # The forget gate starts open: h has no other way to reach the later symbols.
        gate_bias = jnp.repeat(jnp.array([0, 1, 0, 0], jnp.float32), width)
        return {
            "symbols": jax.random.normal(next(keys), (spelling.SYMBOLS, SYMBOL_DIM), jnp.float32),
            "start": dense(self.dim, jnp.zeros(2 * width, jnp.float32)),
            "gates": dense(SYMBOL_DIM + width, gate_bias),
            "output": dense(width, jnp.zeros(spelling.SYMBOLS, jnp.float32)),
        }

    def logits(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        return self.scores(params, hidden, jnp.broadcast_to(ids, (hidden.shape[0], ids.size)))

    def log_probs(self, params: Params, hidden: Hidden, targets: Array) -> Array:
        return self.scores(params, hidden, targets[:, None])[:, 0]

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        params = jax.tree.map(lambda leaf: leaf.astype(precise(leaf)), dict(params))
        # Inside `shard_map`, a device that stops early must not keep the others waiting.
        params, starts, ids = varying_alike((params, _dense(params["start"], hidden), ids))
        return tiling.by_platform(lambda platform: self._in_tiles(params, starts, ids, platform))

    def _in_tiles(
        self, params: Params, starts: Array, ids: Array, platform: tiling.Platform
    ) -> Array:
        """A CPU sorts the paths by length, so that a tile of short ones can stop early."""
        flat, order = ids.ravel(), jnp.arange(ids.size)
        if not platform.static_loops:
            order = jnp.argsort(jnp.where(flat < 0, 0, self.lengths[flat]))

        def walk(places: Array) -> Array:
            tokens = jnp.minimum(places, ids.size - 1) // ids.shape[1]
            return self._walk(params, starts[tokens], routing.take(flat, places, fill=-1), platform)

        is_few = not jax.export.is_symbolic_dim(ids.size) and ids.size <= _MOST_KEPT_PATHS
        walk_tile = walk if is_few else jax.checkpoint(walk)
        values = chunks.map_padded(walk_tile, order, platform.spelt_paths, fill=ids.size)
        return jnp.zeros_like(values).at[order].set(values, unique_indices=True).reshape(ids.shape)

    def _walk(
        self, params: Params, state: State, ids: Int[Array, " paths"], platform: tiling.Platform
    ) -> Float[Array, " paths"]:
        """The log-probability of each word from its own starting state; 0 at a negative id."""
        symbols = self.spellings[ids].T.astype(jnp.int32)
        previous = jnp.concatenate([jnp.full_like(symbols[:1], spelling.BEGIN), symbols[:-1]])
        lengths = jnp.where(ids < 0, 0, self.lengths[ids])

        def spell(state: Array, place: Array, inputs: Array, symbol: Array) -> tuple[Array, Array]:
            state, logits = advance(params, state, inputs)
            counted = place < lengths
            if self.closed:
                fork = self.forks[ids, place]
                logits = among(self._allowed(fork), logits)
                counted &= fork > 0
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), symbol[:, None], axis=1)
            return state, jnp.where(counted, chosen[:, 0], 0)

        def rest(state: Array, *_: Array) -> tuple[Array, Array]:
            return state, jnp.zeros_like(state[:, 0])

        @jax.checkpoint
        def step(state: Array, column: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            if platform.static_loops:
                return spell(state, *column)
            return lax.cond(column[0] < lengths.max(), spell, rest, state, *column)

        columns = jnp.arange(len(symbols)), params["symbols"][previous], symbols
        return lax.scan(step, state, columns)[1].sum(axis=0)

    def _prediction_shortcuts(self) -> Shortcuts:
        # The open model could spell what is no word.
        return Shortcuts(descend=CharLSTM._descend if self.closed else None)

    def _descend(self, params: Params, hidden: Hidden, key: PRNGKeyArray) -> Int[Array, " tokens"]:
        """Walks down the trie, holding for each token some word with the prefix drawn so far."""

        def step(place: Array, walked: Any) -> Any:
            state, previous, word = walked
            state, logits = advance(params, state, jnp.asarray(params["symbols"])[previous])
            fork = self.forks[word, place]
            allowed = self._allowed(fork)
            symbol = jax.random.categorical(
                jax.random.fold_in(key, place), among(allowed, logits), mode="high"
            )
            rank = jnp.sum(allowed & (jnp.arange(spelling.SYMBOLS) < symbol[:, None]), axis=1)
            word = jnp.where(fork > 0, self.branch_words[self.first_branch[fork] + rank], word)
            return state, self.spellings[word, place], word

        begin = jnp.full_like(hidden[:, 0], spelling.BEGIN, jnp.uint8)
        root = _dense(params["start"], hidden), begin, jnp.zeros_like(begin, jnp.int32)
        root, _ = varying_alike((root, key))
        return lax.fori_loop(0, self.forks.shape[1], step, root)[2]

    def _allowed(self, forks: Array) -> Array:
        return jnp.unpackbits(self.choices[forks], axis=1).astype(bool)


def _dense(layer: Params, inputs: Array) -> Array:
    return inputs @ layer["kernel"] + layer["bias"]
