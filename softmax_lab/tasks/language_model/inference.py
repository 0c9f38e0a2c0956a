"""A trained language model: exact perplexity and generated text."""

import dataclasses
import functools
import math
import os
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from softmax_lab.data import sources
from softmax_lab.data.tokenizers import Tokenizer
from softmax_lab.errors import local_path, require
from softmax_lab.tasks.language_model import generation, public_tokenizer, restoring, scoring
from softmax_lab.tasks.language_model.generation import Sampling
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.language_model.scoring import Surprisal
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import BY_POSITION, Params, SavedRun, for_host, points


class LanguageModel:
    """A network with its parameters, its tokeniser and its ids' counts. It needs no corpus.

    `network` and `params` hold the head as `Head.for_inference` gives it, and `trained_head` is
    the head with its parameters as they were trained. A public model's counts are all zero.
    """

    def __init__(
        self,
        settings: LanguageModelSettings,
        tokenizer: Tokenizer,
        counts: np.ndarray,
        network: Network,
        params: Params,
    ) -> None:
        self.settings, self.tokenizer, self._counts = settings, tokenizer, counts
        self.trained_head = network.head, network.head_params(params)
        head, head_params = network.head.for_inference(network.head_params(params))
        self.network = dataclasses.replace(network, head=head, tied=False)
        self.params = params | {"head": head_params}

    @classmethod
    def from_run(cls, saved: SavedRun) -> "LanguageModel":
        """The model at a run's checkpoint."""
        settings, vocabulary = restoring.settings(saved), restoring.vocabulary(saved)
        network, params = jax.device_put((restoring.network(saved, vocabulary), saved.params))
        return cls(settings, restoring.tokenizer(saved), vocabulary.counts, network, params)

    def surprisal(self, tokens: np.ndarray, context: int | None = None) -> Surprisal:
        """Predicts each token once, in windows of `context`, starting after an end of text."""
        context = self.settings.context if context is None else context
        require(context >= 1, f"context must be at least 1, not {context}.")
        return scoring.measure(self.network, self.params, tokens, context, self.tokenizer)

    def metrics(self, split: str, surprisal: Surprisal, text_bytes: int | None) -> dict[str, Any]:
        """A text's metrics. The unigram model counts a word that training lacks as seen once.

        `text_bytes` is the text's length in UTF-8, or None if its tokens have lost some of it.
        """
        seen, unknown = np.maximum(self._counts, 1), self.tokenizer.unknown
        unigram = Surprisal(surprisal.counts, -surprisal.counts * np.log(seen / seen.sum()))
        bits = float(surprisal.nats.sum()) / math.log(2)
        metrics = {
            "perplexity": surprisal.perplexity(),
            "unigram_perplexity": unigram.perplexity() if self._counts.any() else None,
            "tokens": int(surprisal.counts.sum()),
            "unknown_tokens": 0 if unknown is None else int(surprisal.counts[unknown]),
            "bits_per_byte": bits / text_bytes if text_bytes else None,
        }
        return {f"{split}/{name}": value for name, value in metrics.items() if value is not None}

    def evaluate_text(
        self,
        path: str | os.PathLike[str],
        *,
        encoding: str | None = None,
        field: str | None = None,
        format: Any = None,
        context: int | None = None,
    ) -> dict[str, Any]:
        """The `text/*` metrics of a file. `encoding` and `field` default to the run's settings."""
        data = self.settings.data
        data = dataclasses.replace(
            data, encoding=encoding or data.encoding, field=field or data.field, format=format or ""
        )
        tokens, text_bytes = sources.encode(local_path(path, "file"), self.tokenizer, data)
        surprisal = self.surprisal(tokens, context)
        by_position = points(f"text/{BY_POSITION}", surprisal.by_position())
        return self.metrics("text", surprisal, text_bytes) | by_position

    def generate(
        self,
        prompt: str,
        *,
        length: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        shortlist: bool = False,
    ) -> str:
        """The prompt and `length` further tokens. Temperature 0 takes the likeliest each time."""
        how = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        return prompt + self.continuation(prompt, how, shortlist=shortlist)

    def continuation(self, prompt: str, how: Sampling, *, shortlist: bool = False) -> str:
        """The text that the drawn tokens add to the prompt."""
        index = self._shortlist if shortlist else None
        ids = generation.continuation(
            self.network, self.params, self._opened(prompt), self.settings.context, how, index
        )
        return self.tokenizer.continuation(prompt, ids[0])

    def diagnose(self, tokens: np.ndarray) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """The body's own scalars and images, on the first window of these tokens."""
        ids = tokens[None, : self.network.body.history + self.settings.context]
        scalars, images = jax.device_get(_diagnose(self.network, self.params, ids))
        return {tag: float(value) for tag, value in scalars.items()}, images

    @functools.cached_property
    def _shortlist(self) -> Any:
        start, context = self._opened(""), self.settings.context
        return generation.shortlist(self.network, self.params, start, context)

    def _opened(self, prompt: str) -> np.ndarray:
        """The prompt's ids as one row, after whatever the model has read before every text."""
        ids, end = self.tokenizer.encode(prompt).tolist(), [self.tokenizer.end]
        if not self.settings.pretrained:
            return np.array([end * (self.network.body.history + 1) + ids])
        opening = public_tokenizer.opening(self.tokenizer)
        return np.array([(ids if ids[: len(opening)] == opening else opening + ids) or end])


@jax.jit
def _diagnose(network: Network, params: Params, ids: Array) -> Any:
    inputs, _ = network.input_layer.embed(params["input"], ids)
    return for_host(network.body.diagnose(params["body"], inputs))
