"""An embedding matrix's gradient as its nonzero rows, and arithmetic on pytrees that hold one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from softmax_lab.errors import require
from softmax_lab.ids import check_ids, narrow_ids
from softmax_lab.meshes import spec_of, with_automatic_axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGrad:
    """The gradient of an embedding matrix with `size` rows: `rows[i]` adds to row `ids[i]`.

    Plain optax and `jax.tree.map` would sum the ids into norms and add them together. Use the
    functions of `softmax_lab.optim`, or `optim.to_dense` first.

    Attributes:
        ids: `[n]`. An id may repeat. The id `size` pads, and its row is ignored.
        rows: `[n, ...]`.
        size: The number of rows in the matrix.
        distinct: Whether it is known that no id repeats, and that any padding is last and zero.
    """

    ids: Any
    rows: Any
    size: int = dataclasses.field(metadata={"static": True})
    distinct: bool = dataclasses.field(default=False, metadata={"static": True})


def embedding_grad(table: ArrayLike, ids: ArrayLike, cotangent: ArrayLike) -> RowGrad:
    """The gradient of `table`, given the `cotangent` of `table[ids]`. Negative ids are padding.

    Gather the rows outside the function that you differentiate, and pass their gradient here.
    """
    size, *width = jnp.shape(table)
    if isinstance(ids, np.ndarray | np.generic):
        largest = np.max(ids, initial=0)
        require(largest <= size, f"ids holds {largest}, but the table has only {size} rows.")
    ids, cotangent = check_ids(ids, "ids"), jnp.asarray(cotangent)
    require(
        cotangent.shape == (*ids.shape, *width),
        f"cotangent must be shaped like table[ids], {(*ids.shape, *width)}, not {cotangent.shape}.",
    )

    def flattened(ids: Array, cotangent: Array) -> RowGrad:
        ids = ids.ravel().astype(jnp.int32 if ids.dtype.itemsize < 4 else ids.dtype)
        ids = jnp.where((ids < 0) | (ids > size), size, ids).astype(jnp.int32)
        rows = cotangent.reshape(ids.size, *width).astype(jnp.result_type(cotangent, jnp.float32))
        return RowGrad(ids, rows, size)

    return with_automatic_axes(flattened, ids, cotangent)


def to_dense(grads: Any) -> Any:
    """The same tree with each `RowGrad` as a whole array, fit for plain optax."""

    def dense(grad: Any) -> Any:
        if not isinstance(grad, RowGrad):
            return grad
        return _add_to(jnp.zeros((grad.size, *grad.rows.shape[1:]), grad.rows.dtype), grad)

    return map_grads(dense, grads)


def add(a: Any, b: Any) -> Any:
    """The sum of two trees of gradients, as tied embeddings need. Two `RowGrad`s stay sparse."""

    def plus(x: Any, y: Any) -> Any:
        if isinstance(x, RowGrad) and isinstance(y, RowGrad):
            require(x.size == y.size, f"Cannot add gradients of {x.size} and of {y.size} rows.")
            ids, rows = jnp.concatenate([x.ids, y.ids]), jnp.concatenate([x.rows, y.rows])
            return RowGrad(ids, rows, x.size)
        return _add_to(y, x) if isinstance(x, RowGrad) else _add_to(x, y)

    return map_grads(plus, a, b)


def scale(grads: Any, factor: ArrayLike) -> Any:
    """A tree of gradients times a number."""
    return map_values(lambda values: (values * factor).astype(values.dtype), grads)


def global_norm(grads: Any) -> Array:
    """The Euclidean norm of the dense gradients that the tree stands for."""
    leaves = jax.tree.leaves(map_grads(values_of, merge(grads)))
    squares = (jnp.sum(jnp.square(x.astype(jnp.result_type(x, jnp.float32)))) for x in leaves)
    return jnp.sqrt(sum(squares))


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`. Under `jit` with `params` donated, rows are written in place."""
    return jax.tree.map(lambda p, u: _add_to(p, u).astype(jnp.result_type(p)), params, updates)


def merge(grads: Any) -> Any:
    """Sums the rows of repeated ids, as anything that squares a gradient must do first."""

    def merged(grad: RowGrad) -> RowGrad:
        ids, slots = distinct_ids(grad.ids, grad.size)
        rows = jnp.zeros((ids.size, *grad.rows.shape[1:]), grad.rows.dtype)
        return RowGrad(ids, rows.at[slots].add(grad.rows, mode="drop"), grad.size, distinct=True)

    def if_needed(grad: Any) -> Any:
        needed = isinstance(grad, RowGrad) and not grad.distinct
        return with_automatic_axes(merged, narrow_ids(grad)) if needed else grad

    return map_grads(if_needed, grads)


def distinct_ids(ids: Array, size: int) -> tuple[Array, Array]:
    """The distinct ids, ascending and padded with `size`, and the slot of each given id there.

    The slot of an id that pads is past the end.
    """
    ordered = jnp.sort(ids, stable=False)
    is_new = ordered != jnp.concatenate([jnp.full(1, -1, ids.dtype), ordered[:-1]])
    distinct = jnp.full(jax.core.min_dim(ids.size, size), size, ids.dtype)
    distinct = distinct.at[jnp.cumsum(is_new) - 1].set(ordered, mode="drop")
    return distinct, jnp.where(ids < size, jnp.searchsorted(distinct, ids), distinct.size)


def map_grads(function: Callable[..., Any], *trees: Any) -> Any:
    """`jax.tree.map` that takes a `RowGrad` as one leaf."""
    return jax.tree.map(function, *trees, is_leaf=lambda leaf: isinstance(leaf, RowGrad))


def values_of(grad: Any) -> Any:
    """A `RowGrad`'s rows, or a dense gradient itself."""
    return grad.rows if isinstance(grad, RowGrad) else grad


def with_values(grad: Any, values: Any) -> Any:
    """The inverse of `values_of`."""
    return dataclasses.replace(grad, rows=values) if isinstance(grad, RowGrad) else values


def map_values(function: Callable[[Array], Array], grads: Any) -> Any:
    """Applies a linear function to each gradient, leaving ids alone."""
    return map_grads(lambda grad: with_values(grad, function(jnp.asarray(values_of(grad)))), grads)


def _add_to(table: Any, grad: Any) -> Array:
    table = jnp.asarray(table)
    if not isinstance(grad, RowGrad):
        return table + grad
    require(len(table) == grad.size, f"A gradient of {grad.size} rows met a table of {len(table)}.")
    require(
        grad.rows.shape[1:] == table.shape[1:],
        f"Gradient rows of shape {grad.rows.shape[1:]} met a table of shape {table.shape}.",
    )
    if table.dtype != jnp.result_type(table, grad.rows):
        grad = merge(grad)  # Added one by one, a frequent id's rows would each be rounded away.

    def added(table: Array, grad: RowGrad) -> Array:
        return table.at[grad.ids].add(grad.rows.astype(table.dtype), mode="drop")

    return with_automatic_axes(added, table, narrow_ids(grad), specs=lambda _: spec_of(table))
