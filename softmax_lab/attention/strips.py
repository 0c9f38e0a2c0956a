"""A loop over strips of queries, each against all the keys that it might see.

A strip holds whole rows of scores, so any normaliser applies, and so does any JAX transform. The
backward pass computes each strip again, which keeps memory linear in the length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.attention.mods import is_mod, map_pairwise
from softmax_lab.attention.threshold import THRESHOLD
from softmax_lab.attention.visibility import Visibility, is_symbolic

STRIP = 128
"""Queries in a strip, which then stays in a CPU's cache."""
ACCELERATOR_SCORES = 2**26
"""Scores in an accelerator's strip. Smaller kernels would be bound by their launches."""
MAX_WHOLE_SCORES = 512 * 512
"""Up to this many scores a head, keeping them costs less than computing them again."""
STAGES = 4
"""Causal queries go in this many loops, each with the keys up to its last query.

That computes 1/8 of the square in vain. More stages would waste less, and compile for longer.
"""

Strip = Callable[[Any, Visibility, Any], Any]
"""`(per_query, visibility, per_key) -> per_query`: trees of `[batch, heads, length, dim]`."""


def fits_whole(queries: Any, keys: Any) -> bool:
    """Whether all the scores at once take little memory, or no more than one strip."""
    if is_symbolic(queries):
        return False
    return queries <= STRIP or (not is_symbolic(keys) and queries * keys <= MAX_WHOLE_SCORES)


def size_on_accelerator(batch: Any, heads: Any, queries: Any, keys: Any) -> int:
    """The queries in a strip: a multiple of `STRIP`, with at least two strips to a stage."""
    if is_symbolic(batch, heads, queries, keys):
        return STRIP
    size = min(ACCELERATOR_SCORES // max(1, batch * heads * keys), queries // (2 * STAGES))
    return STRIP * max(1, size // STRIP)


def map_strips(
    strip: Strip,
    per_query: Any,
    visibility: Visibility,
    per_key: Any,
    *,
    size: int = STRIP,
    staged: bool = True,
) -> Any:
    """`strip` of all queries, `size` at a time, leaving out keys that their positions alone hide.

    Without `staged`, only a window's keys are left out.
    """
    queries, keys = visibility.query_positions.shape[2], visibility.key_positions.shape[3]
    left, right, offset = visibility.left, visibility.right, visibility.offset

    def in_strips(per_query: Any, visibility: Visibility, per_key: Any) -> Any:
        if fits_whole(visibility.query_positions.shape[2], keys):
            return strip(per_query, visibility, per_key)
        return _map_rows(lambda rows: recomputed(*rows, per_key), (per_query, visibility), size)

    recomputed = _checkpoint(strip)
    if left is not None and right is not None and visibility.query_positions.shape[0] == 1:
        # Keys are sliced for a chunk of strips at a time, so that the slices total five times
        # the keys at most. They are inputs of the loop, whose gradient then takes linear time.
        chunk = jax.core.min_dim(queries, STRIP * max(1, (left + right) // (4 * STRIP)))
        span = jax.core.min_dim(keys, chunk + left + right)
        if is_symbolic(span) or span <= keys // 2:
            return _map_windows(in_strips, per_query, visibility, per_key, chunk, span)
    if not staged or right is None or offset is None or is_symbolic(queries, keys):
        return in_strips(per_query, visibility, per_key)

    unit = size // 2 if size < queries <= 2 * size else size
    stage = unit * max(1, -(-queries // (unit * STAGES)))
    results = []
    for row in range(0, max(queries, 1), stage):
        rows = slice(row, min(row + stage, queries))
        end = min(keys, max(1, offset + rows.stop + right))
        columns = slice(0 if left is None else min(max(0, offset + row - left), end - 1), end)
        seen = _slice(_slice(visibility, 2, rows), 3, columns)
        results.append(in_strips(_slice(per_query, 2, rows), seen, _slice(per_key, 2, columns)))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), *results)


def _checkpoint(strip: Callable[..., Any]) -> Callable[..., Any]:
    policy = jax.checkpoint_policies.save_only_these_names(THRESHOLD)
    return jax.checkpoint(strip, policy=policy, prevent_cse=False)


def _map_windows(
    function: Strip, per_query: Any, visibility: Visibility, per_key: Any, chunk: Any, span: Any
) -> Any:
    """`function` of each chunk of queries, with the `span` keys from its first query's window."""
    assert visibility.first is not None
    queries, keys = visibility.query_positions.shape[2], visibility.key_positions.shape[3]
    first_rows = jnp.arange(-(-queries // chunk)) * chunk
    starts = jnp.clip(visibility.first[0, 0, first_rows, 0], 0, keys - span)

    def window(tree: Any, axis: int, start: Array) -> Any:
        return map_pairwise(
            lambda x: (
                x if x.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(x, start, span, axis)
            ),
            tree,
        )

    def of_chunk(rows: tuple[Any, Visibility], start: Array, per_key: Any) -> Any:
        return function(rows[0], window(rows[1], 3, start), per_key)

    spans = jax.vmap(lambda start: window(per_key, 2, start))(starts)
    return _map_rows(_checkpoint(of_chunk), (per_query, visibility), chunk, starts, spans)


def _map_rows(
    function: Callable[..., Any], tree: tuple[Any, Visibility], size: Any, *per_block: Any
) -> Any:
    """`function(rows, *per_block[i])` for each block i of `size` rows, which lie on axis 2."""
    length = tree[1].query_positions.shape[2]
    blocks = -(-length // size)
    if blocks * size != length:  # Zeros could make NaN in a normaliser, so the last row repeats.
        rows = jnp.minimum(jnp.arange(blocks * size), length - 1)
        per_query, visibility = map_pairwise(
            lambda x: x if x.shape[2] == 1 else x[:, :, rows], tree
        )
        tree = per_query, visibility.with_real_queries(length)
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_mod)
    by_row = {i: x for i, x in enumerate(leaves) if not is_mod(x) and x.shape[2] != 1}

    def split(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*x.shape[:2], blocks, size, x.shape[3]), 2, 0)

    def of_block(inputs: tuple[dict[int, Array], Any]) -> Any:
        rows, others = inputs
        return function(structure.unflatten(rows.get(i, x) for i, x in enumerate(leaves)), *others)

    def join(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*x.shape[:3], size, x.shape[4]))
        return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], blocks * size, -1)[:, :, :length]

    varying = {i: split(x) for i, x in by_row.items()}
    return jax.tree.map(join, jax.lax.map(of_block, (varying, per_block)))


def _slice(tree: Any, axis: int, part: slice) -> Any:
    return map_pairwise(
        lambda x: x if x.shape[axis] == 1 else x[(slice(None),) * axis + (part,)], tree
    )
