"""Counts the words that `top_k` would list before each token's target.

A first pass reads the targets' scores, from the chunks that hold any. So they are rounded as the
other words' are, and a word with the same vector as the target ties with it. Of words that tie,
the one that stands first in the scorers' lists comes first.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from softmax_lab.chunks import Chunk
from softmax_lab.heads.kernels import routing, streaming, tiling
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction.exclusion import Exclusion


def target_scores(
    scorers: Sequence[WordScorer], targets: Int[Array, " tokens"], vocab_size: int
) -> Float[Array, " tokens"]:
    """Each target's score, or −∞ if it is not among these scorers' words."""
    tokens, places = targets.shape[0], _places(scorers, targets, vocab_size)

    def step(found: Array, scorer: WordScorer, chunk: Chunk, offset: int) -> Array:
        is_here, rows = _within(chunk, places - offset)

        def look() -> Array:
            scores = streaming.read(scorer, chunk)
            return jnp.where(is_here, scores[rows, jnp.arange(tokens)], found)

        def on_platform(platform: tiling.Platform) -> Array:
            if platform.static_loops:
                return look()
            wanted = routing.largest_in_batch(is_here.sum(dtype=jnp.int32))
            return lax.cond(wanted > 0, look, lambda: found)

        return tiling.by_platform(on_platform)

    zeros, _ = varying_alike((streaming.zeros(scorers, tokens), places))
    return streaming.fold(step, jnp.full_like(zeros, -jnp.inf), scorers, tokens)


def count_above(
    scorers: Sequence[WordScorer],
    targets: Int[Array, " tokens"],
    scores: Float[Array, " tokens"],
    exclusion: Exclusion,
    vocab_size: int,
    *,
    is_split: bool,
) -> Int[Array, " tokens"]:
    """The number of other words, not excluded, that come before the target or score NaN.

    If the table `is_split`, these scorers have a part of it, in the order of the ids.
    """
    tokens, skipped = targets.shape[0], targets[:, None]
    if (lists := exclusion.lists) is not None:
        is_repeat = jnp.pad(lists[:, 1:] == lists[:, :-1], [(0, 0), (1, 0)]) | (lists == skipped)
        skipped = jnp.concatenate([skipped, jnp.where(is_repeat, -1, lists)], axis=1)
    skipped = _places(scorers, skipped, vocab_size)
    places = targets if is_split else skipped[:, 0]

    def step(count: Array, scorer: WordScorer, chunk: Chunk, offset: int) -> Array:
        ids = streaming.ids_at(scorer, chunk.rows)
        counts = chunk.is_new & (ids < vocab_size)  # A split table may have rows of padding.
        if exclusion.mask is not None:
            counts &= ~exclusion.mask[ids]
        chunk_scores = scorer.scores(chunk.start, chunk.length).T
        order = ids if is_split else offset + chunk.rows
        is_above = counts[:, None] & _comes_first(chunk_scores, order[:, None], scores, places)
        is_here, rows = _within(chunk, skipped - offset)
        own = chunk_scores[rows, jnp.arange(tokens)[:, None]], order[rows]
        is_skipped = is_here & counts[rows] & _comes_first(*own, scores[:, None], places[:, None])
        return count + is_above.sum(axis=0, dtype=jnp.int32) - is_skipped.sum(1, dtype=jnp.int32)

    zeros, _ = varying_alike((streaming.zeros(scorers, tokens), (skipped, scores, exclusion)))
    return streaming.fold(step, zeros.astype(jnp.int32), scorers, tokens)


def _comes_first(scores: Array, places: Array, target_scores: Array, target_places: Array) -> Array:
    return ~(scores <= target_scores) | ((scores == target_scores) & (places < target_places))


def _places(scorers: Sequence[WordScorer], ids: Array, vocab_size: int) -> Array:
    """Where these ids stand in the scorers' lists, taken together: −1 if nowhere."""
    if scorers[0].ids is None:
        return ids
    listed = streaming.all_ids(scorers)
    nowhere = jnp.full(vocab_size, -1, jnp.int32)
    return routing.take(routing.put(nowhere, listed, jnp.arange(len(listed))), ids, fill=-1)


def _within(chunk: Chunk, places: Array) -> tuple[Bool[Array, "..."], Array]:
    """Whether each place is among the chunk's new words, and its row in the chunk if so."""
    is_here = (places >= chunk.first) & (places < chunk.start + chunk.length)
    return is_here, jnp.where(is_here, places - chunk.start, 0)
