"""The leanest schedule: the tokens against a chunk of words at a time. Four products.

The first pass finds each token's sums. The second computes each chunk's logits again, and finishes
the gradient of its rows, as in Cut Cross-Entropy (Wijmans et al., 2025,
https://arxiv.org/abs/2411.09009). Only the sums are kept between the passes, so this also serves
per-token results and split tables, whose cotangents are not known during the first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from softmax_lab import chunks
from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused import gradients, sizes, skipping, tile
from softmax_lab.heads.fused.skipping import Items, Tiles
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import Sums
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.tiling import Platform


def sums(batch: Softmax) -> Any:
    """The forward pass: each live token's sums over this device's words."""

    def run(batch: Softmax, groups: list[Tiles], platform: Platform) -> Any:
        def visit(found: Any, items: Items) -> Any:
            softmax = batch.take(items)
            rows = sizes.chunk_rows(batch, softmax.tokens, platform)
            return skipping.put(found, items, first_pass(softmax, rows))

        found = batch.no_sums()
        for tiles in groups:
            found = skipping.for_tiles(visit, found, tiles)
        return found

    return _on_live_tokens(run, batch)


def gradients_of(batch: Softmax, final: Sums, cotangents: Sums) -> list[LogitBlock]:
    """The backward pass: each block's gradient."""

    def run(batch: Softmax, groups: list[Tiles], platform: Platform) -> list[LogitBlock]:
        # With all tokens in one tile, no float32 copy of the table's gradient is needed.
        once = platform.static_loops or groups[0].items is None

        def visit(grads: list[LogitBlock], items: Items) -> list[LogitBlock]:
            softmax = batch.take(items)
            rows = sizes.chunk_rows(batch, softmax.tokens, platform)
            known = tile.for_live(softmax, skipping.take(final, items))
            by_sums, products = skipping.take(cotangents, items), tile.multiplier(softmax)
            return second_pass(softmax, rows, known, by_sums, grads, items, products, once=once)

        grads = [gradients.zeros(block, once=once) for block in batch.blocks]
        for tiles in groups:
            grads = skipping.for_tiles(visit, grads, tiles)
        return list(map(gradients.rounded, grads, batch.blocks))

    return _on_live_tokens(run, batch)


def _on_live_tokens(run: Callable[[Softmax, list[Tiles], Platform], Any], batch: Softmax) -> Any:
    """An accelerator takes the live tokens together, and a CPU in tiles that fit its cache."""

    def on_platform(platform: Platform) -> Any:
        if not platform.static_loops:
            return run(batch.replace(on_cpu=True), sizes.cpu_tiles(batch, platform), platform)
        return skipping.at_capacity(
            lambda size: run(batch, [skipping.tiles_of(batch, size, capacity=size)], platform),
            [batch],
            sizes.capacities([batch], platform),
        )

    return tiling.by_platform(on_platform)


def first_pass(softmax: Softmax, rows: Sequence[int]) -> Any:
    """Each token's sums over this device's words. `rows` is each block's chunk length."""
    multiply = tile.multiplier(softmax)

    def visit(sums: Any, words: tile.Words) -> Any:
        return sums.merged(tile.summed(softmax, words, multiply(words)))

    sums = softmax.no_sums()
    for number, length in enumerate(rows):
        sums = for_chunks(visit, sums, softmax, number, length)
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
    once: bool = False,
) -> list[LogitBlock]:
    """Adds the part of these tokens, which are the batch's `items`, to each block's gradient."""

    results = []
    for number, (block, length, grad) in enumerate(zip(softmax.blocks, rows, grads, strict=True)):
        # The features' gradient is summed as its product lies in memory.
        is_transposed = softmax.on_cpu and tile.comes_transposed(softmax.tokens, block)
        as_made = jnp.transpose if is_transposed else jnp.asarray

        def visit(grad: LogitBlock, words: tile.Words, as_made: Any = as_made) -> LogitBlock:
            g, part = tile.by_products(softmax, words, products_of(words), sums, cotangents)
            features = softmax.blocks[words.number].features
            by_features = as_made(tile.by_features(g, words))
            by_table = tile.by_table(g, features, words)
            part = part._replace(features=by_features, table=by_table)
            return gradients.add(grad, part, words.chunk, once=once)

        zeros = as_made(jnp.zeros_like(block.features, precise(block.features)))
        start = grad._replace(features=zeros)
        own = for_chunks(visit, start, softmax, number, length, reverse=once)
        by_features = skipping.put(grad.features, items, as_made(own.features))
        results.append(own._replace(features=by_features))
    return results


def for_chunks(
    visit: Callable[[Any, tile.Words], Any],
    state: Any,
    softmax: Softmax,
    number: int,
    length: int,
    *,
    reverse: bool = False,
) -> Any:
    """Folds `visit(state, words)` over the chunks of one block."""

    def on_chunk(state: Any, chunk: Chunk) -> Any:
        return visit(state, tile.words_of(softmax, number, chunk))

    return chunks.fold(on_chunk, state, softmax.sizes[number], length, reverse=reverse)
