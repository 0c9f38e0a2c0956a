"""A linear layer whose outputs are logits, and the ways to read a few without the rest."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from softmax_lab.chunks import rows_of
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.streaming import WordScorer, usual_chunk_words

BANNED = -1e30
"""A bias below this bans its word, as −∞ does. It is where masks made with `finfo.min` lie."""
ABSENT: Any = None
"""In a block of gradients or of specs, stands for the features or the table."""
WHOLE_SCORES = 2**22
"""Up to this many scores, a scorer takes its table in one product, which copies none of it."""
CHUNK_WEIGHTS = 2**21
"""Otherwise each chunk of the table is copied, and this many of its numbers stay in the cache."""


@jax.tree_util.register_static
class TableLayout(enum.Enum):
    """The order of a table's axes. The value is the axis along which the words lie."""

    VD = 0
    DV = 1


class LogitBlock(NamedTuple):
    """The logits `soft_cap · tanh((features·W + bias) / soft_cap) / temperature + offset`.

    An option that is None is left out. Several blocks may lie under one softmax.
    """

    features: Float[Array, "tokens width"]
    table: Float[Array, "rows width"] | Float[Array, "width rows"]
    bias: Float[Array, " rows"] | None = None
    soft_cap: float | Array | None = None
    temperature: float | Array | None = None
    offset: Float[Array, " rows"] | None = None
    layout: TableLayout = TableLayout.VD
    bias_shift: Array | None = None
    """A constant that is taken off the bias before the products are added: see `centered`."""

    @property
    def rows(self) -> int:
        """The number of words in the table."""
        return self.table.shape[self.layout.value]

    @property
    def width(self) -> int:
        """The length of a word's vector."""
        return self.features.shape[-1]

    def logits(self, products: Array, bias: Array | None, offset: Array | None) -> Array:
        """The logits of some products `features·W`, given their words' biases and offsets."""
        logits, banned = products, None
        if bias is not None:
            bias = bias.astype(products.dtype)
            if self.bias_shift is not None:
                bias -= self.bias_shift
            if self.soft_cap is not None or self.temperature is not None:
                # An infinite term would make the gradients of the cap and the temperature NaN.
                banned = bias < BANNED
                bias = jnp.where(banned, BANNED, bias)
            logits += bias
        if self.soft_cap is not None:
            logits = self.soft_cap * jnp.tanh(logits * (1 / self.soft_cap))
        if self.temperature is not None:
            logits *= 1 / self.temperature
            if banned is not None and self.soft_cap is None:
                logits = jnp.where(banned, -jnp.inf, logits)
        return logits if offset is None else logits + offset


def centered(
    blocks: Sequence[LogitBlock], words: int | Array | None = None, axes: tuple[str, ...] = ()
) -> list[LogitBlock]:
    """The same softmax, with the largest bias of its first `words` rows taken off every bias.

    In float32, a product that is added to a bias of 10⁸ is lost. The softmax ignores what all the
    biases share, so that part is best never added. Under a soft cap it does matter, and stays.
    `axes` are the mesh axes, if any, that split the rows.
    """
    if any(block.bias is None or block.soft_cap is not None for block in blocks):
        return list(blocks)
    largest = jnp.stack([_largest(block, words) for block in blocks]).max()
    largest = lax.stop_gradient(largest)
    largest = lax.pmax(largest, axes) if axes else largest
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    return [block._replace(bias_shift=shift) for block in blocks]


def _largest(block: LogitBlock, words: int | Array | None) -> Array:
    assert block.bias is not None
    bias = block.bias.astype(precise(block.features))
    if words is None or isinstance(words, int):
        return bias[:words].max()
    return jnp.where(jnp.arange(len(bias)) < words, bias, -jnp.inf).max()


def block_scorer(block: LogitBlock, size: int, ids: Array | None = None) -> WordScorer:
    """The logits of a block's first `size` rows, any run of them at a time."""
    features, tokens = block.features, block.features.shape[0]
    is_few = isinstance(tokens, int) and tokens * block.rows <= WHOLE_SCORES
    is_whole = is_few and (tokens == 1 or block.table.dtype == features.dtype)

    def logits(start: int | Array, count: int) -> Array:
        bias, offset = jax.tree.map(
            lambda values: rows_of(values, start, count)[:, None], (block.bias, block.offset)
        )
        if is_whole and count == size:  # To cut padding off the table would copy it.
            return block.logits(products(block.table, features)[:size], bias, offset).T
        vectors = rows_of(*in_place(block.table, start), count)
        return block.logits(products(vectors, features), bias, offset).T

    chunk_words = size if is_whole else usual_chunk_words(tokens, CHUNK_WEIGHTS // block.width)
    return WordScorer(size, logits, ids, chunk_words)


def in_place(table: Array, index: Any) -> tuple[Array, Any]:
    """A table and what is about to select from it, tied together if the table has 16-bit numbers.

    A CPU computes in float32, and XLA would widen the whole table ahead of any loop that reads a
    part of it. Tied to what changes in the loop, only that part is widened.
    """
    if table.dtype.itemsize > 2 or isinstance(index, int):
        return table, index
    return lax.optimization_barrier((table, index))


def rows_at(table: Array, rows: Int[Array, "*rows"]) -> Array:
    """`table[rows]`, which never widens the rest of the table: see `in_place`."""
    table, rows = in_place(jnp.asarray(table), rows)
    return table[rows]


def products(
    table: Float[Array, "rows width"], features: Float[Array, "tokens width"]
) -> Float[Array, "rows tokens"]:
    """`table @ features.T`, multiplied in the features' type and summed in at least float32."""
    if features.shape[0] == 1 and table.dtype.itemsize < features.dtype.itemsize:
        # XLA widens each number as it reads it here, but a whole copy of the table for a product.
        table, features = in_place(table, features)
        return jnp.sum(table.astype(features.dtype) * features, axis=1, keepdims=True)
    table = table.astype(features.dtype)
    return jnp.dot(table, features.T, preferred_element_type=precise(features))


def block_scores(block: LogitBlock, rows: Int[Array, "tokens m"]) -> Float[Array, "tokens m"]:
    """The logits of each token's own few rows of a block, in at least float32."""
    table, bias, offset = jax.tree.map(
        lambda values: rows_at(values, rows), (block.table, block.bias, block.offset)
    )
    features = block.features.astype(precise(block.features))
    own = jnp.einsum("tmd,td->tm", table, features, precision="highest")
    return block.logits(own, bias, offset)


def shared_scores(block: LogitBlock, rows: Int[Array, " m"]) -> Float[Array, "m tokens"]:
    """The logits of the same few rows of a block for every token."""
    bias, offset = jax.tree.map(
        lambda values: rows_at(values, rows)[:, None], (block.bias, block.offset)
    )
    return block.logits(products(rows_at(block.table, rows), block.features), bias, offset)
