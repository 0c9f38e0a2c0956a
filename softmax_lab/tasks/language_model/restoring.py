"""Reads a language model back from its run folder."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from softmax_lab.data import tokenizers
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.heads.full import Full
from softmax_lab.models.limits import MAX_POSITIONS
from softmax_lab.tasks import overrides, stored_head
from softmax_lab.tasks.language_model.network import Network, assemble, make_body
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import Params, SavedRun


def vocabulary(saved: SavedRun) -> Vocabulary:
    """The run's vocabulary."""
    settings(saved)
    return Vocabulary.from_json(saved.assets["vocabulary"])


def tokenizer(saved: SavedRun) -> tokenizers.Tokenizer:
    """The run's tokeniser, from its own folder."""
    name = settings(saved).data.tokenizer
    return tokenizers.restore(saved.assets, name)


def network(saved: SavedRun, vocabulary: Vocabulary) -> Network:
    """The run's network."""
    own, head = settings(saved), stored_head.read(saved)
    return assemble(own, vocabulary.words, make_body(own), head, **form_of_head(saved))


def form_of_head(saved: SavedRun) -> dict[str, bool]:
    """Whether the run's head is tied and has no bias, as `assemble` takes it."""
    is_full, own = isinstance(stored_head.read(saved), Full), saved.params.get("head", {})
    return {"tied": is_full and "embedding" not in own, "unbiased": is_full and "bias" not in own}


def settings(saved: SavedRun) -> LanguageModelSettings:
    """The run's settings. A run of another task is refused."""
    require(
        isinstance(saved.settings, LanguageModelSettings),
        f"This needs a language model's run, but that run's task is {saved.settings.task}.",
    )
    return cast(LanguageModelSettings, saved.settings)


def fitted_body(params: Params, before: LanguageModelSettings, after: Any) -> Params:
    """`{"body": ...}` of trained parameters, for other settings: see `overrides.fitted_params`."""
    # A context that the body cannot read is refused before any text is.
    jax.eval_shape(lambda: make_body(after).decoding_carry(1, min(after.context, MAX_POSITIONS)))
    return overrides.fitted_params({"body": params["body"]}, body_init(after), before, after)


def body_init(settings: LanguageModelSettings) -> Callable[[Any], Params]:
    """`key -> {"body": fresh parameters}`."""
    body = make_body(settings)

    def init(key: Any) -> Params:
        inputs = jnp.zeros((1, body.history + 1, body.input_dim))
        return {"body": body.init(key, inputs, body.initial_carry(1), train=False)["params"]}

    return init
