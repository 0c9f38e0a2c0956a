"""How a stream of tokens is cut into batches, for training and for evaluation."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

EVALUATION_ROWS = 32
SHORTEST_EVALUATION_ROW = 2048
FEWEST_EVALUATION_TOKENS = 512


def consecutive_starts(
    size: int, batch_size: int, context: int, step: Array
) -> Int[Array, " batch"]:
    """Evenly spaced readers that go round the text, each from where its last window ended."""
    windows = -(-size // context)
    first = np.arange(batch_size) * windows // batch_size
    return (first.astype(np.uint32) + jnp.uint32(step % windows)) % windows * context


def random_starts(size: int, batch_size: int, key: PRNGKeyArray) -> Int[Array, " batch"]:
    """Independent places in the text, for a body that carries no state."""
    return jax.random.randint(key, (batch_size,), 0, size).astype(jnp.uint32)


def read(
    tokens: Int[Array, " size"], starts: Int[Array, " batch"], context: int, history: int
) -> Int[Array, "batch window"]:
    """`context` targets from each start, after the `history` + 1 tokens before them."""
    offsets = np.arange(-history - 1, context) % len(tokens)
    return tokens[(starts[:, None] + offsets.astype(np.uint32)) % len(tokens)]


def evaluation_rows(size: int, context: int) -> tuple[int, int]:
    """How many stretches of a text are read side by side, and the length of each.

    Each starts without state, so they are few and long, and do not depend on the training batch.
    """
    shortest = max(-(-size // EVALUATION_ROWS), min(size, SHORTEST_EVALUATION_ROW))
    length = -(-shortest // context) * context
    return -(-size // length), length


def evaluation_windows(
    tokens: np.ndarray, context: int, history: int, end: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inputs and targets, `[windows, rows, ...]`, in which each token is a target once.

    The id `end` stands before the text, and the target −1 pads. Windows come several at a time if
    they are small, since a head reads its whole table however few the tokens.
    """
    rows, length = evaluation_rows(len(tokens), context)
    group = min(-(-FEWEST_EVALUATION_TOKENS // (rows * context)), length // context)
    for first in range(0, length, group * context):
        starts = first + context * np.arange(group)[:, None, None]
        places = starts + length * np.arange(rows)[:, None] + np.arange(-history - 1, context)
        ids = np.where(places < 0, end, tokens.take(places, mode="clip"))
        targets = np.where((places < len(tokens)) & (starts < length), ids, -1)
        yield ids[..., :-1], targets[..., history + 1 :]
