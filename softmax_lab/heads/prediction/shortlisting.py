"""Approximate prediction from a trained matrix: preview every token, then score the best exactly.

SVD-softmax (Shim et al., 2017) previews along the matrix's leading singular directions. That
underrates the very tokens that fit a query best, since they also agree with it in the directions
that were dropped. So here only a few directions are kept whole, and each other one keeps its sign:

    z_w ≈ offset_w + leading_w · x[:rank] + scale_w · signs_w · x[rank:],   x = basis (h − mean)

The last term is the estimator of RaBitQ (Gao and Long, 2024).

https://proceedings.neurips.cc/paper_files/paper/2017/hash/4e2a6330465c8ffcaa696a5a16639176-Abstract.html
https://arxiv.org/abs/2405.12497
"""

import dataclasses
import functools
import numbers
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from softmax_lab.errors import require
from softmax_lab.heads.kernels.blocks import BANNED, rows_at
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.sharding import compiled
from softmax_lab.heads.prediction import selection, sign_codes, token_tiles
from softmax_lab.heads.tokens import Values, check_hidden, from_rows, to_rows

SAMPLE_WORDS = 2**14
"""About this many words estimate the table's covariance."""
SHRINKAGE = 0.3
"""Other text varies in other directions, so each gets this share of the median variance more."""
TILE_SCORES = 2**20
"""The previews that are held at once, unless one query has more."""
WORD_MULTIPLE = 128
"""The preview is padded to a multiple of this, since a CPU vectorises no loop of an odd length."""

Square = Float[Array, "dim dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shortlist:
    """An approximate index over an embedding matrix, made by `shortlist`. It is a pytree.

    It does not hold the matrix, and is of no use once the matrix has changed. Its preview has V′
    entries: the matrix's V, and a few of padding. Its layout may change between releases, so
    build one anew and do not store it.

    Attributes:
        candidates: How many tokens are scored exactly for each query.
        vocab_size: V.
        mean: The typical hidden state, `[d]`.
        basis: Takes a centred hidden state to the preview's coordinates, `[d, d]`.
        leading: The tokens' first coordinates, `[rank, V′]`.
        signs: The signs of their other coordinates, packed into 32-bit columns, or None.
        scales: What a sign stands for in each token, `[V′]`, or None.
        offsets: Each token's logit at `mean`, up to a constant, `[V′]`.
        bias: The matrix's bias, `[V]`, or None.
    """

    candidates: int = dataclasses.field(metadata={"static": True})
    vocab_size: int = dataclasses.field(metadata={"static": True})
    mean: Any
    basis: Any
    leading: Any
    signs: Any
    scales: Any
    offsets: Any
    bias: Any

    def top_k(
        self,
        embedding: Annotated[Values, "vocab dim"],
        hidden: Annotated[Values, "*batch dim"],
        k: Annotated[Values, ""],
    ) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
        """`(logits, ids)` of the best k candidates, best first.

        The logits are exactly `hidden·W + bias`, in at least float32, and are not normalised. What
        is approximate is the list: a token whose preview is poor may be missing from it.

        Args:
            embedding: The matrix that the index was made from, `[V, d]`.
            hidden: `[..., d]`.
            k: From 1 to `candidates`, and static under `jit`.

        Returns:
            Two arrays `[..., k]`. Where a bias of −∞ leaves fewer than k tokens, the rest are
            `(-inf, -1)`.
        """
        require(
            isinstance(k, numbers.Integral) and 1 <= int(k) <= self.candidates,
            f"k must be a whole number from 1 to the shortlist's {self.candidates} candidates "
            f"(static under jit), not {k}.",
        )
        return _top_k(self, embedding, hidden, k=k)


def shortlist(
    embedding: Annotated[Values, "vocab dim"],
    hidden: Annotated[Values, "*batch dim"],
    bias: Annotated[Values, "vocab"] | None = None,
    rank: Annotated[Values, ""] | None = None,
    candidates: Annotated[Values, ""] | None = None,
) -> Shortlist:
    """An approximate index that finds a trained matrix's best tokens without reading most of it.

    Args:
        embedding: `[V, d]`.
        hidden: A few thousand hidden states `[..., d]`, like those that will be asked about.
        bias: `[V]`. An entry of −∞ bans its token, whose row may then hold anything.
        rank: How many directions the preview keeps whole, from 1 to d. Each of the others keeps
            one bit a token. The default is 16, or d / 48 if that is more.
        candidates: How many tokens to score exactly. More miss the best token less often, and V or
            more never do. The default is at least 256, and grows as the matrix narrows or
            lengthens.

    >>> import numpy as np
    >>> table = np.random.default_rng(0).normal(size=(2000, 64))
    >>> index = shortlist(table, hidden=table[:500], candidates=20)
    >>> index.top_k(table, table[1234], 1)[1].tolist()
    [1234]
    """
    table = jnp.asarray(embedding)
    require(table.ndim == 2 and table.size > 0, f"embedding must be [V, d], not {table.shape}.")
    (words, dim), hidden = table.shape, check_hidden(hidden, table.shape[1])
    require(hidden.size > 0, "hidden must hold some typical vectors, but it is empty.")
    if bias is not None:
        bias = jnp.asarray(bias)
        require(bias.shape == (words,), f"bias must have shape ({words},), not {bias.shape}.")
    if rank is None:
        rank = min(dim, max(16, dim // 48))
    if candidates is None:  # To score 2¹⁸ weights takes a fraction of the preview's time.
        candidates = max(256, words // 256, min(2**18 // dim, words // 8))
    require(
        isinstance(rank, numbers.Integral) and 1 <= int(rank) <= dim,
        f"rank must be a whole number from 1 to the width, {dim}, not {rank}.",
    )
    require(
        isinstance(candidates, numbers.Integral) and int(candidates) >= 1,
        f"candidates must be a whole number of at least 1, not {candidates}.",
    )
    index, is_finite = _build(table, hidden, bias, rank=rank, candidates=candidates)
    require(
        isinstance(is_finite, jax.core.Tracer) or bool(is_finite),
        "hidden or embedding holds a NaN or an infinity. Leave masked positions out of hidden, and "
        "give any padding rows a bias of -inf.",
    )
    return index


def balanced_bases(of_hidden: Square, of_words: Square, rank: int) -> tuple[Square, Square]:
    """Matrices A and B with `h·w = (A h)·(B w)`, from the covariances of h and of w.

    With `of_hidden = L Lᵀ` and `Lᵀ of_words L = U S² Uᵀ`, S holds the singular values of the
    logits. Then `A = √S Uᵀ L⁻¹` and `B = Uᵀ Lᵀ / √S` give both sides the covariance S, which makes
    the error of rounding them least. The coordinates after the first `rank` are rotated at
    random, so that all their signs tell equally much.
    """
    variances, directions = jnp.linalg.eigh(of_hidden)
    is_seen = variances > 1e-6 * variances[-1]
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(is_seen, variances, jnp.nan)), nan=1.0)
    deviations = jnp.sqrt(jnp.maximum(variances, 0) / typical + SHRINKAGE)
    root, inverse_root = directions * deviations, (directions / deviations).T
    squares, vectors = (x[..., ::-1] for x in jnp.linalg.eigh(root.T @ of_words @ root))
    relative = squares / jnp.where(squares[0] > 0, squares[0], 1)
    balance = jnp.maximum(relative, 1e-8)[:, None] ** 0.25
    for_hidden, for_words = balance * (vectors.T @ inverse_root), (vectors.T @ root.T) / balance
    if rank == len(squares):
        return for_hidden, for_words
    rotation = jax.random.orthogonal(jax.random.key(0), len(squares) - rank, dtype=squares.dtype)
    return (
        for_hidden.at[rank:].set(rotation @ for_hidden[rank:]),
        for_words.at[rank:].set(rotation @ for_words[rank:]),
    )


@functools.partial(
    compiled,
    static_argnames=("rank", "candidates"),
    result_specs=lambda _, results: jax.tree.map(lambda _: PartitionSpec(), results),
)
@jax.default_matmul_precision("highest")
def _build(
    embedding: Array, hidden: Array, bias: Array | None, *, rank: int, candidates: int, **_: Any
) -> tuple[Shortlist, Array]:
    embedding, hidden = lax.stop_gradient((embedding, hidden))
    words, dim = embedding.shape
    added = jnp.zeros(words, jnp.float32) if bias is None else bias.astype(jnp.float32)
    is_word, step = ~(added < BANNED), max(1, words // SAMPLE_WORDS)
    vectors = hidden.reshape(-1, dim)
    mean, of_hidden = _moments(vectors, jnp.ones(len(vectors), bool))
    # A vector that all words share adds the same to every logit.
    center, of_words = _moments(embedding[::step], is_word[::step])
    for_hidden, for_words = balanced_bases(of_hidden, of_words, int(rank))

    def encode(word: tuple[Array, Array]) -> Any:
        centered = jnp.where(word[1], word[0].astype(jnp.float32) - center, 0)
        coordinates = for_words @ centered
        code = sign_codes.encode(coordinates[rank:]) if rank < dim else (None, None)
        return coordinates[:rank], *code, centered @ mean

    leading, signs, scales, at_mean = lax.map(encode, (embedding, is_word), batch_size=2048)
    offsets = at_mean + (added - added.max(initial=BANNED))
    columns = jax.tree.map(_padded_columns, (leading, signs, scales))
    arrays = mean, for_hidden, *columns, _padded_columns(offsets, -jnp.inf), bias
    return Shortlist(min(int(candidates), words), words, *arrays), jnp.isfinite(at_mean).all()


def _padded_columns(rows: Array, fill: float = 0) -> Array:
    """A column for each word's row, and more up to the next multiple."""
    padding = [(0, -len(rows) % WORD_MULTIPLE)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, constant_values=fill).T


def _moments(rows: Float[Array, "rows dim"], counts: Array) -> tuple[Float[Array, " dim"], Square]:
    """The mean and the covariance of the rows that count."""
    rows, number = rows.astype(jnp.float32), jnp.maximum(counts.sum(), 1)
    mean = jnp.where(counts[:, None], rows, 0).sum(axis=0) / number
    centered = jnp.where(counts[:, None], rows - mean, 0)
    return mean, centered.T @ centered / number


@functools.partial(compiled, static_argnames="k")
def _top_k(
    index: Shortlist, embedding: Any, hidden: Any, *, k: int, **_: Any
) -> tuple[Array, Array]:
    table, words, (dim,) = jnp.asarray(embedding), index.vocab_size, index.mean.shape
    require(
        table.shape == (words, dim),
        f"embedding must be the shortlist's own, of shape {(words, dim)}, not {table.shape}.",
    )
    hidden = check_hidden(hidden, dim)
    shape = hidden.shape[:-1]

    def search(_: None, rows: Array, __: Array) -> tuple[Array, Array]:
        ids = lax.top_k(_preview(index, lax.stop_gradient(rows)), index.candidates)[1]
        ids = jnp.minimum(ids, words - 1)  # Only a query with a NaN could choose the padding.
        vectors = rows_at(table, ids).astype(rows.dtype)
        logits = jnp.einsum("tcd,td->tc", vectors, rows, precision="highest")
        if index.bias is not None:
            bias = index.bias[ids].astype(rows.dtype)
            logits = jnp.where(bias < BANNED, -jnp.inf, logits + bias)
        best, ids = selection.in_order(selection.best_in_any_order((logits, ids), int(k)))
        return best, jnp.where(best == -jnp.inf, -1, ids)

    rows = to_rows(hidden.astype(precise(hidden)), shape)
    tile = max(1, TILE_SCORES // max(words, index.candidates * dim // 4))
    logits, ids = token_tiles.in_tiles(search, None, rows, tile)
    return from_rows(logits, shape), from_rows(ids, shape)


def _preview(index: Shortlist, hidden: Float[Array, "tokens dim"]) -> Float[Array, "tokens words"]:
    """An estimate of every logit, up to a constant a token."""
    centered, rank = hidden.astype(jnp.float32) - index.mean, len(index.leading)
    coordinates = jnp.dot(index.basis, centered.T, precision="highest").T
    preview = index.offsets + coordinates[:, :rank] @ index.leading
    if index.signs is None:
        return preview
    return preview + index.scales * sign_codes.products(index.signs, coordinates[:, rank:])
