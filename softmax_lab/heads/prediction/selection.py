"""Selects the best k words. Of words that tie, the one that comes first in the head's list wins."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from softmax_lab import online_softmax
from softmax_lab.chunks import Chunk
from softmax_lab.heads.kernels import streaming
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction.exclusion import Exclusion

Best = tuple[Float[Array, "tokens k"], Int[Array, "tokens k"]]


class Candidates(NamedTuple):
    """The best words of one or more parts of the vocabulary, side by side along the last axis.

    Each part has one `peak`, its largest score, and one `total`, its `Σ exp(score − peak)`.
    """

    scores: Array
    ids: Array
    peak: Array
    total: Array

    def normalized(self, scores: Float[Array, "tokens n"]) -> Float[Array, "tokens n"]:
        """`scores − log Z`, where Z is the sum over all the parts."""
        peak, decay = online_softmax.raised(self.peak, self.peak.max(axis=1, keepdims=True))
        total = jnp.sum(self.total * decay, axis=1, keepdims=True)
        return (scores - peak[:, :1]) - online_softmax.log_total(total)


class Found(NamedTuple):
    """What a pruned search gives: the best k words and, for each token, whether that is proved.

    `is_proved` is None if the search never gives up.
    """

    log_probs: Array
    ids: Array
    is_proved: Array | None


class _Groups(NamedTuple):
    """Each token's best groups of adjacent words: their maxima, first places and scores."""

    maxima: Float[Array, "tokens k"]
    starts: Int[Array, "tokens k"]
    scores: Float[Array, "tokens k size"]

    def taking_in(self, groups: Array, start: Any) -> Any:
        """The best of these and of later `[groups, size, tokens]`, which begin at `start`."""
        (tokens, k, size), maxima = self.scores.shape, lax.stop_gradient(groups).max(axis=1)
        best, winners = lax.top_k(jnp.hstack([self.maxima, maxima.T]), k)
        token, old, new = jnp.arange(tokens)[:, None], jnp.minimum(winners, k - 1), winners - k
        scores = groups[jnp.maximum(new, 0), :, token]
        return _Groups(
            best,
            jnp.where(new < 0, self.starts[token, old], start + size * new),
            jnp.where(new[..., None] < 0, self.scores[token, old], scores),
        )

    def best_words(self) -> Best:
        """The best k scores and their places. With the groups in order, the earlier wins a tie."""
        tokens, k, size = self.scores.shape
        token, (_, order) = jnp.arange(tokens)[:, None], falling(_earliness(self.starts))
        best, winners = lax.top_k(lax.collapse(self.scores[token, order], 1), k)
        return best, self.starts[token, order][token, winners // size] + winners % size


def falling(values: Float[Array, "tokens n"]) -> Best:
    """Each row sorted, largest first, and where each value came from.

    Asked for a whole row, `lax.top_k` would use XLA's sort, which on a CPU is far slower.
    """
    padded = jnp.pad(values, [(0, 0), (0, 1)], constant_values=-jnp.inf)
    ordered, places = lax.top_k(padded, values.shape[1])
    return ordered, places


def candidates(
    scorers: Sequence[WordScorer], tokens: Any, count: int, excluded: Array | None
) -> Candidates:
    """The `count` best words for each token, as one part. `excluded` is a mask over the ids.

    They lie in the `count` groups of words with the largest maxima. A maximum is many times cheaper
    than a selection, so the pass keeps those groups, and selects among their words only at the end.
    """
    words = max(streaming.chunk_length(scorer, tokens) for scorer in scorers)
    # With this size, a chunk has as many groups as the kept groups have words.
    size = 1 << max(0, round(math.log2(words / count) / 2))

    def step(state: Any, scorer: WordScorer, chunk: Chunk, offset: int) -> Any:
        kept, old_peak, total = state
        scores = allowed = streaming.read(scorer, chunk)
        if excluded is not None:
            is_excluded = excluded[streaming.ids_at(scorer, chunk.rows)]
            allowed = jnp.where(is_excluded[:, None], -jnp.inf, scores)
        groups = streaming.grouped(allowed, size)
        kept = kept.taking_in(groups, offset + chunk.start)
        highest = kept.maxima.T if excluded is None else scores
        peak, decay = online_softmax.raised(old_peak, online_softmax.peak_of(highest, axis=0))
        total = decay * total + streaming.sum_exp(scores - peak, axis=0)
        return kept, peak, total

    zeros, _ = varying_alike((streaming.zeros(scorers, tokens), excluded))
    nothing = jnp.full_like(zeros, -jnp.inf, shape=(tokens, count, size))
    kept = _Groups(nothing[..., 0], jnp.zeros_like(nothing[..., 0], jnp.int32), nothing)
    state = kept, jnp.full_like(zeros, jnp.finfo(zeros.dtype).min), zeros
    kept, peak, total = streaming.fold(step, state, scorers, tokens)
    best, places = kept.best_words()
    ids = places if scorers[0].ids is None else streaming.all_ids(scorers)[places]
    return Candidates(best, ids, peak[:, None], total[:, None])


def top_k(found: tuple[Array, Array], k: int, exclusion: Exclusion) -> Best:
    """The best k `(scores, ids)` that no list excludes. If there are just k, they come sorted."""
    best, ids = found
    if exclusion.lists is not None:
        best = jnp.where(exclusion.contains(ids), -jnp.inf, best)
    if best.shape[1] > k:
        best, winners = lax.top_k(best, k)
        ids = jnp.take_along_axis(ids, winners, axis=1)
    return best, jnp.where(best == -jnp.inf, -1, ids)


def best_in_any_order(words: tuple[Array, Array], k: int) -> Best:
    """The best k of some `(scores, places)`, which come and go in no particular order.

    A tie for the last place is therefore settled by `places`.
    """
    scores, places = words
    # A slice of this selection would make XLA sort the whole row instead.
    last = lax.top_k(scores, k)[0].min(axis=1, keepdims=True)
    among_equals = jnp.where(scores == last, _earliness(places), 0)
    _, winners = lax.top_k(jnp.where(scores > last, jnp.inf, among_equals), k)
    return jnp.take_along_axis(scores, winners, 1), jnp.take_along_axis(places, winners, 1)


def merged(old: Best, new: tuple[Array, Array]) -> Best:
    """As many of the best `(scores, places)` as `old` has, in no particular order."""
    scores, places = (jnp.concatenate(pair, axis=1) for pair in zip(old, new, strict=True))
    return best_in_any_order((scores, places), old[0].shape[1])


def in_order(best: Best) -> Best:
    """Sorts `(scores, places)` by falling score, and then by place."""
    negated, places = lax.sort((-best[0], best[1]), num_keys=2)
    return -negated, places


def finished(best: Best, ids: Int[Array, " words"], met_nan: Array, is_proved: Any) -> Found:
    """Sorts what `merged` has kept, and names the words. A token that met a NaN gets NaN."""
    log_probs, places = in_order(best)
    ids = jnp.where((log_probs == -jnp.inf) & ~met_nan[:, None], -1, ids[places])
    return Found(jnp.where(met_nan[:, None], jnp.nan, log_probs), ids, is_proved)


def _earliness(places: Array) -> Array:
    """Positive floats that fall as the places rise, since such floats are ordered as their bits.

    On a CPU, XLA has a fast selection for float32 alone.
    """
    return lax.bitcast_convert_type(0x7F000000 - places.astype(jnp.int32), jnp.float32)
