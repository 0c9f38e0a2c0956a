"""One replica of a run on generated sequences, as `load_model` gives it."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.ids import checked_rows
from softmax_lab.models.attention_maps import Maps, attention_maps
from softmax_lab.tasks.formal.length_generalization import first_replica
from softmax_lab.tasks.sequences import drawing
from softmax_lab.tasks.sequences.example import Example
from softmax_lab.tasks.sequences.networks import SetReader
from softmax_lab.tasks.sequences.task import SequenceSettings, shapes_and_model
from softmax_lab.tasks.task import SavedRun


class SequenceModel:
    """A model that was trained on a generator's examples.

    Its methods take an `Example`'s `tokens` and, if the generator gives any, its `features`.

    Attributes:
        module, params: The Flax module, and its weights.
    """

    def __init__(self, saved: SavedRun) -> None:
        self._settings = cast(SequenceSettings, saved.settings)
        shapes, self.module = shapes_and_model(self._settings)
        self._shapes, self.params = shapes[self._settings.train_length], first_replica(saved.params)
        self._apply = jax.jit(self.module.apply, static_argnums=3)

    def examples(self, length: int, count: int = 1, *, seed: int = 0) -> Example:
        """A batch of test examples from the run's generator."""
        return drawing.draw(self._settings.generator, jax.random.key(seed), count, length)

    def logits(
        self, tokens: Any, features: Any = None, *, answers: int = 1
    ) -> Float[Array, "batch answers classes"]:
        """The logits at the last `answers` positions."""
        return self._apply({"params": self.params}, *self._checked(tokens, features), answers)

    def attention(self, tokens: Any, features: Any = None) -> Maps:
        """Every layer's attention weights. A `set_reader` has one layer and one query."""
        tokens, features = self._checked(tokens, features)
        real = tokens >= 0
        is_query = real.any(1, keepdims=True) if isinstance(self.module, SetReader) else real
        return attention_maps(self.module, self.params, tokens, features, 1, is_query=is_query)

    def _checked(self, tokens: Any, features: Any) -> tuple[Array, Array | None]:
        tokens, like = jnp.asarray(checked_rows(tokens, self._shapes.vocab_size)), self._shapes
        wanted = None if like.features is None else (*tokens.shape, like.features.shape[-1])
        features = None if features is None else jnp.asarray(features)
        require(
            getattr(features, "shape", None) == wanted,
            f"For these tokens, the features of {self._settings.generator} must be {wanted}.",
        )
        return tokens, features
