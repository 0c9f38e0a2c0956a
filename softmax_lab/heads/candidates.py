"""A softmax over the caller's own items, as two-tower retrieval models are trained with.

`loss_i = −log softmax_j(query_i · item_j / temperature − log q_j)[positive_i]`

Items that were drawn with probability q are negatives in proportion to q. Taking log q off their
logits undoes that (Yi et al., 2019, https://doi.org/10.1145/3298689.3346996).
"""

import functools
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.options import Option, check_temperature
from softmax_lab.heads.tokens import Values, check_hidden, flatten, from_rows, weighted_losses
from softmax_lab.ids import check_ids


def candidate_cross_entropy(
    queries: Annotated[Values, "*batch dim"],
    items: Annotated[Values, "items dim"],
    positives: Annotated[Values, "*batch"],
    item_ids: Annotated[Values, "items"] | None = None,
    log_q: Annotated[Values, "items"] | None = None,
    temperature: Values = 1.0,
    weights: Annotated[Values, "*batch"] | None = None,
    reduction: str = "mean",
) -> Float[Array, "..."]:
    """The cross-entropy of each query's positive among `items`, without a queries × items array.

    The items may be the batch's own positives, hard negatives, a list to rank, or all of these
    joined. Products run in the type of `queries`, and sums in at least float32.

    Args:
        queries: `[..., d]`.
        items: `[m, d]`.
        positives: `[...]`, rows of `items`. A negative one masks its query, and one of m or more
            gives NaN.
        item_ids: `[m]`, integers. Another row with the same id as a query's positive is left out
            of that query's softmax, since it is no negative.
        log_q: `[m]`, the log of each item's chance to be among `items`, up to a constant. It is
            subtracted from every logit, the positive's too, after the temperature. +∞ leaves out a
            row, such as one of padding, whatever it holds.
        temperature: Divides the products. It may be traced, and has a gradient.
        weights: `[...]`. A weight of 0 masks its query.
        reduction: `"mean"` is `Σ w·loss / Σ |w|`, `"sum"` is `Σ w·loss`, `"none"` is `w·loss`.

    >>> queries, items = np.ones((1, 2), "f"), np.ones((3, 2), "f")
    >>> loss = candidate_cross_entropy(queries, items, [0], item_ids=[7, 7, 9])
    >>> print(f"{loss:.4f} is ln 2")
    0.6931 is ln 2
    """
    if isinstance(item_ids, list | tuple) and all(isinstance(x, int) for x in item_ids):
        item_ids = np.array(item_ids)
    if isinstance(item_ids, np.ndarray) and item_ids.dtype in (np.int64, np.uint64):
        # Hashed ids need all their 64 bits, which JAX would not keep. Only their equality matters.
        item_ids = np.unique(item_ids, return_inverse=True)[1].reshape(item_ids.shape)
    divisor = check_temperature(temperature)
    return _loss(queries, items, positives, item_ids, log_q, divisor, weights, reduction=reduction)


@functools.partial(sharding.compiled, static_argnames="reduction")
def _loss(
    hidden: Any,
    items: Any,
    targets: Any,
    item_ids: Any,
    log_q: Any,
    temperature: Option,
    weights: Any,
    *,
    reduction: str,
    placement: sharding.Placement,
) -> Array:
    require(
        reduction in ("mean", "sum", "none"),
        f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.",
    )
    items = jnp.asarray(items)
    require(items.ndim == 2 and items.shape[0] != 0, f"items must be [m, d], not {items.shape}.")
    (count, dim), positives = items.shape, check_ids(targets, "positives")
    queries = check_hidden(hidden, dim, "queries")
    require(
        positives.shape == queries.shape[:-1],
        f"positives must have shape {queries.shape[:-1]}, not {positives.shape}.",
    )
    item_ids, log_q = (None if x is None else jnp.asarray(x) for x in (item_ids, log_q))
    for name, values in {"item_ids": item_ids, "log_q": log_q}.items():
        if values is not None:
            require(
                values.shape == (count,), f"{name} must have shape ({count},), not {values.shape}."
            )
    if item_ids is not None:
        check_ids(item_ids, "item_ids")

    rows, targets, shares = flatten(
        queries, positives, weights, vocab_size=count, dim=dim, mean=reduction == "mean"
    )
    offset = None
    if log_q is not None:
        offset = -log_q.astype(precise(rows))
        items = jnp.where(log_q[:, None] == jnp.inf, 0, items)
    block = LogitBlock(rows, items, temperature=temperature, offset=offset)
    softmax = fused.Softmax([block], targets, row_ids=item_ids)
    if reduction != "none":
        return fused.total_loss([softmax], shares, placement)
    losses = fused.cross_entropy(fused.statistics(softmax, placement))
    return from_rows(weighted_losses(shares, losses), positives.shape)
