"""Continues a text token by token, exactly or from a shortlist."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import heads
from softmax_lab.errors import require
from softmax_lab.heads.full import Full
from softmax_lab.heads.prediction.drawing import among_best
from softmax_lab.tasks.language_model import decoding
from softmax_lab.tasks.language_model.decoding import Text
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.task import Params, for_host

MAX_LENGTH = 1_000_000
MOST_ROWS = 32
"""So many prompts are continued at once."""
SHORTLIST_TOP_K = 64
"""With a shortlist and no `top_k`, a token is drawn from this many of the best candidates."""
_TYPICAL_ROWS, _TYPICAL_LENGTH = 32, 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How many tokens to draw, and how. `Head.sample` describes the options."""

    length: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        def is_whole(value: Any, least: int, most: float) -> bool:
            return isinstance(value, numbers.Integral) and least <= int(value) <= most

        def is_number(value: Any) -> bool:
            return np.ndim(value) == 0 and hasattr(value, "__float__")

        require(
            is_whole(self.length, 1, MAX_LENGTH),
            f"length must be a whole number from 1 to {MAX_LENGTH:,}, not {self.length}.",
        )
        require(
            is_number(self.temperature) and 0 <= self.temperature < math.inf,
            f"temperature must be 0 or more, not {self.temperature}.",
        )
        require(
            self.top_k is None or is_whole(self.top_k, 1, math.inf),
            f"top_k must be a whole number of at least 1, not {self.top_k}.",
        )
        require(
            self.top_p is None or (is_number(self.top_p) and 0 < self.top_p <= 1),
            f"top_p must be above 0 and at most 1, not {self.top_p}.",
        )
        require(
            is_whole(self.seed, 0, 2**31 - 1),
            f"seed must be a whole number, at least 0 and below 2**31, not {self.seed}.",
        )


def continuations(
    network: Network,
    params: Params,
    prompts: Sequence[Sequence[int]],
    context: int,
    how: Sampling,
    *,
    ends: Sequence[int],
    index: Any = None,
) -> list[list[int]]:
    """The ids that follow each prompt, up to the first of the `ends`, which is left out.

    With an `index`, they come from its shortlist.
    """
    found: list[list[int]] = [[] for _ in prompts]
    for number, rows in enumerate(_batches(network, prompts, context, how.length)):
        longest = max(len(prompts[row]) for row in rows)
        padded = np.array([[-1] * (longest - len(prompts[row])) + [*prompts[row]] for row in rows])
        own = dataclasses.replace(how, seed=(how.seed + 7919 * number) % 2**31)
        is_open = np.ones(len(rows), bool)
        for _, ids in _steps(network, params, padded, context, own, index):
            is_open &= ~np.isin(ids, ends)
            if not is_open.any():
                break
            for place in np.flatnonzero(is_open):
                found[rows[place]].append(int(ids[place]))
    return found


def _batches(
    network: Network, prompts: Sequence[Sequence[int]], context: int, length: int
) -> Iterator[list[int]]:
    """The prompts' indices, in batches of like lengths, or of equal ones where need be."""

    def kind(row: int) -> int:
        size = len(prompts[row])
        return 0 if decoding.takes_padding(network.body, context, size + length - 1) else size

    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    for _, like in itertools.groupby(order, kind):
        while rows := list(itertools.islice(like, MOST_ROWS)):
            yield rows


def shortlist(network: Network, params: Params, start: Text, context: int) -> Any:
    """An index of the head's table, fitted to the hidden states of text that the model writes.

    Its own text needs no corpus, and is the kind of text that the index will be asked about.
    """
    head = network.head
    require(
        isinstance(head, Full) and head.soft_cap is None,
        "A shortlist needs a head that scores with one matrix and no soft_cap, such as full or "
        f"sampled. This model has head={head.spec}: generate without a shortlist.",
    )
    prompt, how = np.repeat(start, _TYPICAL_ROWS, axis=0), Sampling(length=_TYPICAL_LENGTH)
    typical = jnp.concatenate([h for h, _ in _steps(network, params, prompt, context, how, None)])
    table, bias = params["head"]["embedding"], params["head"]["bias"]
    bias = jnp.zeros(len(table)) if bias is None else bias
    # Rows that only pad the table for a mesh are banned.
    bias = jnp.where(jnp.arange(len(table)) < head.vocab_size, bias, -jnp.inf)
    return heads.shortlist(table, typical, bias)


def _steps(
    network: Network, params: Params, prompt: Text, context: int, how: Sampling, index: Any
) -> Iterator[tuple[Float[Array, "rows dim"], Int[np.ndarray, " rows"]]]:
    """Each step's hidden states, and the ids that were drawn from them."""
    text = np.pad(prompt.astype(np.int32), [(0, 0), (0, how.length)])
    read = decoding.reader(network, params, prompt, context=context, longest=text.shape[1] - 1)
    for place in range(prompt.shape[1], text.shape[1]):
        hidden = read(text[:, :place])
        drawn = _draw(network.head, params["head"], hidden, _key(how.seed, place), how, index)
        text[:, place] = _for_host(drawn)
        yield hidden, text[:, place]


def _draw(
    head: Any, params: Params, hidden: Array, key: PRNGKeyArray, how: Sampling, index: Any
) -> Array:
    temperature, top_p = float(how.temperature), how.top_p and float(how.top_p)
    top_k = how.top_k and min(int(how.top_k), head.vocab_size)
    if index is None:
        return head.sample(params, hidden, key, temperature, top_k=top_k, top_p=top_p)
    k = 1 if temperature == 0 else top_k or min(SHORTLIST_TOP_K, index.candidates)
    require(
        k <= index.candidates,
        f"top_k={k} is more than the shortlist's {index.candidates} candidates. Lower it, or "
        "generate without a shortlist.",
    )
    table = params["embedding"]
    return _draw_from_shortlist(index, table, hidden, key, temperature, top_p, k=k)


@functools.partial(jax.jit, static_argnames="k")
def _draw_from_shortlist(
    index: Any, table: Array, hidden: Array, key: Array, temperature: float, top_p: Any, *, k: int
) -> Array:
    logits, ids = index.top_k(table, hidden, k)
    ones = jnp.ones(len(hidden))
    places = among_best(logits, key, temperature * ones, None if top_p is None else top_p * ones)
    return jnp.take_along_axis(ids, places[:, None], axis=1)[:, 0]


@jax.jit
def _key(seed: int, place: int) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), place)


_for_host = jax.jit(for_host)
