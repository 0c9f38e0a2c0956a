"""CNN softmax (Józefowicz et al., 2016, https://arxiv.org/abs/1602.02410).

`z_w = h·CNN(spelling of w) + h·M c_w + b_w`. The small correction vector `c_w` separates words that
are spelt alike. `b_w` is not trained: it is the objective's starting bias, so that the CNN need not
spell out how frequent each word is.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import optim
from softmax_lab.errors import InputError, require
from softmax_lab.heads.base import Head, Hidden, Key, Params
from softmax_lab.heads.full import Full
from softmax_lab.heads.initializers import init_table
from softmax_lab.heads.kernels.precision import linear, precise
from softmax_lab.heads.pytree import compiled, static
from softmax_lab.heads.sampled_base import Sampled
from softmax_lab.heads.tokens import Tokens
from softmax_lab.heads.vocabulary import char_cnn, spelling
from softmax_lab.optim.rows import distinct_ids

MAX_CORRECTION_DIM = 2**16


def cnn(
    counts: np.ndarray,
    dim: int,
    words: Sequence[str] | None,
    make_head: Callable[..., Head],
    *,
    objective: str | Callable[..., Head] = "sampled",
    correction_dim: int = 16,
    max_bytes: int = spelling.MAX_BYTES,
) -> Head:
    """Embeddings from a character CNN: saves parameters, not time (Józefowicz et al., 2016)."""
    require(
        0 <= correction_dim <= MAX_CORRECTION_DIM,
        f"correction_dim must be from 0 to {MAX_CORRECTION_DIM:,}, not {correction_dim}.",
    )
    spellings = jnp.asarray(spelling.spell(words, max_bytes))
    inner = make_head(objective, counts=counts, dim=dim, words=words)
    if not isinstance(inner, Sampled):
        raise InputError(
            f"cnn's objective must be one that samples tokens, such as sampled, nce or blackout, "
            f"not {objective}."
        )
    return CNNSoftmax(
        vocab_size=len(counts),
        dim=dim,
        correction_dim=correction_dim,
        objective=inner,
        spellings=spellings,
    )


class CNNSoftmax(Head):
    """Parameters `"cnn"` and, unless c is 0, `"correction"` `[V, c]` and `"correction_map"`."""

    correction_dim: int = static()
    objective: Sampled
    spellings: Array

    stochastic: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        cnn_key, correction_key, map_key = jax.random.split(key, 3)
        params: dict[str, Any] = {"cnn": char_cnn.init(cnn_key, self.dim, self.dim**-0.5)}
        if self.correction_dim:
            params["correction"] = 0.1 * init_table(
                correction_key, self.vocab_size, self.correction_dim
            )
            params["correction_map"] = init_table(map_key, self.correction_dim, self.dim)
        return params

    def for_inference(self, params: Params) -> tuple[Full, Params]:
        """The objective, which is evaluated as `full`, and the table of every word's vector."""
        rows = {"embedding": self._table(params), "bias": self.objective.initial_bias}
        return self.objective, rows

    def logits(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        vectors = self._vectors(self._with_rows(params, ids), ids)
        return self._as_logits(linear(hidden, vectors), hidden, ids)

    def scores(self, params: Params, hidden: Hidden, ids: Array) -> Array:
        words, slots = distinct_ids(ids.ravel(), self.vocab_size)
        vectors = self._vectors(self._with_rows(params, words), words)[slots.reshape(ids.shape)]
        return self._as_logits(jnp.sum(hidden[:, None] * vectors, axis=-1), hidden, ids)

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        words, loss = self._sampled_loss(tokens, key)
        return loss(self._with_rows(params, words), tokens.hidden)

    def batch_grad(self, params: Params, tokens: Tokens, key: Key) -> tuple[Array, tuple[Any, Any]]:
        words, loss = self._sampled_loss(tokens, key)
        # Without the barrier XLA may gather again after the update's write, and copy the table.
        own_params = jax.lax.optimization_barrier(self._with_rows(params, words))
        value, (grads, by_hidden) = jax.value_and_grad(loss, (0, 1))(own_params, tokens.hidden)
        if self.correction_dim:
            rows = grads["correction"]
            grads["correction"] = optim.embedding_grad(params["correction"], words, rows)
        return value, (grads, by_hidden)

    def _sampled_loss(self, tokens: Tokens, key: Key) -> tuple[Array, Callable[..., Array]]:
        """The distinct targets and samples, and the loss given `_with_rows` of them."""
        candidates = self.objective.candidates(tokens, key)
        words, slots = distinct_ids(
            jnp.where(candidates < 0, self.vocab_size, candidates), self.vocab_size
        )

        def loss(own_params: Params, hidden: Array) -> Array:
            vectors = self._vectors(own_params, words).at[slots].get(mode="fill", fill_value=0)
            rows = {"embedding": vectors, "bias": self.objective.initial_bias[candidates]}
            return self.objective.loss_on_rows(rows, tokens._replace(hidden=hidden), candidates)

        return words, loss

    def _with_rows(self, params: Params, ids: Array) -> dict[str, Any]:
        """The parameters with only these words' correction vectors, in at least float32."""
        own_params = dict(params)
        if self.correction_dim:
            own_params["correction"] = jnp.take(params["correction"], ids, axis=0, mode="clip")
        return jax.tree.map(lambda leaf: leaf.astype(precise(leaf)), own_params)

    def _vectors(self, own_params: Params, ids: Int[Array, " words"]) -> Float[Array, "words dim"]:
        vectors = char_cnn.vectors(own_params["cnn"], self.spellings, ids)
        if self.correction_dim:
            vectors += own_params["correction"] @ own_params["correction_map"]
        return vectors

    @compiled
    def _table(self, params: Params) -> Array:
        ids = jnp.arange(self.vocab_size)
        return self._vectors(self._with_rows(params, ids), ids)

    def _as_logits(self, products: Array, hidden: Hidden, ids: Array) -> Array:
        """The objective's logits, with its bias and any cap, of these words' products."""
        unused = jnp.broadcast_to(0.0, (self.vocab_size, self.dim))
        rows = {"embedding": unused, "bias": self.objective.initial_bias}
        block = self.objective.block(rows, hidden)
        return block.logits(products, *jax.tree.map(lambda x: x[ids], (block.bias, block.offset)))
