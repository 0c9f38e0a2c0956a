"""Reads a text that grows, and gives the hidden state after its newest token."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from softmax_lab.models.body import Body
from softmax_lab.models.cache import Cache
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.task import Params

Text = Int[np.ndarray, "rows length"]
Reader = Callable[[Text], Float[Array, "rows dim"]]
"""Each call is given the whole text so far, which must extend that of the call before."""

CHUNK = 64
"""A prompt enters the cache this many tokens at a time, so one program serves every prompt."""
CHUNK_TOKENS = 256
"""A batch takes shorter chunks, of about this many tokens in all."""
FEWEST_IN_A_CHUNK = 8
"""Fewer tokens than this are read faster one by one."""
SMALLEST_CACHE = 128


def reader(
    network: Network, params: Params, prompts: Text, *, context: int, longest: int
) -> Reader:
    """A reader for texts of at most `longest` tokens, by a model that sees `context`.

    The prompts may be padded on the left with −1, if `takes_padding` says so.
    """
    rows, padding = len(prompts), np.argmax(prompts >= 0, axis=1).astype(np.int32)
    if not isinstance(network.body, CausalTransformer):
        return _TokenByToken(network, params, rows, context)
    # A query attends to the whole cache, so that is no larger than the text needs. Its size is a
    # power of two, since each size is compiled anew.
    size = min(context, max(SMALLEST_CACHE, 1 << (longest - 1).bit_length()))
    return _Cached(network, params, size, padding)


def takes_padding(body: Body, context: int, longest: int) -> bool:
    """Whether texts of unequal lengths can be read together. Each would restart its own window."""
    return isinstance(body, CausalTransformer) and longest <= context


def window_start(place: int, context: int) -> int:
    """The first token that a transformer has in view as it reads the one at `place`.

    A full window starts again from its newer half, at position 0. So the model never meets a
    position, or a number of keys, beyond its context.

    >>> [window_start(place, 4) for place in range(9)]
    [0, 0, 0, 0, 2, 2, 4, 4, 6]
    """
    stride = context - context // 2
    return max(0, (place - context) // stride + 1) * stride


class _TokenByToken:
    """Serves any body, through its `decode`."""

    def __init__(self, network: Network, params: Params, rows: int, context: int) -> None:
        self._network, self._params = network, params
        self._carry = network.body.decoding_carry(rows, context)
        self._read = network.body.history

    def __call__(self, text: Text) -> Array:
        history = self._network.body.history
        for place in range(self._read, text.shape[1]):
            recent = text[:, place - history : place + 1]
            hidden, self._carry = _decode(self._network, self._params, recent, self._carry)
        self._read = text.shape[1]
        return hidden


class _Cached:
    """Serves the transformer, whose cache takes many tokens at once and is changed in place."""

    def __init__(self, network: Network, params: Params, size: int, padding: np.ndarray) -> None:
        self._network, self._params, self._size = network, params, size
        self._cache = _empty_cache(network.body, len(padding), size)
        if padding.any():
            self._cache = self._cache._replace(padding=jax.device_put(padding))
        self._start = self._read = 0
        self._chunk = max(FEWEST_IN_A_CHUNK, min(CHUNK, CHUNK_TOKENS // len(padding)))

    def __call__(self, text: Text) -> Array:
        start = window_start(text.shape[1] - 1, self._size)
        if start != self._start:
            self._start, self._read = start, 0
        window = text[:, start:]
        while (unread := window.shape[1] - self._read) > 0:
            count = 1 if unread < FEWEST_IN_A_CHUNK else min(self._chunk, self._size)
            # A chunk that would overhang the cache starts earlier, and reads some tokens again.
            first = min(self._read, self._size - count)
            ids = window[:, first : first + count]
            # No real token sees the padding after it, and later ones overwrite its keys.
            padded = np.pad(ids, [(0, 0), (0, count - ids.shape[1])])
            cache = self._cache._replace(filled=np.full(len(text), first, np.int32))
            hidden, self._cache = self._network.infer(self._params, padded, cache)
            self._read = first + ids.shape[1]
        return _column(hidden, ids.shape[1] - 1)


@jax.jit
def _decode(network: Network, params: Params, ids: Array, carry: Any) -> tuple[Array, Any]:
    hidden, carry = network.decode(params, ids, carry)
    return hidden[:, 0], carry


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(body: Body, rows: int, size: int) -> Cache:
    """It is compiled so that each layer's arrays are buffers of their own, fit to be donated."""
    return body.decoding_carry(rows, size)


@jax.jit
def _column(hidden: Array, place: int) -> Array:
    return hidden[:, place]
