"""Input layers: from token ids to vectors, with a gradient that costs only the batch's tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from softmax_lab import optim
from softmax_lab.heads.vocabulary import char_cnn, spelling
from softmax_lab.ids import clipped_ids
from softmax_lab.optim.rows import distinct_ids
from softmax_lab.variants import Registry

Embedded = tuple[Float[Array, "*ids dim"], Callable[[Array], Any]]
"""Vectors, and the function from their gradient to that of the layer's parameters."""


class InputLayer(Protocol):
    """A pytree whose leaves are untrained tables."""

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Fresh parameters."""

    def embed(self, params: dict[str, Any], ids: Int[Array, "*ids"]) -> Embedded:
        """The ids' vectors, and their pullback. A negative id pads, and gets zeros."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Embedding:
    """See `embedding`."""

    size: int
    dim: int
    scale: float

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        return {"embedding": self.scale * jax.random.normal(key, (self.size, self.dim))}

    def embed(self, params: dict[str, Any], ids: Int[Array, "*ids"]) -> Embedded:
        table, ids = jnp.asarray(params["embedding"]), clipped_ids(ids, self.size)
        vectors = _marked(table[ids], ids, self.size)
        return vectors, lambda grad: {"embedding": optim.embedding_grad(table, ids, grad)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Characters:
    """See `characters`."""

    spellings: UInt8[Array, "vocab length"]
    dim: int = dataclasses.field(metadata={"static": True})
    scale: float = dataclasses.field(metadata={"static": True})

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        return char_cnn.init(key, self.dim, self.scale)

    def embed(self, params: dict[str, Any], ids: Int[Array, "*ids"]) -> Embedded:
        size = len(self.spellings)
        ids = clipped_ids(ids, size)
        distinct, slots = distinct_ids(jnp.clip(ids, 0, size - 1).ravel(), size)

        def encode(params: dict[str, Any]) -> Array:
            vectors = char_cnn.vectors(params, self.spellings, distinct)
            return _marked(vectors[slots.reshape(ids.shape)], ids, size)

        vectors, pullback = jax.vjp(encode, params)
        return vectors, lambda grad: pullback(grad)[0]


def _marked(vectors: Array, ids: Array, size: int) -> Array:
    """Zeros at padding and NaN for an id past the vocabulary, where a look-up gives some word."""
    ids = ids[..., None]
    return jnp.where(ids < 0, 0, jnp.where(ids < size, vectors, jnp.nan))


def embedding(words: Sequence[str], dim: int, scale: float) -> InputLayer:
    """An embedding matrix with one row for each token."""
    return Embedding(len(words), dim, scale)


def characters(
    words: Sequence[str], dim: int, scale: float, *, max_bytes: int = spelling.MAX_BYTES
) -> InputLayer:
    """A character CNN over each spelling, with no per-token parameters (Kim et al., 2015)."""
    return Characters(jnp.asarray(spelling.spell(words, max_bytes)), dim, scale)


INPUT_LAYERS: Registry[InputLayer] = Registry(
    "input layer", {"embedding": embedding, "char_cnn": characters}
)
"""A constructor takes the words, the vectors' width and the size that their entries start at."""
