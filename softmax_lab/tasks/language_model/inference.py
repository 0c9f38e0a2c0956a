"""A trained language model: exact perplexity and generated text."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from softmax_lab.data import answers, corpus, sources
from softmax_lab.data.chat import checked
from softmax_lab.data.packing import Rows
from softmax_lab.data.tokenizers import Tokenizer
from softmax_lab.errors import local_path, require
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks.language_model import generation, public_tokenizer, restoring, scoring
from softmax_lab.tasks.language_model.generation import Sampling
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.language_model.scoring import Surprisal
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import BY_POSITION, Params, SavedRun, for_host, points


class LanguageModel:
    """A network with its parameters, its tokeniser and its ids' counts. It needs no corpus.

    `network` and `params` hold the head as `Head.for_inference` gives it, and the `trained_*`
    attributes hold it as it was trained. A public model's counts are all zero.
    `published` holds a public model's small files, and `facts` are those of the run's summary.
    """

    def __init__(
        self,
        settings: LanguageModelSettings,
        tokenizer: Tokenizer,
        counts: np.ndarray,
        network: Network,
        params: Params,
        published: Mapping[str, Any],
        facts: Mapping[str, Any],
    ) -> None:
        self.settings, self.tokenizer, self._counts = settings, tokenizer, counts
        self.trained_head = network.head, network.head_params(params)
        head, head_params = network.head.for_inference(network.head_params(params))
        self.network = dataclasses.replace(network, head=head, tied=False)
        self.params = params | {"head": head_params}
        self.trained_network, self.trained_params = network, params
        self._published, self._facts = published, facts

    def with_params(self, params: Params) -> "LanguageModel":
        """The same model with other trained parameters."""
        own = self.settings, self.tokenizer, self._counts, self.trained_network, params
        return LanguageModel(*own, self._published, self._facts)

    def published_files(self) -> Mapping[str, Any]:
        """A public model's small files: the run's copies or, if it has none, the model's own."""
        if self.settings.pretrained and not self._published:
            self._published = public_tokenizer.published(Pretrained.at(self.settings.pretrained))
        return self._published

    @classmethod
    def from_run(cls, saved: SavedRun) -> "LanguageModel":
        """The model at a run's checkpoint."""
        settings, vocabulary = restoring.settings(saved), restoring.vocabulary(saved)
        network, params = jax.device_put((restoring.network(saved, vocabulary), saved.params))
        own = settings, restoring.tokenizer(saved), vocabulary.counts, network, params
        return cls(*own, saved.assets.get("published", {}), saved.facts)

    def surprisal(
        self, tokens: np.ndarray, context: int | None = None, *, stride: int | None = None
    ) -> Surprisal:
        """Predicts each token once, in windows of `context`, starting after an end of text."""
        context = self.settings.context if context is None else context
        require(context >= 1, f"context must be at least 1, not {context}.")
        sizes: dict[str, Any] = {"context": context, "stride": stride, "most_rows": self._most_rows}
        return scoring.measure(self.network, self.params, tokens, self.tokenizer, **sizes)

    def answers_surprisal(self, rows: Rows) -> Surprisal:
        """Predicts the answers of packed examples."""
        return scoring.measure_rows(self.network, self.params, rows, self._most_rows)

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
        stride: int | None = None,
    ) -> dict[str, Any]:
        """The `text/*` metrics of a file. `encoding` and `field` default to the run's settings."""
        data = self.settings.data
        data = dataclasses.replace(
            data, encoding=encoding or data.encoding, field=field or data.field, format=format or ""
        )
        reader = sources.reader_of_file(local_path(path, "file"), data)
        if answers.fields(reader):
            require(stride is None, "Examples are scored whole, so a stride does not apply.")
            require(self.packs, "Only a transformer scores fine-tuning data.")
            examples = answers.of_file(reader, self._chat_encoder())
            rows, cut = answers.packed(examples, context or self.settings.context)
            metrics = self.metrics("text", self.answers_surprisal(rows), None)
            return metrics | {"text/cut_examples": cut}
        tokens, text_bytes = corpus.encode(reader, self.tokenizer)
        surprisal = self.surprisal(tokens, context, stride=stride)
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
        stop: bool = True,
        chat: bool = False,
    ) -> str:
        """The prompt and its continuation or, with `chat`, the answer to it as a user's message."""
        how = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        if chat:
            messages = [{"role": "user", "content": prompt}]
            return self.replies([messages], how, shortlist=shortlist, stop=stop)[0]
        return prompt + self.continuations([prompt], how, shortlist=shortlist, stop=stop)[0]

    def continuations(self, prompts: Sequence[str], how: Sampling, **options: bool) -> list[str]:
        """The text that the drawn tokens add to each prompt."""
        drawn = self._draw([self._opened(prompt) for prompt in prompts], how, **options)
        return list(map(self.tokenizer.continuation, prompts, drawn))

    def replies(self, conversations: Sequence[Any], how: Sampling, **options: bool) -> list[str]:
        """The assistant's next message in each conversation."""
        encoder = self._chat_encoder()
        prompts = [encoder.chat(checked(own), prompt=True) for own in conversations]
        return list(map(self.tokenizer.decode, self._draw(prompts, how, **options)))

    def answer_to(self, prompt: list[int], *, length: int) -> str:
        """The likeliest continuation of some ids, token by token."""
        return self.tokenizer.decode(
            self._draw([prompt], Sampling(length=length, temperature=0))[0]
        )

    @property
    def packs(self) -> bool:
        """Whether the body can read several sequences in one row."""
        return isinstance(self.network.body, CausalTransformer)

    @property
    def encoder(self) -> answers.TextEncoder:
        """How the model reads a prompt."""
        is_public = bool(self.settings.pretrained)
        return public_tokenizer.encoder(self.tokenizer, self._published, is_public=is_public)

    def diagnose(self, tokens: np.ndarray) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """The body's own scalars and images, on the first window of these tokens."""
        ids = tokens[None, : self.network.body.history + self.settings.context]
        scalars, images = jax.device_get(_diagnose(self.network, self.params, ids))
        return {tag: float(value) for tag, value in scalars.items()}, images

    @functools.cached_property
    def _shortlist(self) -> Any:
        start, context = np.array([self._opened("")]), self.settings.context
        return generation.shortlist(self.network, self.params, start, context)

    @property
    def _most_rows(self) -> int:
        """Where a step is split to fit, an evaluation holds no more rows than a microbatch."""
        parts = self.settings.microbatches
        return self.settings.batch_size // parts if parts > 1 else scoring.TOKENS_AT_ONCE

    def _chat_encoder(self) -> answers.TextEncoder:
        self.published_files()
        return self.encoder

    def _opened(self, prompt: str) -> list[int]:
        """The prompt's ids, after whatever the model has read before every text."""
        return [self.tokenizer.end] * self.network.body.history + self.encoder.prompt(prompt)

    def _draw(
        self,
        prompts: Sequence[list[int]],
        how: Sampling,
        *,
        shortlist: bool = False,
        stop: bool = True,
    ) -> list[list[int]]:
        # In any other model of ours, the end token may only end a line.
        is_fine_tuned = "examples" in self._facts.get("splits", {}).get("train", ())
        stops = stop and (self.settings.pretrained or is_fine_tuned)
        ends = public_tokenizer.end_tokens(self.tokenizer, self._published) if stops else []
        index, context = self._shortlist if shortlist else None, self.settings.context
        return generation.continuations(
            self.network, self.params, prompts, context, how, ends=ends, index=index
        )


@jax.jit
def _diagnose(network: Network, params: Params, ids: Array) -> Any:
    inputs, _ = network.input_layer.embed(params["input"], ids)
    return for_host(network.body.diagnose(params["body"], inputs))
