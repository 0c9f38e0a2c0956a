"""A language model as `load_model` gives it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from softmax_lab.errors import InputError, require
from softmax_lab.meshes import spec_of, with_automatic_axes
from softmax_lab.tasks.language_model.generation import Sampling
from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.task import Params

_SHORTEST = 16


class LoadedModel:
    """A trained language model with its tokeniser. `load_model` makes one.

    Attributes:
        head: Its output layer, a `heads.Head`. With `head_params` and the vectors of `hidden`, it
            gives `log_prob`, `top_k` and the rest.
        head_params: The head's parameters, a tied table included.
        context: The tokens that `generate` keeps in view: those of training, unless overridden.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model, self.context = model, model.settings.context
        self.head, self.head_params = model.trained_head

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
        model, ids = self._model, _checked(ids, len(self._model.tokenizer))
        length = ids.shape[1]
        # Each shape is compiled anew, so lengths are rounded up, by at most an eighth.
        step = max(_SHORTEST, (1 << length.bit_length()) // 16)
        extra = min(-length % step, max(self.context - length, 0))
        is_split = isinstance(ids, jax.Array) and any(spec_of(ids))
        read = _read_split if is_split else _read
        return read(model.network, model.params, ids, extra, model.tokenizer.end)

    def generate(
        self,
        prompt: str,
        length: int = 60,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        *,
        shortlist: bool = False,
    ) -> str:
        """The text that follows a prompt, without the prompt.

        Args:
            prompt: Any text, or none.
            length: The number of tokens to draw. An end-of-text token does not stop it.
            temperature: Divides the logits. 0 takes the likeliest token each time.
            top_k: Draws from only this many of the likeliest tokens.
            top_p: Draws from the fewest likeliest tokens whose probabilities sum to this.
            seed: The same seed gives the same text.
            shortlist: Finds the likeliest tokens approximately, with `heads.shortlist`, and draws
                from `top_k` of them, or else from 64. The first such call builds the index.
        """
        require(isinstance(prompt, str), f"A prompt is one string, not a {type(prompt).__name__}.")
        how = Sampling(length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        return self._model.continuation(prompt, how, shortlist=shortlist)


def _read(network: Network, params: Params, ids: Any, extra: int, end: int) -> Array:
    """The hidden vectors of `ids`, which are read with `extra` tokens of padding after them."""
    (rows, length), body = ids.shape, network.body
    xp: Any = jnp if isinstance(ids, jax.Array) else np
    order = xp.argsort(ids < 0, axis=1, stable=True)  # It moves all padding to the right.
    ids = xp.pad(
        xp.take_along_axis(ids, order, 1), [(0, 0), (body.history, extra)], constant_values=end
    )
    hidden = network.infer(params, ids, body.initial_carry(rows))[0][:, :length]
    return jnp.take_along_axis(hidden, xp.argsort(order, axis=1)[..., None], 1)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _read_split(network: Network, params: Params, ids: Array, extra: int, end: int) -> Array:
    """`_read`, for ids that explicit mesh axes split. The vectors are split as the ids are."""
    read = functools.partial(_read, extra=extra, end=end)
    return with_automatic_axes(read, network, params, ids, specs=lambda _: spec_of(ids))


def _checked(ids: Any, size: int) -> Any:
    try:
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    except ValueError:
        raise InputError("The rows of ids differ in length. Pad them with -1.") from None
    require(
        ids.ndim == 2 and ids.size and ids.dtype.kind in "iu",
        f"ids must be whole numbers, [batch, length], and at least one; they are "
        f"{ids.dtype}{list(ids.shape)}. For one text, give model.encode(text)[None].",
    )
    if not isinstance(ids, jax.core.Tracer):
        with jax.ensure_compile_time_eval():  # The caller's `jit` may hold them as a constant.
            largest = int(ids.max())
        require(largest < size, f"Ids run up to {size - 1:,}, but one is {largest:,}.")
    return ids.astype(np.int32)
