"""The schedule for few tokens: all the logits are kept, and JAX differentiates. Three products.

With no more tokens than the table is wide, the logits are smaller than the table's gradient. They
are then the thing to keep between the passes, above all under a user's `scan` or `vmap`, which
would keep a gradient of the table for each step or row. An accelerator makes them in one product,
and a CPU in chunks of words that fit its cache.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from softmax_lab.chunks import Chunk, first_rows
from softmax_lab.heads.fused import sizes, skipping, tile
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import Sums
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import TableLayout
from softmax_lab.heads.kernels.tiling import Platform

_keeping_products = functools.partial(
    jax.checkpoint,
    prevent_cse=False,
    policy=jax.checkpoint_policies.save_only_these_names("products", "sums"),
)


def sums(softmax: Softmax) -> Sums:
    """Each token's sums over all words."""
    return _keeping_products(lambda: tiling.by_platform(functools.partial(_sums, softmax)))()


def _sums(softmax: Softmax, platform: Platform) -> Sums:
    restore = None
    if sizes.pays_to_skip([softmax], softmax.tokens, platform):
        order, restore = skipping.live_first(softmax, softmax.tokens)
        softmax = softmax.take(order)

    def sum_words(softmax: Softmax) -> Any:
        # A CPU sums the features' gradient over many chunks, which bfloat16 is too coarse for.
        features = [block.features for block in softmax.blocks]
        if not platform.static_loops:
            features = [x.astype(jnp.result_type(x, jnp.float32)) for x in features]

        def summed(words: tile.Words) -> Any:
            own = _product(platform, features[words.number], words.block, softmax)
            teacher = softmax.teacher and _product(
                platform, softmax.teacher.features, words.teacher, softmax
            )
            products = checkpoint_name((own, teacher), "products")
            return (_by_rows if platform.static_loops else tile.summed)(softmax, words, products)

        parts = (_over_chunks(summed, softmax, i, platform) for i in range(len(softmax.blocks)))
        return functools.reduce(lambda a, b: a.merged(b), parts)

    found = softmax.completed(sum_words(softmax), sum_words)
    return found if restore is None else jax.tree.map(restore, found)


def _by_rows(softmax: Softmax, words: tile.Words, products: Any) -> Any:
    """`tile.summed` of `[tokens, words]`. Under a user's `vmap`, a transposition is a copy."""

    def of_one(token: Array, products: Any) -> Any:
        columns = jax.tree.map(lambda row: row[:, None], products)
        return jax.tree.map(lambda x: x[0], tile.summed(softmax.take(token[None]), words, columns))

    return jax.vmap(of_one)(jnp.arange(softmax.tokens), products)


def _over_chunks(
    summed: Callable[[tile.Words], Any], softmax: Softmax, number: int, platform: Platform
) -> Any:
    """The sums of a block. Its chunks are the inputs of a `scan`, which stacks their gradients."""
    size, length = softmax.sizes[number], sizes.kept_rows(softmax, number, platform)
    words_of = functools.partial(tile.words_of, softmax, number)
    if length >= size:
        return summed(words_of(Chunk(0, size, size)))

    @_keeping_products
    def turn(found: Any, inputs: tuple[Array, Array]) -> tuple[Any, None]:
        first, vectors = inputs
        return found.merged(summed(words_of(Chunk(first, length, size), given=vectors))), None

    count, rest = divmod(size, length)
    chunks = softmax.blocks[number].table[: size - rest].reshape(count, length, -1)
    found, _ = lax.scan(turn, softmax.no_sums(), (first_rows(size - rest, length), chunks))
    return found.merged(summed(words_of(Chunk(size - rest, rest, size)))) if rest else found


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(platform: Platform, features: Array, rows: Any, softmax: Softmax) -> Array:
    """A float32 product whose gradient is rounded to the features' type before it is multiplied.

    It is `[words, tokens]` on a CPU, and `[tokens, words]` on an accelerator.
    """

    def product(count: int) -> Array:
        columns = features[:count].T.astype(rows.table.dtype)
        result = tile.product(columns, rows, on_cpu=not platform.static_loops)
        return result.T if platform.static_loops else result

    return _of_live_tokens(product, softmax, platform)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(platform: Platform, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (features, rows, softmax), (by_features, by_rows, _) = primals, tangents
    pairs = (by_features, rows.table), (features.astype(rows.table.dtype), by_rows.table)
    moved = [pair for pair in pairs if all(isinstance(x, jax.Array) for x in pair)]

    def term(features: Array, table: Array) -> Array:
        table = (table.T if rows.layout is TableLayout.DV else table).astype(features.dtype)
        return features @ table.T if platform.static_loops else table @ features.T

    def change(count: int) -> Any:
        return sum(term(features[:count], table) for features, table in moved)

    result = _product(platform, *primals)
    if not moved:
        return result, jnp.zeros_like(result)
    return result, _of_live_tokens(change, softmax, platform).astype(result.dtype)


def _of_live_tokens(product: Callable[[int], Array], softmax: Softmax, platform: Platform) -> Any:
    """`product(count)` for enough of the first tokens, with zeros for the rest."""

    def padded(count: int) -> Array:
        padding = [(0, softmax.tokens - count), (0, 0)]
        return jnp.pad(product(count), padding if platform.static_loops else padding[::-1])

    return skipping.at_capacity(padded, [softmax], sizes.capacities([softmax], platform))
