"""The arithmetic of one tile: some tokens against some words of one block.

    products = W · h                      a large product
    sums     = Σ_w f(logits(products))
    g        = ∂loss / ∂products          formed whole in float32, and then rounded once
    ∂h, ∂W   = gᵀ · W,  g · h             two more large products

Logits are indexed as `[words, tokens]`. A CPU stores them so, since two of the three products then
have no transposed left operand. An accelerator stores them the other way round, since XLA fuses
several sums into one pass only if they run along the rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from softmax_lab.chunks import Chunk
from softmax_lab.heads.fused import mixture, sizes, sums
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import Logits, PerLogit, Sums
from softmax_lab.heads.kernels.blocks import ABSENT, BANNED, LogitBlock, TableLayout, in_place
from softmax_lab.heads.kernels.precision import precise

Products = tuple[PerLogit, PerLogit | None]
"""`W · h` for the student, and for the teacher if there is one."""


class Words(NamedTuple):
    """A chunk of one block's rows, ready to be multiplied.

    Attributes:
        number: Which of the softmax's blocks it is from.
        block: The chunk's vectors in the features' type, and its biases. It has no features.
        teacher: The same for the teacher.
        first: The id of the first word that is read.
        counted: The rows that are not padding, and that no earlier chunk had. None is all.
        on_cpu: Whether its products are laid out for a CPU.
        transposed: The vectors as `[width, words]`, where a CPU has made that ahead of its loop.
    """

    number: int
    chunk: Chunk
    block: LogitBlock
    teacher: LogitBlock | None
    first: int | Array
    counted: Bool[Array, " words"] | None
    on_cpu: bool
    transposed: Array | None = None


def words_of(softmax: Softmax, number: int, chunk: Chunk, given: Array | None = None) -> Words:
    """Reads a chunk of a block, unless its vectors are `given`."""
    first = chunk.start + sum(softmax.sizes[:number])
    first = first if softmax.first is None else first + softmax.first
    is_word = None if softmax.stop is None else first + jnp.arange(chunk.length) < softmax.stop
    counted = is_word
    if chunk.size % chunk.length:
        counted = chunk.is_new if is_word is None else chunk.is_new & is_word

    def read(block: LogitBlock, vectors: Any = None) -> LogitBlock:
        axis, table, row = block.layout.value, block.table, chunk.first
        if vectors is None:
            table, row = in_place(table, row) if softmax.on_cpu else (table, row)
            vectors = chunk._replace(first=row).take(table, axis)
        vectors = vectors.astype(block.features.dtype)
        bias, offset = jax.tree.map(
            lambda values: chunk.take(values).astype(precise(vectors)), (block.bias, block.offset)
        )
        if is_word is not None:  # The padding may hold NaN.
            vectors = jnp.where(jnp.expand_dims(is_word, 1 - axis), vectors, 0)
            bias = None if bias is None else jnp.where(is_word, bias, 0)
        return block._replace(features=ABSENT, table=vectors, bias=bias, offset=offset)

    teacher = softmax.teacher and read(softmax.teacher)
    block = read(softmax.blocks[number], given)
    return Words(number, chunk, block, teacher, first, counted, softmax.on_cpu)


def all_words(softmax: Softmax) -> list[Words]:
    """Each block whole."""
    return [words_of(softmax, i, Chunk(0, size, size)) for i, size in enumerate(softmax.sizes)]


def product(columns: Float[Array, "width tokens"], block: LogitBlock, *, on_cpu: bool) -> PerLogit:
    """`W · h`, multiplied in the features' type and summed in at least float32."""
    if on_cpu and block.layout is TableLayout.VD:
        return _dot(block.table, columns, on_cpu)
    vectors = block.table if block.layout is TableLayout.DV else block.table.T
    return lax.optimization_barrier(_dot(columns.T, vectors, on_cpu)).T


def multiplier(softmax: Softmax) -> Callable[[Words], Products]:
    """The function that gives these tokens' products with some words.

    The features are transposed here, ahead of any loop. Inside one, XLA would fold that into a
    product that a CPU cannot run in bfloat16.
    """
    columns, on_cpu = [block.features.T for block in softmax.blocks], softmax.on_cpu
    teacher_columns = None if softmax.teacher is None else softmax.teacher.features.T

    def products(words: Words) -> Products:
        own = product(columns[words.number], words.block, on_cpu=on_cpu)
        if teacher_columns is None or words.teacher is None:
            return own, None
        return own, product(teacher_columns, words.teacher, on_cpu=on_cpu).astype(own.dtype)

    return products


def summed(softmax: Softmax, words: Words, products: Products) -> Any:
    """The tile's `Sums` or, in the mixture's pass, its `Divergences`."""
    logits = _logits(softmax, words, products)
    if softmax.normalizers is None:
        target = _logits_of(softmax.targets, words, products[0])
        return sums.summed(logits._replace(target=target), softmax.wanted)
    return mixture.summed(logits, for_live(softmax, softmax.normalizers), softmax.beta)


def sums_over(softmax: Softmax, blocks: Sequence[Words], products: Sequence[Any]) -> Sums:
    """The sums over all words, from the products of whole blocks."""

    def sum_words(softmax: Softmax) -> Any:
        parts = map(functools.partial(summed, softmax), blocks, products)
        return functools.reduce(lambda a, b: a.merged(b), parts)

    return softmax.completed(sum_words(softmax), sum_words)


def by_products(
    softmax: Softmax, words: Words, products: Products, final: Sums, cotangents: Sums
) -> tuple[PerLogit, LogitBlock]:
    """g in the features' type, and the gradients of the block's biases and options.

    `final` are the sums over all words. Rounding the terms of g apart would swamp the small
    difference between them.
    """
    block = words.block
    by_sums = {name: sums.unfused(x, x) for name, x in cotangents.additive.items()}

    def weighted_sums(own: PerLogit, parameters: LogitBlock) -> Any:
        parameters = parameters._replace(table=block.table, bias_shift=block.bias_shift)
        logits = _logits(softmax, words._replace(block=parameters), (own, products[1]))
        found = sums.relative_to(final, logits, softmax.wanted)
        values, slopes = [found.additive], [by_sums]
        if softmax.beta is not None:
            at = _logits(softmax, words, products)
            values.append(mixture.linearized(logits, at, final, softmax.beta)._asdict())
            slopes.append(cotangents.mixture._asdict())
        return sum(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), values, slopes)))

    parameters = block._replace(table=ABSENT, bias_shift=None)
    g, by_parameters = jax.grad(weighted_sums, (0, 1))(products[0], parameters)
    return g.astype(block.table.dtype), by_parameters


def by_features(g: PerLogit, words: Words) -> Float[Array, "tokens width"]:
    """`gᵀ · W`."""
    (rows, tokens), block, on_cpu = g.shape, words.block, words.on_cpu
    vectors = block.table if block.layout is TableLayout.VD else block.table.T
    if on_cpu and comes_transposed(tokens, block):
        transposed = _barrier(vectors.T, on_cpu) if words.transposed is None else words.transposed
        return _barrier(_dot(transposed, g, on_cpu), on_cpu).T
    parts = 1 if on_cpu else sizes.parts_of_sum(rows, tokens, vectors.shape[1])
    if parts == 1:
        return _dot(_barrier(g.T, on_cpu), vectors, on_cpu)
    g, vectors = g.T.reshape(tokens, parts, -1), vectors.reshape(parts, -1, vectors.shape[1])
    return jnp.einsum("tpw,pwd->ptd", g, vectors, preferred_element_type=precise(g)).sum(axis=0)


def comes_transposed(tokens: Any, block: LogitBlock) -> bool:
    """Whether a CPU makes `gᵀ · W` as `(Wᵀ · g)ᵀ`, so as to transpose the smaller operand."""
    return block.layout is TableLayout.VD and tokens >= block.table.shape[1]


def by_table(g: PerLogit, features: Array, words: Words) -> Array:
    """`g · h`, in the table's layout."""
    on_cpu = words.on_cpu
    if words.block.layout is TableLayout.DV:
        return _dot(_barrier(features.T, on_cpu), _barrier(g.T, on_cpu), on_cpu)
    return _dot(g, features, on_cpu)


def _logits(softmax: Softmax, words: Words, products: Products) -> Logits:
    block, counted, ban, is_in = words.block, words.counted, None, None
    ids = words.first + jnp.arange(words.chunk.length)
    if counted is not None:
        ids = jnp.where(counted, ids, sums.NO_WORD)
        ban = jnp.where(counted, 0, -jnp.inf).astype(products[0].dtype)
    is_target = ids[:, None] == softmax.targets
    if (row_ids := softmax.row_ids) is not None:
        is_in = is_target | (words.chunk.take(row_ids)[:, None] != row_ids[softmax.targets])

    def logits(side: LogitBlock, products: Any) -> PerLogit:
        columns = jax.tree.map(lambda x: x[:, None], (side.bias, side.offset))
        values = side._replace(temperature=block.temperature).logits(products, *columns)
        values = values if ban is None else values + ban[:, None]
        return values if is_in is None else jnp.where(is_in, values, -jnp.inf)

    possible = None
    if softmax.wanted.mean_log_prob:
        possible = jnp.ones(words.chunk.length, bool) if counted is None else counted
        if block.bias is not None and block.soft_cap is None:
            possible &= ~(block.bias < BANNED)
    teacher = None if words.teacher is None else logits(words.teacher, products[1])
    listed = None if softmax.listed is None else _logits_of(softmax.listed, words, products[0])
    return Logits(logits(block, products[0]), teacher, words.first, is_target, listed, possible)


def _logits_of(ids: Array, words: Words, products: PerLogit) -> Array:
    """The logits of each token's own words, `[tokens]` or `[tokens, k]`: 0 outside the chunk.

    Gathered from the logits rather than from the products, they would make XLA store all logits.
    """
    block, chunk, rows = words.block, words.chunk, ids - words.first
    is_new = (rows >= chunk.first - chunk.start) & (rows < chunk.length)
    rows, tokens = jnp.where(is_new, rows, 0), lax.broadcasted_iota(jnp.int32, ids.shape, 0)
    biases = jax.tree.map(lambda values: values[rows], (block.bias, block.offset))
    return jnp.where(is_new, block.logits(products.T[tokens, rows], *biases), 0)


def for_live(softmax: Softmax, final: Sums) -> Sums:
    """Gives the masked tokens, whose sums were never found, peaks that no logit exceeds."""
    peaks = {"peak": final.peak, "teacher_peak": final.teacher_peak}
    high = jnp.finfo(final.peak.dtype).max / 4
    return final._replace(**jax.tree.map(lambda x: jnp.where(softmax.targets < 0, high, x), peaks))


def _dot(left: Array, right: Array, on_cpu: bool) -> Array:
    result = jnp.matmul(left, right, preferred_element_type=precise(left))
    # XLA would fold a later transposition into a form that a CPU cannot run in bfloat16.
    return _barrier(result, on_cpu) if left.dtype == jnp.bfloat16 else result


def _barrier(matrix: Array, on_cpu: bool) -> Array:
    """On a CPU, keeps XLA from folding a transposition into a product."""
    return lax.optimization_barrier(matrix) if on_cpu else matrix
