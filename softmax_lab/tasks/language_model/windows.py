"""How a stream of tokens is cut into batches, for training and for evaluation."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

EVALUATION_ROWS = 32
SHORTEST_EVALUATION_ROW = 2048
FEWEST_EVALUATION_TOKENS = 512


def consecutive_starts(
    size: int, batch_size: int, context: int, rows: np.ndarray, steps: np.ndarray
) -> Int[np.ndarray, " rows"]:
    """Evenly spaced readers that go round the text, each from where its last window ended.

    Gives the place of each of these rows of the batch, at the step beside it.
    """
    windows, rows = -(-size // context), rows.astype(np.int64)
    spacing, remainder = divmod(windows, batch_size)
    first = rows * spacing + rows * remainder // batch_size  # ⌊row · windows / batch_size⌋
    return (first + steps) % windows * context


def draw_places(size: int, batch_size: int, key: PRNGKeyArray) -> UInt32[Array, "batch 2"]:
    """Independent places in the text, for a body that carries no state, in two 32-bit halves."""
    if size >= 2**31:
        return jax.random.bits(key, (batch_size, 2), jnp.uint32)
    low = jax.random.randint(key, (batch_size,), 0, size).astype(jnp.uint32)
    return jnp.stack([jnp.zeros_like(low), low], axis=1)


def random_starts(size: int, places: UInt32[np.ndarray, "rows 2"]) -> Int[np.ndarray, " rows"]:
    """What `draw_places` drew, as whole numbers, which a device may lack the bits for."""
    high, low = places.astype(np.uint64).T
    return ((high << np.uint64(32) | low) % np.uint64(size)).astype(np.int64)


def read(
    tokens: Int[np.ndarray, " size"], starts: Int[np.ndarray, " rows"], context: int, history: int
) -> Int[np.ndarray, "rows window"]:
    """`context` targets from each start, after the `history` + 1 tokens before them."""
    places = starts[:, None] + np.arange(-history - 1, context)
    return np.asarray(tokens)[places % len(tokens)].astype(np.int32, copy=False)


def evaluation_rows(size: int, context: int) -> tuple[int, int]:
    """How many parts of a text are read side by side, and the length of each.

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
        ids = np.where(places < 0, end, tokens.take(places, mode="clip").astype(np.int32))
        targets = np.where((places < len(tokens)) & (starts < length), ids, -1)
        yield ids[..., :-1], targets[..., history + 1 :]
