"""Draws words from `softmax(scores / temperature)`, whole or cut to its likeliest words.

Every draw is by the Gumbel-max trick: the largest of `log mass + Gumbel noise` wins. A group of
words is drawn by its mass first, and then a word within it, so that little noise is needed. At
temperature 0 there is no noise, and the first of the best words wins.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from softmax_lab import online_softmax
from softmax_lab.chunks import Chunk
from softmax_lab.heads.kernels import streaming
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.kernels.streaming import WordScorer

PerToken = Float[Array, " tokens"]


class Draw(NamedTuple):
    """A word from each of one or more parts of the vocabulary, side by side along the last axis.

    `perturbed_mass` is the log of a part's tempered mass relative to its `peak`, plus Gumbel noise.
    """

    ids: Array
    peak: Array
    perturbed_mass: Array


def draw(scorers: Sequence[WordScorer], tokens: Any, key: PRNGKeyArray, temperature: Any) -> Draw:
    """One word for each token, as one part. The temperature is a number, or one for each token."""
    group_key, word_key = jax.random.split(key)
    size = _group_size(max(streaming.chunk_length(scorer, tokens) for scorer in scorers))

    def step(state: Any, scorer: WordScorer, chunk: Chunk, offset: int) -> Any:
        old_peak, best, kept, kept_start = state
        groups = streaming.grouped(streaming.read(scorer, chunk), size)
        peaks = online_softmax.peak_of(groups, axis=1)
        peak = jnp.maximum(old_peak, peaks.max(axis=0))
        log_masses = jnp.log(streaming.sum_exp(tempered(groups - peaks[:, None], temperature), 1))
        noise = gumbel(jax.random.fold_in(group_key, offset + chunk.first), peaks)
        perturbed = tempered(peaks - peak, temperature) + (temperature > 0) * noise
        perturbed += jnp.where((temperature > 0) | (log_masses == -jnp.inf), log_masses, 0)
        group, perturbed_mass = lax.argmax(perturbed, 0, jnp.int32), perturbed.max(axis=0)
        best += tempered(old_peak - peak, temperature)
        wins = perturbed_mass > best
        kept = jnp.where(wins[:, None], groups[group, :, jnp.arange(tokens)], kept)
        kept_start = jnp.where(wins, offset + chunk.start + size * group, kept_start)
        return peak, jnp.maximum(perturbed_mass, best), kept, kept_start

    zeros, _ = varying_alike((streaming.zeros(scorers, tokens), (key, jnp.asarray(temperature))))
    lowest, nothing = (jnp.full_like(zeros, x) for x in (jnp.finfo(zeros.dtype).min, -jnp.inf))
    kept = jnp.full_like(zeros, -jnp.inf, shape=(tokens, size))
    state = lowest, nothing, kept, jnp.zeros_like(zeros, jnp.int32)
    peak, perturbed_mass, scores, start = streaming.fold(step, state, scorers, tokens)
    places = start + categorical(word_key, scores, zeros + temperature)
    ids = places if scorers[0].ids is None else streaming.all_ids(scorers)[places]
    return Draw(ids[:, None], peak[:, None], perturbed_mass[:, None])


def winner(drawn: Draw, temperature: PerToken) -> Int[Array, " tokens"]:
    """The word of the part with the highest perturbed mass."""
    gaps = drawn.peak - drawn.peak.max(axis=1, keepdims=True)
    perturbed = drawn.perturbed_mass + tempered(gaps, temperature[:, None])
    return jnp.take_along_axis(drawn.ids, perturbed.argmax(axis=1, keepdims=True), axis=1)[:, 0]


def among_best(
    scores: Float[Array, "tokens k"],
    key: PRNGKeyArray,
    temperature: PerToken,
    top_p: PerToken | None,
) -> Int[Array, " tokens"]:
    """A place in each token's list of scores, which is sorted with the best first."""
    if top_p is not None:
        p = jax.nn.softmax(tempered(scores - scores[:, :1], temperature[:, None]))
        before = jnp.cumulative_sum(p, axis=1, include_initial=True)[:, :-1]
        is_past = (before >= top_p[:, None]) & (before > 0) & (top_p[:, None] < 1)
        scores = jnp.where(is_past, -jnp.inf, scores)
    return categorical(key, scores, temperature)


def from_nucleus(
    scores: Float[Array, "tokens words"], key: PRNGKeyArray, temperature: PerToken, top_p: PerToken
) -> Int[Array, " tokens"]:
    """A place in each token's nucleus, drawn by rejection, which needs no sort.

    A word is in the nucleus if the words that rank before it have less mass than `top_p`. If the
    drawn word is not, then neither is any word after it, so the next draw is among those before
    it. That halves their mass on average. Whichever round succeeds, it gives each word of the
    nucleus a chance in proportion to its mass.
    """
    (tokens, words), size = scores.shape, _group_size(scores.shape[1])
    groups = jnp.pad(scores, [(0, 0), (0, -words % size)], constant_values=-jnp.inf)
    groups = groups.reshape(tokens, -1, size)
    places = jnp.arange(groups.shape[1] * size, dtype=jnp.int32).reshape(-1, size)
    gaps = groups - online_softmax.peak_of(scores, axis=1)[:, None, None]
    masses = jnp.exp(tempered(gaps, temperature[:, None, None]))
    token = jnp.arange(tokens)

    def draw_from(masses: Array, group_masses: Array, round_: Array | int) -> Array:
        group_key, word_key = jax.random.split(jax.random.fold_in(key, round_))
        noise = gumbel(group_key, group_masses)
        group = lax.argmax(jnp.log(group_masses) + noise, 1, jnp.int32)
        within = jnp.log(masses[token, group])
        return size * group + lax.argmax(within + gumbel(word_key, within), 1, jnp.int32)

    def test(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        round_, place, is_done = state
        score, pivot = scores[token, place][:, None, None], place[:, None, None]
        before = jnp.where((groups > score) | ((groups == score) & (places < pivot)), masses, 0)
        group_masses = before.sum(axis=2)
        mass = group_masses.sum(axis=1)
        is_done |= ~((mass >= top_p * total) & (mass > 0))
        return (
            round_ + 1,
            jnp.where(is_done, place, draw_from(before, group_masses, round_)),
            is_done,
        )

    group_masses = masses.sum(axis=2)
    total = group_masses.sum(axis=1)
    first = draw_from(masses, group_masses, 0)
    first, is_done = varying_alike((first, (top_p >= 1) | (temperature <= 0)))
    start = jnp.int32(1), first, is_done
    _, place, _ = lax.while_loop(lambda state: ~state[2].all(), test, start)
    # At temperature 0 the group with the first of the best words is found by its maximum.
    group = lax.argmax(groups.max(axis=2), 1, jnp.int32)
    best = size * group + lax.argmax(groups[token, group], 1, jnp.int32)
    return jnp.where(temperature > 0, place, best)


def tempered(gaps: Array, temperature: Any) -> Array:
    """`gaps / temperature`, for gaps of at most 0 and any temperature from 0 to ∞."""
    inverse = (1 / jnp.clip(temperature, 1e-20, 1e20)).astype(gaps.dtype)
    return gaps * inverse


def gumbel(key: PRNGKeyArray, like: Array) -> Array:
    """Gumbel noise whose tail reaches far enough to draw words with p below 2⁻²³."""
    return jax.random.gumbel(key, like.shape, like.dtype, mode="high")


def categorical(key: PRNGKeyArray, scores: Array, temperature: PerToken) -> Int[Array, " tokens"]:
    """A place in each token's short list of scores."""
    temperature = temperature[:, None]
    logits = tempered(scores - online_softmax.peak_of(scores, axis=1)[:, None], temperature)
    return lax.argmax(logits + (temperature > 0) * gumbel(key, logits), 1, jnp.int32)


def _group_size(words: int) -> int:
    """About √words, for which the two draws need the least noise."""
    return 1 << (words.bit_length() // 2)
