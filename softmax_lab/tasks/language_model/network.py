"""An input layer, a body and a head as one pytree of pure functions."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import optim
from softmax_lab.data.packing import Rows
from softmax_lab.errors import require
from softmax_lab.heads.base import Head
from softmax_lab.models import BODIES
from softmax_lab.models.attention_maps import Maps, attention_maps
from softmax_lab.models.body import Body, check_body
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.models.inputs import INPUT_LAYERS, Embedding, InputLayer
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.model_setup import build_model, model_variants
from softmax_lab.tasks.task import Params


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """Its parameters are `{"input": ..., "body": ..., "head": ...}`.

    A tied table is kept once, under `"input"`.
    """

    input_layer: InputLayer
    head: Head
    body: Body = dataclasses.field(metadata={"static": True})
    tied: bool = dataclasses.field(metadata={"static": True})
    frozen: bool = dataclasses.field(metadata={"static": True})
    unbiased: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the head does without its bias, as a public model's does."""

    def init(self, key: PRNGKeyArray) -> Params:
        """Fresh parameters."""
        input_key, body_key, head_key = jax.random.split(key, 3)
        inputs = jnp.zeros((1, self.body.history + 1, self.body.input_dim))
        body = self.body.init(body_key, inputs, self.body.initial_carry(1), train=False)
        head = dict(self.head.init(head_key))
        if self.tied:
            del head["embedding"]
        if self.unbiased:
            del head["bias"]
        return {"input": self.input_layer.init(input_key), "body": body["params"], "head": head}

    def head_params(self, params: Params) -> Params:
        """The head's parameters, with the table that it shares."""
        own = params["head"] | params["input"] if self.tied else params["head"]
        return own | {"bias": None} if self.unbiased else own

    def hidden(
        self, params: Params, ids: Int[Array, "batch window"], carry: Any, segments: Any = None
    ) -> tuple[Float[Array, "batch length dim"], Any]:
        """The hidden states without dropout, and the next carry."""
        inputs, _ = self.input_layer.embed(params["input"], ids)
        return self.body.apply(
            {"params": params["body"]}, inputs, carry, train=False, **_packed(segments)
        )

    def infer(
        self, params: Params, ids: Any, carry: Any, segments: Any = None
    ) -> tuple[Float[Array, "batch length dim"], Any]:
        """`hidden`, compiled. A transformer also takes a `Cache` as its carry, and uses it up."""
        inputs = _embed(self.input_layer, params["input"], ids)
        return self.body.infer(params["body"], inputs, carry, **_packed(segments))

    def attention(self, params: Params, ids: Any) -> Maps:
        """Every layer's attention weights. Negative ids are padding."""
        require(
            isinstance(self.body, CausalTransformer),
            "This model has no attention maps: it is not our transformer.",
        )
        inputs, real = _embed(self.input_layer, params["input"], ids), ids >= 0
        return attention_maps(self.body, params["body"], inputs, (), real=real, is_query=real)

    def decode(
        self, params: Params, ids: Int[Array, "batch window"], carry: Any
    ) -> tuple[Float[Array, "batch 1 dim"], Any]:
        """The hidden state after one more token, and the next of the body's `decoding_carry`."""
        inputs, _ = self.input_layer.embed(params["input"], ids)
        return self.body.apply({"params": params["body"]}, inputs, carry, method="decode")

    def loss_and_grad(
        self, params: Params, carry: Any, rows: Rows, key: PRNGKeyArray
    ) -> tuple[Array, Params, Any]:
        """The loss of predicting each target, its gradients and the next carry.

        The three parts are chained by hand, because `jax.grad` would make each table's gradient
        dense.
        """
        dropout_key, head_key = jax.random.split(key)
        inputs, input_pullback = self.input_layer.embed(params["input"], rows.ids)

        def body(body_params: Params, inputs: Array) -> Any:
            variables, rngs = {"params": body_params}, {"dropout": dropout_key}
            options = {"train": not self.frozen, **_packed(rows.segments)}
            return self.body.apply(variables, inputs, carry, rngs=rngs, **options)

        hidden, body_pullback, carry = jax.vjp(body, params["body"], inputs, has_aux=True)
        loss, (head_grads, hidden_grad) = self.head.value_and_sparse_grad(
            self.head_params(params), hidden, rows.targets, key=head_key
        )
        head_grads = {name: grad for name, grad in head_grads.items() if grad is not None}
        shared = {"embedding": head_grads.pop("embedding")} if self.tied else None
        if self.frozen:
            return loss, {"head": head_grads}, carry
        body_grads, inputs_grad = body_pullback(hidden_grad.astype(hidden.dtype))
        input_grads = input_pullback(inputs_grad)
        input_grads = optim.add(input_grads, shared) if shared else input_grads
        return loss, {"input": input_grads, "body": body_grads, "head": head_grads}, carry


def _packed(segments: Any) -> dict[str, Any]:
    """Only the transformer takes packed rows, so no other body is given the argument."""
    return {} if segments is None else {"segments": segments}


@jax.jit
def _embed(layer: InputLayer, params: Params, ids: Array) -> Array:
    return layer.embed(params, ids)[0]


def fill_variants(settings: LanguageModelSettings) -> dict[str, str]:
    """The filled-in call strings of the input layer, the body and its attention, by config key."""
    input_layer = INPUT_LAYERS.fill(settings.input_layer)
    return model_variants(BODIES, settings) | {"input_layer": input_layer}


def make_body(settings: LanguageModelSettings) -> Body:
    """The body that the settings name."""
    check = functools.partial(check_body, context=settings.context)
    return build_model(BODIES, settings, check=check)


def assemble(
    settings: LanguageModelSettings,
    words: Sequence[str],
    body: Body,
    head: Head,
    *,
    tied: bool = False,
    unbiased: bool = False,
) -> Network:
    """Joins the parts, and refuses those that do not fit together. `tied` is the default."""
    tied = tied if settings.tie_embeddings is None else settings.tie_embeddings
    layer = INPUT_LAYERS.bind(settings.input_layer)(words, body.input_dim, body.embedding_scale)
    wanted = {"tie_embeddings": tied, "table_shards": settings.table_shards > 1}
    for key in filter(wanted.get, wanted):
        require(
            head.tieable,
            f"{key} needs a head with one row for each token, such as full or sampled; "
            f"head={settings.head} has no such table.",
        )
        require(isinstance(layer, Embedding), f"{key} needs input_layer=embedding.")
    require(
        not tied or body.input_dim == body.output_dim,
        f"tie_embeddings needs a model whose inputs ({body.input_dim}) and outputs "
        f"({body.output_dim}) are equally wide.",
    )
    return Network(layer, head, body, tied, settings.freeze_body, unbiased)
