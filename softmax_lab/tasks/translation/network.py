"""Two embeddings, an encoder-decoder and a head as one pytree of pure functions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from softmax_lab.heads.base import Head
from softmax_lab.models.encoder_decoder import MODELS, EncoderDecoder, Packing
from softmax_lab.models.inputs import Embedding
from softmax_lab.models.probes import require_members
from softmax_lab.tasks.model_setup import build_model
from softmax_lab.tasks.task import Params
from softmax_lab.tasks.translation.beam_search import beam_search
from softmax_lab.tasks.translation.packing import PairRows
from softmax_lab.tasks.translation.settings import TranslationSettings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TranslationNetwork:
    """Its parameters are `{"source": ..., "target": ..., "body": ..., "head": ...}`."""

    source: Embedding
    target: Embedding
    head: Head
    body: EncoderDecoder = dataclasses.field(metadata={"static": True})

    def init(self, key: PRNGKeyArray) -> Params:
        """Fresh parameters."""
        keys, one = jax.random.split(key, 4), jnp.ones((1, 1), jnp.int32)
        sentence = jnp.zeros((1, 1, self.head.dim)), Packing(one, one)
        return {
            "source": self.source.init(keys[0]),
            "target": self.target.init(keys[1]),
            "body": self.body.init(keys[2], *sentence, *sentence)["params"],
            "head": self.head.init(keys[3]),
        }

    def log_probs(self, params: Params, rows: PairRows) -> Array:
        """The exact log-probability of each target token, and 0 at padding."""
        source, _ = self.source.embed(params["source"], rows.source)
        target, _ = self.target.embed(params["target"], rows.previous)
        hidden = self._apply(params["body"], source, rows.sources, target, rows.targets)
        return self.head.log_prob(params["head"], hidden, rows.target)

    def loss_and_grad(
        self, params: Params, rows: PairRows, key: PRNGKeyArray
    ) -> tuple[Array, Params]:
        """The parts are chained by hand, because `jax.grad` would make the tables' dense."""
        dropout_key, head_key = jax.random.split(key)
        source, source_pullback = self.source.embed(params["source"], rows.source)
        target, target_pullback = self.target.embed(params["target"], rows.previous)

        def body(body_params: Params, source: Array, target: Array) -> Array:
            inputs = source, rows.sources, target, rows.targets
            return self._apply(body_params, *inputs, train=True, rngs={"dropout": dropout_key})

        hidden, body_pullback = jax.vjp(body, params["body"], source, target)
        loss, (head_grads, hidden_grad) = self.head.value_and_sparse_grad(
            params["head"], hidden, rows.target, key=head_key
        )
        body_grads, source_grad, target_grad = body_pullback(hidden_grad)
        tables = {"source": source_pullback(source_grad), "target": target_pullback(target_grad)}
        return loss, tables | {"body": body_grads, "head": head_grads}

    def translate(
        self, params: Params, ids: Int[Array, "batch length"], layout: Packing, beam: int, end: int
    ) -> Int[Array, "batch longer"]:
        """The best translation found for the one sentence in each row, padded with `end`."""
        source, _ = self.source.embed(params["source"], ids)
        real = layout.segments > 0
        memory = self._apply(params["body"], source, layout, method="encode")
        memory = jax.tree.map(lambda leaf: jnp.repeat(leaf, beam, axis=0), memory)

        def step(words: Array, cache: Any) -> Any:
            target, _ = self.target.embed(params["target"], words[:, None])
            hidden, cache = self._apply(params["body"], target, memory, cache, method="decode")
            k = min(beam, self.head.vocab_size)
            return *self.head.top_k(params["head"], hidden[:, 0], k), cache

        length, limits = _longest(ids.shape[1]), _longest(real.sum(1))
        cache = self.body.empty_cache(len(ids) * beam, length)
        return beam_search(step, cache, limits, beam_size=beam, length=length, end=end)

    def diagnose(self, params: Params, ids: Array, layout: Packing) -> tuple[dict, dict]:
        """The scalars and images of the encoder's attention."""
        source, _ = self.source.embed(params["source"], ids)
        diagnose = getattr(self.body, "diagnose", None)
        return diagnose(params["body"], source, layout) if diagnose else ({}, {})

    def _apply(self, body_params: Params, *inputs: Any, **options: Any) -> Any:
        return self.body.apply({"params": body_params}, *inputs, **options)


def make_body(settings: TranslationSettings) -> EncoderDecoder:
    """The model that the settings name."""
    members = ("width", "encode", "empty_cache", "decode")
    return build_model(MODELS, settings, check=lambda body: require_members(body, *members))


def assemble(body: EncoderDecoder, source_words: int, head: Head) -> TranslationNetwork:
    """Joins the parts. Embeddings start at 1/√width, and the body multiplies them by √width."""
    source, target = (
        Embedding(size, head.dim, head.dim**-0.5) for size in (source_words, head.vocab_size)
    )
    return TranslationNetwork(source, target, head, body)


def _longest(source_length: Any) -> Any:
    return 2 * source_length + 8
