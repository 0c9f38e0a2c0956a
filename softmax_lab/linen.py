"""A head as a Flax module, for a model of your own."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab import heads, variants
from softmax_lab.errors import require
from softmax_lab.heads.serialization import from_state, to_state
from softmax_lab.heads.vocabulary.counts import MAX_WORDS

__all__ = ["Head"]


class Head(nn.Module):
    """`Head("tree", vocab_size=V)(hidden, targets)` is the loss. It has `heads.Head`'s methods.

    The head's tables live in the collection `"tables"`. Save them with `"params"`, and pass both to
    `apply`. A head that samples draws from the stream `"sampling"` unless it is given a `key`.

    Attributes:
        spec: A call string.
        vocab_size: V.
        counts: Each id's frequency. Without them, all ids count as equally frequent.
        words: The spellings, for the character heads.
        vectors: Embeddings, for clustered classes and trees.
    """

    spec: str = "full"
    vocab_size: int | None = None
    counts: Any = None
    words: Sequence[str] | None = None
    vectors: Any = None

    def __call__(
        self, hidden: Array, targets: Array, weights: Any = None, key: Any = None
    ) -> Array:
        return self.loss(hidden, targets, weights, key)

    def loss(self, hidden: Array, targets: Array, weights: Any = None, key: Any = None) -> Array:
        """The training objective."""
        head, params = self.unwrap(hidden.shape[-1])
        if key is None and head.stochastic:
            key = self.make_rng("sampling")
        return head.loss(params, hidden, targets, weights, key)

    def log_prob(self, hidden: Array, targets: Array) -> Array:
        """The exact log p(target)."""
        return self._call("log_prob", hidden, targets)

    def log_softmax(self, hidden: Array) -> Array:
        """The log-probability of every token."""
        return self._call("log_softmax", hidden)

    def score(self, hidden: Array, ids: Array) -> Array:
        """log p of a few ids, up to a constant a row."""
        return self._call("score", hidden, ids)

    def top_k(self, hidden: Array, k: int, exclude: Any = None) -> tuple[Array, Array]:
        """`(log_probs, ids)` of the likeliest tokens."""
        return self._call("top_k", hidden, k, exclude)

    def sample(
        self,
        hidden: Array,
        key: Any,
        temperature: Any = 1.0,
        *,
        top_k: int | None = None,
        top_p: Any = None,
    ) -> Array:
        """One id for each hidden state."""
        # A user's head may override `sample` without these options.
        given = {"top_k": top_k, "top_p": top_p}
        options = {name: value for name, value in given.items() if value is not None}
        return self._call("sample", hidden, key, temperature, **options)

    def target_rank(self, hidden: Array, targets: Array, *, exclude: Any = None) -> Array:
        """How many tokens are likelier than each target."""
        return self._call("target_rank", hidden, targets, exclude=exclude)

    def unwrap(self, dim: int) -> tuple[heads.Head, Any]:
        """The functional head and its parameters, for hidden states of this width."""
        if self.is_initializing() and not self.has_variable("tables", "layout"):
            self._create(dim)
        require(
            self.has_variable("tables", "layout"),
            'linen.Head needs its tables: give apply the collection "tables" that init returned.',
        )
        tables = dict(self.variables["tables"])
        (layout,) = tables.pop("layout")
        head = from_state(json.loads(layout), tables)
        if not self._describes(head):
            warnings.warn(
                f"linen.Head was given {self.spec} and vocab_size={self.vocab_size}, but its "
                f"tables are those of {head}, which it uses. Call init again to change the head.",
                stacklevel=2,
            )
        return head, self.variables["params"]

    def _describes(self, head: heads.Head) -> bool:
        """Whether the stored head has the settings that this module was given, if it was any."""
        same_spec = self.spec == Head.spec or _agrees(self.spec, head.spec)
        return same_spec and self.vocab_size in (None, head.vocab_size)

    def _create(self, dim: int) -> None:
        require(
            self.vocab_size is not None or self.counts is not None,
            "linen.Head needs vocab_size or counts.",
        )
        counts = self.counts
        if counts is None:
            size = variants.convert(self.vocab_size, int, "vocab_size")
            require(2 <= size <= MAX_WORDS, f"vocab_size must be from 2 to {MAX_WORDS:,}: {size}")
            counts = np.ones(size)
        require(
            self.vocab_size in (None, len(counts)),
            f"vocab_size is {self.vocab_size}, but counts has {len(counts)} entries.",
        )
        head = heads.make(self.spec, counts=counts, dim=dim, words=self.words, vectors=self.vectors)
        layout, tables = to_state(head, brief=True)
        # The sizes must be known while tracing, and be saved by any checkpointer. A key is both.
        tables["layout"] = {json.dumps(layout): jnp.zeros((), jnp.int32)}
        for collection, arrays in [
            ("tables", tables),
            ("params", head.init(self.make_rng("params"))),
        ]:
            for name, value in arrays.items():
                self.put_variable(collection, name, value)

    def _call(self, method: str, hidden: Array, *arguments: Any, **options: Any) -> Any:
        head, params = self.unwrap(hidden.shape[-1])
        return getattr(head, method)(params, hidden, *arguments, **options)


def _agrees(given: Any, stored: Any) -> bool:
    """Whether a filled-in call string, or an argument of one, has all that was given."""
    if isinstance(given, str) and isinstance(stored, str) and variants.is_nested(stored):
        ours, theirs = variants.parse(given), variants.parse(stored)
        return ours.name == theirs.name and all(
            _agrees(value, theirs.arguments.get(key)) for key, value in ours.arguments.items()
        )
    is_default = given is None or (stored is None and not given)
    return is_default or callable(given) or stored in (given, (given,))
