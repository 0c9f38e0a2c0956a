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

from softmax_lab import online_softmax
from softmax_lab.chunks import Chunk, first_rows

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
    parts = []
    for scorer in scorers:
        firsts, length = chunks_of(scorer, tokens)
        if length == scorer.size:
            parts.append(scorer.scores(0, length))
            continue

        def put(whole: Array, first: Array, scorer: Any = scorer, length: int = length) -> Any:
            chunk = Chunk(first, length, scorer.size)
            return chunk.put(whole, scorer.scores(chunk.start, length), axis=1), None

        empty = jnp.zeros_like(zeros(scorers, tokens), shape=(tokens, scorer.size))
        parts.append(lax.scan(put, empty, firsts)[0])
    return jnp.concatenate(parts, axis=1)


def log_probs(
    scorers: Sequence[WordScorer], targets: Int[Array, " tokens"]
) -> Float[Array, " tokens"]:
    """`z_y − log Σ exp z`. Its gradient scores each chunk again, rather than keep them all."""
    parts = []
    for scorer in scorers:
        firsts, length = chunks_of(scorer, targets.shape[0])

        def sums(first: Array, scorer: WordScorer = scorer, length: int = length) -> Any:
            chunk = Chunk(first, length, scorer.size)
            scores = jnp.where(chunk.is_new, scorer.scores(chunk.start, length), -jnp.inf)
            is_target = (ids_at(scorer, chunk.rows) == targets[:, None]) & chunk.is_new
            peak = online_softmax.peak_of(scores, axis=1)
            others = jnp.exp(jnp.where(is_target, -jnp.inf, scores - peak[:, None])).sum(axis=1)
            return peak, jnp.where(is_target, scores, 0).sum(axis=1), others

        parts.append(lax.map(jax.checkpoint(sums), firsts))
    peaks, target, others = map(jnp.concatenate, zip(*parts, strict=True))
    peak, decay = online_softmax.raised(peaks, peaks.max(axis=0))
    target = jnp.where(targets < 0, 0, target.sum(axis=0) - peak[0])
    return online_softmax.log_prob(target, (others * decay).sum(axis=0))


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
        firsts, length = chunks_of(scorer, tokens)

        def turn(state: Any, first: Array, given: Any = (scorer, length, offset)) -> Any:
            scorer, length, offset = given
            return step(state, scorer, Chunk(first, length, scorer.size), offset), None

        if length == scorer.size:
            state = step(state, scorer, Chunk(0, length, length), offset)
        else:
            state, _ = lax.scan(turn, state, firsts)
        offset += scorer.size
    return state


def read(scorer: WordScorer, chunk: Chunk) -> Scores:
    """A chunk's scores, with −∞ for the words that an earlier chunk has covered."""
    return jnp.where(chunk.is_new[:, None], scorer.scores(chunk.start, chunk.length).T, -jnp.inf)


def grouped(scores: Scores, size: int) -> Float[Array, "groups size tokens"]:
    """Runs of `size` adjacent words. The last is filled up with −∞."""
    padded = jnp.pad(scores, [(0, -len(scores) % size), (0, 0)], constant_values=-jnp.inf)
    return padded.reshape(len(padded) // size, size, scores.shape[1])


def chunks_of(scorer: WordScorer, tokens: Any) -> tuple[Array, int]:
    """The `first` of each of a scorer's chunks, and the chunks' length."""
    length = min(scorer.size, scorer.chunk_words or usual_chunk_words(tokens))
    return first_rows(scorer.size, length), length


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
    return jnp.zeros_like(scorers[0].scores(0, chunks_of(scorers[0], tokens)[1])[:, 0])


def ids_at(scorer: WordScorer, places: Array) -> Array:
    """The ids of the words at these places in a scorer's list."""
    return (places if scorer.ids is None else scorer.ids[places]).astype(jnp.int32)


def all_ids(scorers: Sequence[WordScorer]) -> Int[Array, " words"]:
    """The ids of all the scorers' words, in order."""

    def ids_of(scorer: WordScorer) -> Array:
        return (jnp.arange(scorer.size) if scorer.ids is None else scorer.ids).astype(jnp.int32)

    return jnp.concatenate([ids_of(scorer) for scorer in scorers])
