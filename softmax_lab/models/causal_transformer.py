"""The transformer as a language model's body."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.body import Body, Inputs, require_inputs
from softmax_lab.models.cache import Cache, empty_cache
from softmax_lab.models.transformer import Transformer, attention_report

MOST_WEIGHTS_SHOWN = 2**25
"""`diagnose` reads a shorter window where all layers' attention weights would be more."""


class CausalTransformer(Body):
    """See `transformer`. With the carry `()` it reads a window; with a `Cache` it reads on."""

    architecture: Architecture

    @property
    def width(self) -> int:
        return self.architecture.width

    @property
    def embedding_scale(self) -> float:
        return self.architecture.width**-0.5

    @nn.nowrap
    def decoding_carry(self, batch_size: int, context: int) -> Cache:
        self._require_positions(context)
        return empty_cache(self.architecture, batch_size, context)

    @nn.nowrap
    def diagnose(self, params: Any, inputs: Inputs) -> tuple[dict[str, Array], dict[str, Array]]:
        a = self.architecture
        inputs = inputs[:, : max(1, math.isqrt(MOST_WEIGHTS_SHOWN // (a.layers * a.heads)))]
        _, sown = self.apply({"params": params}, inputs, (), mutable="intermediates")
        real = jnp.ones(inputs.shape[:2], bool)
        return attention_report(sown["intermediates"]["transformer"], real)

    def setup(self) -> None:
        self.transformer = Transformer(self.architecture)

    def __call__(
        self, inputs: Inputs, carry: Any, *, train: bool = False, **options: Any
    ) -> tuple[Inputs, Any]:
        """`options` are those of `Transformer`."""
        require_inputs(self, inputs)
        self._require_positions(inputs.shape[1])
        a = self.architecture
        x = inputs / self.embedding_scale if a.scale_embeddings else inputs
        hidden, cache = self.transformer(x, cache=carry or None, train=train, **options)
        return hidden.astype(a.dtype), cache or carry

    @nn.nowrap
    def infer(self, params: Any, inputs: Inputs, carry: Any = (), **options: Any) -> Any:
        return self.apply({"params": params}, inputs, carry, layer_by_layer=True, **options)

    @nn.nowrap
    def _require_positions(self, context: int) -> None:
        a = self.architecture
        require(
            context <= a.max_positions or not a.has_position_table,
            f"A context of {context} needs as many learnt positions, but there are "
            f"{a.max_positions}. Lower the context or, in a new model, raise model.max_positions "
            "or use positions=rotary.",
        )


@with_options(causal=True)
def transformer(architecture: Architecture) -> Body:
    """A causal transformer with any attention scaling and normaliser (Vaswani et al., 2017).

    Embeddings start at 1/√width and are multiplied by √width, so they can be tied to a head.
    """
    return CausalTransformer(architecture)
