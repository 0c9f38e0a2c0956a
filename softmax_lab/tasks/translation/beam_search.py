"""Beam search over any model that can name its likeliest next words."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Step = Callable[
    [Int[Array, " rows"], Any], tuple[Float[Array, "rows k"], Int[Array, "rows k"], Any]
]
"""`(last words, state) -> (log-probabilities, ids, state)`, with a row for each hypothesis."""


def beam_search(
    step: Step, state: Any, limits: Int[Array, " batch"], *, beam_size: int, length: int, end: int
) -> Int[Array, "batch length"]:
    """For each sentence, the final hypothesis with the highest log-probability a token.

    A hypothesis is final once it writes `end` or reaches its sentence's limit. It then keeps its
    place in the beam for as long as its total stays among the best.

    Args:
        step: The model.
        state: Its first state. Each leaf leads with `batch × beam_size` rows.
        limits: The most tokens to write for each sentence, at most `length`.
        beam_size: Hypotheses a sentence.
        length: The result's width. `end` pads it.
        end: The id that starts and ends a hypothesis.
    """
    batch = len(limits)
    sentence, shape = jnp.arange(batch)[:, None], (batch, beam_size)

    def advance(carry: Any) -> Any:
        t, words, totals, lengths, final, state = carry
        log_probs, ids, state = step(words[..., t].ravel(), state)
        k = ids.shape[1]
        staying = jnp.where(jnp.arange(k) == 0, 0, -jnp.inf)
        log_probs = jnp.where(final[..., None], staying, log_probs.reshape(*shape, k))
        ids = jnp.where(final[..., None], end, ids.reshape(*shape, k))
        totals, best = jax.lax.top_k((totals[..., None] + log_probs).reshape(batch, -1), beam_size)
        parent, word = (sentence, best // k), ids.reshape(batch, -1)[sentence, best]
        state = jax.tree.map(lambda leaf: leaf[(sentence * beam_size + best // k).ravel()], state)
        words, lengths = words[parent].at[..., t + 1].set(word), (lengths + ~final)[parent]
        return t + 1, words, totals, lengths, (word == end) | (lengths >= limits[:, None]), state

    words = jnp.full((*shape, length + 1), end, jnp.int32)
    totals = jnp.full(shape, -jnp.inf, jnp.float32).at[:, 0].set(0)
    start = 0, words, totals, jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool), state
    _, words, totals, lengths, _, _ = jax.lax.while_loop(lambda c: ~c[4].all(), advance, start)
    return words[sentence[:, 0], jnp.argmax(totals / lengths, axis=1), 1:]
