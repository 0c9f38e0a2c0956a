"""Optimisers, shaped like optax's, that touch only the rows that a `RowGrad` names."""

from typing import Any

import jax.numpy as jnp
import optax

from softmax_lab.optim.rows import (
    global_norm,
    map_grads,
    merge,
    scale,
    to_dense,
    values_of,
    with_values,
)
from softmax_lab.optim.rowwise import rowwise

Rate = Any
"""A number, a traced scalar or an optax schedule."""


def sgd(learning_rate: Rate, *, momentum: float = 0.0) -> optax.GradientTransformation:
    """Gradient descent, equal to `optax.sgd`. Momentum moves every row, and so makes it dense."""
    if momentum:
        dense = optax.stateless(lambda grads, _: to_dense(grads))
        return optax.chain(dense, optax.sgd(learning_rate, momentum=momentum))
    plain = optax.sgd(learning_rate)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        values, state = plain.update(map_grads(values_of, grads), state)
        return map_grads(with_values, grads, values), state

    return optax.GradientTransformation(plain.init, update)


def adagrad(
    learning_rate: Rate, *, initial_accumulator_value: float = 0.1, eps: float = 1e-7
) -> optax.GradientTransformation:
    """Adagrad (Duchi et al., 2011), equal to `optax.adagrad`: a zero gradient changes nothing."""
    return rowwise(optax.adagrad(learning_rate, initial_accumulator_value, eps))


def lazy_adam(
    learning_rate: Rate, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """Adam on dense leaves and on the rows that a step names; other rows stay bit-identical.

    This is a different optimiser from Adam, which goes on moving a row, and decaying its moments,
    long after its last gradient. Bias correction counts all steps, as in PyTorch's `SparseAdam`.
    """
    return rowwise(optax.adam(learning_rate, b1, b2, eps))


def clip_by_global_norm(max_norm: Any) -> optax.GradientTransformation:
    """Scales gradients down to a global norm of at most `max_norm`, as optax does dense ones."""

    def clip(grads: Any, params: Any) -> Any:
        grads = merge(grads)
        norm = global_norm(grads)
        return scale(grads, jnp.where(norm <= max_norm, 1, max_norm / norm))

    return optax.stateless(clip)
