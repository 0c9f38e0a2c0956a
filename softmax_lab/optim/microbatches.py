"""A step's loss and gradients, summed over parts of its batch that are computed one at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.optim.rows import RowGrad, map_grads, map_values

LossAndGrad = Callable[[Any, Any, PRNGKeyArray], tuple[Array, Any, Any]]
"""`(carry, batch, key) -> (loss, grads, carry)`."""


def accumulated(
    loss_and_grad: LossAndGrad, count: int, weight: Callable[[Any], Array] | None
) -> LossAndGrad:
    """The same function, which holds the activations of only one of `count` microbatches at once.

    With wᵢ the `weight` of microbatch i, such as its number of tokens, the loss is
    Σ wᵢ·lossᵢ / Σ wᵢ, and the gradients are summed likewise. Without a `weight`, each is 1.
    """
    if count == 1:
        return loss_and_grad
    loss_and_grad = jax.jit(loss_and_grad)  # It is traced once, for its shapes and for the scan.

    def over_microbatches(carry: Any, batch: Any, key: PRNGKeyArray) -> tuple[Array, Any, Any]:
        carries, batches = _split((carry, batch), count)
        weights = jax.vmap(weight)(batches) if weight else jnp.ones(count)
        shares = weights / jnp.where(weights.sum() == 0, 1, weights.sum())
        arguments = carries, batches, jax.random.split(key, count)

        def add_next(totals: Any, microbatch: Any) -> tuple[Any, Any]:
            index, own_arguments = microbatch
            loss, grads, carry = loss_and_grad(*own_arguments)
            # A microbatch without tokens has the mean 0 / 0, and must add nothing.
            share = shares[index]
            weighted = map_values(lambda x: jnp.where(share == 0, 0, share * x), (loss, grads))
            return map_grads(lambda a, b: _add(a, b, index, count), totals, weighted), carry

        shapes = jax.eval_shape(loss_and_grad, *jax.tree.map(lambda leaf: leaf[0], arguments))
        zeros = map_grads(lambda shape: _zero_total(shape, count), shapes[:2])
        (loss, grads), carries = jax.lax.scan(add_next, zeros, (jnp.arange(count), arguments))
        return loss, grads, _join(carries)

    return over_microbatches


def _split(tree: Any, count: int) -> Any:
    """Microbatch i gets rows i, i + count, …, so each device keeps the rows that it has."""

    def split(leaf: Any) -> Any:
        require(
            leaf.ndim and len(leaf) % count == 0,
            f"microbatches={count} must divide the leading axis of each array of the task's batch "
            f"and carry, but one has the shape {leaf.shape}.",
        )
        return leaf.reshape(len(leaf) // count, count, *leaf.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(split, tree)


def _join(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 0, 2), tree)


def _zero_total(grad: Any, count: int) -> Any:
    """The sum of no gradients. A row-sparse one has a slot for each row that it may hold."""
    if not isinstance(grad, RowGrad):
        return jnp.zeros(grad.shape, jnp.result_type(grad.dtype, jnp.float32))
    slots = min(count * grad.ids.size, grad.size)
    rows = jnp.zeros((slots, *grad.rows.shape[1:]), jnp.result_type(grad.rows.dtype, jnp.float32))
    return RowGrad(jnp.full(slots, grad.size, jnp.int32), rows, grad.size)


def _add(total: Any, grad: Any, index: Array, count: int) -> Any:
    """Adds microbatch `index`. The ids are kept, since a lazy optimiser updates only their rows."""
    if not isinstance(grad, RowGrad):
        return total + grad.astype(total.dtype)
    ids, rows = grad.ids.astype(jnp.int32), grad.rows.astype(total.rows.dtype)
    if count * ids.size < grad.size:  # Each microbatch fills slots of its own.
        ids = jax.lax.dynamic_update_slice_in_dim(total.ids, ids, index * ids.size, 0)
        rows = jax.lax.dynamic_update_slice_in_dim(total.rows, rows, index * len(rows), 0)
    else:  # Each row of the table has one slot.
        rows = total.rows.at[ids].add(rows, mode="drop")
        ids = total.ids.at[ids].set(ids, mode="drop")
    return RowGrad(ids, rows, grad.size)
