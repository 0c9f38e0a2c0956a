"""Tile sizes and loop order, by the platform that a program is compiled for.

A CPU wants tiles that stay in its cache, and can end a loop wherever the data says. An accelerator
wants large products in loops of static length, because its host must wait for it to learn whether
any other loop goes on.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jax import lax

Result = TypeVar("Result")


class Platform(NamedTuple):
    """The tile sizes that suit a platform. A score is one logit: one word for one token."""

    static_loops: bool
    """Whether loops should have a static length, as an accelerator's."""
    tile_tokens: int
    """Tokens in a tile of the fused loss. Fewer would read the table too often."""
    tile_scores: int
    """Scores that a tile may hold between its two passes."""
    chunk_scores: int
    """Scores in one chunk of words."""
    fewest_rows: int
    """A chunk has at least this many words, however many the tokens."""
    whole_scores: int
    """Up to this many scores a tile, a table is one chunk, which needs no loop."""
    worth_skipping: int
    """From this many multiplications on, it pays to compile a way to skip masked tokens."""
    class_tokens: int
    class_rows: int
    class_pairs: int
    """For a softmax within classes: a tile's tokens, a chunk's rows, and their pairs a turn."""
    class_pieces: int
    """Pieces of classes that are scored at once to predict: see `class_search`."""
    path_nodes: int
    """Nodes of a tree that are scored at once."""
    spelt_words: int
    """Words that the character CNN reads at once."""
    spelt_paths: int
    """Words that the character LSTM spells at once."""
    strip_tokens: int = 320
    """Tokens in a strip of an accelerator's tile. Fewer would be bound by reading the table."""
    strip_width: int = 1025
    """A narrower table's tiles are not cut into strips."""
    narrow: int = 48
    """Below this width, to compute a score takes less time than to fetch it from memory."""


# These were tuned on two x86 cores. A chunk's 2 MB of scores fit their second-level caches.
CPU = Platform(
    static_loops=False,
    tile_tokens=512,
    tile_scores=2**26,
    chunk_scores=2**19,
    fewest_rows=16,
    whole_scores=2**22,
    worth_skipping=2**32,
    class_tokens=8,
    class_rows=128,
    class_pairs=1,
    class_pieces=64,
    path_nodes=256,
    spelt_words=128,
    spelt_paths=128,
)

# These were chosen with the model of an H100's time that `make h100` uses, and have not been timed.
# `worth_skipping` is about a millisecond's work.
ACCELERATOR = Platform(
    static_loops=True,
    tile_tokens=1280,
    tile_scores=2**29,
    chunk_scores=2**26,
    fewest_rows=1024,
    whole_scores=2**25,
    worth_skipping=2**37,
    class_tokens=128,
    class_rows=512,
    class_pairs=256,
    class_pieces=1024,
    path_nodes=2**18,
    spelt_words=2048,
    spelt_paths=8192,
    narrow=256,
)


def by_platform(function: Callable[[Platform], Result]) -> Result:
    """`function(platform)`, for the platform that the program is compiled for.

    That need not be the default back end: a model may be exported from a CPU. Both forms are
    traced, and must give the same shapes. Only one is compiled.
    """
    if CPU == ACCELERATOR:
        return function(CPU)
    return lax.platform_dependent(cpu=lambda: function(CPU), default=lambda: function(ACCELERATOR))
