"""What `model` may name in a sequences config.

Each is a Flax module `(tokens, features, answers) -> logits`, which are `[batch, answers, classes]`
and belong to the last positions. Its constructor may take the `vocab_size`, the `classes`, and the
number of tokens in the `longest` sequence that it will read.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from softmax_lab.errors import require
from softmax_lab.models import CONTEXT
from softmax_lab.models.architecture import Architecture, with_options
from softmax_lab.models.layers import Attention, FeedForward, Linear, Positions
from softmax_lab.models.transformer import Transformer, attention_report
from softmax_lab.variants import Registry

Tokens = Integer[Array, "batch length"]
Features = Float[Array, "batch length features"] | None
Logits = Float[Array, "batch answers classes"]

_MAX_ONE_HOT = 64
"""Up to this many tokens, a product's gradient is cheaper than a look-up's."""


class TokenFeatures(nn.Module):
    """A token's vector, plus a linear map of its features. Padding has none."""

    vocab_size: int
    width: int

    @nn.compact
    def __call__(self, tokens: Tokens, features: Features) -> Float[Array, "batch length width"]:
        table = self.param("table", nn.initializers.normal(1.0), (self.vocab_size, self.width))
        if self.vocab_size <= _MAX_ONE_HOT:
            x = jnp.dot(nn.one_hot(tokens, self.vocab_size), table, precision="highest")
        else:
            x = jnp.asarray(table)[tokens]
        if features is not None:
            shape = (features.shape[-1], self.width)
            weight = self.param("features", nn.initializers.normal(1.0), shape)
            x += jnp.dot(features, weight, precision="highest")
        return jnp.where(tokens[..., None] < 0, 0, x)


class Decoder(nn.Module):
    """See `transformer`.

    Attributes:
        frozen: The top-level parameters that are not trained.
    """

    architecture: Architecture
    vocab_size: int
    classes: int
    frozen: tuple[str, ...] = ()

    @nn.compact
    def __call__(self, tokens: Tokens, features: Features, answers: int) -> Logits:
        a = self.architecture
        x = TokenFeatures(self.vocab_size, a.width, name="embedding")(tokens, features)
        hidden, _ = Transformer(a, name="transformer")(x, real=tokens >= 0)
        return Linear(self.classes, hidden.dtype, name="readout")(hidden[:, -answers:])

    @nn.nowrap
    def diagnose(self, params: Any, tokens: Tokens, features: Features) -> tuple[dict, dict]:
        """Scalars and images of each layer's attention."""
        _, sown = self.apply({"params": params}, tokens, features, 1, mutable="intermediates")
        return attention_report(sown["intermediates"]["transformer"], tokens >= 0)


class SetReader(nn.Module):
    """See `set_reader`."""

    architecture: Architecture
    vocab_size: int
    classes: int

    @nn.compact
    def __call__(self, tokens: Tokens, features: Features, answers: int) -> Logits:
        require(
            answers == 1,
            f"model=set_reader gives one answer, not {answers}. Set model=transformer.",
        )
        a = self.architecture
        items = TokenFeatures(self.vocab_size, a.width, name="embedding")(tokens, features)
        items += FeedForward(a, name="items")(items)
        query = self.param("query", nn.initializers.normal(1.0), (a.width,))
        queries = jnp.broadcast_to(query, (len(tokens), 1, a.width))
        attention = Attention(a, name="attention")
        source = attention.keys_and_values(
            items, Positions(jnp.zeros_like(tokens), {}, jnp.zeros_like(tokens), None)
        )
        read = attention(queries, None, source, mask=tokens[:, None, None] >= 0)
        read += FeedForward(a, name="answer")(read)
        return Linear(self.classes, jnp.float32, name="readout")(read)

    @nn.nowrap
    def diagnose(self, params: Any, tokens: Tokens, features: Features) -> tuple[dict, dict]:
        """Scalars and images of the attention."""
        _, sown = self.apply({"params": params}, tokens, features, 1, mutable="intermediates")
        return attention_report(
            {"layer_0": sown["intermediates"]}, jnp.ones((len(tokens), 1), bool)
        )


@with_options(
    width=64,
    heads=2,
    positions="alibi(slopes=(1, 0))",
    causal=True,
    omit=["dropout", "scale_embeddings"],
)
def transformer(
    architecture: Architecture,
    *,
    learn_embedding: bool = True,
    vocab_size: int,
    classes: int,
    longest: int,
) -> Decoder:
    """A causal transformer. Without `learn_embedding`, each token keeps its random vector."""
    require(
        longest <= architecture.max_positions or not architecture.has_position_table,
        f"Sequences of {longest} tokens need model.max_positions={longest}.",
    )
    return Decoder(architecture, vocab_size, classes, () if learn_embedding else ("embedding",))


@with_options(
    width=32,
    layers=1,
    heads=1,
    positions="none",
    omit=[
        *("layers", "positions", "max_positions", "window", "dropout", "scale_embeddings"),
        *("norm", "norm_type", "remat"),
    ],
)
def set_reader(architecture: Architecture, *, vocab_size: int, classes: int) -> SetReader:
    """One learnt query attends to the items, between two small MLPs (Veličković et al., 2024)."""
    return SetReader(architecture, vocab_size, classes)


MODELS: Registry[nn.Module] = Registry(
    "model",
    {"transformer": transformer, "set_reader": set_reader},
    context=(*CONTEXT, "vocab_size", "classes", "longest"),
)
