"""Turns a user's linear layer and batch into the `fused.Softmax` that the exact losses compute."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.kernels.blocks import LogitBlock, TableLayout
from softmax_lab.heads.options import (
    Option,
    check_max_memory,
    check_soft_cap,
    check_temperature,
)
from softmax_lab.heads.tokens import (
    check_hidden,
    flatten,
    from_rows,
    weighted_losses,
)
from softmax_lab.ids import check_ids

VocabAxis = str | tuple[str, ...] | None

compiled = functools.partial(
    sharding.compiled,
    static_argnames=(
        "reduction",
        "reverse",
        "layout",
        "teacher_layout",
        "vocab_axis",
        "words",
        "max_memory",
    ),
)
"""`jax.jit` for a function of a linear layer, which is also given the keyword `placement`."""


def options(
    soft_cap: Any,
    temperature: Any,
    layout: str,
    vocab_size: Any,
    vocab_axis: VocabAxis,
    max_memory: Any,
) -> dict[str, Any]:
    """The layer's checked options, as `softmax_of` takes them."""
    is_static = isinstance(vocab_size, numbers.Integral)
    return {
        "soft_cap": check_soft_cap(soft_cap),
        "temperature": check_temperature(temperature),
        "layout": layout,
        "vocab_axis": vocab_axis,
        "max_memory": check_max_memory(max_memory),
        # A whole number is static, and can then be checked against the matrix.
        **({"words": int(vocab_size)} if is_static else {"stop": vocab_size}),
    }


def softmax_of(
    hidden: Any,
    embedding: Any,
    targets: Any,
    bias: Any,
    weights: Any,
    reduction: str,
    wanted: fused.ExtraSums,
    placement: sharding.Placement,
    *,
    soft_cap: Option,
    temperature: Option,
    layout: str,
    vocab_axis: VocabAxis,
    max_memory: int | None,
    words: int | None = None,
    stop: Array | None = None,
) -> tuple[fused.Softmax, Array]:
    """The softmax of the flat batch, and each token's share of the loss."""
    require(
        reduction in ("mean", "sum", "none"),
        f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.",
    )
    block = checked_block(hidden, embedding, bias, soft_cap, temperature, layout)
    rows = all_rows(block, placement)
    require(
        words is None or 1 <= words <= rows,
        f"vocab_size must be from 1 to the matrix's {rows} rows, not {words}.",
    )
    size = (words or rows) if stop is None else jnp.minimum(check_ids(stop, "vocab_size"), rows)
    require(jnp.ndim(size) == 0, f"vocab_size must be one number, not {jnp.shape(size)}.")
    features, ids, shares = flatten(
        block.features, targets, weights, vocab_size=size, dim=block.width, mean=reduction == "mean"
    )
    softmax = fused.Softmax(
        [block._replace(features=features)],
        ids,
        stop=None if stop is None and size == rows else size,
        wanted=wanted,
        max_memory=max_memory,
    )
    return softmax, shares


def all_rows(block: LogitBlock, placement: sharding.Placement) -> int:
    """The rows of the whole table, of which the caller's own `shard_map` may show only a part."""
    return block.rows * jax.lax.axis_size(placement.manual_vocab)


def checked_block(
    hidden: Any,
    table: Any,
    bias: Any,
    cap: Option,
    temperature: Option,
    layout: str,
    prefix: str = "",
) -> LogitBlock:
    """The layer's logits, once their shapes agree. `prefix` begins the arguments' names."""
    require(layout in ("vd", "dv"), f"{prefix}layout must be 'vd' or 'dv', not {layout!r}.")
    table, order = jnp.asarray(table), TableLayout[layout.upper()]
    require(
        table.ndim == 2 and table.shape[order.value],
        f"{prefix}embedding must be {'[V, d]' if layout == 'vd' else '[d, V]'}, not {table.shape}.",
    )
    rows, width = table.shape[order.value], table.shape[1 - order.value]
    if bias is not None:
        bias = jnp.asarray(bias)
        require(bias.shape == (rows,), f"{prefix}bias must have shape ({rows},), not {bias.shape}.")
    hidden = jnp.asarray(hidden)
    require(
        hidden.shape[-1:] != (rows,) or rows == width,
        f"{prefix}hidden is {rows} wide, but {prefix}embedding is {table.shape}. Is its "
        f"{prefix}layout {layout[::-1]!r}?",
    )
    hidden = check_hidden(hidden, width, f"{prefix}hidden")
    return LogitBlock(hidden, table, bias, cap, temperature, layout=order)


def reduced(
    softmax: fused.Softmax,
    shares: Array,
    reduction: str,
    hidden: Any,
    placement: sharding.Placement,
    token_loss: fused.TokenLoss,
    loss_options: dict[str, Option],
) -> Array:
    """The tokens' losses times their shares, summed unless the reduction is "none"."""
    if reduction != "none":
        return fused.total_loss([softmax], shares, placement, token_loss, **loss_options)
    losses = token_loss(fused.statistics(softmax, placement), **loss_options)
    return from_rows(weighted_losses(shares, losses), jnp.asarray(hidden).shape[:-1])
