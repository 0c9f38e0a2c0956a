"""Takes blocks out of the operands, and puts a block's results back.

JAX moves a start to 0 along an axis that a part spans, so an array may be broadcast along any axis.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.attention.kernels.blocks import BlockShape, Schedule
from softmax_lab.attention.mods import map_pairwise
from softmax_lab.attention.scoring import Operands


def shape_of(operands: Operands) -> BlockShape:
    """The shape of all the scores."""
    batch, heads, queries, _ = operands.queries.q.shape
    return BlockShape(batch, heads, queries, operands.k.shape[2])


def padded(operands: Operands, schedule: Schedule) -> Operands:
    """The operands in whole blocks. The keys that this adds are hidden."""
    size, keys = schedule.block, shape_of(operands).keys
    queries, visibility = pad((operands.queries, operands.visibility), 2, size.queries, "edge")
    visibility = visibility.with_real_queries(shape_of(operands).queries)
    if schedule.band or keys % size.keys == 0:
        return Operands(queries, visibility, operands.k, operands.v)
    k, v = pad((operands.k, operands.v), 2, size.keys)
    visibility, limit = pad(visibility, 3, size.keys, "edge"), jnp.full((1,) * 4, keys, jnp.int32)
    visibility = dataclasses.replace(
        visibility,
        key_positions=jnp.arange(k.shape[2], dtype=jnp.int32).reshape(1, 1, 1, -1),
        end=limit if visibility.end is None else jnp.minimum(visibility.end, limit),
    )
    return Operands(queries, visibility, k, v)


def pad(tree: Any, axis: int, multiple: int, mode: str = "constant") -> Any:
    """Pads an axis to a multiple, in the arrays that are not broadcast along it."""

    def pad_one(x: Array) -> Array:
        widths = [(0, -n % multiple if i == axis and n > 1 else 0) for i, n in enumerate(x.shape)]
        return jnp.pad(x, widths, mode) if widths[axis][1] else x

    return map_pairwise(pad_one, tree)


def block(operands: Operands, start: BlockShape, size: BlockShape) -> Operands:
    """The operands of one block."""
    group = shape_of(operands).heads // operands.k.shape[1]
    k, v = _cut(
        (operands.k, operands.v),
        (start.batch, start.heads // group, start.keys, 0),
        (size.batch, max(1, size.heads // group), size.keys, None),
    )
    return Operands(
        rows(operands.queries, start, size), _cut(operands.visibility, start, size), k, v
    )


def rows(tree: Any, start: BlockShape, size: BlockShape) -> Any:
    """One block's part of arrays that are `[batch, heads, queries, dim]`."""
    return _cut(tree, start._replace(keys=0), size._replace(keys=None))


def put(tree: Any, parts: Any, start: Sequence[Any]) -> Any:
    """The arrays, with the parts written at a start."""

    def put_one(x: Array, part: Array) -> Array:
        at = _within(x, start)
        return jax.lax.dynamic_update_slice(x, part, at, allow_negative_indices=False)

    return jax.tree.map(put_one, tree, parts)


def add(tree: Any, parts: Any, start: Sequence[Any]) -> Any:
    """The arrays, with the parts added at a start."""
    sums = jax.tree.map(
        lambda x, part: _cut(x, start, part.shape) + part.astype(x.dtype), tree, parts
    )
    return put(tree, sums, start)


def _cut(tree: Any, start: Sequence[Any], size: Sequence[int | None]) -> Any:
    def cut_one(x: Array) -> Array:
        sizes = [min(n, wanted or n) for n, wanted in zip(x.shape, size, strict=True)]
        return jax.lax.dynamic_slice(x, _within(x, start), sizes, allow_negative_indices=False)

    return map_pairwise(cut_one, tree)


def _within(x: Array, start: Sequence[Any]) -> list[Array]:
    """The start in x, which may be a lane's own part of the heads."""
    batch, head, row, column = map(jnp.int32, start)
    return [batch, jax.lax.rem(head, jnp.int32(x.shape[1])), row, column]
