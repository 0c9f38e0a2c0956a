"""Fixtures for the modules whose heads are tiny: each platform's loops, with tiny tiles."""

import contextlib

import jax
import pytest

from softmax_lab.heads import tree
from softmax_lab.heads.fused import sizes, tile
from softmax_lab.heads.kernels import blocks, streaming, tiling
from softmax_lab.heads.prediction import class_search, tree_search

# Every loop takes several turns, both sizes of tile occur, and scores are both kept and recomputed.
CPU = tiling.Platform(
    static_loops=False,
    chunk_scores=64,
    fewest_rows=4,
    whole_scores=96,
    worth_skipping=2**40,
    class_tokens=4,
    class_rows=4,
    class_pairs=1,
    class_pieces=3,
    path_nodes=16,
    spelt_words=16,
    spelt_paths=8,
    tile_tokens=16,
    tile_scores=2**20,
    narrow=8,
)
ACCELERATOR = CPU._replace(
    static_loops=True,
    tile_tokens=8,
    tile_scores=400,
    strip_tokens=4,
    strip_width=8,
    chunk_scores=160,
    class_pairs=3,
    worth_skipping=0,
)
SCHEDULES = {
    "all_logits": (ACCELERATOR, "all_logits"),
    "all_logits_in_chunks": (CPU._replace(worth_skipping=0, chunk_scores=150), "all_logits"),
    "cache_tiles": (CPU._replace(worth_skipping=0), None),
    "token_tiles": (ACCELERATOR, None),
    "word_chunks_on_a_cpu": (CPU._replace(worth_skipping=0), "word_chunks"),
    "word_chunks": (ACCELERATOR, "word_chunks"),
}
"""The arguments of `tiles` that lead a summed loss to each of the fused loss's schedules."""

_LIMITS = jax.make_user_context(None)  # It is part of the key of every cache of `jit`.


@contextlib.contextmanager
def tiles(platform, schedule=None):
    """Makes every platform use these limits and, if one is named, that schedule."""
    with pytest.MonkeyPatch.context() as patch, _LIMITS((platform, schedule)):
        patch.setattr(tiling, "CPU", platform)
        patch.setattr(tiling, "ACCELERATOR", platform)
        patch.setattr(streaming, "MIN_CHUNK_WORDS", 16)
        patch.setattr(streaming, "MAX_CHUNK_WORDS", 16)
        patch.setattr(blocks, "WHOLE_SCORES", 96)
        patch.setattr(tree, "TOP_NODES", 5)
        patch.setattr(class_search, "FEWEST_WORDS", 0)
        patch.setattr(class_search, "PIECE_ROWS", 3)
        patch.setattr(class_search, "ROUND_CLASSES", 3)
        patch.setattr(class_search, "ROUND_PIECES", 4)
        patch.setattr(tree_search, "SHARED_LEVELS", 2)
        # An accelerator's products, left to be folded, take forms that a CPU lacks in bfloat16.
        patch.setattr(tile, "_barrier", lambda matrix, _: jax.lax.optimization_barrier(matrix))
        if schedule:
            patch.setattr(sizes, "suits_all_logits", lambda _: schedule == "all_logits")
            patch.setattr(sizes, "suits_token_tiles", lambda _: False)
        yield


@pytest.fixture(autouse=True)
def small_tiles():
    with tiles(CPU):
        yield


@pytest.fixture
def accelerator_tiles():
    with tiles(ACCELERATOR):
        yield
