"""What the schedules sum over their tiles: the loss, and each block's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused import skipping
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import PerToken, Sums
from softmax_lab.heads.kernels.blocks import ABSENT, LogitBlock
from softmax_lab.heads.kernels.precision import precise


class Totals(NamedTuple):
    """The loss of the tiles so far, and its gradients in the fields of an `Objective`."""

    loss: jax.Array
    by_weights: PerToken
    by_scalars: Any


class Objective(NamedTuple):
    """A loss that is summed over the tokens: `loss(softmax, sums, weights, scalars)`."""

    loss: Callable[[Softmax, Sums, PerToken, Any], jax.Array]
    weights: PerToken
    scalars: Any

    def no_totals(self) -> Totals:
        """The totals before the first tile."""
        zero = jnp.zeros_like(self.weights, shape=())
        return Totals(zero, *jax.tree.map(jnp.zeros_like, (self.weights, self.scalars)))

    def add(
        self, totals: Totals, softmax: Softmax, sums: Sums, items: skipping.Items
    ) -> tuple[Totals, Sums]:
        """The totals with a tile's part added, and `∂loss / ∂sums` for its tokens."""
        loss, (cotangents, by_weights, by_scalars) = jax.value_and_grad(self.loss, (1, 2, 3))(
            softmax, sums, skipping.take(self.weights, items), self.scalars
        )
        by_weights = skipping.put(totals.by_weights, items, by_weights)
        by_scalars = jax.tree.map(jnp.add, totals.by_scalars, by_scalars)
        return Totals(totals.loss + loss, by_weights, by_scalars), cotangents


def zeros(block: LogitBlock, *, once: bool = False) -> LogitBlock:
    """Zeros to add to. Each token's row is written once, and so is each word's if `once`."""
    dtype = precise(block.features)
    rest = block._replace(features=ABSENT, table=ABSENT, bias_shift=None)
    table = jnp.zeros_like(block.table, _stored(block.table, dtype) if once else dtype)
    rest = jax.tree.map(lambda values: jnp.zeros_like(values, dtype), rest)
    return rest._replace(features=jnp.zeros_like(block.features), table=table)


def add(grad: LogitBlock, part: LogitBlock, chunk: Chunk, *, once: bool = False) -> LogitBlock:
    """Adds a chunk's part to a block's gradient. A field that the part lacks is left alone.

    If each chunk comes only `once`, its rows are overwritten. The last chunk must then come first,
    since it has zeros in the rows that it shares with its neighbour.
    """
    new = {}
    for name in ("features", "soft_cap", "temperature"):
        if getattr(part, name) is not None:
            new[name] = getattr(grad, name) + getattr(part, name)
    for name, axis in [("table", grad.layout.value), ("bias", 0), ("offset", 0)]:
        if getattr(part, name) is not None:
            new[name] = (chunk.put if once else chunk.add)(
                getattr(grad, name), getattr(part, name), axis
            )
    return grad._replace(**new)


def rounded(grad: LogitBlock, block: LogitBlock) -> LogitBlock:
    """The finished gradient, less the padding of `Softmax.aligned`, in the type that is kept."""
    like = block._replace(bias_shift=None)
    grad = jax.tree.map(lambda own, x: jax.lax.slice(own, (0,) * x.ndim, x.shape), grad, like)
    return grad._replace(table=grad.table.astype(_stored(block.table, grad.table.dtype)))


def _stored(table: jax.Array, wide: jnp.dtype) -> jnp.dtype:
    """A float16 table's gradient stays wide until it has met the loss's scale, or it underflows."""
    return table.dtype if table.dtype == jnp.bfloat16 else wide
