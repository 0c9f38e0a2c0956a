"""A CPU's schedule for a summed loss: tiles of tokens, each by chunks of words. Three products.

It makes the two passes of `word_chunks` for one tile after another, with chunks that fit the cache.
The first pass stores the products, so that the second need not compute them again. Those of a
narrow or a huge block are not stored, which costs that block a fourth product.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused import gradients, sizes, skipping, tile, word_chunks
from softmax_lab.heads.fused.gradients import Objective, Totals
from softmax_lab.heads.fused.skipping import Items, Tiles
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.tiling import Platform


def run(
    batch: Softmax, objective: Objective, platform: Platform
) -> tuple[Totals, list[LogitBlock]]:
    """The loss, and each block's gradient."""
    batch = batch.replace(on_cpu=True)
    totals, grads = objective.no_totals(), [gradients.zeros(block) for block in batch.blocks]
    for tiles in sizes.cpu_tiles(batch, platform):
        totals, grads = _in_tiles(batch, objective, totals, grads, tiles, platform)
    return totals, list(map(gradients.rounded, grads, batch.blocks))


def _in_tiles(
    batch: Softmax,
    objective: Objective,
    totals: Totals,
    grads: list[LogitBlock],
    tiles: Tiles,
    platform: Platform,
) -> Any:
    rows = sizes.chunk_rows(batch, tiles.size, platform)

    def visit(state: Any, items: Items) -> Any:
        (totals, grads, stores), softmax = state, batch.take(items)
        multiply = tile.multiplier(softmax)

        def sum_and_store(state: Any, words: tile.Words) -> Any:
            (sums, store), products = state, multiply(words)
            if store is not None:
                store = jax.tree.map(lambda x, y: _slot(words).put(x, y[None]), store, products)
            return sums.merged(tile.summed(softmax, words, products)), store

        def products_of(words: tile.Words) -> tile.Products:
            if stores[words.number] is None:
                return multiply(words)
            return jax.tree.map(lambda x: _slot(words).take(x)[0], stores[words.number])

        sums, stores = softmax.no_sums(), list(stores)
        for i, length in enumerate(rows):
            sums, stores[i] = word_chunks.for_chunks(
                sum_and_store, (sums, stores[i]), softmax, i, length
            )
        again = functools.partial(word_chunks.first_pass, rows=rows)
        sums = softmax.completed(sums, again)
        totals, cotangents = objective.add(totals, softmax, sums, items)
        grads = word_chunks.second_pass(softmax, rows, sums, cotangents, grads, items, products_of)
        return totals, grads, stores

    def visit_whole(state: Any, items: Items) -> Any:
        """With one chunk, nothing need be stored, and the passes share their exponentials."""
        (totals, grads), softmax = state, batch.take(items)
        products = list(map(tile.multiplier(softmax), blocks))
        sums = tile.sums_over(softmax, blocks, products)
        totals, cotangents = objective.add(totals, softmax, sums, items)
        grads = list(grads)
        for i, (words, block) in enumerate(zip(blocks, softmax.blocks, strict=True)):
            g, part = tile.by_products(softmax, words, products[i], sums, cotangents)
            part = part._replace(table=tile.by_table(g, block.features, words))
            by_features = skipping.put(grads[i].features, items, tile.by_features(g, words))
            grads[i] = gradients.add(grads[i], part, words.chunk)._replace(features=by_features)
        return totals, grads

    if rows == batch.sizes:
        blocks = [words._replace(transposed=words.block.table.T) for words in tile.all_words(batch)]
        return skipping.for_tiles(visit_whole, (totals, grads), tiles)

    def empty_store(block: LogitBlock, size: int, length: int, is_stored: bool) -> Any:
        shape = (-(-size // length), length, tiles.size)
        buffer = jnp.zeros_like(block.features, precise(block.features), shape)
        return (buffer, batch.teacher and buffer) if is_stored else None

    # All tiles share the stores, which would otherwise be cleared for each.
    stores = list(map(empty_store, batch.blocks, batch.sizes, rows, sizes.stored(batch, platform)))
    return skipping.for_tiles(visit, (totals, grads, stores), tiles)[:2]


def _slot(words: tile.Words) -> Chunk:
    """Where a store keeps this chunk's products."""
    first, length, size = words.chunk
    return Chunk(jax.lax.div(first, jnp.int32(length)), 1, -(-size // length))
