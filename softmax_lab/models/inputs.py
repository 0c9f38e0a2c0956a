"""Input layers: from token ids to vectors, with a gradient that costs only the batch's tokens."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import optim
from softmax_lab.variants import Registry

Embedded = tuple[Float[Array, "*ids dim"], Callable[[Array], Any]]
"""Vectors, and the function from their gradient to that of the layer's parameters."""


class InputLayer(Protocol):
    """A pytree whose leaves are untrained tables."""

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Fresh parameters."""

    def embed(self, params: dict[str, Any], ids: Int[Array, "*ids"]) -> Embedded:
        """The ids' vectors, and their pullback."""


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
        table = params["embedding"]
        return table[ids], lambda grad: {"embedding": optim.embedding_grad(table, ids, grad)}


def embedding(words: Sequence[str], dim: int, scale: float) -> InputLayer:
    """A table with one row for each word."""
    return Embedding(len(words), dim, scale)


INPUT_LAYERS: Registry[InputLayer] = Registry("input layer", {"embedding": embedding})
"""A constructor takes the words, the vectors' width and the size that their entries start at."""
