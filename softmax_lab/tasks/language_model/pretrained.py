"""A public model as one of our language models, to use as it is or to train further."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from softmax_lab import heads
from softmax_lab.errors import require
from softmax_lab.heads.full import Full, Smoothed
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.language_model import restoring
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.language_model.public_tokenizer import published, tokenizer_of
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import Params, SavedRun


def as_run(source: str | os.PathLike[str], data: Mapping[str, Any] | None = None) -> SavedRun:
    """The model as it was published, in the form of a run that has counted no words.

    `data` holds any `data.*` settings, by dotted key.
    """
    public = Pretrained.at(source)
    about, words = public.description, tokenizer_of(public)
    config = {"pretrained": public.files.source, "head": "full", "context": about.context}
    settings: Any = read_settings({"task": "language_model", **config}, data)
    settings, weights = settings.with_published(public), public.weights()
    settings = dataclasses.replace(settings, tie_embeddings=weights["input"] is weights["output"])
    head = heads.make(settings.head, counts=np.ones(about.vocab_size), dim=about.options["width"])
    params = _parts(weights, tied=settings.tie_embeddings)
    del params["head"]["bias"]
    params = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf)), params)
    layout, tables = stored_head.contents(head)
    assets = (
        words.assets(np.zeros(about.vocab_size, np.int64))
        | layout
        | {"published": published(public)}
    )
    return SavedRun(settings, params, {}, assets, tables)


def form_of_head(public: Pretrained, head: heads.Head) -> dict[str, bool]:
    """Keeps the published output layer, in a head whose loss needs no bias to normalise itself."""
    is_softmax = type(head) in (Full, Smoothed) or getattr(head, "shift_invariant", False)
    return {"tied": is_softmax and public.description.tied, "unbiased": is_softmax}


def inherit(
    public: Pretrained, settings: LanguageModelSettings, network: Network
) -> Callable[[], Params]:
    """What reads the parts of a new run's parameters that the model supplies.

    Its output table goes to any head that has one row a word. Other heads start afresh.
    """
    require(
        public.description.tied or not network.tied,
        f"{public.files.source} has untied embeddings, so tie_embeddings would lose one.",
    )

    def read(weights: dict[str, Any]) -> Params:
        require(
            weights["input"] is weights["output"] or not network.tied,
            f"{public.files.source} stores untied embeddings. Set tie_embeddings=False.",
        )
        params = _parts(weights, tied=network.tied)
        if network.unbiased:
            del params["head"]["bias"]
        params |= _fitted_body(params, settings, public)
        return params if network.head.tieable else {k: params[k] for k in ("input", "body")}

    # A mistake in the model's options is found from the shapes alone, before any download.
    shapes = jax.eval_shape(restoring.body_init(_as_published(settings, public)), jax.random.key(0))
    _fitted_body(shapes, settings, public)
    return lambda: read(public.weights())


def _parts(weights: dict[str, Any], *, tied: bool) -> Params:
    head = {"bias": np.zeros(weights["output"].shape[0], np.float32)}
    return {
        "input": {"embedding": weights["input"]},
        "body": weights["body"],
        "head": head if tied else head | {"embedding": weights["output"]},
    }


def _as_published(settings: LanguageModelSettings, public: Pretrained) -> LanguageModelSettings:
    return LanguageModelSettings(pretrained=settings.pretrained).with_published(public)


def _fitted_body(params: Params, settings: LanguageModelSettings, public: Pretrained) -> Params:
    return restoring.fitted_body(params, _as_published(settings, public), settings)
