"""Distributions to draw negative words from, at a cost that does not grow with the vocabulary."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from softmax_lab import variants
from softmax_lab.errors import require
from softmax_lab.heads.vocabulary import counts as frequencies


def unigram(counts: np.ndarray, *, power: float = 0.75) -> np.ndarray:
    """Frequency to a power, as in word2vec. No token has zero mass."""
    require(0 <= power <= 1, f"The proposal's power must be from 0 to 1, not {power}.")
    return frequencies.unigram(counts) ** power


def log_uniform(counts: np.ndarray) -> np.ndarray:
    """Zipf's law by frequency rank r from 0: `log((r + 2) / (r + 1))`."""
    return np.log1p(1 / (frequencies.inverse(frequencies.by_frequency(counts)) + 1))


def uniform(counts: np.ndarray) -> np.ndarray:
    """Every token is equally likely."""
    return np.ones(len(counts))


PROPOSALS: variants.Registry[np.ndarray] = variants.Registry(
    "proposal", {"unigram": unigram, "log_uniform": log_uniform, "uniform": uniform}
)


def probabilities(proposal: variants.Variant[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """A proposal's q, in float64. A function of your own maps counts to positive masses."""
    masses = np.asarray(PROPOSALS.bind(proposal)(counts), np.float64)
    require(
        masses.shape == counts.shape and np.isfinite(masses).all() and (masses > 0).all(),
        "A proposal must give each word a positive, finite mass.",
    )
    masses = frequencies.rescaled(masses)
    return masses / masses.sum()


def alias_table(q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Walker's table: column i yields i if 32 random bits are below its threshold, else its alias.

    Column i starts at the height `V · q_i`, and all must end at 1. The short ones are topped up in
    turn from the tall ones, so running sums of their deficits and surpluses give each its alias
    with no loop. A tall column that has given too much is topped up from the next tall one.

    >>> thresholds, aliases = alias_table(np.array([0.125, 0.875]))
    >>> float(thresholds[0] / 2**32), aliases.tolist()
    (0.25, [1, 1])
    """
    heights = q * len(q)
    is_tall = heights >= min(1, heights.max())
    short, tall = np.flatnonzero(~is_tall), np.flatnonzero(is_tall)
    deficit, surplus = np.r_[0, np.cumsum(1 - heights[short])], np.cumsum(heights[tall] - 1)
    aliases = np.empty(len(q), np.int32)
    aliases[short] = tall.take(np.searchsorted(surplus, deficit[:-1], side="right"), mode="clip")
    aliases[tall] = np.r_[tall[1:], tall[-1]]
    heights[tall] = 1 - (deficit.take(np.searchsorted(deficit, surplus), mode="clip") - surplus)
    return np.clip(np.round(heights * 2**32), 0, 2**32 - 1).astype(np.uint32), aliases


def draw(
    key: PRNGKeyArray,
    thresholds: UInt32[Array, " words"],
    aliases: Int[Array, " words"],
    count: int,
) -> Int[Array, " count"]:
    """Ids drawn with replacement. The column is an integer draw: a float32 would skip ids."""
    column_key, bits_key = jax.random.split(key)
    columns = jax.random.randint(column_key, (count,), 0, len(aliases), jnp.int32)
    stays = jax.random.bits(bits_key, (count,), jnp.uint32) < thresholds[columns]
    return jnp.where(stays, columns, aliases[columns])


def targets_and_others(
    key: PRNGKeyArray, targets: Int[Array, " tokens"], count: int, size: int
) -> Int[Array, " candidates"]:
    """The distinct targets and `count` other ids, uniform without replacement; padded with -1."""
    tokens = targets.size
    if jax.export.is_symbolic_dim(tokens) or size <= 8 * (tokens + count):
        draws = jax.random.permutation(key, size).astype(jnp.int32)
    else:
        # Each draw is new with a chance above 7/8, so too few are new with a chance below 1e-40.
        draws = jax.random.randint(key, (2 * count + 64,), 0, size, jnp.int32)
    # Keep the first occurrence of each id, and of the draws only the first `count` that are new.
    ids = jnp.concatenate([targets, draws])
    order = jnp.argsort(ids, stable=True)
    is_new = jnp.zeros(ids.size, bool).at[order].set(jnp.diff(ids[order], prepend=-1) > 0)
    is_new = is_new.at[tokens:].min(jnp.cumsum(is_new[tokens:]) <= count)
    (places,) = jnp.nonzero(
        is_new, size=jax.core.min_dim(size, tokens + count), fill_value=ids.size
    )
    return ids.at[places].get(mode="fill", fill_value=-1)
