"""The words that a search must skip."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from softmax_lab.heads.kernels.routing import put

_FEW = 64
"""Up to this length, to compare with a whole list is faster than to bisect it."""


class Exclusion(NamedTuple):
    """A mask for all tokens alike, or a list for each token, or neither.

    Attributes:
        mask: `[V]`, True for an excluded word.
        lists: `[tokens, m]`, sorted. An entry that is no word is −1.
    """

    mask: Any = None
    lists: Any = None

    @classmethod
    def for_all(cls, ids: Int[Array, " m"], vocab_size: int) -> Any:
        """Excludes these ids for every token, in memory that does not grow with the tokens."""
        if ids.shape[0] == 0:
            return cls()
        return cls(mask=put(jnp.zeros(vocab_size, bool), ids, jnp.ones(ids.shape, bool)))

    @classmethod
    def for_each(cls, ids: Int[Array, "tokens m"], vocab_size: int) -> Any:
        """Excludes each token's own ids."""
        if ids.shape[1] == 0:
            return cls()
        return cls(lists=jnp.sort(jnp.where((ids >= 0) & (ids < vocab_size), ids, -1), axis=1))

    def contains(self, ids: Int[Array, "#tokens n"]) -> Bool[Array, "_ n"]:
        """Whether each of these ids is excluded for its token. One row of ids serves all tokens."""
        if self.mask is not None:
            return self.mask[ids]
        if self.lists is None:
            return jnp.zeros_like(ids, bool)
        if self.lists.shape[1] <= _FEW:
            return jnp.any(ids[:, :, None] == self.lists[:, None], axis=2)
        ids = jnp.broadcast_to(ids, (self.lists.shape[0], ids.shape[1]))
        places = jax.vmap(jnp.searchsorted)(self.lists, ids)
        return jnp.take_along_axis(self.lists, places, axis=1, mode="clip") == ids
