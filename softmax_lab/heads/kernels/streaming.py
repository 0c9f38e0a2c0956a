"""Goes over the whole vocabulary while holding only a chunk of its scores at a time.

This serves any head that can score a run of words. Scores are always compared with the largest so
far, and never with log Z, which could not hold their differences if they were all large.

A chunk is laid out as `[words, tokens]`. A CPU then multiplies by the table as it lies in memory,
and a reduction over words runs along whole vectors of tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from softmax_lab import chunks, online_softmax
from softmax_lab.chunks import Chunk

CHUNK_SCORES = 2**21
"""The scores held at once, over all tokens."""
MAX_CHUNK_WORDS = 2**14
MIN_CHUNK_WORDS = 2**8

Scores = Float[Array, "words tokens"]


class WordScorer(NamedTuple):
    """A list of words that can be scored any run at a time. `Head.sweeps` returns some of these.

    Attributes:
        size: The number of words.
        scores: `(start, count) -> [tokens, count]`. `start` may be traced, and stays in bounds.
        ids: The words' ids, unless they are `0 … size - 1`.
        chunk_words: How many words to score at once. By default that follows from the number of
            tokens.
    """

    size: int
    scores: Callable[[Any, int], Array]
    ids: Array | None = None
    chunk_words: int | None = None

    def shifted(self, offset: Array) -> Any:
        """The same words, with a number for each token added to its scores."""
        return self._replace(scores=lambda *run: (self.scores(*run).T + offset).T)


def at_most_zero(log_probs: Array) -> Array:
    """A logit and its log Z are rounded apart, which could leave a certain word just above 0."""
    return log_probs - lax.stop_gradient(jnp.maximum(log_probs, 0))


def collect(scorers: Sequence[WordScorer]) -> Float[Array, "tokens words"]:
    """All scores, in the order of the ids."""
    scores = jnp.concatenate([scorer.scores(0, scorer.size) for scorer in scorers], axis=1)
    if scorers[0].ids is None:
        return scores
    ids = all_ids(scorers)
    return scores[:, jnp.zeros_like(ids).at[ids].set(jnp.arange(len(ids), dtype=ids.dtype))]


def in_order(scorers: Sequence[WordScorer], tokens: Any) -> Float[Array, "tokens words"]:
    """All scores, in the scorers' own order. Unlike `collect`, it computes them chunk by chunk."""

    def of_scorer(scorer: WordScorer) -> Array:
        def put(whole: Array, chunk: Chunk) -> Array:
            return chunk.put(whole, scorer.scores(chunk.start, chunk.length), axis=1)

        empty = jnp.zeros_like(zeros(scorers, tokens), shape=(tokens, scorer.size))
        return chunks.fold(put, empty, scorer.size, chunk_length(scorer, tokens))

    return jnp.concatenate(list(map(of_scorer, scorers)), axis=1)


def log_probs(
    scorers: Sequence[WordScorer], targets: Int[Array, " tokens"]
) -> Float[Array, " tokens"]:
    """`z_y − log Σ exp z`. Its gradient scores each chunk again, rather than keep them all."""

    def add(state: Any, scorer: WordScorer, chunk: Chunk) -> Any:
        peak, target, others = state
        scores = jnp.where(chunk.is_new, scorer.scores(chunk.start, chunk.length), -jnp.inf)
        is_target = (ids_at(scorer, chunk.rows) == targets[:, None]) & chunk.is_new
        peak, decay = online_softmax.raised(peak, online_softmax.peak_of(scores, axis=1))
        terms = jnp.exp(jnp.where(is_target, -jnp.inf, scores - peak[:, None]))
        target += jnp.where(is_target, scores, 0).sum(axis=1)
        return peak, target, decay * others + terms.sum(axis=1)

    def step(state: Any, scorer: WordScorer, chunk: Chunk, _: int) -> Any:
        return jax.checkpoint(lambda state: add(state, scorer, chunk))(state)

    zero = zeros(scorers, targets.shape[0]) + jnp.zeros_like(targets)
    peak, target, others = fold(step, (online_softmax.lowest(zero), zero, zero), scorers, zero.size)
    return online_softmax.log_prob(jnp.where(targets < 0, 0, target - peak), others)


def fold(
    step: Callable[[Any, WordScorer, Chunk, int], Any],
    state: Any,
    scorers: Sequence[WordScorer],
    tokens: Any,
) -> Any:
    """Folds `step(state, scorer, chunk, offset)` over every chunk of every scorer.

    `offset` is the number of words in the earlier scorers.
    """
    offset = 0
    for scorer in scorers:

        def visit(state: Any, chunk: Chunk, scorer: Any = scorer, offset: int = offset) -> Any:
            return step(state, scorer, chunk, offset)

        state = chunks.fold(visit, state, scorer.size, chunk_length(scorer, tokens))
        offset += scorer.size
    return state


def read(scorer: WordScorer, chunk: Chunk) -> Scores:
    """A chunk's scores, with −∞ for the words that an earlier chunk has covered."""
    return jnp.where(chunk.is_new[:, None], scorer.scores(chunk.start, chunk.length).T, -jnp.inf)


def grouped(scores: Scores, size: int) -> Float[Array, "groups size tokens"]:
    """Runs of `size` adjacent words. The last is filled up with −∞."""
    padded = jnp.pad(scores, [(0, -len(scores) % size), (0, 0)], constant_values=-jnp.inf)
    return padded.reshape(len(padded) // size, size, scores.shape[1])


def chunk_length(scorer: WordScorer, tokens: Any) -> int:
    """The words in each of a scorer's chunks."""
    return min(scorer.size, scorer.chunk_words or usual_chunk_words(tokens))


def usual_chunk_words(tokens: Any, most: int = MAX_CHUNK_WORDS) -> int:
    """The length of a chunk for this many tokens: a power of two."""
    fitting = CHUNK_SCORES // tokens if isinstance(tokens, int) else 2**11  # Else it is symbolic.
    words = max(MIN_CHUNK_WORDS, min(MAX_CHUNK_WORDS, most, fitting))
    return 1 << (words.bit_length() - 1)


def sum_exp(gaps: Float[Array, "*words tokens"], axis: int) -> Array:
    """`Σ exp(gaps)` along an axis of words."""
    terms = jnp.exp(gaps)
    if gaps.shape[-1] == 1:
        # On a CPU, XLA would fuse the terms into a kernel that vectorises along the last axis only.
        terms = jnp.where(gaps == -jnp.inf, 0, terms)
    return terms.sum(axis=axis)


def zeros(scorers: Sequence[WordScorer], tokens: Any) -> Float[Array, " tokens"]:
    """A zero for each token, of the scores' type. The scores themselves are never computed."""
    return jnp.zeros_like(scorers[0].scores(0, chunk_length(scorers[0], tokens))[:, 0])


def ids_at(scorer: WordScorer, places: Array) -> Array:
    """The ids of the words at these places in a scorer's list."""
    return (places if scorer.ids is None else scorer.ids[places]).astype(jnp.int32)


def all_ids(scorers: Sequence[WordScorer]) -> Int[Array, " words"]:
    """The ids of all the scorers' words, in order."""

    def ids_of(scorer: WordScorer) -> Array:
        return (jnp.arange(scorer.size) if scorer.ids is None else scorer.ids).astype(jnp.int32)

    return jnp.concatenate([ids_of(scorer) for scorer in scorers])
