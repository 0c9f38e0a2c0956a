"""An accelerator's fastest schedule: tiles of tokens against the whole table. Three products.

A summed loss knows each token's cotangent from the start, so the gradients are finished in the
forward pass, as in Liger Kernel (Hsu et al., 2024, https://arxiv.org/abs/2410.10989). The table's
gradient is summed over the tiles in float32.

Each tile reads and writes that whole gradient, so tiles must be long. Their float32 logits would
be large, so those are made a strip of the tile at a time, and only their gradient g is held whole.
"""

from typing import Any

import jax.numpy as jnp

from softmax_lab import chunks
from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused import gradients, sizes, skipping, tile
from softmax_lab.heads.fused.gradients import Objective, Totals
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.kernels.blocks import ABSENT, LogitBlock
from softmax_lab.heads.kernels.tiling import Platform

Result = tuple[Totals, list[LogitBlock]]


def run(softmaxes: list[Softmax], objectives: list[Objective], platform: Platform) -> list[Result]:
    """Each softmax's loss, and its blocks' gradients."""
    if len(softmaxes) == 1:
        (softmax,), (objective,) = softmaxes, objectives
        skip = sizes.pays_to_skip(softmaxes, softmax.tokens, platform)
        return [_on_live_tokens(softmax, objective, softmax.tokens, platform, skip=skip)]

    # The tails of adaptive softmax are small, so they share one choice of capacities.
    def at(*capacities: int) -> list[Result]:
        jobs = zip(softmaxes, objectives, capacities, strict=True)
        return [_on_live_tokens(*job, platform, skip=False) for job in jobs]

    return skipping.at_capacity(at, softmaxes, sizes.capacities(softmaxes, platform))


def _on_live_tokens(
    batch: Softmax, objective: Objective, capacity: int, platform: Platform, *, skip: bool
) -> Result:
    """Moves the live tokens to the front, fills up the last tile, and afterwards undoes both."""
    size, strip = sizes.tile_and_strip(batch, capacity, platform, skip=skip)
    if size == batch.tokens:
        return _in_tiles(batch, objective, size, strip, skip=False)
    order, restore = skipping.live_first(batch, capacity + -capacity % size)
    objective = objective._replace(weights=skipping.take(objective.weights, order))
    totals, grads = _in_tiles(batch.take(order), objective, size, strip, skip=skip)
    grads = [grad._replace(features=restore(grad.features)) for grad in grads]
    return totals._replace(by_weights=restore(totals.by_weights)), grads


def _in_tiles(given: Softmax, objective: Objective, size: int, strip: int, *, skip: bool) -> Result:
    batch = given.aligned()
    blocks = tile.all_words(batch)

    def visit_strip(totals: Totals, grads: list[LogitBlock], tokens: Chunk) -> Any:
        softmax, grads, gs = batch.take(tokens), list(grads), []
        products = list(map(tile.multiplier(softmax), blocks))
        sums = tile.sums_over(softmax, blocks, products)
        totals, cotangents = objective.add(totals, softmax, sums, tokens)
        for i, words in enumerate(blocks):
            g, by_parameters = tile.by_products(softmax, words, products[i], sums, cotangents)
            grads[i] = gradients.add(grads[i], by_parameters, words.chunk)
            gs.append(g.T)
        return totals, grads, gs

    def visit_tile(state: Any, tokens: Chunk) -> Any:
        def store_strip(state: Any, own: Chunk) -> Any:
            totals, grads, buffers = state
            part = Chunk(tokens.first + own.first, strip, batch.tokens)
            totals, grads, gs = visit_strip(totals, grads, part)
            return totals, grads, list(map(own.put, buffers, gs))

        if strip == size:
            (totals, grads, gs), buffers = visit_strip(state[0], state[1], tokens), []
        else:
            totals, grads, gs = chunks.fold(store_strip, state, size, strip)
            buffers = gs
        for i, (words, g) in enumerate(zip(blocks, gs, strict=True)):
            by_table = tile.by_table(g.T, tokens.take(batch.blocks[i].features), words)
            by_features = tokens.put(grads[i].features, tile.by_features(g.T, words))
            grads[i] = gradients.add(grads[i], LogitBlock(ABSENT, by_table), words.chunk)
            grads[i] = grads[i]._replace(features=by_features)
        return totals, grads, buffers

    def visit_if_live(state: Any, tokens: Chunk) -> Any:
        if not skip:
            return visit_tile(state, tokens)
        return skipping.only_if(batch.targets[tokens.first] >= 0, visit_tile, state, tokens)

    # All tiles share the buffers for g, which would otherwise be cleared for each.
    shapes = [(size, rows) for rows in batch.sizes] if strip < size else []
    buffers = [jnp.zeros_like(blocks[0].block.table, shape=shape) for shape in shapes]
    start = objective.no_totals(), [gradients.zeros(block) for block in batch.blocks], buffers
    totals, grads, _ = chunks.fold(visit_if_live, start, batch.tokens, size)
    return totals, list(map(gradients.rounded, grads, given.blocks))
