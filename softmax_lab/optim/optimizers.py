"""Optimisers, shaped like optax's, that touch only the rows that a `RowGrad` names."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from softmax_lab.optim.rows import (
    RowGrad,
    global_norm,
    map_grads,
    merge,
    scale,
    to_dense,
    values_of,
    with_values,
)

Rate = Any
"""A number, a traced scalar or an optax schedule."""


def sgd(learning_rate: Rate, *, momentum: float = 0.0) -> optax.GradientTransformation:
    """Gradient descent, equal to `optax.sgd`. Momentum moves every row, and so makes it dense."""
    if momentum:
        dense = optax.stateless(lambda grads, _: to_dense(grads))
        return optax.chain(dense, optax.sgd(learning_rate, momentum=momentum))
    return _on_rows(optax.sgd(learning_rate), linear=True)


def adagrad(
    learning_rate: Rate, *, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> optax.GradientTransformation:
    """Adagrad (Duchi et al., 2011), equal to `optax.adagrad`: a zero gradient changes nothing."""
    return _on_rows(optax.adagrad(learning_rate, initial_accumulator_value, eps))


def lazy_adam(
    learning_rate: Rate, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """Adam on dense leaves and on the rows that a step names; other rows stay bit-identical.

    This is a different optimiser from Adam, which goes on moving a row, and decaying its moments,
    long after its last gradient. Bias correction counts all steps, as in PyTorch's `SparseAdam`.
    """
    return _on_rows(optax.adam(learning_rate, b1, b2, eps))


def clip_by_global_norm(max_norm: Any) -> optax.GradientTransformation:
    """Scales gradients down to a global norm of at most `max_norm`, as optax does dense ones."""

    def clip(grads: Any, params: Any) -> Any:
        grads = merge(grads)
        norm = global_norm(grads)
        return scale(grads, jnp.where(norm <= max_norm, 1, max_norm / norm))

    return optax.stateless(clip)


def _on_rows(
    optimizer: optax.GradientTransformation, *, linear: bool = False
) -> optax.GradientTransformation:
    """Runs an elementwise optimiser on the named rows of its state, and writes those back."""

    def read(table: Any, grad: Any) -> Any:
        return table.at[grad.ids].get(mode="clip") if isinstance(grad, RowGrad) else table

    def write(rows: Any, table: Any, grad: Any) -> Any:
        rows = rows.astype(table.dtype)
        return table.at[grad.ids].set(rows, mode="drop") if isinstance(grad, RowGrad) else rows

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        grads = grads if linear else merge(grads)
        grad_by_slot = optax.tree_map_params(optimizer, lambda _, grad: grad, state, grads)
        rows = jax.tree.map(read, state, grad_by_slot)
        # Without the barrier XLA may read the old rows again after the write, and copy the table.
        values, rows = jax.lax.optimization_barrier(
            optimizer.update(map_grads(values_of, grads), rows)
        )
        state = jax.tree.map(write, rows, state, grad_by_slot)
        return map_grads(with_values, grads, values), state

    return optax.GradientTransformation(optimizer.init, update)
