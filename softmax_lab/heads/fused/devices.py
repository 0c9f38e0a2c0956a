"""Runs the fused loss on each device's own tokens and rows of the table."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.kernels.blocks import LogitBlock, centered
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.sharding import Placement


def on_each_device(
    function: Callable[[list[Softmax], Any, Any], Any],
    softmaxes: Sequence[Softmax],
    per_token: Any,
    shared: Any,
    placement: Placement,
    *,
    summed: bool = False,
) -> Any:
    """`function(softmaxes, per_token, shared)` on each device's part, with the biases centred.

    Its results have an entry for each token or, if `summed`, are summed over the tokens' devices.
    """
    softmaxes = list(map(_with_arrays, softmaxes))
    vocab = placement.vocab if _can_split(softmaxes, placement) else ()

    def on_device(softmaxes: list[Softmax], per_token: Any, shared: Any) -> Any:
        own = [_on_this_device(softmax, placement.manual_vocab + vocab) for softmax in softmaxes]
        results = function(own, per_token, shared)
        return lax.psum(results, placement.tokens) if summed and placement.tokens else results

    if not placement.tokens and not vocab:
        return on_device(softmaxes, per_token, shared)

    tokens, whole = softmaxes[0].tokens, PartitionSpec()
    by_token = PartitionSpec(placement.tokens or None)

    def pad(values: Array, fill: int = 0) -> Array:
        extra = -tokens % placement.parts(placement.tokens)
        return jnp.pad(values, [(0, extra)] + [(0, 0)] * (values.ndim - 1), constant_values=fill)

    def specs(softmax: Softmax) -> Softmax:
        split = jax.tree.map(lambda _: whole, softmax).replace(
            blocks=[sharding.block_specs(block, vocab) for block in softmax.blocks],
            teacher=softmax.teacher and sharding.block_specs(softmax.teacher, vocab),
        )
        return split.map_tokens(lambda *_: by_token)

    in_specs = list(map(specs, softmaxes)), by_token, whole
    results = placement.shard_map(on_device, in_specs, whole if summed else by_token)(
        [softmax.map_tokens(pad) for softmax in softmaxes], jax.tree.map(pad, per_token), shared
    )
    return results if summed else jax.tree.map(lambda values: values[:tokens], results)


def _can_split(softmaxes: Sequence[Softmax], placement: Placement) -> bool:
    """Whether this is one table, whose rows the mesh splits evenly. Any other is gathered."""
    softmax, *others = softmaxes
    block, *more = softmax.blocks
    is_one = not (others or more) and softmax.row_ids is None
    return is_one and (softmax.teacher or block).rows == block.rows and placement.splits(block.rows)


def _on_this_device(softmax: Softmax, axes: tuple[str, ...]) -> Softmax:
    words = softmax.stop
    if axes:
        softmax = softmax.replace(axes=axes, first=softmax.blocks[0].rows * lax.axis_index(axes))
        words = None if words is None else words - softmax.first
    teacher = softmax.teacher and centered([lax.stop_gradient(softmax.teacher)], words, axes)[0]
    return softmax.replace(blocks=centered(softmax.blocks, words, axes), teacher=teacher)


def _with_arrays(softmax: Softmax) -> Softmax:
    """The same softmax with its options as arrays, which autodiff and `shard_map` need."""

    def arrays(options: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x, precise(softmax.blocks[0].features)), options)

    def block(own: LogitBlock) -> LogitBlock:
        return own._replace(**arrays({"soft_cap": own.soft_cap, "temperature": own.temperature}))

    return softmax.replace(
        blocks=list(map(block, softmax.blocks)),
        teacher=softmax.teacher and block(softmax.teacher),
        beta=arrays(softmax.beta),
        stop=None if softmax.stop is None else jnp.asarray(softmax.stop, jnp.int32),
    )
