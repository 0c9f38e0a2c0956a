"""A text's surprisal, −log p, under a language model: in all, by token and by position."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from softmax_lab.data.packing import Rows
from softmax_lab.data.tokenizers import Tokenizer
from softmax_lab.errors import require
from softmax_lab.heads.base import Head
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.tasks.language_model import windows
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.task import Params, for_host

TOKENS_AT_ONCE = 2048
"""A transformer reads as many windows side by side as this allows, and at least one."""
_LENGTH_STEP = 256


@dataclasses.dataclass(frozen=True)
class Surprisal:
    """For each word, how often a text holds it and the sum of −log p over those places.

    `positions` holds the same for each place in the window. It is None for a body to which that
    place means nothing, since it carries state or reads a fixed history.
    """

    counts: np.ndarray
    nats: np.ndarray
    positions: "Surprisal | None" = None

    def perplexity(self, words: slice | np.ndarray = slice(None)) -> float:
        """The perplexity over the places that hold one of these words."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.nats[words].sum() / self.counts[words].sum()))

    def by_rank(self, training_counts: np.ndarray) -> dict[int, float]:
        """The perplexity of the 10 commonest words, of the next 90, and so on, by last rank."""
        ranked = np.argsort(-training_counts, kind="stable")
        return Surprisal(self.counts[ranked], self.nats[ranked])._in_bands(10, first=10)

    def by_position(self) -> dict[int, float]:
        """The perplexity after 1 token of a window, after 2, after 3 to 4, 5 to 8 and so on."""
        return self.positions._in_bands(2, first=1) if self.positions else {}

    def _in_bands(self, ratio: int, *, first: int) -> dict[int, float]:
        """The perplexity in bands that grow by this ratio, by the end of each band."""
        size = len(self.counts)
        ends = [end for power in range(size.bit_length()) if (end := first * ratio**power) < size]
        bands = map(slice, [0, *ends], [*ends, size])
        return {band.stop: self.perplexity(band) for band in bands if self.counts[band].any()}

    def _add(self, places: np.ndarray, log_probs: np.ndarray) -> None:
        np.add.at(self.counts, places, 1)
        np.subtract.at(self.nats, places, log_probs)


def measure(
    network: Network,
    params: Params,
    tokens: np.ndarray,
    tokenizer: Tokenizer,
    *,
    context: int,
    stride: int | None,
    most_rows: int,
) -> Surprisal:
    """Predicts each token once, in windows of `context`. An end of text stands before the first.

    A transformer's windows start `stride` tokens apart, and it reads at most `most_rows` at once.
    """
    body, longest = network.body, min(context, len(tokens))
    if isinstance(body, CausalTransformer):
        stride = context if stride is None else stride
        require(
            1 <= stride <= context,
            f"stride must be from 1 to the context, {context}, not {stride}.",
        )
        scored = _by_transformer(network, params, tokens, tokenizer, context, stride, most_rows)
    else:
        require(stride is None, "A stride needs a transformer, whose windows can overlap.")
        scored = _by_any_body(network, params, tokens, context, tokenizer)
    has_state = jax.tree.leaves(jax.eval_shape(lambda: body.initial_carry(1)))
    return _summed(scored, network.head.vocab_size, 0 if has_state or body.history else longest)


def measure_rows(network: Network, params: Params, rows: Rows, most_rows: int) -> Surprisal:
    """The surprisal of the targets of packed rows."""
    count, context = rows.ids.shape
    size = min(max(1, TOKENS_AT_ONCE // context), most_rows, count)

    def scored(first: int) -> tuple[np.ndarray, Array]:
        places = first + np.arange(size)
        ids, targets, segments = (array.take(places, axis=0, mode="clip") for array in rows)
        targets = np.where(places[:, None] < count, targets, -1)
        hidden, _ = network.infer(params, ids, (), segments)
        return targets, _log_probs(network.head, params["head"], hidden, targets)

    return _summed(map(scored, range(0, count, size)), network.head.vocab_size, 0)


def _summed(scored: Iterable[tuple[np.ndarray, Array]], size: int, places: int) -> Surprisal:
    """Adds up targets' log-probabilities by id and, over so many `places`, by position."""
    positions = Surprisal(np.zeros(places, np.int64), np.zeros(places)) if places else None
    found = Surprisal(np.zeros(size, np.int64), np.zeros(size), positions)
    for targets, log_probs in scored:
        real = targets >= 0
        values = np.asarray(log_probs, np.float64)[real]
        found._add(targets[real], values)
        if positions:
            positions._add(np.nonzero(real)[-1], values)
    return found


def _by_any_body(
    network: Network, params: Params, tokens: np.ndarray, context: int, tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, Array]]:
    body = network.body
    context = min(context, _rounded_up(len(tokens)))
    carry = body.initial_carry(windows.evaluation_rows(len(tokens), context)[0])
    for ids, targets in windows.evaluation_windows(tokens, context, body.history, tokenizer.end):
        log_probs, carry = _read_windows(network, params, carry, ids, targets)
        yield targets, log_probs


def _by_transformer(
    network: Network,
    params: Params,
    tokens: np.ndarray,
    tokenizer: Tokenizer,
    context: int,
    stride: int,
    most_rows: int,
) -> Iterator[tuple[np.ndarray, Array]]:
    """Its windows are independent, so memory is bounded by taking a few at a time."""
    size, overlap = len(tokens), context - stride
    count = max(1, -(-(size - overlap) // stride))
    rows = min(max(1, TOKENS_AT_ONCE // context), most_rows, count)
    for first in range(0, count * stride, rows * stride):
        length = min(context, _rounded_up(size - first))
        starts = first + stride * np.arange(rows)[:, None]
        places = starts + np.arange(-1, length)
        ids = np.where(places < 0, tokenizer.end, tokens.take(places, mode="clip").astype(np.int32))
        is_new = (places < size) & ((starts == 0) | (places >= starts + overlap))
        targets = np.where(is_new, ids, -1)[:, 1:]
        inputs = ids[:, :-1]
        if tokenizer.opening is not None:
            inputs, targets = _opened(ids[:, 1:], targets, tokenizer)
        hidden, _ = network.infer(params, inputs, ())
        yield targets, _log_probs(network.head, params["head"], hidden, targets)


def _opened(
    text: np.ndarray, targets: np.ndarray, tokenizer: Tokenizer
) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and targets of windows that each open with one opening token, never predicted."""
    assert tokenizer.opening is not None
    has_one = text[:, :1] == tokenizer.opening
    inputs = np.where(has_one, text, np.insert(text[:, :-1], 0, tokenizer.opening, axis=1))
    targets = np.where(has_one, np.insert(targets[:, 1:], text.shape[1] - 1, -1, axis=1), targets)
    is_opening = (targets == tokenizer.opening) & (tokenizer.opening != tokenizer.end)
    return inputs, np.where(is_opening, -1, targets)


def _rounded_up(length: int) -> int:
    """Texts of about one length share a program."""
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


@jax.jit
def _log_probs(head: Head, params: Params, hidden: Array, targets: Array) -> Array:
    return for_host(head.log_prob(params, hidden, targets))


@jax.jit
def _read_windows(network: Network, params: Params, carry: Any, ids: Array, targets: Array) -> Any:
    carry, hidden = jax.lax.scan(lambda c, own: network.hidden(params, own, c)[::-1], carry, ids)
    return _log_probs(network.head, params["head"], hidden, targets), carry
