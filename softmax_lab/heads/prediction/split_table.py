"""Predicts from a table whose rows are split over devices, without gathering it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from softmax_lab.heads.kernels import sharding
from softmax_lab.heads.kernels.blocks import ABSENT, LogitBlock, block_scorer, centered
from softmax_lab.heads.kernels.streaming import WordScorer

Parts = TypeVar("Parts")
Search = Callable[[list[WordScorer], Any, Any, Array | None], Parts]
"""`(scorers, tokens, per_token, device) -> parts`, each of them `[tokens, n]`."""


def search(
    function: Search[Parts],
    block: LogitBlock,
    words: int,
    per_token: Any,
    placement: sharding.Placement,
) -> Parts:
    """`function` over each device's part of the first `words` rows.

    The results come back side by side. The arrays in `per_token` have an entry for each token.
    `device` numbers the devices, and is None if the table is whole.
    """
    tokens = block.features.shape[0]
    if not placement.splits(block.rows):
        return function([block_scorer(centered([block], words)[0], words)], tokens, per_token, None)
    token_axes = placement.tokens if tokens % placement.parts(placement.tokens) == 0 else ()

    def on_device(features: Array, per_token: Any, own: LogitBlock) -> Parts:
        first = own.rows * lax.axis_index(placement.vocab)
        (own,) = centered([own._replace(features=features)], words - first, placement.vocab)
        logits = block_scorer(own, own.rows, first + jnp.arange(own.rows))

        def scores(start: Any, count: int) -> Array:
            is_word = first + start + jnp.arange(count) < words
            return jnp.where(is_word[:, None], logits.scores(start, count).T, -jnp.inf).T

        scorer = logits._replace(scores=scores)
        device = lax.axis_index((*token_axes, *placement.vocab))
        return function([scorer], len(features), per_token, device)

    by_token, rest = PartitionSpec(token_axes or None), block._replace(features=ABSENT)
    return placement.shard_map(
        on_device,
        (by_token, by_token, sharding.block_specs(rest, placement.vocab)),
        PartitionSpec(token_axes or None, placement.vocab),
    )(block.features, per_token, rest)
