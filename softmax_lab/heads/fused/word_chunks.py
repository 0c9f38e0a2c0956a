"""The leanest schedule: the tokens against a chunk of words at a time. Four products.

The first pass finds each token's sums. The second computes each chunk's logits again, and finishes
the gradient of its rows, as in Cut Cross-Entropy (Wijmans et al., 2025,
https://arxiv.org/abs/2411.09009). Only the sums are kept between the passes, so this also serves
per-token results and split tables, whose cotangents are not known during the first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from softmax_lab.chunks import Chunk, first_rows
from softmax_lab.heads.fused import gradients, sizes, skipping, tile
from softmax_lab.heads.fused.skipping import Items, Tiles
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import Sums
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.tiling import Limits


def sums(batch: Softmax) -> Any:
    """The forward pass: each live token's sums over this device's words."""

    def run(groups: list[Tiles], limits: Limits) -> Any:
        def visit(found: Any, items: Items) -> Any:
            softmax = batch.take(items)
            rows = sizes.chunk_rows(batch, softmax.tokens, limits)
            own = first_pass(softmax, rows, on_cpu=not limits.static_loops)
            return skipping.put(found, items, own)

        return functools.reduce(
            functools.partial(skipping.for_tiles, visit), groups, batch.no_sums()
        )

    return _on_live_tokens(run, batch)


def gradients_of(batch: Softmax, final: Sums, cotangents: Sums) -> list[LogitBlock]:
    """The backward pass: each block's gradient."""

    def run(groups: list[Tiles], limits: Limits) -> list[LogitBlock]:
        # With all tokens in one tile, no float32 copy of the table's gradient is needed.
        once = limits.static_loops or groups[0].items is None

        def visit(grads: list[LogitBlock], items: Items) -> list[LogitBlock]:
            softmax, on_cpu = batch.take(items), not limits.static_loops
            rows = sizes.chunk_rows(batch, softmax.tokens, limits)
            known = (
                tile.for_live(softmax, skipping.take(final, items)),
                skipping.take(cotangents, items),
            )
            products = tile.multiplier(softmax, on_cpu=on_cpu)
            return second_pass(
                softmax, rows, *known, grads, items, products, on_cpu=on_cpu, once=once
            )

        grads = [gradients.zeros(block, once=once) for block in batch.blocks]
        grads = functools.reduce(functools.partial(skipping.for_tiles, visit), groups, grads)
        return list(map(gradients.rounded, grads, batch.blocks))

    return _on_live_tokens(run, batch)


def _on_live_tokens(run: Callable[[list[Tiles], Limits], Any], batch: Softmax) -> Any:
    """An accelerator takes the live tokens together, and a CPU in tiles that fit its cache."""

    def on_platform(limits: Limits) -> Any:
        if not limits.static_loops:
            return run(sizes.cpu_tiles(batch, limits), limits)
        return skipping.at_capacity(
            lambda size: run([skipping.tiles_of(batch, size, capacity=size)], limits),
            [batch],
            sizes.capacities([batch], limits),
        )

    return tiling.by_platform(on_platform)


def first_pass(softmax: Softmax, rows: Sequence[int], *, on_cpu: bool) -> Any:
    """Each token's sums over this device's words. `rows` is each block's chunk length."""
    multiply = tile.multiplier(softmax, on_cpu=on_cpu)

    def visit(sums: Any, words: tile.Words) -> Any:
        return sums.merged(tile.summed(softmax, words, multiply(words)))

    sums = softmax.no_sums()
    for number, length in enumerate(rows):
        sums = for_chunks(visit, sums, softmax, number, length, on_cpu=on_cpu)
    return sums


def second_pass(
    softmax: Softmax,
    rows: Sequence[int],
    sums: Sums,
    cotangents: Sums,
    grads: Sequence[LogitBlock],
    items: Items,
    products_of: Callable[[tile.Words], tile.Products],
    *,
    on_cpu: bool,
    once: bool = False,
) -> list[LogitBlock]:
    """Adds the part of these tokens, which are the batch's `items`, to each block's gradient."""

    results = []
    for number, (block, length, grad) in enumerate(zip(softmax.blocks, rows, grads, strict=True)):
        # The features' gradient is summed as its product lies in memory.
        as_made = (
            jnp.transpose
            if on_cpu and tile.comes_transposed(softmax.tokens, block)
            else jnp.asarray
        )

        def visit(grad: LogitBlock, words: tile.Words, as_made: Any = as_made) -> LogitBlock:
            g, part = tile.by_products(softmax, words, products_of(words), sums, cotangents)
            features = softmax.blocks[words.number].features
            by_features = as_made(tile.by_features(g, words, on_cpu=on_cpu))
            by_table = tile.by_table(g, features, words.block, on_cpu=on_cpu)
            part = part._replace(features=by_features, table=by_table)
            return gradients.add(grad, part, words.chunk, once=once)

        zeros = as_made(jnp.zeros_like(block.features, precise(block.features)))
        own = for_chunks(
            visit,
            grad._replace(features=zeros),
            softmax,
            number,
            length,
            on_cpu=on_cpu,
            reverse=once,
        )
        results.append(
            own._replace(features=skipping.put(grad.features, items, as_made(own.features)))
        )
    return results


def for_chunks(
    visit: Callable[[Any, tile.Words], Any],
    state: Any,
    softmax: Softmax,
    number: int,
    length: int,
    *,
    on_cpu: bool,
    reverse: bool = False,
) -> Any:
    """Folds `visit(state, words)` over the chunks of one block."""
    size = softmax.sizes[number]

    def turn(state: Any, first: Any) -> tuple[Any, None]:
        words = tile.words_of(softmax, number, Chunk(first, length, size), on_cpu=on_cpu)
        return visit(state, words), None

    if length == size:
        return turn(state, 0)[0]
    return lax.scan(turn, state, first_rows(size, length), reverse=reverse)[0]
