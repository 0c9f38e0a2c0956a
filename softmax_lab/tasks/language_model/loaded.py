"""A language model as `load_model` gives it."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from softmax_lab.errors import require
from softmax_lab.ids import checked_rows
from softmax_lab.meshes import spec_of, with_automatic_axes
from softmax_lab.models.attention_maps import Maps
from softmax_lab.tasks.language_model import export
from softmax_lab.tasks.language_model.generation import Sampling
from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.language_model.scoring import TOKENS_AT_ONCE
from softmax_lab.tasks.task import Params

_SHORTEST = 16


class LoadedModel:
    """A trained language model with its tokeniser. `load_model` makes one.

    Attributes:
        head: Its output layer, a `heads.Head`. With `head_params` and the vectors of `hidden`, it
            gives `log_prob`, `top_k` and the rest.
        head_params: The head's parameters, a tied embedding matrix included.
        params: The weights as one pytree, `{"input": ..., "body": ..., "head": ...}`. A tied
            embedding matrix is there once, under `"input"`.
        context: The tokens that `generate` keeps in view: those of training, unless overridden.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.context = model, model.settings.context
        self.head, self.head_params = model.trained_head
        self.params = model.trained_params

    def __repr__(self) -> str:
        return f"<language model {self._model.settings.model} with {self.head!r}>"

    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        """The text's ids, as int32. No special token is added."""
        require(isinstance(text, str), f"encode takes one string, not a {type(text).__name__}.")
        return self._model.tokenizer.encode(text)

    def decode(self, ids: ArrayLike) -> str:
        """The text of one sequence of ids, special tokens included."""
        return self._model.tokenizer.decode(ids)

    def hidden(self, ids: Any) -> Float[Array, "batch length dim"]:
        """The vectors that the head scores: that at place t predicts the token after `ids[:, t]`.

        Each row is read from its start as one window, even if it is longer than `context`. Only a
        learnt table of positions bounds the length.

        Args:
            ids: Whole numbers, `[batch, length]`. Pad with −1, on either side. That changes
                no other vector. Rows that are split over a mesh stay so.
        """
        ids = checked_rows(ids, len(self._model.tokenizer))
        length = ids.shape[1]
        # Each shape is compiled anew, so lengths are rounded up, by at most an eighth.
        step = max(_SHORTEST, (1 << length.bit_length()) // 16)
        padding = min(-length % step, max(self.context - length, 0))
        return self._read(Network.infer, self.params, ids, None, padding)

    def apply(
        self, params: Params, ids: Any, segment_ids: Any = None
    ) -> Float[Array, "batch length dim"]:
        """`hidden` as a pure function of the weights, for `jax.jit` and `jax.grad`.

        Args:
            params: Shaped like `model.params`.
            ids: `[batch, length]`, padded with −1 on either side.
            segment_ids: For packed rows, each token's sequence. Tokens see only their own run of
                equal numbers, and its positions start from 0.
        """
        ids = checked_rows(ids, len(self._model.tokenizer))
        if segment_ids is not None:
            require(self._model.packs, "Only a transformer takes segment_ids.")
            segment_ids = jnp.asarray(segment_ids)
            require(
                segment_ids.shape == ids.shape,
                f"segment_ids must have the shape of ids, {ids.shape}.",
            )
        return self._read(_whole, params, ids, segment_ids, 0)

    def attention(self, tokens: Any) -> Maps:
        """Every layer's attention weights, for ids `[batch, length]` that are padded with −1."""
        return self._model.trained_network.attention(
            self.params, checked_rows(tokens, len(self._model.tokenizer))
        )

    def head_params_of(self, params: Params) -> Params:
        """The parameters for the methods of `model.head`, a tied embedding matrix included."""
        return self._model.trained_network.head_params(params)

    def with_params(self, params: Params) -> "LoadedModel":
        """The same model with other weights, which are shaped like `model.params`."""
        wanted, given = _shapes(self.params), _shapes(params)
        for name in wanted | given:
            ours, theirs = wanted.get(name, "absent"), given.get(name, "absent")
            require(ours == theirs, f"params{name} must be {ours}, not {theirs}.")
        return LoadedModel(self._model.with_params(jax.device_put(params)))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that transformers loads: safetensors, the config, tokeniser and template.

        Raises:
            ValueError: If transformers cannot express the model, or the folder holds anything but
                an earlier export.
        """
        export.save_pretrained(self._model, folder)

    def log_likelihood(self, pairs: Sequence[tuple[str, str]]) -> Float[np.ndarray, " pairs"]:
        """log p(continuation | context) in nats, for each pair `(context, continuation)`.

        The two are encoded as one text, and a token that spans both counts for the continuation.
        A transformer sees the last `model.context` tokens of a longer pair.
        """
        require(
            all(
                not isinstance(p, str) and [isinstance(x, str) for x in p] == [True] * 2
                for p in pairs
            ),
            "log_likelihood takes a list of pairs of strings, (context, continuation).",
        )
        rows = [
            self._model.encoder.completed(*pair, end=False).inputs_and_targets() for pair in pairs
        ]
        if self._model.packs:
            require(
                all(np.sum(targets >= 0) <= self.context for _, targets in rows),
                f"A continuation is longer than the context of {self.context} tokens.",
            )
            rows = [(ids[-self.context :], targets[-self.context :]) for ids, targets in rows]
        found = np.zeros(len(rows))
        # The longest come first, in batches of few shapes.
        waiting = sorted(
            (i for i, row in enumerate(rows) if len(row[0])), key=lambda i: -len(rows[i][0])
        )
        while waiting:
            length = len(rows[waiting[0]][0])
            length = max(length, min(-(-length // _SHORTEST) * _SHORTEST, self.context))
            count = min(max(1, TOKENS_AT_ONCE // length), 1 << (len(waiting) - 1).bit_length())
            chosen, waiting = waiting[:count], waiting[count:]
            ids, targets = batch = np.full((2, count, length), -1, np.int32)
            for row, index in enumerate(chosen):
                batch[:, row, : len(rows[index][0])] = rows[index]
            log_probs = self.head.log_prob(self.head_params, self.hidden(ids), targets)
            found[chosen] = np.asarray(log_probs, np.float64).sum(axis=1)[: len(chosen)]
        return found

    def generate(
        self,
        prompt: str | Sequence[str],
        length: int = 60,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        shortlist: bool = False,
        stop: bool = True,
    ) -> Any:
        """The text that follows a prompt, without the prompt. A list of prompts gives a list.

        Args:
            prompt: Any text, or none. A list is continued in batches.
            length: The most tokens to draw.
            temperature: Divides the logits. 0 takes the likeliest token each time.
            top_k: Draws from only this many of the likeliest tokens.
            top_p: Draws from the fewest likeliest tokens whose probabilities sum to this.
            seed: The same seed gives the same texts for the same prompts.
            shortlist: Finds the likeliest tokens approximately, with `heads.shortlist`, and draws
                from `top_k` of them, or else from 64. The first such call builds the index.
            stop: Ends a public or fine-tuned model's text at any of its end tokens, which is left
                out. A model that the lab trained on plain text never stops early.
        """
        prompts = [prompt] if isinstance(prompt, str) else prompt
        require(
            isinstance(prompts, list | tuple) and all(isinstance(own, str) for own in prompts),
            "A prompt is one string, or a list of them.",
        )
        how = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        texts = self._model.continuations(prompts, how, shortlist=shortlist, stop=stop)
        return texts[0] if isinstance(prompt, str) else texts

    def chat(
        self,
        messages: Sequence[Any],
        length: int = 256,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        shortlist: bool = False,
        stop: bool = True,
    ) -> Any:
        """The assistant's answer, through the model's chat template. The rest is as in `generate`.

        `messages` is a list such as `[{"role": "user", "content": "Hello"}]`. A list of such lists
        gives a list of answers.
        """
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        how = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        texts = self._model.replies(
            messages if is_batch else [messages], how, shortlist=shortlist, stop=stop
        )
        return texts if is_batch else texts[0]

    def _read(self, forward: Any, params: Params, ids: Any, segments: Any, extra: int) -> Array:
        read = functools.partial(_read, forward, extra, self._model.tokenizer.end)
        arrays = self._model.network, params, ids, segments
        spec = spec_of(ids) if isinstance(ids, jax.Array) else PartitionSpec()
        return with_automatic_axes(read, *arrays, specs=lambda _: spec)


_whole = jax.jit(Network.hidden)


def _shapes(params: Params) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}


def _read(
    forward: Any, extra: int, end: int, network: Network, params: Params, ids: Any, segments: Any
) -> Array:
    """The hidden states of `ids`, which are read with `extra` tokens of padding after them."""
    (rows, length), body = ids.shape, network.body
    xp: Any = jnp if isinstance(ids, jax.Array) else np
    order = xp.argsort(ids < 0, axis=1, stable=True)  # It moves all padding to the right.
    ids = xp.take_along_axis(ids, order, 1)
    if segments is not None:
        segments = jnp.take_along_axis(segments, order, 1)
        changes = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
        segments = jnp.where(ids < 0, 0, 1 + jnp.cumsum(changes, axis=1))
    ids = xp.pad(ids, [(0, 0), (body.history, extra)], constant_values=end)
    hidden = forward(network, params, ids, body.initial_carry(rows), segments)[0][:, :length]
    return jnp.take_along_axis(hidden, xp.argsort(order, axis=1)[..., None], 1)
